/* Reductions. With vectors along a kept axis each lane folds its own elements in order; along a
 * reduced axis several vectors accumulate side by side, and are joined at the end. */
#include "lower/worker/worker.h"

#include "base/integer.h"
#include "ir/scalar.h"
#include "lower/summation.h"

/* A running result; for an arg_reduce, the winner's rank and place. */
typedef struct {
    Node *value, *place;
} Partial;

typedef struct {
    const Op *op;
    const Step *step;
    const Shape *shape;
    bool across;  /* the vectors run along a reduced axis */
    bool negated; /* a maximum is taken as the minimum of the negatives */
    bool narrow;  /* a sum of i64 is proved to stay within i32 */
    Opcode combiner;
    Partial variables[MOST_PARTIALS];
    Point outputs[MOST_PARTIALS];
    int count;
    LongSums long_sums;
    const Interior *interior; /* or NULL */
} Reduction;

static bool wants_place(const Reduction *reduction) {
    return reduction->op->code == OP_ARG_REDUCE;
}

/* An integer that compares as the element competes: NaN beats all, and the zeros are equal. */
static Node *rank_of(Worker *worker, const Reduction *reduction, Node *element) {
    Writer *writer = worker->writer;
    if (!wants_place(reduction) || !is_float(element->kind.element))
        return element;
    Node *ordinal = put_ordinal(writer, put_with(writer, LOOP_ADD, element, 0));
    ElementType type = ordinal->kind.element;
    Bits best = reduction->combiner == OP_MAXIMUM ? element_highest(type) : element_lowest(type);
    return put_select(writer, put_binary(writer, LOOP_EQUAL, element, element), ordinal,
                      put_constant(writer, ordinal->kind, best));
}

static Node *identity(Worker *worker, const Reduction *reduction, int lanes) {
    ElementType type = reduction->narrow ? TYPE_I32 : operand(reduction->op, 0)->type;
    return rank_of(worker, reduction,
                   put_constant(worker->writer, vector_kind(type, lanes),
                                combiner_identity(reduction->combiner, type)));
}

/* With `in_order`, b's elements all come after a's. */
static Partial join(Worker *worker, const Reduction *reduction, Partial a, Partial b,
                    bool in_order) {
    Lowering *lowering = worker->lowering;
    Writer *writer = worker->writer;
    Opcode combiner = reduction->combiner;
    if (!wants_place(reduction))
        return (Partial){lower_binary(lowering, combiner, a.value, b.value), NULL};
    Node *wins = lower_displaces(lowering, combiner, b.value, a.value);
    if (!in_order) {
        Node *ties = put_not(writer, lower_displaces(lowering, combiner, a.value, b.value));
        Node *earlier = put_binary(writer, LOOP_LESS, b.place, a.place);
        wins = put_binary(writer, LOOP_OR, wins, put_binary(writer, LOOP_AND, ties, earlier));
    }
    return (Partial){put_select(writer, wins, b.value, a.value),
                     put_select(writer, wins, b.place, a.place)};
}

static Node *place_of(Worker *worker, const Reduction *reduction, const Point *point) {
    Lowering *lowering = worker->lowering;
    Lanes place = uniform(put_i64(worker->writer, 0));
    for (int a = 0; a < reduction->shape->rank; a++) {
        if (!(reduction->op->reduced >> a & 1))
            continue;
        Lanes length = uniform(axis_length(lowering, reduction->shape->axes[a]));
        place = combine_lanes(lowering, LOOP_MULTIPLY, place, length, point->lanes);
        place = combine_lanes(lowering, LOOP_ADD, place, point->at[a], point->lanes);
    }
    return spread(lowering, convert_lanes(lowering, place, TYPE_I32), point->lanes);
}

static Partial get(Worker *worker, Partial variables) {
    return (Partial){put_get(worker->writer, variables.value),
                     variables.place ? put_get(worker->writer, variables.place) : NULL};
}

static void absorb(Worker *worker, Reduction *reduction, int index, const Point *point) {
    Lowering *lowering = worker->lowering;
    Writer *writer = worker->writer;
    const Value *filled = reduction->step->fills, *value = operand(reduction->op, 0);
    if (filled) {
        Lanes element = compute_element(lowering, filled, point);
        write_value(worker, filled, point, spread(lowering, element, point->lanes));
        remember_element(lowering, filled, point, element);
    }
    Partial variables = reduction->variables[index], sum = get(worker, variables);
    Partial next = {spread(lowering, lower_element(lowering, value, point), point->lanes),
                    wants_place(reduction) ? place_of(worker, reduction, point) : NULL};
    next.value = rank_of(worker, reduction, next.value);
    if (reduction->narrow)
        next.value = put_convert(writer, next.value, TYPE_I32);
    if (reduction->negated)
        next.value = put_unary(writer, LOOP_NEGATE, next.value);
    /* A product that is seen elsewhere too keeps its rounding. */
    bool plain_product = reduction->combiner == OP_ADD && defined_by(value, OP_MULTIPLY) &&
                         uses_of(lowering->plan->analysis, value)->count == 1;
    Partial joined = {
        plain_product ? lower_fused(lowering, OP_ADD, (Node *[]){sum.value, next.value}, 2) : NULL,
        NULL};
    if (!joined.value)
        joined = join(worker, reduction, sum, next,
                      !reduction->across || __builtin_popcount(reduction->op->reduced) == 1);
    Node *mask = reduction->across ? point->mask : NULL;
    put_set(writer, variables.value,
            mask ? put_select(writer, mask, joined.value, sum.value) : joined.value);
    if (variables.place)
        put_set(writer, variables.place,
                mask ? put_select(writer, mask, joined.place, sum.place) : joined.place);
}

static void absorb_each(Worker *worker, Reduction *reduction, const Point *points, int count) {
    int starts[MOST_PARTIALS];
    for (int i = 0; i < count; i++) {
        starts[i] = worker->writer->block->nodes.count;
        absorb(worker, reduction, i, &points[i]);
    }
    interleave(worker->writer, starts, count);
}

/* Takes in one row of a strip of outputs; a single test spares all its vectors their checks. */
static void absorb_row(Worker *worker, Reduction *reduction, const Point *row) {
    Writer *writer = worker->writer;
    Point points[MOST_PARTIALS] = {0};
    for (int i = 0; i < reduction->count; i++) {
        points[i] = reduction->outputs[i];
        for (int a = 0; a < reduction->shape->rank; a++)
            if (reduction->op->reduced >> a & 1)
                points[i].at[a] = row->at[a];
    }
    if (reduction->interior) {
        Point first = points[0];
        first.lanes = 1;
        first.mask = NULL;
        first.at[reduction->step->nest.axis].step = 0;
        Node *length = put_i64(writer, (int64_t)reduction->count * points[0].lanes);
        begin_if(writer, is_wholly_interior(worker, reduction->interior, &first, length));
        enter_interior(worker, reduction->interior, points, reduction->count);
        absorb_each(worker, reduction, points, reduction->count);
        worker->lowering->vouched = (Table){0};
        begin_else(writer);
    }
    absorb_each(worker, reduction, points, reduction->count);
    if (reduction->interior)
        end_block(writer);
}

static void absorb_points(Worker *worker, const Point *points, int count, void *data) {
    Reduction *reduction = data;
    if (reduction->across)
        absorb_each(worker, reduction, points, count);
    else
        absorb_row(worker, reduction, &points[0]);
    step_long_sums(worker->writer, &reduction->long_sums);
}

static Partial half_of(Worker *worker, Partial whole, int half) {
    int lanes = whole.value->kind.lanes / 2, picks[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++)
        picks[lane] = half * lanes + lane;
    return (Partial){
        put_shuffle(worker->writer, whole.value, whole.value, lanes, picks),
        whole.place ? put_shuffle(worker->writer, whole.place, whole.place, lanes, picks) : NULL};
}

static Partial join_lanes(Worker *worker, const Reduction *reduction, Partial all) {
    while (all.value->kind.lanes > 1)
        all = join(worker, reduction, half_of(worker, all, 0), half_of(worker, all, 1), false);
    return all;
}

static Partial join_all(Worker *worker, const Reduction *reduction) {
    Partial partials[MOST_PARTIALS] = {0};
    REQUIRE(worker->writer->context, reduction->count > 0);
    for (int i = 0; i < reduction->count; i++)
        partials[i] = get(worker, reduction->variables[i]);
    for (int gap = 1; gap < reduction->count; gap *= 2)
        for (int i = 0; i + gap < reduction->count; i += 2 * gap)
            partials[i] = join(worker, reduction, partials[i], partials[i + gap], false);
    return join_lanes(worker, reduction, partials[0]);
}

static void write_result(Worker *worker, const Reduction *reduction, const Point *output,
                         Partial result) {
    Point point = *output;
    if (reduction->negated)
        result.value = put_unary(worker->writer, LOOP_NEGATE, result.value);
    for (int a = 0, kept = 0; a < reduction->shape->rank; a++)
        if (!(reduction->op->reduced >> a & 1))
            point.at[kept++] = output->at[a];
    write_value(worker, result_of(reduction->op), &point,
                put_convert(worker->writer, result.place ? result.place : result.value,
                            result_of(reduction->op)->type));
}

/* How often each variable takes in an element, at most. */
static int64_t count_steps(Worker *worker, const Reduction *reduction, int lanes) {
    Nest nest = reduction->step->nest;
    int64_t steps = 1;
    for (int a = 0; a < reduction->shape->rank; a++) {
        int64_t length = axis_limit(worker->lowering->plan, reduction->shape->axes[a]);
        if (reduction->op->reduced >> a & 1)
            steps = saturating_product(
                steps, a == nest.axis ? divide_up(length, (int64_t)lanes * nest.width) : length);
    }
    return steps;
}

static Node *beats(Writer *writer, Opcode combiner, Node *a, Node *b) {
    return combiner == OP_MAXIMUM ? put_binary(writer, LOOP_LESS, b, a)
                                  : put_binary(writer, LOOP_LESS, a, b);
}

static Node *fold_nodes(Writer *writer, Node **nodes, int count, Opcode combiner) {
    if (count == 1)
        return nodes[0];
    Node *a = fold_nodes(writer, nodes, count / 2, combiner);
    Node *b = fold_nodes(writer, nodes + count / 2, count - count / 2, combiner);
    if (combiner == OP_ADD)
        return put_binary(writer, LOOP_ADD, a, b);
    return put_select(writer, beats(writer, combiner, a, b), a, b);
}

/* The stretch, among a row's whole steps, that holds their winner: one step, or all of them if
 * there may be a NaN. That takes plain comparisons, and one place for a whole step. */
static Stretch scout(Worker *worker, Reduction *reduction, const Point *row, Node *end, int lanes) {
    Lowering *lowering = worker->lowering;
    Writer *writer = worker->writer;
    Nest nest = reduction->step->nest;
    const Value *value = operand(reduction->op, 0);
    Kind kind = vector_kind(value->type, lanes);
    Node *zero = put_i64(writer, 0), *size = put_i64(writer, (int64_t)lanes * nest.width);
    Node *best = put_variable(
        writer, put_constant(writer, kind, combiner_identity(reduction->combiner, value->type)));
    Node *place = put_variable(writer, put_constant(writer, vector_kind(TYPE_I32, lanes), 0));
    Node *here = put_variable(writer, put_get(writer, place));
    Node *sum = put_variable(writer, put_constant(writer, kind, 0)), *elements[MOST_PARTIALS] = {0};
    Run run = {begin_for(writer, zero, end, size), (int64_t)lanes * nest.width, NULL};
    for (int i = 0; i < nest.width; i++) {
        Point point = vector_point(worker, row, nest.axis, run, (int64_t)i * lanes, lanes);
        elements[i] = spread(lowering, lower_element(lowering, value, &point), lanes);
    }
    Node *top = fold_nodes(writer, elements, nest.width, reduction->combiner);
    Node *before = put_get(writer, best), *wins = beats(writer, reduction->combiner, top, before);
    put_set(writer, best, put_select(writer, wins, top, before));
    put_set(writer, place, put_select(writer, wins, put_get(writer, here), put_get(writer, place)));
    put_set(writer, here, put_with(writer, LOOP_ADD, put_get(writer, here), run.size));
    if (is_float(value->type))
        put_set(writer, sum,
                put_binary(writer, LOOP_ADD, put_get(writer, sum),
                           fold_nodes(writer, elements, nest.width, OP_ADD)));
    end_block(writer);
    Partial all = {rank_of(worker, reduction, put_get(writer, best)), put_get(writer, place)};
    Node *start = put_convert(writer, join_lanes(worker, reduction, all).place, TYPE_I64);
    Node *total = put_get(writer, sum);
    Node *unordered = put_unary(writer, LOOP_ANY, put_binary(writer, LOOP_NOT_EQUAL, total, total));
    return (Stretch){
        put_select(writer, unordered, zero, start),
        put_select(writer, unordered, end, put_binary(writer, LOOP_MINIMUM, size, end))};
}

/* Only the scout's stretch, and what is left after the whole steps, compete exactly. */
static void absorb_scouted(Worker *worker, Reduction *reduction, const Point *row, int lanes) {
    Writer *writer = worker->writer;
    Nest nest = reduction->step->nest;
    Node *length = axis_length(worker->lowering, reduction->shape->axes[nest.axis]);
    Node *rest = put_with(writer, LOOP_REMAINDER, length, (int64_t)lanes * nest.width);
    Node *end = put_binary(writer, LOOP_SUBTRACT, length, rest);
    Stretch stretch = scout(worker, reduction, row, end, lanes);
    for (int last = 0; last < 2; last++) {
        Node *start = last ? end : stretch.start;
        Node *stop = last ? length : put_binary(writer, LOOP_ADD, start, stretch.count);
        Run run = {begin_for(writer, start, stop, put_i64(writer, lanes)), lanes,
                   last ? length : NULL};
        Point point = vector_point(worker, row, nest.axis, run, 0, lanes);
        absorb(worker, reduction, 0, &point);
        end_block(writer);
    }
}

static void reduce_outputs(Worker *worker, const Point *points, int count, void *data) {
    Reduction *reduction = data;
    Writer *writer = worker->writer;
    Nest nest = reduction->step->nest;
    int lanes = points[0].lanes;
    if (reduction->across)
        lanes = lanes_along(worker->program,
                            axis_limit(worker->lowering->plan, reduction->shape->axes[nest.axis]));
    reduction->count = nest.scouts ? 1 : reduction->across ? nest.width : count;
    Node *values[MOST_PARTIALS] = {0};
    for (int i = 0; i < reduction->count; i++) {
        Partial *variables = &reduction->variables[i];
        variables->value = values[i] = put_variable(writer, identity(worker, reduction, lanes));
        if (wants_place(reduction))
            variables->place =
                put_variable(writer, put_constant(writer, vector_kind(TYPE_I32, lanes), 0));
        reduction->outputs[i] = points[reduction->across ? 0 : i];
    }
    reduction->long_sums =
        begin_long_sums(worker->lowering, reduction->op, count_steps(worker, reduction, lanes),
                        values, reduction->count);
    if (nest.scouts)
        absorb_scouted(worker, reduction, &points[0], lanes);
    else
        for_points_inside_first(worker, reduction->shape, reduction->op->reduced, nest, &points[0],
                                reduction->across ? reduction->interior : NULL, absorb_points,
                                reduction);
    end_long_sums(writer, &reduction->long_sums);
    if (reduction->across)
        write_result(worker, reduction, &points[0], join_all(worker, reduction));
    for (int i = 0; !reduction->across && i < count; i++)
        write_result(worker, reduction, &points[i], get(worker, reduction->variables[i]));
}

static bool sum_fits_i32(const Plan *plan, const Op *op) {
    const Value *terms = operand(op, 0);
    if (op->code != OP_REDUCE || op->combiner != OP_ADD || terms->type != TYPE_I64)
        return false;
    int64_t count = 1;
    for (int a = 0; a < terms->shape.rank; a++)
        if (op->reduced >> a & 1)
            count = saturating_product(count, larger(axis_limit(plan, terms->shape.axes[a]), 1));
    Interval range = range_of(plan->analysis, terms);
    return range.low >= INT32_MIN / count && range.high <= INT32_MAX / count;
}

void lower_cpu_reduction(Worker *worker, const Op *op) {
    const Step *step = &worker->program->steps[op->id];
    Reduction reduction = {.op = op,
                           .step = step,
                           .shape = &operand(op, 0)->shape,
                           .across = op->reduced & axis_bit(step->nest.axis),
                           .narrow = sum_fits_i32(worker->lowering->plan, op)};
    /* x86 takes half the instructions for a minimum that orders NaN and the zeros. */
    reduction.negated = op->code == OP_REDUCE && op->combiner == OP_MAXIMUM &&
                        is_float(result_of(op)->type) && !worker->lowering->on_gpu &&
                        worker->lowering->plan->target->cpu.isa == ISA_X86_64;
    reduction.combiner = reduction.negated ? OP_MINIMUM : op->combiner;
    reduction.interior = find_interior(worker, step->nest, step->fills, operand(op, 0), NULL);
    Point origin = origin_point(worker);
    for_points(worker, reduction.shape, all_axes(reduction.shape) & ~op->reduced, step->nest,
               &origin, reduce_outputs, &reduction);
}
