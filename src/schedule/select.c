/* A sort of which only a few elements at one end are taken becomes a selection.
 *
 * The row is cut into groups of neighbours. Its k least elements lie in the k groups that have the
 * least minima, so one pass over the row and two short sorts find them: one of the minima, and one
 * of those groups' elements. Each of these may be a selection again. Groups and candidates stay in
 * the row's order, so ties go as in the stable sort. The greatest elements are found likewise. */
#include "schedule/select.h"

#include "analysis/analysis.h"
#include "base/integer.h"

enum {
    SHORTEST_ROW = 64,
    /* A sort up to this long is not worth the code, or on a GPU the barriers, of another level. */
    CPU_SHORT_SORT = 256,
    GPU_SHORT_SORT = 2048,
    NARROWEST_GROUP = 4,
    WIDEST_GROUP = 128,
    SEARCH_DEPTH = 3, /* of takes from takes */
};

/* The two short sorts have length / width and count * width elements. 0 if that saves too little.
 */
static int64_t group_width(int64_t length, int64_t count) {
    int64_t width = 1;
    while (width < WIDEST_GROUP && 2 * width * width * count <= length)
        width *= 2;
    return length >= SHORTEST_ROW && width >= NARROWEST_GROUP ? width : 0;
}

static Shape with_length(const Shape *shape, int axis, int64_t length) {
    Shape changed = *shape;
    changed.axes[axis] = (Axis){.length = length};
    return changed;
}

static Value *coordinates(Builder *builder, const Shape *shape, int axis) {
    return build_view(builder, build_iota(builder, shape->axes[axis]), shape,
                      (int[MAX_RANK]){axis});
}

static Value *with_integer(Builder *builder, Opcode code, Value *a, int64_t b) {
    return build_binary(builder, code, a, build_integer(builder, b));
}

Value *take_along(const Selection *selection, Value *tile, Value *places) {
    Builder *builder = selection->builder;
    const Shape *shape = &places->shape;
    int rank = tile->shape.rank, axis = selection->axis;
    Value *operands[1 + MAX_RANK] = {tile};
    for (int a = 0; a < rank; a++)
        operands[1 + a] =
            a == axis ? places : coordinates(builder, shape, a < axis ? a : a + shape->rank - rank);
    return build_value(builder, OP_TAKE, tile->type, shape, 1 + rank, operands);
}

/* Integers that order as the sort does: NaN last, and the zeros equal. */
static Value *build_keys(Builder *builder, Value *x) {
    if (!is_float(x->type))
        return x;
    ElementType type = integer_type(element_bytes(x->type), true);
    Value *highest = build_constant(builder, type, element_highest(type));
    Value *bits = build_value(builder, OP_BITCAST, type, &x->shape, 1, &x);
    Value *size = build_binary(builder, OP_AND, bits, highest);
    Value *negative = build_binary(builder, OP_LESS, bits, build_constant(builder, type, 0));
    Value *key = build_select(builder, negative, build_unary(builder, OP_NEGATE, size), size);
    return build_select(builder, build_binary(builder, OP_EQUAL, x, x), key, highest);
}

Value *padded_keys(const Selection *selection, Value *row, Value *places, bool padded) {
    Builder *builder = selection->builder;
    Value *keys = build_keys(builder, take_along(selection, row, places));
    if (!padded)
        return keys;
    Bits worst = selection->greatest ? element_lowest(keys->type) : element_highest(keys->type);
    int64_t length = row->shape.axes[selection->axis].length;
    Value *inside = selection->greatest
                        ? build_binary(builder, OP_LESS_EQUAL, build_integer(builder, 0), places)
                        : with_integer(builder, OP_LESS, places, length);
    return build_select(builder, inside, keys, build_constant(builder, keys->type, worst));
}

Value *build_sort(const Selection *selection, Opcode code, Value *row) {
    Value *sorted = build_value(selection->builder, code, code == OP_SORT ? row->type : TYPE_I64,
                                &row->shape, 1, &row);
    sorted->op->index = selection->axis;
    return sorted;
}

int64_t count_groups(const Selection *selection, int64_t length) {
    return divide_up(length, group_width(length, selection->count));
}

/* Where the first group starts: the row is padded to whole groups at the end that is not wanted. */
static int64_t first_place(const Selection *selection, int64_t length, int64_t width) {
    return selection->greatest ? length - round_up(length, width) : 0;
}

Value *best_of_groups(const Selection *selection, Value *row, Value *numbers) {
    Builder *builder = selection->builder;
    int axis = selection->axis;
    int64_t length = row->shape.axes[axis].length;
    int64_t width = group_width(length, selection->count),
            first = first_place(selection, length, width);
    Shape groups = row->shape;
    groups.axes[axis] = numbers->shape.axes[0];
    Shape cut = groups;
    for (int a = cut.rank++; a > axis; a--)
        cut.axes[a] = a == axis + 1 ? (Axis){.length = width} : cut.axes[a - 1];
    Value *starts =
        with_integer(builder, OP_MULTIPLY, build_view(builder, numbers, &cut, &axis), width);
    Value *places = build_binary(builder, OP_ADD, with_integer(builder, OP_ADD, starts, first),
                                 coordinates(builder, &cut, axis + 1));
    Value *keys = padded_keys(selection, row, places, length % width);
    return build_reduce(builder, selection->greatest ? OP_MAXIMUM : OP_MINIMUM, keys,
                        1U << (axis + 1), &groups);
}

/* The wanted end of arg_sort(row). */
static Value *build_selection(const Selection *selection, Value *row, Value *bests, bool inner) {
    Builder *builder = selection->builder;
    int axis = selection->axis;
    int64_t length = row->shape.axes[axis].length, count = selection->count;
    int64_t width = group_width(length, count);
    if (!width || (inner && length <= selection->short_sort)) {
        Shape wanted = with_length(&row->shape, axis, count);
        Value *ranks = with_integer(builder, OP_ADD, coordinates(builder, &wanted, axis),
                                    selection->greatest ? length - count : 0);
        return take_along(selection, build_sort(selection, OP_ARG_SORT, row), ranks);
    }
    int64_t first = first_place(selection, length, width);
    if (!bests)
        bests = best_of_groups(
            selection, row, build_iota(builder, (Axis){.length = count_groups(selection, length)}));
    Value *groups = build_selection(selection, bests, NULL, true);
    groups = build_sort(selection, OP_SORT, build_convert(builder, groups, TYPE_I32));

    Shape candidates = with_length(&row->shape, axis, count * width);
    Value *number = coordinates(builder, &candidates, axis);
    Value *group =
        take_along(selection, groups, with_integer(builder, OP_FLOOR_DIVIDE, number, width));
    Value *start =
        with_integer(builder, OP_MULTIPLY, build_convert(builder, group, TYPE_I64), width);
    Value *within =
        with_integer(builder, OP_ADD, with_integer(builder, OP_MODULO, number, width), first);
    Value *places = build_binary(builder, OP_ADD, start, within);
    Value *winners =
        build_selection(selection, padded_keys(selection, row, places, length % width), NULL, true);
    return take_along(selection, places, winners);
}

/* Bounds on the places along an axis at which a tile is read; all of them if that is not known. */
static Interval places_read(Analysis *analysis, const Value *tile, int axis, int depth) {
    const Uses *uses = uses_of(analysis, tile);
    int64_t last = tile->shape.axes[axis].length - 1;
    Interval all = {0, last}, read = {last, 0};
    for (int i = 0; i < uses->count; i++) {
        const Op *take = uses->items[i].op;
        if (take->code != OP_TAKE || uses->items[i].index != 0)
            return all;
        const Value *index = operand(take, 1 + axis);
        Interval range = range_of(analysis, index);
        int64_t slope;
        /* x[::-1] is read where its own readers say. */
        if (depth && same_shape(&index->shape, &tile->shape) && range.low == 0 &&
            range.high == last && varying_axes(analysis, index) == 1U << axis &&
            slope_along(analysis, index, axis, &slope) && slope == -1) {
            Interval mirrored = places_read(analysis, result_of(take), axis, depth - 1);
            range = (Interval){last - mirrored.high, last - mirrored.low};
        }
        read = (Interval){smaller(read.low, larger(range.low, 0)),
                          larger(read.high, smaller(range.high, last))};
    }
    return read;
}

bool find_selection(const Scheduler *scheduler, const Op *op, Selection *selection) {
    if (op->code != OP_SORT && op->code != OP_ARG_SORT)
        return false;
    const Value *row = operand(op, 0);
    int64_t length = row->shape.axes[op->index].length;
    /* Padding must not take the tile beyond the limit on its size. */
    if (length < SHORTEST_ROW || row->shape.rank == MAX_RANK || row->type == TYPE_BOOL ||
        is_narrow_float(row->type) || known_elements(&row->shape) > MAX_TILE_ELEMENTS / 2)
        return false;
    Analysis *analysis = analyse(scheduler->builder.context, scheduler->builder.function, NULL);
    Interval read = places_read(analysis, result_of(op), op->index, SEARCH_DEPTH);
    selection->axis = op->index;
    selection->greatest = length - read.low < read.high + 1;
    selection->count = selection->greatest ? length - read.low : read.high + 1;
    selection->short_sort = scheduler->target->gpu ? GPU_SHORT_SORT : CPU_SHORT_SORT;
    return group_width(length, selection->count) > 0;
}

void replace_sort(Op *sort, const Value *value) {
    Op *op = value->op;
    op->results = sort->results;
    result_of(op)->op = op;
    remove_op(sort);
}

void select_instead(const Selection *selection, Op *sort, Value *bests) {
    Builder *builder = selection->builder;
    Value *row = operand(sort, 0);
    stand_before(builder, sort);
    Value *selected = build_selection(selection, row, bests, false);
    if (sort->code == OP_SORT)
        selected = take_along(selection, row, selected);
    /* The sort becomes a take of the same shape, which is right wherever it is read. */
    int64_t skipped =
        selection->greatest ? row->shape.axes[sort->index].length - selection->count : 0;
    Value *ranks = coordinates(builder, &row->shape, sort->index);
    replace_sort(
        sort, take_along(selection, selected, with_integer(builder, OP_SUBTRACT, ranks, skipped)));
}

static bool offer(const Scheduler *scheduler, const Op *loop, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "selecting the elements that are taken from a sort"};
    offered[1] = (Alternative){.description = "sorting whole rows"};
    EACH_OP(op, loop->regions[0])
        if (find_selection(scheduler, op, &(Selection){0}))
            return true;
    return false;
}

static void apply(Scheduler *scheduler, Op *loop) {
    const Region *body = loop->regions[0];
    for (Op *op = body->first, *next; op; op = next) {
        next = walk_next(body, op);
        Selection selection = {.builder = &scheduler->builder};
        if (find_selection(scheduler, op, &selection))
            select_instead(&selection, op, NULL);
    }
}

const Rewrite select_from_sorts = {.name = "select", .offer = offer, .apply = apply};
