/* Buffers and tensors, and barriers. */
#include "lower/group/state.h"

Node *shared_pointer(Group *group, ElementType type, int64_t offset) {
    return PUT_COUNTED(group, LOOP_SHARED, pointer_kind(type, SPACE_SHARED), offset, NULL);
}

Node *buffer_start(Group *group, const GroupBuffer *buffer) {
    ElementType type = memory_type(buffer->type);
    if (buffer->shared)
        return shared_pointer(group, type, buffer->offset);
    Node *start =
        put_offset(group->writer, group->workspace, put_i64(group->writer, buffer->offset));
    return put_retype(group->writer, start, type);
}

static Node *add_scaled(Writer *writer, Node *sum, Node *term, int64_t factor) {
    return put_binary(writer, LOOP_ADD, sum, put_with(writer, LOOP_MULTIPLY, term, factor));
}

/* A swizzle is linear over xor. So only the bits of the constants that pick a chunk need an
 * instruction; the rest of them add, and become the access's immediate offset. */
static Node *swizzled_pointer(Group *group, const Format *format, Node *start, const Point *point) {
    Writer *writer = group->writer;
    int64_t constants[MAX_RANK], chunk = CHUNK_BYTES / format->element_bytes;
    Node *row = put_i32(group, 0), *column = NULL;
    for (int axis = 0; axis < format->extents.rank; axis++) {
        Node *varying = split_coordinate(group, point->at[axis].node, &constants[axis]);
        if (axis == format->inner)
            column = varying;
        else
            row = add_scaled(writer, row, varying, format->row_strides[axis]);
    }
    int64_t constant = format_offset(format, constants), chunk_bits = format->width - chunk;
    Node *twist = put_with(writer, LOOP_SHIFT_RIGHT, row, bits_for(128 / format->swizzle_bytes));
    twist = put_with(writer, LOOP_AND, put_with(writer, LOOP_MULTIPLY, twist, chunk), chunk_bits);
    Node *offset =
        put_binary(writer, LOOP_XOR, put_with(writer, LOOP_AND, column, format->width - 1), twist);
    offset = put_with(writer, LOOP_XOR, offset, constant & chunk_bits);
    offset = add_scaled(writer, offset, row, format->width);
    if (format_panels(format) > 1)
        offset = add_scaled(writer, offset,
                            put_with(writer, LOOP_SHIFT_RIGHT, column, bits_for(format->width)),
                            format->rows * format->width);
    return put_offset(writer, put_offset(writer, start, offset),
                      put_i32(group, constant & ~chunk_bits));
}

Node *element_pointer(Group *group, const Format *format, Node *start, const Point *point) {
    if (format->swizzle_bytes)
        return swizzled_pointer(group, format, start, point);
    Node *offset = put_i32(group, 0);
    for (int axis = 0; axis < format->extents.rank; axis++)
        offset = add_scaled(group->writer, offset, point->at[axis].node,
                            axis == format->inner ? 1 : format->row_strides[axis] * format->width);
    int64_t constant;
    offset = split_coordinate(group, offset, &constant);
    return put_offset(group->writer, put_offset(group->writer, start, offset),
                      put_i32(group, constant));
}

static int64_t vector_alignment(const Node *pointer, int lanes) {
    return smaller(CHUNK_BYTES, lanes * element_bytes(pointer->kind.element));
}

Node *load_aligned(Group *group, Node *pointer, int lanes, Node *mask) {
    return PUT_COUNTED(group, LOOP_LOAD, vector_kind(pointer->kind.element, lanes),
                       vector_alignment(pointer, lanes), pointer, mask);
}

static void store_aligned(Group *group, Node *pointer, Node *value, Node *mask) {
    INSTRUCT(group, LOOP_STORE, vector_alignment(pointer, value->kind.lanes), pointer, value, mask);
}

static Point one_lane(Group *group, const Point *point, int rank, int lane) {
    Point one = {.lanes = 1,
                 .mask = point->mask ? put_extract(group->writer, point->mask, lane) : NULL};
    for (int axis = 0; axis < rank; axis++)
        one.at[axis] = uniform(put_with(group->writer, LOOP_ADD,
                                        put_extract(group->writer, point->at[axis].node, lane),
                                        lane * point->at[axis].step));
    return one;
}

static bool runs_along(const Point *point, int axis) {
    return point->regular && axis != NO_AXIS && point->at[axis].step == 1;
}

static Node *from_memory(Group *group, Node *value, ElementType type) {
    return type == TYPE_BOOL ? put_with(group->writer, LOOP_NOT_EQUAL, value, 0) : value;
}

static Node *read_stage(Group *group, const GroupBuffer *buffer, Node *start, const Point *point) {
    const Format *format = &buffer->format;
    bool one_chunk = !format->swizzle_bytes || point->lanes * format->element_bytes <= CHUNK_BYTES;
    bool varies = false;
    for (int axis = 0; axis < format->extents.rank; axis++)
        varies |= varies_by_lane(point->at[axis]);
    bool aligned = format->width * format->element_bytes %
                       smaller(CHUNK_BYTES, point->lanes * format->element_bytes) ==
                   0;
    if (!varies || (runs_along(point, format->inner) && one_chunk && aligned)) {
        Node *mask = point->mask;
        if (!varies && mask && mask->kind.lanes > 1)
            mask = put_unary(group->writer, LOOP_ANY, mask);
        Node *pointer = element_pointer(group, format, start, point);
        return from_memory(group, load_aligned(group, pointer, varies ? point->lanes : 1, mask),
                           buffer->type);
    }
    Node *scalars[MAX_LANES];
    for (int lane = 0; lane < point->lanes; lane++) {
        Point one = one_lane(group, point, format->extents.rank, lane);
        scalars[lane] = read_stage(group, buffer, start, &one);
    }
    return join_lanes(group, scalars, point->lanes, buffer->type);
}

Node *read_buffer(Group *group, const GroupBuffer *buffer, const Point *point) {
    return read_stage(group, buffer, buffer_start(group, buffer), point);
}

void write_stage(Group *group, const GroupBuffer *buffer, Node *start, const Point *point,
                 Node *value) {
    const Format *format = &buffer->format;
    bool one_chunk = !format->swizzle_bytes || point->lanes * format->element_bytes <= CHUNK_BYTES;
    value = put_convert(group->writer, value, memory_type(buffer->type));
    if (point->lanes == 1 || (runs_along(point, format->inner) && one_chunk)) {
        store_aligned(group, element_pointer(group, format, start, point), value, point->mask);
        return;
    }
    int run = runs_along(point, format->inner) ? CHUNK_BYTES / format->element_bytes : 1;
    for (int first = 0; first < point->lanes; first += run) {
        Point part = one_lane(group, point, format->extents.rank, first);
        Node *values[MAX_LANES], *masks[MAX_LANES];
        for (int lane = 0; lane < run; lane++) {
            values[lane] = put_extract(group->writer, value, first + lane);
            masks[lane] =
                point->mask ? put_extract(group->writer, point->mask, first + lane) : NULL;
        }
        store_aligned(group, element_pointer(group, format, start, &part),
                      join_lanes(group, values, run, value->kind.element),
                      point->mask ? join_lanes(group, masks, run, TYPE_BOOL) : NULL);
    }
}

void write_buffer(Group *group, const GroupBuffer *buffer, const Point *point, Node *value) {
    write_stage(group, buffer, buffer_start(group, buffer), point, value);
}

/* The core drops a regular point's mask where only one axis can be ragged; in a group, any can. */
static Address address_of(Group *group, const Op *access, const Point *point) {
    Address address = lower_address(group->lowering, access, point);
    if (access->code != OP_LOAD || varies_by_lane(address.offset))
        return address;
    /* An index stays the same in all lanes, so that the row which it names is still a vector. */
    bool indexes = access->tensor->type == TYPE_I64 || access->tensor->type == TYPE_I32;
    Node *mask =
        point->mask && indexes ? put_unary(group->writer, LOOP_ANY, point->mask) : point->mask;
    address.mask = put_both(group->writer, address.mask, mask);
    return address;
}

static bool is_wide(const Group *group, const Op *access, const Point *point,
                    const Address *address) {
    return address->offset.step == 1 && runs_along(point, step_for(group, access)->chunk_axis);
}

Node *load_tensor(Group *group, const Op *load, const Point *point) {
    const Factors *addends = &step_for(group, load)->factors;
    const Factor *fed = addends->count ? addends->items[0] : step_for(group, load)->fed;
    if (fed) {
        const Ring *ring = &group->rings[fed->id];
        Point unmasked = *point;
        unmasked.mask = fed->feed == FEED_COPY ? point->mask : NULL;
        /* A vector is in the stage of the factor that it comes with. */
        Node *stage = fed == group->plan->factors.items[fed->id]
                          ? ring->stage
                          : stage_pointer(group, fed->buffer, put_get(group->writer, ring->slot));
        return read_stage(group, fed->buffer, stage, &unmasked);
    }
    Address address = address_of(group, load, point);
    ElementType type = load->tensor->type;
    if (!is_wide(group, load, point, &address))
        return load_at(group->lowering, &address, type, point->lanes);
    Node *pointer = put_offset(group->writer, address.base, address.offset.node);
    return from_memory(group, load_aligned(group, pointer, point->lanes, address.mask), type);
}

void store_tensor(Group *group, const Op *store, const Point *point, Node *value) {
    Address address = address_of(group, store, point);
    if (!is_wide(group, store, point, &address)) {
        store_at(group->lowering, &address, value);
        return;
    }
    store_aligned(group, put_offset(group->writer, address.base, address.offset.node),
                  put_convert(group->writer, value, memory_type(value->kind.element)),
                  address.mask);
}

/* The other warpgroup cannot come to a barrier while it waits for this one. */
void put_barrier(Group *group, bool planned) {
    if (!planned)
        return;
    bool held = group->peer_waits;
    if (held)
        release_peer(group);
    if (group->plan->teams > 1)
        INSTRUCT(group, LOOP_WARPGROUP_BARRIER, 0, group->warpgroup);
    else if (group->plan->producer_threads)
        INSTRUCT(group, LOOP_PARTIAL_BARRIER, group->plan->threads, NULL);
    else
        PUT(group->writer, LOOP_BARRIER, NO_KIND, NULL);
    if (held)
        wait_for_peer(group);
}
