/* Loads that take one field of each record in a run, as `X[h, w, 1]` takes a channel of each pixel
 * and `X[2 * n]` the real parts. A CPU loads the whole records, so that the fields share the loads
 * and most of the shuffles. */
#ifndef TILEC_LOWER_INTERLEAVED_H
#define TILEC_LOWER_INTERLEAVED_H

#include "lower/core.h"

/* Sets Address.field if the lanes are a few elements apart, and their whole records are proved to
 * lie in the tensor. `last` is the index for its last axis, whose stride must be 1. */
void find_field(Lowering *lowering, const Op *load, Lanes last, Address *address);
/* For an address with a field, and no mask or one for all lanes. */
Node *load_field(Lowering *lowering, const Address *address, int lanes);

#endif
