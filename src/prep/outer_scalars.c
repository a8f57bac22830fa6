/* A loop of scalars outside all programs would launch for each store, and wait for a GPU at each
 * load. It moves into one program, where the other passes can tile it:
 *
 *     for n in range(N):                         for _ in parallel(1):
 *         Y[n] = 2 * X[n]              to            for n in range(N):
 *                                                        Y[n] = 2 * X[n]
 *
 * What it carries comes back through scratch tensors. */
#include "prep/passes.h"

/* As the front end makes round a store of one element. */
static bool is_single_program(const Op *op) {
    return op->code == OP_PARALLEL && op->binding == BIND_NONE && op->counters.count == 1 &&
           !op->counters.items[0].span && op->counters.items[0].step == 1 &&
           is_number(operand(op, 0), 0) && is_number(operand(op, 1), 1);
}

static bool accesses_only_elements(const Op *loop) {
    bool accesses = false;
    EACH_OP(op, loop->regions[0]) {
        if (has_tile(&op->results) || opcode_has(op->code, HAS_EFFECT) ||
            (op->code == OP_PARALLEL && !is_single_program(op)) ||
            (op->tensor && op->tensor->shares))
            return false;
        accesses |= is_access(op);
    }
    return accesses;
}

static void inline_programs(Rewriter *rewriter, const Region *body) {
    for (Op *op = body->first, *next; op; op = next) {
        next = walk_next(body, op);
        if (op->code != OP_PARALLEL)
            continue;
        next = op->regions[0]->first == op->regions[0]->last ? op->next : next;
        Builder builder = rewriter->builder;
        stand_before(&builder, op);
        replace_value(rewriter, op->regions[0]->arguments.items[0], operand(op, 0));
        inline_region(&builder, op->regions[0]);
        remove_op(op);
    }
}

/* Makes the result a load behind the program, and gives the loop a new one that is stored. */
static void pass_back(Builder *builder, Op *program, Op *loop, int index) {
    Value *result = loop->results.items[index], *zero = operand(program, 0);
    stand_before(builder, program);
    Tensor *tensor =
        new_scratch_tensor(builder, result->name ? result->name : "(carried)", result->type, 1);
    tensor->scratch = build_op(builder, OP_SCRATCH, 1, program->operands.items + 1);
    tensor->scratch->tensor = tensor;
    Value *inner = loop->results.items[index] =
        duplicate(builder->context, result, 1, sizeof *result);
    inner->id = builder->function->value_count++;
    stand_before(builder, program->regions[0]->last);
    build_op(builder, OP_STORE, 2, (Value *[]){inner, zero})->tensor = tensor;
    stand_before(builder, program->next);
    result->op = build_op(builder, OP_LOAD, 1, &zero);
    result->op->tensor = tensor;
    result->index = 0;
    PUSH(builder->context, result->op->results, result);
}

static bool move_into_program(Rewriter *rewriter, Op *loop) {
    if (!is_sequential_loop(loop) || enclosing_program(loop) || !accesses_only_elements(loop))
        return false;
    Builder *builder = &rewriter->builder;
    inline_programs(rewriter, loop->regions[0]);
    Value *bounds[] = {build_integer(builder, 0), build_integer(builder, 1)};
    Op *program = build_op(builder, OP_PARALLEL, 2, bounds);
    add_counter(builder, program, "_", 1, false, 0);
    builder->region = new_region(builder, program);
    builder->before = NULL;
    add_argument(builder, builder->region, TYPE_I64, NULL);
    remove_op(loop);
    insert_op(builder, loop);
    build_op(builder, OP_YIELD, 0, NULL);
    for (int i = 0; i < loop->results.count; i++)
        pass_back(builder, program, loop, i);
    return true;
}

void move_outer_scalars(Prep *prep) {
    rewrite(prep->context, prep->function, move_into_program, NULL, NULL);
}
