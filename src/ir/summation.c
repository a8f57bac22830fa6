#include "ir/summation.h"

#include "base/integer.h"

/* A matrix unit adds this many products of narrow floats with one rounding. */
enum { TERMS_AT_ONCE = 16 };

Summation summation_of(const Op *op) {
    int64_t taps = tap_count(op);
    if (!is_matrix_product(op))
        return (Summation){128 / taps, larger(64 / taps, 1)};
    bool narrow = operand(op, 0)->type != result_of(op)->type ||
                  (defined_by(behind_views(operand(op, 0), NULL), OP_TF32) &&
                   defined_by(behind_views(operand(op, 1), NULL), OP_TF32));
    int64_t at_once = narrow ? TERMS_AT_ONCE : 1;
    return (Summation){8192 * at_once / taps, 256 * at_once / taps};
}
