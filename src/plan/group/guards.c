/* Masks made of indexes, such as a causal one or a window, are the same throughout most tiles. A
 * loop's body for full tiles takes them for granted. */
#include "plan/group/planner.h"

#include "ir/scalar.h"

enum { SEARCH_DEPTH = 6, MAX_SLOPE = 1 << 20 };

static bool is_moderate(Analysis *analysis, const Value *value) {
    Interval range = range_of(analysis, value);
    return range.low > INT64_MIN / 4 && range.high < INT64_MAX / 4;
}

/* How much it looks like what a mask fills in: any constant does, and a very low one more. */
static int filler_rank(const Value *value) {
    Bits bits;
    if (!is_constant(value, &bits))
        return 0;
    return is_float(value->type) && bits_to_double(bits, value->type) < -1000 ? 2 : 1;
}

/* Above 0 if elements are kept where the condition holds, and below 0 if they are filled in. */
static int polarity(Analysis *analysis, const Value *condition, int depth) {
    const Uses *uses = uses_of(analysis, condition);
    int sum = 0;
    for (int i = 0; i < uses->count && depth < SEARCH_DEPTH; i++) {
        const Op *op = uses->items[i].op;
        if (op->code == OP_SELECT && uses->items[i].index == 0)
            sum += filler_rank(operand(op, 2)) - filler_rank(operand(op, 1));
        else if (op->code == OP_VIEW || op->code == OP_AND || op->code == OP_OR)
            sum += polarity(analysis, result_of(op), depth + 1);
        else if (op->code == OP_NOT)
            sum -= polarity(analysis, result_of(op), depth + 1);
    }
    return sum;
}

/* Where either of two conditions keeps an element, as with a prefix that all queries see, a tile
 * needs only one. That is taken to be the one with more axes, or else the first. */
static bool is_second_choice(Analysis *analysis, const Value *condition, int depth) {
    const Uses *uses = uses_of(analysis, condition);
    const Op *op = uses->count == 1 && depth < SEARCH_DEPTH ? uses->items[0].op : NULL;
    if (!op ||
        (op->code != OP_VIEW && op->code != OP_NOT && op->code != OP_AND && op->code != OP_OR))
        return false;
    int keeps = polarity(analysis, result_of(op), 0), side = uses->items[0].index;
    if ((op->code == OP_OR && keeps > 0) || (op->code == OP_AND && keeps < 0)) {
        int own = __builtin_popcount(varying_axes(analysis, condition));
        int other = __builtin_popcount(varying_axes(analysis, operand(op, !side)));
        if (own < other + side)
            return true;
    }
    return is_second_choice(analysis, result_of(op), depth + 1);
}

/* A comparison of affine indexes that move apart as the loop goes on. Most elements are expected to
 * be kept; where its uses do not say which those are, it is expected to hold early. */
static void add_guard(Planner *planner, const Op *loop, const Value *value) {
    Analysis *analysis = planner->plan->analysis;
    const Value *left = operand(value->op, 0), *right = operand(value->op, 1);
    if (left->type != TYPE_I64 || !is_moderate(analysis, left) || !is_moderate(analysis, right) ||
        is_second_choice(analysis, value, 0))
        return;
    int keeps = polarity(analysis, value, 0);
    Guard guard = {.value = value, .holds = keeps >= 0};
    const Span *span = loop->counters.items[0].span;
    bool moves = !span && keeps; /* or it would not be in the loop */
    for (int axis = 0; axis < value->shape.rank; axis++) {
        int64_t a, b;
        if (!slope_along(analysis, left, axis, &a) || !slope_along(analysis, right, axis, &b) ||
            larger(a, b) > MAX_SLOPE || smaller(a, b) < -MAX_SLOPE)
            return;
        guard.slopes[axis] = a - b;
        moves |= (keeps ? a != b : a > b) && span && value->shape.axes[axis].span == span;
    }
    if (moves)
        PUSH(planner->context, step_of(planner, loop)->guards, guard);
}

void find_guards(Planner *planner, const Op *loop) {
    for (const Op *op = loop->regions[0]->first; op; op = op->next)
        if ((op->code == OP_LESS || op->code == OP_LESS_EQUAL) && !is_scalar(result_of(op)) &&
            planner->group->foreseeable[result_of(op)->id])
            add_guard(planner, loop, result_of(op));
}
