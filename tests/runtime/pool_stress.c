/* Several callers at once on one pool: every task must run once, and a worker's error must reach its caller. */
#include "pool.c"

#include <assert.h>
#include <string.h>
#include <unistd.h>

enum { ITEMS = 37, THREADS = 4, CALLERS = 3, ROUNDS = 3000 };

static Pool pool;

static int run_loop(Task task, void *closure) { return launch(&pool, task, closure, &(bool){false}); }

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
  while (pool.sleepers < THREADS - 1);
  pool.burst.start = pool.burst.end - length;
}

static void *call_repeatedly(void *unused) {
  int counts[ITEMS] = {0};
  for (int round = 1; round <= ROUNDS; round++) {
    assert(run_loop(count_items, counts) == 0);
    for (int item = 0; item < ITEMS; item++) assert(counts[item] == round);
    if (round % 500 == 0) usleep(5000); /* long enough for the workers to fall asleep */
    if (round % 1000 == 1) assert(run_loop(take_long, NULL) == 0);
  }
  return unused;
}

/* Each task waits for all the others, so that the last one does run on a worker. */
static int fail_on_a_worker(int index, Group *group, void *closure) {
  atomic_int *arrived = closure;
  for (++*arrived; *arrived < group->task_count;) sched_yield();
  return index < THREADS - 1 ? 0 : -1;
}

static int fail_at_the_end(int index, Group *group, void *closure) {
  (void)closure;
  return index < group->task_count - 1 ? 0 : -1;
}

int main(void) {
  open_pool(&pool, THREADS);
  pthread_t callers[CALLERS];
  for (int k = 0; k < CALLERS; k++) assert(pthread_create(&callers[k], NULL, call_repeatedly, NULL) == 0);
  for (int k = 0; k < CALLERS; k++) pthread_join(callers[k], NULL);

  int tasks;
  pause_after_burst(WORTH_WAKING_NANOSECONDS / 2);
  assert(run_loop(count_tasks, &tasks) == 0 && tasks == SLICES_PER_THREAD * THREADS);
  pause_after_burst(WORTH_WAKING_NANOSECONDS / 2);
  assert(run_loop(take_long, NULL) == 0 && pool.job.task == finish_slices);
  pause_after_burst(2 * WORTH_WAKING_NANOSECONDS);
  assert(run_loop(count_tasks, &tasks) == 0 && tasks == THREADS);

  pause_after_burst(2 * WORTH_WAKING_NANOSECONDS);
  assert(run_loop(fail_on_a_worker, &(atomic_int){0}) == -1);
  int counts[ITEMS] = {0};
  assert(share_out_slices(&pool, count_items, counts) == 0 && share_out_slices(&pool, fail_at_the_end, NULL) == -1);
  for (int item = 0; item < ITEMS; item++) assert(counts[item] == 1);
  call_repeatedly(NULL);
  close_pool(&pool);
  return 0;
}
