/* Control flow in a group: carried tiles, copies that run ahead, and a body for full tiles. */
#include "lower/group/state.h"

static void copy_spare(Group *group, const ThreadLoop *thread_loop, const Tile *tile) {
    put_barrier(group, thread_loop->barrier_within);
    Cursor cursor = cursor_of(group, thread_loop);
    int loops = begin_blocks(&cursor, UINT32_MAX);
    EACH_POINT(index, &cursor) {
        Point point = point_at(&cursor, offsets_of(cursor.layout, index));
        point.mask = put_both(group->writer, point.mask, is_owner(&cursor));
        write_buffer(group, tile->buffer, &point, read_buffer(group, tile->spare, &point));
    }
    end_blocks(group, loops);
}

static void assign_registers(Group *group, const ThreadLoop *thread_loop, Node *const *values) {
    const Tile *tile = thread_loop->defines;
    Node *const *variables = group->registers[tile->value->id];
    REQUIRE(group->context,
            same_threads(&thread_loop->layout, &tile->layout) &&
                register_count(&thread_loop->layout) == register_count(&tile->layout));
    for (int index = 0; index < register_count(&tile->layout); index++)
        if (variables[index])
            put_set(group->writer, variables[index], values[index]);
    if (!tile->buffer)
        return;
    put_barrier(group, thread_loop->barrier_within);
    Cursor cursor = cursor_of(group, thread_loop);
    write_block(&cursor, tile->buffer, values);
}

/* Of the threads that each hold a part of a late sum, only the first takes what it starts with. */
static void start_late_sum(Group *group, const Op *edge, const Tile *tile, Node **values) {
    const GroupStep *step = step_for(group, edge);
    for (int i = 0; i < step->late_sums.count; i++) {
        if (step->late_sums.items[i].tile != tile)
            continue;
        Node *part =
            put_with(group->writer, LOOP_AND, group->thread, step->late_sums.items[i].threads);
        Node *first = put_with(group->writer, LOOP_EQUAL, part, 0);
        for (int index = 0; index < register_count(&tile->layout); index++)
            if (values[index])
                values[index] = put_select(group->writer, first, values[index],
                                           put_constant(group->writer, values[index]->kind, 0));
    }
}

void move_tiles(Lowering *lowering, const Op *edge, int count, Value *const *to,
                Value *const *from) {
    (void)to;
    Group *group = lowering->mapping;
    ThreadLoop *const *moves = step_for(group, edge)->moves + edge->operands.count - count;
    Node ***values = NEW_ARRAY(group->context, Node **, count);
    bool aside = edge->code == OP_YIELD;
    for (int i = 0; i < count; i++) {
        const Tile *tile = moves[i] ? moves[i]->defines : NULL;
        put_barrier(group, tile && moves[i]->barrier_before);
        if (tile && tile->in_registers) {
            Cursor cursor = cursor_of(group, moves[i]);
            values[i] = moves[i]->absorbs ? group->registers[from[i]->id]
                                          : evaluate_block(&cursor, from[i], false);
            start_late_sum(group, edge, tile, values[i]);
        } else if (tile) {
            fill_buffer(group, moves[i], from[i],
                        aside && tile->spare ? tile->spare : tile->buffer);
        }
    }
    for (int i = 0; i < count; i++) {
        if (values[i])
            assign_registers(group, moves[i], values[i]);
        else if (moves[i] && aside && moves[i]->defines->spare)
            copy_spare(group, moves[i], moves[i]->defines);
    }
    put_barrier(group, step_for(group, edge)->barrier_after);
}

void foresee_scalars(Group *group, const Region *region) {
    forget_elements(group->lowering);
    for (const Op *op = region->first; op; op = op->next)
        if (op->results.count == 1 && is_scalar(result_of(op)) &&
            group->plan->foreseeable[result_of(op)->id])
            lower_plain_op(group->lowering, op);
}

/* A for without an early exit. */
typedef struct {
    Group *group;
    const Op *op;
    const GroupStep *step;
    Node *start, *stop, *stride, *trips;
    Node *first;    /* the group's first trip; its last is before `trips` */
    Node *slot;     /* a variable: the stage of the present iteration's copies */
    Node **carried; /* the variables of the scalars, by result */
    Scales scales;
} Loop;

static void enter_trip(const Loop *loop, Node *trip) {
    Lowering *lowering = loop->group->lowering;
    lowering->scalars[loop->op->regions[0]->arguments.items[0]->id] = enter_iteration(
        lowering, loop->op->counters.items[0], loop->start, loop->stop, loop->stride, trip);
}

static void start_trip_copies(const Loop *loop, Node *slot) {
    foresee_scalars(loop->group, loop->op->regions[0]);
    for (int i = 0; i < loop->step->copies.count; i++)
        start_copies(loop->group, loop->step->copies.items[i], slot);
}

/* A batch is committed even if it is empty, so that waits can count them. */
static void copy_ahead(const Loop *loop, Node *trip, Node *slot) {
    Group *group = loop->group;
    Writer *writer = group->writer;
    const Factors *copies = &loop->step->copies;
    const Span *span = loop->op->counters.items[0].span;
    writer->hoist = true;
    enter_trip(loop, trip);
    foresee_scalars(group, loop->op->regions[0]);
    for (int i = 0; i < copies->count; i++)
        hoist_copies(group, copies->items[i]);
    writer->hoist = false;
    begin_if(writer, put_binary(writer, LOOP_LESS, trip, loop->trips));
    Node *length = span ? group->lowering->lengths[span->id] : NULL;
    if (span) {
        begin_if(writer, put_binary(writer, LOOP_EQUAL, length, loop->stride));
        group->lowering->lengths[span->id] = loop->stride;
        start_trip_copies(loop, slot);
        group->lowering->lengths[span->id] = length;
        begin_else(writer);
    }
    start_trip_copies(loop, slot);
    end_blocks(group, span ? 2 : 1);
    INSTRUCT(group, LOOP_COPY_COMMIT, 0, NULL);
}

static void fill_pipeline(Loop *loop) {
    Group *group = loop->group;
    Writer *writer = group->writer;
    loop->slot = put_variable(writer, put_i32(group, 0));
    Node *slot = begin_for(writer, put_i32(group, 0), put_i32(group, group->plan->stages - 1),
                           put_i32(group, 1));
    slot->count = 1;
    copy_ahead(loop, put_convert(writer, slot, TYPE_I64), slot);
    end_block(writer);
}

/* One barrier both shows this iteration's copies to all, and frees the last one's stage. */
static void advance_pipeline(const Loop *loop, Node *trip) {
    Group *group = loop->group;
    Writer *writer = group->writer;
    const Factors *copies = &loop->step->copies;
    int stages = group->plan->stages;
    bool fenced = false;
    Node *slot = put_get(writer, loop->slot);
    for (int i = 0; i < copies->count; i++) {
        group->rings[copies->items[i]->id].stage =
            stage_pointer(group, copies->items[i]->buffer, slot);
        fenced |= copies->items[i]->fenced;
    }
    INSTRUCT(group, LOOP_COPY_WAIT, stages - 2, NULL);
    if (fenced)
        INSTRUCT(group, LOOP_ASYNC_FENCE, 0, NULL);
    put_barrier(group, true);
    copy_ahead(loop, put_with(writer, LOOP_ADD, trip, stages - 1),
               put_select(writer, put_with(writer, LOOP_EQUAL, slot, 0), put_i32(group, stages - 1),
                          put_with(writer, LOOP_ADD, slot, -1)));
    put_set(writer, loop->slot,
            put_select(writer, put_with(writer, LOOP_EQUAL, slot, stages - 1), put_i32(group, 0),
                       put_with(writer, LOOP_ADD, slot, 1)));
}

static void carry(const Loop *loop, const Op *edge) {
    int count = loop->op->results.count;
    move_along(loop->group->lowering, edge, count, loop->op->results.items,
               edge->operands.items + edge->operands.count - count, loop->carried);
}

static void carry_on(const void *data) {
    const Loop *loop = data;
    carry(loop, loop->op->regions[0]->last);
}

static void take_as_full(const Loop *loop) {
    const Span *span = loop->op->counters.items[0].span;
    if (span)
        loop->group->lowering->lengths[span->id] = loop->stride;
}

static void load_first_scales(Loop *loop) {
    Writer *writer = loop->group->writer;
    loop->scales = declare_scales(loop->group, loop->op);
    if (!loop->scales.count)
        return;
    begin_if(writer, put_binary(writer, LOOP_LESS, loop->first, loop->trips));
    enter_trip(loop, loop->first);
    load_scales(loop->group, &loop->scales);
    end_block(writer);
}

/* The last iteration loads its own again. */
static void advance_scales(const Loop *loop, Node *trip) {
    Writer *writer = loop->group->writer;
    take_scales(loop->group, &loop->scales);
    Node *next = put_binary(writer, LOOP_MINIMUM, put_with(writer, LOOP_ADD, trip, 1),
                            put_with(writer, LOOP_ADD, loop->trips, -1));
    enter_trip(loop, next);
    loop->group->next_scales = &loop->scales;
    loop->group->next_counter =
        loop->group->lowering->scalars[loop->op->regions[0]->arguments.items[0]->id];
}

static void lower_trip(const Loop *loop, Node *trip, bool full) {
    const Region *body = loop->op->regions[0];
    if (loop->step->copies.count)
        advance_pipeline(loop, trip);
    if (loop->scales.count)
        advance_scales(loop, trip);
    enter_trip(loop, trip);
    if (loop->step->speculation.scores)
        loop->group->deferral->length =
            loop->group->lowering->lengths[loop->op->counters.items[0].span->id];
    if (full)
        take_as_full(loop);
    if (loop->step->deferred.mma)
        loop->group->deferral->pending = put_with(loop->group->writer, LOOP_NOT_EQUAL, trip, 0);
    loop->group->granted = full; /* not yet for the copies, which are a later trip's */
    read_scalars(loop->group->lowering, loop->op->results.count, body->arguments.items + 1,
                 loop->carried);
    if (full && loop->step->speculation.sum) {
        lower_speculating_body(loop->group, loop->op, carry_on, loop);
    } else {
        lower_region(loop->group->lowering, body);
        carry_on(loop);
    }
    release_addends(loop->group, body);
    loop->group->granted = false;
}

/* All the trips, but for a last one that has a short tile. */
static Node *count_full_trips(const Loop *loop) {
    Writer *writer = loop->group->writer;
    const Span *span = loop->op->counters.items[0].span;
    if (!span)
        return loop->trips;
    Node *last = put_with(writer, LOOP_ADD, loop->trips, -1);
    enter_trip(loop, last);
    Node *length = loop->group->lowering->lengths[span->id];
    return put_select(writer, put_binary(writer, LOOP_EQUAL, length, loop->stride), loop->trips,
                      last);
}

/* From `first`, as long as tiles are full and the guards pass. Returns the trip after those. */
static Node *lower_full_trips(const Loop *loop, Node *first) {
    Group *group = loop->group;
    Writer *writer = group->writer;
    Node *variable = put_variable(writer, first);
    Node *trip = begin_for(writer, first, count_full_trips(loop), put_i64(writer, 1));
    trip->count = 1;
    enter_trip(loop, trip);
    take_as_full(loop);
    foresee_scalars(group, loop->op->regions[0]);
    for (int i = 0; i < loop->step->guards.count; i++)
        put_break_if(writer, guard_fails(group, &loop->step->guards.items[i]));
    lower_trip(loop, trip, true);
    put_set(writer, variable, put_with(writer, LOOP_ADD, trip, 1));
    end_block(writer);
    return put_get(writer, variable);
}

/* Guards may fail at both ends, as a window's do, so the two bodies take turns. */
static void lower_guarded_trips(const Loop *loop, Node *first) {
    Writer *writer = loop->group->writer;
    Node *next = put_variable(writer, first);
    begin_forever(writer);
    Node *trip = lower_full_trips(loop, put_get(writer, next));
    put_break_if(writer, put_binary(writer, LOOP_LESS_EQUAL, loop->trips, trip));
    lower_trip(loop, trip, false);
    put_set(writer, next, put_with(writer, LOOP_ADD, trip, 1));
    end_block(writer);
}

static void lower_trips(const Loop *loop) {
    Writer *writer = loop->group->writer;
    Node *first = loop->first;
    bool one_body = loop->step->speculation.scores != NULL;
    if (loop->step->guards.count && !one_body) {
        lower_guarded_trips(loop, first);
        return;
    }
    first = loop->step->full_body && !one_body ? lower_full_trips(loop, first) : first;
    /* Counting up to 0 keeps the assembler from working out the bound again in each iteration. */
    Node *origin = loop->step->adds_parts ? loop->trips : put_i64(writer, 0);
    Node *count =
        begin_for(writer, put_binary(writer, LOOP_SUBTRACT, first, origin),
                  loop->step->adds_parts ? put_i64(writer, 0) : loop->trips, put_i64(writer, 1));
    count->count = 1;
    lower_trip(loop, put_binary(writer, LOOP_ADD, count, origin), one_body);
    end_block(writer);
}

static void lower_counted_loop(Group *group, const Op *op) {
    Lowering *lowering = group->lowering;
    Loop loop = {group, op, step_for(group, op), .start = scalar_of(lowering, operand(op, 0))};
    loop.stop = scalar_of(lowering, operand(op, 1));
    loop.trips = count_trips(lowering, op->counters.items[0], loop.start, loop.stop, &loop.stride);
    loop.first = first_trip(group, op, &loop.trips);
    loop.carried = declare_scalars(lowering, op->results.count, op->results.items);
    carry(&loop, op);
    for (int i = 0; i < loop.step->guards.count; i++)
        group->guards[loop.step->guards.items[i].value->id] = &loop.step->guards.items[i];
    if (loop.step->copies.count)
        fill_pipeline(&loop);
    load_first_scales(&loop);
    if (loop.step->deferred.mma) {
        begin_if(group->writer,
                 put_binary(group->writer, LOOP_LESS, put_i64(group->writer, 0), loop.trips));
        begin_deferral(group, loop.step);
    }
    if (loop.step->looks_ahead_at)
        begin_looking_ahead(group, op);
    lower_trips(&loop);
    if (loop.step->looks_ahead_at)
        end_looking_ahead(group);
    if (loop.step->deferred.mma) {
        enter_trip(&loop, put_with(group->writer, LOOP_ADD, loop.trips, -1));
        foresee_scalars(group, op->regions[0]);
        end_deferral(group);
        begin_else(group->writer);
        locate_next_share(group);
        end_block(group->writer);
    }
    read_scalars(lowering, op->results.count, op->results.items, loop.carried);
}

void declare_results(Group *group, const Op *op) {
    for (int i = 0; i < op->results.count; i++) {
        const Tile *tile = group->plan->tiles[op->results.items[i]->id];
        if (!tile || !tile->in_registers)
            continue;
        int count = register_count(&tile->layout);
        Node **variables = group->registers[tile->value->id] =
            NEW_ARRAY(group->context, Node *, count);
        for (int index = 0; index < count; index++)
            if (register_is_live(&tile->layout, &tile->extents, index))
                variables[index] = declare_variable(group->writer, scalar_kind(tile->value->type));
    }
}

void lower_control(Group *group, const Op *op) {
    const GroupStep *step = step_for(group, op);
    if (op != group->plan->seamless)
        declare_results(group, op);
    begin_deferred_folds(group, op);
    if (step->chained)
        lower_chained_loop(group, op);
    else if (step->copies.count || step->full_body || step->deferred.mma ||
             (step->feeds && op->code == OP_FOR))
        lower_counted_loop(group, op);
    else
        lower_plain_op(group->lowering, op);
    combine_parts(group, op);
    for (int i = 0; i < step->late_sums.count; i++)
        finish_late_sum(group, &step->late_sums.items[i]);
}
