/* The threads on which a library runs its parallel loops. This is linked into every Relax library.
 *
 * It stands in for TVM's pool, which hangs after fork, changes the affinity of the calling thread, starts a full
 * set of workers for each thread that calls it, and loses errors when it has one thread.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>
#include <tvm/ffi/c_api.h>

enum {
  MAX_THREADS = 256,
  SPINS_PER_YIELD = 256,
  SLICES_PER_THREAD = 4,
  IDLE_NANOSECONDS = 2000000, /* how long a worker looks for work before it sleeps */
  WORTH_WAKING_NANOSECONDS = 500000, /* a shorter burst of loops costs less than waking a worker and letting it spin */
};

/* TVM's TVMParallelGroupEnv and FTVMParallelLambda. No kernel uses barriers, so `sync_handle` stays null. */
typedef struct {
  void *sync_handle;
  int32_t task_count;
} Group;
typedef int (*Task)(int index, Group *group, void *closure);

/* Worker i runs task i, so that it finds the rows of the last loop in its cache. Task 0 is the caller's. */
typedef struct {
  _Alignas(128) atomic_bool unclaimed;
  pthread_t thread;
} Worker;

static Worker workers[MAX_THREADS];
static atomic_int wanted = 1;
static int started = 1;
static atomic_bool busy, stopping;
static atomic_int sleepers;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wakeup = PTHREAD_COND_INITIALIZER;

static _Alignas(128) struct {
  Task task;
  void *closure;
  Group group;
  atomic_int unfinished;
  atomic_bool failed;
  TVMFFIObjectHandle error;
} job;

/* Loops that follow each other more closely than workers fall asleep. Whoever holds `busy` owns this. */
static struct {
  int64_t start, end, last_length;
} burst;

/* One turn of a busy wait. True when it gave the core away. */
static bool spin(unsigned turn) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
  if (turn % SPINS_PER_YIELD) return false;
  sched_yield();
  return true;
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void run(int index) {
  if (job.task(index, &job.group, job.closure) != 0) {
    TVMFFIObjectHandle error = NULL; /* TVM keeps an error in the thread that raised it */
    TVMFFIErrorMoveFromRaised(&error);
    if (atomic_exchange(&job.failed, true)) {
      TVMFFIObjectDecRef(error);
    } else {
      job.error = error;
    }
  }
  atomic_fetch_sub(&job.unfinished, 1);
}

static void claim_and_run(int index) {
  if (workers[index].unclaimed && atomic_exchange(&workers[index].unclaimed, false)) run(index);
}

static void wait_for_work(Worker *self) {
  int64_t deadline = 0;
  for (unsigned turn = 1; !self->unclaimed && !stopping; turn++) {
    if (!spin(turn)) continue;
    if (!deadline) deadline = nanoseconds() + IDLE_NANOSECONDS;
    if (nanoseconds() < deadline) continue;
    pthread_mutex_lock(&mutex);
    sleepers++;
    if (!self->unclaimed && !stopping) pthread_cond_wait(&wakeup, &mutex);
    sleepers--;
    pthread_mutex_unlock(&mutex);
    deadline = 0;
  }
}

static void *work(void *argument) {
  Worker *self = argument;
  while (!stopping) {
    wait_for_work(self);
    claim_and_run((int)(self - workers));
  }
  return NULL;
}

static void wake_sleepers(void) {
  if (!sleepers) return;
  pthread_mutex_lock(&mutex);
  pthread_cond_broadcast(&wakeup);
  pthread_mutex_unlock(&mutex);
}

/* Signals are left to the program's own threads. If the system refuses a thread, the pool does with fewer. */
static void start_workers(void) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  while (started < wanted && pthread_create(&workers[started].thread, NULL, work, &workers[started]) == 0) started++;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  wanted = started;
}

static int share_out(Task task, void *closure) {
  if (started < wanted) start_workers();
  job.task = task;
  job.closure = closure;
  job.group.task_count = started;
  atomic_store_explicit(&job.unfinished, started, memory_order_relaxed);
  atomic_store_explicit(&job.failed, false, memory_order_relaxed);
  for (int index = 1; index < started; index++) {
    atomic_store_explicit(&workers[index].unclaimed, true, memory_order_release);
  }
  atomic_thread_fence(memory_order_seq_cst);
  wake_sleepers();
  run(0);
  /* A worker that has not begun by now is asleep or has no core, and is not worth waiting for. */
  for (int index = 1; index < started; index++) claim_and_run(index);
  for (unsigned turn = 1; job.unfinished; turn++) spin(turn);
  bool failed = job.failed;
  if (failed && job.error) {
    TVMFFIErrorSetRaised(job.error);
    TVMFFIObjectDecRef(job.error);
  }
  return failed ? -1 : 0;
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
static int wake_if_worthwhile(Task task, void *closure) {
  int64_t now = nanoseconds();
  if (now - burst.end > IDLE_NANOSECONDS) {
    burst.last_length = burst.end ? burst.end - burst.start : INT64_MAX;
    burst.start = now;
  }
  if (burst.last_length > WORTH_WAKING_NANOSECONDS) return share_out(task, closure);
  Begun loop = {task, closure, {NULL, SLICES_PER_THREAD * wanted}, 0};
  for (; loop.next < loop.slices.task_count; loop.next++) {
    bool is_time_to_look = (loop.next & (loop.next - 1)) == 0; /* ever more seldom */
    if (is_time_to_look && nanoseconds() - burst.start > WORTH_WAKING_NANOSECONDS) {
      return share_out(finish_slices, &loop);
    }
    if (task(loop.next, &loop.slices, closure) != 0) return -1;
  }
  return 0;
}

/* A loop can be cut into any number of tasks. A caller that finds the pool busy does the whole of it alone. */
static int launch(Task task, void *closure, int suggested_count) {
  (void)suggested_count;
  if (wanted == 1 || atomic_exchange(&busy, true)) return task(0, &(Group){NULL, 1}, closure);
  int status = sleepers || started < wanted ? wake_if_worthwhile(task, closure) : share_out(task, closure);
  burst.end = nanoseconds();
  atomic_store_explicit(&busy, false, memory_order_release);
  return status;
}

/* Kernels launch through this pointer. Being hidden keeps TVM from overwriting it when it loads the library. */
__attribute__((visibility("hidden"))) int (*__TVMBackendParallelLaunch)(Task, void *, int) = launch;

/* The module's function `use_threads(count)`, to be called once, before the first run. */
__attribute__((visibility("default"))) int __tvm_ffi_use_threads(void *self, const TVMFFIAny *arguments, int32_t count,
                                                                 TVMFFIAny *result) {
  (void)self, (void)count, (void)result;
  int64_t threads = arguments[0].v_int64;
  wanted = threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : (int)threads;
  return 0;
}

/* A forked child has none of the workers, and starts its own when it needs them. */
static void forget_workers(void) {
  for (int index = 1; index < started; index++) workers[index].unclaimed = false;
  started = 1;
  sleepers = 0;
  busy = false;
  pthread_mutex_init(&mutex, NULL);
  pthread_cond_init(&wakeup, NULL);
}

__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, forget_workers); }

__attribute__((destructor)) static void on_unload(void) {
  for (unsigned turn = 1; atomic_exchange(&busy, true); turn++) spin(turn);
  stopping = true;
  wake_sleepers();
  for (int index = 1; index < started; index++) pthread_join(workers[index].thread, NULL);
}
