/* Lets the forward kernel save its products, or the results of an online softmax, so that the
 * backward one need not run those loops again; or lets the backward one read the output itself.
 *
 * A value is saved at the indexes of a store to the first float output, in a tensor of that
 * output's shape. The two kernels may cut their tiles differently, so it must not depend on cuts.
 */
#include "grad/state.h"

#include "analysis/analysis.h"
#include "base/text.h"
#include "grad/dependence.h"
#include "prep/prep.h"
#include "schedule/recurrence.h"

static bool is_unsized(const Op *loop) {
    const Span *span = loop->code == OP_FOR ? loop->counters.items[0].span : NULL;
    return span && !span->size;
}

static bool follows_cuts(const Nest *nest, const Value *value, Counters spans) {
    Dependence depends = dependence_of(nest, value);
    return depends.changing || (depends.mixed | depends.summed) & spans;
}

/* Whether a value adds to a loop's running sums nothing but products along the loop's span. */
static bool adds_products(const Nest *nest, const Op *loop, const Value *value) {
    const Op *op = value->op;
    if (!op)
        return value->region == loop->regions[0];
    if (op->code == OP_ADD)
        return adds_products(nest, loop, operand(op, 0)) &&
               adds_products(nest, loop, operand(op, 1));
    if (op->code != OP_MMA)
        return is_number(value, 0);
    Counters own = counter_bit(nest, (Level){(Op *)loop, 0});
    return operand(op, 0)->shape.axes[value->shape.rank].span == loop->counters.items[0].span &&
           !follows_cuts(nest, operand(op, 0), own) && !follows_cuts(nest, operand(op, 1), own) &&
           adds_products(nest, loop, operand(op, 2));
}

/* Whether every loop of a program gives the same at any tile size, but for rounding. */
static bool loops_ignore_cuts(const Nest *nest) {
    for (const Op *op = nest->program; op; op = next_within(nest->program, op))
        for (int i = 0; is_unsized(op) && i < op->results.count; i++)
            if (may_break(op) || !carries_sum(nest->context, op, i) ||
                !adds_products(nest, op, carried_yield(op, i)))
                return false;
    return true;
}

static bool multiplies(const Op *root) {
    for (const Op *op = root; op; op = next_within(root, op))
        if (op->code == OP_MMA)
            return true;
    return false;
}

/* Whether the derivative of something that follows from a value needs that value. */
static bool is_needed(Analysis *analysis, const Value *value, int depth) {
    const Uses *uses = uses_of(analysis, value);
    for (int i = 0; i < uses->count; i++) {
        const Op *op = uses->items[i].op;
        Bits bits;
        bool linear = is_sum(op) || op->code == OP_CONVERT || op->code == OP_NEGATE ||
                      op->code == OP_VIEW ||
                      (op->code == OP_MULTIPLY && is_constant(operand(op, 1), &bits));
        if (op->code != OP_STORE &&
            (!linear || !depth || is_needed(analysis, result_of(op), depth - 1)))
            return true;
    }
    return false;
}

/* Whether a store reaches a place inside the tensor for each element, which a load can find again.
 */
static bool is_fit_store(const Nest *nest, Analysis *analysis, const Op *store) {
    for (int axis = 0; axis < store->tensor->rank; axis++)
        if (!index_in_bounds(analysis, store, axis) ||
            follows_cuts(nest, operand(store, 1 + axis), counters_around(nest, store->parent)) ||
            dependence_of(nest, operand(store, 1 + axis)).from_data)
            return false;
    return true;
}

static Values products_before(const Nest *nest, Analysis *analysis, const Op *store) {
    enum { SEARCH_DEPTH = 6 };
    Values products = {0};
    Counters programs = counters_around(nest, store->parent);
    if (!loops_ignore_cuts(nest))
        return products;
    for (const Op *op = store->parent->first; op != store; op = op->next) {
        for (int i = 0; multiplies(op) && i < op->results.count; i++) {
            Value *value = op->results.items[i];
            if (value->type == TYPE_F32 && same_shape(&value->shape, accessed_shape(store)) &&
                !follows_cuts(nest, value, programs) && is_needed(analysis, value, SEARCH_DEPTH))
                PUSH(nest->context, products, value);
        }
    }
    return products;
}

/* Whether it is a view that only adds or drops axes of length 1. */
static bool only_adds_units(const Value *value) {
    if (!defined_by(value, OP_VIEW))
        return false;
    for (int axis = 0, last = -1; axis < value->shape.rank; axis++) {
        int behind = axis_behind_view(value->op, axis);
        if (is_unit_axis(value->shape.axes[axis]))
            continue;
        if (behind <= last)
            return false;
        last = behind;
    }
    return true;
}

/* The value without what only masks it, rounds it, or adds axes of length 1 on its way to a store.
 */
static Value *before_rounding(const int *uses, Value *value) {
    Bits bits;
    for (const Op *op = value->op; op; op = value->op) {
        int passed = op->code == OP_SELECT ? 1 + is_constant(operand(op, 1), &bits) : 0;
        bool passes = op->code == OP_SELECT ? is_constant(operand(op, 3 - passed), &bits)
                                            : op->code == OP_CONVERT || only_adds_units(value);
        if (!passes || !is_float(operand(op, passed)->type) || is_scalar(operand(op, passed)) ||
            uses[operand(op, passed)->id] != 1)
            break;
        value = operand(op, passed);
    }
    return value;
}

/* The value with the axes of `shape`, if the two differ only in axes of length 1; or NULL. Without
 * a builder it only tests that. */
static Value *with_shape(Builder *builder, Value *value, const Shape *shape) {
    int places[MAX_RANK], place = 0;
    for (int axis = 0; axis <= value->shape.rank; axis++) {
        while (place < shape->rank && is_unit_axis(shape->axes[place]))
            place++;
        if (axis == value->shape.rank)
            break;
        places[axis] = is_unit_axis(value->shape.axes[axis]) ? -1 : place++;
        if (places[axis] >= 0 &&
            (place > shape->rank || !same_axis(value->shape.axes[axis], shape->axes[place - 1])))
            return NULL;
    }
    return place < shape->rank ? NULL : builder ? build_view(builder, value, shape, places) : value;
}

static bool is_online_softmax(Context *context, const Op *op) {
    const Recurrence *found = op->code == OP_FOR ? find_recurrences(context, op) : NULL;
    for (int i = 0; found && i < op->results.count; i++)
        if (found[i].leads_sums && !found[i].has_head_start)
            return true;
    return false;
}

/* The results of an online softmax before the store, which have `shape`. They fit only one another,
 * so there are none unless the loop is then needless: one more may be the dividend of `quotient`.
 */
static Values softmax_results(const Nest *nest, Analysis *analysis, const Op *store,
                              const Shape *shape, const Value *quotient, int most) {
    Counters programs = counters_around(nest, store->parent);
    for (const Op *op = store->parent->first; op != store; op = op->next) {
        Values results = {0};
        bool fits = is_online_softmax(nest->context, op);
        for (int i = 0; fits && i < op->results.count; i++) {
            Value *result = op->results.items[i];
            if (quotient && defined_by(quotient, OP_DIVIDE) && operand(quotient->op, 0) == result &&
                uses_of(analysis, result)->count == 1)
                continue;
            fits = result->type == TYPE_F32 && with_shape(NULL, result, shape) &&
                   !follows_cuts(nest, result, programs);
            PUSH(nest->context, results, result);
        }
        if (fits && results.count <= most)
            return results;
    }
    return (Values){0};
}

/* The shape of a store without its last axis, if that alone runs along the tensor's last. */
static bool find_rows(const Op *store, Shape *rows) {
    int rank = store->tensor->rank, places[MAX_RANK];
    const Shape *shape = accessed_shape(store);
    uint32_t last = shape->rank ? 1U << (shape->rank - 1) : 0;
    for (int axis = 0; axis < rank; axis++)
        if ((real_axes(index_operand(store, axis)) & last) != (axis == rank - 1 ? last : 0))
            return false;
    *rows = keep_axes(shape, ~last, places);
    return last && defined_by(behind_views(index_operand(store, rank - 1), NULL), OP_IOTA) &&
           !shape->axes[shape->rank - 1].span;
}

static Values values_to_save(Context *context, const Function *function, const Saving *saving,
                             const Op *store) {
    const Nest *nest = study_nest(context, function, store->parent->owner, NULL);
    Analysis *analysis = analyse(context, function, NULL);
    Values values = {0};
    if (!nest || !is_fit_store(nest, analysis, store))
        return values;
    if (!saving->has_output) {
        values = products_before(nest, analysis, store);
        return values.count ? values
                            : softmax_results(nest, analysis, store, accessed_shape(store), NULL,
                                              saving->count);
    }
    for (const Op *op = function->body->first; op; op = walk_next(function->body, op))
        if (op != store && op->tensor == store->tensor && opcode_has(op->code, WRITES_MEMORY))
            return values;
    PUSH(context, values, operand(store, 0));
    if (saving->count == 1)
        return values;
    Shape rows;
    const Parameter *last = &saving->signature.parameters[saving->signature.parameter_count - 1];
    if (last->rank == store->tensor->rank || !find_rows(store, &rows))
        return (Values){0};
    Values sums = softmax_results(nest, analysis, store, &rows,
                                  before_rounding(count_uses(context, function), operand(store, 0)),
                                  saving->count - 1);
    for (int i = 0; i < sums.count; i++)
        PUSH(context, values, sums.items[i]);
    return sums.count ? values : sums;
}

/* At the place of the store, or of its rows. */
static void save_value(Builder *builder, const Op *store, Tensor *tensor, Value *value) {
    int places[MAX_RANK], rank = accessed_shape(store)->rank;
    uint32_t kept = (1U << (rank - (tensor->rank < store->tensor->rank))) - 1;
    Shape shape = keep_axes(accessed_shape(store), kept, places);
    Value *indexes[MAX_TENSOR_RANK];
    for (int axis = 0; axis < tensor->rank; axis++)
        indexes[axis] = build_narrowed(builder, index_operand(store, axis), kept);
    build_write(builder, OP_STORE, tensor, with_shape(builder, value, &shape), indexes);
}

static Op *first_store(const Function *function, int parameter) {
    for (const Op *loop = function->body->first; loop; loop = loop->next)
        for (Op *op = loop->code == OP_PARALLEL ? loop->regions[0]->first : NULL; op; op = op->next)
            if (op->code == OP_STORE && op->tensor->parameter == parameter)
                return op;
    return NULL;
}

Function *save_values(Context *context, const Saving *saving, const Function *forward,
                      Instance instance) {
    Function *function = function_like(context, &saving->signature, forward, instance);
    Builder builder = {context, function, function->body, NULL, forward->signature->position};
    Copier copier = {.builder = &builder};
    for (const Op *op = forward->body->first; op; op = op->next)
        copy_op(&copier, op);
    for (Op *op = function->body->first; op; op = walk_next(function->body, op))
        if (op->tensor && op->tensor->parameter >= 0)
            op->tensor = parameter_tensor(function, op->tensor->parameter);
    tidy_function(context, function, "save");
    Op *store = first_store(function, saving->output);
    Values values = store ? values_to_save(context, function, saving, store) : (Values){0};
    int first = forward->signature->parameter_count;
    for (int i = 0; i < values.count && i < saving->count; i++) {
        builder = builder_before(&builder, store);
        Tensor *tensor = parameter_tensor(function, first + i);
        if (tensor)
            save_value(&builder, store, tensor, values.items[i]);
    }
    function->precise = false;
    renumber_function(function);
    return function;
}

/* Moves the arithmetic that makes an index ahead of `op`, which stands in the same region. */
static bool move_ahead(Grad *grad, Value *index, Op *op) {
    Op *maker = index->op;
    bool later = false;
    for (const Op *each = op; each && maker; each = each->next)
        later |= each == maker;
    if (!later)
        return true;
    if (maker == op || opcode_regions(maker->code) || maker->tensor)
        return false;
    for (int i = 0; i < maker->operands.count; i++)
        if (!move_ahead(grad, operand(maker, i), op))
            return false;
    Builder builder = builder_before(&grad->builder, op);
    remove_op(maker);
    insert_op(&builder, maker);
    return true;
}

/* Whether what follows from a value, element by element, is compared with more than a constant. */
static bool is_compared(Analysis *analysis, const Value *value, int *budget) {
    const Uses *uses = uses_of(analysis, value);
    for (int i = 0; i < uses->count; i++) {
        const Op *op = uses->items[i].op;
        Bits bits;
        if (--*budget < 0)
            return true;
        bool compares =
            opcode_has(op->code, COMPARES) || op->code == OP_MAXIMUM || op->code == OP_MINIMUM;
        if (compares && operand(op, 0) != operand(op, 1) &&
            !is_constant(operand(op, !uses->items[i].index), &bits))
            return true;
        /* An exponential is no longer the element that was picked. */
        if ((op->code == OP_VIEW || opcode_has(op->code, ELEMENTWISE)) &&
            !opcode_has(op->code, PRELUDE) && is_float(result_of(op)->type) &&
            is_compared(analysis, result_of(op), budget))
            return true;
    }
    return false;
}

/* An extreme equals one of its elements only while both come from one kernel. A saved one must not
 * meet elements that are computed again, whose last bits may differ. */
static bool may_meet_its_elements(Grad *grad, const Value *value) {
    enum { MOST_USES = 256 };
    const Op *op = value->op;
    if (op->code == OP_SCAN || (op->code == OP_REDUCE && op->combiner != OP_ADD))
        return true;
    if (op->code == OP_MMA || (op->code == OP_FOR && carries_sum(grad->context, op, value->index)))
        return false;
    Analysis *analysis = analyse(grad->context, grad->function, NULL);
    int budget = MOST_USES;
    return is_compared(analysis, value, &budget) ||
           (op->code == OP_FOR && is_compared(analysis, carried_yield(op, value->index), &budget));
}

void take_saving_store(Grad *grad, const Tensor *stand_in, Tensor *saved, bool is_rounded) {
    const Region *body = grad->function->body;
    for (Op *store = body->first, *next; store; store = next) {
        next = walk_next(body, store);
        if (store->code != OP_STORE || store->tensor != stand_in)
            continue;
        store->tensor = saved;
        const Region *region = store->parent;
        remove_op(store);
        Value *value = operand(store, 0);
        if (is_rounded)
            value = before_rounding(count_uses(grad->context, grad->function), value);
        else if (defined_by(behind_views(value, NULL), OP_FOR) && only_adds_units(value))
            value = operand(value->op, 0);
        bool usable =
            value->op && value->op->parent == region && !may_meet_its_elements(grad, value);
        for (int i = 1; usable && i < store->operands.count; i++)
            usable = move_ahead(grad, operand(store, i), value->op);
        if (usable)
            PUSH(grad->context, grad->saved, ((Saved){value, store}));
    }
    renumber_function(grad->function);
}

void load_saved(Grad *grad, const Op *op) {
    for (int i = 0; i < grad->saved.count; i++) {
        const Op *store = grad->saved.items[i].store;
        Value *value = grad->saved.items[i].value, *indexes[MAX_TENSOR_RANK];
        if (value->op != op)
            continue;
        for (int axis = 0; axis < store->tensor->rank; axis++)
            indexes[axis] = primal(grad, operand(store, 1 + axis));
        Shape stored = mapped_shape(&grad->copier, accessed_shape(store));
        Value *loaded = build_load(&grad->builder, store->tensor, &stored, indexes);
        loaded = with_shape(&grad->builder, loaded, &primal(grad, value)->shape);
        map_value(&grad->copier, value, build_convert(&grad->builder, loaded, value->type));
        add_note(grad->context, grad->notes,
                 format_string(grad->context, "line %d: a value from here is read from %s",
                               op->position.line, store->tensor->name));
    }
}
