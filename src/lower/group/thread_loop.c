/* Visiting a thread's own elements of a shape, and tiles in registers. */
#include "lower/group/state.h"

Node *put_digits(Group *group, const Digits *digits, int axis, Node *index) {
    Writer *writer = group->writer;
    Node *value = put_i32(group, 0);
    for (int i = 0, run; i < digits->count; i += run) {
        Digit first = digits->at[i];
        run = 1;
        if (first.axis != axis)
            continue;
        while (i + run < digits->count && digits->at[i + run].axis == axis &&
               digits->at[i + run].bit == first.bit + run)
            run++;
        Node *field = put_with(writer, LOOP_AND, put_with(writer, LOOP_SHIFT_RIGHT, index, i),
                               (1 << run) - 1);
        value =
            put_binary(writer, LOOP_OR, value, put_with(writer, LOOP_SHIFT_LEFT, field, first.bit));
    }
    return value;
}

Node *split_coordinate(Group *group, Node *coordinate, int64_t *offset) {
    if (known_integer(coordinate, offset))
        return put_i32(group, 0);
    if (coordinate->code == LOOP_ADD && known_integer(coordinate->operands[1], offset))
        return coordinate->operands[0];
    *offset = 0;
    return coordinate;
}

Node *length_of(Group *group, Axis axis) {
    return put_convert(group->writer, axis_length(group->lowering, axis), TYPE_I32);
}

Cursor make_cursor(Group *group, const Shape *shape, const Extents *extents,
                   const ThreadLayout *layout) {
    Cursor cursor = {group, shape, extents, layout, .lanes = 1};
    cursor.lanes = layout_vector(layout, &cursor.lane_axis);
    for (int axis = 0; axis < shape->rank; axis++)
        cursor.bases[axis] = put_digits(group, &layout->threads, axis, group->thread);
    return cursor;
}

Cursor cursor_of(Group *group, const ThreadLoop *thread_loop) {
    return make_cursor(group, &thread_loop->shape, &thread_loop->extents, &thread_loop->layout);
}

int begin_blocks(Cursor *cursor, uint32_t axes) {
    Group *group = cursor->group;
    int count = 0;
    for (int axis = 0; axis < cursor->shape->rank; axis++) {
        int64_t block = block_length(cursor->layout, axis), extent = cursor->extents->at[axis];
        if (!(axes >> axis & 1) || block >= extent)
            continue;
        Node *stop =
            cursor->padding ? put_i32(group, extent) : length_of(group, cursor->shape->axes[axis]);
        Node *start = begin_for(group->writer, put_i32(group, 0), stop, put_i32(group, block));
        start->count = 1;
        cursor->bases[axis] = put_binary(group->writer, LOOP_ADD, cursor->bases[axis], start);
        count++;
    }
    return count;
}

void end_blocks(Group *group, int count) {
    for (int i = 0; i < count; i++)
        end_block(group->writer);
}

Offsets offsets_of(const ThreadLayout *layout, int index) {
    Offsets offsets = {0};
    for (int i = 0; i < layout->registers.count; i++)
        offsets.at[layout->registers.at[i].axis] |= (int64_t)(index >> i & 1)
                                                    << layout->registers.at[i].bit;
    return offsets;
}

static Lanes coordinate_at(const Cursor *cursor, Offsets offsets, int axis) {
    return (Lanes){put_with(cursor->group->writer, LOOP_ADD, cursor->bases[axis], offsets.at[axis]),
                   cursor->lanes > 1 && axis == cursor->lane_axis};
}

/* NULL if the layout never reaches the limit. `least` is a lower bound on it. */
static Node *below(const Cursor *cursor, Offsets offsets, int axis, Node *limit, int64_t least) {
    Lanes coordinate = coordinate_at(cursor, offsets, axis);
    int64_t block = block_length(cursor->layout, axis);
    int64_t highest = offsets.at[axis] + digits_value(&cursor->layout->threads, axis, -1) +
                      coordinate.step * (cursor->lanes - 1);
    if (block < cursor->extents->at[axis])
        highest += round_up(cursor->extents->at[axis], block) - block;
    bool known = known_integer(limit, &least);
    if (highest < least)
        return NULL;
    if (known && least % cursor->lanes == 0)
        coordinate.step = 0;
    Writer *writer = cursor->group->writer;
    if (cursor->from_end && cursor->lanes == 1)
        return put_binary(writer, LOOP_LESS, put_i32(cursor->group, offsets.at[axis]),
                          put_binary(writer, LOOP_SUBTRACT, limit, cursor->bases[axis]));
    return lanes_below(cursor->group->lowering, coordinate, limit, cursor->lanes);
}

Node *inside_shape(const Cursor *cursor, Offsets offsets, uint32_t axes) {
    Node *mask = NULL;
    for (int axis = 0; axis < cursor->shape->rank; axis++)
        if (axes >> axis & 1)
            mask = put_both(cursor->group->writer, mask,
                            below(cursor, offsets, axis,
                                  length_of(cursor->group, cursor->shape->axes[axis]), 1));
    return mask;
}

Node *inside_extents(const Cursor *cursor, Offsets offsets) {
    Node *mask = NULL;
    for (int axis = 0; axis < cursor->shape->rank; axis++)
        mask = put_both(
            cursor->group->writer, mask,
            below(cursor, offsets, axis, put_i32(cursor->group, cursor->extents->at[axis]), 0));
    return mask;
}

Point point_at(const Cursor *cursor, Offsets offsets) {
    Point point = {.lanes = cursor->lanes, .regular = true};
    for (int axis = 0; axis < cursor->shape->rank; axis++)
        point.at[axis] = coordinate_at(cursor, offsets, axis);
    point.mask = inside_shape(cursor, offsets, UINT32_MAX);
    return point;
}

Node *is_owner(const Cursor *cursor) {
    Writer *writer = cursor->group->writer;
    uint32_t copies = copying_threads(cursor->layout);
    if (!copies)
        return NULL;
    return put_with(writer, LOOP_EQUAL, put_with(writer, LOOP_AND, cursor->group->thread, copies),
                    0);
}

Node **evaluate_block(const Cursor *cursor, const Value *value, bool afresh) {
    Group *group = cursor->group;
    Lowering *lowering = group->lowering;
    Node **values = NEW_ARRAY(group->context, Node *, register_count(cursor->layout));
    EACH_POINT(index, cursor) {
        Point point = point_at(cursor, offsets_of(cursor->layout, index));
        Lanes element = !afresh ? lower_element(lowering, value, &point)
                        : defined_by(value, OP_LOAD)
                            ? uniform(load_tensor(group, value->op, &point))
                            : compute_element(lowering, value, &point);
        Node *node = settle(lowering, element, cursor->lanes);
        for (int lane = 0; lane < cursor->lanes; lane++)
            values[index + lane] = put_extract(group->writer, node, lane);
    }
    return values;
}

/* The vector of which the scalars are all the lanes, in order, or NULL. */
static Node *whole_vector(Node *const *scalars, int lanes) {
    for (int lane = 0; lane < lanes; lane++)
        if (scalars[lane]->code != LOOP_EXTRACT || scalars[lane]->count != lane ||
            scalars[lane]->operands[0] != scalars[0]->operands[0])
            return NULL;
    return scalars[0]->operands[0]->kind.lanes == lanes ? scalars[0]->operands[0] : NULL;
}

Node *join_lanes(Group *group, Node *const *scalars, int lanes, ElementType type) {
    Node *operands[MAX_LANES + 1] = {0};
    REQUIRE(group->writer->context, lanes > 0);
    for (int lane = 0; lane < lanes; lane++) {
        Node *scalar = scalars[lane];
        operands[lane] = !scalar ? put_constant(group->writer, scalar_kind(type), 0)
                         : scalar->code == LOOP_VARIABLE ? put_get(group->writer, scalar)
                                                         : scalar;
    }
    Node *whole = lanes == 1 ? operands[0] : whole_vector(operands, lanes);
    return whole ? whole
                 : put_operands(group->writer, LOOP_VECTOR, vector_kind(type, lanes), operands);
}

void write_block(const Cursor *cursor, const GroupBuffer *buffer, Node *const *values) {
    EACH_POINT(index, cursor) {
        Point point = point_at(cursor, offsets_of(cursor->layout, index));
        point.mask = put_both(cursor->group->writer, point.mask, is_owner(cursor));
        write_buffer(cursor->group, buffer, &point,
                     join_lanes(cursor->group, values + index, cursor->lanes, buffer->type));
    }
}

void define_block(const Cursor *cursor, const Value *result, Node **values) {
    Group *group = cursor->group;
    const Tile *tile = group->plan->tiles[result->id];
    if (!tile) {
        group->lowering->scalars[result->id] = join_lanes(group, values, 1, result->type);
        return;
    }
    if (tile->in_registers)
        group->registers[result->id] = values;
    if (tile->buffer)
        write_block(cursor, tile->buffer, values);
}

void fill_buffer(Group *group, const ThreadLoop *thread_loop, const Value *value,
                 GroupBuffer *buffer) {
    Cursor cursor = cursor_of(group, thread_loop);
    int loops = begin_blocks(&cursor, UINT32_MAX);
    write_block(&cursor, buffer, evaluate_block(&cursor, value, false));
    end_blocks(group, loops);
}

static bool find_offsets(Group *group, const Tile *tile, const Point *point, Offsets *offsets) {
    for (int axis = 0; axis < tile->extents.rank; axis++)
        if (split_coordinate(group, point->at[axis].node, &offsets->at[axis]) !=
            put_digits(group, &tile->layout.threads, axis, group->thread))
            return false;
    return true;
}

Node *read_tile(Group *group, const Tile *tile, const Point *point) {
    Offsets offsets;
    if (!tile->in_registers || !point->regular || !find_offsets(group, tile, point, &offsets)) {
        REQUIRE(group->context, tile->buffer);
        return read_buffer(group, tile->buffer, point);
    }
    int rank = tile->extents.rank, lanes = 1;
    for (int axis = 0; axis < rank; axis++)
        lanes = point->at[axis].step ? point->lanes : lanes;
    Node *scalars[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++) {
        int index = register_at(&tile->layout, rank, offsets.at);
        scalars[lane] = index < 0 ? NULL : group->registers[tile->value->id][index];
        for (int axis = 0; axis < rank; axis++)
            offsets.at[axis] += point->at[axis].step;
    }
    return join_lanes(group, scalars, lanes, tile->value->type);
}
