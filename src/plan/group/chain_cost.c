/* The time of a loop whose programs are each a lone_chain, as a formula of its counts.
 *
 * Two things bound it. The programs run in rounds, and each iteration takes as long as the busiest
 * of tensor cores, shared memory and the level 2 cache. And a card that is busy throughout lowers
 * its clock to keep within its power, so that then only the sum of all work counts, however it is
 * shared out. The constants were fitted to an H200. */
#include "plan/group/search.h"

#include <math.h>

/* clang-format off */
static const struct {
    double start, cluster_start;  /* cycles, from one kernel's end to the next's first product */
    double least_trip;            /* the cycles of an iteration's waits and releases */
    double shared, intake, level2; /* bytes in a cycle: read by wgmma, written by the copy engine,
                                    * and sent to each multiprocessor when all ask at once */
    double split_lines;           /* the added cost of rows that straddle cache lines */
    double overlap;               /* how much of the lesser of two costs shows */
    double storing, sending;      /* bytes in a cycle: of results, and of partial sums */
    double gap, exposed;          /* between programs: cycles, and the epilogue's share that shows */
    double product_power, shared_power, level2_power; /* in cycles, for one cycle or byte of each */
} costs = {
.start = 3900, .cluster_start = 730, .least_trip = 320, .shared = 93, .intake = 73, .level2 = 99, .split_lines = 1.7, .overlap = 0.16, .storing = 18, .sending = 17, .gap = 140, .exposed = 1.1, .product_power = 0.057, .shared_power = 0.0017, .level2_power = 0.0004
};
/* clang-format on */

enum { LINE_BYTES = 128, FUNCTION_OPERATIONS = 10, LOAD_OPERATIONS = 20, STAGED_OPERATIONS = 2 };
static const double load_cycles = 1500; /* from a stage's release until it is full again */

#define OF(kind, a, b) formula_of(context, FORMULA_##kind, a, b)
#define WITH(kind, a, b) formula_with(context, FORMULA_##kind, a, b)

/* One iteration of one group. */
typedef struct {
    double products, reading, loaded; /* cycles, bytes and bytes */
    const Formula *fetched;           /* the bytes that it asks of the cache */
} Trip;

/* 1 if the rows of a factor's tensor are likely to start off the cache's lines, else 0. */
static const Formula *straddles_lines(const Planner *planner, const Factor *factor,
                                      const ChainSizes *sizes) {
    Context *context = planner->context;
    const Span *span = factor->source->shape.axes[factor->buffer->format.inner].span;
    if (!span)
        return formula_number(context, 0);
    const Formula *row = span->loop == planner->loop ? sizes->counts[span->counter] : sizes->depth;
    double line = (double)LINE_BYTES / element_bytes(factor->source->type);
    return OF(SUBTRACT, WITH(DIVIDE_UP, row, line), WITH(DIVIDE_DOWN, row, line));
}

/* What a warpgroup takes for an iteration by itself: it waits for each part, and loads its scales.
 */
static double parts_cycles(const Planner *planner, const GroupMma *contraction) {
    enum { PART_WAIT = 150, SCALE_CYCLES = 20 };
    const MatrixUnit *unit = contraction->unit;
    const ThreadLoop *sums = step_of(planner, contraction->op)->thread_loop;
    double terms = contraction->promotes ? fmin(unit->most_terms, (double)contraction->depth)
                                         : (double)contraction->depth;
    double parts = 2.0 * live_registers(&sums->layout, &sums->extents) / contraction->part_columns *
                   (double)contraction->depth / terms;
    double cycles =
        parts *
        (PART_WAIT + contraction->part_columns *
                         (0.5 + unit->rows * terms / (planner->gpu->rates.matrix * unit->rate)));
    for (const Op *op = contraction->op->parent->first; op; op = op->next) {
        const ThreadLoop *load = op->code == OP_LOAD ? step_of(planner, op)->thread_loop : NULL;
        if (load && !step_of(planner, op)->loaded_ahead)
            cycles += SCALE_CYCLES * (register_count(&load->layout) >>
                                      __builtin_popcount((unsigned)repeated_registers(
                                          planner->plan, op, &load->layout)));
    }
    return cycles;
}

static Trip measure_trip(const Planner *planner, const ChainSizes *sizes) {
    Context *context = planner->context;
    const GroupPlan *group = planner->group;
    Trip trip = {.fetched = formula_number(context, 0)};
    for (int i = 0; i < planner->contractions.count; i++) {
        const GroupMma *each = planner->contractions.items[i];
        double rows = (double)(INT64_C(1) << each->product.rows.count), depth = (double)each->depth;
        trip.products +=
            rows * each->columns * depth / (planner->gpu->rates.matrix * each->unit->rate);
        int parts = each->part_columns ? each->columns / each->part_columns : 1;
        if (each->part_columns)
            trip.products = fmax(trip.products, parts_cycles(planner, each));
        trip.reading += rows / each->unit->rows * (parts * each->unit->rows + each->columns) *
                        depth * element_bytes(each->unit->left);
    }
    for (int i = 0; i < group->factors.count; i++) {
        const Factor *factor = group->factors.items[i];
        if (factor->feed != FEED_BULK || factor->place->parent == planner->body)
            continue;
        double bytes = (double)factor->buffer->stage_bytes;
        double own = factor->sliced_axis ? bytes / group->cluster.size : bytes;
        trip.loaded += bytes;
        const Formula *waste =
            WITH(MULTIPLY, straddles_lines(planner, factor, sizes), own * costs.split_lines);
        trip.fetched = OF(ADD, trip.fetched, WITH(ADD, waste, own));
    }
    return trip;
}

/* Of one group, from its last product to its last store. */
static double epilogue_cycles(const Planner *planner, const Op *chain) {
    int64_t sums = tile_elements(planner->plan, &result_of(chain)->shape);
    double operations = 0, bytes = 0;
    for (const Op *op = chain->next; op; op = op->next) {
        bytes += op->code == OP_STORE ? element_bytes(op->tensor->type) : 0;
        if (op->results.count && op->code != OP_VIEW && op->code != OP_CONVERT &&
            is_float(result_of(op)->type) &&
            tile_elements(planner->plan, &result_of(op)->shape) == sums)
            operations += step_of(planner, op)->factors.count ? STAGED_OPERATIONS
                          : op->code == OP_LOAD               ? LOAD_OPERATIONS
                          : opcode_has(op->code, PRELUDE)     ? FUNCTION_OPERATIONS
                                                              : 1;
    }
    double own = (double)sums / (planner->group->split ? planner->group->cluster.size : 1);
    return own * (bytes / costs.storing + operations / planner->gpu->rates.scalar);
}

/* The greater, and a part of the lesser. */
static const Formula *overlapped(Context *context, const Formula *a, const Formula *b) {
    return OF(ADD, OF(MAXIMUM, a, b), WITH(MULTIPLY, OF(MINIMUM, a, b), costs.overlap));
}

/* How many clusters there are to run. */
static const Formula *count_shares(const Planner *planner, const ChainSizes *sizes) {
    Context *context = planner->context;
    Cluster cluster = planner->group->cluster;
    const Formula *shares = formula_number(context, 1);
    for (int i = 0; i < planner->loop->counters.count; i++) {
        Counter counter = planner->loop->counters.items[i];
        double step = counter.span ? (double)planner->plan->spans[counter.span->id].size
                                   : fabs((double)counter.step);
        step *= i == cluster.counter ? cluster.size : 1;
        shares = OF(MULTIPLY, shares, WITH(DIVIDE_UP, sizes->counts[i], step));
    }
    return shares;
}

/* A cluster lies within one of the GPU's sets of 16 or so multiprocessors, so large ones leave some
 * idle. */
static const Formula *clusters_at_once(const Planner *planner, const ChainSizes *sizes) {
    Context *context = planner->context;
    int size = planner->group->cluster.size;
    return size == 1
               ? sizes->multiprocessors
               : WITH(MAXIMUM,
                      WITH(DIVIDE_DOWN, sizes->multiprocessors, size * (size > 2 ? 1.09 : 1)), 1);
}

const Formula *chain_cost(const Planner *planner, const ChainSizes *sizes) {
    Context *context = planner->context;
    const GroupPlan *group = planner->group;
    const Op *chain = lone_chain(planner);
    Counter inner = chain->counters.items[0];
    int size = group->cluster.size, parts = group->split ? size : 1;
    double step =
        inner.span ? (double)planner->plan->spans[inner.span->id].size : fabs((double)inner.step);
    const Formula *trips = WITH(DIVIDE_UP, sizes->depth, step * parts);
    const Formula *shares = count_shares(planner, sizes), *room = clusters_at_once(planner, sizes);
    const Formula *rounds = OF(DIVIDE_UP, shares, room);
    const Formula *load = OF(DIVIDE, WITH(MULTIPLY, shares, size), sizes->multiprocessors);

    Trip trip = measure_trip(planner, sizes);
    double alone = fmax(fmax(trip.products, trip.reading / costs.shared),
                        fmax(trip.loaded / costs.intake, costs.least_trip));
    alone = fmax(alone, load_cycles / fmax(group->stages - 1, 1));
    const Formula *fetching =
        WITH(DIVIDE, OF(MULTIPLY, trip.fetched, WITH(MINIMUM, load, 1)), costs.level2);
    const Formula *loop =
        OF(MULTIPLY, trips, overlapped(context, fetching, formula_number(context, alone)));

    double epilogue = epilogue_cycles(planner, chain);
    double start = costs.start + (size > 1) * costs.cluster_start;
    double last = epilogue + (group->split ? (double)group->split->bytes / costs.sending : 0);
    /* A team's epilogue has the other's loop to hide behind; groups that split a depth start anew.
     */
    const Formula *round =
        group->teams > 1
            ? WITH(MAXIMUM, loop, epilogue)
            : WITH(ADD, loop, group->split ? start + last : costs.gap + costs.exposed * epilogue);
    const Formula *path =
        OF(ADD, OF(MULTIPLY, WITH(SUBTRACT, rounds, 1), round), WITH(ADD, loop, start + last));

    const Formula *power =
        WITH(ADD, WITH(MULTIPLY, trip.fetched, costs.level2_power),
             trip.products * costs.product_power + trip.reading * costs.shared_power);
    const Formula *work = OF(MULTIPLY, load, OF(MULTIPLY, trips, power));
    return OF(ADD, path, work);
}
