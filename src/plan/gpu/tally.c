#include "plan/gpu/tally.h"

#include "base/integer.h"
#include "base/text.h"
#include "plan/group/group.h"

#include <inttypes.h>

enum { MOST_TALLY_BYTES = 16 << 10, RESERVED_BYTES = 1 << 10 /* the driver's, for each group */ };

static bool is_blind(const Plan *plan, const Op *op) {
    return op->code == OP_ATOMIC && uses_of(plan->analysis, result_of(op))->count == 0;
}

/* Whether all that the loop does to the atomic's tensor is more of the same. */
static bool only_accumulates(const Plan *plan, const Region *body, const Op *atomic) {
    for (const Op *op = body->first; op; op = walk_next(body, op)) {
        if (!opcode_has(op->code, READS_MEMORY | WRITES_MEMORY))
            continue;
        if (op->tensor == atomic->tensor
                ? !is_blind(plan, op) || op->combiner != atomic->combiner
                : tensor_overlap(plan->analysis, op->tensor, atomic->tensor) != OVERLAP_NONE)
            return false;
    }
    return true;
}

static bool is_worth_a_tally(const Plan *plan, const Region *body, const Op *op) {
    if (!is_blind(plan, op) || op->tensor->rank != 1 || one_to_one(plan->analysis, op))
        return false;
    /* Partial sums round differently from any one order of the terms. */
    bool regroups = op->combiner == OP_ADD && is_float(op->tensor->type);
    return !(regroups && plan->options->precise) && only_accumulates(plan, body, op);
}

static bool has_tally(const Tallies *tallies, const Tensor *tensor) {
    for (int i = 0; i < tallies->count; i++)
        if (tallies->items[i].tensor == tensor)
            return true;
    return false;
}

void plan_tallies(const Plan *plan, LoopPlan *loop) {
    GroupPlan *group = loop->group;
    const Gpu *gpu = group->gpu;
    const Region *body = loop->loop->regions[0];
    /* Contractions have better uses for shared memory. */
    for (const Op *op = body->first; op && !group->factors.count; op = walk_next(body, op)) {
        int64_t offset = round_up(group->shared_bytes, GPU_VECTOR_BYTES);
        if (!is_worth_a_tally(plan, body, op) || has_tally(&group->tallies, op->tensor) ||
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
