#include "schedule/backward_slice.h"

#include "prep/rewrite.h"

static uint32_t axis_bit(int axis) {
    return 1U << (axis + 1);
}

Slice new_slice(Builder *builder, const Op *program) {
    Context *context = builder->context;
    const Function *function = builder->function;
    return (Slice){context,
                   program,
                   NEW_ARRAY(context, uint32_t, function->value_count),
                   NEW_ARRAY(context, uint32_t, function->value_count),
                   NEW_ARRAY(context, uint32_t, function->op_count),
                   function->op_count,
                   .copier = {.builder = builder}};
}

static void remember(Slice *slice, Piece piece, Value *copy) {
    int key[] = {piece.value->id, piece.axis};
    if (piece.axis == NO_AXIS)
        map_value(&slice->copier, piece.value, copy);
    else
        table_put(slice->context, &slice->pieces, key, sizeof key, copy);
}

Value *copy_of_piece(const Slice *slice, Piece piece) {
    int key[] = {piece.value->id, piece.axis};
    return piece.axis == NO_AXIS ? mapped_value(&slice->copier, (Value *)piece.value)
                                 : table_get(&slice->pieces, key, sizeof key);
}

void give_piece(Slice *slice, Piece piece, Value *copy) {
    slice->given[piece.value->id] |= axis_bit(piece.axis);
    remember(slice, piece, copy);
}

void give_earlier_values(Slice *slice, const Op *op) {
    for (op = op->previous; op; op = op->previous)
        for (int i = 0; i < op->results.count; i++)
            slice->given[op->results.items[i]->id] |= axis_bit(NO_AXIS);
}

bool is_needed(const Slice *slice, Piece piece) {
    return slice->needed[piece.value->id] & axis_bit(piece.axis);
}

bool is_needed_only(const Slice *slice, Piece piece) {
    return slice->needed[piece.value->id] == axis_bit(piece.axis);
}

bool is_in_slice(const Slice *slice, const Op *op) {
    return slice->runs[op->id];
}

/* Following an axis */

/* Whether a piece of the result, along an axis, needs only pieces of the operands. */
static bool works_in_pieces(const Op *op, int axis) {
    if (op->code == OP_RESHAPE) {
        const Shape *from = &operand(op, 0)->shape, *to = &result_of(op)->shape;
        for (int a = 0; a <= axis; a++)
            if (a >= from->rank || !same_axis(from->axes[a], to->axes[a]))
                return false;
        return true;
    }
    if (is_sort(op) || op->code == OP_CONCATENATE)
        return axis != op->index;
    return op->code != OP_ARRAY && op->code != OP_PUT && op->code != OP_SCAN;
}

/* What a piece of an operation's result needs of one of its operands. */
static Piece operand_piece(const Op *op, int i, int axis) {
    const Value *value = operand(op, i);
    if (axis == NO_AXIS || is_scalar(value) || (op->code == OP_TAKE && i == 0))
        return (Piece){value, NO_AXIS};
    if (op->code == OP_VIEW)
        return (Piece){value, axis_behind_view(op, axis)};
    if (op->code == OP_REDUCE || op->code == OP_ARG_REDUCE) {
        int places[MAX_RANK];
        keep_axes(&value->shape, ~op->reduced, places);
        return (Piece){value, places[axis]};
    }
    return (Piece){value, is_unit_axis(value->shape.axes[axis]) ? NO_AXIS : axis};
}

static void note(Slice *slice, Piece piece) {
    uint32_t bit = axis_bit(piece.axis), *needed = &slice->needed[piece.value->id];
    if ((*needed | slice->given[piece.value->id]) & bit ||
        !defined_within(piece.value, slice->program->regions[0]))
        return;
    *needed |= bit;
    PUSH(slice->context, slice->waiting, piece);
}

/* The operands of a loop or a branch that are not carried. */
static int control_operands(const Op *op) {
    return op->code == OP_IF ? 1 : first_carried_operand(op);
}

static bool is_control(const Op *op) {
    return op->code == OP_IF || is_sequential_loop(op);
}

/* What decides whether, and how often, the region runs. */
static void note_control(Slice *slice, const Region *region) {
    for (const Op *op = region->owner; op != slice->program && !slice->runs[op->id];
         op = op->parent->owner) {
        slice->runs[op->id] = axis_bit(NO_AXIS);
        for (int i = 0; i < control_operands(op); i++)
            note(slice, (Piece){operand(op, i), NO_AXIS});
        if (op->code != OP_IF)
            note(slice, (Piece){operand(op->regions[0]->last, 0), NO_AXIS});
    }
}

/* A result of a branch, or a value that a loop carries. */
static void note_carried(Slice *slice, const Op *op, int i, int axis) {
    const Region *body = op->regions[0];
    note_control(slice, body);
    if (i < 0)
        return;
    note(slice, (Piece){op->results.items[i], axis});
    if (op->code == OP_IF) {
        note(slice, (Piece){operand(body->last, i), axis});
        note(slice, (Piece){operand(op->regions[1]->last, i), axis});
        return;
    }
    note(slice, (Piece){operand(op, first_carried_operand(op) + i), axis});
    note(slice, (Piece){body->arguments.items[first_carried_argument(op) + i], axis});
    note(slice, (Piece){operand(body->last, 1 + i), axis});
}

static void note_operation(Slice *slice, const Op *op, int axis) {
    slice->runs[op->id] |= axis_bit(axis);
    note_control(slice, op->parent);
    if (axis != NO_AXIS && !works_in_pieces(op, axis)) {
        slice->stuck = true;
        return;
    }
    for (int i = 0; i < op->operands.count; i++)
        note(slice, operand_piece(op, i, axis));
    for (const Op *inner = op->code == OP_SCAN ? op->regions[0]->first : NULL; inner;
         inner = walk_next(op->regions[0], inner))
        for (int i = 0; i < inner->operands.count; i++)
            if (!defined_within(operand(inner, i), op->regions[0]))
                note(slice, (Piece){operand(inner, i), NO_AXIS});
}

static void follow(Slice *slice) {
    while (slice->waiting.count) {
        Piece piece = slice->waiting.items[--slice->waiting.count];
        const Value *value = piece.value;
        const Op *op = value->op ? value->op : value->region->owner;
        if (is_control(op)) {
            note_carried(slice, op, value->index - (value->op ? 0 : first_carried_argument(op)),
                         piece.axis);
        } else if (value->op) {
            slice->stuck |= is_effect(op);
            note_operation(slice, op, piece.axis);
        }
    }
}

void need_piece(Slice *slice, Piece piece) {
    note(slice, piece);
    follow(slice);
}

void need_effect(Slice *slice, const Op *op, int axis) {
    note_operation(slice, op, axis);
    follow(slice);
}

/* Copying */

#define EACH_AXIS(axis, bits)                                                                      \
    for (int(axis) = NO_AXIS; (bits) >> ((axis) + 1); (axis)++)                                    \
        if ((bits)&axis_bit(axis))

static Shape piece_shape(const Slice *slice, Piece piece, const Value *positions) {
    Shape shape = mapped_shape(&slice->copier, &piece.value->shape);
    if (piece.axis != NO_AXIS)
        shape.axes[piece.axis] = positions->shape.axes[0];
    return shape;
}

static void copy_piece(Slice *slice, const Op *op, int axis, Value *positions) {
    if (op->code == OP_IOTA) {
        remember(slice, (Piece){result_of(op), axis}, positions);
        return;
    }
    Builder *builder = slice->copier.builder;
    Op *copy = build_op(builder, op->code, op->operands.count, op->operands.items);
    copy_attributes(copy, op);
    copy->position = op->position;
    for (int i = 0; i < op->operands.count; i++)
        copy->operands.items[i] = copy_of_piece(slice, operand_piece(op, i, axis));
    if (!op->results.count)
        return;
    Piece piece = {result_of(op), axis};
    Shape shape = piece_shape(slice, piece, positions);
    Value *result = add_result(builder, copy, piece.value->type, &shape);
    result->name = piece.value->name;
    remember(slice, piece, result);
}

static void copy_region(Slice *slice, const Region *region, Value *positions);

/* With a result for each needed piece of each of the original's. */
static void copy_control(Slice *slice, const Op *op, Value *positions) {
    Builder *builder = slice->copier.builder, outside = *builder;
    Context *context = slice->context;
    LIST(Piece) results = {0};
    for (int i = 0; i < op->results.count; i++)
        EACH_AXIS(axis, slice->needed[op->results.items[i]->id]) {
            PUSH(context, results, ((Piece){op->results.items[i], axis}));
        }
    Op *copy = build_op(builder, op->code, control_operands(op), op->operands.items);
    copy->position = op->position;
    for (int i = 0; i < copy->operands.count; i++)
        copy->operands.items[i] = mapped_value(&slice->copier, operand(op, i));
    bool loops = op->code != OP_IF;
    for (int r = 0; r < opcode_regions(op->code); r++) {
        const Region *region = op->regions[r];
        builder->region = new_region(builder, copy);
        builder->before = NULL;
        if (op->code == OP_FOR)
            copy_counter(slice, op, 0, copy);
        for (int i = 0; loops && i < results.count; i++) {
            int index = results.items[i].value->index, axis = results.items[i].axis;
            Piece start = {operand(op, first_carried_operand(op) + index), axis};
            Piece carried = {region->arguments.items[first_carried_argument(op) + index], axis};
            Shape shape = piece_shape(slice, carried, positions);
            PUSH(context, copy->operands, copy_of_piece(slice, start));
            Value *argument = add_argument(builder, builder->region, carried.value->type, &shape);
            argument->name = carried.value->name;
            remember(slice, carried, argument);
        }
        copy_region(slice, region, positions);
        Op *yield = build_op(builder, OP_YIELD, 0, NULL);
        for (int i = -loops; i < results.count; i++) {
            Piece next = i < 0
                             ? (Piece){operand(region->last, 0), NO_AXIS}
                             : (Piece){operand(region->last, loops + results.items[i].value->index),
                                       results.items[i].axis};
            PUSH(context, yield->operands, copy_of_piece(slice, next));
        }
    }
    *builder = outside;
    for (int i = 0; i < results.count; i++) {
        Shape shape = piece_shape(slice, results.items[i], positions);
        Value *result = add_result(builder, copy, results.items[i].value->type, &shape);
        result->name = results.items[i].value->name;
        remember(slice, results.items[i], result);
    }
}

static void copy_region(Slice *slice, const Region *region, Value *positions) {
    for (const Op *op = region->first; op != region->last; op = op->next) {
        if (op->id >= slice->op_count)
            continue;
        EACH_AXIS(axis, slice->runs[op->id]) {
            if (is_control(op))
                copy_control(slice, op, positions);
            else if (axis == NO_AXIS)
                copy_op(&slice->copier, op);
            else
                copy_piece(slice, op, axis, positions);
        }
    }
}

void copy_counter(Slice *slice, const Op *loop, int index, Op *copy) {
    Builder *builder = slice->copier.builder;
    Counter counter = loop->counters.items[index];
    const Value *argument = loop->regions[0]->arguments.items[index];
    Span *span = add_counter(builder, copy, counter.name, counter.step, counter.span != NULL,
                             counter.span ? counter.span->size : 0)
                     .span;
    if (span)
        map_span(&slice->copier, counter.span, span);
    Value *own = add_argument(builder, copy->regions[0], TYPE_I64, NULL);
    own->name = argument->name;
    map_value(&slice->copier, argument, own);
}

void copy_slice(Slice *slice, Value *positions) {
    copy_region(slice, slice->program->regions[0], positions);
}
