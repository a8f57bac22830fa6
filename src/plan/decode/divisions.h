/* Quotients and remainders by constants. In a round that starts at a multiple of 2, the
 * index k // 2 is the start's quotient plus a constant, and k % 2 is a constant. */
#ifndef TILEC_PLAN_DECODE_DIVISIONS_H
#define TILEC_PLAN_DECODE_DIVISIONS_H

#include "plan/decode/decoding.h"

bool is_small_constant(const Term *term, int64_t *value);
bool is_index_operation(const Term *term);
/* The constant that an index's last operation multiplies by, or divides by, also as a shift; or 0.
 */
int64_t index_factor(const Term *index);
int64_t index_divisor(const Term *index);

typedef struct {
    int64_t (*of_leaf)(const void *data, const Term *leaf); /* at most INT32_MAX */
    const void *data;
    bool may_wrap; /* then only a power of two divides a part of the index exactly */
} Multiples;

/* A number that divides an index in every round, unless that wraps; 0 if the index is 0. */
int64_t multiple_of(const Multiples *known, const Term *index);

/* An elementwise operation on indexes with its operands' constants moved out of it, or a division
 * of a small code as a product and a shift. NULL for any other. */
Term *simplify_division(const Plan *plan, Decoding *decoding, const Op *op, Term *const *operands);

/* How many neighbouring columns share each element of a load, as 8 do in Q[k, n // 8] if the span's
 * `start` is a multiple of that. `unit` is the tensor's contiguous axis, and `axis` the load's own
 * along the columns. 0 unless the index has that form, with a power of two. */
int64_t sharing_columns(const Op *load, int unit, int axis, const Value **start);

#endif
