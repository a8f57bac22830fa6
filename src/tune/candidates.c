#include "tune/candidates.h"

#include "base/integer.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static bool is_free(const Span *span, const Options *given, const Choices *choices) {
    /* In precise math a tile's size is part of the result. */
    if (!span || span->size || !is_users_span(span) || given->plan.precise ||
        strlen(span->name) >= TUNED_NAME_BYTES || choices->span_count == TUNED_SPAN_LIMIT)
        return false;
    for (int i = 0; i < given->plan.tile_count; i++)
        if (!strcmp(given->plan.tiles[i].name, span->name))
            return false;
    for (int i = 0; i < choices->span_count; i++)
        if (!strcmp(choices->spans[i].name, span->name))
            return false;
    return true;
}

Choices choices_of(const Plan *plan, const Options *given) {
    Choices choices = {0};
    EACH_OP(op, plan->function->body) {
        for (int i = 0; i < op->counters.count; i++) {
            const Span *span = op->counters.items[i].span;
            if (!is_free(span, given, &choices))
                continue;
            int index = choices.span_count++;
            (void)snprintf(choices.spans[index].name, TUNED_NAME_BYTES, "%s", span->name);
            choices.spans[index].size = plan->spans[span->id].size;
            choices.spans[index].count = plan->spans[span->id].most;
        }
    }
    for (int i = 0; i < plan->loops.count; i++) {
        const LoopPlan *loop = plan->loops.items[i];
        choices.vectors |= loop->mapping == MAPPING_SIMD;
        choices.groups |= loop->mapping == MAPPING_GROUP || loop->mapping == MAPPING_PACKED;
        for (int j = 0; loop->mapping == MAPPING_SIMD && j < loop->mmas.count; j++)
            choices.mma_group = (int)larger(choices.mma_group, loop->mmas.items[j].group);
    }
    return choices;
}

typedef struct {
    Context *context;
    const Options *given;
    const OptionSet *base;
    const Choices *choices;
    OptionSets found;
} Neighbours;

/* Options stay in the order of their names, so that one set has one text. */
static void propose(Neighbours *near, const char *name, const char *value) {
    OptionSet set = {0};
    const OptionSet *base = near->base;
    for (int i = 0; i < base->count; i++)
        if (strcmp(base->items[i].name, name) < 0)
            PUSH(near->context, set, base->items[i]);
    PUSH(near->context, set, ((tilec_option){name, value}));
    for (int i = 0; i < base->count; i++)
        if (strcmp(base->items[i].name, name) > 0)
            PUSH(near->context, set, base->items[i]);
    PUSH(near->context, near->found, set);
}

static void propose_count(Neighbours *near, const char *name, int64_t value) {
    propose(near, name, format_string(near->context, "%" PRId64, value));
}

/* The option replaces the caller's list of sizes, so it repeats them. */
static void propose_tile(Neighbours *near, int changed, int64_t size) {
    const Choices *choices = near->choices;
    const PlanOptions *given = &near->given->plan;
    int64_t present = choices->spans[changed].size;
    if (size < 1 || size == present || (size > present && present >= choices->spans[changed].count))
        return;
    Text sizes = {.context = near->context};
    for (int i = 0; i < given->tile_count; i++)
        text_print(&sizes, "%s=%" PRId64 ",", given->tiles[i].name, given->tiles[i].size);
    for (int i = 0; i < choices->span_count; i++)
        text_print(&sizes, "%s%s=%" PRId64, i ? "," : "", choices->spans[i].name,
                   i == changed ? size : choices->spans[i].size);
    propose(near, "tile", text_string(&sizes));
}

/* Each step goes further from the plan's own choices. */
static const struct {
    int numerator, denominator; /* for tile sizes and mma-group */
    int mma_cap, warps, stages;
    const char *full_tile;
} steps[] = {
    {2, 1, 8, 4, 3, "on"},  {1, 2, 0, 8, 4, "off"}, {3, 2, 1, 2, 2, NULL},
    {3, 4, 4, 16, 5, NULL}, {4, 1, 16, 1, 1, NULL}, {1, 4, 32, 32, 6, NULL},
};

OptionSets candidates_near(Context *context, const Options *given, const OptionSet *base,
                           const Choices *choices) {
    Neighbours near = {.context = context, .given = given, .base = base, .choices = choices};
    const PlanOptions *fixed = &given->plan;
    for (int i = 0; i < COUNT_OF(steps); i++) {
        for (int span = 0; span < choices->span_count; span++)
            propose_tile(&near, span,
                         choices->spans[span].size * steps[i].numerator / steps[i].denominator);
        int64_t group = (int64_t)choices->mma_group * steps[i].numerator / steps[i].denominator;
        if (group && fixed->mma_group == OPTION_AUTO)
            propose_count(&near, "mma-group", group);
        if (choices->mma_group && fixed->mma_cap == OPTION_AUTO)
            propose_count(&near, "mma-cap", steps[i].mma_cap);
        if (choices->vectors && steps[i].full_tile && fixed->full_tile == FULL_TILE_AUTO)
            propose(&near, "full-tile", steps[i].full_tile);
        if (choices->groups && fixed->warps == OPTION_AUTO)
            propose_count(&near, "warps", steps[i].warps);
        if (choices->groups && fixed->stages == OPTION_AUTO)
            propose_count(&near, "stages", steps[i].stages);
    }
    return near.found;
}

const char *options_text(Context *context, const OptionSet *options) {
    Text text = {.context = context};
    for (int i = 0; i < options->count; i++)
        text_print(&text, "%s--%s %s", i ? " " : "", options->items[i].name,
                   options->items[i].value);
    return text_string(&text);
}
