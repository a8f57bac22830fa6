/* The rules of simplify that move data less: views are composed and sink below arithmetic, so
 * nothing is computed or loaded along an axis that it is only broadcast on. */
#include "base/integer.h"
#include "prep/passes.h"

static bool is_splat(const Value *value) {
    return defined_by(value, OP_VIEW) && is_scalar(operand(value->op, 0));
}

static void unwrap_splats(Op *op, int first) {
    for (int i = first; i < op->operands.count; i++)
        if (is_splat(operand(op, i)))
            op->operands.items[i] = operand(operand(op, i)->op, 0);
}

void simplify_indexes(Op *access) {
    unwrap_splats(access, first_index(access));
}

/* For an operation that works point by point on its operands from `first` on. */
static Value *sink_views(Builder *builder, Op *op, int first) {
    unwrap_splats(op, first);
    const Value *result = result_of(op);
    uint32_t axes = 0;
    for (int i = first; i < op->operands.count; i++)
        axes |= real_axes(operand(op, i));
    if (axes == (1U << result->shape.rank) - 1)
        return NULL;
    Value *operands[MAX_RANK + 1];
    for (int i = 0; i < op->operands.count; i++)
        operands[i] = i < first ? operand(op, i) : build_narrowed(builder, operand(op, i), axes);
    int places[MAX_RANK];
    Shape shape = keep_axes(&result->shape, axes, places);
    Value *narrow =
        build_value(builder, op->code, result->type, &shape, op->operands.count, operands);
    narrow->op->tensor = op->tensor;
    return build_view(builder, narrow, &result->shape, places);
}

static Value *simplify_view(Builder *builder, const Op *op) {
    Value *source = operand(op, 0);
    const Shape *shape = &result_of(op)->shape;
    if (defined_by(source, OP_VIEW)) {
        const Op *inner = source->op;
        int axes[MAX_RANK] = {0};
        for (int axis = 0; axis < operand(inner, 0)->shape.rank; axis++)
            axes[axis] = inner->axes[axis] < 0 ? -1 : op->axes[inner->axes[axis]];
        return build_view(builder, operand(inner, 0), shape, axes);
    }
    for (int axis = 0; axis < source->shape.rank; axis++)
        if (op->axes[axis] != axis && op->axes[axis] != -1)
            return NULL;
    return same_shape(&source->shape, shape) ? source : NULL;
}

/* A reshape that only adds and drops axes of length 1 is a view. */
static Value *simplify_reshape(Builder *builder, const Op *op) {
    Value *source = operand(op, 0);
    const Shape *from = &source->shape, *to = &result_of(op)->shape;
    if (is_splat(source))
        return build_broadcast(builder, operand(source->op, 0), to);
    /* A flat tile between two finely cut ones stays: it is the best of the three to store. */
    if (defined_by(source, OP_RESHAPE) &&
        from->rank >= smaller(to->rank, operand(source->op, 0)->shape.rank))
        return build_value(builder, OP_RESHAPE, source->type, to, 1, source->op->operands.items);
    int axes[MAX_RANK] = {0};
    for (int axis = 0, place = 0; axis < from->rank; axis++) {
        axes[axis] = -1;
        if (is_unit_axis(from->axes[axis]))
            continue;
        while (place < to->rank && is_unit_axis(to->axes[place]))
            place++;
        if (place == to->rank || !same_axis(from->axes[axis], to->axes[place]))
            return NULL;
        axes[axis] = place++;
    }
    return build_view(builder, source, to, axes);
}

static Value *take_as_view(Builder *builder, const Op *op) {
    Value *tile = operand(op, 0);
    int axes[MAX_RANK] = {0};
    uint32_t taken = 0;
    for (int axis = 0; axis < tile->shape.rank; axis++) {
        const Value *index = operand(op, 1 + axis);
        axes[axis] = whole_axis_of(index, tile->shape.axes[axis]);
        if (axes[axis] < 0 ? !is_unit_axis(tile->shape.axes[axis]) || !is_number(index, 0)
                           : taken >> axes[axis] & 1)
            return NULL;
        taken |= axes[axis] < 0 ? 0 : 1U << axes[axis];
    }
    return build_view(builder, tile, &result_of(op)->shape, axes);
}

static Value *take_from_array(Builder *builder, const Op *op) {
    const Value *tile = operand(op, 0);
    uint64_t place = 0;
    for (int axis = 0; axis < tile->shape.rank; axis++) {
        uint64_t length = (uint64_t)tile->shape.axes[axis].length;
        Bits index;
        if (!is_constant(operand(op, 1 + axis), &index) || index >= length)
            return NULL;
        place = place * length + index;
    }
    return build_broadcast(builder, build_constant(builder, tile->type, tile->op->data[place]),
                           &result_of(op)->shape);
}

static Value *take_from_part(Builder *builder, const Op *op) {
    const Op *joined = operand(op, 0)->op;
    Bits index;
    if (!is_constant(operand(op, 1 + joined->index), &index))
        return NULL;
    for (int i = 0; i < joined->operands.count; i++) {
        Value *part = operand(joined, i);
        uint64_t length = (uint64_t)part->shape.axes[joined->index].length;
        if (index >= length) {
            index -= length;
            continue;
        }
        Value *within = build_integer(builder, (int64_t)index);
        Value *taken = build_value(builder, OP_TAKE, part->type, &result_of(op)->shape,
                                   op->operands.count, op->operands.items);
        taken->op->operands.items[0] = part;
        taken->op->operands.items[1 + joined->index] = within;
        return taken;
    }
    return NULL;
}

static Value *simplify_take(Builder *builder, Op *op) {
    Value *simpler = take_as_view(builder, op);
    if (!simpler && defined_by(operand(op, 0), OP_ARRAY))
        simpler = take_from_array(builder, op);
    if (!simpler && defined_by(operand(op, 0), OP_CONCATENATE))
        simpler = take_from_part(builder, op);
    return simpler ? simpler : sink_views(builder, op, 1);
}

/* A load whose indexes each run along one axis takes its axes in the tensor's order. */
static Value *order_load(Builder *builder, const Op *op) {
    const Shape *shape = &result_of(op)->shape;
    Shape ordered = {0};
    int places[MAX_RANK], moves[MAX_RANK];
    uint32_t seen = 0;
    bool changes = false;
    for (int i = 0; i < op->operands.count; i++) {
        uint32_t axes = real_axes(operand(op, i));
        if (axes & (axes - 1))
            return NULL;
        if (!(axes & ~seen))
            continue;
        int axis = __builtin_ctz(axes);
        seen |= axes;
        changes |= axis != ordered.rank;
        places[ordered.rank] = axis;
        moves[axis] = ordered.rank;
        ordered.axes[ordered.rank++] = shape->axes[axis];
    }
    if (!changes)
        return NULL;
    Value *indexes[MAX_TENSOR_RANK];
    for (int i = 0; i < op->operands.count; i++)
        indexes[i] = is_scalar(operand(op, i))
                         ? operand(op, i)
                         : build_view(builder, operand(op, i), &ordered, moves);
    Value *load =
        build_value(builder, OP_LOAD, op->tensor->type, &ordered, op->operands.count, indexes);
    load->op->tensor = op->tensor;
    return build_view(builder, load, shape, places);
}

/* The axes that a reduce keeps need not be broadcast before it. */
static Value *simplify_reduce(Builder *builder, const Op *op) {
    Value *tile = operand(op, 0);
    uint32_t all = (1U << tile->shape.rank) - 1, axes = real_axes(tile) | op->reduced;
    if (axes == all)
        return NULL;
    Shape shape = {0};
    int places[MAX_RANK];
    uint32_t reduced = 0;
    for (int axis = 0, narrow = 0, kept = 0; axis < tile->shape.rank; axis++) {
        if (op->reduced >> axis & 1) {
            reduced |= 1U << narrow++;
            continue;
        }
        if (axes >> axis & 1) {
            narrow++;
            places[shape.rank] = kept;
            shape.axes[shape.rank++] = tile->shape.axes[axis];
        }
        kept++;
    }
    tile = build_narrowed(builder, tile, axes);
    Value *result = build_value(builder, op->code, result_of(op)->type, &shape, 1, &tile);
    result->op->combiner = op->combiner;
    result->op->reduced = reduced;
    return build_view(builder, result, &result_of(op)->shape, places);
}

static Value *viewed_source(Value *value) {
    return defined_by(value, OP_VIEW) ? operand(value->op, 0) : value;
}

/* An mma converts its factors itself, and has faster forms for these types. Not so for 8-bit
 * floats, whose own matrix units sum less exactly: whoever widens them does so on purpose. */
static bool converts_narrow_factors(const Op *op) {
    const Value *a = viewed_source(operand(op, 0)), *b = viewed_source(operand(op, 1));
    if (!defined_by(a, OP_CONVERT) || !defined_by(b, OP_CONVERT) || a->type != result_of(op)->type)
        return false;
    ElementType from = operand(a->op, 0)->type;
    return from == operand(b->op, 0)->type && !is_byte_float(from) &&
           (is_narrow_float(from) ? a->type == computed_type(from)
                                  : from == TYPE_I8 && a->type == TYPE_I32);
}

/* With length 1 on the result's axes that it is only broadcast along. */
static Value *build_lean_factor(Builder *builder, const Op *mma, int side, bool unconverted) {
    Value *factor = operand(mma, side);
    static const int same[MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
    Shape shape = factor->shape;
    for (int axis = 0; axis < result_of(mma)->shape.rank; axis++)
        if (!(real_axes(factor) >> axis & 1))
            shape.axes[axis] = (Axis){.length = 1};
    if (!unconverted && same_shape(&shape, &factor->shape))
        return factor;
    Value *source = viewed_source(factor);
    return build_view(builder, unconverted ? operand(source->op, 0) : source, &shape,
                      source == factor ? same : factor->op->axes);
}

/* The factor that has the last axis of its own goes second, as in a matrix product. But one
 * that the schedule has given more axes goes first: tensor cores take only rows from several. */
static Value *simplify_mma(Builder *builder, const Op *op) {
    bool unconverted = converts_narrow_factors(op);
    Value *a = build_lean_factor(builder, op, 0, unconverted);
    Value *b = build_lean_factor(builder, op, 1, unconverted);
    uint32_t kept = (1U << result_of(op)->shape.rank) - 1;
    uint32_t left = long_axes(a) & ~long_axes(b) & kept,
             right = long_axes(b) & ~long_axes(a) & kept;
    int more =
        builder->function->scheduled ? __builtin_popcount(right) - __builtin_popcount(left) : 0;
    bool swap = left && right && (more ? more > 0 : left > right);
    if (!swap && a == operand(op, 0) && b == operand(op, 1))
        return NULL;
    return build_value(builder, OP_MMA, result_of(op)->type, &result_of(op)->shape, 3,
                       (Value *[]){swap ? b : a, swap ? a : b, operand(op, 2)});
}

/* Whether it is a view of 8-bit floats, converted or not. */
static bool views_bytes(Value *value) {
    const Value *source = viewed_source(value);
    return source != value &&
           is_byte_float((defined_by(source, OP_CONVERT) ? operand(source->op, 0) : source)->type);
}

Value *simplify_shaping(Builder *builder, Op *op) {
    const Shape *shape = &result_of(op)->shape;
    if (op->code == OP_CONVERT && views_bytes(operand(op, 0))) {
        /* Next to its load, where the schedule looks for it. */
        const Op *view = operand(op, 0)->op;
        return build_view(builder, build_convert(builder, operand(view, 0), result_of(op)->type),
                          shape, view->axes);
    }
    if (opcode_has(op->code, ELEMENTWISE))
        return sink_views(builder, op, 0);
    if (op->code == OP_LOAD) {
        Value *simpler = sink_views(builder, op, 0);
        return simpler ? simpler : order_load(builder, op);
    }
    if (op->code == OP_REDUCE || op->code == OP_ARG_REDUCE)
        return simplify_reduce(builder, op);
    if (op->code == OP_MMA)
        return simplify_mma(builder, op);
    if (op->code == OP_VIEW)
        return simplify_view(builder, op);
    if (op->code == OP_RESHAPE)
        return simplify_reshape(builder, op);
    if (op->code == OP_TAKE)
        return simplify_take(builder, op);
    if (op->code == OP_IOTA && is_unit_axis(shape->axes[0]))
        return build_broadcast(builder, build_integer(builder, 0), shape);
    if (op->code == OP_CONCATENATE && op->operands.count == 1)
        return operand(op, 0);
    if (op->code == OP_PUT)
        simplify_indexes(op);
    return NULL;
}
