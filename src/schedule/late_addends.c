/* Loads what a program combines with its products after them, on a GPU's matrix units.
 *
 *     acc = C[m, n]                             acc = 0
 *     for k in tiles(K):               to       for k in tiles(K):
 *         acc += A[m, k] @ B[k, n]                  acc += A[m, k] @ B[k, n]
 *     C[m, n] = acc                             C[m, n] = acc + C[m, n]
 *
 * Such a tile then arrives while the unit works (plan/group/addends.c), where the first product
 * would wait for it. The same goes for a residual that is written ahead of its sum. */
#include "prep/rewrite.h"
#include "prep/running_sums.h"
#include "schedule/rewrites.h"
#include "schedule/units.h"

enum { SEARCH_DEPTH = 8 };

static bool is_pointwise(const Op *op) {
    return (opcode_has(op->code, ELEMENTWISE) || op->code == OP_VIEW || op->code == OP_LOAD) &&
           !is_scalar(result_of(op));
}

static bool only_multiplies(const Scheduler *scheduler, const Op *loop) {
    bool multiplies = false;
    if (loop->code != OP_FOR)
        return false;
    EACH_OP(op, loop->regions[0]) {
        if (opcode_has(op->code, WRITES_MEMORY))
            return false;
        multiplies |= is_matrix_product(op) && fastest_unit(scheduler->target->gpu, op);
    }
    return multiplies;
}

/* How many loads a tile is made of, element by element; or -1 if it needs a stored tile too. */
static int count_loads(const Value *value, int depth) {
    Bits bits;
    if (is_scalar(value) || is_constant(value, &bits))
        return 0;
    if (!value->op || !is_pointwise(value->op) || !depth)
        return -1;
    int loads = value->op->code == OP_LOAD;
    for (int i = 0; value->op->code != OP_LOAD && i < value->op->operands.count; i++) {
        int more = count_loads(operand(value->op, i), depth - 1);
        if (more < 0)
            return -1;
        loads += more;
    }
    return loads;
}

static bool starts_from_loads(Context *context, const Op *loop, int carried) {
    RunningSum sum;
    return count_loads(operand(loop, 2 + carried), SEARCH_DEPTH) > 0 &&
           find_running_sum(context, loop, carried, &sum) && !sum.reads.count && !sum.decay &&
           sum.steps.count && is_matrix_product(sum.steps.items[0]);
}

/* The loop's old result becomes that of the addition, so that its uses need not change. */
static void start_from_zero(Builder *builder, Op *loop, int carried) {
    Value *start = operand(loop, 2 + carried), *whole = loop->results.items[carried];
    stand_before(builder, loop);
    loop->operands.items[2 + carried] =
        build_broadcast(builder, build_constant(builder, whole->type, 0), &whole->shape);
    Value *sum = add_result(builder, loop, whole->type, &whole->shape);
    sum->name = whole->name;
    sum->index = carried;
    loop->results.items[carried] = loop->results.items[--loop->results.count];
    stand_before(builder, loop->next);
    Op *addition = build_op(builder, OP_ADD, 2, (Value *[]){sum, start});
    whole->op = addition;
    whole->index = 0;
    PUSH(builder->context, addition->results, whole);
}

static void mark_operands(const Op *op, bool *needed) {
    for (int i = 0; i < op->operands.count; i++)
        needed[operand(op, i)->id] = true;
}

typedef LIST(Op *) Ops;

/* The tiles before a loop that only what follows it needs, from the last to the first; or none, if
 * none of them is a load. */
static Ops find_early_tiles(const Builder *builder, const Op *loop) {
    bool *needed = NEW_ARRAY(builder->context, bool, builder->function->value_count);
    mark_operands(loop, needed);
    EACH_OP(op, loop->regions[0])
        mark_operands(op, needed);
    Ops early = {0};
    bool loads = false;
    for (Op *op = loop->previous; op && !op->regions[0] && !opcode_has(op->code, WRITES_MEMORY);
         op = op->previous) {
        if (!is_pointwise(op) || needed[result_of(op)->id]) {
            mark_operands(op, needed);
            continue;
        }
        PUSH(builder->context, early, op);
        loads |= op->code == OP_LOAD;
    }
    return loads ? early : (Ops){0};
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    const Gpu *gpu = scheduler->target->gpu;
    if (!gpu || !gpu->tensor_copy || scheduler->options->precise)
        return false;
    offered[0] =
        (Alternative){.description = "with what it adds to its products loaded after them"};
    offered[1] = (Alternative){.description = "with that loaded first"};
    bool found = false;
    for (const Op *loop = program->regions[0]->first; loop; loop = loop->next) {
        if (!only_multiplies(scheduler, loop))
            continue;
        found |= find_early_tiles(&scheduler->builder, loop).count > 0;
        for (int i = 0; i < loop->results.count; i++)
            found |= starts_from_loads(scheduler->builder.context, loop, i);
    }
    return found;
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    for (Op *loop = program->regions[0]->first; loop; loop = loop->next) {
        if (!only_multiplies(scheduler, loop))
            continue;
        for (int i = 0; i < loop->results.count; i++)
            if (starts_from_loads(builder->context, loop, i))
                start_from_zero(builder, loop, i);
        Ops early = find_early_tiles(builder, loop);
        for (int i = 0; i < early.count; i++) {
            remove_op(early.items[i]);
            stand_before(builder, loop->next);
            insert_op(builder, early.items[i]);
        }
    }
}

const Rewrite load_addends_late = {
    .name = "late-addends", .for_speed = true, .offer = offer, .apply = apply};
