/* Prep turns every broadcast product that is summed into an mma, whose contracted axis comes last.
 * That gains nothing where a factor is computed on the spot and each of its elements is used once,
 * as the forces between pairs of bodies are. If either factor must also be transposed for it, the
 * sum goes back to a product and a reduction, in the factor's own order of axes. On a CPU so does
 * a product in which neither factor is used twice: a reduction has several sums under way at once.
 */
#include "prep/rewrite.h"
#include "schedule/rewrites.h"

static bool is_computed(const Value *value) {
    while (defined_by(value, OP_CONVERT))
        value = behind_views(operand(value->op, 0), NULL);
    return value->op && opcode_has(value->op->code, ELEMENTWISE);
}

static bool is_used_once(const Op *mma, int side) {
    const Shape *shape = &result_of(mma)->shape;
    for (int a = 0; a < shape->rank; a++)
        if (!is_unit_axis(shape->axes[a]) && !factor_has_axis(mma, side, a))
            return false;
    return true;
}

/* Whether a factor's tile has a long axis after the contracted one. */
static bool is_transposed(const Op *mma, int side) {
    int axes[MAX_RANK];
    const Value *source = behind_views(operand(mma, side), axes);
    int k = axes[result_of(mma)->shape.rank];
    return k != NO_AXIS && long_axes(source) >> k > 1;
}

/* The side of such a factor, or -1. `axes` receives its tile's axis for each of the factor's. */
static int thin_side(const Scheduler *scheduler, const Op *op, int *axes) {
    if (op->code != OP_MMA || scheduler->options->precise || !is_float(result_of(op)->type) ||
        has_taps(op))
        return -1;
    const Shape *shape = &result_of(op)->shape;
    for (int side = 0; side < 2; side++) {
        const Value *source = behind_views(operand(op, side), axes);
        int k = axes[shape->rank];
        if (k != NO_AXIS && is_used_once(op, side) &&
            (scheduler->target->gpu
                 ? is_computed(source) && (is_transposed(op, side) || is_transposed(op, !side))
                 : is_used_once(op, !side) && source->type == result_of(op)->type))
            return side;
    }
    return -1;
}

typedef struct {
    const Scheduler *scheduler;
    const Op *program;
} Scope;

static bool multiply_and_reduce(Rewriter *rewriter, Op *op) {
    const Scope *scope = rewriter->state;
    Builder *builder = &rewriter->builder;
    int axes[MAX_RANK], places[MAX_RANK], back[MAX_RANK];
    int side = enclosing_program(op) == scope->program ? thin_side(scope->scheduler, op, axes) : -1;
    if (side < 0)
        return false;
    const Value *result = result_of(op);
    const Shape *shape = &behind_views(operand(op, side), NULL)->shape;
    int rank = result->shape.rank, k = axes[rank];
    Value *factors[2];
    for (int i = 0; i < 2; i++) {
        for (int a = 0; a <= rank; a++)
            places[a] = is_unit_axis(operand(op, i)->shape.axes[a]) ? -1 : axes[a];
        factors[i] = build_convert(builder, build_view(builder, operand(op, i), shape, places),
                                   result->type);
    }
    Value *product = build_binary(builder, OP_MULTIPLY, factors[0], factors[1]);
    Shape kept = keep_axes(shape, ~(1U << k), places);
    Value *sum = build_reduce(builder, OP_ADD, product, 1U << k, &kept);
    for (int i = 0; i < kept.rank; i++) {
        back[i] = -1;
        for (int a = 0; a < rank; a++)
            back[i] = axes[a] == places[i] ? a : back[i];
    }
    sum = build_view(builder, sum, &result->shape, back);
    return replace_op(rewriter, op, build_binary(builder, OP_ADD, operand(op, 2), sum));
}

static bool offer(const Scheduler *scheduler, const Op *loop, Alternative offered[2]) {
    const Region *body = loop->regions[0];
    int axes[MAX_RANK];
    offered[0] = (Alternative){.description = "with thin sums of products as multiply-adds"};
    offered[1] = (Alternative){.description = "with them as contractions"};
    for (const Op *op = body->first; op; op = walk_next(body, op))
        if (thin_side(scheduler, op, axes) >= 0)
            return true;
    return false;
}

static void apply(Scheduler *scheduler, Op *loop) {
    rewrite(scheduler->builder.context, scheduler->builder.function, multiply_and_reduce, NULL,
            &(Scope){scheduler, loop});
}

const Rewrite reduce_thin_products = {.name = "thin-products", .offer = offer, .apply = apply};
