/* The partial results of a loop that runs in parts (split.c): where they are kept, what a part
 * starts from, and how they are combined. The loop stands directly in a program. Copies of that
 * program may have one more counter, and other tile sizes. */
#ifndef TILEC_SCHEDULE_PARTIALS_H
#define TILEC_SCHEDULE_PARTIALS_H

#include "ir/build.h"
#include "schedule/recurrence.h"

/* A scratch tensor for each carried value, indexed by the part, the program and the element. */
typedef struct {
    int counters; /* of the program, without the part's */
    Tensor **tensors;
    bool part_last; /* the part's index comes after the others */
} Partials;

/* Whether a tensor has axes enough for that. */
bool fits_scratch(const Op *program, const Value *tile);
/* At the builder's place, outside the program. */
Partials make_partials(Builder *builder, const Op *loop, Value *parts, bool part_last);
/* Starts the loop from nothing, and stores its results after it. */
void store_partials(Builder *builder, Op *loop, const Partials *partials, Value *part);
/* At the builder's place: what the loop carries after its first `count` parts. */
Values combine_partials(Builder *builder, const Op *loop, const Partials *partials, Value *count);

#endif
