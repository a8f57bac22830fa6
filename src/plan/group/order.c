/* The order in which programs run. Those that run at the same time should have factors in common,
 * and uneven ones should end together. */
#include "plan/group/planner.h"

#include "prep/rewrite.h"

enum { SEARCH_DEPTH = 16, UNEVEN_BAND = 16 };

static bool depends_on(const Value *value, const Value *counter, int depth) {
    if (!value->op || depth > SEARCH_DEPTH || !opcode_has(value->op->code, ELEMENTWISE))
        return value == counter;
    for (int i = 0; i < value->op->operands.count; i++)
        if (depends_on(operand(value->op, i), counter, depth + 1))
            return true;
    return false;
}

/* The counter on which one bound of some loop depends, but not the other; or -1. The bound is the
 * stop if `bound` is 1, and else the start. */
static int uneven_counter(const Planner *planner, int bound) {
    EACH_OP(op, planner->body) {
        for (int i = 0; op->code == OP_FOR && i < planner->loop->counters.count; i++) {
            const Value *counter = planner->body->arguments.items[i];
            if ((planner->loop->counters.items[i].span || planner->contractions.count > 1) &&
                depends_on(operand(op, bound), counter, 0) &&
                !depends_on(operand(op, !bound), counter, 0))
                return i;
        }
    }
    return -1;
}

/* From a place that may differ between programs. */
static bool is_loaded(const Value *value, int depth) {
    if (!value->op || !enclosing_program(value->op))
        return false;
    if (depth > SEARCH_DEPTH)
        return true;
    for (int i = 0; value->op->code == OP_LOAD && i < value->op->operands.count; i++)
        if (!is_launch_value(operand(value->op, i)))
            return true;
    for (int i = 0; i < value->op->operands.count; i++)
        if (is_loaded(operand(value->op, i), depth + 1))
            return true;
    return false;
}

static bool has_loaded_bounds(const Planner *planner) {
    EACH_OP(op, planner->body) {
        if (op->code == OP_WHILE || (op->code == OP_IF && is_loaded(operand(op, 0), 0)) ||
            (op->code == OP_FOR && (is_loaded(operand(op, 0), 0) || is_loaded(operand(op, 1), 0))))
            return true;
    }
    return false;
}

/* The programs on the GPU cover a patch of the output that is about square, and so do those on each
 * set of multiprocessors. */
static Order order_products(const Planner *planner) {
    const Op *loop = planner->loop;
    Cluster cluster = planner->form.cluster;
    bool *batches = NEW_ARRAY(planner->context, bool, loop->counters.count);
    int64_t rows = 1, columns = 1, clustered = 1;
    int across = -1, spans = 0;
    for (int i = 0; i < loop->counters.count; i++) {
        const Span *span = loop->counters.items[i].span;
        batches[i] = loop->counters.count > 2 && !has_common_factor(planner, i);
        if (!span || batches[i])
            continue;
        rows = saturating_product(rows, columns);
        clustered *= spans++ ? patch_length(cluster, across) : 1;
        columns = planner->plan->spans[span->id].size;
        across = i;
    }
    if (spans < 2)
        return (Order){.band = 1};
    int64_t square = saturating_product(planner->gpu->multiprocessors, columns) / rows;
    return (Order){across, divide_up(INT64_C(1) << bits_for(square) / 2, clustered),
                   .block = cluster_size(cluster) == 1 ? SET_SIDE : 1, .batches = batches};
}

/* Programs that load pieces of the same rows run together, so that memory is read a page at a time.
 */
static Order order_folds(const Planner *planner) {
    const Op *loop = planner->loop;
    EACH_OP(op, planner->body) {
        int axis = op->code == OP_LOAD && op->parent != planner->body && !op->tensor->scratch
                       ? contiguous_axis(planner->plan, op)
                       : NO_AXIS;
        const Span *span = axis == NO_AXIS ? NULL : result_of(op)->shape.axes[axis].span;
        if (span && span->loop == loop && span->counter + 1 < loop->counters.count &&
            expected_trips(planner->plan, loop, span->counter) > 1)
            return (Order){span->counter, .band = 2, .block = 1};
    }
    return (Order){.band = 1};
}

static Order choose_order(const Planner *planner) {
    for (int bound = 1, uneven; bound >= 0; bound--)
        if ((uneven = uneven_counter(planner, bound)) >= 0)
            return (Order){uneven, UNEVEN_BAND, true, !bound,
                           .foretold = !has_loaded_bounds(planner)};
    return planner->contractions.count ? order_products(planner) : order_folds(planner);
}

void plan_order(Planner *planner) {
    planner->group->order = choose_order(planner);
}
