/* A cluster whose groups each run a part of one program's loop (DepthSplit in plan/group/group.h).
 * A group sends each block of its sums to the block's owner, which adds them up in a fixed order.
 */
#include "lower/group/state.h"

enum { LANES = CHUNK_BYTES / 4 };

Node *first_trip(Group *group, const Op *loop, Node **trips) {
    Writer *writer = group->writer;
    const DepthSplit *split = group->plan->split;
    if (!split || split->loop != loop)
        return put_i64(writer, 0);
    Node *share = put_divide_up(writer, *trips, put_i64(writer, group->plan->cluster.parts));
    Node *first =
        put_binary(writer, LOOP_MULTIPLY, share, put_convert(writer, group->depth_part, TYPE_I64));
    *trips = put_binary(writer, LOOP_MINIMUM, *trips, put_binary(writer, LOOP_ADD, first, share));
    return first;
}

static Node *arrivals(Group *group) {
    const DepthSplit *split = group->plan->split;
    return shared_pointer(group, TYPE_U64, split->buffer->offset + split->bytes);
}

void expect_parts(Group *group) {
    INSTRUCT(group, LOOP_MBARRIER_INIT, 1, arrivals(group));
    INSTRUCT(group, LOOP_MBARRIER_EXPECT, group->plan->split->bytes, arrivals(group));
}

/* Of the warpgroup's block that holds a column. */
static Node *owner_of(Group *group, int64_t column) {
    const DepthSplit *split = group->plan->split;
    return put_with(group->writer, LOOP_ADD,
                    split->owners > 1 ? group->warpgroup : put_i32(group, 0),
                    column / split->columns * split->owners);
}

Node *owns_column(Group *group, int64_t column) {
    return group->plan->split
               ? put_binary(group->writer, LOOP_EQUAL, owner_of(group, column), group->depth_part)
               : NULL;
}

/* Where the thread's vector of that number arrives from the group so many places after the next. */
static Node *inbox(Group *group, ElementType type, Node *sender, int vector) {
    Writer *writer = group->writer;
    const DepthSplit *split = group->plan->split;
    int64_t block = split->bytes / element_bytes(type) / (group->plan->cluster.parts - 1);
    int threads = group->plan->threads / split->owners;
    Node *own = put_with(writer, LOOP_MULTIPLY,
                         put_with(writer, LOOP_AND, group->thread, threads - 1), LANES);
    Node *start = put_offset(
        writer, shared_pointer(group, type, split->buffer->offset),
        put_binary(writer, LOOP_ADD, own, put_with(writer, LOOP_MULTIPLY, sender, block)));
    return put_offset(writer, start, put_i32(group, vector * LANES * threads));
}

static void send_sums(Group *group, Node *const *sums, int vector, Node *owner) {
    Writer *writer = group->writer;
    int size = group->plan->cluster.parts;
    Node *values = join_lanes(group, sums, LANES, sums[0]->kind.element);
    Node *after = put_with(writer, LOOP_ADD,
                           put_binary(writer, LOOP_SUBTRACT, group->depth_part, owner), size - 1);
    Node *sender = put_with(writer, LOOP_REMAINDER, after, size);
    Node *rank = put_binary(
        writer, LOOP_ADD, put_with(writer, LOOP_MULTIPLY, owner, patch_size(group->plan->cluster)),
        put_binary(writer, LOOP_SUBTRACT, group->rank, patch_start(group)));
    INSTRUCT(group, LOOP_SEND, 0, inbox(group, values->kind.element, sender, vector),
             arrivals(group), rank, values);
}

static void add_sums(Group *group, Node *const *sums, int vector) {
    Writer *writer = group->writer;
    for (int sender = 0; sender < group->plan->cluster.parts - 1; sender++) {
        Node *pointer = inbox(group, sums[0]->kind.element, put_i32(group, sender), vector);
        Node *values = load_aligned(group, pointer, LANES, NULL);
        for (int lane = 0; lane < LANES; lane++)
            put_set(writer, sums[lane],
                    put_binary(writer, LOOP_ADD, put_get(writer, sums[lane]),
                               put_extract(writer, values, lane)));
    }
}

/* A thread has a sum for every other column. A short block is padded, so that every owner expects
 * the same number of bytes. */
void combine_parts(Group *group, const Op *loop) {
    Writer *writer = group->writer;
    if (!group->plan->split || group->plan->split->loop != loop)
        return;
    int count = loop->results.count, columns = group->plan->split->all_columns;
    int block = (int)group->plan->split->columns, vectors = block / 2 / LANES;
    for (int receives = 0; receives < 2; receives++) {
        for (int column = 0; column < columns; column += block) {
            Node *owns = owns_column(group, column);
            begin_if(writer, receives ? owns : put_not(writer, owns));
            if (receives)
                INSTRUCT(group, LOOP_MBARRIER_WAIT, 0, arrivals(group), put_i32(group, 0));
            for (int vector = 0; vector < count * vectors; vector++) {
                int first = column / 2 + vector % vectors * LANES;
                bool padding = 2 * first >= columns;
                Node *const *sums = group->registers[loop->results.items[vector / vectors]->id] +
                                    (padding ? 0 : first);
                if (receives && !padding)
                    add_sums(group, sums, vector);
                else if (!receives)
                    send_sums(group, sums, vector, owner_of(group, column));
            }
            end_block(writer);
        }
    }
}
