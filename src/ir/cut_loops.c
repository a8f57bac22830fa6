/* The loops that go over the pieces of an axis, and the reductions, contractions and scans that
 * carry values from one piece to the next. */
#include "ir/cutter.h"

#include "ir/clone.h"
#include "ir/scalar.h"

/* Loops */

/* A length of stop - start gives the loop those bounds, as one written by hand would have. */
static void find_bounds(Builder *builder, Axis axis, Value **bounds) {
    Value *length = build_length(builder, axis);
    Bits least;
    if (defined_by(length, OP_MAXIMUM) && is_constant(operand(length->op, 1), &least) && !least)
        length = operand(length->op, 0);
    bool between = defined_by(length, OP_SUBTRACT);
    bounds[0] = between ? operand(length->op, 1) : build_integer(builder, 0);
    bounds[1] = between ? operand(length->op, 0) : length;
}

/* Its body ends with a yield, before which the builder is left. */
static CutLoop *new_loop(Cutter *cutter, Axis axis) {
    Builder *builder = &cutter->builder;
    Value *bounds[2];
    find_bounds(builder, axis, bounds);
    Op *op = build_op(builder, OP_FOR, 2, bounds);
    builder->region = new_region(builder, op);
    builder->before = NULL;
    Axis tile = {add_counter(builder, op, "(slice)", 1, true, 0).span, 0};
    Value *counter = add_argument(builder, builder->region, TYPE_I64, NULL);
    Value *first = build_binary(builder, OP_SUBTRACT, counter, bounds[0]);
    Value *end = build_binary(builder, OP_ADD, counter, build_length(builder, tile));
    Value *backwards = build_constant(builder, TYPE_BOOL, false);
    Value *start =
        build_select(builder, backwards, build_binary(builder, OP_SUBTRACT, bounds[1], end), first);
    Value *positions = build_binary(builder, OP_ADD, start, build_iota(builder, tile));
    Value *go_on = build_constant(builder, TYPE_BOOL, true);
    builder->before = build_op(builder, OP_YIELD, 1, &go_on);
    return MAKE(builder->context, CutLoop, cutter->loop, op, axis, first, positions,
                .backwards = backwards->op);
}

/* The carried values become the loop's arguments, and at its end its results. */
static void open_loop(Cutter *cutter, Axis axis, Values carried) {
    Builder *builder = &cutter->builder;
    bool shares = cutter->shares && !cutter->depth && !cutter->loop;
    CutLoop *loop = shares ? cutter->shareable : new_loop(cutter, axis);
    stand_before(builder, loop->op->regions[0]->last);
    for (int i = 0; i < carried.count; i++) {
        Value *start = carried.items[i];
        carried.items[i] = add_argument(builder, builder->region, start->type, &start->shape);
        PUSH(builder->context, loop->op->operands, start);
    }
    cutter->loop = loop;
}

static void close_loop(Cutter *cutter, Values next) {
    Builder *builder = &cutter->builder;
    CutLoop *loop = cutter->loop;
    Value **start = &loop->positions->op->operands.items[0];
    if (defined_by(*start, OP_SELECT))
        *start = operand((*start)->op, loop->backwards->bits ? 1 : 2);
    for (int i = 0; i < next.count + loop->next.count; i++) {
        Value *value = i < next.count ? next.items[i] : loop->next.items[i - next.count];
        PUSH(builder->context, loop->op->regions[0]->last->operands, value);
        Value *result = add_result(builder, loop->op, value->type, &value->shape);
        if (i < next.count)
            next.items[i] = result;
    }
    loop->next.count = 0;
    builder->region = loop->op->parent;
    builder->before = loop->op->next;
    cutter->loop = loop->outer;
    if (!cutter->loop && !cutter->depth)
        cutter->shareable = loop;
}

void over_pieces(Cutter *cutter, const Op *op, const Shape *shape, uint32_t axes, Window *windows,
                 Values carried, PieceStep *step) {
    if (!axes) {
        step(cutter, op, windows, carried.items);
        return;
    }
    int axis = __builtin_ctz(axes);
    open_loop(cutter, shape->axes[axis], carried);
    windows[axis].positions = cutter->loop->positions;
    over_pieces(cutter, op, shape, axes & (axes - 1), windows, carried, step);
    close_loop(cutter, carried);
}

/* Reductions and contractions */

static Value *reduced_piece(Cutter *cutter, const Op *op, Opcode code, const Window *windows) {
    Value *tile = piece_of(cutter, operand(op, 0), windows);
    Shape kept = {0};
    for (int axis = 0; axis < tile->shape.rank; axis++)
        if (!(op->reduced >> axis & 1))
            kept.axes[kept.rank++] = tile->shape.axes[axis];
    Value *result = result_of(build_alike(&cutter->builder, op, &kept, &tile));
    result->op->code = code;
    result->type = code == OP_REDUCE ? tile->type : TYPE_I64;
    return result;
}

static void reduce_step(Cutter *cutter, const Op *op, const Window *windows, Value **total) {
    Value *part = reduced_piece(cutter, op, OP_REDUCE, windows);
    *total = build_binary(&cutter->builder, op->combiner, *total, part);
}

/* Carries the extreme and its place. Only the first of the reduced axes is cut. */
static void arg_reduce_step(Cutter *cutter, const Op *op, const Window *windows, Value **best) {
    Builder *builder = &cutter->builder;
    Value *extreme = reduced_piece(cutter, op, OP_REDUCE, windows);
    Value *place = reduced_piece(cutter, op, OP_ARG_REDUCE, windows);
    Value *first = cutter->loop->first;
    for (uint32_t rest = op->reduced; (rest &= rest - 1);)
        first =
            build_binary(builder, OP_MULTIPLY, first,
                         build_length(builder, operand(op, 0)->shape.axes[__builtin_ctz(rest)]));
    Value *better = build_beats(builder, op->combiner, extreme, best[0]);
    best[1] = build_select(builder, better, build_binary(builder, OP_ADD, first, place), best[1]);
    best[0] = build_binary(builder, op->combiner, best[0], extreme);
}

Value *piece_of_reduction(Cutter *cutter, const Op *op, const Window *kept) {
    Builder *builder = &cutter->builder;
    const Value *tile = operand(op, 0);
    Window windows[MAX_RANK] = {0};
    for (int axis = 0, place = 0; axis < tile->shape.rank; axis++)
        if (!(op->reduced >> axis & 1))
            windows[axis] = kept[place++];
    uint32_t axes = cut_among_combined(cutter, &tile->shape, op->reduced);
    if (!axes)
        return reduced_piece(cutter, op, op->code, windows);
    bool places = op->code == OP_ARG_REDUCE;
    /* Later axes of known length can stay whole. */
    for (uint32_t later = op->reduced & (op->reduced - 1); places && later; later &= later - 1)
        if (cutter->rules->exactly && axes & (axes - 1) &&
            !run_time_axis(tile->shape.axes[__builtin_ctz(later)]))
            axes &= ~(later & -later);
    if (places && axes != (op->reduced & -op->reduced))
        CANNOT_CUT(cutter, op, "search one axis at a time",
                   "of the axes that argmax or argmin searches, only the first can have a run-time "
                   "length");
    Shape shape = piece_shape(&result_of(op)->shape, kept);
    Value *identity =
        build_constant(builder, tile->type, combiner_identity(op->combiner, tile->type));
    Value *start[2] = {build_broadcast(builder, identity, &shape)};
    start[1] = build_broadcast(builder, build_integer(builder, 0), &shape);
    over_pieces(cutter, op, &tile->shape, axes, windows, (Values){start, 1 + places, 2},
                places ? arg_reduce_step : reduce_step);
    return start[places];
}

static void contract_step(Cutter *cutter, const Op *op, const Window *windows, Value **total) {
    Value *operands[3] = {[2] = *total};
    for (int side = 0; side < 2; side++)
        operands[side] = piece_of(cutter, operand(op, side), windows);
    *total = result_of(build_alike(&cutter->builder, op, &(*total)->shape, operands));
}

Value *piece_of_contraction(Cutter *cutter, const Op *op, const Window *kept) {
    const Shape *factor = &operand(op, 0)->shape;
    int contracted = factor->rank - 1;
    Window windows[MAX_RANK] = {0};
    memcpy(windows, kept, (size_t)contracted * sizeof *windows);
    Value *start = piece_of(cutter, operand(op, 2), kept);
    over_pieces(cutter, op, factor, cut_among_combined(cutter, factor, 1U << contracted), windows,
                (Values){&start, 1, 1}, contract_step);
    return start;
}

/* Scans */

/* The scan's helper, on whole tiles. `sides` has its left arguments and then its right ones. */
static Value **combine_tiles(Cutter *cutter, const Op *scan, Value *const *sides) {
    Builder *builder = &cutter->builder;
    const Region *helper = scan->regions[0];
    Copier copier = {.builder = builder};
    for (int i = 0; i < helper->arguments.count; i++)
        map_value(&copier, helper->arguments.items[i], sides[i]);
    for (const Op *op = helper->first; op != helper->last; op = op->next) {
        if (op->regions[0] || !op->results.count)
            CANNOT_CUT(cutter, scan, "choose with where(c, a, b)",
                       "the helper of a scan over a run-time length cannot branch or loop");
        Op *copy = copy_op(&copier, op);
        for (int i = 0; i < copy->operands.count; i++)
            if (!is_scalar(operand(copy, i)))
                result_of(copy)->shape = operand(copy, i)->shape;
    }
    Value **results = NEW_ARRAY(builder->context, Value *, scan->results.count);
    for (int i = 0; i < scan->results.count; i++)
        results[i] = build_broadcast(builder, mapped_value(&copier, operand(helper->last, i)),
                                     &sides[0]->shape);
    return results;
}

Value *build_take_along(Builder *builder, Value *tile, const Shape *shape, int axis, Value *index) {
    Value *operands[MAX_RANK + 1] = {tile};
    for (int i = 0; i < shape->rank; i++)
        operands[1 + i] =
            i == axis ? index : build_line(builder, build_iota(builder, shape->axes[i]), shape, i);
    return build_value(builder, OP_TAKE, tile->type, shape, 1 + shape->rank, operands);
}

/* Each piece goes on from the last element of the one before, which the loop carries. */
static void continue_scan(Cutter *cutter, const Op *scan, Value **pieces) {
    Builder *builder = &cutter->builder;
    CutLoop *loop = cutter->loop;
    Region *body = loop->op->regions[0];
    int count = scan->results.count;
    Shape shape = pieces[0]->shape, edge = shape;
    edge.axes[scan->index] = (Axis){NULL, 1};
    Value **sides = NEW_ARRAY(builder->context, Value *, 2 * count);
    Builder outside = *builder;
    stand_before(&outside, loop->op);
    for (int i = 0; i < count; i++) {
        Value *zero =
            build_broadcast(&outside, build_constant(&outside, pieces[i]->type, 0), &edge);
        PUSH(builder->context, loop->op->operands, zero);
        sides[i] = build_broadcast(builder, add_argument(builder, body, zero->type, &edge), &shape);
        sides[count + i] = pieces[i];
    }
    Value **combined = combine_tiles(cutter, scan, sides);
    Value *is_first = build_binary(builder, OP_EQUAL, loop->first, build_integer(builder, 0));
    Value *length = build_length(builder, shape.axes[scan->index]);
    Value *last = build_binary(builder, OP_SUBTRACT, length, build_integer(builder, 1));
    for (int i = 0; i < count; i++) {
        pieces[i] = build_select(builder, is_first, pieces[i], combined[i]);
        Value *next = build_take_along(builder, pieces[i], &edge, scan->index, last);
        PUSH(builder->context, loop->next, next);
    }
}

/* A running sum or extreme goes on from a plain fold of the pieces before, which can be split. */
static Value *continue_fold(Cutter *cutter, const Op *scan, Opcode combiner) {
    Builder *builder = &cutter->builder, outside = *builder;
    Value *tile = operand(scan, 0);
    Shape edge = {0};
    int axes[MAX_RANK];
    for (int axis = 0; axis < tile->shape.rank; axis++) {
        if (axis != scan->index) {
            axes[edge.rank] = axis;
            edge.axes[edge.rank++] = tile->shape.axes[axis];
        }
    }
    Bits neutral = combiner == OP_ADD ? bits_from_double(-0.0, tile->type)
                                      : combiner_identity(combiner, tile->type);
    stand_before(&outside, cutter->loop->op);
    Value *start = build_broadcast(&outside, build_constant(&outside, tile->type, neutral), &edge);
    PUSH(builder->context, cutter->loop->op->operands, start);
    Value *before = add_argument(builder, cutter->loop->op->regions[0], tile->type, &edge);
    Value *own = build_reduce(builder, combiner, tile, 1U << scan->index, &edge);
    Value *next = build_binary(builder, combiner, before, own);
    PUSH(builder->context, cutter->loop->next, next);
    return build_binary(builder, combiner, build_view(builder, before, &tile->shape, axes),
                        result_of(scan));
}

Value *piece_of_scan(Cutter *cutter, const Op *op, int result, const Window *windows) {
    Builder *builder = &cutter->builder;
    const Value *positions = windows[op->index].positions;
    if (positions && (!cutter->loop || positions != cutter->loop->positions))
        CANNOT_CUT(cutter, op, BY_HAND_HINT,
                   "a scan over a run-time length must be its last such axis, and be stored or "
                   "reduced in order");
    Value **operands = operand_pieces(cutter, op, 0, windows);
    Op *scan = copy_op(&(Copier){.builder = builder}, op);
    for (int i = 0; i < op->results.count; i++) {
        scan->operands.items[i] = operands[i];
        scan->results.items[i]->shape = operands[i]->shape;
        operands[i] = scan->results.items[i];
    }
    if (positions && cutter->rules->long_length && scan_combiner(scan))
        operands[0] = continue_fold(cutter, scan, scan_combiner(scan)->code);
    else if (positions)
        continue_scan(cutter, op, operands);
    for (int i = 0; i < op->results.count; i++)
        remember_piece(cutter, op->results.items[i], windows, operands[i]);
    return operands[result];
}
