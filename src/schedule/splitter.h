/* What the files of the split share. split.c says what it does. */
#ifndef TILEC_SCHEDULE_SPLITTER_H
#define TILEC_SCHEDULE_SPLITTER_H

#include "schedule/split.h"

typedef struct {
    LIST(int) loops; /* the places of those that run in parts, among the program's operations */
    bool stores_in_parts; /* one of them stores */
} Split;

/* Which loops can run in parts, and where they are cut (split_loops.c). */

/* False if there are none. */
bool find_split(const Scheduler *scheduler, const Op *program, Split *split);
Op *op_at(const Op *program, int place);
/* Whether it, or an operation inside it, writes memory. */
bool writes_memory(const Op *op);
/* Whether a loop that is split runs in the last parallel loop, to write. */
bool runs_last(const Op *loop);
/* A part of the loop is a multiple of so many indexes. */
int64_t granule_of(const Scheduler *scheduler, const Op *loop);

/* How many parts there are, and whether they pay (split_cost.c). */

const Formula *parts_formula(const Workload *workload, const Split *split);
void weigh_split(const Scheduler *scheduler, const Op *program, const Split *split,
                 Alternative offered[2]);

#endif
