/* system.h on Linux and macOS, and without threads on WebAssembly. */
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#if defined(__linux__)
#include <sys/mman.h>
#include <sys/syscall.h>
#endif

/* Large tensors ask for huge pages, which spare the TLB and fill the caches evenly. */
static inline void *allocate_aligned(size_t alignment, size_t size) {
#if defined(MADV_HUGEPAGE)
  enum { HUGE_PAGE = 2 << 20 };
  void *memory;
  if (size >= HUGE_PAGE && posix_memalign(&memory, HUGE_PAGE, size) == 0) {
    madvise(memory, size - size % HUGE_PAGE, MADV_HUGEPAGE);
    return memory;
  }
#endif
  return aligned_alloc(alignment, size);
}

static inline void free_aligned(void *memory) { free(memory); }

static inline int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void fill_with_entropy(void *memory, size_t size) {
#if defined(__linux__)
  /* glibc has no function for this before 2.25, and Linux no call before 3.17. */
  if (syscall(SYS_getrandom, memory, size, 0) == (long)size) return;
  for (size_t byte = 0; byte < size; byte++) ((char *)memory)[byte] = (char)(nanoseconds() >> byte % 8 * 8);
#else
  arc4random_buf(memory, size);
#endif
}

#if !defined(__wasm__)
#include <pthread.h>
#include <sched.h>
#include <signal.h>

typedef pthread_t Thread;
typedef void *ThreadResult;

typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t condition;
} Monitor;

/* Signals are left to the program's own threads. */
static inline bool start_thread(Thread *thread, ThreadResult (*function)(void *), void *argument) {
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes) != 0) return false;
  pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES); /* musl and macOS would give too little */
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  bool has_started = pthread_create(thread, &attributes, function, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return has_started;
}

static inline void join_thread(Thread thread) { pthread_join(thread, NULL); }
static inline void yield_core(void) { sched_yield(); }
static inline int64_t process_id(void) { return getpid(); }

static inline void open_monitor(Monitor *monitor) {
  pthread_mutex_init(&monitor->mutex, NULL);
  pthread_cond_init(&monitor->condition, NULL);
}

static inline void enter_monitor(Monitor *monitor) { pthread_mutex_lock(&monitor->mutex); }
static inline void leave_monitor(Monitor *monitor) { pthread_mutex_unlock(&monitor->mutex); }
static inline void wait_in_monitor(Monitor *monitor) { pthread_cond_wait(&monitor->condition, &monitor->mutex); }
static inline void notify_all(Monitor *monitor) { pthread_cond_broadcast(&monitor->condition); }
#endif
