#include "prep/loop_edits.h"

#include "prep/rewrite.h"

void replace_uses(const Region *region, const Value *old, Value *value) {
    EACH_OP(op, region)
        for (int i = 0; i < op->operands.count; i++)
            if (operand(op, i) == old)
                op->operands.items[i] = value;
}

void move_inside(Builder *builder, Op *op, Op *outer) {
    remove_op(op);
    insert_op(builder, op);
    outer->results = op->results;
    op->results = (Values){0};
    for (int i = 0; i < outer->results.count; i++) {
        Value *result = outer->results.items[i];
        result->op = outer;
        Value *inner = add_result(builder, op, result->type, &result->shape);
        inner->name = result->name;
        PUSH(builder->context, op->parent->last->operands, inner);
    }
}

Op *wrap_in_loop(Builder *builder, Op *inner, const char *name, int64_t step) {
    stand_before(builder, inner);
    Op *outer = build_op(builder, OP_FOR, inner->operands.count, inner->operands.items);
    add_counter(builder, outer, name, step, false, 0);
    Region *body = builder->region = new_region(builder, outer);
    builder->before = NULL;
    add_argument(builder, body, TYPE_I64, NULL);
    for (int i = 0; i < inner->results.count; i++) {
        const Value *result = inner->results.items[i];
        inner->operands.items[2 + i] = add_argument(builder, body, result->type, &result->shape);
        operand(inner, 2 + i)->name = result->name;
    }
    Value *go_on = build_constant(builder, TYPE_BOOL, true);
    builder->before = build_op(builder, OP_YIELD, 1, &go_on);
    move_inside(builder, inner, outer);
    stand_before(builder, inner);
    return outer;
}

void join_to_program(Builder *builder, Op *program, Op *loop) {
    Region *body = program->regions[0];
    Counter counter = loop->counters.items[0];
    Value *argument = loop->regions[0]->arguments.items[0];
    argument->region = body;
    argument->index = program->counters.count;
    if (counter.span) {
        counter.span->loop = program;
        counter.span->counter = program->counters.count;
    }
    PUSH(builder->context, program->counters, counter);
    PUSH(builder->context, body->arguments, argument);
    PUSH(builder->context, program->operands, operand(loop, 0));
    PUSH(builder->context, program->operands, operand(loop, 1));
    stand_before(builder, loop);
    inline_region(builder, loop->regions[0]);
    remove_op(loop);
}

static void fix_axes(const Values *values, const Span *span, Axis whole) {
    for (int i = 0; i < values->count; i++) {
        Shape *shape = &values->items[i]->shape;
        for (int axis = 0; axis < shape->rank; axis++)
            if (shape->axes[axis].span == span)
                shape->axes[axis] = whole;
    }
}

void replace_span(const Span *span, Axis whole) {
    const Region *body = span->loop->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        fix_axes(&op->results, span, whole);
        if (op->regions[0])
            fix_axes(&op->regions[0]->arguments, span, whole);
        if (op->code == OP_LENGTH && op->span == span) {
            op->code = whole.span ? OP_LENGTH : OP_CONSTANT;
            op->span = whole.span;
            op->bits = (Bits)whole.length;
        }
    }
}

void fix_span_length(const Span *span, int64_t length) {
    replace_span(span, (Axis){.length = length});
    span->loop->counters.items[span->counter].span = NULL;
}

Value *build_tensor_extent(Builder *builder, Tensor *tensor, int axis) {
    Value *extent = build_value(builder, OP_EXTENT, TYPE_I64, NULL, 0, NULL);
    extent->op->tensor = tensor;
    extent->op->index = axis;
    return extent;
}

Shape enter_tensor_loop(Builder *builder, Tensor *tensor, uint32_t tiled, const char *name,
                        Value **indexes) {
    Value *bounds[2 * MAX_TENSOR_RANK] = {0};
    int counters = tensor->rank ? tensor->rank : 1;
    for (int a = 0; a < counters; a++) {
        bounds[2 * a] = build_integer(builder, 0);
        bounds[2 * a + 1] = !tensor->rank     ? build_integer(builder, 1)
                            : tensor->scratch ? operand(tensor->scratch, a)
                                              : build_tensor_extent(builder, tensor, a);
    }
    Op *loop = build_op(builder, OP_PARALLEL, 2 * counters, bounds);
    builder->region = new_region(builder, loop);
    builder->before = NULL;
    Shape shape = {0};
    for (int a = 0; a < counters; a++) {
        Span *span = add_counter(builder, loop, name, 1, tiled >> a & 1, 0).span;
        indexes[a] = add_argument(builder, builder->region, TYPE_I64, NULL);
        if (span)
            shape.axes[shape.rank++] = (Axis){span, 0};
    }
    for (int axis = 0; axis < shape.rank; axis++) {
        Value **index = &indexes[shape.axes[axis].span->counter];
        *index = build_binary(builder, OP_ADD, *index, build_iota(builder, shape.axes[axis]));
        *index = build_view(builder, *index, &shape, &axis);
    }
    return shape;
}
