/* Scales a product in place of its factors, on a GPU whose matrix units can then take those.
 *
 *     (f32(A[m, k]) * ScaleA[m, k // 128]) @ (f32(B[n, k]) * ScaleB[n, None]).T
 *
 * Such factors are full f32, which only multiply-adds take. Without their scales they are narrow
 * floats again. A scale must be the same along the whole contracted tile, so one that changes with
 * every block of indexes gives that tile its size. */
#include "base/integer.h"
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "target/gpu.h"

enum { SHORTEST_BLOCK = 32, LONGEST_TILE = 128, SEARCH_DEPTH = 12 };
static const int64_t whole_axis = INT64_C(1) << 62;

static int64_t power_dividing(Bits number) {
    number |= (Bits)whole_axis;
    return (int64_t)(number & -number);
}

/* Whether a tile is the indexes of a span that starts at 0, along that axis. */
static bool counts_from_zero(const Value *value, int axis) {
    int axes[MAX_RANK];
    const Span *span = value->shape.axes[axis].span;
    value = behind_views(value, axes);
    if (!span || axes[axis] == NO_AXIS || !defined_by(value, OP_ADD) ||
        !is_number(operand(span->loop, 2 * span->counter), 0))
        return false;
    const Value *counter = span->loop->regions[0]->arguments.items[span->counter];
    int side = operand(value->op, 1) == counter;
    return operand(value->op, side) == counter && defined_by(operand(value->op, !side), OP_IOTA);
}

/* A power of two: the value is the same throughout each block of so many indexes on that axis. */
static int64_t block_length(const Value *value, int axis, int depth) {
    if (axis == NO_AXIS || is_scalar(value))
        return whole_axis;
    const Op *op = value->op;
    if (!op || depth > SEARCH_DEPTH)
        return 1;
    if (op->code == OP_VIEW)
        return block_length(operand(op, 0), axis_behind_view(op, axis), depth + 1);
    Bits bits;
    if ((op->code == OP_FLOOR_DIVIDE || op->code == OP_SHIFT_RIGHT) &&
        counts_from_zero(operand(op, 0), axis) && is_constant(operand(op, 1), &bits) &&
        (int64_t)bits > 0)
        return power_dividing(op->code == OP_FLOOR_DIVIDE ? bits : (Bits)1 << smaller(bits, 62));
    int64_t length = opcode_has(op->code, ELEMENTWISE) || op->code == OP_LOAD ? whole_axis : 1;
    for (int i = 0; i < op->operands.count && length > 1; i++)
        length = smaller(length, block_length(operand(op, i), axis, depth + 1));
    return length;
}

/* The first slice, along that axis, of a value that has a block_length above 1. */
static Value *build_first_slice(Builder *builder, Value *value, int axis) {
    if (axis == NO_AXIS || is_scalar(value))
        return value;
    const Op *op = value->op;
    Shape shape = value->shape;
    shape.axes[axis] = (Axis){.length = 1};
    if (op->code == OP_IOTA)
        return build_broadcast(builder, build_integer(builder, 0), &shape);
    if (op->code == OP_VIEW)
        return build_view(builder,
                          build_first_slice(builder, operand(op, 0), axis_behind_view(op, axis)),
                          &shape, op->axes);
    Value **operands = NEW_ARRAY(builder->context, Value *, op->operands.count);
    for (int i = 0; i < op->operands.count; i++)
        operands[i] = build_first_slice(builder, operand(op, i), axis);
    Value *slice =
        build_value(builder, op->code, value->type, &shape, op->operands.count, operands);
    slice->op->tensor = op->tensor;
    return slice;
}

/* Which operand of a multiplication or a division is the scaled one. */
static int scaled_side(const Op *op, int axis) {
    return op->code == OP_MULTIPLY &&
           block_length(operand(op, 1), axis, 0) < block_length(operand(op, 0), axis, 0);
}

/* If the value is narrow floats times scales, the least block_length of those. Otherwise 0. */
static int64_t scaled_block(const Value *value, int axis, int depth) {
    const Op *op = value->op;
    if (!op || axis == NO_AXIS || is_scalar(value) || depth > SEARCH_DEPTH)
        return 0;
    if (op->code == OP_VIEW)
        return scaled_block(operand(op, 0), axis_behind_view(op, axis), depth + 1);
    if (op->code != OP_MULTIPLY && op->code != OP_DIVIDE)
        return op->code == OP_CONVERT && is_narrow_float(operand(op, 0)->type) ? whole_axis : 0;
    int side = scaled_side(op, axis);
    return smaller(scaled_block(operand(op, side), axis, depth + 1),
                   block_length(operand(op, !side), axis, 0));
}

/* A scale, with the shape of what it scales but for a contracted axis of length 1. */
typedef struct {
    Opcode code;
    Value *value;
} Scale;
typedef LIST(Scale) Scales;

/* Returns the value without its scales, and adds those to the list. */
static Value *strip_scales(Builder *builder, Value *value, int axis, Scales *scales) {
    const Op *op = value->op;
    if (op->code == OP_CONVERT)
        return value;
    if (op->code != OP_VIEW) {
        int side = scaled_side(op, axis);
        Scale scale = {op->code, build_first_slice(builder, operand(op, !side), axis)};
        PUSH(builder->context, *scales, scale);
        return strip_scales(builder, operand(op, side), axis, scales);
    }
    int first = scales->count;
    Value *bare = strip_scales(builder, operand(op, 0), axis_behind_view(op, axis), scales);
    Shape slice = value->shape;
    slice.axes[axis] = (Axis){.length = 1};
    for (int i = first; i < scales->count; i++)
        if (!is_scalar(scales->items[i].value))
            scales->items[i].value = build_view(builder, scales->items[i].value, &slice, op->axes);
    return build_view(builder, bare, &value->shape, op->axes);
}

static bool is_scaled(const Value *factor) {
    return !defined_by(behind_views(factor, NULL), OP_CONVERT);
}

/* Scales are loaded anew, just before the product. */
static bool writes_in_loop(const Op *mma) {
    EACH_OP(op, mma->parent)
        if (opcode_has(op->code, WRITES_MEMORY))
            return true;
    return false;
}

/* What the contracted tile's size must divide, or 0 if the product has no scales to give up. */
static int64_t find_block(const Op *op) {
    if (!is_matrix_product(op) || has_taps(op) || operand(op, 0)->type != TYPE_F32 ||
        !(is_scaled(operand(op, 0)) || is_scaled(operand(op, 1))))
        return 0;
    int axis = result_of(op)->shape.rank;
    int64_t block =
        smaller(scaled_block(operand(op, 0), axis, 0), scaled_block(operand(op, 1), axis, 0));
    const Span *span = operand(op, 0)->shape.axes[axis].span;
    if (!span || span->loop != op->parent->owner || writes_in_loop(op))
        return 0;
    bool fits = block == whole_axis || !span->size || block % span->size == 0;
    return fits && block >= SHORTEST_BLOCK ? block : 0;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    const Gpu *gpu = scheduler->target->gpu;
    if (!gpu || !gpu->units.count || scheduler->options->precise)
        return false;
    offered[0] = (Alternative){.description = "with a product scaled in place of its factors"};
    offered[1] = (Alternative){.description = "with the factors scaled"};
    EACH_OP(op, program->regions[0])
        if (find_block(op))
            return true;
    return false;
}

static bool scale_product(Rewriter *rewriter, Op *op) {
    Builder *builder = &rewriter->builder;
    int64_t block = enclosing_program(op) == rewriter->state ? find_block(op) : 0;
    if (!block)
        return false;
    const Shape *shape = &result_of(op)->shape;
    Span *span = operand(op, 0)->shape.axes[shape->rank].span;
    if (!span->size && block < whole_axis)
        span->size = smaller(block, LONGEST_TILE);
    Scales scales = {0};
    Value *operands[3];
    for (int side = 0; side < 2; side++)
        operands[side] = strip_scales(builder, operand(op, side), shape->rank, &scales);
    operands[2] = build_broadcast(builder, build_float(builder, TYPE_F32, 0), shape);
    Value *product = build_value(builder, OP_MMA, TYPE_F32, shape, 3, operands);
    for (int i = 0; i < scales.count; i++) {
        Value *scale = scales.items[i].value;
        int axes[MAX_RANK];
        for (int axis = 0; axis < scale->shape.rank; axis++)
            axes[axis] = is_unit_axis(scale->shape.axes[axis]) ? NO_AXIS : axis;
        product = build_binary(builder, scales.items[i].code, product,
                               is_scalar(scale) ? scale : build_view(builder, scale, shape, axes));
    }
    if (!is_number(operand(op, 2), 0))
        product = build_binary(builder, OP_ADD, operand(op, 2), product);
    return replace_op(rewriter, op, product);
}

static void apply(Scheduler *scheduler, Op *program) {
    rewrite(scheduler->builder.context, scheduler->builder.function, scale_product, NULL, program);
}

const Rewrite strip_factor_scales = {.name = "scaled-factors", .offer = offer, .apply = apply};
