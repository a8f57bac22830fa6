#include "ir/sweep.h"

#include "ir/build.h"

typedef struct {
    Context *context;
    bool *live_values, *live_ops; /* by id */
    Values pending;
} Sweep;

/* Where a loop's carried values start among its operands, its arguments, and its yield's. */
static int first_operand(const Op *op) {
    return op->code == OP_FOR ? 2 : 0;
}

static int first_argument(const Op *op) {
    return op->code == OP_FOR;
}

static int first_yielded(const Op *op) {
    return op->code != OP_IF;
}

static bool carries(const Op *op) {
    return op->code == OP_FOR || op->code == OP_WHILE || op->code == OP_IF;
}

static void need_value(Sweep *sweep, Value *value) {
    if (!sweep->live_values[value->id])
        PUSH(sweep->context, sweep->pending, value);
    sweep->live_values[value->id] = true;
}

static void need_operands(Sweep *sweep, const Op *op, int count) {
    for (int i = 0; i < count; i++)
        need_value(sweep, operand(op, i));
}

static void need_op(Sweep *sweep, const Op *op) {
    for (; op && !sweep->live_ops[op->id]; op = op->parent->owner) {
        sweep->live_ops[op->id] = true;
        bool is_loop = op->code == OP_FOR || op->code == OP_WHILE;
        need_operands(sweep, op, is_loop ? first_operand(op) : op->operands.count);
        if (op->regions[0]) {
            const Op *yield = op->regions[0]->last;
            need_operands(sweep, yield, carries(op) ? first_yielded(op) : yield->operands.count);
        }
    }
}

static void need_carried(Sweep *sweep, const Op *op, int index) {
    need_value(sweep, op->results.items[index]);
    for (int side = 0; side < 2 && op->regions[side]; side++)
        need_value(sweep, operand(op->regions[side]->last, first_yielded(op) + index));
    if (op->code != OP_IF)
        need_value(sweep, operand(op, first_operand(op) + index));
}

static void trace_value(Sweep *sweep, const Value *value) {
    const Op *op = value->op ? value->op : value->region->owner;
    need_op(sweep, op);
    if (!op || !carries(op))
        return;
    int index = value->op ? value->index : value->index - first_argument(op);
    if (index >= 0)
        need_carried(sweep, op, index);
}

/* Keeps, from `first` on, the entries whose result is live. */
static void keep_live(const Sweep *sweep, const Op *op, Values *list, int first, bool renumber) {
    int kept = first, count = op->results.count;
    for (int i = 0; i < count; i++)
        if (sweep->live_values[op->results.items[i]->id])
            list->items[kept++] = list->items[first + i];
    list->count = kept;
    for (int i = 0; renumber && i < kept; i++)
        list->items[i]->index = i;
}

static void drop_dead_results(const Sweep *sweep, Op *op) {
    for (int side = 0; side < 2 && op->regions[side]; side++)
        keep_live(sweep, op, &op->regions[side]->last->operands, first_yielded(op), false);
    if (op->code != OP_IF) {
        keep_live(sweep, op, &op->operands, first_operand(op), false);
        keep_live(sweep, op, &op->regions[0]->arguments, first_argument(op), true);
    }
    keep_live(sweep, op, &op->results, 0, true);
}

static void sweep_region(const Sweep *sweep, Region *region) {
    for (Op *op = region->first, *next; op && op != region->last; op = next) {
        next = op->next;
        if (!sweep->live_ops[op->id]) {
            remove_op(op);
            continue;
        }
        if (carries(op))
            drop_dead_results(sweep, op);
        for (int side = 0; side < 2 && op->regions[side]; side++)
            sweep_region(sweep, op->regions[side]);
    }
}

void sweep_function(Context *context, Function *function, bool keep_prints) {
    Sweep sweep = {context,
                   NEW_ARRAY(context, bool, function->value_count),
                   NEW_ARRAY(context, bool, function->op_count),
                   {0}};
    for (const Op *op = function->body->first; op; op = walk_next(function->body, op))
        if ((opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) &&
             (keep_prints || op->code != OP_PRINT)) ||
            op->code == OP_PARALLEL || op == function->body->last)
            need_op(&sweep, op);
    while (sweep.pending.count)
        trace_value(&sweep, sweep.pending.items[--sweep.pending.count]);
    sweep_region(&sweep, function->body);
}
