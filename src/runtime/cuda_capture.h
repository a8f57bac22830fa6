/* Scratch memory for launches that a graph captures. The driver's stream-ordered allocations would
 * become nodes of the graph, which make it slow to launch, and across which no kernel starts early.
 * So small blocks are allocated once, and belong to the graph until it is destroyed. Only the
 * library does this: the driver calls back at any later time, when an object may have been
 * unloaded. */
#ifndef TILEC_RUNTIME_CUDA_CAPTURE_H
#define TILEC_RUNTIME_CUDA_CAPTURE_H

#include "runtime/cuda_queue.h"

/* NULL without memory. */
GraphMemory *new_graph_memory(void);
/* Leaves the blocks that a graph still has to it. */
void drop_graph_memory(const CudaCard *card);

#endif
