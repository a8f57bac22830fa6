/* The kernel of a group loop: which programs a group runs, and what it does for each operation. */
#include "lower/group/group.h"

#include "loop/early_loads.h"
#include "lower/group/state.h"

/* Of one launch: Metal and some OpenCL devices number them in 32 bits. */
enum { MAX_THREADS = 1 << 30 };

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

static bool multiplies_without_units(const Group *group) {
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
static void end_role(Group *group, bool produces) {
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

static const Mapper mapper = {is_stored, read_element, lower_op, move_tiles, agree};

static Node *grid_number(Group *group, Code code) {
    Writer *writer = group->writer;
    Node *number = put_convert(writer, PUT(writer, code, scalar_kind(TYPE_I32), NULL), TYPE_U32);
    return put_convert(writer, number, TYPE_I64);
}

/* What is shared out: the programs or, where groups work in clusters, patches of neighbouring ones.
 */
typedef struct {
    Programs programs;
    Programs shares;
} Work;

static Work count_work(Lowering *host, const Op *loop, Cluster cluster) {
    Writer *writer = host->writer;
    Programs programs = count_programs(host, loop), shares = programs;
    if (patch_size(cluster) == 1)
        return (Work){programs, shares};
    shares.trips = NEW_ARRAY(host->context, Node *, loop->counters.count);
    shares.count = put_i64(writer, 1);
    for (int i = 0; i < loop->counters.count; i++) {
        shares.trips[i] =
            put_divide_up(writer, programs.trips[i], put_i64(writer, patch_length(cluster, i)));
        shares.count = put_saturating_product(writer, shares.count, shares.trips[i]);
    }
    return (Work){programs, shares};
}

/* Locating a share takes divisions, so producers do it ahead, as do seamless programs. */
struct NextShare {
    const Work *work;
    Node *index;        /* of the share to be located next */
    Node **coordinates; /* variables */
};

static void locate_ahead(Group *group, Node *index) {
    const NextShare *ahead = group->next_share;
    Node **coordinates = locate_program(group, &ahead->work->shares, index);
    for (int i = 0; i < group->loop->counters.count; i++) {
        put_set(group->writer, ahead->coordinates[i], coordinates[i]);
        INSTRUCT(group, LOOP_PIN, 0, ahead->coordinates[i]);
    }
}

void locate_next_share(Group *group) {
    Writer *writer = group->writer;
    const NextShare *ahead = group->next_share;
    if (!ahead)
        return;
    Node *last =
        put_with(writer, LOOP_ADD, capture(group->lowering, ahead->work->shares.count), -1);
    locate_ahead(group, put_binary(writer, LOOP_MINIMUM, ahead->index, last));
}

static void declare_next_share(Group *group, const Work *work) {
    Node **coordinates = NEW_ARRAY(group->context, Node *, group->loop->counters.count);
    for (int i = 0; i < group->loop->counters.count; i++)
        coordinates[i] = declare_variable(group->writer, scalar_kind(TYPE_I64));
    group->next_share = MAKE(group->context, NextShare, work, .coordinates = coordinates);
}

/* Its cluster's number in this launch. */
static Node *own_cluster(Group *group) {
    return put_with(group->writer, LOOP_DIVIDE, grid_number(group, LOOP_GROUP_INDEX),
                    cluster_size(group->plan->cluster));
}

static Node *first_share(Group *group) {
    return group->plan->persistent
               ? own_cluster(group)
               : put_binary(group->writer, LOOP_ADD, capture(group->lowering, group->first_program),
                            own_cluster(group));
}

static Node **take_next_share(Group *group) {
    Node **coordinates = NEW_ARRAY(group->context, Node *, group->loop->counters.count);
    for (int i = 0; i < group->loop->counters.count; i++)
        coordinates[i] = put_get(group->writer, group->next_share->coordinates[i]);
    return coordinates;
}

/* Returns whether the group has a program in that share, or NULL if it always has. One that has
 * none enters the last, since it still loads for the others. */
static Node *enter_share(Group *group, const Work *work, Node *index) {
    Writer *writer = group->writer;
    Node **coordinates =
        group->next_share ? take_next_share(group) : locate_program(group, &work->shares, index);
    Node *exists = NULL;
    for (int side = 0; side < 2; side++) {
        struct ClusterSide along = group->plan->cluster.sides[side];
        if (along.size == 1)
            continue;
        Node *trips = capture(group->lowering, work->programs.trips[along.counter]);
        Node *own =
            put_binary(writer, LOOP_ADD,
                       put_with(writer, LOOP_MULTIPLY, coordinates[along.counter], along.size),
                       put_convert(writer, group->places[side], TYPE_I64));
        Node *inside = put_binary(writer, LOOP_LESS, own, trips);
        coordinates[along.counter] =
            put_select(writer, inside, own, put_with(writer, LOOP_ADD, trips, -1));
        exists = put_both(writer, exists, inside);
    }
    enter_program(group->lowering, &work->programs, coordinates);
    return exists;
}

/* `turn` is the team whose program it is, or NULL. */
static void run_program(Group *group, const Work *work, Node *index, bool produces, Node *turn) {
    Writer *writer = group->writer;
    const Region *body = group->loop->regions[0];
    Node *exists = enter_share(group, work, index);
    /* As late as may be. In later programs it returns at once. */
    if (group->writer->routine->awaits_earlier)
        INSTRUCT(group, LOOP_AWAIT_EARLIER, 0, NULL);
    if (produces) {
        visit_stages(group, body, STAGES_PRODUCE);
        return;
    }
    if (turn) {
        begin_if(writer, put_binary(writer, LOOP_NOT_EQUAL, turn, group->warpgroup));
        visit_stages(group, body, STAGES_SKIP);
        begin_else(writer);
    }
    if (exists) {
        begin_if(writer, put_not(writer, exists));
        await_turn(group);
        visit_stages(group, body, STAGES_DISCARD);
        pass_turn(group);
        locate_next_share(group);
        begin_else(writer);
    }
    lower_region(group->lowering, body);
    end_blocks(group, (turn != NULL) + (exists != NULL));
}

static void run_program_of_warp(Group *group, const Work *work, Node *first, Node *own) {
    Writer *writer = group->writer;
    Node *warp =
        put_with(writer, LOOP_SHIFT_RIGHT, grid_number(group, LOOP_THREAD_INDEX), WARP_BITS);
    Node *index = put_binary(writer, LOOP_ADD, put_binary(writer, LOOP_ADD, first, warp),
                             put_with(writer, LOOP_MULTIPLY, own, group->plan->programs));
    group->thread = put_with(writer, LOOP_AND, group->thread, group->plan->threads - 1);
    begin_if(writer,
             put_binary(writer, LOOP_LESS, index, capture(group->lowering, work->shares.count)));
    run_program(group, work, index, false, NULL);
    end_block(writer);
}

/* Each group takes one program in each round. Uneven programs are dealt back and forth, so that no
 * group always gets the longest. */
static void run_programs(Group *group, const Work *work, bool produces) {
    Writer *writer = group->writer;
    Node *own = own_cluster(group);
    Node *groups = put_with(writer, LOOP_DIVIDE, grid_number(group, LOOP_GROUP_COUNT),
                            cluster_size(group->plan->cluster));
    start_rings(group);
    if (!produces)
        start_pieces(group);
    if (!group->plan->persistent) {
        if (group->plan->programs > 1)
            run_program_of_warp(group, work, capture(group->lowering, group->first_program), own);
        else
            run_program(group, work, first_share(group), produces, NULL);
        return;
    }
    Node *round = put_variable(writer, put_i64(writer, 0)), *place = put_variable(writer, own);
    Node *turn =
        group->plan->teams > 1 && !produces ? put_variable(writer, put_i32(group, 0)) : NULL;
    if (turn) {
        begin_if(writer, put_with(writer, LOOP_EQUAL, group->warpgroup, 1));
        pass_turn(group);
        end_block(writer);
    }
    if (group->plan->seamless && !produces) {
        zero_seamless_sums(group);
        declare_next_share(group, work);
        locate_ahead(group, own);
    }
    begin_forever(writer);
    Node *index = put_binary(writer, LOOP_ADD, put_get(writer, round), put_get(writer, place));
    if (group->next_share)
        group->next_share->index = put_binary(writer, LOOP_ADD, index, groups);
    run_program(group, work, index, produces, turn ? put_get(writer, turn) : NULL);
    if (turn)
        put_set(writer, turn, put_with(writer, LOOP_XOR, put_get(writer, turn), 1));
    put_set(writer, round, put_binary(writer, LOOP_ADD, put_get(writer, round), groups));
    if (group->mirror)
        put_set(writer, place,
                put_binary(writer, LOOP_SUBTRACT, put_with(writer, LOOP_ADD, groups, -1),
                           put_get(writer, place)));
    Node *next = put_binary(writer, LOOP_ADD, put_get(writer, round), put_get(writer, place));
    put_break_if(writer, put_binary(writer, LOOP_LESS_EQUAL,
                                    capture(group->lowering, work->shares.count), next));
    if (produces && group->next_share)
        locate_ahead(group, next);
    put_barrier(group, !produces && step_for(group, group->loop->regions[0]->last)->barrier_after);
    end_block(writer);
    /* The last turn that was passed on is taken too. */
    if (turn) {
        begin_if(writer, put_binary(writer, LOOP_EQUAL, put_get(writer, turn), group->warpgroup));
        await_turn(group);
        end_block(writer);
    }
}

static void run_roles(Group *group, const Work *work) {
    Writer *writer = group->writer;
    const GroupPlan *plan = group->plan;
    int computing = plan->teams * plan->threads;
    Node *produces =
        put_binary(writer, LOOP_LESS_EQUAL, put_i32(group, computing), group->warp_start);
    /* The first loads wait for this, so it runs while another warp initialises the mbarriers. But
     * that upsets the assembler's choice of register banks, on which multiply-adds depend, and
     * uneven programs would spill. */
    if (!multiplies_without_units(group) && !group->mirror) {
        declare_next_share(group, work);
        begin_if(writer, produces);
        locate_ahead(group, first_share(group));
        end_block(writer);
    }
    initialise_mbarriers(group);
    begin_if(writer, produces);
    if (plan->moved_registers)
        INSTRUCT(group, LOOP_GIVE_REGISTERS, plan->producer_registers, NULL);
    if (plan->gathers) {
        writer->hoist = true;
        run_programs(group, work, true);
        await_cluster(group);
        writer->hoist = false;
        end_role(group, true);
    } else {
        begin_if(writer,
                 put_binary(writer, LOOP_EQUAL, group->thread,
                            plan->shares_pages ? group->warp_start : put_i32(group, computing)));
        run_programs(group, work, true);
        await_cluster(group);
        end_block(writer);
    }
    begin_else(writer);
    group->next_share = NULL;
    if (plan->moved_registers)
        INSTRUCT(group, LOOP_TAKE_REGISTERS, plan->moved_registers, NULL);
    if (plan->teams > 1) {
        group->thread = put_with(writer, LOOP_AND, group->thread, plan->threads - 1);
        group->warp_start = put_with(writer, LOOP_AND, group->warp_start, plan->threads - 1);
    }
    bracket_ping_pong(group, 1);
    run_programs(group, work, false);
    end_role(group, false);
    end_block(writer);
}

static void place_in_cluster(Group *group) {
    Writer *writer = group->writer;
    Cluster cluster = group->plan->cluster;
    if (cluster_size(cluster) == 1)
        return;
    group->depth_part = group->rank =
        put_with(writer, LOOP_REMAINDER, PUT(writer, LOOP_GROUP_INDEX, scalar_kind(TYPE_I32), NULL),
                 cluster_size(cluster));
    for (int side = 0; side < 2; side++)
        group->places[side] =
            take_digit(writer, &group->depth_part, put_i32(group, cluster.sides[side].size));
    if (cluster.parts == 1)
        group->depth_part = put_i32(group, 0);
}

static Group *begin_kernel(Lowering *host, const Op *loop, const GroupPlan *plan) {
    Context *context = host->context;
    const Function *function = host->plan->function;
    Group *group = NEW(context, Group);
    Lowering *lowering = begin_program_routine(host, ROUTINE_KERNEL, &mapper, group);
    Writer *writer = lowering->writer;
    *group = (Group){context,
                     lowering,
                     writer,
                     plan,
                     loop,
                     .registers = NEW_ARRAY(context, Node **, function->value_count),
                     .rings = NEW_ARRAY(context, Ring, plan->factors.count),
                     .guards = NEW_ARRAY(context, const Guard *, function->value_count)};
    lowering->narrow = true;
    /* Only the device's compiler can weigh hoisting against the registers that it takes. */
    writer->hoist = false;
    writer->routine->threads =
        plan->programs * plan->teams * plan->threads + plan->producer_threads;
    writer->routine->cluster_groups = cluster_size(plan->cluster);
    writer->routine->shared_bytes = plan->shared_bytes;
    writer->routine->resident_groups = plan->factors.count ? plan->resident : 0;
    group->thread = PUT(writer, LOOP_THREAD_INDEX, scalar_kind(TYPE_I32), NULL);
    if (plan->gpu->tensor_copy && plan->factors.count)
        group->warp_start =
            PUT(writer, LOOP_WARP_READ, scalar_kind(TYPE_I32), group->thread, put_i32(group, 0));
    if (group->warp_start)
        group->warpgroup =
            put_with(writer, LOOP_SHIFT_RIGHT, group->warp_start, WARPGROUP_THREAD_BITS);
    place_in_cluster(group);
    return group;
}

static void allocate_workspace(Lowering *host, Group *group, Node *groups) {
    Writer *writer = group->writer;
    int64_t bytes = group->plan->workspace_bytes;
    Node *memory = host_allocate(host, put_with(host->writer, LOOP_MULTIPLY, groups, bytes), false);
    Node *own = grid_number(group, LOOP_GROUP_INDEX);
    group->workspace =
        put_offset(writer, put_retype(writer, capture(group->lowering, memory), TYPE_U8),
                   put_with(writer, LOOP_MULTIPLY, own, bytes));
}

/* Rounds the groups down to a multiple of `set`, if they then take no more rounds. Each round so
 * starts where a patch of neighbouring programs does. */
static Node *in_whole_sets(Writer *writer, Node *groups, Node *count, int set) {
    Node *whole = put_with(writer, LOOP_MULTIPLY, put_with(writer, LOOP_DIVIDE, groups, set), set);
    Node *room = put_binary(writer, LOOP_MULTIPLY, whole, put_divide_up(writer, count, groups));
    return put_select(writer, put_binary(writer, LOOP_LESS, room, count), groups, whole);
}

/* Without persistent groups there is one for each program, in as many launches as that takes. */
void lower_group_loop(Lowering *host, const LoopPlan *planned) {
    const Op *loop = planned->loop;
    const GroupPlan *plan = planned->group;
    Writer *writer = host->writer;
    Work work = count_work(host, loop, plan->cluster);
    Node *count = work.shares.count;
    Group *group = begin_kernel(host, loop, plan);
    group->programs = &work.programs;
    Node *groups;
    if (plan->persistent) {
        groups = put_with(writer, LOOP_MULTIPLY, host_workers(host), plan->resident);
        groups = put_with(writer, LOOP_DIVIDE, groups, cluster_size(plan->cluster));
        groups = put_with(writer, LOOP_MAXIMUM, groups, 1);
        /* Groups that are few only for the sake of their private copies need not be. */
        if (plan->private_copies.count && !plan->workspace_bytes)
            groups = put_select(writer, uses_private_copies(host, &plan->private_copies), groups,
                                put_i64(writer, MAX_THREADS / plan->threads));
        if (plan->order.band > 1 && !plan->order.uneven)
            groups = in_whole_sets(writer, groups, count, SET_SIZE / cluster_size(plan->cluster));
        groups = put_binary(writer, LOOP_MINIMUM, count, groups);
        if (plan->order.uneven)
            group->mirror = plan_mirror(host, &work.shares, plan->order.counter, groups);
    } else {
        int64_t most = MAX_THREADS / plan->threads / cluster_size(plan->cluster);
        group->first_program = begin_for(writer, put_i64(writer, 0), count, put_i64(writer, most));
        groups = put_binary(writer, LOOP_SUBTRACT, count, group->first_program);
        groups = put_with(writer, LOOP_MINIMUM, groups, most);
        if (plan->programs > 1)
            groups = put_divide_up(writer, groups, put_i64(writer, plan->programs));
    }
    groups = put_with(writer, LOOP_MULTIPLY, groups, cluster_size(plan->cluster));
    if (plan->workspace_bytes)
        allocate_workspace(host, group, groups);
    open_private_copies(group->lowering, &plan->private_copies);
    if (plan->producer_threads)
        run_roles(group, &work);
    else
        run_programs(group, &work, false);
    close_private_copies(group->lowering, &plan->private_copies);
    if (!plan->factors.count)
        start_loads_early(host->context, group->writer->routine);
    host_launch(host, group->lowering, groups);
    if (plan->workspace_bytes)
        host_release_last(host);
    if (!plan->persistent)
        end_block(writer);
}
