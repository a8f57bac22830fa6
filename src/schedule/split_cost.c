/* Into how many parts a program's loops are split, and what the program then costs. */
#include "prep/rewrite.h"
#include "schedule/hints.h"
#include "schedule/splitter.h"
#include "schedule/units.h"

#include <math.h>

enum {
    /* Large tiles have large partial results, which only so many parts of such a length repay. */
    LARGE_TILE_PARTS = 3,
    LARGE_TILE_TERMS = 2048,
    SMALL_STEP_BYTES = 20000,
    CLUSTERED_PARTS = 4, /* for more, too few clusters fit on a GPU */
    FEW_PARTS = 4,       /* which even out the programs */
};

/* When a machine is full, and what it costs to fill it. */
typedef struct {
    double programs;    /* that run at once */
    double wanted;      /* programs after a split */
    double part_cycles; /* the least that is worth a program */
    double loop_cycles; /* to start one more parallel loop */
} Capacity;

/* Infinite if a span's size is open. */
static double bytes_of(const Value *tile) {
    double bytes = element_bytes(tile->type);
    for (const Axis *axis = tile->shape.axes; axis < tile->shape.axes + tile->shape.rank; axis++)
        bytes *= !axis->span        ? (double)axis->length
                 : axis->span->size ? (double)axis->span->size
                                    : INFINITY;
    return bytes;
}

/* Whether a loop takes its factors in blocks that the kernel has made small, such as pages of 16
 * keys. A group then has few bytes in flight, and waits for its own results most of the time. */
static bool takes_small_steps(const Op *program) {
    EACH_OP(loop, program->regions[0]) {
        if (loop->code != OP_FOR)
            continue;
        double bytes = 0;
        int products = 0;
        for (const Op *op = loop->regions[0]->first; op; op = op->next) {
            products += op->code == OP_MMA;
            bytes += op->code == OP_LOAD ? bytes_of(result_of(op)) : 0;
        }
        if (products > 1 && bytes <= SMALL_STEP_BYTES)
            return true;
    }
    return false;
}

/* A CPU is taken to have some eight cores, whatever the launch's threads, to keep the same bits. */
static Capacity capacity_for(const Workload *workload) {
    const Gpu *gpu = workload->scheduler->target->gpu;
    if (!gpu)
        return (Capacity){8, 32, workload->multiplies ? 100000 : 40000, 20000};
    /* A product's loads run far ahead, so half of the multiprocessors can keep the memory busy.
     * A group that only loads and adds has few bytes in flight, so it takes many of those. */
    double count = gpu->multiprocessors;
    if (workload->computes)
        return (Capacity){count, 2 * count, 4000, 6000};
    return workload->multiplies && !takes_small_steps(workload->loop)
               ? (Capacity){count / 2, 2 * count, 1500, 4000}
               : (Capacity){2 * count, 8 * count, 650, 4000};
}

const Formula *idles_formula(const Workload *workload) {
    Context *context = workload->scheduler->builder.context;
    Capacity capacity = capacity_for(workload);
    const Formula *cycles = cycles_formula(workload, workload->loop->regions[0]->first, NULL);
    const Formula *programs = formula_named(context, programs_formula(workload), "programs");
    /* Taking an axis in pieces may read it two or three times, so there must be room to gain. */
    return formula_of(
        context, FORMULA_MINIMUM,
        formula_with(context, FORMULA_LESS, programs, capacity.programs / 2),
        formula_of(context, FORMULA_LESS,
                   formula_number(context, (workload->scheduler->target->gpu ? 2.5 : 4) *
                                               capacity.loop_cycles),
                   formula_named(context, cycles, "program")));
}

const Formula *wants_split(const Scheduler *scheduler, const Op *program) {
    Workload workload = measure_workload(scheduler, program);
    return scheduler->options->split == OPTION_AUTO ? idles_formula(&workload) : NULL;
}

/* A deep product may fill the GPU with small tiles, but those load their factors twice as often as
 * large ones. Gives the parts with which large tiles fill it, a formula that is 0 where they would
 * not pay; or NULL. */
static const Formula *large_tile_parts(const Workload *workload, const Split *split,
                                       Workload *large) {
    Context *context = workload->scheduler->builder.context;
    if (split->loops.count != 1 || !measure_large_tiles(workload, large))
        return NULL;
    const Formula *programs = formula_with(context, FORMULA_MAXIMUM, programs_formula(large), 1);
    const Formula *terms = count_formula(&workload->scheduler->typical,
                                         op_at(workload->loop, split->loops.items[0]), 0);
    const Formula *room = formula_of(
        context, FORMULA_DIVIDE_DOWN,
        formula_number(context, workload->scheduler->target->gpu->multiprocessors), programs);
    const Formula *parts = formula_named(
        context,
        formula_of(context, FORMULA_MINIMUM, room,
                   formula_with(context, FORMULA_DIVIDE_DOWN, terms, LARGE_TILE_TERMS)),
        "room");
    /* These are 0 or more. They are no comparisons, which the planner could not read back. */
    const Formula *sides_are_long =
        formula_of(context, FORMULA_DIVIDE_DOWN, programs_formula(workload),
                   formula_with(context, FORMULA_MULTIPLY, programs, 2.25));
    const Formula *enough = formula_with(context, FORMULA_DIVIDE_DOWN, parts, LARGE_TILE_PARTS);
    const Formula *pays = formula_with(
        context, FORMULA_MINIMUM, formula_of(context, FORMULA_MINIMUM, sides_are_long, enough), 1);
    return formula_named(context, formula_of(context, FORMULA_MULTIPLY, parts, pays), "deep_parts");
}

/* Each part of a later loop combines all the partial results of those before it. Gives the parts at
 * which that takes about as long as its own work, or NULL if nothing is combined in parts. */
static const Formula *most_combined_parts(const Workload *workload, const Split *split) {
    Context *context = workload->scheduler->builder.context;
    const Formula *partials = NULL, *cycles = NULL;
    for (int i = 0; i < split->loops.count; i++) {
        const Op *loop = op_at(workload->loop, split->loops.items[i]);
        cycles = cycles_formula(workload, loop, loop->next);
        for (int k = 0; k < loop->results.count && (i + 1 < split->loops.count || runs_last(loop));
             k++) {
            const Formula *own = moving_formula(workload, loop->results.items[k]);
            partials = partials ? formula_of(context, FORMULA_ADD, partials, own) : own;
        }
    }
    if (!partials || !workload->scheduler->target->gpu)
        return NULL;
    return formula_of(context, FORMULA_GEOMETRIC_MEAN,
                      formula_with(context, FORMULA_MAXIMUM, cycles, 1),
                      formula_of(context, FORMULA_DIVIDE, formula_number(context, 1),
                                 formula_with(context, FORMULA_MAXIMUM, partials, 1.0 / 16)));
}

static bool same_bounds(const Op *a, const Op *b) {
    return operand(a, 0) == operand(b, 0) && operand(a, 1) == operand(b, 1);
}

/* Shares are whole granules, so fewer parts may cover the first loop. */
static const Formula *without_empty_parts(const Workload *workload, const Split *split,
                                          const Formula *parts) {
    Context *context = workload->scheduler->builder.context;
    REQUIRE(context, split->loops.count > 0);
    const Op *loop = op_at(workload->loop, split->loops.items[0]);
    if (split->loops.count > 1 && !same_bounds(loop, op_at(workload->loop, split->loops.items[1])))
        return parts;
    const Formula *granules =
        formula_with(context, FORMULA_DIVIDE_UP,
                     formula_with(context, FORMULA_MAXIMUM,
                                  count_formula(&workload->scheduler->typical, loop, 0), 1),
                     (double)granule_of(workload->scheduler, loop));
    const Formula *share = formula_of(context, FORMULA_DIVIDE_UP, granules,
                                      formula_with(context, FORMULA_MAXIMUM, parts, 1));
    return formula_of(context, FORMULA_DIVIDE_UP, granules, share);
}

/* Whether a GPU's loop goes down columns a tile at a time. Its groups then have many loads in
 * flight, and their partial results are whole rows, so it wants no more parts than run at once. */
static bool goes_down_columns(const Workload *workload, const Split *split) {
    const Op *program = workload->loop;
    bool columns = false;
    for (int i = 0; i < program->counters.count; i++) {
        const Span *span = program->counters.items[i].span;
        columns |= span && streams_along(workload->scheduler, program, span);
    }
    return columns && workload->scheduler->target->gpu && !workload->multiplies &&
           op_at(program, split->loops.items[0])->counters.items[0].span;
}

const Formula *parts_formula(const Workload *workload, const Split *split) {
    Context *context = workload->scheduler->builder.context;
    Capacity capacity = capacity_for(workload);
    if (workload->scheduler->options->split != OPTION_AUTO)
        return formula_number(context, (double)workload->scheduler->options->split);
    const Formula *most = NULL;
    for (int i = 0; i < split->loops.count; i++) {
        const Op *loop = op_at(workload->loop, split->loops.items[i]);
        const Formula *count = count_formula(&workload->scheduler->typical, loop, 0);
        const Formula *own = formula_of(
            context, FORMULA_MINIMUM,
            formula_with(context, FORMULA_DIVIDE, cycles_formula(workload, loop, loop->next),
                         capacity.part_cycles),
            formula_with(context,
                         workload->scheduler->target->gpu ? FORMULA_DIVIDE_UP : FORMULA_DIVIDE,
                         count, (double)granule_of(workload->scheduler, loop)));
        most = most ? formula_of(context, FORMULA_MAXIMUM, most, own) : own;
    }
    const Formula *combined = most_combined_parts(workload, split);
    most = combined ? formula_of(context, FORMULA_MINIMUM, most, combined) : most;
    const Formula *programs = formula_with(context, FORMULA_MAXIMUM, programs_formula(workload), 1);
    const Formula *room =
        formula_of(context, FORMULA_DIVIDE, formula_number(context, capacity.wanted), programs);
    if (goes_down_columns(workload, split))
        room = formula_of(
            context, FORMULA_MAXIMUM,
            formula_with(context, FORMULA_MULTIPLY, room, capacity.programs / capacity.wanted),
            formula_with(context, FORMULA_MINIMUM, room, FEW_PARTS));
    const Formula *parts = formula_with(context, FORMULA_DIVIDE_DOWN,
                                        formula_of(context, FORMULA_MINIMUM, room, most), 1);
    if (workload->scheduler->target->gpu && (!workload->multiplies || workload->computes))
        parts = without_empty_parts(workload, split, parts);
    const Formula *deep = large_tile_parts(workload, split, &(Workload){0});
    if (deep)
        parts = formula_of(context, FORMULA_MAXIMUM, parts, deep);
    return formula_with(context, FORMULA_MAXIMUM, parts, 1);
}

/* Whether its programs go over different numbers of tiles, as causal ones do. */
static bool is_uneven(const Op *program) {
    EACH_OP(op, program->regions[0])
        for (int bound = 0; op->code == OP_FOR && op->counters.items[0].span && bound < 2; bound++)
            if (defined_within(operand(op, bound), program->regions[0]) &&
                !defined_within(operand(op, !bound), program->regions[0]))
                return true;
    return false;
}

/* The cycles of so many programs, which take `cycles` on average. */
static const Formula *in_rounds(const Workload *workload, const Formula *programs,
                                const Formula *cycles) {
    Context *context = workload->scheduler->builder.context;
    const Formula *rounds =
        formula_with(context, FORMULA_DIVIDE, programs, capacity_for(workload).programs);
    double longest = workload->computes && is_uneven(workload->loop) ? 2 : 1;
    return formula_of(context, FORMULA_MULTIPLY,
                      formula_with(context, FORMULA_MAXIMUM, rounds, longest), cycles);
}

static const Formula *split_cost(const Workload *workload, const Split *split,
                                 const Formula *parts) {
    Context *context = workload->scheduler->builder.context;
    const Op *program = workload->loop;
    const Formula *shared = formula_number(context, 0), *repeated = shared, *partials = shared;
    int added = 0;
    const Op *after = program->regions[0]->first;
    for (int i = 0; i < split->loops.count; i++) {
        const Op *loop = op_at(program, split->loops.items[i]);
        int runs = runs_last(loop) + (loop->results.count > 0);
        added += loop->results.count > 0;
        repeated =
            formula_of(context, FORMULA_ADD, repeated, cycles_formula(workload, after, loop));
        shared = formula_of(context, FORMULA_ADD, shared,
                            formula_with(context, FORMULA_MULTIPLY,
                                         cycles_formula(workload, loop, loop->next), runs));
        for (int k = 0; k < loop->results.count; k++)
            partials = formula_of(context, FORMULA_ADD, partials,
                                  moving_formula(workload, loop->results.items[k]));
        after = loop->next;
    }
    repeated = formula_of(context, FORMULA_ADD,
                          formula_with(context, FORMULA_MULTIPLY, repeated, added + 1),
                          formula_of(context, FORMULA_ADD, cycles_formula(workload, after, NULL),
                                     formula_with(context, FORMULA_MULTIPLY, partials, 2)));
    const Formula *each = formula_of(context, FORMULA_ADD,
                                     formula_of(context, FORMULA_DIVIDE, shared, parts), repeated);
    const Formula *programs =
        formula_of(context, FORMULA_MULTIPLY,
                   formula_named(context, programs_formula(workload), "programs"), parts);
    return formula_with(context, FORMULA_ADD,
                        in_rounds(workload, programs, formula_named(context, each, "part")),
                        added * capacity_for(workload).loop_cycles);
}

/* Whether a load's tensor is contiguous along that axis of its tile. */
static bool has_rows_along(const Scheduler *scheduler, const Op *load, int axis) {
    const Tensor *tensor = load->tensor;
    for (int a = 0; a < tensor->rank && axis != NO_AXIS; a++)
        if (real_axes(operand(load, a)) >> axis & 1 &&
            (tensor->scratch ? a == tensor->rank - 1
                             : scheduler->facts->tensors[tensor->parameter].unit_strides >> a & 1))
            return true;
    return false;
}

/* Whether the planner can split the loop over a cluster of groups, which needs no second kernel and
 * no scratch memory: the program only multiplies aligned boxes on wgmma, and stores what it makes
 * of them. */
static bool suits_clusters(const Scheduler *scheduler, const Op *program) {
    const Op *loop = program;
    int products = 0;
    EACH_OP(op, program->regions[0]) {
        const MatrixUnit *unit = fastest_unit(scheduler->target->gpu, op);
        if (op->regions[0] && (op->code != OP_FOR || op->parent->owner != loop))
            return false;
        loop = op->regions[0] ? op : loop;
        products += op->code == OP_MMA;
        if (op->code == OP_REDUCE || op->code == OP_ATOMIC ||
            (op->code == OP_LOAD && is_integer(op->tensor->type) &&
             element_bytes(op->tensor->type) > 1))
            return false;
        if (op->code != OP_MMA)
            continue;
        if (!unit || !unit->reads_shared || !is_matrix_product(op))
            return false;
        for (int side = 0; side < 2; side++) {
            int depth;
            const Value *factor = factor_source(unit, op, side, &depth);
            if (!defined_by(factor, OP_LOAD) ||
                !(unit->transposes || has_rows_along(scheduler, factor->op, depth)) ||
                (factor->shape.rank != 2 && !multiplies_boxes(program)) ||
                !(factor->op->tensor->scratch ||
                  scheduler->facts->tensors[factor->op->tensor->parameter].aligned))
                return false;
        }
    }
    return products && scheduler->options->cluster != 1 && only_updates(scheduler, program);
}

/* What the programs gain if they can take large tiles: 0 or less. */
static const Formula *large_tile_gain(const Workload *large, const Split *split,
                                      const Formula *parts, const Formula *deep,
                                      const Formula *cost) {
    Context *context = large->scheduler->builder.context;
    const Formula *change =
        formula_of(context, FORMULA_SUBTRACT, split_cost(large, split, parts), cost);
    change = formula_of(context, FORMULA_MULTIPLY, formula_with(context, FORMULA_MINIMUM, deep, 1),
                        formula_with(context, FORMULA_MINIMUM, change, 0));
    return formula_named(context, change, "large_tiles");
}

/* Whether a cluster has too few groups for what the programs need. `deep` may be NULL. */
static const Formula *exceeds_clusters(const Workload *workload, const Formula *programs,
                                       const Formula *deep) {
    Context *context = workload->scheduler->builder.context;
    const Formula *too_few = formula_with(context, FORMULA_LESS, programs,
                                          capacity_for(workload).programs / MOST_CLUSTER_GROUPS);
    if (!deep)
        return too_few;
    return formula_of(
        context, FORMULA_MAXIMUM, too_few,
        formula_of(context, FORMULA_LESS, formula_number(context, CLUSTERED_PARTS), deep));
}

void weigh_split(const Scheduler *scheduler, const Op *program, const Split *split,
                 Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    Workload workload = measure_efficient_tiles(scheduler, program), large;
    const Formula *parts = formula_named(context, parts_formula(&workload, split), "parts");
    offered[0] = (Alternative){
        .description = "with its long loops split over more programs",
        .guard = formula_of(context, FORMULA_LESS, formula_number(context, 1), parts)};
    offered[1] = (Alternative){.description = "with each program running its loops whole"};
    if (scheduler->options->split != OPTION_AUTO)
        return;
    const Formula *programs = formula_named(context, programs_formula(&workload), "programs");
    const Formula *whole = cycles_formula(&workload, program->regions[0]->first, NULL);
    const Formula *cost = split_cost(&workload, split, parts);
    const Formula *deep = large_tile_parts(&workload, split, &large);
    if (deep)
        cost = formula_of(context, FORMULA_ADD, cost,
                          large_tile_gain(&large, split, parts, deep, cost));
    if (suits_clusters(scheduler, program))
        offered[0].guard =
            formula_both(context, offered[0].guard, exceeds_clusters(&workload, programs, deep));
    offered[0].cost = cost;
    offered[1].cost = in_rounds(&workload, programs, formula_named(context, whole, "program"));
}

const Formula *outlasts_reading(const Workload *workload, const Formula *bytes, double times) {
    Context *context = workload->scheduler->builder.context;
    const Gpu *gpu = workload->scheduler->target->gpu;
    Capacity capacity = capacity_for(workload);
    double workers = gpu ? gpu->multiprocessors : capacity.programs;
    const Formula *reading = formula_with(
        context, FORMULA_ADD, formula_with(context, FORMULA_DIVIDE, bytes, workers * PROGRAM_BYTES),
        capacity.loop_cycles);
    const Formula *rounds =
        formula_with(context, FORMULA_MAXIMUM,
                     formula_with(context, FORMULA_DIVIDE, programs_formula(workload), workers), 1);
    const Formula *own =
        formula_of(context, FORMULA_MULTIPLY, rounds,
                   cycles_formula(workload, workload->loop->regions[0]->first, NULL));
    return formula_of(
        context, FORMULA_LESS,
        formula_with(context, FORMULA_MULTIPLY, formula_named(context, reading, "reading"), times),
        formula_named(context, own, "loop"));
}
