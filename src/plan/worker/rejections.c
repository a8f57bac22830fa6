/* Tells why candidates lost: the winner's rivals in `explain`, or all of them in an error. */
#include "plan/worker/search.h"

#include "base/text.h"
#include "plan/tables.h"
#include "plan/worker/spans.h"

#include <inttypes.h>

enum { LISTED_SNAPSHOTS = 3 };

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

void note_rejections(Search *search) {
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

_Noreturn void refuse(const Search *search) {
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
