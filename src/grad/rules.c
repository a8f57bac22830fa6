/* The derivative of each operation. At ties and kinks they follow PyTorch. */
#include "grad/state.h"

#include "base/integer.h"
#include "grad/dependence.h"

#include <math.h>

void accumulate(Grad *grad, const Value *value, Adjoint adjoint) {
    Builder *builder = &grad->builder;
    if (!grad->varied[value->id] || !adjoint.value || !is_float(value->type))
        return;
    const Shape *shape = &primal(grad, (Value *)value)->shape;
    Value *term = adjoint.value;
    if (!shape->rank)
        term = build_reduction(builder, OP_ADD, term, (1U << term->shape.rank) - 1);
    term = build_convert(builder, term, computed_type(value->type));
    if (is_scalar(term))
        term = build_broadcast(builder, term, shape);
    Adjoint *sum = &grad->adjoints[value->id];
    sum->value = sum->value ? build_binary(builder, OP_ADD, sum->value, term) : term;
    sum->masked |= adjoint.masked;
}

/* One elementwise operation on its way back. */
typedef struct {
    Grad *grad;
    const Op *op;
    Adjoint given;
    Value *x, *other, *y; /* the operand in question, the one beside it, and the result */
} Step;

static Value *number(const Step *step, double value) {
    return build_float(&step->grad->builder, step->given.value->type, value);
}

static Value *apply(const Step *step, Opcode code, Value *a, Value *b) {
    return opcode_operands(code) == 2 ? build_binary(&step->grad->builder, code, a, b)
                                      : build_unary(&step->grad->builder, code, a);
}

static Value *product(const Step *step, Value *a, Value *b) {
    return build_binary(&step->grad->builder, OP_MULTIPLY, a, b);
}

static Value *zero_where(const Step *step, Value *condition, Value *value) {
    return build_select(&step->grad->builder, condition, number(step, 0), value);
}

Adjoint keep_masked(Grad *grad, Adjoint adjoint, Value *result) {
    Builder *builder = &grad->builder;
    if (!adjoint.masked)
        return (Adjoint){result, false};
    Value *zero = build_constant(builder, result->type, 0);
    Value *lost =
        build_binary(builder, OP_AND, build_binary(builder, OP_EQUAL, adjoint.value, zero),
                     build_binary(builder, OP_NOT_EQUAL, result, result));
    return (Adjoint){build_select(builder, lost, zero, result), true};
}

static Adjoint as_given(const Step *step, Value *value) {
    return (Adjoint){value, step->given.masked};
}

static Adjoint times(const Step *step, Value *slope) {
    Bits bits;
    Value *result = product(step, step->given.value, slope);
    return is_constant(slope, &bits) && isfinite(bits_to_double(bits, slope->type))
               ? as_given(step, result)
               : keep_masked(step->grad, step->given, result);
}

static Adjoint over(const Step *step, Value *divisor) {
    return keep_masked(step->grad, step->given, apply(step, OP_DIVIDE, step->given.value, divisor));
}

static Adjoint of_power(const Step *step, int side) {
    Value *base = side ? step->other : step->x, *exponent = side ? step->x : step->other;
    Value *zero = number(step, 0);
    if (side == 0) {
        Value *lower =
            apply(step, OP_POWER, base, apply(step, OP_SUBTRACT, exponent, number(step, 1)));
        return times(step, zero_where(step, apply(step, OP_EQUAL, exponent, zero),
                                      product(step, exponent, lower)));
    }
    Value *flat = apply(step, OP_AND, apply(step, OP_EQUAL, base, zero),
                        apply(step, OP_LESS_EQUAL, zero, exponent));
    return times(step,
                 zero_where(step, flat, product(step, step->y, apply(step, OP_LOG, base, NULL))));
}

static Adjoint of_extreme(const Step *step) {
    Value *g = step->given.value, *x = step->x, *other = step->other;
    Value *loses = step->op->code == OP_MAXIMUM ? apply(step, OP_LESS, x, other)
                                                : apply(step, OP_LESS, other, x);
    Value *share = build_select(&step->grad->builder, apply(step, OP_EQUAL, x, other),
                                product(step, g, number(step, 0.5)), g);
    return as_given(step, zero_where(step, loses, share));
}

static Adjoint of_abs(const Step *step) {
    Builder *builder = &step->grad->builder;
    Value *g = step->given.value, *zero = number(step, 0);
    Value *below = build_select(builder, apply(step, OP_LESS, step->x, zero),
                                apply(step, OP_NEGATE, g, NULL), zero);
    return as_given(step, build_select(builder, apply(step, OP_LESS, zero, step->x), g, below));
}

/* Of a function of one operand, other than those that divide. */
static Value *slope_of(const Step *step) {
    Value *x = step->x, *y = step->y, *one = number(step, 1);
    Opcode code = step->op->code;
    if (code == OP_RSQRT)
        return product(step, product(step, product(step, y, y), y), number(step, -0.5));
    if (code == OP_EXP || code == OP_EXP2)
        return code == OP_EXP ? y : product(step, y, number(step, M_LN2));
    if (code == OP_EXPM1)
        return apply(step, OP_ADD, y, one);
    if (code == OP_SIN)
        return apply(step, OP_COS, x, NULL);
    if (code == OP_COS)
        return apply(step, OP_NEGATE, apply(step, OP_SIN, x, NULL), NULL);
    if (code == OP_TANH)
        return apply(step, OP_SUBTRACT, one, product(step, y, y));
    if (code == OP_SIGMOID)
        return product(step, y, apply(step, OP_SUBTRACT, one, y));
    if (code != OP_ERF)
        REFUSE_GRADIENT(step->grad, step->op, NULL, "%s", opcode_text(code));
    Value *bell = apply(step, OP_EXP, apply(step, OP_NEGATE, product(step, x, x), NULL), NULL);
    return product(step, bell, number(step, M_2_SQRTPI));
}

static Adjoint of_elementwise(const Step *step, int side) {
    Value *g = step->given.value, *x = step->x;
    Opcode code = step->op->code;
    if (code == OP_ADD || code == OP_CONVERT || code == OP_TF32 ||
        (!side && (code == OP_SUBTRACT || code == OP_MODULO)))
        return step->given;
    if (code == OP_SUBTRACT || code == OP_NEGATE)
        return as_given(step, apply(step, OP_NEGATE, g, NULL));
    if (code == OP_MULTIPLY)
        return times(step, step->other);
    if (code == OP_DIVIDE && !side)
        return over(step, step->other);
    if (code == OP_DIVIDE)
        return keep_masked(
            step->grad, step->given,
            product(step, apply(step, OP_DIVIDE, g, x), apply(step, OP_NEGATE, step->y, NULL)));
    if (code == OP_MODULO)
        return times(step,
                     apply(step, OP_NEGATE, apply(step, OP_FLOOR_DIVIDE, step->other, x), NULL));
    if (code == OP_POWER)
        return of_power(step, side);
    if (code == OP_ABS)
        return of_abs(step);
    if (code == OP_MINIMUM || code == OP_MAXIMUM)
        return of_extreme(step);
    if (code == OP_SELECT) {
        Value *condition = primal(step->grad, operand(step->op, 0)), *zero = number(step, 0);
        return (Adjoint){build_select(&step->grad->builder, condition, side == 1 ? g : zero,
                                      side == 1 ? zero : g),
                         true};
    }
    if (code == OP_SQRT)
        return over(step, product(step, step->y, number(step, 2)));
    if (code == OP_LOG || code == OP_LOG2)
        return over(step, code == OP_LOG ? x : product(step, x, number(step, M_LN2)));
    if (code == OP_LOG1P)
        return over(step, apply(step, OP_ADD, x, number(step, 1)));
    return times(step, slope_of(step));
}

/* The library writes `where(a > inf, a, b)` for a `b` that it makes from the bits of `a`, and that
 * moves as `a` does. */
static bool has_smooth_form(const Op *op) {
    const Op *test = op->code == OP_SELECT ? operand(op, 0)->op : NULL;
    Bits bits;
    return test && test->code == OP_LESS && operand(test, 1) == operand(op, 1) &&
           is_constant(operand(test, 0), &bits) &&
           bits_to_double(bits, operand(test, 0)->type) == INFINITY;
}

/* The gradient of `e / e.sum()` with respect to the z of `e = exp(z)` follows from the quotient
 * alone.
 */
static bool reverse_softmax(Grad *grad, const Op *op, Adjoint given) {
    if (op->code != OP_DIVIDE || given.masked || !defined_by(operand(op, 0), OP_EXP))
        return false;
    const Value *e = operand(op, 0);
    int axes[MAX_RANK];
    const Op *sum = behind_views(operand(op, 1), axes)->op;
    if (!sum || sum->code != OP_REDUCE || sum->combiner != OP_ADD || operand(sum, 0) != e ||
        e->op->parent != op->parent)
        return false;
    for (int axis = 0, kept = 0; axis < operand(op, 1)->shape.rank; axis++)
        if (axes[axis] != (sum->reduced >> axis & 1 ? NO_AXIS : kept++))
            return false;
    Builder *builder = &grad->builder;
    Value *y = primal(grad, result_of(op)), *g = given.value;
    Value *mean =
        build_reduction(builder, OP_ADD, build_binary(builder, OP_MULTIPLY, g, y), sum->reduced);
    g = build_binary(builder, OP_SUBTRACT, g,
                     build_unreduced(builder, mean, &y->shape, sum->reduced));
    accumulate(grad, operand(e->op, 0), (Adjoint){build_binary(builder, OP_MULTIPLY, g, y), false});
    return true;
}

static void reverse_elementwise(Grad *grad, const Op *op, Adjoint given) {
    if (has_smooth_form(op)) {
        accumulate(grad, operand(op, 1), given);
        return;
    }
    if (reverse_softmax(grad, op, given))
        return;
    if (op->code == OP_BITCAST || (op->code == OP_CONVERT && !is_float(operand(op, 0)->type)))
        REFUSE_GRADIENT(grad, op, "compute the value with float arithmetic",
                        "through the bits of a float");
    for (int side = 0; side < op->operands.count; side++) {
        if (!grad->varied[operand(op, side)->id])
            continue;
        Step step = {grad,
                     op,
                     given,
                     primal(grad, operand(op, side)),
                     primal(grad, operand(op, op->operands.count == 2 ? !side : side)),
                     primal(grad, result_of(op))};
        accumulate(grad, operand(op, side), of_elementwise(&step, side));
    }
}

static Value *undo_view(Builder *builder, const Op *view, const Shape *from, Value *g) {
    uint32_t kept = 0;
    for (int axis = 0; axis < from->rank; axis++)
        kept |= view->axes[axis] < 0 ? 0 : 1U << view->axes[axis];
    uint32_t summed = 0;
    int places[MAX_RANK], count = 0;
    for (int axis = 0; axis < g->shape.rank; axis++) {
        if (!(kept >> axis & 1) && !is_unit_axis(g->shape.axes[axis]))
            summed |= 1U << axis;
        else
            places[count++] = axis_behind_view(view, axis);
    }
    return build_view(builder, build_reduction(builder, OP_ADD, g, summed), from, places);
}

static void reverse_reduce(Grad *grad, const Op *op, Adjoint given) {
    Builder *builder = &grad->builder;
    Value *x = primal(grad, operand(op, 0)), *g = given.value;
    if (op->combiner == OP_MULTIPLY) {
        reverse_product(grad, op);
    } else if (op->combiner == OP_ADD) {
        given.value = build_unreduced(builder, g, &x->shape, op->reduced);
        accumulate(grad, operand(op, 0), given);
    } else { /* equal extremes share the gradient */
        Value *y = build_unreduced(builder, primal(grad, result_of(op)), &x->shape, op->reduced);
        Value *wins = build_binary(builder, OP_OR, build_binary(builder, OP_EQUAL, x, y),
                                   build_binary(builder, OP_NOT_EQUAL, x, x));
        Value *ties =
            build_reduction(builder, OP_ADD, build_convert(builder, wins, g->type), op->reduced);
        Value *share = build_unreduced(builder, build_binary(builder, OP_DIVIDE, g, ties),
                                       &x->shape, op->reduced);
        given.value = build_select(builder, wins, share, build_constant(builder, g->type, 0));
        accumulate(grad, operand(op, 0), given);
    }
}

/* A tile, and where its axes lie among those of an mma's factors; -1 for those of length 1. */
typedef struct {
    Value *tile;
    int axes[MAX_RANK];
    uint32_t has;
} Factor;

static Factor as_factor(Value *tile, const int *axes) {
    Factor factor = {.tile = tile};
    for (int axis = 0; axis < tile->shape.rank; axis++) {
        factor.axes[axis] = is_unit_axis(tile->shape.axes[axis]) ? -1 : axes ? axes[axis] : axis;
        factor.has |= factor.axes[axis] < 0 ? 0 : 1U << factor.axes[axis];
    }
    return factor;
}

/* With the axes of `order`, and length 1 on those that it lacks unless `stretched` has them. */
static Value *arrange(Builder *builder, Factor factor, const Shape *all, const int *order,
                      int count, uint32_t stretched) {
    Shape shape = {.rank = count};
    int places[MAX_RANK];
    for (int axis = 0; axis < factor.tile->shape.rank; axis++)
        places[axis] = -1;
    for (int i = 0; i < count; i++) {
        shape.axes[i] =
            (factor.has | stretched) >> order[i] & 1 ? all->axes[order[i]] : (Axis){.length = 1};
        for (int axis = 0; axis < factor.tile->shape.rank; axis++)
            places[axis] = factor.axes[axis] == order[i] ? i : places[axis];
    }
    return build_view(builder, factor.tile, &shape, places);
}

/* The gradient of one factor is a product too, made in the order of the tile behind its view. */
static void reverse_factor(Grad *grad, const Op *mma, int side, Adjoint given) {
    Builder *builder = &grad->builder;
    Value *source = operand(mma, side);
    const Op *view =
        defined_by(source, OP_VIEW) && source->op->parent == mma->parent ? source->op : NULL;
    source = view ? operand(view, 0) : source;
    Factor target = as_factor(primal(grad, source), view ? view->axes : NULL);
    Factor other = as_factor(primal(grad, operand(mma, !side)), NULL);
    Factor g = as_factor(given.value, NULL);
    Shape all = given.value->shape;
    all.axes[all.rank] = other.tile->shape.axes[all.rank];
    all.rank++;

    uint32_t summed = (g.has | other.has) & ~target.has;
    int contracted = -1, order[MAX_RANK], places[MAX_RANK], count = 0;
    for (int axis = 0; axis < all.rank; axis++)
        if ((summed & g.has & other.has) >> axis & 1 &&
            (contracted < 0 || all.axes[axis].span ||
             (!all.axes[contracted].span && all.axes[axis].length >= all.axes[contracted].length)))
            contracted = axis;
    for (int axis = 0; axis < all.rank; axis++)
        if (summed >> axis & 1 && axis != contracted)
            order[count++] = axis;
    int batches = count;
    for (int axis = 0; axis < target.tile->shape.rank; axis++) {
        if (target.axes[axis] >= 0) {
            places[count - batches] = axis;
            order[count++] = target.axes[axis];
        }
    }
    Value *result;
    ElementType wide = given.value->type;
    if (contracted < 0) {
        Value *stretched = arrange(builder, g, &all, order, count, UINT32_MAX);
        Value *slope =
            build_convert(builder, arrange(builder, other, &all, order, count, UINT32_MAX), wide);
        result = keep_masked(grad, (Adjoint){stretched, given.masked},
                             build_binary(builder, OP_MULTIPLY, stretched, slope))
                     .value;
    } else {
        Shape shape = {.rank = count};
        for (int i = 0; i < count; i++)
            shape.axes[i] = all.axes[order[i]];
        order[count] = contracted;
        if (is_byte_float(other.tile->type)) /* in which most gradients would round to zero */
            other.tile = build_convert(builder, other.tile, TYPE_BF16);
        g.tile = build_convert(builder, g.tile, other.tile->type);
        Value *operands[] = {arrange(builder, g, &all, order, count + 1, 0),
                             arrange(builder, other, &all, order, count + 1, 0),
                             build_zeros(builder, wide, &shape)};
        result = build_value(builder, OP_MMA, wide, &shape, 3, operands);
    }
    result = build_reduction(builder, OP_ADD, result, (1U << batches) - 1);
    given.value = build_view(builder, result, &target.tile->shape, places);
    accumulate(grad, source, given);
}

static void reverse_concatenate(Grad *grad, const Op *op, Adjoint given) {
    Builder *builder = &grad->builder;
    int64_t offset = 0;
    for (int i = 0; i < op->operands.count; i++) {
        const Shape *shape = &primal(grad, operand(op, i))->shape;
        Value *places = build_binary(builder, OP_ADD, build_coordinate(builder, shape, op->index),
                                     build_integer(builder, offset));
        accumulate(grad, operand(op, i),
                   (Adjoint){build_along(builder, given.value, op->index, places), given.masked});
        offset += shape->axes[op->index].length;
    }
}

/* A take, or with a value a put, at the indexes of `model`. */
static Value *access_like(Grad *grad, const Op *model, Value *tile, Value *value,
                          const Shape *shape) {
    Value *operands[2 + MAX_RANK] = {tile, value};
    int count = value ? 2 : 1;
    for (int i = first_index(model); i < model->operands.count; i++)
        operands[count++] = primal(grad, operand(model, i));
    return build_value(&grad->builder, value ? OP_PUT : OP_TAKE, tile->type, shape, count,
                       operands);
}

/* The axis of a take's result along which an index runs through all of the tile's; or -1. */
static int axis_taken_whole(const Value *index, Axis axis) {
    const Op *view = defined_by(index, OP_VIEW) ? index->op : NULL;
    const Value *source = view ? operand(view, 0) : index;
    if (!defined_by(source, OP_IOTA) || !same_axis(source->shape.axes[0], axis))
        return -1;
    return view ? view->axes[0] : 0;
}

/* An element may be taken many times, so each compares its place with every index. */
static Value *undo_take(Grad *grad, const Op *op, Value *g) {
    Builder *builder = &grad->builder;
    const Shape *from = &primal(grad, operand(op, 0))->shape;
    Shape all = *from;
    int places[MAX_RANK];
    uint32_t whole = 0, shared = 0, summed = 0;
    for (int axis = 0; axis < from->rank; axis++) {
        int along = axis_taken_whole(operand(op, 1 + axis), operand(op, 0)->shape.axes[axis]);
        if (along >= 0 && !(shared >> along & 1)) {
            places[along] = axis;
            shared |= 1U << along;
            whole |= 1U << axis;
        }
    }
    if (shared != (1U << g->shape.rank) - 1 && determined_by(NULL, op, UINT32_MAX, 0).all_axes)
        return access_like(grad, op, build_zeros(builder, g->type, from), g, from);
    bool fits = from->rank + g->shape.rank - __builtin_popcount(shared) <= MAX_RANK;
    for (int axis = 0; fits && axis < g->shape.rank; axis++) {
        if (!(shared >> axis & 1)) {
            summed |= 1U << all.rank;
            all.axes[places[axis] = all.rank++] = g->shape.axes[axis];
        }
    }
    if (!fits || known_elements(&all) > MAX_TILE_ELEMENTS)
        REFUSE_GRADIENT(grad, op, "index the tensor itself, not a tile that was loaded from it",
                        "so many indexes into so large a tile");
    g = build_view(builder, g, &all, places);
    for (int axis = 0; axis < from->rank; axis++) {
        if (whole >> axis & 1)
            continue;
        Value *index = primal(grad, operand(op, 1 + axis));
        Value *hit = build_binary(builder, OP_EQUAL, build_coordinate(builder, &all, axis),
                                  build_view(builder, index, &all, places));
        g = build_select(builder, hit, g, build_constant(builder, g->type, 0));
    }
    return build_reduction(builder, OP_ADD, g, summed);
}

static void reverse_put(Grad *grad, const Op *op, Adjoint given) {
    Value *g = given.value;
    const Shape *shape = &primal(grad, operand(op, 1))->shape;
    Value *zeros = build_zeros(&grad->builder, g->type, shape);
    accumulate(grad, operand(op, 0), (Adjoint){access_like(grad, op, g, zeros, &g->shape), true});
    accumulate(grad, operand(op, 1),
               (Adjoint){access_like(grad, op, g, NULL, shape), given.masked});
}

static Value *sorting_order(Builder *builder, Value *tile, int axis) {
    Value *order = build_value(builder, OP_ARG_SORT, TYPE_I64, &tile->shape, 1, &tile);
    order->op->index = axis;
    return order;
}

/* Of an operation that only moves the elements of one tile. */
static Value *move_back(Grad *grad, const Op *op, Value *g) {
    Builder *builder = &grad->builder;
    Value *x = primal(grad, operand(op, 0));
    if (op->code == OP_VIEW)
        return undo_view(builder, op, &x->shape, g);
    if (op->code == OP_RESHAPE)
        return build_value(builder, OP_RESHAPE, g->type, &x->shape, 1, &g);
    if (op->code == OP_TAKE)
        return undo_take(grad, op, g);
    if (op->code != OP_SORT)
        REFUSE_GRADIENT(grad, op, NULL, "%s", opcode_text(op->code));
    Value *ranks = sorting_order(builder, sorting_order(builder, x, op->index), op->index);
    return build_along(builder, g, op->index, ranks);
}

void reverse_operation(Grad *grad, const Op *op) {
    Adjoint given = op->results.count ? grad->adjoints[result_of(op)->id] : (Adjoint){0};
    if (!given.value)
        return;
    if (opcode_has(op->code, ELEMENTWISE)) {
        reverse_elementwise(grad, op, given);
    } else if (op->code == OP_CONCATENATE) {
        reverse_concatenate(grad, op, given);
    } else if (op->code == OP_PUT) {
        reverse_put(grad, op, given);
    } else if (op->code == OP_REDUCE) {
        reverse_reduce(grad, op, given);
    } else if (op->code == OP_MMA) {
        for (int side = 0; side < 2; side++)
            if (grad->varied[operand(op, side)->id])
                reverse_factor(grad, op, side, given);
        accumulate(grad, operand(op, 2), given);
    } else {
        accumulate(grad, operand(op, 0), (Adjoint){move_back(grad, op, given.value), given.masked});
    }
}
