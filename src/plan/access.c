#include "plan/access.h"

#include "base/integer.h"
#include "prep/rewrite.h"
#include "schedule/interleaving.h"

enum { ALIGNMENT = 16, SEARCH_DEPTH = 12 };

AccessClass access_class(const Plan *plan, const Op *access, int axis) {
    int64_t step = 0;
    if (axis != NO_AXIS && !memory_step(plan, access, axis, &step))
        return ACCESS_GATHERED;
    return step == 0    ? ACCESS_BROADCAST
           : step == 1  ? ACCESS_CONTIGUOUS
           : step == -1 ? ACCESS_REVERSED
                        : ACCESS_STRIDED;
}

int contiguous_axis(const Plan *plan, const Op *access) {
    const Shape *shape = accessed_shape(access);
    int axis = shape->rank - 1;
    while (axis >= 0 && (axis_limit(plan, shape->axes[axis]) <= 1 ||
                         access_class(plan, access, axis) != ACCESS_CONTIGUOUS))
        axis--;
    return axis;
}

bool continues_rows(const Plan *plan, const Op *access, int axis) {
    int inner = contiguous_axis(plan, access);
    int64_t step;
    return inner != NO_AXIS && memory_step(plan, access, axis, &step) && step > 1 &&
           step == accessed_shape(access)->axes[inner].length;
}

bool stores_pixels(const Plan *plan, const Op *access, int axis) {
    const Shape *shape = accessed_shape(access);
    return access->code == OP_STORE && axis != NO_AXIS && !plan->target->gpu &&
           !plan->facts->guessed_strides && contiguous_axis(plan, access) == shape->rank - 1 &&
           shape->axes[shape->rank - 1].length <= MOST_CHANNELS &&
           continues_rows(plan, access, axis);
}

bool pads_rows(const Plan *plan, const Tensor *tensor) {
    if (!plan->target->gpu || tensor->shares)
        return false;
    for (int i = tensor->id + 1; i < plan->function->tensors.count; i++)
        if (plan->function->tensors.items[i]->shares == tensor)
            return false;
    Estimator estimator = plan_estimator(plan);
    estimator.most = true;
    estimator.classes = plan->facts->size_classes;
    const Value *length = tensor->rank > 1 ? operand(tensor->scratch, tensor->rank - 1) : NULL;
    return length && !defined_by(length, OP_CONSTANT) &&
           value_formula(&estimator, length)->number > ALIGNMENT;
}

enum { LARGEST_POWER = 1024 };

static int64_t lowest_bit(uint64_t number) {
    number |= LARGEST_POWER;
    return (int64_t)(number & -number);
}

/* A power of two that divides the value less its coordinate on `axis`, which it grows with. */
static int64_t power_dividing(const Plan *plan, const Value *value, int axis, int depth) {
    Bits bits;
    if (is_constant(value, &bits))
        return lowest_bit(bits);
    const Op *op = value->op, *loop = op ? NULL : value->region->owner;
    if (loop && value->index < loop->counters.count) {
        const Counter *counter = &loop->counters.items[value->index];
        int64_t step = counter->span ? plan->spans[counter->span->id].size : counter->step;
        return smaller(lowest_bit((uint64_t)step),
                       power_dividing(plan, operand(loop, 2 * value->index), NO_AXIS, depth + 1));
    }
    if (!op || depth > SEARCH_DEPTH)
        return 1;
    if (op->code == OP_DIMENSION && plan->version->multiples)
        return larger(plan->version->multiples[op->index], 1);
    if (is_scalar(value) && power_of_two_divisor(op))
        return larger(
            power_dividing(plan, operand(op, 0), axis, depth + 1) / power_of_two_divisor(op), 1);
    if (op->code == OP_VIEW)
        return power_dividing(plan, operand(op, 0), axis_behind_view(op, axis), depth + 1);
    bool picks = (op->code == OP_MINIMUM || op->code == OP_MAXIMUM) && is_scalar(value);
    if (op->code != OP_ADD && op->code != OP_SUBTRACT && op->code != OP_MULTIPLY && !picks)
        return op->code == OP_IOTA && axis == 0 ? LARGEST_POWER : 1;
    int64_t a = power_dividing(plan, operand(op, 0), axis, depth + 1);
    int64_t b = power_dividing(plan, operand(op, 1), axis, depth + 1);
    return op->code == OP_MULTIPLY ? smaller(a * b, LARGEST_POWER) : smaller(a, b);
}

static int64_t constant_run(const Plan *plan, const Value *value, int axis, int depth) {
    const Op *op = value->op;
    Bits bits;
    int64_t slope, run = LARGEST_POWER;
    if (axis == NO_AXIS || is_scalar(value) || !(varying_axes(plan->analysis, value) >> axis & 1))
        return run;
    if (defined_by(value, OP_VIEW))
        return constant_run(plan, operand(op, 0), axis_behind_view(op, axis), depth);
    if (!op || depth > SEARCH_DEPTH || !opcode_has(op->code, ELEMENTWISE))
        return 1;
    if ((op->code == OP_FLOOR_DIVIDE || op->code == OP_SHIFT_RIGHT) && value->type == TYPE_I64 &&
        is_constant(operand(op, 1), &bits) && (int64_t)bits > 0 &&
        slope_along(plan->analysis, operand(op, 0), axis, &slope) && slope == 1)
        return smaller(lowest_bit(op->code == OP_FLOOR_DIVIDE ? bits : (Bits)1 << bits % 64),
                       power_dividing(plan, operand(op, 0), axis, 0));
    for (int i = 0; i < op->operands.count; i++)
        run = smaller(run, constant_run(plan, operand(op, i), axis, depth + 1));
    return run;
}

int64_t repeated_run(const Plan *plan, const Op *load, int axis) {
    int64_t run = LARGEST_POWER;
    for (int i = 0; i < load->operands.count; i++)
        run = smaller(run, constant_run(plan, operand(load, i), axis, 0));
    return run;
}

/* Of x // c or x % c, however they are spelled: the c. Otherwise 0. */
static int64_t constant_divisor(const Op *op) {
    Bits bits;
    if (op->operands.count != 2 || !is_constant(operand(op, 1), &bits) || bits > INT32_MAX)
        return 0;
    if (op->code == OP_SHIFT_RIGHT)
        return bits < 32 ? INT64_C(1) << bits : 0;
    if (op->code == OP_AND)
        return bits & (bits + 1) ? 0 : (int64_t)bits + 1;
    return op->code == OP_FLOOR_DIVIDE || op->code == OP_MODULO ? (int64_t)bits : 0;
}

static bool run_slope(const Plan *plan, const Value *value, int axis, int64_t run, int64_t *slope,
                      int *budget) {
    *slope = 0;
    if (is_scalar(value) || axis == NO_AXIS || !(varying_axes(plan->analysis, value) >> axis & 1))
        return true;
    if (value->type == TYPE_I64 && slope_along(plan->analysis, value, axis, slope))
        return true;
    const Op *op = value->op;
    if (!op || --*budget < 0)
        return false;
    if (op->code == OP_VIEW)
        return run_slope(plan, operand(op, 0), axis_behind_view(op, axis), run, slope, budget);
    int64_t divisor = value->type == TYPE_I64 ? constant_divisor(op) : 0, own;
    if (divisor && divisor % run == 0 && slope_along(plan->analysis, operand(op, 0), axis, &own) &&
        own == 1) {
        *slope = op->code == OP_MODULO || op->code == OP_AND;
        return power_dividing(plan, operand(op, 0), axis, 0) >= run;
    }
    *slope = 0;
    bool adds = op->code == OP_ADD && value->type == TYPE_I64;
    for (int i = 0; i < op->operands.count; i++) {
        if (!run_slope(plan, operand(op, i), axis, run, &own, budget) ||
            (own != 0 && !(adds && own == 1)))
            return false;
        *slope += own;
    }
    return op->code == OP_LOAD || opcode_has(op->code, ELEMENTWISE);
}

bool slope_in_runs(const Plan *plan, const Value *index, int axis, int64_t run, int64_t *slope) {
    return run_slope(plan, index, axis, run, slope, &(int){SEARCH_DEPTH * SEARCH_DEPTH});
}

bool has_aligned_rows(const Plan *plan, const Tensor *tensor) {
    if (!tensor->scratch)
        return plan->facts->tensors[tensor->parameter].aligned;
    return tensor->rank <= 1 || pads_rows(plan, tensor) ||
           power_dividing(plan, operand(tensor->scratch, tensor->rank - 1), NO_AXIS, 0) *
                   element_bytes(tensor->type) >=
               ALIGNMENT;
}

bool starts_vectors(const Plan *plan, const Op *access, int axis, int lanes) {
    int unit = unit_axis(plan, access->tensor);
    return unit >= 0 && power_dividing(plan, index_operand(access, unit), axis, 0) >= lanes;
}
