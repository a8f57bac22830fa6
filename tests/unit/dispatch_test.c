/* Built code must take its likely variant exactly where that variant's facts hold. */
#include "kernels.h"

#include "bind/gather.h"
#include "bind/overlap.h"
#include "runtime/launch.h"

enum {
    LIKELY = ALL_FACTS_HOLD,
    STRIDED = ALL_BUT_STRIDES_HOLD,
    GENERAL = OTHER_FACTS_HOLD,
    NEAR = 1 << 12,
    APART = 1 << 20
};

/* Only the words are read, so the addresses are made up. */
#define AT(address, steps, ...) VIEW((void *)(address), F32_TYPE, steps, __VA_ARGS__)
#define ROWS(address) AT(address, NULL, 4, 8)

static Arguments *bound(Context *context, tilec_kernel *kernel, DLTensor *input, DLTensor *output) {
    tilec_argument list[] = {TENSOR_ARGUMENT("A", input), TENSOR_ARGUMENT("B", input),
                             TENSOR_ARGUMENT("C", output)};
    Arguments *arguments = NEW(context, Arguments);
    bind_request(context, &(Request){kernel, list, COUNT_OF(list)}, BIND_TO_LAUNCH, arguments);
    return arguments;
}

typedef struct {
    DLTensor *input, *output;
    int variant;
} Case;

/* The first case is the likely one. */
static void check_cases(Context *context, bool for_gpu, const Case *cases, int count) {
    tilec_kernel *kernel = SELECT(ADD_SOURCE, "target", "cpu");
    const Arguments *likely = bound(context, kernel, cases[0].input, cases[0].output);
    Facts facts = gather_facts(context, likely, NULL, for_gpu);
    for (int i = 0; i < count; i++)
        if (facts_hold(bound(context, kernel, cases[i].input, cases[i].output), NULL, &facts) !=
            (FactsHold)cases[i].variant)
            fail_msg("case %d takes the wrong variant", i);
    tilec_free_kernel(kernel);
}

CONTEXT_TEST(strides_overlap_and_size_decide) {
    const Case cases[] = {
        {ROWS(NEAR), ROWS(APART), LIKELY},
        {AT(NEAR + 4, INTEGERS(-9, 1), 4, 8), ROWS(APART), LIKELY},
        {AT(NEAR, INTEGERS(1, 7), 500, 1), AT(APART, NULL, 500, 1), LIKELY},
        {AT(NEAR, INTEGERS(1, 4), 4, 8), ROWS(APART), STRIDED},
        {ROWS(NEAR), AT(APART, INTEGERS(8, -1), 4, 8), STRIDED},
        {ROWS(NEAR), ROWS(NEAR + 128), LIKELY},
        {ROWS(NEAR), ROWS(NEAR + 124), GENERAL},
        {ROWS(NEAR + 124), ROWS(NEAR), GENERAL},
        {ROWS(NEAR), AT(NEAR + 220, INTEGERS(-8, 1), 4, 8), GENERAL},
        {AT(APART, INTEGERS(INT32_MAX - SMALL_MARGIN - 7, 1), 2, 8), AT(NEAR, NULL, 2, 8), LIKELY},
        {AT(APART, INTEGERS(INT32_MAX - SMALL_MARGIN - 6, 1), 2, 8), AT(NEAR, NULL, 2, 8), GENERAL},
        {AT(NEAR, NULL, 0, SMALL_LIMIT), AT(NEAR, NULL, 0, SMALL_LIMIT), GENERAL},
    };
    check_cases(context, false, cases, COUNT_OF(cases));
}

CONTEXT_TEST(a_variant_for_running_in_place_needs_the_very_same_tensor) {
    const Case cases[] = {
        {ROWS(NEAR), ROWS(NEAR), LIKELY},
        {ROWS(NEAR), ROWS(NEAR + 4), GENERAL},
        {ROWS(NEAR), AT(NEAR, INTEGERS(9, 1), 4, 8), GENERAL},
    };
    check_cases(context, false, cases, COUNT_OF(cases));
}

CONTEXT_TEST(alignment_decides_on_a_gpu) {
    const Case cases[] = {
        {ROWS(NEAR), ROWS(APART), LIKELY},
        {AT(NEAR + 16, INTEGERS(12, 1), 4, 8), ROWS(APART), LIKELY},
        {ROWS(NEAR + 8), ROWS(APART), STRIDED},
        {AT(NEAR, INTEGERS(10, 1), 4, 8), ROWS(APART), STRIDED},
        {AT(NEAR, INTEGERS(-8, 1), 4, 8), ROWS(APART), STRIDED},
    };
    check_cases(context, true, cases, COUNT_OF(cases));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(strides_overlap_and_size_decide),
        cmocka_unit_test(a_variant_for_running_in_place_needs_the_very_same_tensor),
        cmocka_unit_test(alignment_decides_on_a_gpu),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
