/* The worker threads, the count of cores, and a launch's memory. */
#include "kernels.h"

#include "base/text.h"
#include "runtime/cores.h"
#include "runtime/host.h"
#include "runtime/pool.h"

#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_TASKS = 24 };

static void count_task(void *counts, int64_t worker) {
    ((int *)counts)[worker]++;
}

/* Pauses now and then, so that workers are met spinning, falling asleep and asleep. */
static void *run_many(void *wrong) {
    for (int round = 0; round < 600; round++) {
        int counts[MOST_TASKS] = {0}, count = round % MOST_TASKS;
        pool_run(count_task, counts, count);
        for (int i = 0; i < MOST_TASKS; i++)
            *(int *)wrong += counts[i] != (i < count);
        if (round % 10 == 0)
            usleep((useconds_t)round / 2);
    }
    return NULL;
}

static void each_task_runs_once_whoever_else_launches(void **state) {
    (void)state;
    pthread_t threads[4];
    int wrong[COUNT_OF(threads)] = {0};
    for (int i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, run_many, &wrong[i]), 0);
    for (int i = 0; i < COUNT_OF(threads); i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(wrong[i], 0);
    }
}

/* Ends only if the tasks run at once; the later ones outlast the time that a launch spins. */
static void meet(void *arrived, int64_t worker) {
    atomic_fetch_add((atomic_int *)arrived, 1);
    while (atomic_load((atomic_int *)arrived) < 3)
        sched_yield();
    usleep((useconds_t)worker * 1000);
    atomic_fetch_add((atomic_int *)arrived, 1);
}

static bool three_threads_meet(void) {
    atomic_int arrived = 0;
    pool_run(meet, &arrived, 3);
    return arrived == 6;
}

static void sleeping_workers_wake_and_are_waited_for(void **state) {
    (void)state;
    assert_true(three_threads_meet());
    usleep(5000);
    assert_true(three_threads_meet());
}

static void a_forked_child_has_workers_of_its_own(void **state) {
    (void)state;
    if (UNDER_THREAD_SANITIZER)
        skip();
    assert_true(three_threads_meet());
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        _exit(!three_threads_meet());
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void affinity_limits_the_cores(void **state) {
    (void)state;
    cpu_set_t before, one;
    assert_int_equal(sched_getaffinity(0, sizeof before, &before), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(usable_cores(), 1);
    sched_setaffinity(0, sizeof before, &before);
}

/* A folder if `text` is NULL. */
static const char *put_item(Context *context, const char *root, const char *name,
                            const char *text) {
    const char *path = format_string(context, "%s/%s", root, name);
    FILE *file = text ? fopen(path, "w") : NULL;
    assert_true(file ? fputs(text, file) >= 0 : mkdir(path, S_IRWXU) == 0);
    assert_true(!file || fclose(file) == 0);
    return path;
}

static void check_quotas(Context *context, void *root) {
    const char *groups = put_item(context, root, "groups", "0::/pod/job\n");
    assert_int_equal(quota_cores(groups, root), INT_MAX);
    put_item(context, root, "pod", NULL);
    put_item(context, root, "pod/job", NULL);
    put_item(context, root, "pod/job/cpu.max", "max 100000\n");
    assert_int_equal(quota_cores(groups, root), INT_MAX);
    put_item(context, root, "pod/cpu.max", "250000 100000\n");
    assert_int_equal(quota_cores(groups, root), 3);

    put_item(context, root, "groups", "3:cpuset:/pod\n2:cpu,cpuacct:/outside\n");
    put_item(context, root, "cpu", NULL);
    put_item(context, root, "cpu/cpu.cfs_period_us", "100000\n");
    put_item(context, root, "cpu/cpu.cfs_quota_us", "-1\n");
    assert_int_equal(quota_cores(groups, root), INT_MAX);
    put_item(context, root, "cpu/cpu.cfs_quota_us", "50000\n");
    assert_int_equal(quota_cores(groups, root), 1);
}

static void a_quota_limits_the_cores(void **state) {
    run_in_context(check_quotas, *state);
}

static void memory_is_reused_and_cleared_again(void **state) {
    (void)state;
    HostServices host = host_services(NULL, 1);
    const Services *services = &host.services;
    char *before[2] = {NULL, NULL};
    for (int round = 0; round < 3; round++) {
        char *scratch = services->allocate(services, 1000, true);
        char *workspace = services->allocate(services, 5000, false);
        assert_true((uintptr_t)scratch % 64 == 0 && (uintptr_t)workspace % 64 == 0);
        assert_true(round == 0 || (scratch == before[0] && workspace == before[1]));
        assert_int_equal(scratch[999], 0);
        scratch[999] = workspace[4999] = 1;
        services->release(services, before[1] = workspace);
        services->release(services, before[0] = scratch);
    }
    assert_null(services->allocate(services, INT64_MAX, true));
}

int main(void) {
    alarm(300); /* a hang is a failure */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_runs_once_whoever_else_launches),
        cmocka_unit_test(sleeping_workers_wake_and_are_waited_for),
        cmocka_unit_test(a_forked_child_has_workers_of_its_own),
        cmocka_unit_test(affinity_limits_the_cores),
        WITH_CACHE(a_quota_limits_the_cores),
        cmocka_unit_test(memory_is_reused_and_cleared_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
