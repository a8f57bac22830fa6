/* Index vectors whose lanes keep fixed distances from one another.
 *
 * Reshapes, strided slices and bit tricks such as `i ^ 4` give indexes that do not step evenly. But
 * a loop over whole vectors starts each at a multiple of the lanes, so dividing, masking or
 * flipping bits treats every vector alike: the index is a scalar plus a pattern that is known at
 * compile time. A gather at such indexes is a few plain loads and a shuffle. */
#ifndef TILEC_LOWER_PATTERNS_H
#define TILEC_LOWER_PATTERNS_H

#include "lower/core.h"

/* Lane i is base + at[i]; or for bool, base && at[i]. */
typedef struct {
    Node *base;
    int64_t at[MAX_LANES];
} Pattern;

/* Whether an integer scalar is known to be a multiple of a number, and that is a power of two. */
bool is_aligned(const Node *scalar, int64_t to);
/* A scalar if the lanes always agree, a constant vector if they are known, or else the mask itself.
 */
Node *simplest_mask(Writer *writer, Node *mask);
/* Loads the lanes of an address without a gather, or returns NULL. It may read what lies between.
 */
Node *load_by_pattern(Writer *writer, const Address *address, int lanes);

#endif
