/* In causal attention, the bounds of the loop over keys follow the tile of queries. The nest that
 * sums the keys' gradients has the two loops the other way round. This turns the bounds round too,
 * so that its loop over queries skips those that do not reach its keys. */
#ifndef TILEC_GRAD_SKIPPING_H
#define TILEC_GRAD_SKIPPING_H

#include "grad/dependence.h"

typedef struct {
    const Nest *nest;
    Builder *builder;
    Level outer;       /* the `tiles` loop that the bounds follow, which is about to be opened */
    Counters unopened; /* it, and the loops that will stand inside it */
    Value *(*obtain)(void *data, Value *value); /* a value of the old nest, in the new one */
    void *data;
    Value *start, *stop; /* of the new loop */
} Skipping;

/* Whether each bound of `inner` is made, by minimum or maximum, of values that do not depend on the
 * outer loop, or are such a value away from that end of its tile. */
bool can_skip(const Skipping *skipping, Level inner);
/* Narrows `start` and `stop` to the indexes whose inner loop may meet the range first to end. */
void skip_unreached(Skipping *skipping, Level inner, Value *first, Value *end);

#endif
