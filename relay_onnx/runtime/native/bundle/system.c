/* system.h, for the system that this is compiled for. */
#define _GNU_SOURCE
#include "system.h"

#if defined(_WIN32)
#include "system_windows.h"
#elif defined(__APPLE__)
#include "system_macos.h"
#else
#include "system_linux.h"
#endif
