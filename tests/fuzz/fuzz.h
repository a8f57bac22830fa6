/* A fuzzer may have its input refused. A crash, a leak, a hang or an internal error is a find. */
#ifndef TILEC_TESTS_FUZZ_H
#define TILEC_TESTS_FUZZ_H

#include "base/context.h"

#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

typedef struct {
    const char *bytes;
    size_t length;
} Input;

static inline _Noreturn void report_find(const char *message) {
    (void)fprintf(stderr, "%s\n", message);
    abort();
}

static inline void try_input(void (*read)(Context *context, void *input), const uint8_t *data,
                             size_t size) {
    Context context = {0};
    bool accepted = context_try(&context, read, &(Input){(const char *)data, size});
    context_free(&context);
    if (!accepted && (context.fault == FAULT_INTERNAL || !context.message[0]))
        report_find(context.message);
}

#endif
