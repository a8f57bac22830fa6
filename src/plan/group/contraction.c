/* Each mma: the unit that multiplies, and the layout of the result. */
#include "plan/group/planner.h"

#include "base/text.h"
#include "schedule/units.h"

enum {
    MAX_MATRIX_DEPTH = 1024,
    MAX_ACCUMULATOR_BITS = 7,
    PANEL_COLUMNS = 64,  /* of 16 bits, in a swizzled buffer */
    MAX_COLUMN_BITS = 8, /* of a wgmma */
    /* For each thread of the group: straight code runs only as fast as it is fetched, unless enough
     * warps share each instruction. */
    UNROLLED_MULTIPLIES = 16,
    OUTER_MULTIPLIES = 1024,
    /* The device's compiler reorders long sums of integers, in time that grows steeply. */
    MAX_INTEGER_STEPS = 4,
};

static int source_axis(const Factor *factor, int axis) {
    for (int a = 0; a < factor->axes.rank; a++)
        if (factor->axes.at[a] == axis)
            return a;
    return NO_AXIS;
}

/* Takes the views off, but for one that repeats it along the contracted axis; and what the unit
 * skips, if there is one. */
static Factor find_factor(const Op *mma, int side, const MatrixUnit *unit) {
    const Value *value = operand(mma, side);
    int depth = value->shape.rank - 1;
    Factor factor = {.source = value, .axes = identity_map(depth + 1), .depth = depth};
    while (defined_by(factor.source, OP_VIEW) || unit_skips(unit, factor.source)) {
        const Op *view = factor.source->op;
        if (view->code != OP_VIEW) {
            factor.rounds |= view->code == OP_TF32;
            factor.source = operand(view, 0);
            continue;
        }
        Factor inner = {.source = operand(view, 0),
                        .axes.rank = operand(view, 0)->shape.rank,
                        .rounds = factor.rounds};
        for (int a = 0; a < inner.axes.rank; a++)
            inner.axes.at[a] = view->axes[a] < 0 ? NO_AXIS : factor.axes.at[view->axes[a]];
        inner.depth = source_axis(&inner, depth);
        if (inner.depth == NO_AXIS)
            break;
        factor = inner;
    }
    for (int a = 0; a < factor.axes.rank; a++)
        if (a != factor.depth && is_unit_axis(factor.source->shape.axes[a]))
            factor.axes.at[a] = NO_AXIS;
    return factor;
}

bool is_plain_sum(const Plan *plan, const Op *mma) {
    bool along_rows = true, loads_matrix = false;
    for (int side = 0; side < 2; side++) {
        Factor factor = find_factor(mma, side, NULL);
        along_rows &= factor.depth == factor.axes.rank - 1;
        for (int a = 0; a < factor.axes.rank && defined_by(factor.source, OP_LOAD); a++)
            loads_matrix |= a != factor.depth && factor.axes.at[a] != NO_AXIS;
    }
    return !is_matrix_product(mma) && (along_rows || !loads_matrix) &&
           !(plan->options->precise && is_float(result_of(mma)->type));
}

static Product find_product(const Op *mma, const Extents *extents) {
    Product product = {0};
    for (int axis = extents->rank - 1; axis >= 0; axis--) {
        AxisRole role = axis_role(mma, axis);
        Digits *digits = role == ROLE_ROW      ? &product.rows
                         : role == ROLE_COLUMN ? &product.columns
                                               : &product.batch;
        for (int bit = 0; bit < bits_for(extents->at[axis]); bit++)
            push_digit(digits, axis, bit);
    }
    return product;
}

static void pad_digits(Digits *digits, int count) {
    while (digits->count < count) {
        Digit last = digits->at[digits->count - 1];
        push_digit(digits, last.axis, last.bit + 1);
    }
}

/* Whether the first `count` digits are all on one axis. */
static bool on_one_axis(const Digits *digits, int count) {
    return digits->at[0].axis == digits->at[count - 1].axis;
}

static bool rows_in_order(const Factor *left, const Digits *rows) {
    for (int i = 1; i < rows->count; i++)
        if (source_axis(left, rows->at[i].axis) > source_axis(left, rows->at[i - 1].axis))
            return false;
    return true;
}

/* ldmatrix transposes pairs of bytes, which suits a right factor whose columns are neighbours. */
static bool may_interleave(const GroupMma *contraction) {
    const Factor *right = &contraction->factors[1];
    const Digits *columns = &contraction->product.columns;
    return element_bytes(right->source->type) == 1 && columns->count >= 4 &&
           on_one_axis(columns, 4) &&
           right->thread_loop->inner == source_axis(right, columns->at[0].axis);
}

/* Whether a factor is loaded in rows along another axis than the contracted one. */
static bool is_loaded_across(const GroupMma *contraction) {
    for (int side = 0; side < 2; side++) {
        const Factor *factor = &contraction->factors[side];
        if (defined_by(factor->source, OP_LOAD) && factor->thread_loop->inner != NO_AXIS &&
            factor->thread_loop->inner != factor->depth)
            return true;
    }
    return false;
}

/* Whether a quarter or more of the sums are padding, for which wgmma needs no registers. */
static bool has_few_columns(const Planner *planner, const GroupMma *contraction,
                            const MatrixUnit *unit) {
    const Digits *columns = &contraction->product.columns;
    const Extents *extents = &step_of(planner, contraction->op)->thread_loop->extents;
    return unit->reads_shared && columns->count <= MAX_COLUMN_BITS &&
           4 * extents->at[columns->at[0].axis] <= INT64_C(3) << columns->count;
}

/* How many of the thread index's bits are left once each warpgroup has its rows. */
static int bits_without_rows(const GroupMma *contraction, const MatrixUnit *unit) {
    const Product *product = &contraction->product;
    return (int)larger(0, product->thread_bits - bits_for(unit->threads) -
                              (product->rows.count - bits_for(unit->rows)));
}

/* Whether the sums that a loop carries for one warpgroup's rows are too many for its registers, as
 * with wide heads in attention. */
static bool carries_wide_sums(const Planner *planner, const MatrixUnit *unit) {
    EACH_OP(op, planner->body) {
        int64_t columns = 0;
        for (int i = 0; op->code == OP_FOR && i < op->results.count; i++)
            if (defined_by(operand(op->regions[0]->last, 1 + i), OP_MMA))
                columns += known_elements(&op->results.items[i]->shape);
        if (columns * unit->rows > unit->threads << MAX_ACCUMULATOR_BITS)
            return true;
    }
    return false;
}

/* Warpgroups share the columns of a product that has too few rows for them, if an earlier one has
 * enough or none can. Each gets whole panels of the right factor, or whole rows of all panels, so
 * the columns are padded to a power of two. */
static bool may_split_columns(const Planner *planner, const GroupMma *contraction,
                              const MatrixUnit *unit) {
    const Product *product = &contraction->product;
    int64_t columns = INT64_C(1) << product->columns.count;
    bool wide = product->by_rows && carries_wide_sums(planner, unit);
    bool follows = planner->contractions.count > 0 && reads_shared(planner->contractions.items[0]);
    const Factor *right = &contraction->factors[1];
    int least =
        wide && right->thread_loop->inner == right->depth ? 2 * SWIZZLE_ROWS : PANEL_COLUMNS;
    return (follows || wide) && element_bytes(unit->left) == 2 &&
           product->rows.count >= bits_for(unit->rows) &&
           columns >> bits_without_rows(contraction, unit) >= least;
}

static const char *why_not_unit(const Planner *planner, const GroupMma *contraction,
                                const MatrixUnit *unit) {
    const Product *product = &contraction->product;
    const Factor *factors = contraction->factors;
    int64_t bits = larger(product->rows.count, fragment_row_bits(unit)) +
                   larger(product->columns.count, bits_for(unit->columns)) + product->batch.count;
    int spare_bits = planner->thread_bits - bits_for(unit->threads);
    if (planner->plan->options->precise && is_float(unit->sum))
        return "precise math adds the terms in index order";
    if (product->rows.count == 0 || product->columns.count == 0 || contraction->depth == 0)
        return "a factor is a vector";
    if (defined_by(factors[0].source, OP_VIEW) || defined_by(factors[1].source, OP_VIEW))
        return "a factor repeats along the contracted axis";
    if (planner->scalar_only || contraction->depth > MAX_MATRIX_DEPTH ||
        bits > planner->thread_bits + MAX_ACCUMULATOR_BITS +
                   has_few_columns(planner, contraction, unit))
        return "its tiles are too large for registers and shared memory";
    if (!unit->reads_shared)
        return NULL;
    if (may_interleave(contraction) || (unit->left == TYPE_F32 && is_loaded_across(contraction)))
        return format_string(planner->context,
                             "%s needs %s to be contiguous along the contracted axis", unit->name,
                             unit->left == TYPE_F32 ? "TF32" : "bytes");
    if (spare_bits < 0 ||
        (bits_without_rows(contraction, unit) && !may_split_columns(planner, contraction, unit)))
        return format_string(planner->context, "%s needs %d rows for each %d threads", unit->name,
                             unit->rows, unit->threads);
    if (product->batch.count > 0 || !on_one_axis(&product->columns, product->columns.count) ||
        !rows_in_order(&factors[0], &product->rows))
        return format_string(planner->context, "%s takes plain matrices", unit->name);
    return NULL;
}

/* Whether a contraction's result is reduced or multiplied again, which goes best within a warp. */
static bool works_by_rows(const Planner *planner) {
    bool multiplied = false;
    EACH_OP(op, planner->body) {
        if (multiplied && (op->code == OP_REDUCE || op->code == OP_ARG_REDUCE))
            return true;
        for (int i = 0; op->code == OP_MMA && multiplied && i < 2; i++)
            if (!planner->group->foreseeable[operand(op, i)->id])
                return true;
        multiplied |= op->code == OP_MMA;
    }
    return false;
}

static void choose_unit(const Planner *planner, GroupMma *contraction) {
    MatrixUnits units = planner->gpu->units;
    const MatrixUnit *fastest = fastest_unit(planner->gpu, contraction->op);
    for (int i = 0; fastest && i < units.count && !contraction->unit; i++) {
        const MatrixUnit *unit = &units.items[i];
        if (unit->left != (contraction->swapped ? fastest->right : fastest->left) ||
            unit->right != (contraction->swapped ? fastest->left : fastest->right))
            continue;
        const char *obstacle = why_not_unit(planner, contraction, unit);
        contraction->reason = obstacle ? obstacle : contraction->reason;
        contraction->unit = obstacle ? NULL : unit;
    }
    if (!contraction->unit && !contraction->reason)
        contraction->reason = "the target has no tensor cores for these types";
}

/* mma.sync takes its factors from registers, so bytes that it needs as 16-bit floats can be copied
 * ahead as they are. */
static void keep_bytes(const Planner *planner, const MatrixUnit *unit, Factor *factor, int side) {
    const Value *wide = factor->source;
    if (unit->reads_shared || element_bytes(unit->left) != 2 || !defined_by(wide, OP_CONVERT))
        return;
    const Value *bytes = operand(wide->op, 0);
    factor->widens = defined_by(bytes, OP_LOAD) && bytes->type != TYPE_BOOL &&
                     element_bytes(bytes->type) == 1 && !planner->group->tiles[wide->id] &&
                     !planner->group->tiles[bytes->id] &&
                     (side == 1 || factor->thread_loop->reads.count == 0);
    factor->source = factor->widens ? bytes : wide;
}

static void lay_out_matrix_product(GroupMma *contraction, ThreadLoop *thread_loop) {
    const MatrixUnit *unit = contraction->unit;
    Product *product = &contraction->product;
    product->interleaved = may_interleave(contraction);
    product->by_rows |= unit->reads_shared;
    product->split_bits = unit->reads_shared ? bits_without_rows(contraction, unit) : 0;
    pad_digits(&product->rows, fragment_row_bits(unit));
    pad_digits(&product->columns, bits_for(unit->columns));
    thread_loop->layout = matrix_product_layout(product, unit);
    contraction->step = unit->depth;
    /* Past 24, the instructions for integers have every other width. */
    int64_t columns = product->split_bits
                          ? INT64_C(1) << (product->columns.count - product->split_bits)
                          : thread_loop->extents.at[product->columns.at[0].axis];
    contraction->columns =
        (int)round_up(columns, unit->columns << (is_integer(unit->sum) && columns > 24));
}

/* A factor is made once, before any loop that does not change it. */
static void place_factor(Planner *planner, Factor *factor, const Op *mma) {
    factor->place = mma;
    while (factor->place->parent != home_region(factor->source))
        factor->place = factor->place->parent->owner;
    factor->id = planner->group->factors.count;
    factor->feed = FEED_THREADS;
    factor->thread_loop = add_thread_loop(planner, factor->place, &factor->source->shape);
    note_reads(planner, factor->thread_loop, factor->source);
    PUSH(planner->context, planner->group->factors, factor);
    PUSH(planner->context, step_of(planner, factor->place)->factors, factor);
}

int buffer_inner(const GroupMma *contraction, int side) {
    const Factor *factor = &contraction->factors[side];
    const Digits *outer = side ? &contraction->product.columns : &contraction->product.rows;
    int inner = factor->thread_loop->inner;
    int first = outer->count ? source_axis(factor, outer->at[0].axis) : NO_AXIS;
    /* What the threads compute from their registers, they write as it lies there. */
    int held = NO_AXIS;
    if (contraction->unit && factor->thread_loop->laid_out && !factor->thread_loop->stream &&
        layout_vector(&factor->thread_loop->layout, &held) > 1)
        inner = held;
    if (!contraction->unit)
        return inner != NO_AXIS ? inner : side == 1 && first != NO_AXIS ? first : factor->depth;
    bool transposes = contraction->unit->transposes &&
                      on_one_axis(outer, reads_shared(contraction) ? outer->count : 3);
    transposes |= side == 1 && contraction->product.interleaved;
    return transposes && inner == first ? inner : factor->depth;
}

static void lay_out_scalar_product(Planner *planner, GroupMma *contraction,
                                   ThreadLoop *thread_loop) {
    const Product *product = &contraction->product;
    const Factor *right = &contraction->factors[1];
    int64_t vector = smaller(4, CHUNK_BYTES / element_bytes(right->source->type));
    bool along_columns =
        product->columns.count > 0 &&
        right->axes.at[buffer_inner(contraction, 1)] == product->columns.at[0].axis;
    bool along_rows =
        along_columns && product->rows.count > 0 &&
        contraction->factors[0].axes.at[buffer_inner(contraction, 0)] == product->rows.at[0].axis;
    contraction->outer_products = along_rows;
    int most = planner->gpu->warp_size && planner->thread_bits <= 8 && !planner->compact
                   ? MAX_ACCUMULATOR_BITS
                   : planner->register_bits;
    bool fits = padded_bits(&thread_loop->extents) <= planner->thread_bits + most;
    thread_loop->layout = scalar_product_layout(product, along_rows ? bits_for(vector) : 0,
                                                along_columns ? bits_for(vector) : 0,
                                                fits ? most : block_bits(planner));
    contraction->step = planner->plan->options->precise || contraction->depth < vector ? 1 : vector;
    int64_t multiplies = contraction->step * register_count(&thread_loop->layout);
    int most_steps = is_float(result_of(contraction->op)->type) ? 16 : MAX_INTEGER_STEPS;
    /* Those are best in a loop that stays in the nearest cache of instructions. */
    if (along_rows)
        most_steps = (int)smaller(most_steps, larger(1, OUTER_MULTIPLIES / multiplies));
    contraction->unroll =
        (int)larger(1, smaller(most_steps, UNROLLED_MULTIPLIES *
                                               smaller(planner->group->threads, 256) / multiplies));
}

static void swap_factors(GroupMma *contraction) {
    GroupMma plain = *contraction;
    contraction->swapped = true;
    contraction->factors[0] = plain.factors[1];
    contraction->factors[1] = plain.factors[0];
    contraction->product.rows = plain.product.columns;
    contraction->product.columns = plain.product.rows;
}

static void plan_contraction(Planner *planner, const Op *op, bool by_rows) {
    GroupMma *contraction = NEW(planner->context, GroupMma);
    ThreadLoop *thread_loop = step_of(planner, op)->thread_loop;
    const MatrixUnit *fastest = fastest_unit(planner->gpu, op);
    *contraction =
        (GroupMma){.op = op, .factors = {find_factor(op, 0, fastest), find_factor(op, 1, fastest)}};
    contraction->depth =
        axis_limit(planner->plan, operand(op, 0)->shape.axes[thread_loop->shape.rank]);
    contraction->product = find_product(op, &thread_loop->extents);
    if (planner->form.swapped)
        swap_factors(contraction);
    contraction->product.thread_bits = planner->thread_bits;
    contraction->product.by_rows = by_rows;
    for (int side = 0; side < 2; side++)
        place_factor(planner, &contraction->factors[side], op);
    choose_unit(planner, contraction);
    for (int side = 0; contraction->unit && side < 2; side++)
        keep_bytes(planner, contraction->unit, &contraction->factors[side], side);
    if (contraction->unit)
        lay_out_matrix_product(contraction, thread_loop);
    else
        lay_out_scalar_product(planner, contraction, thread_loop);
    thread_loop->laid_out = true;
    contraction->depth = round_up(contraction->depth, contraction->step);
    for (int side = 0; side < 2; side++)
        contraction->factors[side].thread_loop->extents.at[contraction->factors[side].depth] =
            contraction->depth;
    step_of(planner, op)->contraction = contraction;
    PUSH(planner->context, planner->contractions, contraction);
}

void plan_contractions(Planner *planner) {
    bool by_rows = works_by_rows(planner);
    EACH_OP(op, planner->body) {
        if (op->code == OP_MMA && !planner->folds)
            plan_contraction(planner, op, by_rows);
    }
}
