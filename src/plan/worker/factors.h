/* How the blocks of an mma read its two factors: what its cost (contraction_cost.c) and the choice
 * of its blocks (contraction.c) both ask. */
#ifndef TILEC_PLAN_WORKER_FACTORS_H
#define TILEC_PLAN_WORKER_FACTORS_H

#include "plan/worker/candidate.h"

enum {
    BUSY_STREAMS = 4,       /* fewer leave a core's way to memory partly idle */
    MOST_CACHED_ROWS = 256, /* of more, the next are unlikely to be in a private cache */
};

static inline const Cpu *cpu_of(const Candidate *candidate) {
    return &candidate->plan->target->cpu;
}

static inline const Shape *outputs(const Op *mma) {
    return &result_of(mma)->shape;
}

static inline int k_axis(const Op *mma) {
    return outputs(mma)->rank;
}

/* An operand as a block reads it. */
typedef struct {
    const Value *source; /* the tile behind its views */
    int along;           /* the axis of the operand that its vectors run along, or NO_AXIS */
    int inner, k;        /* that axis and K, as the source's */
} Operand;

bool factor_varies(const Candidate *candidate, const Op *mma, int side, int axis);
/* Whether a dot form's columns are the rows of a large matrix, which only pass through the first
 * cache. */
bool passes_matrix(const Candidate *candidate, const Op *mma, const Contraction *plan);
Operand operand_in(const Candidate *candidate, const Op *mma, const Contraction *plan, int side);
bool is_forwarded(const Candidate *candidate, const Operand *read);
bool reads_panels(const Candidate *candidate, const Contraction *plan, const Operand *read);
/* Vectors that step over a strided window take shuffles. A matrix product reads each many times,
 * so it has a copy for each tap instead. */
Window window_of(const Candidate *candidate, const Op *mma, const Contraction *plan,
                 const Operand *read);
double blocks_of(const Candidate *candidate, const Op *mma, int axis, Blocking blocking);
double terms_of(const Candidate *candidate, const Op *mma);
/* Whether a block has so much to do for each byte of a large matrix that few streams are enough. */
bool hides_memory(const Op *mma, const Contraction *plan);
bool has_one_reader(const Candidate *candidate, const Value *value);

/* Costs (contraction_cost.c). */

/* For each run of the mma, beyond what the tile costs anyway. */
double packing_cycles(Candidate *candidate, const Op *mma, const Contraction *plan, int side);

#endif
