/* How far along a loop a mask made of indexes reaches. `j <= i[:, None]` holds for no element once
 * j is past the last i. */
#ifndef TILEC_SCHEDULE_MASK_REACH_H
#define TILEC_SCHEDULE_MASK_REACH_H

#include "analysis/analysis.h"
#include "ir/build.h"

/* Two i64 scalars, both included. NULL is no bound. */
typedef struct {
    Value *first, *last;
} Reach;

/* The indexes of a `for`, outside of which no element of `mask` is `wanted`. The bounds are built
 * at the builder's place, before the loop, and stay far from the ends of i64. */
Reach build_reach(Builder *builder, Analysis *analysis, const Op *loop, const Value *mask,
                  bool wanted);
/* The same for a scalar, and the values of the loop's counter: it is `wanted` at all of those, or
 * there are no bounds. Tiles of open size are taken to have one index each. */
Reach build_exact_reach(Builder *builder, Analysis *analysis, const Op *loop,
                        const Value *condition, bool wanted);
/* One that leaves the function as it is, to find out which bounds there are. */
Builder builder_aside(const Builder *builder);
/* `start` plus a multiple of `step`: the distance to `index`, or 0, divided by `rounding`. */
Value *build_on_grid(Builder *builder, Value *start, Value *index, Opcode rounding, int64_t step);

#endif
