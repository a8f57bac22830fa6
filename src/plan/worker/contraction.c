/* The plan of one mma: its block of accumulators, what is packed, and whether K is a loop. */
#include "plan/worker/factors.h"

#include "base/integer.h"
#include "base/text.h"

#include <inttypes.h>
#include <math.h>

enum {
    MOST_ROWS = 8, /* each takes a general register for its address */
    MOST_VECTORS = 8,
    BUSY_ACCUMULATORS = 8,
    SPARE_REGISTERS = 1,
    SHORT_UNROLLING = 128, /* multiply-adds; longer code gains nothing over a loop */
    FEW_REGISTERS = 16,
    FEW_STEPS = 8,
    CROWDED_UNROLLING = 32,
    UNROLLED_BLOCKS = 4, /* of that length, in a row */
    BRANCHING_LOAD = 16, /* how much longer the code is if loads branch for each lane */
};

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

static bool may_pack(const Candidate *candidate, const Operand *read) {
    const Value *source = read->source;
    return source->op && can_be_lazy(source->op) && !candidate->wanted[source->id];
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
           (plan->form == FORM_DOT && factor_varies(candidate, mma, side, plan->column_axis) &&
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
        pads &= plan->packs[side] || !factor_varies(candidate, mma, side, plan->column_axis);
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
        REQUIRE(context, read.k != NO_AXIS);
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
    if (!span || mma->triangle || plan->columns.unrolled || plan->columns.size == 1 ||
        candidate->plan->spans[span->id].count <= MOST_CACHED_ROWS ||
        terms_of(candidate, mma) < LEAST_TERMS ||
        limit_of(candidate, outputs(mma), plan->column_axis) <= plan->columns.size)
        return false;
    for (int side = 0; side < 2; side++)
        if (!plan->packs[side] && (is_read_once(candidate, mma, plan, side) ||
                                   (passes_matrix(candidate, mma, plan) &&
                                    factor_varies(candidate, mma, side, plan->column_axis))))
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
