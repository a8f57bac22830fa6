/* A product may have rows on two axes: a span, and a known axis such as the query heads that share
 * a key head. The gradient of its other factor would then be a product for each index of that axis,
 * and their sum. If nothing in the program combines those indexes, each gets a program of its own.
 * The gradient is then one product, which a loop adds up. */
#include "grad/state.h"

#include "prep/prep.h"

/* Sets of the axes of a program's values that must have one length, as a disjoint-set forest. */
typedef struct {
    int *parents; /* by node */
    bool *mixed;  /* by node: an operation combines or moves the elements along it */
} Axes;

static int node_of(const Value *value, int axis) {
    return value->id * MAX_RANK + axis;
}

static int root_of(Axes *axes, int node) {
    while (axes->parents[node] != node)
        node = axes->parents[node] = axes->parents[axes->parents[node]];
    return node;
}

static void tie(Axes *axes, const Value *a, int axis, const Value *b, int other) {
    if (!is_unit_axis(a->shape.axes[axis]))
        axes->parents[root_of(axes, node_of(a, axis))] = root_of(axes, node_of(b, other));
}

/* The leading axes that both have. */
static void tie_shapes(Axes *axes, const Value *a, const Value *b) {
    for (int axis = 0; axis < a->shape.rank && axis < b->shape.rank; axis++)
        tie(axes, a, axis, b, axis);
}

static void mix(Axes *axes, const Value *value, uint32_t set) {
    for (int axis = 0; axis < value->shape.rank; axis++)
        axes->mixed[node_of(value, axis)] |= set >> axis & 1;
}

static void tie_control(Axes *axes, const Op *op) {
    for (int i = 0; i < op->results.count; i++) {
        const Value *result = op->results.items[i];
        if (op->code == OP_FOR) {
            tie_shapes(axes, operand(op, 2 + i), result);
            tie_shapes(axes, carried_argument(op, i), result);
            tie_shapes(axes, carried_yield(op, i), result);
        }
        for (int side = 0; op->code == OP_IF && side < 2; side++)
            tie_shapes(axes, operand(op->regions[side]->last, i), result);
    }
}

static void tie_operation(Axes *axes, const Op *op) {
    Opcode code = op->code;
    if (code == OP_FOR || code == OP_IF) {
        tie_control(axes, op);
    } else if (code == OP_VIEW) {
        for (int axis = 0; axis < operand(op, 0)->shape.rank; axis++)
            tie(axes, operand(op, 0), axis, result_of(op), op->axes[axis]);
    } else if (code == OP_REDUCE) {
        mix(axes, operand(op, 0), op->reduced);
        for (int axis = 0, kept = 0; axis < operand(op, 0)->shape.rank; axis++)
            if (!(op->reduced >> axis & 1))
                tie(axes, operand(op, 0), axis, result_of(op), kept++);
    } else if (opcode_has(code, ELEMENTWISE) || is_access(op) || code == OP_MMA) {
        const Value *model = op->results.count ? result_of(op) : operand(op, 0);
        for (int i = 0; i < op->operands.count; i++) {
            tie_shapes(axes, operand(op, i), model);
            mix(axes, operand(op, i), UINT32_MAX << model->shape.rank);
        }
    } else if (code != OP_YIELD && code != OP_IOTA) {
        for (int i = 0; i < op->operands.count; i++)
            mix(axes, operand(op, i), UINT32_MAX);
        for (int i = 0; i < op->results.count; i++)
            mix(axes, op->results.items[i], UINT32_MAX);
    }
}

/* The bit set of the value's axes that are in the set of `root`. */
static uint32_t axes_in(Axes *axes, const Value *value, int root) {
    uint32_t found = 0;
    for (int axis = 0; axis < value->shape.rank; axis++)
        found |= (uint32_t)(root_of(axes, node_of(value, axis)) == root) << axis;
    return found;
}

static bool is_loaded_in(const Op *program, const Tensor *tensor) {
    for (const Op *op = program; op; op = next_within(program, op))
        if (op->code == OP_LOAD && op->tensor == tensor)
            return true;
    return false;
}

/* Whether a program for each index would write what the one program does, and no more. */
static bool is_independent(Axes *axes, const Op *program, int root) {
    for (const Op *op = program; op; op = next_within(program, op)) {
        if (opcode_has(op->code, WRITES_MEMORY) &&
            (op->code != OP_STORE || !axes_in(axes, operand(op, 0), root) ||
             is_loaded_in(program, op->tensor)))
            return false;
        for (int i = 0; i < op->operands.count + op->results.count; i++) {
            const Value *value =
                i < op->results.count ? op->results.items[i] : operand(op, i - op->results.count);
            uint32_t own = axes_in(axes, value, root);
            if (own && (own & (own - 1) || axes->mixed[node_of(value, __builtin_ctz(own))]))
                return false;
        }
    }
    return true;
}

/* A known axis of a product that only one factor has, beside a span that only it has; or -1. */
static int second_row_axis(const Op *op) {
    for (AxisRole role = ROLE_ROW; is_matrix_product(op) && role <= ROLE_COLUMN; role++) {
        const Shape *shape = &result_of(op)->shape;
        int known = -1;
        bool spans = false;
        for (int axis = 0; axis < shape->rank; axis++) {
            if (axis_role(op, axis) != role)
                continue;
            spans |= shape->axes[axis].span != NULL;
            known = !spans && shape->axes[axis].length > 1 ? axis : known;
        }
        if (spans && known >= 0)
            return known;
    }
    return -1;
}

static void shorten(Axes *axes, const Values *values, int root) {
    for (int i = 0; i < values->count; i++) {
        uint32_t own = axes_in(axes, values->items[i], root);
        if (own)
            values->items[i]->shape.axes[__builtin_ctz(own)].length = 1;
    }
}

/* The new counter goes ahead of the spans. */
static Value *insert_counter(Builder *builder, Op *program, int64_t count) {
    Value *counter =
        level_value(add_parallel_counter(builder, program, build_integer(builder, 0),
                                         build_integer(builder, count), (Counter){1, NULL, "row"}));
    Counter *counters = program->counters.items, added = counters[counter->index];
    Value **arguments = program->regions[0]->arguments.items, **bounds = program->operands.items;
    Value *start = bounds[2 * counter->index], *stop = bounds[2 * counter->index + 1];
    int at = counter->index;
    for (; at > 0 && counters[at - 1].span; at--) {
        counters[at] = counters[at - 1];
        arguments[at] = arguments[at - 1];
        counters[at].span->counter = arguments[at]->index = at;
        bounds[2 * at] = bounds[2 * at - 2];
        bounds[2 * at + 1] = bounds[2 * at - 1];
    }
    counters[at] = added;
    arguments[at] = counter;
    counter->index = at;
    bounds[2 * at] = start;
    bounds[2 * at + 1] = stop;
    return counter;
}

static void make_counter(Grad *grad, Axes *axes, Op *program, int root, int64_t length) {
    Builder builder = builder_before(&grad->builder, program);
    Value *counter = insert_counter(&builder, program, length);
    for (Op *op = program->regions[0]->first; op; op = next_within(program, op)) {
        shorten(axes, &op->results, root);
        if (op->code == OP_FOR)
            shorten(axes, &op->regions[0]->arguments, root);
        if (op->code == OP_IOTA && axes_in(axes, result_of(op), root)) {
            op->code = OP_VIEW;
            PUSH(grad->context, op->operands, counter);
        }
    }
}

static bool split_program(Grad *grad, Op *program) {
    int nodes = grad->function->value_count * MAX_RANK;
    const Op *product = NULL;
    for (const Op *op = program; op; op = next_within(program, op)) {
        if (op->code == OP_WHILE || op->code == OP_SCAN)
            return false;
        product = !product && second_row_axis(op) >= 0 ? op : product;
    }
    if (!product)
        return false;
    Axes axes = {NEW_ARRAY(grad->context, int, nodes), NEW_ARRAY(grad->context, bool, nodes)};
    for (int node = 0; node < nodes; node++)
        axes.parents[node] = node;
    for (const Op *op = program->regions[0]->first; op; op = next_within(program, op))
        tie_operation(&axes, op);
    int axis = second_row_axis(product), root = root_of(&axes, node_of(result_of(product), axis));
    if (!is_independent(&axes, program, root))
        return false;
    make_counter(grad, &axes, program, root, result_of(product)->shape.axes[axis].length);
    return true;
}

void split_row_axes(Grad *grad) {
    const Region *body = grad->function->body;
    bool changed = false;
    for (Op *op = body->first; op; op = walk_next(body, op))
        if (op->code == OP_PARALLEL && op->counters.count < MAX_RANK)
            changed |= split_program(grad, op);
    if (changed)
        tidy_function(grad->context, grad->function, "grad");
}
