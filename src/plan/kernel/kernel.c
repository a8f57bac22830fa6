#include "plan/kernel/kernel.h"

#include "base/integer.h"
#include "base/text.h"
#include "plan/gpu/mapping.h"
#include "plan/packed/packed.h"
#include "plan/worker/worker.h"

#include <inttypes.h>
#include <string.h>

enum {
    HOST_TILE_SIZE = 256,
    LONGEST_PACKED_SUM = 1 << 16, /* it is shared among threads, so each adds a short run */
};

static void start_span(Plan *plan, const Span *span, bool *named) {
    const PlanOptions *options = plan->options;
    SpanPlan *chosen = &plan->spans[span->id];
    chosen->count = expected_count(plan, span->loop, span->counter, false);
    chosen->most = larger(chosen->count, expected_count(plan, span->loop, span->counter, true));
    chosen->exact = defined_by(operand(span->loop, 2 * span->counter), OP_CONSTANT) &&
                    defined_by(operand(span->loop, 2 * span->counter + 1), OP_CONSTANT);
    if (span->size) {
        chosen->size = span->size;
        chosen->reason = "the kernel gives it";
        return;
    }
    if (options->precise || (span->loop->code != OP_PARALLEL && !enclosing_program(span->loop))) {
        chosen->size = options->precise ? PRECISE_TILE_SIZE : HOST_TILE_SIZE;
        chosen->reason =
            options->precise ? "precise math fixes it" : "its loop is outside programs";
    }
    for (int i = 0; i < options->tile_count; i++) {
        if (span->name && !strcmp(options->tiles[i].name, span->name)) {
            chosen->size = options->tiles[i].size;
            chosen->reason = "the tile option gives it";
            named[i] = true;
        }
    }
}

static void start_spans_of(Plan *plan, const Op *loop, bool *named) {
    for (int i = 0; i < loop->counters.count; i++)
        if (loop->counters.items[i].span)
            start_span(plan, loop->counters.items[i].span, named);
}

/* Whether a name that no span has any longer was a loop that has been removed. */
static bool was_optimised_away(const Plan *plan, const char *name) {
    EACH_OP(op, plan->function->body)
        for (int i = 0; i < op->counters.count; i++)
            if (op->counters.items[i].name && !strcmp(op->counters.items[i].name, name))
                return false;
    return find_string(plan->function->loop_names.items, plan->function->loop_names.count, name) >=
           0;
}

static void start_spans(Plan *plan) {
    bool *named = NEW_ARRAY(plan->context, bool, plan->options->tile_count);
    Text names = {.context = plan->context};
    EACH_OP(op, plan->function->body) {
        start_spans_of(plan, op, named);
        for (int i = 0; i < op->counters.count; i++) {
            const Span *span = op->counters.items[i].span;
            if (span && !span->size && is_users_span(span))
                text_print(&names, "%s%s", names.length ? ", " : "", span->name);
        }
    }
    for (int i = 0; i < plan->options->tile_count; i++)
        if (!named[i] && !was_optimised_away(plan, plan->options->tiles[i].name))
            fail(
                plan->context, FAULT_USAGE, NOWHERE,
                names.length ? format_string(plan->context, "it can size %s", names.data) : NULL,
                "the tile option names '%s', but no `tiles` loop of that name leaves its size open",
                plan->options->tiles[i].name);
}

/* The front end could not count the axes whose sizes it did not know. */
static void check_fixed_tiles(const Plan *plan, const Op *loop) {
    EACH_OP(op, loop->regions[0]) {
        for (int i = 0; i < op->results.count; i++) {
            const Value *value = op->results.items[i];
            int64_t elements = tile_elements(plan, &value->shape);
            if (elements > MAX_TILE_ELEMENTS && !defined_by(value, OP_VIEW))
                FAIL_HINT(plan->context, op->position, "give its `tiles` loops smaller sizes",
                          "this tile has %" PRId64 " elements, and the limit is %d", elements,
                          MAX_TILE_ELEMENTS);
        }
    }
}

static Plan *empty_plan(Context *context, const Version *version, const Target *target) {
    const Function *function = version->function;
    return MAKE(context, Plan, .context = context, .version = version, .function = function,
                .facts = version->facts, .options = version->options, .target = target,
                .analysis = analyse(context, function, version->facts),
                .spans = NEW_ARRAY(context, SpanPlan, function->span_count));
}

const Formula *plan_whole(Context *context, const Version *version, const Target *target,
                          const Op *loop) {
    if (!may_be_packed(target, version->options, loop))
        return NULL;
    Plan *plan = empty_plan(context, version, target);
    bool *named = NEW_ARRAY(context, bool, plan->options->tile_count);
    start_spans_of(plan, loop, named);
    EACH_OP(op, loop->regions[0])
        start_spans_of(plan, op, named);
    LoopPlan planned = {.loop = loop};
    const char *obstacle;
    if (!plan_packed(plan, &planned, &obstacle))
        return NULL;
    return formula_of(context, FORMULA_LESS, formula_number(context, LONGEST_PACKED_SUM),
                      packed_terms(plan, planned.packed));
}

static const Plan *make_plan(Context *context, const Version *version, const Target *target) {
    const Function *function = version->function;
    Plan *plan = empty_plan(context, version, target);
    if (target->device == DEVICE_CPU)
        plan->lifetimes = find_lifetimes(context, function);
    start_spans(plan);
    EACH_OP(op, function->body) {
        if (op->code != OP_PARALLEL)
            continue;
        LoopPlan *loop = NEW(context, LoopPlan);
        loop->loop = op;
        PUSH(context, plan->loops, loop);
        check_fixed_tiles(plan, op);
        if (target->device == DEVICE_CPU)
            plan_program(plan, loop);
        else
            plan_gpu_loop(plan, loop);
    }
    return plan;
}

const Plan *plan_schedule(Context *context, Choice *schedule, const Target *target) {
    Alternative *versions = schedule->alternatives.items;
    for (int i = 0; i < schedule->alternatives.count; i++)
        versions[i].plan = make_plan(context, versions[i].version, target);
    return versions[0].plan;
}
