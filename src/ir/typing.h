/* For the verifier: the types, shapes and attributes that each operation must have. */
#ifndef TILEC_IR_TYPING_H
#define TILEC_IR_TYPING_H

#include "ir/ir.h"

#define EXPECT_IN(context, condition, ...)                                                         \
    ((condition) ? (void)0 : FAIL_AT(context, NOWHERE, __VA_ARGS__))

/* Fails with the rule that is broken. The operation's operands, results, regions, tensor and span
 * must each be valid in themselves. */
void check_op_types(Context *context, const Function *function, const Op *op);

#endif
