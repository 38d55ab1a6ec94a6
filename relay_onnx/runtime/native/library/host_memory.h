/* The part of a device that lies in the host's own memory. */
#include "context.h"

static bool device_is_host(void) { return true; }

static void *device_allocate(Context *context, size_t size) { return host_allocate(context, size); }

static void device_free(const Model *model, void *data) {
  (void)model;
  free_aligned(data);
}

static bool device_copy(Context *context, void *to, bool to_device, const void *from, bool from_device, size_t size) {
  (void)context, (void)to_device, (void)from_device;
  memcpy(to, from, size);
  return true;
}

static bool device_finish(Context *context) {
  (void)context;
  return true;
}

static void device_leave(Context *context) { (void)context; }
