/* Marks what the effects depend on, then removes the rest, carried values included. */
#include "prep/passes.h"

typedef struct {
    Context *context;
    bool *live_values, *live_ops;
    Values pending;
} Marker;

/* Operations whose results live and die one by one. */
static bool forwards_values(const Op *op) {
    return op->code == OP_FOR || op->code == OP_WHILE || op->code == OP_IF;
}

static void mark_value(Marker *marker, Value *value) {
    if (marker->live_values[value->id])
        return;
    marker->live_values[value->id] = true;
    PUSH(marker->context, marker->pending, value);
}

static void mark_values(Marker *marker, const Values *values, int count) {
    for (int i = 0; i < count; i++)
        mark_value(marker, values->items[i]);
}

static void mark_op(Marker *marker, const Op *op) {
    for (; op && !marker->live_ops[op->id]; op = op->parent->owner) {
        marker->live_ops[op->id] = true;
        bool is_loop = op->code == OP_FOR || op->code == OP_WHILE;
        mark_values(marker, &op->operands, is_loop ? 2 * op->counters.count : op->operands.count);
        if (is_loop || op->code == OP_SCAN) {
            const Values *yielded = &op->regions[0]->last->operands;
            mark_values(marker, yielded, is_loop ? 1 : yielded->count);
        }
    }
}

static void mark_forwarded(Marker *marker, const Op *op, int index) {
    const Region *first = op->regions[0];
    mark_value(marker, op->results.items[index]);
    if (op->code == OP_IF) {
        mark_value(marker, operand(first->last, index));
        mark_value(marker, operand(op->regions[1]->last, index));
        return;
    }
    mark_value(marker, operand(op, 2 * op->counters.count + index));
    mark_value(marker, operand(first->last, 1 + index));
}

static void mark_sources(Marker *marker, const Value *value) {
    const Op *op = value->op ? value->op : value->region->owner;
    mark_op(marker, op);
    int index = value->op ? value->index : value->index - op->counters.count;
    if (forwards_values(op) && index >= 0)
        mark_forwarded(marker, op, index);
}

/* Drops the entries, from `first` on, that stand for the operation's dead results. */
static void drop_dead(const Marker *marker, const Op *op, Values *values, int first, bool defines) {
    int kept = first;
    for (int i = 0, count = op->results.count; i < count; i++) {
        if (!marker->live_values[op->results.items[i]->id])
            continue;
        values->items[kept] = values->items[first + i];
        if (defines)
            values->items[kept]->index = kept;
        kept++;
    }
    values->count = kept;
}

static void drop_dead_results(const Marker *marker, Op *op) {
    Region *first = op->regions[0];
    if (op->code == OP_IF) {
        drop_dead(marker, op, &first->last->operands, 0, false);
        drop_dead(marker, op, &op->regions[1]->last->operands, 0, false);
    } else {
        drop_dead(marker, op, &op->operands, 2 * op->counters.count, false);
        drop_dead(marker, op, &first->arguments, op->counters.count, true);
        drop_dead(marker, op, &first->last->operands, 1, false);
    }
    drop_dead(marker, op, &op->results, 0, true);
}

static bool sweep(Rewriter *rewriter, Op *op) {
    const Marker *marker = rewriter->state;
    if (op->code != OP_YIELD && !marker->live_ops[op->id]) {
        remove_op(op);
        return true;
    }
    if (forwards_values(op))
        drop_dead_results(marker, op);
    return false;
}

void remove_dead_code(Prep *prep) {
    Context *context = prep->context;
    Function *function = prep->function;
    Marker marker = {.context = context};
    marker.live_values = NEW_ARRAY(context, bool, function->value_count);
    marker.live_ops = NEW_ARRAY(context, bool, function->op_count);
    /* A parallel loop stays even if it does nothing, because the plan reports on each. */
    for (const Op *op = function->body->first; op; op = walk_next(function->body, op))
        if (op->code == OP_PARALLEL ||
            (opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) && op->code != OP_PRINT))
            mark_op(&marker, op);
    while (marker.pending.count)
        mark_sources(&marker, marker.pending.items[--marker.pending.count]);
    rewrite(context, function, sweep, NULL, &marker);
}
