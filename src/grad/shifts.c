/* Finds the maxima that a kernel subtracts only to keep `exp` in range.
 *
 * Move such a maximum by d, and each later value moves by k * d, or is multiplied by exp(k * d).
 * If k has come back to 0 in all that is stored, the maximum needs no gradient. An online softmax
 * is then a plain sum of exp(score - top) with the final top, and needs no tape. */
#include "grad/state.h"

#include "schedule/recurrence.h"

#include <math.h>
#include <string.h>

/* ZERO is unchanged too, and can stand for SCALED with any rate. */
typedef enum { UNCHANGED, ZERO, SHIFTED, SCALED, UNKNOWN } Response;

typedef struct {
    Response response;
    double rate;
    int8_t axes[MAX_RANK]; /* for each axis of the maximum, 1 + where it lies; or 0 */
} Shift;

typedef struct {
    Context *context;
    Table shifts;
} Walk;

static const Shift unknown = {.response = UNKNOWN};

static Shift shift_of(const Walk *walk, const Value *value) {
    const Shift *shift = table_get(&walk->shifts, &value->id, sizeof value->id);
    return shift ? *shift : (Shift){.response = is_number(value, 0) ? ZERO : UNCHANGED};
}

static void give_shift(Walk *walk, const Value *value, Shift shift) {
    table_put(walk->context, &walk->shifts, &value->id, sizeof value->id,
              duplicate(walk->context, &shift, 1, sizeof shift));
}

static bool moves(Shift shift) {
    return shift.response > ZERO;
}

static Shift at_rate(Shift shift, Response response, double rate) {
    shift.response = response;
    shift.rate = rate;
    return fabs(rate) < 1e-12 ? (Shift){.response = UNCHANGED} : shift;
}

static bool same_axes(Shift a, Shift b) {
    return !memcmp(a.axes, b.axes, sizeof a.axes);
}

static Shift agreed(Shift a, Shift b) {
    if (!moves(a) && !moves(b))
        return (Shift){.response = UNCHANGED};
    if ((a.response == ZERO && b.response == SCALED) ||
        (b.response == ZERO && a.response == SCALED))
        return a.response == ZERO ? b : a;
    return a.response == b.response && a.rate == b.rate && same_axes(a, b) ? a : unknown;
}

/* Of a sum of shifted values, or a product of scaled ones. */
static Shift combined(Response response, Shift a, Shift b, int sign) {
    if ((moves(a) && a.response != response) || (moves(b) && b.response != response) ||
        (moves(a) && moves(b) && !same_axes(a, b)))
        return unknown;
    return moves(a) || moves(b) ? at_rate(moves(a) ? a : b, response, a.rate + sign * b.rate)
                                : (Shift){.response = UNCHANGED};
}

static Shift without_axes(Shift shift, uint32_t reduced) {
    for (int i = 0; i < MAX_RANK; i++) {
        int axis = shift.axes[i] - 1;
        if (axis >= 0 && reduced >> axis & 1)
            return unknown;
        if (axis >= 0)
            shift.axes[i] = (int8_t)(1 + __builtin_popcount(~reduced & ((1U << axis) - 1)));
    }
    return shift;
}

static bool constant_of(const Value *value, double *number) {
    Bits bits = 0;
    bool constant = is_constant(value, &bits);
    *number = bits_to_double(bits, value->type);
    return constant;
}

static bool is_infinite(const Value *value) {
    double number;
    return constant_of(value, &number) && isinf(number);
}

/* The other branch does not count if it is infinite, or taken only where this one is. */
static bool stands_alone(const Op *select, int side) {
    const Value *own = operand(select, side);
    const Op *test = behind_views(operand(select, 0), NULL)->op;
    if (is_infinite(operand(select, 3 - side)))
        return true;
    for (int i = 0; test && opcode_has(test->code, COMPARES) && i < 2; i++)
        if (operand(test, i) == own && is_infinite(operand(test, !i)))
            return test->code == OP_EQUAL ? side == 2 : test->code != OP_LESS_EQUAL && side == 1;
    return false;
}

static Shift of_product(const Op *op, Shift a, Shift b) {
    double factor;
    if (op->code == OP_MULTIPLY && b.response == SHIFTED && constant_of(operand(op, 0), &factor))
        return at_rate(b, SHIFTED, b.rate * factor);
    if (a.response == SHIFTED && constant_of(operand(op, 1), &factor))
        return at_rate(a, SHIFTED, op->code == OP_MULTIPLY ? a.rate * factor : a.rate / factor);
    return combined(SCALED, a, b, op->code == OP_MULTIPLY ? 1 : -1);
}

static Shift derive_shift(const Walk *walk, const Op *op) {
    Opcode code = op->code;
    Shift a = shift_of(walk, operand(op, 0));
    Shift b = op->operands.count > 1 ? shift_of(walk, operand(op, 1)) : unknown;
    if (code == OP_VIEW) {
        for (int i = 0; i < MAX_RANK; i++)
            a.axes[i] = (int8_t)(a.axes[i] ? 1 + op->axes[a.axes[i] - 1] : 0);
        return a;
    }
    if (code == OP_CONVERT || (code == OP_NEGATE && a.response != SHIFTED))
        return a;
    if (code == OP_NEGATE)
        return at_rate(a, SHIFTED, -a.rate);
    if (is_sum(op))
        return a.response == SCALED || b.response == SCALED
                   ? agreed(a, b)
                   : combined(SHIFTED, a, b, code == OP_ADD ? 1 : -1);
    if (code == OP_MULTIPLY || code == OP_DIVIDE)
        return of_product(op, a, b);
    if ((code == OP_EXP || code == OP_EXP2) && a.response == SHIFTED)
        return at_rate(a, SCALED, a.rate * (code == OP_EXP ? 1 : M_LN2));
    if ((code == OP_LOG || code == OP_LOG2) && a.response == SCALED)
        return at_rate(a, SHIFTED, a.rate / (code == OP_LOG ? 1 : M_LN2));
    if (code == OP_REDUCE && op->combiner == OP_ADD && a.response == SCALED)
        return without_axes(a, op->reduced);
    if (code == OP_MMA)
        return agreed(without_axes(combined(SCALED, a, b, 1), 1U << result_of(op)->shape.rank),
                      shift_of(walk, operand(op, 2)));
    if (code != OP_SELECT)
        return unknown;
    Shift c = shift_of(walk, operand(op, 2));
    return b.response == SHIFTED && stands_alone(op, 1)   ? b
           : c.response == SHIFTED && stands_alone(op, 2) ? c
                                                          : agreed(b, c);
}

static bool uses_moving(const Walk *walk, const Op *op) {
    for (int i = 0; i < op->operands.count; i++)
        if (moves(shift_of(walk, operand(op, i))))
            return true;
    return false;
}

static bool walk_from(Walk *walk, const Op *first);

/* Only a sum that starts at 0 may carry what moves. */
static bool walk_control(Walk *walk, const Op *op) {
    for (int i = 0; op->code == OP_FOR && i < op->results.count; i++)
        if (shift_of(walk, operand(op, 2 + i)).response == ZERO &&
            carries_sum(walk->context, op, i))
            give_shift(walk, carried_argument(op, i), (Shift){.response = ZERO});
    bool fine = !uses_moving(walk, op);
    for (int side = 0; side < opcode_regions(op->code); side++)
        fine = fine && walk_from(walk, op->regions[side]->first);
    for (int i = 0; fine && i < op->results.count; i++) {
        Shift shift = shift_of(walk, operand(op->regions[0]->last, (op->code == OP_FOR) + i));
        if (op->code == OP_IF)
            shift = agreed(shift, shift_of(walk, operand(op->regions[1]->last, i)));
        else if (moves(shift))
            fine = op->code == OP_FOR && shift.response == SCALED &&
                   shift_of(walk, carried_argument(op, i)).response == ZERO;
        give_shift(walk, op->results.items[i],
                   moves(shift) ? shift : (Shift){.response = UNCHANGED});
    }
    return fine;
}

/* To the end of the region. False if something that moves is stored. */
static bool walk_from(Walk *walk, const Op *first) {
    for (const Op *op = first; op->code != OP_YIELD; op = op->next) {
        if (op->regions[0] ? !walk_control(walk, op)
                           : opcode_has(op->code, WRITES_MEMORY) && uses_moving(walk, op))
            return false;
        if (op->regions[0] || !op->results.count || !uses_moving(walk, op))
            continue;
        if (op->code == OP_BITCAST)
            return false;
        if (is_float(result_of(op)->type))
            give_shift(walk, result_of(op), derive_shift(walk, op));
    }
    return true;
}

static Shift seed(const Value *extreme) {
    Shift shift = {.response = SHIFTED, .rate = 1};
    for (int axis = 0; axis < extreme->shape.rank; axis++)
        shift.axes[axis] = (int8_t)(is_unit_axis(extreme->shape.axes[axis]) ? 0 : 1 + axis);
    return shift;
}

static bool cancels_after(Walk *walk, const Value *extreme) {
    give_shift(walk, extreme, seed(extreme));
    return walk_from(walk, extreme->op->next) && !uses_moving(walk, extreme->op->parent->last);
}

static bool touches_memory_order(const Op *loop) {
    for (const Op *op = loop; op; op = next_within(loop, op))
        if (opcode_has(op->code, WRITES_MEMORY))
            return true;
    return may_break(loop);
}

static bool freeze_online(Grad *grad, const Op *loop, int top) {
    const Recurrence *found = find_recurrences(grad->context, loop);
    if (!found || !found[top].leads_sums || found[top].has_head_start || touches_memory_order(loop))
        return false;
    Walk walk = {.context = grad->context};
    Value *new_top = carried_yield(loop, top);
    give_shift(&walk, new_top, seed(new_top));
    if (!walk_from(&walk, new_top->op->next))
        return false;
    for (int i = 0; i < loop->results.count; i++) {
        Shift shift = shift_of(&walk, carried_yield(loop, i));
        bool follows = found[i].kind == RECURRENCE_RESCALED && found[i].leader == top;
        if (i != top && (follows ? shift.response != SCALED : !carries_sum(grad->context, loop, i)))
            return false;
        give_shift(&walk, loop->results.items[i],
                   moves(shift) ? shift : (Shift){.response = UNCHANGED});
    }
    if (!cancels_after(&walk, loop->results.items[top]))
        return false;
    grad->online_top[loop->id] = 1 + top;
    grad->frozen[new_top->id] = grad->frozen[carried_argument(loop, top)->id] = true;
    return true;
}

static bool is_extreme(Opcode code) {
    return code == OP_MAXIMUM || code == OP_MINIMUM;
}

void freeze_extremes(Grad *grad) {
    const Region *body = grad->function->body;
    for (const Op *op = body->first; op; op = walk_next(body, op)) {
        for (int i = 0; i < op->results.count; i++) {
            const Value *result = op->results.items[i];
            const Op *update = op->code == OP_FOR ? carried_yield(op, i)->op : NULL;
            bool candidate = op->code == OP_REDUCE ? is_extreme(op->combiner)
                                                   : update && is_extreme(update->code);
            if (candidate && is_float(result->type))
                grad->frozen[result->id] = (update && freeze_online(grad, op, i)) ||
                                           cancels_after(&(Walk){.context = grad->context}, result);
        }
    }
}
