/* How the elements of a grid are dealt to threads, so that a warp's accesses are side by side and
 * each thread has several in flight. */
#include "base/integer.h"
#include "base/text.h"
#include "plan/access.h"
#include "plan/grid/planner.h"
#include "target/gpu.h"

enum {
    GRID_THREADS = 128,
    INTERLEAVED_LANES = 4,
    INTERLEAVED_THREADS = 32,
    TRANSPOSING_THREADS = 16, /* of a warp along the stores, and the rest along the loads */
    SHORT_ROW = 16,
    LONG_ROW = 256,
    FEW_LOADS = 4,
    SHARED_LOADS = 2,
    SHARING_LANES = 8,
    MOST_ROUNDS = 16,
    MOST_UNROLLED = 1024, /* operations, of which an access or a math function counts as several */
    COSTLY_OP = 6,
    FEW_ELEMENTS = 1024, /* for each multiprocessor */
    LONG_LOOP = 16,
    /* Where loads and stores run along different axes, programs are squares of this side, so that
     * the first cache level does the transposing. */
    SQUARE_SIDE = 32,
    OTHER_SPAN_SIZE = 64, /* for a span that no store goes over */
};

/* What the loads and stores do along the grid's axes. */
typedef struct {
    int lane_axis;  /* the first store's contiguous axis, or the last one; -1 without axes */
    int other_axis; /* another axis along which some load is contiguous, or -1 */
    int widest;     /* bytes, among the elements that are contiguous along the lane axis */
    int loads;
    int narrow_loads;  /* those that move along the lane axis, in a tensor that is not aligned */
    int strided_loads; /* those that move along the lane axis alone, and skip elements */
    const Op *store;   /* the first */
} Traffic;

/* The axis of the grid along which an access is contiguous, or -1. */
static int grid_axis(const Plan *plan, const GridPlan *grid, const Op *access) {
    for (int axis = accessed_shape(access)->rank - 1; axis >= 0; axis--) {
        AccessClass moves = access_class(plan, access, axis);
        if (is_unit_axis(accessed_shape(access)->axes[axis]) ||
            (moves != ACCESS_CONTIGUOUS && moves != ACCESS_REVERSED))
            continue;
        if (access->code == OP_STORE)
            return axis;
        const Reading *reading = &grid->readings[result_of(access)->id];
        return reading->read && reading->axes[axis] >= 0 ? reading->axes[axis] : -1;
    }
    return -1;
}

/* Whether an access moves along two axes or more, and so is no row or column that is broadcast. */
static bool is_transposed(const Plan *plan, const Op *access) {
    uint32_t axes = 0;
    for (int i = first_index(access); i < access->operands.count; i++)
        axes |= varying_axes(plan->analysis, operand(access, i));
    return (axes & (axes - 1)) != 0;
}

static bool moves_along(const Plan *plan, const GridPlan *grid, const Op *load, int along) {
    const Reading *reading = &grid->readings[result_of(load)->id];
    for (int axis = 0; reading->read && axis < result_of(load)->shape.rank; axis++)
        if (reading->axes[axis] == along && access_class(plan, load, axis) != ACCESS_BROADCAST)
            return true;
    return false;
}

/* How many loads that skip elements a thread makes of this one, if no other axis of the grid moves
 * it: one for each element of the tile's own axes. */
static int count_strided(const Plan *plan, const GridPlan *grid, const Op *load, int along) {
    const Reading *reading = &grid->readings[result_of(load)->id];
    const Shape *shape = &result_of(load)->shape;
    int64_t count = reading->read && moves_along(plan, grid, load, along);
    for (int axis = 0; count && axis < shape->rank; axis++)
        count *= reading->axes[axis] == ANYWHERE ? smaller(shape->axes[axis].length, FEW_LOADS)
                 : reading->axes[axis] == along  ? access_class(plan, load, axis) >= ACCESS_STRIDED
                                                 : reading->axes[axis] == AT_ZERO;
    return (int)smaller(count, FEW_LOADS);
}

static Traffic survey(const Plan *plan, const Region *body, const GridPlan *grid) {
    Traffic traffic = {.other_axis = -1, .store = body->first};
    while (traffic.store->code != OP_STORE)
        traffic.store = walk_next(body, traffic.store);
    traffic.widest = element_bytes(traffic.store->tensor->type);
    traffic.lane_axis = grid_axis(plan, grid, traffic.store);
    if (traffic.lane_axis < 0)
        traffic.lane_axis = grid->shape.rank - 1;
    EACH_OP(op, body) {
        int axis = op->code == OP_LOAD || op->code == OP_STORE ? grid_axis(plan, grid, op) : -1;
        /* Indexes come as two vectors, or a thread would have too few gathers in flight. */
        bool indexes = op->code == OP_LOAD && op->tensor->type == TYPE_I64;
        if (axis >= 0 && axis == traffic.lane_axis)
            traffic.widest =
                (int)larger(traffic.widest, element_bytes(op->tensor->type) >> indexes);
        else if (axis >= 0 && is_transposed(plan, op))
            traffic.other_axis = axis;
        traffic.loads += op->code == OP_LOAD && !is_scalar(result_of(op));
        traffic.strided_loads +=
            op->code == OP_LOAD ? count_strided(plan, grid, op, traffic.lane_axis) : 0;
        traffic.narrow_loads += op->code == OP_LOAD && !has_aligned_rows(plan, op->tensor) &&
                                moves_along(plan, grid, op, traffic.lane_axis);
    }
    return traffic;
}

static bool stores_vectors(const Plan *plan, const Traffic *traffic, int lanes) {
    return has_aligned_rows(plan, traffic->store->tensor) &&
           access_class(plan, traffic->store, traffic->lane_axis) == ACCESS_CONTIGUOUS &&
           starts_vectors(plan, traffic->store, traffic->lane_axis, lanes);
}

static int64_t expected_length(const Plan *plan, Axis axis) {
    if (!axis.span)
        return axis.length;
    const SpanPlan *span = &plan->spans[axis.span->id];
    return span->size ? smaller(span->size, span->count) : span->count;
}

/* The lanes of a 16-byte store, or 1. */
static int vector_lanes(const Plan *plan, const GridPlan *grid, const Traffic *traffic) {
    if (traffic->lane_axis < 0)
        return 1;
    int64_t length = expected_length(plan, grid->shape.axes[traffic->lane_axis]);
    int lanes = (int)smaller(GPU_VECTOR_BYTES / traffic->widest, MOST_LANES);
    while (lanes > 1 && lanes > length)
        lanes /= 2;
    /* Each of those loads would take a warp over all the cache lines of its vectors. */
    bool pays = traffic->narrow_loads < FEW_LOADS;
    return lanes > 1 && pays && stores_vectors(plan, traffic, lanes) ? lanes : 1;
}

/* The last axis but the stores' own that has room for a thread's lanes, or -1. */
static int outer_axis(const Plan *plan, const GridPlan *grid, const Traffic *traffic) {
    for (int axis = grid->shape.rank - 1; axis >= 0; axis--)
        if (axis != traffic->lane_axis &&
            expected_length(plan, grid->shape.axes[axis]) >= INTERLEAVED_LANES)
            return axis;
    return -1;
}

static void set_lanes(GridPlan *grid, int axis, int lanes, int step) {
    grid->lane_axis = axis;
    grid->lanes = lanes;
    grid->lane_step = step;
}

static const char *choose_transposing_lanes(const Plan *plan, GridPlan *grid,
                                            const Traffic *traffic) {
    const Axis *axes = grid->shape.axes;
    if (expected_length(plan, axes[traffic->lane_axis]) <= SHORT_ROW) {
        if (expected_length(plan, axes[traffic->other_axis]) > SHORT_ROW)
            set_lanes(grid, traffic->other_axis, INTERLEAVED_LANES, TRANSPOSING_THREADS);
    } else if (expected_length(plan, axes[traffic->other_axis]) <= SHORT_ROW &&
               expected_length(plan, axes[traffic->lane_axis]) > LONG_ROW) {
        set_lanes(grid, traffic->lane_axis, INTERLEAVED_LANES, INTERLEAVED_THREADS);
    } else {
        set_lanes(grid, traffic->lane_axis, INTERLEAVED_LANES, TRANSPOSING_THREADS);
    }
    return "loads and stores run along different axes, so a warp takes some neighbours on each";
}

static const char *choose_lanes(const Plan *plan, const Op *loop, GridPlan *grid,
                                const Traffic *traffic) {
    set_lanes(grid, traffic->lane_axis, vector_lanes(plan, grid, traffic), 1);
    if (traffic->lane_axis < 0)
        return "each program stores one element";
    int outer = outer_axis(plan, grid, traffic);
    if (traffic->strided_loads >= SHARED_LOADS && outer >= 0 && traffic->other_axis < 0 &&
        expected_length(plan, grid->shape.axes[traffic->lane_axis]) > SHORT_ROW) {
        set_lanes(grid, outer, SHARING_LANES, 1);
        return "the rows share loads that skip elements, so a thread takes several";
    }
    if (grid->lanes > 1)
        return "the output is contiguous and aligned, so they move as one vector";
    if (traffic->other_axis >= 0)
        return choose_transposing_lanes(plan, grid, traffic);
    int64_t length = expected_length(plan, grid->shape.axes[traffic->lane_axis]);
    if (length > LONG_ROW || (outer < 0 && length >= INTERLEAVED_LANES * INTERLEAVED_THREADS)) {
        set_lanes(grid, traffic->lane_axis, INTERLEAVED_LANES, INTERLEAVED_THREADS);
        return "the output is not known to be contiguous and aligned, so neighbouring threads take "
               "neighbouring elements";
    }
    if (length <= SHORT_ROW && order_as_stored(plan, loop, grid, traffic->store)) {
        grid->batch = traffic->loads <= FEW_LOADS ? INTERLEAVED_LANES : 2;
        return "the rows are short, so neighbouring threads go on from one into the next";
    }
    if (outer < 0)
        return "the output is not known to be aligned, and a tile's rows are short";
    set_lanes(grid, outer, INTERLEAVED_LANES, 1);
    return "the rows are short and not known to be aligned, so a thread takes several";
}

static void size_span(Plan *plan, const Span *span, int64_t size, const char *reason) {
    SpanPlan *chosen = span ? &plan->spans[span->id] : NULL;
    if (chosen && !chosen->size) {
        chosen->size = size;
        chosen->reason = reason;
    }
}

/* What a side has beyond its loop would be idle threads. */
static void size_side(Plan *plan, const Span *span, const char *reason) {
    if (span)
        size_span(plan, span, larger(1, smaller(SQUARE_SIDE, plan->spans[span->id].most)), reason);
}

/* The axis of the grid that takes an access from one of its tensor's rows to the next, or -1. */
static int next_row_axis(const Plan *plan, const GridPlan *grid, const Op *access) {
    int rank = access->tensor->rank;
    uint32_t axes = rank > 2 ? varying_axes(plan->analysis, index_operand(access, rank - 2)) : 0;
    if (!axes || access->code == OP_STORE)
        return __builtin_ffs((int)axes) - 1;
    const Reading *reading = &grid->readings[result_of(access)->id];
    return reading->read ? (int)larger(reading->axes[__builtin_ctz(axes)], -1) : -1;
}

/* Pixels of a few bytes are transposed as single elements are. */
static void size_for_pixels(Plan *plan, const Op *loop, const GridPlan *grid,
                            const Traffic *traffic) {
    const Axis *axes = grid->shape.axes;
    int stored = next_row_axis(plan, grid, traffic->store);
    if (stored < 0 || grid->digits.count || traffic->other_axis >= 0 || traffic->lane_axis < 0 ||
        expected_length(plan, axes[traffic->lane_axis]) * traffic->widest >= GPU_VECTOR_BYTES)
        return;
    EACH_OP(op, loop->regions[0]) {
        int loaded = op->code == OP_LOAD ? next_row_axis(plan, grid, op) : -1;
        if (loaded < 0 || loaded == stored || loaded == traffic->lane_axis)
            continue;
        const char *reason =
            "short rows follow one another along two axes, so a program is a square";
        size_span(plan, axes[stored].span, SQUARE_SIDE / 2, reason);
        size_span(plan, axes[loaded].span, SQUARE_SIDE, reason);
    }
}

static void size_other_spans(Plan *plan, const Op *loop, const GridPlan *grid) {
    for (int i = 0; i < loop->counters.count; i++)
        size_span(plan, loop->counters.items[i].span, grid->digits.count ? 1 : OTHER_SPAN_SIZE,
                  "no store goes over it");
}

static void size_spans(Plan *plan, const Op *loop, const GridPlan *grid, const Traffic *traffic) {
    const Axis *axes = grid->shape.axes;
    if (traffic->other_axis >= 0 && !grid->digits.count) {
        const char *reason = "accesses run along two axes, so a program is a square";
        int64_t side = larger(SQUARE_SIDE, grid->lanes * grid->lane_step);
        size_span(plan, axes[grid->lane_axis].span, side, reason);
        size_side(plan, axes[traffic->lane_axis].span, reason);
        size_side(plan, axes[traffic->other_axis].span, reason);
    }
    size_for_pixels(plan, loop, grid, traffic);
    if (grid->lane_axis >= 0)
        size_span(plan, axes[grid->lane_axis].span, grid->lanes * grid->lane_step,
                  grid->lane_step > 1 ? "one warp's elements" : "one thread's elements");
    for (int axis = 0; axis < grid->shape.rank; axis++)
        size_span(plan, axes[axis].span, 1, "one thread's elements");
    size_other_spans(plan, loop, grid);
    EACH_OP(op, loop->regions[0])
        size_other_spans(plan, op, grid);
}

/* Neighbouring threads run along the `first` axis. */
static void order_digits(const Plan *plan, const Op *loop, GridPlan *grid, int first) {
    Context *context = plan->context;
    const Span *span = first >= 0 ? grid->shape.axes[first].span : NULL;
    int first_counter = span && span->loop == loop ? span->counter : -1;
    bool leads = first_counter >= 0 && plan->spans[span->id].size == 1;
    if (leads)
        PUSH(context, grid->digits, ((GridDigit){true, first_counter}));
    if (first >= 0)
        PUSH(context, grid->digits, ((GridDigit){false, first}));
    for (int axis = grid->shape.rank - 1; axis >= 0; axis--)
        if (axis != first)
            PUSH(context, grid->digits, ((GridDigit){false, axis}));
    if (first_counter >= 0 && !leads)
        PUSH(context, grid->digits, ((GridDigit){true, first_counter}));
    for (int counter = loop->counters.count - 1; counter >= 0; counter--)
        if (counter != first_counter)
            PUSH(context, grid->digits, ((GridDigit){true, counter}));
}

/* A GPU starts only so many groups in a second, so those whose threads do little are larger. */
static int usual_threads(const Op *loop, const GridPlan *grid, const Traffic *traffic) {
    bool brief = true;
    for (const Op *op = loop->regions[0]->first; op; op = walk_next(loop->regions[0], op))
        brief &= !is_sequential_loop(op) && op->code != OP_SORT;
    int elements = grid->lanes * grid->batch;
    if (elements == 1)
        return brief ? 4 * GRID_THREADS : GRID_THREADS / 2;
    bool little = brief && elements * traffic->widest < GPU_VECTOR_BYTES;
    return GRID_THREADS * (little || traffic->other_axis >= 0 ? 2 : 1);
}

/* Whether it counts up to its end, and loads something. */
static bool is_streaming_loop(const Op *op) {
    Bits go_on;
    if (op->code != OP_FOR || op->counters.items[0].span || op->counters.items[0].step != 1 ||
        !is_constant(operand(op->regions[0]->last, 0), &go_on) || !go_on)
        return false;
    EACH_OP(inner, op->regions[0])
        if (inner->code == OP_LOAD)
            return true;
    return false;
}

/* A thread would wait for each iteration's loads, since they may not pass the last one's stores. */
static void plan_rounds(const Plan *plan, const Op *loop, GridPlan *grid) {
    grid->rounds = NEW_ARRAY(plan->context, int, plan->function->op_count);
    EACH_OP(op, loop->regions[0]) {
        if (!is_streaming_loop(op) || !can_put_off_stores(plan, op->regions[0]))
            continue;
        int size = 0, rounds = MOST_ROUNDS;
        bool stores = false;
        EACH_OP(inner, op->regions[0]) {
            size += grid->lanes *
                    (opcode_has(inner->code, PRELUDE) || is_access(inner) ? COSTLY_OP : 1);
            stores |= inner->code == OP_STORE;
        }
        while (rounds * size > MOST_UNROLLED || rounds > expected_count(plan, op, 0, false) / 2)
            rounds /= 2;
        grid->rounds[op->id] = rounds > 1 && (stores || grid->lanes == 1) ? rounds : 0;
    }
}

static void finish_plan(Plan *plan, LoopPlan *loop, GridPlan *grid, const Traffic *traffic,
                        const char *reason) {
    Context *context = plan->context;
    size_spans(plan, loop->loop, grid, traffic);
    if (!grid->digits.count)
        order_digits(plan, loop->loop, grid, traffic->lane_axis);
    grid->threads = group_threads(context, plan->target->gpu, plan->options->warps,
                                  usual_threads(loop->loop, grid, traffic));
    grid->full_body = grid->lanes > 1 && plan->options->full_tile != FULL_TILE_OFF;
    plan_rounds(plan, loop->loop, grid);
    loop->grid = grid;

    int elements = grid->lanes * grid->batch;
    const char *choice = format_string(context, "%d element%s to a thread, in groups of %d threads",
                                       elements, elements == 1 ? "" : "s", grid->threads);
    Decision decision = {.line = traffic->store->position.line, .choice = choice, .reason = reason};
    note_decision(plan, loop, decision);
}

/* `usual` has the guard under which the loop's own plan runs. */
static void choose_between(const Plan *plan, LoopPlan *loop, Alternative usual, Alternative other) {
    usual.plan = plan;
    usual.loop = loop;
    Alternative plans[] = {usual, other};
    loop->choice =
        MAKE(plan->context, Choice, loop->loop->position.line,
             {duplicate(plan->context, plans, 2, sizeof *plans), 2, 2}, .kept = EVERY_ALTERNATIVE);
}

/* Rows that are not aligned may still follow one another, which only the launch knows. */
static void add_flat_plan(const Plan *plan, LoopPlan *loop, GridPlan grid, const Traffic *traffic) {
    Context *context = plan->context;
    Plan *own = fork_plan(plan);
    forget_unseen_sizes(own, loop->loop);
    const Formula *gaps = order_as_stored(own, loop->loop, &grid, traffic->store)
                              ? find_flat_accesses(own, loop->loop, &grid)
                              : NULL;
    if (!gaps)
        return;
    LoopPlan *rival = MAKE(context, LoopPlan, loop->loop, loop->mapping, .reason = loop->reason);
    set_lanes(&grid, traffic->lane_axis, 1, 1);
    finish_plan(own, rival, duplicate(context, &grid, 1, sizeof grid), traffic,
                "the rows follow one another, so vectors run across their ends");
    const Formula *apart = formula_of(context, FORMULA_LESS, formula_number(context, 0), gaps);
    choose_between(plan, loop, (Alternative){"a row at a time", .guard = apart},
                   (Alternative){"all rows as one", .plan = own, .loop = rival});
}

/* A thread runs its loop alone, so few elements are better spread over as many threads. */
static void add_plan_for_few(const Plan *plan, LoopPlan *loop, GridPlan grid,
                             const Traffic *traffic) {
    Context *context = plan->context;
    Plan *own = fork_plan(plan);
    LoopPlan *rival = MAKE(context, LoopPlan, loop->loop, loop->mapping, .reason = loop->reason);
    int lanes = vector_lanes(plan, &grid, traffic);
    set_lanes(&grid, traffic->lane_axis, 1, 1);
    finish_plan(own, rival, duplicate(context, &grid, 1, sizeof grid), traffic,
                "the elements are few, and each has a loop to run");
    Estimator estimator = plan_estimator(own);
    const Formula *elements =
        formula_with(context, FORMULA_MULTIPLY, trips_formula(&estimator, loop->loop, 1),
                     (double)tile_elements(own, &grid.shape));
    double few = FEW_ELEMENTS * plan->target->gpu->multiprocessors * (double)larger(1, lanes / 4);
    const Formula *many = formula_of(context, FORMULA_LESS, formula_number(context, few), elements);
    choose_between(plan, loop, (Alternative){"several elements to a thread", .guard = many},
                   (Alternative){"one element to a thread", .plan = own, .loop = rival});
}

static bool runs_long_loop(const Plan *plan, const Op *loop) {
    EACH_OP(op, loop->regions[0])
        if (is_streaming_loop(op) && expected_count(plan, op, 0, true) > LONG_LOOP)
            return true;
    return false;
}

/* Whether it is short, but a third axis of the tile may make up planes with it. */
static bool is_side_of_planes(const Plan *plan, const GridPlan *grid, Axis axis) {
    int64_t length = expected_length(plan, axis);
    int long_axes = 0;
    for (int a = 0; a < grid->shape.rank; a++)
        long_axes += expected_length(plan, grid->shape.axes[a]) > INTERLEAVED_LANES;
    return length > INTERLEAVED_LANES && length <= SHORT_ROW && long_axes > 2;
}

bool transposes_slowly(const Plan *plan, const Op *loop, const GridPlan *grid) {
    Traffic traffic = survey(plan, loop->regions[0], grid);
    if (traffic.other_axis < 0 || !plan->target->gpu->warp_size)
        return false;
    EACH_OP(op, loop->regions[0])
        if (op->regions[0] || is_sort(op))
            return false;
    Axis along = grid->shape.axes[traffic.lane_axis], across = grid->shape.axes[traffic.other_axis];
    bool long_along = expected_length(plan, along) > SHORT_ROW;
    bool long_across = expected_length(plan, across) > SHORT_ROW;
    if (long_along != long_across)
        return is_side_of_planes(plan, grid, long_along ? across : along);
    return long_along && !same_axis(along, across) && vector_lanes(plan, grid, &traffic) == 1;
}

void plan_grid(Plan *plan, LoopPlan *loop, GridPlan *grid) {
    Traffic traffic = survey(plan, loop->loop->regions[0], grid);
    grid->batch = 1;
    if (traffic.lane_axis >= 0 && runs_long_loop(plan, loop->loop))
        add_plan_for_few(plan, loop, *grid, &traffic);
    else if (traffic.lane_axis >= 0 && traffic.other_axis < 0 &&
             vector_lanes(plan, grid, &traffic) == 1)
        add_flat_plan(plan, loop, *grid, &traffic);
    finish_plan(plan, loop, grid, &traffic, choose_lanes(plan, loop->loop, grid, &traffic));
}
