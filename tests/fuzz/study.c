/* Study files. Nothing that one names is opened or run. */
#include "fuzz.h"

#include "study/design.h"

static void read_cases(Holdings *holdings, void *data) {
    const Input *input = data;
    Design design = read_design(holdings, "input", input->bytes, input->length);
    for (int i = 0; i < design.cases.count; i++)
        for (int arm = 0; arm < ARM_COUNT; arm++)
            is_compiled(holdings->context, &design.cases.items[i], &design.arms[arm]);
}

static void read_study(Context *context, void *input) {
    with_holdings(context, read_cases, input);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    try_input(read_study, data, size);
    return 0;
}
