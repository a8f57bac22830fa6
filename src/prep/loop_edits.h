/* Changes to the nesting and the counters of loops, which several passes make. */
#ifndef TILEC_PREP_LOOP_EDITS_H
#define TILEC_PREP_LOOP_EDITS_H

#include "ir/build.h"

/* In every operation of the region. */
void replace_uses(const Region *region, const Value *old, Value *value);

/* Moves an operation to the builder's place, in a region of `outer`. That takes over its results,
 * and the region yields the new ones. */
void move_inside(Builder *builder, Op *op, Op *outer);

/* Puts a `for` with the same bounds round a `for`, and has it carry what that does. The builder is
 * left just before the inner loop. */
Op *wrap_in_loop(Builder *builder, Op *inner, const char *name, int64_t step);

/* A `for` that stands directly in a parallel loop, and carries nothing, becomes its last counter.
 * Its bounds must be visible outside. */
void join_to_program(Builder *builder, Op *program, Op *loop);

Value *build_tensor_extent(Builder *builder, Tensor *tensor, int axis);
/* Starts a parallel loop over a whole tensor, with spans on a bit set of its axes, and moves the
 * builder into it. Gives the shape of a program's tile, and its indexes. The caller ends it. */
Shape enter_tensor_loop(Builder *builder, Tensor *tensor, uint32_t tiled, const char *name,
                        Value **indexes);

/* In the shapes and lengths of its loop. */
void replace_span(const Span *span, Axis whole);
/* Every axis of the span gets a known length, and its counter counts by 1. */
void fix_span_length(const Span *span, int64_t length);

#endif
