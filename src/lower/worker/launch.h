/* Lowering a loop whose programs each run on one worker (plan/worker/worker.h). */
#ifndef TILEC_LOWER_WORKER_LAUNCH_H
#define TILEC_LOWER_WORKER_LAUNCH_H

#include "lower/core.h"

/* What the entry does for such a loop on a CPU. */
void lower_cpu_loop(Lowering *host, const LoopPlan *loop);
/* The loop's body, after enter_program. Sets the mapper itself. */
void lower_program(Lowering *lowering, const LoopPlan *loop);

#endif
