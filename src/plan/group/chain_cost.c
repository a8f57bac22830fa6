/* The time of a loop whose programs are each a lone_chain, as a formula of its counts.
 *
 * The programs run in rounds, and each iteration takes about as long as the busiest of tensor
 * cores, shared memory and the level 2 cache. A card that is busy throughout lowers its clock to
 * keep within its power, so every byte that it moves adds a little, however the work is shared out.
 * The constants were fitted to an H100 and an H200. */
#include "plan/group/search.h"

#include <math.h>

/* In cycles, and in bytes for each cycle of one multiprocessor. */
static const struct {
    double start, cluster_start; /* from one kernel's end to the next one's first product */
    double piece;                /* the least that it takes to store one */
    double least_trip;           /* an iteration's waits and releases */
    double second_warpgroup;     /* what it adds to those */
    double multicast;            /* what it adds to those */
    double load;                 /* from a stage's release until it is full again */
    double short_ring;           /* how much longer iterations take if a late load stalls them */
    double shared, intake;       /* bytes: that wgmma reads, and that the copy engine writes */
    /* Bytes that the cache sends while all ask. It answers neighbours' equal requests as one.
     * Single groups get neighbouring multiprocessors, but pairs are scattered, and larger clusters
     * share least. */
    double level2, level2_to_pairs, level2_to_clusters;
    /* What single groups fetch more: of a factor that no neighbour shares, and where the factors
     * are too large to stay in the cache, so that neighbours drift apart. */
    double unshared, uncached;
    double contention; /* the share of the second busiest unit's time that is not hidden */
    /* What a load costs more: if its rows straddle the cache's lines, or even its sectors, and for
     * each further row that a line is cut into. */
    double split_lines, split_sectors, narrow_rows;
    double storing, sending; /* bytes: of results, and of partial sums */
    /* How much longer an epilogue takes: in only one warpgroup, and beside another team's loop. */
    double one_warpgroup, team_epilogue;
    double holding;                    /* a program's held pieces */
    double shared_power, level2_power; /* what a byte of each slows the clock by */
} costs = {.start = 3000,
           .cluster_start = 200,
           .piece = 435,
           .least_trip = 260,
           .second_warpgroup = 80,
           .multicast = 15,
           .load = 1600,
           .short_ring = 1.1,
           .shared = 128,
           .intake = 100,
           .level2 = 96,
           .level2_to_pairs = 47,
           .level2_to_clusters = 41,
           .unshared = 0.9,
           .uncached = 0.35,
           .contention = 0.14,
           .split_lines = 0.3,
           .split_sectors = 0.4,
           .narrow_rows = 1,
           .storing = 18,
           .sending = 14,
           .one_warpgroup = 1.2,
           .team_epilogue = 2.2,
           .holding = 300,
           .shared_power = 0.0033,
           .level2_power = 0.0015};

enum { FUNCTION_OPERATIONS = 10, LOAD_OPERATIONS = 20, STAGED_OPERATIONS = 2, ENOUGH_STAGES = 4 };
/* Warpgroups that add parts run one behind the other, and hold a stage so much longer. */
static const double held_cycles = 550;

#define OF(kind, a, b) formula_of(context, FORMULA_##kind, a, b)
#define WITH(kind, a, b) formula_with(context, FORMULA_##kind, a, b)

/* One iteration of one group. */
typedef struct {
    double products, reading, loaded; /* cycles, bytes and bytes */
    const Formula *fetched;           /* the bytes that it asks of the cache */
} Trip;

/* 1 if the rows of a factor's tiles are likely to start off the cache's lines, else 0. */
static const Formula *straddles_lines(const Planner *planner, const Factor *factor,
                                      const ChainSizes *sizes) {
    Context *context = planner->context;
    const Span *span = factor->source->shape.axes[factor->buffer->format.inner].span;
    if (!span)
        return formula_number(context, 0);
    const Formula *row = span->loop == planner->loop ? sizes->counts[span->counter] : sizes->depth;
    double line = (double)LINE_BYTES / element_bytes(factor->source->type);
    if (fmod((double)planner->plan->spans[span->id].size, line) != 0)
        return formula_number(context, 1);
    return OF(SUBTRACT, WITH(DIVIDE_UP, row, line), WITH(DIVIDE_DOWN, row, line));
}

/* The bytes in whole lines that take as long to load as a stage. */
static double stage_weight(const Planner *planner, const Factor *factor) {
    const Format *format = &factor->buffer->format;
    double rows_in_line = (double)LINE_BYTES / format->swizzle_bytes;
    int64_t step = axis_limit(planner->plan, factor->source->shape.axes[format->inner]);
    bool splits_sectors = step * format->element_bytes % SECTOR_BYTES != 0;
    return (double)factor->buffer->stage_bytes * (1 + costs.narrow_rows * (rows_in_line - 1)) *
           (1 + splits_sectors * costs.split_sectors);
}

/* What a warpgroup takes for an iteration by itself: it waits for each part, and loads its scales.
 */
static double parts_cycles(const Planner *planner, const GroupMma *contraction) {
    enum { PART_WAIT = 100, SCALE_CYCLES = 20, STAGED_SCALE_CYCLES = 10 };
    const double column_cycles = 1.1; /* to add one to the sums */
    const MatrixUnit *unit = contraction->unit;
    const ThreadLoop *sums = step_of(planner, contraction->op)->thread_loop;
    double terms = contraction->promotes ? fmin(unit->most_terms, (double)contraction->depth)
                                         : (double)contraction->depth;
    double parts = 2.0 * live_registers(&sums->layout, &sums->extents) / contraction->part_columns *
                   (double)contraction->depth / terms;
    double cycles =
        parts * (PART_WAIT + contraction->part_columns *
                                 (column_cycles +
                                  unit->rows * terms / (planner->gpu->rates.matrix * unit->rate)));
    for (const Op *op = contraction->op->parent->first; op; op = op->next) {
        const ThreadLoop *load = op->code == OP_LOAD ? step_of(planner, op)->thread_loop : NULL;
        if (load && !step_of(planner, op)->loaded_ahead)
            cycles +=
                (step_of(planner, op)->staged ? STAGED_SCALE_CYCLES : SCALE_CYCLES) *
                (register_count(&load->layout) >> __builtin_popcount((unsigned)repeated_registers(
                                                      planner->plan, op, &load->layout)));
    }
    return cycles;
}

/* What the producers take for an iteration's scales, where each word lies in a line of its own. */
static double gathering_cycles(const Planner *planner) {
    enum { CACHED_LINES = 192 /* beside full shared memory */, HIT_CYCLES = 4, MISS_CYCLES = 6 };
    double words = 0;
    for (int i = 0; i < planner->group->factors.count; i++) {
        const Factor *factor = planner->group->factors.items[i];
        for (int s = 0; s < factor->scales.count; s++) {
            const StagedScale *scale = &factor->scales.items[s];
            if (contiguous_axis(planner->plan, scale->load) != scale->axis)
                words += (double)scale->buffer->format.extents.at[0];
        }
    }
    return words * (words > CACHED_LINES ? MISS_CYCLES : HIT_CYCLES);
}

static double level2_rate(const GroupPlan *group) {
    int size = cluster_size(group->cluster);
    return size == 1 ? costs.level2 : size == 2 ? costs.level2_to_pairs : costs.level2_to_clusters;
}

static double step_of_counter(const Planner *planner, Counter counter) {
    return counter.span ? (double)planner->plan->spans[counter.span->id].size
                        : fabs((double)counter.step);
}

static double depth_step(const Planner *planner) {
    const Op *inner = planner->contractions.items[0]->op->parent->owner;
    return step_of_counter(planner, inner->counters.items[0]);
}

/* How many clusters there are along a counter. */
static const Formula *count_along(const Planner *planner, const ChainSizes *sizes, int i) {
    Context *context = planner->context;
    return WITH(DIVIDE_UP, sizes->counts[i],
                step_of_counter(planner, planner->loop->counters.items[i]) *
                    patch_length(planner->group->cluster, i));
}

/* Of the programs that load the same tiles of a factor, or else of those that load different ones.
 */
static const Formula *count_loaders(const Planner *planner, const ChainSizes *sizes,
                                    const Factor *factor, bool same) {
    Context *context = planner->context;
    const bool *batches = planner->group->order.batches;
    const Formula *count = formula_number(context, 1);
    for (int i = 0; i < planner->loop->counters.count; i++) {
        const Span *span = planner->loop->counters.items[i].span;
        bool differs = span ? span_axes(&factor->source->shape, span) != 0 : batches && batches[i];
        if (differs != same)
            count = OF(MULTIPLY, count, count_along(planner, sizes, i));
    }
    return count;
}

static bool is_streamed(const Planner *planner, const Factor *factor) {
    return factor->feed == FEED_BULK && factor->place->parent != planner->body;
}

/* What single groups fetch more, for each byte, as the factors outgrow the cache. */
static const Formula *drift_waste(const Planner *planner, const ChainSizes *sizes) {
    const double kept = 0.6; /* of the cache, whose halves hold copies of each other's lines */
    Context *context = planner->context;
    const Formula *bytes = formula_number(context, 0); /* in one step of the depth */
    for (int i = 0; i < planner->group->factors.count; i++) {
        const Factor *factor = planner->group->factors.items[i];
        if (is_streamed(planner, factor))
            bytes = OF(ADD, bytes,
                       WITH(MULTIPLY, count_loaders(planner, sizes, factor, false),
                            (double)factor->buffer->stage_bytes));
    }
    const Formula *caches = WITH(DIVIDE, OF(MULTIPLY, bytes, sizes->depth),
                                 depth_step(planner) * (double)planner->gpu->level2_bytes);
    const Formula *excess = WITH(MINIMUM, WITH(MAXIMUM, WITH(SUBTRACT, caches, kept), 0), 1);
    return WITH(MULTIPLY, excess, costs.uncached);
}

static void measure_loads(const Planner *planner, const ChainSizes *sizes, Trip *trip) {
    Context *context = planner->context;
    const GroupPlan *group = planner->group;
    const Formula *drift = cluster_size(group->cluster) == 1 ? drift_waste(planner, sizes) : NULL;
    /* Requests that straddle lines gain nothing from those of neighbours. */
    double straddling =
        (1 + costs.split_lines) * fmax(1, level2_rate(group) / costs.level2_to_pairs) - 1;
    trip->fetched = formula_number(context, 0);
    for (int i = 0; i < group->factors.count; i++) {
        const Factor *factor = group->factors.items[i];
        if (!is_streamed(planner, factor))
            continue;
        double bytes = stage_weight(planner, factor);
        double own = bytes / (factor->sliced_axis ? group->cluster.sides[factor->side].size : 1);
        const Formula *waste = WITH(MULTIPLY, straddles_lines(planner, factor, sizes), straddling);
        if (drift) {
            const Formula *sharers = WITH(MAXIMUM, count_loaders(planner, sizes, factor, true), 1);
            const Formula *unshared = OF(DIVIDE, formula_number(context, costs.unshared), sharers);
            waste = OF(MAXIMUM, waste, OF(MAXIMUM, unshared, drift));
        }
        trip->loaded += bytes;
        trip->fetched = OF(ADD, trip->fetched, WITH(MULTIPLY, WITH(ADD, waste, 1), own));
    }
}

static Trip measure_trip(const Planner *planner, const ChainSizes *sizes) {
    Trip trip = {0};
    double in_parts = 0;
    for (int i = 0; i < planner->contractions.count; i++) {
        const GroupMma *each = planner->contractions.items[i];
        double rows = (double)(INT64_C(1) << each->product.rows.count), depth = (double)each->depth;
        trip.products +=
            rows * each->columns * depth / (planner->gpu->rates.matrix * each->unit->rate);
        int parts = each->part_columns ? each->columns / each->part_columns : 1;
        in_parts += each->part_columns ? parts_cycles(planner, each) : 0;
        trip.reading += rows / each->unit->rows * (parts * each->unit->rows + each->columns) *
                        depth * element_bytes(each->unit->left);
    }
    trip.products = fmax(trip.products, fmax(in_parts, gathering_cycles(planner)));
    measure_loads(planner, sizes, &trip);
    return trip;
}

/* Of one group, after its last product. */
typedef struct {
    double computing, storing; /* cycles */
    double held;               /* the share of the latter that can wait for the next program */
} Epilogue;

static Epilogue measure_epilogue(const Planner *planner, const Op *chain) {
    int64_t sums = tile_elements(planner->plan, &result_of(chain)->shape);
    double operations = 0, bytes = 0, pieces = 0, held = 0;
    for (const Op *op = chain->next; op; op = op->next) {
        const GroupStep *step = step_of(planner, op);
        if (step->pieces) {
            int64_t columns = step->thread_loop->extents.at[step->pieces->column_axis];
            pieces += (double)divide_up(owned_columns(planner, columns), step->pieces->columns);
            held = step->pieces->held / (step->pieces->held + 1.0);
        }
        bytes += op->code == OP_STORE ? element_bytes(op->tensor->type) : 0;
        if (op->results.count && op->code != OP_VIEW && op->code != OP_CONVERT &&
            is_float(result_of(op)->type) &&
            tile_elements(planner->plan, &result_of(op)->shape) == sums)
            operations += step_of(planner, op)->factors.count ? STAGED_OPERATIONS
                          : op->code == OP_LOAD               ? LOAD_OPERATIONS
                          : opcode_has(op->code, PRELUDE)     ? FUNCTION_OPERATIONS
                                                              : 1;
    }
    double own = (double)sums / planner->group->cluster.parts;
    if (planner->thread_bits == WARPGROUP_THREAD_BITS)
        own *= costs.one_warpgroup;
    return (Epilogue){own * operations / planner->gpu->rates.scalar,
                      fmax(own * bytes / costs.storing, pieces * costs.piece), held};
}

/* How many clusters there are to run. */
static const Formula *count_shares(const Planner *planner, const ChainSizes *sizes) {
    Context *context = planner->context;
    const Formula *shares = formula_number(context, 1);
    for (int i = 0; i < planner->loop->counters.count; i++)
        shares = OF(MULTIPLY, shares, count_along(planner, sizes, i));
    return shares;
}

/* A cluster lies within one of the GPU's sets of 16 or 18 multiprocessors, and only pairs are sure
 * to get the few that belong to no full set. */
static const Formula *clusters_at_once(const Planner *planner, const ChainSizes *sizes) {
    const double usable = 0.91;
    Context *context = planner->context;
    int size = cluster_size(planner->group->cluster), in_set = SET_SIZE / size;
    double each = size > 2 ? SET_SIZE / usable / in_set : size;
    return size == 1 ? sizes->multiprocessors
                     : WITH(MAXIMUM, WITH(DIVIDE_DOWN, sizes->multiprocessors, each), 1);
}

/* The cycles of a program's loop, and what they would be if it never waited for the cache. */
typedef struct {
    const Formula *whole, *busy;
} LoopCycles;

/* `load` is how many programs there are for each multiprocessor. */
static LoopCycles loop_cycles(const Planner *planner, Trip trip, const Formula *trips,
                              const Formula *load) {
    Context *context = planner->context;
    const GroupPlan *group = planner->group;
    double least =
        costs.least_trip + (planner->thread_bits > WARPGROUP_THREAD_BITS) * costs.second_warpgroup;
    double alone = fmax(fmax(trip.products, trip.reading / costs.shared),
                        fmax(trip.loaded / costs.intake, least));
    bool adds_parts = step_of(planner, lone_chain(planner))->adds_parts;
    alone = fmax(alone, (costs.load + adds_parts * held_cycles) / fmax(group->stages - 1, 1));
    alone *= !adds_parts && group->stages < ENOUGH_STAGES ? costs.short_ring : 1;
    alone += patch_size(group->cluster) > 1 ? costs.multicast : 0;
    const Formula *fetching =
        WITH(DIVIDE, OF(MULTIPLY, trip.fetched, WITH(MINIMUM, load, 1)), level2_rate(group));
    const Formula *contention = WITH(MULTIPLY, WITH(MINIMUM, fetching, alone), costs.contention);
    return (LoopCycles){OF(MULTIPLY, trips, OF(ADD, WITH(MAXIMUM, fetching, alone), contention)),
                        OF(MULTIPLY, trips, WITH(ADD, contention, alone))};
}

/* From one program's start to the next one's. `restart` is for a group that runs only one. */
static const Formula *round_formula(const Planner *planner, LoopCycles loop, Epilogue epilogue,
                                    double restart) {
    Context *context = planner->context;
    const GroupPlan *group = planner->group;
    double whole = epilogue.computing + epilogue.storing;
    if (group->teams > 1) /* a team's epilogue has the other's loop to hide behind */
        return OF(MAXIMUM, loop.whole,
                  WITH(DIVIDE, WITH(ADD, loop.whole, whole * costs.team_epilogue), 2));
    if (!group->persistent)
        return WITH(ADD, loop.whole, restart);
    /* The producers go on loading while the threads store, at about half their rate. */
    double pause =
        group->seamless ? whole - epilogue.held * epilogue.storing + costs.holding : whole;
    return WITH(MAXIMUM, OF(MAXIMUM, WITH(ADD, loop.whole, pause / 2), WITH(ADD, loop.busy, pause)),
                whole);
}

const Formula *chain_cost(const Planner *planner, const ChainSizes *sizes) {
    Context *context = planner->context;
    const GroupPlan *group = planner->group;
    int size = cluster_size(group->cluster);
    const Formula *trips = WITH(
        DIVIDE_UP, OF(MULTIPLY, sizes->taps, WITH(DIVIDE_UP, sizes->depth, depth_step(planner))),
        group->cluster.parts);
    const Formula *shares = count_shares(planner, sizes);
    const Formula *rounds = OF(DIVIDE_UP, shares, clusters_at_once(planner, sizes));
    const Formula *load = OF(DIVIDE, WITH(MULTIPLY, shares, size), sizes->multiprocessors);

    Trip trip = measure_trip(planner, sizes);
    LoopCycles loop = loop_cycles(planner, trip, trips, load);
    Epilogue epilogue = measure_epilogue(planner, lone_chain(planner));
    double ends = costs.start + (size > 1) * costs.cluster_start + epilogue.computing +
                  epilogue.storing +
                  (group->split ? (double)group->split->bytes / costs.sending : 0);
    const Formula *path = OF(
        ADD, OF(MULTIPLY, WITH(SUBTRACT, rounds, 1), round_formula(planner, loop, epilogue, ends)),
        WITH(ADD, loop.whole, ends));

    /* The cache's power tells only in a kernel of several rounds. */
    const Formula *later = WITH(MAXIMUM, WITH(SUBTRACT, load, 1), 0);
    const Formula *power =
        OF(ADD, OF(MULTIPLY, later, WITH(MULTIPLY, trip.fetched, costs.level2_power)),
           WITH(MULTIPLY, load, trip.reading * costs.shared_power));
    return OF(ADD, path, OF(MULTIPLY, trips, power));
}
