/* A bitonic sort in registers. Each element is one 64-bit key: what it sorts by, then its place,
 * which makes the sort stable. An element may start anywhere, so the bits of the tile's layout are
 * renumbered: the passes that come most often pair a thread's own registers, the next the lanes of
 * a warp, and only the rest go through memory. */
#include "lower/group/state.h"

typedef struct {
    Group *group;
    const Op *op;
    ThreadLayout layout;                     /* of the sorted tile */
    int register_bits, lane_bits, warp_bits; /* of a position, from its lowest up */
    int64_t thread_bits;                     /* 4 bits for each of the latter two: the thread's */
    Node **keys;                             /* variables, by register */
    Node *first;                             /* the position of register 0 */
    Node *works;                             /* whether the warp is not just another's copy */
} Sort;

static void renumber(Sort *sort) {
    Digits *registers = &sort->layout.registers, *threads = &sort->layout.threads;
    int bit = 0;
    for (int i = 0; i < registers->count; i++)
        if (registers->at[i].axis == sort->op->index)
            registers->at[i].bit = (int8_t)bit++;
    sort->register_bits = bit;
    for (int i = 0; i < threads->count; i++) {
        if (threads->at[i].axis != sort->op->index)
            continue;
        sort->thread_bits |= (int64_t)i << 4 * (bit - sort->register_bits);
        threads->at[i].bit = (int8_t)bit++;
        ++*(i < WARP_BITS ? &sort->lane_bits : &sort->warp_bits);
    }
}

/* A u32 that orders as the sort does: NaN last, and the zeros equal. */
static Node *put_rank(Writer *writer, Node *value) {
    ElementType type = value->kind.element;
    if (type == TYPE_U32)
        return value;
    if (is_float(type)) {
        Node *plain = put_binary(writer, LOOP_ADD, value, put_float(writer, type, 0));
        value = put_select(writer, put_binary(writer, LOOP_EQUAL, value, value),
                           put_ordinal(writer, plain), put_integer(writer, TYPE_I32, INT32_MAX));
    }
    return put_with(writer, LOOP_XOR,
                    put_convert(writer, put_convert(writer, value, TYPE_I32), TYPE_U32),
                    INT64_C(1) << 31);
}

/* Padding has the last rank, and places past the end. */
static void make_keys(Sort *sort, Cursor cursor, Node *const *values) {
    Writer *writer = sort->group->writer;
    int axis = sort->op->index;
    Node *last = put_integer(writer, TYPE_U32, UINT32_MAX);
    cursor.lanes = 1;
    for (int index = 0; index < register_count(cursor.layout); index++) {
        Offsets offsets = offsets_of(cursor.layout, index);
        Node *rank = values[index] ? put_rank(writer, values[index]) : last;
        Node *inside = inside_shape(&cursor, offsets, 1U << axis);
        rank =
            put_convert(writer, inside ? put_select(writer, inside, rank, last) : rank, TYPE_U64);
        Node *place = put_with(writer, LOOP_ADD, cursor.bases[axis], offsets.at[axis]);
        place = put_convert(writer, put_convert(writer, place, TYPE_U32), TYPE_U64);
        sort->keys[index] =
            put_variable(writer, put_binary(writer, LOOP_OR,
                                            put_with(writer, LOOP_SHIFT_LEFT, rank, 32), place));
    }
}

/* Every pass puts the lesser first, so the runs that a level sorts downwards have their keys
 * inverted. Goes from the last level's runs to this one's. */
static void invert_runs(const Sort *sort, Node *level) {
    Writer *writer = sort->group->writer;
    Node *was = put_convert(writer, put_with(writer, LOOP_NOT_EQUAL, level, 0), TYPE_I32);
    for (int index = 0; index < register_count(&sort->layout); index++) {
        Node *position = put_with(writer, LOOP_ADD, sort->first,
                                  offsets_of(&sort->layout, index).at[sort->op->index]);
        Node *run = put_binary(writer, LOOP_SHIFT_RIGHT, position, level);
        Node *turns =
            put_binary(writer, LOOP_XOR, put_binary(writer, LOOP_AND, run, was),
                       put_with(writer, LOOP_AND, put_with(writer, LOOP_SHIFT_RIGHT, run, 1), 1));
        Node *mask = put_convert(writer, put_unary(writer, LOOP_NEGATE, turns), TYPE_I64);
        put_set(writer, sort->keys[index],
                put_binary(writer, LOOP_XOR, put_get(writer, sort->keys[index]),
                           put_convert(writer, mask, TYPE_U64)));
    }
}

/* Opens a loop over the level's passes on `count` bits of the position, the highest first. Returns
 * the bit in which the thread differs from its partner. */
static Node *begin_passes(const Sort *sort, Node *level, int lowest, int count) {
    Group *group = sort->group;
    Writer *writer = group->writer;
    Node *passes =
        put_with(writer, LOOP_MINIMUM, put_with(writer, LOOP_ADD, level, 1 - lowest), count);
    Node *pass = begin_for(writer, put_i32(group, 0), passes, put_i32(group, 1));
    pass->count = 1;
    Node *digit = put_with(writer, LOOP_ADD, put_binary(writer, LOOP_SUBTRACT, passes, pass),
                           lowest - sort->register_bits - 1);
    Node *bit =
        put_binary(writer, LOOP_SHIFT_RIGHT, put_i64(writer, sort->thread_bits),
                   put_convert(writer, put_with(writer, LOOP_MULTIPLY, digit, 4), TYPE_I64));
    return put_binary(writer, LOOP_SHIFT_LEFT, put_i32(group, 1),
                      put_with(writer, LOOP_AND, put_convert(writer, bit, TYPE_I32), 15));
}

static void keep_one(const Sort *sort, int index, Node *bit, Node *other) {
    Writer *writer = sort->group->writer;
    Node *own = put_get(writer, sort->keys[index]);
    Node *upper =
        put_with(writer, LOOP_NOT_EQUAL, put_binary(writer, LOOP_AND, sort->group->thread, bit), 0);
    Node *keeps = put_binary(writer, LOOP_XOR, put_binary(writer, LOOP_LESS, own, other), upper);
    put_set(writer, sort->keys[index], put_select(writer, keeps, own, other));
}

static Node *cell_of(const Sort *sort, int index, Node *thread) {
    const GroupBuffer *buffer = step_for(sort->group, sort->op)->buffer;
    int64_t row = buffer->format.extents.at[0] / register_count(&sort->layout);
    return put_offset(sort->group->writer, buffer_start(sort->group, buffer),
                      put_with(sort->group->writer, LOOP_ADD, thread, index * row));
}

static void pair_warps(const Sort *sort, Node *level) {
    Group *group = sort->group;
    Writer *writer = group->writer;
    Node *bit = begin_passes(sort, level, sort->register_bits + sort->lane_bits, sort->warp_bits);
    begin_if(writer, sort->works);
    for (int index = 0; index < register_count(&sort->layout); index++)
        put_store(writer, cell_of(sort, index, group->thread), put_get(writer, sort->keys[index]),
                  NULL);
    end_block(writer);
    put_barrier(group, true);
    begin_if(writer, sort->works);
    Node *partner = put_binary(writer, LOOP_XOR, group->thread, bit);
    for (int index = 0; index < register_count(&sort->layout); index++)
        keep_one(sort, index, bit, put_load(writer, cell_of(sort, index, partner), 1, NULL));
    end_block(writer);
    put_barrier(group, true);
    end_block(writer);
}

static void pair_lanes(const Sort *sort, Node *level) {
    Writer *writer = sort->group->writer;
    Node *bit = begin_passes(sort, level, sort->register_bits, sort->lane_bits);
    Node *lane = put_with(writer, LOOP_AND, put_binary(writer, LOOP_XOR, sort->group->thread, bit),
                          (1 << WARP_BITS) - 1);
    for (int index = 0; index < register_count(&sort->layout); index++)
        keep_one(sort, index, bit, read_lane(writer, put_get(writer, sort->keys[index]), lane));
    end_block(writer);
}

static void pair_registers(const Sort *sort, Node *level, int bit) {
    Writer *writer = sort->group->writer;
    int apart = 1 << find_digit(&sort->layout.registers, sort->op->index, bit);
    begin_if(writer, put_binary(writer, LOOP_LESS_EQUAL, put_i32(sort->group, bit), level));
    for (int index = 0; index < register_count(&sort->layout); index++) {
        if (index & apart)
            continue;
        Node *low = put_get(writer, sort->keys[index]),
             *high = put_get(writer, sort->keys[index | apart]);
        Node *in_order = put_binary(writer, LOOP_LESS, low, high);
        put_set(writer, sort->keys[index], put_select(writer, in_order, low, high));
        put_set(writer, sort->keys[index | apart], put_select(writer, in_order, high, low));
    }
    end_block(writer);
}

static void sort_keys(const Sort *sort) {
    Group *group = sort->group;
    Writer *writer = group->writer;
    int levels = sort->register_bits + sort->lane_bits + sort->warp_bits;
    Node *level = begin_for(writer, put_i32(group, 0), put_i32(group, levels), put_i32(group, 1));
    level->count = 1;
    begin_if(writer, sort->works);
    invert_runs(sort, level);
    end_block(writer);
    if (sort->warp_bits)
        pair_warps(sort, level);
    begin_if(writer, sort->works);
    if (sort->lane_bits)
        pair_lanes(sort, level);
    for (int bit = sort->register_bits - 1; bit >= 0; bit--)
        pair_registers(sort, level, bit);
    end_blocks(group, 2);
}

/* A `sort` looks its elements up in the result's buffer, which holds them unsorted until then. */
static Node **sorted_values(const Sort *sort, Cursor cursor, const GroupBuffer *buffer) {
    Group *group = sort->group;
    Writer *writer = group->writer;
    Node **values = NEW_ARRAY(group->context, Node *, register_count(cursor.layout));
    cursor.lanes = 1;
    put_barrier(group, sort->op->code == OP_SORT);
    EACH_POINT(index, &cursor) {
        Node *place = put_convert(writer, put_get(writer, sort->keys[index]), TYPE_I32);
        Point point = point_at(&cursor, offsets_of(cursor.layout, index));
        point.at[sort->op->index] = uniform(place);
        point.mask = put_both(writer, point.mask, sort->works);
        values[index] = sort->op->code == OP_SORT ? read_buffer(group, buffer, &point)
                                                  : put_convert(writer, place, TYPE_I64);
    }
    put_barrier(group, sort->op->code == OP_SORT);
    return values;
}

void sort_in_registers(Group *group, const Op *op) {
    Writer *writer = group->writer;
    const ThreadLoop *thread_loop = step_for(group, op)->thread_loop;
    const GroupBuffer *buffer = group->plan->tiles[result_of(op)->id]->buffer;
    Sort sort = {group, op, thread_loop->layout,
                 .keys = NEW_ARRAY(group->context, Node *, register_count(&thread_loop->layout))};
    renumber(&sort);
    Cursor given = cursor_of(group, thread_loop);
    Cursor sorted = make_cursor(group, &thread_loop->shape, &thread_loop->extents, &sort.layout);
    sort.first = sorted.bases[op->index];
    uint32_t copies = copying_threads(&sort.layout) >> WARP_BITS << WARP_BITS;
    sort.works = put_with(writer, LOOP_EQUAL, put_with(writer, LOOP_AND, group->thread, copies), 0);
    Node **values = evaluate_block(&given, operand(op, 0), false);
    if (op->code == OP_SORT)
        write_block(&given, buffer, values);
    make_keys(&sort, given, values);
    sort_keys(&sort);
    write_block(&sorted, buffer, sorted_values(&sort, sorted, buffer));
    put_barrier(group, true);
}
