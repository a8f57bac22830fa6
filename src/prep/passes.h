/* The passes of prep. Each changes a function in place, keeps its meaning under the math that
 * Function.precise names, and may leave dead operations behind. */
#ifndef TILEC_PREP_PASSES_H
#define TILEC_PREP_PASSES_H

#include "prep/rewrite.h"

/* Folds constants, applies identities, computes on the smallest shapes, shares equal operations,
 * and then removes what is dead. */
void simplify(Context *context, Function *function);
/* Removes prints, and whatever no store, atomic or assert depends on. */
void remove_dead_code(Context *context, Function *function);
/* Writes out short loops with constant bounds, so that their tiles fuse. */
void unroll_short_loops(Context *context, Function *function);
/* acc + a @ b becomes mma(a, b, acc). */
void fuse_accumulators(Context *context, Function *function);
/* A tile divided by a broadcast value is multiplied instead. */
void use_reciprocals(Context *context, Function *function);
/* Moves operations out of the loops that do not change them. */
void hoist_invariants(Context *context, Function *function);

/* The rules of simplify. Each returns a simpler value for an operation's result, or NULL. */

Value *simplify_arithmetic(Builder *builder, const Op *op);
Value *simplify_shaping(Builder *builder, Op *op);
/* In place: an index that is the same everywhere becomes a scalar. */
void simplify_indexes(Op *access);

#endif
