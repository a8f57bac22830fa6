#include "plan/worker/search.h"

#include "base/integer.h"
#include "plan/tables.h"
#include "plan/worker/spans.h"
#include "target/gpu.h"

#include <math.h>
#include <string.h>

enum {
    LARGEST_SIZE = 16384,
    ROUNDS = 4,
    EFFORT = 60000,       /* operations costed in all, which keeps long kernels quick to plan */
    ENOUGH_PROGRAMS = 32, /* for the workers of a large machine */
};

/* Few programs leave workers idle, unless the launch can cut them smaller. */
static double idleness(const Search *search) {
    const Op *loop = search->loop->loop;
    const Gpu *gpu = search->plan->target->gpu;
    double programs = 1;
    for (int i = 0; i < loop->counters.count; i++) {
        const Span *span = loop->counters.items[i].span;
        programs *= search->spreads[i]
                        ? (double)search->plan->spans[span->id].count / FIRST_SIZE + 1
                        : expected_trips(search->plan, loop, i);
    }
    if (gpu)
        return fmax(1, (double)gpu->multiprocessors * gpu->multiprocessor_threads / programs);
    return 1 + 0.03 * fmax(0, log2(ENOUGH_PROGRAMS / programs));
}

Score try_candidate(Search *search, Candidate *candidate) {
    search->candidates_left--;
    for (int i = 0; i < search->open.count; i++) { /* a loop's bounds may follow another's size */
        const Span *span = search->open.items[i];
        search->plan->spans[span->id].count =
            expected_count(search->plan, span->loop, span->counter, false);
    }
    *candidate = make_candidate(search->plan, search->loop, search->lanes, search->undemanded,
                                search->orientations);
    Score score = {.cycles = candidate->cycles * idleness(search)};
    if (search->limited)
        score.excess = (double)larger(0, candidate->bytes - search->plan->options->workspace_limit);
    score.excess += (double)larger(0, candidate->largest - MAX_TILE_ELEMENTS);
    return score;
}

/* Keeps the present sizes and orientations if they do better, by more than `margin`. */
static bool improves(Search *search, double margin) {
    Candidate candidate;
    int mark = mark_tables(search->plan);
    Score score = try_candidate(search, &candidate);
    bool better = score.excess != search->score.excess
                      ? score.excess < search->score.excess
                      : score.cycles < search->score.cycles * margin;
    if (better) {
        search->best = candidate;
        search->score = score;
    } else {
        release_tables(search->plan, mark);
    }
    return better;
}

/* Sizes between the powers of two would leave the usual counts a ragged last tile. */
static int64_t next_size(const SpanPlan *span, int64_t size) {
    bool power_of_two = !(size & (size - 1));
    if (!power_of_two)
        return size + size / 3;
    bool between = size >= 32 && size < 512 && (span->exact || span->count >= 8 * size);
    return between ? size + size / 2 : 2 * size;
}

static bool vary_size(Search *search, const Span *span) {
    const SpanPlan *chosen = &search->plan->spans[span->id];
    int64_t first = chosen->size, best = first;
    /* A contraction's larger tile wins a tie, as it also suits counts above the expected one.
     * Elsewhere smaller ones keep neighbouring programs close, and share out more evenly. */
    double larger_margin = search->mmas.count ? 1 + 1e-9 : 0.997;
    for (int64_t size = 1; size <= LARGEST_SIZE; size = next_size(chosen, size)) {
        int64_t tried = smaller(size, chosen->most);
        if (tried != first && (search->candidates_left > 0 || search->score.excess > 0)) {
            set_span_size(search->plan, span, tried, true);
            best =
                improves(search, tried > best ? larger_margin : 1 / larger_margin) ? tried : best;
        }
        if (size >= chosen->most || size >= 2 * chosen->count)
            break;
    }
    set_span_size(search->plan, span, best, true);
    return best != first;
}

bool same_orientation(Orientation a, Orientation b) {
    return a.form == b.form && a.axis == b.axis && a.lean == b.lean;
}

static Orientations orientations_to_try(const Search *search, const Op *mma) {
    Orientations orientations = orientations_of(&search->best, mma);
    for (int i = 0, count = orientations.count; i < count && search->limited; i++) {
        Orientation lean = orientations.items[i];
        lean.lean = true;
        PUSH(search->plan->context, orientations, lean);
    }
    return orientations;
}

static bool vary_orientation(Search *search, const Op *mma) {
    Orientations orientations = orientations_to_try(search, mma);
    Orientation first = search->orientations[mma->id], best = first;
    for (int i = 0;
         i < orientations.count && (search->candidates_left > 0 || search->score.excess > 0); i++) {
        search->orientations[mma->id] = orientations.items[i];
        if (!same_orientation(orientations.items[i], first) && improves(search, i ? 0.98 : 1.01))
            best = orientations.items[i];
    }
    search->orientations[mma->id] = best;
    return !same_orientation(best, first);
}

static void descend(Search *search) {
    search->candidates_left =
        (int)larger(LEAST_CANDIDATES, EFFORT / planned_op_count(search->plan));
    search->score = try_candidate(search, &search->best);
    bool moved = true;
    for (int round = 0; moved && round < ROUNDS; round++) {
        moved = false;
        for (int i = 0; i < search->mmas.count; i++)
            moved |= vary_orientation(search, search->mmas.items[i]);
        for (int i = search->open.count - 1; i >= 0; i--)
            moved |= vary_size(search, search->open.items[i]);
    }
}

/* Or less, if the span is never so long. */
static void start_at(Plan *plan, const Span *span, int64_t size) {
    set_span_size(plan, span, smaller(size, plan->spans[span->id].most), true);
}

static Search copy_of_search(const Search *search) {
    Search copy = *search;
    copy.orientations = duplicate(search->plan->context, search->orientations,
                                  (size_t)search->plan->function->op_count, sizeof(Orientation));
    return copy;
}

static const SpanPlan *copy_of_spans(const Plan *plan) {
    return duplicate(plan->context, plan->spans, (size_t)plan->function->span_count,
                     sizeof(SpanPlan));
}

/* Descends from the present sizes with a copy of the search, if that looks promising. Keeps the
 * outcome if it is better, and otherwise goes back to the sizes `before`. */
static void restart_from(Search *search, Search *copy, const SpanPlan *before) {
    Plan *plan = search->plan;
    Candidate candidate;
    bool promising = try_candidate(copy, &candidate).cycles < 1.5 * search->score.cycles;
    if (promising)
        descend(copy);
    if (promising && copy->score.excess <= search->score.excess &&
        copy->score.cycles < search->score.cycles)
        *search = *copy;
    else
        memcpy(plan->spans, before, (size_t)plan->function->span_count * sizeof(SpanPlan));
}

/* Streaming through an operand wants as many rows at a time as the prefetcher follows, and as long
 * as leaves their f32 sums a quarter of the first cache. No single step from square tiles leads
 * there. */
static void try_flat_tiles(Search *search) {
    Plan *plan = search->plan;
    const Cpu *cpu = &plan->target->cpu;
    int64_t columns = 1;
    while (2 * columns * element_bytes(TYPE_F32) <= cpu->level1_bytes / 4)
        columns *= 2;
    Search flat = copy_of_search(search);
    const SpanPlan *square = copy_of_spans(plan);
    for (int i = 0; i < search->open.count; i++) {
        const Span *span = search->open.items[i];
        start_at(plan, span, span->loop->code == OP_PARALLEL ? columns : cpu->streams);
    }
    for (int i = 0; i < search->mmas.count; i++)
        flat.orientations[search->mmas.items[i]->id] =
            orientations_of(&search->best, search->mmas.items[i]).items[0];
    restart_from(search, &flat, square);
}

/* A few rows against a large matrix want the dot form with a long K, and neither pays without the
 * other. */
static void try_long_dots(Search *search, const Op *mma) {
    enum { LONG_K = 1024 };
    Plan *plan = search->plan;
    Orientation wanted = {FORM_DOT, large_matrix_axis(&search->best, mma), false};
    Orientations orientations = orientations_of(&search->best, mma);
    bool possible = false;
    for (int i = 0; i < orientations.count; i++)
        possible |= wanted.axis != NO_AXIS && same_orientation(orientations.items[i], wanted);
    if (!possible || same_orientation(search->orientations[mma->id], wanted))
        return;
    Search dots = copy_of_search(search);
    dots.orientations[mma->id] = wanted;
    const SpanPlan *before = copy_of_spans(plan);
    for (int i = 0; i < search->open.count; i++) {
        const Span *span = search->open.items[i];
        start_at(plan, span, span->loop->code == OP_PARALLEL ? FIRST_SIZE : LONG_K);
    }
    restart_from(search, &dots, before);
}

/* From small tiles K grows first, and AMX's panels then leave the others no room to follow. */
static void try_wide_tiles(Search *search) {
    enum { SIDE = 256, STEPS = 16 };
    Plan *plan = search->plan;
    const SpanPlan *before = NULL;
    for (int m = 0; m < search->mmas.count; m++) {
        const Op *mma = search->mmas.items[m];
        const Contraction *taken = search->best.program->steps[mma->id].contraction;
        if (taken->form != FORM_AMX)
            continue;
        before = before ? before : copy_of_spans(plan);
        const Axis *axes = result_of(mma)->shape.axes;
        const Span *k = operand(mma, 0)->shape.axes[result_of(mma)->shape.rank].span;
        for (int i = 0; i < search->open.count; i++) {
            const Span *span = search->open.items[i];
            if (span == k || span == axes[taken->row_axis].span ||
                span == axes[taken->column_axis].span)
                start_at(plan, span, span == k ? STEPS * taken->terms : SIDE);
        }
    }
    if (before) {
        Search wide = copy_of_search(search);
        restart_from(search, &wide, before);
    }
}

/* A large matrix streams best by whole rows, however long they turn out to be. */
static void cover_long_rows(Search *search, const Op *mma) {
    const Shape *shape = &operand(mma, 0)->shape;
    for (int i = 0; i < search->open.count; i++) {
        const Span *span = search->open.items[i];
        SpanPlan before = search->plan->spans[span->id];
        if (span != shape->axes[result_of(mma)->shape.rank].span ||
            !search->best.program->steps[mma->id].contraction->spaced)
            continue;
        int64_t size = smaller(LARGEST_SIZE, before.most);
        for (; size > before.size; size /= 2) {
            set_span_size(search->plan, span, size, true);
            if (improves(search, 1.1))
                return;
        }
        set_span_size(search->plan, span, before.size, true);
    }
}

/* A short count may be twice the expected one, and a tile that still covers it saves a pass. */
static void cover_short_counts(Search *search) {
    enum { SHORT_COUNT = 16 };
    for (int i = 0; i < search->open.count; i++) {
        const Span *span = search->open.items[i];
        SpanPlan before = search->plan->spans[span->id];
        if (before.size >= before.most || before.most > SHORT_COUNT)
            continue;
        set_span_size(search->plan, span, before.most, true);
        if (!improves(search, 1.05))
            set_span_size(search->plan, span, before.size, true);
    }
}

void run_search(Search *search) {
    descend(search);
    if (search->open.count > 1)
        try_wide_tiles(search);
    if (search->mmas.count && search->open.count > 1)
        try_flat_tiles(search);
    if (search->mmas.count == 1) {
        try_long_dots(search, search->mmas.items[0]);
        cover_long_rows(search, search->mmas.items[0]);
    }
    cover_short_counts(search);
    /* The best of all is also the best of those admitted, if it is admitted itself. */
    search->limited = true;
    if (search->best.bytes > search->plan->options->workspace_limit)
        descend(search);
}
