/* Plans one parallel loop: sets its search up, or takes over what an equal loop's has found, and
 * decides how workers share the programs. */
#include "plan/worker/worker.h"

#include "base/integer.h"
#include "base/text.h"
#include "plan/likeness.h"
#include "plan/tables.h"
#include "plan/worker/search.h"
#include "plan/worker/spans.h"

#include <math.h>

enum {
    OUTER_SIZE = 4,
    PIECES_PER_WORKER = 8, /* from here on, an uneven share costs little */
};
#define WAKE_CYCLES 20000.0
#define PRIVATE_SLOT_CYCLES 30.0 /* to start it and pass it on */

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
