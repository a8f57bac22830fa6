#include "ir/clone.h"

#include <string.h>

static void remember(Copier *copier, const void *original, void *copy) {
    table_put(copier->builder->context, &copier->copies, &original, sizeof original, copy);
}

static void *copy_of(const Copier *copier, void *original) {
    void *copy = table_get(&copier->copies, &original, sizeof original);
    return copy ? copy : original;
}

void map_value(Copier *copier, const Value *original, Value *copy) {
    remember(copier, original, copy);
}

Value *mapped_value(const Copier *copier, Value *original) {
    return copy_of(copier, original);
}

void map_span(Copier *copier, const Span *original, Span *copy) {
    remember(copier, original, copy);
}

Shape mapped_shape(const Copier *copier, const Shape *shape) {
    Shape mapped = *shape;
    for (int axis = 0; axis < shape->rank; axis++)
        mapped.axes[axis].span = copy_of(copier, shape->axes[axis].span);
    return mapped;
}

static void finish_value(Copier *copier, const Value *original, Value *copy) {
    copy->name = original->name;
    copy->shape = mapped_shape(copier, &copy->shape);
    map_value(copier, original, copy);
}

static void copy_region(Copier *copier, const Region *region, Region *copy) {
    Builder *builder = copier->builder, outside = *builder;
    builder->region = copy;
    builder->before = NULL;
    for (int i = 0; i < region->arguments.count; i++) {
        const Value *argument = region->arguments.items[i];
        finish_value(copier, argument,
                     add_argument(builder, copy, argument->type, &argument->shape));
    }
    for (const Op *op = region->first; op; op = op->next)
        copy_op(copier, op);
    *builder = outside;
}

void copy_attributes(Op *copy, const Op *op) {
    copy->bits = op->bits;
    copy->data = op->data;
    copy->index = op->index;
    memcpy(copy->axes, op->axes, sizeof op->axes);
    copy->reduced = op->reduced;
    copy->combiner = op->combiner;
    copy->tensor = op->tensor;
    copy->span = op->span;
    copy->binding = op->binding;
    copy->text = op->text;
}

Op *copy_op(Copier *copier, const Op *op) {
    Builder *builder = copier->builder;
    Op *copy = build_op(builder, op->code, op->operands.count, op->operands.items);
    for (int i = 0; i < op->operands.count; i++)
        copy->operands.items[i] = mapped_value(copier, operand(op, i));
    copy->position = op->position;
    copy->may_lag = op->may_lag;
    copy->may_defer = op->may_defer;
    copy->triangle = op->triangle;
    copy_attributes(copy, op);
    if (op->code == OP_SCRATCH) {
        const Tensor *tensor = op->tensor;
        Tensor *fresh = new_scratch_tensor(builder, tensor->name, tensor->type, tensor->rank);
        fresh->scratch = copy;
        fresh->written_first = tensor->written_first;
        fresh->shares = copy_of(copier, (Tensor *)tensor->shares);
        remember(copier, tensor, fresh);
    }
    copy->tensor = copy_of(copier, op->tensor);
    copy->span = copy_of(copier, op->span);
    for (int i = 0; i < op->counters.count; i++) {
        Counter counter = op->counters.items[i];
        Span *span = add_counter(builder, copy, counter.name, counter.step, counter.span != NULL,
                                 counter.span ? counter.span->size : 0)
                         .span;
        if (span)
            remember(copier, counter.span, span);
    }
    for (int i = 0; i < 2 && op->regions[i]; i++)
        copy_region(copier, op->regions[i], new_region(builder, copy));
    for (int i = 0; i < op->results.count; i++) {
        const Value *result = op->results.items[i];
        finish_value(copier, result, add_result(builder, copy, result->type, &result->shape));
    }
    return copy;
}

Function *clone_function(Context *context, const Function *function) {
    Function *copy = new_function(context, function->signature, function->instance);
    copy->source = function->source;
    copy->prepared = function->prepared;
    copy->precise = function->precise;
    copy->loop_names = function->loop_names;
    copy->scheduled = function->scheduled;
    copy->apart = function->apart ? clone_function(context, function->apart) : NULL;
    Copier copier = {.builder = &(Builder){.context = context, .function = copy}};
    for (int i = 0; i < copy->tensors.count; i++)
        remember(&copier, function->tensors.items[i], copy->tensors.items[i]);
    copy_region(&copier, function->body, copy->body);
    return copy;
}

static void renumber_values(Function *function, const Values *values) {
    for (int i = 0; i < values->count; i++)
        values->items[i]->id = function->value_count++;
}

static void renumber_region(Function *function, const Region *region) {
    renumber_values(function, &region->arguments);
    for (Op *op = region->first; op; op = op->next) {
        op->id = function->op_count++;
        if (op->code == OP_SCRATCH) {
            op->tensor->id = function->tensors.count++;
            function->tensors.items[op->tensor->id] = op->tensor;
        }
        for (int i = 0; i < op->counters.count; i++)
            if (op->counters.items[i].span)
                op->counters.items[i].span->id = function->span_count++;
        for (int i = 0; i < 2 && op->regions[i]; i++)
            renumber_region(function, op->regions[i]);
        renumber_values(function, &op->results);
    }
}

void renumber_function(Function *function) {
    function->value_count = function->op_count = function->span_count = 0;
    while (function->tensors.count &&
           function->tensors.items[function->tensors.count - 1]->parameter < 0)
        function->tensors.count--;
    renumber_region(function, function->body);
}
