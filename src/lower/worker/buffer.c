/* Addressing the buffers of stored tiles. */
#include "lower/worker/worker.h"

#include "base/integer.h"

/* An array that is only indexed by constants is what the back ends keep in registers. */
static Node *buffer_pointer(Worker *worker, const Buffer *buffer) {
    if (buffer->slot != NO_SLOT)
        return slot_pointer(worker->lowering, buffer->slot, buffer->layout.type);
    uintptr_t key = (uintptr_t)buffer;
    Node *array = table_get(&worker->arrays, &key, sizeof key);
    if (!array) {
        array = put_array(worker->writer, memory_type(buffer->layout.type),
                          larger(buffer->layout.elements, 1), buffer->owner->name);
        table_put(worker->lowering->context, &worker->arrays, &key, sizeof key, array);
    }
    return array;
}

static bool is_multiple(const Node *node, int64_t factor) {
    int64_t known;
    if (node->code == LOOP_FOR)
        return is_multiple(node->operands[0], factor) && is_multiple(node->operands[2], factor);
    return known_integer(node, &known) && known % factor == 0;
}

static Lanes divided(Worker *worker, Code code, Node *coordinate, int64_t divisor) {
    Node *natural = put_convert(worker->writer, coordinate, TYPE_U64);
    return uniform(
        put_convert(worker->writer, put_with(worker->writer, code, natural, divisor), TYPE_I64));
}

static Lanes offset_in_panels(Worker *worker, const Layout *layout, const Point *point) {
    Lowering *lowering = worker->lowering;
    Lanes at = point->at[layout->inner];
    Node *start = at.node;
    int64_t within = 0;
    if (start->code == LOOP_ADD && known_integer(start->operands[1], &within))
        start = start->operands[0];
    else
        within = 0;
    /* A loop that goes panel by panel needs no division. */
    if (point->regular && is_multiple(start, layout->panel) && within >= 0 &&
        within < layout->panel) {
        Lanes panels =
            scale_lanes(lowering, uniform(start), layout->panel_stride / layout->panel, 1);
        return shift_lanes(lowering, (Lanes){panels.node, at.step}, within);
    }
    if (!point->regular)
        at = uniform(settle(lowering, at, point->lanes));
    Lanes rest = {divided(worker, LOOP_REMAINDER, at.node, layout->panel).node, at.step};
    Lanes panels = scale_lanes(lowering, divided(worker, LOOP_DIVIDE, at.node, layout->panel),
                               layout->panel_stride, point->lanes);
    return combine_lanes(lowering, LOOP_ADD, panels, rest, point->lanes);
}

/* A grouped axis is indexed by its groups. */
Address buffer_address(Worker *worker, const Buffer *buffer, const Point *point) {
    Lowering *lowering = worker->lowering;
    if (buffer->store)
        return lower_address(lowering, buffer->store, point);
    const Shape *shape = &buffer->owner->shape;
    const Layout *layout = &buffer->layout;
    Lanes offset = uniform(put_i64(worker->writer, layout->origin));
    bool in_padding = point->regular;
    for (int a = 0; a < shape->rank; a++) {
        if (point->regular && axis_limit(lowering->plan, shape->axes[a]) == 1)
            continue;
        Lanes term = a == layout->inner && layout->panel
                         ? offset_in_panels(worker, layout, point)
                         : scale_lanes(lowering, point->at[a], layout->strides[a], point->lanes);
        offset = combine_lanes(lowering, LOOP_ADD, offset, term, point->lanes);
        in_padding = in_padding && (window_axis(&layout->window, a) == layout->inner ||
                                    !varies_by_lane(point->at[a]));
    }
    Address address = {buffer_pointer(worker, buffer), offset,
                       .mask = in_padding ? NULL : point->mask};
    if (offset.node->kind.lanes > 1 || offset.step > 4)
        address.offset = convert_lanes(lowering, offset, TYPE_I32);
    return address;
}

static Address lane_address(Worker *worker, const Address *address, int lane) {
    Writer *writer = worker->writer;
    Node *offset = put_extract(writer, address->offset.node, lane);
    return (Address){address->base,
                     uniform(put_with(writer, LOOP_ADD, offset, lane * address->offset.step)),
                     .mask = address->mask ? put_extract(writer, address->mask, lane) : NULL};
}

/* Registers have no masks and no gathers: each lane that lies in the buffer goes by itself. */
static bool goes_by_lane(const Buffer *buffer, const Address *address, int lanes) {
    return in_registers(buffer) && lanes > 1 && varies_by_lane(address->offset) &&
           (address->mask || address->offset.step != 1);
}

static bool lies_outside(const Buffer *buffer, const Address *address) {
    int64_t offset;
    return known_integer(address->offset.node, &offset) &&
           (offset < 0 || offset >= buffer->layout.elements);
}

Node *load_buffer(Worker *worker, const Buffer *buffer, const Point *point) {
    Address address = buffer_address(worker, buffer, point);
    ElementType type = buffer->layout.type;
    if (!goes_by_lane(buffer, &address, point->lanes))
        return load_at(worker->lowering, &address, type, point->lanes);
    Node *lanes[MAX_LANES + 1] = {0};
    for (int lane = 0; lane < point->lanes; lane++) {
        Address one = lane_address(worker, &address, lane);
        if (one.offset.node->code == LOOP_CONSTANT)
            one.mask = NULL;
        lanes[lane] = lies_outside(buffer, &one)
                          ? put_constant(worker->writer, scalar_kind(type), 0)
                          : load_at(worker->lowering, &one, type, 1);
    }
    return put_operands(worker->writer, LOOP_VECTOR, vector_kind(type, point->lanes), lanes);
}

void store_buffer(Worker *worker, const Buffer *buffer, const Point *point, Node *value) {
    Address address = buffer_address(worker, buffer, point);
    value = lower_convert(worker->lowering, value, buffer->layout.type);
    if (!goes_by_lane(buffer, &address, point->lanes)) {
        store_at(worker->lowering, &address, put_splat(worker->writer, value, point->lanes));
        return;
    }
    for (int lane = 0; lane < point->lanes; lane++) {
        Address one = lane_address(worker, &address, lane);
        if (!lies_outside(buffer, &one))
            store_at(worker->lowering, &one, put_extract(worker->writer, value, lane));
    }
}

void write_value(Worker *worker, const Value *value, const Point *point, Node *node) {
    if (is_scalar(value))
        worker->lowering->scalars[value->id] = node;
    else
        store_buffer(worker, worker->program->buffers[value->id], point, node);
}

Node *memory_distance(Worker *worker, const Op *access, int axis, int64_t steps) {
    Lowering *lowering = worker->lowering;
    Writer *writer = worker->writer;
    const TensorNodes *tensor = tensor_nodes(lowering, access->tensor);
    Node *distance = put_i64(writer, 0);
    for (int a = 0; a < access->tensor->rank; a++) {
        int64_t slope = 0;
        if (!slope_along(lowering->plan->analysis, index_operand(access, a), axis, &slope))
            return NULL;
        distance = put_binary(writer, LOOP_ADD, distance,
                              put_with(writer, LOOP_MULTIPLY, tensor->strides[a],
                                       (int64_t)((Bits)slope * (Bits)steps)));
    }
    return distance;
}

void put_prefetch(Writer *writer, Node *pointer) {
    enum { SECOND_CACHE = 2 };
    put_node(writer, (Node){.code = LOOP_PREFETCH,
                            .operand_count = 1,
                            .operands = &pointer,
                            .count = SECOND_CACHE});
}

void prefetch_ahead(Worker *worker, const Op *access, const Point *point, int axis, int64_t steps,
                    int bytes) {
    Writer *writer = worker->writer;
    Address address = lower_address(worker->lowering, access, point);
    Node *distance = memory_distance(worker, access, axis, steps);
    if (!distance)
        return;
    distance = put_with(writer, LOOP_ADD, distance, bytes / element_bytes(access->tensor->type));
    put_prefetch(writer, put_offset(writer, put_offset(writer, address.base, distance),
                                    put_extract(writer, address.offset.node, 0)));
}
