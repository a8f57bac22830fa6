/* What the split (split.c) shares with other rewrites. */
#ifndef TILEC_SCHEDULE_SPLIT_H
#define TILEC_SCHEDULE_SPLIT_H

#include "schedule/conflicts.h"
#include "schedule/work.h"

/* Whether the programs leave most of the machine idle, and are long enough for that to matter. */
const Formula *idles_formula(const Workload *workload);
/* Whether the loop takes over `times` as long as one more would that only reads so many bytes. */
const Formula *outlasts_reading(const Workload *workload, const Formula *bytes, double times);
/* The same for a program; NULL, which always holds, if an option asks for parts. */
const Formula *wants_split(const Scheduler *scheduler, const Op *program);
/* Whether it combines elements along a span of open size, which new loops may cut differently. */
bool sees_cuts(const Op *op, const Op *program);
/* Whether a store's index on some axis is the loop's own, plus what the loop does not change. */
bool stores_apart(const Op *store, const Op *loop);
/* Whether the iterations of a GPU program's loops may run at once, if their stores are apart. */
bool may_share_iterations(const Scheduler *scheduler, const Op *program);

#endif
