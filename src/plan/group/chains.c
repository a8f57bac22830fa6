/* The plans of a program that is one chained loop and its epilogue, as a layer of a network is.
 *
 * Which is best depends on the exact sizes, which only the launch knows: on how the tiles divide
 * them, and how many rounds the programs then take. So this plans every form, costs each at samples
 * of the sizes that the classes allow, and keeps the few that between them serve those best. */
#include "plan/group/search.h"

#include "prep/rewrite.h"

#include <math.h>

enum {
    MOST_SAMPLES = 1024,
    MOST_RIVALS = 96,
    LEAST_LARGE_SIZE = 257,
    LEAST_SAMPLE = 32, /* of a count that has no class */
    LARGEST_SAMPLE = 16384,
    /* With less to multiply, groups lose more by waiting for each other than multicast saves. */
    LEAST_MULTICAST_SUMS = 64 * 96,
    LEAST_STAGE_BYTES = 24 * 1024, /* a smaller one is not worth its mbarriers */
};
/* A further rival must save this share of the mean time. */
static const double least_gain = 0.00003;

/* In the instruction's terms, for all of a team's sums together. Columns end with 0. */
static const struct TileFamily {
    int rows, thread_bits;
    bool teams;
    bool shaped; /* it is also tried in the cluster_shapes */
    int columns[14];
} families[] = {
    {128, 8, false, true, {256, 224, 208, 192, 176, 160, 144, 128, 112, 96, 80, 64, 32}},
    {128, 8, false, false, {240, 168, 152, 136, 120, 88}},
    {256, 8, false, true, {192, 160, 128, 64}},
    {256, 8, false, false, {152, 144, 112, 96, 88}},
    {64, 7, false, true, {192, 160, 128, 96, 64, 32}},
    {128, 7, true, false, {192, 160, 128, 96}},
};

/* Beside pairs. These are for programs that are too few to fill the GPU with larger tiles. */
static const struct ClusterShape {
    int sides[2], parts, most_sums;
} cluster_shapes[] = {
    {{1, 1}, 2, 128 * 192}, {{1, 1}, 3, 128 * 160}, {{1, 1}, 4, 128 * 160}, {{1, 1}, 8, 128 * 128},
    {{2, 2}, 1, 128 * 208}, {{4, 2}, 1, 128 * 128}, {{2, 4}, 1, 128 * 128}, {{2, 1}, 2, 128 * 160},
    {{1, 2}, 2, 128 * 160}, {{2, 1}, 3, 128 * 64},  {{1, 2}, 3, 128 * 64},  {{2, 2}, 2, 128 * 128},
};

typedef struct {
    Planner planner;
    double *costs; /* by sample: the logarithm of its cycles */
    double gain;   /* what it would save as the next rival, when that was last worked out */
} Chain;
typedef LIST(Chain) Chains;

static bool has_same_sizes(const Search *search, const Planner *a, const Planner *b) {
    bool same = a->thread_bits == b->thread_bits && a->form.swapped == b->form.swapped &&
                a->form.teams == b->form.teams;
    for (int i = 0; i < search->free.count; i++)
        same &= a->plan->spans[search->free.items[i]->id].size ==
                b->plan->spans[search->free.items[i]->id].size;
    return same;
}

static bool add_chain(Chains *chains, Planner *planner) {
    if (!plan_candidate(planner) || !lone_chain(planner) || planner->spills_registers)
        return false;
    int64_t asked = planner->plan->options->cluster;
    if (asked == OPTION_AUTO || asked == cluster_size(planner->group->cluster))
        PUSH(planner->context, *chains, ((Chain){*planner, .gain = INFINITY}));
    return true;
}

/* Tries pairs of groups along each counter. `sides` receives two that share different factors, or
 * that have size 1 where there are none. */
static void add_pairs(const Search *search, Chains *chains, Planner planner,
                      struct ClusterSide *sides) {
    for (int counter = search->loop->counters.count - 1; counter >= 0; counter--) {
        planner.form.cluster.sides[0] = (struct ClusterSide){counter, 2};
        Planner paired = planner;
        if (!add_chain(chains, &paired))
            continue;
        int side = paired.group->factors.items[0]->sliced_axis != 0;
        if (sides[side].size == 1)
            sides[side] = planner.form.cluster.sides[0];
    }
}

static void add_clusters(const Search *search, Chains *chains, Planner planner, bool shaped) {
    for (int i = 0; i < chains->count; i++)
        if (has_same_sizes(search, &chains->items[i].planner, &planner))
            return;
    Planner alone = planner;
    if (!add_chain(chains, &alone))
        return;
    const PlanOptions *options = planner.plan->options;
    Cluster pairs = NO_CLUSTER;
    if (options->cluster != OPTION_AUTO || program_size(&planner) >= LEAST_MULTICAST_SUMS)
        add_pairs(search, chains, planner, pairs.sides);
    for (int i = 0; i < COUNT_OF(cluster_shapes) && shaped; i++) {
        const struct ClusterShape *shape = &cluster_shapes[i];
        Planner clustered = planner;
        Cluster *cluster = &clustered.form.cluster;
        bool suits = shape->parts == 1 || options->split == OPTION_AUTO;
        for (int side = 0; side < 2; side++) {
            cluster->sides[side] =
                (struct ClusterSide){pairs.sides[side].counter, shape->sides[side]};
            suits &= shape->sides[side] == 1 || pairs.sides[side].size > 1;
        }
        cluster->parts = shape->parts;
        if (suits &&
            (program_size(&planner) <= shape->most_sums || options->cluster != OPTION_AUTO))
            add_chain(chains, &clustered);
    }
}

static void add_tile(Search *search, Chains *chains, const struct TileFamily *family, int columns,
                     bool swapped) {
    int thread_bits = search->plan->options->warps == OPTION_AUTO ? family->thread_bits
                                                                  : asked_thread_bits(search);
    int depth_bytes = (family->rows + columns) * 128 < LEAST_STAGE_BYTES ? 256 : 128;
    size_products(search, swapped ? columns : family->rows, swapped ? family->rows : columns,
                  depth_bytes);
    Planner planner = new_candidate(search, thread_bits);
    planner.form = (ProductForm){
        .lone = true, .swapped = swapped, .teams = family->teams, .cluster = NO_CLUSTER};
    add_clusters(search, chains, planner, family->shaped);
}

/* The loop that holds all the program's products, if there are no others but round it; or NULL. */
static const Op *product_loop(const Search *search) {
    const Op *loop = search->loop;
    EACH_OP(op, search->loop->regions[0]) {
        if (op->regions[0] && (op->code != OP_FOR || op->parent->owner != loop))
            return NULL;
        loop = op->regions[0] ? op : loop;
        if (op->code == OP_REDUCE)
            return NULL;
    }
    EACH_OP(op, search->loop->regions[0])
        if (op->code == OP_MMA && op->parent->owner != loop)
            return NULL;
    return loop == search->loop ? NULL : loop;
}

static const Formula *count_taps(const Search *search, const Estimator *estimator,
                                 const Op *inner) {
    Context *context = search->plan->context;
    const Formula *taps = formula_number(context, 1);
    for (const Op *loop = inner->parent->owner; loop != search->loop; loop = loop->parent->owner)
        taps = formula_of(context, FORMULA_MULTIPLY, taps, trips_formula(estimator, loop, 1));
    return taps;
}

/* The least that a count may be, in a class whose top is `most`. */
static double least_count(const Plan *plan, const Op *loop, int counter, int64_t most) {
    const SizeHint *const *hints = plan->version->hints_by_value;
    const SizeHint *hint = hints ? hints[operand(loop, 2 * counter + 1)->id] : NULL;
    if (hint && is_number(operand(loop, 2 * counter), 0))
        return fmin(hint->least + 1, hint->most);
    if (most < INT32_MAX)
        return floor((double)most / 4) + 1;
    return expected_count(plan, loop, counter, false) >= TYPICAL_LARGE_SIZE ? LEAST_LARGE_SIZE
                                                                            : LEAST_SAMPLE;
}

/* Evenly spread over the logarithms of the count's class, and apart from other counts' samples. */
static int64_t sample_count(const Plan *plan, const Op *loop, int counter, int number, int sample) {
    Estimator estimator = plan_estimator(plan);
    const Formula *real = count_formula(&estimator, loop, counter);
    if (real->kind == FORMULA_NUMBER)
        return (int64_t)fmin(fmax(real->number, 1), INT32_MAX);
    int64_t top = expected_count(plan, loop, counter, true);
    double most = top < INT32_MAX ? (double)top : LARGEST_SAMPLE;
    double least = least_count(plan, loop, counter, top);
    double place = fmod((sample + 1) * sqrt(number * number + 2), 1);
    double count = least * pow(most / least, place);
    /* Sizes are mostly round numbers. */
    int64_t granule = INT64_C(1) << larger(bits_for((int64_t)count) - 2 - sample % 4, 0);
    return smaller(round_up((int64_t)count, granule), top);
}

static void cost_at_samples(const Search *search, const Op *inner, Chains *chains, int sampled) {
    Context *context = search->plan->context;
    int counters = search->loop->counters.count;
    const Formula **words = NEW_ARRAY(context, const Formula *, counters + 1);
    int64_t *samples = NEW_ARRAY(context, int64_t, sampled * (counters + 1));
    for (int i = 0; i <= counters; i++) {
        words[i] = formula_leaf(context, (Formula){FORMULA_WORD, .word = i, .type = TYPE_I64});
        for (int sample = 0; sample < sampled; sample++)
            samples[sample * (counters + 1) + i] = sample_count(
                search->plan, i < counters ? search->loop : inner, i < counters ? i : 0, i, sample);
    }
    double taps = 1;
    for (const Op *loop = inner->parent->owner; loop != search->loop; loop = loop->parent->owner)
        taps *= expected_trips(search->plan, loop, 0);
    ChainSizes sizes = {words, words[counters], formula_number(context, taps),
                        formula_number(context, search->gpu->multiprocessors)};
    Sizes *launches = NEW_ARRAY(context, Sizes, sampled);
    for (int sample = 0; sample < sampled; sample++)
        launches[sample].words = samples + sample * (counters + 1);
    for (Chain *chain = chains->items; chain < chains->items + chains->count; chain++) {
        chain->costs = NEW_ARRAY(context, double, sampled);
        evaluate_at_each(context, chain_cost(&chain->planner, &sizes), launches, sampled,
                         chain->costs);
        for (int sample = 0; sample < sampled; sample++)
            chain->costs[sample] = log(chain->costs[sample]);
    }
}

/* The chain that does most for the samples, given their `least` costs so far, which it lowers; or
 * NULL if none does enough. Gains only fall, so most need not be worked out again. */
static const Chain *next_rival(const Chains *chains, double *least, int sampled) {
    const Chain *best = NULL;
    double best_gain = least_gain * sampled;
    for (Chain *chain = chains->items; chain < chains->items + chains->count; chain++) {
        if (chain->gain <= best_gain)
            continue;
        chain->gain = 0;
        for (int sample = 0; sample < sampled; sample++)
            chain->gain += fmax(least[sample] - chain->costs[sample], 0);
        if (chain->gain > best_gain) {
            best = chain;
            best_gain = chain->gain;
        }
    }
    for (int sample = 0; best && sample < sampled; sample++)
        least[sample] = fmin(least[sample], best->costs[sample]);
    return best;
}

static ChainSizes launch_sizes(const Search *search, const Op *inner) {
    Context *context = search->plan->context;
    Estimator estimator = plan_estimator(search->plan);
    ChainSizes sizes = {
        NEW_ARRAY(context, const Formula *, search->loop->counters.count),
        count_formula(&estimator, inner, 0), count_taps(search, &estimator, inner),
        formula_leaf(context, (Formula){FORMULA_WORKERS, .name = "multiprocessors"})};
    for (int i = 0; i < search->loop->counters.count; i++)
        sizes.counts[i] = count_formula(&estimator, search->loop, i);
    return sizes;
}

static bool has_fixed_sizes(const Search *search, const Op *inner) {
    ChainSizes sizes = launch_sizes(search, inner);
    bool fixed = sizes.depth->kind == FORMULA_NUMBER;
    for (int i = 0; i < search->loop->counters.count; i++)
        fixed &= sizes.counts[i]->kind == FORMULA_NUMBER;
    return fixed;
}

static void adopt_rivals(const Search *search, const Op *inner, const Chains *chains, int sampled,
                         LoopPlan *loop) {
    Context *context = search->plan->context;
    ChainSizes sizes = launch_sizes(search, inner);
    Choice *choice = MAKE(context, Choice, loop->loop->position.line, .kept = EVERY_ALTERNATIVE);
    double least[MOST_SAMPLES];
    for (int sample = 0; sample < sampled; sample++)
        least[sample] = log(1e30);
    for (const Chain *next;
         choice->alternatives.count < MOST_RIVALS && (next = next_rival(chains, least, sampled));) {
        const Planner *planner = &next->planner;
        bool first = choice->alternatives.count == 0;
        Plan *plan = first ? search->plan : planner->plan;
        LoopPlan *own = first ? loop : MAKE(context, LoopPlan, loop->loop, .reason = loop->reason);
        adopt_candidate(search, planner, plan, own);
        PUSH(context, choice->alternatives,
             ((Alternative){describe_candidate(planner), .cost = chain_cost(planner, &sizes),
                            .plan = plan, .loop = own}));
    }
    loop->choice = choice->alternatives.count > 1 ? choice : NULL;
}

bool plan_chains(Search *search, LoopPlan *loop) {
    const Op *inner = product_loop(search);
    if (!inner || !search->gpu->moves_registers)
        return false;
    Chains chains = {0};
    for (int i = 0; i < COUNT_OF(families); i++)
        for (const int *columns = families[i].columns; *columns; columns++)
            for (int swapped = 0; swapped < 2; swapped++)
                add_tile(search, &chains, &families[i], *columns, swapped);
    if (!chains.count)
        return false;
    int sampled = has_fixed_sizes(search, inner) ? 1 : MOST_SAMPLES;
    cost_at_samples(search, inner, &chains, sampled);
    adopt_rivals(search, inner, &chains, sampled, loop);
    return true;
}
