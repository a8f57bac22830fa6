/* On a GPU, an assignment to part of a tile takes the tile through shared memory, and keeps other
 * rewrites from its program. One to an element, a row or a column is a select instead:
 *
 *     p[label] -= 1          to          p = where(arange(N) == label, p - 1, p)
 */
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "schedule/slicer.h"

enum { MOST_DEPTH = 4 };

/* Whether each index is a scalar or a whole axis. If so, `axes` receives the tile's axis for each
 * of the value's. */
static bool is_straight(const Op *put, int *axes) {
    if (put->code != OP_PUT)
        return false;
    const Shape *shape = &result_of(put)->shape;
    int whole = 0;
    uint32_t taken = 0;
    for (int a = 0; a < shape->rank; a++) {
        if (is_scalar(index_operand(put, a)))
            continue;
        int along = whole_axis_of(index_operand(put, a), shape->axes[a]);
        if (along < 0)
            return false;
        axes[along] = a;
        taken |= 1U << along;
        whole++;
    }
    return whole == accessed_shape(put)->rank && whole == __builtin_popcount(taken);
}

static bool takes_what_is_put(const Op *take, const Op *put) {
    bool same = take->code == OP_TAKE && operand(take, 0) == operand(put, 0);
    for (int a = 0; same && a < result_of(put)->shape.rank; a++)
        same = index_operand(take, a) == index_operand(put, a);
    return same;
}

/* A tile of the put's shape that has the value wherever it is put. */
static Value *spread_value(Builder *builder, const Op *put, Value *value, const int *axes,
                           int depth) {
    const Shape *shape = &result_of(put)->shape;
    const Op *op = depth ? value->op : NULL;
    if (op && takes_what_is_put(op, put))
        return operand(put, 0);
    Value *operands[3];
    bool reads_tile = false;
    for (int i = 0; op && opcode_has(op->code, ELEMENTWISE) && i < op->operands.count; i++) {
        operands[i] = spread_value(builder, put, operand(op, i), axes, depth - 1);
        reads_tile |= !defined_by(operands[i], OP_VIEW) || operands[i] == operand(put, 0);
    }
    return reads_tile
               ? build_value(builder, op->code, value->type, shape, op->operands.count, operands)
               : build_view(builder, value, shape, axes);
}

static void select_instead(Builder *builder, Op *put, const int *axes) {
    const Shape *shape = &result_of(put)->shape;
    Value *chosen = build_constant(builder, TYPE_BOOL, true);
    for (int a = 0; a < shape->rank; a++) {
        if (!is_scalar(index_operand(put, a)))
            continue;
        Value *here = build_binary(builder, OP_EQUAL, build_iota(builder, shape->axes[a]),
                                   index_operand(put, a));
        chosen = build_binary(builder, OP_AND, chosen,
                              build_view(builder, here, shape, (int[MAX_RANK]){a}));
    }
    Value *value = spread_value(builder, put, operand(put, 1), axes, MOST_DEPTH);
    forward_result(put, build_select(builder, chosen, value, operand(put, 0)));
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with assignments to parts of tiles as selects"};
    offered[1] = (Alternative){.description = "with them in memory"};
    EACH_OP(op, program->regions[0])
        if (scheduler->target->gpu && program->binding == BIND_NONE &&
            is_straight(op, (int[MAX_RANK]){0}))
            return true;
    return false;
}

static void apply(Scheduler *scheduler, Op *program) {
    const Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        int axes[MAX_RANK] = {0};
        stand_before(&scheduler->builder, op);
        if (is_straight(op, axes))
            select_instead(&scheduler->builder, op, axes);
    }
}

const Rewrite select_puts = {
    .name = "select-puts", .for_speed = true, .offer = offer, .apply = apply};
