/* Producers, and the copy engine. Producers run through the programs' loops and start the copies of
 * each factor as soon as a stage is empty; the computing threads wait until it is full. */
#include "lower/group/state.h"

typedef enum { STAGE_FULL, STAGE_EMPTY } StageState;

static Node *mbarrier_of(Group *group, const Factor *factor, StageState state, Node *slot) {
    int64_t offset = factor->mbarrier_offset + state * factor->buffer->stages * MBARRIER_BYTES;
    return put_offset(group->writer, shared_pointer(group, TYPE_U64, offset), slot);
}

static void begin_first_thread(Group *group) {
    begin_if(group->writer, put_with(group->writer, LOOP_EQUAL, group->thread, 0));
}

void initialise_mbarriers(Group *group) {
    begin_first_thread(group);
    for (int map = 0; map < group->plan->tensor_maps; map++)
        INSTRUCT(group, LOOP_PREFETCH_MAP, map, NULL);
    for (int i = 0; i < group->plan->factors.count; i++) {
        const Factor *factor = group->plan->factors.items[i];
        for (int slot = 0; is_produced(factor) && slot < factor->buffer->stages; slot++) {
            Node *full = mbarrier_of(group, factor, STAGE_FULL, put_i32(group, slot));
            Node *empty = mbarrier_of(group, factor, STAGE_EMPTY, put_i32(group, slot));
            INSTRUCT(group, LOOP_MBARRIER_INIT,
                     factor->feed == FEED_BULK ? 1 : group->plan->producer_threads, full);
            INSTRUCT(group, LOOP_MBARRIER_INIT, group->plan->threads >> WARP_BITS, empty);
        }
    }
    INSTRUCT(group, LOOP_ASYNC_FENCE, 0, NULL);
    end_block(group->writer);
    PUT(group->writer, LOOP_BARRIER, NO_KIND, NULL);
    group->writer->routine->awaits_earlier = group->plan->gpu->early_launch;
    if (group->plan->gpu->early_launch)
        INSTRUCT(group, LOOP_AWAIT_EARLIER, 0, NULL);
}

void start_rings(Group *group) {
    for (int i = 0; i < group->plan->factors.count; i++) {
        if (!is_produced(group->plan->factors.items[i]))
            continue;
        group->rings[i].slot = put_variable(group->writer, put_i32(group, 0));
        group->rings[i].parity = put_variable(group->writer, put_i32(group, 0));
    }
}

/* Returns the slot. Every stage starts empty, as if in the phase before the first. */
static Node *await_mbarrier(Group *group, const Factor *factor, StageState state) {
    const Ring *ring = &group->rings[factor->id];
    Node *slot = put_get(group->writer, ring->slot);
    Node *parity = put_with(group->writer, LOOP_XOR, put_get(group->writer, ring->parity),
                            state == STAGE_EMPTY);
    INSTRUCT(group, LOOP_MBARRIER_WAIT, 0, mbarrier_of(group, factor, state, slot), parity);
    return slot;
}

static void advance_ring(Group *group, const Factor *factor) {
    Writer *writer = group->writer;
    const Ring *ring = &group->rings[factor->id];
    Node *next = put_with(writer, LOOP_ADD, put_get(writer, ring->slot), 1);
    Node *wraps = put_with(writer, LOOP_EQUAL, next, factor->buffer->stages);
    put_set(writer, ring->slot, put_select(writer, wraps, put_i32(group, 0), next));
    put_set(writer, ring->parity,
            put_binary(writer, LOOP_XOR, put_get(writer, ring->parity),
                       put_convert(writer, wraps, TYPE_I32)));
}

static int add_tensor_map(Group *group, const Op *access, const Box *box, const Format *format) {
    const TensorNodes *nodes = tensor_nodes(group->lowering, access->tensor);
    TensorMap map = {.element = access->tensor->type,
                     .rank = box->rank,
                     .address = nodes->base,
                     .swizzle_bytes = format->swizzle_bytes,
                     .rounds = box->rounds};
    for (int i = 0; i < box->rank; i++) {
        map.extents[i] = nodes->extents[box->tensor_axes[i]];
        map.strides[i] = nodes->strides[box->tensor_axes[i]];
        map.steps[i] = box->steps[i];
        map.box[i] = box->lengths[i] * box->steps[i];
    }
    PUSH(group->context, group->writer->routine->tensor_maps, map);
    return group->writer->routine->tensor_maps.count - 1;
}

/* The i64 index, on one axis of its tensor, of the access's first element. */
static Node *first_element(Group *group, const Op *access, int axis) {
    Point origin = {.lanes = 1};
    for (int a = 0; a < accessed_shape(access)->rank; a++)
        origin.at[a] = uniform(put_i32(group, 0));
    return lower_element(group->lowering, index_operand(access, axis), &origin).node;
}

/* A map cannot be empty, so a box must avoid the one that stands for an empty scratch tensor. (An
 * empty argument is not aligned, so it has no map.) Returns NULL if it is known not to be empty. */
static Node *is_empty(Group *group, const Op *access) {
    Writer *writer = group->writer;
    Node *empty = NULL;
    for (int axis = 0; access->tensor->scratch && axis < access->tensor->rank; axis++) {
        if (index_in_bounds(group->lowering->plan->analysis, access, axis))
            continue;
        Node *none = put_with(writer, LOOP_EQUAL,
                              tensor_nodes(group->lowering, access->tensor)->extents[axis], 0);
        empty = empty ? put_binary(writer, LOOP_OR, empty, none) : none;
    }
    return empty;
}

/* What is far outside the tensor is moved to just outside it, and stays aligned. */
static Node *box_coordinate(Group *group, const Op *access, int axis, Node *empty) {
    enum { LONGER_THAN_ANY_BOX = 1 << 20 };
    Writer *writer = group->writer;
    Node *index = first_element(group, access, axis);
    Node *extent = tensor_nodes(group->lowering, access->tensor)->extents[axis];
    Node *beyond =
        put_with(writer, LOOP_ADD, put_with(writer, LOOP_OR, extent, CHUNK_BYTES - 1), 1);
    if (!index_in_bounds(group->lowering->plan->analysis, access, axis))
        index = put_with(writer, LOOP_MAXIMUM, put_binary(writer, LOOP_MINIMUM, index, beyond),
                         -LONGER_THAN_ANY_BOX);
    return put_convert(writer, empty ? put_select(writer, empty, beyond, index) : index, TYPE_I32);
}

/* A load if there is an mbarrier, else a store; one instruction for each panel. */
static void copy_box(Group *group, const Op *access, const Box *box, const Format *format,
                     Node *start, Node *mbarrier, Node *evict_first) {
    int map = add_tensor_map(group, access, box, format), first = mbarrier ? 2 : 1;
    Code code = evict_first ? LOOP_BULK_STREAM : mbarrier ? LOOP_BULK_LOAD : LOOP_BULK_STORE;
    Node *operands[4 + MAX_BOX_RANK] = {NULL, mbarrier};
    operands[first + box->rank] = evict_first;
    for (int i = 0; i < box->rank; i++)
        operands[first + i] =
            box_coordinate(group, access, box->tensor_axes[i], is_empty(group, access));
    for (int panel = 0; panel < format_panels(format); panel++) {
        operands[0] =
            put_offset(group->writer, start, put_i32(group, panel * format->rows * format->width));
        put_counted(group, code, NO_KIND, map, operands);
        operands[first] = put_with(group->writer, LOOP_ADD, operands[first], format->width);
    }
}

static void start_bulk_load(Group *group, const Factor *factor, Node *slot, Node *full) {
    const Format *format = &factor->buffer->format;
    int64_t bytes = format_panels(format) * format->element_bytes;
    for (int i = 0; i < factor->box.rank; i++)
        bytes *= factor->box.lengths[i];
    if (group->plan->gathers)
        begin_if(group->writer,
                 put_with(group->writer, LOOP_EQUAL, group->thread, group->plan->threads));
    INSTRUCT(group, LOOP_MBARRIER_EXPECT, bytes, full);
    const Op *load = factor->source->op;
    copy_box(group, load, &factor->box, format, stage_pointer(group, factor, slot), full,
             factor->evict_first
                 ? tensor_exceeds(group->lowering, load->tensor, group->plan->gpu->level2_bytes)
                 : NULL);
    end_blocks(group, group->plan->gathers);
}

static void produce_stage(Group *group, const Factor *factor) {
    Node *slot = await_mbarrier(group, factor, STAGE_EMPTY);
    Node *full = mbarrier_of(group, factor, STAGE_FULL, slot);
    if (factor->feed == FEED_BULK) {
        start_bulk_load(group, factor, slot, full);
    } else {
        start_copies(group, factor, slot);
        INSTRUCT(group, LOOP_MBARRIER_COPIED, 0, full);
    }
    advance_ring(group, factor);
}

static void produce_control(Group *group, const Op *op) {
    Lowering *lowering = group->lowering;
    Writer *writer = group->writer;
    Node *first = scalar_of(lowering, operand(op, 0));
    if (op->code == OP_IF) {
        begin_if(writer, first);
        produce_region(group, op->regions[0]);
        begin_else(writer);
        produce_region(group, op->regions[1]);
    } else {
        Counter counter = op->counters.items[0];
        Node *step, *stop = scalar_of(lowering, operand(op, 1));
        Node *trips = count_trips(lowering, counter, first, stop, &step);
        Node *trip = begin_for(writer, put_i64(writer, 0), trips, put_i64(writer, 1));
        trip->count = 1;
        lowering->scalars[op->regions[0]->arguments.items[0]->id] =
            enter_iteration(lowering, counter, first, stop, step, trip);
        produce_region(group, op->regions[0]);
    }
    end_block(writer);
}

void produce_region(Group *group, const Region *region) {
    foresee_scalars(group, region);
    for (const Op *op = region->first; op; op = op->next) {
        const GroupStep *step = step_for(group, op);
        for (int i = 0; i < step->factors.count; i++)
            if (is_produced(step->factors.items[i]))
                produce_stage(group, step->factors.items[i]);
        if (step->feeds)
            produce_control(group, op);
        if (step->leaves)
            lower_group_assert(group, op, true);
    }
}

/* Whether, on axis `i` of the box, it holds elements of the tensor that lie beyond the tile. */
static Node *overreaches(Group *group, const Op *access, const Box *box, const Format *format,
                         int i) {
    Writer *writer = group->writer;
    int axis = box->tensor_axes[i];
    Node *length = axis_length(group->lowering, accessed_shape(access)->axes[box->tile_axes[i]]);
    Node *short_tile =
        put_with(writer, LOOP_LESS, length, box->lengths[i] * (i ? 1 : format_panels(format)));
    Node *end = put_binary(writer, LOOP_ADD, first_element(group, access, axis), length);
    Node *extent = tensor_nodes(group->lowering, access->tensor)->extents[axis];
    return put_both(writer, short_tile, put_binary(writer, LOOP_LESS, end, extent));
}

/* The engine fills with zeros only outside the tensor, and a tile may end sooner. */
static void clear_padding(Group *group, const Factor *factor, Node *stage) {
    Writer *writer = group->writer;
    Node *dirty = NULL;
    for (int i = 0; i < factor->box.rank; i++)
        if (factor->box.tile_axes[i] == factor->depth)
            dirty =
                overreaches(group, factor->source->op, &factor->box, &factor->buffer->format, i);
    if (!dirty || is_false(dirty))
        return;
    begin_if(writer, dirty);
    Cursor cursor = cursor_of(group, factor->thread_loop);
    cursor.padding = true;
    int loops = begin_blocks(&cursor, UINT32_MAX);
    EACH_POINT(index, &cursor) {
        Offsets offsets = offsets_of(cursor.layout, index);
        Node *inside = inside_shape(&cursor, offsets, 1u << factor->depth);
        if (!inside)
            continue;
        Point point = point_at(&cursor, offsets);
        point.mask = put_both(writer, put_not(writer, inside), inside_extents(&cursor, offsets));
        write_stage(group, factor->buffer, stage, &point,
                    put_constant(writer, vector_kind(factor->source->type, cursor.lanes), 0));
    }
    end_blocks(group, loops);
    INSTRUCT(group, LOOP_ASYNC_FENCE, 0, NULL);
    put_barrier(group, true);
    end_block(writer);
}

void await_stage(Group *group, const Factor *factor) {
    Node *stage = stage_pointer(group, factor, await_mbarrier(group, factor, STAGE_FULL));
    group->rings[factor->id].stage = stage;
    if (factor->feed == FEED_BULK)
        clear_padding(group, factor, stage);
    else if (factor->fenced)
        INSTRUCT(group, LOOP_ASYNC_FENCE, 0, NULL);
}

void release_factor(Group *group, const Factor *factor) {
    if (!is_produced(factor))
        return;
    Node *empty = mbarrier_of(group, factor, STAGE_EMPTY,
                              put_get(group->writer, group->rings[factor->id].slot));
    INSTRUCT(group, LOOP_MBARRIER_ARRIVE, 0, empty);
    advance_ring(group, factor);
}

void await_bulk_stores(Group *group) {
    begin_first_thread(group);
    INSTRUCT(group, LOOP_BULK_WAIT, 0, NULL);
    end_block(group->writer);
}

/* Where the engine would write more than the tile, the threads store it after all. */
void lower_bulk_store(Group *group, const Op *store) {
    Writer *writer = group->writer;
    const GroupStep *step = step_for(group, store);
    const Format *format = &step->buffer->format;
    await_bulk_stores(group);
    put_barrier(group, true);
    stage_store(group, store);
    INSTRUCT(group, LOOP_ASYNC_FENCE, 0, NULL);
    put_barrier(group, true);
    /* The engine also refuses to store at a negative coordinate. */
    Node *unfit = put_bool(writer, false);
    for (int i = 0; i < step->box.rank; i++) {
        Node *first = first_element(group, store, step->box.tensor_axes[i]);
        unfit = put_binary(writer, LOOP_OR, unfit, put_with(writer, LOOP_LESS, first, 0));
        if (step->box.tile_axes[i] != NO_AXIS)
            unfit = put_binary(writer, LOOP_OR, unfit,
                               overreaches(group, store, &step->box, format, i));
    }
    begin_if(writer, unfit);
    store_rows(group, store);
    begin_else(writer);
    begin_first_thread(group);
    copy_box(group, store, &step->box, format, buffer_start(group, step->buffer), NULL, NULL);
    end_blocks(group, 2);
}

static Node *own_warpgroup(Group *group) {
    return put_with(group->writer, LOOP_SHIFT_RIGHT, group->warp_start, WARPGROUP_THREAD_BITS);
}

void wait_for_peer(Group *group) {
    INSTRUCT(group, LOOP_PING_PONG_WAIT, 0, own_warpgroup(group));
    group->peer_waits = true;
}

void release_peer(Group *group) {
    Node *other = put_with(group->writer, LOOP_XOR, own_warpgroup(group), 1);
    INSTRUCT(group, LOOP_PING_PONG_RELEASE, 0, other);
    group->peer_waits = false;
}

void bracket_ping_pong(Group *group, int warpgroup) {
    if (!group->plan->ping_pong)
        return;
    begin_if(group->writer, put_with(group->writer, LOOP_EQUAL, own_warpgroup(group), warpgroup));
    (warpgroup ? release_peer : wait_for_peer)(group);
    end_block(group->writer);
    group->peer_waits = false;
}
