/* Planning a whole kernel, and explaining the result. This fixes the tile sizes that the source,
 * an option or precise math gives, and hands each parallel loop to the planner of its mapping.
 * That planner finds every span with its `count`, and fills in the sizes that are still 0, the
 * mapping, and the rest of the LoopPlan. */
#ifndef TILEC_PLAN_KERNEL_KERNEL_H
#define TILEC_PLAN_KERNEL_KERNEL_H

#include "plan/plan.h"

/* Gives each of the kernel's versions its plan, and returns the first. */
const Plan *plan_schedule(Context *context, Choice *schedule, const Target *target);

/* `note`, if not NULL, is said of the whole plan: that it was tuned, for instance. */
const char *explain_text(Context *context, const Plan *plan, const Sizes *sizes, const char *note);
const char *explain_json(Context *context, const Plan *plan, const Sizes *sizes, const char *note);

/* For ScheduleRequest. */
const Formula *plan_whole(Context *context, const Version *version, const Target *target,
                          const Op *loop);

#endif
