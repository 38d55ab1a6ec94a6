/* The CPU quota of Linux's control groups, in either version. A part of cores.h. */
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
