/* A group's private copies, which lie in the shared memory that its plan leaves free. */
#include "plan/group/planner.h"

#include "base/text.h"

#include <inttypes.h>

enum {
    MOST_PRIVATE_COPY_BYTES = 16 << 10,
    MOST_OWNED_BYTES = 48 << 10,
    MOST_RESIDENT = 4, /* the totals of all groups queue up at the same places */
};

/* A row that every program updates whole is worth more room. */
static int64_t copy_bytes(const Op *atomic, bool owned) {
    int64_t row = known_elements(accessed_shape(atomic)) * element_bytes(atomic->tensor->type);
    return owned && row <= MOST_OWNED_BYTES ? round_up(larger(row, 1), MOST_PRIVATE_COPY_BYTES)
                                            : MOST_PRIVATE_COPY_BYTES;
}

void plan_private_copies(const Plan *plan, LoopPlan *loop) {
    GroupPlan *group = loop->group;
    const Gpu *gpu = group->gpu;
    const Region *body = loop->loop->regions[0];
    /* Contractions have better uses for shared memory. */
    for (const Op *op = body->first; op && !group->factors.count; op = walk_next(body, op)) {
        int64_t offset = round_up(group->shared_bytes, GPU_VECTOR_BYTES);
        if (!wants_private_copy(plan, body, op, &group->private_copies))
            continue;
        bool owned = keeps_its_places(plan, body, op);
        int64_t bytes = copy_bytes(op, owned);
        if (offset + bytes > gpu->shared_bytes)
            continue;
        PrivateCopy copy = {op->tensor, op->combiner, bytes / element_bytes(op->tensor->type),
                            offset,     op,           owned};
        PUSH(plan->context, group->private_copies, copy);
        group->shared_bytes = offset + bytes;
        Snapshot snapshot = {op->tensor->name, op->position.line, bytes,
                             format_string(plan->context,
                                           "a group gathers its atomics on the first %" PRId64
                                           " elements, and passes on the totals: in shared memory",
                                           copy.slots)};
        PUSH(plan->context, loop->snapshots, snapshot);
        loop->workspace_bytes += snapshot.bytes;
    }
    if (group->private_copies.count == 0)
        return;
    int64_t resident =
        smaller(smaller(gpu->multiprocessor_threads / group->threads, MOST_RESIDENT),
                gpu->multiprocessor_shared_bytes / (group->shared_bytes + RESERVED_SHARED_BYTES));
    if (!group->persistent)
        group->resident = (int)larger(resident, 1);
    group->persistent = true;
}
