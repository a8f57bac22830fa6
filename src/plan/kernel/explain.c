/* The plan as a report to the kernel's author, and as JSON. */
#include "plan/kernel/kernel.h"

#include "base/json_tree.h"
#include "plan/kernel/floor.h"
#include "target/gpu.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

static const char *const mapping_names[] = {
    [MAPPING_SIMD] = "simd",     [MAPPING_ELEMENT_GRID] = "element-grid",
    [MAPPING_GROUP] = "group",   [MAPPING_THREAD] = "thread",
    [MAPPING_PACKED] = "packed",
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
    EACH_OP(op, loop->regions[0])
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

static void print_floor(Text *text, const Plan *plan, const LoopPlan *loop, const Sizes *sizes) {
    Floor floor = find_floor(plan, loop, sizes);
    text_print(text, "  floor: %s%.3g cycles on %" PRId64 " %s%s, set by its %s\n",
               floor.guessed ? "roughly " : "", fmax(floor.memory_cycles, floor.arithmetic_cycles),
               sizes->workers, plan->target->gpu ? "multiprocessor" : "core",
               sizes->workers == 1 ? "" : "s",
               floor.memory_cycles < floor.arithmetic_cycles ? "operations" : "bytes");
    text_print(text, "    %.3g bytes take %.3g cycles, and %.3g operations take %.3g\n",
               floor.bytes_read + floor.bytes_written, floor.memory_cycles,
               floor.operations + floor.matrix_operations, floor.arithmetic_cycles);
    for (int i = 0; i < floor.hindrances.count; i++)
        text_print(text, "%s    line %d: %s\n", i ? "" : "  held above it by\n",
                   floor.hindrances.items[i].line, floor.hindrances.items[i].description);
}

static void print_loop(Text *text, const Plan *plan, const LoopPlan *loop, const Sizes *sizes) {
    text_print(text, "\nline %d: parallel loop, mapped to %s", loop->loop->position.line,
               mapping_names[loop->mapping]);
    print_cost(text, loop->cost);
    text_print(text, "\n  %s\n", or_empty(loop->reason));
    print_floor(text, plan, loop, sizes);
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

typedef LIST(const Choice *) Choices;

static Choices choices_in(Context *context, const Plan *plan) {
    Choices choices = {0};
    for (int i = 0; i < plan->version->choices.count; i++)
        PUSH(context, choices, plan->version->choices.items[i]);
    for (int i = 0; i < plan->loops.count; i++)
        if (plan->loops.items[i]->choice)
            PUSH(context, choices, plan->loops.items[i]->choice);
    return choices;
}

/* The plan that these sizes get for one loop. */
static Alternative picked_plan(const Plan *plan, const LoopPlan *loop, const Sizes *sizes) {
    return loop->choice ? loop->choice->alternatives.items[pick_alternative(loop->choice, sizes)]
                        : (Alternative){.plan = plan, .loop = loop};
}

/* Whether more than a few others cost less. */
static bool is_far_behind(const Choice *choice, const Alternative *one, const Sizes *sizes) {
    enum { MOST_SHOWN = 6 };
    int cheaper = 0;
    for (int i = 0; one->cost && i < choice->alternatives.count; i++) {
        const Formula *cost = choice->alternatives.items[i].cost;
        cheaper += cost && evaluate_formula(cost, sizes) < evaluate_formula(one->cost, sizes);
    }
    return cheaper >= MOST_SHOWN;
}

static void print_choice(Text *text, const Choice *choice, const Sizes *sizes) {
    Text values = {.context = text->context};
    int hidden = 0;
    text_print(text, "\nline %d: a launch picks one of\n", choice->line);
    for (int i = 0; i < choice->alternatives.count; i++) {
        const Alternative *each = &choice->alternatives.items[i];
        if (is_far_behind(choice, each, sizes)) {
            hidden++;
            continue;
        }
        text_print(text, "  %s%s\n", each->description,
                   i == pick_alternative(choice, sizes) ? "  <- these sizes get it" : "");
        if (each->guard)
            text_print(text, "    if %s\n", formula_text(text->context, each->guard));
        if (each->cost)
            text_print(text, "    about %.3g cycles: %s\n", evaluate_formula(each->cost, sizes),
                       formula_text(text->context, each->cost));
        append_named_values(&values, each->guard, sizes);
        append_named_values(&values, each->cost, sizes);
    }
    if (hidden)
        text_print(text, "  and %d more, which cost more at these sizes\n", hidden);
    if (values.length)
        text_print(text, "  here%s\n", values.data + 1);
}

const char *explain_text(Context *context, const Plan *plan, const Sizes *sizes, const char *note) {
    Text text = {.context = context};
    text_print(&text, "%s on %s, in %s math\n", plan->function->signature->name, arch_of(plan),
               plan->options->precise ? "precise" : "default");
    if (note)
        text_print(&text, "%s\n", note);
    Choices choices = choices_in(context, plan);
    for (int i = 0; i < choices.count; i++)
        print_choice(&text, choices.items[i], sizes);
    for (int i = 0; i < plan->loops.count; i++) {
        Alternative picked = picked_plan(plan, plan->loops.items[i], sizes);
        print_loop(&text, picked.plan, picked.loop, sizes);
    }
    return text_string(&text);
}

static json_t *prose(Context *context, const char *text) {
    return json_of_text(context, or_empty(text));
}

static json_int_t whole_cycles(double cycles) {
    return llrint(fmin(cycles, 0x1p62));
}

static json_t *tiles_json(Context *context, const Plan *plan, const Op *loop) {
    Spans spans = spans_of(context, loop);
    json_t *tiles = make_json(context, "{}");
    for (int i = 0; i < spans.count; i++)
        if (!json_object_get(tiles, span_name(spans.items[i])))
            set_json(context, tiles, span_name(spans.items[i]), "I",
                     (json_int_t)plan->spans[spans.items[i]->id].size);
    return tiles;
}

/* JSON has no infinity, which a product of many huge sizes could reach. */
static double in_range(double count) {
    return fmin(count, DBL_MAX);
}

static json_t *floor_json(Context *context, Floor floor) {
    json_t *hindrances = make_json(context, "[]");
    for (int i = 0; i < floor.hindrances.count; i++) {
        const Hindrance *each = &floor.hindrances.items[i];
        append_json(context, hindrances, "{s:s, s:i, s:O}", "kind", each->kind, "line", each->line,
                    "description", prose(context, each->description));
    }
    return make_json(context, "{s:I, s:s, s:f, s:f, s:f, s:f, s:s*, s:b, s:O}", "cycles",
                     whole_cycles(fmax(floor.memory_cycles, floor.arithmetic_cycles)), "bound",
                     floor.memory_cycles < floor.arithmetic_cycles ? "operations" : "bytes",
                     "bytes_read", in_range(floor.bytes_read), "bytes_written",
                     in_range(floor.bytes_written), "operations", in_range(floor.operations),
                     "matrix_operations", in_range(floor.matrix_operations), "matrix_type",
                     floor.matrix_operations > 0 ? element_name(floor.matrix_type) : NULL,
                     "guessed", floor.guessed, "held_by", hindrances);
}

static json_t *loop_json(Context *context, const Plan *plan, const LoopPlan *loop,
                         const Sizes *sizes) {
    json_t *snapshots = make_json(context, "[]"), *mmas = make_json(context, "[]");
    json_t *decisions = make_json(context, "[]");
    for (int i = 0; i < loop->snapshots.count; i++) {
        const Snapshot *snapshot = &loop->snapshots.items[i];
        append_json(context, snapshots, "{s:i, s:O, s:O, s:I}", "line", snapshot->line, "name",
                    prose(context, snapshot->name), "reason", prose(context, snapshot->reason),
                    "bytes", (json_int_t)snapshot->bytes);
    }
    for (int i = 0; i < loop->mmas.count; i++) {
        const MmaReport *mma = &loop->mmas.items[i];
        append_json(context, mmas, "{s:i, s:s, s:O, s:i, s:i}", "line", mma->line, "k_loop",
                    mma->rolled ? "rolled" : "unrolled", "reason", prose(context, mma->description),
                    "k_loops", mma->k_loops, "group", mma->group);
    }
    for (int i = 0; i < loop->decisions.count; i++) {
        const Decision *decision = &loop->decisions.items[i];
        append_json(context, decisions, "{s:i, s:O, s:O, s:I, s:b}", "line", decision->line,
                    "choice", prose(context, decision->choice), "reason",
                    prose(context, decision->reason), "cost", whole_cycles(decision->cost),
                    "rejected", decision->rejected);
    }
    return make_json(context, "{s:i, s:s, s:O, s:O, s:I, s:I, s:O, s:O, s:O, s:O}", "line",
                     loop->loop->position.line, "mapping", mapping_names[loop->mapping], "reason",
                     prose(context, loop->reason), "tiles", tiles_json(context, plan, loop->loop),
                     "cost", whole_cycles(loop->cost), "workspace_bytes",
                     (json_int_t)loop->workspace_bytes, "snapshots", snapshots, "mmas", mmas,
                     "decisions", decisions, "floor",
                     floor_json(context, find_floor(plan, loop, sizes)));
}

static json_t *choice_json(Context *context, const Choice *choice, const Sizes *sizes) {
    json_t *alternatives = make_json(context, "[]");
    for (int i = 0; i < choice->alternatives.count; i++) {
        const Alternative *each = &choice->alternatives.items[i];
        append_json(context, alternatives, "{s:s, s:s?, s:s?, s:I}", "description",
                    each->description, "guard",
                    each->guard ? formula_text(context, each->guard) : NULL, "formula",
                    each->cost ? formula_text(context, each->cost) : NULL, "cost",
                    each->cost ? whole_cycles(evaluate_formula(each->cost, sizes)) : 0);
    }
    return make_json(context, "{s:i, s:O, s:i}", "line", choice->line, "alternatives", alternatives,
                     "picked", pick_alternative(choice, sizes));
}

const char *explain_json(Context *context, const Plan *plan, const Sizes *sizes, const char *note) {
    json_t *loops = make_json(context, "[]"), *schedule = make_json(context, "[]");
    Choices choices = choices_in(context, plan);
    for (int i = 0; i < choices.count; i++)
        append_json(context, schedule, "O", choice_json(context, choices.items[i], sizes));
    for (int i = 0; i < plan->loops.count; i++) {
        Alternative picked = picked_plan(plan, plan->loops.items[i], sizes);
        append_json(context, loops, "O", loop_json(context, picked.plan, picked.loop, sizes));
    }
    json_t *report =
        make_json(context, "{s:s, s:s, s:s*, s:O, s:O}", "kernel", plan->function->signature->name,
                  "arch", arch_of(plan), "note", note, "schedule", schedule, "loops", loops);
    return format_string(context, "%s\n", json_text(context, report, 0));
}
