/* The library's file and the machine: everything that is checked before TVM is involved. */
#define _GNU_SOURCE
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"
#include "relay_onnx.h"

enum { FORMAT = 1 };
static const char NOTE_OWNER[] = "relay_onnx";

static _Thread_local char last_error[1024];

const char *relay_onnx_last_error(void) { return last_error; }

bool relay_onnx_fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  return false;
}

bool relay_onnx_map(const char *path, Bytes *file) {
  struct stat status;
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return relay_onnx_fail("cannot read %s: %s", path, strerror(errno));
  bool is_file = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) && status.st_size > 0;
  void *data = is_file ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, descriptor, 0) : MAP_FAILED;
  if (data == MAP_FAILED) {
    relay_onnx_fail("cannot read %s: %s", path, is_file ? strerror(errno) : "it is empty, or not a file");
  } else {
    *file = (Bytes){data, (size_t)status.st_size};
  }
  close(descriptor);
  return data != MAP_FAILED;
}

void relay_onnx_unmap(Bytes file) {
  if (file.data) munmap((void *)file.data, file.size);
}

static bool holds(Bytes file, uint64_t offset, uint64_t size) {
  return offset <= file.size && size <= file.size - offset;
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

static uint64_t rounded_up(uint64_t size, uint64_t multiple) { return (size + multiple - 1) / multiple * multiple; }

/* Our note in a segment of notes, if it is there: its type, and its contents. */
static bool find_note(Bytes file, const Elf64_Phdr *segment, uint32_t *type, Bytes *contents) {
  uint64_t alignment = segment->p_align == 8 ? 8 : 4, end = segment->p_offset + segment->p_filesz;
  Elf64_Nhdr note;
  for (uint64_t position = segment->p_offset; segment->p_filesz && position + sizeof note <= end;) {
    memcpy(&note, file.data + position, sizeof note);
    const char *owner = file.data + position + sizeof note;
    uint64_t start = rounded_up(position + sizeof note + note.n_namesz, alignment);
    if (start + note.n_descsz > end) return false;
    if (note.n_namesz == sizeof NOTE_OWNER && memcmp(owner, NOTE_OWNER, sizeof NOTE_OWNER) == 0) {
      *type = note.n_type;
      *contents = (Bytes){file.data + start, note.n_descsz};
      return true;
    }
    position = rounded_up(start + note.n_descsz, alignment);
  }
  return false;
}

bool relay_onnx_read_note(const char *path, Bytes file, Bytes *description, size_t *weights_offset) {
  const Elf64_Ehdr *header = (const Elf64_Ehdr *)file.data;
  if (file.size < EI_NIDENT || memcmp(file.data, ELFMAG, SELFMAG) != 0 || header->e_ident[EI_CLASS] != ELFCLASS64) {
    return relay_onnx_fail("%s is not a compiled model", path);
  }
  if (file.size < sizeof *header || !is_whole(file, header)) return relay_onnx_fail("%s is truncated or damaged", path);

  const Elf64_Phdr *first = (const Elf64_Phdr *)(file.data + header->e_phoff), *end = first + header->e_phnum;
  const Elf64_Phdr *segment = first;
  uint32_t format = 0;
  Bytes note = {0};
  while (segment < end && !(segment->p_type == PT_NOTE && find_note(file, segment, &format, &note))) segment++;
  if (segment == end) return relay_onnx_fail("%s is a binary that relay-onnx did not make", path);
  if (format != FORMAT) return relay_onnx_fail("%s has format version %u, and this reads %d", path, format, FORMAT);

  uint64_t distance;
  if (note.size >= sizeof distance) {
    memcpy(&distance, note.data, sizeof distance);
    *description = (Bytes){note.data + sizeof distance, note.size - sizeof distance};
    uint64_t address = segment->p_vaddr + (uint64_t)(note.data - file.data) - segment->p_offset + distance;
    for (segment = first; segment < end; segment++) {
      if (segment->p_type == PT_LOAD && address - segment->p_vaddr < segment->p_filesz) {
        *weights_offset = segment->p_offset + address - segment->p_vaddr;
        return true;
      }
    }
  }
  return relay_onnx_fail("%s is truncated or damaged", path);
}

static bool write_at(int descriptor, Bytes file, size_t offset, size_t end) {
  while (offset < end) {
    ssize_t written = pwrite(descriptor, file.data + offset, end - offset, (off_t)offset);
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) offset += (size_t)written;
  }
  return true;
}

int relay_onnx_private_copy(Bytes file, Bytes skipped) {
  size_t start = (size_t)(skipped.data - file.data);
  int descriptor = memfd_create("relay_onnx", MFD_CLOEXEC);
  if (descriptor < 0) descriptor = open(P_tmpdir, O_TMPFILE | O_RDWR | O_CLOEXEC, 0700);
  if (descriptor >= 0 && write_at(descriptor, file, 0, start) &&
      write_at(descriptor, file, start + skipped.size, file.size)) {
    return descriptor;
  }
  relay_onnx_fail("cannot copy the library's code: %s", strerror(errno));
  if (descriptor >= 0) close(descriptor);
  return -1;
}

bool relay_onnx_cpu_has(const char *feature) {
#if defined(__x86_64__)
  const char *label = "flags";
#else
  const char *label = "Features";
#endif
  FILE *info = fopen("/proc/cpuinfo", "re");
  if (!info) return true;
  char *line = NULL, *rest = NULL;
  size_t capacity = 0;
  bool is_listed = false, has = false;
  while (!is_listed && getline(&line, &capacity, info) > 0) is_listed = strncmp(line, label, strlen(label)) == 0;
  for (char *word = is_listed ? strtok_r(line, " \t\n", &rest) : NULL; word; word = strtok_r(NULL, " \t\n", &rest)) {
    has = has || strcmp(word, feature) == 0;
  }
  free(line);
  fclose(info);
  return has || !is_listed;
}

int relay_onnx_cores(void) {
  cpu_set_t allowed;
  long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
  long quota, period;
  FILE *limit = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (limit && fscanf(limit, "%ld %ld", &quota, &period) == 2 && period > 0 && quota / period < cores) {
    cores = (quota + period - 1) / period;
  }
  if (limit) fclose(limit);
  return cores < 1 ? 1 : (int)cores;
}
