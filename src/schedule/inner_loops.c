/* On a GPU, an inner loop is work for one thread or group. Two kinds of loop can be shared out.
 *
 * One whose iterations are independent joins the parallel loop:
 *
 *     for m in parallel(M):                      for m, n in parallel(M, tiles(N)):
 *         for n in tiles(N):            to           Y[m, n] = X[m, n] + 1
 *             Y[m, n] = X[m, n] + 1
 *
 * A scalar loop that stores a running sum or extreme along a row takes a tile at a time:
 *
 *     for n in range(N):                         for n in tiles(N):
 *         acc += X[m, n]                to           Y[m, n] = acc + X[m, n].cumsum()
 *         Y[m, n] = acc                              acc += X[m, n].sum()
 */
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "prep/widen.h"
#include "schedule/split.h"

enum { LONG_LOOP = 4 };

static bool is_elementwise_work(const Op *op) {
    return !op->regions[0] && !combined_axes(op) && op->code != OP_PUT &&
           !opcode_has(op->code, HAS_EFFECT);
}

/* Whether it runs to its end and writes, and each iteration stores to places of its own. */
static bool stores_independently(const Op *loop) {
    if (loop->code != OP_FOR || loop->counters.items[0].step != 1 ||
        !is_number(operand(loop->regions[0]->last, 0), 1))
        return false;
    int stores = 0;
    EACH_OP(op, loop->regions[0]) {
        if (op->code == OP_STORE && !stores_apart(op, loop))
            return false;
        stores += opcode_has(op->code, WRITES_MEMORY);
    }
    return stores > 0;
}

static bool may_reorder(const Scheduler *scheduler, const Op *program) {
    return scheduler->target->gpu && program->binding == BIND_NONE &&
           scheduler->options->split == OPTION_AUTO &&
           conflicts_are_all(scheduler, program, loads_what_is_replaced, NULL) &&
           atomics_are_unseen(scheduler, program);
}

/* The loop that ends the region and holds all its stores, if it can join the parallel loop. Each
 * new program repeats what comes before the loop, which one with a group's work does not repay if
 * that loads a tile. */
static Op *joining_loop(const Region *region, const Region *body) {
    Op *loop = region->last->previous;
    if (!loop || loop->results.count || !stores_independently(loop) ||
        defined_within(operand(loop, 0), body) || defined_within(operand(loop, 1), body))
        return NULL;
    bool loads_tile = false;
    for (const Op *op = region->first; op != loop; op = op->next) {
        if (!is_elementwise_work(op) || opcode_has(op->code, WRITES_MEMORY))
            return NULL;
        loads_tile |= op->code == OP_LOAD && !is_scalar(result_of(op));
    }
    if (joining_loop(loop->regions[0], body))
        return loop;
    EACH_OP(op, loop->regions[0])
        if (loads_tile ? !is_elementwise_work(op) : opcode_has(op->code, HAS_EFFECT))
            return NULL;
    return loop;
}

static bool offer_joining(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    const Region *body = program->regions[0];
    offered[0] = (Alternative){.description = "with its inner loops' iterations as programs"};
    offered[1] = (Alternative){.description = "with those loops in each program"};
    return scheduler->target->gpu && joining_loop(body, body) && may_reorder(scheduler, program);
}

static void join_loops(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Region *body = program->regions[0];
    for (Op *loop; (loop = joining_loop(body, body));)
        join_to_program(builder, program, loop);
}

const Rewrite join_inner_loops = {
    .name = "join-loops", .for_speed = true, .offer = offer_joining, .apply = join_loops};

/* The one operation that uses what a scalar loop carries, if the loop can scan; or NULL. */
static Op *running_step(const Scheduler *scheduler, Op *loop) {
    if (loop->results.count != 1 || !stores_independently(loop) || loop->counters.items[0].span)
        return NULL;
    const Region *body = loop->regions[0];
    const Value *counter = body->arguments.items[0], *running = body->arguments.items[1];
    Op *step = operand(body->last, 1)->op;
    if (!step || step->parent != body ||
        (step->code != OP_ADD && step->code != OP_MINIMUM && step->code != OP_MAXIMUM))
        return NULL;
    int uses = 0;
    EACH_OP(op, body) {
        if (!is_elementwise_work(op) || has_tile(&op->results) || has_tile(&op->operands) ||
            op->code == OP_ATOMIC ||
            (op->code == OP_STORE && index_along_memory(scheduler, op) != counter))
            return NULL;
        for (int i = 0; i < op->operands.count; i++)
            uses += operand(op, i) == running;
    }
    Dependents dependents = find_dependents(scheduler->builder.context, loop, 0);
    const Value *term = operand(step, operand(step, 0) == running);
    return uses == 1 && (operand(step, 0) == running || operand(step, 1) == running) &&
                   is_dependent(&dependents, term) && can_widen(&dependents)
               ? step
               : NULL;
}

static Op *scanning_loop(const Scheduler *scheduler, const Op *program) {
    for (Op *op = program->regions[0]->first; op; op = op->next)
        if (running_step(scheduler, op))
            return op;
    return NULL;
}

static bool offer_scanning(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    const Op *loop = scheduler->target->gpu && !scheduler->options->precise
                         ? scanning_loop(scheduler, program)
                         : NULL;
    if (!loop || !may_reorder(scheduler, program))
        return false;
    offered[0] =
        (Alternative){"with its running value as a scan of tiles",
                      .guard = formula_of(context, FORMULA_LESS, formula_number(context, LONG_LOOP),
                                          count_formula(&scheduler->typical, loop, 0))};
    offered[1] = (Alternative){.description = "with that value carried from element to element"};
    return true;
}

/* While the loop is widened, the step combines its term with itself, and so becomes a tile. */
static void scan_tiles(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Op *loop = scanning_loop(scheduler, program), *step = running_step(scheduler, loop);
    Region *body = loop->regions[0];
    Value *running = body->arguments.items[1];
    step->operands.items[0] = step->operands.items[1] = operand(step, operand(step, 0) == running);
    body->last->operands.items[1] = running;
    Dependents dependents = find_dependents(builder->context, loop, 0);
    widen_loop(builder->function, &dependents, NULL);
    Value *terms = operand(step, 0);
    stand_before(builder, step);
    step->operands.items[0] = running;
    step->operands.items[1] = build_scan(builder, step->code, terms);
    body->last->operands.items[1] = build_binary(builder, step->code, running,
                                                 build_reduce(builder, step->code, terms, 1, NULL));
}

const Rewrite scan_running_values = {
    .name = "scan-loops", .for_speed = true, .offer = offer_scanning, .apply = scan_tiles};
