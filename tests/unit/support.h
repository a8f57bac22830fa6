/* cmocka, and running a piece of a test inside a context. */
#ifndef TILEC_TESTS_SUPPORT_H
#define TILEC_TESTS_SUPPORT_H

#include "base/context.h"

#include <stdarg.h>

#include <cmocka.h>
#undef fail /* cmocka's; base/context.h has a function of that name */
#undef fail_msg
#define fail_msg(...) (print_error(__VA_ARGS__), print_error("\n"), _fail(__FILE__, __LINE__))

/* Defines a cmocka test whose body has a `context`; an error in it fails the test. */
#define CONTEXT_TEST(name)                                                                         \
    static void name##_body(Context *context, void *unused);                                       \
    static void name(void **state) {                                                               \
        run_in_context(name##_body, state);                                                        \
    }                                                                                              \
    static void name##_body(Context *context, __attribute__((unused)) void *unused)

void run_in_context(void (*body)(Context *context, void *data), void *data);

/* A file of the project, by its path from the root. */
const char *read_project_file(Context *context, const char *path);

#endif
