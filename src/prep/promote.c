/* A sum that is kept in a tensor moves into a variable:
 *
 *     for k in range(K):                  for j in range(N):
 *         for j in range(N):        to        total = C[j]
 *             C[j] += A[k] * B[k, j]          for k in range(K): total += A[k] * B[k, j]
 *                                             C[j] = total
 *
 * Each element still gets its terms in the same order. A loop over k that stands outside the
 * parallel loop first moves inside it. */
#include "ir/clone.h"
#include "prep/passes.h"
#include "prep/sums.h"

enum { MAX_NEST = 12, INDEX_DEPTH = 10 };

/* Loops directly inside each other, with one store at the centre and no other effect. */
typedef struct {
    Op *loops[MAX_NEST];
    int depth;
    Op *store, *load;
    bool needs_apart;
    int axes[MAX_NEST]; /* the tensor's axis that each loop runs along, or -1 if it sums */
} Nest;

static bool has_fixed_bounds(const Op *loop, const Region *outermost) {
    for (int i = 0; i < loop->operands.count; i++)
        if (defined_within(operand(loop, i), outermost))
            return false;
    return true;
}

static bool reads_stored_place(const Op *load, const Op *store) {
    return same_place(load, store) && load->parent == store->parent &&
           same_shape(accessed_shape(load), accessed_shape(store));
}

/* The only access that may see the store must be a load of the same place, just before it. */
static bool find_load(Nest *nest) {
    const Region *body = nest->loops[0]->regions[0];
    bool stored = false;
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        stored |= op == nest->store;
        if (op->code != OP_LOAD || alias_class(op->tensor) != alias_class(nest->store->tensor))
            continue;
        if (op->tensor != nest->store->tensor) {
            nest->needs_apart = true;
            continue;
        }
        if (nest->load || stored || !reads_stored_place(op, nest->store))
            return false;
        nest->load = op;
    }
    return nest->load != NULL;
}

/* With `tiled`, the outermost loop may go over tiles. */
static bool find_nest(const Prep *prep, Op *outermost, bool tiled, Nest *nest) {
    Op *op = outermost;
    for (; op && op->code != OP_STORE; op = only_effect(op->regions[0])) {
        bool fits = op->code == OP_PARALLEL ? op->binding == BIND_NONE : is_plain_loop(op);
        fits |= tiled && op == outermost && !op->results.count &&
                is_number(operand(op->regions[0]->last, 0), 1);
        if (!fits || nest->depth == MAX_NEST || !has_fixed_bounds(op, outermost->regions[0]))
            return false;
        nest->loops[nest->depth++] = op;
    }
    nest->store = op;
    return op && find_load(nest) && (prep->assume_apart || !nest->needs_apart);
}

/* Each loop must leave the place alone, or run along an axis of its own. */
static bool find_axes(Context *context, Nest *nest) {
    bool sums = false;
    for (int i = 0; i < nest->depth; i++) {
        Dependents dependents = find_dependents(context, nest->loops[i], 0);
        nest->axes[i] = axis_run_along(nest->store, nest->loops[i], nest->loops[0]->regions[0]);
        if (nest->axes[i] < 0 && has_dependent_operand(&dependents, nest->store, 1))
            return false;
        sums |= nest->axes[i] < 0;
    }
    return sums;
}

static void enter(Builder *builder, Region *region) {
    builder->region = region;
    builder->before = NULL;
}

static void build_yield(Builder *builder, const Op *owner, Value *carried) {
    Value *operands[] = {build_constant(builder, TYPE_BOOL, 1), carried};
    build_op(builder, OP_YIELD, owner->code == OP_IF ? 0 : 1 + (carried != NULL), operands);
}

/* Leaves the builder in the body of a loop like `model`. */
static Op *open_loop(Copier *copier, const Op *model, Value *initial) {
    Builder *builder = copier->builder;
    builder->position = model->position;
    Op *loop = build_op(builder, OP_FOR, initial ? 3 : 2,
                        (Value *[]){operand(model, 0), operand(model, 1), initial});
    add_counter(builder, loop, model->counters.items[0].name, model->counters.items[0].step, false,
                0);
    enter(builder, new_region(builder, loop));
    const Value *old = model->regions[0]->arguments.items[0];
    Value *counter = add_argument(builder, builder->region, TYPE_I64, NULL);
    counter->name = old->name;
    map_value(copier, old, counter);
    if (initial) {
        add_argument(builder, builder->region, initial->type, &initial->shape);
        add_result(builder, loop, initial->type, &initial->shape);
    }
    return loop;
}

/* Ends the builder's region, and goes on behind its owner. */
static Op *close_region(Builder *builder, Value *carried) {
    Op *owner = builder->region->owner;
    build_yield(builder, owner, carried);
    builder->region = owner->parent;
    builder->before = owner->next;
    return owner;
}

/* Where nothing is summed, nothing may be stored: the place could be another program's. */
static void open_guard(Builder *builder, const Nest *nest) {
    Value *runs = build_constant(builder, TYPE_BOOL, 1);
    for (int i = 0; i < nest->depth; i++) {
        const Op *loop = nest->loops[i];
        bool rises = loop->counters.items[0].step > 0;
        if (nest->axes[i] < 0)
            runs = build_binary(
                builder, OP_AND, runs,
                build_binary(builder, OP_LESS, operand(loop, !rises), operand(loop, rises)));
    }
    Op *guard = build_op(builder, OP_IF, 1, &runs);
    new_region(builder, guard);
    enter(builder, new_region(builder, guard));
    build_yield(builder, guard, NULL);
    enter(builder, guard->regions[0]);
}

/* Copies what the nest computes. With a `running` value, that stands for the load. */
static void copy_work(Copier *copier, const Nest *nest, Value *running) {
    const Region *body = nest->loops[0]->regions[0];
    for (const Op *op = body->first; op != nest->store; op = walk_next(body, op)) {
        if (op == nest->load && running)
            map_value(copier, result_of(op), running);
        else if (!op->regions[0])
            copy_op(copier, op);
    }
}

static void build_sum(Copier *copier, const Nest *nest) {
    Builder *builder = copier->builder;
    for (int i = 0; i < nest->depth; i++)
        if (nest->axes[i] < 0)
            map_value(copier, nest->loops[i]->regions[0]->arguments.items[0],
                      operand(nest->loops[i], 0));
    copy_work(copier, nest, NULL);
    Op *store = copy_op(copier, nest->store);
    builder->before = store;
    Value *running = mapped_value(copier, result_of(nest->load));
    for (int i = 0; i < nest->depth; i++)
        if (nest->axes[i] < 0)
            running = open_loop(copier, nest->loops[i], running)->regions[0]->arguments.items[1];
    copy_work(copier, nest, running);
    running = mapped_value(copier, operand(nest->store, 0));
    while (builder->region != store->parent)
        running = result_of(close_region(builder, running));
    store->operands.items[0] = running;
    builder->before = NULL;
}

/* Outside the tensor a load gives 0 each time, but then the sum is never stored either. */
static bool promote_nest(Rewriter *rewriter, Op *loop) {
    Prep *prep = rewriter->state;
    const Op *program = enclosing_program(loop);
    Nest nest = {0};
    if (loop->code != OP_FOR || !program || program->binding != BIND_NONE ||
        !find_nest(prep, loop, false, &nest) || !find_axes(prep->context, &nest))
        return false;
    Builder *builder = &rewriter->builder;
    Copier copier = {.builder = builder};
    open_guard(builder, &nest);
    for (int axis = 0; axis < nest.store->tensor->rank; axis++)
        for (int i = 0; i < nest.depth; i++)
            if (nest.axes[i] == axis)
                open_loop(&copier, nest.loops[i], NULL);
    build_sum(&copier, &nest);
    while (builder->region != loop->parent)
        close_region(builder, NULL);
    remove_op(loop);
    prep->relied_on_apart |= nest.needs_apart;
    return true;
}

/* Whether a value is the same in each iteration of a loop that carries nothing. */
static bool stays_put(const Value *value, const Op *loop, int depth) {
    const Span *span = loop->counters.items[0].span;
    const Op *op = value->op;
    if (!defined_within(value, loop->regions[0]))
        return true;
    if (!op)
        return value->region->owner->code == OP_PARALLEL;
    bool stays = depth && !op->regions[0] && (!span || op->span != span);
    for (int axis = 0; span && axis < value->shape.rank; axis++)
        stays = stays && value->shape.axes[axis].span != span;
    for (int i = 0; i < op->operands.count; i++)
        stays = stays && stays_put(operand(op, i), loop, depth - 1);
    return stays;
}

/* Inside a program a sum of products can go to an mma, and any f32 sum can be compensated. */
static bool gains_inside(const Prep *prep, Op *loop, const Op *store) {
    const Op *step = behind_views(operand(store, 0), NULL)->op;
    if (!prep->function->precise && store->tensor->type == TYPE_F32 && step && is_sum(step))
        return true;
    Dependents dependents = find_dependents(prep->context, loop, 0);
    return is_scalar(operand(store, 0)) && find_summed_product(&dependents).product;
}

/* Every launch of the parallel loop gives each program the same places, and no two programs share
 * one, so a program may as well do all of its launches at once. */
static bool sink_into_program(Rewriter *rewriter, Op *loop) {
    Prep *prep = rewriter->state;
    Nest nest = {0};
    if (loop->code != OP_FOR || !find_nest(prep, loop, true, &nest) || nest.depth < 2 ||
        nest.loops[1]->code != OP_PARALLEL || !gains_inside(prep, loop, nest.store) ||
        !stays_put(result_of(nest.load), loop, INDEX_DEPTH))
        return false;
    Builder *builder = &rewriter->builder;
    Op *program = nest.loops[1], *rest = program->next;
    remove_op(program);
    insert_op(builder, program);
    remove_op(loop);
    builder->region = loop->regions[0];
    builder->before = rest;
    inline_region(builder, program->regions[0]);
    builder->region = program->regions[0];
    builder->before = builder->region->last;
    insert_op(builder, loop);
    prep->relied_on_apart |= nest.needs_apart;
    return true;
}

void promote_sums(Prep *prep) {
    rewrite(prep->context, prep->function, NULL, sink_into_program, prep);
    rewrite(prep->context, prep->function, promote_nest, NULL, prep);
}
