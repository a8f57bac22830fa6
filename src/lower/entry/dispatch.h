/* The dispatcher: the entry's code that picks among a choice's alternatives at each launch, by the
 * same rule as pick_alternative (schedule/schedule.h). */
#ifndef TILEC_LOWER_ENTRY_DISPATCH_H
#define TILEC_LOWER_ENTRY_DISPATCH_H

#include "lower/core.h"

/* The number of the alternative that this launch takes, as i64. */
Node *lower_pick(Lowering *host, const Choice *choice);
/* Calls `run` for each alternative, with its plan, under the test that the launch takes it. */
void lower_choice(Lowering *host, const Choice *choice,
                  void (*run)(Lowering *host, const Alternative *alternative));
/* Returns ENTRY_NOT_COMPILED if this launch needs an alternative that was left out, or does not fit
 * the hints. */
void return_unless_compiled(Lowering *host, const Version *version);

#endif
