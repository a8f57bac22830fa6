#include "grad/state.h"

#include "prep/prep.h"

static bool is_overwritten(const Function *function, const Op *load) {
    for (const Op *op = function->body->first; op; op = walk_next(function->body, op))
        if (opcode_has(op->code, WRITES_MEMORY) && op->tensor == load->tensor &&
            may_follow(load, op))
            return true;
    return false;
}

static Value *sunk(Copier *copier, const bool *loaded, Value *value) {
    if (!loaded[value->id] || mapped_value(copier, value) != value)
        return mapped_value(copier, value);
    for (int i = 0; i < value->op->operands.count; i++)
        sunk(copier, loaded, operand(value->op, i));
    return result_of(copy_op(copier, value->op));
}

/* A float that is loaded between parallel loops is loaded again by each program that uses it, so
 * that its gradient is summed as any other load's is. */
static void sink_host_loads(Grad *grad) {
    Function *function = grad->function;
    bool *loaded = NEW_ARRAY(grad->context, bool, function->value_count);
    const Region *body = function->body;
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        if (enclosing_program(op) || opcode_regions(op->code) || op->results.count != 1 ||
            !is_float(result_of(op)->type))
            continue;
        loaded[result_of(op)->id] = op->code == OP_LOAD && !is_overwritten(function, op);
        for (int i = 0; opcode_has(op->code, ELEMENTWISE) && i < op->operands.count; i++)
            loaded[result_of(op)->id] |= loaded[operand(op, i)->id];
    }
    for (Op *program = function->body->first; program;
         program = walk_next(function->body, program)) {
        if (program->code != OP_PARALLEL)
            continue;
        Op *first = program->regions[0]->first;
        Builder builder = builder_before(&grad->builder, first);
        Copier copier = {.builder = &builder};
        for (Op *op = first; op; op = next_within(program, op))
            for (int i = 0; i < op->operands.count; i++)
                op->operands.items[i] = sunk(&copier, loaded, operand(op, i));
    }
}

static void count_while(Grad *grad, Op *loop) {
    Builder builder = builder_before(&grad->builder, loop);
    Values *arguments = &loop->regions[0]->arguments, operands = {0};
    PUSH(grad->context, operands, build_integer(&builder, 0));
    PUSH(grad->context, operands, build_integer(&builder, INT64_MAX));
    for (int i = 0; i < loop->operands.count; i++)
        PUSH(grad->context, operands, operand(loop, i));
    loop->operands = operands;
    loop->code = OP_FOR;
    add_counter(&builder, loop, "iteration", 1, false, 0);
    Value *counter = add_argument(&builder, loop->regions[0], TYPE_I64, NULL);
    for (int i = arguments->count - 1; i >= 0; i--) {
        arguments->items[i] = i ? arguments->items[i - 1] : counter;
        arguments->items[i]->index = i;
    }
}

/* At its bound, `clip` gives x no gradient, where `maximum` gives it half. */
static bool select_clipped(Rewriter *rewriter, Op *op) {
    if ((op->code != OP_MAXIMUM && op->code != OP_MINIMUM) || op->combiner != OP_SELECT)
        return false;
    Builder *builder = &rewriter->builder;
    Value *x = operand(op, 0), *bound = operand(op, 1);
    Value *beyond = op->code == OP_MAXIMUM ? build_binary(builder, OP_LESS_EQUAL, x, bound)
                                           : build_binary(builder, OP_LESS_EQUAL, bound, x);
    beyond =
        build_binary(builder, OP_OR, beyond, build_binary(builder, OP_NOT_EQUAL, bound, bound));
    return replace_op(rewriter, op, build_select(builder, beyond, bound, x));
}

void normalize_forward(Grad *grad) {
    Function *function = grad->function;
    rewrite(grad->context, function, select_clipped, NULL, NULL);
    tidy_function(grad->context, function, "grad");
    split_row_axes(grad);
    sink_host_loads(grad);
    for (Op *op = function->body->first; op; op = walk_next(function->body, op))
        if (op->code == OP_WHILE)
            count_while(grad, op);
    renumber_function(function);
}

/* A loop that may end early gains a result that says how far it got. */
void count_iterations(Grad *grad) {
    Function *function = grad->function;
    grad->ends = NEW_ARRAY(grad->context, Value *, function->op_count);
    for (Op *op = function->body->first; op; op = walk_next(function->body, op)) {
        if (!may_break(op))
            continue;
        Builder builder = builder_before(&grad->builder, op->regions[0]->last);
        Counter counter = op->counters.items[0];
        Value *step = counter.span ? build_axis_length(&builder, (Axis){.span = counter.span})
                                   : build_integer(&builder, counter.step);
        Value *end = add_carried(&builder, op, operand(op, 0));
        set_carried(op, end, build_binary(&builder, OP_ADD, level_value((Level){op, 0}), step));
        grad->ends[op->id] = carried_result(op, end);
    }
}
