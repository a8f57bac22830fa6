/* The buffers that factors come through and products leave through. A factor's holds zeros beyond
 * the end of its contracted axis. */
#include "lower/group/state.h"

enum { STAGED_BATCH = 16 };

Node *put_counted(Group *group, Code code, Kind kind, int64_t count, Node **operands) {
    Node node = {.code = code, .kind = kind, .operands = operands, .count = count};
    while (operands[node.operand_count])
        node.operand_count++;
    return put_node(group->writer, node);
}

Node *stage_pointer(Group *group, const GroupBuffer *buffer, Node *slot) {
    return put_offset(group->writer, buffer_start(group, buffer),
                      put_with(group->writer, LOOP_MULTIPLY, slot,
                               buffer->stage_bytes / buffer->format.element_bytes));
}

void fill_factor(Group *group, const Factor *factor) {
    Writer *writer = group->writer;
    put_barrier(group, factor->thread_loop->barrier_before);
    Cursor cursor = cursor_of(group, factor->thread_loop);
    cursor.padding = true;
    int loops = begin_blocks(&cursor, UINT32_MAX);
    Node **values = evaluate_block(&cursor, factor->source, false);
    EACH_POINT(index, &cursor) {
        Offsets offsets = offsets_of(cursor.layout, index);
        Node *value = join_lanes(group, values + index, cursor.lanes, factor->source->type);
        if (factor->rounds)
            value = lower_tf32(group->lowering, value);
        Node *inside = inside_shape(&cursor, offsets, 1u << factor->depth);
        if (inside)
            value = put_select(writer, inside, value, put_constant(writer, value->kind, 0));
        Point point = point_at(&cursor, offsets);
        point.mask = put_both(writer, inside_extents(&cursor, offsets), is_owner(&cursor));
        write_buffer(group, factor->buffer, &point, value);
    }
    end_blocks(group, loops);
    if (factor->fenced)
        INSTRUCT(group, LOOP_ASYNC_FENCE, 0, NULL);
    group->rings[factor->id].stage = buffer_start(group, factor->buffer);
}

/* How many elements, from a point whose first lane is inside, lie in both tile and tensor. */
static Node *elements_left(Group *group, const Factor *factor, const Point *point, int chunk) {
    Lowering *lowering = group->lowering;
    Writer *writer = group->writer;
    const Op *load = factor->source->op;
    int inner = factor->buffer->format.inner, unit = unit_axis(lowering->plan, load->tensor);
    Node *length = length_of(group, factor->source->shape.axes[inner]),
         *left = put_i32(group, chunk);
    int64_t known;
    if (!known_integer(length, &known) || known % chunk != 0)
        left = put_binary(writer, LOOP_MINIMUM, left,
                          put_binary(writer, LOOP_SUBTRACT, length, point->at[inner].node));
    if (index_in_bounds(lowering->plan->analysis, load, unit))
        return left;
    Node *index = lower_element(lowering, operand(load, unit), point).node;
    Node *room = put_binary(writer, LOOP_SUBTRACT,
                            tensor_nodes(lowering, load->tensor)->extents[unit], index);
    return put_binary(writer, LOOP_MINIMUM, left,
                      put_convert(writer, put_with(writer, LOOP_MINIMUM, room, chunk), TYPE_I32));
}

/* The operands of a LOOP_COPY, and whether the thread makes it, or NULL if all do. */
typedef struct {
    Node *operands[4], *wanted;
} Chunk;

/* That of a row which is so many rows into a run. `first` is the run's, and is set at its start. */
static Address address_in_run(Group *group, const Factor *factor, const Point *point, int64_t row,
                              Address *first) {
    Writer *writer = group->writer;
    const Op *load = factor->source->op;
    if (!row)
        return *first = lower_address(group->lowering, load, point);
    REQUIRE(group->context, first->offset.node);
    Address address = *first;
    Node *stride =
        put_convert(writer, tensor_nodes(group->lowering, load->tensor)->strides[factor->run_axis],
                    address.offset.node->kind.element);
    address.offset.node = put_binary(writer, LOOP_ADD, address.offset.node,
                                     put_with(writer, LOOP_MULTIPLY, stride, row));
    address.mask = put_both(writer, address.mask, point->mask);
    return address;
}

static Chunk locate_chunk(const Cursor *cursor, const Factor *factor, Node *stage, Offsets offsets,
                          Address *run) {
    Group *group = cursor->group;
    Writer *writer = group->writer;
    const Format *format = &factor->buffer->format;
    Cursor single = *cursor;
    single.lanes = 1;
    Point point = point_at(&single, offsets);
    point.regular = false;
    int64_t row = factor->run_rows ? offsets.at[factor->box.page_axis] % factor->run_rows : 0;
    Address address = address_in_run(group, factor, &point, row, run);
    Node *bytes =
        put_with(writer, LOOP_MULTIPLY, elements_left(group, factor, &point, cursor->lanes),
                 format->element_bytes);
    /* With no bytes to copy, the address is not used. */
    if (address.mask)
        bytes = put_select(writer, address.mask, bytes, put_i32(group, 0));
    return (Chunk){{element_pointer(group, format, stage, &point),
                    put_offset(writer, address.base, address.offset.node), bytes, NULL},
                   put_both(writer, inside_extents(&single, offsets), is_owner(cursor))};
}

static void copy_chunk(Group *group, Chunk chunk) {
    if (chunk.wanted)
        begin_if(group->writer, chunk.wanted);
    put_counted(group, LOOP_COPY, NO_KIND, 0, chunk.operands);
    end_blocks(group, chunk.wanted != NULL);
}

void start_copies(Group *group, const Factor *factor, Node *slot) {
    Node *stage = stage_pointer(group, factor->buffer, slot);
    Cursor cursor = cursor_of(group, factor->thread_loop);
    cursor.padding = true;
    int loops = begin_blocks(&cursor, UINT32_MAX);
    EACH_POINT(index, &cursor)
        copy_chunk(group, locate_chunk(&cursor, factor, stage, offsets_of(cursor.layout, index),
                                       &(Address){0}));
    end_blocks(group, loops);
}

/* All chunks are located first, so that the loads of their indexes overlap, and the wait too. */
void gather_stage(Group *group, const Factor *factor, Node *slot) {
    Node *stage = stage_pointer(group, factor->buffer, slot);
    Cursor cursor = cursor_of(group, factor->thread_loop);
    cursor.padding = true;
    int loops = begin_blocks(&cursor, UINT32_MAX);
    Chunk *chunks = NEW_ARRAY(group->context, Chunk, register_count(cursor.layout));
    Address run = {0};
    EACH_POINT(index, &cursor)
        chunks[index] =
            locate_chunk(&cursor, factor, stage, offsets_of(cursor.layout, index), &run);
    await_empty_stage(group, factor);
    EACH_POINT(index, &cursor)
        copy_chunk(group, chunks[index]);
    end_blocks(group, loops);
}

void hoist_copies(Group *group, const Factor *factor) {
    Cursor cursor = cursor_of(group, factor->thread_loop), single = cursor;
    single.lanes = 1;
    EACH_POINT(index, &cursor) {
        Point point = point_at(&single, offsets_of(cursor.layout, index));
        point.regular = false;
        lower_address(group->lowering, factor->source->op, &point);
    }
}

/* Whether any thread has an element at these offsets or beyond; NULL if that is known. */
static Node *is_reached(const Cursor *cursor, Offsets offsets) {
    Group *group = cursor->group;
    Node *reached = NULL;
    for (int axis = 0; axis < cursor->shape->rank; axis++)
        if (offsets.at[axis] > 0 && cursor->shape->axes[axis].span)
            reached =
                put_both(group->writer, reached,
                         put_binary(group->writer, LOOP_LESS, put_i32(group, offsets.at[axis]),
                                    length_of(group, cursor->shape->axes[axis])));
    return reached;
}

/* Batches beyond a short tile are skipped. The branches also keep the assembler from starting on
 * every element at once, after which it would have registers for only one at a time. */
void stage_store(Group *group, const Op *store) {
    const GroupStep *step = step_for(group, store);
    Cursor cursor = cursor_of(group, step->thread_loop);
    Node *reached = NULL;
    int batch = -1;
    EACH_POINT(index, &cursor) {
        Offsets offsets = offsets_of(cursor.layout, index);
        if (index / STAGED_BATCH != batch) {
            end_blocks(group, reached != NULL);
            batch = index / STAGED_BATCH;
            reached = is_reached(&cursor, offsets);
            if (reached)
                begin_if(group->writer, reached);
        }
        Point point = point_at(&cursor, offsets);
        Lanes value = lower_element(group->lowering, operand(store, 0), &point);
        point.mask = inside_extents(&cursor, offsets);
        write_buffer(group, step->buffer, &point, spread(group->lowering, value, cursor.lanes));
    }
    end_blocks(group, reached != NULL);
}

void store_rows(Group *group, const Op *store) {
    const GroupStep *step = step_for(group, store);
    Cursor cursor =
        make_cursor(group, &step->thread_loop->shape, &step->thread_loop->extents, &step->rows);
    int loops = begin_blocks(&cursor, UINT32_MAX);
    EACH_POINT(index, &cursor) {
        Offsets offsets = offsets_of(cursor.layout, index);
        Point point = point_at(&cursor, offsets), staged = point;
        staged.mask = inside_extents(&cursor, offsets);
        point.mask = put_both(group->writer, point.mask, is_owner(&cursor));
        store_tensor(group, store, &point,
                     spread(group->lowering, uniform(read_buffer(group, step->buffer, &staged)),
                            cursor.lanes));
    }
    end_blocks(group, loops);
}
