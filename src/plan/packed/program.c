/* The form that a program must have for the packed mapping, given which span has its columns. */
#include "plan/packed/planner.h"

enum { MOST_CARRIED = 4, MOST_LOOPS = 4, SHORT_PRODUCT = 64 };

/* Whether the entry can count its rounds. One that may run without end must look for interrupts,
 * which these do not; a tensor's extent bounds the others. */
static bool has_plain_bounds(const Plan *plan, const Op *loop) {
    Counter counter = loop->counters.items[0];
    for (int i = 0; i < 2; i++) {
        const Value *bound = operand(loop, i);
        Interval range = range_of(plan->analysis, bound);
        if (region_within(home_region(bound), loop->parent) ||
            (!counter.span && !defined_by(bound, OP_DIMENSION) && !defined_by(bound, OP_EXTENT) &&
             !fits_type(range, TYPE_I32)))
            return false;
    }
    return true;
}

static bool only_accumulates(const Op *loop) {
    Bits go_on;
    int64_t step = loop->counters.items[0].step;
    if (!loop->results.count || loop->results.count > MOST_CARRIED || step < 1 ||
        step > SMALL_LIMIT || !is_constant(operand(loop->regions[0]->last, 0), &go_on) || !go_on)
        return false;
    for (int i = 0; i < loop->results.count; i++) {
        const Value *result = loop->results.items[i];
        if (is_scalar(result) || (result->type != TYPE_F32 && result->type != TYPE_I32))
            return false;
    }
    EACH_OP(op, loop->regions[0])
        if (op->code == OP_ASSERT
                ? op->parent != loop->regions[0]
                : opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) || op->code == OP_WHILE)
            return false;
    return true;
}

/* A shape's two axes, if it has no more but for those of length 1. */
static bool find_roles(const Shape *shape, const Span *columns, int *row, int *column) {
    *row = *column = NO_AXIS;
    for (int a = 0; a < shape->rank; a++) {
        int *role = shape->axes[a].span == columns ? column : row;
        if (is_unit_axis(shape->axes[a]))
            continue;
        if (*role != NO_AXIS)
            return false;
        *role = a;
    }
    return true;
}

/* That of a result which has the axes of all the others, as a product has those of a row's sum of
 * squares. NULL unless those are the columns' and at most one other. */
static const Shape *widest_result(const Op *loop, const Span *columns) {
    const Shape *widest = NULL;
    const Axis *rows = NULL;
    for (int i = 0, row, column; i < loop->results.count; i++) {
        const Shape *shape = &loop->results.items[i]->shape;
        if (!find_roles(shape, columns, &row, &column) ||
            (row != NO_AXIS && rows && !same_axis(*rows, shape->axes[row])))
            return NULL;
        widest = row != NO_AXIS && !rows ? NULL : widest;
        rows = row != NO_AXIS ? &shape->axes[row] : rows;
        widest = !widest && column != NO_AXIS && (row != NO_AXIS || !rows) ? shape : widest;
    }
    return widest;
}

static bool takes_loop(const Survey *survey, const Op *op) {
    PackedProgram *program = survey->program;
    if (program->loops.count == MOST_LOOPS)
        return note_obstacle(survey, "it has more than four loops");
    if (!only_accumulates(op))
        return note_obstacle(
            survey, "a loop does more than count up and carry up to four tiles of f32 or i32");
    const Shape *shape = widest_result(op, program->column_span);
    int row = NO_AXIS, column = NO_AXIS;
    bool fits = shape && find_roles(shape, program->column_span, &row, &column);
    Axis rows = !fits || row == NO_AXIS ? (Axis){.length = 1} : shape->axes[row];
    if (!fits || (rows.span ? rows.span->loop != program->op : rows.length < 1) ||
        (program->loops.count && !same_axis(rows, program->row_axis)))
        return note_obstacle(
            survey,
            "its sums do not all have a span for the weights' rows, and at most one other axis");
    program->row_axis = rows;
    const PackedLoop *loop = plan_round(survey, (Decoding){op, shape, row, .column_axis = column});
    if (!loop)
        return false;
    PUSH(survey->plan->context, program->loops, loop);
    /* This comes last, as a loop that had another obstacle may have been split since. */
    return has_plain_bounds(survey->plan, op) ||
           note_obstacle(survey, "a loop's bounds differ between programs");
}

/* Whether each element of a value goes into the same element of one store, and nowhere else. */
static bool only_feeds(const Plan *plan, const Value *value, const Op *store, int depth) {
    const Uses *uses = uses_of(plan->analysis, value);
    for (int i = 0; i < uses->count; i++) {
        Use use = uses->items[i];
        const Value *next = opcode_has(use.op->code, ELEMENTWISE) ? result_of(use.op)
                            : use.op->code == OP_FOR && use.index >= 2
                                ? use.op->results.items[use.index - 2]
                                : NULL;
        if ((use.op != store || use.index) && !(next && depth && use.op->parent == store->parent &&
                                                only_feeds(plan, next, store, depth - 1)))
            return false;
    }
    return true;
}

/* Tiles are loaded where they are used, and the activations perhaps before any program runs. So
 * nothing that the program loads may be written, but for what a thread stores back itself. */
static bool loads_are_steady(const Plan *plan, const Op *write) {
    enum { DEPTH = 8 };
    EACH_OP(op, write->parent) {
        if (!is_access(op) || op == write ||
            tensor_overlap(plan->analysis, op->tensor, write->tensor) == OVERLAP_NONE ||
            (op->code != OP_LOAD && write->code != OP_LOAD))
            continue;
        if (op->parent != write->parent || is_scalar(result_of(op)) ||
            !same_elements(plan->analysis, op, write) || !one_to_one(plan->analysis, write) ||
            !only_feeds(plan, result_of(op), write, DEPTH))
            return false;
    }
    return true;
}

/* Whether it has so few terms that one thread can add them, as that of a low-rank adapter has. */
static bool is_short_product(const Op *op) {
    if (op->code != OP_MMA || is_scalar(result_of(op)))
        return false;
    const Shape *terms = &operand(op, 0)->shape;
    Axis depth = terms->axes[terms->rank - 1];
    return terms->rank == result_of(op)->shape.rank + 1 && !depth.span &&
           depth.length <= SHORT_PRODUCT;
}

static bool takes_op(const Survey *survey, const Op *op) {
    if (op->code == OP_FOR)
        return takes_loop(survey, op);
    if (opcode_has(op->code, WRITES_MEMORY))
        return (known_elements(accessed_shape(op)) <= WARP_THREADS &&
                (!op->results.count || !uses_of(survey->plan->analysis, result_of(op))->count) &&
                loads_are_steady(survey->plan, op)) ||
               note_obstacle(survey, "it may load what it stores, or stores more than its sums");
    if (op->code == OP_YIELD || op->code == OP_ASSERT || is_short_product(op))
        return true;
    return (!op->regions[0] && op->results.count == 1 &&
            (can_be_lazy(op) || (is_scalar(result_of(op)) && !has_tile(&op->operands)))) ||
           note_obstacle(survey, format_string(survey->plan->context,
                                               "line %d, outside the loops, is not elementwise",
                                               op->position.line));
}

static void note_dependence(const Survey *survey, const Op *op) {
    bool results = op->code == OP_FOR || op->code == OP_MMA;
    bool columns = op->code == OP_LENGTH && op->span == survey->program->column_span;
    for (int i = 0; i < op->operands.count; i++) {
        results |= survey->follows_results[operand(op, i)->id];
        columns |= survey->follows_columns[operand(op, i)->id];
    }
    for (int i = 0; i < op->results.count; i++) {
        survey->follows_results[op->results.items[i]->id] = results;
        survey->follows_columns[op->results.items[i]->id] = columns;
    }
}

bool try_columns(const Plan *plan, PackedProgram *program) {
    int counter = program->column_span->counter;
    const Region *body = program->op->regions[0];
    int values = plan->function->value_count;
    Survey survey = {plan, program, NEW_ARRAY(plan->context, bool, values),
                     NEW_ARRAY(plan->context, bool, values)};
    survey.follows_columns[body->arguments.items[counter]->id] = true;
    EACH_OP(op, body)
        note_dependence(&survey, op);
    for (const Op *op = body->first; op; op = op->next)
        if (!takes_op(&survey, op))
            return false;
    for (int i = 0; i < program->op->counters.count; i++) {
        const Span *span = program->op->counters.items[i].span;
        if (span && i != counter && span != program->row_axis.span)
            return note_obstacle(&survey, "it has a span that its sums lack");
    }
    return true;
}
