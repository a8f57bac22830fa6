/* Two things keep a long axis from being cut into tiles (long_axes.c), and so leave a GPU with a
 * few large programs. A reshape is undone by computing its operand in the new shape:
 *
 *     X[b, :, :].reshape(H * W)        to        X[b, p // W, p % W], with p = arange(H * W)
 *
 * And the last element of a running sum or extreme becomes a reduction, which the scan then takes
 * as its last element too, so that `c / c[-1]` still ends in 1. */
#include "ir/clone.h"
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "schedule/split.h"

enum { LARGE_TILE = 16384, MOST_DEPTH = 64 };

typedef struct {
    Builder *builder;
    const Shape *shape;
    Table made;
} Reshaper;

/* The elements of the known axes after this one, up to the next span. */
static int64_t stride_of(const Shape *shape, int axis) {
    int64_t stride = 1;
    while (++axis < shape->rank && !shape->axes[axis].span)
        stride *= shape->axes[axis].length;
    return stride;
}

static int spans_before(const Shape *shape, int axis) {
    int spans = 0;
    while (axis--)
        spans += shape->axes[axis].span != NULL;
    return spans;
}

static Value *build_places(Builder *builder, const Shape *shape, int axis) {
    return build_view(builder, build_iota(builder, shape->axes[axis]), shape, (int[1]){axis});
}

/* For each element of the new shape, its place on one axis of the old one. */
static Value *old_places(Reshaper *reshaper, const Shape *old, int axis) {
    Builder *builder = reshaper->builder;
    const Shape *shape = reshaper->shape;
    int64_t stride = stride_of(old, axis), length = old->axes[axis].length;
    Value *flat = build_broadcast(builder, build_integer(builder, 0), shape);
    for (int a = 0; a < shape->rank; a++) {
        if (spans_before(shape, a) != spans_before(old, axis) ||
            !shape->axes[a].span != !old->axes[axis].span)
            continue;
        if (shape->axes[a].span)
            return build_places(builder, shape, a);
        int64_t own = stride_of(shape, a);
        if (own % (stride * length) == 0 || stride % (own * shape->axes[a].length) == 0)
            continue;
        flat = build_binary(builder, OP_ADD, flat,
                            build_binary(builder, OP_MULTIPLY, build_places(builder, shape, a),
                                         build_integer(builder, own)));
    }
    flat = build_binary(builder, OP_FLOOR_DIVIDE, flat, build_integer(builder, stride));
    return build_binary(builder, OP_MODULO, flat, build_integer(builder, length));
}

/* Picks from what the view broadcasts. */
static Value *reshape_view(Reshaper *reshaper, const Op *view) {
    Builder *builder = reshaper->builder;
    Value *operands[1 + MAX_RANK] = {operand(view, 0)};
    int rank = operands[0]->shape.rank;
    if (!rank)
        return build_broadcast(builder, operands[0], reshaper->shape);
    for (int a = 0; a < rank; a++)
        operands[1 + a] = view->axes[a] < 0
                              ? build_broadcast(builder, build_integer(builder, 0), reshaper->shape)
                              : old_places(reshaper, &result_of(view)->shape, view->axes[a]);
    return defined_by(operands[0], OP_IOTA) ? operands[1]
                                            : build_value(builder, OP_TAKE, operands[0]->type,
                                                          reshaper->shape, 1 + rank, operands);
}

static Value *reshaped(Reshaper *reshaper, Value *value, int depth) {
    Builder *builder = reshaper->builder;
    const Op *op = value->op;
    if (is_scalar(value) || same_shape(&value->shape, reshaper->shape))
        return value;
    Value *made = table_get(&reshaper->made, &value->id, sizeof value->id);
    if (made)
        return made;
    bool passes = op && depth && (op->code == OP_LOAD || opcode_has(op->code, ELEMENTWISE));
    if (passes) {
        Value **operands = NEW_ARRAY(builder->context, Value *, op->operands.count);
        for (int i = 0; i < op->operands.count; i++)
            operands[i] = reshaped(reshaper, operand(op, i), depth - 1);
        made = build_value(builder, op->code, value->type, reshaper->shape, op->operands.count,
                           operands);
        copy_attributes(made->op, op);
    } else if (defined_by(value, OP_IOTA)) {
        made = old_places(reshaper, &value->shape, 0);
    } else if (op && op->code == OP_RESHAPE && depth) {
        made = reshaped(reshaper, operand(op, 0), depth - 1);
    } else if (op && op->code == OP_VIEW && known_elements(&operand(op, 0)->shape) < LARGE_TILE) {
        made = reshape_view(reshaper, op);
    } else {
        made = build_value(builder, OP_RESHAPE, value->type, reshaper->shape, 1, &value);
    }
    table_put(builder->context, &reshaper->made, &value->id, sizeof value->id, made);
    return made;
}

static bool is_large_reshape(const Op *op) {
    return op->code == OP_RESHAPE && known_elements(&result_of(op)->shape) >= LARGE_TILE;
}

static bool takes_end_of_scan(const Op *op) {
    const Op *scan = op->code == OP_TAKE ? operand(op, 0)->op : NULL;
    if (!scan || scan->code != OP_SCAN || !scan_combiner(scan) || scan->parent != op->parent)
        return false;
    int64_t length = result_of(scan)->shape.axes[scan->index].length;
    return length >= LARGE_TILE && is_number(index_operand(op, scan->index), length - 1);
}

static void reduce_for_end(Builder *builder, Op *take) {
    Op *scan = operand(take, 0)->op;
    const Shape *shape = &result_of(scan)->shape;
    int places[MAX_RANK];
    Shape rest = keep_axes(shape, ~(1U << scan->index), places);
    stand_before(builder, scan);
    Value *total = build_reduce(builder, scan_combiner(scan)->code, operand(scan, 0),
                                1U << scan->index, &rest);
    take->operands.items[0] = total = build_view(builder, total, shape, places);
    Value *is_end = build_binary(builder, OP_EQUAL, build_places(builder, shape, scan->index),
                                 build_integer(builder, shape->axes[scan->index].length - 1));
    Value *own = result_of(copy_op(&(Copier){.builder = builder}, scan));
    replace_uses(scan->parent, result_of(scan), build_select(builder, is_end, total, own));
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    bool blocked = false, needs_group = false;
    for (const Op *op = program->regions[0]->first; op; op = op->next) {
        blocked |= is_large_reshape(op) || takes_end_of_scan(op);
        needs_group |= combined_axes(op) != 0;
    }
    if (!blocked || !needs_group || !scheduler->target->gpu || scheduler->options->precise ||
        scheduler->options->split == 1 || program->binding != BIND_NONE)
        return false;
    offered[0] = (Alternative){"with its large tiles in a form that can be cut",
                               .guard = wants_split(scheduler, program)};
    offered[1] = (Alternative){.description = "with those tiles as written"};
    return writes_are_final(scheduler, program) && atomics_are_unseen(scheduler, program);
}

/* From the last back, so that a reshape which undoes an earlier one finds it. */
static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Region *body = program->regions[0];
    for (Op *op = body->last, *previous; op; op = previous) {
        previous = op->previous;
        if (takes_end_of_scan(op))
            reduce_for_end(builder, op);
        if (!is_large_reshape(op))
            continue;
        stand_before(builder, op);
        Reshaper reshaper = {builder, &result_of(op)->shape, {0}};
        replace_uses(body, result_of(op), reshaped(&reshaper, operand(op, 0), MOST_DEPTH));
    }
}

const Rewrite make_tiles_cuttable = {
    .name = "cuttable", .for_speed = true, .only_if_likely = true, .offer = offer, .apply = apply};
