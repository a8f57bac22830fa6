/* Where the threads of a group wait for one another. This walks the body in the order in which it
 * runs, and keeps what has been touched since the last barrier. Work that clashes with any of that
 * gets a barrier before it. Control flow starts with nothing pending. */
#include "plan/group/planner.h"

typedef struct {
    const GroupBuffer *buffer; /* or else an access of a tensor */
    const Op *access;
    bool writes;
} Touch;

typedef struct {
    Planner *planner;
    const Op *op;
    LIST(Touch) pending, next; /* since the last barrier, and by the work that comes now */
    bool any_read;             /* a loop has ended, which may have left any buffer being read */
    int counts[2];             /* of all reads of buffers so far, and all writes */
} Walk;

static void touch(Walk *walk, const GroupBuffer *buffer, bool writes) {
    if (buffer)
        PUSH(walk->planner->context, walk->next, ((Touch){buffer, NULL, writes}));
    walk->counts[writes] += buffer != NULL;
}

static void touch_tensor(Walk *walk, const Op *op) {
    if (step_of(walk->planner, op)->ordered)
        PUSH(walk->planner->context, walk->next, ((Touch){NULL, op, op->code != OP_LOAD}));
}

/* What a thread loop reads, and the buffer that it fills, or NULL. */
static void touch_loop(Walk *walk, const ThreadLoop *loop, const GroupBuffer *filled) {
    for (int i = 0; i < loop->buffers.count; i++)
        touch(walk, loop->buffers.items[i], false);
    touch(walk, filled, true);
}

static bool clash(const Walk *walk, Touch one, Touch other) {
    const GroupBuffer *a = one.buffer, *b = other.buffer;
    if (!(one.writes || other.writes) || !a != !b)
        return false;
    if (!a)
        return !disjoint_accesses(walk->planner->plan->analysis, one.access, other.access);
    return a->shared == b->shared && a->offset < b->offset + buffer_bytes(b) &&
           b->offset < a->offset + buffer_bytes(a);
}

/* Places one unless `reason` is NULL. */
static bool barrier(Walk *walk, const char *reason) {
    if (!reason)
        return false;
    Decision decision = {.line = walk->op->position.line, .choice = "a barrier", .reason = reason};
    PUSH(walk->planner->context, walk->planner->barriers, decision);
    walk->pending.count = 0;
    walk->any_read = false;
    return true;
}

/* Whether the work that has been named needs a barrier before it. It is pending from then on. */
static bool start_work(Walk *walk) {
    static const char reused[] = "other threads may still be using memory that this writes";
    const char *reason = NULL;
    for (int i = 0; i < walk->next.count && !reason; i++) {
        Touch next = walk->next.items[i];
        reason = walk->any_read && next.buffer && next.writes ? reused : NULL;
        for (int j = 0; j < walk->pending.count && !reason; j++)
            if (clash(walk, next, walk->pending.items[j]))
                reason = next.writes ? reused : "this reads what other threads write";
    }
    bool placed = barrier(walk, reason);
    for (int i = 0; i < walk->next.count; i++)
        PUSH(walk->planner->context, walk->pending, walk->next.items[i]);
    walk->next.count = 0;
    return placed;
}

/* For work in progress, which waits for nothing. */
static void keep_pending(Walk *walk) {
    for (; walk->next.count > 0; walk->next.count--)
        PUSH(walk->planner->context, walk->pending, walk->next.items[walk->next.count - 1]);
}

static bool drain(Walk *walk) {
    bool busy = walk->pending.count || walk->any_read;
    return barrier(walk, busy ? "memory is in use where control flow starts or ends" : NULL);
}

/* All values are computed before any is assigned. */
static void place_moves(Walk *walk, const Op *edge) {
    ThreadLoop **moves = step_of(walk->planner, edge)->moves;
    for (int assigns = 0; assigns < 2; assigns++) {
        for (int i = 0; i < edge->operands.count; i++) {
            if (!moves[i])
                continue;
            const Tile *tile = moves[i]->defines;
            const GroupBuffer *spare = edge->code == OP_YIELD ? tile->spare : NULL;
            if (!assigns) {
                touch_loop(walk, moves[i],
                           tile->in_registers ? NULL
                           : spare            ? spare
                                              : tile->buffer);
                moves[i]->barrier_before = start_work(walk);
            } else if (tile->in_registers || spare) {
                touch(walk, spare, false);
                touch(walk, tile->buffer, true);
                moves[i]->barrier_within = start_work(walk);
            }
        }
    }
}

static void place_region(Walk *walk, const Region *region);

static void place_control(Walk *walk, const Op *op, GroupStep *step) {
    int reads = walk->counts[0];
    step->barrier_before = drain(walk);
    if (op->code != OP_IF)
        place_moves(walk, op);
    step->barrier_after = drain(walk);
    if (step->copies.count) {
        barrier(walk, "each iteration waits for its copies");
        walk->counts[0]++;
        walk->counts[1]++;
    }
    int writes = walk->counts[1];
    for (int side = 0; side < 2 && op->regions[side]; side++) {
        place_region(walk, op->regions[side]);
        walk->op = op;
        place_moves(walk, op->regions[side]->last);
        /* A loop's next iteration can disturb the reads of this one only if the loop writes. */
        bool drains = op->code == OP_IF || walk->counts[1] > writes;
        for (int i = 0; i < walk->pending.count; i++)
            drains |= !walk->pending.items[i].buffer;
        step_of(walk->planner, op->regions[side]->last)->barrier_after = drains && drain(walk);
    }
    walk->any_read = op->code != OP_IF && walk->counts[0] > reads;
}

/* Some operations pass values between threads, and so always have barriers inside. */
static void place_inside(Walk *walk, const Op *op, const GroupStep *step, const Tile *tile) {
    const GroupBuffer *result = tile ? tile->buffer : NULL;
    if ((op->code == OP_SCAN && !step->shuffled) || is_sort(op) || step->bulk) {
        barrier(walk, step->bulk ? "the copy engine stores a whole tile" : "it goes in passes");
    } else if (op->code == OP_PUT) {
        barrier(walk, "a part of a tile is assigned once the whole is copied");
        touch_loop(walk, step->thread_loop, result);
    } else if (op->code == OP_STORE && step->buffer) {
        barrier(walk, "threads store what others computed");
        touch(walk, step->buffer, false);
        touch_tensor(walk, op);
    } else if (op->code == OP_ATOMIC && tile && is_scalar(tile->value)) {
        barrier(walk, "all threads get the atomic's old value");
        touch(walk, result, false);
    } else if (step->buffer && !step->deferred_in &&
               tile_elements(walk->planner->plan, &result_of(op)->shape) > 0) {
        touch(walk, step->buffer, true);
        step->thread_loop->barrier_within = start_work(walk);
        barrier(walk, step->shuffled ? "warps combine their parts of a scan"
                                     : "threads combine their parts of a reduction");
        touch(walk, step->buffer, false);
        touch_loop(walk, step->thread_loop, result);
        for (int i = 1; i < op->results.count; i++)
            touch(walk, walk->planner->group->tiles[op->results.items[i]->id]->buffer, true);
    }
    keep_pending(walk);
}

static void touch_factors(Walk *walk, const GroupStep *step) {
    for (int side = 0; step->contraction && side < 2; side++)
        if (step->contraction->factors[side].feed == FEED_THREADS)
            touch(walk, step->contraction->factors[side].buffer, false);
}

/* A product in flight reads its factors until it is waited for, whatever barriers lie between. */
static void end_flights(Walk *walk, const Op *op) {
    for (const Op *mma = op->parent->first; mma != op; mma = mma->next)
        if (step_of(walk->planner, mma)->awaited_at == op)
            touch_factors(walk, step_of(walk->planner, mma));
    keep_pending(walk);
}

static void place_operation(Walk *walk, const Op *op, GroupStep *step) {
    Tile *const *tiles = walk->planner->group->tiles;
    bool staged = op->code == OP_STORE && step->buffer;
    bool sorts = is_sort(op);
    if (step->thread_loop)
        touch_loop(walk, op->code == OP_PUT ? step->moves[0] : step->thread_loop,
                   staged || sorts ? step->buffer : NULL);
    for (int i = 0; i < op->results.count; i++)
        if (tiles[op->results.items[i]->id])
            touch(walk, tiles[op->results.items[i]->id]->buffer, true);
    touch_factors(walk, step);
    if (step->contraction && step->contraction->factors[0].feed == FEED_REGISTERS)
        touch_loop(walk, step->contraction->factors[0].thread_loop, NULL);
    if (!staged)
        touch_tensor(walk, op);
    step->barrier_before = start_work(walk) && !step->bulk;
    place_inside(walk, op, step, op->results.count ? tiles[result_of(op)->id] : NULL);
}

static void place_region(Walk *walk, const Region *region) {
    for (const Op *op = region->first; op != region->last; op = op->next) {
        GroupStep *step = step_of(walk->planner, op);
        walk->op = op;
        for (int i = 0; i < step->factors.count; i++) {
            const Factor *factor = step->factors.items[i];
            if (factor->feed != FEED_THREADS)
                continue;
            touch_loop(walk, factor->thread_loop, factor->buffer);
            factor->thread_loop->barrier_before = start_work(walk);
        }
        if (is_sequential_loop(op) || (op->code == OP_IF && !is_private(walk->planner, op)))
            place_control(walk, op, step);
        else if (op->code != OP_IF)
            place_operation(walk, op, step);
        if (walk->planner->contractions.count)
            end_flights(walk, op->next);
    }
}

void place_barriers(Planner *planner) {
    Walk walk = {.planner = planner};
    place_region(&walk, planner->body);
    /* The group's next program has the same buffers, but no order among tensors to keep. */
    bool busy = walk.any_read;
    for (int i = 0; i < walk.pending.count; i++)
        busy |= walk.pending.items[i].buffer != NULL;
    step_of(planner, planner->body->last)->barrier_after = busy;
}
