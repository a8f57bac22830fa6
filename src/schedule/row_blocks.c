/* A product with whole rows of packed weights gets the loop over their blocks:
 *
 *     w = decode(W[n, :, :])                       acc = 0
 *     Y[m, n] = X[m, :] @ w.reshape(n, K).T   to   for b in range(B):
 *                                                      acc += X[m, 32 * b : 32 * b + 32] @ ...
 *
 * The contracted axis is followed back to the loads, through reshapes and repeats. Every axis on
 * the way is cut into the same number of parts, so a round has its own codes and scales. */
#include "base/integer.h"
#include "ir/clone.h"
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "schedule/slicer.h"
#include "schedule/whole_tiles.h"
#include "target/gpu.h"

enum {
    SHORTEST_ROW = 256,
    LEAST_TERMS = 64, /* of a round */
    MOST_TERMS = 1024,
    LARGEST_GROUP = 128, /* of terms with one quotient that a round should have all of */
    DEEPEST = 256,
};

typedef struct {
    const Value *value;
    int64_t axis; /* NO_AXIS if the value stays whole */
    /* Positions count from the start of the part: they index a tile that is cut too. */
    int64_t local;
} Cut;

/* The axis of a reshape's operand that starts where one of its result's does, or NO_AXIS. */
static int axis_before_reshape(const Op *op, int axis) {
    const Shape *from = &operand(op, 0)->shape, *to = &result_of(op)->shape;
    int64_t spans = 0, before = 1;
    for (int a = 0; a < axis; a++) {
        spans += to->axes[a].span != NULL;
        before *= to->axes[a].span ? 1 : to->axes[a].length;
    }
    for (int a = 0; a < from->rank; a++) {
        Axis each = from->axes[a];
        if (!spans && before == 1 && each.length > 1)
            return a;
        if (!each.span && (!each.length || before % each.length))
            break;
        spans -= each.span != NULL;
        before /= each.span ? 1 : each.length;
    }
    return NO_AXIS;
}

/* Whether an index goes evenly over an axis of that length, as a slice [1::2] or a repeat does.
 * Each part of it then stays within the same part of that axis. */
static bool goes_evenly(const Value *index, int64_t length) {
    Bits first = 0, step = 1, times = 1;
    index = behind_views(index, NULL);
    if (defined_by(index, OP_ADD) && is_constant(operand(index->op, 1), &first))
        index = operand(index->op, 0);
    if ((defined_by(index, OP_MULTIPLY) && is_constant(operand(index->op, 1), &step)) ||
        (defined_by(index, OP_FLOOR_DIVIDE) && is_constant(operand(index->op, 1), &times)))
        index = operand(index->op, 0);
    return defined_by(index, OP_IOTA) && first < step && (step | times) <= MAX_TILE_ELEMENTS &&
           length * times == index->shape.axes[0].length * step;
}

/* For a take or a put: an axis of its tile, and one of the elements that it moves. */
typedef struct {
    int64_t tile, moved;
} Link;

/* The two that are cut with an axis of the result, if an index goes evenly between them. */
static Link link_of(const Op *op, int64_t axis) {
    const Shape *tile = &operand(op, 0)->shape;
    int first = op->operands.count - tile->rank;
    for (int a = 0; a < tile->rank; a++) {
        const Value *index = operand(op, first + a);
        uint32_t along = long_axes(index);
        if (__builtin_popcount(along) == 1 &&
            (op->code == OP_PUT ? a == axis : along == 1U << axis) &&
            goes_evenly(index, tile->axes[a].length))
            return (Link){a, __builtin_ctz(along)};
    }
    return (Link){NO_AXIS, axis};
}

static Cut cut_behind(Cut cut, int index) {
    const Op *op = cut.value->op;
    const Value *from = operand(op, index);
    if (op->code == OP_RESHAPE)
        return (Cut){from, axis_before_reshape(op, (int)cut.axis), cut.local};
    if (op->code == OP_TAKE || op->code == OP_PUT) {
        Link link = link_of(op, cut.axis);
        int64_t indexed = index - (op->operands.count - operand(op, 0)->shape.rank);
        return (Cut){from,
                     !index            ? link.tile
                     : is_scalar(from) ? NO_AXIS
                                       : link.moved,
                     indexed >= 0 && indexed == link.tile};
    }
    uint32_t axes = axes_behind(op, index, 1U << cut.axis);
    return (Cut){from, axes ? __builtin_ctz(axes) : NO_AXIS, cut.local};
}

static bool can_follow(Cut cut) {
    const Op *op = cut.value->op;
    if (!op || op->code == OP_MMA)
        return false;
    if (op->code == OP_CONCATENATE)
        return op->index != cut.axis;
    if (op->code != OP_RESHAPE && op->code != OP_TAKE && op->code != OP_PUT)
        return slices_through(op);
    const Shape *from = &operand(op, 0)->shape;
    bool table = op->code == OP_TAKE;
    for (int a = 0; a < from->rank; a++)
        table &= !from->axes[a].span;
    return table || cut_behind(cut, 0).axis != NO_AXIS;
}

typedef struct {
    Context *context;
    Table seen;
    int64_t parts; /* the most that every axis so far can be cut into; 1 if one cannot be */
    bool codes;    /* are loaded for the factor in hand */
} Survey;

static void survey_cut(Survey *survey, Cut cut, int depth) {
    if (cut.axis == NO_AXIS || table_get(&survey->seen, &cut, sizeof cut))
        return;
    table_put(survey->context, &survey->seen, &cut, sizeof cut, survey);
    if (!depth || !can_follow(cut)) {
        survey->parts = 1;
        return;
    }
    const Op *op = cut.value->op;
    int64_t length = cut.value->shape.axes[cut.axis].length, group = divisor_of(op);
    if (group && group <= LARGEST_GROUP && length % group == 0 &&
        defined_by(behind_views(operand(op, 0), NULL), OP_IOTA))
        length /= group;
    survey->parts = greatest_divisor(survey->parts, length);
    survey->codes |= loads_codes(op);
    for (int i = 0; i < op->operands.count; i++)
        survey_cut(survey, cut_behind(cut, i), depth - 1);
}

static Cut cut_of_factor(const Op *mma, int side) {
    return (Cut){operand(mma, side), result_of(mma)->shape.rank, false};
}

/* Of the loop that a product should get, or 0. */
static int64_t count_rounds(const Scheduler *scheduler, const Op *op) {
    if (op->code != OP_MMA || has_taps(op))
        return 0;
    int64_t terms = operand(op, 0)->shape.axes[result_of(op)->shape.rank].length;
    Survey survey = {scheduler->builder.context, .parts = terms};
    int packed = 0; /* factors */
    /* In a loop, a product that one round could take is likely to be a block already. */
    int64_t least = op->parent->owner->code == OP_FOR ? MOST_TERMS : SHORTEST_ROW;
    for (int side = 0; side < 2 && terms >= least; side++) {
        survey.codes = false;
        survey_cut(&survey, cut_of_factor(op, side), DEEPEST);
        packed += survey.codes;
    }
    /* A GPU takes the scales off two such factors (blocked_factors.c). */
    if (!packed || survey.parts == terms ||
        (packed == 2 && scheduler->target->gpu && is_float(result_of(op)->type)))
        return 0;
    for (int64_t size = terms / survey.parts; size <= MOST_TERMS; size += terms / survey.parts)
        if (size >= LEAST_TERMS && size < terms && terms % size == 0)
            return terms / size;
    return 0;
}

/* Those of a CPU want long products, and have enough rows to repay decoding through memory. */
static bool suits_matrix_unit(const Scheduler *scheduler, const Op *mma) {
    const Cpu *cpu = &scheduler->target->cpu;
    ElementType type = operand(mma, 0)->type;
    int64_t rows = expected_rows(scheduler, &result_of(mma)->shape);
    if (scheduler->target->gpu)
        return false;
    return type == TYPE_BF16
               ? rows > most_decoded_rows(cpu, mma)
               : element_bytes(type) == 1 && cpu_multiplies_matrices(cpu, rows, INT64_MAX, false);
}

static bool writes(const Op *op) {
    for (int i = 0; i < COUNT_OF(op->regions) && op->regions[i]; i++)
        EACH_OP(inner, op->regions[i])
            if (opcode_has(inner->code, WRITES_MEMORY))
                return true;
    return opcode_has(op->code, WRITES_MEMORY);
}

/* Loads move to the new loop, so nothing may be written before it or in a loop round it. */
static Op *first_product(const Scheduler *scheduler, const Op *program) {
    const Region *body = program->regions[0];
    for (Op *op = body->first; op && !(op->parent == body && writes(op)); op = walk_next(body, op))
        if (count_rounds(scheduler, op) && !suits_matrix_unit(scheduler, op))
            return op;
    return NULL;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with a loop over the blocks of its packed rows"};
    offered[1] = (Alternative){.description = "with those rows decoded whole"};
    const Gpu *gpu = scheduler->target->gpu;
    return (!gpu || gpu->async_copy) && first_product(scheduler, program);
}

typedef struct {
    FoldingLoop loop;
    int64_t rounds;
    Table parts;
} Cutter;

static Value *build_part(Cutter *cutter, Cut cut) {
    Builder *builder = &cutter->loop.inside;
    if (cut.axis == NO_AXIS)
        return (Value *)cut.value;
    Value *part = table_get(&cutter->parts, &cut, sizeof cut);
    if (part)
        return part;
    const Op *op = cut.value->op;
    Shape shape = cut.value->shape;
    int64_t length = shape.axes[cut.axis].length /= cutter->rounds;
    Value **operands = NEW_ARRAY(builder->context, Value *, op->operands.count);
    for (int i = 0; i < op->operands.count; i++)
        operands[i] = build_part(cutter, cut_behind(cut, i));
    builder->position = op->position;
    part = build_value(builder, op->code, cut.value->type, &shape, op->operands.count, operands);
    copy_attributes(part->op, op);
    if (op->code == OP_IOTA && !cut.local) {
        Value *start = build_binary(builder, OP_MULTIPLY, cutter->loop.counter,
                                    build_integer(builder, length));
        part = build_binary(builder, OP_ADD, start, part);
    }
    table_put(builder->context, &cutter->parts, &cut, sizeof cut, part);
    return part;
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    for (Op *mma; (mma = first_product(scheduler, program));) {
        stand_before(builder, mma);
        int64_t rounds = count_rounds(scheduler, mma);
        REQUIRE(builder->context, rounds > 1);
        Cutter cutter = {begin_folding_loop(builder, rounds, operand(mma, 2)), .rounds = rounds};
        Value *operands[] = {NULL, NULL, cutter.loop.running}, *result = result_of(mma);
        for (int side = 0; side < 2; side++)
            operands[side] = build_part(&cutter, cut_of_factor(mma, side));
        cutter.loop.inside.position = mma->position;
        Value *sum = build_value(&cutter.loop.inside, OP_MMA, result->type, &result->shape,
                                 COUNT_OF(operands), operands);
        forward_result(mma, end_folding_loop(&cutter.loop, sum));
    }
}

const Rewrite cut_packed_rows = {
    .name = "row-blocks", .for_speed = true, .offer = offer, .apply = apply};
