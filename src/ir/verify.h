/* Checks every rule that ir.h and ops.def state. Later stages rely on those rules and on nothing
 * else, so a function that passes, whoever wrote it, compiles to code that stays inside its
 * tensors. */
#ifndef TILEC_IR_VERIFY_H
#define TILEC_IR_VERIFY_H

#include "ir/ir.h"

enum { MAX_REGION_DEPTH = 400, MAX_COUNTERS = MAX_RANK };

/* The first operation that breaks a rule, and the rule. */
typedef struct {
    const Op *op; /* NULL if the function as a whole is at fault */
    const char *problem;
} Flaw;

/* Returns false if there is none. */
bool find_flaw(Context *context, const Function *function, Flaw *flaw);

/* For IR that the compiler made: a flaw is an internal error of the stage `maker`. */
void verify_function(Context *context, const Function *function, const char *maker);

#endif
