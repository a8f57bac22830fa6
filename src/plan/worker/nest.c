/* The cost of a loop nest along each axis, and so which one its vectors run along. */
#include "plan/worker/candidate.h"

#include "base/integer.h"
#include "schedule/interleaving.h"

#include <math.h>

#define CYCLES_PER_INSTRUCTION 0.4
#define ROW_CYCLES 3.0       /* starting and ending an inner loop */
#define NEST_CYCLES 6.0      /* and a whole nest */
#define LATENCY 3.0          /* of an addition */
#define GATHERED_LANE 3.0    /* instructions' worth for each lane of a gather or a scatter */
#define EVICTED_LANE 6.0     /* and more, if it misses the first cache */
#define SHUFFLED_VECTOR 3.0  /* and for a vector that is read by a pattern (lower/patterns.h) */
#define UNFETCHED_CYCLES 1.5 /* for each vector that the prefetcher has not brought in */
#define ATOMIC_CYCLES 20.0
enum { LONG_CHAIN = 16, FEW_VECTORS = 4, MANY_VECTORS = 16 };

int64_t limit_of(const Candidate *candidate, const Shape *shape, int axis) {
    return axis == NO_AXIS ? 1 : axis_limit(candidate->plan, shape->axes[axis]);
}

double typical_length(const Candidate *candidate, const Shape *shape, int axis) {
    if (axis == NO_AXIS || !shape->axes[axis].span)
        return (double)limit_of(candidate, shape, axis);
    const SpanPlan *span = &candidate->plan->spans[shape->axes[axis].span->id];
    /* The true count is seldom the expected one, so rounding to whole tiles would be noise. */
    return (double)smaller(span->count, span->size);
}

static double vectors_of(const Candidate *candidate, const Shape *shape, int axis) {
    return ceil(typical_length(candidate, shape, axis) /
                lanes_along(candidate->program, limit_of(candidate, shape, axis)));
}

double elements_of(const Candidate *candidate, const Shape *shape) {
    double elements = 1;
    for (int a = 0; a < shape->rank; a++)
        elements *= typical_length(candidate, shape, a);
    return elements;
}

static double rows_of(const Candidate *candidate, const Shape *shape, int axis) {
    double length = typical_length(candidate, shape, axis);
    return length > 0 ? elements_of(candidate, shape) / length : 0;
}

/* How often a side of a branch runs. Under `if mask.any():` a matrix is taken for a triangle, as
 * in causal attention, so smaller tiles skip more of it. */
static double share_taken(const Candidate *candidate, const Region *side) {
    const Value *test = operand(side->owner, 0);
    bool negated = defined_by(test, OP_NOT);
    const Op *any = (negated ? operand(test->op, 0) : test)->op;
    if (!any || any->code != OP_REDUCE || any->combiner != OP_OR ||
        side != side->owner->regions[negated] || candidate->plan->target->device != DEVICE_CPU)
        return 1;
    const Shape *shape = &operand(any, 0)->shape;
    if (shape->rank != 2 || !shape->axes[0].span || !shape->axes[1].span)
        return 1;
    double diagonal = 0;
    for (int a = 0; a < 2; a++)
        diagonal = fmax(diagonal, typical_length(candidate, shape, a) /
                                      (double)larger(count_along(candidate, shape->axes[a]), 1));
    return (1 + diagonal) / 2;
}

double executions(const Candidate *candidate, const Op *op) {
    enum { WHILE_TRIPS = 8 };
    double count = 1;
    for (const Region *region = op->parent;; region = region->owner->parent) {
        const Op *outer = region->owner;
        for (int i = 0; i < outer->counters.count; i++) {
            const Span *span = outer->counters.items[i].span;
            const SpanPlan *spans = candidate->plan->spans;
            count *= span ? fmax(1, (double)spans[span->id].count / (double)spans[span->id].size)
                          : expected_trips(candidate->plan, outer, i);
        }
        if (outer->code == OP_IF)
            count *= share_taken(candidate, region);
        if (outer->code == OP_WHILE)
            count *= WHILE_TRIPS;
        if (outer->code == OP_PARALLEL)
            return count;
    }
}

int default_inner_axis(const Candidate *candidate, const Shape *shape) {
    int axis = shape->rank - 1;
    while (axis >= 0 && limit_of(candidate, shape, axis) <= 1)
        axis--;
    return axis;
}

bool is_box(const Shape *shape) {
    int spans = 0;
    for (int a = 0; a < shape->rank; a++)
        spans += shape->axes[a].span != NULL;
    return spans > 2;
}

static double gather_work(const Candidate *candidate, const Shape *shape, int axis) {
    return GATHERED_LANE * lanes_along(candidate->program, limit_of(candidate, shape, axis));
}

static void add_work(Candidate *candidate, const Value *value, int axis, Work *work);

static bool steps_evenly(const Plan *plan, const Op *access) {
    int64_t slope;
    for (int i = first_index(access); i < access->operands.count; i++)
        for (int axis = 0; axis < accessed_shape(access)->rank; axis++)
            if (!slope_along(plan->analysis, operand(access, i), axis, &slope))
                return false;
    return true;
}

static bool fits_second_cache(const Plan *plan, const Op *access) {
    return tile_elements(plan, accessed_shape(access)) <=
           plan->target->cpu.level2_bytes / 2 / element_bytes(access->tensor->type);
}

/* Going down a long column takes a cache line for each element, which is gone by the next column.
 */
static bool evicts_its_lines(const Candidate *candidate, const Op *access, int axis) {
    const Plan *plan = candidate->plan;
    return plan->target->device == DEVICE_CPU &&
           2 * typical_length(candidate, accessed_shape(access), axis) * CPU_LINE_BYTES >
               (double)plan->target->cpu.level1_bytes &&
           !fits_second_cache(plan, access) && contiguous_axis(plan, access) != NO_AXIS &&
           steps_evenly(plan, access);
}

static void turn_if_crosswise(Candidate *candidate, const Op *load, int axis) {
    enum { SHORTEST_SIDE = 8 };
    const Plan *plan = candidate->plan;
    const Value *tile = result_of(load);
    const Reads *reads = &candidate->program->tiles[tile->id].reads;
    if (candidate->demands[tile->id] ||
        candidate->program->tiles[tile->id].storage != TILE_FORWARDED ||
        limit_of(candidate, &tile->shape, axis) < SHORTEST_SIDE ||
        limit_of(candidate, &tile->shape, contiguous_axis(plan, load)) < SHORTEST_SIDE ||
        !fits_second_cache(plan, load) ||
        plan->options->workspace_limit < plan->target->cpu.level3_bytes ||
        !steps_evenly(plan, load))
        return;
    for (int r = 0; r < reads->count; r++)
        if (reads->items[r].root->code == OP_MMA)
            return;
    candidate->demands[tile->id] = "it lies crosswise to what it is computed with";
    candidate->wanted[tile->id] = MAKE(plan->context, Layout, .type = tile->type, .inner = axis);
    candidate->turned++;
}

static void add_access(Candidate *candidate, const Op *access, int axis, Work *work) {
    const Plan *plan = candidate->plan;
    int64_t step = 0;
    AccessClass moves = access_class(plan, access, axis);
    bool shuffled = moves == ACCESS_STRIDED && plan->target->cpu.least_masked_bytes &&
                    memory_step(plan, access, axis, &step) && step <= 4 &&
                    step >= (access->code == OP_LOAD ? -4 : 0);
    int unit = unit_axis(plan, access->tensor);
    bool tested = moves == ACCESS_GATHERED && access->code == OP_LOAD &&
                  is_mostly_consecutive(plan, access) &&
                  (varying_axes(plan->analysis, operand(access, unit)) >> axis & 1);
    if (candidate->turning && moves == ACCESS_GATHERED && access->code == OP_LOAD)
        turn_if_crosswise(candidate, access, axis);
    work->touches_tensor = true;
    work->streams |= moves == ACCESS_CONTIGUOUS && steps_evenly(plan, access);
    work->shuffles |= shuffled;
    work->gathers |= moves == ACCESS_GATHERED && !tested;
    work->instructions += tested                              ? 8
                          : moves <= ACCESS_CONTIGUOUS        ? 1
                          : moves == ACCESS_REVERSED          ? 2
                          : stores_pixels(plan, access, axis) ? SHUFFLED_VECTOR
                          : shuffled                          ? 3 * fabs((double)step)
                                     : gather_work(candidate, accessed_shape(access), axis);
    /* No instruction takes these lanes together, so their indexes are taken apart too. */
    if (moves == ACCESS_GATHERED && !tested &&
        (access->code == OP_ATOMIC || element_bytes(access->tensor->type) < 4) &&
        !steps_evenly(plan, access))
        work->instructions += gather_work(candidate, accessed_shape(access), axis);
    if (moves == ACCESS_GATHERED && evicts_its_lines(candidate, access, axis)) {
        work->instructions += EVICTED_LANE * candidate->program->lanes;
        work->evicts = true;
    }
    for (int a = 0; a < access->tensor->rank; a++) {
        const Value *index = index_operand(access, a);
        add_work(candidate, index, axis, work);
        if (index_in_bounds(plan->analysis, access, a))
            continue;
        work->instructions += axis == NO_AXIS ? 2 : is_scalar(index) ? 0.1 : shuffled ? 4 : 1;
        work->checks |= axis != NO_AXIS && slope_along(plan->analysis, index, axis, &step);
        work->branches |=
            axis != NO_AXIS && !cpu_masks(&plan->target->cpu, element_bytes(access->tensor->type));
    }
}

/* Whether a reshape's axis goes along the end of one of its operand's; if so, gives that one. */
static bool axis_behind_reshape(const Candidate *candidate, const Op *reshape, int axis,
                                int *behind) {
    const Shape *from = &operand(reshape, 0)->shape, *to = &result_of(reshape)->shape;
    int64_t length = limit_of(candidate, to, axis), stride = 1, passed = 1;
    if (length == 0)
        return false;
    for (int a = to->rank - 1; a > axis; a--)
        stride *= limit_of(candidate, to, a);
    for (*behind = from->rank - 1; *behind >= 0; --*behind) {
        int64_t limit = limit_of(candidate, from, *behind);
        if (limit > 1 && passed == stride)
            return limit % length == 0 || limit % candidate->program->lanes == 0;
        passed *= limit;
    }
    return false;
}

static bool is_last_on_cpu(const Candidate *candidate, const Shape *shape, int axis) {
    return candidate->plan->target->device == DEVICE_CPU &&
           axis == default_inner_axis(candidate, shape);
}

/* Whether each vector of a reshape's row is cut alike into its operand's last axes. */
static bool has_pattern(const Candidate *candidate, const Op *reshape, int axis) {
    const Shape *from = &operand(reshape, 0)->shape;
    int64_t lanes = candidate->program->lanes, passed = 1;
    for (int a = from->rank - 1; a >= 0 && passed % lanes; a--) {
        if (lanes % passed)
            return false;
        passed *= larger(limit_of(candidate, from, a), 1);
    }
    return passed % lanes == 0 && is_last_on_cpu(candidate, &result_of(reshape)->shape, axis);
}

static void add_take(Candidate *candidate, const Op *op, int axis, Work *work) {
    int along = NO_AXIS;
    bool even = true, patterned = is_last_on_cpu(candidate, &result_of(op)->shape, axis);
    for (int i = 1; i < op->operands.count; i++) {
        int64_t slope = 0;
        add_work(candidate, operand(op, i), axis, work);
        if (axis != NO_AXIS &&
            !slope_along(candidate->plan->analysis, operand(op, i), axis, &slope))
            slope = INT64_MAX;
        even = even && (slope == 0 || (slope == 1 && along == NO_AXIS));
        bool near = slope == INT64_MAX ? is_known_index(operand(op, i), KNOWN_INDEX_DEPTH)
                                       : slope >= -4 && slope <= 4;
        patterned = patterned && (!slope || (near && i == op->operands.count - 1));
        along = slope ? i - 1 : along;
    }
    add_work(candidate, operand(op, 0), along, work);
    work->instructions += even        ? 1
                          : patterned ? SHUFFLED_VECTOR
                                      : gather_work(candidate, &result_of(op)->shape, axis);
}

/* A tiny last axis is written out inside the vectors, so each of its places computes its own part.
 */
static bool takes_one_part(const Candidate *candidate, const Op *concatenate, int axis) {
    const Shape *shape = &result_of(concatenate)->shape;
    return candidate->plan->target->device == DEVICE_CPU && axis != NO_AXIS &&
           axis != concatenate->index && concatenate->index == shape->rank - 1 &&
           shape->axes[concatenate->index].length <= MOST_CHANNELS;
}

static void add_computation(Candidate *candidate, const Value *value, int axis, Work *work) {
    const Op *op = value->op;
    int behind = NO_AXIS;
    if (op->code == OP_LOAD) {
        add_access(candidate, op, axis, work);
    } else if (op->code == OP_VIEW) {
        /* What does not change along the vectors is computed once for the row. */
        Work inner = {0};
        behind = axis_behind_view(op, axis);
        add_work(candidate, operand(op, 0), behind,
                 behind == NO_AXIS && axis != NO_AXIS ? &inner : work);
        work->instructions += inner.instructions / 8;
        work->touches_tensor = work->touches_tensor || inner.touches_tensor;
    } else if (op->code == OP_RESHAPE && interleaved_ways(op) && axis == value->shape.rank - 1) {
        add_work(candidate, operand(op, 0), operand(op, 0)->shape.rank - 2, work);
        work->instructions += interleaved_ways(op);
    } else if (op->code == OP_RESHAPE) {
        if (axis != NO_AXIS && !axis_behind_reshape(candidate, op, axis, &behind))
            work->instructions += has_pattern(candidate, op, axis)
                                      ? SHUFFLED_VECTOR
                                      : gather_work(candidate, &value->shape, axis);
        add_work(candidate, operand(op, 0), behind, work);
    } else if (op->code == OP_TAKE) {
        add_take(candidate, op, axis, work);
    } else {
        double before = work->instructions;
        for (int i = 0; i < op->operands.count; i++)
            add_work(candidate, operand(op, i), axis, work);
        if (op->code == OP_CONCATENATE && takes_one_part(candidate, op, axis))
            work->instructions = before + (work->instructions - before) / op->operands.count;
        if (opcode_has(op->code, ELEMENTWISE) && candidate->program->tiles[value->id].work)
            work->instructions += operation_work(op);
        if (op->code == OP_CONCATENATE && axis == op->index)
            work->instructions += 3 * op->operands.count;
    }
    /* Lanes past the end would name what is not there. */
    if (op->code == OP_TAKE || op->code == OP_RESHAPE || op->code == OP_CONCATENATE ||
        op->code == OP_ARRAY)
        work->touches_tensor = true;
}

static void add_work(Candidate *candidate, const Value *value, int axis, Work *work) {
    if (is_scalar(value) || candidate->visits[value->id] == candidate->visit)
        return;
    candidate->visits[value->id] = candidate->visit;
    if (candidate->program->tiles[value->id].storage != TILE_STORED) {
        add_computation(candidate, value, axis, work);
        return;
    }
    const Buffer *buffer = candidate->program->buffers[value->id];
    int inner = buffer ? buffer->layout.inner : ANY_AXIS;
    bool strided =
        limit_of(candidate, &value->shape, axis) > 1 && inner != ANY_AXIS && inner != axis;
    work->instructions += strided ? gather_work(candidate, &value->shape, axis) : 1;
    work->buffers++;
}

Work work_along(Candidate *candidate, const Value *value, int axis, bool computed) {
    Work work = {0};
    candidate->visit++;
    (computed ? add_computation : add_work)(candidate, value, axis, &work);
    return work;
}

void turn_crosswise_loads(Candidate *candidate, const Value *value, int axis, bool computed) {
    if (!candidate->first_pass || axis == NO_AXIS)
        return;
    candidate->turning = true;
    work_along(candidate, value, axis, computed);
    candidate->turning = false;
}

/* The loops outside an empty axis still run, as when it is reduced. */
static int64_t iterations_of(const Candidate *candidate, const Shape *shape) {
    int64_t iterations = 1;
    for (int a = 0; a < shape->rank; a++)
        iterations = saturating_product(iterations, larger(limit_of(candidate, shape, a), 1));
    return iterations;
}

bool may_unroll(const Candidate *candidate, const Shape *shape, double instructions) {
    const PlanOptions *options = candidate->plan->options;
    int64_t elements = iterations_of(candidate, shape);
    return elements <= 1 ||
           (elements <= options->register_tile && instructions <= (double)options->unroll_budget);
}

/* Long work is one chain of instructions, so several vectors go side by side, if code allows. */
static int interleave_factor(const Candidate *candidate, Work work) {
    enum { MOST_INSTRUCTIONS = 200, REGISTERS_FOR_EACH = 8, SIDE_BY_SIDE = 4 };
    int factor = SIDE_BY_SIDE;
    if (work.instructions >= LONG_CHAIN)
        factor = (int)smaller(factor,
                              candidate->plan->target->cpu.vector_registers / REGISTERS_FOR_EACH);
    while (factor > 1 && factor * work.instructions > MOST_INSTRUCTIONS)
        factor /= 2;
    return factor;
}

/* Written out, a nest along a span would mask every vector, where a loop masks only the last. */
static bool would_mask_all(const Candidate *candidate, const Shape *shape, int axis, Work work) {
    const Plan *plan = candidate->plan;
    const Span *span = axis == NO_AXIS ? NULL : shape->axes[axis].span;
    const SpanPlan *chosen = span ? &plan->spans[span->id] : NULL;
    return chosen && !chosen->always_full && !chosen->full_body && work.touches_tensor &&
           chosen->size > candidate->program->lanes && plan->target->device == DEVICE_CPU &&
           plan->target->cpu.least_masked_bytes != 1;
}

/* `work` includes the writing. */
static Costed cost_nest(const Candidate *candidate, const Shape *shape, int axis, Work work) {
    double rows = rows_of(candidate, shape, axis),
           vectors = rows * vectors_of(candidate, shape, axis);
    Costed costed = {
        .nest = {.axis = axis, .source = axis, .width = 1, .padded = !work.touches_tensor}};
    int64_t limit = limit_of(candidate, shape, axis);
    int64_t copies = iterations_of(candidate, shape) / larger(limit, 1) *
                     divide_up(limit, lanes_along(candidate->program, limit));
    costed.nest.unrolled = may_unroll(candidate, shape, (double)copies * work.instructions) &&
                           !would_mask_all(candidate, shape, axis, work);
    costed.nest.interior = work.checks && !costed.nest.unrolled &&
                           limit > 2 * (int64_t)lanes_along(candidate->program, limit);
    costed.cycles = vectors * (work.instructions + 1) * CYCLES_PER_INSTRUCTION;
    if (!costed.nest.unrolled)
        costed.cycles += NEST_CYCLES + (axis == NO_AXIS ? 0 : rows * ROW_CYCLES);
    costed.accesses = vectors * work.buffers;
    return costed;
}

/* The same for a fill or a write, whose vectors do not depend on each other. */
static Costed cost_copy(const Candidate *candidate, const Shape *shape, int axis, Work work) {
    Costed costed = cost_nest(candidate, shape, axis, work);
    double vectors = vectors_of(candidate, shape, axis);
    if (axis != NO_AXIS && work.instructions >= LONG_CHAIN &&
        rows_of(candidate, shape, axis) * vectors >= MANY_VECTORS &&
        vectors >= interleave_factor(candidate, work))
        costed.nest.width = interleave_factor(candidate, work);
    /* The masks along a short row fold to constants, if it takes a single step. */
    if (axis != NO_AXIS && (work.checks || work.instructions < LONG_CHAIN) &&
        !shape->axes[axis].span && vectors <= FEW_VECTORS) {
        costed.nest.width = (int)fmax(vectors, 1);
        costed.nest.interior = false;
    }
    return costed;
}

static bool is_vector_axis(const Candidate *candidate, const Shape *shape, int axis) {
    return candidate->program->lanes > 1 && limit_of(candidate, shape, axis) > 1;
}

static void keep_cheaper(Costed *best, Costed candidate) {
    if (candidate.cycles < best->cycles)
        *best = candidate;
}

static Work sum_of(Work a, Work b) {
    return (Work){a.instructions + b.instructions,
                  a.buffers + b.buffers,
                  a.touches_tensor || b.touches_tensor,
                  a.branches || b.branches,
                  a.checks || b.checks,
                  a.gathers || b.gathers,
                  a.shuffles || b.shuffles,
                  a.streams || b.streams,
                  a.evicts || b.evicts};
}

/* What a nest computes or reads, and the shape that it goes over. */
typedef struct {
    const Value *value;
    bool computed;
    Shape shape;
    bool joins; /* it may take the last axes as one, where it transposes */
} Walked;

static Costed cost_transposing(Candidate *candidate, const Walked *from, int axis, int source,
                               Work writing) {
    Shape shape = from->shape;
    Join join = from->joins && source == shape.rank - 1
                    ? plan_transposed_join(candidate, from->value, axis)
                    : (Join){0};
    for (int a = join.first; join.accesses.count && a < source; a++) {
        shape.axes[source].length *= (int64_t)typical_length(candidate, &shape, a);
        shape.axes[a] = (Axis){.length = 1};
    }
    int64_t limit = limit_of(candidate, &shape, axis);
    int lanes = transposed_lanes(candidate->program, limit, limit_of(candidate, &shape, source));
    if (lanes < 4)
        return (Costed){.cycles = INFINITY};
    Work work = sum_of(work_along(candidate, from->value, source, from->computed), writing);
    /* Each row of a block has its own address and bounds. */
    work.instructions = 2 * work.instructions + 2 * log2(lanes);
    Costed turned = cost_nest(candidate, &shape, axis, work);
    double side = typical_length(candidate, &shape, source);
    turned.cycles *=
        (double)lanes_along(candidate->program, limit) / lanes * ceil(side / lanes) * lanes / side;
    turned.nest = (Nest){.axis = axis, .source = source, .width = 1, .join = join};
    return turned;
}

static Costed cost_straight(Candidate *candidate, const Walked *from, int axis, Work writing) {
    return cost_copy(candidate, &from->shape, axis,
                     sum_of(work_along(candidate, from->value, axis, from->computed), writing));
}

/* Writing along `axis`, with the values computed along it or along any other. */
static Costed best_along(Candidate *candidate, const Walked *from, int axis, Work writing) {
    Costed best = cost_straight(candidate, from, axis, writing);
    for (int source = 0; axis != NO_AXIS && !best.nest.unrolled && source < from->shape.rank;
         source++)
        if (source != axis && limit_of(candidate, &from->shape, source) > 1)
            keep_cheaper(&best, cost_transposing(candidate, from, axis, source, writing));
    return best;
}

static Costed best_fill_from(Candidate *candidate, const Walked *from, int inner) {
    const Shape *shape = &from->shape;
    const Work writing = {.instructions = 1, .buffers = 1};
    if (inner != ANY_AXIS)
        return best_along(candidate, from,
                          is_vector_axis(candidate, shape, inner) ? inner : NO_AXIS, writing);
    Costed best = {.cycles = INFINITY};
    for (int axis = shape->rank - 1; axis >= 0; axis--)
        if (is_vector_axis(candidate, shape, axis))
            keep_cheaper(&best, cost_straight(candidate, from, axis, writing));
    return isinf(best.cycles) ? best_along(candidate, from, NO_AXIS, writing) : best;
}

Costed best_fill(Candidate *candidate, const Value *value, bool computed, int inner) {
    return best_fill_from(candidate, &(Walked){value, computed, value->shape, computed}, inner);
}

/* It shifts the rows of a group together, or else transposes whole groups. */
Costed best_grouped_fill(Candidate *candidate, const Value *value, bool computed,
                         const Layout *layout) {
    const Shape *shape = &value->shape;
    int lanes = candidate->program->lanes;
    Work across = work_along(candidate, value, layout->inner, computed);
    Work along = work_along(candidate, value, layout->grouped, computed);
    across.instructions += 1;
    along.instructions += 2 * log2(lanes) / layout->group;
    Costed best = cost_nest(candidate, shape, layout->inner, across);
    Costed turned = cost_nest(candidate, shape, layout->inner, along);
    double side = typical_length(candidate, shape, layout->grouped) / (lanes * layout->group);
    turned.cycles *= ceil(side) / side;
    bool turns =
        turned.cycles < best.cycles &&
        lanes_along(candidate->program, limit_of(candidate, shape, layout->inner)) == lanes;
    return (Costed){
        {.axis = layout->inner, .source = turns ? layout->grouped : layout->inner, .width = 1},
        turns ? turned.cycles : best.cycles,
        best.accesses / layout->group};
}

Costed best_window_fill(Candidate *candidate, const Value *value, Window window, int inner) {
    if (!window.count)
        return best_fill(candidate, value, true, inner);
    Walked from = {value, true, window_shape(candidate, &value->shape, &window, false), false};
    Costed costed = best_fill_from(candidate, &from, inner);
    costed.nest.window = window;
    costed.nest.unrolled = false;
    return costed;
}

static Work writing_along(Candidate *candidate, const Op *op, int axis) {
    Work work = {.touches_tensor = true};
    candidate->visit++;
    if (op->code != OP_PUT)
        add_access(candidate, op, axis, &work);
    else
        work.instructions = axis == NO_AXIS ? 2 : gather_work(candidate, accessed_shape(op), axis);
    for (int i = first_index(op); op->code == OP_PUT && axis != NO_AXIS && i < op->operands.count;
         i++) {
        const Buffer *buffer = candidate->program->buffers[result_of(op)->id];
        int64_t slope;
        if (slope_along(candidate->plan->analysis, operand(op, i), axis, &slope) && slope == 1 &&
            buffer->layout.inner == i - first_index(op))
            work.instructions = 2;
    }
    return work;
}

/* Whether the strides that are known already let a store take its last two axes as one. */
static bool surely_joins(Candidate *candidate, const Op *store, Nest nest) {
    Join join = plan_join(candidate, store, nest);
    for (int i = 0; i < join.accesses.count; i++)
        if (!continues_rows(candidate->plan, join.accesses.items[i], nest.axis - 1))
            return false;
    return join.accesses.count;
}

Costed best_write(Candidate *candidate, const Op *op) {
    const Value *value = operand(op, first_index(op) - 1);
    const Shape *shape = &value->shape;
    const Walked from = {value, false, *shape, false};
    Costed best = best_along(candidate, &from, NO_AXIS, writing_along(candidate, op, NO_AXIS));
    if (work_along(candidate, value, default_inner_axis(candidate, shape), false).evicts)
        best.cycles += elements_of(candidate, shape) * EVICTED_LANE * CYCLES_PER_INSTRUCTION;
    /* Where a put names an element twice the last must win, which plain loops ensure. */
    bool ordered = op->code == OP_PUT && !one_to_one(candidate->plan->analysis, op);
    for (int axis = shape->rank - 1; axis >= 0 && !ordered; axis--) {
        if (!is_vector_axis(candidate, shape, axis))
            continue;
        Work writing = writing_along(candidate, op, axis);
        Costed costed =
            (op->code == OP_STORE ? best_along : cost_straight)(candidate, &from, axis, writing);
        if (op->code == OP_STORE && surely_joins(candidate, op, costed.nest)) {
            Walked joined = from;
            joined.shape.axes[axis].length *= (int64_t)typical_length(candidate, shape, axis - 1);
            joined.shape.axes[axis - 1] = (Axis){.length = 1};
            costed.cycles = cost_straight(candidate, &joined, axis, writing).cycles;
        }
        keep_cheaper(&best, costed);
    }
    if (op->code == OP_STORE && best.nest.axis != NO_AXIS && best.nest.axis == best.nest.source &&
        !best.nest.interior && shape->axes[best.nest.axis].span &&
        (work_along(candidate, value, best.nest.axis, false).shuffles ||
         writing_along(candidate, op, best.nest.axis).shuffles)) {
        best.nest.scalar_tail = true;
        best.nest.unrolled = false;
        best.nest.width = 1;
    }
    /* A row's edges come after its interior, out of order. */
    best.nest.interior &= op->code == OP_STORE && one_to_one(candidate->plan->analysis, op);
    if (op->code == OP_ATOMIC)
        best.cycles += elements_of(candidate, shape) * ATOMIC_CYCLES;
    return best;
}

/* Sums along a kept axis go down a strip of all the rows. The prefetcher follows only a few, unless
 * the first strip brings the whole tile in. */
static bool loses_streams(const Candidate *candidate, const Op *op, Nest nest) {
    const Value *value = operand(op, 0);
    const Cpu *cpu = &candidate->plan->target->cpu;
    double rows = 1;
    for (int a = 0; a < value->shape.rank; a++)
        rows *= op->reduced >> a & 1 ? typical_length(candidate, &value->shape, a) : 1;
    double bytes = typical_length(candidate, &value->shape, nest.axis) * element_bytes(value->type);
    return rows > cpu->streams && vectors_of(candidate, &value->shape, nest.axis) > nest.width &&
           2 * rows * bytes > (double)cpu->level1_bytes;
}

static Costed cost_reduction(Candidate *candidate, const Op *op, int axis) {
    const Value *value = operand(op, 0);
    const Shape *shape = &value->shape;
    bool across = axis != NO_AXIS && (op->reduced >> axis & 1);
    bool extreme = op->combiner == OP_MINIMUM || op->combiner == OP_MAXIMUM;
    double combining = op->code == OP_ARG_REDUCE ? 8 : extreme && is_float(value->type) ? 3 : 1;
    Work work = work_along(candidate, value, axis, false);
    work.instructions += combining;
    Costed costed = cost_nest(candidate, shape, axis, work);
    int64_t limit = limit_of(candidate, shape, axis);
    int lanes = lanes_along(candidate->program, limit);
    int factor = axis == NO_AXIS ? 1 : interleave_factor(candidate, work);
    /* A wider strip of plain sums visits each row of a tensor less often. */
    if (axis != NO_AXIS && !across && combining == 1 && work.touches_tensor &&
        work.instructions < LONG_CHAIN / 2.0 && element_bytes(value->type) <= 4 &&
        limit >= (int64_t)MOST_PARTIALS * lanes)
        factor = MOST_PARTIALS;
    costed.nest.width = (int)smaller(factor, divide_up(larger(limit, 1), lanes));
    costed.nest.padded = costed.nest.padded && !across;
    double vectors = rows_of(candidate, shape, axis) * vectors_of(candidate, shape, axis);
    costed.cycles = fmax(costed.cycles, vectors * LATENCY / costed.nest.width);
    /* What the whole steps leave of a row is masked. Short rows overlap one another instead. */
    if (across && would_mask_all(candidate, shape, axis, work))
        costed.nest.width = (int)smaller(costed.nest.width,
                                         work.gathers ? 1 : larger(1, limit / lanes / FEW_VECTORS));
    costed.nest.interior &= op->code == OP_REDUCE;
    costed.nest.scouts = op->code == OP_ARG_REDUCE && across && op->reduced == 1U << axis &&
                         value->type != TYPE_BOOL && !costed.nest.unrolled &&
                         costed.nest.width > 1 &&
                         vectors_of(candidate, shape, axis) >= MANY_VECTORS;
    if (axis != NO_AXIS && !across && work.streams && loses_streams(candidate, op, costed.nest))
        costed.cycles += vectors * UNFETCHED_CYCLES;
    if (across)
        costed.cycles += elements_of(candidate, &result_of(op)->shape) *
                         (log2(lanes) * (1 + combining) + costed.nest.width * combining + 4);
    return costed;
}

Costed best_reduction(Candidate *candidate, const Op *op) {
    const Value *value = operand(op, 0);
    bool rounds = is_float(value->type) && (op->combiner == OP_ADD || op->combiner == OP_MULTIPLY);
    uint32_t ordered = rounds && candidate->plan->options->precise ? op->reduced : 0;
    Costed best = cost_reduction(candidate, op, NO_AXIS);
    for (int axis = value->shape.rank - 1; axis >= 0; axis--)
        if (is_vector_axis(candidate, &value->shape, axis) && axis < MAX_RANK &&
            !(ordered >> axis & 1))
            keep_cheaper(&best, cost_reduction(candidate, op, axis));
    return best;
}

/* For each vector, or each element if `axis` is none. */
static double scan_or_sort_instructions(const Candidate *candidate, const Op *op, int axis) {
    const Shape *shape = &operand(op, 0)->shape;
    double length = typical_length(candidate, shape, op->index), levels = log2(length + 1);
    if (op->code == OP_SCAN)
        return axis == op->index ? 3 + 2 * log2(candidate->program->lanes) : 4;
    if (axis == op->index)
        return levels * (levels + 16);
    return sorts_by_network(shape->axes[op->index]) ? 3 * length : 20 * levels;
}

/* Whether vectors may run along the very axis that is scanned or sorted. */
static bool works_within_vectors(const Candidate *candidate, const Op *op) {
    const Value *tile = operand(op, 0);
    if (op->code != OP_SCAN)
        return !sorts_by_network(tile->shape.axes[op->index]) &&
               (op->code == OP_SORT || element_bytes(tile->type) <= 4);
    const Op *combiner = scan_combiner(op);
    return combiner &&
           !(combiner->code == OP_ADD && is_float(tile->type) && candidate->plan->options->precise);
}

static Costed cost_scan_or_sort(Candidate *candidate, const Op *op, int axis) {
    const Shape *shape = &operand(op, 0)->shape;
    Work work = {.instructions = scan_or_sort_instructions(candidate, op, axis),
                 .buffers = op->operands.count};
    for (int i = 0; i < op->operands.count; i++)
        work = sum_of(work, work_along(candidate, operand(op, i), axis, false));
    Costed costed = cost_nest(candidate, shape, axis, work);
    costed.nest.unrolled = false;
    return costed;
}

Costed best_scan_or_sort(Candidate *candidate, const Op *op) {
    const Shape *shape = &operand(op, 0)->shape;
    bool vectorises = op->code == OP_SCAN || sorts_by_network(shape->axes[op->index]);
    Costed best = cost_scan_or_sort(candidate, op, NO_AXIS);
    for (int axis = shape->rank - 1; axis >= 0; axis--)
        if ((axis == op->index ? works_within_vectors(candidate, op) : vectorises) &&
            is_vector_axis(candidate, shape, axis))
            keep_cheaper(&best, cost_scan_or_sort(candidate, op, axis));
    return best;
}
