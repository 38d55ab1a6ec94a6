/* What Linux and macOS have in common of system.h. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

bool relay_onnx_map(const char *path, Bytes *file, Failure *failure) {
  struct stat status;
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return fail(failure, BAD_INPUT, "cannot read %s: %s", path, strerror(errno));
  bool is_file = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) && status.st_size > 0;
  void *data = is_file ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, descriptor, 0) : MAP_FAILED;
  if (data == MAP_FAILED) {
    fail(failure, BAD_INPUT, "cannot read %s: %s", path, is_file ? strerror(errno) : "it is empty, or not a file");
  } else {
    *file = (Bytes){data, (size_t)status.st_size};
  }
  close(descriptor);
  return data != MAP_FAILED;
}

void relay_onnx_unmap(Bytes file) {
  if (file.data) munmap((void *)file.data, file.size);
}

char *relay_onnx_beside(const char *library, const char *name) {
  char folder[PATH_MAX];
  char *path;
  if (!realpath(library, folder)) return NULL;
  *strrchr(folder, '/') = '\0';
  return asprintf(&path, "%s/%s", folder, name) < 0 ? NULL : path;
}

static bool write_at(int descriptor, Bytes file, size_t offset, size_t end) {
  while (offset < end) {
    ssize_t written = pwrite(descriptor, file.data + offset, end - offset, (off_t)offset);
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) offset += (size_t)written;
  }
  return true;
}

/* It takes the copy's descriptor over. */
static bool open_copy(const char *path, const char *copy, int descriptor, Code *code, Failure *failure) {
  *code = (Code){dlopen(copy, RTLD_NOW), descriptor};
  if (code->handle) return true;
  close(descriptor);
  return fail(failure, BAD_INPUT, "cannot load %s: %s", path, dlerror());
}

const void *relay_onnx_find_symbol(Code code, const char *name) { return dlsym(code.handle, name); }

void relay_onnx_close_code(Code code) {
  dlclose(code.handle);
  close((int)code.file);
}
