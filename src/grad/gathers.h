/* A convolution loads X[y + r, x + s], so its gradient adds to each element once for each tap.
 * Where each index is one coordinate of the programs plus an offset, that scatter turns into a
 * gather: the element at (y, x) takes its terms from the programs at (y - r, x - s), as far as
 * those exist. */
#ifndef TILEC_GRAD_GATHERS_H
#define TILEC_GRAD_GATHERS_H

#include "grad/dependence.h"

/* What runs along one axis of the tensor: a counter, or a digit of a span's flat index. */
typedef struct {
    Sum offset;    /* the rest of the index: scalars that depend on no counter but the taps */
    Level level;   /* without a loop for a known axis, which the gather takes as it is */
    Value *digit;  /* NULL for a whole counter */
    Value *weight; /* of the digit in the flat index; NULL for 1 */
    Value *count;  /* of the coordinate's values, from 0 */
    int tile_axis; /* of the site, along which it runs; or NO_AXIS */
    bool padded;   /* the terms are zero beyond its values, as they load from outside a tensor */
} Coordinate;

typedef struct {
    const Op *site;
    Coordinate coordinates[MAX_TENSOR_RANK];
    bool covers; /* the gather writes the whole tensor */
} Gather;

/* With the taps fixed, the site's indexes must determine the `owners`. NULL if it has no such form.
 */
const Gather *find_gather(const Function *function, const Nest *nest, const Op *site, Counters taps,
                          Counters owners);

typedef struct {
    const Gather *gather;
    Builder *builder;
    Copier *copier;                             /* from the old nest to the new one */
    Value *(*obtain)(void *data, Value *value); /* a value of the old nest, in the new one */
    void *data;
    Value *indexes[MAX_TENSOR_RANK]; /* of the program's elements */
    Level levels[MAX_TENSOR_RANK];
} Gathering;

/* Opens the parallel loop over the tensor. */
void open_gathering(Gathering *gathering);
/* Inside the loops over the taps, maps the old programs' counters. Returns where the terms must be
 * masked, as a scalar or along one span; or NULL. */
Value *map_sources(Gathering *gathering);

#endif
