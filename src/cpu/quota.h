#pragma once

// The whole CPUs' worth of time that this process's cgroups (version 1 or 2) allow, at least 1; 0 if there is no limit.
// `membership` is /proc/self/cgroup and `root` is /sys/fs/cgroup, except in tests.
int ffn_cpu_quota(const char *membership, const char *root);
