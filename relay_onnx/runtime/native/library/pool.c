/* The threads on which a model runs its parallel loops.
 *
 * TVM's pool hangs after fork, changes the affinity of the calling thread, starts a full set of workers for each
 * thread that calls it, and loses errors when it has one thread.
 */
#include <stdatomic.h>
#include <string.h>

#include "system.h"

enum {
  MAX_THREADS = 256,
  SPINS_PER_YIELD = 256,
  SLICES_PER_THREAD = 4,
  IDLE_NANOSECONDS = 2000000, /* how long a worker looks for work before it sleeps */
  WORTH_WAKING_NANOSECONDS = 500000, /* a shorter burst of loops costs less than waking a worker and letting it spin */
  LONG_NANOSECONDS = 400000, /* a loop that took longer last time is shared out in small slices */
  SMALL_SLICES_PER_THREAD = 32,
  LOOPS_REMEMBERED = 251,
};

/* TVM's TVMParallelGroupEnv and FTVMParallelLambda. No kernel uses barriers, so `sync_handle` stays null. */
typedef struct {
  void *sync_handle;
  int32_t task_count;
} Group;
typedef int (*Task)(int index, Group *group, void *closure);

typedef struct Pool Pool;

/* Worker i runs task i, so that it finds the rows of the last loop in its cache. Task 0 is the caller's. */
typedef struct {
  _Alignas(128) atomic_bool unclaimed;
  atomic_int next_slice; /* of its share of a long loop */
  Thread thread;
  Pool *pool;
} Worker;

struct Pool {
  Worker workers[MAX_THREADS];
  atomic_int wanted;
  int started;
  int64_t process; /* in which they were started */
  atomic_bool stopping;
  atomic_int sleepers;
  Monitor wakeup;

  _Alignas(128) struct {
    Task task;
    void *closure;
    Group group;
    atomic_int unfinished;
    atomic_bool failed;
  } job;

  _Alignas(128) atomic_bool busy;
  /* Loops that follow each other more closely than workers fall asleep. Whoever holds `busy` owns this. */
  struct {
    int64_t start;
    int64_t end;
    int64_t last_length;
  } burst;
  bool was_long[LOOPS_REMEMBERED]; /* by a hash of the task; the holder of `busy` owns this too */
};

/* One turn of a busy wait. True when it gave the core away. */
static bool spin(unsigned turn) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
  if (turn % SPINS_PER_YIELD) return false;
  yield_core();
  return true;
}

static void run_task(Pool *pool, int index) {
  if (pool->job.task(index, &pool->job.group, pool->job.closure) != 0) pool->job.failed = true;
  atomic_fetch_sub(&pool->job.unfinished, 1);
}

static void claim_and_run(Pool *pool, int index) {
  Worker *worker = &pool->workers[index];
  if (worker->unclaimed && atomic_exchange(&worker->unclaimed, false)) run_task(pool, index);
}

static void wait_for_work(Pool *pool, Worker *self) {
  int64_t deadline = 0;
  for (unsigned turn = 1; !self->unclaimed && !pool->stopping; turn++) {
    if (!spin(turn)) continue;
    if (!deadline) deadline = nanoseconds() + IDLE_NANOSECONDS;
    if (nanoseconds() < deadline) continue;
    enter_monitor(&pool->wakeup);
    pool->sleepers++;
    if (!self->unclaimed && !pool->stopping) wait_in_monitor(&pool->wakeup);
    pool->sleepers--;
    leave_monitor(&pool->wakeup);
    deadline = 0;
  }
}

static ThreadResult work(void *argument) {
  Worker *self = argument;
  Pool *pool = self->pool;
  while (!pool->stopping) {
    wait_for_work(pool, self);
    claim_and_run(pool, (int)(self - pool->workers));
  }
  return 0;
}

static void wake_sleepers(Pool *pool) {
  if (!pool->sleepers) return;
  enter_monitor(&pool->wakeup);
  notify_all(&pool->wakeup);
  leave_monitor(&pool->wakeup);
}

/* If the system refuses a thread, the pool does with fewer. */
static void start_workers(Pool *pool) {
  for (; pool->started < pool->wanted; pool->started++) {
    Worker *worker = &pool->workers[pool->started];
    worker->pool = pool;
    if (!start_thread(&worker->thread, work, worker)) break;
  }
  pool->wanted = pool->started;
}

static int share_out(Pool *pool, Task task, void *closure) {
  if (pool->started < pool->wanted) start_workers(pool);
  pool->job.task = task;
  pool->job.closure = closure;
  pool->job.group.task_count = pool->started;
  atomic_store_explicit(&pool->job.unfinished, pool->started, memory_order_relaxed);
  atomic_store_explicit(&pool->job.failed, false, memory_order_relaxed);
  for (int index = 1; index < pool->started; index++) {
    atomic_store_explicit(&pool->workers[index].unclaimed, true, memory_order_release);
  }
  atomic_thread_fence(memory_order_seq_cst);
  wake_sleepers(pool);
  run_task(pool, 0);
  /* A worker that has not begun by now is asleep or has no core, and is not worth waiting for. */
  for (int index = 1; index < pool->started; index++) claim_and_run(pool, index);
  for (unsigned turn = 1; pool->job.unfinished; turn++) spin(turn);
  return pool->job.failed ? -1 : 0;
}

typedef struct {
  Task task;
  void *closure;
  Pool *pool;
} LongLoop;

/* A thread that has done its own share helps the others, whose cores may be slower or have other work. */
static int take_slices(int index, Group *group, void *argument) {
  LongLoop *loop = argument;
  Group slices = {NULL, SMALL_SLICES_PER_THREAD * group->task_count};
  for (int turn = 0; turn < group->task_count; turn++) {
    int owner = (index + turn) % group->task_count;
    for (int slice; (slice = loop->pool->workers[owner].next_slice++) < SMALL_SLICES_PER_THREAD;) {
      if (loop->task(owner * SMALL_SLICES_PER_THREAD + slice, &slices, loop->closure) != 0) return -1;
    }
  }
  return 0;
}

static int share_out_slices(Pool *pool, Task task, void *closure) {
  for (int index = 0; index < pool->wanted; index++) pool->workers[index].next_slice = 0;
  return share_out(pool, take_slices, &(LongLoop){task, closure, pool});
}

/* A loop that its caller has begun alone, a slice at a time. */
typedef struct {
  Task task;
  void *closure;
  Group slices;
  int next;
} Begun;

static int finish_slices(int index, Group *group, void *argument) {
  Begun *loop = argument;
  for (int slice = loop->next + index; slice < loop->slices.task_count; slice += group->task_count) {
    if (loop->task(slice, &loop->slices, loop->closure) != 0) return -1;
  }
  return 0;
}

/* A model that is fed small inputs now and then, as a stream of audio is, runs on its caller alone. */
static int wake_if_worthwhile(Pool *pool, Task task, void *closure) {
  int64_t now = nanoseconds();
  if (now - pool->burst.end > IDLE_NANOSECONDS) {
    pool->burst.last_length = pool->burst.end ? pool->burst.end - pool->burst.start : INT64_MAX;
    pool->burst.start = now;
  }
  if (pool->burst.last_length > WORTH_WAKING_NANOSECONDS) return share_out(pool, task, closure);
  Begun loop = {task, closure, {NULL, SLICES_PER_THREAD * pool->wanted}, 0};
  for (; loop.next < loop.slices.task_count; loop.next++) {
    bool is_time_to_look = (loop.next & (loop.next - 1)) == 0; /* ever more seldom */
    if (is_time_to_look && nanoseconds() - pool->burst.start > WORTH_WAKING_NANOSECONDS) {
      return share_out(pool, finish_slices, &loop);
    }
    if (task(loop.next, &loop.slices, closure) != 0) return -1;
  }
  return 0;
}

/* A new pool has no workers, and neither has a forked child's. Each starts them when it needs them. */
static void notice_new_process(Pool *pool) {
  if (pool->process == process_id()) return;
  pool->process = process_id();
  for (int index = 1; index < pool->started; index++) pool->workers[index].unclaimed = false;
  pool->started = 1;
  pool->sleepers = 0;
  open_monitor(&pool->wakeup);
}

/* A loop can be cut into any number of tasks. A caller that finds the pool busy does the whole of it alone.
 *
 * `has_launched` is false at the start of a run. Within one there is no fork to look for. */
static int launch(Pool *pool, Task task, void *closure, bool *has_launched) {
  if (pool->wanted == 1 || atomic_exchange(&pool->busy, true)) return task(0, &(Group){NULL, 1}, closure);
  if (!*has_launched) notice_new_process(pool);
  *has_launched = true;
  bool is_awake = !pool->sleepers && pool->started == pool->wanted;
  bool *was_long = &pool->was_long[(uintptr_t)task / 16 % LOOPS_REMEMBERED];
  int64_t earlier_end = pool->burst.end;
  int status = (!is_awake ? wake_if_worthwhile : *was_long ? share_out_slices : share_out)(pool, task, closure);
  pool->burst.end = nanoseconds();
  /* That counts the gap before the loop too, which is short while the workers are awake, and saves a look at the clock. */
  if (is_awake) *was_long = pool->burst.end - earlier_end > LONG_NANOSECONDS;
  atomic_store_explicit(&pool->busy, false, memory_order_release);
  return status;
}

static void open_pool(Pool *pool, int threads) {
  memset(pool, 0, sizeof *pool);
  pool->wanted = threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads;
}

static void close_pool(Pool *pool) {
  notice_new_process(pool);
  pool->stopping = true;
  wake_sleepers(pool);
  for (int index = 1; index < pool->started; index++) join_thread(pool->workers[index].thread);
}
