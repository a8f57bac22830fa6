/* A loop that only adds wgmma products onto its sums. Each iteration's products are issued before
 * the last one's are awaited, so the tensor cores never wait for the threads. */
#include "lower/group/state.h"

typedef struct {
    Group *group;
    LIST(ProductRun) runs;
    Factors produced; /* in each iteration */
    Node *held;       /* a variable: the slot of the last iteration's stages, or -1 */
} Chain;

static Chain find_chain(Group *group, const Region *body) {
    Chain chain = {.group = group};
    for (const Op *op = body->first; op; op = op->next) {
        const GroupStep *step = step_for(group, op);
        if (!step->contraction)
            continue;
        const Tile *sums = group->plan->tiles[operand(op, 2)->id];
        PUSH(group->context, chain.runs, declare_run(group, op, group->registers[sums->value->id]));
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

void lower_chained_loop(Group *group, const Op *op) {
    Lowering *lowering = group->lowering;
    Writer *writer = group->writer;
    const Region *body = op->regions[0];
    Counter counter = op->counters.items[0];
    Node *start = scalar_of(lowering, operand(op, 0)), *stop = scalar_of(lowering, operand(op, 1));
    Node *stride, *trips = count_trips(lowering, counter, start, stop, &stride);
    move_tiles(lowering, op, op->results.count, op->results.items, op->operands.items + 2);
    Chain chain = find_chain(group, body);
    REQUIRE(group->context, chain.produced.items);

    chain.held = put_variable(writer, put_i32(group, -1));
    Node *first = first_trip(group, op, &trips);
    /* Counting up to 0 keeps the assembler from working out the bound again in each iteration. */
    Node *behind = begin_for(writer, put_binary(writer, LOOP_SUBTRACT, first, trips),
                             put_i64(writer, 0), put_i64(writer, 1));
    behind->count = 1;
    Node *trip = put_binary(writer, LOOP_ADD, trips, behind);
    lowering->scalars[body->arguments.items[0]->id] =
        enter_iteration(lowering, counter, start, stop, stride, trip);
    foresee_scalars(group, body);
    for (int i = 0; i < chain.produced.count; i++)
        await_stage(group, chain.produced.items[i]);
    for (int i = 0; i < chain.runs.count; i++)
        issue_run(group, &chain.runs.items[i]);
    await_chain(&chain, chain.runs.count);
    put_set(writer, chain.held, put_get(writer, group->rings[chain.produced.items[0]->id].slot));
    for (int i = 0; i < chain.produced.count; i++)
        advance_ring(group, chain.produced.items[i]);
    end_block(writer);

    if (op->parent->owner == group->loop)
        pass_turn(group);
    await_chain(&chain, 0);
}
