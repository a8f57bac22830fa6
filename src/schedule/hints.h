/* Tells the planner how large the bounds of loops are, where the classes of the dimensions cannot.
 */
#ifndef TILEC_SCHEDULE_HINTS_H
#define TILEC_SCHEDULE_HINTS_H

#include "schedule/counts.h"
#include "schedule/schedule.h"

/* Whether several open spans make a product's rows, or its columns. How those are best shared out
 * depends on which powers of two divide them, so such a program's counts get fine classes. */
bool multiplies_boxes(const Op *program);
/* Fills in the version's hints. Its function must be final. `gpu` is NULL for a CPU. */
void hint_at_sizes(Context *context, Version *version, const Sizes *sizes, const Gpu *gpu);

#endif
