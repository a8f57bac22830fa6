/* An element that one iteration stores and the next loads is carried in a variable:
 *
 *     for i in range(1, N):                      last = Y[0]
 *         Y[i] = X[i] + Y[i - 1]       to        for i in range(1, N):
 *                                                    Y[i] = last = X[i] + last
 *
 * No iteration then waits for memory, and the schedule sees the recurrence. */
#include "analysis/analysis.h"
#include "prep/loop_edits.h"
#include "prep/passes.h"

enum { LARGEST_CARRIED_TILE = 256, MOST_CARRIED = 16 };

/* 1 or -1 for an index that is the counter, or its negative, plus what the loop leaves alone. Else
 * 0. */
static int direction_of(const Value *index, const Region *body) {
    int direction = 1;
    while (index != body->arguments.items[0]) {
        const Op *op = index->op;
        if (!op || !is_sum(op) || !is_scalar(index))
            return 0;
        int moving = defined_within(operand(op, 1), body);
        if (defined_within(operand(op, 1 - moving), body))
            return 0;
        direction *= moving && op->code == OP_SUBTRACT ? -1 : 1;
        index = operand(op, moving);
    }
    return direction;
}

/* Such an index in the first iteration. */
static Value *build_first(Builder *builder, Value *index, const Op *loop) {
    if (!defined_within(index, loop->regions[0]))
        return index;
    if (!index->op)
        return operand(loop, 0);
    Value *left = build_first(builder, operand(index->op, 0), loop);
    return build_binary(builder, index->op->code, left,
                        build_first(builder, operand(index->op, 1), loop));
}

/* The one axis on which the two accesses differ, if the loop moves both alike along it; or -1. */
static int moving_axis(const Op *load, const Op *store) {
    const Region *body = store->parent;
    int moving = -1;
    for (int axis = 0; axis < store->tensor->rank; axis++) {
        const Value *from = index_operand(load, axis), *to = index_operand(store, axis);
        if (from == to && !defined_within(to, body))
            continue;
        if (moving >= 0 || from == to || !direction_of(to, body) ||
            direction_of(from, body) != direction_of(to, body))
            return -1;
        moving = axis;
    }
    return moving;
}

/* Whether nothing else in the loop can change what the store has written. */
static bool is_only_write(const Prep *prep, const Op *store, bool *needs_apart) {
    EACH_OP(op, store->parent) {
        if (op == store || !opcode_has(op->code, WRITES_MEMORY) ||
            alias_class(op->tensor) != alias_class(store->tensor))
            continue;
        if (op->tensor == store->tensor || !prep->assume_apart)
            return false;
        *needs_apart = true;
    }
    return true;
}

/* A store outside its tensor does nothing, and the load would then give 0. */
static bool feeds_next_iteration(Analysis *analysis, const Op *store, const Op *load, int moving) {
    const Value *index = index_operand(store, moving);
    int64_t distance, step = store->parent->owner->counters.items[0].step;
    for (int axis = 0; axis < store->tensor->rank; axis++)
        if (!index_in_bounds(analysis, store, axis))
            return false;
    return constant_distance(analysis, index_operand(load, moving), index, &distance) &&
           (Bits)distance == (Bits)step * (Bits)direction_of(index, store->parent);
}

typedef struct {
    Op *store, *load;
} Recurrence;
typedef LIST(Recurrence) Recurrences;

static void find_recurrences(Prep *prep, Analysis **analysis, const Op *loop, Recurrences *found) {
    LIST(Op *) loads = {0};
    int stores = 0;
    for (Op *op = loop->regions[0]->first; op && stores < MOST_CARRIED; op = op->next) {
        if (op->code == OP_LOAD && known_elements(accessed_shape(op)) <= LARGEST_CARRIED_TILE)
            PUSH(prep->context, loads, op);
        stores += op->code == OP_STORE;
        for (int i = 0; op->code == OP_STORE && i < loads.count; i++) {
            Op *load = loads.items[i];
            bool needs_apart = false;
            int moving =
                load->tensor == op->tensor && same_shape(accessed_shape(load), accessed_shape(op))
                    ? moving_axis(load, op)
                    : -1;
            if (moving < 0 || !is_only_write(prep, op, &needs_apart))
                continue;
            if (!*analysis)
                *analysis = analyse(prep->context, prep->function, NULL);
            if (!feeds_next_iteration(*analysis, op, load, moving))
                continue;
            prep->relied_on_apart |= needs_apart;
            PUSH(prep->context, *found, ((Recurrence){op, load}));
        }
    }
}

static void carry(Builder *builder, Recurrence recurrence) {
    Op *load = recurrence.load, *loop = load->parent->owner;
    Region *body = loop->regions[0];
    Value *loaded = result_of(load), *indexes[MAX_TENSOR_RANK];
    stand_before(builder, loop);
    builder->position = load->position;
    for (int axis = 0; axis < load->tensor->rank; axis++)
        indexes[axis] = build_first(builder, index_operand(load, axis), loop);
    Value *first =
        build_value(builder, OP_LOAD, loaded->type, &loaded->shape, load->tensor->rank, indexes);
    first->op->tensor = load->tensor;
    PUSH(builder->context, loop->operands, first);
    add_result(builder, loop, loaded->type, &loaded->shape);
    replace_uses(body, loaded, add_argument(builder, body, loaded->type, &loaded->shape));
    PUSH(builder->context, body->last->operands, operand(recurrence.store, 0));
}

void carry_stored_elements(Prep *prep) {
    Analysis *analysis = NULL;
    Recurrences found = {0};
    EACH_OP(op, prep->function->body)
        if (op->code == OP_FOR && !op->counters.items[0].span && enclosing_program(op))
            find_recurrences(prep, &analysis, op, &found);
    for (int i = 0; i < found.count; i++)
        carry(&(Builder){.context = prep->context, .function = prep->function}, found.items[i]);
}
