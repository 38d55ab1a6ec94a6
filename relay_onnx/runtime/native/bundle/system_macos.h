/* system.h on macOS. */
#include "system_posix.h"

bool relay_onnx_check_binary(const char *path, Bytes file, Failure *failure) {
  return check_magic(path, file, "\xcf\xfa\xed\xfe", failure);
}

/* The copy is whole, since the signature covers every page. */
bool relay_onnx_open_code(const char *path, Bytes file, Bytes skipped, Code *code, Failure *failure) {
  (void)skipped;
  char copy[PATH_MAX];
  snprintf(copy, sizeof copy, "%s/relay_onnx.XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : P_tmpdir);
  int descriptor = mkostemp(copy, O_CLOEXEC);
  if (descriptor < 0) return fail(failure, BAD_INPUT, "cannot copy the library's code: %s", strerror(errno));
  bool ok = write_at(descriptor, file, 0, file.size);
  if (ok) {
    ok = open_copy(path, copy, descriptor, code, failure);
  } else {
    fail(failure, BAD_INPUT, "cannot copy the library's code: %s", strerror(errno));
    close(descriptor);
  }
  unlink(copy);
  return ok;
}
