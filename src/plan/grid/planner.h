/* What the files of the element grid's planner share. */
#ifndef TILEC_PLAN_GRID_PLANNER_H
#define TILEC_PLAN_GRID_PLANNER_H

#include "plan/grid/grid.h"

enum { MOST_LANES = 8 };

/* Whether the region's stores can wait for the loads of other elements or iterations. */
bool can_put_off_stores(const Plan *plan, const Region *region);
/* Opens the sizes that the kernel gives its spans, where no result can depend on them. */
void forget_unseen_sizes(Plan *plan, const Op *loop);
/* If the loop's elements can be taken in batches, fills in the digits, in the order in which the
 * store goes through memory. */
bool order_as_stored(const Plan *plan, const Op *loop, GridPlan *grid, const Op *store);
/* After that: fills in `flat` and `batch`, and returns a formula that is 0 if the tensors of the
 * flat accesses are dense and start aligned. NULL if too few accesses are flat. */
const Formula *find_flat_accesses(const Plan *plan, const Op *loop, GridPlan *grid);

#endif
