/* Variants, executors, threads and fork, through compiled code. */
#include "kernels.h"

#include "compile/kernel.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
    atomic_int loaded, lowered, open;
} Counts;

static void count_stage(void *data, const char *name, double microseconds) {
    Counts *counts = data;
    counts->open += microseconds < 0 ? 1 : -1;
    counts->loaded += microseconds < 0 && !strcmp(name, "load");
    counts->lowered += microseconds < 0 && !strcmp(name, "lower");
}

#define COUNTED(source, counts, ...)                                                               \
    select_observed(source, &(tilec_observer){count_stage, NULL, counts},                          \
                    (const char *[]){__VA_ARGS__, NULL})

/* Whether it gives the right sums. */
static bool adds(tilec_kernel *kernel, int rows, int columns, const tilec_executor *executor) {
    int count = rows * columns;
    float *input = calloc((size_t)count * 2, sizeof(float));
    if (!input)
        return false;
    float *output = input + count;
    for (int i = 0; i < count; i++)
        input[i] = (float)i;
    tilec_argument a = TENSOR_ARGUMENT(NULL, FLOATS(input, rows, columns));
    tilec_argument c = TENSOR_ARGUMENT(NULL, FLOATS(output, rows, columns));
    bool right = tilec_launch(kernel, ARGUMENTS(a, a, c), executor) == TILEC_OK;
    for (int i = 0; i < count; i++)
        right &= output[i] == 2 * (float)i;
    free(input);
    return right;
}

static void a_growing_size_compiles_once_for_each_class(void **state) {
    (void)state;
    Counts counts = {0};
    tilec_kernel *kernel = COUNTED(ADD_SOURCE, &counts, "threads", "1");
    for (int columns = 1; columns < 600; columns++)
        assert_true(adds(kernel, 2, columns, NULL));
    assert_int_equal(counts.loaded, 5);
    assert_int_equal(counts.open, 0);
    tilec_free_kernel(kernel);
}

static void a_pinned_size_has_its_own_variant_and_cache_entry(void **state) {
    (void)state;
    for (int pass = 0; pass < 2; pass++) {
        Counts counts = {0};
        tilec_kernel *kernel = COUNTED(ADD_SOURCE, &counts, "pin", "N");
        assert_true(adds(kernel, 2, 5, NULL) && adds(kernel, 2, 6, NULL) &&
                    adds(kernel, 3, 5, NULL));
        assert_int_equal(counts.loaded, 2);
        assert_int_equal(counts.lowered, pass == 0 ? 2 : 0);
        tilec_free_kernel(kernel);
    }
}

static void run_backwards(void *calls, void (*task)(void *, int64_t), void *data, int64_t count) {
    *(int64_t *)calls += count;
    while (count-- > 0)
        task(data, count);
}

static void workers_follow_the_real_sizes_and_run_each_program_once(void **state) {
    (void)state;
    enum { ROWS = 203, LONG = 20000 };
    static float x[ROWS * LONG];
    for (int i = 0; i < ROWS * LONG; i++)
        x[i] = 1;
    tilec_kernel *kernel =
        SELECT("@kernel\ndef k(X: f32[M, N], Y: f32[M]):\n"
               "    for m in parallel(tiles(M, 1)):\n        for n in tiles(N):\n"
               "            Y[m] += X[m, n].sum(1)\n",
               "split", "1");
    const int runs[][2] = {{300, 32}, {LONG, 3}, {LONG, 16}, {LONG, 19}}; /* columns, workers */
    for (int run = 0; run < 4; run++) {
        float y[ROWS] = {0};
        int64_t columns = runs[run][0], calls = 0;
        tilec_argument in = TENSOR_ARGUMENT(NULL, FLOATS(x, ROWS, columns));
        tilec_argument out = TENSOR_ARGUMENT(NULL, FLOATS(y, ROWS));
        tilec_executor executor = {run_backwards, &calls, runs[run][1], NULL};
        assert_int_equal(tilec_launch(kernel, ARGUMENTS(in, out), &executor), TILEC_OK);
        assert_true(run ? calls == runs[run][1] : calls < runs[run][1] / 2);
        for (int m = 0; m < ROWS; m++)
            assert_true(y[m] == (float)columns);
    }
    tilec_free_kernel(kernel);
}

static void a_callers_pool_runs_the_tasks(void **state) {
    (void)state;
    tilec_kernel *kernel = SELECT(ADD_SOURCE, "threads", "1");
    int64_t calls = 0;
    assert_true(adds(kernel, 1024, 1024, &(tilec_executor){run_backwards, &calls, 3, NULL}));
    assert_int_equal(calls, 3);
    tilec_free_kernel(kernel);
}

static void a_prepared_call_repeats(void **state) {
    (void)state;
    tilec_kernel *kernel = SELECT(ADD_SOURCE, "threads", "1");
    float sum = 0, step = 2;
    tilec_argument total = TENSOR_ARGUMENT(NULL, FLOATS(&sum, 1, 1));
    tilec_call *call;
    assert_ok(tilec_prepare(
        kernel, ARGUMENTS(total, TENSOR_ARGUMENT(NULL, FLOATS(&step, 1, 1)), total), &call));
    assert_true(sum == 0);
    double microseconds = -1;
    assert_ok(tilec_run(call, NULL, 21, &microseconds));
    assert_true(sum == 42 && microseconds >= 0);
    tilec_free_call(call);
    tilec_free_kernel(kernel);
}

static void llvm_stays_out_of_the_scope_of_other_libraries(void **state) {
    a_prepared_call_repeats(state);
    assert_null(dlsym(RTLD_DEFAULT, "LLVMContextCreate"));
}

static char *plan_of(tilec_kernel *kernel) {
    char *plan;
    assert_ok(tilec_emit(kernel, ARGUMENTS(INTEGER_ARGUMENT("M", 20), INTEGER_ARGUMENT("N", 20)),
                         "plan", false, &plan, NULL));
    return plan;
}

static void a_tuning_reaches_launches_with_like_arguments(void **state) {
    (void)state;
    Counts counts = {0};
    tilec_kernel *kernel = COUNTED(ADD_SOURCE, &counts, "threads", "1");
    assert_true(adds(kernel, 20, 20, NULL));
    assert_ok(remember_tuning(kernel,
                              ARGUMENTS(INTEGER_ARGUMENT("M", 30), INTEGER_ARGUMENT("N", 30)),
                              &(tilec_option){"tile", "m=3"}, 1));
    assert_true(adds(kernel, 20, 20, NULL));
    assert_int_equal(counts.lowered, 2);

    tilec_kernel *later = SELECT(ADD_SOURCE, "threads", "2"), *derived;
    assert_ok(derive_kernel(later, NULL, 0, &derived));
    char *tuned = plan_of(later), *plain = plan_of(derived);
    assert_non_null(strstr(tuned, "--tile m=3"));
    assert_null(strstr(plain, "--tile m=3"));
    free(tuned);
    free(plain);
    tilec_free_kernel(derived);
    tilec_free_kernel(later);
    tilec_free_kernel(kernel);
}

typedef struct {
    tilec_kernel *shared, *own;
    bool right;
} Racer;

static void *race(void *data) {
    Racer *racer = data;
    racer->right = adds(racer->own, 3, 3, NULL);
    for (int i = 0; i < 20; i++)
        racer->right &= adds(racer->shared, i % 2 ? 300 : 2, 1000, NULL);
    tilec_free_kernel(racer->own);
    return NULL;
}

static void threads_compile_and_launch_at_once(void **state) {
    (void)state;
    Counts counts = {0};
    tilec_kernel *shared = COUNTED(ADD_SOURCE, &counts, "threads", "8");
    pthread_t threads[6];
    Racer racers[COUNT_OF(threads)];
    for (int i = 0; i < COUNT_OF(threads); i++) {
        racers[i] = (Racer){shared, SELECT(ADD_SOURCE, "threads", "2"), false};
        assert_int_equal(pthread_create(&threads[i], NULL, race, &racers[i]), 0);
    }
    for (int i = 0; i < COUNT_OF(threads); i++) {
        pthread_join(threads[i], NULL);
        assert_true(racers[i].right);
    }
    assert_int_equal(counts.loaded, 2);
    tilec_free_kernel(shared);
}

static void *compile_large(void *kernel) {
    return adds(kernel, 600, 1000, NULL) ? kernel : NULL;
}

static void a_child_forked_in_mid_compilation_can_compile(void **state) {
    (void)state;
    if (UNDER_THREAD_SANITIZER)
        skip();
    Counts counts = {0};
    tilec_kernel *kernel = COUNTED(ADD_SOURCE, &counts, "threads", "2");
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, compile_large, kernel), 0);
    while (!counts.lowered)
        usleep(50);
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        _exit(!adds(kernel, 200, 5000, NULL));
    }
    int status;
    void *finished;
    assert_int_equal(waitpid(child, &status, 0), child);
    pthread_join(thread, &finished);
    assert_true(status == 0 && finished);
    tilec_free_kernel(kernel);
}

int main(void) {
    alarm(300); /* a hang is a failure */
    const struct CMUnitTest tests[] = {
        WITH_CACHE(a_growing_size_compiles_once_for_each_class),
        WITH_CACHE(a_pinned_size_has_its_own_variant_and_cache_entry),
        WITH_CACHE(a_callers_pool_runs_the_tasks),
        WITH_CACHE(workers_follow_the_real_sizes_and_run_each_program_once),
        WITH_CACHE(a_prepared_call_repeats),
        WITH_CACHE(llvm_stays_out_of_the_scope_of_other_libraries),
        WITH_CACHE(a_tuning_reaches_launches_with_like_arguments),
        WITH_CACHE(threads_compile_and_launch_at_once),
        WITH_CACHE(a_child_forked_in_mid_compilation_can_compile),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
