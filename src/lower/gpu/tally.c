#include "lower/gpu/tally.h"

#include "lower/atomic.h"

static Node *slot_at(Writer *writer, const Tally *tally, Node *index) {
    Node *slots = put_node(writer, (Node){.code = LOOP_SHARED,
                                          .kind = pointer_kind(tally->tensor->type, SPACE_SHARED),
                                          .count = tally->place});
    return put_offset(writer, slots, put_convert(writer, index, TYPE_I32));
}

static void combine_into(Writer *writer, const Tally *tally, Node *place, Node *value) {
    PUT(writer, atomic_code(tally->combiner), value->kind, place, value);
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
        put_store(writer, slot_at(writer, tally, slot), tally_start(writer, tally), NULL);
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
        Node *slot = begin_slots(kernel, tally);
        pass_on_total(kernel, tally, slot, put_load(writer, slot_at(writer, tally, slot), 1, NULL));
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
        combine_into(writer, tally, tallied_element(kernel, tally, index), value);
        end_block(writer);
        end_block(writer);
    }
}

bool write_to_tally(Lowering *kernel, const Tallies *tallies, const Op *atomic,
                    const Point *point) {
    const Tally *tally = find_tally(tallies, atomic->tensor);
    if (tally)
        write_lanes(kernel, tally, atomic, point);
    return tally;
}
