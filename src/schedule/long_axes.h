/* What the rewrites that cut known axes into tiles share. */
#ifndef TILEC_SCHEDULE_LONG_AXES_H
#define TILEC_SCHEDULE_LONG_AXES_H

#include "ir/cut.h"
#include "schedule/rewrites.h"

/* Whether cut_axes would succeed. */
bool can_cut(const Scheduler *scheduler, CutRules rules);
/* Whether the program does nothing but multiply what it loads, and work on the results' elements.
 */
bool only_multiplies_loads(const Op *program);

#endif
