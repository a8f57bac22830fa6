/* Atomics that many elements aim at few places, as a histogram's do, queue up in memory that all
 * share. So a worker or a group gathers them in its own over all its programs, and passes the
 * totals on as it ends. No program can tell, if none reads the tensor or the atomics' old values.
 */
#ifndef TILEC_PLAN_PRIVATE_ATOMICS_H
#define TILEC_PLAN_PRIVATE_ATOMICS_H

#include "plan/plan.h"

/* A private copy of a tensor, in row-major order. On a GPU, that of a tensor of one axis may
 * hold only its first elements. */
typedef struct {
    const Tensor *tensor;
    Opcode combiner;
    int64_t slots;
    int64_t place;    /* a group's offset in shared memory, in bytes; a worker's snapshot */
    const Op *atomic; /* one of those that it gathers */
    bool owned;       /* on a GPU, only one thread of the group ever updates each slot */
} PrivateCopy;
typedef LIST(PrivateCopy) PrivateCopies;

/* Whether it is an atomic whose old values nothing reads. */
bool is_blind(const Plan *plan, const Op *op);
/* Whether an operation of a loop's body is an atomic that should have a private copy, and has none.
 */
bool wants_private_copy(const Plan *plan, const Region *body, const Op *op,
                        const PrivateCopies *private_copies);
/* Whether it is the loop's only one on its tensor, and every program runs it once, with each
 * element of its tile going to the same place of its own. */
bool keeps_its_places(const Plan *plan, const Region *body, const Op *atomic);
const PrivateCopy *find_private_copy(const PrivateCopies *private_copies,
                                     const Tensor *tensor); /* or NULL */

#endif
