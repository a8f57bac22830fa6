/* The kernels of the mappings whose threads work alone (plan/grid/grid.h). The work is a count of
 * items, elements or whole programs, and each thread takes those with its own number. */
#ifndef TILEC_LOWER_GRID_GRID_H
#define TILEC_LOWER_GRID_GRID_H

#include "lower/core.h"

/* Of one launch: Metal and some OpenCL devices number them in 32 bits. */
enum { MOST_GRID_THREADS = 1 << 30 };

void lower_grid_loop(Lowering *host, const LoopPlan *loop);
void lower_thread_mapping(Lowering *host, const LoopPlan *loop);

/* In the entry: how many groups of `threads` give a thread to each of `count` items, up to a number
 * that every target can launch. */
Node *groups_for(Lowering *host, Node *count, int threads);

#endif
