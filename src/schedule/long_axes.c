/* `X[m, :].sum()` over a few very long rows has no loop that could be split over more programs.
 * This gives it one, by cutting the long axis into tiles (ir/cut.h). Likewise `A[m, :] @ B[:, n]`
 * gets a loop, which a GPU's copies can run ahead in. */
#include "schedule/long_axes.h"

#include "base/integer.h"
#include "ir/clone.h"
#include "prep/rewrite.h"
#include "schedule/split.h"
#include "schedule/units.h"
#include "schedule/whole_products.h"
#include "target/gpu.h"

enum {
    LONG_AXIS = 16384, /* a shorter row fits a GPU's registers, or a core's own cache */
    CUTTABLE_AXIS = 16,
    LINE_ELEMENTS = 32,
    LONG_COLUMN = 256,
    LONG_ROW = 4096,
    SHALLOW_DEPTH = 64, /* without tensor cores, a loop over no more gains nothing */
};

static int64_t longest_loaded_axis(const Op *program) {
    const Region *body = program->regions[0];
    int64_t longest = 0;
    for (const Op *op = body->first; op != body->last; op = op->next)
        for (int a = 0; op->code == OP_LOAD && a < result_of(op)->shape.rank; a++)
            if (result_of(op)->shape.axes[a].length > longest)
                longest = result_of(op)->shape.axes[a].length;
    return longest;
}

static uint32_t axes_along_memory(const Scheduler *scheduler, const Op *load) {
    return load->tensor->rank ? long_axes(index_along_memory(scheduler, load)) : 0;
}

/* Whether a load's known axes run across the rows of its tensor, and a span along them. */
static bool loads_columns(const Scheduler *scheduler, const Op *load) {
    uint32_t along = axes_along_memory(scheduler, load);
    return along && result_of(load)->shape.axes[__builtin_ctz(along)].span;
}

/* The length of the longest axis in the bit set, or if those are too short to cut, of a long row.
 * It is 0 unless the tile has `least` elements without its axes of the length `cut`; or far more if
 * it has such axes, since loops in loops wait more often. */
static int64_t axis_of_large_tile(Shape shape, uint32_t axes, int64_t least, int64_t cut) {
    int64_t longest = 0, row = 0, times = 1;
    for (int a = 0; a < shape.rank; a++) {
        if (cut && shape.axes[a].length == cut) {
            shape.axes[a].length = axes >> a & 1 ? 1 : LINE_ELEMENTS;
            times = 4;
        }
        int64_t *most = axes >> a & 1 ? &longest : &row;
        *most = larger(*most, shape.axes[a].length);
    }
    if (known_elements(&shape) < times * least)
        return 0;
    return longest >= CUTTABLE_AXIS ? longest : row >= LONG_ROW ? row : 0;
}

static bool is_loaded_alike(const Region *body, const Value *tile) {
    for (const Op *op = body->first; op; op = op->next)
        if (op->code == OP_LOAD &&
            known_elements(&result_of(op)->shape) == known_elements(&tile->shape))
            return true;
    return false;
}

/* On a GPU a tile may be as large with several axes, or with the neighbours that a column's cache
 * lines hold, or be computed from small ones, as pairs are. Gives the length of its longest axis
 * that does not run along memory, or 0. Axes of the length `cut` count as gone. */
static int64_t outer_axis_of_large_tile(const Scheduler *scheduler, const Op *program,
                                        int64_t cut) {
    const Region *body = program->regions[0];
    int64_t longest = 0;
    EACH_OP(op, body)
        if (op->code == OP_MMA && is_matrix_product(op))
            return 0;
    for (const Op *op = body->first; op != body->last; op = op->next) {
        int64_t own = 0;
        if (op->code == OP_LOAD) {
            own = axis_of_large_tile(result_of(op)->shape, ~axes_along_memory(scheduler, op),
                                     LONG_AXIS / (loads_columns(scheduler, op) ? LINE_ELEMENTS : 1),
                                     cut);
        } else if (op->code == OP_REDUCE && !is_loaded_alike(body, operand(op, 0))) {
            const Shape *shape = &operand(op, 0)->shape;
            own = axis_of_large_tile(*shape, ((1U << shape->rank) - 1) >> 1, LONG_AXIS, cut);
        }
        longest = larger(longest, own);
    }
    return longest;
}

/* The whole of a scan stays with one group, which then has room for too few columns to use its
 * cache lines. Gives the column's length, or 0. */
static int64_t scanned_column(const Scheduler *scheduler, const Op *program) {
    const Region *body = program->regions[0];
    for (const Op *scan = body->first; scan; scan = scan->next) {
        int64_t length =
            scan->code == OP_SCAN ? result_of(scan)->shape.axes[scan->index].length : 0;
        for (const Op *op = body->first; length > LONG_COLUMN && op != scan; op = op->next)
            if (op->code == OP_LOAD && loads_columns(scheduler, op) &&
                same_shape(&result_of(op)->shape, &result_of(scan)->shape))
                return length;
    }
    return 0;
}

/* `long_length` is 0 if there is nothing to cut. */
static CutRules choose_axes(const Scheduler *scheduler, const Op *program) {
    int64_t longest = longest_loaded_axis(program);
    if (!scheduler->target->gpu)
        return (CutRules){longest >= LONG_AXIS ? longest : 0, .program = program};
    if (longest >= LONG_AXIS) {
        CutRules all = {LONG_AXIS, .program = program,
                        .second_length = outer_axis_of_large_tile(scheduler, program, longest)};
        return can_cut(scheduler, all) ? all : (CutRules){longest, .program = program};
    }
    int64_t column = scanned_column(scheduler, program);
    longest = column ? column : outer_axis_of_large_tile(scheduler, program, 0);
    CutRules one = {longest, true, .program = program}, both = one;
    both.second_length = column ? 0 : outer_axis_of_large_tile(scheduler, program, longest);
    return both.second_length && can_cut(scheduler, both) ? both : one;
}

static void apply(Scheduler *scheduler, Op *program) {
    CutRules rules = choose_axes(scheduler, program);
    cut_axes(scheduler->builder.context, scheduler->builder.function, &rules);
}

typedef struct {
    const Function *function;
    CutRules rules;
    int products; /* that the program has afterwards */
} Trial;

static int count_products(const Op *program) {
    int count = 0;
    EACH_OP(op, program->regions[0])
        count += op->code == OP_MMA;
    return count;
}

static void try_on_a_copy(Context *context, void *data) {
    Trial *trial = data;
    Function *copy = clone_function(context, trial->function);
    Op *program = copy->body->first;
    for (const Op *op = trial->function->body->first; op != trial->rules.program;
         op = walk_next(trial->function->body, op))
        program = walk_next(copy->body, program);
    CutRules rules = trial->rules;
    rules.program = program;
    cut_axes(context, copy, &rules);
    trial->products = count_products(program);
}

/* How many products the program would have; or -1 if it cannot be cut. */
static int try_cutting(const Scheduler *scheduler, CutRules rules) {
    Context context = {0};
    Trial trial = {scheduler->builder.function, rules, -1};
    context_try(&context, try_on_a_copy, &trial);
    context_free(&context);
    return trial.products;
}

bool can_cut(const Scheduler *scheduler, CutRules rules) {
    return try_cutting(scheduler, rules) >= 0;
}

/* Cutting moves loads down, and itself minds only the stores to their own tensor. */
static bool survives_cut(const Conflict *conflict, const void *unused) {
    const Op *store = conflict->store;
    return loads_what_is_replaced(conflict, unused) &&
           (conflict->other->tensor == store->tensor ||
            store->next == enclosing_program(store)->regions[0]->last);
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    CutRules rules = choose_axes(scheduler, program);
    if (scheduler->options->precise || program->binding != BIND_NONE ||
        scheduler->options->split == 1 || !rules.long_length ||
        !conflicts_are_all(scheduler, program, survives_cut, NULL))
        return false;
    Workload workload = measure_workload(scheduler, program);
    bool always = scheduler->options->split != OPTION_AUTO ||
                  (scheduler->target->gpu && scanned_column(scheduler, program));
    const Formula *idles = idles_formula(&workload);
    /* Uncut, a large tile gets a large group, and columns get narrow programs. */
    if (scheduler->target->gpu && rules.exactly)
        idles = formula_both(scheduler->builder.context, idles,
                             formula_with(scheduler->builder.context, FORMULA_LESS,
                                          programs_formula(&workload),
                                          scheduler->target->gpu->multiprocessors / 3.0));
    offered[0] =
        (Alternative){"with its long axis taken a tile at a time", .guard = always ? NULL : idles};
    offered[1] = (Alternative){.description = "with its long axis whole"};
    return can_cut(scheduler, rules);
}

const Rewrite cut_long_axes = {
    .name = "cut-long-axes", .for_speed = true, .offer = offer, .apply = apply};

bool only_multiplies_loads(const Op *program) {
    EACH_OP(op, program->regions[0]) {
        if (op->regions[0] || (op->code != OP_MMA && combined_axes(op)))
            return false;
        for (int side = 0; op->code == OP_MMA && side < 2; side++)
            if (!defined_by(behind_views(operand(op, side), NULL), OP_LOAD))
                return false;
    }
    return true;
}

/* All long axes, if a product has one; else a lone product's depth. `long_length` is 0 for none. */
static CutRules choose_product_axes(const Scheduler *scheduler, const Op *program) {
    int64_t deepest = 0, shallow = SHALLOW_DEPTH;
    EACH_OP(op, program->regions[0]) {
        if (!is_matrix_product(op) || has_taps(op))
            continue;
        const Shape *shape = &result_of(op)->shape;
        bool is_long = is_deep_product(op);
        for (int a = 0; a < shape->rank; a++)
            is_long |= shape->axes[a].length > LONGEST_TILE;
        if (is_long)
            return (CutRules){LONGEST_TILE + 1, .program = program};
        deepest = larger(deepest, operand(op, 0)->shape.axes[shape->rank].length);
        shallow = fastest_unit(scheduler->target->gpu, op) ? CUTTABLE_AXIS : shallow;
    }
    bool lone = deepest > shallow && only_multiplies_loads(program);
    return (CutRules){lone ? deepest : 0, true, .program = program};
}

bool cuts_without_repeats(const Scheduler *scheduler, const Op *program) {
    return try_cutting(scheduler, choose_product_axes(scheduler, program)) ==
           count_products(program);
}

static bool offer_for_products(const Scheduler *scheduler, const Op *program,
                               Alternative offered[2]) {
    CutRules rules = choose_product_axes(scheduler, program);
    offered[0] = (Alternative){.description = "with its products' long axes taken in tiles"};
    offered[1] = (Alternative){.description = "with those axes whole"};
    return scheduler->target->gpu && may_tile_products(scheduler, program) && rules.long_length &&
           only_updates(scheduler, program) && can_cut(scheduler, rules);
}

static void apply_to_products(Scheduler *scheduler, Op *program) {
    CutRules rules = choose_product_axes(scheduler, program);
    cut_axes(scheduler->builder.context, scheduler->builder.function, &rules);
}

const Rewrite cut_products = {.name = "cut-products",
                              .for_speed = true,
                              .offer = offer_for_products,
                              .apply = apply_to_products};
