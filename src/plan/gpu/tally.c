#include "plan/gpu/tally.h"

#include "base/integer.h"
#include "base/text.h"
#include "plan/group/group.h"

#include <inttypes.h>

enum { MOST_TALLY_BYTES = 16 << 10, RESERVED_BYTES = 1 << 10 /* the driver's, for each group */ };

void plan_tallies(const Plan *plan, LoopPlan *loop) {
    GroupPlan *group = loop->group;
    const Gpu *gpu = group->gpu;
    const Region *body = loop->loop->regions[0];
    /* Contractions have better uses for shared memory. */
    for (const Op *op = body->first; op && !group->factors.count; op = walk_next(body, op)) {
        int64_t offset = round_up(group->shared_bytes, GPU_VECTOR_BYTES);
        if (!wants_tally(plan, body, op, &group->tallies) ||
            offset + MOST_TALLY_BYTES > gpu->shared_bytes)
            continue;
        Tally tally = {op->tensor, op->combiner, MOST_TALLY_BYTES / element_bytes(op->tensor->type),
                       offset};
        PUSH(plan->context, group->tallies, tally);
        group->shared_bytes = offset + MOST_TALLY_BYTES;
        Snapshot snapshot = {op->tensor->name, op->position.line, MOST_TALLY_BYTES,
                             format_string(plan->context,
                                           "a group gathers its atomics on the first %" PRId64
                                           " elements, and passes on the totals: in shared memory",
                                           tally.slots)};
        PUSH(plan->context, loop->snapshots, snapshot);
        loop->workspace_bytes += snapshot.bytes;
    }
    if (group->tallies.count == 0)
        return;
    int64_t resident =
        smaller(gpu->multiprocessor_threads / group->threads,
                gpu->multiprocessor_shared_bytes / (group->shared_bytes + RESERVED_BYTES));
    if (!group->persistent)
        group->resident = (int)larger(resident, 1);
    group->persistent = true;
}
