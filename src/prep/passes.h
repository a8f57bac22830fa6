/* The passes of prep. Each changes a function in place, keeps its meaning under the math that
 * Function.precise names, and may leave dead operations behind. */
#ifndef TILEC_PREP_PASSES_H
#define TILEC_PREP_PASSES_H

#include "prep/rewrite.h"

typedef struct {
    Context *context;
    Function *function;
    bool assume_apart;    /* a pass may take it that no output overlaps another tensor */
    bool relied_on_apart; /* and one has */
    bool moved;           /* the present pass has moved an operation */
} Prep;

/* Folds constants, applies identities, computes on the smallest shapes, shares equal operations,
 * and then removes what is dead. */
void simplify(Prep *prep);
/* Writes out short loops with constant bounds, so that their tiles fuse. */
void unroll_short_loops(Prep *prep);
/* acc + a @ b becomes mma(a, b, acc). */
void fuse_accumulators(Prep *prep);
/* Moves operations out of the loops that do not change them. */
void hoist_invariants(Prep *prep);

/* The numeric core. */

/* A loop of scalars between the parallel loops becomes a program. */
void move_outer_scalars(Prep *prep);
/* A branch round a whole program narrows the parallel loop instead. */
void tighten_bounds(Prep *prep);
/* A sum that is kept in a tensor moves into a variable, and its loops move innermost. */
void promote_sums(Prep *prep);
/* What an iteration stores for the next one to load is carried in a variable too. */
void carry_stored_elements(Prep *prep);
/* A branch round a whole program that all programs take alike moves round the parallel loop. */
void lift_guards(Prep *prep);
/* A step under a condition, and a search for the best element, get forms that can be tiled. */
void fold_conditions(Prep *prep);
/* For one select of scalars between a carried value and a step of it; NULL for any other. */
Value *move_condition_to_term(Builder *builder, const Op *op);
/* Integer products and their sum get one width, where the kernel cannot tell. */
void match_sum_widths(Prep *prep);
/* A loop that adds up one term at a time takes a tile of them: by mma if they are products. */
void tile_sums(Prep *prep);
/* The same for one loop, if it does nothing but fold, whatever it reads and without an mma. */
void tile_folding_loop(Builder builder, Op *loop);
/* Whether a loop over a range keeps the best of its offers, and can take a tile of them at once. */
bool is_scalar_search(Context *context, Op *loop);
void tile_search(Builder *builder, Op *loop);
/* Counters of scalar programs become spans. */
void widen_programs(Prep *prep);
/* A broadcast product that is summed becomes an mma. */
void contract_products(Prep *prep);

/* The passes of arrange_arithmetic, for default math alone. */

/* A tile divided by a broadcast value is multiplied instead. */
void use_reciprocals(Prep *prep);
/* Scores that only a softmax sees are multiplied by the rounded reciprocal of their divisor. */
void invert_score_divisors(Prep *prep);
/* The scale of a softmax's scores joins the one that turns exp into exp2. */
void fold_exponent_scales(Prep *prep);
/* Where a sigmoid is written out as a quotient. */
void find_sigmoids(Prep *prep);
/* a * b + c becomes one operation, where no other use of the product can tell. */
void fuse_products(Prep *prep);

/* The rules of simplify. Each returns a simpler value for an operation's result, or NULL. */

Value *simplify_arithmetic(Builder *builder, const Op *op);
Value *scale_after_extreme(Builder *builder, const Op *reduce);
Value *simplify_shaping(Builder *builder, Op *op);
/* In place: an index that is the same everywhere becomes a scalar. */
void simplify_indexes(Op *access);

#endif
