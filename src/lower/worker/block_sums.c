/* A block's loop over K, and the order in which its floats are added (docs/numerics.md). */
#include "lower/worker/block.h"

#include "ir/summation.h"
#include "lower/summation.h"

/* From this many steps on, one more add for each output costs under 1%. */
enum { LEAST_STEPS_APART = 128 };

Axis k_axis_of(const MmaBlock *block) {
    return operand(block->op, 0)->shape.axes[block->shape->rank];
}

static int64_t most_steps(Worker *worker, const MmaBlock *block) {
    return axis_limit(worker->lowering->plan, k_axis_of(block)) / block->plan->terms;
}

int accumulator_count(const MmaBlock *block) {
    return (int)block->rows.size * block->width;
}

/* Gives the block fresh accumulators, and returns those that it had. */
static Node **begin_apart(Worker *worker, MmaBlock *block) {
    Writer *writer = worker->writer;
    Node **totals = block->accumulators;
    Kind kind = vector_kind(TYPE_F32, block->plan->lanes);
    block->accumulators = NEW_ARRAY(writer->context, Node *, accumulator_count(block));
    for (int i = 0; i < accumulator_count(block); i++)
        block->accumulators[i] =
            put_variable(writer, put_constant(writer, kind, f32_as_bits(-0.0F)));
    return totals;
}

static void end_apart(Worker *worker, MmaBlock *block, Node **totals) {
    Writer *writer = worker->writer;
    for (int i = 0; i < accumulator_count(block); i++)
        put_set(writer, totals[i],
                put_binary(writer, LOOP_ADD, put_get(writer, totals[i]),
                           put_get(writer, block->accumulators[i])));
    block->accumulators = totals;
}

static bool may_regroup(Worker *worker, const MmaBlock *block) {
    return result_of(block->op)->type == TYPE_F32 && !worker->lowering->plan->options->precise;
}

/* Whether a matrix product that is too short to be compensated adds up a run of terms at a time. */
static bool sums_in_runs(Worker *worker, const MmaBlock *block) {
    Summation summation = summation_of(block->op);
    int64_t steps = most_steps(worker, block);
    return may_regroup(worker, block) && is_matrix_product(block->op) && steps > summation.run &&
           steps <= summation.longest;
}

/* Whether the products are summed before they are added on, so that a loop of mmas has one rounding
 * in a row for each tile and not for each term. A block of one row has the time for it. */
static bool sums_apart(Worker *worker, const MmaBlock *block) {
    const Value *start = operand(block->op, 2);
    const Span *k = k_axis_of(block).span;
    const SpanPlan *tiles = k ? &worker->lowering->plan->spans[k->id] : NULL;
    Bits bits;
    if (!may_regroup(worker, block) || block->plan->form != FORM_OUTER ||
        is_constant(start, &bits) || sums_in_runs(worker, block))
        return false;
    bool chained = !behind_views(start, NULL)->op && (!tiles || tiles->most > tiles->size);
    return !is_matrix_product(block->op) ||
           (chained &&
            (most_steps(worker, block) >= LEAST_STEPS_APART || block->plan->rows.size == 1));
}

static void loop_over_k(Worker *worker, MmaBlock *block, Node *start, Node *count) {
    Writer *writer = worker->writer;
    LongSums sums = begin_long_sums(worker->lowering, block->op, most_steps(worker, block),
                                    block->accumulators, accumulator_count(block));
    const Fetch *fetch = &block->plan->fetch;
    if (fetch->load) {
        Node *zero = put_i64(writer, 0);
        Node *done = begin_for(writer, zero, count, put_i64(writer, fetch->steps));
        start = put_binary(writer, LOOP_ADD, start, done);
        count = put_with(writer, LOOP_MINIMUM, put_binary(writer, LOOP_SUBTRACT, count, done),
                         fetch->steps);
        fetch_lines(worker, fetch, block->fetcher);
    }
    Node *index = begin_for(writer, put_i64(writer, 0), count, put_i64(writer, block->plan->terms));
    index->name = "k_loop";
    add_terms(worker, (Run){put_binary(writer, LOOP_ADD, index, start), block->plan->terms, NULL},
              block);
    step_long_sums(writer, &sums);
    end_block(writer);
    if (fetch->load)
        end_block(writer);
    end_long_sums(writer, &sums);
}

static void loop_over_runs(Worker *worker, MmaBlock *block, Node *end) {
    Writer *writer = worker->writer;
    int64_t length = summation_of(block->op).run * block->plan->terms;
    Node *start = begin_for(writer, put_i64(writer, 0), end, put_i64(writer, length));
    Node *left = put_binary(writer, LOOP_SUBTRACT, end, start);
    Node **totals = begin_apart(worker, block);
    loop_over_k(worker, block, start, put_with(writer, LOOP_MINIMUM, left, length));
    end_apart(worker, block, totals);
    end_block(writer);
}

static void run_over_k(Worker *worker, MmaBlock *block) {
    Writer *writer = worker->writer;
    const Contraction *plan = block->plan;
    Axis k = k_axis_of(block);
    Node *length = axis_length(worker->lowering, k), *end = length;
    if (!plan->rolled && length->code == LOOP_CONSTANT) {
        for_runs(worker, k, (Blocking){.size = plan->terms, .tail = plan->terms, .unrolled = true},
                 add_terms, block);
        return;
    }
    if (plan->form == FORM_DOT)
        end = put_with(writer, LOOP_AND, length, -plan->terms);
    if (sums_in_runs(worker, block))
        loop_over_runs(worker, block, end);
    else
        loop_over_k(worker, block, put_i64(writer, 0), end);
    Node *ragged = put_binary(writer, LOOP_LESS, end, length);
    if (plan->form == FORM_DOT && !(ragged->code == LOOP_CONSTANT && !ragged->bits)) {
        begin_if(writer, ragged);
        add_terms(worker, (Run){end, plan->terms, length}, block);
        end_block(writer);
    }
}

void sum_over_k(Worker *worker, MmaBlock *block) {
    bool squares = block->plan->form == FORM_OUTER && sums_squares(block->plan);
    bool apart = sums_apart(worker, block);
    Node **totals = apart ? begin_apart(worker, block) : NULL;
    if (squares)
        regroup_squares(worker, block, false);
    run_over_k(worker, block);
    if (squares)
        regroup_squares(worker, block, true);
    if (apart)
        end_apart(worker, block, totals);
}
