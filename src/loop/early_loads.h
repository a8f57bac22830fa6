/* A GPU's compiler sees a masked load as a branch, and leaves the work that follows it in place. A
 * thread would then wait for each load before it starts the next. */
#ifndef TILEC_LOOP_EARLY_LOADS_H
#define TILEC_LOOP_EARLY_LOADS_H

#include "loop/loop.h"

/* In each run of loads and pure nodes, moves what needs a load behind the loads that do not. */
void start_loads_early(Context *context, Routine *kernel);

#endif
