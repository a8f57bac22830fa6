/* An estimate of a candidate's time, in cycles of one multiprocessor. It only ranks candidates. */
#include "plan/group/planner.h"

/* Multiply-adds, and bytes, that a multiprocessor gets through in a cycle. */
static const double warpgroup_rate = 2048, warp_rate = 1024, scalar_rate = 128;
static const double shared_rate = 128, cache_rate = 40;
/* Waits that only another resident group can fill. */
static const double program_wait = 2000, load_wait = 700, step_wait = 120;
static const double operations_in_sweep = 6, unknown_trips = 8;

typedef struct {
    double work, traffic, waits;
} Cycles;

double expected_programs(const Planner *planner) {
    double programs = 1;
    for (int i = 0; i < planner->loop->counters.count; i++)
        programs *= expected_trips(planner->plan, planner->loop, i);
    return programs;
}

static double executions(const Planner *planner, const Op *op) {
    double count = 1;
    for (const Region *region = op->parent; region != planner->body; region = region->owner->parent)
        if (region->owner->code != OP_IF)
            count *= region->owner->code == OP_FOR ? expected_trips(planner->plan, region->owner, 0)
                                                   : unknown_trips;
    return count;
}

/* The elements that all threads visit, copies and padding included. */
static double visited(const Planner *planner, const Sweep *sweep) {
    double count =
        (double)live_registers(&sweep->layout, &sweep->extents) * planner->group->threads;
    for (int axis = 0; axis < sweep->extents.rank; axis++)
        count *= (double)divide_up(sweep->extents.at[axis], block_length(&sweep->layout, axis));
    return count;
}

/* How many of a thread's registers share each element of a factor. */
static double reuse(const Contraction *contraction, const Layout *layout, AxisRole role) {
    double count = 1;
    for (int i = 0; i < layout->registers.count; i++)
        if (axis_role(contraction->factors, layout->registers.at[i].axis) == role)
            count *= 2;
    return count;
}

static double contraction_work(const Planner *planner, const Contraction *contraction) {
    const Sweep *sweep = step_of(planner, contraction->op)->sweep;
    double multiplies = visited(planner, sweep) * (double)contraction->depth;
    double rows = reuse(contraction, &sweep->layout, ROLE_ROW);
    double columns = reuse(contraction, &sweep->layout, ROLE_COLUMN);
    double bytes = element_bytes(operand(contraction->op, 0)->type);
    double left = contraction->factors[0].feed == FEED_REGISTERS ? 0 : 1;
    switch (contraction->unit) {
    case UNIT_SCALAR:
        return multiplies / scalar_rate * (1 + 1 / rows + 1 / columns);
    case UNIT_WARP:
        return multiplies * bytes *
               (0.5 / warp_rate + (left / 4 / columns + 1 / 8.0 / rows) / shared_rate / 2);
    case UNIT_WARPGROUP:
        return multiplies * bytes *
               (0.5 / warpgroup_rate + (left / 4 / columns + 1 / 64.0) / shared_rate / 4);
    }
    UNREACHABLE(planner->context);
}

static void add_factor(const Planner *planner, const Factor *factor, Cycles *cycles) {
    if (!factor->buffer || factor->sweep->inner == NO_AXIS)
        return;
    double count = executions(planner, factor->place);
    cycles->traffic += count * (double)factor->buffer->stage_bytes / cache_rate;
    cycles->waits += count * load_wait / (factor->buffer->stages * factor->buffer->stages) / 2;
    if (factor->feed == FEED_BULK)
        cycles->work -= count * visited(planner, factor->sweep) * operations_in_sweep / scalar_rate;
    else if (factor->feed == FEED_COPY)
        cycles->work -=
            count * visited(planner, factor->sweep) * (operations_in_sweep - 1) / scalar_rate;
}

static Cycles program_cycles(const Planner *planner) {
    Cycles cycles = {.waits = program_wait};
    for (int i = 0; i < planner->sweeps.count; i++) {
        const Sweep *sweep = planner->sweeps.items[i];
        const Step *step = step_of(planner, sweep->op);
        double count = executions(planner, sweep->op);
        if (step->contraction && step->sweep == sweep) {
            cycles.work += count * contraction_work(planner, step->contraction);
            cycles.waits += count * step_wait;
        } else if (sweep->op->code != OP_YIELD) {
            cycles.work += count * visited(planner, sweep) * operations_in_sweep / scalar_rate;
        }
        cycles.waits += count * step_wait * (sweep->buffers.count + (step->buffer != NULL));
    }
    for (int i = 0; i < planner->group->factors.count; i++)
        add_factor(planner, planner->group->factors.items[i], &cycles);
    return cycles;
}

void estimate_cost(Planner *planner) {
    const GroupPlan *group = planner->group;
    Cycles cycles = program_cycles(planner);
    double programs = expected_programs(planner) / planner->gpu->multiprocessors;
    double turns = programs < 1e9 ? (double)(int64_t)(programs + 0.999) : programs;
    double together = turns < group->resident ? turns : group->resident;
    /* With fewer than 8 warps, nothing runs while one waits for its own results. */
    double idle = together * group->threads < 256 ? 1.3 : 1;
    double busy = cycles.work * idle > cycles.traffic ? cycles.work * idle : cycles.traffic;
    planner->cost = turns * (busy + cycles.waits / together);
    if (planner->spills_registers || group->workspace_bytes > 0)
        planner->cost *= 8;
}
