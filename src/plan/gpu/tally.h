/* Atomics that many elements aim at few places, as a histogram's do, queue up in global memory. So
 * a group gathers them in shared memory over all its programs, and passes the totals on as it ends.
 * No program can tell, if none reads the tensor or the atomics' old values. */
#ifndef TILEC_PLAN_GPU_TALLY_H
#define TILEC_PLAN_GPU_TALLY_H

#include "plan/plan.h"

/* The group's own copy of the first elements of a tensor of one axis. */
typedef struct {
    const Tensor *tensor;
    Opcode combiner;
    int64_t slots;
    int64_t offset; /* in shared memory, in bytes */
} Tally;
typedef LIST(Tally) Tallies;

/* Adds them to a finished group plan, in the shared memory that it leaves free. */
void plan_tallies(const Plan *plan, LoopPlan *loop);

#endif
