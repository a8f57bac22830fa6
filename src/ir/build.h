/* Making and changing tile IR. Nothing here checks types or folds: the verifier does the first,
 * and the front end and prep the second. */
#ifndef TILEC_IR_BUILD_H
#define TILEC_IR_BUILD_H

#include "ir/ir.h"

/* New operations go before `before`, or at the end of `region` if that is NULL. */
typedef struct {
    Context *context;
    Function *function;
    Region *region;
    Op *before;
    Position position;
} Builder;

/* With an empty body, and a Tensor for each tensor parameter. `signature` may be NULL. */
Function *new_function(Context *context, const Signature *signature, Instance instance);
Tensor *new_scratch_tensor(Builder *builder, const char *name, ElementType type, int rank);
/* The next region of `owner`. */
Region *new_region(Builder *builder, Op *owner);
/* Adds a counter to a parallel or a for: `size` is a Span's, and only counts if `tiled`. */
Counter add_counter(Builder *builder, Op *loop, const char *name, int64_t step, bool tiled,
                    int64_t size);

/* A NULL shape is a scalar's. */
Value *add_argument(Builder *builder, Region *region, ElementType type, const Shape *shape);
Value *add_result(Builder *builder, Op *op, ElementType type, const Shape *shape);

/* Without results; the caller adds them and sets the attributes. */
Op *build_op(Builder *builder, Opcode code, int count, Value *const *operands);
/* With one result. */
Value *build_value(Builder *builder, Opcode code, ElementType type, const Shape *shape, int count,
                   Value *const *operands);
Value *build_constant(Builder *builder, ElementType type, Bits bits);
Value *build_integer(Builder *builder, int64_t value);
/* Elementwise: the shape is that of the operands that are tiles, and the type follows. */
Value *build_unary(Builder *builder, Opcode code, Value *a);
Value *build_binary(Builder *builder, Opcode code, Value *a, Value *b);
Value *build_select(Builder *builder, Value *condition, Value *a, Value *b);
/* These three return `value` itself where nothing would change. */
Value *build_convert(Builder *builder, Value *value, ElementType type);
Value *build_view(Builder *builder, Value *value, const Shape *shape, const int *axes);
/* By NumPy's rule: trailing axes line up. */
Value *build_broadcast(Builder *builder, Value *value, const Shape *shape);
Value *build_iota(Builder *builder, Axis axis);

Value *build_length(Builder *builder, Axis axis);
Value *build_reduce(Builder *builder, Opcode combiner, Value *tile, uint32_t axes,
                    const Shape *rest);
/* Along the first axis. */
Value *build_scan(Builder *builder, Opcode combiner, Value *tile);
/* Whether an arg_reduce prefers a later element to the best so far. */
Value *build_beats(Builder *builder, Opcode combiner, Value *offer, Value *best);
/* An `if` without results, whose regions hold only their yields. */
Op *build_branch(Builder *builder, Value *condition);

/* Moves the builder to just before an operation, and unless that is a yield, to its position. */
void stand_before(Builder *builder, Op *op);
/* Takes an operation out of its region; insert_op puts it at the builder's place. */
void remove_op(Op *op);
void insert_op(Builder *builder, Op *op);

#endif
