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

#endif
