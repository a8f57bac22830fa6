/* A tile that a loop only ever multiplies onto needs neither to be filled first nor, if it is then
 * stored, to be copied out: the contractions start it themselves, and may keep it in the tensor all
 * along. A little elementwise work before the store, the epilogue, is done by each block of the
 * last contraction while its sums are still in registers. */
#include "plan/worker/factors.h"

enum {
    INDEX_DEPTH = 8,
    EPILOGUE_DEPTH = 12,
    LONGEST_EPILOGUE =
        10, /* instructions: each accumulator has a copy, and longer ones gain little */
};

static const Buffer *buffer_of(const Candidate *candidate, const Value *value) {
    return candidate->program->buffers[value->id];
}

/* Whether `value` is read only by `user`'s operand. */
static bool feeds_only(const Candidate *candidate, const Value *value, const Op *user, int index) {
    const TileStorage *tile = &candidate->program->tiles[value->id];
    return operand(user, index) == value && tile->reads.count == 1 &&
           tile->reads.items[0].root == user && tile->reads.items[0].operand == index;
}

/* Follows a carried tile through a loop's body. Gives one of its contractions, or NULL if anything
 * else reads or writes it. */
static const Op *contraction_chain(const Candidate *candidate, const Op *loop, int carried) {
    const Region *body = loop->regions[0];
    const Value *value = body->arguments.items[first_carried_argument(loop) + carried];
    const Buffer *buffer = buffer_of(candidate, value);
    const Op *mma = NULL;
    while (!feeds_only(candidate, value, body->last, 1 + carried)) {
        const TileStorage *tile = &candidate->program->tiles[value->id];
        if (tile->reads.count != 1)
            return NULL;
        Read read = tile->reads.items[0];
        const Op *user = read.root;
        bool nested = is_sequential_loop(user);
        if (!feeds_only(candidate, value, user, read.operand) ||
            !(nested || (user->code == OP_MMA && read.operand == 2)))
            return NULL;
        int result = nested ? read.operand - first_carried_operand(user) : 0;
        mma = nested ? contraction_chain(candidate, user, result) : user;
        value = user->results.items[result];
        if (!mma || buffer_of(candidate, value) != buffer)
            return NULL;
    }
    return mma;
}

/* Whether it could be computed at `first`, given the tile `sums`, which may be NULL. */
static bool is_known_before(const Candidate *candidate, const Value *value, const Op *first,
                            const Value *sums, int depth) {
    const Op *op = value->op;
    Analysis *analysis = candidate->plan->analysis;
    if (value == sums)
        return true;
    if (is_scalar(value))
        return !op || order_of(analysis, op) < order_of(analysis, first);
    StorageClass storage = candidate->program->tiles[value->id].storage;
    if (storage == TILE_STORED && !sums) /* an index; an epilogue reads no other buffer */
        return op && can_be_lazy(op) && order_of(analysis, op) < order_of(analysis, first);
    if (!depth || storage == TILE_STORED || (storage == TILE_FORWARDED && !sums))
        return false;
    for (int i = 0; i < op->operands.count; i++)
        if (!is_known_before(candidate, operand(op, i), first, sums, depth - 1))
            return false;
    return true;
}

static bool has_tensor_to_itself(const Candidate *candidate, const Op *store) {
    EACH_OP(op, candidate->loop->loop->regions[0])
        if (op != store && is_access(op) &&
            tensor_overlap(candidate->plan->analysis, op->tensor, store->tensor) != OVERLAP_NONE)
            return false;
    return true;
}

/* The store that alone reads a tile, at its own points; or NULL. */
static const Op *only_store(const Candidate *candidate, const Value *sums) {
    const Reads *reads = &candidate->program->tiles[sums->id].reads;
    for (int r = 0; r < reads->count; r++) {
        Read read = reads->items[r];
        if (read.root != reads->items[0].root || read.root->code != OP_STORE || read.operand ||
            !read.same_point || read.root->parent != sums->op->parent)
            return NULL;
    }
    return reads->count ? reads->items[0].root : NULL;
}

/* Whether a block knows that it is the last to add to its sums. */
static bool knows_last_round(const Op *loop) {
    Bits goes_on;
    return loop->code == OP_FOR && loop->counters.items[0].span &&
           is_constant(operand(loop->regions[0]->last, 0), &goes_on) && goes_on;
}

static bool suits_epilogue(Candidate *candidate, const Op *mma, const Value *sums,
                           const Op *store) {
    const Contraction *contraction = candidate->program->steps[mma->id].contraction;
    if (contraction->form != FORM_OUTER || store->tensor->type != sums->type ||
        (sums->op != mma && !knows_last_round(sums->op)))
        return false;
    /* Its loads happen earlier than they are written. */
    for (const Op *op = sums->op; op != store; op = walk_next(store->parent, op))
        if (opcode_has(op->code, WRITES_MEMORY) || op->code == OP_ASSERT)
            return false;
    Work work = work_along(candidate, operand(store, 0), contraction->column_axis, false);
    return work.instructions <= LONGEST_EPILOGUE && !work.gathers && !work.branches &&
           is_known_before(candidate, operand(store, 0), sums->op, sums, EPILOGUE_DEPTH);
}

/* `sums` is the result of the mma, or of the loop round it. */
static void keep_in_tensor(Candidate *candidate, const Op *mma, const Value *sums) {
    const Plan *plan = candidate->plan;
    const Op *store = only_store(candidate, sums);
    Step *step = &candidate->program->steps[mma->id];
    int axis = step->contraction->column_axis;
    if (!store || step->contraction->padded || plan->target->device != DEVICE_CPU ||
        tile_elements(plan, &sums->shape) <= plan->options->register_tile || axis == NO_AXIS ||
        access_class(plan, store, axis) != ACCESS_CONTIGUOUS ||
        !one_to_one(plan->analysis, store) || !has_tensor_to_itself(candidate, store))
        return;
    for (int i = first_index(store); i < store->operands.count; i++)
        if (!is_known_before(candidate, operand(store, i), sums->op, NULL, INDEX_DEPTH))
            return;
    if (operand(store, 0) != sums || sums->op == mma) {
        if (!suits_epilogue(candidate, mma, sums, store))
            return;
        step->finishes = sums;
    }
    candidate->program->buffers[sums->id]->store = store;
    candidate->program->steps[store->id].deferred = true;
}

static void add_warmed(const Candidate *candidate, Contraction *plan, const Op *access,
                       const Value *sums) {
    bool suits = access_class(candidate->plan, access, plan->column_axis) == ACCESS_CONTIGUOUS;
    for (int i = first_index(access); i < access->operands.count; i++)
        suits =
            suits && is_known_before(candidate, operand(access, i), sums->op, NULL, INDEX_DEPTH);
    int place = 0;
    while (place < COUNT_OF(plan->warmed) && plan->warmed[place] && plan->warmed[place] != access)
        place++;
    if (suits && place < COUNT_OF(plan->warmed))
        plan->warmed[place] = access;
}

static void warm_loads(const Candidate *candidate, Contraction *plan, const Value *value,
                       const Value *sums, int depth) {
    if (!depth || is_scalar(value) || candidate->program->tiles[value->id].storage == TILE_STORED)
        return;
    const Op *op = value->op;
    if (op->code == OP_LOAD)
        add_warmed(candidate, plan, op, sums);
    for (int i = 0; opcode_has(op->code, ELEMENTWISE) && i < op->operands.count; i++)
        warm_loads(candidate, plan, operand(op, i), sums, depth - 1);
}

/* An epilogue would wait for memory with the multipliers idle, and a long K has time to spare. */
static void warm_epilogue(const Candidate *candidate, const Op *mma, const Value *sums) {
    enum { LEAST_TERMS = 64, DEPTH = 4 };
    Contraction *plan = candidate->program->steps[mma->id].contraction;
    const Op *store = only_store(candidate, sums);
    if (!store || candidate->plan->target->device != DEVICE_CPU || plan->form != FORM_OUTER ||
        plan->column_axis == NO_AXIS || plan->rows.size == 1 || plan->rows.unrolled ||
        terms_of(candidate, mma) < LEAST_TERMS)
        return;
    add_warmed(candidate, plan, store, sums);
    warm_loads(candidate, plan, operand(store, 0), sums, DEPTH);
}

void plan_accumulator(Candidate *candidate, const Op *loop, int carried) {
    const Value *result = loop->results.items[carried];
    const Value *start = behind_views(operand(loop, first_carried_operand(loop) + carried), NULL);
    Buffer *buffer = candidate->program->buffers[result->id];
    const Op *mma = buffer && is_scalar(start) ? contraction_chain(candidate, loop, carried) : NULL;
    if (!mma ||
        tile_elements(candidate->plan, &result->shape) <= candidate->plan->options->register_tile)
        return;
    buffer->start = start;
    buffer->loop = loop;
    /* A nest comes back to its sums so often that the masks at a tensor's edge would show. */
    if (mma->parent->owner != loop)
        return;
    keep_in_tensor(candidate, mma, result);
    if (!candidate->first_pass)
        warm_epilogue(candidate, mma, result);
}

void plan_lone_product(Candidate *candidate, const Op *mma) {
    const Buffer *buffer = buffer_of(candidate, result_of(mma));
    if (buffer && buffer->owner == result_of(mma))
        keep_in_tensor(candidate, mma, result_of(mma));
}
