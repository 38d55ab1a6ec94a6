/* Several callers at once on one pool: every task must run once, and a worker's error must reach its caller. */
#include "pool.c"

#include <assert.h>
#include <string.h>
#include <unistd.h>

enum { ITEMS = 37, THREADS = 4, CALLERS = 3, ROUNDS = 3000 };

static int count_items(int index, Group *group, void *closure) {
  for (int item = index; item < ITEMS; item += group->task_count) ((int *)closure)[item]++;
  return 0;
}

static int take_long(int index, Group *group, void *closure) {
  (void)index, (void)group, (void)closure;
  return usleep(2 * WORTH_WAKING_NANOSECONDS / 1000);
}

static int count_tasks(int index, Group *group, void *count) {
  if (index == 0) *(int *)count = group->task_count;
  return 0;
}

/* Waits until the workers sleep, and makes the last burst of loops seem to have been so long. */
static void pause_after_burst(int64_t length) {
  do usleep(5000);
  while (sleepers < THREADS - 1);
  burst.start = burst.end - length;
}

static void *call_repeatedly(void *unused) {
  int counts[ITEMS] = {0};
  for (int round = 1; round <= ROUNDS; round++) {
    assert(launch(count_items, counts, 0) == 0);
    for (int item = 0; item < ITEMS; item++) assert(counts[item] == round);
    if (round % 500 == 0) usleep(5000); /* long enough for the workers to fall asleep */
    if (round % 1000 == 1) assert(launch(take_long, NULL, 0) == 0);
  }
  return unused;
}

/* Each task waits for all the others, so that the last one does run on a worker. */
static int fail_on_a_worker(int index, Group *group, void *closure) {
  atomic_int *arrived = closure;
  for (++*arrived; *arrived < group->task_count;) sched_yield();
  if (index < THREADS - 1) return 0;
  TVMFFIErrorSetRaisedFromCStr("ValueError", "from a worker");
  return -1;
}

int main(void) {
  __tvm_ffi_use_threads(NULL, &(TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = THREADS}, 1, NULL);
  pthread_t callers[CALLERS];
  for (int k = 0; k < CALLERS; k++) assert(pthread_create(&callers[k], NULL, call_repeatedly, NULL) == 0);
  for (int k = 0; k < CALLERS; k++) pthread_join(callers[k], NULL);

  int tasks;
  pause_after_burst(WORTH_WAKING_NANOSECONDS / 2);
  assert(launch(count_tasks, &tasks, 0) == 0 && tasks == SLICES_PER_THREAD * THREADS);
  pause_after_burst(WORTH_WAKING_NANOSECONDS / 2);
  assert(launch(take_long, NULL, 0) == 0 && job.task == finish_slices);
  pause_after_burst(2 * WORTH_WAKING_NANOSECONDS);
  assert(launch(count_tasks, &tasks, 0) == 0 && tasks == THREADS);

  pause_after_burst(2 * WORTH_WAKING_NANOSECONDS);
  TVMFFIObjectHandle error = NULL;
  assert(launch(fail_on_a_worker, &(atomic_int){0}, 0) == -1);
  TVMFFIErrorMoveFromRaised(&error);
  assert(error && !strncmp(((TVMFFIErrorCell *)((TVMFFIObject *)error + 1))->message.data, "from a worker", 13));
  call_repeatedly(NULL);
  return 0;
}
