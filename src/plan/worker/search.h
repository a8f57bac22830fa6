/* The search of a program's open tile sizes and of the forms of its contractions, one at a time,
 * for the cheapest candidate that the limits admit. */
#ifndef TILEC_PLAN_WORKER_SEARCH_H
#define TILEC_PLAN_WORKER_SEARCH_H

#include "plan/worker/candidate.h"

enum {
    FIRST_SIZE = 64,       /* of an open span */
    LEAST_CANDIDATES = 24, /* that are costed, however long the kernel */
};

typedef struct {
    double excess; /* how far it is beyond the limits: 0 if it is admitted */
    double cycles;
} Score;

typedef struct {
    Plan *plan;
    LoopPlan *loop;
    int lanes;
    const TileStorage *undemanded;
    LIST(const Span *) open;
    LIST(const Op *) mmas;
    Orientation *orientations; /* by Op.id */
    bool *spreads;             /* by counter */
    bool limited;              /* whether the workspace limit counts yet */
    int candidates_left;
    Candidate best;
    Score score;
} Search;

/* Works the present sizes and orientations out in full. */
Score try_candidate(Search *search, Candidate *candidate);
bool same_orientation(Orientation a, Orientation b);
/* From the present sizes and orientations, which it leaves as those of `best`. */
void run_search(Search *search);

/* What was not chosen (rejections.c). */

/* The nearest rivals of the winner, for `explain`. */
void note_rejections(Search *search);
/* Fails with what makes the best candidate too large. */
_Noreturn void refuse(const Search *search);

#endif
