/* Only a loop that stands directly in a program can be split. Where that loop is short, and all it
 * does is run a long one that folds, the two change places:
 *
 *     for m in tiles(M):                      for n in tiles(N):
 *         for n in tiles(N):           to         for m in tiles(M):
 *             acc += X[m, n].sum()                    acc += X[m, n].sum()
 */
#include "prep/rewrite.h"
#include "schedule/recurrence.h"
#include "schedule/split.h"

enum { SHORT_LOOP = 64, LONGER = 64 /* times */ };

static bool only_folds(Context *context, const Op *loop) {
    const Recurrence *recurrences = loop->code == OP_FOR && loop->counters.items[0].step == 1 &&
                                            is_number(operand(loop->regions[0]->last, 0), 1)
                                        ? find_recurrences(context, loop)
                                        : NULL;
    for (int i = 0; recurrences && i < loop->results.count; i++)
        if (recurrences[i].kind != RECURRENCE_FOLD || recurrences[i].leads_sums)
            return false;
    return recurrences && loop->results.count;
}

/* The loop to which `outer` hands all that it carries, and from which it takes it back; or NULL. */
static Op *inner_loop(Context *context, const Op *outer) {
    if (!only_folds(context, outer))
        return NULL;
    const Region *body = outer->regions[0];
    Op *inner = body->last->previous;
    if (!inner || !only_folds(context, inner) || inner->results.count != outer->results.count ||
        defined_within(operand(inner, 0), body) || defined_within(operand(inner, 1), body))
        return NULL;
    for (int i = 0; i < outer->results.count; i++)
        if (operand(inner, 2 + i) != body->arguments.items[1 + i] ||
            operand(body->last, 1 + i) != inner->results.items[i])
            return NULL;
    EACH_OP(op, body)
        if (opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) || op->code == OP_MMA ||
            (op != inner && op->regions[0]))
            return NULL;
    return inner;
}

static Op *find_nest(Context *context, const Op *program) {
    for (Op *op = program->regions[0]->first; op; op = op->next)
        if (inner_loop(context, op))
            return op;
    return NULL;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    const Op *outer = scheduler->options->precise || scheduler->options->split != OPTION_AUTO ||
                              program->binding != BIND_NONE || !scheduler->target->gpu
                          ? NULL
                          : find_nest(context, program);
    if (!outer)
        return false;
    const Formula *few = count_formula(&scheduler->typical, outer, 0);
    const Formula *many = count_formula(&scheduler->typical, inner_loop(context, outer), 0);
    Workload workload = measure_workload(scheduler, program);
    const Formula *gains =
        formula_both(context, formula_with(context, FORMULA_LESS, few, SHORT_LOOP),
                     formula_of(context, FORMULA_LESS,
                                formula_with(context, FORMULA_MULTIPLY, few, LONGER), many));
    offered[0] = (Alternative){"with its long inner loop outermost",
                               .guard = formula_both(context, gains, idles_formula(&workload))};
    offered[1] = (Alternative){.description = "with its loops in the kernel's order"};
    return true;
}

static void take_counter(Op *loop, Counter counter, Value *argument, Value *const bounds[2]) {
    loop->counters.items[0] = counter;
    if (counter.span)
        counter.span->loop = loop;
    loop->regions[0]->arguments.items[0] = argument;
    argument->region = loop->regions[0];
    loop->operands.items[0] = bounds[0];
    loop->operands.items[1] = bounds[1];
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Op *outer = find_nest(builder->context, program), *inner = inner_loop(builder->context, outer);
    stand_before(builder, inner->regions[0]->first);
    for (Op *op; (op = outer->regions[0]->first) != inner;) {
        remove_op(op);
        insert_op(builder, op);
    }
    Counter counter = outer->counters.items[0];
    Value *argument = outer->regions[0]->arguments.items[0];
    Value *bounds[] = {operand(outer, 0), operand(outer, 1)};
    take_counter(outer, inner->counters.items[0], inner->regions[0]->arguments.items[0],
                 inner->operands.items);
    take_counter(inner, counter, argument, bounds);
}

const Rewrite turn_long_loops_out = {.name = "long-loop-outermost",
                                     .for_speed = true,
                                     .only_if_likely = true,
                                     .offer = offer,
                                     .apply = apply};
