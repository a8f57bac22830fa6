/* The value of a tile at one point, for every tile that can be computed where it is read. */
#include "lower/core.h"

#include "lower/patterns.h"
#include "plan/storage.h"

static ElementType coordinate_type(const Lowering *lowering) {
    return lowering->narrow ? TYPE_I32 : TYPE_I64;
}

static Lanes origin(Lowering *lowering) {
    return uniform(put_integer(lowering->writer, coordinate_type(lowering), 0));
}

bool fits_i32(Lowering *lowering, const Value *value) {
    if (value->type != TYPE_I64)
        return false;
    Interval range = range_of(lowering->plan->analysis, value);
    return range.low >= INT32_MIN && range.high <= INT32_MAX;
}

/* The type in which an operation on i64 can be done, given the ranges of its operands. */
static ElementType working_type(Lowering *lowering, const Op *op) {
    Opcode code = op->code;
    bool divides = code == OP_FLOOR_DIVIDE || code == OP_MODULO || code == OP_CEIL_DIVIDE;
    bool converts = code == OP_CONVERT && is_float(result_of(op)->type);
    if (!divides && !converts && !opcode_has(code, COMPARES) && code != OP_MINIMUM &&
        code != OP_MAXIMUM)
        return TYPE_I64;
    bool narrow = true, natural = divides;
    for (int i = 0; i < op->operands.count; i++) {
        narrow = narrow && fits_i32(lowering, operand(op, i));
        natural = natural && range_of(lowering->plan->analysis, operand(op, i)).low >= 0;
    }
    /* The least i32 over -1 would wrap. */
    bool fits = !divides ||
                (lowering->on_gpu && range_of(lowering->plan->analysis, operand(op, 1)).low >= 0);
    return natural ? (narrow ? TYPE_U32 : TYPE_U64) : narrow && fits ? TYPE_I32 : TYPE_I64;
}

static Lanes compute_elementwise(Lowering *lowering, const Op *op, const Point *point) {
    Writer *writer = lowering->writer;
    ElementType type = result_of(op)->type;
    Node *gate = lower_gate(lowering, op, point);
    if (gate)
        return uniform(gate);
    Lanes in[3] = {0};
    for (int i = 0; i < op->operands.count; i++)
        in[i] = lower_element(lowering, operand(op, i), point);
    if (type == TYPE_I64 && op->code == OP_NEGATE)
        return scale_lanes(lowering, in[0], -1, point->lanes);
    if (type == TYPE_I64 && (op->code == OP_ADD || op->code == OP_SUBTRACT))
        return combine_lanes(lowering, op->code == OP_ADD ? LOOP_ADD : LOOP_SUBTRACT, in[0], in[1],
                             point->lanes);
    if (type == TYPE_I64 && op->code == OP_MULTIPLY)
        return combine_lanes(lowering, LOOP_MULTIPLY, in[0], in[1], point->lanes);

    ElementType working = operand(op, 0)->type == TYPE_I64 ? working_type(lowering, op) : TYPE_I64;
    Node *operands[3] = {0};
    for (int i = 0; i < op->operands.count; i++) {
        if (working == TYPE_I32 || working == TYPE_U32)
            in[i] = convert_lanes(lowering, in[i], TYPE_I32);
        operands[i] = settle(lowering, in[i], point->lanes);
        if (working != TYPE_I64)
            operands[i] = put_convert(writer, operands[i], working);
    }
    Node *node = lower_arithmetic(lowering, op->code, type == TYPE_I64 ? working : type, operands);
    return uniform(type == TYPE_I64 ? put_convert(writer, node, type) : node);
}

static Point point_behind_view(Lowering *lowering, const Op *op, const Point *point) {
    Point behind = *point;
    for (int a = 0; a < operand(op, 0)->shape.rank; a++)
        behind.at[a] = op->axes[a] < 0 ? origin(lowering) : point->at[op->axes[a]];
    return behind;
}

/* The row-major place of a point among the known axes from `first` to before `end`. */
static Lanes flatten(Lowering *lowering, const Shape *shape, const Point *point, int first,
                     int end) {
    Lanes flat = origin(lowering);
    for (int a = first; a < end; a++) {
        flat = scale_lanes(lowering, flat, shape->axes[a].length, point->lanes);
        flat = combine_lanes(lowering, LOOP_ADD, flat, point->at[a], point->lanes);
    }
    return flat;
}

/* The inverse. With `whole_steps` the lanes start at a multiple of their number. */
static void unflatten(Lowering *lowering, const Shape *shape, Lanes flat, bool whole_steps,
                      Point *point, int first, int end) {
    Writer *writer = lowering->writer;
    ElementType type = coordinate_type(lowering), natural = lowering->narrow ? TYPE_U32 : TYPE_U64;
    for (int a = end - 1; a > first; a--) {
        int64_t length = shape->axes[a].length;
        if (length == 1) {
            point->at[a] = origin(lowering);
            continue;
        }
        if (flat.step != 1 || !whole_steps || length % point->lanes)
            flat = uniform(settle(lowering, flat, point->lanes));
        Node *place = put_convert(writer, flat.node, natural);
        point->at[a].node =
            put_convert(writer, put_with(writer, LOOP_REMAINDER, place, length), type);
        point->at[a].step = flat.step;
        flat = uniform(put_convert(writer, put_with(writer, LOOP_DIVIDE, place, length), type));
    }
    if (first < end)
        point->at[first] = flat;
}

static bool is_known_axis(const Shape *shape, int axis) {
    return axis < shape->rank && !shape->axes[axis].span;
}

/* Matches the shortest runs of axes that hold as many elements, so that an axis which the reshape
 * leaves alone keeps its coordinate. */
static Point point_behind_reshape(Lowering *lowering, const Op *op, const Point *point) {
    const Shape *from = &operand(op, 0)->shape, *to = &result_of(op)->shape;
    Point behind = {.lanes = point->lanes, .mask = point->mask};
    for (int a = 0, b = 0; a < from->rank;) {
        if (from->axes[a].length == 1) {
            behind.at[a++] = origin(lowering);
        } else if (to->axes[b].length == 1) {
            b++;
        } else if (from->axes[a].span) {
            behind.at[a++] = point->at[b++];
        } else {
            int first_from = a, first_to = b;
            int64_t have = from->axes[a++].length, want = to->axes[b++].length;
            while (have != want) {
                REQUIRE(lowering->context,
                        have < want ? is_known_axis(from, a) : is_known_axis(to, b));
                if (have < want)
                    have *= from->axes[a++].length;
                else
                    want *= to->axes[b++].length;
            }
            bool whole_steps =
                point->regular && (b - first_to == 1 || to->axes[b - 1].length % point->lanes == 0);
            unflatten(lowering, from, flatten(lowering, to, point, first_to, b), whole_steps,
                      &behind, first_from, a);
        }
    }
    return behind;
}

/* A reshape that merges a tiny last axis into the one before, as after `stack`, takes each of its
 * few positions with consecutive lanes, and then interleaves them. */
static Lanes compute_interleaved(Lowering *lowering, const Op *op, const Point *point, int ways) {
    Writer *writer = lowering->writer;
    int last = result_of(op)->shape.rank - 1, each = point->lanes / ways, picks[MAX_LANES];
    Point first = *point;
    first.lanes = 1;
    first.at[last].step = 0;
    Point behind = point_behind_reshape(lowering, op, &first);
    int rank = operand(op, 0)->shape.rank;
    for (int lane = 0; lane < each; lane++)
        picks[lane] = lane * ways;
    behind.lanes = each;
    behind.at[rank - 2].step = 1;
    if (point->mask && point->mask->kind.lanes > 1)
        behind.mask = put_shuffle(writer, point->mask, point->mask, each, picks);
    Node *parts[MOST_INTERLEAVED] = {0};
    for (int way = 0; way < ways; way++) {
        behind.at[rank - 1] = shift_lanes(lowering, origin(lowering), way);
        parts[way] = spread(lowering, lower_element(lowering, operand(op, 0), &behind), each);
    }
    for (int half = ways / 2; half; half /= 2, each *= 2) {
        for (int lane = 0; lane < 2 * each; lane++)
            picks[lane] = lane % 2 * each + lane / 2;
        for (int way = 0; way < half; way++)
            parts[way] = put_shuffle(writer, parts[way], parts[way + half], 2 * each, picks);
    }
    return uniform(parts[0]);
}

static Lanes compute_reshape(Lowering *lowering, const Op *op, const Point *point) {
    int ways = interleaved_ways(op), last = result_of(op)->shape.rank - 1;
    if (ways && point->regular && point->at[last].step && point->lanes >= 2 * ways)
        return compute_interleaved(lowering, op, point, ways);
    Point behind = point_behind_reshape(lowering, op, point);
    return lower_element(lowering, operand(op, 0), &behind);
}

static Lanes zero_of(Lowering *lowering, ElementType type) {
    return uniform(put_constant(lowering->writer, scalar_kind(type), 0));
}

static Lanes select_among_parts(Lowering *lowering, const Op *op, const Point *point) {
    Writer *writer = lowering->writer;
    Lanes result = {0};
    int64_t start = 0;
    for (int i = 0; i < op->operands.count; i++) {
        int64_t length = operand(op, i)->shape.axes[op->index].length;
        Point part = *point;
        part.at[op->index] = shift_lanes(lowering, point->at[op->index], -start);
        start += length;
        Node *inside =
            lanes_below(lowering, part.at[op->index], put_i64(writer, length), part.lanes);
        inside = lowering->on_gpu ? inside : simplest_mask(writer, inside);
        if (!length || is_false(inside))
            continue;
        /* A part of a stack has just one place, so it needs no mask, and parts can share loads. */
        if (length == 1 && (!lowering->on_gpu || op->operands.count == 2)) {
            part.at[op->index] = origin(lowering);
        } else {
            part.regular = point->regular && inside->code == LOOP_CONSTANT &&
                           !varies_by_lane(point->at[op->index]);
            part.mask = put_both(writer, point->mask, inside);
        }
        Lanes value = lower_element(lowering, operand(op, i), &part);
        result = !result.node
                     ? value
                     : uniform(put_select(writer, inside, settle(lowering, value, part.lanes),
                                          settle(lowering, result, part.lanes)));
    }
    return result.node ? result : zero_of(lowering, result_of(op)->type);
}

/* Nearly all vectors along a few long parts lie in just one, which a CPU finds by a branch. */
static bool branches_to_parts(const Lowering *lowering, const Op *op, const Point *point) {
    enum { MOST_PARTS = 8, LEAST_VECTORS = 4 };
    Lanes at = point->at[op->index];
    return !lowering->on_gpu && point->regular && at.step == 1 && at.node->code != LOOP_CONSTANT &&
           op->operands.count <= MOST_PARTS &&
           result_of(op)->shape.axes[op->index].length >=
               (int64_t)LEAST_VECTORS * op->operands.count * point->lanes;
}

static Lanes compute_concatenate(Lowering *lowering, const Op *op, const Point *point) {
    if (!branches_to_parts(lowering, op, point))
        return select_among_parts(lowering, op, point);
    Writer *writer = lowering->writer;
    int lanes = point->lanes, branches = 0;
    Node *result = declare_variable(writer, vector_kind(result_of(op)->type, lanes));
    int64_t start = 0;
    bool straddles = false;
    for (int i = 0; i < op->operands.count; i++) {
        int64_t length = operand(op, i)->shape.axes[op->index].length;
        Point part = *point;
        part.at[op->index] = shift_lanes(lowering, point->at[op->index], -start);
        part.regular = start % lanes == 0;
        start += length;
        straddles |= length % lanes != 0;
        if (length < lanes)
            continue;
        begin_if(writer, lanes_below(lowering, uniform(part.at[op->index].node),
                                     put_i64(writer, length - lanes + 1), 1));
        put_set(writer, result,
                spread(lowering, lower_element(lowering, operand(op, i), &part), lanes));
        begin_else(writer);
        branches++;
    }
    Lanes rest = straddles ? select_among_parts(lowering, op, point)
                           : zero_of(lowering, result_of(op)->type);
    put_set(writer, result, spread(lowering, rest, lanes));
    while (branches--)
        end_block(writer);
    return uniform(put_get(writer, result));
}

Point indexed_point(Lowering *lowering, const Op *op, const Point *point, Node **inside) {
    Writer *writer = lowering->writer;
    const Shape *shape = &operand(op, 0)->shape;
    Point there = {.lanes = point->lanes};
    *inside = NULL;
    for (int a = 0; a < shape->rank; a++) {
        Lanes index = lower_element(lowering, index_operand(op, a), point);
        *inside = put_both(writer, *inside,
                           index_inside(lowering, op, a, index,
                                        axis_length(lowering, shape->axes[a]), point->lanes));
        there.at[a] = convert_lanes(lowering, index, coordinate_type(lowering));
    }
    there.mask = put_both(writer, point->mask, *inside);
    return there;
}

static Lanes take_lanes(Lowering *lowering, const Op *op, const Point *point) {
    Node *inside;
    Point there = indexed_point(lowering, op, point, &inside);
    Lanes zero = zero_of(lowering, result_of(op)->type);
    if (is_false(inside))
        return zero;
    Lanes value = lower_element(lowering, operand(op, 0), &there);
    if (!inside)
        return value;
    return uniform(
        put_select(lowering->writer, inside, settle(lowering, value, point->lanes), zero.node));
}

/* Of an index such as `where(i < 3, i + n, i)`, as a roll has: the select, if its condition changes
 * at most once along the axis, and both of its choices count up by one. Otherwise NULL. */
static const Op *wrapping_select(Lowering *lowering, const Value *index, int axis) {
    Analysis *analysis = lowering->plan->analysis;
    int axes[MAX_RANK];
    const Op *select = behind_views(index, axes)->op;
    if (is_scalar(index) || axes[axis] == NO_AXIS || !select || select->code != OP_SELECT ||
        !defined_by(operand(select, 0), OP_LESS))
        return NULL;
    const Op *test = operand(select, 0)->op;
    const Value *parts[] = {operand(test, 1), operand(test, 0), operand(select, 1),
                            operand(select, 2)};
    for (int i = 0; i < COUNT_OF(parts); i++) {
        int64_t slope;
        if (!fits_i32(lowering, parts[i]) || !slope_along(analysis, parts[i], axes[axis], &slope) ||
            slope != (i > 0))
            return NULL;
    }
    return select;
}

/* On a CPU, the vectors that do not hold the place where an index wraps are plain ones. */
static Lanes compute_take(Lowering *lowering, const Op *op, const Point *point) {
    Writer *writer = lowering->writer;
    int axis = result_of(op)->shape.rank - 1;
    const Value *index = operand(op, op->operands.count - 1);
    if (lowering->on_gpu || axis < 0 || !point->regular || point->mask ||
        point->at[axis].step != 1 || point->at[axis].node->code == LOOP_CONSTANT ||
        !wrapping_select(lowering, index, axis))
        return take_lanes(lowering, op, point);
    Node *ends[2];
    for (int i = 0; i < 2; i++) {
        Point end = *point;
        end.lanes = 1;
        end.at[axis] =
            uniform(shift_lanes(lowering, point->at[axis], i ? point->lanes - 1 : 0).node);
        ends[i] = lower_element(lowering, index, &end).node;
    }
    Node *result = declare_variable(writer, vector_kind(result_of(op)->type, point->lanes));
    begin_if(writer,
             put_with(writer, LOOP_EQUAL, put_binary(writer, LOOP_SUBTRACT, ends[1], ends[0]),
                      point->lanes - 1));
    remember_element(lowering, index, point, (Lanes){ends[0], 1});
    put_set(writer, result, spread(lowering, take_lanes(lowering, op, point), point->lanes));
    forget_elements(lowering);
    begin_else(writer);
    put_set(writer, result, spread(lowering, take_lanes(lowering, op, point), point->lanes));
    end_block(writer);
    return uniform(put_get(writer, result));
}

static Lanes compute_array(Lowering *lowering, const Op *op, const Point *point) {
    const Value *value = result_of(op);
    int64_t count = known_elements(&value->shape), place;
    Address address = {.offset = flatten(lowering, &value->shape, point, 0, value->shape.rank),
                       .mask = point->mask};
    if (!address.offset.step && known_integer(address.offset.node, &place))
        return uniform(put_constant(lowering->writer, scalar_kind(value->type),
                                    place >= 0 && place < count ? op->data[place] : 0));
    address.base = put_node(lowering->writer,
                            (Node){.code = LOOP_TABLE,
                                   .kind = pointer_kind(memory_type(value->type), SPACE_CONSTANT),
                                   .count = count,
                                   .data = op->data});
    return uniform(load_at(lowering, &address, value->type, point->lanes));
}

Lanes compute_element(Lowering *lowering, const Value *value, const Point *point) {
    const Op *op = value->op;
    Opcode code = op->code;
    if (opcode_has(code, ELEMENTWISE))
        return compute_elementwise(lowering, op, point);
    if (code == OP_CONSTANT)
        return uniform(put_constant(lowering->writer, scalar_kind(value->type), op->bits));
    if (code == OP_DIMENSION || code == OP_SCALAR || code == OP_EXTENT)
        return uniform(lower_argument(lowering, op));
    if (code == OP_LENGTH)
        return uniform(axis_length(lowering, (Axis){op->span, 0}));
    if (code == OP_IOTA)
        return convert_lanes(lowering, point->at[0], TYPE_I64);
    if (code == OP_VIEW) {
        Point behind = point_behind_view(lowering, op, point);
        return lower_element(lowering, operand(op, 0), &behind);
    }
    if (code == OP_RESHAPE)
        return compute_reshape(lowering, op, point);
    if (code == OP_CONCATENATE)
        return compute_concatenate(lowering, op, point);
    if (code == OP_TAKE)
        return compute_take(lowering, op, point);
    if (code == OP_ARRAY)
        return compute_array(lowering, op, point);
    REQUIRE(lowering->context, code == OP_LOAD);
    Address address = lower_address(lowering, op, point);
    return uniform(load_at(lowering, &address, value->type, point->lanes));
}

typedef struct {
    int64_t words[5 + 2 * MAX_RANK];
    size_t bytes;
} Key;

static Key key_of(const Lowering *lowering, const Value *value, const Point *point) {
    Key key = {{lowering->epoch, value->id, point->lanes, point->regular,
                point->mask ? point->mask->id : -1},
               0};
    int count = 5;
    for (int a = 0; a < value->shape.rank; a++) {
        key.words[count++] = point->at[a].node->id;
        key.words[count++] = point->at[a].step;
    }
    key.bytes = (size_t)count * sizeof(int64_t);
    return key;
}

void remember_element(Lowering *lowering, const Value *value, const Point *point, Lanes element) {
    Key key = key_of(lowering, value, point);
    table_put(lowering->context, &lowering->elements, key.words, key.bytes,
              duplicate(lowering->context, &element, 1, sizeof element));
}

Lanes lower_element(Lowering *lowering, const Value *value, const Point *point) {
    if (is_scalar(value))
        return uniform(scalar_of(lowering, value));
    if (!known_elements(&value->shape))
        return zero_of(lowering, value->type);
    Key key = key_of(lowering, value, point);
    const Lanes *known = table_get(&lowering->elements, key.words, key.bytes);
    if (known && is_visible(lowering->writer, known->node))
        return *known;
    const Mapper *mapper = lowering->mapper;
    Lanes element = mapper->is_stored(lowering, value) ? mapper->read(lowering, value, point)
                                                       : compute_element(lowering, value, point);
    remember_element(lowering, value, point, element);
    return element;
}

void forget_elements(Lowering *lowering) {
    lowering->epoch++;
}
