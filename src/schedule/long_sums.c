/* Keeps long f32 sums accurate, by taking them in runs as ir/summation.h describes. The loop goes
 * on adding as it did, but to a partial sum, which each iteration ends by flushing into a total.
 * Where that would be much of an iteration's work, the loop is first cut into runs by an outer one.
 *
 * Matrix products have a rewrite of their own, so that a long sum beside one does not slow it. */
#include "ir/summation.h"
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "prep/running_sums.h"
#include "prep/stored_sums.h"
#include "schedule/rewrites.h"

#include <math.h>

enum {
    /* What a tile of open size is taken for: few plans make one shorter. A tile of wide rows may be
     * short, and guarding a plain sum for that costs little. */
    OPEN_TILE = 16,
    SHORT_OPEN_TILE = 4,
    /* The error of an online softmax's sum is mostly that of its exponentials, until it is this
     * many times longer than a plain sum may be. */
    DECAY_ALLOWANCE = 8,
    MOST_SCALES = 6,
};

typedef struct {
    RunningSum running;
    Updates updates; /* if it is kept in a tensor; then `running` has only its steps */
    Summation summation;
    const Formula *terms_each; /* in one iteration */
    const Formula *terms;
} Sum;
typedef LIST(Sum) Sums;

static const Formula *longest_axis_read(const Scheduler *scheduler, const Op *loop) {
    Context *context = scheduler->builder.context;
    const Formula *longest = formula_number(context, 0);
    EACH_OP(op, loop->regions[0]) {
        for (int axis = 0; op->code == OP_LOAD && axis < op->tensor->rank; axis++)
            longest = formula_of(context, FORMULA_MAXIMUM, longest,
                                 extent_formula(&scheduler->most, op->tensor, axis));
    }
    return longest;
}

/* Tiles between bounds that are data, as of one group of rows, add only zeros outside a tensor. */
static const Formula *most_trips(const Scheduler *scheduler, const Op *loop, int64_t open_size) {
    Context *context = scheduler->builder.context;
    const Span *span = loop->code == OP_FOR ? loop->counters.items[0].span : NULL;
    const Formula *count = span ? count_formula(&scheduler->most, loop, 0) : NULL;
    if (!count || count->kind != FORMULA_NUMBER || count->number != INT32_MAX)
        return trips_formula(&scheduler->most, loop, open_size);
    return formula_with(context, FORMULA_DIVIDE_UP, longest_axis_read(scheduler, loop),
                        (double)(span->size ? span->size : open_size));
}

/* The product of matrices that a step adds, as it is or scaled; or NULL. */
static const Op *product_in(const Op *op, int depth) {
    if (!op || is_matrix_product(op))
        return op;
    bool scales = op->code == OP_MULTIPLY || op->code == OP_CONVERT;
    const Op *found = NULL;
    for (int i = 0; !found && (depth ? scales : op->code == OP_ADD) && depth < MOST_SCALES &&
                    i < op->operands.count;
         i++)
        if (operand(op, i)->op && operand(op, i)->op->parent == op->parent)
            found = product_in(operand(op, i)->op, depth + 1);
    return found;
}

/* Any other step sums its own terms first, and so adds one. */
static double terms_of_step(const Op *step) {
    if (!is_matrix_product(step))
        return 1;
    Axis k = operand(step, 0)->shape.axes[result_of(step)->shape.rank];
    return (double)(!k.span ? k.length : k.span->size ? k.span->size : OPEN_TILE);
}

static bool multiplies_narrow_floats(const Op *loop) {
    EACH_OP(op, loop->regions[0]) {
        if (is_matrix_product(op) && is_narrow_float(operand(op, 0)->type))
            return true;
    }
    return false;
}

static bool measure_sum(const Scheduler *scheduler, const Op *loop, bool products, Sum *sum) {
    Context *context = scheduler->builder.context;
    REQUIRE(context, sum->running.steps.count > 0);
    const Op *leading = sum->running.steps.items[0];
    int64_t open_size =
        leading->code == OP_MMA || products || sum->running.decay ? OPEN_TILE : SHORT_OPEN_TILE;
    sum->terms_each = formula_number(context, 0);
    for (int i = 0; i < sum->running.steps.count; i++) {
        const Op *step = sum->running.steps.items[i];
        step = scheduler->target->gpu && product_in(step, 0) ? product_in(step, 0) : step;
        const Formula *terms = formula_number(context, terms_of_step(step));
        for (const Op *inner = step->parent->owner; inner != loop; inner = inner->parent->owner)
            if (inner->code != OP_IF)
                terms = formula_of(context, FORMULA_MULTIPLY, terms,
                                   most_trips(scheduler, inner, open_size));
        sum->terms_each = formula_of(context, FORMULA_ADD, sum->terms_each, terms);
        leading = is_matrix_product(step) ? step : leading;
    }
    sum->terms = formula_of(context, FORMULA_MULTIPLY, sum->terms_each,
                            most_trips(scheduler, loop, open_size));
    sum->summation = summation_of(leading);
    sum->summation.longest *= sum->running.decay ? DECAY_ALLOWANCE : 1;
    /* Attention's weighted values have no registers to spare, and beside tensor cores the sum that
     * divides them has no accuracy to gain. */
    bool rough = products || (scheduler->target->gpu && multiplies_narrow_floats(loop));
    return is_matrix_product(leading) == products && !(rough && sum->running.decay);
}

/* One inside a long sum may only be as long as a run. */
static bool may_be_long(const Sum *sum, bool inside) {
    int64_t longest = inside ? sum->summation.run : sum->summation.longest;
    return sum->terms->kind != FORMULA_NUMBER || sum->terms->number > (double)longest;
}

static Sums find_carried_sums(const Scheduler *scheduler, const Op *loop, bool products,
                              bool inside) {
    Context *context = scheduler->builder.context;
    Sums sums = {0};
    for (int i = 0; is_sequential_loop(loop) && i < loop->results.count; i++) {
        Sum sum = {0};
        if (loop->results.items[i]->type == TYPE_F32 &&
            find_running_sum(context, loop, i, &sum.running) &&
            measure_sum(scheduler, loop, products, &sum) && may_be_long(&sum, inside))
            PUSH(context, sums, sum);
    }
    return sums;
}

static Sums find_stored_sums(const Scheduler *scheduler, const Op *loop, bool products) {
    Context *context = scheduler->builder.context;
    const Region *body = loop->regions[0];
    Sums sums = {0};
    for (Op *op = is_sequential_loop(loop) ? body->first : NULL; op; op = walk_next(body, op)) {
        if (op->code != OP_STORE || op->tensor->type != TYPE_F32)
            continue;
        Sum sum = {.updates = find_stored_sum(context, scheduler->builder.function,
                                              scheduler->facts, loop, op)};
        for (int i = 0; i < sum.updates.count; i++)
            PUSH(context, sum.running.steps, sum.updates.items[i].step);
        if (sum.updates.count && sum.updates.items[0].store == op &&
            measure_sum(scheduler, loop, products, &sum) && may_be_long(&sum, false))
            PUSH(context, sums, sum);
    }
    return sums;
}

/* Whether one of the sums is long, or `guard` holds, which may be NULL. */
static const Formula *widen_guard(Context *context, const Formula *guard, Sums sums) {
    for (int i = 0; i < sums.count; i++) {
        const Formula *longest = formula_number(context, (double)sums.items[i].summation.longest);
        const Formula *is_long = formula_of(context, FORMULA_LESS, longest, sums.items[i].terms);
        guard = guard ? formula_of(context, FORMULA_MAXIMUM, guard, is_long) : is_long;
    }
    return guard;
}

static bool offer(const Scheduler *scheduler, const Op *loop, bool products,
                  Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    const Formula *guard = NULL;
    if (scheduler->builder.function->precise)
        return false;
    EACH_OP(op, loop->regions[0]) {
        guard = widen_guard(context, guard, find_carried_sums(scheduler, op, products, false));
        guard = widen_guard(context, guard, find_stored_sums(scheduler, op, products));
    }
    offered[0] = (Alternative){.description = products ? "with long matrix products compensated"
                                                       : "with long sums compensated",
                               .guard = guard};
    offered[1] = (Alternative){.description = products ? "with matrix products summed in a row"
                                                       : "with sums added in a row"};
    return guard;
}

/* How far the counter goes in one run; or 0, if each iteration should be a run. */
static int64_t run_length(const Scheduler *scheduler, const Op *loop, const Sums *sums) {
    if (loop->code != OP_FOR || !is_number(operand(loop->regions[0]->last, 0), 1))
        return 0;
    Counter counter = loop->counters.items[0];
    if (counter.step > INT32_MAX || counter.step < INT32_MIN)
        return 0;
    double trips = INFINITY;
    for (int i = 0; i < sums->count; i++) {
        const Sum *sum = &sums->items[i];
        if (sum->running.decay || sum->terms_each->kind != FORMULA_NUMBER)
            return 0;
        /* A run limits the size of a tile, and a flush is little beside a tile's reduction. */
        const Op *step = sum->running.steps.items[0];
        bool reduces = step->code != OP_MMA || is_scalar(result_of(step)) ||
                       (scheduler->target->gpu && !is_matrix_product(step));
        if (counter.span && reduces)
            return 0;
        trips = fmin(trips, (double)sum->summation.run / fmax(sum->terms_each->number, 1));
    }
    int64_t step = !counter.span        ? counter.step
                   : counter.span->size ? counter.span->size
                                        : OPEN_TILE;
    return trips < 2 ? 0 : (int64_t)trips * step;
}

/* Returns a loop round `loop` that takes its place, and its results. */
static Op *cut_into_runs(Builder *builder, Op *loop, int64_t length) {
    Op *outer = wrap_in_loop(builder, loop, "run", length);
    Value *start = outer->regions[0]->arguments.items[0];
    Value *left = build_binary(builder, OP_SUBTRACT, operand(loop, 1), start);
    Value *count = build_binary(builder, length > 0 ? OP_MINIMUM : OP_MAXIMUM, left,
                                build_integer(builder, length));
    loop->operands.items[0] = start;
    loop->operands.items[1] = build_binary(builder, OP_ADD, start, count);
    return outer;
}

/* The sum's argument moves to a new place, as the partial sum. The total takes its old one. */
static void compensate(Builder *builder, Op *loop, const RunningSum *sum) {
    Context *context = builder->context;
    Region *body = loop->regions[0];
    int place = loop->counters.count + sum->carried;
    Value *partial = body->arguments.items[place];
    Value *total = add_argument(builder, body, TYPE_F32, &partial->shape);
    total->name = partial->name;
    partial->index = total->index;
    total->index = place;
    body->arguments.items[partial->index] = partial;
    body->arguments.items[total->index] = total;
    add_result(builder, loop, TYPE_F32, &partial->shape);
    stand_before(builder, loop);
    Value *nothing =
        build_broadcast(builder, build_float(builder, TYPE_F32, -0.0), &partial->shape);
    PUSH(context, loop->operands, nothing);

    for (int i = 0; i < sum->reads.count; i++) {
        Use read = sum->reads.items[i];
        stand_before(builder, read.op);
        Value *whole = build_binary(builder, OP_ADD, total, operand(read.op, read.index));
        read.op->operands.items[read.index] = whole;
    }
    stand_before(builder, body->last);
    if (sum->decay)
        total = build_binary(builder, OP_MULTIPLY, total,
                             operand(sum->decay, operand(sum->decay, 0) == partial));
    Value *run = operand(body->last, 1 + sum->carried);
    Value *next = build_binary(builder, OP_ADD, total, run);
    Value *lost =
        build_binary(builder, OP_SUBTRACT, run, build_binary(builder, OP_SUBTRACT, next, total));
    lost = build_select(builder, build_is_finite(builder, lost), lost,
                        build_float(builder, TYPE_F32, 0));
    body->last->operands.items[1 + sum->carried] = next;
    PUSH(context, body->last->operands, lost);
}

static void compensate_region(Scheduler *scheduler, Region *region, bool products, bool inside) {
    Builder *builder = &scheduler->builder;
    for (Op *op = region->first, *next; op; op = next) {
        next = op->next;
        Sums sums = find_carried_sums(scheduler, op, products, inside);
        int64_t length = sums.count ? run_length(scheduler, op, &sums) : 0;
        Op *flushing = length ? cut_into_runs(builder, op, length) : op;
        for (int i = 0; i < sums.count; i++)
            compensate(builder, flushing, &sums.items[i].running);
        for (int i = 0; i < 2 && op->regions[i]; i++)
            compensate_region(scheduler, op->regions[i], products, inside || sums.count);
    }
}

static void apply(Scheduler *scheduler, Op *loop, bool products) {
    Region *body = loop->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        Sums stored = find_stored_sums(scheduler, op, products);
        for (int i = 0; i < stored.count; i++)
            carry_stored_sum(&scheduler->builder, op, &stored.items[i].updates);
    }
    compensate_region(scheduler, body, products, false);
}

static bool offer_sums(const Scheduler *scheduler, const Op *loop, Alternative offered[2]) {
    return offer(scheduler, loop, false, offered);
}

static bool offer_products(const Scheduler *scheduler, const Op *loop, Alternative offered[2]) {
    return offer(scheduler, loop, true, offered);
}

static void apply_sums(Scheduler *scheduler, Op *loop) {
    apply(scheduler, loop, false);
}

static void apply_products(Scheduler *scheduler, Op *loop) {
    apply(scheduler, loop, true);
}

const Rewrite compensate_sums = {
    .name = "compensate-sums", .offer = offer_sums, .apply = apply_sums};
const Rewrite compensate_products = {
    .name = "compensate-products", .offer = offer_products, .apply = apply_products};
