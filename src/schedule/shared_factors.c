/* Gives a product more rows, from programs that multiply by one and the same factor.
 *
 *     for y, x, f in parallel(H, tiles(W), tiles(F)):
 *         Y[y, x, f] = X[y, x, :] @ Weights[:, f]
 *
 * Each y loads and packs the weights again, for as few as W rows. So y becomes a span too, and the
 * plan may give one program several. Precise math fixes the sizes of all spans, which would make
 * the tiles huge. */
#include "prep/rewrite.h"
#include "prep/widen.h"
#include "schedule/work.h"
#include "target/gpu.h"

/* The rows from which a shared factor's cost no longer shows. */
enum { CPU_ROWS = 256, GPU_ROWS = 128, SMALL_FACTOR = 1024, MOST_COUNTERS = 2, NO_SIDE = -1 };

/* NULL if the program has several, or works along the rows of tiles in other ways. */
static Op *only_product(const Op *program) {
    const Region *body = program->regions[0];
    Op *product = NULL;
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        if (op->code == OP_REDUCE || op->code == OP_ARG_REDUCE || op->code == OP_SCAN ||
            op->code == OP_ATOMIC || (op->code == OP_MMA && product))
            return NULL;
        product = op->code == OP_MMA ? op : product;
    }
    return product && (is_matrix_product(product) || has_taps(product)) ? product : NULL;
}

/* The one factor that changes with a counter that can be widened, or NO_SIDE. */
static int side_fed(const Dependents *dependents, const Op *product) {
    bool left = is_dependent(dependents, operand(product, 0)),
         right = is_dependent(dependents, operand(product, 1));
    Counter counter = dependents->loop->counters.items[dependents->counter];
    return left != right && !counter.span && counter.step == 1 && can_widen(dependents) ? right
                                                                                        : NO_SIDE;
}

typedef struct {
    int side, count;
    int counters[MOST_COUNTERS]; /* the innermost first */
} Sharers;

static Sharers find_sharers(const Scheduler *scheduler, const Op *program, const Op *product) {
    Sharers sharers = {NO_SIDE, 0, {0}};
    for (int i = program->counters.count - 1; i >= 0 && sharers.count < MOST_COUNTERS; i--) {
        if (program->counters.items[i].span)
            continue;
        Dependents dependents = find_dependents(scheduler->builder.context, (Op *)program, i);
        int side = side_fed(&dependents, product);
        if (side == NO_SIDE || (sharers.count && side != sharers.side))
            continue;
        sharers.side = side;
        sharers.counters[sharers.count++] = i;
    }
    return sharers;
}

/* NULL if the kernel has chosen how many a program gets. */
static const Formula *rows_formula(const Scheduler *scheduler, const Op *product, int side) {
    Context *context = scheduler->builder.context;
    const Shape *shape = &result_of(product)->shape;
    const Formula *rows = formula_number(context, 1);
    for (int a = 0; a < shape->rank; a++) {
        const Span *span = shape->axes[a].span;
        if (axis_role(product, a) != (side ? ROLE_COLUMN : ROLE_ROW))
            continue;
        if (span && is_sized(scheduler, span))
            return NULL;
        rows = formula_of(context, FORMULA_MULTIPLY, rows,
                          span ? count_formula(&scheduler->typical, span->loop, span->counter)
                               : formula_number(context, (double)shape->axes[a].length));
    }
    return rows;
}

/* A factor that stays in the first cache costs little to load again. */
static bool is_small(const Value *factor) {
    for (int a = 0; a < factor->shape.rank; a++)
        if (factor->shape.axes[a].span)
            return false;
    return known_elements(&factor->shape) <= SMALL_FACTOR;
}

/* Whether padding adds less than a sixteenth. */
static const Formula *fills_tiles(Context *context, const Formula *rows) {
    return formula_of(context, FORMULA_LESS,
                      formula_with(context, FORMULA_DIVIDE_UP, rows, GPU_ROWS),
                      formula_with(context, FORMULA_MULTIPLY, rows, 17.0 / 16 / GPU_ROWS));
}

/* Whether its tensor's last axis runs along its rows. Tensor cores transpose rows of one axis only.
 * A window that slides along that axis is not aligned, so it is loaded from a copy. */
static bool is_loaded_across(Context *context, const Op *product, int side) {
    int axes[MAX_RANK];
    const Value *factor = behind_views(operand(product, side), axes);
    int depth = axes[result_of(product)->shape.rank];
    if (!defined_by(factor, OP_LOAD) || depth == NO_AXIS)
        return false;
    const Value *index = operand(factor->op, factor->op->operands.count - 1);
    uint32_t last = long_axes(index);
    for (Op *loop = product->parent->owner; loop->code == OP_FOR; loop = loop->parent->owner) {
        Dependents moved = find_dependents(context, loop, 0);
        if (is_dependent(&moved, index))
            return false;
    }
    return last && !(last >> depth & 1) && element_bytes(factor->type) == 2;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    const Op *product = program->binding == BIND_NONE && !scheduler->options->precise
                            ? only_product(program)
                            : NULL;
    Sharers sharers = product ? find_sharers(scheduler, program, product) : (Sharers){0};
    const Formula *rows = sharers.count ? rows_formula(scheduler, product, sharers.side) : NULL;
    if (!rows || (scheduler->target->gpu && is_loaded_across(context, product, sharers.side)) ||
        (!has_taps(product) && is_small(behind_views(operand(product, !sharers.side), NULL))))
        return false;
    /* The copy engine loads several axes as one box, so rows that do not fill tiles gain too. */
    if (scheduler->target->gpu && scheduler->target->gpu->tensor_copy)
        rows = formula_of(context, FORMULA_MULTIPLY, rows, fills_tiles(context, rows));
    if (has_taps(product)) /* neighbouring rows also share most of their window */
        rows = formula_number(context, 0);
    const Formula *one = formula_number(context, 1), *programs = one;
    for (int i = 0; i < sharers.count; i++)
        programs = formula_of(context, FORMULA_MULTIPLY, programs,
                              count_formula(&scheduler->typical, program, sharers.counters[i]));
    offered[0] = (Alternative){
        .description = "with programs that share a factor joined",
        .guard =
            formula_of(context, FORMULA_MINIMUM, formula_of(context, FORMULA_LESS, one, programs),
                       formula_with(context, FORMULA_LESS, rows,
                                    scheduler->target->gpu ? GPU_ROWS : CPU_ROWS))};
    offered[1] = (Alternative){.description = "with each program loading that factor for itself"};
    return true;
}

static void apply(Scheduler *scheduler, Op *program) {
    Sharers sharers = find_sharers(scheduler, program, only_product(program));
    for (int i = 0; i < sharers.count; i++) {
        Dependents dependents =
            find_dependents(scheduler->builder.context, program, sharers.counters[i]);
        if (can_widen(&dependents))
            widen_loop(scheduler->builder.function, &dependents, NULL);
    }
}

const Rewrite share_factors = {.name = "share-factors",
                               .for_speed = true,
                               .only_if_likely = true,
                               .wants_sizes = true,
                               .offer = offer,
                               .apply = apply};
