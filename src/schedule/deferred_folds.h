#ifndef TILEC_SCHEDULE_DEFERRED_FOLDS_H
#define TILEC_SCHEDULE_DEFERRED_FOLDS_H

#include "ir/ir.h"

/* Sets Op.may_defer. */
void mark_deferred_folds(Context *context, Function *function);

#endif
