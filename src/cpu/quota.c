#include "cpu/quota.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/common.h"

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

// Every ancestor's limit applies too. In a container the group's own folder may be mounted as the root.
static int64_t tightest_quota(const char *root, const char *controller, const char *group) {
  char folder[PATH_BYTES];
  snprintf(folder, sizeof folder, "%s%s%s", root, controller, group);
  int64_t cpus = quota_of(folder);
  for (char *slash = strrchr(folder, '/'); slash && slash >= folder + strlen(root); slash = strrchr(folder, '/')) {
    *slash = 0;
    cpus = ffn_min(cpus, quota_of(folder));
  }
  return cpus;
}

int ffn_cpu_quota(const char *membership, const char *root) {
  FILE *file = fopen(membership, "re");
  if (!file) return 0;
  int64_t cpus = MAX_CPUS;
  for (char line[PATH_BYTES / 2]; fgets(line, sizeof line, file);) {  // id:controllers:group
    line[strcspn(line, "\n")] = 0;
    char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : NULL;
    if (!group) continue;
    *controllers = *group = ',';
    if (group == controllers + 1) cpus = ffn_min(cpus, tightest_quota(root, "", group + 1));
    if (strstr(controllers, ",cpu,")) cpus = ffn_min(cpus, tightest_quota(root, "/cpu", group + 1));
  }
  fclose(file);
  return cpus == MAX_CPUS ? 0 : (int)cpus;
}
