/* Loops that keep some of their elements, and store each at the count of those kept before it. */
#ifndef TILEC_SCHEDULE_COMPACTION_H
#define TILEC_SCHEDULE_COMPACTION_H

#include "ir/ir.h"

/* Whether a store in a `tiles` loop is of that kind, so that no two iterations share a place. */
bool stores_at_counts(const Op *store, const Op *loop);

#endif
