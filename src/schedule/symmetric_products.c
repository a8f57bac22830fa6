/* A result that equals its own transpose, as `A.T @ A` or a table of distances does, needs only
 * half its products. On a CPU the contraction skips its blocks above the diagonal, so the program
 * stores nothing of use there, and a second loop mirrors the lower half:
 *
 *     for i, j in parallel(tiles(N, 64), tiles(N, 64)):
 *         if i.start <= j.start:
 *             Y[i, j] = where(i[:, None] < j, Y[j, i].T, Y[i, j])
 *
 * This comes last of the rewrites, as no other knows that a part of the result is missing. */
#include "ir/clone.h"
#include "prep/rewrite.h"
#include "schedule/conflicts.h"
#include "schedule/work.h"

enum {
    MIRRORED_SIZE = 64,
    LEAST_SIDE = 48,  /* of fewer, most blocks touch the diagonal */
    LEAST_TERMS = 48, /* that cost more than a mirrored element */
    MOST_COMPARED = 1000,
};

typedef struct {
    const Scheduler *scheduler;
    const Op *program;
    Op *store;
    int places[2];        /* the tensor's axes that are mirrored */
    const Span *spans[2]; /* which run along those, in the order of the program's counters */
    int budget;
} Square;

static const Span *partner(const Square *square, const Span *span) {
    return span == square->spans[0]   ? square->spans[1]
           : span == square->spans[1] ? square->spans[0]
                                      : span;
}

/* Whether they have the same axes in some order, once the two spans have changed places. A shape
 * may have each span once, and one axis of known length, so that views can be ignored. */
static bool shapes_mirror(const Square *square, const Shape *a, const Shape *b) {
    int unmatched = 0;
    for (int j = 0; j < b->rank; j++)
        unmatched += !is_unit_axis(b->axes[j]);
    for (int i = 0; i < a->rank; i++) {
        Axis axis = a->axes[i];
        int likes = 0, matches = 0;
        if (is_unit_axis(axis))
            continue;
        for (int j = 0; j < a->rank; j++)
            likes += a->axes[j].span == axis.span && !is_unit_axis(a->axes[j]);
        for (int j = 0; j < b->rank; j++)
            matches +=
                b->axes[j].span == partner(square, axis.span) && b->axes[j].length == axis.length;
        if (likes != 1 || matches != 1)
            return false;
        unmatched--;
    }
    return !unmatched;
}

/* For operations whose shapes mirror: whether they fold alike, and not along the two spans. */
static bool fold_alike(const Square *square, const Op *a, const Op *b) {
    const Shape *shape = &operand(a, 0)->shape;
    uint32_t folded = a->code == OP_MMA ? 1U << (shape->rank - 1) : a->reduced;
    if (folded & (span_axes(shape, square->spans[0]) | span_axes(shape, square->spans[1])))
        return false;
    return a->code == OP_MMA ? !has_taps(a) && !has_taps(b) : a->combiner == b->combiner;
}

static bool mirror(Square *square, const Value *a, const Value *b);

static bool operands_mirror(Square *square, const Op *a, const Op *b, bool crosswise) {
    for (int i = 0; i < a->operands.count; i++)
        if (!mirror(square, operand(a, i), operand(b, crosswise && i < 2 ? !i : i)))
            return false;
    return true;
}

static const Value *start_of(const Span *span) {
    return span->loop->regions[0]->arguments.items[span->counter];
}

/* Whether `b` is what `a` would be if the two spans changed places. */
static bool mirror(Square *square, const Value *a, const Value *b) {
    if (--square->budget < 0 || a->type != b->type || !shapes_mirror(square, &a->shape, &b->shape))
        return false;
    if (defined_by(a, OP_VIEW) || defined_by(b, OP_VIEW))
        return mirror(square, behind_views(a, NULL), behind_views(b, NULL));
    for (int i = 0; i < 2; i++)
        if (a == start_of(square->spans[i]))
            return b == start_of(square->spans[!i]);
    /* What a loop carries is checked with its results, which alone lead here. */
    if (!a->op || !b->op || !defined_within(a, square->program->regions[0]))
        return a == b;
    const Op *op = a->op, *other = b->op;
    if (op->code != other->code)
        return false;
    if (op->code == OP_IOTA || op->code == OP_CONSTANT)
        return op->bits == other->bits;
    if (op->code == OP_FOR) {
        const Op *yield = op->regions[0]->last;
        return a == b && operands_mirror(square, op, op, false) &&
               operands_mirror(square, yield, yield, false);
    }
    if (op->code == OP_LOAD)
        return op->tensor == other->tensor &&
               !may_be_written(square->scheduler, square->program, op->tensor) &&
               operands_mirror(square, op, other, false);
    bool folds = op->code == OP_MMA || op->code == OP_REDUCE;
    if (folds ? !fold_alike(square, op, other) : !opcode_has(op->code, ELEMENTWISE))
        return false;
    bool commutes = op->code == OP_MMA || opcode_has(op->code, COMMUTES);
    return operands_mirror(square, op, other, false) ||
           (commutes && operands_mirror(square, op, other, true));
}

/* The program's span of which the index is just the indexes, counted from 0; or NULL. */
static const Span *span_counted(const Op *program, const Value *index) {
    index = behind_views(index, NULL);
    const Span *span = index->shape.rank == 1 ? index->shape.axes[0].span : NULL;
    if (!span || span->loop != program || !defined_by(index, OP_ADD) ||
        !is_number(operand(program, 2 * span->counter), 0))
        return NULL;
    int side = operand(index->op, 0) != start_of(span);
    return operand(index->op, side) == start_of(span) &&
                   defined_by(operand(index->op, !side), OP_IOTA)
               ? span
               : NULL;
}

static bool is_square_product(const Square *square, const Op *op) {
    return op->code == OP_MMA && is_float(result_of(op)->type) &&
           span_axes(&result_of(op)->shape, square->spans[0]) &&
           span_axes(&result_of(op)->shape, square->spans[1]);
}

/* Returns one of its products, or NULL. */
static const Op *find_square(const Scheduler *scheduler, const Op *program, Square *square) {
    *square = (Square){scheduler, program, .budget = MOST_COMPARED};
    Op *store = square->store = program->regions[0]->last->previous;
    if (!store || store->code != OP_STORE || accessed_shape(store)->rank != 2)
        return NULL;
    int found = 0;
    for (int a = 0; a < store->tensor->rank; a++) {
        const Span *span = span_counted(program, index_operand(store, a));
        if (span && found < 2) {
            square->places[found] = a;
            square->spans[found++] = span;
        }
    }
    const Span *first = square->spans[0], *second = square->spans[1];
    if (found < 2 || first == second || first->size != second->size ||
        operand(program, 2 * first->counter + 1) != operand(program, 2 * second->counter + 1))
        return NULL;
    square->spans[first->counter > second->counter] = first;
    square->spans[first->counter < second->counter] = second;
    for (int a = 0; a < store->tensor->rank; a++)
        if (a != square->places[0] && a != square->places[1] &&
            !mirror(square, index_operand(store, a), index_operand(store, a)))
            return NULL;
    const Op *product = NULL;
    EACH_OP(op, program->regions[0]) {
        if (op != store && opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT))
            return NULL;
        product = is_square_product(square, op) ? op : product;
    }
    return product && mirror(square, operand(store, 0), operand(store, 0)) ? product : NULL;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    const Estimator *estimator = &scheduler->typical;
    Square square;
    const Op *mma = scheduler->target->gpu ? NULL : find_square(scheduler, program, &square);
    const Formula *side =
        mma ? exact_formula(estimator, operand(program, 2 * square.spans[0]->counter + 1)) : NULL;
    if (!side)
        return false;
    Axis k = operand(mma, 0)->shape.axes[result_of(mma)->shape.rank];
    const Formula *terms = k.span ? count_formula(estimator, k.span->loop, k.span->counter)
                                  : formula_number(context, (double)k.length);
    const Formula *guard = formula_both(
        context, formula_of(context, FORMULA_LESS, formula_number(context, LEAST_SIDE), side),
        formula_of(context, FORMULA_LESS, formula_number(context, LEAST_TERMS), terms));
    /* An element that falls outside the tensor cannot be mirrored. A split's partial sums fit. */
    const Tensor *tensor = square.store->tensor;
    for (int i = 0; i < 2 && !tensor->written_first; i++) {
        const Formula *extent =
            tensor->scratch ? exact_formula(estimator, operand(tensor->scratch, square.places[i]))
                            : extent_formula(estimator, tensor, square.places[i]);
        if (!extent)
            return false;
        guard = formula_both(context, guard,
                             formula_of(context, FORMULA_LESS,
                                        formula_with(context, FORMULA_SUBTRACT, side, 1), extent));
    }
    offered[0] = (Alternative){"with half of its symmetric result mirrored", .guard = guard};
    offered[1] = (Alternative){.description = "with all of it computed"};
    return true;
}

/* Turns a copy of the program into the loop that mirrors. What it computed is then dead. */
static void build_mirroring(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Square square;
    REQUIRE(builder->context, find_square(scheduler, program, &square));
    Op *store = square.store;
    Value *starts[2];
    for (int i = 0; i < 2; i++) {
        Counter *counter = &program->counters.items[square.spans[i]->counter];
        counter->span->size = MIRRORED_SIZE;
        counter->name = counter->span->name = i ? "(columns)" : "(rows)";
        starts[i] = program->regions[0]->arguments.items[square.spans[i]->counter];
    }
    stand_before(builder, store);
    Op *branch = build_branch(builder, build_binary(builder, OP_LESS_EQUAL, starts[0], starts[1]));
    stand_before(builder, branch->regions[0]->last);

    int rank = store->tensor->rank, p = square.places[0], q = square.places[1];
    Value **at = duplicate(builder->context, store->operands.items + 1, (size_t)rank, sizeof *at);
    const Shape *shape = accessed_shape(store);
    Value *halves[2];
    for (int i = 0; i < 2; i++) {
        halves[i] = build_value(builder, OP_LOAD, store->tensor->type, shape, rank, at);
        halves[i]->op->tensor = store->tensor;
        at[p] = index_operand(store, q);
        at[q] = index_operand(store, p);
    }
    bool p_is_row = span_counted(program, index_operand(store, p)) == square.spans[0];
    Value *is_above = build_binary(builder, OP_LESS, index_operand(store, p_is_row ? p : q),
                                   index_operand(store, p_is_row ? q : p));
    store->operands.items[0] = build_select(builder, is_above, halves[1], halves[0]);
    remove_op(store);
    insert_op(builder, store);
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Square square;
    REQUIRE(builder->context, find_square(scheduler, program, &square));
    stand_before(builder, program->next);
    build_mirroring(scheduler, copy_op(&(Copier){.builder = builder}, program));
    const Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op))
        for (int i = 0; i < 2 && is_square_product(&square, op); i++)
            op->triangle |= span_axes(&result_of(op)->shape, square.spans[i]);
}

const Rewrite mirror_symmetric_products = {.name = "symmetric-products",
                                           .for_speed = true,
                                           .only_if_likely = true,
                                           .offer = offer,
                                           .apply = apply};
