/* Products over whole axes, as in `X[m, :] @ W[:, :]`. A GPU holds neither such a result nor such
 * factors, and a CPU only a few rows, so four rewrites give them tiles. In the order in which they
 * are offered:
 *
 * - widen_products.c makes more programs of an axis that runs through to the stores;
 * - online_softmax.c takes a softmax's maximum and its sums in one loop;
 * - separate_products.c gives a product, or a factor, a parallel loop of its own;
 * - long_axes.c cuts the axes that are left into loops, on a GPU. */
#ifndef TILEC_SCHEDULE_WHOLE_PRODUCTS_H
#define TILEC_SCHEDULE_WHOLE_PRODUCTS_H

#include "schedule/backward_slice.h"
#include "schedule/rewrites.h"

/* The longest axis of a tile that a matrix unit takes at once. */
enum { LONGEST_TILE = 256 };

bool may_tile_products(const Scheduler *scheduler, const Op *program);
/* Whether it is a matrix product whose result is too large along that axis. */
bool is_wide_along(const Op *op, int axis);
bool is_wide_product(const Op *op);
/* Whether it is one whose contracted axis is too long. */
bool is_deep_product(const Op *op);
/* Whether cutting the program's long axes succeeds, and repeats no product. */
bool cuts_without_repeats(const Scheduler *scheduler, const Op *program);

/* Copies a slice into a parallel loop before its program, with a bit set of that one's counters.
 * Unless `length` is 0, a last counter takes the slice's axis by tiles, or one element at a time.
 */
Op *copy_program(Slice *slice, uint32_t counters, int64_t length, bool tiled);
/* Replaces the program as long as it has an axis to share out. */
void widen_program(Scheduler *scheduler, Op *program);

#endif
