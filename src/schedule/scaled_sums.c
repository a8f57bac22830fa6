/* Regroups the scales of a product that a loop adds up, on a GPU's matrix units.
 *
 *     acc += (A[m, k] @ B[n, k].T) * ScaleA[m, block, None] * ScaleB[n // 128, block] * alpha
 *
 * Scales that the loop does not change multiply the finished sum instead. If no others are left,
 * the unit adds onto the sum itself. The others are multiplied together first, so that each element
 * of the product takes one multiply-add. */
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "schedule/units.h"

enum { MOST_SCALES = 6 };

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

/* Whether result `index` of a loop is such a sum, and would gain. */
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
    return found->steady || found->count > 1;
}

static Survey begin_survey(const Scheduler *scheduler, const Op *program) {
    return (Survey){scheduler, program,
                    count_uses(scheduler->builder.context, scheduler->builder.function)};
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with a product's scales regrouped"};
    offered[1] = (Alternative){.description = "with them applied as written"};
    Survey survey = {0};
    EACH_OP(op, program->regions[0]) {
        if (scheduler->options->precise || !fastest_unit(scheduler->target->gpu, op) ||
            op->parent->owner->code != OP_FOR)
            continue;
        survey = survey.uses ? survey : begin_survey(scheduler, program);
        for (int i = 0; i < op->parent->owner->results.count; i++)
            if (find_scaled_sum(&survey, op->parent->owner, i, &(ScaledSum){0}))
                return true;
    }
    return false;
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
        if (!find_scaled_sum(survey, loop, i, &found))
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
