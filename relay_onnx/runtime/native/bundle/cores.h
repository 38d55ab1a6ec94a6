/* How many cores this process may use. */
#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

static long usable_cores(void) {
  DWORD_PTR allowed = 1;
  DWORD_PTR present;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present);
  return allowed ? __builtin_popcountll(allowed) : (long)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

#elif defined(__linux__)
#include <sched.h>
#include <unistd.h>

#include "cgroups.h"

static long usable_cores(void) {
  cpu_set_t allowed;
  long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
  return least(cores, cpu_quota(""));
}

#else
#include <unistd.h>

static long usable_cores(void) { return sysconf(_SC_NPROCESSORS_ONLN); }
#endif
