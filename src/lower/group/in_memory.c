/* Scans, sorts and puts: the operations that work on a tile where it lies in memory. */
#include "lower/group/state.h"

/* One of the pieces of work into which each line along an axis is cut. */
typedef struct {
    Group *group;
    Point point; /* on the line */
    int axis;
    Node *piece, *length;
} Line;

/* Opens two blocks, in which the threads share out `pieces` for each line of the result. */
static Line begin_lines(Group *group, const Op *op, int64_t pieces) {
    Writer *writer = group->writer;
    const Shape *shape = &result_of(op)->shape;
    const Extents *extents = &group->plan->tiles[result_of(op)->id]->extents;
    int64_t count = pieces;
    for (int axis = 0; axis < shape->rank; axis++)
        count *= axis == op->index ? 1 : extents->at[axis];
    Node *rest = begin_for(writer, group->thread, put_i32(group, count),
                           put_i32(group, group->plan->threads));
    Line line = {group,
                 {.lanes = 1},
                 op->index,
                 put_with(writer, LOOP_REMAINDER, rest, pieces),
                 length_of(group, shape->axes[op->index])};
    rest = put_with(writer, LOOP_DIVIDE, rest, pieces);
    Node *inside = NULL;
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        if (axis == op->index)
            continue;
        int64_t extent = larger(1, extents->at[axis]);
        line.point.at[axis] = uniform(put_with(writer, LOOP_REMAINDER, rest, extent));
        rest = put_with(writer, LOOP_DIVIDE, rest, extent);
        inside = put_both(writer, inside,
                          put_binary(writer, LOOP_LESS, line.point.at[axis].node,
                                     length_of(group, shape->axes[axis])));
    }
    begin_if(writer, inside ? inside : put_bool(writer, true));
    return line;
}

static void end_lines(Group *group) {
    end_blocks(group, 2);
    put_barrier(group, true);
}

static Node *read_line(Line line, const GroupBuffer *buffer, Node *place) {
    line.point.at[line.axis] = uniform(place);
    return read_buffer(line.group, buffer, &line.point);
}

static void write_line(Line line, const GroupBuffer *buffer, Node *place, Node *value) {
    line.point.at[line.axis] = uniform(place);
    write_buffer(line.group, buffer, &line.point, value);
}

static GroupBuffer *result_buffer(const Group *group, const Op *op, int index) {
    return group->plan->tiles[op->results.items[index]->id]->buffer;
}

/* Replaces the elements at `right` by their combination with those at `left`. */
static void scan_step(Line line, const Op *op, Node *left, Node *right) {
    int count = op->results.count;
    Node **arguments = NEW_ARRAY(line.group->context, Node *, 3 * count),
         **results = arguments + 2 * count;
    for (int i = 0; i < count; i++) {
        arguments[i] = read_line(line, result_buffer(line.group, op, i), left);
        arguments[count + i] = read_line(line, result_buffer(line.group, op, i), right);
    }
    lower_scalar_region(line.group->lowering, op->regions[0], NULL, arguments, results);
    for (int i = 0; i < count; i++)
        write_line(line, result_buffer(line.group, op, i), right, results[i]);
}

/* Opens a loop over each of the `count` places from `first` that the line has. */
static Node *begin_run(Line line, Node *first, int64_t count) {
    Writer *writer = line.group->writer;
    Node *end =
        put_binary(writer, LOOP_MINIMUM, put_with(writer, LOOP_ADD, first, count), line.length);
    return begin_for(writer, first, end, put_i32(line.group, 1));
}

/* Each chunk is scanned by itself, then the chunks' last elements, then the rest catch up. */
void lower_scan(Group *group, const Op *op) {
    Writer *writer = group->writer;
    const GroupStep *step = step_for(group, op);
    for (int i = 0; i < op->results.count; i++)
        fill_buffer(group, step->thread_loop, operand(op, i), result_buffer(group, op, i));
    put_barrier(group, true);
    int64_t chunk = step->chunk,
            chunks = larger(1, divide_up(step->thread_loop->extents.at[op->index], chunk));

    Line line = begin_lines(group, op, chunks);
    Node *start = put_with(writer, LOOP_MULTIPLY, line.piece, chunk);
    Node *place = begin_run(line, put_with(writer, LOOP_ADD, start, 1), chunk - 1);
    scan_step(line, op, put_with(writer, LOOP_ADD, place, -1), place);
    end_block(writer);
    end_lines(group);
    if (chunks == 1)
        return;

    line = begin_lines(group, op, 1);
    place = begin_for(writer, put_i32(group, 2 * chunk - 1), line.length, put_i32(group, chunk));
    scan_step(line, op, put_with(writer, LOOP_ADD, place, -chunk), place);
    end_block(writer);
    end_lines(group);

    line = begin_lines(group, op, chunks - 1);
    start = put_with(writer, LOOP_MULTIPLY, put_with(writer, LOOP_ADD, line.piece, 1), chunk);
    scan_step(line, op, put_with(writer, LOOP_ADD, start, -1), begin_run(line, start, chunk - 1));
    end_block(writer);
    end_lines(group);
}

static void order_pair(Line line, const GroupBuffer *keys, const GroupBuffer *places, Node *low,
                       Node *high) {
    Lowering *lowering = line.group->lowering;
    Writer *writer = lowering->writer;
    begin_if(writer, put_binary(writer, LOOP_LESS, high, line.length));
    Node *low_key = read_line(line, keys, low), *high_key = read_line(line, keys, high);
    Node *low_place = read_line(line, places, low), *high_place = read_line(line, places, high);
    Node *came_first = put_binary(writer, LOOP_LESS, high_place, low_place);
    Node *not_after = put_not(writer, lower_sorts_before(lowering, low_key, high_key));
    begin_if(writer, put_select(writer, came_first, not_after,
                                lower_sorts_before(lowering, high_key, low_key)));
    write_line(line, keys, low, high_key);
    write_line(line, keys, high, low_key);
    write_line(line, places, low, high_place);
    write_line(line, places, high, low_place);
    end_blocks(line.group, 2);
}

/* A bitonic network whose every comparison puts the lesser first, so that those that reach past
 * the end can be left out. Places break ties, which makes it stable. */
void lower_sort(Group *group, const Op *op) {
    Writer *writer = group->writer;
    const GroupStep *step = step_for(group, op);
    GroupBuffer *keys = op->code == OP_SORT ? result_buffer(group, op, 0) : step->buffer;
    GroupBuffer *places = op->code == OP_SORT ? step->buffer : result_buffer(group, op, 0);
    int64_t length = larger(1, step->thread_loop->extents.at[op->index]);
    fill_buffer(group, step->thread_loop, operand(op, 0), keys);
    Line line = begin_lines(group, op, length);
    write_line(line, places, line.piece, put_convert(writer, line.piece, places->type));
    end_lines(group);
    if (length == 1)
        return;

    Node *one = put_i32(group, 1);
    Node *level = begin_for(writer, put_i32(group, 0), put_i32(group, bits_for(length)), one);
    Node *pass = begin_for(writer, put_i32(group, 0), put_with(writer, LOOP_ADD, level, 1), one);
    level->count = pass->count = 1;
    Node *stride =
        put_binary(writer, LOOP_SHIFT_LEFT, one, put_binary(writer, LOOP_SUBTRACT, level, pass));
    Node *within = put_with(writer, LOOP_ADD, stride, -1);
    Node *flip = put_select(writer, put_with(writer, LOOP_EQUAL, pass, 0),
                            put_binary(writer, LOOP_OR, stride, within), stride);
    line = begin_lines(group, op, INT64_C(1) << (bits_for(length) - 1));
    Node *low = put_binary(writer, LOOP_SUBTRACT, put_with(writer, LOOP_MULTIPLY, line.piece, 2),
                           put_binary(writer, LOOP_AND, line.piece, within));
    order_pair(line, keys, places, low, put_binary(writer, LOOP_XOR, low, flip));
    end_lines(group);
    end_blocks(group, 2);
}

void lower_put(Group *group, const Op *op) {
    const GroupStep *step = step_for(group, op);
    GroupBuffer *buffer = result_buffer(group, op, 0);
    fill_buffer(group, step->moves[0], operand(op, 0), buffer);
    put_barrier(group, true);
    Cursor cursor = cursor_of(group, step->thread_loop);
    cursor.lanes = 1;
    int loops = begin_blocks(&cursor, UINT32_MAX);
    EACH_POINT(index, &cursor) {
        Point point = point_at(&cursor, offsets_of(cursor.layout, index));
        Node *inside, *value = lower_element(group->lowering, operand(op, 1), &point).node;
        Point there = indexed_point(group->lowering, op, &point, &inside);
        there.mask = put_both(group->writer, there.mask, is_owner(&cursor));
        write_buffer(group, buffer, &there, value);
    }
    end_blocks(group, loops);
}
