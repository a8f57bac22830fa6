/* A GPU moves 16 bytes at once only from a multiple of 16. Whether `X[m, N + n]` or
 * `X[m, h * D + d]` starts at one depends on a dimension, which the planner does not know. */
#ifndef TILEC_SCHEDULE_OFFSETS_H
#define TILEC_SCHEDULE_OFFSETS_H

#include "schedule/rewrites.h"

/* By dimension: the power of two that must divide it to align every such access, or 0. */
int64_t *find_wanted_multiples(const Scheduler *scheduler, const Function *function);

#endif
