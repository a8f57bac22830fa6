/* Scales that come through shared memory with a product's factors (plan/group/staged_scales.c). */
#include "lower/group/state.h"

enum { FEW_SCALE_BITS = 3 /* of a thread's distinct elements */ };

static void copy_scale(Group *group, const StagedScale *scale, Node *slot) {
    Writer *writer = group->writer;
    const Shape *shape = &result_of(scale->load)->shape;
    int threads = group->plan->producer_threads;
    int64_t words = scale->buffer->format.extents.at[0];
    Node *stage = stage_pointer(group, scale->buffer, slot);
    for (int64_t first = 0; first < words; first += threads) {
        Node *word = put_with(writer, LOOP_ADD,
                              put_with(writer, LOOP_AND, group->thread, threads - 1), first);
        Point point = {.lanes = 1};
        for (int axis = 0; axis < shape->rank; axis++)
            point.at[axis] = uniform(put_i32(group, 0));
        point.at[scale->axis] = uniform(put_with(writer, LOOP_SHIFT_LEFT, word, scale->run_bits));
        point.mask = put_binary(writer, LOOP_LESS, point.at[scale->axis].node,
                                length_of(group, shape->axes[scale->axis]));
        Address address = lower_address(group->lowering, scale->load, &point);
        /* With no bytes to copy, the address is not used, and the word is 0. */
        Node *bytes = put_select(writer, put_both(writer, address.mask, point.mask),
                                 put_i32(group, COPIED_WORD_BYTES), put_i32(group, 0));
        bool partly = words - first < threads;
        if (partly)
            begin_if(writer, put_with(writer, LOOP_LESS, word, words));
        INSTRUCT(group, LOOP_COPY_WORD, 0, put_offset(writer, stage, word),
                 put_offset(writer, address.base, address.offset.node), bytes);
        end_blocks(group, partly);
    }
}

void copy_scales(Group *group, const Factor *host, Node *slot) {
    for (int i = 0; i < host->scales.count; i++)
        copy_scale(group, &host->scales.items[i], slot);
}

static Node **read_scale(Group *group, const StagedScale *scale, Node *slot, int repeats) {
    Writer *writer = group->writer;
    Cursor cursor = cursor_of(group, step_for(group, scale->load)->thread_loop);
    cursor.lanes = repeats ? 1 : cursor.lanes;
    Node *start =
        put_offset(writer, stage_pointer(group, scale->buffer, slot),
                   put_with(writer, LOOP_SHIFT_RIGHT, cursor.bases[scale->axis], scale->run_bits));
    Node **values = NEW_ARRAY(group->context, Node *, register_count(cursor.layout));
    EACH_POINT(index, &cursor) {
        if (index & repeats) {
            values[index] = values[index & ~repeats];
            continue;
        }
        int64_t word = offsets_of(cursor.layout, index).at[scale->axis] >> scale->run_bits;
        Node *words = load_aligned(group, put_offset(writer, start, put_i32(group, word)),
                                   cursor.lanes, NULL);
        for (int lane = 0; lane < cursor.lanes; lane++)
            values[index + lane] = put_extract(writer, words, lane);
    }
    return values;
}

void read_scales(Group *group, const Op *mma, bool many) {
    for (int i = 0; i < group->plan->factors.count; i++) {
        const Factor *host = group->plan->factors.items[i];
        for (int s = 0; host->place->parent == mma->parent && s < host->scales.count; s++) {
            const StagedScale *scale = &host->scales.items[s];
            const ThreadLayout *layout = &step_for(group, scale->load)->thread_loop->layout;
            int repeats = repeated_registers(group->lowering->plan, scale->load, layout);
            if (many ==
                (layout->registers.count - __builtin_popcount((unsigned)repeats) > FEW_SCALE_BITS))
                group->registers[result_of(scale->load)->id] =
                    read_scale(group, scale, put_get(group->writer, group->rings[i].slot), repeats);
        }
    }
}
