#include "plan/gpu/mapping.h"

#include "plan/grid/grid.h"

#include "plan/group/group.h"
#include "plan/packed/packed.h"
#include "prep/rewrite.h"
#include "target/gpu.h"

static bool has_f64(const Values *values) {
    for (int i = 0; i < values->count; i++)
        if (values->items[i]->type == TYPE_F64)
            return true;
    return false;
}

static void refuse_what_is_lacking(const Plan *plan, const Op *loop) {
    const Gpu *gpu = plan->target->gpu;
    const char *name = gpu->device == DEVICE_METAL ? "Metal" : "this OpenCL device";
    if (plan->options->precise && !gpu->exact)
        fail(plan->context, FAULT_TARGET, loop->position, "use the default math, or another target",
             "%s cannot promise precise math: it may flush subnormals or round division otherwise",
             name);
    EACH_OP(op, loop->regions[0]) {
        if (!gpu->f64 && (has_f64(&op->results) || has_f64(&op->operands)) &&
            op->code != OP_CONSTANT)
            fail(plan->context, FAULT_TARGET, op->position,
                 "use f32; plain floats compute as f64 among themselves, so convert one with "
                 "f32(...)",
                 "%s has no f64", name);
        if (!gpu->wide_atomics && op->code == OP_ATOMIC && element_bytes(op->tensor->type) == 8)
            fail(plan->context, FAULT_TARGET, op->position, "use a tensor of a 32-bit type",
                 "%s has no atomics on %s", name, element_name(op->tensor->type));
    }
}

static bool has_tiles(const Op *loop) {
    EACH_OP(op, loop->regions[0])
        if (has_tile(&op->results))
            return true;
    return false;
}

static Mapping choose_mapping(const Plan *plan, const Op *loop, GridPlan *grid,
                              const char **reason) {
    if (loop->binding != BIND_NONE) {
        *reason = "it has an explicit bind";
        return loop->binding == BIND_THREAD ? MAPPING_THREAD : MAPPING_GROUP;
    }
    if (plan->options->reference_grid) {
        *reason = "element-grid is reference, which gives one program to a thread";
        return MAPPING_THREAD;
    }
    if (!has_tiles(loop)) {
        *reason = "its programs hold only scalars";
        return MAPPING_THREAD;
    }
    *reason = grid_obstacle(plan, loop, grid);
    if (!*reason && transposes_slowly(plan, loop, grid))
        *reason = "it transposes rows that are not aligned, which shared memory does faster";
    if (*reason)
        return MAPPING_GROUP;
    *reason = "its elements are independent, and its inputs can be forwarded";
    return MAPPING_ELEMENT_GRID;
}

/* The tensor's axis that a load walks with the span, or -1. */
static int axis_walked(const Plan *plan, const Op *load, const Span *span) {
    for (int axis = 0; span_axes(accessed_shape(load), span) && axis < load->tensor->rank; axis++) {
        int64_t slope;
        if (slope_along(plan->analysis, index_operand(load, axis), 0, &slope) && slope == 1)
            return axis;
    }
    return -1;
}

enum { BOUND_DEPTH = 3, SHORT_WINDOW = 32 };

/* The load that a bound comes from, if it is only converted, or cut as a slice's are; or NULL. */
static const Op *load_behind(const Value *bound, int depth) {
    const Op *op = bound->op;
    if (!op || op->code == OP_LOAD)
        return op;
    bool passes = op->code == OP_CONVERT || op->code == OP_MINIMUM || op->code == OP_MAXIMUM ||
                  op->code == OP_SELECT;
    const Op *load = NULL;
    for (int i = 0; passes && depth && !load && i < op->operands.count; i++)
        load = load_behind(operand(op, i), depth - 1);
    return load;
}

/* A program whose only tiles are those of `for e in tiles(Start[i], Start[i + 1])` takes one
 * segment of the tensors that e indexes. Returns their mean length, or NULL for any other program.
 */
static const Formula *mean_segment(const Plan *plan, const Op *loop) {
    const Region *body = loop->regions[0];
    Estimator estimator = plan_estimator(plan);
    const Formula *mean = NULL;
    for (const Op *op = body->first; op; op = walk_next(body, op)) {
        if (!has_tile(&op->results))
            continue;
        const Shape *shape = &result_of(op)->shape;
        const Span *span = shape->rank == 1 ? shape->axes[0].span : NULL;
        if (!span || span->loop == loop || plan->spans[span->id].size)
            return NULL;
        const Op *start = load_behind(operand(span->loop, 0), BOUND_DEPTH);
        const Op *stop = load_behind(operand(span->loop, 1), BOUND_DEPTH);
        if (!start || !stop || start->tensor != stop->tensor || start->tensor->rank != 1)
            return NULL;
        int axis = op->code == OP_LOAD && !mean ? axis_walked(plan, op, span) : -1;
        if (axis >= 0)
            mean = formula_of(plan->context, FORMULA_DIVIDE,
                              extent_formula(&estimator, op->tensor, axis),
                              formula_with(plan->context, FORMULA_MAXIMUM,
                                           extent_formula(&estimator, start->tensor, 0), 1));
    }
    return mean;
}

/* The same for a program whose only tiles are those of a window that varies from program to
 * program, as in `X[y * H // 3 : (y + 1) * H // 3]`: its elements. */
static const Formula *mean_window(const Plan *plan, const Op *loop) {
    const Region *body = loop->regions[0];
    Estimator estimator = plan_estimator(plan);
    const Formula *largest = NULL;
    bool varies = false;
    EACH_OP(op, body) {
        if (op->code == OP_SCAN || is_sort(op) || is_matrix_product(op))
            return NULL;
        const Shape *shape = op->results.count ? &result_of(op)->shape : &(Shape){0};
        const Formula *elements = formula_number(plan->context, 1);
        double expected = 1;
        for (int a = 0; a < shape->rank; a++) {
            const Span *span = shape->axes[a].span;
            if (!span || span->loop == loop || plan->spans[span->id].size)
                return NULL;
            expected *= (double)plan->spans[span->id].count;
            varies |= defined_within(operand(span->loop, 1), body);
            elements = formula_of(plan->context, FORMULA_MULTIPLY, elements,
                                  count_formula(&estimator, span->loop, 0));
        }
        /* Each plan takes its time to compile, so a large window gets only a group's. */
        if (expected > (shape->rank > 1 ? SHORT_WINDOW * SHORT_WINDOW : SHORT_WINDOW))
            return NULL;
        if (op->code == OP_LOAD && shape->rank)
            largest =
                largest ? formula_of(plan->context, FORMULA_MAXIMUM, largest, elements) : elements;
    }
    return varies ? largest : NULL;
}

static Alternative plan_thread_for_each(const Plan *plan, const LoopPlan *loop) {
    Plan *own = fork_plan(plan);
    LoopPlan *rival = MAKE(plan->context, LoopPlan, loop->loop, MAPPING_THREAD,
                           .reason = "its programs are many and short");
    plan_thread(own, rival);
    return (Alternative){"a thread for each segment", .plan = own, .loop = rival};
}

static Alternative plan_warp_for_each(const Plan *plan, const LoopPlan *loop) {
    enum { WARP_TILE = 128 };
    Plan *own = fork_plan(plan);
    PlanOptions *options = duplicate(plan->context, plan->options, 1, sizeof *options);
    options->warps = 1;
    own->options = options;
    EACH_OP(op, loop->loop->regions[0]) {
        const Span *span = op->counters.count ? op->counters.items[0].span : NULL;
        if (span && !own->spans[span->id].size && mean_segment(plan, loop->loop)) {
            own->spans[span->id].size = WARP_TILE;
            own->spans[span->id].reason = "it gives each lane of a warp a few elements";
        }
    }
    LoopPlan *rival =
        MAKE(plan->context, LoopPlan, loop->loop, MAPPING_GROUP, .reason = loop->reason);
    plan_group(own, rival);
    return (Alternative){"a warp for each segment", .plan = own, .loop = rival};
}

/* Whether the mean segment is longer than `most`, or than so many times the rounds of programs. */
static const Formula *is_longer(const Plan *plan, const Op *loop, const Formula *mean,
                                double per_round, double most) {
    Context *context = plan->context;
    Estimator estimator = plan_estimator(plan);
    const Formula *limit = formula_with(context, FORMULA_DIVIDE, trips_formula(&estimator, loop, 1),
                                        plan->target->gpu->multiprocessors / per_round);
    return formula_of(context, FORMULA_LESS, formula_with(context, FORMULA_MINIMUM, limit, most),
                      formula_named(context, mean, "segment"));
}

/* Starting a group takes longer than a warp or a thread needs for a short segment. But these wait
 * for each of their loads, so there must be programs enough to make up for that. */
static void plan_segments(Plan *plan, LoopPlan *loop, const Formula *mean) {
    enum {
        WARP_SEGMENT = 1024,
        THREAD_SEGMENT = 32,
        THREAD_SEGMENT_BESIDE_WARPS = 20,
        WARP_ELEMENTS_IN_A_WAIT = 32
    };
    Context *context = plan->context;
    const Op *op = loop->loop;
    bool warps = plan->target->gpu->warp_size && plan->options->warps == OPTION_AUTO;
    Alternative thread = plan_thread_for_each(plan, loop);
    Alternative warp = warps ? plan_warp_for_each(plan, loop) : (Alternative){0};
    plan_group(plan, loop);
    warp.guard =
        is_longer(plan, op, mean, 0.25, warps ? THREAD_SEGMENT_BESIDE_WARPS : THREAD_SEGMENT);
    const Formula *too_long_for_a_warp = formula_both(
        context, warp.guard, is_longer(plan, op, mean, WARP_ELEMENTS_IN_A_WAIT, WARP_SEGMENT));
    Choice *choice = loop->choice =
        MAKE(context, Choice, op->position.line, .kept = EVERY_ALTERNATIVE);
    PUSH(context, choice->alternatives,
         ((Alternative){"a group for each segment", warps ? too_long_for_a_warp : warp.guard,
                        .plan = plan, .loop = loop}));
    if (warps)
        PUSH(context, choice->alternatives, warp);
    PUSH(context, choice->alternatives, thread);
}

void plan_gpu_loop(Plan *plan, LoopPlan *loop) {
    refuse_what_is_lacking(plan, loop->loop);
    const char *obstacle;
    if (plan_packed(plan, loop, &obstacle))
        return;
    GridPlan *grid = NEW(plan->context, GridPlan);
    loop->mapping = choose_mapping(plan, loop->loop, grid, &loop->reason);
    if (loop->mapping == MAPPING_ELEMENT_GRID) {
        plan_grid(plan, loop, grid);
    } else if (loop->mapping == MAPPING_GROUP) {
        const Formula *mean =
            loop->loop->binding == BIND_NONE ? mean_segment(plan, loop->loop) : NULL;
        mean = mean || loop->loop->binding != BIND_NONE ? mean : mean_window(plan, loop->loop);
        if (mean)
            plan_segments(plan, loop, mean);
        else
            plan_group(plan, loop);
    } else {
        plan_thread(plan, loop);
    }
    if (obstacle)
        note_decision(plan, loop,
                      (Decision){loop->loop->position.line, "the packed mapping", obstacle,
                                 .rejected = true});
}
