/* Which accesses of one program may touch the same elements, and so keep a rewrite from moving
 * them or from sharing them out. */
#ifndef TILEC_SCHEDULE_CONFLICTS_H
#define TILEC_SCHEDULE_CONFLICTS_H

#include "analysis/analysis.h"
#include "schedule/rewrites.h"

bool may_overlap(const Scheduler *scheduler, const Tensor *a, const Tensor *b);
/* Whether the program stores into the tensor, or into one that may overlap it. */
bool may_be_written(const Scheduler *scheduler, const Op *program, const Tensor *tensor);

/* A store, and another access that may meet it. */
typedef struct {
    Analysis *analysis;
    const Op *store, *other;
} Conflict;

typedef bool (*ConflictTest)(const Conflict *conflict, const void *data);
bool conflicts_are_all(const Scheduler *scheduler, const Op *program, ConflictTest test,
                       const void *data);
/* Whether the other access loads just what the store then replaces, as in `X[m, n] *= 2`. */
bool loads_what_is_replaced(const Conflict *conflict, const void *unused);
/* Whether there are no conflicts. */
bool writes_are_final(const Scheduler *scheduler, const Op *program);
/* The same, but for loads that only update their elements (analysis/analysis.h). */
bool only_updates(const Scheduler *scheduler, const Op *program);

/* As count_uses, if the program has an atomic; else NULL. */
const int *uses_if_atomic(const Scheduler *scheduler, const Op *program);
/* Whether it is an atomic whose updates default math may reorder and combine. */
bool is_unordered_atomic(const Op *op, const int *uses);
/* Whether nothing in the program can tell in which order its atomics take effect. */
bool atomics_are_unseen(const Scheduler *scheduler, const Op *program);

#endif
