/* Whether a loop may run on the element grid. Each thread runs the body for its own elements in the
 * order written, and threads run in no order at all. So the proof is that no tile needs another
 * thread's work, and that no place in memory is touched by two threads of a program if one writes.
 */
#include "base/text.h"

#include "plan/demand.h"
#include "plan/grid/grid.h"
#include "prep/rewrite.h"

#include <string.h>

typedef struct {
    const Plan *plan;
    const Op *loop;
    GridPlan *grid;
    LIST(const Op *) loads, stores;
    bool asserts;
    LIST(const Value *) changed; /* tiles whose Reading has yet to reach their operands */
} Proof;

const Value *grid_owner(const Value *value) {
    if (!is_sequential_loop(value->op))
        return value;
    return value->op->regions[0]->arguments.items[value->index + first_carried_argument(value->op)];
}

static const char *at_line(const Proof *proof, const char *what, const Op *op) {
    return format_string(proof->plan->context, "%s (line %d)", what, op->position.line);
}

static const char *at_lines(const Proof *proof, const char *what, const Op *a, const Op *b) {
    if (a->position.line == b->position.line)
        return at_line(proof, what, a);
    return format_string(proof->plan->context, "%s (lines %d and %d)", what, a->position.line,
                         b->position.line);
}

static const char *joint_work(Opcode code) {
    return code == OP_MMA                               ? "it has a contraction"
           : code == OP_REDUCE || code == OP_ARG_REDUCE ? "it has a reduction"
           : code == OP_SCAN                            ? "it has a scan"
           : code == OP_SORT || code == OP_ARG_SORT     ? "it has a sort"
           : code == OP_ATOMIC                          ? "it has an atomic"
           : code == OP_PUT                             ? "it assigns to part of a tile"
                                                        : NULL;
}

static const char *gather_accesses(Proof *proof) {
    EACH_OP(op, proof->loop->regions[0]) {
        if (joint_work(op->code) && !is_short_selection(op))
            return at_line(proof, joint_work(op->code), op);
        proof->asserts |= op->code == OP_ASSERT;
        if (op->code == OP_LOAD)
            PUSH(proof->plan->context, proof->loads, op);
        if (op->code == OP_STORE)
            PUSH(proof->plan->context, proof->stores, op);
    }
    return NULL;
}

static const char *find_network(const Proof *proof) {
    const Plan *plan = proof->plan;
    LIST(const Op *) ops = {0};
    EACH_OP(op, proof->loop->regions[0])
        PUSH(plan->context, ops, op);
    Reads *reads = NEW_ARRAY(plan->context, Reads, plan->function->value_count);
    for (int i = ops.count - 1; i >= 0; i--) {
        const Op *op = ops.items[i];
        if (can_be_lazy(op) && multiplies_code(op, &reads[result_of(op)->id]))
            return at_line(proof, "each element would compute many others again", op);
        pass_demand(plan, reads, op, can_be_lazy(op));
    }
    return NULL;
}

static const char *find_shape(Proof *proof) {
    if (proof->stores.count == 0)
        return "it stores nothing";
    const Op *first = proof->stores.items[0];
    const Shape *shape = accessed_shape(first);
    for (int i = 1; i < proof->stores.count; i++)
        if (!same_shape(shape, accessed_shape(proof->stores.items[i])))
            return at_lines(proof, "it stores over different axes", first, proof->stores.items[i]);
    for (int axis = 0; axis < shape->rank; axis++) {
        const Span *span = shape->axes[axis].span;
        /* A grid without threads would skip the asserts. */
        if (proof->asserts && !span && shape->axes[axis].length == 0)
            return "it stores nothing";
        if (span && region_within(span->loop->parent, proof->loop->regions[0]))
            return at_line(proof, "it stores along the axis of an inner loop", first);
    }
    proof->grid->shape = *shape;
    return NULL;
}

/* Readings. */

static Reading anywhere(void) {
    Reading reading = {0};
    memset(reading.axes, ANYWHERE, sizeof reading.axes);
    return reading;
}

static Reading own_place(const Shape *shape) {
    Reading reading = {0};
    for (int axis = 0; axis < shape->rank; axis++)
        reading.axes[axis] = (int8_t)(is_unit_axis(shape->axes[axis]) ? AT_ZERO : axis);
    return reading;
}

static void note_reading(Proof *proof, const Value *value, Reading more) {
    if (is_scalar(value))
        return;
    value = grid_owner(value);
    Reading *reading = &proof->grid->readings[value->id];
    bool changed = !reading->read;
    reading->held = true;
    for (int axis = 0; axis < value->shape.rank; axis++) {
        int8_t at = more.axes[axis];
        if (is_unit_axis(value->shape.axes[axis]))
            at = AT_ZERO;
        else if (reading->read && reading->axes[axis] != at)
            at = ANYWHERE;
        changed |= reading->axes[axis] != at;
        reading->axes[axis] = at;
        reading->held &= at != ANYWHERE;
    }
    reading->read = true;
    if (changed)
        PUSH(proof->plan->context, proof->changed, value);
}

static Reading through_view(const Op *op, Reading result) {
    Reading reading = anywhere();
    for (int axis = 0; axis < operand(op, 0)->shape.rank; axis++)
        if (op->axes[axis] >= 0)
            reading.axes[axis] = result.axes[op->axes[axis]];
    return reading;
}

/* Only the spans are sure to keep their coordinates. */
static Reading through_reshape(const Op *op, Reading result) {
    const Shape *from = &operand(op, 0)->shape, *to = &result_of(op)->shape;
    Reading reading = anywhere();
    for (int axis = 0, next = 0; axis < from->rank; axis++) {
        if (!from->axes[axis].span)
            continue;
        while (!to->axes[next].span)
            next++;
        reading.axes[axis] = result.axes[next++];
    }
    return reading;
}

/* An axis that is taken whole keeps its coordinate. */
static Reading through_take(const Op *op, Reading result) {
    const Shape *from = &operand(op, 0)->shape;
    Reading reading = anywhere();
    for (int axis = 0; axis < from->rank; axis++) {
        int along = whole_axis_of(index_operand(op, axis), from->axes[axis]);
        if (along >= 0)
            reading.axes[axis] = result.axes[along];
    }
    return reading;
}

static void read_operands(Proof *proof, const Op *op, Reading reading) {
    if (op->code == OP_VIEW)
        reading = through_view(op, reading);
    else if (op->code == OP_RESHAPE)
        reading = through_reshape(op, reading);
    else if (op->code == OP_CONCATENATE)
        reading.axes[op->index] = ANYWHERE;
    for (int i = 0; i < op->operands.count; i++)
        note_reading(proof, operand(op, i),
                     op->code == OP_TAKE && i == 0 ? through_take(op, reading) : reading);
}

static void pass_reading_on(Proof *proof, const Value *value) {
    Reading reading = proof->grid->readings[value->id];
    if (!value->op) {
        const Op *loop = value->region->owner;
        int carried = value->index - first_carried_argument(loop);
        note_reading(proof, operand(loop, carried + first_carried_operand(loop)), reading);
        note_reading(proof, operand(value->region->last, carried + 1), reading);
    } else if (value->op->code == OP_IF) {
        for (int i = 0; i < 2; i++)
            note_reading(proof, operand(value->op->regions[i]->last, value->index), reading);
    } else {
        read_operands(proof, value->op, reading);
    }
}

static bool makes_scalar_of_tile(const Op *op) {
    bool shapes = op->code == OP_TAKE || op->code == OP_VIEW || op->code == OP_RESHAPE;
    return shapes && is_scalar(result_of(op));
}

static const char *find_readings(Proof *proof) {
    const Plan *plan = proof->plan;
    proof->grid->readings = NEW_ARRAY(plan->context, Reading, plan->function->value_count);
    EACH_OP(op, proof->loop->regions[0]) {
        if (op->code == OP_STORE)
            read_operands(proof, op, own_place(&proof->grid->shape));
        else if (makes_scalar_of_tile(op))
            note_reading(proof, operand(op, 0), anywhere());
    }
    while (proof->changed.count > 0) {
        const Value *value = proof->changed.items[--proof->changed.count];
        const Op *merge = value->op ? value->op : value->region->owner;
        if ((!value->op || merge->code == OP_IF) && !proof->grid->readings[value->id].held)
            return at_line(
                proof, "a tile that a loop or a branch changes is read at other elements", merge);
        pass_reading_on(proof, value);
    }
    return NULL;
}

/* Memory. */

static bool runs_once(const Proof *proof, const Region *region) {
    const Region *body = proof->loop->regions[0];
    return !region_within(region, body) || !repeating_loop(body, region->last);
}

/* Whether an index tells the element's coordinate on an axis of the grid, in every iteration. */
static bool reveals_coordinate(const Proof *proof, const Value *index, int axis) {
    Analysis *analysis = proof->plan->analysis;
    int64_t slope;
    return !is_scalar(index) && runs_once(proof, home_region(index)) &&
           varying_axes(analysis, index) == 1U << axis &&
           slope_along(analysis, index, axis, &slope) && slope != 0 && slope > INT32_MIN &&
           slope < INT32_MAX;
}

static bool share_coordinates(const Proof *proof, const Op *a, const Op *b) {
    const Shape *shape = &proof->grid->shape;
    for (int axis = 0; axis < shape->rank; axis++) {
        bool revealed = is_unit_axis(shape->axes[axis]);
        for (int i = 0; i < a->tensor->rank && !revealed; i++) {
            const Value *index = index_operand(a, i);
            revealed = index == index_operand(b, i) && reveals_coordinate(proof, index, axis);
        }
        if (!revealed)
            return false;
    }
    return true;
}

/* Whether, of two accesses over the grid's shape, only one thread's can meet at any place. */
static bool meet_in_one_thread(const Proof *proof, const Op *access, const Op *store) {
    Analysis *analysis = proof->plan->analysis;
    if (access->tensor != store->tensor &&
        tensor_overlap(analysis, access->tensor, store->tensor) != OVERLAP_IDENTICAL)
        return false;
    /* Indexes that equal those of an access outside all loops are the same in every iteration. */
    if ((runs_once(proof, access->parent) || runs_once(proof, store->parent)) &&
        (access == store || same_elements(analysis, access, store)))
        return one_to_one(analysis, store);
    return share_coordinates(proof, access, store);
}

static bool read_at_own_place(const Proof *proof, const Op *load) {
    const Shape *shape = &proof->grid->shape;
    Reading own = own_place(shape);
    return same_shape(shape, accessed_shape(load)) &&
           memcmp(proof->grid->readings[result_of(load)->id].axes, own.axes, (size_t)shape->rank) ==
               0;
}

static const char *check_stores(const Proof *proof) {
    for (int i = 0; i < proof->stores.count; i++) {
        const Op *store = proof->stores.items[i];
        for (int j = i; j >= 0; j--) {
            const Op *earlier = proof->stores.items[j];
            if ((j == i || !disjoint_accesses(proof->plan->analysis, earlier, store)) &&
                !meet_in_one_thread(proof, earlier, store))
                return at_lines(proof, "an output index is not proved one-to-one", earlier, store);
        }
    }
    return NULL;
}

static const char *check_loads(const Proof *proof) {
    for (int i = 0; i < proof->loads.count; i++) {
        const Op *load = proof->loads.items[i];
        const Value *value = result_of(load);
        if (!is_scalar(value) && !proof->grid->readings[value->id].read)
            continue;
        for (int j = 0; j < proof->stores.count; j++) {
            const Op *store = proof->stores.items[j];
            if (!disjoint_accesses(proof->plan->analysis, load, store) &&
                !(read_at_own_place(proof, load) && meet_in_one_thread(proof, load, store)))
                return at_lines(proof, "a store may overwrite a load at another element", load,
                                store);
        }
    }
    return NULL;
}

const char *grid_obstacle(const Plan *plan, const Op *loop, GridPlan *grid) {
    Proof proof = {.plan = plan, .loop = loop, .grid = grid};
    const char *obstacle = gather_accesses(&proof);
    obstacle = obstacle ? obstacle : find_shape(&proof);
    obstacle = obstacle ? obstacle : find_network(&proof);
    obstacle = obstacle ? obstacle : check_stores(&proof);
    obstacle = obstacle ? obstacle : find_readings(&proof);
    return obstacle ? obstacle : check_loads(&proof);
}
