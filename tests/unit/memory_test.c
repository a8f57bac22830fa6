/* Fails each of tilec's own allocations in turn, and watches memory over many launches and
 * compilations. The first argument, if any, is the number of compilations. */
#include "kernels.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Under AddressSanitizer every piece of an arena is an allocation, so only a sample can fail. */
enum { MOST_FAILURES = 120, TRACKED_SLOTS = 1 << 20 };

/* All kernels here run on one thread. */
static struct {
    int64_t made, doomed, live;
    void *tracked[TRACKED_SLOTS]; /* by open addressing, so that jansson's memory is told apart */
} heap;
static int compilations = 40;

static void **slot_of(const void *memory) {
    size_t slot = (uintptr_t)memory / 16 * 0x9E3779B97F4A7C15U >> 44;
    while (heap.tracked[slot] && heap.tracked[slot] != memory)
        slot = (slot + 1) % TRACKED_SLOTS;
    return &heap.tracked[slot];
}

static bool may_allocate(void) {
    return ++heap.made != heap.doomed;
}

static void *track(void *memory) {
    if (memory) {
        *slot_of(memory) = memory;
        heap.live++;
    }
    return memory;
}

/* Those that follow it are put in again, so that no search ends early. */
static void forget(const void *memory) {
    void **slot = slot_of(memory);
    if (!memory || !*slot)
        return;
    *slot = NULL;
    heap.live--;
    for (size_t next = (size_t)(slot - heap.tracked);
         heap.tracked[next = (next + 1) % TRACKED_SLOTS];) {
        void *moved = heap.tracked[next];
        heap.tracked[next] = NULL;
        *slot_of(moved) = moved;
    }
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names. */
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);
void *__real_aligned_alloc(size_t alignment, size_t size);
void __real_free(void *memory);

void *__wrap_malloc(size_t size) {
    return may_allocate() ? track(__real_malloc(size)) : NULL;
}

void *__wrap_calloc(size_t count, size_t size) {
    return may_allocate() ? track(__real_calloc(count, size)) : NULL;
}

void *__wrap_realloc(void *memory, size_t size) {
    if (!may_allocate())
        return NULL;
    forget(memory);
    return track(__real_realloc(memory, size));
}

void *__wrap_aligned_alloc(size_t alignment, size_t size) {
    return may_allocate() ? track(__real_aligned_alloc(alignment, size)) : NULL;
}

void __wrap_free(void *memory) {
    forget(memory);
    __real_free(memory);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static const char source[] = "@kernel\n"
                             "def f(A: f32[N, N], C: f32[N, N]):\n"
                             "    S = scratch((N, N), f32)\n"
                             "    for m, n in parallel(tiles(N), tiles(N)):\n"
                             "        S[m, n] = exp(A[m, n])\n"
                             "    for m, n in parallel(tiles(N), tiles(N)):\n"
                             "        acc = 0\n"
                             "        for k in tiles(N):\n"
                             "            acc += S[m, k] @ S[k, n]\n"
                             "        C[m, n] = acc\n";

typedef enum { LAUNCH, VERIFY, EXPLAIN, STORE, BUILD } Use;

typedef struct {
    const char *text, *target;
    Use use;
    const char *path;
} Job;

static tilec_status use_kernel(tilec_kernel *kernel, const Job *job) {
    float input[9] = {0}, output[9] = {0};
    tilec_argument list[] = {TENSOR_ARGUMENT("A", FLOATS(input, 3, 3)),
                             TENSOR_ARGUMENT("C", FLOATS(output, 3, 3))};
    char *text = NULL;
    tilec_status status =
        job->use == LAUNCH   ? tilec_launch(kernel, list, 2, NULL)
        : job->use == VERIFY ? tilec_verify(kernel, list, 2, -1, &text)
        : job->use == BUILD
            ? tilec_build(kernel, list, 2, job->path)
            : tilec_emit(kernel, list, 2, job->use == STORE ? "ir" : "plan", true, &text, NULL);
    assert_true(status != TILEC_OK || job->use > VERIFY || output[8] == 3);
    free(text);
    return status;
}

/* A kernel whose use has failed must work at the next try. */
static tilec_status do_job(const Job *job) {
    tilec_module *module = NULL;
    tilec_kernel *kernel = NULL;
    const tilec_option options[] = {{"target", job->target}, {"threads", "1"}};
    tilec_status status = tilec_load("f.tile", job->text, strlen(job->text), NULL, &module);
    status = status ? status : tilec_select(module, NULL, options, COUNT_OF(options), &kernel);
    status = status ? status : use_kernel(kernel, job);
    if (status && kernel && job->use == LAUNCH)
        assert_ok(use_kernel(kernel, job));
    tilec_free_kernel(kernel);
    tilec_free_module(module);
    return status;
}

static void fail_each_allocation(Job job, int most) {
    assert_ok(do_job(&job)); /* fills the cache, and the thread's own memory */
    int64_t before = heap.made, live = heap.live;
    assert_ok(do_job(&job));
    int64_t count = heap.made - before, step = count / most + 1;
    assert_true(count > 3);
    for (int64_t doomed = 1; doomed <= count; doomed += step) {
        heap.doomed = heap.made + doomed;
        tilec_status status = do_job(&job);
        if (heap.made >= heap.doomed)
            assert_refused(status, TILEC_MEMORY_ERROR, "out of memory");
        assert_int_equal(heap.live, live);
    }
    heap.doomed = 0;
}

static void failures_in_checking_and_planning(void **state) {
    (void)state;
    fail_each_allocation((Job){source, "interp", VERIFY, NULL}, MOST_FAILURES);
    fail_each_allocation((Job){source, "cpu", EXPLAIN, NULL}, MOST_FAILURES);
    fail_each_allocation((Job){source, "metal", EXPLAIN, NULL}, MOST_FAILURES);
}

static void failures_in_stored_stages(void **state) {
    (void)state;
    tilec_kernel *kernel = SELECT(source, "target", "cpu");
    const char *stages[] = {"ast", "ir"};
    for (int i = 0; i < COUNT_OF(stages); i++) {
        char *stored;
        assert_ok(tilec_emit(kernel, NULL, 0, stages[i], true, &stored, NULL));
        fail_each_allocation((Job){stored, "cpu", STORE, NULL}, MOST_FAILURES);
        free(stored);
    }
    tilec_free_kernel(kernel);
}

static void failures_in_compiling(void **state) {
    char path[256];
    (void)snprintf(path, sizeof path, "%s/f.o", (const char *)*state);
    fail_each_allocation((Job){source, "cpu", LAUNCH, NULL}, MOST_FAILURES);
    setenv("TILEC_CACHE", "off", 1);
    fail_each_allocation((Job){source, "cpu", LAUNCH, NULL}, compilations / 2);
    fail_each_allocation((Job){source, "cpu", BUILD, path}, compilations / 4);
}

static void a_million_launches_allocate_nothing(void **state) {
    (void)state;
    tilec_kernel *kernel = SELECT(source, "threads", "1");
    float input[9] = {0}, output[9] = {0};
    tilec_argument list[] = {TENSOR_ARGUMENT("A", FLOATS(input, 3, 3)),
                             TENSOR_ARGUMENT("C", FLOATS(output, 3, 3))};
    assert_ok(tilec_launch(kernel, list, 2, NULL));
    int64_t made = heap.made, failures = 0;
    for (int i = 0; i < 1000000; i++)
        failures += tilec_launch(kernel, list, 2, NULL) != TILEC_OK;
    assert_true(failures == 0 && output[0] == 3);
    assert_int_equal(heap.made, made);
    tilec_free_kernel(kernel);
}

static void compile_and_free(int times) {
    for (int i = 0; i < times; i++) {
        tilec_kernel *kernel = SELECT(ADD_SOURCE, "threads", "1");
        float cell = 1;
        tilec_argument each = TENSOR_ARGUMENT(NULL, FLOATS(&cell, 1, 1));
        assert_ok(tilec_launch(kernel, ARGUMENTS(each, each, each), NULL));
        tilec_free_kernel(kernel);
    }
}

/* In KiB. The address space counts the JIT's mappings, and the heap counts LLVM's. */
static int64_t address_space(void) {
    char text[64] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    assert_true(file && fgets(text, sizeof text, file));
    assert_true(file && fclose(file) == 0);
    return strtoll(text, NULL, 10) * sysconf(_SC_PAGESIZE) / 1024 -
           (int64_t)mallinfo2().arena / 1024;
}

static void compiling_and_freeing_keeps_memory_flat(void **state) {
    (void)state;
    setenv("TILEC_CACHE", "off", 1);
    compile_and_free(10);
    int64_t live = heap.live, mapped = address_space();
    size_t used = mallinfo2().uordblks;
    compile_and_free(compilations);
    assert_int_equal(heap.live, live);
    if (!used) /* a sanitizer has the heap, and looks for leaks itself */
        return;
    assert_in_range(mallinfo2().uordblks, 0, used + (64 << 10));
    assert_true(address_space() <= mapped + 64);
}

int main(int count, char **arguments) {
    if (count > 1)
        compilations = (int)strtol(arguments[1], NULL, 10);
    const struct CMUnitTest tests[] = {
        WITH_CACHE(failures_in_checking_and_planning),
        WITH_CACHE(failures_in_stored_stages),
        WITH_CACHE(failures_in_compiling),
        WITH_CACHE(a_million_launches_allocate_nothing),
        WITH_CACHE(compiling_and_freeing_keeps_memory_flat),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
