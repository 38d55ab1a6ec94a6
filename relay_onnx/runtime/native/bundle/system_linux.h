/* system.h on Linux. */
#include <elf.h>
#include <sys/syscall.h>

#include "system_posix.h"

#if defined(__x86_64__)
#define FEATURES_LABEL "flags"
#else
#define FEATURES_LABEL "Features"
#endif

enum { CLOSE_ON_EXEC = 1 };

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
  if (!check_magic(path, file, ELFMAG "\2", failure)) return false; /* of 64 bits */
  return (file.size >= sizeof *header && is_whole(file, header)) || is_damaged(path, failure);
}

int relay_onnx_private_copy(Bytes file, Bytes skipped, char path[static 32], Failure *failure) {
  size_t start = (size_t)(skipped.data - file.data);
  int descriptor = (int)syscall(SYS_memfd_create, "relay_onnx", CLOSE_ON_EXEC); /* glibc wraps it from 2.27 on */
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

/* The descriptor stays open, because dlopen knows the code by a name with that number in it. */
bool relay_onnx_open_code(const char *path, Bytes file, Bytes skipped, Code *code, Failure *failure) {
  char copy[32];
  int descriptor = relay_onnx_private_copy(file, skipped, copy, failure);
  return descriptor >= 0 && open_copy(path, copy, descriptor, code, failure);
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
  if (!check_architecture(path, architecture, failure)) return false;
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
