/* The plans that a loop with products keeps beside its best, for the launch to pick among. A lone
 * chain has its own, in chains.c. */
#include "plan/group/search.h"

enum { RIVALS = 3 };

/* Of those with programs no larger than this, the best if each has a multiprocessor to itself. */
static const Planner *cheapest_alone(const Search *search, int64_t size) {
    const Planner *best = NULL;
    double best_cycles = 0;
    for (int i = 0; i < search->candidates.count; i++) {
        const Planner *candidate = &search->candidates.items[i];
        double cycles = expected_programs(candidate) * round_cycles(candidate, 1);
        if (program_size(candidate) <= size && (!best || cycles < best_cycles)) {
            best = candidate;
            best_cycles = cycles;
        }
    }
    return best;
}

/* A program's cycles are taken to be linear in the length of its first inner `tiles` loop. */
static const Formula *round_formula(const Planner *planner, int together) {
    Context *context = planner->context;
    double cycles = round_cycles(planner, together);
    EACH_OP(op, planner->body) {
        const Span *span = op->code == OP_FOR ? op->counters.items[0].span : NULL;
        SpanPlan *own = span ? &planner->plan->spans[span->id] : NULL;
        if (!own || own->most <= SIZED_AXIS || own->exact)
            continue;
        double count = (double)own->count;
        own->count *= 2;
        double slope = (round_cycles(planner, together) - cycles) / count;
        own->count /= 2;
        Estimator estimator = plan_estimator(planner->plan);
        return formula_with(
            context, FORMULA_ADD,
            formula_with(context, FORMULA_MULTIPLY, count_formula(&estimator, op, 0), slope),
            cycles - slope * count);
    }
    return formula_number(context, cycles);
}

/* Its programs run in rounds, one on each multiprocessor. */
static const Formula *cost_formula(const Planner *planner) {
    Context *context = planner->context;
    Estimator estimator = plan_estimator(planner->plan);
    const Formula *workers =
        formula_leaf(context, (Formula){FORMULA_WORKERS, .name = "multiprocessors"});
    const Formula *rounds = formula_of(context, FORMULA_DIVIDE_UP,
                                       trips_formula(&estimator, planner->loop, 1), workers);
    const Formula *later = formula_with(context, FORMULA_ADD, rounds, -1);
    return formula_of(context, FORMULA_ADD, round_formula(planner, 1),
                      formula_of(context, FORMULA_MULTIPLY, later,
                                 round_formula(planner, planner->group->resident)));
}

static void add_alternative(Choice *choice, const Planner *planner, const Plan *plan,
                            const LoopPlan *loop) {
    PUSH(planner->context, choice->alternatives,
         ((Alternative){describe_candidate(planner), .cost = cost_formula(planner), .plan = plan,
                        .loop = loop}));
}

/* A large side may be anything from 257 up, so how well its programs fill the GPU shows only at the
 * launch, which picks among plans with programs up to these sizes. A product with two such sides
 * gets the next smaller tile, a half and a quarter. With one such side, narrow tiles are only for
 * filling the GPU, so a stream or a lone product gets wider ones. Returns how many. */
static int find_rival_sizes(const Search *search, const Planner *best, int64_t *sizes) {
    int64_t size = program_size(best);
    int open_sides = 0;
    for (int i = 0; i < search->free.count; i++)
        open_sides += search->free.items[i]->loop == search->loop &&
                      span_plan(search, search->free.items[i])->most > SIZED_AXIS;
    for (int i = 0; i < RIVALS; i++)
        sizes[i] = open_sides > 1 ? (size >> i) - !i : saturating_product(size, 2 << i);
    bool narrowed = expected_programs(best) <= 2 * search->gpu->multiprocessors && size < 128;
    bool widens = open_sides && (is_open_stream(best) || best->contractions.count == 1 || narrowed);
    return search->gpu->units.count && (open_sides > 1 || widens) ? RIVALS : 0;
}

void add_rival_plans(const Search *search, const Planner *best, LoopPlan *loop) {
    int64_t sizes[RIVALS];
    int count = find_rival_sizes(search, best, sizes);
    if (!count)
        return;
    Choice *choice = NEW(best->context, Choice);
    *choice = (Choice){loop->loop->position.line, .kept = EVERY_ALTERNATIVE};
    add_alternative(choice, best, search->plan, loop);
    const Planner *last = best;
    for (int i = 0; i < count; i++) {
        const Planner *next = cheapest_alone(search, sizes[i]);
        if (!next || next == last)
            continue;
        LoopPlan *rival = NEW(best->context, LoopPlan);
        *rival = (LoopPlan){loop->loop, .reason = loop->reason};
        adopt_candidate(search, next, next->plan, rival);
        add_alternative(choice, next, next->plan, rival);
        loop->choice = choice;
        last = next;
    }
}
