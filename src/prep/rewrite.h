/* How a pass changes the IR: it writes a rule, a function that looks at one operation and may
 * build others in its place, and `rewrite` offers it every operation in order. The rest of this
 * file are questions about the IR that many rules ask. */
#ifndef TILEC_PREP_REWRITE_H
#define TILEC_PREP_REWRITE_H

#include "ir/axes.h"
#include "ir/build.h"

/* A fact goes once round a loop in each round of a search for a fixed point. After this many, the
 * worst is assumed of all that loops carry, so the search takes linear time. */
enum { PATIENT_ROUNDS = 6 };

typedef struct {
    Builder builder;     /* stands just before the operation on offer, at its position */
    Values replacements; /* by Value.id */
    void *state;         /* the pass's own */
} Rewriter;

/* Sees an operation whose operands are up to date. It returns true if it removed the operation;
 * the walk then goes on with whatever the rule built in its place, so a rule must not undo itself
 * or another. */
typedef bool (*Rule)(Rewriter *rewriter, Op *op);

/* Offers each operation to `before` ahead of its regions, and to `after` behind them. Either may
 * be NULL. */
void rewrite(Context *context, Function *function, Rule before, Rule after, void *state);

/* In operations that the walk has yet to reach. A new value without a name takes the old one's. */
void replace_value(Rewriter *rewriter, const Value *old, Value *value);
Value *current_value(const Rewriter *rewriter, Value *value);
/* Removes an operation of one result in favour of `value`; does nothing and returns false if that
 * is NULL. */
bool replace_op(Rewriter *rewriter, Op *op, Value *value);
/* Moves all of a region but its yield to the builder's place. */
void inline_region(Builder *builder, Region *region);

/* By Value.id. */
int *count_uses(Context *context, const Function *function);
bool defined_within(const Value *value, const Region *region);
/* For all that prep knows, tensors of one class may overlap: 0 for parameters, and a class of its
 * own, at most the number of tensors, for each scratch tensor. */
int alias_class(const Tensor *tensor);
/* Whether every element of a value is this whole number; -0.0 is not 0. */
bool is_number(const Value *value, int64_t number);
/* Whether every element is one power of two, or its negative. */
bool is_power_of_two(const Value *value);
/* Of an i64 that is divided by a small power of two, however that is spelled: the divisor. Else 0.
 */
int64_t power_of_two_divisor(const Op *op);
/* Whether a `for` has constant bounds, and no span or break; if so, how often it runs. */
bool constant_trips(const Op *loop, uint64_t *trips);
/* The one operation of a region that writes or has regions, or NULL. */
Op *only_effect(const Region *region);
/* Whether an operation is a `for` over a range, that carries nothing and has no break. */
bool is_plain_loop(const Op *op);
/* An axis on which an access's index differs between any two iterations of `loop`, and depends on
 * nothing else in `region`; or -1. */
int axis_run_along(const Op *access, const Op *loop, const Region *region);

/* The axis that an index counts along from 0, if it does that over the whole of `axis`; else -1. */
int whole_axis_of(const Value *index, Axis axis);

static inline bool is_sum(const Op *op) {
    return op->code == OP_ADD || op->code == OP_SUBTRACT;
}

/* The bit set of the axes that a value is not merely broadcast along, as its last view shows. */
uint32_t real_axes(const Value *value);
/* Those of them whose length is not 1. */
uint32_t long_axes(const Value *value);
/* The axes of the bit set alone. `places` receives where each of them stood. */
Shape keep_axes(const Shape *shape, uint32_t axes, int *places);
/* The value on a bit set of axes that includes its real ones; a scalar stays one. */
Value *build_narrowed(Builder *builder, Value *value, uint32_t axes);
/* A take that gives `shape`. `at` has an index for each axis to drop, and NULL for the others. */
Value *build_pick(Builder *builder, Value *tile, Value *const *at, const Shape *shape);
Value *build_float(Builder *builder, ElementType type, double value);
Value *build_is_finite(Builder *builder, Value *value);
Value *build_multiply_add(Builder *builder, Value *a, Value *b, Value *c);

#endif
