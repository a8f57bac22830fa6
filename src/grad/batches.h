/* Every program of a norm adds to the whole gradient of its gain. A nest of its own would load all
 * rows again. Instead each program takes a batch of rows, and keeps one partial sum for them. The
 * batches depend only on the sizes, and their sums are added in order. */
#ifndef TILEC_GRAD_BATCHES_H
#define TILEC_GRAD_BATCHES_H

#include "grad/writing.h"

typedef struct {
    Op *programs,
        *rows; /* the new parallel loop, and the `for` in it that the old one has become */
    Value *count;
} Batches;

/* Whether an atomic add stands directly in a parallel loop of one counter, and adds to a vector
 * from its start. */
bool can_batch(const Op *site);
Batches make_batches(Builder builder, Op *program);
/* Replaces the site by partial sums, and opens a parallel loop at the builder's place that adds
 * them up. Returns a tile of totals there, and its `index` in the vector. */
Value *sum_batches(Builder *builder, const Batches *batches, Op *site, Value **index);

#endif
