/* Finds the running maxima that a plan may leave as they are for an iteration. */
#ifndef TILEC_SCHEDULE_LAGGING_MAXIMA_H
#define TILEC_SCHEDULE_LAGGING_MAXIMA_H

#include "ir/ir.h"

/* Sets Op.may_lag. */
void mark_lagging_maxima(Context *context, Function *function);

#endif
