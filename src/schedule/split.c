/* Fills the machine where a parallel loop has few programs and each runs long loops.
 *
 *     for n in parallel(tiles(N)):            for n, part in parallel(tiles(N), parts):
 *         acc = 0                                 acc = 0
 *         for m in tiles(M):           to         for m in tiles(the part's share of M): acc += ...
 *             acc += X[m, n].sum(0)               Partial[part, n] = acc
 *         Y[n] = acc                          for n in parallel(tiles(N)):
 *                                                 Y[n] = Partial[:, n].sum(0)
 *
 * Each loop that carries something gets a parallel loop of its own for its partial results, in
 * which the loops before it are replaced by combining theirs. A loop that stores runs last, in
 * parts too, each of which starts from the combination of those before it: that is a parallel scan.
 * Partial results are combined in a fixed order, and the number of parts depends only on the sizes.
 */
#include "schedule/split.h"
#include "base/integer.h"
#include "ir/clone.h"
#include "prep/rewrite.h"
#include "schedule/compaction.h"
#include "schedule/hints.h"
#include "schedule/partials.h"
#include "schedule/units.h"

#include <string.h>

enum {
    GRANULE = 128, /* a part of a `tiles` loop is a multiple of this, so its tiles stay aligned */
    ROW_GRANULE = 2048,
    GRANULE_ELEMENTS = 8192,
    NESTED_ELEMENTS = 1024, /* what an inner loop is taken to cover */
    LINE_ELEMENTS = 32,
    SHORT_LOOP = 64, /* iterations or elements */
    /* Large tiles have large partial results, which only so many parts of such a length repay. */
    LARGE_TILE_PARTS = 3,
    LARGE_TILE_TERMS = 2048,
    CLUSTERED_PARTS = 4, /* for more, too few clusters fit on a GPU */
};

/* When a machine is full, and what it costs to fill it. */
typedef struct {
    double programs;    /* that run at once */
    double wanted;      /* programs after a split */
    double part_cycles; /* the least that is worth a program */
    double loop_cycles; /* to start one more parallel loop */
} Capacity;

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
    return workload->multiplies ? (Capacity){count / 2, 2 * count, 1500, 4000}
                                : (Capacity){2 * count, 8 * count, 650, 4000};
}

const Formula *idles_formula(const Workload *workload) {
    Context *context = workload->scheduler->builder.context;
    Capacity capacity = capacity_for(workload);
    const Formula *cycles = cycles_formula(workload, workload->loop->regions[0]->first, NULL);
    const Formula *programs = formula_named(context, programs_formula(workload), "programs");
    /* Taking an axis in pieces may read it two or three times, so there must be room to gain. */
    return formula_of(context, FORMULA_MINIMUM,
                      formula_with(context, FORMULA_LESS, programs, capacity.programs / 2),
                      formula_of(context, FORMULA_LESS,
                                 formula_number(context, 4 * capacity.loop_cycles),
                                 formula_named(context, cycles, "program")));
}

static bool writes(const Op *op) {
    bool found = opcode_has(op->code, WRITES_MEMORY);
    for (int side = 0; side < 2 && op->regions[side]; side++)
        for (const Op *inner = op->regions[side]->first; inner && !found; inner = inner->next)
            found = writes(inner);
    return found;
}

/* Whether an index is the span's own, times a small constant, plus what its loop does not change.
 */
static bool follows_span(const Value *index, const Span *span, bool scaled) {
    enum { LARGEST_FACTOR = 1 << 16 };
    const Region *body = span->loop->regions[0];
    const Op *op = behind_views(index, NULL)->op;
    Bits factor;
    if (op && op->code == OP_MULTIPLY && !scaled && is_constant(operand(op, 1), &factor))
        return factor && factor + LARGEST_FACTOR <= (Bits)2 * LARGEST_FACTOR &&
               follows_span(operand(op, 0), span, true);
    for (int side = 0; op && is_sum(op) && side < 2; side++) {
        const Value *own = operand(op, side), *other = behind_views(operand(op, !side), NULL);
        if (op->code == OP_ADD && own == body->arguments.items[0])
            return defined_by(other, OP_IOTA) && other->shape.axes[0].span == span;
        if (is_scalar(other) && !defined_within(other, body))
            return follows_span(own, span, scaled);
    }
    return false;
}

bool stores_apart(const Op *store, const Op *loop) {
    const Span *span = loop->counters.items[0].span;
    for (int i = 1; span && i < store->operands.count; i++)
        if (follows_span(operand(store, i), span, false))
            return true;
    return span ? stores_at_counts(store, loop)
                : axis_run_along(store, loop, loop->regions[0]) >= 0;
}

/* On a GPU, a loop without products is cut where a group's tiles would end: finer if each of its
 * indexes stands for many elements, and coarser along a row. */
static int64_t open_granule(const Scheduler *scheduler, const Op *loop) {
    const Span *span = loop->counters.items[0].span;
    int64_t most = 1;
    bool along_memory = streams_along(scheduler, loop, span);
    EACH_OP(op, loop->regions[0]) {
        if (!scheduler->target->gpu || scheduler->options->split != OPTION_AUTO ||
            is_matrix_product(op))
            return GRANULE;
        if (!is_access(op) || !span_axes(accessed_shape(op), span))
            continue;
        const Shape *shape = accessed_shape(op);
        int64_t each = known_elements(shape);
        for (int a = 0; a < shape->rank; a++) {
            const Span *other = shape->axes[a].span;
            if (other && region_within(other->loop->parent, loop->regions[0]))
                each = saturating_product(each, NESTED_ELEMENTS);
            else if (other && other != span && runs_along_memory(scheduler, op, other))
                each = saturating_product(each, LINE_ELEMENTS);
        }
        most = larger(most, each);
    }
    int64_t granule = along_memory ? ROW_GRANULE : GRANULE;
    while (granule > (along_memory ? GRANULE : 1) &&
           saturating_product(granule, most) > GRANULE_ELEMENTS)
        granule /= 2;
    return granule;
}

static bool can_run_in_parts(const Scheduler *scheduler, const Op *loop) {
    if (loop->code != OP_FOR || loop->counters.items[0].step != 1 ||
        !is_number(operand(loop->regions[0]->last, 0), 1))
        return false;
    const Formula *count = count_formula(&scheduler->most, loop, 0);
    bool nests = false;
    EACH_OP(op, loop->regions[0]) {
        nests |= op->code == OP_FOR;
        if (op->code == OP_STORE && !stores_apart(op, loop))
            return false;
    }
    bool asked = scheduler->options->split != OPTION_AUTO;
    bool heavy = nests || (loop->counters.items[0].span && open_granule(scheduler, loop) < GRANULE);
    if (count->kind == FORMULA_NUMBER && count->number <= (heavy || asked ? 1 : SHORT_LOOP))
        return false;
    /* A scan's two runs must be cut alike, whatever tile sizes their programs get. */
    for (int i = 0; i < 2 && loop->results.count && writes(loop); i++)
        if (defined_within(operand(loop, i), loop->parent))
            return false;
    for (int i = 0; i < loop->results.count; i++)
        if (!fits_scratch(loop->parent->owner, loop->results.items[i]))
            return false;
    return find_recurrences(scheduler->builder.context, loop);
}

bool sees_cuts(const Op *op, const Op *program) {
    uint32_t combined = combined_axes(op);
    for (; combined; combined &= combined - 1) {
        const Span *span = operand(op, 0)->shape.axes[__builtin_ctz(combined)].span;
        if (span && span->loop == program && !span->size)
            return true;
    }
    return false;
}

typedef struct {
    LIST(int) loops; /* the places of those that run in parts, among the program's operations */
    bool stores_in_parts; /* one of them stores */
} Split;

static Op *op_at(const Op *program, int place) {
    Op *op = program->regions[0]->first;
    while (place--)
        op = op->next;
    return op;
}

/* The loop that runs in parts and holds the operation, as its place among those; or -1. */
static int split_loop_round(const Op *program, const Split *split, const Op *op) {
    for (int i = 0; i < split->loops.count; i++)
        if (region_within(op->parent, op_at(program, split->loops.items[i])->regions[0]))
            return i;
    return -1;
}

/* A loop that only reads is over before any part stores. An update stays within one part, but a
 * loop's first run, which is for what it carries, leaves out its stores. */
static bool survives_split(const Conflict *conflict, const void *split) {
    const Op *program = enclosing_program(conflict->store);
    int read = split_loop_round(program, split, conflict->other);
    int written = split_loop_round(program, split, conflict->store);
    if (conflict->other->code != OP_LOAD || read < 0)
        return false;
    const Op *loop = op_at(program, ((const Split *)split)->loops.items[read]);
    return read == written ? loads_what_is_replaced(conflict, NULL) &&
                                 (!loop->results.count || conflict->store->parent->owner == loop)
                           : read < written && !writes(loop);
}

static bool find_split(const Scheduler *scheduler, const Op *program, Split *split) {
    const Region *body = program->regions[0];
    if (scheduler->options->precise || program->binding != BIND_NONE)
        return false;
    bool written = false, reorders = false, keeps_results = false, atomics = false;
    int place = 0;
    for (const Op *op = body->first; op; op = op->next, place++) {
        if (can_run_in_parts(scheduler, op)) {
            PUSH(scheduler->builder.context, split->loops, place);
            split->stores_in_parts |= writes(op);
            reorders |= written || writes(op);
        } else {
            keeps_results |= writes(op) && op->results.count;
        }
        written |= writes(op);
    }
    const int *uses = split->loops.count
                          ? count_uses(scheduler->builder.context, scheduler->builder.function)
                          : NULL;
    for (const Op *op = body->first; op && uses; op = walk_next(body, op)) {
        atomics |= op->code == OP_ATOMIC;
        bool only_asserted = op->code == OP_REDUCE && op->combiner == OP_AND && op->next &&
                             op->next->code == OP_ASSERT && uses[result_of(op)->id] == 1 &&
                             operand(op->next, 0) == result_of(op);
        if (!only_asserted && sees_cuts(op, program))
            return false;
    }
    return split->loops.count &&
           (!reorders || (!atomics && !keeps_results &&
                          conflicts_are_all(scheduler, program, survives_split, split)));
}

static int64_t granule_of(const Scheduler *scheduler, const Op *loop) {
    const PlanOptions *options = scheduler->options;
    const Span *span = loop->counters.items[0].span;
    for (int i = 0; span && !span->size && i < options->tile_count; i++)
        if (!strcmp(options->tiles[i].name, span->name))
            return options->tiles[i].size;
    return !span ? 1 : span->size ? span->size : open_granule(scheduler, loop);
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
        for (int k = 0; k < loop->results.count && (i + 1 < split->loops.count || writes(loop));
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

static const Formula *parts_formula(const Workload *workload, const Split *split) {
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
    const Formula *parts = formula_with(context, FORMULA_DIVIDE_DOWN,
                                        formula_of(context, FORMULA_MINIMUM, room, most), 1);
    if (workload->scheduler->target->gpu && (!workload->multiplies || workload->computes))
        parts = without_empty_parts(workload, split, parts);
    const Formula *deep = large_tile_parts(workload, split, &(Workload){0});
    if (deep)
        parts = formula_of(context, FORMULA_MAXIMUM, parts, deep);
    return formula_with(context, FORMULA_MAXIMUM, parts, 1);
}

/* The cycles of so many programs, each of which takes `cycles`. */
static const Formula *in_rounds(const Workload *workload, const Formula *programs,
                                const Formula *cycles) {
    Context *context = workload->scheduler->builder.context;
    const Formula *rounds =
        formula_with(context, FORMULA_DIVIDE, programs, capacity_for(workload).programs);
    return formula_of(context, FORMULA_MULTIPLY, formula_with(context, FORMULA_MAXIMUM, rounds, 1),
                      cycles);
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
        int runs = writes(loop) + (loop->results.count > 0);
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

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    Split split = {0};
    if (!find_split(scheduler, program, &split))
        return false;
    Workload workload = measure_efficient_tiles(scheduler, program);
    const Formula *parts = formula_named(context, parts_formula(&workload, &split), "parts");
    const Formula *programs = formula_named(context, programs_formula(&workload), "programs");
    const Formula *whole = cycles_formula(&workload, program->regions[0]->first, NULL);
    const Formula *cost = split_cost(&workload, &split, parts);
    Workload large;
    const Formula *deep = large_tile_parts(&workload, &split, &large);
    if (deep) {
        const Formula *change =
            formula_of(context, FORMULA_SUBTRACT, split_cost(&large, &split, parts), cost);
        change =
            formula_of(context, FORMULA_MULTIPLY, formula_with(context, FORMULA_MINIMUM, deep, 1),
                       formula_with(context, FORMULA_MINIMUM, change, 0));
        cost =
            formula_of(context, FORMULA_ADD, cost, formula_named(context, change, "large_tiles"));
    }
    offered[0] =
        (Alternative){.description = "with its long loops split over more programs",
                      .guard = formula_of(context, FORMULA_LESS, formula_number(context, 1), parts),
                      .cost = cost};
    if (scheduler->options->split == OPTION_AUTO && suits_clusters(scheduler, program)) {
        const Formula *too_few =
            formula_with(context, FORMULA_LESS, programs,
                         capacity_for(&workload).programs / MOST_CLUSTER_GROUPS);
        if (deep)
            too_few = formula_of(
                context, FORMULA_MAXIMUM, too_few,
                formula_of(context, FORMULA_LESS, formula_number(context, CLUSTERED_PARTS), deep));
        offered[0].guard = formula_both(context, offered[0].guard, too_few);
    }
    offered[1] = (Alternative){
        .description = "with each program running its loops whole",
        .cost = in_rounds(&workload, programs, formula_named(context, whole, "program"))};
    if (scheduler->options->split != OPTION_AUTO)
        offered[0].cost = offered[1].cost = NULL;
    return true;
}

static Value *add_part_counter(Builder *builder, Op *program, Value *parts) {
    stand_before(builder, program);
    Value *zero = build_integer(builder, 0);
    PUSH(builder->context, program->operands, zero);
    PUSH(builder->context, program->operands, parts);
    add_counter(builder, program, "part", 1, false, 0);
    Value *part = add_argument(builder, program->regions[0], TYPE_I64, NULL);
    part->name = "part";
    return part;
}

static void keep_to_share(Scheduler *scheduler, Op *loop, Value *part, Value *parts) {
    Builder *builder = &scheduler->builder;
    stand_before(builder, loop);
    Value *start = operand(loop, 0), *granule = build_integer(builder, granule_of(scheduler, loop));
    Value *count = build_binary(builder, OP_SUBTRACT, operand(loop, 1), start);
    count = build_binary(builder, OP_MAXIMUM, count, build_integer(builder, 0));
    Value *granules = build_binary(builder, OP_CEIL_DIVIDE, count, granule);
    Value *share = build_binary(builder, OP_MULTIPLY,
                                build_binary(builder, OP_CEIL_DIVIDE, granules, parts), granule);
    Value *first =
        build_binary(builder, OP_ADD, start, build_binary(builder, OP_MULTIPLY, part, share));
    /* It is never less, and so the analysis need not show that the product cannot wrap. */
    first = build_binary(builder, OP_MAXIMUM, first, start);
    loop->operands.items[0] = first;
    loop->operands.items[1] = build_binary(
        builder, OP_MINIMUM, build_binary(builder, OP_ADD, first, share), operand(loop, 1));
}

static void remove_writes(Region *region) {
    for (Op *op = region->first, *next; op; op = next) {
        next = walk_next(region, op);
        if (op->code == OP_STORE)
            remove_op(op);
    }
}

/* What follows the loop takes the combination of all its parts in place of its results. */
static void combine_after(Builder *builder, Op *loop, const Partials *partials, Value *parts) {
    stand_before(builder, loop->next);
    Op *rest = loop->next;
    Values combined = combine_partials(builder, loop, partials, parts);
    for (Op *op = rest; op; op = walk_next(loop->parent, op))
        for (int i = 0; i < op->operands.count; i++)
            if (operand(op, i)->op == loop)
                op->operands.items[i] = combined.items[operand(op, i)->index];
}

static Op **find_loops(Context *context, const Op *program, const Split *split) {
    Op **loops = NEW_ARRAY(context, Op *, split->loops.count);
    for (int i = 0; i < split->loops.count; i++)
        loops[i] = op_at(program, split->loops.items[i]);
    return loops;
}

/* A copy of the program that goes as far as one loop, and stores that loop's partial results. */
static void add_partial_loop(Scheduler *scheduler, Op *program, const Split *split, int number,
                             const Partials *partials, Value *parts) {
    Builder *builder = &scheduler->builder;
    stand_before(builder, program);
    Op *copy = copy_op(&(Copier){.builder = builder}, program);
    Op **loops = find_loops(builder->context, copy, split), *loop = loops[number];
    while (loop->next->next)
        remove_op(loop->next);
    remove_writes(copy->regions[0]);
    for (int i = 0; i < number; i++) {
        combine_after(builder, loops[i], &partials[i], parts);
        remove_op(loops[i]);
    }
    Value *part = add_part_counter(builder, copy, parts);
    keep_to_share(scheduler, loop, part, parts);
    store_partials(builder, loop, &partials[number], part);
}

static void run_in_first_part(Builder *builder, Op *op, Value *part) {
    stand_before(builder, op);
    Op *branch =
        build_branch(builder, build_binary(builder, OP_EQUAL, part, build_integer(builder, 0)));
    remove_op(op);
    stand_before(builder, branch->regions[0]->last);
    insert_op(builder, op);
}

/* A GPU's threads go along memory, and for the sums of rows that is best done across the parts. */
static bool keeps_parts_together(const Scheduler *scheduler, const Op *loop) {
    for (int i = 0; i < loop->results.count; i++) {
        const Shape *shape = &loop->results.items[i]->shape;
        for (int a = 0; a < shape->rank; a++) {
            const Span *span = shape->axes[a].span;
            if (!span && shape->axes[a].length > 1)
                return false;
            EACH_OP(op, loop->regions[0])
                if (span && (is_matrix_product(op) || (op->code == OP_LOAD && op->tensor->rank &&
                                                       runs_along_memory(scheduler, op, span))))
                    return false;
        }
    }
    return scheduler->target->gpu;
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Split split = {0};
    find_split(scheduler, program, &split);
    Workload workload = measure_efficient_tiles(scheduler, program);
    Value *parts = build_formula(builder, parts_formula(&workload, &split));
    parts->name = "parts";
    Op **loops = find_loops(builder->context, program, &split);
    Partials *partials = NEW_ARRAY(builder->context, Partials, split.loops.count);
    for (int i = 0; i < split.loops.count; i++) {
        stand_before(builder, program);
        partials[i] =
            make_partials(builder, loops[i], parts, keeps_parts_together(scheduler, loops[i]));
        if (loops[i]->results.count)
            add_partial_loop(scheduler, program, &split, i, partials, parts);
    }
    Value *part = split.stores_in_parts ? add_part_counter(builder, program, parts) : NULL;
    for (Op *op = program->regions[0]->first, *next, **loop = loops; op; op = next) {
        next = op->next;
        if (loop < loops + split.loops.count && op == *loop)
            loop++;
        else if (part && writes(op))
            run_in_first_part(builder, op, part);
    }
    for (int i = 0; i < split.loops.count; i++) {
        Op *loop = loops[i];
        combine_after(builder, loop, &partials[i], parts);
        if (!writes(loop)) {
            remove_op(loop);
            continue;
        }
        stand_before(builder, loop);
        Values before = combine_partials(builder, loop, &partials[i], part);
        for (int k = 0; k < before.count; k++)
            loop->operands.items[2 + k] = before.items[k];
        keep_to_share(scheduler, loop, part, parts);
    }
}

const Rewrite split_loops = {
    .name = "split", .for_speed = true, .wants_sizes = true, .offer = offer, .apply = apply};
