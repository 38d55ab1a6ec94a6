/* The library's file and the machine: everything that is checked before TVM is involved. */
#define _GNU_SOURCE
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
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

static long least(long a, long b) { return a < b ? a : b; }

static FILE *open_in(const char *folder, const char *name) {
  char path[PATH_MAX];
  return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

static bool lists_cpu(char *names) {
  for (char *name; (name = strsep(&names, ","));) {
    if (strcmp(name, "cpu") == 0) return true;
  }
  return false;
}

/* Reads up to two numbers. Those that are not there stay as they were. */
static void read_numbers(const char *folder, const char *name, long *first, long *second) {
  FILE *file = open_in(folder, name);
  if (!file) return;
  if (fscanf(file, "%ld", first) == 1 && second && fscanf(file, "%ld", second) != 1) *second = 0;
  fclose(file);
}

static long quota_of(const char *folder, int version) {
  long quota = 0;
  long period = 0;
  if (version == 2) {
    read_numbers(folder, "cpu.max", &quota, &period);
  } else {
    read_numbers(folder, "cpu.cfs_quota_us", &quota, NULL);
    read_numbers(folder, "cpu.cfs_period_us", &period, NULL);
  }
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : LONG_MAX;
}

/* This process's group in that version of cgroups, to be freed. NULL if it has none. */
static char *own_group(const char *root, int version) {
  FILE *file = open_in(root, "proc/self/cgroup");
  if (!file) return NULL;
  char *group = NULL;
  char *line = NULL;
  size_t capacity = 0;
  while (!group && getline(&line, &capacity, file) > 0) {
    char *rest = line;
    strsep(&rest, ":");
    char *names = strsep(&rest, ":");
    if (rest && (version == 2 ? !*names : lists_cpu(names))) group = strndup(rest, strcspn(rest, "\n"));
  }
  free(line);
  fclose(file);
  return group;
}

/* The part of a group's path below `top`, or NULL if it is not there. */
static const char *part_below(const char *group, const char *top) {
  size_t length = strcmp(top, "/") ? strlen(top) : 0;
  if (strncmp(group, top, length) || (group[length] && group[length] != '/')) return NULL;
  return strncmp(group, "/../", 4) && strcmp(group, "/..") ? group + length : NULL;
}

/* The least quota from this process's group up to `top`, the group that is mounted at `mount`. */
static long quota_in_mount(const char *root, int version, const char *top, const char *mount) {
  char *group = own_group(root, version);
  const char *below = group ? part_below(group, top) : "";
  char folder[PATH_MAX];
  long quota = LONG_MAX;
  if (below && snprintf(folder, sizeof folder, "%s%s%s", root, mount, below) < (int)sizeof folder) {
    char *levels = folder + strlen(root) + strlen(mount);
    for (char *end = levels + strlen(levels); end; end = strrchr(levels, '/')) {
      *end = '\0';
      quota = least(quota, quota_of(folder, version));
    }
  }
  free(group);
  return quota;
}

/* The list of mounts has a space as \040. This changes the text in place. */
static char *unescaped(char *field) {
  char *to = field;
  for (const char *from = field; *from; to++) {
    bool is_escape = from[0] == '\\' && strspn(from + 1, "01234567") >= 3;
    *to = is_escape ? (char)((from[1] - '0') * 64 + (from[2] - '0') * 8 + (from[3] - '0')) : *from;
    from += is_escape ? 4 : 1;
  }
  *to = '\0';
  return field;
}

/* For a line of the list of mounts. */
static long quota_in_listed_mount(const char *root, char *line) {
  char *description = strstr(line, " - cgroup");
  if (!description) return LONG_MAX;
  *description = '\0';
  description += strlen(" - ");
  char *kind = strsep(&description, " ");
  strsep(&description, " ");
  char *options = strsep(&description, "\n");
  for (int skipped = 0; skipped < 3; skipped++) strsep(&line, " ");
  char *top = strsep(&line, " ");
  char *mount = strsep(&line, " ");
  int version = strcmp(kind, "cgroup2") ? 1 : 2;
  if (!mount || (version == 1 && !lists_cpu(options))) return LONG_MAX;
  return quota_in_mount(root, version, unescaped(top), unescaped(mount));
}

/* How many cores' worth of time this process's control groups allow. `root` goes before every path. */
static long cpu_quota(const char *root) {
  /* Some sandboxes do not list their mounts, so the usual ones count too. */
  long quota = quota_in_mount(root, 2, "/", "/sys/fs/cgroup");
  quota = least(quota, quota_in_mount(root, 1, "/", "/sys/fs/cgroup/cpu"));
  FILE *mounts = open_in(root, "proc/self/mountinfo");
  if (!mounts) return quota;
  char *line = NULL;
  size_t capacity = 0;
  while (getline(&line, &capacity, mounts) > 0) quota = least(quota, quota_in_listed_mount(root, line));
  free(line);
  fclose(mounts);
  return quota;
}

int relay_onnx_cores(void) {
  cpu_set_t allowed;
  long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
  cores = least(cores, cpu_quota(""));
  return cores < 1 ? 1 : (int)cores;
}
