/* On a CPU, stores that fill short records one field at a time become one store, whose vectors can
 * be interleaved in registers:
 *
 *     Y[n, 0] = real               to        Y[n, :] = stack((real, imaginary), -1)
 *     Y[n, 1] = imaginary
 *
 * The records may also lie along one axis, as those of `Y[2 * n]` and `Y[2 * n + 1]` do. */
#include "base/integer.h"
#include "prep/rewrite.h"
#include "schedule/conflicts.h"
#include "schedule/interleaving.h"
#include "schedule/work.h"

typedef struct {
    Op *stores[MOST_CHANNELS]; /* by their place in the row */
    int count;
    Op *last;
} Row;

static Value *last_index(const Op *store) {
    return index_operand(store, store->tensor->rank - 1);
}

/* How many stores like this one would fill the gaps between its elements, if at most a few. */
static int64_t count_fields(const Scheduler *scheduler, Analysis **analysis, const Op *store) {
    const Function *function = scheduler->builder.function;
    int rank = accessed_shape(store)->rank;
    if (rank == MAX_RANK || !rank || !store->tensor->rank ||
        index_along_memory(scheduler, store) != last_index(store))
        return 0;
    bool scalar = is_scalar(last_index(store));
    int64_t fields = scalar ? interleaved_length(function, scheduler->facts, store) : 0;
    if (!*analysis && (fields || !scalar))
        *analysis = analyse(scheduler->builder.context, function, scheduler->facts);
    if (!scalar && (varying_axes(*analysis, last_index(store)) != 1U << (rank - 1) ||
                    !slope_along(*analysis, last_index(store), rank - 1, &fields)))
        return 0;
    return fields > 1 && fields <= MOST_CHANNELS ? fields : 0;
}

/* Whether it stores as `first` does, but so far along the last axis. */
static bool stores_beside(Analysis *analysis, const Op *op, const Op *first, int64_t *distance) {
    if (op->code != OP_STORE || op->tensor != first->tensor ||
        !same_shape(accessed_shape(op), accessed_shape(first)))
        return false;
    for (int axis = 0; axis < first->tensor->rank - 1; axis++)
        if (index_operand(op, axis) != index_operand(first, axis))
            return false;
    return same_shape(&last_index(op)->shape, &last_index(first)->shape) &&
           constant_distance(analysis, last_index(first), last_index(op), distance) &&
           *distance > -MOST_CHANNELS && *distance < MOST_CHANNELS;
}

/* Whether whole records are stored from this operation on, before anything else may touch them. */
static bool find_row(const Scheduler *scheduler, Analysis **analysis, Op *first, Row *row) {
    Op *second = first->code == OP_STORE ? first->next : NULL;
    while (second && (second->code != OP_STORE || second->tensor != first->tensor))
        second = second->regions[0] ? NULL : second->next;
    int64_t fields = second ? count_fields(scheduler, analysis, first) : 0, low = 0, high = 0;
    Op *nearby[2 * MOST_CHANNELS] = {0}, **around = nearby + MOST_CHANNELS;
    *row = (Row){0};
    for (Op *op = first; op && !op->regions[0] && row->count < fields; op = op->next) {
        int64_t distance;
        if (!is_access(op) || !may_overlap(scheduler, op->tensor, first->tensor))
            continue;
        if (!stores_beside(*analysis, op, first, &distance) || around[distance])
            return false;
        row->last = around[distance] = op;
        row->count++;
        low = smaller(low, distance);
        high = larger(high, distance);
    }
    for (int i = 0; i < row->count; i++)
        row->stores[i] = around[low + i];
    return fields && row->count == fields && high - low == fields - 1;
}

static void merge_stores(Builder *builder, const Row *row) {
    static const int same[MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
    REQUIRE(builder->context, row->count > 0);
    Op *store = row->last;
    Shape part = *accessed_shape(store);
    part.axes[part.rank++] = (Axis){.length = 1};
    Shape whole = part;
    whole.axes[whole.rank - 1].length = row->count;
    stand_before(builder, store);
    Value *parts[MOST_CHANNELS],
        *start = build_view(builder, last_index(row->stores[0]), &whole, same);
    for (int i = 0; i < row->count; i++) {
        parts[i] = build_view(builder, operand(row->stores[i], 0), &part, same);
        if (row->stores[i] != store)
            remove_op(row->stores[i]);
    }
    Value **operands = store->operands.items;
    int last = store->operands.count - 1;
    operands[0] =
        build_value(builder, OP_CONCATENATE, store->tensor->type, &whole, row->count, parts);
    operands[0]->op->index = whole.rank - 1;
    for (int i = 1; i < last; i++)
        operands[i] = build_view(builder, operands[i], &whole, same);
    Value *places =
        build_broadcast(builder, build_iota(builder, whole.axes[whole.rank - 1]), &whole);
    operands[last] = build_binary(builder, OP_ADD, start, places);
}

static bool next_row(const Scheduler *scheduler, const Op *program, Row *row) {
    const Region *body = program->regions[0];
    Analysis *analysis = NULL;
    for (Op *op = body->first; op; op = walk_next(body, op))
        if (find_row(scheduler, &analysis, op, row))
            return true;
    return false;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with each short row stored at once"};
    offered[1] = (Alternative){.description = "with its places stored one by one"};
    return !scheduler->target->gpu && next_row(scheduler, program, &(Row){0});
}

static void apply(Scheduler *scheduler, Op *program) {
    for (Row row; next_row(scheduler, program, &row);)
        merge_stores(&scheduler->builder, &row);
}

const Rewrite merge_row_stores = {
    .name = "row-stores", .for_speed = true, .offer = offer, .apply = apply};
