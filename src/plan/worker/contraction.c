/* The plan of one mma: its block of accumulators, what is packed, and whether K is a loop. */
#include "plan/worker/candidate.h"

#include "base/integer.h"
#include "base/text.h"
#include "prep/rewrite.h"

#include <inttypes.h>
#include <math.h>

enum {
    MOST_ROWS = 8, /* each takes a general register for its address */
    MOST_VECTORS = 8,
    BUSY_ACCUMULATORS = 8,
    BUSY_STREAMS = 4,       /* fewer leave a core's way to memory partly idle */
    MOST_CACHED_ROWS = 256, /* of more, the next are unlikely to be in a private cache */
    SPARE_REGISTERS = 1,
    WIDEST_STEP = 4,       /* between the lanes of a vector that is read from a window */
    SHORT_UNROLLING = 128, /* multiply-adds; longer code gains nothing over a loop */
    FEW_REGISTERS = 16,
    FEW_STEPS = 8,
    CROWDED_UNROLLING = 32,
    UNROLLED_BLOCKS = 4, /* of that length, in a row */
    BRANCHING_LOAD = 16, /* how much longer the code is if loads branch for each lane */
};
#define MULTIPLY_ADD_LATENCY 4.0
#define DIVIDING_WORK 3.0 /* instructions, by a constant */
#define CHECKING_WORK 1.5 /* for an index that changes from tap to tap */
#define FAR_SCALAR_WORK 2.0
#define LOST_STREAM_CYCLES 30.0

int block_copies(Blocking blocking, int64_t length, bool known) {
    int64_t full = length / blocking.size;
    if (blocking.unrolled)
        return (int)divide_up(length, blocking.size);
    if (known && gives_up_a_block(blocking, length))
        return (full > 1) + 2;
    if (known && (length % blocking.size == 0 || !blocking.all_ragged))
        return (full > 0) + (length % blocking.size != 0);
    if (blocking.all_ragged || blocking.size == 1 || length <= blocking.tail)
        return 1;
    return 1 + (full > 0) + (blocking.middle && length >= blocking.middle);
}

static const Cpu *cpu_of(const Candidate *candidate) {
    return &candidate->plan->target->cpu;
}

static const Shape *outputs(const Op *mma) {
    return &result_of(mma)->shape;
}

static int k_axis(const Op *mma) {
    return outputs(mma)->rank;
}

static bool varies(const Candidate *candidate, const Op *mma, int side, int axis) {
    return limit_of(candidate, &operand(mma, side)->shape, axis) > 1 &&
           factor_has_axis(mma, side, axis);
}

Orientations orientations_of(const Candidate *candidate, const Op *mma) {
    Context *context = candidate->plan->context;
    const Shape *shape = outputs(mma);
    bool ordered = candidate->plan->options->precise && is_float(result_of(mma)->type);
    Axis k = operand(mma, 0)->shape.axes[k_axis(mma)];
    bool dots =
        !ordered && !has_taps(mma) && candidate->program->lanes > 1 && (k.span || k.length > 2);
    Orientations orientations = {0};
    for (int axis = shape->rank - 1; axis >= NO_AXIS; axis--) {
        bool is_long = axis != NO_AXIS && (shape->axes[axis].span || shape->axes[axis].length > 1);
        if (!is_long && (axis != NO_AXIS || orientations.count))
            continue;
        PUSH(context, orientations, ((Orientation){FORM_OUTER, axis, false}));
        if (dots)
            PUSH(context, orientations, ((Orientation){FORM_DOT, axis, false}));
    }
    for (int axis = shape->rank - 1; axis >= 0; axis--)
        if (may_use_amx(candidate->plan, mma, axis))
            PUSH(context, orientations, ((Orientation){FORM_AMX, axis, false}));
    return orientations;
}

int64_t count_along(const Candidate *candidate, Axis axis) {
    return axis.span ? candidate->plan->spans[axis.span->id].count : axis.length;
}

int large_matrix_axis(const Candidate *candidate, const Op *mma) {
    enum { FEW_ROWS = 16 };
    const Shape *shape = outputs(mma);
    int large = NO_AXIS;
    int64_t rows = 1;
    for (int a = 0; a < shape->rank; a++) {
        int64_t count = count_along(candidate, shape->axes[a]);
        if (count > FEW_ROWS && large == NO_AXIS)
            large = a;
        else
            rows = saturating_product(rows, count);
    }
    return candidate->plan->target->device == DEVICE_CPU && rows <= FEW_ROWS &&
                   count_along(candidate, operand(mma, 0)->shape.axes[k_axis(mma)]) >
                       MOST_CACHED_ROWS
               ? large
               : NO_AXIS;
}

/* Whether a dot form's columns are the rows of a large matrix, which only pass through the first
 * cache. */
static bool passes_matrix(const Candidate *candidate, const Op *mma, const Contraction *plan) {
    return plan->form == FORM_DOT && plan->column_axis != NO_AXIS &&
           large_matrix_axis(candidate, mma) == plan->column_axis;
}

/* An operand as a block reads it. */
typedef struct {
    const Value *source; /* the tile behind its views */
    int along;           /* the axis of the operand that its vectors run along, or NO_AXIS */
    int inner, k;        /* that axis and K, as the source's */
} Operand;

static Operand operand_in(const Candidate *candidate, const Op *mma, const Contraction *plan,
                          int side) {
    int axes[MAX_RANK];
    Operand read = {.source = behind_views(operand(mma, side), axes)};
    read.along = plan->form == FORM_DOT ? k_axis(mma) : plan->column_axis;
    if (plan->lanes == 1 || !varies(candidate, mma, side, read.along))
        read.along = NO_AXIS;
    read.inner = read.along == NO_AXIS ? NO_AXIS : axes[read.along];
    read.k = axes[k_axis(mma)];
    return read;
}

static bool may_pack(const Candidate *candidate, const Operand *read) {
    const Value *source = read->source;
    return source->op && can_be_lazy(source->op) && !candidate->wanted[source->id];
}

static bool has_one_reader(const Candidate *candidate, const Value *value) {
    return candidate->program->tiles[value->id].reads.count == 1;
}

static bool is_forwarded(const Candidate *candidate, const Operand *read) {
    return candidate->program->tiles[read->source->id].storage == TILE_FORWARDED;
}

/* Whether a tile's rows are whole rows of its tensor, and so likely to follow one another. */
static bool has_whole_rows(const Candidate *candidate, const Value *tile, int inner) {
    const Span *span = inner == NO_AXIS ? NULL : tile->shape.axes[inner].span;
    return !span || candidate->plan->spans[span->id].size >= candidate->plan->spans[span->id].most;
}

static bool reads_panels(const Candidate *candidate, const Contraction *plan, const Operand *read) {
    return plan->form == FORM_OUTER && read->along != NO_AXIS && is_forwarded(candidate, read) &&
           lies_in_panels(candidate, read->source, read->inner);
}

static bool fits_first_cache(const Candidate *candidate, const Value *tile) {
    return 2 * tile_elements(candidate->plan, &tile->shape) * element_bytes(tile->type) <=
           cpu_of(candidate)->level1_bytes;
}

static double blocks_of(const Candidate *candidate, const Op *mma, int axis, Blocking blocking) {
    return ceil(typical_length(candidate, outputs(mma), axis) / (double)blocking.size);
}

static double terms_of(const Candidate *candidate, const Op *mma) {
    return typical_length(candidate, &operand(mma, 0)->shape, k_axis(mma)) * (double)tap_count(mma);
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

/* Vectors that step over a strided window take shuffles. A matrix product reads each many times,
 * so it has a copy for each tap instead. */
static Window window_of(const Candidate *candidate, const Op *mma, const Contraction *plan,
                        const Operand *read) {
    if (candidate->plan->target->device != DEVICE_CPU || plan->form != FORM_OUTER || plan->unit ||
        !has_one_reader(candidate, read->source))
        return (Window){0};
    Window window = find_window(candidate, read->source, NO_AXIS);
    const Overlay *strided = overlay_folding(&window, read->inner);
    return !strided ||
                   (!is_matrix_product(mma) && strided->step > 1 && strided->step <= WIDEST_STEP)
               ? window
               : find_window(candidate, read->source, read->inner);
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
    if (passes_matrix(candidate, mma, plan) && varies(candidate, mma, side, plan->column_axis) &&
        is_forwarded(candidate, &read)) {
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

static bool is_widened(const Value *factor) {
    const Value *source = behind_views(factor, NULL);
    return is_narrow_float(
        (defined_by(source, OP_CONVERT) ? operand(source->op, 0) : source)->type);
}

/* Whether a block has so much to do for each byte of a large matrix that few streams are enough. */
static bool hides_memory(const Op *mma, const Contraction *plan) {
    return plan->rows.size == BUSY_STREAMS &&
           (is_widened(operand(mma, 0)) || is_widened(operand(mma, 1)));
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
        reading += work[side] * (varies(candidate, mma, side, plan->row_axis) ? rows : 1) *
                   (varies(candidate, mma, side, plan->column_axis) ? columns : 1);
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

/* For each run of the mma, beyond what the tile costs anyway. */
static double packing_cycles(Candidate *candidate, const Op *mma, const Contraction *plan,
                             int side) {
    Operand read = operand_in(candidate, mma, plan, side);
    const Value *source = read.source;
    Window window = window_of(candidate, mma, plan, &read);
    int inner = read.inner != NO_AXIS ? read.inner : plan->unit ? read.k : ANY_AXIS;
    double cycles = best_window_fill(candidate, source, window, window_axis(&window, inner)).cycles;
    if (candidate->program->tiles[source->id].storage == TILE_STORED)
        cycles -= best_fill(candidate, source, true, ANY_AXIS).cycles;
    return (cycles + 1) * executions(candidate, source->op) / executions(candidate, mma);
}

/* The outer form needs both operands packed for an instruction. */
static bool may_use_unit(const Candidate *candidate, const Op *mma, const Contraction *plan) {
    Operand reads[] = {operand_in(candidate, mma, plan, 0), operand_in(candidate, mma, plan, 1)};
    if (reads[0].k == NO_AXIS || reads[1].k == NO_AXIS)
        return false;
    if (plan->form == FORM_DOT)
        return !has_taps(mma);
    for (int side = 0; side < 2; side++)
        if (!plan->packs[side] || !has_one_reader(candidate, reads[side].source))
            return false;
    return (reads[0].along == NO_AXIS) != (reads[1].along == NO_AXIS);
}

typedef struct {
    Candidate *candidate;
    const Op *mma;
    Contraction best;
    double cycles;
} Shaper;

static bool fits_registers(const Shaper *shaper, const Contraction *plan, int rows, int columns) {
    const Plan *whole = shaper->candidate->plan;
    const Cpu *cpu = &whole->target->cpu;
    int64_t wanted = whole->options->mma_group;
    if (wanted != OPTION_AUTO)
        return rows * columns <= wanted;
    int each = (int)divide_up(plan->lanes * element_bytes(result_of(shaper->mma)->type),
                              cpu->vector_bytes);
    bool fused = is_float(result_of(shaper->mma)->type) && cpu->fma && !whole->options->precise;
    int held = rows == 1 ? 1 : columns;
    if (sums_squares(plan) && plan->form == FORM_DOT)
        return divide_up(rows, 2) * divide_up(columns, 2) + columns + 4 <= cpu->vector_registers;
    if (sums_squares(plan))
        return (rows + rows % 2 + 2) * columns + divide_up(rows, 2) <= cpu->vector_registers;
    return (rows * columns * (1 + plan->halved) + held + plan->halved + SPARE_REGISTERS + !fused) *
               each <=
           cpu->vector_registers;
}

static void try_blocks(Shaper *shaper, Contraction plan, double packing) {
    Candidate *candidate = shaper->candidate;
    const Shape *shape = outputs(shaper->mma);
    bool outer = plan.form == FORM_OUTER,
         given = candidate->plan->options->mma_group != OPTION_AUTO;
    int unit = outer ? plan.lanes : 1;
    int64_t most_rows = smaller(limit_of(candidate, shape, plan.row_axis), given ? 32 : MOST_ROWS);
    int64_t most_columns =
        outer ? divide_up(limit_of(candidate, shape, plan.column_axis), unit)
              : lanes_along(candidate->program, limit_of(candidate, shape, plan.column_axis));
    most_columns = smaller(most_columns, given ? 32 : MOST_VECTORS);
    if (!outer) /* a row's sums end up in one vector */
        most_columns = smaller(most_columns, plan.lanes);
    for (int rows = 1; rows <= larger(most_rows, 1); rows++) {
        for (int columns = 1; columns <= larger(most_columns, 1); columns += outer ? 1 : columns) {
            if (rows * columns > 1 && !fits_registers(shaper, &plan, rows, columns))
                break;
            plan.group = rows * columns;
            /* Fewer accumulators than keep the multipliers busy would take no less time. */
            plan.rows = (Blocking){.size = rows,
                                   .tail = smaller(rows, divide_up(BUSY_ACCUMULATORS, columns))};
            plan.rows.balanced = outer && candidate->plan->target->device == DEVICE_CPU;
            if (passes_matrix(candidate, shaper->mma, &plan) && hides_memory(shaper->mma, &plan))
                plan.rows.tail = 2; /* a row that is not there would show */
            plan.columns = (Blocking){.size = columns * unit, .tail = outer ? unit : columns};
            plan.columns.middle = outer && columns >= 4 ? (columns + 1) / 2 * unit : 0;
            double cycles = contraction_cost(candidate, shaper->mma, &plan).cycles + packing;
            bool better = given && plan.group != shaper->best.group
                              ? plan.group > shaper->best.group
                              : cycles < shaper->cycles;
            if (better) {
                shaper->best = plan;
                shaper->cycles = cycles;
            }
        }
    }
}

/* Whether a dot product reads each element of an operand just once, so that no copy pays. */
static bool is_read_once(Candidate *candidate, const Op *mma, const Contraction *plan, int side) {
    const Op *source = behind_views(operand(mma, side), NULL)->op;
    if (!source || source->parent != mma->parent)
        return false;
    Work work = work_along(candidate, operand(mma, side), k_axis(mma), false);
    return is_scalar(result_of(mma)) ||
           (plan->form == FORM_DOT && varies(candidate, mma, side, plan->column_axis) &&
            work.touches_tensor && !work.gathers &&
            limit_of(candidate, outputs(mma), plan->row_axis) <= plan->rows.size);
}

static bool has_whole_vectors(const Candidate *candidate, Axis axis, int lanes) {
    if (!axis.span)
        return axis.length % lanes == 0;
    const SpanPlan *span = &candidate->plan->spans[axis.span->id];
    return span->exact && span->count % lanes == 0 && span->size % lanes == 0;
}

/* Short rows come so often in a box that its ragged vectors should not need blocks of their own. */
static bool may_pad(const Candidate *candidate, const Op *mma, const Contraction *plan) {
    bool pads =
        plan->form == FORM_OUTER && plan->lanes > 1 && (is_box(outputs(mma)) || has_taps(mma));
    pads =
        pads && !has_whole_vectors(candidate, outputs(mma)->axes[plan->column_axis], plan->lanes);
    for (int side = 0; side < 2; side++)
        pads &= plan->packs[side] || !varies(candidate, mma, side, plan->column_axis);
    return pads;
}

static void try_packing(Shaper *shaper, Contraction plan, bool lean) {
    Candidate *candidate = shaper->candidate;
    double cycles[2] = {0};
    int possible = 0;
    for (int side = 0; side < 2 && !lean; side++) {
        Operand read = operand_in(candidate, shaper->mma, &plan, side);
        if (may_pack(candidate, &read) && !is_read_once(candidate, shaper->mma, &plan, side)) {
            possible |= 1 << side;
            cycles[side] = packing_cycles(candidate, shaper->mma, &plan, side);
        }
    }
    if (behind_views(operand(shaper->mma, 0), NULL) == behind_views(operand(shaper->mma, 1), NULL))
        possible &= 2;
    for (int packs = 0; packs < 4; packs++) {
        if (packs & ~possible)
            continue;
        plan.packs[0] = packs & 1;
        plan.packs[1] = packs & 2;
        plan.padded = may_pad(candidate, shaper->mma, &plan);
        if (may_use_unit(candidate, shaper->mma, &plan))
            find_unit(candidate, shaper->mma, &plan);
        double packing = plan.packs[0] * cycles[0] + plan.packs[1] * cycles[1];
        try_blocks(shaper, plan, packing);
        Contraction squares = plan;
        if (plan.form == FORM_DOT && plan.unit && find_squares(candidate, shaper->mma, &squares))
            try_blocks(shaper, squares, packing);
    }
}

static bool unrolls_briefly(Candidate *candidate, const Op *mma, const Contraction *plan,
                            int64_t steps, int64_t operations) {
    /* What is hoisted out of many written-out steps does not fit few registers. */
    bool crowded = candidate->plan->target->device == DEVICE_CPU &&
                   cpu_of(candidate)->vector_registers <= FEW_REGISTERS && steps > FEW_STEPS;
    int64_t most = crowded ? CROWDED_UNROLLING : SHORT_UNROLLING;
    for (int side = 0; side < 2; side++) {
        int along = operand_in(candidate, mma, plan, side).along;
        if (!plan->packs[side] && work_along(candidate, operand(mma, side), along, false).branches)
            most = SHORT_UNROLLING / BRANCHING_LOAD;
    }
    return steps * plan->group <= most && operations <= UNROLLED_BLOCKS * most;
}

static void decide_rolling(Candidate *candidate, const Op *mma, Contraction *plan, bool lean) {
    Context *context = candidate->plan->context;
    const PlanOptions *options = candidate->plan->options;
    const Shape *shape = outputs(mma);
    Axis k = operand(mma, 0)->shape.axes[k_axis(mma)];
    const SpanPlan *span = k.span ? &candidate->plan->spans[k.span->id] : NULL;
    int64_t terms = axis_limit(candidate->plan, k),
            elements = tile_elements(candidate->plan, shape);
    int64_t unit = plan->form == FORM_OUTER ? plan->lanes : 1;
    int64_t accumulators = divide_up(elements, unit), steps = divide_up(terms, plan->terms);
    plan->rows.unrolled = plan->columns.unrolled =
        !has_taps(mma) && may_unroll(candidate, shape, (double)accumulators);
    int64_t operations =
        saturating_product(steps, plan->rows.unrolled ? accumulators : plan->group);

    if (!elements || terms <= 1)
        plan->rolling_reason = NULL;
    else if (span && !span->always_full && !span->full_body)
        plan->rolling_reason = "its length is only known at run time";
    else if (has_taps(mma))
        plan->rolling_reason = "each of its steps has many taps";
    else if (operations > options->unroll_budget)
        plan->rolling_reason =
            format_string(context, "%" PRId64 " operations exceed the unroll budget", operations);
    else if (options->unroll_budget != INT64_MAX && options->mma_cap > 0 &&
             terms > options->mma_cap)
        plan->rolling_reason =
            format_string(context, "its %" PRId64 " terms exceed the cap", terms);
    else if (options->unroll_budget != INT64_MAX && options->mma_cap == OPTION_AUTO && !lean &&
             !unrolls_briefly(candidate, mma, plan, steps, operations))
        plan->rolling_reason = "unrolled it would be longer and no faster";
    plan->rolled = plan->rolling_reason;
}

/* Taps that move along the block's rows would share their loads, which would fill the registers. */
static int taps_to_write_out(const Candidate *candidate, const Op *mma, const Contraction *plan) {
    const Shape *shape = &operand(mma, 0)->shape;
    for (int axis = shape->rank - 1; axis > k_axis(mma); axis--) {
        bool suits = shape->axes[axis].length * plan->group <=
                     smaller(SHORT_UNROLLING, candidate->plan->options->unroll_budget);
        for (int side = 0; side < 2 && plan->row_axis != NO_AXIS; side++) {
            int axes[MAX_RANK];
            const Value *source = behind_views(operand(mma, side), axes);
            Window window = find_window(candidate, source, NO_AXIS);
            for (int i = 0; i < window.count; i++) {
                Overlay overlay = window.overlays[i];
                suits &= (overlay.along != axes[axis] || overlay.folded != axes[plan->row_axis]) &&
                         (overlay.folded != axes[axis] || overlay.along != axes[plan->row_axis]);
            }
        }
        if (suits)
            return axis;
    }
    return NO_AXIS;
}

static void demand_operand(Candidate *candidate, const Op *mma, const Contraction *plan, int side) {
    Context *context = candidate->plan->context;
    Operand read = operand_in(candidate, mma, plan, side);
    const Value *source = read.source;
    if (!plan->packs[side]) {
        /* A small load is a register tile, which only a rolled K turns into a snapshot. */
        bool once = is_scalar(result_of(mma)) && plan->rolled;
        if (!is_scalar(source) && !once && is_forwarded(candidate, &read) &&
            !candidate->demands[source->id] && !has_taps(mma) &&
            tile_elements(candidate->plan, &source->shape) <=
                candidate->plan->options->register_tile)
            candidate->demands[source->id] = "a contraction reads it";
        return;
    }
    Layout *layout = candidate->wanted[source->id] = NEW(context, Layout);
    bool alone = has_one_reader(candidate, source);
    *layout = (Layout){.type = alone ? result_of(mma)->type : source->type,
                       .inner = read.inner == NO_AXIS ? ANY_AXIS : read.inner,
                       .window = window_of(candidate, mma, plan, &read)};
    layout->inner = window_axis(&layout->window, layout->inner);
    /* The loops over taps lie inside that over K. A fill that joins axes has them so already. */
    int last = source->shape.rank - 1 - (read.inner == source->shape.rank - 1);
    if (has_taps(mma) && read.inner != NO_AXIS && read.k != NO_AXIS && read.k == last &&
        source->shape.axes[last].span)
        layout->outermost = 1U << last;
    if (alone && !layout->window.count && plan->form == FORM_OUTER && read.inner != NO_AXIS &&
        limit_of(candidate, &source->shape, read.inner) > plan->columns.size)
        layout->panel = plan->columns.size;
    if (plan->unit && plan->form == FORM_DOT) {
        layout->type = alone ? unit_type(plan, side) : source->type;
    } else if (plan->unit && read.inner != NO_AXIS) {
        layout->type = sums_squares(plan) ? TYPE_I64 : TYPE_I32;
        layout->grouped = read.k;
        layout->group = plan->terms;
        layout->padded = 1U << read.k;
    } else if (plan->unit) {
        *layout = (Layout){.type = unit_type(plan, side), .inner = read.k, .multiple = plan->terms};
    }
    candidate->demands[source->id] =
        format_string(context, "packed for the contraction on line %d", mma->position.line);
}

/* A large matrix that is read once, as by a vector, comes from memory. The processor follows each
 * row only to the end of a page, and cannot guess the next tile's. */
static bool is_streamed(Candidate *candidate, const Op *mma, const Contraction *plan, int side) {
    Operand read = operand_in(candidate, mma, plan, side);
    const Span *k = operand(mma, 0)->shape.axes[k_axis(mma)].span;
    if (candidate->plan->target->device != DEVICE_CPU || plan->form != FORM_OUTER || !k ||
        plan->packs[side] || read.along == NO_AXIS || read.k == NO_AXIS ||
        !is_forwarded(candidate, &read))
        return false;
    const SpanPlan *terms = &candidate->plan->spans[k->id];
    return terms->size <= cpu_of(candidate)->streams && terms->count > MOST_CACHED_ROWS &&
           limit_of(candidate, outputs(mma), read.along) > MOST_CACHED_ROWS &&
           blocks_of(candidate, mma, plan->row_axis, plan->rows) <= 1;
}

/* Memory that is busy serves rows much faster when each is asked for a cache line at a time. A
 * cache serves a wide block faster. */
static void read_memory_by_lines(const Candidate *candidate, const Op *mma, Contraction *plan,
                                 int side) {
    const Tensor *tensor = behind_views(operand(mma, side), NULL)->op->tensor;
    int64_t columns = larger(CPU_LINE_BYTES / element_bytes(tensor->type), plan->lanes);
    if (columns >= plan->columns.size || candidate->plan->options->mma_group != OPTION_AUTO)
        return;
    plan->streamed = tensor;
    plan->cached_bytes = cpu_of(candidate)->level3_bytes;
    plan->narrow = (Blocking){.size = columns, .tail = plan->lanes};
}

/* Neighbouring rows of a large matrix are many short streams, each of which the prefetcher must
 * find anew. Rows from distant parts of the tile each go on where the last block's ended. */
static bool gains_from_spacing(Candidate *candidate, const Op *mma, const Contraction *plan) {
    enum { LEAST_TERMS = 128 }; /* for which it costs little to write the sums one by one */
    const Span *span =
        plan->column_axis == NO_AXIS ? NULL : outputs(mma)->axes[plan->column_axis].span;
    if (!span || plan->columns.unrolled || plan->columns.size == 1 ||
        candidate->plan->spans[span->id].count <= MOST_CACHED_ROWS ||
        terms_of(candidate, mma) < LEAST_TERMS ||
        limit_of(candidate, outputs(mma), plan->column_axis) <= plan->columns.size)
        return false;
    for (int side = 0; side < 2; side++)
        if (!plan->packs[side] && (is_read_once(candidate, mma, plan, side) ||
                                   (passes_matrix(candidate, mma, plan) &&
                                    varies(candidate, mma, side, plan->column_axis))))
            return true;
    return false;
}

/* For the factor that every block of rows reads again. */
static void plan_column_factor(const Candidate *candidate, const Op *mma, Contraction *plan,
                               int side) {
    Operand read = operand_in(candidate, mma, plan, side);
    if (!plan->packs[side] && reads_panels(candidate, plan, &read))
        plan->in_panels = read.source->op;
    if (plan->form == FORM_OUTER && !plan->unit && plan->rolled && read.along != NO_AXIS &&
        !plan->fetch.load)
        plan->fetch = plan_fetch(candidate, mma, plan, side);
}

Contraction *shape_contraction(Candidate *candidate, const Op *mma) {
    const Shape *shape = outputs(mma);
    Orientation choice = candidate->orientations[mma->id];
    if (choice.form == FORM_AMX) {
        Contraction *amx = choice.lean ? NULL : shape_amx(candidate, mma, choice.axis);
        if (amx)
            return amx;
        choice.form = FORM_OUTER;
    }
    Contraction plan = {.form = choice.form, .column_axis = choice.axis, .rows.size = 1};
    int64_t along = choice.form == FORM_DOT
                        ? limit_of(candidate, &operand(mma, 0)->shape, k_axis(mma))
                        : limit_of(candidate, shape, choice.axis);
    plan.lanes = lanes_along(candidate->program, along);
    if (plan.lanes == 1 && choice.form == FORM_DOT) {
        plan.form = FORM_OUTER;
        plan.lanes = lanes_along(candidate->program, limit_of(candidate, shape, choice.axis));
    }
    plan.terms = plan.form == FORM_DOT ? plan.lanes : 1;
    ElementType type = result_of(mma)->type;
    plan.halved = is_integer(type) && element_bytes(type) == 8 && plan.lanes > 1 &&
                  !cpu_of(candidate)->wide_multiply;

    Shaper shaper = {.candidate = candidate, .mma = mma, .cycles = INFINITY};
    for (int axis = shape->rank - 1; axis >= NO_AXIS; axis--) {
        plan.row_axis = axis;
        if (axis == NO_AXIS ? !shaper.best.group
                            : axis != choice.axis && limit_of(candidate, shape, axis) > 1)
            try_packing(&shaper, plan, choice.lean);
    }
    Contraction *best = duplicate(candidate->plan->context, &shaper.best, 1, sizeof shaper.best);
    decide_rolling(candidate, mma, best, choice.lean);
    best->written_taps = taps_to_write_out(candidate, mma, best);
    best->spaced = gains_from_spacing(candidate, mma, best);
    best->prefetches = candidate->plan->target->device == DEVICE_CPU && best->rolled &&
                       limit_of(candidate, shape, best->row_axis) > MOST_CACHED_ROWS;
    for (int side = 0; side < 2; side++) {
        if (is_streamed(candidate, mma, best, side)) {
            best->streams[side] = cpu_of(candidate)->wants_prefetch;
            read_memory_by_lines(candidate, mma, best, side);
        }
        plan_column_factor(candidate, mma, best, side);
        demand_operand(candidate, mma, best, side);
    }
    return best;
}
