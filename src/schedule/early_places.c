/* A CPU's contraction can sum straight into a tensor only if it knows the places beforehand. Those
 * in a reshaped tensor take divisions, which stand at the store, so they move ahead of the loop. */
#include "prep/rewrite.h"
#include "schedule/rewrites.h"

enum { DEEPEST_INDEX = 8 };

/* The loop of products that the program's last store follows, or NULL. */
static Op *product_loop(const Op *program) {
    const Op *store = program->regions[0]->last->previous;
    if (!store || store->code != OP_STORE)
        return NULL;
    Op *loop = store->previous;
    while (loop && !loop->regions[0])
        loop = loop->previous;
    if (loop && loop->code == OP_FOR)
        EACH_OP(op, loop->regions[0])
            if (is_matrix_product(op))
                return loop;
    return NULL;
}

static bool follows(const Value *value, const Op *loop) {
    for (const Op *op = loop; op; op = op->next)
        if (op == value->op)
            return true;
    return false;
}

typedef enum { READY, MOVABLE, DIVIDES, STUCK } Readiness;

static Readiness readiness(const Value *index, const Op *loop, int depth) {
    const Op *op = index->op;
    if (!follows(index, loop))
        return READY;
    if (!depth ||
        !(opcode_has(op->code, ELEMENTWISE) || op->code == OP_VIEW || op->code == OP_IOTA))
        return STUCK;
    Readiness most = op->code == OP_FLOOR_DIVIDE || op->code == OP_MODULO ? DIVIDES : MOVABLE;
    for (int i = 0; i < op->operands.count; i++) {
        Readiness each = readiness(operand(op, i), loop, depth - 1);
        most = each > most ? each : most;
    }
    return most;
}

static void move_before(Builder *builder, const Value *index, const Op *loop) {
    if (!follows(index, loop))
        return;
    for (int i = 0; i < index->op->operands.count; i++)
        move_before(builder, operand(index->op, i), loop);
    remove_op(index->op);
    insert_op(builder, index->op);
}

static bool is_late(const Op *store, int axis, const Op *loop) {
    return readiness(index_operand(store, axis), loop, DEEPEST_INDEX) == DIVIDES;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with the places of its sums found first"};
    offered[1] = (Alternative){.description = "with them found last"};
    const Op *loop = scheduler->target->gpu ? NULL : product_loop(program);
    const Op *store = program->regions[0]->last->previous;
    for (int axis = 0; loop && axis < store->tensor->rank; axis++)
        if (is_late(store, axis, loop))
            return true;
    return false;
}

static void apply(Scheduler *scheduler, Op *program) {
    Op *loop = product_loop(program);
    const Op *store = program->regions[0]->last->previous;
    stand_before(&scheduler->builder, loop);
    for (int axis = 0; axis < store->tensor->rank; axis++)
        if (is_late(store, axis, loop))
            move_before(&scheduler->builder, index_operand(store, axis), loop);
}

const Rewrite find_places_early = {
    .name = "early-places", .for_speed = true, .offer = offer, .apply = apply};
