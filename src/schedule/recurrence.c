/* One walk over the loop's body gives each value a role, from those of its operands. */
#include "schedule/recurrence.h"

#include "base/table.h"
#include "prep/rewrite.h"

#include <math.h>

typedef enum {
    FREE,     /* it does not depend on anything carried */
    RUNNING,  /* a carried value, with some terms folded in */
    RESCALED, /* a carried sum times the decay, with some weighted terms added */
    OLD_TOP,  /* a running maximum, before this iteration */
    NEW_TOP,  /* and after it */
    SHIFTED,  /* score - top */
    STEP,     /* old_top - top */
    WEIGHT,   /* a multiple of exp(score - top) */
    DECAY,    /* exp(old_top - top) */
    OTHER,
} Part;

typedef struct {
    Part part;
    int carried;        /* the sum, or the maximum */
    const Value *scale; /* by which a difference has been multiplied, or NULL */
    Opcode exponential;
    uint32_t rows; /* the value's axes along which the maximum varies */
} Role;

typedef struct {
    Context *context;
    const Op *loop;
    Table roles;
    Recurrence *found;
    Role *decays; /* by carried value */
} Walk;

static const Role other = {.part = OTHER};

static Role role_of(const Walk *walk, const Value *value) {
    const Role *role = table_get(&walk->roles, &value->id, sizeof value->id);
    return role ? *role : (Role){.part = FREE};
}

static void give_role(Walk *walk, const Value *value, Role role) {
    table_put(walk->context, &walk->roles, &value->id, sizeof value->id,
              duplicate(walk->context, &role, 1, sizeof role));
}

static bool same_weighting(Role a, Role b) {
    return a.carried == b.carried && a.scale == b.scale && a.exponential == b.exponential;
}

static Role if_equal(Role a, Role b) {
    return a.part == b.part && a.rows == b.rows && same_weighting(a, b) ? a : other;
}

static Value *argument_of(const Op *loop, int carried) {
    return loop->regions[0]->arguments.items[1 + carried];
}

static Value *yielded(const Op *loop, int carried) {
    return operand(loop->regions[0]->last, 1 + carried);
}

/* Whether a view only moves axes that cannot be taken for one another. */
static bool keeps_elements(const Op *view) {
    const Shape *from = &operand(view, 0)->shape, *to = &result_of(view)->shape;
    if (long_axes(result_of(view)) != real_axes(result_of(view)) &&
        known_elements(from) != known_elements(to))
        return false;
    int last = -1, spans = 0;
    bool ordered = true, distinct = true;
    for (int a = 0; a < from->rank; a++) {
        if (is_unit_axis(from->axes[a]))
            continue;
        ordered &= view->axes[a] > last;
        last = view->axes[a];
        spans += from->axes[a].span != NULL;
        for (int b = 0; b < a; b++)
            distinct &= !same_axis(from->axes[a], from->axes[b]);
    }
    for (int a = 0; a < to->rank; a++)
        spans -= to->axes[a].span != NULL;
    return !spans && known_elements(from) == known_elements(to) && (ordered || distinct);
}

static Role fold_in(Walk *walk, Role running, Opcode combiner, Role term) {
    if (running.part == RESCALED)
        return combiner == OP_ADD && term.part == WEIGHT && term.rows == running.rows &&
                       same_weighting(term, walk->decays[running.carried])
                   ? running
                   : other;
    Opcode *known = &walk->found[running.carried].combiner;
    if (running.part != RUNNING || term.part != FREE || (*known != OP_YIELD && *known != combiner))
        return other;
    *known = combiner;
    return running;
}

static Role rescale(Walk *walk, const Value *sum, Role role, Value *decay) {
    Recurrence *found = &walk->found[role.carried];
    if (sum != argument_of(walk->loop, role.carried) || found->decay)
        return other;
    Role by = walk->decays[role.carried] = role_of(walk, decay);
    *found = (Recurrence){RECURRENCE_RESCALED, OP_ADD, by.carried, .decay = decay};
    return (Role){.part = RESCALED, .carried = role.carried, .rows = by.rows};
}

static Role multiplied(Walk *walk, Value *a, Value *b) {
    Role left = role_of(walk, a), right = role_of(walk, b);
    if (left.part == RUNNING && right.part == DECAY)
        return rescale(walk, a, left, b);
    if (left.part == WEIGHT && right.part == FREE)
        return left;
    bool difference = left.part == SHIFTED || left.part == STEP;
    if (!difference || left.scale || !is_scalar(b) || defined_within(b, walk->loop->regions[0]))
        return other;
    left.scale = b;
    return left;
}

static Role added(Walk *walk, Role a, Role b) {
    if (a.part == WEIGHT && b.part == WEIGHT)
        return if_equal(a, b);
    return a.part == RUNNING || a.part == RESCALED ? fold_in(walk, a, OP_ADD, b) : other;
}

const Value *guarded_top(const Op *select) {
    const Op *test = operand(select, 0)->op;
    Bits bits;
    if (!test || !opcode_has(test->code, COMPARES) || test->code == OP_LESS_EQUAL)
        return NULL;
    for (int side = 0; side < (test->code == OP_LESS ? 1 : 2); side++) {
        const Value *limit = operand(test, side), *top = operand(test, !side);
        if (is_constant(limit, &bits) && bits_to_double(bits, limit->type) == -INFINITY &&
            top == operand(select, test->code == OP_EQUAL ? 2 : 1))
            return top;
    }
    return NULL;
}

static Role selected(const Walk *walk, const Op *op) {
    const Value *top = guarded_top(op);
    if (top && (role_of(walk, top).part == OLD_TOP || role_of(walk, top).part == NEW_TOP))
        return role_of(walk, top);
    Role a = role_of(walk, operand(op, 1)), b = role_of(walk, operand(op, 2));
    if (role_of(walk, operand(op, 0)).part != FREE)
        return other;
    if (a.part == WEIGHT && is_number(operand(op, 2), 0))
        return a;
    if (b.part == WEIGHT && is_number(operand(op, 1), 0))
        return b;
    return a.part == RUNNING || a.part == WEIGHT ? if_equal(a, b) : other;
}

static Role viewed(Role role, const Op *view) {
    uint32_t rows = role.rows;
    for (role.rows = 0; rows; rows &= rows - 1)
        role.rows |= 1u << view->axes[__builtin_ctz(rows)];
    return (role.part != RUNNING && role.part != RESCALED) || keeps_elements(view) ? role : other;
}

/* Weights add up only where they have the same maximum. */
static Role summed(Role role, const Op *op) {
    uint32_t axes = combined_axes(op), rows = role.rows;
    if (role.part != WEIGHT || rows & axes)
        return other;
    for (role.rows = 0; rows; rows &= rows - 1) {
        int axis = __builtin_ctz(rows);
        role.rows |= 1u << (axis - __builtin_popcount(axes & ((1u << axis) - 1)));
    }
    return role;
}

static Role contracted(Walk *walk, const Op *mma) {
    Role a = role_of(walk, operand(mma, 0)), b = role_of(walk, operand(mma, 1));
    Role term = a.part == FREE ? b : b.part == FREE ? a : other;
    if (term.part != FREE)
        term = summed(term, mma);
    return is_number(operand(mma, 2), 0) ? term : added(walk, role_of(walk, operand(mma, 2)), term);
}

/* Of an operation that has one result, and an operand that is not free. */
static Role derive_role(Walk *walk, const Op *op) {
    Opcode code = op->code;
    Role a = role_of(walk, operand(op, 0));
    Role b = op->operands.count > 1 ? role_of(walk, operand(op, 1)) : other;
    if (code == OP_SELECT)
        return selected(walk, op);
    if (code == OP_MMA)
        return contracted(walk, op);
    if (code == OP_VIEW)
        return viewed(a, op);
    if (code == OP_REDUCE)
        return op->combiner == OP_ADD ? summed(a, op) : other;
    if (code == OP_EXP || code == OP_EXP2)
        return (Role){a.part == SHIFTED ? WEIGHT
                      : a.part == STEP  ? DECAY
                                        : OTHER,
                      a.carried, a.scale, code, a.rows};
    if (code == OP_SUBTRACT && b.part == NEW_TOP && a.part == FREE)
        return (Role){.part = SHIFTED, .carried = b.carried, .rows = b.rows};
    if (code == OP_SUBTRACT && b.part == NEW_TOP && a.part == OLD_TOP && same_weighting(a, b) &&
        a.rows == b.rows)
        return (Role){.part = STEP, .carried = b.carried, .rows = b.rows};
    if (code == OP_SUBTRACT || (code == OP_ADD && a.part != FREE && b.part != RESCALED))
        return added(walk, a, b);
    if (code == OP_ADD)
        return added(walk, b, a);
    if (code == OP_MULTIPLY && a.part != FREE && b.part != FREE)
        return a.part == DECAY ? multiplied(walk, operand(op, 1), operand(op, 0))
                               : multiplied(walk, operand(op, 0), operand(op, 1));
    int bound = a.part == FREE;
    Role only = bound ? b : a;
    if (code == OP_MULTIPLY && only.part != RUNNING)
        return multiplied(walk, operand(op, bound), operand(op, !bound));
    if (code == OP_MULTIPLY || code == OP_MINIMUM || code == OP_MAXIMUM || code == OP_AND ||
        code == OP_OR)
        return only.part == RUNNING ? fold_in(walk, only, code, bound ? a : b) : other;
    bool linear = (code == OP_CONVERT && is_float(result_of(op)->type)) ||
                  (code == OP_DIVIDE && b.part == FREE);
    return linear && a.part == WEIGHT ? a : other;
}

static bool are_free(const Walk *walk, const Op *op, int count) {
    for (int i = 0; i < count; i++)
        if (role_of(walk, operand(op, i)).part != FREE)
            return false;
    return true;
}

static void walk_region(Walk *walk, const Region *region);

/* A loop inside must leave each of its own carried values in the role that it found it in. */
static void walk_control(Walk *walk, const Op *op) {
    bool branches = op->code == OP_IF;
    int first = branches ? 1 : 2 * op->counters.count, count = op->results.count;
    bool regular = op->code != OP_SCAN && are_free(walk, op, first);
    for (int i = 0; !branches && op->code != OP_SCAN && i < count; i++)
        give_role(walk, op->regions[0]->arguments.items[op->counters.count + i],
                  role_of(walk, operand(op, first + i)));
    for (int side = 0; side < 2 && op->regions[side]; side++)
        walk_region(walk, op->regions[side]);
    const Op *yield = op->regions[0]->last;
    Role *roles = NEW_ARRAY(walk->context, Role, count);
    for (int i = 0; regular && i < count; i++) {
        const Value *entering =
            op->regions[1] ? operand(op->regions[1]->last, i) : operand(op, first + i);
        roles[i] = if_equal(role_of(walk, entering), role_of(walk, operand(yield, !branches + i)));
        regular = branches || (roles[i].part != OTHER && are_free(walk, yield, 1));
    }
    bool free_scan = op->code == OP_SCAN && are_free(walk, op, op->operands.count) &&
                     are_free(walk, yield, yield->operands.count);
    for (int i = 0; !free_scan && i < count; i++)
        give_role(walk, op->results.items[i], regular ? roles[i] : other);
}

static void walk_region(Walk *walk, const Region *region) {
    for (const Op *op = region->first; op; op = op->next) {
        if (op->regions[0])
            walk_control(walk, op);
        else if (op->results.count && !are_free(walk, op, op->operands.count) &&
                 role_of(walk, result_of(op)).part == FREE)
            give_role(walk, result_of(op), derive_role(walk, op));
    }
}

/* The term of `x = maximum(x, term)`, of `x = where(x < term, term, x)` or of their opposites. */
static const Value *extreme_term(const Op *loop, int carried, Opcode *combiner) {
    const Value *old = argument_of(loop, carried);
    const Op *op = yielded(loop, carried)->op;
    bool selects = op && op->code == OP_SELECT && defined_by(operand(op, 0), OP_LESS);
    const Op *compares = selects ? operand(op, 0)->op : op;
    if (!selects && (!op || (op->code != OP_MAXIMUM && op->code != OP_MINIMUM)))
        return NULL;
    int side = operand(compares, 1) == old;
    const Value *term = operand(compares, !side);
    *combiner = !selects ? op->code : side ? OP_MINIMUM : OP_MAXIMUM;
    bool fits = !selects || (operand(op, 1) == term && operand(op, 2) == old);
    return fits && operand(compares, side) == old ? term : NULL;
}

static bool compares_with_itself(const Value *test, Opcode code, const Value *value) {
    return defined_by(test, code) && operand(test->op, 0) == value && operand(test->op, 1) == value;
}

/* The first half of `best < term or (term != term and best == best)`, by which the first NaN wins.
 */
static const Value *without_nan_rule(const Value *test, const Value *best, const Value *term) {
    const Op *both = defined_by(test, OP_OR) ? operand(test->op, 1)->op : NULL;
    bool fits = both && both->code == OP_AND &&
                compares_with_itself(operand(both, 0), OP_NOT_EQUAL, term) &&
                compares_with_itself(operand(both, 1), OP_EQUAL, best);
    return fits ? operand(test->op, 0) : test;
}

static bool follows_winner(const Walk *walk, int carried, int leader) {
    const Op *loop = walk->loop, *select = yielded(loop, carried)->op;
    Opcode combiner;
    const Value *term = extreme_term(loop, leader, &combiner), *best = argument_of(loop, leader);
    if (!term || !select || select->code != OP_SELECT)
        return false;
    const Value *test = without_nan_rule(operand(select, 0), best, term);
    bool nan_wins = test != operand(select, 0),
         keeps_nan = !defined_by(yielded(loop, leader), OP_SELECT);
    /* After a NaN that is kept but does not win, the winner depends on where the cuts are. */
    bool tiled = loop->counters.items[0].span;
    if (!defined_by(test, OP_LESS) ||
        (nan_wins ? !keeps_nan : keeps_nan && !tiled && is_float(term->type)))
        return false;
    const Op *less = test->op;
    return operand(less, combiner == OP_MINIMUM) == best &&
           operand(less, combiner != OP_MINIMUM) == term &&
           operand(select, 2) == argument_of(loop, carried) &&
           role_of(walk, operand(select, 1)).part == FREE &&
           same_shape(&best->shape, &result_of(select)->shape);
}

static bool is_recognised(Walk *walk, int carried) {
    const Op *loop = walk->loop;
    Recurrence *found = &walk->found[carried];
    Role role = role_of(walk, yielded(loop, carried));
    const Value *term = extreme_term(loop, carried, &found->combiner);
    if (term)
        return role_of(walk, term).part == FREE;
    if (role.part == RESCALED && role.carried == carried) {
        walk->found[found->leader].leads_sums = true;
        walk->found[found->leader].has_head_start |= !is_number(operand(loop, 2 + carried), 0);
        return true;
    }
    for (int leader = 0; leader < loop->results.count; leader++) {
        if (follows_winner(walk, carried, leader)) {
            *found = (Recurrence){RECURRENCE_WINNER, .leader = leader};
            return true;
        }
    }
    return role.part == RUNNING && role.carried == carried && !found->decay &&
           found->combiner != OP_YIELD;
}

const Recurrence *find_recurrences(Context *context, const Op *loop) {
    int count = loop->results.count;
    Walk walk = {context, loop, .found = NEW_ARRAY(context, Recurrence, count + 1),
                 .decays = NEW_ARRAY(context, Role, count)};
    for (int i = 0; i < count; i++) {
        Opcode combiner;
        bool top = extreme_term(loop, i, &combiner) && defined_by(yielded(loop, i), OP_MAXIMUM);
        walk.found[i].combiner = OP_YIELD; /* none yet */
        uint32_t rows = top ? long_axes(argument_of(loop, i)) : 0;
        give_role(&walk, argument_of(loop, i),
                  (Role){.part = top ? OLD_TOP : RUNNING, .carried = i, .rows = rows});
        if (top)
            give_role(&walk, yielded(loop, i), (Role){.part = NEW_TOP, .carried = i, .rows = rows});
    }
    walk_region(&walk, loop->regions[0]);
    for (int i = 0; i < count; i++)
        if (!is_recognised(&walk, i))
            return NULL;
    return walk.found;
}
