/* Atomics on a tensor, and the private copies (plan/private_atomics.h) that spare a CPU's workers
 * most of them. */
#ifndef TILEC_LOWER_ATOMIC_H
#define TILEC_LOWER_ATOMIC_H

#include "lower/core.h"

Code atomic_code(Opcode combiner);
/* Returns the old values, or zeros if nothing reads them. */
Node *lower_atomic(Lowering *lowering, const Op *atomic, const Point *point, const Address *address,
                   Node *values);

/* What changes no value that it is combined with: for a sum of floats that is -0.0. */
Node *private_copy_start(Writer *writer, const PrivateCopy *copy);
/* The row-major places of an atomic's elements. */
Lanes private_slots(Lowering *lowering, const Op *atomic, const Point *point);

/* Calls `lower`, and if a launch may use a private copy for the atomic, a second time for that. */
void lower_both_ways(Lowering *worker, const Op *atomic,
                     void (*lower)(Lowering *worker, const Op *atomic));
/* A worker calls these before its first program and after its last. */
void open_worker_private_copies(Lowering *worker);
void close_worker_private_copies(Lowering *worker);

#endif
