#include "ir/cutter.h"

#include "ir/clone.h"
#include "ir/dead_code.h"

/* These bound the stack and the time, as the front end's own limits do. */
enum { MAX_CUT_DEPTH = 250, MAX_CUT_OPERATIONS = 200000 };

static bool is_cut(const Cutter *cutter, Axis axis) {
    int64_t limit = cutter->rules->long_length;
    return run_time_axis(axis) || (axis.length && axis.length == cutter->rules->second_length) ||
           (limit && (cutter->rules->exactly ? axis.length == limit : axis.length >= limit));
}

uint32_t cut_axes_of(const Cutter *cutter, const Shape *shape) {
    uint32_t axes = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        axes |= (uint32_t)is_cut(cutter, shape->axes[axis]) << axis;
    return axes;
}

uint32_t cut_among_combined(const Cutter *cutter, const Shape *shape, uint32_t axes) {
    return cutter->rules->stored_axes ? 0 : cut_axes_of(cutter, shape) & axes;
}

Shape piece_shape(const Shape *whole, const Window *windows) {
    Shape shape = *whole;
    for (int axis = 0; axis < shape.rank; axis++)
        if (windows[axis].positions)
            shape.axes[axis] = windows[axis].positions->shape.axes[0];
    return shape;
}

Op *build_alike(Builder *builder, const Op *op, const Shape *shape, Value *const *operands) {
    Op *copy = build_op(builder, op->code, op->operands.count, operands);
    copy_attributes(copy, op);
    copy->position = op->position;
    if (shape)
        add_result(builder, copy, result_of(op)->type, shape)->name = result_of(op)->name;
    return copy;
}

Value **operand_pieces(Cutter *cutter, const Op *op, int first, const Window *windows) {
    Value **pieces = NEW_ARRAY(cutter->builder.context, Value *, op->operands.count);
    for (int i = 0; i < op->operands.count; i++)
        pieces[i] = i < first ? operand(op, i) : piece_of(cutter, operand(op, i), windows);
    return pieces;
}

/* Views and gathers */

static void assert_lengths_agree(Cutter *cutter, Op *view, Axis from, Axis to) {
    Builder builder = cutter->builder;
    stand_before(&builder, view);
    Value *have = build_length(&builder, from), *want = build_length(&builder, to);
    if (relate_indexes(cutter, have, want) == INDEXES_SAME)
        return;
    /* Padding may be dropped, or filled in. */
    bool padded = run_time_axis(from) && run_time_axis(from)->padded, known = !to.span;
    Value *agree = padded && known ? build_binary(&builder, OP_LESS_EQUAL, have, want)
                   : !from.span || (padded && !run_time_axis(to))
                       ? build_binary(&builder, OP_LESS_EQUAL, want, have)
                       : build_binary(&builder, OP_EQUAL, have, want);
    build_op(&builder, OP_ASSERT, 1, &agree);
}

/* Whether one is the known axis that the other is the start of. */
static bool is_padding_of(Axis known, Axis other) {
    return known.length && run_time_axis(other) && run_time_axis(other)->padded == known.length;
}

static Value *piece_of_view(Cutter *cutter, Op *op, const Window *windows) {
    Builder *builder = &cutter->builder;
    const Shape *from = &operand(op, 0)->shape, *to = &result_of(op)->shape;
    bool checked = table_get(&cutter->checked_views, &op, sizeof op);
    table_put(builder->context, &cutter->checked_views, &op, sizeof op, op);
    Window inner[MAX_RANK] = {0};
    for (int axis = 0; axis < from->rank; axis++) {
        if (op->axes[axis] < 0)
            continue;
        Axis own = from->axes[axis], other = to->axes[op->axes[axis]];
        if (!checked && !same_axis(own, other) && !is_padding_of(own, other) &&
            !is_padding_of(other, own))
            assert_lengths_agree(cutter, op, own, other);
        inner[axis] = windows[op->axes[axis]];
        if (is_cut(cutter, own) && !inner[axis].positions && !cutter->rules->stored_axes)
            inner[axis].positions = build_iota(builder, other);
    }
    Value *tile = piece_of(cutter, operand(op, 0), inner);
    for (int axis = 0; axis < from->rank; axis++) {
        if (!inner[axis].positions || is_cut(cutter, from->axes[axis]))
            continue;
        Shape shape = tile->shape;
        shape.axes[axis] = inner[axis].positions->shape.axes[0];
        tile = build_take_along(builder, tile, &shape, axis,
                                build_line(builder, inner[axis].positions, &shape, axis));
    }
    Shape shape = piece_shape(to, windows);
    return build_view(builder, tile, &shape, op->axes);
}

static Value *piece_of_reshape(Cutter *cutter, const Op *op, const Window *windows) {
    const Shape *from = &operand(op, 0)->shape, *to = &result_of(op)->shape;
    Window inner[MAX_RANK] = {0};
    uint32_t sources = cut_axes_of(cutter, from), targets = cut_axes_of(cutter, to);
    for (; sources || targets; sources &= sources - 1, targets &= targets - 1) {
        if (!sources || !targets || !from->axes[__builtin_ctz(sources)].span)
            CANNOT_CUT(cutter, op, BY_HAND_HINT, "an axis that is cut cannot be reshaped");
        inner[__builtin_ctz(sources)] = windows[__builtin_ctz(targets)];
    }
    Shape shape = piece_shape(to, windows);
    Value *tile = piece_of(cutter, operand(op, 0), inner);
    return result_of(build_alike(&cutter->builder, op, &shape, &tile));
}

/* The axis of the result along which an index runs, or NO_AXIS for a scalar. `line` gets its piece,
 * as a tile of one axis. */
static int index_line(Cutter *cutter, const Op *take, Value *index, const Window *windows,
                      Value **line) {
    Builder *builder = &cutter->builder;
    int axes[MAX_RANK];
    Value *base = (Value *)behind_views(index, axes);
    if (is_scalar(base)) {
        *line = build_broadcast(builder, base, &(Shape){1, {{NULL, 1}}});
        return NO_AXIS;
    }
    for (int axis = 0; base->shape.rank == 1 && axis < index->shape.rank; axis++)
        if (axes[axis] == 0 && same_axis(base->shape.axes[0], index->shape.axes[axis])) {
            *line = piece_of(cutter, base, &windows[axis]);
            return axis;
        }
    CANNOT_CUT(cutter, take, "index the tensor instead",
               "an index into an axis of run-time length can have only one axis");
}

/* The indexes into cut axes choose which piece of the tile is computed. */
static Value *piece_of_take(Cutter *cutter, const Op *op, const Window *windows) {
    Builder *builder = &cutter->builder;
    const Shape *from = &operand(op, 0)->shape;
    Shape shape = piece_shape(&result_of(op)->shape, windows);
    Window inner[MAX_RANK] = {0};
    Value *operands[MAX_RANK + 1], *inside = NULL;
    for (int axis = 0; axis < from->rank; axis++) {
        Value *index = operand(op, 1 + axis);
        if (!is_cut(cutter, from->axes[axis])) {
            operands[1 + axis] = piece_of(cutter, index, windows);
            continue;
        }
        int along = index_line(cutter, op, index, windows, &inner[axis].positions);
        Value *line = inner[axis].positions, *zero = build_integer(builder, 0);
        operands[1 + axis] =
            along == NO_AXIS
                ? zero
                : build_line(builder, build_iota(builder, line->shape.axes[0]), &shape, along);
        Value *from_start = build_binary(builder, OP_LESS_EQUAL, zero, line);
        Value *to_end =
            build_binary(builder, OP_LESS, line, build_length(builder, from->axes[axis]));
        Value *both =
            build_line(builder, build_binary(builder, OP_AND, from_start, to_end), &shape, along);
        inside = inside ? build_binary(builder, OP_AND, inside, both) : both;
    }
    operands[0] = piece_of(cutter, operand(op, 0), inner);
    Value *taken = result_of(build_alike(builder, op, &shape, operands));
    return inside ? build_select(builder, inside, taken, build_constant(builder, taken->type, 0))
                  : taken;
}

/* Pieces */

static void note_reading(Cutter *cutter, const Op *load, const Window *windows) {
    check_moved_load(cutter, load);
    Reading reading = {load, .region = cutter->builder.region};
    memcpy(reading.windows, windows, (size_t)result_of(load)->shape.rank * sizeof *windows);
    PUSH(cutter->builder.context, cutter->readings, reading);
}

/* NULL if the operation works on each piece by itself. */
static const char *why_not_cut(const Op *op, const Window *windows) {
    if (op->regions[0])
        return "be carried by a loop, or chosen by a branch";
    if (is_sort(op) || op->code == OP_CONCATENATE)
        return !windows[op->index].positions ? NULL
               : op->code == OP_CONCATENATE  ? "be joined along that axis"
                                             : "be sorted along that axis";
    if (op->code == OP_PUT)
        return "be changed in part, but through a mask";
    return opcode_has(op->code, ELEMENTWISE) || op->code == OP_LOAD ? NULL
                                                                    : "be the result of this";
}

static Value *build_piece(Cutter *cutter, const Value *value, const Window *windows) {
    Op *op = value->op ? value->op : value->region->owner;
    if (op->code == OP_IOTA)
        return windows[0].positions;
    if (op->code == OP_VIEW)
        return piece_of_view(cutter, op, windows);
    if (op->code == OP_RESHAPE)
        return piece_of_reshape(cutter, op, windows);
    if (op->code == OP_TAKE)
        return piece_of_take(cutter, op, windows);
    if (op->code == OP_REDUCE || op->code == OP_ARG_REDUCE)
        return piece_of_reduction(cutter, op, windows);
    if (op->code == OP_MMA)
        return piece_of_contraction(cutter, op, windows);
    if (op->code == OP_SCAN)
        return piece_of_scan(cutter, op, value->index, windows);
    const char *reason = why_not_cut(op, windows);
    if (reason)
        CANNOT_CUT(cutter, op,
                   op->code == OP_IF
                       ? "choose with where(c, a, b), or use the tile up in each branch"
                   : op->regions[0]
                       ? "put this loop inside one over tiles(range(start, stop)), or unroll it"
                       : BY_HAND_HINT,
                   "a tile of run-time length is computed in pieces, so it cannot %s", reason);
    if (op->code == OP_LOAD)
        note_reading(cutter, op, windows);
    Shape shape = piece_shape(&value->shape, windows);
    return result_of(
        build_alike(&cutter->builder, op, &shape, operand_pieces(cutter, op, 0, windows)));
}

typedef struct {
    const Value *value;
    Window windows[MAX_RANK];
} PieceKey;

/* It has no window on an axis that is not cut, such as one of length 1 that is broadcast. */
static PieceKey piece_key(const Cutter *cutter, const Value *value, const Window *windows) {
    PieceKey key = {.value = value};
    for (int axis = 0; axis < value->shape.rank; axis++)
        if (is_cut(cutter, value->shape.axes[axis]))
            key.windows[axis] = windows[axis];
    return key;
}

void remember_piece(Cutter *cutter, const Value *value, const Window *windows, Value *made) {
    PieceKey key = piece_key(cutter, value, windows);
    table_put(cutter->builder.context, &cutter->pieces, &key, sizeof key, made);
}

static bool depends_on_loop(const PieceKey *key, const CutLoop *loop) {
    for (int axis = 0; axis < key->value->shape.rank; axis++) {
        const Value *positions = key->windows[axis].positions;
        if (positions && home_region(positions) == loop->op->regions[0])
            return true;
    }
    return false;
}

Value *piece_of(Cutter *cutter, Value *value, const Window *windows) {
    if (!cut_axes_of(cutter, &value->shape))
        return value;
    PieceKey key = piece_key(cutter, value, windows);
    bool windowed = false;
    for (int axis = 0; axis < value->shape.rank; axis++)
        windowed |= key.windows[axis].positions != NULL;
    if (cutter->rules->stored_axes && !windowed)
        return value;
    Value *made = table_get(&cutter->pieces, &key, sizeof key);
    if (made)
        return made;
    if (++cutter->depth > MAX_CUT_DEPTH ||
        cutter->builder.function->op_count - cutter->original_ops > MAX_CUT_OPERATIONS)
        CANNOT_CUT(cutter, cutter->user, "store a result on the way in a scratch tensor",
                   "too much is computed on tiles of run-time length; the limit is a chain of %d "
                   "operations, and %d in all",
                   MAX_CUT_DEPTH, MAX_CUT_OPERATIONS);
    Builder here = cutter->builder;
    CutLoop *innermost = cutter->loop;
    for (; cutter->loop && !depends_on_loop(&key, cutter->loop); cutter->loop = cutter->loop->outer)
        stand_before(&cutter->builder, cutter->loop->op);
    cutter->builder.position = value->op ? value->op->position : here.position;
    made = build_piece(cutter, value, key.windows);
    remember_piece(cutter, value, windows, made);
    cutter->builder = here;
    cutter->loop = innermost;
    cutter->depth--;
    return made;
}

/* The operations that use cut axes up */

static void write_step(Cutter *cutter, const Op *op, const Window *windows, Value **carried) {
    bool put = op->code == OP_PUT;
    Value **operands = operand_pieces(cutter, op, put, windows);
    if (put) {
        operands[0] = *carried;
        *carried = result_of(build_alike(&cutter->builder, op, &(*carried)->shape, operands));
        return;
    }
    build_alike(&cutter->builder, op, op->results.count ? &operands[0]->shape : NULL, operands);
    order_pieces(cutter, windows);
}

static bool uses_up_cut_axes(const Cutter *cutter, const Op *op) {
    if (cutter->rules->stored_axes)
        return op->code == OP_STORE;
    bool takes = false;
    for (int i = 0; i < op->operands.count; i++)
        takes |= cut_axes_of(cutter, &operand(op, i)->shape) != 0;
    if (!takes || op->regions[0] || op->code == OP_YIELD)
        return false;
    return op->code == OP_ATOMIC || !op->results.count ||
           !cut_axes_of(cutter, &result_of(op)->shape);
}

/* The axis of the outermost loop that a reduction or a contraction becomes. */
static Axis first_reduced_axis(const Cutter *cutter, const Op *op) {
    const Shape *shape = &operand(op, 0)->shape;
    bool reduces = op->code == OP_REDUCE || op->code == OP_ARG_REDUCE || op->code == OP_MMA;
    uint32_t axes = reduces ? cut_axes_of(cutter, shape) : 0;
    return axes ? shape->axes[__builtin_ctz(axes)] : (Axis){NULL, 1};
}

static bool needs_any(const Table *results, const Op *op) {
    for (int i = 0; i < op->operands.count; i++)
        if (table_get(results, &operand(op, i)->op, sizeof(Op *)))
            return true;
    for (int axis = 0; op->results.count && axis < result_of(op)->shape.rank; axis++) {
        const RunTimeAxis *own = run_time_axis(result_of(op)->shape.axes[axis]);
        if (own && table_get(results, &own->length->op, sizeof(Op *)))
            return true;
    }
    return false;
}

/* Two reductions over one axis share a loop, and the pieces in it, unless the second needs the
 * first. What stands between them and does not need the first moves ahead of that loop. */
static bool share_loop(Cutter *cutter, const Op *user) {
    Op *loop = cutter->shareable ? cutter->shareable->op : NULL;
    if (!loop || loop->parent != user->parent ||
        !same_axis(cutter->shareable->axis, first_reduced_axis(cutter, user)))
        return false;
    Context *context = cutter->builder.context;
    Table later = {0};
    table_put(context, &later, &loop, sizeof loop, loop);
    int distance = 0;
    for (Op *op = loop->next; op != user; op = op->next) {
        if (op->regions[0] || opcode_has(op->code, WRITES_MEMORY) || ++distance > MAX_CUT_DEPTH)
            return false;
        if (needs_any(&later, op) || op->code == OP_PRINT)
            table_put(context, &later, &op, sizeof op, op);
    }
    if (needs_any(&later, user))
        return false;
    stand_before(&cutter->builder, loop);
    for (Op *op = loop->next, *next; op != user; op = next) {
        next = op->next;
        if (!table_get(&later, &op, sizeof op)) {
            remove_op(op);
            insert_op(&cutter->builder, op);
        }
    }
    return true;
}

/* Gives what replaces the result; NULL for a write to a tensor. */
static Value *cut_user(Cutter *cutter, Op *op) {
    cutter->user = op;
    cutter->readings.count = 0;
    stand_before(&cutter->builder, op);
    cutter->shares = share_loop(cutter, op);
    if (!cutter->shares)
        cutter->pieces = (Table){0};
    Window windows[MAX_RANK] = {0};
    if (op->code == OP_PRINT)
        CANNOT_CUT(cutter, op, "print a sum, or each element in a loop",
                   "a tile of run-time length cannot be printed");
    bool put = op->code == OP_PUT;
    if (!put && !opcode_has(op->code, WRITES_MEMORY))
        return build_piece(cutter, result_of(op), windows);
    const Shape *shape = accessed_shape(op);
    Value *changed = put ? operand(op, 0) : NULL;
    uint32_t axes =
        cutter->rules->stored_axes ? cutter->rules->stored_axes : cut_axes_of(cutter, shape);
    over_pieces(cutter, op, shape, axes, windows, (Values){&changed, put, 1}, write_step);
    return changed;
}

void cut_axes(Context *context, Function *function, const CutRules *rules) {
    Cutter cutter = {
        {.context = context, .function = function}, rules, .original_ops = function->op_count};
    Value **replacements = NEW_ARRAY(context, Value *, function->value_count);
    LIST(Op *) writes = {0}; /* they stay to the end, for check_moved_load */
    for (Op *op = function->body->first; op; op = walk_next(function->body, op)) {
        for (int i = 0; i < op->operands.count; i++)
            if (replacements[operand(op, i)->id])
                op->operands.items[i] = replacements[operand(op, i)->id];
        bool outside = rules->program && !region_within(op->parent, rules->program->regions[0]);
        if (outside || !uses_up_cut_axes(&cutter, op))
            continue;
        Value *result = cut_user(&cutter, op);
        if (result)
            replacements[result_of(op)->id] = result;
        else
            PUSH(context, writes, op);
    }
    for (int i = 0; i < writes.count; i++)
        remove_op(writes.items[i]);
    remove_dead_code(context, function, true);
}
