#include "ir/build.h"

#include "ir/cut.h"

static Tensor *add_tensor(Context *context, Function *function, const char *name, ElementType type,
                          int rank) {
    Tensor *tensor =
        MAKE(context, Tensor, function->tensors.count, name, type, rank, .parameter = -1);
    PUSH(context, function->tensors, tensor);
    return tensor;
}

Function *new_function(Context *context, const Signature *signature, Instance instance) {
    Function *function = NEW(context, Function);
    function->signature = signature;
    function->instance = instance;
    function->source = context->source;
    function->body = NEW(context, Region);
    for (int i = 0; signature && i < signature->parameter_count; i++) {
        const Parameter *parameter = &signature->parameters[i];
        if (parameter->kind != PARAMETER_TENSOR)
            continue;
        ElementType type = parameter->type_variable < 0 ? parameter->type
                                                        : instance.types[parameter->type_variable];
        add_tensor(context, function, parameter->name, type, parameter->rank)->parameter = i;
    }
    return function;
}

Tensor *new_scratch_tensor(Builder *builder, const char *name, ElementType type, int rank) {
    return add_tensor(builder->context, builder->function, name, type, rank);
}

Region *new_region(Builder *builder, Op *owner) {
    REQUIRE(builder->context, !owner->regions[1]);
    Region *region = NEW(builder->context, Region);
    region->owner = owner;
    owner->regions[owner->regions[0] != NULL] = region;
    return region;
}

Counter add_counter(Builder *builder, Op *loop, const char *name, int64_t step, bool tiled,
                    int64_t size) {
    Counter counter = {.step = step, .name = name};
    if (tiled) {
        counter.span = NEW(builder->context, Span);
        *counter.span =
            (Span){builder->function->span_count++, name, size, loop, loop->counters.count};
    }
    PUSH(builder->context, loop->counters, counter);
    return counter;
}

static Value *add_value(Builder *builder, Values *list, ElementType type, const Shape *shape) {
    Value *value = NEW(builder->context, Value);
    value->id = builder->function->value_count++;
    value->type = type;
    value->index = list->count;
    if (shape)
        value->shape = *shape;
    PUSH(builder->context, *list, value);
    return value;
}

Value *add_argument(Builder *builder, Region *region, ElementType type, const Shape *shape) {
    Value *value = add_value(builder, &region->arguments, type, shape);
    value->region = region;
    return value;
}

Value *add_result(Builder *builder, Op *op, ElementType type, const Shape *shape) {
    Value *value = add_value(builder, &op->results, type, shape);
    value->op = op;
    return value;
}

Op *build_op(Builder *builder, Opcode code, int count, Value *const *operands) {
    Op *op = NEW(builder->context, Op);
    op->id = builder->function->op_count++;
    op->code = code;
    op->position = builder->position;
    op->operands.items = duplicate(builder->context, operands, (size_t)count, sizeof(Value *));
    op->operands.count = op->operands.capacity = count;
    insert_op(builder, op);
    return op;
}

Value *build_value(Builder *builder, Opcode code, ElementType type, const Shape *shape, int count,
                   Value *const *operands) {
    return add_result(builder, build_op(builder, code, count, operands), type, shape);
}

Value *build_constant(Builder *builder, ElementType type, Bits bits) {
    Value *value = build_value(builder, OP_CONSTANT, type, NULL, 0, NULL);
    value->op->bits = bits;
    return value;
}

Value *build_integer(Builder *builder, int64_t value) {
    return build_constant(builder, TYPE_I64, (Bits)value);
}

static Value *build_elementwise(Builder *builder, Opcode code, ElementType type, int count,
                                Value *const *operands) {
    const Shape *shape = NULL;
    for (int i = 0; i < count; i++)
        if (!is_scalar(operands[i]))
            shape = &operands[i]->shape;
    return build_value(builder, code, type, shape, count, operands);
}

Value *build_unary(Builder *builder, Opcode code, Value *a) {
    return build_elementwise(builder, code, a->type, 1, &a);
}

Value *build_binary(Builder *builder, Opcode code, Value *a, Value *b) {
    ElementType type = opcode_has(code, COMPARES) ? TYPE_BOOL : a->type;
    return build_elementwise(builder, code, type, 2, (Value *[]){a, b});
}

Value *build_select(Builder *builder, Value *condition, Value *a, Value *b) {
    return build_elementwise(builder, OP_SELECT, a->type, 3, (Value *[]){condition, a, b});
}

Value *build_convert(Builder *builder, Value *value, ElementType type) {
    return value->type == type ? value : build_elementwise(builder, OP_CONVERT, type, 1, &value);
}

Value *build_view(Builder *builder, Value *value, const Shape *shape, const int *axes) {
    bool changes = !same_shape(&value->shape, shape);
    for (int axis = 0; axis < value->shape.rank; axis++)
        changes |= axes[axis] != axis && axes[axis] != -1;
    if (!changes)
        return value;
    Value *view = build_value(builder, OP_VIEW, value->type, shape, 1, &value);
    for (int axis = 0; axis < value->shape.rank; axis++)
        view->op->axes[axis] = axes[axis];
    return view;
}

Value *build_broadcast(Builder *builder, Value *value, const Shape *shape) {
    int axes[MAX_RANK] = {0};
    for (int axis = 0; axis < value->shape.rank; axis++) {
        int to = axis + shape->rank - value->shape.rank;
        axes[axis] = to >= 0 && lines_up(value->shape.axes[axis], shape->axes[to]) ? to : -1;
    }
    return build_view(builder, value, shape, axes);
}

Value *build_iota(Builder *builder, Axis axis) {
    return build_value(builder, OP_IOTA, TYPE_I64, &(Shape){1, {axis}}, 0, NULL);
}

Value *build_length(Builder *builder, Axis axis) {
    if (!axis.span)
        return build_integer(builder, axis.length);
    if (run_time_axis(axis))
        return run_time_axis(axis)->length;
    Value *length = build_value(builder, OP_LENGTH, TYPE_I64, NULL, 0, NULL);
    length->op->span = axis.span;
    return length;
}

Value *build_reduce(Builder *builder, Opcode combiner, Value *tile, uint32_t axes,
                    const Shape *rest) {
    Value *result = build_value(builder, OP_REDUCE, tile->type, rest, 1, &tile);
    result->op->combiner = combiner;
    result->op->reduced = axes;
    return result;
}

void remove_op(Op *op) {
    *(op->previous ? &op->previous->next : &op->parent->first) = op->next;
    *(op->next ? &op->next->previous : &op->parent->last) = op->previous;
    op->previous = op->next = NULL;
    op->parent = NULL;
}

void insert_op(Builder *builder, Op *op) {
    Region *region = builder->region;
    op->parent = region;
    op->next = builder->before;
    op->previous = op->next ? op->next->previous : region->last;
    *(op->previous ? &op->previous->next : &region->first) = op;
    *(op->next ? &op->next->previous : &region->last) = op;
}

Value *build_scan(Builder *builder, Opcode combiner, Value *tile) {
    Value *scanned = build_value(builder, OP_SCAN, tile->type, &tile->shape, 1, &tile);
    Builder inside = *builder;
    inside.region = new_region(builder, scanned->op);
    inside.before = NULL;
    Value *left = add_argument(builder, inside.region, tile->type, NULL);
    Value *both = build_binary(&inside, combiner, left,
                               add_argument(builder, inside.region, tile->type, NULL));
    build_op(&inside, OP_YIELD, 1, &both);
    return scanned;
}

Value *build_beats(Builder *builder, Opcode combiner, Value *offer, Value *best) {
    bool greatest = combiner == OP_MAXIMUM;
    Value *better =
        build_binary(builder, OP_LESS, greatest ? best : offer, greatest ? offer : best);
    if (is_float(offer->type)) {
        Value *is_nan = build_binary(builder, OP_NOT_EQUAL, offer, offer);
        Value *is_first = build_binary(builder, OP_EQUAL, best, best);
        better =
            build_binary(builder, OP_OR, better, build_binary(builder, OP_AND, is_nan, is_first));
    }
    return better;
}

Op *build_branch(Builder *builder, Value *condition) {
    Op *branch = build_op(builder, OP_IF, 1, &condition);
    for (int side = 0; side < 2; side++) {
        Builder inside = *builder;
        inside.region = new_region(builder, branch);
        inside.before = NULL;
        build_op(&inside, OP_YIELD, 0, NULL);
    }
    return branch;
}

void stand_before(Builder *builder, Op *op) {
    builder->region = op->parent;
    builder->before = op;
    if (op->code != OP_YIELD)
        builder->position = op->position;
}
