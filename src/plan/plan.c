#include "plan/plan.h"

#include "base/integer.h"

#include <math.h>
#include <string.h>

int unit_axis(const Plan *plan, const Tensor *tensor) {
    if (tensor->scratch)
        return tensor->rank - 1;
    unsigned units = plan->facts->tensors[tensor->parameter].unit_strides;
    return units ? __builtin_ctz(units) : -1;
}

int64_t given_stride(const Plan *plan, const Tensor *tensor, int axis) {
    const int64_t *rows = plan->version->row_strides;
    return rows && axis == tensor->rank - 2 && rows[tensor->parameter]
               ? rows[tensor->parameter]
               : axis == unit_axis(plan, tensor);
}

static bool known_stride(const Plan *plan, const Tensor *tensor, int axis, int64_t *stride) {
    *stride = tensor->scratch ? 1 : given_stride(plan, tensor, axis);
    for (int a = axis + 1; tensor->scratch && a < tensor->rank; a++) {
        Bits extent;
        if (!is_constant(operand(tensor->scratch, a), &extent) ||
            __builtin_mul_overflow(*stride, (int64_t)extent, stride))
            return false;
    }
    return tensor->scratch || *stride;
}

/* A parameter whose last axis has unit stride is most likely row-major. */
static bool likely_stride(const Plan *plan, const Tensor *tensor, int axis, int64_t *stride) {
    if (known_stride(plan, tensor, axis, stride))
        return true;
    if (tensor->scratch || unit_axis(plan, tensor) != tensor->rank - 1)
        return false;
    *stride = 1;
    for (int a = axis + 1; a < tensor->rank; a++) {
        const Extent *extent = plan->function->signature->parameters[tensor->parameter].extents[a];
        int64_t length = extent->kind == EXTENT_LITERAL ? extent->value
                         : extent->kind == EXTENT_DIMENSION
                             ? plan->function->instance.pinned[extent->value]
                             : UNKNOWN_SIZE;
        if (length == UNKNOWN_SIZE || __builtin_mul_overflow(*stride, length, stride))
            return false;
    }
    return true;
}

typedef bool (*FindStride)(const Plan *plan, const Tensor *tensor, int axis, int64_t *stride);

static bool step_by(FindStride find, const Plan *plan, const Op *access, int axis, int64_t *step) {
    *step = 0;
    for (int a = 0; a < access->tensor->rank; a++) {
        int64_t slope, stride;
        if (!slope_along(plan->analysis, index_operand(access, a), axis, &slope))
            return false;
        if (slope && (!find(plan, access->tensor, a, &stride) ||
                      __builtin_mul_overflow(slope, stride, &slope) ||
                      __builtin_add_overflow(*step, slope, step)))
            return false;
    }
    return true;
}

bool memory_step(const Plan *plan, const Op *access, int axis, int64_t *step) {
    return step_by(known_stride, plan, access, axis, step);
}

bool likely_memory_step(const Plan *plan, const Op *access, int axis, int64_t *step) {
    return step_by(likely_stride, plan, access, axis, step);
}

static bool follows_an_iota(const Value *value, int depth) {
    const Op *op = value->op;
    if (is_scalar(value) || !op || !depth)
        return false;
    Opcode code = op->code;
    bool passes = code == OP_VIEW || code == OP_ADD || code == OP_MINIMUM || code == OP_MAXIMUM ||
                  code == OP_SELECT;
    for (int i = 0; i < op->operands.count; i++)
        if ((passes || (!i && (code == OP_SUBTRACT || code == OP_MODULO || code == OP_ABS))) &&
            follows_an_iota(operand(op, i), depth - 1))
            return true;
    return code == OP_IOTA;
}

bool is_mostly_consecutive(const Plan *plan, const Op *access) {
    enum { DEPTH = 7 };
    int axis = unit_axis(plan, access->tensor);
    return axis >= 0 && follows_an_iota(index_operand(access, axis), DEPTH);
}

static int64_t chosen_size(const void *plan, const Span *span) {
    return ((const Plan *)plan)->spans[span->id].size;
}

Estimator plan_estimator(const Plan *plan) {
    return (Estimator){plan->context, plan->function, .tile_size = chosen_size, .data = plan};
}

int64_t expected_count(const Plan *plan, const Op *loop, int counter, bool most) {
    Estimator estimator = plan_estimator(plan);
    estimator.most = most;
    estimator.classes = plan->facts->size_classes;
    estimator.hints = plan->version->hints_by_value;
    double count = count_formula(&estimator, loop, counter)->number;
    if (count <= 1 && !most) /* two guesses may have cancelled */
        count = fmin((double)expected_count(plan, loop, counter, true), TYPICAL_LARGE_SIZE) / 2;
    return (int64_t)fmin(fmax(count, 1), INT32_MAX);
}

double expected_trips(const Plan *plan, const Op *loop, int counter) {
    Counter counts = loop->counters.items[counter];
    if (counts.span) {
        const SpanPlan *span = &plan->spans[counts.span->id];
        return (double)divide_up(span->count, larger(span->size, 1));
    }
    return fmax(1, (double)expected_count(plan, loop, counter, false) / fabs((double)counts.step));
}

Plan *fork_plan(const Plan *plan) {
    Plan *copy = duplicate(plan->context, plan, 1, sizeof *plan);
    copy->spans =
        duplicate(plan->context, plan->spans, (size_t)plan->function->span_count, sizeof(SpanPlan));
    return copy;
}

int loop_number(const Plan *plan, const Op *loop) {
    int number = 0;
    while (plan->loops.items[number]->loop != loop)
        number++;
    return number;
}

void note_decision(const Plan *plan, LoopPlan *loop, Decision decision) {
    /* An inlined helper makes the same choice at each call. */
    enum { RECENT = 16 };
    for (int i = loop->decisions.count - 1; i >= 0 && i >= loop->decisions.count - RECENT; i--)
        if (loop->decisions.items[i].line == decision.line &&
            !strcmp(loop->decisions.items[i].choice, decision.choice))
            return;
    PUSH(plan->context, loop->decisions, decision);
}

int64_t tile_elements(const Plan *plan, const Shape *shape) {
    int64_t elements = 1;
    for (int a = 0; a < shape->rank; a++)
        elements = saturating_product(elements, axis_limit(plan, shape->axes[a]));
    return elements;
}
