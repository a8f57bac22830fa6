/* The code of a group's private copies (plan/private_atomics.h). */
#include "lower/group/state.h"

#include "lower/atomic.h"

/* Threads that own a vector each would meet in a few banks, so each run of slots is shuffled. */
static Node *slot_at(Lowering *kernel, const PrivateCopy *copy, Node *index) {
    enum { BANK_BITS = 5, MOST_LANES = 8 };
    Writer *writer = kernel->writer;
    Node *slot = put_convert(writer, index, TYPE_I32);
    if (copy->owned)
        slot = put_binary(writer, LOOP_XOR, slot,
                          put_with(writer, LOOP_AND,
                                   put_with(writer, LOOP_SHIFT_RIGHT, slot, BANK_BITS),
                                   MOST_LANES - 1));
    return put_offset(writer, shared_pointer(kernel->mapping, copy->tensor->type, copy->place),
                      slot);
}

/* Few atomics would meet at the start of a table that is too large. */
static Node *slots_in_use(Lowering *kernel, const PrivateCopy *copy) {
    Writer *writer = kernel->writer;
    Node *elements = count_elements(kernel, copy->tensor);
    return put_select(writer, put_with(writer, LOOP_LESS_EQUAL, elements, copy->slots), elements,
                      put_i64(writer, copy->tensor->rank == 1 ? copy->slots : 0));
}

Node *uses_private_copies(Lowering *host, const PrivateCopies *private_copies) {
    Node *slots = put_i64(host->writer, 0);
    for (int i = 0; i < private_copies->count; i++)
        slots =
            put_binary(host->writer, LOOP_OR, slots, slots_in_use(host, &private_copies->items[i]));
    return put_with(host->writer, LOOP_NOT_EQUAL, slots, 0);
}

/* Combines a slot's total into the tensor, unless it is still as it started. */
static void pass_on_total(Lowering *kernel, const PrivateCopy *copy, Node *slot) {
    Writer *writer = kernel->writer;
    const TensorNodes *tensor = tensor_nodes(kernel, copy->tensor);
    ElementType bits = integer_type(element_bytes(copy->tensor->type), false);
    Node *total = put_load(writer, slot_at(kernel, copy, slot), 1, NULL), *element = tensor->base;
    begin_if(writer, put_binary(writer, LOOP_NOT_EQUAL, put_retype(writer, total, bits),
                                put_retype(writer, private_copy_start(writer, copy), bits)));
    for (int axis = copy->tensor->rank - 1; axis >= 0; axis--) {
        Node *extent = put_with(writer, LOOP_MAXIMUM, tensor->extents[axis], 1);
        Node *index = axis ? put_binary(writer, LOOP_REMAINDER, slot, extent) : slot;
        element = put_offset(writer, element,
                             put_binary(writer, LOOP_MULTIPLY, index, tensor->strides[axis]));
        slot = put_binary(writer, LOOP_DIVIDE, slot, extent);
    }
    PUT(writer, atomic_code(copy->combiner), total->kind, element, total);
    end_block(writer);
}

/* Begins a loop over this thread's share of the slots that stand for an element. */
static Node *begin_slots(Lowering *kernel, const PrivateCopy *copy) {
    Writer *writer = kernel->writer;
    Node *thread = PUT(writer, LOOP_THREAD_INDEX, scalar_kind(TYPE_I32), NULL);
    Node *slot = begin_for(writer, put_convert(writer, thread, TYPE_I64),
                           slots_in_use(kernel, copy), put_i64(writer, writer->routine->threads));
    slot->count = 1;
    return slot;
}

void open_private_copies(Lowering *kernel, const PrivateCopies *private_copies) {
    Writer *writer = kernel->writer;
    for (int i = 0; i < private_copies->count; i++) {
        const PrivateCopy *copy = &private_copies->items[i];
        Node *slot = begin_slots(kernel, copy);
        put_store(writer, slot_at(kernel, copy, slot), private_copy_start(writer, copy), NULL);
        end_block(writer);
    }
    put_barrier(kernel->mapping, private_copies->count);
}

void close_private_copies(Lowering *kernel, const PrivateCopies *private_copies) {
    Writer *writer = kernel->writer;
    put_barrier(kernel->mapping, private_copies->count);
    for (int i = 0; i < private_copies->count; i++) {
        const PrivateCopy *copy = &private_copies->items[i];
        pass_on_total(kernel, copy, begin_slots(kernel, copy));
        end_block(writer);
    }
}

static void update_slot(Lowering *kernel, const PrivateCopy *copy, Node *slot, Node *value) {
    Writer *writer = kernel->writer;
    if (copy->owned)
        put_store(writer, slot,
                  lower_binary(kernel, copy->combiner, put_load(writer, slot, 1, NULL), value),
                  NULL);
    else
        PUT(writer, atomic_code(copy->combiner), value->kind, slot, value);
}

void write_to_private_copy(Lowering *kernel, const PrivateCopy *copy, const Op *atomic,
                           const Point *point) {
    Writer *writer = kernel->writer;
    Node *values = spread(kernel, lower_element(kernel, operand(atomic, 0), point), point->lanes);
    Node *slots = spread(kernel, private_slots(kernel, atomic, point), point->lanes);
    Address address = lower_address(kernel, atomic, point);
    for (int lane = 0; lane < point->lanes; lane++) {
        Node *value = put_extract(writer, values, lane), *slot = put_extract(writer, slots, lane);
        Address one = address;
        one.offset.node = put_extract(writer, one.offset.node, lane);
        begin_if(writer, one.mask ? put_extract(writer, one.mask, lane) : put_bool(writer, true));
        begin_if(writer, put_binary(writer, LOOP_LESS, slot, slots_in_use(kernel, copy)));
        update_slot(kernel, copy, slot_at(kernel, copy, slot), value);
        begin_else(writer);
        PUT(writer, atomic_code(copy->combiner), value->kind, pointer_to_lane(writer, &one, lane),
            value);
        end_block(writer);
        end_block(writer);
    }
}
