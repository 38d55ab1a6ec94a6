/* Starting a batch of launches: one by one, or as a CUDA graph if it keeps coming back. A part of cuda.c.
 *
 * Launching a small kernel takes longer than running it. A graph is built from the launches as they are, so it serves
 * open dims and control flow too, and the few launches that differ next time, such as those of the caller's tensors,
 * are replaced in it.
 */
#include <stdlib.h>
#include <string.h>

#include "cuda_driver.h"

enum { LEAST_IN_GRAPH = 3, SIGHTINGS_FOR_GRAPH = 3, REMEMBERED = 64 };

/* Every parameter of a kernel is an address or an int64. */
typedef struct {
  void *function;
  uint64_t blocks, threads, count, words[];
} Launch;

/* Launches, one after another in memory. */
typedef struct {
  Launch *first;
  size_t bytes, count;
} Batch;

typedef struct {
  Batch batch;
  uint64_t sightings, last_seen;
  void *graph, *executable, **nodes;
} Memo;

typedef struct {
  Memo memos[REMEMBERED];
  uint64_t batches_seen;
  bool kernels_overlap; /* each waits for the one before it by itself, so the GPU may set it up early */
} Graphs;

static size_t size_of(const Launch *launch) { return sizeof *launch + launch->count * sizeof *launch->words; }

static Launch *after(const Launch *launch) { return (Launch *)((char *)launch + size_of(launch)); }

static KernelNode as_node(Launch *launch, void **parameters) {
  for (size_t index = 0; index < launch->count; index++) parameters[index] = &launch->words[index];
  return (KernelNode){launch->function, {launch->blocks, 1, 1}, {launch->threads, 1, 1}, .parameters = parameters};
}

static int launch_each(const Driver *driver, Batch batch) {
  int status = 0;
  for (Launch *launch = batch.first; batch.count-- && !status; launch = after(launch)) {
    void *parameters[launch->count + 1];
    KernelNode node = as_node(launch, parameters);
    status = driver->cuLaunchKernel(node.function, *node.blocks, 1, 1, *node.threads, 1, 1, 0, NULL, parameters, NULL);
  }
  return status;
}

/* How many launches differ, if both batches have the same kernels. */
static size_t distance(Batch a, Batch b) {
  if (a.bytes != b.bytes || a.count != b.count) return SIZE_MAX;
  size_t changed = 0;
  for (; a.count--; a.first = after(a.first), b.first = after(b.first)) {
    if (a.first->function != b.first->function) return SIZE_MAX;
    changed += memcmp(a.first, b.first, size_of(a.first)) != 0;
  }
  return changed;
}

static void forget(const Driver *driver, Memo *memo) {
  if (memo->executable) driver->cuGraphExecDestroy(memo->executable);
  if (memo->graph) driver->cuGraphDestroy(memo->graph);
  free(memo->nodes);
  free(memo->batch.first);
  *memo = (Memo){0};
}

/* The nearest batch, if it is near enough to be changed into this one. Otherwise this one replaces the stalest. */
static Memo *recall(const Driver *driver, Graphs *graphs, Batch batch) {
  Memo *nearest = NULL;
  Memo *stalest = graphs->memos;
  size_t least = 3 + batch.count / 4;
  for (Memo *memo = graphs->memos; memo < graphs->memos + REMEMBERED && least; memo++) {
    size_t changed = distance(memo->batch, batch);
    if (changed < least) {
      nearest = memo;
      least = changed;
    }
    if (memo->last_seen < stalest->last_seen) stalest = memo;
  }
  if (!nearest) {
    forget(driver, nearest = stalest);
    Launch *copy = malloc(batch.bytes);
    if (!copy) return NULL;
    nearest->batch = (Batch){memcpy(copy, batch.first, batch.bytes), batch.bytes, batch.count};
  }
  nearest->sightings++;
  nearest->last_seen = ++graphs->batches_seen;
  return nearest;
}

static int build_graph(const Driver *driver, Memo *memo, Batch batch, bool kernels_overlap) {
  void **nodes = memo->nodes = malloc(batch.count * sizeof *nodes);
  int status = nodes ? driver->cuGraphCreate(&memo->graph, 0) : CUDA_OUT_OF_MEMORY;
  Edge edge = {.from_port = kernels_overlap, .type = kernels_overlap}; /* 1 is "programmatic" for both */
  Launch *launch = batch.first;
  for (size_t index = 0; index < batch.count && !status; index++, launch = after(launch)) {
    void *parameters[launch->count + 1];
    KernelNode node = as_node(launch, parameters);
    status = driver->cuGraphAddKernelNode_v2(&nodes[index], memo->graph, NULL, 0, &node);
    if (!index || status) continue;
    status = driver->cuGraphAddDependencies_v2(memo->graph, &nodes[index - 1], &nodes[index], &edge, 1);
  }
  return status ? status : driver->cuGraphInstantiateWithFlags(&memo->executable, memo->graph, 0);
}

static int update_graph(const Driver *driver, Memo *memo, Batch batch) {
  int status = 0;
  Launch *launch = batch.first, *old = memo->batch.first;
  for (size_t index = 0; index < batch.count && !status; index++, launch = after(launch), old = after(old)) {
    if (memcmp(launch, old, size_of(launch)) == 0) continue;
    void *parameters[launch->count + 1];
    KernelNode node = as_node(launch, parameters);
    status = driver->cuGraphExecKernelNodeSetParams_v2(memo->executable, memo->nodes[index], &node);
  }
  return status;
}

/* Whether there is now a graph of exactly these launches. One that the driver refuses is done without. */
static bool prepare_graph(const Driver *driver, Memo *memo, Batch batch, bool kernels_overlap) {
  if (memo->sightings < SIGHTINGS_FOR_GRAPH) return false;
  if (memo->executable ? update_graph(driver, memo, batch) : build_graph(driver, memo, batch, kernels_overlap)) {
    forget(driver, memo);
    return false;
  }
  memcpy(memo->batch.first, batch.first, batch.bytes);
  return true;
}

static int start_batch(const Driver *driver, Graphs *graphs, Batch batch) {
  Memo *memo = driver->has_graphs && batch.count >= LEAST_IN_GRAPH ? recall(driver, graphs, batch) : NULL;
  bool is_ready = memo && prepare_graph(driver, memo, batch, graphs->kernels_overlap);
  return is_ready ? driver->cuGraphLaunch(memo->executable, NULL) : launch_each(driver, batch);
}

static int forget_batches(const Driver *driver, Graphs *graphs) {
  for (int index = 0; index < REMEMBERED; index++) forget(driver, &graphs->memos[index]);
  return 0;
}
