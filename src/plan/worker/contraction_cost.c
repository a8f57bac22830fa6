/* The cycles of an mma whose blocks and packing are given. */
#include "plan/worker/factors.h"

#include "base/integer.h"
#include "prep/rewrite.h"

#include <math.h>

#define MULTIPLY_ADD_LATENCY 4.0
#define DIVIDING_WORK 3.0 /* instructions, by a constant */
#define CHECKING_WORK 1.5 /* for an index that changes from tap to tap */
#define FAR_SCALAR_WORK 2.0
#define LOST_STREAM_CYCLES 30.0

/* Whether a tile's rows are whole rows of its tensor, and so likely to follow one another. */
static bool has_whole_rows(const Candidate *candidate, const Value *tile, int inner) {
    const Span *span = inner == NO_AXIS ? NULL : tile->shape.axes[inner].span;
    return !span || candidate->plan->spans[span->id].size >= candidate->plan->spans[span->id].most;
}

static bool fits_first_cache(const Candidate *candidate, const Value *tile) {
    return 2 * tile_elements(candidate->plan, &tile->shape) * element_bytes(tile->type) <=
           cpu_of(candidate)->level1_bytes;
}

/* Whether two blocks cover all the rows that the launch is expected to have. */
static bool has_few_rows(const Candidate *candidate, const Op *mma, const Contraction *plan) {
    if (plan->row_axis == NO_AXIS)
        return true;
    Axis rows = outputs(mma)->axes[plan->row_axis];
    return (rows.span ? candidate->plan->spans[rows.span->id].count : rows.length) <=
           2 * plan->rows.size;
}

/* Each axis that a lazy reshape merges into another takes a division to find again. */
static int merged_axes(const Candidate *candidate, const Value *source) {
    if (!defined_by(source, OP_RESHAPE) ||
        candidate->program->tiles[source->id].storage != TILE_LAZY)
        return 0;
    return (int)larger(0, __builtin_popcount(long_axes(operand(source->op, 0))) -
                              __builtin_popcount(long_axes(source)));
}

/* Whether the scalars that a block loads share cache lines, along its terms or across its rows. */
static bool has_near_scalars(const Candidate *candidate, const Op *mma, const Contraction *plan,
                             int side) {
    int axes[MAX_RANK];
    const Op *load = behind_views(operand(mma, side), axes)->op;
    int innermost = operand(mma, side)->shape.rank - 1;
    return access_class(candidate->plan, load, axes[innermost]) <= ACCESS_REVERSED ||
           (plan->row_axis != NO_AXIS &&
            (!has_taps(mma) || fits_first_cache(candidate, result_of(load))) &&
            access_class(candidate->plan, load, axes[plan->row_axis]) == ACCESS_CONTIGUOUS);
}

static int checks_of(const Candidate *candidate, const Op *load) {
    int checks = 0;
    for (int a = 0; a < load->tensor->rank; a++)
        checks += !index_in_bounds(candidate->plan->analysis, load, a);
    return checks;
}

/* In instructions, for each vector or scalar read. */
static double reading_work(Candidate *candidate, const Op *mma, const Contraction *plan, int side) {
    Operand read = operand_in(candidate, mma, plan, side);
    if (plan->packs[side]) {
        Window window = window_of(candidate, mma, plan, &read);
        const Overlay *strided = overlay_folding(&window, read.inner);
        /* A window has no panels, so a block's vectors lie far apart. */
        bool scattered = window.count && read.inner != NO_AXIS && is_matrix_product(mma) &&
                         !fits_first_cache(candidate, read.source);
        return strided ? 2 * (double)strided->step : scattered ? 1.5 : 1;
    }
    const Value *value = operand(mma, side);
    double work = work_along(candidate, value, read.along, false).instructions;
    if (passes_matrix(candidate, mma, plan) &&
        factor_varies(candidate, mma, side, plan->column_axis) && is_forwarded(candidate, &read)) {
        /* The first block of rows waits for memory anyway, and the others read the second cache. */
        bool evicted =
            blocks_of(candidate, mma, plan->row_axis, plan->rows) > 1 &&
            2 * tile_elements(candidate->plan, &read.source->shape) * element_bytes(value->type) >
                cpu_of(candidate)->level2_bytes;
        return work + (value->type != result_of(mma)->type ? 0.5 : 0) + (evicted ? 3 : 0);
    }
    if (value->type != result_of(mma)->type)
        work += read.along == NO_AXIS ? 3 : 2;
    if (has_taps(mma) && is_forwarded(candidate, &read))
        work += CHECKING_WORK * checks_of(candidate, read.source->op);
    work += DIVIDING_WORK * merged_axes(candidate, read.source);
    if (is_forwarded(candidate, &read) && read.along == NO_AXIS &&
        !has_near_scalars(candidate, mma, plan, side))
        work += FAR_SCALAR_WORK;
    if (reads_panels(candidate, plan, &read))
        return work;
    /* A filter's vectors are a strip of many rows, which every block of pixels reads again. */
    if (is_forwarded(candidate, &read) && read.along != NO_AXIS && has_taps(mma) &&
        is_matrix_product(mma) && !fits_first_cache(candidate, read.source))
        return work + 5;
    if (!is_forwarded(candidate, &read) || read.along == NO_AXIS ||
        blocks_of(candidate, mma, plan->row_axis, plan->rows) <= 1)
        return work;
    /* Rows far apart evict each other, and unaligned vectors take two cache lines. But a second
     * pass over a few rows hides behind the wait for memory, which a copy does not. */
    if (plan->form == FORM_OUTER && !has_whole_rows(candidate, read.source, read.inner))
        return terms_of(candidate, mma) <= cpu_of(candidate)->streams &&
                       has_few_rows(candidate, mma, plan)
                   ? work - 0.5
                   : work + 5;
    return work + (fits_first_cache(candidate, read.source) ? 0.2 : 1.5);
}

/* One block of `rows` by `columns` accumulators, over all of K. */
static double block_cycles(const Candidate *candidate, const Op *mma, const Contraction *plan,
                           const double *work, double rows, double columns) {
    const Cpu *cpu = cpu_of(candidate);
    ElementType type = result_of(mma)->type;
    rows = sums_squares(plan) ? 2 * ceil(rows / 2) : rows;
    bool outer = plan->form == FORM_OUTER;
    columns = sums_squares(plan) && !outer ? 2 * ceil(columns / 2) : columns;
    double accumulators = rows * columns, reading = sums_squares(plan) && outer ? columns : 0;
    for (int side = 0; side < 2; side++)
        reading += work[side] * (factor_varies(candidate, mma, side, plan->row_axis) ? rows : 1) *
                   (factor_varies(candidate, mma, side, plan->column_axis) ? columns : 1);
    double length = terms_of(candidate, mma);
    bool passes = passes_matrix(candidate, mma, plan);
    if (passes && columns < BUSY_STREAMS && !hides_memory(mma, plan))
        reading += 2 * (BUSY_STREAMS - columns);
    if (passes && !hides_memory(mma, plan) &&
        2 * rows * length * element_bytes(type) > (double)cpu->level1_bytes)
        reading += rows / 2;
    if (plan->form == FORM_DOT && !passes &&
        2 * (rows + columns) * length * element_bytes(type) > (double)cpu->level1_bytes)
        reading *= 3; /* whole vectors of both operands come from the second cache */
    bool fused = plan->unit ? plan->unit->sum != TYPE_I16
                            : (is_float(type) && cpu->fma && !candidate->plan->options->precise);
    double arithmetic = accumulators * (fused ? 1 : plan->halved ? 4 : 2);
    if (sums_squares(plan) && !outer) { /* with a shuffle for each vector that it reads */
        arithmetic /= 2;
        reading += rows + columns;
        accumulators /= 4;
    }
    double step = fmax(fmax(arithmetic, reading) / 2, (arithmetic + reading + 2) / 3.6);
    step = fmax(step, MULTIPLY_ADD_LATENCY) + reading / 12;
    double steps = ceil(length / plan->terms);
    double ending = plan->form == FORM_DOT ? 1.3 * accumulators + 2 * rows + 12 : accumulators + 8;
    return steps * step + ending;
}

typedef struct {
    double size, count;
} Blocks;
enum { FULL, MIDDLE, TAIL, BLOCK_KINDS };

static void count_blocks(Blocks *blocks, Blocking blocking, double length, double weight) {
    if (gives_up_a_block(blocking, (int64_t)length)) {
        blocks[FULL].count += weight * (floor(length / blocks[FULL].size) - 1);
        blocks[TAIL].count += weight * 2;
        return;
    }
    for (int kind = FULL; kind < BLOCK_KINDS; kind++) {
        double size = blocks[kind].size;
        double count = !size ? 0 : kind == TAIL ? ceil(length / size) : floor(length / size);
        blocks[kind].count += weight * count;
        length -= count * size;
    }
}

/* In units of `unit` elements. */
static void split(const Candidate *candidate, const Op *mma, int axis, Blocking blocking, int unit,
                  bool padded, Blocks *blocks) {
    double length = ceil(typical_length(candidate, outputs(mma), axis) / unit);
    double size = ceil((double)blocking.size / unit);
    const Span *span = axis == NO_AXIS ? NULL : outputs(mma)->axes[axis].span;
    blocks[FULL] = (Blocks){size, 0};
    blocks[MIDDLE] = (Blocks){span ? (double)blocking.middle / unit : 0, 0};
    blocks[TAIL] = (Blocks){span ? ceil((double)blocking.tail / unit) : fmod(length, size), 0};
    /* A length that is only a guess is as likely to be a round number as any below it. */
    const SpanPlan *chosen = span ? &candidate->plan->spans[span->id] : NULL;
    int others =
        chosen && !chosen->exact && chosen->size >= chosen->count ? (int)fmin(size, length / 2) : 0;
    /* Where a short row comes many times, it matters that a ragged last vector is a tail's. */
    bool ragged = others && unit > 1 && !padded && is_box(outputs(mma));
    count_blocks(blocks, blocking, length - ragged, others ? 0.5 : 1);
    blocks[TAIL].count += 0.5 * ragged;
    for (int less = 1; less <= others; less++)
        count_blocks(blocks, blocking, length - less, 0.5 / others * length / (length - less));
}

/* Reading many rows a strip at a time leaves the prefetcher nothing to follow. Gives how often that
 * happens to each row of an operand, whose strips are vectors or else a block's scalars. */
static double lost_streams(const Candidate *candidate, const Op *mma, const Contraction *plan,
                           int side) {
    Operand read = operand_in(candidate, mma, plan, side);
    if (plan->packs[side] || !is_forwarded(candidate, &read) ||
        reads_panels(candidate, plan, &read))
        return 0;
    if (read.along != NO_AXIS)
        return (blocks_of(candidate, mma, plan->column_axis, plan->columns) - 1) /
               (has_whole_rows(candidate, read.source, read.inner) ? 8 : 1);
    int axes[MAX_RANK];
    behind_views(operand(mma, side), axes);
    int across = plan->row_axis == NO_AXIS ? NO_AXIS : axes[plan->row_axis];
    bool strips = !has_whole_rows(candidate, read.source, across) &&
                  !has_few_rows(candidate, mma, plan) &&
                  access_class(candidate->plan, read.source->op, across) == ACCESS_CONTIGUOUS;
    return strips ? blocks_of(candidate, mma, plan->row_axis, plan->rows) - 1 : 0;
}

Costed contraction_cost(Candidate *candidate, const Op *mma, const Contraction *plan) {
    const Shape *shape = outputs(mma);
    double work[] = {reading_work(candidate, mma, plan, 0), reading_work(candidate, mma, plan, 1)};
    int unit = plan->form == FORM_OUTER ? plan->lanes : 1;
    Blocks rows[BLOCK_KINDS], columns[BLOCK_KINDS];
    split(candidate, mma, plan->row_axis, plan->rows, 1, false, rows);
    split(candidate, mma, plan->column_axis, plan->columns, unit, plan->padded, columns);
    double area = typical_length(candidate, shape, plan->row_axis) *
                  typical_length(candidate, shape, plan->column_axis);
    double batch = area > 0 ? elements_of(candidate, shape) / area : 0;
    double terms = terms_of(candidate, mma);
    double vectors = elements_of(candidate, shape) / plan->lanes;

    double exposed = plan->in_panels ? 0.06 : 0.02; /* of the loads, to a slower cache */
    Costed costed = {.accesses = 2 * vectors + exposed * vectors * terms / (double)plan->rows.size};
    for (int r = 0; r < BLOCK_KINDS; r++)
        for (int c = 0; c < BLOCK_KINDS; c++)
            if (rows[r].count > 0 && columns[c].count > 0)
                costed.cycles +=
                    batch * rows[r].count * columns[c].count *
                    block_cycles(candidate, mma, plan, work, rows[r].size, columns[c].size);
    Work start = work_along(candidate, operand(mma, 2), plan->column_axis, false);
    costed.cycles += vectors * start.instructions / 2;
    for (int side = 0; plan->form == FORM_OUTER && terms > cpu_of(candidate)->streams && side < 2;
         side++)
        costed.cycles += terms * lost_streams(candidate, mma, plan, side) * LOST_STREAM_CYCLES;
    return costed;
}

double packing_cycles(Candidate *candidate, const Op *mma, const Contraction *plan, int side) {
    Operand read = operand_in(candidate, mma, plan, side);
    const Value *source = read.source;
    Window window = window_of(candidate, mma, plan, &read);
    int inner = read.inner != NO_AXIS ? read.inner : plan->unit ? read.k : ANY_AXIS;
    double cycles = best_window_fill(candidate, source, window, window_axis(&window, inner)).cycles;
    if (candidate->program->tiles[source->id].storage == TILE_STORED)
        cycles -= best_fill(candidate, source, true, ANY_AXIS).cycles;
    return (cycles + 1) * executions(candidate, source->op) / executions(candidate, mma);
}
