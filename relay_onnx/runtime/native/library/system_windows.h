/* system.h on Windows. */
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

/* The C library declares it only on request. */
int rand_s(unsigned *number);

static inline void *allocate_aligned(size_t alignment, size_t size) { return _aligned_malloc(size, alignment); }
static inline void free_aligned(void *memory) { _aligned_free(memory); }

static inline int64_t nanoseconds(void) {
  LARGE_INTEGER ticks;
  LARGE_INTEGER rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return (int64_t)((double)ticks.QuadPart * 1e9 / (double)rate.QuadPart);
}

static inline void fill_with_entropy(void *memory, size_t size) {
  for (size_t byte = 0; byte < size; byte++) {
    unsigned number = 0;
    rand_s(&number);
    ((char *)memory)[byte] = (char)number;
  }
}

typedef HANDLE Thread;
typedef DWORD ThreadResult;

typedef struct {
  SRWLOCK lock;
  CONDITION_VARIABLE condition;
} Monitor;

static inline bool start_thread(Thread *thread, ThreadResult (*function)(void *), void *argument) {
  *thread = CreateThread(NULL, THREAD_STACK_BYTES, function, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  return *thread;
}

static inline void join_thread(Thread thread) {
  WaitForSingleObject(thread, INFINITE);
  CloseHandle(thread);
}

static inline void yield_core(void) { SwitchToThread(); }
static inline int64_t process_id(void) { return GetCurrentProcessId(); }

static inline void open_monitor(Monitor *monitor) { *monitor = (Monitor){SRWLOCK_INIT, CONDITION_VARIABLE_INIT}; }
static inline void enter_monitor(Monitor *monitor) { AcquireSRWLockExclusive(&monitor->lock); }
static inline void leave_monitor(Monitor *monitor) { ReleaseSRWLockExclusive(&monitor->lock); }
static inline void notify_all(Monitor *monitor) { WakeAllConditionVariable(&monitor->condition); }

static inline void wait_in_monitor(Monitor *monitor) {
  SleepConditionVariableSRW(&monitor->condition, &monitor->lock, INFINITE, 0);
}
