/* The kernel of a group loop: its launch, the roles of its threads, and which programs they run. */
#include "lower/group/group.h"

#include "loop/early_loads.h"
#include "lower/group/state.h"

/* Of one launch: Metal and some OpenCL devices number them in 32 bits. */
enum { MAX_THREADS = 1 << 30 };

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

/* Locating a share takes a while, so threads do it ahead where they would otherwise wait. */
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

/* Whether every program has a last product to wait for, and calls locate_next_share meanwhile. */
static bool locates_during_last_product(const Group *group) {
    for (const Op *op = group->loop->regions[0]->first; op; op = op->next)
        if (op == group->plan->seamless || step_for(group, op)->deferred.mma)
            return true;
    return false;
}

/* A group's place in the next round. Uneven programs are dealt back and forth. */
static Node *next_place(Group *group, Node *variable, Node *groups) {
    Writer *writer = group->writer;
    Node *place = put_get(writer, variable);
    return group->mirror
               ? put_binary(writer, LOOP_SUBTRACT, put_with(writer, LOOP_ADD, groups, -1), place)
               : place;
}

/* Each group takes one program in each round. */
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
    if (group->plan->seamless && !produces)
        zero_seamless_sums(group);
    if (!produces && locates_during_last_product(group)) {
        declare_next_share(group, work);
        locate_ahead(group, own);
    }
    begin_forever(writer);
    Node *index = put_binary(writer, LOOP_ADD, put_get(writer, round), put_get(writer, place));
    if (group->next_share)
        group->next_share->index = put_binary(
            writer, LOOP_ADD, put_binary(writer, LOOP_ADD, put_get(writer, round), groups),
            next_place(group, place, groups));
    run_program(group, work, index, produces, turn ? put_get(writer, turn) : NULL);
    if (turn)
        put_set(writer, turn, put_with(writer, LOOP_XOR, put_get(writer, turn), 1));
    put_set(writer, round, put_binary(writer, LOOP_ADD, put_get(writer, round), groups));
    put_set(writer, place, next_place(group, place, groups));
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
     * that upsets the assembler's choice of register banks, on which multiply-adds depend. */
    if (!multiplies_without_units(group)) {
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
        begin_elected(group, plan->shares_pages ? group->warp_start : put_i32(group, computing));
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

static int count_products(const Group *group) {
    int count = 0;
    EACH_OP(op, group->loop->regions[0])
        count += step_for(group, op)->contraction != NULL;
    return count;
}

static Group *begin_kernel(Lowering *host, const Op *loop, const GroupPlan *plan) {
    Context *context = host->context;
    const Function *function = host->plan->function;
    Group *group = NEW(context, Group);
    Lowering *lowering = begin_program_routine(host, ROUTINE_KERNEL, &group_mapper, group);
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
    /* With the address of shared memory in a register, the assembler does not fetch it in every
     * iteration. Loops of several products cannot spare that register. */
    writer->routine->pins_shared =
        plan->shares_pages || (plan->producer_threads && count_products(group) == 1);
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
            group->mirror = pair_programs(host, &work.shares, plan->order.counter, groups);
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
