/* Searches a program's open tile sizes and the forms of its contractions, one at a time, for the
 * cheapest candidate that the limits admit. */
#include "plan/worker/worker.h"

#include "base/integer.h"
#include "base/text.h"
#include "plan/likeness.h"
#include "plan/tables.h"
#include "plan/worker/spans.h"
#include "target/gpu.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum {
    FIRST_SIZE = 64,
    LARGEST_SIZE = 16384,
    OUTER_SIZE = 4,
    ROUNDS = 4,
    EFFORT = 60000, /* operations costed in all, which keeps long kernels quick to plan */
    LEAST_CANDIDATES = 24,
    ENOUGH_PROGRAMS = 32, /* for the workers of a large machine */
    LISTED_SNAPSHOTS = 3,
    PIECES_PER_WORKER = 8, /* from here on, an uneven share costs little */
};
#define WAKE_CYCLES 20000.0
#define PRIVATE_SLOT_CYCLES 30.0 /* to start it and pass it on */

typedef struct {
    double excess; /* how far it is beyond the limits: 0 if it is admitted */
    double cycles;
} Score;

typedef struct {
    Plan *plan;
    LoopPlan *loop;
    int lanes;
    const TileStorage *undemanded;
    LIST(const Span *) open;
    LIST(const Op *) mmas;
    Orientation *orientations; /* by Op.id */
    bool *spreads;             /* by counter */
    bool limited;              /* whether the workspace limit counts yet */
    int candidates_left;
    Candidate best;
    Score score;
} Search;

static int widest_data(const Search *search) {
    bool seen[9] = {0};
    EACH_OP(op, search->loop->loop->regions[0]) {
        if (op->tensor && op->code != OP_EXTENT && accessed_shape(op)->rank)
            seen[element_bytes(op->tensor->type)] = true;
        for (int i = 0; i < op->results.count; i++) {
            const Value *value = op->results.items[i];
            if (!is_scalar(value) && value->type != TYPE_I64 && value->type != TYPE_BOOL)
                seen[element_bytes(value->type)] = true;
        }
    }
    /* Shuffles of bytes are slow across the halves of a register. */
    seen[2] |= seen[1] && search->plan->version->row_strides;
    /* Beside 4-byte data, wider values take two registers. */
    return seen[4] ? 4 : seen[8] ? 8 : seen[2] ? 2 : seen[1] ? 1 : 4;
}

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

static Score try_candidate(Search *search, Candidate *candidate) {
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

static bool same_orientation(Orientation a, Orientation b) {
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
        int64_t size = span->loop->code == OP_PARALLEL ? columns : cpu->streams;
        set_span_size(plan, span, smaller(size, plan->spans[span->id].most), true);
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
        int64_t size = span->loop->code == OP_PARALLEL ? FIRST_SIZE : LONG_K;
        set_span_size(plan, span, smaller(size, plan->spans[span->id].most), true);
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
                set_span_size(
                    plan, span,
                    smaller(span == k ? STEPS * taken->terms : SIDE, plan->spans[span->id].most),
                    true);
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

static void note_rejection(Search *search, int line, const char *choice) {
    Plan *plan = search->plan;
    Candidate candidate;
    int mark = mark_tables(plan);
    Score score = try_candidate(search, &candidate);
    release_tables(plan, mark);
    Decision decision = {line, choice, "it costs more", candidate.cycles, true};
    if (score.excess > 0) {
        decision.cost = 0;
        decision.reason =
            candidate.largest > MAX_TILE_ELEMENTS
                ? "a tile would be too large"
                : format_string(plan->context, "its %" PRId64 " bytes exceed the workspace limit",
                                candidate.bytes);
    } else if (candidate.cycles < search->best.cycles * 1.005) {
        decision.reason = "it gains too little, or leaves too few programs";
    }
    note_decision(plan, search->loop, decision);
}

/* The nearest rivals of the winner, for `explain`. */
static void note_rejections(Search *search) {
    Plan *plan = search->plan;
    search->candidates_left = LEAST_CANDIDATES;
    for (int i = 0; i < search->mmas.count; i++) {
        const Op *mma = search->mmas.items[i];
        const Contraction *taken = search->best.program->steps[mma->id].contraction;
        Orientation best = search->orientations[mma->id];
        Orientations orientations = orientations_of(&search->best, mma);
        if (taken->form != FORM_AMX && (taken->packs[0] || taken->packs[1]))
            PUSH(plan->context, orientations, ((Orientation){best.form, best.axis, true}));
        for (int c = 0; c < orientations.count && search->candidates_left > 0; c++) {
            Orientation choice = search->orientations[mma->id] = orientations.items[c];
            if (!same_orientation(choice, best) &&
                limit_of(&search->best, &result_of(mma)->shape, choice.axis) > 1)
                note_rejection(search, mma->position.line,
                               describe_orientation(&search->best, mma, choice));
        }
        search->orientations[mma->id] = best;
    }
    for (int i = 0; i < search->open.count && search->candidates_left > 0; i++) {
        const Span *span = search->open.items[i];
        int64_t best = plan->spans[span->id].size, rivals[] = {best / 2, 2 * best};
        for (int r = 0; r < 2; r++) {
            if (rivals[r] < 1 || rivals[r] > plan->spans[span->id].most)
                continue;
            set_span_size(plan, span, rivals[r], true);
            note_rejection(search, span->loop->position.line,
                           format_string(plan->context, "%s = %" PRId64,
                                         span->name ? span->name : "_", rivals[r]));
        }
        set_span_size(plan, span, best, true);
    }
}

static _Noreturn void refuse(const Search *search) {
    Context *context = search->plan->context;
    const LoopPlan *loop = search->loop;
    if (search->best.largest > MAX_TILE_ELEMENTS)
        FAIL_HINT(context, loop->loop->position, "cut its longest axis with `tiles`",
                  "a tile of this loop has %" PRId64 " elements, and the limit is %d",
                  search->best.largest, MAX_TILE_ELEMENTS);
    Text largest = {.context = context};
    bool *listed = NEW_ARRAY(context, bool, loop->snapshots.count);
    for (int n = 0; n < LISTED_SNAPSHOTS && n < loop->snapshots.count; n++) {
        int top = -1;
        for (int i = 0; i < loop->snapshots.count; i++)
            if (!listed[i] &&
                (top < 0 || loop->snapshots.items[i].bytes > loop->snapshots.items[top].bytes))
                top = i;
        listed[top] = true;
        const Snapshot *snapshot = &loop->snapshots.items[top];
        text_print(&largest, "%s%s (line %d, %" PRId64 " bytes)", n ? ", " : "", snapshot->name,
                   snapshot->line, snapshot->bytes);
    }
    FAIL_HINT(context, loop->loop->position, "use smaller tiles, or raise workspace-limit",
              "this loop needs %" PRId64 " bytes of workspace, and the limit is %" PRId64
              "; the largest snapshots are %s",
              loop->workspace_bytes, search->plan->options->workspace_limit, text_string(&largest));
}

static void start_spans(Search *search, const Op *op) {
    Plan *plan = search->plan;
    for (int i = 0; i < op->counters.count; i++) {
        const Span *span = op->counters.items[i].span;
        if (!span)
            continue;
        SpanPlan *chosen = &plan->spans[span->id];
        bool open = !chosen->size;
        set_span_size(plan, span, open ? smaller(FIRST_SIZE, chosen->most) : chosen->size, open);
        if (!open)
            continue;
        PUSH(plan->context, search->open, span);
        chosen->reason = "the cheapest by the cost model";
        if (op->code == OP_PARALLEL && plan->target->device == DEVICE_CPU)
            search->spreads[i] = is_indifferent_to_cuts(plan, span);
    }
}

/* Where several spans make up a product's rows, the last should grow first: it runs along memory.
 * From large sizes the search would shrink that one first, and stay there. */
static void start_outer_rows_small(Search *search, const Op *mma) {
    const Shape *shape = &result_of(mma)->shape;
    bool seen[ROLE_BATCH + 1] = {0};
    for (int a = shape->rank - 1; a >= 0; a--) {
        const Span *span = shape->axes[a].span;
        for (int i = 0; i < search->open.count && seen[axis_role(mma, a)]; i++)
            if (search->open.items[i] == span)
                set_span_size(search->plan, span,
                              smaller(OUTER_SIZE, search->plan->spans[span->id].most), true);
        seen[axis_role(mma, a)] |= span != NULL;
    }
}

static void start_search(Search *search) {
    Plan *plan = search->plan;
    const Op *loop = search->loop->loop;
    search->orientations = OP_TABLE(plan, Orientation);
    search->spreads = NEW_ARRAY(plan->context, bool, loop->counters.count);
    search->undemanded = plan_storage(plan, loop, NULL);
    search->lanes = plan->target->device == DEVICE_CPU
                        ? plan->target->cpu.vector_bytes / widest_data(search)
                        : 1;
    const Candidate blank = {.plan = plan, .program = &(ProgramPlan){.lanes = search->lanes}};
    start_spans(search, loop);
    search->loop->decodings = OP_TABLE(plan, const Decoding *);
    const Decoding *decoding = NULL;
    EACH_OP(op, loop->regions[0]) {
        if (!decoding || !region_within(op->parent, decoding->loop->regions[0]))
            decoding = search->loop->decodings[op->id] =
                4 * search->lanes == plan->target->cpu.vector_bytes
                    ? plan_decoding(plan, op, search->undemanded)
                    : NULL;
        const Span *span = decoding && op->code == OP_FOR ? op->counters.items[0].span : NULL;
        if (span && !plan->spans[span->id].size) {
            plan->spans[span->id].size = larger(decoding->lengths[span->id], 1);
            plan->spans[span->id].reason = "its rounds are written out";
        }
        start_spans(search, op);
        if (op->code == OP_MMA && !decoding) {
            PUSH(plan->context, search->mmas, op);
            start_outer_rows_small(search, op);
            search->orientations[op->id] = orientations_of(&blank, op).items[0];
        }
    }
}

/* The most that any nest of loops in the region outruns the counts that were expected, or 1. */
static const Formula *growth_of(const Plan *plan, const Region *region) {
    Context *context = plan->context;
    Estimator estimator = plan_estimator(plan);
    const Formula *most = formula_number(context, 1);
    for (const Op *op = region->first; op; op = op->next)
        for (int side = 0; side < 2 && op->regions[side]; side++) {
            const Formula *growth = growth_of(plan, op->regions[side]);
            const Formula *count = op->code == OP_FOR ? count_formula(&estimator, op, 0) : NULL;
            if (count && count->kind != FORMULA_NUMBER)
                growth = formula_of(context, FORMULA_MULTIPLY, growth,
                                    formula_with(context, FORMULA_DIVIDE, count,
                                                 (double)expected_count(plan, op, 0, false)));
            most = formula_of(context, FORMULA_MAXIMUM, most, growth);
        }
    return most;
}

static void plan_sharing(const Plan *plan, LoopPlan *loop) {
    double indexes = 1;
    for (int i = 0; i < loop->loop->counters.count; i++) {
        const Span *span = loop->loop->counters.items[i].span;
        indexes *= span ? (double)plan->spans[span->id].count : expected_trips(plan, loop->loop, i);
    }
    loop->program->sharing =
        (Sharing){loop->cost / indexes / WAKE_CYCLES, WAKE_CYCLES / PRIVATE_SLOT_CYCLES,
                  .chunks = PIECES_PER_WORKER, .programs = PIECES_PER_WORKER,
                  .growth = growth_of(plan, loop->loop->regions[0])};
    note_decision(
        plan, loop,
        (Decision){loop->loop->position.line,
                   format_string(plan->context, "a worker for every %.3g indexes of the loop%s",
                                 fmax(1, 1 / loop->program->sharing.workers_per_index),
                                 loop->program->sharing.growth->kind == FORMULA_NUMBER
                                     ? ""
                                     : ", or fewer where the inner loops are long"),
                   format_string(plan->context, "less than %.0f cycles would not repay waking it",
                                 WAKE_CYCLES),
                   0, false});
}

static void finish(Search *search) {
    Plan *plan = search->plan;
    LoopPlan *loop = search->loop;
    ProgramPlan *program = loop->program = search->best.program;
    program->spreads = search->spreads;
    program->op_count = planned_op_count(plan);
    loop->cost = search->best.cycles;
    if (plan->target->device == DEVICE_CPU)
        plan_sharing(plan, loop);
    for (int i = 0; i < search->open.count; i++) {
        const Span *span = search->open.items[i];
        SpanPlan *chosen = &plan->spans[span->id];
        if (span->loop != loop->loop)
            continue;
        bool shrinks = chosen->size > 1 && !chosen->full_body && !chosen->always_full &&
                       plan->target->device == DEVICE_CPU;
        search->spreads[span->counter] &= shrinks;
        if (shrinks)
            chosen->granule = span_granule(&search->best, span);
    }
}

static void run_search(Search *search) {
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

/* What a search found, in the order of its open spans and its contractions. */
typedef struct {
    LIST(int64_t) sizes;
    Orientations orientations;
} Finding;

static Finding *finding_of(const Search *search) {
    Plan *plan = search->plan;
    Finding *finding = NEW(plan->context, Finding);
    for (int i = 0; i < search->open.count; i++)
        PUSH(plan->context, finding->sizes, plan->spans[search->open.items[i]->id].size);
    for (int i = 0; i < search->mmas.count; i++)
        PUSH(plan->context, finding->orientations, search->orientations[search->mmas.items[i]->id]);
    return finding;
}

/* Returns whether the limits admit it for this loop too. */
static bool adopt(Search *search, const Finding *finding) {
    if (!finding || finding->sizes.count != search->open.count ||
        finding->orientations.count != search->mmas.count)
        return false;
    for (int i = 0; i < search->open.count; i++)
        set_span_size(search->plan, search->open.items[i], finding->sizes.items[i], true);
    for (int i = 0; i < search->mmas.count; i++)
        search->orientations[search->mmas.items[i]->id] = finding->orientations.items[i];
    search->limited = true;
    search->score = try_candidate(search, &search->best);
    return search->score.excess == 0;
}

void plan_program(Plan *plan, LoopPlan *loop) {
    Search search = {.plan = plan, .loop = loop};
    bool on_cpu = plan->target->device == DEVICE_CPU;
    uint64_t likeness = on_cpu ? loop_likeness(plan, loop->loop) : 0;
    if (on_cpu)
        start_loop_tables(plan, loop->loop);
    start_search(&search);
    bool adopted = adopt(&search, table_get(&plan->searched, &likeness, sizeof likeness));
    if (!adopted)
        run_search(&search);
    if (!adopted && on_cpu)
        table_put(plan->context, &plan->searched, &likeness, sizeof likeness, finding_of(&search));
    place_buffers(&search.best, true);
    if (on_cpu)
        place_private_copies(&search.best);
    loop->workspace_bytes = search.best.bytes;
    if (search.score.excess > 0)
        refuse(&search);
    if (on_cpu) {
        loop->mapping = MAPPING_SIMD;
        loop->reason = format_string(
            plan->context, "workers share the programs out, and run each with vectors of %d lanes",
            search.lanes);
    }
    if (!adopted)
        note_rejections(&search);
    finish(&search);
    report_candidate(&search.best);
}
