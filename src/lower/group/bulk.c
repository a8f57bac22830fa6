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

void begin_elected(Group *group, Node *first) {
    Writer *writer = group->writer;
    Node *elected = PUT(writer, LOOP_ELECT, scalar_kind(TYPE_I32), NULL);
    begin_if(writer, put_both(writer, put_binary(writer, LOOP_EQUAL, group->warp_start, first),
                              put_with(writer, LOOP_NOT_EQUAL, elected, 0)));
}

int count_readers(const Group *group, const Factor *factor) {
    return factor->sliced_axis ? group->plan->cluster.sides[factor->side].size : 1;
}

Node *patch_start(Group *group) {
    return put_with(group->writer, LOOP_MULTIPLY, group->depth_part,
                    patch_size(group->plan->cluster));
}

Node *reader_ranks(Group *group, const Factor *factor) {
    Writer *writer = group->writer;
    int across = group->plan->cluster.sides[0].size, line = 0;
    for (int i = 0; i < count_readers(group, factor); i++)
        line |= 1 << (factor->side ? i * across : i);
    Node *first =
        factor->side ? group->places[0] : put_with(writer, LOOP_MULTIPLY, group->places[1], across);
    return put_binary(writer, LOOP_SHIFT_LEFT, put_i32(group, line),
                      put_binary(writer, LOOP_ADD, patch_start(group), first));
}

/* Whether every producer copies some of a stage. */
static bool is_gathered(const Factor *factor) {
    return factor->feed == FEED_GATHER || factor->scales.count;
}

/* How many factors have this one's ring, and how many groups release each of its stages. */
typedef struct {
    int factors, groups;
} RingUsers;

static RingUsers users_of(const Group *group, const Factor *factor) {
    const Factor *leader = factor->leader ? factor->leader : factor;
    RingUsers users = {0, 1};
    for (int i = 0; i < group->plan->factors.count; i++) {
        const Factor *each = group->plan->factors.items[i];
        if (each == leader || each->leader == leader)
            users =
                (RingUsers){users.factors + 1,
                            each->sliced_axis ? patch_size(group->plan->cluster) : users.groups};
    }
    return users;
}

/* The next kernel's groups would take the multiprocessors that this one leaves idle. That moves its
 * programs away from the part of the level 2 cache that has their factors, which large ones mind.
 */
static void admit_next_kernel(Group *group) {
    enum { SHARE_OF_CACHE = 8 };
    Lowering *host = group->lowering->host;
    Node *large = put_bool(host->writer, false);
    for (int i = 0; i < group->plan->factors.count; i++) {
        const Factor *factor = group->plan->factors.items[i];
        if (factor->feed == FEED_BULK)
            large = put_binary(host->writer, LOOP_OR, large,
                               tensor_exceeds(host, factor->source->op->tensor,
                                              group->plan->gpu->level2_bytes / SHARE_OF_CACHE));
    }
    begin_if(group->writer, put_not(group->writer, capture(group->lowering, large)));
    INSTRUCT(group, LOOP_LAUNCH_NEXT, 0, NULL);
    end_block(group->writer);
}

void initialise_mbarriers(Group *group) {
    begin_first_thread(group);
    for (int map = 0; map < group->plan->tensor_maps; map++)
        INSTRUCT(group, LOOP_PREFETCH_MAP, map, NULL);
    for (int i = 0; i < group->plan->factors.count; i++) {
        const Factor *factor = group->plan->factors.items[i];
        RingUsers users = users_of(group, factor);
        for (int slot = 0; is_produced(factor) && !factor->leader && slot < factor->buffer->stages;
             slot++) {
            Node *full = mbarrier_of(group, factor, STAGE_FULL, put_i32(group, slot));
            Node *empty = mbarrier_of(group, factor, STAGE_EMPTY, put_i32(group, slot));
            INSTRUCT(group, LOOP_MBARRIER_INIT,
                     (factor->feed == FEED_BULK ? users.factors : 0) +
                         (is_gathered(factor) ? group->plan->producer_threads : 0),
                     full);
            INSTRUCT(group, LOOP_MBARRIER_INIT, (group->plan->threads >> WARP_BITS) * users.groups,
                     empty);
        }
    }
    if (group->plan->split)
        expect_parts(group);
    INSTRUCT(group, LOOP_ASYNC_FENCE, 0, NULL);
    end_block(group->writer);
    PUT(group->writer, LOOP_BARRIER, NO_KIND, NULL);
    if (cluster_size(group->plan->cluster) > 1)
        INSTRUCT(group, LOOP_CLUSTER_BARRIER, 0, NULL);
    group->writer->routine->awaits_earlier = group->plan->gpu->early_launch;
    if (group->plan->admits_next)
        admit_next_kernel(group);
}

void start_rings(Group *group) {
    for (int i = 0; i < group->plan->factors.count; i++) {
        const Factor *factor = group->plan->factors.items[i];
        if (factor->leader)
            group->rings[i] = group->rings[factor->leader->id];
        if (!is_produced(factor) || factor->leader)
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
    if (factor->leader)
        return slot;
    if (ring->arrived)
        begin_if(group->writer,
                 put_with(group->writer, LOOP_EQUAL, put_get(group->writer, ring->arrived), 0));
    INSTRUCT(group, LOOP_MBARRIER_WAIT, 0, mbarrier_of(group, factor, state, slot), parity);
    end_blocks(group, ring->arrived != NULL);
    return slot;
}

/* `parity` receives that slot's. */
static Node *next_slot(Group *group, const Factor *factor, Node **parity) {
    Writer *writer = group->writer;
    const Ring *ring = &group->rings[factor->id];
    Node *next = put_with(writer, LOOP_ADD, put_get(writer, ring->slot), 1);
    Node *wraps = put_with(writer, LOOP_EQUAL, next, factor->buffer->stages);
    *parity = put_binary(writer, LOOP_XOR, put_get(writer, ring->parity),
                         put_convert(writer, wraps, TYPE_I32));
    return put_select(writer, wraps, put_i32(group, 0), next);
}

static void step_ring(Group *group, const Factor *factor) {
    Node *parity, *slot = next_slot(group, factor, &parity);
    put_set(group->writer, group->rings[factor->id].slot, slot);
    put_set(group->writer, group->rings[factor->id].parity, parity);
}

Node *peek_at_ring(Group *group, const Factor *factor, Node **full) {
    Node *parity, *slot = next_slot(group, factor, &parity);
    *full = PUT(group->writer, LOOP_MBARRIER_TEST, scalar_kind(TYPE_I32),
                mbarrier_of(group, factor, STAGE_FULL, slot), parity);
    return slot;
}

void advance_ring(Group *group, const Factor *factor) {
    if (!factor->followed)
        step_ring(group, factor);
}

int add_tensor_map(Group *group, const Op *access, const Box *box, const Format *format) {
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

/* The i64 index, on axis `i` of the box, of its first element. */
static Node *first_element(Group *group, const BoxCopy *copy, int i) {
    Point origin = {.lanes = 1};
    for (int a = 0; a < accessed_shape(copy->access)->rank; a++)
        origin.at[a] = uniform(copy->origin ? copy->origin[a] : put_i32(group, 0));
    return lower_element(group->lowering, index_operand(copy->access, copy->box->tensor_axes[i]),
                         &origin)
        .node;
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

static Node *beyond_tensor(Group *group, const BoxCopy *copy, int i) {
    Node *extent =
        tensor_nodes(group->lowering, copy->access->tensor)->extents[copy->box->tensor_axes[i]];
    return put_with(group->writer, LOOP_ADD,
                    put_with(group->writer, LOOP_OR, extent, CHUNK_BYTES - 1), 1);
}

/* What is far outside the tensor is moved to just outside it, and stays aligned. */
Node *box_coordinate(Group *group, const BoxCopy *copy, int i) {
    enum { LONGER_THAN_ANY_BOX = 1 << 20 };
    Writer *writer = group->writer;
    const Op *access = copy->access;
    int axis = copy->box->tensor_axes[i];
    Node *index = first_element(group, copy, i), *empty = is_empty(group, access);
    Node *beyond = beyond_tensor(group, copy, i);
    if (!index_in_bounds(group->lowering->plan->analysis, access, axis))
        index = put_with(writer, LOOP_MAXIMUM, put_binary(writer, LOOP_MINIMUM, index, beyond),
                         -LONGER_THAN_ANY_BOX);
    return put_convert(writer, empty ? put_select(writer, empty, beyond, index) : index, TYPE_I32);
}

/* One instruction for each panel. Its operands are `start`, any others before `first`, and the
 * coordinates from there on. */
static void copy_panels(Group *group, const BoxCopy *copy, Code code, Node **operands, int first) {
    const Format *format = copy->format;
    Node *start = operands[0];
    for (int panel = 0; panel < format_panels(format); panel++) {
        operands[0] =
            put_offset(group->writer, start, put_i32(group, panel * format->rows * format->width));
        put_counted(group, code, NO_KIND, copy->map, operands);
        operands[first] = put_with(group->writer, LOOP_ADD, operands[first], format->width);
    }
}

void store_box(Group *group, const BoxCopy *copy, Node *start, Node *const *coordinates) {
    Node *operands[2 + MAX_BOX_RANK] = {start};
    for (int i = 0; i < copy->box->rank; i++)
        operands[1 + i] = coordinates ? coordinates[i] : box_coordinate(group, copy, i);
    copy_panels(group, copy, copy->access->code == OP_ATOMIC ? LOOP_BULK_ADD : LOOP_BULK_STORE,
                operands, 1);
}

static int count_boxes(const Factor *factor) {
    return factor->box.pages ? factor->box.pages : 1;
}

/* The warps of producers that each copy a share of them. */
static int count_copiers(const Group *group, const Factor *factor) {
    return group->plan->shares_pages && has_many_pages(factor)
               ? group->plan->producer_threads >> WARP_BITS
               : 1;
}

/* Along the axis of pages, where the thread's box of that number starts. */
static Node *page_start(Group *group, const Factor *factor, int number) {
    Writer *writer = group->writer;
    int copiers = count_copiers(group, factor);
    Node *warp =
        put_with(writer, LOOP_AND, put_with(writer, LOOP_SHIFT_RIGHT, group->warp_start, WARP_BITS),
                 copiers - 1);
    return put_with(writer, LOOP_MULTIPLY,
                    copiers > 1 ? put_with(writer, LOOP_ADD, warp, number * copiers)
                                : put_i32(group, number),
                    factor->buffer->format.extents.at[factor->box.page_axis] / count_boxes(factor));
}

/* Opens a block for the first producer alone, if others come here too. Returns whether it has. */
static bool begin_first_producer(Group *group, bool others_come) {
    Node *first = put_i32(group, group->plan->teams * group->plan->threads);
    if (others_come && group->plan->gathers)
        begin_elected(group, first);
    else if (others_come) /* each warp has elected one already */
        begin_if(group->writer, put_binary(group->writer, LOOP_EQUAL, group->warp_start, first));
    return others_come;
}

/* The box's coordinates, or those in each page in turn. A page beyond a short tile is put outside
 * the tensor, and gives zeros. */
static Node **locate_boxes(Group *group, const Factor *factor) {
    Writer *writer = group->writer;
    const Box *box = &factor->box;
    const Shape *shape = &factor->source->shape;
    int count = count_boxes(factor) / count_copiers(group, factor), paged = box->page_axis;
    Node **coordinates = NEW_ARRAY(group->context, Node *, count * box->rank);
    Node *origin[MAX_RANK];
    for (int axis = 0; axis < shape->rank; axis++)
        origin[axis] = put_i32(group, 0);
    BoxCopy copy = {factor->source->op, box, .origin = origin};
    for (int page = 0; page < count; page++) {
        Node *first = page_start(group, factor, page);
        Node *missing = box->pages ? put_binary(writer, LOOP_LESS_EQUAL,
                                                length_of(group, shape->axes[paged]), first)
                                   : put_bool(writer, false);
        origin[paged] = put_select(writer, missing, put_i32(group, 0), first);
        for (int i = 0; i < box->rank; i++) {
            Node *coordinate = box_coordinate(group, &copy, i);
            if (box->pages && box->tile_axes[i] == paged)
                coordinate = put_select(
                    writer, missing, put_convert(writer, beyond_tensor(group, &copy, i), TYPE_I32),
                    coordinate);
            coordinates[page * box->rank + i] = coordinate;
        }
    }
    return coordinates;
}

/* In a cluster each group loads its slice for all, and expects the whole box. */
static void load_box(Group *group, const Factor *factor, const BoxCopy *copy,
                     Node *const *coordinates, Node *start, Node *full) {
    Writer *writer = group->writer;
    const Box *box = copy->box;
    int sliced = factor->sliced_axis;
    Node *operands[4 + MAX_BOX_RANK] = {start, full};
    for (int i = 0; i < box->rank; i++)
        operands[2 + i] = coordinates[i];
    if (sliced) {
        Node *first =
            put_with(writer, LOOP_MULTIPLY, group->places[factor->side], box->lengths[sliced]);
        int64_t stride = copy->format->row_strides[box->tile_axes[sliced]] * copy->format->width;
        operands[0] = put_offset(writer, start, put_with(writer, LOOP_MULTIPLY, first, stride));
        operands[2 + sliced] = put_binary(writer, LOOP_ADD, operands[2 + sliced], first);
        operands[2 + box->rank] = reader_ranks(group, factor);
    } else if (factor->evict_first) {
        operands[2 + box->rank] =
            capture(group->lowering, tensor_exceeds(group->lowering->host, copy->access->tensor,
                                                    group->plan->gpu->level2_bytes));
    }
    copy_panels(group, copy,
                sliced                ? LOOP_BULK_MULTICAST
                : factor->evict_first ? LOOP_BULK_STREAM
                                      : LOOP_BULK_LOAD,
                operands, 2);
}

static int64_t box_bytes(const Factor *factor) {
    const Format *format = &factor->buffer->format;
    int64_t bytes = count_boxes(factor) * format_panels(format) * format->element_bytes;
    for (int i = 0; i < factor->box.rank; i++)
        bytes *= factor->box.lengths[i];
    return bytes;
}

static void load_boxes(Group *group, const Factor *factor, Node *const *coordinates, Node *slot,
                       Node *full) {
    const Op *load = factor->source->op;
    const Format *format = &factor->buffer->format;
    Box box = factor->box;
    box.lengths[factor->sliced_axis] /= count_readers(group, factor);
    BoxCopy copy = {load, &box, format, .map = add_tensor_map(group, load, &box, format)};
    Node *stage = stage_pointer(group, factor->buffer, slot);
    int64_t stride = format->row_strides[box.page_axis] * format->width;
    for (int page = 0; page < count_boxes(factor) / count_copiers(group, factor); page++) {
        Node *offset =
            put_with(group->writer, LOOP_MULTIPLY, page_start(group, factor, page), stride);
        load_box(group, factor, &copy, coordinates + page * box.rank,
                 put_offset(group->writer, stage, offset), full);
    }
}

static void start_bulk_load(Group *group, const Factor *factor, Node *const *coordinates,
                            Node *slot, Node *full) {
    Factor *const *vectors = factor->vectors.items;
    int64_t bytes = box_bytes(factor);
    for (int i = 0; i < factor->vectors.count; i++)
        bytes += box_bytes(vectors[i]);
    bool shared = count_copiers(group, factor) > 1;
    bool alone = begin_first_producer(group, shared);
    INSTRUCT(group, LOOP_MBARRIER_EXPECT, bytes, full);
    if (!shared)
        load_boxes(group, factor, coordinates, slot, full);
    for (int i = 0; i < factor->vectors.count; i++)
        load_boxes(group, vectors[i], locate_boxes(group, vectors[i]), slot, full);
    end_blocks(group, alone);
    if (shared)
        load_boxes(group, factor, coordinates, slot, full);
}

void await_empty_stage(Group *group, const Factor *factor) {
    await_mbarrier(group, factor, STAGE_EMPTY);
}

/* Boxes are located before the wait, which hides the time to read a table of pages. */
static void produce_stage(Group *group, const Factor *factor) {
    /* A warp that has no share must not wait, as the ring could lap it. */
    bool alone =
        begin_first_producer(group, group->plan->gathers ? !is_gathered(factor)
                                                         : group->plan->shares_pages &&
                                                               count_copiers(group, factor) == 1);
    Node **coordinates = factor->feed == FEED_BULK ? locate_boxes(group, factor) : NULL;
    Node *slot = put_get(group->writer, group->rings[factor->id].slot);
    Node *full = mbarrier_of(group, factor, STAGE_FULL, slot);
    if (coordinates) {
        await_empty_stage(group, factor);
        bool first = begin_first_producer(group, is_gathered(factor));
        if (factor->trims)
            load_if_short(group, factor, stage_pointer(group, factor->buffer, slot), full);
        start_bulk_load(group, factor, coordinates, slot, full);
        end_blocks(group, factor->trims + first);
        copy_scales(group, factor, slot);
    } else {
        gather_stage(group, factor, slot);
    }
    if (is_gathered(factor))
        INSTRUCT(group, LOOP_MBARRIER_COPIED, 0, full);
    end_blocks(group, alone);
    forget_elements(group->lowering);
}

void release_stage(Group *group, const Factor *factor, Node *slot) {
    int groups = users_of(group, factor).groups;
    if (!factor->followed)
        INSTRUCT(group, groups > 1 ? LOOP_MBARRIER_ARRIVE_ALL : LOOP_MBARRIER_ARRIVE, groups,
                 mbarrier_of(group, factor, STAGE_EMPTY, slot),
                 groups > 1 ? patch_start(group) : NULL);
}

static void visit_stage(Group *group, const Factor *factor, StageAction action) {
    if (action == STAGES_PRODUCE)
        produce_stage(group, factor);
    else if (action == STAGES_DISCARD)
        release_stage(group, factor, await_mbarrier(group, factor, STAGE_FULL));
    advance_ring(group, factor);
}

static void visit_control(Group *group, const Op *op, StageAction action) {
    Lowering *lowering = group->lowering;
    Writer *writer = group->writer;
    Node *first = scalar_of(lowering, operand(op, 0));
    if (op->code == OP_IF) {
        begin_if(writer, first);
        visit_stages(group, op->regions[0], action);
        begin_else(writer);
        visit_stages(group, op->regions[1], action);
    } else {
        Counter counter = op->counters.items[0];
        Node *step, *stop = scalar_of(lowering, operand(op, 1));
        Node *trips = count_trips(lowering, counter, first, stop, &step);
        Node *from = first_trip(group, op, &trips);
        Node *trip = begin_for(writer, from, trips, put_i64(writer, 1));
        trip->count = 1;
        lowering->scalars[op->regions[0]->arguments.items[0]->id] =
            enter_iteration(lowering, counter, first, stop, step, trip);
        visit_stages(group, op->regions[0], action);
    }
    end_block(writer);
}

void visit_stages(Group *group, const Region *region, StageAction action) {
    foresee_scalars(group, region);
    for (const Op *op = region->first; op; op = op->next) {
        const GroupStep *step = step_for(group, op);
        for (int i = 0; i < step->factors.count; i++)
            if (is_produced(step->factors.items[i]))
                visit_stage(group, step->factors.items[i], action);
        if (step->feeds)
            (step->nested ? visit_nest : visit_control)(group, op, action);
        if (step->leaves)
            lower_group_assert(group, op, true);
    }
}

void await_cluster(Group *group) {
    for (int i = 0; i < group->plan->factors.count; i++) {
        const Factor *factor = group->plan->factors.items[i];
        if (factor->leader || users_of(group, factor).groups == 1)
            continue;
        begin_for(group->writer, put_i32(group, 0), put_i32(group, factor->buffer->stages),
                  put_i32(group, 1))
            ->count = 1;
        await_mbarrier(group, factor, STAGE_EMPTY);
        step_ring(group, factor);
        end_block(group->writer);
    }
}

/* Whether the access follows a span to the end of the tensor's axis, in boxes that divide its
 * tiles.
 */
static bool ends_with_tensor(Group *group, const BoxCopy *copy, int i, int64_t length) {
    Lowering *lowering = group->lowering;
    int axis = copy->box->tile_axes[i];
    const Span *span = accessed_shape(copy->access)->axes[axis].span;
    if (!span)
        return false;
    const Value *counter = span->loop->regions[0]->arguments.items[span->counter];
    const Value *stop = operand(span->loop, 2 * span->counter + 1);
    BoxCopy whole = {copy->access, .box = copy->box};
    int64_t size = lowering->plan->spans[span->id].size, origin;
    bool divides = copy->origin && known_integer(copy->origin[axis], &origin)
                       ? origin + length <= size
                       : size % length == 0;
    return divides && first_element(group, &whole, i) == scalar_of(lowering, counter) &&
           scalar_of(lowering, stop) ==
               tensor_nodes(lowering, copy->access->tensor)->extents[copy->box->tensor_axes[i]];
}

/* Whether, on axis `i` of the box, it holds elements of the tensor that lie beyond the tile. */
static Node *overreaches(Group *group, const BoxCopy *copy, int i) {
    Writer *writer = group->writer;
    const Box *box = copy->box;
    int64_t reach = box->lengths[i] * (i ? 1 : format_panels(copy->format));
    if (!box->pages && ends_with_tensor(group, copy, i, reach))
        return put_bool(writer, false);
    Node *length =
        axis_length(group->lowering, accessed_shape(copy->access)->axes[box->tile_axes[i]]);
    if (box->pages && box->tile_axes[i] == box->page_axis)
        return put_with(writer, LOOP_NOT_EQUAL, put_with(writer, LOOP_AND, length, reach - 1), 0);
    if (copy->origin)
        length = put_binary(writer, LOOP_SUBTRACT, length,
                            put_convert(writer, copy->origin[box->tile_axes[i]], TYPE_I64));
    Node *short_tile = put_with(writer, LOOP_LESS, length, reach);
    Node *end = put_binary(writer, LOOP_ADD, first_element(group, copy, i), length);
    Node *extent =
        tensor_nodes(group->lowering, copy->access->tensor)->extents[box->tensor_axes[i]];
    return put_binary(writer, LOOP_AND, short_tile, put_binary(writer, LOOP_LESS, end, extent));
}

/* The engine fills with zeros only outside the tensor, and a tile may end sooner. */
static void clear_padding(Group *group, const Factor *factor, Node *stage) {
    Writer *writer = group->writer;
    Node *dirty = put_bool(writer, false);
    BoxCopy copy = {factor->source->op, &factor->box, .format = &factor->buffer->format};
    for (int i = 0; i < factor->box.rank; i++)
        if (factor->box.tile_axes[i] != NO_AXIS && factor->depths >> factor->box.tile_axes[i] & 1)
            dirty = put_binary(writer, LOOP_OR, dirty, overreaches(group, &copy, i));
    if (is_false(dirty))
        return;
    begin_if(writer, dirty);
    Cursor cursor = cursor_of(group, factor->thread_loop);
    cursor.padding = true;
    int loops = begin_blocks(&cursor, UINT32_MAX);
    EACH_POINT(index, &cursor) {
        Offsets offsets = offsets_of(cursor.layout, index);
        Node *inside = inside_shape(&cursor, offsets, factor->depths);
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

void await_full_tile(Group *group, const Factor *factor) {
    group->rings[factor->id].stage =
        stage_pointer(group, factor->buffer, await_mbarrier(group, factor, STAGE_FULL));
    if (factor->feed != FEED_BULK && factor->fenced)
        INSTRUCT(group, LOOP_ASYNC_FENCE, 0, NULL);
}

void await_stage(Group *group, const Factor *factor) {
    await_full_tile(group, factor);
    if (factor->feed == FEED_BULK)
        clear_padding(group, factor, group->rings[factor->id].stage);
}

void release_factor(Group *group, const Factor *factor) {
    const Factor *original = group->plan->factors.items[factor->id];
    if (!is_produced(original) || factor->kept)
        return;
    release_stage(group, original, put_get(group->writer, group->rings[factor->id].slot));
    advance_ring(group, original);
}

void release_addends(Group *group, const Region *region) {
    for (int i = 0; i < group->plan->factors.count; i++) {
        const Factor *factor = group->plan->factors.items[i];
        if (!is_addend(factor) || factor->place->parent != region)
            continue;
        release_stage(group, factor, put_get(group->writer, group->rings[i].slot));
        advance_ring(group, factor);
    }
}

Node *is_unfit_for_engine(Group *group, const BoxCopy *copy) {
    Writer *writer = group->writer;
    Node *unfit = put_bool(writer, false);
    for (int i = 0; i < copy->box->rank; i++) {
        const Value *index = index_operand(copy->access, copy->box->tensor_axes[i]);
        if (range_of(group->lowering->plan->analysis, index).low < 0)
            unfit = put_binary(writer, LOOP_OR, unfit,
                               put_with(writer, LOOP_LESS, first_element(group, copy, i), 0));
        if (copy->box->tile_axes[i] != NO_AXIS)
            unfit = put_binary(writer, LOOP_OR, unfit, overreaches(group, copy, i));
    }
    return unfit;
}

/* Where the engine cannot, the threads store it after all. */
void lower_bulk_store(Group *group, const Op *store) {
    Writer *writer = group->writer;
    const GroupStep *step = step_for(group, store);
    const Format *format = &step->buffer->format;
    await_bulk_stores(group, 0);
    put_barrier(group, true);
    stage_store(group, store);
    INSTRUCT(group, LOOP_ASYNC_FENCE, 0, NULL);
    put_barrier(group, true);
    BoxCopy copy = {store, &step->box, format,
                    .map = add_tensor_map(group, store, &step->box, format)};
    begin_if(writer, is_unfit_for_engine(group, &copy));
    store_rows(group, store);
    begin_else(writer);
    begin_first_thread(group);
    store_box(group, &copy, buffer_start(group, step->buffer), NULL);
    end_blocks(group, 2);
}

void await_turn(Group *group) {
    if (group->plan->teams > 1)
        INSTRUCT(group, LOOP_PING_PONG_WAIT, 0, group->warpgroup);
}

void pass_turn(Group *group) {
    if (group->plan->teams > 1)
        INSTRUCT(group, LOOP_PING_PONG_RELEASE, 0,
                 put_with(group->writer, LOOP_XOR, group->warpgroup, 1));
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
