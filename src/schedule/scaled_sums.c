/* Regroups the scales of a product that a loop adds up, on a GPU's matrix units.
 *
 *     acc += (A[m, k] @ B[n, k].T) * ScaleA[m, block, None] * ScaleB[n // 128, block] * alpha
 *
 * Scales that the loop does not change multiply the finished sum instead. If no others are left,
 * the unit adds onto the sum itself. The others are multiplied together first, so that each element
 * of the product takes one multiply-add.
 *
 * With short blocks even that takes longer than the product. If 16 bits hold the factors times
 * their scales, as they do where those are powers of two, the scales go into the factors instead.
 */
#include "prep/rewrite.h"
#include "schedule/precision.h"
#include "schedule/product_nest.h"
#include "schedule/units.h"

enum { MOST_SCALES = 6, LONGEST_FOLDED_BLOCK = 64 };

typedef struct {
    Opcode code; /* a multiplication or a division */
    Value *value;
    bool steady;
} Scale;

/* The next value of one of a loop's results: sum + product * scales. */
typedef struct {
    Value *sum, *product;
    Scale scales[MOST_SCALES];
    int count, steady;
} ScaledSum;

typedef struct {
    const Scheduler *scheduler;
    const Op *program;
    const int *uses; /* by Value.id */
} Survey;

static bool is_unit_product(const Survey *survey, const Value *value) {
    if (defined_by(value, OP_CONVERT))
        value = operand(value->op, 0);
    return value->op && is_matrix_product(value->op) && is_number(operand(value->op, 2), 0) &&
           fastest_unit(survey->scheduler->target->gpu, value->op);
}

static bool find_scales(const Survey *survey, Value *term, ScaledSum *found) {
    if (is_scalar(term) || survey->uses[term->id] != 1)
        return false;
    found->product = term;
    if (is_unit_product(survey, term))
        return true;
    int sides = defined_by(term, OP_MULTIPLY) ? 2 : defined_by(term, OP_DIVIDE);
    for (int side = 0; side < sides && found->count < MOST_SCALES; side++) {
        found->scales[found->count++] = (Scale){term->op->code, operand(term->op, !side), false};
        if (find_scales(survey, operand(term->op, side), found))
            return true;
        found->count--;
    }
    return false;
}

/* Whether result `index` of a loop is such a sum. */
static bool find_scaled_sum(const Survey *survey, const Op *loop, int index, ScaledSum *found) {
    const Region *body = loop->regions[0];
    const Value *next = operand(body->last, 1 + index);
    *found = (ScaledSum){body->arguments.items[1 + index], .count = 0};
    if (!defined_by(next, OP_ADD) || next->type != TYPE_F32 || survey->uses[next->id] != 1 ||
        survey->uses[found->sum->id] != 1)
        return false;
    int side = operand(next->op, 1) == found->sum;
    if (operand(next->op, side) != found->sum ||
        !find_scales(survey, operand(next->op, !side), found))
        return false;
    bool from_zero = is_number(operand(loop, 2 + index), 0) && loop->counters.items[0].step > 0;
    for (Scale *scale = found->scales; scale < found->scales + found->count; scale++) {
        scale->steady = from_zero && !defined_within(scale->value, body);
        if (!scale->steady && scale->code == OP_DIVIDE)
            return false;
        found->steady += scale->steady;
    }
    return true;
}

static bool find_regrouping(const Survey *survey, const Op *loop, int index, ScaledSum *found) {
    return find_scaled_sum(survey, loop, index, found) && (found->steady || found->count > 1);
}

static Op *mma_of(const ScaledSum *found) {
    const Value *product = found->product;
    return defined_by(product, OP_CONVERT) ? operand(product->op, 0)->op : product->op;
}

/* The factor that has all of a scale's axes, or -1. */
static int side_of(const Op *mma, const Value *scale) {
    for (int side = 0; side < 2; side++) {
        bool has_all = true;
        for (uint32_t axes = long_axes(scale); axes; axes &= axes - 1)
            has_all &= factor_has_axis(mma, side, __builtin_ctz(axes));
        if (has_all)
            return side;
    }
    return -1;
}

/* Takes `ScaleA[m, None] * ScaleB[n]` apart. False if a scale is left that varies along both. */
static bool separate_scales(ScaledSum *found) {
    for (int i = 0; i < found->count; i++) {
        Scale *scale = &found->scales[i];
        while (side_of(mma_of(found), scale->value) < 0) {
            if (!defined_by(scale->value, OP_MULTIPLY) || found->count == MOST_SCALES)
                return false;
            found->scales[found->count] = *scale;
            found->scales[found->count++].value = operand(scale->value->op, 1);
            scale->value = operand(scale->value->op, 0);
        }
    }
    return true;
}

static bool find_folding(const Survey *survey, const Op *loop, int index, ScaledSum *found) {
    if (!find_scaled_sum(survey, loop, index, found) || found->steady == found->count ||
        !separate_scales(found))
        return false;
    const Op *mma = mma_of(found);
    int64_t block = contracted_length(mma);
    if (!block || block > LONGEST_FOLDED_BLOCK || has_taps(mma))
        return false;
    Precision precision = {survey->scheduler, NULL};
    for (int side = 0; side < 2; side++) {
        int bits = significant_bits(&precision, operand(mma, side), TYPE_BF16);
        for (const Scale *scale = found->scales; scale < found->scales + found->count; scale++)
            if (!scale->steady && side_of(mma, scale->value) == side)
                bits = bits_of_product(bits, significant_bits(&precision, scale->value, TYPE_BF16));
        if (bits > fraction_bits(TYPE_BF16) + 1)
            return false;
    }
    return true;
}

static Survey begin_survey(const Scheduler *scheduler, const Op *program) {
    return (Survey){scheduler, program,
                    count_uses(scheduler->builder.context, scheduler->builder.function)};
}

typedef bool (*Finder)(const Survey *survey, const Op *loop, int index, ScaledSum *found);

static bool has_sum(const Scheduler *scheduler, const Op *program, Finder find) {
    Survey survey = {0};
    EACH_OP(op, program->regions[0]) {
        if (scheduler->options->precise || !fastest_unit(scheduler->target->gpu, op) ||
            op->parent->owner->code != OP_FOR)
            continue;
        survey = survey.uses ? survey : begin_survey(scheduler, program);
        for (int i = 0; i < op->parent->owner->results.count; i++)
            if (find(&survey, op->parent->owner, i, &(ScaledSum){0}))
                return true;
    }
    return false;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with a product's scales regrouped"};
    offered[1] = (Alternative){.description = "with them applied as written"};
    return has_sum(scheduler, program, find_regrouping);
}

static Value *build_next_sum(Builder *builder, const ScaledSum *found) {
    Value *factor = NULL, *product = found->product;
    for (const Scale *scale = found->scales; scale < found->scales + found->count; scale++)
        if (!scale->steady)
            factor =
                factor ? build_binary(builder, OP_MULTIPLY, factor, scale->value) : scale->value;
    if (!factor && defined_by(product, OP_MMA)) {
        product->op->operands.items[2] = found->sum;
        return product;
    }
    return build_binary(builder, OP_ADD, found->sum,
                        factor ? build_binary(builder, OP_MULTIPLY, product, factor) : product);
}

/* The sum of no iterations stays 0, even if a scale is infinite. */
static void scale_result(Rewriter *rewriter, Op *loop, int index, const ScaledSum *found) {
    Builder *builder = &rewriter->builder;
    const Value *old = loop->results.items[index];
    Value *total = loop->results.items[index] = add_result(builder, loop, old->type, &old->shape);
    loop->results.count--;
    total->index = index;
    Value *runs = build_binary(builder, OP_LESS, operand(loop, 0), operand(loop, 1));
    for (const Scale *scale = found->scales + found->count - 1; scale >= found->scales; scale--)
        if (scale->steady)
            total = build_binary(
                builder, scale->code, total,
                build_select(builder, runs, scale->value, build_float(builder, TYPE_F32, 1)));
    replace_value(rewriter, old, total);
}

static bool regroup_loop(Rewriter *rewriter, Op *loop) {
    const Survey *survey = rewriter->state;
    if (loop->code != OP_FOR || enclosing_program(loop) != survey->program)
        return false;
    for (int i = 0; i < loop->results.count; i++) {
        ScaledSum found;
        if (!find_regrouping(survey, loop, i, &found))
            continue;
        Op *yield = loop->regions[0]->last;
        stand_before(&rewriter->builder, yield);
        yield->operands.items[1 + i] = build_next_sum(&rewriter->builder, &found);
        stand_before(&rewriter->builder, loop->next);
        if (found.steady)
            scale_result(rewriter, loop, i, &found);
    }
    return false;
}

static void apply(Scheduler *scheduler, Op *program) {
    Survey survey = begin_survey(scheduler, program);
    rewrite(scheduler->builder.context, scheduler->builder.function, regroup_loop, NULL, &survey);
}

const Rewrite regroup_scales = {.name = "scaled-sums", .offer = offer, .apply = apply};

static bool offer_folding(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] =
        (Alternative){.description = "with a product's scales multiplied into its factors"};
    offered[1] = (Alternative){.description = "with the product scaled"};
    return has_sum(scheduler, program, find_folding);
}

/* In f32, with the contracted axis where it was. */
static Value *build_scaled_factor(Builder *builder, const ScaledSum *found, int side) {
    const Op *mma = mma_of(found);
    const Value *factor = operand(mma, side);
    int axes[MAX_RANK], places[MAX_RANK];
    Value *scaled = build_convert(builder, (Value *)behind_views(factor, axes), TYPE_F32);
    for (const Scale *scale = found->scales; scale < found->scales + found->count; scale++) {
        if (side_of(mma, scale->value) != side)
            continue;
        Value *source = source_of_views(scale->value, axes, places);
        scaled = build_binary(builder, scale->code, scaled,
                              build_view(builder, source, &scaled->shape, places));
    }
    source_of_views(factor, NULL, places);
    return build_view(builder, scaled, &factor->shape, places);
}

static void apply_folding(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    for (Op *loop = program->regions[0]->first; loop; loop = walk_next(program->regions[0], loop)) {
        for (int i = 0; loop->code == OP_FOR && i < loop->results.count; i++) {
            Survey survey = begin_survey(scheduler, program);
            ScaledSum found;
            if (!find_folding(&survey, loop, i, &found))
                continue;
            Op *yield = loop->regions[0]->last;
            stand_before(builder, yield);
            builder->position = mma_of(&found)->position;
            Value *left = build_scaled_factor(builder, &found, 0);
            Value *right = build_scaled_factor(builder, &found, 1);
            yield->operands.items[1 + i] = build_value(builder, OP_MMA, TYPE_F32, &found.sum->shape,
                                                       3, (Value *[]){left, right, found.sum});
        }
    }
}

const Rewrite fold_scales = {.name = "fold-scales", .offer = offer_folding, .apply = apply_folding};
