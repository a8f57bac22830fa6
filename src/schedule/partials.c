#include "schedule/partials.h"

#include "ir/clone.h"
#include "ir/scalar.h"
#include "prep/passes.h"

#include <float.h>
#include <string.h>

static int axis_of(const Shape *shape, const Span *span) {
    return span ? __builtin_ffs((int)span_axes(shape, span)) - 1 : -1;
}

static bool is_own_axis(const Op *program, Axis axis) {
    return !is_unit_axis(axis) && (!axis.span || axis.span->loop != program);
}

/* One index for the part, one for all counters without spans, and one for each other axis. */
static int scratch_rank(const Op *program, int counters, const Shape *shape) {
    int rank = 2;
    for (int i = 0; i < counters; i++)
        rank += program->counters.items[i].span != NULL;
    for (int a = 0; a < shape->rank; a++)
        rank += is_own_axis(program, shape->axes[a]);
    return rank;
}

bool fits_scratch(const Op *program, const Value *tile) {
    const Shape *shape = &tile->shape;
    for (int a = 0; a < shape->rank; a++) {
        const Span *span = shape->axes[a].span;
        if (span && (span->loop != program || axis_of(shape, span) != a))
            return false;
    }
    for (int i = 0; i < program->counters.count; i++)
        if (program->counters.items[i].step < 0)
            return false;
    int rank = scratch_rank(program, program->counters.count, shape);
    return rank <= MAX_TENSOR_RANK && rank + shape->rank < MAX_RANK;
}

/* A program that has a span of fixed size, and a tile without that axis, needs one place. */
static int64_t step_of(const Op *program, int counter, const Shape *shape) {
    const Span *span = program->counters.items[counter].span;
    return !span                                    ? program->counters.items[counter].step
           : span->size && axis_of(shape, span) < 0 ? span->size
                                                    : 1;
}

static Value *build_places(Builder *builder, const Op *program, int counter, const Shape *shape) {
    Value *count = build_binary(builder, OP_SUBTRACT, operand(program, 2 * counter + 1),
                                operand(program, 2 * counter));
    return build_binary(builder, OP_CEIL_DIVIDE,
                        build_binary(builder, OP_MAXIMUM, count, build_integer(builder, 0)),
                        build_integer(builder, step_of(program, counter, shape)));
}

static void move_first_to_end(Value **values, int count) {
    Value *first = values[0];
    memmove((void *)values, (void *)(values + 1), (size_t)(count - 1) * sizeof *values);
    values[count - 1] = first;
}

Partials make_partials(Builder *builder, const Op *loop, Value *parts, bool part_last) {
    const Op *program = loop->parent->owner;
    Partials partials = {program->counters.count,
                         NEW_ARRAY(builder->context, Tensor *, loop->results.count), part_last};
    for (int k = 0; k < loop->results.count; k++) {
        const Value *tile = loop->results.items[k];
        Value *extents[MAX_TENSOR_RANK] = {parts, build_integer(builder, 1)};
        int rank = 2;
        for (int i = 0; i < partials.counters; i++) {
            Value *places = build_places(builder, program, i, &tile->shape);
            if (program->counters.items[i].span)
                extents[rank++] = places;
            else
                extents[1] = build_binary(builder, OP_MULTIPLY, extents[1], places);
        }
        for (int a = 0; a < tile->shape.rank; a++)
            if (is_own_axis(program, tile->shape.axes[a]))
                extents[rank++] = build_integer(builder, tile->shape.axes[a].length);
        if (part_last)
            move_first_to_end(extents, rank);
        Op *scratch = build_op(builder, OP_SCRATCH, rank, extents);
        scratch->tensor = partials.tensors[k] =
            new_scratch_tensor(builder, "partials", tile->type, rank);
        scratch->tensor->scratch = scratch;
        scratch->tensor->written_first = true;
    }
    return partials;
}

static Value *build_indexes(Builder *builder, const Shape *shape, int axis, Value *first) {
    Value *indexes = build_iota(builder, shape->axes[axis]);
    return build_view(builder, first ? build_binary(builder, OP_ADD, indexes, first) : indexes,
                      shape, &axis);
}

/* Appends the indexes of a tile's partial result. `shape` is the access's, and ends in the tile's.
 */
static void add_indexes(Builder *builder, const Op *program, const Partials *partials,
                        const Shape *shape, Value *part, Values *indexes) {
    PUSH(builder->context, *indexes, part);
    Value *number = build_integer(builder, 0);
    int flat = indexes->count;
    PUSH(builder->context, *indexes, NULL);
    for (int i = 0; i < partials->counters; i++) {
        const Span *span = program->counters.items[i].span;
        Value *place = build_binary(builder, OP_SUBTRACT, program->regions[0]->arguments.items[i],
                                    operand(program, 2 * i));
        place = build_binary(builder, OP_FLOOR_DIVIDE, place,
                             build_integer(builder, step_of(program, i, shape)));
        if (axis_of(shape, span) >= 0)
            place = build_indexes(builder, shape, axis_of(shape, span), place);
        if (span)
            PUSH(builder->context, *indexes, place);
        else
            number = build_binary(builder, OP_ADD,
                                  build_binary(builder, OP_MULTIPLY, number,
                                               build_places(builder, program, i, shape)),
                                  place);
    }
    indexes->items[flat] = number;
    for (int a = 0; a < shape->rank; a++) {
        if (!is_own_axis(program, shape->axes[a]))
            continue;
        Value *own = build_indexes(builder, shape, a, NULL);
        PUSH(builder->context, *indexes, own);
    }
    if (partials->part_last)
        move_first_to_end(indexes->items + flat - 1, indexes->count - flat + 1);
}

/* An access has a shape only if one of its indexes does. */
static Shape without_unit_axes(const Shape *shape, int *places) {
    uint32_t axes = 0;
    for (int a = 0; a < shape->rank; a++)
        axes |= (uint32_t)!is_unit_axis(shape->axes[a]) << a;
    return keep_axes(shape, axes, places);
}

/* Another program may cut a span of open size elsewhere, so each of its indexes gets the tile. */
static void store_partial(Builder *builder, const Op *program, const Partials *partials,
                          int carried, Value *tile, Value *part) {
    Shape shape = {0};
    for (int i = 0; i < partials->counters; i++) {
        Span *span = program->counters.items[i].span;
        if (span && !span->size && axis_of(&tile->shape, span) < 0)
            shape.axes[shape.rank++] = (Axis){.span = span};
    }
    int axes[MAX_RANK];
    for (int a = 0; a < tile->shape.rank; a++) {
        axes[a] = is_unit_axis(tile->shape.axes[a]) ? -1 : shape.rank;
        if (axes[a] >= 0)
            shape.axes[shape.rank++] = tile->shape.axes[a];
    }
    Values operands = {0};
    Value *stored = build_view(builder, tile, &shape, axes);
    PUSH(builder->context, operands, stored);
    add_indexes(builder, program, partials, &shape, part, &operands);
    build_op(builder, OP_STORE, operands.count, operands.items)->tensor =
        partials->tensors[carried];
}

static Value *load_partial(Builder *builder, const Op *loop, const Partials *partials, int carried,
                           Value *part) {
    const Value *tile = loop->results.items[carried];
    int places[MAX_RANK];
    Shape shape = without_unit_axes(&tile->shape, places);
    if (!is_scalar(part))
        part = build_narrowed(builder, part, long_axes(part));
    Values indexes = {0};
    add_indexes(builder, loop->parent->owner, partials, &shape, part, &indexes);
    Value *loaded = build_value(builder, OP_LOAD, tile->type, &shape, indexes.count, indexes.items);
    loaded->op->tensor = partials->tensors[carried];
    return build_view(builder, loaded, &tile->shape, places);
}

static Value *build_like(Builder *builder, const Value *tile, Bits bits) {
    return build_broadcast(builder, build_constant(builder, tile->type, bits), &tile->shape);
}

static Value *build_lowest_finite(Builder *builder, const Value *top) {
    return build_like(builder, top,
                      bits_from_double(top->type == TYPE_F64 ? -DBL_MAX : -FLT_MAX, top->type));
}

/* A part of an online softmax may have no finite score where the whole has, so its maximum starts
 * finite. This carries the true maximum beside it. */
static Value *carry_true_maximum(Builder *builder, Op *loop, int carried) {
    Region *body = loop->regions[0];
    Value *start = operand(loop, 2 + carried), *old = body->arguments.items[1 + carried];
    Bits bits;
    if (is_constant(start, &bits) && bits_to_double(bits, start->type) >= -DBL_MAX)
        return loop->results.items[carried];
    loop->operands.items[2 + carried] =
        build_binary(builder, OP_MAXIMUM, start, build_lowest_finite(builder, start));
    PUSH(builder->context, loop->operands, start);
    const Op *maximum = operand(body->last, 1 + carried)->op;
    Builder inside = *builder;
    stand_before(&inside, body->last);
    Value *next =
        build_binary(&inside, OP_MAXIMUM, add_argument(builder, body, old->type, &old->shape),
                     operand(maximum, operand(maximum, 0) == old));
    PUSH(builder->context, body->last->operands, next);
    return add_result(builder, loop, old->type, &old->shape);
}

void store_partials(Builder *builder, Op *loop, const Partials *partials, Value *part) {
    const Recurrence *recurrences = find_recurrences(builder->context, loop);
    for (int k = 0, count = loop->results.count; k < count; k++) {
        Recurrence each = recurrences[k];
        Value *result = loop->results.items[k];
        stand_before(builder, loop);
        if (each.leads_sums)
            result = carry_true_maximum(builder, loop, k);
        else if (each.kind != RECURRENCE_WINNER &&
                 (each.combiner == OP_ADD || each.combiner == OP_MULTIPLY))
            loop->operands.items[2 + k] =
                build_like(builder, result, combiner_identity(each.combiner, result->type));
        stand_before(builder, loop->parent->last);
        store_partial(builder, loop->parent->owner, partials, k, result, part);
    }
}

/* Leaves the builder in a loop over the parts, which carries `running`. Returns the counter. */
static Value *begin_parts(Builder *builder, Value *count, Values running) {
    Op *loop = build_op(builder, OP_FOR, 2, (Value *[]){build_integer(builder, 0), count});
    add_counter(builder, loop, "(parts)", 1, false, 0);
    builder->region = new_region(builder, loop);
    builder->before = NULL;
    Value *part = add_argument(builder, builder->region, TYPE_I64, NULL);
    for (Value **each = running.items; each < running.items + running.count; each++) {
        PUSH(builder->context, loop->operands, *each);
        *each = add_argument(builder, builder->region, (*each)->type, &(*each)->shape);
    }
    return part;
}

/* The values that the loop carries on become its results. */
static void end_parts(Builder *builder, Values next) {
    Op *loop = builder->region->owner;
    Op *yield = build_op(builder, OP_YIELD, 1, (Value *[]){build_constant(builder, TYPE_BOOL, 1)});
    for (Value **each = next.items; each < next.items + next.count; each++) {
        PUSH(builder->context, yield->operands, *each);
        *each = add_result(builder, loop, (*each)->type, &(*each)->shape);
    }
    builder->region = loop->parent;
    builder->before = loop->next;
    tile_folding_loop(*builder, loop);
}

static Values alone(Value **value) {
    return (Values){value, 1, 1};
}

/* Copies how a loop's body computes a value from those that the copier maps. */
static Value *copy_expression(Copier *copier, const Region *body, Value *value) {
    if (!defined_within(value, body) || mapped_value(copier, value) != value)
        return mapped_value(copier, value);
    for (int i = 0; i < value->op->operands.count; i++)
        copy_expression(copier, body, operand(value->op, i));
    return result_of(copy_op(copier, value->op));
}

/* A sum that goes with the maximum `own`, brought to the maximum `top`. */
static Value *rescale_sum(Builder *builder, const Op *loop, Recurrence recurrence, Value *sum,
                          Value *own, Value *top) {
    const Region *body = loop->regions[0];
    Value *lowest = build_lowest_finite(builder, top);
    Copier copier = {.builder = builder};
    map_value(&copier, operand(body->last, 1 + recurrence.leader),
              build_binary(builder, OP_MAXIMUM, top, lowest));
    map_value(&copier, body->arguments.items[1 + recurrence.leader],
              build_binary(builder, OP_MAXIMUM, own, lowest));
    return build_binary(builder, OP_MULTIPLY, sum,
                        copy_expression(&copier, body, recurrence.decay));
}

static Value *combine_rescaled(Builder *builder, const Op *loop, const Partials *partials,
                               int carried, Recurrence sum, Value *top, Value *count) {
    Value *running = operand(loop, 2 + carried);
    if (!is_number(running, 0))
        running = rescale_sum(builder, loop, sum, running, operand(loop, 2 + sum.leader), top);
    Value *part = begin_parts(builder, count, alone(&running));
    Value *own = load_partial(builder, loop, partials, sum.leader, part);
    Value *term = load_partial(builder, loop, partials, carried, part);
    running =
        build_binary(builder, OP_ADD, running, rescale_sum(builder, loop, sum, term, own, top));
    end_parts(builder, alone(&running));
    return running;
}

/* The winner is that of the first part to reach the extreme, if that beats where the loop starts.
 */
static Value *combine_winner(Builder *builder, const Op *loop, const Partials *partials,
                             int carried, int leader, Value *best, Value *count) {
    Value *first = build_broadcast(builder, count, &best->shape);
    Value *part = begin_parts(builder, count, alone(&first));
    Value *own = load_partial(builder, loop, partials, leader, part);
    Value *reaches = build_binary(builder, OP_OR, build_binary(builder, OP_EQUAL, own, best),
                                  build_binary(builder, OP_NOT_EQUAL, own, own));
    first = build_binary(builder, OP_MINIMUM, first, build_select(builder, reaches, part, count));
    end_parts(builder, alone(&first));
    Value *found = build_binary(
        builder, OP_AND, build_binary(builder, OP_NOT_EQUAL, best, operand(loop, 2 + leader)),
        build_binary(builder, OP_LESS, first, count));
    return build_select(builder, found, load_partial(builder, loop, partials, carried, first),
                        operand(loop, 2 + carried));
}

/* In one loop, so that their loads are under way together. The other values stay as they start. */
static Values combine_folds(Builder *builder, const Op *loop, const Partials *partials,
                            const Recurrence *recurrences, Value *count) {
    Values all = {0};
    for (int k = 0; k < loop->results.count; k++)
        PUSH(builder->context, all, operand(loop, 2 + k));
    Values folds = {0};
    for (int k = 0; k < all.count; k++)
        if (recurrences[k].kind == RECURRENCE_FOLD)
            PUSH(builder->context, folds, all.items[k]);
    if (!folds.count)
        return all;
    Value *part = begin_parts(builder, count, folds), **next = folds.items;
    for (int k = 0; k < all.count; k++) {
        if (recurrences[k].kind != RECURRENCE_FOLD)
            continue;
        *next = build_binary(builder, recurrences[k].combiner, *next,
                             load_partial(builder, loop, partials, k, part));
        next++;
    }
    end_parts(builder, folds);
    for (int k = 0, i = 0; k < all.count; k++)
        if (recurrences[k].kind == RECURRENCE_FOLD)
            all.items[k] = folds.items[i++];
    return all;
}

Values combine_partials(Builder *builder, const Op *loop, const Partials *partials, Value *count) {
    const Recurrence *recurrences = find_recurrences(builder->context, loop);
    Values combined = combine_folds(builder, loop, partials, recurrences, count);
    for (int k = 0; k < combined.count; k++) {
        Recurrence each = recurrences[k];
        Value *leader = combined.items[each.leader];
        if (each.kind == RECURRENCE_RESCALED)
            combined.items[k] = combine_rescaled(builder, loop, partials, k, each, leader, count);
        else if (each.kind == RECURRENCE_WINNER)
            combined.items[k] =
                combine_winner(builder, loop, partials, k, each.leader, leader, count);
    }
    return combined;
}
