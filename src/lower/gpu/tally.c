#include "lower/gpu/tally.h"

#include "ir/scalar.h"

/* What changes no value that it is combined with: for a sum of floats that is -0.0. */
static Node *neutral(Writer *writer, const Tally *tally) {
    ElementType type = tally->tensor->type;
    if (tally->combiner == OP_ADD && is_float(type))
        return put_float(writer, type, -0.0);
    return put_constant(writer, scalar_kind(type), combiner_identity(tally->combiner, type));
}

static Node *slot_at(Writer *writer, const Tally *tally, Node *index) {
    Node *slots = put_node(writer, (Node){.code = LOOP_SHARED,
                                          .kind = pointer_kind(tally->tensor->type, SPACE_SHARED),
                                          .count = tally->offset});
    return put_offset(writer, slots, put_convert(writer, index, TYPE_I32));
}

static Node *element_at(Lowering *kernel, const Tally *tally, Node *index) {
    const TensorNodes *tensor = tensor_nodes(kernel, tally->tensor);
    return put_offset(kernel->writer, tensor->base,
                      put_binary(kernel->writer, LOOP_MULTIPLY, index, tensor->strides[0]));
}

static void combine_into(Writer *writer, const Tally *tally, Node *place, Node *value) {
    Code code = tally->combiner == OP_ADD       ? LOOP_ATOMIC_ADD
                : tally->combiner == OP_MINIMUM ? LOOP_ATOMIC_MINIMUM
                                                : LOOP_ATOMIC_MAXIMUM;
    PUT(writer, code, value->kind, place, value);
}

/* Begins a loop over this thread's share of the slots that stand for an element. */
static Node *begin_slots(Lowering *kernel, const Tally *tally) {
    Writer *writer = kernel->writer;
    Node *thread = PUT(writer, LOOP_THREAD_INDEX, scalar_kind(TYPE_I32), NULL);
    Node *extent = tensor_nodes(kernel, tally->tensor)->extents[0];
    Node *slot = begin_for(writer, put_convert(writer, thread, TYPE_I64),
                           put_with(writer, LOOP_MINIMUM, extent, tally->slots),
                           put_i64(writer, writer->routine->threads));
    slot->count = 1;
    return slot;
}

void open_tallies(Lowering *kernel, const Tallies *tallies) {
    Writer *writer = kernel->writer;
    for (int i = 0; i < tallies->count; i++) {
        const Tally *tally = &tallies->items[i];
        Node *slot = begin_slots(kernel, tally);
        put_store(writer, slot_at(writer, tally, slot), neutral(writer, tally), NULL);
        end_block(writer);
    }
    if (tallies->count)
        PUT(writer, LOOP_BARRIER, NO_KIND, NULL);
}

void close_tallies(Lowering *kernel, const Tallies *tallies) {
    Writer *writer = kernel->writer;
    if (tallies->count)
        PUT(writer, LOOP_BARRIER, NO_KIND, NULL);
    for (int i = 0; i < tallies->count; i++) {
        const Tally *tally = &tallies->items[i];
        ElementType bits = integer_type(element_bytes(tally->tensor->type), false);
        Node *slot = begin_slots(kernel, tally);
        Node *total = put_load(writer, slot_at(writer, tally, slot), 1, NULL);
        begin_if(writer, put_binary(writer, LOOP_NOT_EQUAL, put_retype(writer, total, bits),
                                    put_retype(writer, neutral(writer, tally), bits)));
        combine_into(writer, tally, element_at(kernel, tally, slot), total);
        end_block(writer);
        end_block(writer);
    }
}

static void write_lanes(Lowering *kernel, const Tally *tally, const Op *atomic,
                        const Point *point) {
    Writer *writer = kernel->writer;
    Node *values = spread(kernel, lower_element(kernel, operand(atomic, 0), point), point->lanes);
    Node *indexes = spread(kernel, lower_element(kernel, operand(atomic, 1), point), point->lanes);
    Node *mask = lower_address(kernel, atomic, point).mask;
    for (int lane = 0; lane < point->lanes; lane++) {
        Node *value = put_extract(writer, values, lane),
             *index = put_extract(writer, indexes, lane);
        begin_if(writer, mask ? put_extract(writer, mask, lane) : put_bool(writer, true));
        begin_if(writer, put_with(writer, LOOP_LESS, index, tally->slots));
        combine_into(writer, tally, slot_at(writer, tally, index), value);
        begin_else(writer);
        combine_into(writer, tally, element_at(kernel, tally, index), value);
        end_block(writer);
        end_block(writer);
    }
}

bool write_to_tally(Lowering *kernel, const Tallies *tallies, const Op *atomic,
                    const Point *point) {
    for (int i = 0; i < tallies->count; i++) {
        if (tallies->items[i].tensor == atomic->tensor) {
            write_lanes(kernel, &tallies->items[i], atomic, point);
            return true;
        }
    }
    return false;
}
