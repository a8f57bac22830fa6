/* Shared memory, the global workspace, registers, and how many groups a multiprocessor holds. */
#include "plan/group/planner.h"

#include "prep/rewrite.h"

enum {
    WARPGROUP_THREADS = 128,
    REGISTER_BANKS = 4, /* a multiprocessor's warps are dealt out among them */
    REGISTER_GRANULE = 8,
    SPARE_REGISTERS = 48,         /* for addresses, counters and values in flight */
    CROWDED_SPARE_REGISTERS = 32, /* and so do the small tiles of four warpgroups */
    LONE_SPARE_REGISTERS = 40,    /* a chained loop needs fewer */
    PRODUCER_REGISTERS = 40,
    FEWEST_REGISTERS = 24, /* that a warpgroup can keep */
    GATHERING_REGISTERS = 88,
    MAX_RESIDENT = 4,
    MAX_STAGES = 4,
    MAX_LONE_STAGES = 8,
    WANTED_STAGES = 2,
};

const char *value_name(const Value *value) {
    if (value->name)
        return value->name;
    if (defined_by(value, OP_LOAD))
        return value->op->tensor->name;
    return value->op ? opcode_text(value->op->code) : "tile";
}

GroupBuffer *add_buffer(Planner *planner, const Op *op, const char *name, ElementType type,
                        Format format, const char *reason) {
    GroupBuffer *buffer = MAKE(planner->context, GroupBuffer, name, reason, op->position.line, type,
                               format, .stages = 1);
    buffer->stage_bytes =
        round_up(format_bytes(&format), format.swizzle_bytes ? SWIZZLE_ALIGNMENT : CHUNK_BYTES);
    buffer->first = buffer->last = order_of(planner->plan->analysis, op);
    PUSH(planner->context, planner->group->buffers, buffer);
    return buffer;
}

void keep_buffer(Planner *planner, GroupBuffer *buffer, const Op *op) {
    Analysis *analysis = planner->plan->analysis;
    const Op *last = op;
    for (const Region *region = op->parent;
         region->owner && order_of(analysis, region->owner) >= buffer->first;
         region = region->owner->parent)
        if (region->owner->code != OP_IF)
            last = region->last;
    buffer->last = (int)larger(buffer->last, order_of(analysis, last));
}

/* The lowest offset at which the buffer meets none of the `count` already placed. */
static int64_t lowest_offset(const GroupBuffer *buffer, GroupBuffer *const *placed, int count) {
    int64_t offset = 0;
    for (int i = 0; i < count; i++) {
        const GroupBuffer *other = placed[i];
        if (other->shared != buffer->shared || other->last < buffer->first ||
            buffer->last < other->first || other->offset + buffer_bytes(other) <= offset ||
            offset + buffer_bytes(buffer) <= other->offset)
            continue;
        offset = round_up(other->offset + buffer_bytes(other),
                          buffer->format.swizzle_bytes          ? SWIZZLE_ALIGNMENT
                          : buffer->stage_bytes % BOX_ALIGNMENT ? CHUNK_BYTES
                                                                : BOX_ALIGNMENT);
        i = -1;
    }
    return offset;
}

/* Those that must be shared come first, the most aligned leading; then the small before the large.
 */
static bool goes_before(const GroupBuffer *a, const GroupBuffer *b) {
    if (a->needs_shared != b->needs_shared)
        return a->needs_shared;
    if (a->needs_shared)
        return a->format.swizzle_bytes > b->format.swizzle_bytes;
    return a->stage_bytes < b->stage_bytes;
}

static void sort_buffers(GroupBuffers *buffers) {
    for (int i = 1; i < buffers->count; i++) {
        GroupBuffer *buffer = buffers->items[i];
        int at = i;
        for (; at > 0 && goes_before(buffer, buffers->items[at - 1]); at--)
            buffers->items[at] = buffers->items[at - 1];
        buffers->items[at] = buffer;
    }
}

/* Returns the bytes of the mbarriers, and for now counts their offsets from 0. */
static int64_t set_stages(Planner *planner, int stages) {
    int64_t mbarrier_bytes = 0;
    planner->group->stages = 1;
    for (int i = 0; i < planner->group->factors.count; i++) {
        Factor *factor = planner->group->factors.items[i];
        if (factor->feed >= FEED_COPY && factor->place->parent != planner->body)
            planner->group->stages = factor->buffer->stages = stages;
        for (int j = 0; j < factor->vectors.count; j++)
            factor->vectors.items[j]->buffer->stages = stages;
        for (int j = 0; j < factor->scales.count; j++)
            factor->scales.items[j].buffer->stages = stages;
        factor->mbarrier_offset = factor->leader ? factor->leader->mbarrier_offset : mbarrier_bytes;
        if (is_produced(factor) && !factor->leader)
            mbarrier_bytes += 2 * factor->buffer->stages * MBARRIER_BYTES;
    }
    return mbarrier_bytes;
}

/* Within `budget` bytes of shared memory; if `spills`, the rest goes to the workspace. */
static bool place_buffers(Planner *planner, int stages, int64_t budget, bool spills) {
    GroupPlan *group = planner->group;
    int64_t mbarrier_bytes = set_stages(planner, stages);
    group->shared_bytes = group->workspace_bytes = 0;
    for (int i = 0; i < group->buffers.count; i++) {
        GroupBuffer *buffer = group->buffers.items[i];
        buffer->shared = true;
        buffer->offset = lowest_offset(buffer, group->buffers.items, i);
        if (buffer->offset + buffer_bytes(buffer) > budget - mbarrier_bytes) {
            if (buffer->needs_shared || !spills)
                return false;
            buffer->shared = false;
            buffer->offset = lowest_offset(buffer, group->buffers.items, i);
        }
        int64_t *total = buffer->shared ? &group->shared_bytes : &group->workspace_bytes;
        *total = larger(*total, buffer->offset + buffer_bytes(buffer));
    }
    for (int i = 0; i < group->factors.count; i++)
        group->factors.items[i]->mbarrier_offset += group->shared_bytes;
    group->shared_bytes += mbarrier_bytes;
    return true;
}

int live_registers(const ThreadLayout *layout, const Extents *extents) {
    int count = 0;
    for (int i = 0; i < register_count(layout); i++)
        count += register_is_live(layout, extents, i);
    return count;
}

/* The place of the last operation that needs a product's sums in registers, or what has taken their
 * place there, element for element. */
static int last_use(const Planner *planner, const Value *value, int depth) {
    Analysis *analysis = planner->plan->analysis;
    const Uses *uses = uses_of(analysis, value);
    int last = 0;
    for (int i = 0; i < uses->count; i++) {
        const Op *op = uses->items[i].op;
        bool passes = op->code == OP_VIEW ||
                      (opcode_has(op->code, ELEMENTWISE) && result_of(op)->type == value->type);
        last = (int)larger(last, op->code == OP_YIELD || (passes && !depth) ? INT32_MAX
                                 : passes ? last_use(planner, result_of(op), depth - 1)
                                          : order_of(analysis, op) - (op->code == OP_MMA));
    }
    return last;
}

static int sum_registers(const Planner *planner, const Op *mma) {
    const ThreadLoop *thread_loop = step_of(planner, mma)->thread_loop;
    return live_registers(&thread_loop->layout, &thread_loop->extents) *
           (element_bytes(result_of(mma)->type) / 4);
}

/* Of a product's left factor, if it is still in flight when a later one starts. */
static int fragments_in_flight(const Planner *planner, const GroupMma *product, const Op *later) {
    Analysis *analysis = planner->plan->analysis;
    const Op *awaited = step_of(planner, product->op)->awaited_at;
    const ThreadLoop *left = product->factors[0].thread_loop;
    bool held = product->factors[0].feed == FEED_REGISTERS && awaited &&
                order_of(analysis, later) <= order_of(analysis, awaited);
    return held ? live_registers(&left->layout, &left->extents) / 2 : 0;
}

/* The most that are live at any of many products. Those that a loop carries are so throughout. */
static int peak_sums(const Planner *planner) {
    enum { SEARCH_DEPTH = 12 };
    Analysis *analysis = planner->plan->analysis;
    int count = planner->contractions.count, peak = 0;
    int *live = NEW_ARRAY(planner->context, int, count);
    for (int i = 0; i < count; i++) {
        const Op *mma = planner->contractions.items[i]->op;
        int last = last_use(planner, result_of(mma), SEARCH_DEPTH);
        for (int j = 0; j < count; j++) {
            const Op *other = planner->contractions.items[j]->op;
            if (j >= i ? j == i || order_of(analysis, other) <= last
                       : last == INT32_MAX && region_within(other->parent, mma->parent))
                live[j] += sum_registers(planner, mma);
            if (j > i)
                live[j] += fragments_in_flight(planner, planner->contractions.items[i], other);
            peak = (int)larger(peak, live[j]);
        }
    }
    return peak;
}

static bool has_four_warpgroups(const Planner *planner) {
    return planner->group->threads == 4 * WARPGROUP_THREADS && planner->contractions.count == 2;
}

/* Products are what stay long in registers; one that adds onto another takes its place. */
static int estimate_registers(const Planner *planner) {
    int sums = 0, factors = 0, part = 0;
    for (int i = 0; i < planner->contractions.count; i++) {
        const GroupMma *contraction = planner->contractions.items[i];
        const ThreadLoop *thread_loop = step_of(planner, contraction->op)->thread_loop;
        int live = live_registers(&thread_loop->layout, &thread_loop->extents);
        int words = element_bytes(result_of(contraction->op)->type) / 4;
        if (!defined_by(operand(contraction->op, 2), OP_MMA))
            sums += sum_registers(planner, contraction->op);
        /* Without an absorber, the whole product lies beside the sums that it is added to. */
        if (step_of(planner, contraction->op->parent->owner)->adds_parts &&
            !contraction->absorber && is_number(operand(contraction->op, 2), 0))
            sums += sum_registers(planner, contraction->op);
        /* While a part is in flight, few other values are. */
        part = (int)larger(part, contraction->part_columns / 2 - REGISTER_GRANULE);
        const ThreadLoop *left = contraction->factors[0].thread_loop;
        int64_t held = reads_shared(contraction) ? 0 : 4 * words << (bits_for(live) + 1) / 2;
        if (contraction->factors[0].feed == FEED_REGISTERS)
            held = live_registers(&left->layout, &left->extents) / 2;
        factors = (int)larger(factors, smaller(held, 48));
    }
    sums += part;
    for (const Op *op = planner->body->first; op; op = op->next)
        if (step_of(planner, op)->early)
            sums += live_registers(&step_of(planner, op)->thread_loop->layout,
                                   &step_of(planner, op)->thread_loop->extents);
    /* Without products, only a loop that copies its rows ahead is held to this estimate. */
    for (int i = 0;
         !planner->contractions.count && planner->group->factors.count && i < planner->tiles.count;
         i++)
        if (planner->tiles.items[i]->in_registers)
            sums +=
                live_registers(&planner->tiles.items[i]->layout, &planner->tiles.items[i]->extents);
    /* Among many, fragments take the place of sums that have been used up. */
    if (planner->contractions.count > 2 && !planner->reserved_registers)
        return (int)smaller(sums + factors, peak_sums(planner)) + SPARE_REGISTERS;
    if (has_four_warpgroups(planner))
        return sums + factors + planner->reserved_registers + CROWDED_SPARE_REGISTERS;
    bool lean = planner->form.lone || planner->reserved_registers;
    return sums + factors + planner->reserved_registers +
           (lean ? LONE_SPARE_REGISTERS : SPARE_REGISTERS);
}

/* What each thread may have when this many share a multiprocessor. */
static int register_limit(const Gpu *gpu, int threads) {
    int64_t rounded = round_up(threads, REGISTER_BANKS * (1 << WARP_BITS));
    int64_t limit = gpu->multiprocessor_registers / rounded / REGISTER_GRANULE * REGISTER_GRANULE;
    return (int)smaller(limit, gpu->thread_registers);
}

/* What a warpgroup of producers keeps when it gives the rest of its registers away. */
static int kept_registers(const Planner *planner) {
    for (int i = 0; i < planner->group->factors.count; i++)
        if (planner->group->factors.items[i]->feed == FEED_GATHER)
            return GATHERING_REGISTERS;
    return planner->contractions.count > 2
               ? FEWEST_REGISTERS
               : PRODUCER_REGISTERS - has_four_warpgroups(planner) * REGISTER_GRANULE;
}

/* What each of so many computing threads then has. */
static int grown_registers(const Planner *planner, int threads) {
    int even = register_limit(planner->gpu, threads + WARPGROUP_THREADS);
    if (threads != 2 * WARPGROUP_THREADS && !has_four_warpgroups(planner))
        return even;
    int share = (even - kept_registers(planner)) / (threads / WARPGROUP_THREADS);
    return even + share / REGISTER_GRANULE * REGISTER_GRANULE;
}

bool reserve_registers(Planner *planner, int count) {
    planner->reserved_registers += count;
    bool fits = estimate_registers(planner) <= grown_registers(planner, planner->group->threads);
    planner->reserved_registers -= fits ? 0 : count;
    return fits;
}

static void plan_producer(Planner *planner) {
    GroupPlan *group = planner->group;
    for (int i = 0; i < group->factors.count; i++) {
        group->gathers |=
            group->factors.items[i]->feed == FEED_GATHER || group->factors.items[i]->scales.count;
        if (is_produced(group->factors.items[i]))
            group->producer_threads = group->gathers ? WARPGROUP_THREADS : 1 << WARP_BITS;
    }
    for (int i = 0; i < group->factors.count; i++)
        group->shares_pages |= !group->gathers && has_many_pages(group->factors.items[i]);
    if (group->shares_pages)
        group->producer_threads = WARPGROUP_THREADS;
    int threads = group->teams * group->threads;
    int even = register_limit(planner->gpu, threads + WARPGROUP_THREADS);
    if (!group->producer_threads || !planner->gpu->moves_registers ||
        grown_registers(planner, threads) <= even ||
        (planner->registers <= even && !planner->form.lone))
        return;
    group->producer_threads = WARPGROUP_THREADS;
    group->producer_registers = kept_registers(planner);
    group->moved_registers = grown_registers(planner, threads);
}

static int64_t shared_budget(const Gpu *gpu, int resident) {
    if (resident <= 1)
        return gpu->shared_bytes;
    return smaller(gpu->shared_bytes,
                   gpu->multiprocessor_shared_bytes / resident - RESERVED_SHARED_BYTES);
}

/* The ring through which the copy engine adds a loop's tiles is worth more than a second stage. */
static bool can_spare_stages(const Planner *planner) {
    bool spares = planner->contractions.count > 2 && !planner->group->defers, adds = false;
    for (int i = 0; i < planner->group->factors.count; i++)
        spares &= planner->group->factors.items[i]->feed != FEED_COPY;
    EACH_OP(op, planner->body) {
        spares &= !step_of(planner, op)->chained;
        adds |= op->code == OP_ATOMIC && step_of(planner, op)->pieces;
    }
    return spares && adds;
}

static bool fit_resident(Planner *planner, int resident) {
    GroupPlan *group = planner->group;
    int threads = resident * (group->teams * group->threads + group->producer_threads);
    int limit =
        group->moved_registers ? group->moved_registers : register_limit(planner->gpu, threads);
    planner->spills_registers = planner->registers > limit;
    if (resident > 1 && (planner->spills_registers || group->moved_registers ||
                         planner->form.lone || threads > planner->gpu->multiprocessor_threads))
        return false;
    int64_t asked = planner->plan->options->stages;
    int most = asked == OPTION_AUTO ? (planner->form.lone ? MAX_LONE_STAGES : MAX_STAGES)
                                    : (int)smaller(asked, 16);
    int least = asked == OPTION_AUTO || resident == 1 ? (int)smaller(most, WANTED_STAGES) : most;
    group->resident = resident;
    for (int stages = most; stages >= least; stages--)
        if (place_buffers(planner, stages, shared_budget(planner->gpu, resident), false))
            return true;
    return resident == 1 && (place_buffers(planner, least, planner->gpu->shared_bytes, true) ||
                             (can_spare_stages(planner) &&
                              place_buffers(planner, 1, planner->gpu->shared_bytes, false)));
}

bool is_open_stream(const Planner *planner) {
    bool open = false, streams = false;
    for (int i = 0; i < planner->loop->counters.count; i++) {
        const Span *span = planner->loop->counters.items[i].span;
        open |= span && planner->plan->spans[span->id].most == INT32_MAX;
    }
    for (int i = 0; i < planner->group->factors.count; i++) {
        const Factor *factor = planner->group->factors.items[i];
        streams |= factor->feed >= FEED_COPY && factor->place->parent != planner->body &&
                   loads_afresh(planner, factor->source->op);
    }
    return open && streams;
}

/* A factor that is loaded once for each program gets a second stage if there is room, so that the
 * producers need not wait for the end of one program to start on the next. */
static void add_program_stages(Planner *planner) {
    GroupPlan *group = planner->group;
    int stages = group->stages;
    int64_t budget = shared_budget(planner->gpu, group->resident);
    for (int i = 0; i < group->factors.count && !group->workspace_bytes; i++) {
        Factor *factor = group->factors.items[i];
        if (!is_produced(factor) || factor->place->parent != planner->body ||
            !is_sequential_loop(factor->place))
            continue;
        factor->buffer->stages = 2;
        if (place_buffers(planner, stages, budget, false))
            continue;
        factor->buffer->stages = 1;
        place_buffers(planner, stages, budget, false);
    }
}

bool plan_resources(Planner *planner) {
    GroupPlan *group = planner->group;
    planner->registers = estimate_registers(planner);
    plan_producer(planner);
    sort_buffers(&group->buffers);
    double wanted = expected_programs(planner) / planner->gpu->multiprocessors;
    int resident = wanted >= MAX_RESIDENT ? MAX_RESIDENT : (int)wanted + 1;

    while (resident > 0 && !fit_resident(planner, resident))
        resident--;
    /* A stream is as fast as the loads in flight, and it may have many more programs than expected.
     */
    if (resident > 0 && is_open_stream(planner)) {
        int stages = group->stages;
        while (resident < MAX_RESIDENT && fit_resident(planner, resident + 1) &&
               group->stages >= stages)
            resident++;
        fit_resident(planner, resident);
    }
    /* Where groups overlap anyway, or their work is uneven, the GPU shares programs out better.
     * Only it knows how many large clusters fit. */
    bool pipelined = group->producer_threads > 0 && resident == 1 &&
                     (!group->order.uneven || (group->order.foretold && group->defers)) &&
                     !group->split && cluster_size(group->cluster) <= 2;
    group->admits_next = planner->form.lone && planner->gpu->early_launch;
    group->persistent = group->workspace_bytes > 0 || pipelined || group->teams > 1;
    if (pipelined && (group->defers || has_four_warpgroups(planner)))
        add_program_stages(planner);
    return resident > 0;
}
