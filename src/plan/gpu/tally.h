/* A group's tallies, which lie in shared memory. */
#ifndef TILEC_PLAN_GPU_TALLY_H
#define TILEC_PLAN_GPU_TALLY_H

#include "plan/tally.h"

/* Adds them to a finished group plan, in the shared memory that it leaves free. */
void plan_tallies(const Plan *plan, LoopPlan *loop);

#endif
