#include "cpu/quota.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common.h"

enum { PATH_BYTES = 1024, MAX_CPUS = 1 << 20 };

// Reads the numbers that a file begins with. What is missing, or is "max", comes back as 0.
static void read_numbers(const char *folder, const char *name, long *numbers, int count) {
  char path[PATH_BYTES + 32], text[64] = "", *rest = text;
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (file && !fgets(text, sizeof text, file)) text[0] = 0;
  if (file) fclose(file);
  for (int i = 0; i < count; i++) numbers[i] = strtol(rest, &rest, 10);
}

static int64_t quota_of(const char *folder) {
  long time_and_period[2];
  read_numbers(folder, "cpu.max", time_and_period, 2);
  if (time_and_period[0] <= 0) {
    read_numbers(folder, "cpu.cfs_quota_us", &time_and_period[0], 1);
    read_numbers(folder, "cpu.cfs_period_us", &time_and_period[1], 1);
  }
  if (time_and_period[0] <= 0 || time_and_period[1] <= 0) return MAX_CPUS;
  return ffn_max(time_and_period[0] / time_and_period[1], 1);
}

// A container may mount one of the group's ancestors as the root, so the folder is the longest end of the group's path
// that exists. The limits of all the folders above it apply too.
static int64_t tightest_quota(const char *root, const char *controllers, const char *group) {
  char folder[PATH_BYTES];
  const int mount_length = snprintf(folder, sizeof folder / 2, "%s%s%s", root, *controllers ? "/" : "", controllers);
  if (mount_length >= PATH_BYTES / 2) return MAX_CPUS;
  char *path = folder + mount_length;
  for (; *group; group += 1 + strcspn(group + 1, "/")) {
    snprintf(path, sizeof folder / 2, "%s", group);
    if (access(folder, F_OK) == 0) break;
    *path = 0;
  }
  int64_t cpus = quota_of(folder);
  for (char *slash = strrchr(path, '/'); slash; slash = strrchr(path, '/')) {
    *slash = 0;
    cpus = ffn_min(cpus, quota_of(folder));
  }
  return cpus;
}

// Version 2 has no list of controllers. Version 1 mounts those that it joins under their list, and often under each.
static int64_t quota_in_hierarchy(const char *root, const char *controllers, const char *group) {
  if (!*controllers) return tightest_quota(root, "", group);
  char list[64];
  snprintf(list, sizeof list, ",%s,", controllers);
  if (!strstr(list, ",cpu,")) return MAX_CPUS;
  return ffn_min(tightest_quota(root, "cpu", group), tightest_quota(root, controllers, group));
}

int ffn_cpu_quota(const char *membership, const char *root) {
  FILE *file = fopen(membership, "re");
  if (!file) return 0;
  int64_t cpus = MAX_CPUS;
  for (char line[PATH_BYTES / 2]; fgets(line, sizeof line, file);) {  // id:controllers:group
    line[strcspn(line, "\n")] = 0;
    char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : NULL;
    if (!group) continue;
    *group = 0;
    cpus = ffn_min(cpus, quota_in_hierarchy(root, controllers + 1, group + 1));
  }
  fclose(file);
  return cpus == MAX_CPUS ? 0 : (int)cpus;
}
