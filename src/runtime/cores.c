#include "runtime/cores.h"

#include "base/integer.h"
#include "runtime/pool.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* An empty string if it cannot be read. */
static void read_start(const char *path, char *text, size_t room) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = file < 0 ? 0 : read(file, text, room - 1);
    text[length > 0 ? length : 0] = '\0';
    if (file >= 0)
        close(file);
}

/* The two numbers that open a file; 0 for "max", or for what is missing. */
static void read_numbers(const char *folder, const char *name, int64_t numbers[2]) {
    char path[PATH_MAX + 32], text[64], *rest;
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    read_start(path, text, sizeof text);
    numbers[0] = strtoll(text, &rest, 10);
    numbers[1] = strtoll(rest, NULL, 10);
}

static int64_t group_quota(const char *folder) {
    int64_t quota[2], period[2];
    read_numbers(folder, "cpu.max", quota);
    if (quota[0] <= 0) { /* version 1 keeps them apart */
        read_numbers(folder, "cpu.cfs_quota_us", quota);
        read_numbers(folder, "cpu.cfs_period_us", period);
        quota[1] = period[0];
    }
    return quota[0] > 0 && quota[1] > 0 ? divide_up(quota[0], quota[1]) : INT_MAX;
}

/* A container may see its own group at the root, under a path that names it from outside. */
static int64_t lineage_quota(const char *root, const char *controller, char *group) {
    int64_t cores = INT_MAX;
    for (;;) {
        char folder[PATH_MAX];
        (void)snprintf(folder, sizeof folder, "%s%s%s", root, controller, group);
        cores = smaller(cores, group_quota(folder));
        char *slash = strrchr(group, '/');
        if (!slash)
            return cores;
        *slash = '\0';
    }
}

/* Each line reads ID:CONTROLLER,...:PATH, and version 2 names no controller. */
int quota_cores(const char *membership, const char *root) {
    char text[8192], *rest = NULL;
    read_start(membership, text, sizeof text);
    int64_t cores = INT_MAX;
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!group)
            continue;
        *controllers = *group = ',';
        if (group == controllers + 1)
            cores = smaller(cores, lineage_quota(root, "", group + 1));
        else if (memmem(controllers, (size_t)(group + 1 - controllers), ",cpu,", 5))
            cores = smaller(cores, lineage_quota(root, "/cpu", group + 1));
    }
    return (int)cores;
}

int usable_cores(void) {
    cpu_set_t mask;
    int64_t cores = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask)
                                                                  : sysconf(_SC_NPROCESSORS_ONLN);
    cores = smaller(cores, quota_cores("/proc/self/cgroup", "/sys/fs/cgroup"));
    return (int)larger(1, smaller(cores, MAX_THREADS));
}
