/* An online softmax subtracts a running maximum only to keep its exponentials in range. If that
 * lags behind by d, every sum comes out exp(d) times larger, which `acc / total` and
 * `top + log(total)` cannot tell. This marks the maxima of which nothing else is seen. */
#include "schedule/lagging_maxima.h"

#include "prep/rewrite.h"
#include "schedule/recurrence.h"

#include <math.h>

/* What a lag of d does to a value: it is multiplied by exp(rate * d), or rate * d is added. */
typedef struct {
    enum { UNCHANGED, SCALED, SHIFTED, UNKNOWN } kind;
    double rate;
} Effect;

static const Effect unchanged = {UNCHANGED, 0}, unknown = {UNKNOWN, 0};

static Effect with_rate(Effect effect, double rate) {
    return fabs(rate) <= 1e-6 * fabs(effect.rate) ? unchanged : (Effect){effect.kind, rate};
}

static double constant_or_nan(const Value *value) {
    Bits bits;
    return is_constant(value, &bits) ? bits_to_double(bits, value->type) : NAN;
}

/* Of a + sign * b where both are of this kind, which for SCALED is a * b or a / b. */
static Effect add_rates(Effect a, Effect b, int sign, bool scaled) {
    Effect changed = a.kind == UNCHANGED ? b : a;
    bool fits = changed.kind == (scaled ? SCALED : SHIFTED) &&
                (b.kind == UNCHANGED || b.kind == changed.kind);
    return fits ? with_rate(changed, a.rate + sign * b.rate) : unknown;
}

/* Of what is either of two values, or for SCALED their sum. Zero is scaled by anything. */
static Effect common_effect(const Effect *effects, const Value *a, const Value *b) {
    Effect left = effects[a->id], right = effects[b->id];
    if (left.kind == SCALED && is_number(b, 0))
        return left;
    if (right.kind == SCALED && is_number(a, 0))
        return right;
    return left.kind == right.kind && with_rate(left, left.rate - right.rate).kind == UNCHANGED
               ? left
               : unknown;
}

/* Where a sum is 0 all sums are, so `where(total == 0, 1, total)` divides them as `total` does. */
static Effect selected_effect(const Effect *effects, const Op *select) {
    const Op *test = behind_views(operand(select, 0), NULL)->op;
    if (effects[operand(select, 0)->id].kind != UNCHANGED)
        return unknown;
    if (test && test->code == OP_EQUAL && effects[operand(test, 0)->id].kind == SCALED &&
        effects[operand(select, 1)->id].kind == UNCHANGED)
        return effects[operand(select, 2)->id];
    return common_effect(effects, operand(select, 1), operand(select, 2));
}

/* Some operand is changed. */
static Effect effect_of(const Effect *effects, const Op *op) {
    Opcode code = op->code;
    Effect a = effects[operand(op, 0)->id];
    Effect b = op->operands.count > 1 ? effects[operand(op, 1)->id] : unchanged;
    if (code == OP_VIEW)
        return a;
    if (code == OP_SELECT)
        return selected_effect(effects, op);
    if (code == OP_EXP || code == OP_EXP2)
        return a.kind == SHIFTED ? (Effect){SCALED, a.rate * (code == OP_EXP ? 1 : M_LN2)}
                                 : unknown;
    if (code == OP_LOG || code == OP_LOG2)
        return a.kind == SCALED ? (Effect){SHIFTED, a.rate / (code == OP_LOG ? 1 : M_LN2)}
                                : unknown;
    if (code == OP_MULTIPLY && a.kind == SHIFTED)
        return (Effect){SHIFTED, a.rate * constant_or_nan(operand(op, 1))};
    if (code == OP_MULTIPLY || code == OP_DIVIDE)
        return add_rates(a, b, code == OP_DIVIDE ? -1 : 1, true);
    if (is_sum(op) && a.kind != SCALED && b.kind != SCALED)
        return add_rates(a, b, code == OP_SUBTRACT ? -1 : 1, false);
    if (is_sum(op))
        return common_effect(effects, operand(op, 0), operand(op, 1));
    if (opcode_has(code, COMPARES) &&
        common_effect(effects, operand(op, 0), operand(op, 1)).kind == SCALED)
        return unchanged;
    return unknown;
}

/* Of a sum whose decay is exp or exp2 of the maximum's step, times some scale. */
static Effect sum_effect(const Value *decay) {
    const Op *power = behind_views(decay, NULL)->op;
    const Op *step = behind_views(operand(power, 0), NULL)->op;
    double scale = step->code == OP_MULTIPLY ? constant_or_nan(operand(step, 1)) : 1;
    return (Effect){SCALED, scale * (power->code == OP_EXP ? 1 : M_LN2)};
}

/* Whether only pure operations see what a lag changes. */
static bool hides_lag(const Op *loop, Effect *effects) {
    for (const Op *op = loop->next; op; op = walk_next(loop->parent, op)) {
        bool changed = false;
        for (int i = 0; i < op->operands.count; i++)
            changed |= effects[operand(op, i)->id].kind != UNCHANGED;
        if (!changed)
            continue;
        if (op->results.count != 1 || op->regions[0] || is_access(op))
            return false;
        effects[result_of(op)->id] = effect_of(effects, op);
        if (effects[result_of(op)->id].kind == UNKNOWN)
            return false;
    }
    return true;
}

static bool may_lag(Context *context, const Function *function, const Op *loop,
                    const Recurrence *recurrences, int top) {
    Effect *effects = NEW_ARRAY(context, Effect, function->value_count);
    EACH_OP(op, loop->regions[0]) {
        if (opcode_has(op->code, WRITES_MEMORY) || op->code == OP_ASSERT)
            return false;
    }
    for (int i = 0; i < loop->results.count; i++)
        effects[loop->results.items[i]->id] =
            i == top                                 ? (Effect){SHIFTED, -1}
            : recurrences[i].kind == RECURRENCE_FOLD ? unchanged
            : recurrences[i].kind == RECURRENCE_RESCALED && recurrences[i].leader == top
                ? sum_effect(recurrences[i].decay)
                : unknown;
    return hides_lag(loop, effects);
}

/* The reduction that gives the maximum its term, and nothing else anything; or NULL. */
static Op *own_reduction(const Op *maximum, const int *uses) {
    const Value *term = operand(maximum, !operand(maximum, 0)->op);
    Bits bits;
    while (uses[term->id] == 1 &&
           (defined_by(term, OP_VIEW) ||
            (defined_by(term, OP_MULTIPLY) && is_constant(operand(term->op, 1), &bits))))
        term = operand(term->op, 0);
    return uses[term->id] == 1 && defined_by(term, OP_REDUCE) ? term->op : NULL;
}

void mark_lagging_maxima(Context *context, Function *function) {
    const int *uses = NULL;
    EACH_OP(loop, function->body) {
        bool suits = loop->code == OP_FOR && enclosing_program(loop) && loop->results.count > 2;
        const Recurrence *recurrences = suits ? find_recurrences(context, loop) : NULL;
        for (int i = 0; recurrences && i < loop->results.count; i++) {
            if (!recurrences[i].leads_sums || !may_lag(context, function, loop, recurrences, i))
                continue;
            uses = uses ? uses : count_uses(context, function);
            Op *maximum = operand(loop->regions[0]->last, 1 + i)->op;
            Op *reduction = own_reduction(maximum, uses);
            if (reduction)
                maximum->may_lag = reduction->may_lag = true;
        }
    }
}
