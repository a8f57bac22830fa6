/* For tests that go through tilec.h. */
#ifndef TILEC_TESTS_KERNELS_H
#define TILEC_TESTS_KERNELS_H

#include "support.h"

#include "tilec.h"

#include <string.h>

/* ThreadSanitizer cannot follow a forked child that starts threads. */
#if defined(__SANITIZE_THREAD__)
#define UNDER_THREAD_SANITIZER 1
#elif defined(__has_feature)
#define UNDER_THREAD_SANITIZER __has_feature(thread_sanitizer)
#else
#define UNDER_THREAD_SANITIZER 0
#endif

#define ADD_SOURCE                                                                                 \
    "@kernel\n"                                                                                    \
    "def add(A: T[M, N], B: T[M, N], C: T[M, N]):\n"                                               \
    "    for m, n in parallel(tiles(M), tiles(N)):\n"                                              \
    "        C[m, n] = A[m, n] + B[m, n]\n"

#define F32_TYPE ((DLDataType){kDLFloat, 32, 1})
#define INTEGERS(...) ((int64_t[]){__VA_ARGS__})
/* A pointer to a DLTensor on the host, which lasts to the end of the block. */
#define VIEW(memory, type, steps, ...)                                                             \
    (&(DLTensor){.data = (memory),                                                                 \
                 .device = {kDLCPU, 0},                                                            \
                 .ndim = COUNT_OF(INTEGERS(__VA_ARGS__)),                                          \
                 .dtype = (type),                                                                  \
                 .shape = INTEGERS(__VA_ARGS__),                                                   \
                 .strides = (steps)})
#define FLOATS(memory, ...) VIEW(memory, F32_TYPE, NULL, __VA_ARGS__)

#define TENSOR_ARGUMENT(name, view) ((tilec_argument){name, TILEC_TENSOR, {.tensor = (view)}})
#define INTEGER_ARGUMENT(name, value) ((tilec_argument){name, TILEC_INTEGER, {.integer = (value)}})
/* A list and its count. */
#define ARGUMENTS(...) (tilec_argument[]){__VA_ARGS__}, COUNT_OF(((tilec_argument[]){__VA_ARGS__}))

#define assert_ok(call) check_outcome(call, TILEC_OK, "", __LINE__)
#define assert_refused(call, status, words) check_outcome(call, status, words, __LINE__)
void check_outcome(tilec_status got, tilec_status wanted, const char *words, int line);

/* `options` are names and values in turn, then NULL. The observer may be NULL. */
tilec_kernel *select_observed(const char *source, const tilec_observer *observer,
                              const char *const *options);
#define SELECT(source, ...) select_observed(source, NULL, (const char *[]){__VA_ARGS__, NULL})

/* A cmocka setup and teardown: a new folder, which is the state and TILEC_CACHE. */
int use_new_cache(void **state);
int remove_cache(void **state);
#define WITH_CACHE(test) cmocka_unit_test_setup_teardown(test, use_new_cache, remove_cache)

#endif
