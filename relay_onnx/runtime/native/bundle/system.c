/* system.h, on Linux. */
#define _GNU_SOURCE
#include "system.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cgroups.h"

#if defined(__x86_64__)
#define THIS_ARCHITECTURE "x86_64"
#define FEATURES_LABEL "flags"
#elif defined(__aarch64__)
#define THIS_ARCHITECTURE "aarch64"
#define FEATURES_LABEL "Features"
#else
#error "relay-onnx makes bundles for x86_64 and aarch64"
#endif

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

bool relay_onnx_map_weights(const char *library, const char *name, size_t size, Bytes *weights, Failure *failure) {
  char *path = strchr(name, '/') ? NULL : relay_onnx_beside(library, name);
  if (!path) return fail(failure, BAD_INPUT, "cannot find the weights of %s", library);
  bool ok = relay_onnx_map(path, weights, failure) && (weights->size == size || is_damaged(path, failure));
  free(path);
  return ok;
}

static bool is_whole(Bytes file, const Elf64_Ehdr *header) {
  if (!holds(file, header->e_shoff, (uint64_t)header->e_shnum * header->e_shentsize)) return false;
  if (header->e_phoff % 8 || !holds(file, header->e_phoff, header->e_phnum * sizeof(Elf64_Phdr))) return false;
  const Elf64_Phdr *segments = (const Elf64_Phdr *)(file.data + header->e_phoff);
  for (const Elf64_Phdr *segment = segments; segment < segments + header->e_phnum; segment++) {
    if (segment->p_filesz && !holds(file, segment->p_offset, segment->p_filesz)) return false;
    /* The dynamic section comes late in the file, so it is blank where a download reserved space and then stopped. */
    if (segment->p_type == PT_DYNAMIC && (!segment->p_filesz || !file.data[segment->p_offset])) return false;
  }
  return true;
}

bool relay_onnx_check_binary(const char *path, Bytes file, Failure *failure) {
  const Elf64_Ehdr *header = (const Elf64_Ehdr *)file.data;
  if (file.size < EI_NIDENT || memcmp(file.data, ELFMAG, SELFMAG) != 0 || header->e_ident[EI_CLASS] != ELFCLASS64) {
    return fail(failure, BAD_INPUT, "%s is not a compiled model", path);
  }
  return (file.size >= sizeof *header && is_whole(file, header)) || is_damaged(path, failure);
}

static bool write_at(int descriptor, Bytes file, size_t offset, size_t end) {
  while (offset < end) {
    ssize_t written = pwrite(descriptor, file.data + offset, end - offset, (off_t)offset);
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) offset += (size_t)written;
  }
  return true;
}

int relay_onnx_private_copy(Bytes file, Bytes skipped, char path[static 32], Failure *failure) {
  size_t start = (size_t)(skipped.data - file.data);
  int descriptor = memfd_create("relay_onnx", MFD_CLOEXEC);
  if (descriptor < 0) descriptor = open(P_tmpdir, O_TMPFILE | O_RDWR | O_CLOEXEC, 0700);
  if (descriptor >= 0 && write_at(descriptor, file, 0, start) &&
      write_at(descriptor, file, start + skipped.size, file.size)) {
    snprintf(path, 32, "/proc/self/fd/%d", descriptor);
    return descriptor;
  }
  fail(failure, BAD_INPUT, "cannot copy the library's code: %s", strerror(errno));
  if (descriptor >= 0) close(descriptor);
  return -1;
}

/* It is to be freed. NULL where the system does not say. */
static char *listed_features(void) {
  FILE *info = fopen("/proc/cpuinfo", "re");
  if (!info) return NULL;
  char *line = NULL;
  size_t capacity = 0;
  bool is_found = false;
  while (!is_found && getline(&line, &capacity, info) > 0) is_found = strstr(line, FEATURES_LABEL) == line;
  fclose(info);
  if (!is_found) free(line);
  return is_found ? line : NULL;
}

static bool has_word(const char *words, const char *word, size_t length) {
  for (size_t other; *(words += strspn(words, " \t\n")); words += other) {
    other = strcspn(words, " \t\n");
    if (other == length && memcmp(words, word, length) == 0) return true;
  }
  return false;
}

bool relay_onnx_check_cpu(const char *path, const char *architecture, const char *features, Failure *failure) {
  if (strcmp(architecture, THIS_ARCHITECTURE) != 0) {
    return fail(failure, BAD_INPUT, "%s was compiled for %s, and this machine is " THIS_ARCHITECTURE, path,
                architecture);
  }
  char *listed = listed_features();
  bool ok = true;
  for (size_t length; listed && ok && *(features += strspn(features, " ")); features += length) {
    length = strcspn(features, " ");
    ok = has_word(listed, features, length) ||
         fail(failure, BAD_INPUT, "%s needs a CPU feature that this machine lacks: %.*s", path, (int)length, features);
  }
  free(listed);
  return ok;
}

int relay_onnx_cores(void) {
  cpu_set_t allowed;
  long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
  cores = least(cores, cpu_quota(""));
  return cores < 1 ? 1 : (int)cores;
}
