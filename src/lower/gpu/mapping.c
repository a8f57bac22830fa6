#include "lower/gpu/mapping.h"

#include "lower/grid/grid.h"
#include "lower/group/group.h"
#include "lower/packed/packed.h"

void lower_gpu_loop(Lowering *host, const LoopPlan *loop) {
    int first = host->unit->kernels.count;
    if (loop->mapping == MAPPING_ELEMENT_GRID)
        lower_grid_loop(host, loop);
    else if (loop->mapping == MAPPING_GROUP)
        lower_group_loop(host, loop);
    else if (loop->mapping == MAPPING_PACKED)
        lower_packed_loop(host, loop);
    else
        lower_thread_mapping(host, loop);
    /* This is the name that a profiler shows. */
    for (int i = first; i < host->unit->kernels.count; i++)
        host->unit->kernels.items[i]->name = host->plan->function->signature->name;
}
