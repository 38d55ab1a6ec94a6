/* system.h on Windows. */
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

enum { LONGEST_PATH = 4096 };

static bool fail_with_last_error(Failure *failure, const char *action, const char *path) {
  DWORD error = GetLastError();
  char reason[256] = "";
  DWORD options = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
  FormatMessageA(options, NULL, error, 0, reason, sizeof reason, NULL);
  return fail(failure, BAD_INPUT, "cannot %s %s: %s(error %lu)", action, path, reason, error);
}

/* While it is open, nobody can change or rename the file. `resolved` receives its full path, without links. */
static HANDLE open_file(const char *path, wchar_t resolved[static LONGEST_PATH]) {
  if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, resolved, LONGEST_PATH)) return NULL;
  HANDLE file = CreateFileW(resolved, GENERIC_READ, FILE_SHARE_READ, NULL, OPEN_EXISTING, 0, NULL);
  if (file == INVALID_HANDLE_VALUE) return NULL;
  DWORD length = GetFinalPathNameByHandleW(file, resolved, LONGEST_PATH, 0);
  if (length && length < LONGEST_PATH) return file;
  CloseHandle(file);
  return NULL;
}

bool relay_onnx_map(const char *path, Bytes *contents, Failure *failure) {
  HANDLE file = open_file(path, (wchar_t[LONGEST_PATH]){0});
  if (!file) return fail_with_last_error(failure, "read", path);
  LARGE_INTEGER size;
  HANDLE mapping = GetFileSizeEx(file, &size) ? CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL) : NULL;
  const char *data = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0) : NULL;
  if (data) {
    *contents = (Bytes){data, (size_t)size.QuadPart};
  } else {
    fail_with_last_error(failure, "read", path);
  }
  if (mapping) CloseHandle(mapping);
  CloseHandle(file);
  return data;
}

void relay_onnx_unmap(Bytes file) {
  if (file.data) UnmapViewOfFile(file.data);
}

char *relay_onnx_beside(const char *library, const char *name) {
  wchar_t resolved[LONGEST_PATH];
  HANDLE file = open_file(library, resolved);
  if (!file) return NULL;
  CloseHandle(file);
  int size = WideCharToMultiByte(CP_UTF8, 0, resolved, -1, NULL, 0, NULL, NULL);
  char *path = size ? malloc((size_t)size + strlen(name)) : NULL;
  if (!path) return NULL;
  WideCharToMultiByte(CP_UTF8, 0, resolved, -1, path, size, NULL, NULL);
  strcpy(strrchr(path, '\\') + 1, name);
  return path;
}

bool relay_onnx_check_binary(const char *path, Bytes file, Failure *failure) {
  return check_magic(path, file, "MZ", failure);
}

/* The loader knows a library by its path, so the file stays open, and no other can take its place. */
bool relay_onnx_open_code(const char *path, Bytes file, Bytes skipped, Code *code, Failure *failure) {
  (void)file, (void)skipped;
  wchar_t resolved[LONGEST_PATH];
  HANDLE held = open_file(path, resolved);
  *code = (Code){held ? LoadLibraryW(resolved) : NULL, (intptr_t)held};
  if (code->handle) return true;
  fail_with_last_error(failure, "load", path);
  if (held) CloseHandle(held);
  return false;
}

const void *relay_onnx_find_symbol(Code code, const char *name) {
  return (const void *)GetProcAddress(code.handle, name);
}

void relay_onnx_close_code(Code code) {
  FreeLibrary(code.handle);
  CloseHandle((HANDLE)code.file);
}
