/* Quotients and remainders by constants. In a round that starts at a multiple of 2, the
 * index k // 2 is the start's quotient plus a constant, and k % 2 is a constant. */
#ifndef TILEC_PLAN_DECODE_DIVISIONS_H
#define TILEC_PLAN_DECODE_DIVISIONS_H

#include "plan/decode/decoding.h"

/* An elementwise operation on indexes with its operands' constants moved out of it, or a division
 * of a small code as a product and a shift. NULL for any other. */
Term *simplify_division(const Plan *plan, Decoding *decoding, const Op *op, Term *const *operands);

/* How many neighbouring columns share each element of a load, as 8 do in Q[k, n // 8] if the span's
 * `start` is a multiple of that. `unit` is the tensor's contiguous axis, and `axis` the load's own
 * along the columns. 0 unless the index has that form, with a power of two. */
int64_t sharing_columns(const Op *load, int unit, int axis, const Value **start);

#endif
