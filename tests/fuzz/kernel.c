/* Kernel source and stored stages. What is accepted must compile as far as loop IR, and each stage
 * that is stored from it must be read back. */
#include "fuzz.h"

#include "tilec.h"

enum { MOST_KERNELS = 3, MOST_DIMENSIONS = 32, SIZE = 6 };

static bool accepted(tilec_status status) {
    if (status == TILEC_INTERNAL_ERROR)
        report_find(tilec_error());
    return status == TILEC_OK;
}

static bool emits(tilec_kernel *kernel, const char *stage, bool json) {
    const tilec_signature *signature = tilec_describe(kernel);
    tilec_argument sizes[MOST_DIMENSIONS];
    int count = 0;
    for (; count < signature->dimension_count && count < MOST_DIMENSIONS; count++)
        sizes[count] =
            (tilec_argument){signature->dimensions[count], TILEC_INTEGER, {.integer = SIZE}};
    char *bytes;
    size_t length;
    if (!accepted(tilec_emit(kernel, sizes, count, stage, json, &bytes, &length)))
        return false;
    tilec_module *stored = NULL;
    if (json && tilec_load("stored", bytes, length, NULL, &stored) != TILEC_OK)
        report_find(tilec_error());
    tilec_free_module(stored);
    free(bytes);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    tilec_module *module;
    if (!accepted(tilec_load("input", (const char *)data, size, NULL, &module)))
        return 0;
    for (int i = 0; i < MOST_KERNELS && tilec_kernel_name(module, i); i++) {
        tilec_kernel *kernel;
        if (!accepted(tilec_select(module, tilec_kernel_name(module, i), NULL, 0, &kernel)))
            continue;
        /* Storing is slow, so the input's length picks one stage for it. */
        static const char *const stages[] = {"ast", "ir", "prepared"};
        if (emits(kernel, "loops", false))
            emits(kernel, stages[size % COUNT_OF(stages)], true);
        tilec_free_kernel(kernel);
    }
    tilec_free_module(module);
    return 0;
}
