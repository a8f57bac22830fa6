/* Tells the planner how large the bounds of loops are, where the classes of the dimensions cannot.
 */
#ifndef TILEC_SCHEDULE_HINTS_H
#define TILEC_SCHEDULE_HINTS_H

#include "schedule/counts.h"
#include "schedule/schedule.h"

/* Fills in the version's hints. Its function must be final. */
/* Whether several open spans make a product's rows, or its columns. How those are best shared out
 * depends on which powers of two divide them, so such a program's counts get fine classes. */
bool multiplies_boxes(const Op *program);
/* With `boxes`, the target loads a tile of several axes as one. */
void hint_at_sizes(Context *context, Version *version, const Sizes *sizes, bool boxes);

#endif
