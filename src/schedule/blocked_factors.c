/* Gives a loop to a product whose contracted axis holds several blocks of scales, on a GPU.
 *
 *     (f32(A[m, :]).reshape(m, -1, 32) * Scale[m, :, None]).reshape(m, K) @ ...
 *     (f32(A[m, :]) * repeat(Scale[m, :], 32, axis=1)) @ ...
 *
 * Each factor is written anew as a function of the loop's indexes. Both of these then become
 * `f32(A[m, k]) * Scale[m, k // 32]`, which scaled_factors.c knows. */
#include "ir/clone.h"
#include "prep/rewrite.h"
#include "schedule/conflicts.h"
#include "schedule/precision.h"
#include "schedule/product_nest.h"
#include "schedule/units.h"

enum { SEARCH_DEPTH = 10, SHORTEST_DEPTH = 32 };

/* A factor's significant bits but for its scales: the least of its multiplicands that are not
 * broadcast. */
static int bits_of_codes(Precision *precision, const Value *value, int depth) {
    const Op *op = behind_views(value, NULL)->op;
    int bits = significant_bits(precision, value, TYPE_BF16);
    if (!op || depth > SEARCH_DEPTH ||
        (op->code != OP_RESHAPE && op->code != OP_MULTIPLY && op->code != OP_DIVIDE))
        return defined_by(value, OP_VIEW) && depth ? ANY_BITS : bits;
    for (int i = 0; i < (op->code == OP_MULTIPLY ? 2 : 1); i++) {
        int own = is_scalar(operand(op, i)) ? ANY_BITS
                                            : bits_of_codes(precision, operand(op, i), depth + 1);
        bits = own < bits ? own : bits;
    }
    return bits;
}

/* Whether some of a value is repeated along a known axis: by a reshape, or at a divided index. */
static bool has_blocks(const Value *value, int depth) {
    const Op *op = value->op;
    if (!op || is_scalar(value) || depth > SEARCH_DEPTH || op->code == OP_MMA)
        return false;
    bool found =
        op->code == OP_RESHAPE ||
        (value->type == TYPE_I64 && (op->code == OP_FLOOR_DIVIDE || op->code == OP_SHIFT_RIGHT));
    for (int i = 0; !found && i < op->operands.count; i++)
        found = has_blocks(operand(op, i), depth + 1);
    return found;
}

static Op *find_product(const Scheduler *scheduler, const Op *program) {
    const Gpu *gpu = scheduler->target->gpu;
    if (!gpu || !gpu->units.count || scheduler->options->precise)
        return NULL;
    Precision precision = {scheduler, NULL};
    EACH_OP(op, program->regions[0]) {
        bool suits = is_matrix_product(op) && !has_taps(op) && operand(op, 0)->type == TYPE_F32 &&
                     contracted_axis(op).length >= SHORTEST_DEPTH &&
                     (has_blocks(operand(op, 0), 0) || has_blocks(operand(op, 1), 0));
        for (int side = 0; suits && side < 2; side++)
            suits = bits_of_codes(&precision, operand(op, side), 0) <= fraction_bits(TYPE_F16) + 1;
        if (suits)
            return (Op *)op;
    }
    return NULL;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with its factors' blocks taken in a loop"};
    offered[1] = (Alternative){.description = "with those blocks in one tile"};
    return find_product(scheduler, program);
}

/* Builds values at given indexes. Every tile that it makes has this shape. */
typedef struct {
    Scheduler *scheduler;
    const Op *program;
    const bool *inside; /* by Op.id: a take whose indexes are all in bounds */
    Shape shape;
} Indexer;

/* The axis of `whole` that `parts` has as two, if they differ in nothing else; or NO_AXIS. */
static int split_axis(const Shape *whole, const Shape *parts) {
    int split = 0;
    while (split < whole->rank - 1 && same_axis(whole->axes[split], parts->axes[split]))
        split++;
    bool splits = parts->rank == whole->rank + 1 && whole->rank && whole->axes[split].length > 0;
    for (int a = split + 1; splits && a < whole->rank; a++)
        splits = same_axis(whole->axes[a], parts->axes[a + 1]);
    return splits ? split : NO_AXIS;
}

static Value *join_indexes(Builder *builder, Value *block, Value *place, int64_t length) {
    if (defined_by(block, OP_FLOOR_DIVIDE) && defined_by(place, OP_MODULO) &&
        operand(block->op, 0) == operand(place->op, 0) &&
        is_number(operand(block->op, 1), length) && is_number(operand(place->op, 1), length))
        return operand(block->op, 0);
    return build_binary(builder, OP_ADD,
                        build_binary(builder, OP_MULTIPLY, block, build_integer(builder, length)),
                        place);
}

/* Gives the indexes of a reshape's operand, if it splits one axis or joins two. */
static bool index_through_reshape(Builder *builder, const Op *op, Value *const *at,
                                  Value **behind) {
    const Shape *from = &operand(op, 0)->shape, *to = &result_of(op)->shape;
    bool joins = from->rank > to->rank;
    int split = joins ? split_axis(to, from) : split_axis(from, to);
    if (split == NO_AXIS)
        return false;
    for (int a = 0; a < from->rank; a++)
        behind[a] = at[a <= split ? a : joins ? a - 1 : a + 1];
    if (!joins) {
        behind[split] = join_indexes(builder, at[split], at[split + 1], to->axes[split + 1].length);
        return true;
    }
    Value *length = build_integer(builder, from->axes[split + 1].length);
    behind[split] = build_binary(builder, OP_FLOOR_DIVIDE, at[split], length);
    behind[split + 1] = build_binary(builder, OP_MODULO, at[split], length);
    return true;
}

static Value *build_at(const Indexer *indexer, Value *value, Value *const *at, int depth) {
    Builder *builder = &indexer->scheduler->builder;
    const Op *op = depth > SEARCH_DEPTH ? NULL : value->op;
    Value *operands[1 + MAX_TENSOR_RANK] = {0};
    if (is_scalar(value))
        return build_broadcast(builder, value, &indexer->shape);
    if (op && op->code == OP_IOTA)
        return at[0];
    if (op && op->code == OP_VIEW) {
        for (int a = 0; a < operand(op, 0)->shape.rank; a++)
            operands[a] = op->axes[a] < 0
                              ? build_broadcast(builder, build_integer(builder, 0), &indexer->shape)
                              : at[op->axes[a]];
        return build_at(indexer, operand(op, 0), operands, depth);
    }
    if (op && op->code == OP_RESHAPE && index_through_reshape(builder, op, at, operands))
        return build_at(indexer, operand(op, 0), operands, depth + 1);
    if (op && op->code == OP_TAKE && indexer->inside[op->id]) {
        for (int i = 1; i < op->operands.count; i++)
            operands[i - 1] = build_at(indexer, operand(op, i), at, depth + 1);
        return build_at(indexer, operand(op, 0), operands, depth + 1);
    }
    if (op &&
        (op->code == OP_LOAD ? !may_be_written(indexer->scheduler, indexer->program, op->tensor)
                             : opcode_has(op->code, ELEMENTWISE))) {
        for (int i = 0; i < op->operands.count; i++)
            operands[i] = is_scalar(operand(op, i))
                              ? operand(op, i)
                              : build_at(indexer, operand(op, i), at, depth + 1);
        Value *made = build_value(builder, op->code, value->type, &indexer->shape,
                                  op->operands.count, operands);
        copy_attributes(made->op, op);
        return made;
    }
    operands[0] = value;
    for (int a = 0; a < value->shape.rank; a++)
        operands[1 + a] = at[a];
    return build_value(builder, OP_TAKE, value->type, &indexer->shape, 1 + value->shape.rank,
                       operands);
}

static Value *build_factor(Indexer *indexer, const Value *factor, Value *terms) {
    Builder *builder = &indexer->scheduler->builder;
    int places[MAX_RANK], depth = factor->shape.rank - 1;
    Value *source = source_of_views(factor, NULL, places), *at[MAX_RANK] = {0};
    Shape shape = factor->shape;
    shape.axes[depth] = terms->shape.axes[0];
    indexer->shape = source->shape;
    for (int a = 0; a < source->shape.rank; a++)
        indexer->shape.axes[a] = places[a] == depth ? shape.axes[depth] : source->shape.axes[a];
    for (int a = 0; a < source->shape.rank; a++)
        at[a] = build_view(builder,
                           places[a] == depth ? terms : build_iota(builder, source->shape.axes[a]),
                           &indexer->shape, &a);
    return build_view(builder, build_at(indexer, source, at, 0), &shape, places);
}

static const bool *find_takes_inside(const Scheduler *scheduler, const Op *program) {
    const Builder *builder = &scheduler->builder;
    Analysis *analysis = analyse(builder->context, builder->function, scheduler->facts);
    bool *inside = NEW_ARRAY(builder->context, bool, builder->function->op_count);
    EACH_OP(op, program->regions[0]) {
        inside[op->id] = op->code == OP_TAKE;
        for (int a = 0; inside[op->id] && a < operand(op, 0)->shape.rank; a++)
            inside[op->id] = index_in_bounds(analysis, op, a);
    }
    return inside;
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    for (Op *mma; (mma = find_product(scheduler, program));) {
        Indexer indexer = {scheduler, program, .inside = find_takes_inside(scheduler, program)};
        stand_before(builder, mma);
        Value *operands[] = {NULL, NULL, operand(mma, 2)};
        Value *count = build_integer(builder, contracted_axis(mma).length);
        Value *terms = enter_sum_loop(builder, "(block)", count, true, &operands[2]);
        for (int side = 0; side < 2; side++)
            operands[side] = build_factor(&indexer, operand(mma, side), terms);
        Value *sum =
            build_value(builder, OP_MMA, result_of(mma)->type, &result_of(mma)->shape, 3, operands);
        replace_with_new(mma, leave_sum_loops(builder, mma->parent, sum));
    }
}

const Rewrite loop_over_blocks = {
    .name = "blocked-factors", .for_speed = true, .offer = offer, .apply = apply};
