/* A loop that only adds wgmma products onto its sums. Each iteration's products are issued before
 * the last one's are awaited, so the tensor cores never wait for the threads. A nest of such loops,
 * as a convolution has, runs as one. */
#include "lower/group/state.h"

typedef struct {
    Group *group;
    LIST(ProductRun) runs;
    Factors produced; /* in each iteration */
    Node *held;       /* a variable: the slot of the last iteration's stages, or -1 */
} Chain;

static Chain find_chain(Group *group, const Op *loop) {
    Chain chain = {.group = group};
    EACH_OP(op, loop->regions[0]) {
        const GroupStep *step = step_for(group, op);
        if (!step->contraction)
            continue;
        const Value *sums = loop->results.items[operand(op, 2)->index - 1];
        PUSH(group->context, chain.runs, declare_run(group, op, group->registers[sums->id]));
        for (int i = 0; i < step->factors.count; i++)
            if (is_produced(step->factors.items[i]))
                PUSH(group->context, chain.produced, step->factors.items[i]);
    }
    return chain;
}

/* Waits until so many runs go on, which frees the stages that are held. */
static void await_chain(const Chain *chain, int running) {
    Writer *writer = chain->group->writer;
    for (int i = 0; i < chain->runs.count; i++)
        await_run(chain->group, &chain->runs.items[i], running);
    Node *held = put_get(writer, chain->held);
    begin_if(writer, put_with(writer, LOOP_NOT_EQUAL, held, -1));
    for (int i = 0; i < chain->produced.count; i++)
        release_stage(chain->group, chain->produced.items[i], held);
    end_block(writer);
}

/* One of a nest of chained loops. */
typedef struct {
    const Op *loop;
    Node *start, *stop, *stride, *trips;
    Node *digit; /* a variable: its trip, if there are several loops */
} Level;
typedef LIST(Level) Levels;

static void start_digits(Writer *writer, Levels levels, Node *first) {
    for (int i = levels.count - 1; i >= 0; i--) {
        Node *radix = put_with(writer, LOOP_MAXIMUM, levels.items[i].trips, 1);
        levels.items[i].digit =
            put_variable(writer, i ? put_binary(writer, LOOP_REMAINDER, first, radix) : first);
        first = put_binary(writer, LOOP_DIVIDE, first, radix);
    }
}

static void advance_digits(Writer *writer, Levels levels) {
    Node *carries = put_bool(writer, true);
    for (int i = levels.count - 1; i >= 0; i--) {
        const Level *level = &levels.items[i];
        Node *next = put_binary(writer, LOOP_ADD, put_get(writer, level->digit),
                                put_convert(writer, carries, TYPE_I64));
        carries = put_binary(writer, LOOP_EQUAL, next, level->trips);
        put_set(writer, level->digit, put_select(writer, carries, put_i64(writer, 0), next));
    }
}

/* Gives the group's first iteration of the whole nest, and the one after its last. */
static Levels find_levels(Group *group, const Op *op, Node **first, Node **end) {
    Lowering *lowering = group->lowering;
    Levels levels = {0};
    for (const Op *loop = op; loop; loop = step_for(group, loop)->nested) {
        Level level = {loop, scalar_of(lowering, operand(loop, 0)),
                       .stop = scalar_of(lowering, operand(loop, 1))};
        level.trips =
            count_trips(lowering, loop->counters.items[0], level.start, level.stop, &level.stride);
        *end = loop == op ? level.trips : put_saturating_product(group->writer, *end, level.trips);
        PUSH(group->context, levels, level);
    }
    REQUIRE(group->context, levels.count > 0);
    *first = first_trip(group, op, end);
    if (levels.count > 1)
        start_digits(group->writer, levels, *first);
    return levels;
}

static void enter_level(Group *group, const Level *level, Node *trip) {
    const Region *body = level->loop->regions[0];
    group->lowering->scalars[body->arguments.items[0]->id] =
        enter_iteration(group->lowering, level->loop->counters.items[0], level->start, level->stop,
                        level->stride, trip);
    foresee_scalars(group, body);
}

static void enter_digits(Group *group, Levels levels) {
    for (int i = 0; i < levels.count; i++)
        enter_level(group, &levels.items[i], put_get(group->writer, levels.items[i].digit));
    advance_digits(group->writer, levels);
}

/* Opens one loop over all the group's iterations. */
static void begin_chain(Group *group, const Op *op) {
    Writer *writer = group->writer;
    Node *first, *end;
    Levels levels = find_levels(group, op, &first, &end);
    /* Counting up to 0 keeps the assembler from working out the bound again in each iteration. */
    Node *behind = begin_for(writer, put_binary(writer, LOOP_SUBTRACT, first, end),
                             put_i64(writer, 0), put_i64(writer, 1));
    behind->count = 1;
    if (levels.count > 1)
        enter_digits(group, levels);
    else
        enter_level(group, levels.items, put_binary(writer, LOOP_ADD, end, behind));
}

/* The innermost loop stays a loop of its own: one thread could not locate a tap's boxes anew in
 * each iteration, and keep up with the tensor cores. */
void visit_nest(Group *group, const Op *op, StageAction action) {
    Writer *writer = group->writer;
    Node *first, *end;
    Levels outer = find_levels(group, op, &first, &end);
    const Level *inner = &outer.items[--outer.count];
    Node *left = put_variable(writer, put_binary(writer, LOOP_SUBTRACT, end, first));
    begin_forever(writer);
    put_break_if(writer, put_with(writer, LOOP_LESS_EQUAL, put_get(writer, left), 0));
    enter_digits(group, outer);
    Node *from = put_get(writer, inner->digit);
    Node *count = put_binary(writer, LOOP_MINIMUM, put_get(writer, left),
                             put_binary(writer, LOOP_SUBTRACT, inner->trips, from));
    put_set(writer, left, put_binary(writer, LOOP_SUBTRACT, put_get(writer, left), count));
    put_set(writer, inner->digit, put_i64(writer, 0));
    Node *trip =
        begin_for(writer, from, put_binary(writer, LOOP_ADD, from, count), put_i64(writer, 1));
    trip->count = 1;
    enter_level(group, inner, trip);
    visit_stages(group, inner->loop->regions[0], action);
    end_blocks(group, 2);
}

void zero_seamless_sums(Group *group) {
    const Op *loop = group->plan->seamless;
    declare_results(group, loop);
    for (int i = 0; i < loop->results.count; i++) {
        const Value *sums = loop->results.items[i];
        Node *const *variables = group->registers[sums->id];
        for (int r = 0; r < register_count(&group->plan->tiles[sums->id]->layout); r++)
            if (variables[r])
                put_set(group->writer, variables[r],
                        put_constant(group->writer, scalar_kind(sums->type), 0));
    }
}

void lower_chained_loop(Group *group, const Op *op) {
    Writer *writer = group->writer;
    bool seamless = op == group->plan->seamless;
    if (!seamless)
        move_tiles(group->lowering, op, op->results.count, op->results.items,
                   op->operands.items + 2);
    Chain chain = find_chain(group, op);
    REQUIRE(group->context, chain.produced.items);

    /* Or the assembler would start a later product's sums while an earlier one runs, and wait. */
    for (int i = 1; i < chain.runs.count; i++)
        put_counted(group, LOOP_WARPGROUP_BEGIN, NO_KIND, 0, chain.runs.items[i].variables.items);
    chain.held = put_variable(writer, put_i32(group, -1));
    begin_chain(group, op);
    for (int i = 0; i < chain.produced.count; i++)
        await_stage(group, chain.produced.items[i]);
    for (int i = 0; i < chain.runs.count; i++) {
        if (seamless)
            chain.runs.items[i].adds = put_with(writer, LOOP_ADD, put_get(writer, chain.held), 1);
        issue_run(group, &chain.runs.items[i]);
    }
    await_chain(&chain, chain.runs.count);
    send_held_pieces(group, false);
    put_set(writer, chain.held, put_get(writer, group->rings[chain.produced.items[0]->id].slot));
    for (int i = 0; i < chain.produced.count; i++)
        advance_ring(group, chain.produced.items[i]);
    end_block(writer);

    if (op->parent->owner == group->loop)
        pass_turn(group);
    send_held_pieces(group, true);
    locate_next_share(group);
    await_chain(&chain, 0);
}
