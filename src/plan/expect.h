/* Guesses at how far a loop counts. */
#ifndef TILEC_PLAN_EXPECT_H
#define TILEC_PLAN_EXPECT_H

#include "plan/plan.h"

/* The distance between a counter's bounds, at least 1: typically, or with `most` at the top of
 * the size classes. */
int64_t expected_count(const Plan *plan, const Op *loop, int counter, bool most);

#endif
