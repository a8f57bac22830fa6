/* Batches: where rows are too short or too ragged for a thread to take a piece of one, it takes
 * several elements of the output in the order of memory, whichever rows they lie in. */
#include "analysis/cover.h"
#include "base/integer.h"
#include "base/text.h"
#include "plan/grid/planner.h"
#include "target/gpu.h"
#include "types/entry.h"

typedef LIST(GridDigit) GridDigits;

/* The digits that take an access over its whole tensor, from the last axis to the first. */
static bool find_digits(const Plan *plan, const GridPlan *grid, const Op *access,
                        GridDigits *digits) {
    const Reading *reading =
        access->code == OP_LOAD ? &grid->readings[result_of(access)->id] : NULL;
    if (access->tensor->parameter < 0 ||
        (reading && !is_scalar(result_of(access)) && !reading->held))
        return false;
    for (int axis = access->tensor->rank - 1; axis >= 0; axis--) {
        Traversal by;
        if (!traverses_axis(plan->analysis, access, axis, &by))
            return false;
        if (by.counter >= 0)
            PUSH(plan->context, *digits, ((GridDigit){true, by.counter}));
        else if (by.axis >= 0)
            PUSH(plan->context, *digits,
                 ((GridDigit){false, reading ? reading->axes[by.axis] : by.axis}));
    }
    return true;
}

static bool same_digit(GridDigit a, GridDigit b) {
    return a.is_counter == b.is_counter && a.index == b.index;
}

static int count_of(const GridDigits *digits, GridDigit digit) {
    int count = 0;
    for (int i = 0; i < digits->count; i++)
        count += same_digit(digits->items[i], digit);
    return count;
}

/* Then the grid has as many elements as the tensor, which a launch that is `small` bounds. */
static bool make_up_the_grid(const Plan *plan, const Op *loop, const GridPlan *grid,
                             const GridDigits *digits) {
    for (int i = 0; i < loop->counters.count; i++) {
        const Span *span = loop->counters.items[i].span;
        if (count_of(digits, (GridDigit){true, i}) != 1 || (span && plan->spans[span->id].size))
            return false;
    }
    for (int axis = 0; axis < grid->shape.rank; axis++) {
        Axis along = grid->shape.axes[axis];
        if (along.span ? along.span->loop != loop
                       : count_of(digits, (GridDigit){false, axis}) != (along.length != 1))
            return false;
    }
    return plan->facts->small;
}

bool can_put_off_stores(const Plan *plan, const Region *region) {
    bool repeats = is_sequential_loop(region->owner);
    EACH_OP(op, region) {
        if (is_sequential_loop(op) || op->code == OP_ASSERT ||
            (op->code == OP_STORE && op->parent != region))
            return false;
        for (const Op *other = repeats ? region->first : op; other && op->code == OP_STORE;
             other = walk_next(region, other))
            if (other != op && is_access(other) && !disjoint_accesses(plan->analysis, other, op))
                return false;
    }
    return true;
}

static bool is_iota_of(const Value *value, const Span *span) {
    return defined_by(value, OP_IOTA) && value->shape.axes[0].span == span;
}

/* Whether the tile's start and the places within it are only ever added to each other. */
static bool shows_only_indexes(const Op *loop, const Span *span) {
    const Value *start = loop->regions[0]->arguments.items[span->counter];
    EACH_OP(op, loop->regions[0]) {
        int starts = 0, places = 0;
        for (int i = 0; i < op->operands.count; i++) {
            starts += operand(op, i) == start;
            places += is_iota_of(operand(op, i), span);
        }
        if ((op->code == OP_LENGTH && op->span == span) ||
            ((starts || places) && (op->code != OP_ADD || starts != places)) ||
            (op->code == OP_TAKE && span_axes(&operand(op, 0)->shape, span)) ||
            (op->results.count && __builtin_popcount(span_axes(&result_of(op)->shape, span)) > 1))
            return false;
    }
    return true;
}

void forget_unseen_sizes(Plan *plan, const Op *loop) {
    for (int i = 0; i < loop->counters.count; i++) {
        const Span *span = loop->counters.items[i].span;
        if (span && span->size && shows_only_indexes(loop, span))
            plan->spans[span->id].size = 0;
    }
}

bool order_as_stored(const Plan *plan, const Op *loop, GridPlan *grid, const Op *store) {
    GridDigits digits = {0};
    if (unit_axis(plan, store->tensor) != store->tensor->rank - 1 ||
        !can_put_off_stores(plan, loop->regions[0]) || !find_digits(plan, grid, store, &digits) ||
        !make_up_the_grid(plan, loop, grid, &digits))
        return false;
    for (int i = 0; i < digits.count; i++)
        PUSH(plan->context, grid->digits, digits.items[i]);
    for (int axis = 0; axis < grid->shape.rank; axis++)
        if (!count_of(&digits, (GridDigit){false, axis}))
            PUSH(plan->context, grid->digits, ((GridDigit){false, axis}));
    return true;
}

static const Formula *word_formula(const Plan *plan, const Tensor *tensor, int word,
                                   ElementType type) {
    return formula_leaf(
        plan->context,
        (Formula){FORMULA_WORD, .type = type,
                  .word = first_word(plan->function->signature, tensor->parameter) + word});
}

/* 0 if the tensor starts at a multiple of 16 bytes and its rows follow one another; else more. */
static const Formula *gaps_formula(const Plan *plan, const Tensor *tensor) {
    Context *context = plan->context;
    const Formula *address = word_formula(plan, tensor, 0, TYPE_U8); /* its low byte */
    const Formula *later = formula_number(context, 1);
    const Formula *gaps = formula_of(
        context, FORMULA_SUBTRACT, address,
        formula_with(context, FORMULA_MULTIPLY,
                     formula_with(context, FORMULA_DIVIDE_DOWN, address, GPU_VECTOR_BYTES),
                     GPU_VECTOR_BYTES));
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        const Formula *extent = word_formula(plan, tensor, 1 + axis, TYPE_I64);
        const Formula *gap = formula_of(
            context, FORMULA_MULTIPLY, formula_with(context, FORMULA_ADD, extent, -1),
            formula_of(context, FORMULA_SUBTRACT,
                       word_formula(plan, tensor, 1 + tensor->rank + axis, TYPE_I64), later));
        gaps =
            formula_of(context, FORMULA_ADD, gaps, formula_of(context, FORMULA_MULTIPLY, gap, gap));
        later = formula_of(context, FORMULA_MULTIPLY, later, extent);
    }
    return gaps;
}

static bool is_flat(const Plan *plan, const Op *loop, const GridPlan *grid, const Op *access) {
    GridDigits digits = {0};
    if (access->parent != loop->regions[0] ||
        unit_axis(plan, access->tensor) != access->tensor->rank - 1 ||
        !find_digits(plan, grid, access, &digits) || !make_up_the_grid(plan, loop, grid, &digits))
        return false;
    for (int i = 0; i < digits.count; i++)
        if (i >= grid->digits.count || !same_digit(digits.items[i], grid->digits.items[i]))
            return false;
    return true;
}

const Formula *find_flat_accesses(const Plan *plan, const Op *loop, GridPlan *grid) {
    Context *context = plan->context;
    const Formula *gaps = formula_number(context, 0);
    int narrowest = GPU_VECTOR_BYTES, flat_loads = 0, other_loads = 0;
    grid->flat = NEW_ARRAY(context, bool, plan->function->op_count);
    EACH_OP(op, loop->regions[0]) {
        if (!is_access(op))
            continue;
        grid->flat[op->id] = is_flat(plan, loop, grid, op);
        if (!grid->flat[op->id] && op->code == OP_STORE)
            return NULL;
        if (!grid->flat[op->id]) {
            other_loads += !is_scalar(result_of(op));
            continue;
        }
        flat_loads += op->code == OP_LOAD;
        narrowest = (int)smaller(narrowest, element_bytes(op->tensor->type));
        gaps = formula_of(context, FORMULA_ADD, gaps, gaps_formula(plan, op->tensor));
    }
    grid->batch = (int)smaller(GPU_VECTOR_BYTES / narrowest, MOST_LANES);
    /* A warp's other loads are spread over as many times more cache lines. */
    if (other_loads > 2 * flat_loads + 1)
        return NULL;
    return formula_named(context, gaps, "gaps_between_rows");
}
