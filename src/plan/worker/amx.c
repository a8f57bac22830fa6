/* The plan of an mma in the AMX form. A block is two registers of sums each way, which leaves two
 * for each factor. The factor that has the columns is packed whole, into panels of grouped terms;
 * the other is copied a strip at a time (AmxFeed). */
#include "plan/worker/candidate.h"

#include "base/integer.h"
#include "base/text.h"
#include "ir/summation.h"

#include <math.h>

enum { BLOCK = 2 * AMX_ROWS, REGISTER_BYTES = AMX_ROWS * AMX_ROW_BYTES, LEAST_TERMS = 8 };
#define PRODUCT_CYCLES 16.0
#define NEAR_LOAD_CYCLES 8.0     /* of a register, from the first cache */
#define FAR_LOAD_CYCLES 26.0     /* from the second */
#define MISSED_LOAD_CYCLES 100.0 /* more, from beyond that */
#define COPY_CYCLES 3.0          /* of a line into the strip */
#define SHRINKING_COST 1.15
#define SUMS_CYCLES 40.0  /* to load and store a register of them */
#define BLOCK_CYCLES 70.0 /* the last product's latency */

static const Shape *outputs(const Op *mma) {
    return &result_of(mma)->shape;
}

static int k_axis(const Op *mma) {
    return outputs(mma)->rank;
}

static const MatrixUnit *find_amx_unit(const Plan *plan, const Op *mma, int row_side) {
    const MatrixUnits *units = &plan->target->cpu.amx;
    for (int i = 0; i < units->count; i++) {
        const MatrixUnit *unit = &units->items[i];
        if (unit->sum == result_of(mma)->type &&
            unit_takes(plan, unit->left, operand(mma, row_side)) &&
            unit_takes(plan, unit->right, operand(mma, !row_side)))
            return unit;
    }
    return NULL;
}

/* The options that it passes over are about blocks of vectors. */
bool may_use_amx(const Plan *plan, const Op *mma, int column_axis) {
    const PlanOptions *options = plan->options;
    AxisRole role = axis_role(mma, column_axis);
    return plan->target->device == DEVICE_CPU && options->mma_group == OPTION_AUTO &&
           options->mma_cap != 0 && options->unroll_budget != INT64_MAX && role != ROLE_BATCH &&
           is_matrix_product(mma) && factor_has_axis(mma, 0, k_axis(mma)) &&
           factor_has_axis(mma, 1, k_axis(mma)) && find_amx_unit(plan, mma, role == ROLE_ROW);
}

/* A factor's source, and two of its axes. */
typedef struct {
    const Value *source;
    int own, k;
} Factor;

static Factor factor_of(const Op *mma, const Contraction *plan, int side) {
    int axes[MAX_RANK];
    const Value *source = behind_views(operand(mma, side), axes);
    return (Factor){source, axes[side == plan->swapped ? plan->row_axis : plan->column_axis],
                    axes[k_axis(mma)]};
}

static double registers_along(const Candidate *candidate, const Op *mma, int axis) {
    return ceil(typical_length(candidate, outputs(mma), axis) / AMX_ROWS);
}

/* The axis of the other factor that fills its registers best, or NO_AXIS. */
static int choose_row_axis(const Candidate *candidate, const Op *mma, int column_axis) {
    int best = NO_AXIS;
    double most = 0;
    for (int a = outputs(mma)->rank - 1; a >= 0; a--) {
        double rows = typical_length(candidate, outputs(mma), a);
        double used = rows / (registers_along(candidate, mma, a) + 0.5);
        if (axis_role(mma, a) != ROLE_BATCH && axis_role(mma, a) != axis_role(mma, column_axis) &&
            limit_of(candidate, outputs(mma), a) > 1 && used > most) {
            best = a;
            most = used;
        }
    }
    return best;
}

static double steps_of(const Candidate *candidate, const Op *mma, const Contraction *plan) {
    double terms = typical_length(candidate, &operand(mma, 0)->shape, k_axis(mma));
    return ceil(terms / plan->terms) * (double)tap_count(mma);
}

/* From 0 to 1, as the bytes grow from one share of a cache to another. */
static double overflow(double bytes, int64_t cache, double from, double to) {
    return fmin(1, fmax(0, (bytes / (double)cache - from) / (to - from)));
}

/* Of all the blocks of one matrix, which has so many registers each way. */
static double block_cycles(const Cpu *cpu, double steps, double rows, double columns) {
    double strips = ceil(rows / 2), blocks = ceil(columns / 2);
    double height = rows / fmax(strips, 1), width = columns / fmax(blocks, 1);
    double panels = steps * columns * REGISTER_BYTES;
    double row_load =
        NEAR_LOAD_CYCLES + overflow(steps * height * REGISTER_BYTES, cpu->level1_bytes, 0.7, 1) *
                               (FAR_LOAD_CYCLES - NEAR_LOAD_CYCLES);
    double column_load =
        FAR_LOAD_CYCLES + overflow(panels, cpu->level2_bytes, 0.3, 1) * MISSED_LOAD_CYCLES;
    /* Sums that miss are read and written back, and push the panels out. */
    double held = rows * columns * REGISTER_BYTES + panels;
    double sums =
        SUMS_CYCLES + overflow(held, cpu->level2_bytes, 0.75, 1.5) * 5 * MISSED_LOAD_CYCLES;
    double step = fmax(height * width * PRODUCT_CYCLES, height * row_load + width * column_load);
    return strips * blocks * (steps * step + height * width * sums + BLOCK_CYCLES);
}

/* For each 64 bytes. */
static double strip_cycles(Candidate *candidate, const Op *mma, const Contraction *plan) {
    Factor rows = factor_of(mma, plan, plan->swapped);
    if (plan->feed.in_place &&
        fmod(typical_length(candidate, &rows.source->shape, rows.k), plan->terms) == 0)
        return 0;
    double instructions = work_along(candidate, rows.source, rows.k, false).instructions;
    return COPY_CYCLES +
           (plan->packs[plan->swapped] ? 0 : (instructions - 1) * plan->unit->terms / 2);
}

/* The usual counts are powers of two. A launch divides one evenly, so tiles of another size shrink,
 * and the panels are packed more often than that size suggests. */
static bool is_likely_to_shrink(const Candidate *candidate, Axis rows) {
    const SpanPlan *span = rows.span ? &candidate->plan->spans[rows.span->id] : NULL;
    return span && !span->exact && span->size < span->count && span->size & (span->size - 1);
}

Costed amx_cost(Candidate *candidate, const Op *mma, const Contraction *plan) {
    const Shape *shape = outputs(mma);
    double length = typical_length(candidate, shape, plan->row_axis);
    double area = length * typical_length(candidate, shape, plan->column_axis);
    double batch = area > 0 ? elements_of(candidate, shape) / area : 0;
    double rows = registers_along(candidate, mma, plan->row_axis),
           columns = registers_along(candidate, mma, plan->column_axis);
    double steps = steps_of(candidate, mma, plan), vectors = rows * columns * AMX_ROWS;
    Work start = work_along(candidate, operand(mma, 2), plan->column_axis, false);
    double cycles = block_cycles(&candidate->plan->target->cpu, steps, rows, columns) +
                    length * (steps * strip_cycles(candidate, mma, plan) + 3) +
                    (start.instructions > 1 ? vectors * start.instructions / 2 : 0);
    if (is_likely_to_shrink(candidate, shape->axes[plan->row_axis]))
        cycles *= SHRINKING_COST;
    Costed costed = {.cycles = batch * cycles, .accesses = batch * vectors / 4};
    const Buffer *panels = plan->feed.panels;
    if (panels) {
        costed.cycles += best_grouped_fill(candidate, panels->owner, false, &panels->layout).cycles;
        candidate->streamed +=
            elements_of(candidate, &panels->owner->shape) * element_bytes(plan->unit->right);
    }
    return costed;
}

static bool may_pack(const Candidate *candidate, const Value *source) {
    return source->op && can_be_lazy(source->op) && !candidate->wanted[source->id];
}

static void demand_packing(Candidate *candidate, const Op *mma, const Value *source,
                           Layout layout) {
    Context *context = candidate->plan->context;
    candidate->wanted[source->id] = duplicate(context, &layout, 1, sizeof layout);
    candidate->demands[source->id] =
        format_string(context, "packed for the contraction on line %d", mma->position.line);
}

static void plan_panels(Candidate *candidate, const Op *mma, Contraction *plan) {
    int side = !plan->swapped;
    Factor factor = factor_of(mma, plan, side);
    const Value *source = factor.source;
    Layout layout = {.type = TYPE_I32,
                     .inner = factor.own,
                     .panel = plan->columns.size,
                     .group = plan->unit->terms,
                     .grouped = factor.k,
                     .padded = 1U << factor.k};
    plan->packs[side] = may_pack(candidate, source) &&
                        candidate->program->tiles[source->id].reads.count == 1 &&
                        source != behind_views(operand(mma, !side), NULL);
    if (plan->packs[side]) {
        demand_packing(candidate, mma, source, layout);
        return;
    }
    plan->feed.panels = MAKE(candidate->plan->context, Buffer, .owner = source, .layout = layout,
                             .dynamic = true, .reason = "AMX reads its columns in panels");
    plan->feed.fill = best_grouped_fill(candidate, source, false, &layout).nest;
}

/* A copy does not pay for rows that only a block or two read. */
static bool is_read_in_place(const Candidate *candidate, const Op *mma, const Contraction *plan) {
    Factor factor = factor_of(mma, plan, plan->swapped);
    const Value *source = factor.source;
    return candidate->program->tiles[source->id].storage == TILE_FORWARDED && !has_taps(mma) &&
           source->type == plan->unit->left &&
           access_class(candidate->plan, source->op, factor.k) == ACCESS_CONTIGUOUS &&
           registers_along(candidate, mma, plan->column_axis) <= 4;
}

/* A factor that is stored anyway, has overlapping taps, or cannot be read along K is packed whole,
 * in rows that AMX can read in place. */
static void plan_strip(Candidate *candidate, const Op *mma, Contraction *plan) {
    enum { CROSSWISE = 16 }; /* instructions for a vector */
    Factor factor = factor_of(mma, plan, plan->swapped);
    const Value *source = factor.source;
    const TileStorage *tile = &candidate->program->tiles[source->id];
    int64_t steps = saturating_product(
        divide_up(limit_of(candidate, &source->shape, factor.k), plan->terms), tap_count(mma));
    /* An odd number of cache lines spreads its rows over all sets. */
    plan->feed.strip_stride = (steps | 1) * plan->terms;
    bool packable = may_pack(candidate, source), alone = tile->reads.count == 1;
    Layout layout = {.type = alone ? plan->unit->left : source->type,
                     .inner = factor.k,
                     .multiple = plan->terms,
                     .overrun = 1U << factor.own};
    if (packable && alone && has_taps(mma))
        layout.window = find_window(candidate, source, factor.k);
    double along_k = work_along(candidate, source, factor.k, false).instructions;
    plan->packs[plan->swapped] =
        packable &&
        (tile->storage == TILE_STORED || layout.window.count ||
         along_k > CROSSWISE + work_along(candidate, source, factor.own, false).instructions);
    if (plan->packs[plan->swapped])
        demand_packing(candidate, mma, source, layout);
    plan->feed.in_place = plan->packs[plan->swapped] ? layout.type == plan->unit->left
                                                     : is_read_in_place(candidate, mma, plan);
}

/* The next strip should arrive while the panels pass this one. Prefetching those too gains nothing.
 */
static void plan_prefetch(Candidate *candidate, const Op *mma, Contraction *plan) {
    enum { MOST_LINES = 8, HIDDEN_LINES = 4 /* more than these outrun the last cache */ };
    Factor factor = factor_of(mma, plan, plan->swapped);
    const Value *tile = factor.source;
    if (defined_by(tile, OP_CONVERT))
        tile = operand(tile->op, 0);
    if (plan->packs[plan->swapped] || plan->feed.in_place || has_taps(mma) ||
        !defined_by(tile, OP_LOAD) ||
        access_class(candidate->plan, tile->op, factor.k) != ACCESS_CONTIGUOUS)
        return;
    double blocks = fmax(1, ceil(registers_along(candidate, mma, plan->column_axis) / 2));
    double lines =
        ceil(BLOCK / blocks * element_bytes(tile->type) / element_bytes(plan->unit->left));
    candidate->prefetched[tile->id] = lines <= HIDDEN_LINES;
    plan->feed.ahead = tile->op;
    plan->feed.lines = (int)fmin(MOST_LINES, lines);
}

static Blocking blocking_along(const Candidate *candidate, const Op *mma, int axis) {
    return (Blocking){.size = limit_of(candidate, outputs(mma), axis) > AMX_ROWS ? BLOCK : AMX_ROWS,
                      .tail = AMX_ROWS};
}

Contraction *shape_amx(Candidate *candidate, const Op *mma, int column_axis) {
    int row_axis = choose_row_axis(candidate, mma, column_axis);
    int64_t columns = limit_of(candidate, outputs(mma), column_axis);
    int64_t terms = limit_of(candidate, &operand(mma, 0)->shape, k_axis(mma));
    if (row_axis == NO_AXIS || lanes_along(candidate->program, columns) != AMX_ROWS ||
        terms < LEAST_TERMS || !tap_count(mma) || !tile_elements(candidate->plan, outputs(mma)) ||
        (is_float(result_of(mma)->type) && terms > summation_of(mma).longest))
        return NULL;
    bool swapped = axis_role(mma, column_axis) == ROLE_ROW;
    Contraction *plan = MAKE(
        candidate->plan->context, Contraction, .form = FORM_AMX, .row_axis = row_axis,
        .column_axis = column_axis, .rows = blocking_along(candidate, mma, row_axis),
        .columns = blocking_along(candidate, mma, column_axis), .lanes = AMX_ROWS,
        .unit = find_amx_unit(candidate->plan, mma, swapped), .swapped = swapped, .rolled = true,
        .written_taps = NO_AXIS, .rolling_reason = "unrolled it would be longer and no faster");
    plan->terms = plan->unit->depth;
    plan->group = (int)(plan->rows.size / AMX_ROWS * (plan->columns.size / AMX_ROWS));
    plan_panels(candidate, mma, plan);
    plan_strip(candidate, mma, plan);
    plan_prefetch(candidate, mma, plan);
    return plan;
}
