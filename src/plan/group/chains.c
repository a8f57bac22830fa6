/* The plans of a program that is one chained loop and its epilogue, as a layer of a network is.
 *
 * Which is best depends on the exact sizes, which only the launch knows: on how the tiles divide
 * them, and how many rounds the programs then take. So this plans every form, costs each at samples
 * of the sizes that the classes allow, and keeps the few that between them serve those best. */
#include "plan/group/search.h"

#include <math.h>

enum {
    SAMPLES = 256,
    MOST_RIVALS = 48,
    LEAST_LARGE_SIZE = 257,
    LEAST_SAMPLE = 32, /* of a count that has no class */
    LARGEST_SAMPLE = 16384,
    /* With less to multiply, groups lose more by waiting for each other than multicast saves. */
    LEAST_MULTICAST_SUMS = 128 * 96,
    LEAST_STAGE_BYTES = 24 * 1024, /* a smaller one is not worth its mbarriers */
};
/* A further rival must save this share of the mean time. */
static const double least_gain = 0.00005;

/* In the instruction's terms, for all of a team's sums together. Columns end with 0. */
static const struct TileFamily {
    int rows, thread_bits;
    bool teams;
    int columns[14];
} families[] = {
    {128, 8, false, {256, 224, 208, 192, 176, 160, 144, 128, 112, 96, 80, 64, 32}},
    {256, 8, false, {192}},
    {64, 7, false, {128, 96, 64, 32}},
    {128, 7, true, {192, 160, 128, 96}},
};

typedef struct {
    Planner planner;
    double cycles[SAMPLES];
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

static bool add_chain(Chains *chains, Planner planner) {
    if (!plan_candidate(&planner) || !lone_chain(&planner) || planner.spills_registers)
        return false;
    int64_t asked = planner.plan->options->cluster;
    if (asked == OPTION_AUTO || asked == planner.group->cluster.size)
        PUSH(planner.context, *chains, ((Chain){.planner = planner}));
    return true;
}

/* Without a cluster, and then with each. */
static void add_clusters(const Search *search, Chains *chains, Planner planner) {
    for (int i = 0; i < chains->count; i++)
        if (has_same_sizes(search, &chains->items[i].planner, &planner))
            return;
    if (!add_chain(chains, planner))
        return;
    bool multicasts = planner.plan->options->cluster != OPTION_AUTO ||
                      program_size(&planner) >= LEAST_MULTICAST_SUMS;
    for (int counter = 0; multicasts && counter < search->loop->counters.count; counter++) {
        planner.form.cluster = (Cluster){counter, 2};
        add_chain(chains, planner);
    }
    static const int parts[] = {2, 3, 4, MOST_CLUSTER_GROUPS};
    for (int i = 0; i < COUNT_OF(parts) && search->plan->options->split == OPTION_AUTO; i++) {
        planner.form.cluster = (Cluster){ALONG_DEPTH, parts[i]};
        add_chain(chains, planner);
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
    planner.form = (ProductForm){.lone = true, .swapped = swapped, .teams = family->teams};
    add_clusters(search, chains, planner);
}

/* The loop that holds all the program's products, if there are no others; or NULL. */
static const Op *product_loop(const Search *search) {
    const Op *loop = NULL;
    EACH_OP(op, search->loop->regions[0]) {
        if (op->regions[0] && (loop || op->code != OP_FOR))
            return NULL;
        loop = op->regions[0] ? op : loop;
        if (op->code == OP_REDUCE || (op->code == OP_MMA && op->parent->owner != loop))
            return NULL;
    }
    return loop;
}

/* Evenly spread over the logarithms of the count's class, and apart from other counts' samples. */
static int64_t sample_count(const Plan *plan, const Op *loop, int counter, int number, int sample) {
    Estimator estimator = plan_estimator(plan);
    const Formula *real = count_formula(&estimator, loop, counter);
    if (real->kind == FORMULA_NUMBER)
        return (int64_t)fmin(fmax(real->number, 1), INT32_MAX);
    int64_t top = expected_count(plan, loop, counter, true);
    bool open = top >= INT32_MAX,
         large = expected_count(plan, loop, counter, false) >= TYPICAL_LARGE_SIZE;
    double most = open ? LARGEST_SAMPLE : (double)top, least = !open   ? floor(most / 4) + 1
                                                               : large ? LEAST_LARGE_SIZE
                                                                       : LEAST_SAMPLE;
    double place = fmod((sample + 1) * sqrt(number * number + 2), 1);
    double count = least * pow(most / least, place);
    /* Sizes are mostly round numbers. */
    int64_t granule = INT64_C(1) << larger(bits_for((int64_t)count) - 2 - sample % 4, 0);
    return smaller(round_up((int64_t)count, granule), top);
}

static void cost_at_samples(const Search *search, const Op *inner, Chains *chains) {
    Context *context = search->plan->context;
    int counters = search->loop->counters.count;
    const Formula **words = NEW_ARRAY(context, const Formula *, counters + 1);
    int64_t *samples = NEW_ARRAY(context, int64_t, SAMPLES * (counters + 1));
    for (int i = 0; i <= counters; i++) {
        words[i] = formula_leaf(context, (Formula){FORMULA_WORD, .word = i, .type = TYPE_I64});
        for (int sample = 0; sample < SAMPLES; sample++)
            samples[sample * (counters + 1) + i] = sample_count(
                search->plan, i < counters ? search->loop : inner, i < counters ? i : 0, i, sample);
    }
    ChainSizes sizes = {words, words[counters],
                        formula_number(context, search->gpu->multiprocessors), false};
    for (int i = 0; i < chains->count; i++) {
        const Formula *cost = chain_cost(&chains->items[i].planner, &sizes);
        for (int sample = 0; sample < SAMPLES; sample++)
            chains->items[i].cycles[sample] =
                evaluate_formula(cost, &(Sizes){.words = samples + sample * (counters + 1)});
    }
}

/* The chain that does most for the samples, given their `least` cycles so far, which it lowers; or
 * NULL if none does enough. */
static const Chain *next_rival(const Chains *chains, double *least) {
    const Chain *best = NULL;
    double best_gain = least_gain * SAMPLES;
    for (int i = 0; i < chains->count; i++) {
        double gain = 0;
        for (int sample = 0; sample < SAMPLES; sample++)
            if (chains->items[i].cycles[sample] < least[sample])
                gain += log(least[sample] / chains->items[i].cycles[sample]);
        if (gain > best_gain) {
            best = &chains->items[i];
            best_gain = gain;
        }
    }
    for (int sample = 0; best && sample < SAMPLES; sample++)
        least[sample] = fmin(least[sample], best->cycles[sample]);
    return best;
}

static ChainSizes launch_sizes(const Search *search, const Op *inner) {
    Context *context = search->plan->context;
    Estimator estimator = plan_estimator(search->plan);
    ChainSizes sizes = {
        NEW_ARRAY(context, const Formula *, search->loop->counters.count),
        count_formula(&estimator, inner, 0),
        formula_leaf(context, (Formula){FORMULA_WORKERS, .name = "multiprocessors"}), true};
    for (int i = 0; i < search->loop->counters.count; i++)
        sizes.counts[i] = count_formula(&estimator, search->loop, i);
    return sizes;
}

static void adopt_rivals(const Search *search, const Op *inner, const Chains *chains,
                         LoopPlan *loop) {
    Context *context = search->plan->context;
    ChainSizes sizes = launch_sizes(search, inner);
    Choice *choice = MAKE(context, Choice, loop->loop->position.line, .kept = EVERY_ALTERNATIVE);
    double least[SAMPLES];
    for (int sample = 0; sample < SAMPLES; sample++)
        least[sample] = 1e30;
    for (const Chain *next;
         choice->alternatives.count < MOST_RIVALS && (next = next_rival(chains, least));) {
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
    cost_at_samples(search, inner, &chains);
    adopt_rivals(search, inner, &chains, loop);
    return true;
}
