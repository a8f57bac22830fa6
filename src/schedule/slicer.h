/* Computing a tile at one place on some of its axes, and so without those axes. The operations
 * behind it are built anew at the builder's place, so no store may have changed what they load. */
#ifndef TILEC_SCHEDULE_SLICER_H
#define TILEC_SCHEDULE_SLICER_H

#include "base/table.h"
#include "ir/build.h"

/* Start with `Slicer slicer = {builder}`. */
typedef struct {
    Builder *builder;
    Table made;
} Slicer;

/* A reduction, or an mma without taps. */
bool is_fold(const Op *op);
/* The axes of a fold's first operand that it folds. */
uint32_t folded_axes(const Op *fold);
/* Whether slicing goes through the operation to its operands. The result of any other is picked
 * from as it stands. */
bool slices_through(const Op *op);
/* The axes of such an operation's operand that stand for a bit set of its result's. */
uint32_t axes_behind(const Op *op, int index, uint32_t axes);

/* `at` has a scalar for each axis to drop, and NULL for the others. */
Value *slice_tile(Slicer *slicer, Value *tile, Value *const *at);

/* A loop over `range(count)` that carries one tile from `start`. Its result is the last one. */
typedef struct {
    Builder inside;
    Value *counter, *running;
} FoldingLoop;
FoldingLoop begin_folding_loop(Builder *builder, int64_t count, Value *start);
Value *end_folding_loop(FoldingLoop *loop, Value *next);

/* Makes an operation give another value of its result's type, so that its uses need no change. */
void forward_result(Op *op, Value *value);

#endif
