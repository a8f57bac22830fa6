/* What the split (split.c) shares with the rewrite that makes loops for it (long_axes.c). */
#ifndef TILEC_SCHEDULE_SPLIT_H
#define TILEC_SCHEDULE_SPLIT_H

#include "schedule/work.h"

/* Whether nothing that the program stores is read or written by another of its operations. */
bool writes_are_final(const Scheduler *scheduler, const Op *program);
/* The same, but for loads that only update their elements (analysis/analysis.h). */
bool only_updates(const Scheduler *scheduler, const Op *program);
/* Whether the programs leave most of the machine idle, and are long enough for that to matter. */
const Formula *idles_formula(const Workload *workload);
/* Whether it combines elements along a span of open size, which new loops may cut differently. */
bool sees_cuts(const Op *op, const Op *program);
/* Whether a store's index on some axis is the loop's own, plus what the loop does not change. */
bool stores_apart(const Op *store, const Op *loop);

#endif
