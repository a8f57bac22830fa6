/* An estimate of a candidate's time, in cycles of one multiprocessor. It only ranks candidates. */
#include "plan/group/planner.h"

#include "schedule/hints.h"

#include <math.h>

static const double scattered_rate = 6; /* bytes in a cycle, of stores without neighbours */
/* Waits that only another resident group can fill. */
static const double program_wait = 2000, load_wait = 1200, step_wait = 120;
static const double partial_wait = 16; /* a reduction reads one from each warp */
static const double atomic_wait = 0.4; /* for each element that threads add amid products */
static const double element_operations = 6, unknown_trips = 8;
static const double spill_slowdown = 8; /* of registers, or of tiles to the workspace */
enum { BUSY_THREADS = 256 };            /* with fewer, nothing runs while a warp waits for itself */

typedef struct {
    double work, traffic, waits;
} Cycles;

double expected_programs(const Planner *planner) {
    double programs = 1;
    for (int i = 0; i < planner->loop->counters.count; i++)
        programs *= expected_trips(planner->plan, planner->loop, i);
    return programs;
}

/* Where the count is a guess, half of a last tile is expected to be padding. */
static double trips_of(const Plan *plan, const Op *loop) {
    const Span *span = loop->code == OP_FOR ? loop->counters.items[0].span : NULL;
    if (!span)
        return loop->code == OP_FOR ? expected_trips(plan, loop, 0) : unknown_trips;
    const SpanPlan *sized = &plan->spans[span->id];
    if (sized->count == sized->most || sized->count <= sized->size)
        return expected_trips(plan, loop, 0);
    return (double)sized->count / (double)sized->size + 0.5;
}

static double executions(const Planner *planner, const Op *op) {
    double count = 1;
    for (const Region *region = op->parent; region != planner->body; region = region->owner->parent)
        if (region->owner->code != OP_IF)
            count *= trips_of(planner->plan, region->owner);
    return count;
}

/* The elements that all threads visit, copies and padding included. */
static double visited(const Planner *planner, const ThreadLoop *thread_loop) {
    double count = (double)live_registers(&thread_loop->layout, &thread_loop->extents) *
                   planner->group->threads;
    for (int axis = 0; axis < thread_loop->extents.rank; axis++)
        count *= (double)divide_up(thread_loop->extents.at[axis],
                                   block_length(&thread_loop->layout, axis));
    return count;
}

/* How many of a thread's registers share each element of a factor. */
static double reuse(const GroupMma *contraction, const ThreadLayout *layout, AxisRole role) {
    double count = 1;
    for (int i = 0; i < layout->registers.count; i++)
        if (axis_role(contraction->op, layout->registers.at[i].axis) == role)
            count *= 2;
    return count;
}

static double contraction_work(const Planner *planner, const GroupMma *contraction) {
    const ThreadLoop *thread_loop = step_of(planner, contraction->op)->thread_loop;
    double multiplies = visited(planner, thread_loop) * (double)contraction->depth;
    const ThreadLayout *layout = &thread_loop->layout;
    double rows = reuse(contraction, layout, contraction->swapped ? ROLE_COLUMN : ROLE_ROW);
    double columns = reuse(contraction, layout, contraction->swapped ? ROLE_ROW : ROLE_COLUMN);
    double bytes = element_bytes(contraction->factors[0].source->type);
    double left = contraction->factors[0].feed == FEED_REGISTERS ? 0 : 1;
    const MatrixUnit *unit = contraction->unit;
    Rates rates = planner->gpu->rates;
    if (!unit)
        return multiplies / rates.scalar * (1 + 1 / rows + 1 / columns) *
               (is_rolled(contraction) && !contraction->outer_products ? 1.12 : 1);
    /* What each product reads of shared memory, of which the multiplying hides a part. */
    double reading = unit->reads_shared ? (left / 4 / columns + 1.0 / unit->rows) / 4
                                        : (left / 4 / columns + 1.0 / unit->columns / rows) / 2;
    return multiplies * (1 / (rates.matrix * unit->rate) + bytes * reading / rates.shared);
}

static void add_cycles(const Planner *planner, const ThreadLoop *thread_loop, Cycles *cycles) {
    const GroupStep *step = step_of(planner, thread_loop->op);
    double count = executions(planner, thread_loop->op), operations = element_operations;
    if (thread_loop->op->code == OP_YIELD)
        return;
    for (int i = 0; i < planner->group->factors.count; i++) {
        const Factor *factor = planner->group->factors.items[i];
        if (factor->thread_loop == thread_loop && factor->feed != FEED_THREADS)
            operations = is_produced(factor) || factor->feed == FEED_SHARED ? 0 : 1;
    }
    cycles->waits += count * step_wait * thread_loop->buffers.count;
    if (step->thread_loop != thread_loop) {
        cycles->work +=
            count * visited(planner, thread_loop) * operations / planner->gpu->rates.scalar;
        return;
    }
    double work = step->contraction
                      ? contraction_work(planner, step->contraction)
                      : visited(planner, thread_loop) * operations / planner->gpu->rates.scalar;
    cycles->work += count * work;
    /* One warpgroup's products run while the other waits for its own, if they are long enough. */
    bool overlaps = reads_shared(step->contraction) &&
                    planner->thread_bits > WARPGROUP_THREAD_BITS && work > 4 * step_wait;
    cycles->waits += count * step_wait * (overlaps ? 0.25 : 1 + (step->buffer != NULL));
    /* Their long loop starts each stage with no factor in registers. */
    if (step->contraction && step->contraction->outer_products)
        cycles->waits += count * 4 * step_wait;
    if (step->buffer && thread_loop->op->code == OP_REDUCE)
        cycles->waits += count * partial_wait * (planner->group->threads >> WARP_BITS);
    if (thread_loop->op->code == OP_ATOMIC && !step->pieces && planner->contractions.count > 2)
        cycles->waits += count * visited(planner, thread_loop) * atomic_wait;
    if (step->scattered && !step->buffer && !step->pieces)
        cycles->waits += visited(planner, thread_loop) *
                         element_bytes(thread_loop->op->tensor->type) / scattered_rate;
}

static bool is_loaded(const Factor *factor) {
    return factor->buffer && factor->feed != FEED_SHARED && factor->thread_loop->inner != NO_AXIS;
}

/* Rows shorter than a cache line move more slowly. */
static double factor_traffic(const Planner *planner, const Factor *factor) {
    const Format *format = &factor->buffer->format;
    int64_t row_bytes = format->width * format->element_bytes;
    double waste = row_bytes >= 128 ? 1 : row_bytes >= 64 ? 1.2 : 3;
    return executions(planner, factor->place) * (double)factor->buffer->stage_bytes * waste /
           planner->gpu->rates.level2;
}

/* How long the threads wait for a factor's loads. The stages ahead hide as much of each as their
 * iterations take, which are `busy` for so long in all. */
static double exposed_cycles(const Planner *planner, const Factor *factor, double busy) {
    double stages = factor->buffer->stages;
    /* A chained loop holds each stage for an iteration longer. */
    stages -= stages > 1 && step_of(planner, factor->place->parent->owner)->chained;
    return (executions(planner, factor->place) * load_wait - (stages - 1) * busy) / stages;
}

static Cycles program_cycles(const Planner *planner) {
    Cycles cycles = {.waits = program_wait};
    for (int i = 0; i < planner->thread_loops.count; i++)
        add_cycles(planner, planner->thread_loops.items[i], &cycles);
    const Factors *factors = &planner->group->factors;
    for (int i = 0; i < factors->count; i++)
        if (is_loaded(factors->items[i]))
            cycles.traffic += factor_traffic(planner, factors->items[i]);
    double stall = 0;
    for (int i = 0; i < factors->count; i++) {
        const Factor *factor = factors->items[i];
        if (!is_loaded(factor))
            continue;
        if (factor->feed == FEED_COPY)
            cycles.waits += executions(planner, factor->place) * 2 * step_wait;
        stall = fmax(stall, exposed_cycles(planner, factor, fmax(cycles.work, cycles.traffic)));
    }
    cycles.waits += stall;
    return cycles;
}

/* For each program, when this many share a multiprocessor. */
static double shared_cycles(const Planner *planner, Cycles cycles, double together) {
    double work = cycles.work * (together * planner->group->threads < BUSY_THREADS ? 1.5 : 1);
    double total = fmax(work, cycles.traffic) + cycles.waits / together;
    bool spills = planner->spills_registers || planner->group->workspace_bytes > 0;
    return spills ? spill_slowdown * total : total;
}

void estimate_cost(Planner *planner) {
    double rounds = fmax(expected_programs(planner) / planner->gpu->multiprocessors, 1);
    if (multiplies_boxes(planner->loop)) /* its counts are known closely enough */
        rounds = ceil(rounds);
    planner->cost = rounds * shared_cycles(planner, program_cycles(planner),
                                           fmin(rounds, planner->group->resident));
}

double round_cycles(const Planner *planner, int together) {
    return shared_cycles(planner, program_cycles(planner), together);
}
