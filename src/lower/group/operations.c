/* What a group does for each operation of a program. */
#include "lower/group/state.h"

/* The carried maximum, if the value is the next one and a try leaves that as it is; or NULL. */
static const Value *lagging_top(const Group *group, const Value *value) {
    const Speculation *trying = group->deferral ? group->deferral->trying : NULL;
    return trying && value->op == trying->maximum ? trying->top : NULL;
}

/* Loads count as stored, so that they come here to be made wide. */
static bool is_stored(Lowering *lowering, const Value *value) {
    const Group *group = lowering->mapping;
    return group->plan->tiles[value->id] || group->guards[value->id] || lagging_top(group, value) ||
           defined_by(value, OP_LOAD);
}

static Lanes read_element(Lowering *lowering, const Value *value, const Point *point) {
    Group *group = lowering->mapping;
    const Tile *tile = group->plan->tiles[value->id];
    if (lagging_top(group, value))
        return lower_element(lowering, lagging_top(group, value), point);
    if (group->guards[value->id])
        return read_guard(group, group->guards[value->id], point);
    return uniform(tile ? read_tile(group, tile, point) : load_tensor(group, value->op, point));
}

/* A vector that may be cut short is loaded under a branch. One branch for the whole block keeps
 * the loads of a full tile together. */
static Node **load_block(const Cursor *cursor, const Value *value) {
    Group *group = cursor->group;
    Writer *writer = group->writer;
    int repeats = repeated_registers(group->lowering->plan, value->op, cursor->layout);
    if (cursor->lanes > 1 ? repeats & 1 : repeats)
        return load_repeats(cursor, value);
    const Span *span = cursor->lanes > 1 ? value->shape.axes[cursor->lane_axis].span : NULL;
    Node **length = span ? &group->lowering->lengths[span->id] : NULL;
    if (!length || !*length || (*length)->code == LOOP_CONSTANT)
        return evaluate_block(cursor, value, true);
    int count = register_count(cursor->layout);
    Node **variables = NEW_ARRAY(group->context, Node *, count), *real = *length;
    for (int i = 0; i < count; i++)
        variables[i] = declare_variable(writer, scalar_kind(value->type));
    *length = put_i64(writer, cursor->extents->at[cursor->lane_axis]);
    begin_if(writer, put_binary(writer, LOOP_EQUAL, real, *length));
    for (int ragged = 0; ragged < 2; ragged++) {
        Node **values = evaluate_block(cursor, value, true);
        for (int i = 0; i < count; i++)
            if (values[i])
                put_set(writer, variables[i], values[i]);
        (ragged ? end_block : begin_else)(writer);
        forget_elements(group->lowering);
        *length = real;
    }
    for (int i = 0; i < count; i++)
        variables[i] = put_get(writer, variables[i]);
    return variables;
}

static void lower_definition(Group *group, const Op *op, const ThreadLoop *thread_loop) {
    Cursor cursor = cursor_of(group, thread_loop);
    int loops = begin_blocks(&cursor, UINT32_MAX);
    define_block(&cursor, result_of(op),
                 op->code == OP_LOAD && !step_for(group, op)->fed
                     ? load_block(&cursor, result_of(op))
                 : subtracts_rarely(op) ? subtract_if_needed(&cursor, op)
                                        : evaluate_block(&cursor, result_of(op), true));
    end_blocks(group, loops);
}

bool multiplies_without_units(const Group *group) {
    EACH_OP(op, group->loop->regions[0])
        if (step_for(group, op)->contraction && !step_for(group, op)->contraction->unit)
            return true;
    return false;
}

/* Sums that leave in a vector would have to stay in neighbouring registers throughout, whose banks
 * clash with those of their factors. An xor with a zero that the assembler cannot know frees them.
 */
static void free_sums(Group *group, const ThreadLoop *thread_loop, Node **values) {
    Writer *writer = group->writer;
    if (!multiplies_without_units(group) || !group->warp_start ||
        operand(thread_loop->op, 0)->type != TYPE_F32)
        return;
    Node *zero = put_with(writer, LOOP_SHIFT_RIGHT, group->warp_start, 16);
    for (int i = 0; i < register_count(&thread_loop->layout); i++)
        if (values[i])
            values[i] = put_retype(
                writer, put_binary(writer, LOOP_XOR, put_retype(writer, values[i], TYPE_I32), zero),
                TYPE_F32);
}

/* A block's values come before its stores, so that no load has to wait for one. An atomic's old
 * values go through memory, to reach the threads that hold copies. */
static void lower_writing(Group *group, const Op *op, const ThreadLoop *thread_loop) {
    const Tile *olds = op->code == OP_ATOMIC ? group->plan->tiles[result_of(op)->id] : NULL;
    const PrivateCopy *copy = find_private_copy(&group->plan->private_copies, op->tensor);
    Cursor cursor = cursor_of(group, thread_loop);
    int loops = begin_blocks(&cursor, UINT32_MAX);
    Node **values = op->code == OP_STORE ? evaluate_block(&cursor, operand(op, 0), false) : NULL;
    if (values)
        free_sums(group, thread_loop, values);
    EACH_POINT(index, &cursor) {
        Point point = point_at(&cursor, offsets_of(cursor.layout, index));
        point.mask = put_both(group->writer, point.mask, is_owner(&cursor));
        if (values) {
            store_tensor(group, op, &point,
                         join_lanes(group, values + index, cursor.lanes, op->tensor->type));
            continue;
        }
        if (copy) {
            write_to_private_copy(group->lowering, copy, op, &point);
            continue;
        }
        Node *old = lower_write(group->lowering, op, &point);
        if (olds)
            write_buffer(group, olds->buffer, &point, old);
    }
    end_blocks(group, loops);
    if (olds && is_scalar(olds->value)) {
        put_barrier(group, true);
        group->lowering->scalars[olds->value->id] =
            read_buffer(group, olds->buffer, &(Point){.lanes = 1});
    }
}

/* Copies must not outlive the shared memory that they use. */
void end_role(Group *group, bool produces) {
    bool copies = produces && group->plan->gathers;
    for (int i = 0; !produces && i < group->plan->factors.count; i++)
        copies |= group->plan->factors.items[i]->feed == FEED_COPY;
    if (copies) {
        INSTRUCT(group, LOOP_COPY_COMMIT, 0, NULL);
        INSTRUCT(group, LOOP_COPY_WAIT, 0, NULL);
    }
    if (produces)
        return;
    bool peer_waits = group->peer_waits;
    if (peer_waits)
        release_peer(group);
    bracket_ping_pong(group, 0);
    group->peer_waits = peer_waits;
    send_held_pieces(group, true);
    if (group->plan->bulk_stores)
        await_bulk_stores(group, 0);
}

void lower_group_assert(Group *group, const Op *op, bool produces) {
    Writer *writer = group->writer;
    begin_if(writer, put_not(writer, scalar_of(group->lowering, operand(op, 0))));
    if (!produces) {
        begin_if(writer, put_with(writer, LOOP_EQUAL, group->thread, 0));
        report_failure(group->lowering, op);
        end_block(writer);
    }
    if (step_for(group, op)->leaves) {
        end_role(group, produces);
        PUT(writer, LOOP_RETURN, NO_KIND, NULL);
    }
    end_block(writer);
}

static void lower_early_loads(Group *group, const Op *chain) {
    for (const Op *op = chain->next; op; op = op->next) {
        if (!step_for(group, op)->early)
            continue;
        foresee_scalars(group, op->parent);
        lower_definition(group, op, step_for(group, op)->thread_loop);
    }
    forget_elements(group->lowering);
}

static void lower_step(Group *group, const Op *op, const GroupStep *step) {
    put_barrier(group, step->barrier_before);
    if (step->early)
        return;
    if (is_sequential_loop(op) || op->code == OP_IF) {
        if (step->chained)
            lower_early_loads(group, op);
        if (step->feeds && op->parent->owner == group->loop)
            await_turn(group);
        lower_control(group, op);
        if (step->feeds && !step->chained && op->parent->owner == group->loop)
            pass_turn(group);
    } else if (op->code == OP_ASSERT) {
        lower_group_assert(group, op, false);
    } else if (!step->thread_loop) {
        lower_plain_op(group->lowering, op);
    } else if (op->code == OP_REDUCE || op->code == OP_ARG_REDUCE ||
               (op->code == OP_MMA && !step->contraction)) {
        lower_reduction(group, op);
    } else if (op->code == OP_SCAN) {
        (step->shuffled ? scan_in_registers : lower_scan)(group, op);
    } else if (is_sort(op)) {
        (step->shuffled ? sort_in_registers : lower_sort)(group, op);
    } else if (op->code == OP_PUT) {
        lower_put(group, op);
    } else if (step->awaited_at) {
        start_flight(group, op);
    } else if (op->code == OP_MMA) {
        lower_contraction(group, op);
    } else if (step->pieces) {
        store_in_pieces(group, op);
    } else if (step->bulk) {
        lower_bulk_store(group, op);
    } else if (op->code == OP_STORE && step->buffer) {
        stage_store(group, op);
        put_barrier(group, true);
        store_rows(group, op);
    } else if (opcode_has(op->code, WRITES_MEMORY)) {
        lower_writing(group, op, step->thread_loop);
    } else if (!step->loaded_ahead && !step->staged) {
        lower_definition(group, op, step->thread_loop);
    }
}

void await_factors(Group *group, const Op *place) {
    const Factors *factors = &step_for(group, place)->factors;
    for (int i = 0; i < factors->count; i++)
        if (factors->items[i]->feed == FEED_THREADS)
            fill_factor(group, factors->items[i]);
        else if (is_produced(factors->items[i]))
            await_stage(group, factors->items[i]);
}

static bool lower_op(Lowering *lowering, const Op *op) {
    Group *group = lowering->mapping;
    const GroupStep *step = step_for(group, op);
    if (lower_overlapped(group, op))
        return true;

    await_factors(group, op);
    if (step->releases_peer)
        release_peer(group);
    lower_step(group, op, step);
    for (int i = 0; !step->awaited_at && i < step->factors.count; i++)
        release_factor(group, step->factors.items[i]);
    end_flights(group, op->next);

    if (op->next == group->loop->regions[0]->last)
        release_addends(group, op->parent);

    /* Where tiles move along the yield, its barrier comes after that. */
    const Op *owner = op->parent->owner;
    if (op->next == op->parent->last && owner != group->loop && !has_tile(&owner->results))
        put_barrier(group, step_for(group, op->next)->barrier_after);
    return true;
}

static Node *agree(Lowering *lowering, Node *vote) {
    Group *group = lowering->mapping;
    if (group->plan->programs > 1)
        return read_lane(group->writer, vote, put_i32(group, 0));
    return PUT_COUNTED(group, LOOP_VOTING_BARRIER, vote->kind, group->plan->threads, vote);
}

const Mapper group_mapper = {is_stored, read_element, lower_op, move_tiles, agree};
