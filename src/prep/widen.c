#include "prep/widen.h"

#include "base/integer.h"

#include <string.h>

bool is_dependent(const Dependents *dependents, const Value *value) {
    return table_get(&dependents->values, &value->id, sizeof value->id) != NULL;
}

static void mark(Dependents *dependents, Value *value) {
    table_put(dependents->context, &dependents->values, &value->id, sizeof value->id, value);
}

static void mark_all(Dependents *dependents, const Values *values) {
    for (int i = 0; i < values->count; i++)
        mark(dependents, values->items[i]);
}

bool has_dependent_operand(const Dependents *dependents, const Op *op, int first) {
    for (int i = first; i < op->operands.count; i++)
        if (is_dependent(dependents, operand(op, i)))
            return true;
    return false;
}

static bool runs_differently(const Dependents *dependents, const Op *loop) {
    for (int i = 0; i < 2 * loop->counters.count; i++)
        if (is_dependent(dependents, operand(loop, i)))
            return true;
    return is_dependent(dependents, operand(loop->regions[0]->last, 0));
}

static void spread_through_loop(Dependents *dependents, const Op *loop, bool hasty) {
    const Region *body = loop->regions[0];
    int counters = loop->counters.count;
    if (runs_differently(dependents, loop)) {
        mark_all(dependents, &body->arguments);
        mark_all(dependents, &loop->results);
    }
    for (int i = 0; i < loop->results.count; i++)
        if (hasty || is_dependent(dependents, operand(loop, 2 * counters + i)) ||
            is_dependent(dependents, operand(body->last, 1 + i))) {
            mark(dependents, body->arguments.items[counters + i]);
            mark(dependents, loop->results.items[i]);
        }
}

static void spread_through(Dependents *dependents, const Op *op, bool hasty) {
    const Op *owner = op->parent->owner;
    if (op->code == OP_YIELD && owner->code == OP_IF) {
        for (int i = 0; i < op->operands.count; i++)
            if (is_dependent(dependents, operand(op, i)))
                mark(dependents, owner->results.items[i]);
    } else if (is_sequential_loop(op)) {
        spread_through_loop(dependents, op, hasty);
    } else if (op->code == OP_YIELD && is_sequential_loop(owner) && owner != dependents->loop) {
        spread_through_loop(dependents, owner, hasty);
    } else if (op->code == OP_ATOMIC || op->code == OP_SCAN ||
               has_dependent_operand(dependents, op, 0)) {
        mark_all(dependents, &op->results);
    }
}

Dependents find_dependents(Context *context, Op *loop, int counter) {
    Dependents dependents = {context, loop, counter, {0}};
    const Region *body = loop->regions[0];
    if (loop->code == OP_PARALLEL)
        mark(&dependents, body->arguments.items[counter]);
    else
        mark_all(&dependents, &body->arguments);
    for (size_t before = 0, round = 0; before != dependents.values.count; round++) {
        before = dependents.values.count;
        EACH_OP(op, body)
            spread_through(&dependents, op, round >= PATIENT_ROUNDS);
    }
    return dependents;
}

/* With room for one more axis, and for the contracted one of an mma. */
static bool may_grow(const Shape *shape) {
    int64_t elements = PRECISE_TILE_SIZE;
    for (int a = 0; a < shape->rank; a++) {
        Axis axis = shape->axes[a];
        int64_t length = !axis.span ? axis.length : axis.span->size;
        elements = saturating_product(elements, length ? length : PRECISE_TILE_SIZE);
    }
    return shape->rank + 2 <= MAX_RANK && elements <= MAX_TILE_ELEMENTS;
}

/* A scan's helper works on scalars, and would run for iterations that a branch leaves out. */
static bool has_wide_form(const Dependents *dependents, const Op *op) {
    for (const Op *inner = op->code == OP_SCAN ? op->regions[0]->first : NULL; inner;
         inner = inner->next)
        if (inner->regions[0] || inner->code == OP_ASSERT ||
            has_dependent_operand(dependents, inner, 0))
            return false;
    return op->code != OP_PUT;
}

bool can_widen_at_all(const Dependents *dependents) {
    const Region *body = dependents->loop->regions[0];
    EACH_OP(op, body) {
        if (is_sequential_loop(op) && runs_differently(dependents, op))
            return false;
        bool grows = opcode_has(op->code, WRITES_MEMORY);
        for (int i = 0; i < op->results.count; i++) {
            if (!is_dependent(dependents, op->results.items[i]))
                continue;
            if (!has_wide_form(dependents, op) || !may_grow(&op->results.items[i]->shape))
                return false;
        }
        if (grows && !may_grow(accessed_shape(op)))
            return false;
        /* A tensor with no axes has no outside, to which widen_write could send a write. */
        if (grows && !op->tensor->rank && op->parent != body)
            return false;
    }
    return true;
}

bool can_widen(const Dependents *dependents) {
    bool regroups = false, multiplies = false;
    EACH_OP(op, dependents->loop->regions[0]) {
        if (!op->results.count || !is_dependent(dependents, result_of(op)))
            continue;
        if (op->code == OP_SCAN || is_sort(op))
            return false;
        regroups |= op->code == OP_RESHAPE || op->code == OP_CONCATENATE;
        multiplies |= op->code == OP_MMA && dependents->loop->code == OP_PARALLEL;
    }
    return (!regroups || multiplies) && can_widen_at_all(dependents);
}

typedef struct {
    Builder builder;
    Dependents *dependents;
    Axis axis;
    Value *counter, *indexes; /* the counter stays the tile's start; its uses get the indexes */
} Widener;

static Shape with_axis(Axis axis, const Shape *shape) {
    Shape wide = {shape->rank + 1, {axis}};
    memcpy(wide.axes + 1, shape->axes, (size_t)shape->rank * sizeof(Axis));
    return wide;
}

static void grow(const Widener *widener, Value *value) {
    value->shape = with_axis(widener->axis, &value->shape);
}

/* A value that was a scalar or had the shape's other axes, in the wide `shape`. */
static Value *spread(Widener *widener, Value *value, const Shape *shape) {
    bool wide = is_dependent(widener->dependents, value);
    if (value == widener->counter)
        value = widener->indexes;
    int axes[MAX_RANK];
    for (int axis = 0; axis < MAX_RANK; axis++)
        axes[axis] = axis + !wide;
    Value *result = build_view(&widener->builder, value, shape, axes);
    mark(widener->dependents, result);
    return result;
}

static void spread_operand(Widener *widener, Op *op, int index, const Shape *shape) {
    stand_before(&widener->builder, op);
    op->operands.items[index] = spread(widener, operand(op, index), shape);
}

static void spread_operands(Widener *widener, Op *op, int first, const Shape *shape) {
    for (int i = first; i < op->operands.count; i++)
        spread_operand(widener, op, i, shape);
}

static Shape wide_shape(const Widener *widener, const Value *value) {
    bool grown = value != widener->counter && is_dependent(widener->dependents, value);
    return grown ? value->shape : with_axis(widener->axis, &value->shape);
}

/* An iteration that is not `active` writes outside the tensor, which does nothing. */
static void widen_write(Widener *widener, Op *op, Value *active) {
    if (!active && op->code == OP_STORE && !has_dependent_operand(widener->dependents, op, 0))
        return;
    Builder *builder = &widener->builder;
    Shape shape = wide_shape(widener, operand(op, 0));
    spread_operands(widener, op, 0, &shape);
    if (op->code == OP_ATOMIC)
        grow(widener, result_of(op));
    if (!active)
        return;
    Value *outside = build_integer(builder, -1);
    Value **index = &op->operands.items[first_index(op)];
    *index = build_select(builder, spread(widener, active, &shape), *index, outside);
}

/* It must hold in every iteration that is `active`. */
static void widen_assert(Widener *widener, Op *op, Value *active) {
    if (!active && !is_dependent(widener->dependents, operand(op, 0)))
        return;
    Builder *builder = &widener->builder;
    spread_operand(widener, op, 0, &widener->indexes->shape);
    Value *holds = operand(op, 0);
    if (active)
        holds = build_binary(builder, OP_OR, holds, build_unary(builder, OP_NOT, active));
    op->operands.items[0] = build_reduce(builder, OP_AND, holds, 1, NULL);
}

static void widen_view(Widener *widener, Op *op) {
    Shape source = wide_shape(widener, operand(op, 0));
    spread_operand(widener, op, 0, &source);
    for (int axis = source.rank - 1; axis > 0; axis--)
        op->axes[axis] = op->axes[axis - 1] < 0 ? -1 : op->axes[axis - 1] + 1;
    op->axes[0] = 0;
}

static void widen_take(Widener *widener, Op *op) {
    const Shape *shape = &result_of(op)->shape;
    spread_operands(widener, op, 1, shape);
    if (!is_dependent(widener->dependents, operand(op, 0)))
        return;
    Builder *builder = &widener->builder;
    Value *own = build_view(builder, build_iota(builder, widener->axis), shape, (int[MAX_RANK]){0});
    PUSH(builder->context, op->operands, NULL);
    for (int i = op->operands.count - 1; i > 1; i--)
        op->operands.items[i] = operand(op, i - 1);
    op->operands.items[1] = own;
}

static void widen_mma(Widener *widener, Op *op) {
    for (int i = 0; i < 2; i++) {
        Value *factor = operand(op, i);
        if (is_dependent(widener->dependents, factor))
            continue;
        Shape shape = with_axis((Axis){.length = 1}, &factor->shape);
        spread_operand(widener, op, i, &shape);
    }
    spread_operand(widener, op, 2, &result_of(op)->shape);
}

/* An operation that reshapes tiles, or works along one of their axes. */
static void widen_tiles(Widener *widener, Op *op) {
    for (int i = 0; i < op->operands.count; i++) {
        Shape source = wide_shape(widener, operand(op, i));
        spread_operand(widener, op, i, &source);
    }
    for (int i = 1; i < op->results.count; i++)
        grow(widener, op->results.items[i]);
    op->index += opcode_uses(op->code, ATTRIBUTE_INDEX);
    op->reduced <<= 1;
}

static void widen_value(Widener *widener, Op *op) {
    grow(widener, result_of(op));
    if (op->code == OP_VIEW)
        widen_view(widener, op);
    else if (op->code == OP_TAKE)
        widen_take(widener, op);
    else if (op->code == OP_MMA)
        widen_mma(widener, op);
    else if (opcode_has(op->code, ELEMENTWISE | READS_MEMORY))
        spread_operands(widener, op, 0, &result_of(op)->shape);
    else
        widen_tiles(widener, op);
}

static void widen_region(Widener *widener, Region *region, Value *active);

/* A loop or a branch that all iterations go through together. */
static void widen_control(Widener *widener, Op *op, Value *active) {
    int counters = op->counters.count;
    for (int i = 0; i < op->results.count; i++) {
        Value *result = op->results.items[i];
        if (!is_dependent(widener->dependents, result))
            continue;
        grow(widener, result);
        if (is_sequential_loop(op)) {
            spread_operand(widener, op, 2 * counters + i, &result->shape);
            grow(widener, op->regions[0]->arguments.items[counters + i]);
        }
    }
    for (int r = 0; r < 2 && op->regions[r]; r++) {
        widen_region(widener, op->regions[r], active);
        for (int i = 0; i < op->results.count; i++)
            if (is_dependent(widener->dependents, op->results.items[i]))
                spread_operand(widener, op->regions[r]->last, is_sequential_loop(op) + i,
                               &op->results.items[i]->shape);
    }
}

static bool holds_loop(const Region *region) {
    EACH_OP(op, region)
        if (is_sequential_loop(op))
            return true;
    return false;
}

/* Moves a widened branch to the builder's place, and returns what it yields. A loop in it must not
 * start unless some iteration would have started it, since it might never end. */
static Values place_branch(Builder *builder, Region *branch, Value *active) {
    Values yielded = branch->last->operands;
    if (!holds_loop(branch)) {
        inline_region(builder, branch);
        return yielded;
    }
    Value *any = build_reduce(builder, OP_OR, active, 1, NULL);
    Op *guard = build_op(builder, OP_IF, 1, &any);
    guard->regions[0] = branch;
    branch->owner = guard;
    Builder idle = *builder;
    idle.region = new_region(builder, guard);
    idle.before = NULL;
    Values zeros = {0};
    for (int i = 0; i < yielded.count; i++) {
        const Value *like = yielded.items[i];
        Value *zero = build_broadcast(&idle, build_constant(&idle, like->type, 0), &like->shape);
        PUSH(builder->context, zeros, zero);
        add_result(builder, guard, like->type, &like->shape);
    }
    build_op(&idle, OP_YIELD, zeros.count, zeros.items);
    return guard->results;
}

/* Both branches run, and each result is selected. The selects take over the results themselves,
 * so that their uses need no change. */
static void flatten_branches(Widener *widener, Op *op, Value *active) {
    Builder *builder = &widener->builder;
    spread_operand(widener, op, 0, &widener->indexes->shape);
    for (int i = 0; i < op->results.count; i++)
        grow(widener, op->results.items[i]);
    Values yielded[2];
    for (int r = 0; r < 2; r++) {
        stand_before(&widener->builder, op);
        Value *taken = r ? build_unary(builder, OP_NOT, operand(op, 0)) : operand(op, 0);
        taken = active ? build_binary(builder, OP_AND, active, taken) : taken;
        mark(widener->dependents, taken);
        widen_region(widener, op->regions[r], taken);
        for (int i = 0; i < op->results.count; i++)
            spread_operand(widener, op->regions[r]->last, i, &op->results.items[i]->shape);
        stand_before(&widener->builder, op);
        yielded[r] = place_branch(builder, op->regions[r], taken);
    }
    for (int i = 0; i < op->results.count; i++) {
        Value *result = op->results.items[i];
        Value *condition = spread(widener, operand(op, 0), &result->shape);
        result->op = build_op(builder, OP_SELECT, 3,
                              (Value *[]){condition, yielded[0].items[i], yielded[1].items[i]});
        result->index = 0;
        PUSH(builder->context, result->op->results, result);
    }
    remove_op(op);
}

static void widen_ops(Widener *widener, Op *first, Value *active) {
    for (Op *op = first, *next; op->code != OP_YIELD; op = next) {
        next = op->next;
        if (op->code == OP_IF && is_dependent(widener->dependents, operand(op, 0)))
            flatten_branches(widener, op, active);
        else if (op->regions[0] && op->code != OP_SCAN)
            widen_control(widener, op, active);
        else if (opcode_has(op->code, WRITES_MEMORY))
            widen_write(widener, op, active);
        else if (op->code == OP_ASSERT)
            widen_assert(widener, op, active);
        else if (is_dependent(widener->dependents, result_of(op)))
            widen_value(widener, op);
    }
}

static void widen_region(Widener *widener, Region *region, Value *active) {
    widen_ops(widener, region->first, active);
}

/* In u64, where the distance between any two bounds fits. */
static Value *build_trips(Builder *builder, Value *start, Value *stop, int64_t step) {
    Value *low = step > 0 ? start : stop, *high = step > 0 ? stop : start;
    Value *distance =
        build_convert(builder, build_binary(builder, OP_SUBTRACT, high, low), TYPE_U64);
    Value *stride = build_constant(builder, TYPE_U64, step > 0 ? (Bits)step : -(Bits)step);
    Value *trips = build_binary(builder, OP_CEIL_DIVIDE, distance, stride);
    trips = build_binary(builder, OP_MINIMUM, trips, build_constant(builder, TYPE_U64, INT64_MAX));
    trips = build_convert(builder, trips, TYPE_I64);
    Value *runs = build_binary(builder, OP_LESS, low, high);
    return build_select(builder, runs, trips, build_integer(builder, 0));
}

/* A span has step 1, so with any other step the loop counts its trips instead. */
static void make_span(Widener *widener, Op *loop, int index) {
    Builder *builder = &widener->builder;
    Counter *counter = &loop->counters.items[index];
    Value **bounds = loop->operands.items + 2 * index, *start = bounds[0];
    int64_t step = counter->step;
    stand_before(&widener->builder, loop);
    if (step != 1) {
        bounds[1] = build_trips(builder, start, bounds[1], step);
        bounds[0] = build_integer(builder, 0);
    }
    counter->step = 1;
    counter->span = NEW(builder->context, Span);
    *counter->span = (Span){builder->function->span_count++, counter->name ? counter->name : "_", 0,
                            loop, index};
    widener->axis = (Axis){.span = counter->span};
    stand_before(&widener->builder, loop->regions[0]->first);
    Value *indexes =
        build_binary(builder, OP_ADD, build_iota(builder, widener->axis), widener->counter);
    if (step != 1) {
        indexes = build_binary(builder, OP_MULTIPLY, indexes, build_integer(builder, step));
        indexes = build_binary(builder, OP_ADD, indexes, start);
    }
    widener->indexes = indexes;
    mark(widener->dependents, indexes);
}

void widen_loop(Function *function, Dependents *dependents, Values *kept) {
    Region *body = dependents->loop->regions[0];
    Widener widener = {.builder = {.context = dependents->context, .function = function},
                       .dependents = dependents,
                       .counter = body->arguments.items[dependents->counter]};
    Op *first = body->first;
    make_span(&widener, dependents->loop, dependents->counter);
    widen_ops(&widener, first, NULL);
    stand_before(&widener.builder, body->last);
    for (int i = 0; kept && i < kept->count; i++) {
        Shape shape = wide_shape(&widener, kept->items[i]);
        kept->items[i] = spread(&widener, kept->items[i], &shape);
    }
}
