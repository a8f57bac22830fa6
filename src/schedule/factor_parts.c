/* No matrix unit multiplies an f32 by a 16-bit float, as in attention whose weights are not
 * converted. But three bf16 can add up to an f32, and three products on tensor cores beat one of
 * multiply-adds. Two are plenty for a softmax's weights, if their mean is rounded to 16 bits. Those
 * are at most 1, so they also fit the range of f16. */
#include "analysis/analysis.h"
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "schedule/recurrence.h"
#include "schedule/rewrites.h"
#include "schedule/units.h"

#include <float.h>

enum { MOST_PARTS = 3, SEARCH_DEPTH = 12 };
static const double f16_scale = 0x1p15, least_f16 = 0x1p-24;

typedef struct {
    int side;         /* of the f32 factor */
    ElementType type; /* of its parts, which also holds all values of the other factor */
    int count;
} Parts;

/* Whether no element of `top` is below one of `s` that it meets. Its axis a is s's axes[a]. */
static bool is_above(const Value *top, const int *axes, const Value *s, int depth) {
    const Op *op = top->op;
    int inner[MAX_RANK] = {0};
    Bits scale;
    if (!op || !depth)
        return false;
    if (op->code == OP_MAXIMUM)
        return is_above(operand(op, 0), axes, s, depth - 1) ||
               is_above(operand(op, 1), axes, s, depth - 1);
    if (op->code == OP_SELECT && guarded_top(op)) /* where that is -inf, so is all of s */
        return is_above(guarded_top(op), axes, s, depth - 1);
    if (op->code == OP_MULTIPLY && defined_by(s, OP_MULTIPLY) &&
        operand(op, 1) == operand(s->op, 1) && is_constant(operand(op, 1), &scale))
        return bits_to_double(scale, top->type) > 0 &&
               is_above(operand(op, 0), axes, operand(s->op, 0), depth - 1);
    if (op->code == OP_VIEW) {
        for (int a = 0; a < operand(op, 0)->shape.rank; a++)
            inner[a] = op->axes[a] < 0 ? NO_AXIS : axes[op->axes[a]];
        return is_above(operand(op, 0), inner, s, depth - 1);
    }
    bool above = op->code == OP_REDUCE && op->combiner == OP_MAXIMUM && operand(op, 0) == s;
    Shape rows = keep_axes(&s->shape, ~op->reduced, inner);
    for (int a = 0; above && a < rows.rank; a++)
        above = axes[a] == inner[a] || is_unit_axis(rows.axes[a]);
    return above;
}

/* Whether it is exp(s - top), where top is at least the maximum of s. */
static bool is_softmax_weight(const Value *value) {
    bool exponential = defined_by(value, OP_EXP) || defined_by(value, OP_EXP2);
    const Op *gap = exponential ? operand(value->op, 0)->op : NULL;
    int axes[MAX_RANK];
    for (int a = 0; a < MAX_RANK; a++)
        axes[a] = a;
    return gap && gap->code == OP_SUBTRACT &&
           is_above(operand(gap, 1), axes, operand(gap, 0), SEARCH_DEPTH);
}

/* Whether a loop carries a product only for the next one to add onto, rescaled or not. */
static bool only_accumulates(Analysis *analysis, const Use *yield) {
    const Value *product = operand(yield->op, yield->index);
    if (yield->op->parent->owner->code != OP_FOR || !defined_by(product, OP_MMA))
        return false;
    const Value *sums = yield->op->parent->arguments.items[yield->index];
    const Uses *uses = uses_of(analysis, sums);
    if (uses->count == 1 && uses->items[0].op->code == OP_MULTIPLY)
        sums = result_of(uses->items[0].op);
    return sums == operand(product->op, 2) && uses_of(analysis, sums)->count == 1 &&
           uses_of(analysis, product)->count == 1;
}

/* Whether the value is only scaled or added to on its way to stores of narrow floats. */
static bool ends_up_narrow(Analysis *analysis, const Value *value, int depth) {
    const Uses *uses = uses_of(analysis, value);
    for (const Use *use = uses->items; use < uses->items + uses->count; use++) {
        const Op *op = use->op;
        if (op->code == OP_STORE && is_narrow_float(value->type))
            continue;
        bool linear = op->code == OP_VIEW || op->code == OP_MULTIPLY || op->code == OP_ADD ||
                      (op->code == OP_DIVIDE && use->index == 0) || op->code == OP_SELECT ||
                      (op->code == OP_CONVERT && is_float(result_of(op)->type));
        const Value *next = linear ? result_of(op) : NULL;
        if (op->code == OP_YIELD && only_accumulates(analysis, use))
            next = op->parent->owner->results.items[use->index - 1];
        if (!next || !depth || !ends_up_narrow(analysis, next, depth - 1))
            return false;
    }
    return true;
}

static bool find_parts(const Scheduler *scheduler, const Op *op, Parts *parts) {
    const Gpu *gpu = scheduler->target->gpu;
    if (!gpu || scheduler->options->precise || !is_matrix_product(op) ||
        operand(op, 0)->type != TYPE_F32 || result_of(op)->type != TYPE_F32 ||
        fastest_unit(gpu, op))
        return false;
    bool has_unit = false;
    for (int i = 0; i < gpu->units.count; i++)
        has_unit |= gpu->units.items[i].left == TYPE_BF16;
    for (int side = 1; has_unit && side >= 0; side--) {
        const Value *other = behind_views(operand(op, !side), NULL);
        ElementType type = defined_by(other, OP_CONVERT) ? operand(other->op, 0)->type : TYPE_F32;
        if (!is_narrow_float(type) && element_bytes(type) > 1)
            continue;
        const Builder *builder = &scheduler->builder;
        bool weighs = is_softmax_weight(behind_views(operand(op, side), NULL));
        bool few =
            weighs && ends_up_narrow(analyse(builder->context, builder->function, scheduler->facts),
                                     result_of(op), SEARCH_DEPTH);
        *parts = (Parts){side, type == TYPE_F16 ? TYPE_F16 : TYPE_BF16, few ? 2 : MOST_PARTS};
        if (type != TYPE_F16 || weighs)
            return true;
    }
    return false;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    EACH_OP(op, program->regions[0]) {
        Parts parts;
        if (!find_parts(scheduler, op, &parts))
            continue;
        offered[0] =
            (Alternative){.description = format_string(
                              scheduler->builder.context, "with its f32 factors as %s %s each",
                              parts.count == 2 ? "two" : "three", element_name(parts.type))};
        offered[1] = (Alternative){.description = "with those factors in f32"};
        return true;
    }
    return false;
}

static Value *build_with(Builder *builder, Opcode code, Value *value, double number) {
    return build_binary(builder, code, value, build_float(builder, TYPE_F32, number));
}

/* A float of that type, as an f32, that is a little short of the value. What is left then has the
 * value's sign and is not 0, so an infinity in the other factor does not become NaN. */
static Value *leading_part(Builder *builder, Value *value, ElementType type) {
    Value *less =
        build_with(builder, OP_MULTIPLY, value, type == TYPE_F16 ? 1 - 0x1p-15 : 1 - 0x1p-12);
    Value *bits = build_value(builder, OP_BITCAST, TYPE_U32, &value->shape, 1, &less);
    Bits kept = type == TYPE_F16 ? 0xffffe000 : 0xffff0000;
    bits = build_binary(builder, OP_AND, bits, build_constant(builder, TYPE_U32, kept));
    return build_value(builder, OP_BITCAST, TYPE_F32, &value->shape, 1, &bits);
}

/* The least comes first. It alone is infinite if the value is. Those in f16 are scaled to use its
 * range, and are 0 only if the value is. */
static void build_parts(Builder *builder, Value *value, Parts form, Value **parts) {
    Value *finite = value, *least = NULL;
    if (form.type == TYPE_F16) {
        least = build_with(builder, OP_MINIMUM, build_with(builder, OP_MULTIPLY, value, 0x1p126),
                           least_f16);
        finite = value = build_with(builder, OP_MULTIPLY, value, f16_scale);
    } else if (!is_softmax_weight(value)) {
        finite = build_with(builder, OP_MAXIMUM, build_with(builder, OP_MINIMUM, value, FLT_MAX),
                            -FLT_MAX);
    }
    for (int i = form.count - 1; i > 0; i--) {
        parts[i] = leading_part(builder, finite, form.type);
        finite = build_binary(builder, OP_SUBTRACT, finite, parts[i]);
        value = build_binary(builder, OP_SUBTRACT, value, parts[i]);
    }
    parts[0] = value;
    for (int i = 0; least && i < form.count; i++)
        parts[i] = build_binary(builder, OP_MAXIMUM, parts[i], least);
}

/* `tile` in that type, viewed as the factor views its own source. */
static Value *as_factor(Builder *builder, const Value *factor, Value *tile, ElementType type) {
    if (!defined_by(factor, OP_VIEW))
        return build_convert(builder, tile, type);
    return build_view(builder, as_factor(builder, operand(factor->op, 0), tile, type),
                      &factor->shape, factor->op->axes);
}

/* Has the product add onto sums that are scaled like its parts. A loop that only accumulates them
 * carries them so. */
static void scale_sums(const Scheduler *scheduler, Op *product) {
    Builder builder = scheduler->builder;
    Analysis *analysis = analyse(builder.context, builder.function, scheduler->facts);
    const Uses *uses = uses_of(analysis, result_of(product));
    bool carried = uses->count && uses->items[0].op->code == OP_YIELD &&
                   only_accumulates(analysis, uses->items);
    Op *op = carried ? product->parent->owner : product;
    int result = carried ? uses->items[0].index - 1 : 0;
    Value **start = &op->operands.items[2 + result], *sums = op->results.items[result];
    stand_before(&builder, op);
    *start = build_with(&builder, OP_MULTIPLY, *start, f16_scale);
    stand_before(&builder, op->next);
    Value *unscaled = build_with(&builder, OP_MULTIPLY, sums, 1 / f16_scale);
    replace_uses(op->parent, sums, unscaled);
    unscaled->op->operands.items[0] = sums;
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        Parts form;
        if (!find_parts(scheduler, op, &form))
            continue;
        if (form.type == TYPE_F16)
            scale_sums(scheduler, op);
        stand_before(builder, op);
        Value **operands = op->operands.items, *parts[MOST_PARTS];
        Value *wide = operands[form.side], *other = operands[!form.side];
        build_parts(builder, (Value *)behind_views(wide, NULL), form, parts);
        operands[!form.side] =
            as_factor(builder, other, operand(behind_views(other, NULL)->op, 0), form.type);
        for (int i = 0; i < form.count; i++) {
            operands[form.side] = as_factor(builder, wide, parts[i], form.type);
            if (i + 1 < form.count)
                operands[2] =
                    build_value(builder, OP_MMA, TYPE_F32, &result_of(op)->shape, 3, operands);
        }
    }
}

const Rewrite take_factors_in_parts = {
    .name = "factor-parts", .for_speed = true, .offer = offer, .apply = apply};
