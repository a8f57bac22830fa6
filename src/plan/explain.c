/* The plan as a report to the kernel's author, and as JSON. */
#include "plan/plan.h"

#include "base/table.h"
#include "base/text.h"
#include "target/gpu.h"

#include <inttypes.h>

#include <string.h>

static const char *const mapping_names[] = {
    [MAPPING_SIMD] = "simd",
    [MAPPING_ELEMENT_GRID] = "element-grid",
    [MAPPING_GROUP] = "group",
    [MAPPING_THREAD] = "thread",
};

typedef LIST(const Span *) Spans;

static void add_spans(Context *context, Spans *spans, const Op *op) {
    for (int i = 0; i < op->counters.count; i++)
        if (op->counters.items[i].span)
            PUSH(context, *spans, op->counters.items[i].span);
}

static Spans spans_of(Context *context, const Op *loop) {
    Spans spans = {0};
    for (const Op *outer = loop->parent->owner; outer; outer = outer->parent->owner)
        add_spans(context, &spans, outer);
    add_spans(context, &spans, loop);
    for (const Op *op = loop->regions[0]->first; op; op = walk_next(loop->regions[0], op))
        add_spans(context, &spans, op);
    return spans;
}

static const char *span_name(const Span *span) {
    return span->name ? span->name : "_";
}

static const char *or_empty(const char *text) {
    return text ? text : "";
}

static const char *arch_of(const Plan *plan) {
    return plan->target->gpu ? plan->target->gpu->arch : plan->target->cpu.arch;
}

static void print_cost(Text *text, double cycles) {
    if (cycles > 0)
        text_print(text, " (about %.3g cycles)", cycles);
}

static void print_tiles(Text *text, const Plan *plan, const Op *loop) {
    Spans spans = spans_of(text->context, loop);
    for (int i = 0; i < spans.count; i++) {
        const Span *span = spans.items[i];
        const SpanPlan *chosen = &plan->spans[span->id];
        text_print(text, "%s    line %d: %s = %" PRId64 ": %s", i ? "" : "  tiles\n",
                   span->loop->position.line, span_name(span), chosen->size,
                   or_empty(chosen->reason));
        if (chosen->granule && chosen->granule < chosen->size)
            text_print(text, "; a launch may shrink it to divide evenly");
        text_print(text, "%s\n", chosen->full_body ? "; full tiles have their own body" : "");
    }
}

static void print_decisions(Text *text, const LoopPlan *loop, bool rejected) {
    const char *heading = rejected ? "  rejected\n" : "  choices\n";
    for (int i = 0; i < loop->decisions.count; i++) {
        const Decision *decision = &loop->decisions.items[i];
        if (decision->rejected != rejected)
            continue;
        text_print(text, "%s    line %d: %s: %s", heading, decision->line, decision->choice,
                   or_empty(decision->reason));
        print_cost(text, decision->cost);
        text_print(text, "\n");
        heading = "";
    }
}

static void print_loop(Text *text, const Plan *plan, const LoopPlan *loop) {
    text_print(text, "\nline %d: parallel loop, mapped to %s", loop->loop->position.line,
               mapping_names[loop->mapping]);
    print_cost(text, loop->cost);
    text_print(text, "\n  %s\n", or_empty(loop->reason));
    print_tiles(text, plan, loop->loop);
    for (int i = 0; i < loop->mmas.count; i++) {
        const MmaReport *mma = &loop->mmas.items[i];
        text_print(text, "%s    line %d: %s\n", i ? "" : "  contractions\n", mma->line,
                   or_empty(mma->description));
    }
    if (loop->snapshots.count)
        text_print(text, "  snapshots, %" PRId64 " bytes of workspace for each worker\n",
                   loop->workspace_bytes);
    for (int i = 0; i < loop->snapshots.count; i++) {
        const Snapshot *snapshot = &loop->snapshots.items[i];
        text_print(text, "    line %d: %s, %" PRId64 " bytes: %s\n", snapshot->line, snapshot->name,
                   snapshot->bytes, or_empty(snapshot->reason));
    }
    print_decisions(text, loop, false);
    print_decisions(text, loop, true);
}

const char *explain_text(Context *context, const Plan *plan, const char *note) {
    Text text = {.context = context};
    text_print(&text, "%s on %s, in %s math\n", plan->function->signature->name, arch_of(plan),
               plan->options->precise ? "precise" : "default");
    if (note)
        text_print(&text, "%s\n", note);
    for (int i = 0; i < plan->loops.count; i++)
        print_loop(&text, plan, plan->loops.items[i]);
    return text_string(&text);
}

/* JSON is written as text: a tree of jansson's could not be unwound through. */

static void print_string(Text *text, const char *string) {
    text_print(text, "\"");
    for (const char *at = or_empty(string); *at; at++) {
        if (*at == '"' || *at == '\\' || (unsigned char)*at < ' ')
            text_print(text, "\\u%04x", *at);
        else
            text_append(text, at, 1);
    }
    text_print(text, "\"");
}

static void print_member(Text *text, const char *key, const char *string) {
    text_print(text, ", \"%s\": ", key);
    print_string(text, string);
}

static void begin_item(Text *text, int index, int line) {
    text_print(text, "%s{\"line\": %d", index ? ", " : "", line);
}

static void print_tiles_json(Text *text, const Plan *plan, const Op *loop) {
    Spans spans = spans_of(text->context, loop);
    Table seen = {0};
    text_print(text, ", \"tiles\": {");
    for (int i = 0; i < spans.count; i++) {
        const char *name = span_name(spans.items[i]);
        if (table_get(&seen, name, strlen(name)))
            continue;
        table_put(text->context, &seen, name, strlen(name), text);
        text_print(text, "%s", i ? ", " : "");
        print_string(text, name);
        text_print(text, ": %" PRId64, plan->spans[spans.items[i]->id].size);
    }
    text_print(text, "}");
}

static void print_loop_json(Text *text, const Plan *plan, const LoopPlan *loop) {
    print_member(text, "mapping", mapping_names[loop->mapping]);
    print_member(text, "reason", loop->reason);
    print_tiles_json(text, plan, loop->loop);
    text_print(text, ", \"cost\": %.0f, \"workspace_bytes\": %" PRId64 ", \"snapshots\": [",
               loop->cost, loop->workspace_bytes);
    for (int i = 0; i < loop->snapshots.count; i++) {
        const Snapshot *snapshot = &loop->snapshots.items[i];
        begin_item(text, i, snapshot->line);
        print_member(text, "name", snapshot->name);
        print_member(text, "reason", snapshot->reason);
        text_print(text, ", \"bytes\": %" PRId64 "}", snapshot->bytes);
    }
    text_print(text, "], \"mmas\": [");
    for (int i = 0; i < loop->mmas.count; i++) {
        const MmaReport *mma = &loop->mmas.items[i];
        begin_item(text, i, mma->line);
        print_member(text, "k_loop", mma->rolled ? "rolled" : "unrolled");
        print_member(text, "reason", mma->description);
        text_print(text, ", \"k_loops\": %d, \"group\": %d}", mma->k_loops, mma->group);
    }
    text_print(text, "], \"decisions\": [");
    for (int i = 0; i < loop->decisions.count; i++) {
        const Decision *decision = &loop->decisions.items[i];
        begin_item(text, i, decision->line);
        print_member(text, "choice", decision->choice);
        print_member(text, "reason", decision->reason);
        text_print(text, ", \"cost\": %.0f, \"rejected\": %s}", decision->cost,
                   decision->rejected ? "true" : "false");
    }
    text_print(text, "]}");
}

const char *explain_json(Context *context, const Plan *plan, const char *note) {
    Text text = {.context = context};
    text_print(&text, "{\"kernel\": ");
    print_string(&text, plan->function->signature->name);
    print_member(&text, "arch", arch_of(plan));
    if (note)
        print_member(&text, "note", note);
    text_print(&text, ", \"loops\": [");
    for (int i = 0; i < plan->loops.count; i++) {
        begin_item(&text, i, plan->loops.items[i]->loop->position.line);
        print_loop_json(&text, plan, plan->loops.items[i]);
    }
    text_print(&text, "]}\n");
    return text_string(&text);
}
