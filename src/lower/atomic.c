#include "lower/atomic.h"

#include "ir/scalar.h"
#include "target/gpu.h"

enum { WIDEST_ATOMIC_BYTES = 16 };

Code atomic_code(Opcode combiner) {
    return combiner == OP_ADD       ? LOOP_ATOMIC_ADD
           : combiner == OP_MINIMUM ? LOOP_ATOMIC_MINIMUM
           : combiner == OP_MAXIMUM ? LOOP_ATOMIC_MAXIMUM
           : combiner == OP_AND     ? LOOP_ATOMIC_AND
           : combiner == OP_OR      ? LOOP_ATOMIC_OR
           : combiner == OP_XOR     ? LOOP_ATOMIC_XOR
                                    : LOOP_ATOMIC_EXCHANGE;
}

Node *private_copy_start(Writer *writer, const PrivateCopy *copy) {
    ElementType type = copy->tensor->type;
    if (copy->combiner == OP_ADD && is_float(type))
        return put_float(writer, type, -0.0);
    return put_constant(writer, scalar_kind(type), combiner_identity(copy->combiner, type));
}

Lanes private_slots(Lowering *lowering, const Op *atomic, const Point *point) {
    Lanes place = uniform(put_i64(lowering->writer, 0));
    for (int a = 0; a < atomic->tensor->rank; a++) {
        Lanes extent = uniform(tensor_nodes(lowering, atomic->tensor)->extents[a]);
        place = combine_lanes(lowering, LOOP_MULTIPLY, place, extent, point->lanes);
        place =
            combine_lanes(lowering, LOOP_ADD, place,
                          lower_element(lowering, index_operand(atomic, a), point), point->lanes);
    }
    return place;
}

/* One atomic at a point. `expected` is NULL unless it compares. */
typedef struct {
    const Op *atomic;
    const Address *address;
    Node *values, *expected;
} Update;

static Node *as_bits(Writer *writer, Node *node) {
    return put_retype(writer, node, integer_type(element_bytes(node->kind.element), false));
}

static Node *compare_exchange(Writer *writer, Node *pointer, Node *value, Node *expected) {
    value = as_bits(writer, value);
    return PUT(writer, LOOP_COMPARE_EXCHANGE, value->kind, as_bits(writer, pointer), value,
               as_bits(writer, expected));
}

/* Computes the new element from a guess at the old one, until the guess is right. */
static Node *update_by_retrying(Lowering *lowering, const Op *atomic, Node *pointer, Node *value) {
    Writer *writer = lowering->writer;
    ElementType type = atomic->tensor->type, wide = computed_type(type);
    Node *guess = put_variable(writer, as_bits(writer, put_load(writer, pointer, 1, NULL)));
    begin_forever(writer);
    Node *old = put_get(writer, guess), *wanted = value;
    if (!replaces_element(atomic)) {
        Node *left = lower_convert(lowering, put_retype(writer, old, type), wide);
        Node *right = lower_convert(lowering, value, wide);
        wanted =
            lower_convert(lowering, lower_binary(lowering, atomic->combiner, left, right), type);
    }
    Node *seen = compare_exchange(writer, pointer, wanted, old);
    put_break_if(writer, put_binary(writer, LOOP_EQUAL, seen, old));
    put_set(writer, guess, seen);
    end_block(writer);
    return put_retype(writer, put_get(writer, guess), type);
}

static bool has_instruction(const Lowering *lowering, const Op *atomic) {
    ElementType type = atomic->tensor->type;
    return element_bytes(type) >= 4 || (lowering->on_gpu && atomic->combiner == OP_ADD &&
                                        lowering->plan->target->gpu->adds_atomically[type]);
}

static Node *update_element(Lowering *lowering, const Update *update, Node *pointer, int lane) {
    Writer *writer = lowering->writer;
    const Op *atomic = update->atomic;
    Node *value = put_extract(writer, update->values, lane), *old;
    if (update->expected) {
        old = compare_exchange(writer, pointer, value, put_extract(writer, update->expected, lane));
    } else if (!has_instruction(lowering, atomic)) {
        old = update_by_retrying(lowering, atomic, pointer, value);
    } else {
        if (replaces_element(atomic)) {
            pointer = as_bits(writer, pointer);
            value = as_bits(writer, value);
        }
        old = PUT(writer, atomic_code(atomic->combiner), value->kind, pointer, value);
    }
    return put_retype(writer, old, atomic->tensor->type);
}

static Node *update_lane(Lowering *lowering, const Update *update, int lane) {
    Writer *writer = lowering->writer;
    Address one = *update->address;
    one.offset.node = put_extract(writer, one.offset.node, lane);
    Node *pointer = pointer_to_lane(writer, &one, lane);
    if (!one.mask)
        return update_element(lowering, update, pointer, lane);
    Node *old =
        put_variable(writer, put_constant(writer, scalar_kind(update->atomic->tensor->type), 0));
    begin_if(writer, put_extract(writer, one.mask, lane));
    put_set(writer, old, update_element(lowering, update, pointer, lane));
    end_block(writer);
    return put_get(writer, old);
}

static Node *update_lanes(Lowering *lowering, const Update *update) {
    Kind kind = update->values->kind;
    Node *olds[MAX_LANES + 1] = {0};
    for (int lane = 0; lane < kind.lanes; lane++)
        olds[lane] = update_lane(lowering, update, lane);
    return kind.lanes == 1 ? olds[0] : put_operands(lowering->writer, LOOP_VECTOR, kind, olds);
}

/* Whether no lane is idle, and the first is aligned for the widest atomic. */
static Node *is_whole_and_aligned(Writer *writer, const Address *address) {
    Node *place = put_bitcast(writer, pointer_to_lane(writer, address, 0), scalar_kind(TYPE_I64));
    Node *aligned =
        put_with(writer, LOOP_EQUAL, put_with(writer, LOOP_AND, place, WIDEST_ATOMIC_BYTES - 1), 0);
    if (!address->mask)
        return aligned;
    Node *idle = put_unary(writer, LOOP_ANY, put_with(writer, LOOP_XOR, address->mask, 1));
    return put_both(writer, aligned, put_with(writer, LOOP_XOR, idle, 1));
}

/* A CPU updates a float by comparing and swapping, which costs no more for several. */
static void update_together(Writer *writer, Code code, const Address *address, Node *values) {
    int each = WIDEST_ATOMIC_BYTES / element_bytes(values->kind.element), picks[MAX_LANES];
    for (int first = 0; first < values->kind.lanes; first += each) {
        for (int lane = 0; lane < each; lane++)
            picks[lane] = first + lane;
        Node *part = put_shuffle(writer, values, values, each, picks);
        Node *pointer = pointer_to_lane(writer, address, first);
        PUT(writer, code, part->kind, pointer, part);
    }
}

static Node *update_tensor(Lowering *lowering, const Update *update) {
    Writer *writer = lowering->writer;
    const Op *atomic = update->atomic;
    Kind kind = update->values->kind;
    if (lowering->on_gpu || !is_float(kind.element) || is_narrow_float(kind.element) ||
        replaces_element(atomic) || update->address->offset.step != 1 ||
        kind.lanes * element_bytes(kind.element) < WIDEST_ATOMIC_BYTES ||
        !is_blind(lowering->plan, atomic))
        return update_lanes(lowering, update);
    begin_if(writer, is_whole_and_aligned(writer, update->address));
    update_together(writer, atomic_code(atomic->combiner), update->address, update->values);
    begin_else(writer);
    update_lanes(lowering, update);
    end_block(writer);
    return put_constant(writer, kind, 0);
}

static Node *slot_at(Lowering *worker, const PrivateCopy *copy, Node *index) {
    return put_offset(worker->writer, slot_pointer(worker, (int)copy->place, copy->tensor->type),
                      index);
}

/* The tensor's elements if this launch uses the private copy, or else 0. */
static Node *slots_in_use(Lowering *worker, const PrivateCopy *copy) {
    Writer *writer = worker->writer;
    Node *elements = count_elements(worker, copy->tensor);
    Node *room = put_with(writer, LOOP_MINIMUM, worker->private_copy_room, copy->slots);
    return put_select(writer, put_binary(writer, LOOP_LESS_EQUAL, elements, room), elements,
                      put_i64(writer, 0));
}

void open_worker_private_copies(Lowering *worker) {
    Writer *writer = worker->writer;
    for (int i = 0; i < worker->private_copies->count; i++) {
        const PrivateCopy *copy = &worker->private_copies->items[i];
        int lanes = WIDEST_ATOMIC_BYTES / element_bytes(copy->tensor->type);
        Node *start = put_splat(writer, private_copy_start(writer, copy), lanes);
        put_store(writer, slot_at(worker, copy, put_i64(writer, copy->slots)), start, NULL);
        Node *index = begin_for(writer, put_i64(writer, 0), slots_in_use(worker, copy),
                                put_i64(writer, lanes));
        put_store(writer, slot_at(worker, copy, index), start, NULL);
        end_block(writer);
    }
}

/* Those of a vector of totals that have changed, from a row that starts at `slot` and `offset`. */
static void pass_on_row(Lowering *worker, const PrivateCopy *copy, Node *slot, Node *offset) {
    Writer *writer = worker->writer;
    const TensorNodes *tensor = tensor_nodes(worker, copy->tensor);
    int last = copy->tensor->rank - 1;
    int lanes = WIDEST_ATOMIC_BYTES / element_bytes(copy->tensor->type);
    Node *length = tensor->extents[last];
    Lanes stride = uniform(tensor->strides[last]);
    Lanes column = {begin_for(writer, put_i64(writer, 0), length, put_i64(writer, lanes)), 1};
    Node *inside = lanes_below(worker, column, length, lanes);
    Node *totals =
        put_load(writer, slot_at(worker, copy, put_binary(writer, LOOP_ADD, slot, column.node)),
                 lanes, NULL);
    Node *changed = put_binary(writer, LOOP_NOT_EQUAL, as_bits(writer, totals),
                               as_bits(writer, private_copy_start(writer, copy)));
    Lanes along = combine_lanes(worker, LOOP_MULTIPLY, column, stride, lanes);
    Address address = {tensor->base, combine_lanes(worker, LOOP_ADD, along, uniform(offset), lanes),
                       .mask = put_both(writer, inside, changed)};
    update_tensor(worker, &(Update){copy->atomic, &address, totals, NULL});
    end_block(writer);
}

void close_worker_private_copies(Lowering *worker) {
    Writer *writer = worker->writer;
    for (int i = 0; i < worker->private_copies->count; i++) {
        const PrivateCopy *copy = &worker->private_copies->items[i];
        const TensorNodes *tensor = tensor_nodes(worker, copy->tensor);
        Node *zero = put_i64(writer, 0), *slot = zero, *offset = zero;
        begin_if(writer, put_with(writer, LOOP_NOT_EQUAL, slots_in_use(worker, copy), 0));
        for (int a = 0; a + 1 < copy->tensor->rank; a++) {
            Node *index = begin_for(writer, zero, tensor->extents[a], put_i64(writer, 1));
            slot = put_binary(writer, LOOP_MULTIPLY, put_binary(writer, LOOP_ADD, slot, index),
                              tensor->extents[a + 1]);
            offset = put_binary(writer, LOOP_ADD, offset,
                                put_binary(writer, LOOP_MULTIPLY, index, tensor->strides[a]));
        }
        pass_on_row(worker, copy, slot, offset);
        for (int a = 0; a + 1 < copy->tensor->rank; a++)
            end_block(writer);
        end_block(writer);
    }
}

static void combine_into(Lowering *worker, const PrivateCopy *copy, Node *index, Node *values) {
    Node *slot = slot_at(worker, copy, index);
    Node *totals = put_load(worker->writer, slot, values->kind.lanes, NULL);
    put_store(worker->writer, slot, lower_binary(worker, copy->combiner, totals, values), NULL);
}

/* There is no branch to mispredict: idle lanes go to the spare slots, or change nothing. */
static void update_private_copy(Lowering *worker, const PrivateCopy *copy, const Update *update,
                                const Point *point) {
    Writer *writer = worker->writer;
    Node *values = update->values, *mask = update->address->mask;
    int lanes = point->lanes;
    Lanes place = private_slots(worker, update->atomic, point);
    int last = copy->tensor->rank - 1;
    if (place.step == 1 && point->regular &&
        index_in_bounds(worker->plan->analysis, update->atomic, last)) {
        if (mask) {
            Node *any = mask->kind.lanes > 1 ? put_unary(writer, LOOP_ANY, mask) : mask;
            place.node = put_select(writer, any, place.node, put_i64(writer, copy->slots));
            values = put_select(writer, mask, values, private_copy_start(writer, copy));
        }
        combine_into(worker, copy, place.node, values);
        return;
    }
    Node *indexes = put_convert(writer, spread(worker, place, lanes), TYPE_I32);
    if (mask)
        indexes = put_select(writer, mask, indexes, put_integer(writer, TYPE_I32, copy->slots));
    for (int lane = 0; lane < lanes; lane++)
        combine_into(worker, copy, put_extract(writer, indexes, lane),
                     put_extract(writer, values, lane));
}

Node *lower_atomic(Lowering *lowering, const Op *atomic, const Point *point, const Address *address,
                   Node *values) {
    Writer *writer = lowering->writer;
    Update update = {atomic, address, values, NULL};
    if (atomic->combiner == ATOMIC_COMPARE_EXCHANGE)
        update.expected =
            spread(lowering, lower_element(lowering, operand(atomic, 1), point), point->lanes);
    if (!lowering->gathering)
        return update_tensor(lowering, &update);
    update_private_copy(lowering, lowering->gathering, &update, point);
    return put_constant(writer, values->kind, 0);
}

void lower_both_ways(Lowering *worker, const Op *atomic,
                     void (*lower)(Lowering *worker, const Op *atomic)) {
    Writer *writer = worker->writer;
    const PrivateCopy *copy =
        worker->private_copies ? find_private_copy(worker->private_copies, atomic->tensor) : NULL;
    if (copy) {
        begin_if(writer, put_with(writer, LOOP_NOT_EQUAL, slots_in_use(worker, copy), 0));
        worker->gathering = copy;
        lower(worker, atomic);
        worker->gathering = NULL;
        begin_else(writer);
    }
    lower(worker, atomic);
    if (copy)
        end_block(writer);
}
