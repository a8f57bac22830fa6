/* On a CPU, stores that fill a short row one place at a time become one store, whose vectors can be
 * interleaved in registers:
 *
 *     Y[n, 0] = real               to        Y[n, :] = stack((real, imaginary), -1)
 *     Y[n, 1] = imaginary
 */
#include "prep/rewrite.h"
#include "schedule/conflicts.h"
#include "schedule/interleaving.h"

typedef struct {
    Op *stores[MOST_CHANNELS]; /* by their place in the row */
    int count;
    Op *last;
} Row;

/* Its place in the row that `first` stores to, or -1. */
static int place_in_row(const Op *op, const Op *first, int length) {
    int last = first->tensor->rank - 1;
    Bits place;
    if (op->code != OP_STORE || op->tensor != first->tensor ||
        !same_shape(accessed_shape(op), accessed_shape(first)) ||
        !is_constant(index_operand(op, last), &place) || place >= (Bits)length)
        return -1;
    for (int axis = 0; axis < last; axis++)
        if (index_operand(op, axis) != index_operand(first, axis))
            return -1;
    return (int)place;
}

/* Whether a whole row is stored from this operation on, before anything else may touch it. */
static bool find_row(const Scheduler *scheduler, Op *first, Row *row) {
    if (first->code != OP_STORE || accessed_shape(first)->rank == MAX_RANK)
        return false;
    int length = (int)interleaved_length(scheduler->builder.function, scheduler->facts, first);
    *row = (Row){0};
    for (Op *op = first; op && !op->regions[0] && row->count < length && length <= MOST_CHANNELS;
         op = op->next) {
        if (!is_access(op) || !may_overlap(scheduler, op->tensor, first->tensor))
            continue;
        int place = place_in_row(op, first, length);
        if (place < 0 || row->stores[place])
            return false;
        row->last = row->stores[place] = op;
        row->count++;
    }
    return length && row->count == length;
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
    Value *parts[MOST_CHANNELS];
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
    operands[last] =
        build_broadcast(builder, build_iota(builder, whole.axes[whole.rank - 1]), &whole);
}

static bool next_row(const Scheduler *scheduler, const Op *program, Row *row) {
    const Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op))
        if (find_row(scheduler, op, row))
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
