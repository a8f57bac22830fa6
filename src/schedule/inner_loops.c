/* On a GPU, an inner loop is work for one thread or group. One whose iterations are independent
 * joins the parallel loop:
 *
 *     for m in parallel(M):                      for m, n in parallel(M, tiles(N)):
 *         for n in tiles(N):            to           Y[m, n] = X[m, n] + 1
 *             Y[m, n] = X[m, n] + 1
 */
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "schedule/split.h"

static bool is_elementwise_work(const Op *op) {
    return !op->regions[0] && !combined_axes(op) && op->code != OP_PUT &&
           !opcode_has(op->code, HAS_EFFECT);
}

/* Whether a value changes from one iteration to the next only as the store's indexes do. */
static bool follows_place(const Value *value, const Op *store, const Op *loop, int depth) {
    for (int i = first_index(store); i < store->operands.count; i++)
        if (operand(store, i) == value)
            return true;
    if (!defined_within(value, loop->regions[0]))
        return true;
    const Op *op = value->op;
    bool follows =
        depth > 0 && op &&
        (op->code == OP_LOAD || op->code == OP_VIEW || opcode_has(op->code, ELEMENTWISE));
    for (int i = 0; follows && i < op->operands.count; i++)
        follows = follows_place(operand(op, i), store, loop, depth - 1);
    return follows;
}

/* Whether iterations that store to one place store the same, as in `Seen[Ids[i]] = 1`. */
static bool stores_alike(const Scheduler *scheduler, const Op *store, const Op *loop) {
    enum { VALUE_DEPTH = 6 };
    const Shape *shape = accessed_shape(store);
    /* Other elements must be free to be in other programs, whose order is open already. */
    for (int a = 0; a < shape->rank; a++) {
        const Span *span = shape->axes[a].span;
        if (!span || span->size || span->loop->code != OP_PARALLEL)
            return false;
    }
    return follows_place(operand(store, 0), store, loop, VALUE_DEPTH) &&
           writes_are_final(scheduler, enclosing_program(loop));
}

/* Whether it runs to its end and writes, and the order of its iterations' stores does not matter.
 */
static bool stores_independently(const Scheduler *scheduler, const Op *loop) {
    if (loop->code != OP_FOR || loop->counters.items[0].step != 1 ||
        !is_number(operand(loop->regions[0]->last, 0), 1))
        return false;
    int stores = 0;
    EACH_OP(op, loop->regions[0]) {
        if (op->code == OP_STORE && !stores_apart(op, loop) && !stores_alike(scheduler, op, loop))
            return false;
        stores += opcode_has(op->code, WRITES_MEMORY);
    }
    return stores > 0;
}

bool may_share_iterations(const Scheduler *scheduler, const Op *program) {
    return scheduler->target->gpu && program->binding == BIND_NONE &&
           scheduler->options->split == OPTION_AUTO &&
           conflicts_are_all(scheduler, program, loads_what_is_replaced, NULL) &&
           atomics_are_unseen(scheduler, program);
}

/* The loop that ends the region and holds all its stores, if it can join the parallel loop. Each
 * new program repeats what comes before the loop, which one with a group's work does not repay if
 * that loads a tile. */
static Op *joining_loop(const Scheduler *scheduler, const Region *region, const Region *body) {
    Op *loop = region->last->previous;
    if (!loop || loop->results.count || !stores_independently(scheduler, loop) ||
        defined_within(operand(loop, 0), body) || defined_within(operand(loop, 1), body))
        return NULL;
    bool loads_tile = false;
    for (const Op *op = region->first; op != loop; op = op->next) {
        if (!is_elementwise_work(op) || opcode_has(op->code, WRITES_MEMORY))
            return NULL;
        loads_tile |= op->code == OP_LOAD && !is_scalar(result_of(op));
    }
    if (joining_loop(scheduler, loop->regions[0], body))
        return loop;
    EACH_OP(op, loop->regions[0])
        if (loads_tile ? !is_elementwise_work(op) : opcode_has(op->code, HAS_EFFECT))
            return NULL;
    return loop;
}

static bool offer_joining(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    const Region *body = program->regions[0];
    offered[0] = (Alternative){.description = "with its inner loops' iterations as programs"};
    offered[1] = (Alternative){.description = "with those loops in each program"};
    return scheduler->target->gpu && joining_loop(scheduler, body, body) &&
           may_share_iterations(scheduler, program);
}

static void join_loops(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Region *body = program->regions[0];
    for (Op *loop; (loop = joining_loop(scheduler, body, body));)
        join_to_program(builder, program, loop);
}

const Rewrite join_inner_loops = {
    .name = "join-loops", .for_speed = true, .offer = offer_joining, .apply = join_loops};
