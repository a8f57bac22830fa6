/* A group plan in the words that `explain` prints. */
#include "plan/group/planner.h"

#include "base/text.h"

#include <inttypes.h>

static void decide(const Planner *planner, LoopPlan *loop, int line, const char *choice,
                   const char *reason) {
    PUSH(planner->context, loop->decisions, ((Decision){line, choice, reason, 0, false}));
}

static void report_buffer(const Planner *planner, LoopPlan *loop, const GroupBuffer *buffer) {
    Text text = {.context = planner->context};
    text_print(&text, "%s: in %s", buffer->reason,
               buffer->shared ? "shared memory" : "global workspace, as shared memory is full");
    if (buffer->stages > 1)
        text_print(&text, ", %d stages", buffer->stages);
    if (buffer->format.swizzle_bytes)
        text_print(&text, ", %d-byte swizzle", buffer->format.swizzle_bytes);
    Snapshot snapshot = {buffer->name, buffer->line, buffer_bytes(buffer), text_string(&text)};
    PUSH(planner->context, loop->snapshots, snapshot);
    loop->workspace_bytes += snapshot.bytes;
}

static void report_factor(const Planner *planner, LoopPlan *loop, const Factor *factor, int line) {
    static const char *const ways[] = {
        [FEED_REGISTERS] = "stays in registers",
        [FEED_SHARED] = "is shared with an earlier product",
        [FEED_THREADS] = "is written to memory by the threads",
        [FEED_COPY] = "comes by cp.async",
        [FEED_GATHER] = "comes by the producers' cp.async",
        [FEED_BULK] = "comes by bulk tensor copies",
    };
    const char *reason = factor->reason ? factor->reason
                         : factor->feed == FEED_REGISTERS
                             ? "its layout is the instruction's"
                             : "it is contiguous, aligned and known ahead";
    decide(planner, loop, line,
           format_string(planner->context, "factor %s %s", value_name(factor->source),
                         ways[factor->feed]),
           reason);
    if (factor->sliced_axis)
        decide(planner, loop, line,
               format_string(planner->context, "each group loads a slice of %s, and multicasts it",
                             value_name(factor->source)),
               "its neighbours in the cluster multiply by it too");
    if (factor->feed == FEED_BULK && factor->box.pages)
        decide(planner, loop, line,
               format_string(planner->context, "%s is copied as %d boxes",
                             value_name(factor->source), factor->box.pages),
               "each lies within one page");
    if (factor->evict_first)
        decide(planner, loop, line,
               format_string(planner->context,
                             "the level 2 cache evicts %s first, if its tensor is the larger",
                             value_name(factor->source)),
               "each part is loaded once, and would push out what is used again");
}

static void report_contraction(const Planner *planner, LoopPlan *loop,
                               const GroupMma *contraction) {
    const MatrixUnit *unit = contraction->unit;
    const ThreadLoop *thread_loop = step_of(planner, contraction->op)->thread_loop;
    const GroupStep *owner = step_of(planner, contraction->op->parent->owner);
    MmaReport report = {.line = contraction->op->position.line,
                        .rolled = is_rolled(contraction),
                        .group = live_registers(&thread_loop->layout, &thread_loop->extents)};
    report.k_loops = report.rolled ? 1 + owner->full_body : 0;
    report.description = format_string(
        planner->context, "%s%s, %d sums in each thread%s%s",
        unit ? "tensor cores by " : "multiply-adds", unit ? unit->name : "", report.group,
        contraction->reason ? ": " : "", contraction->reason ? contraction->reason : "");
    PUSH(planner->context, loop->mmas, report);
    if (contraction->swapped)
        decide(planner, loop, report.line, "the instruction computes the transposed product",
               "it takes any multiple of 8 as its columns, and only multiples of 64 as its rows");
    for (int side = 0; side < 2; side++)
        report_factor(planner, loop, &contraction->factors[side], report.line);
}

/* As in "clusters of 2 along m by 3 along k". */
static const char *describe_cluster(const Planner *planner) {
    const GroupPlan *group = planner->group;
    Text text = {.context = planner->context};
    for (int side = 0; side < 2; side++) {
        struct ClusterSide along = group->cluster.sides[side];
        if (along.size > 1)
            text_print(&text, "%s %d along %s", text.length ? " by" : "clusters of", along.size,
                       planner->loop->counters.items[along.counter].name);
    }
    if (group->split)
        text_print(&text, "%s %d along %s", text.length ? " by" : "clusters of",
                   group->cluster.parts, group->split->loop->counters.items[0].name);
    return text_string(&text);
}

static void report_group(const Planner *planner, LoopPlan *loop) {
    Context *context = planner->context;
    const GroupPlan *group = planner->group;
    int line = planner->loop->position.line;
    decide(planner, loop, line,
           format_string(context, "groups of %d threads, with %" PRId64 " bytes of shared memory",
                         group->threads, group->shared_bytes),
           planner->plan->options->warps != OPTION_AUTO ? "the option warps"
                                                        : "it suits the largest tile");
    if (planner->compact)
        decide(planner, loop, line, "large tiles stay in memory, and are visited in loops",
               "in registers, their many loads and stores would take long to compile");
    if (group->producer_threads)
        decide(planner, loop, line,
               format_string(context, "%d more threads are producers, which start copies",
                             group->producer_threads),
               "they run ahead of the rest, into the next program too");
    if (group->teams > 1)
        decide(planner, loop, line, "two teams of that many threads take the programs in turn",
               "one multiplies while the other stores");
    if (cluster_size(group->cluster) > 1)
        decide(planner, loop, line,
               format_string(context, "groups work in %s", describe_cluster(planner)),
               group->split ? "the programs are too few for the GPU, so each group sums a part"
                            : "their programs have a factor in common");
    if (group->persistent)
        decide(planner, loop, line,
               format_string(context, "%d groups on each multiprocessor share out the programs",
                             group->resident),
               group->workspace_bytes ? "each needs a workspace" : "their pipelines stay full");
    if (group->persistent && step_of(planner, planner->body->last)->barrier_after)
        decide(planner, loop, line, "a barrier", "a group's next program uses the same memory");
    if (group->order.uneven && group->persistent)
        decide(planner, loop, line,
               format_string(context, "each group takes programs from opposite ends of %s in turn",
                             planner->loop->counters.items[group->order.counter].name),
               "their lengths differ, and so each group gets an equal share");
    else if (group->order.band > 1)
        decide(planner, loop, line,
               format_string(context, "programs run in bands of %" PRId64 " across %s%s",
                             group->order.band,
                             planner->loop->counters.items[group->order.counter].name,
                             group->order.uneven && !group->order.falls ? ", from its end" : ""),
               group->order.uneven ? "the longest programs should start first"
               : planner->folds    ? "neighbours read the same pages of memory"
                                   : "neighbours share their factors in the level 2 cache");
}

static void report_step(const Planner *planner, LoopPlan *loop, const Op *op) {
    const GroupStep *step = step_of(planner, op);
    if (step->contraction)
        report_contraction(planner, loop, step->contraction);
    if (op->code == OP_LOAD && step->factors.count)
        decide(planner, loop, op->position.line,
               format_string(planner->context, "%s comes by a bulk tensor copy", op->tensor->name),
               "it arrives while the products run");
    if (op->code == OP_MMA && !step->contraction)
        PUSH(planner->context, loop->mmas,
             ((MmaReport){op->position.line, false, 0, 1,
                          "a sum across threads, as a factor's elements are each used once"}));
    if (step->speculation.scores)
        decide(planner, loop, op->position.line, "scores are masked under a branch",
               "few tiles need that, and the rest of the body needs no mask");
    else if (step->full_body)
        decide(planner, loop, op->position.line, "full tiles have a body of their own",
               step->guards.count ? "they need no masks, nor the comparisons that hold throughout"
                                  : "they need no masks");
    if (step->pieces && step->pieces->held)
        decide(
            planner, loop, op->position.line,
            format_string(planner->context, "%d pieces are held in registers", step->pieces->held),
            "they leave while the next program multiplies");
    if (step->chained && !step->nested)
        decide(planner, loop, op->position.line, "an iteration's products run on into the next",
               "the loop does nothing else");
    if (step->awaited_at && step->awaited_at->position.line != op->position.line)
        decide(planner, loop, op->position.line, "this product stays in flight",
               format_string(planner->context, "the threads need not wait for it before line %d",
                             step->awaited_at->position.line));
    if (step->deferred.mma)
        decide(planner, loop, step->deferred.mma->position.line,
               "this product is deferred to the next iteration",
               "it then runs while the threads work on the result of the one before it");
    if (step->speculation.sum)
        decide(planner, loop, step->speculation.maximum->position.line,
               "this maximum is raised only where the weights would be large",
               "the results do not depend on it");
    if (step->stays_in_threads)
        decide(planner, loop, op->position.line,
               "threads add their parts of this sum after the loop",
               "nothing in the loop reads it");
    if (step->waits_for_peer)
        decide(planner, loop, op->position.line, "two warpgroups ping-pong after this product",
               "one then multiplies while the other does not");
    if (step->in_order)
        decide(planner, loop, op->position.line, "one thread folds each line",
               "precise math goes in index order");
}

static void describe_sizes(const Planner *planner, const Op *loop, Text *text) {
    for (int i = 0; i < loop->counters.count; i++) {
        const Span *span = loop->counters.items[i].span;
        if (span)
            text_print(text, "%s = %" PRId64 ", ", span->name, planner->plan->spans[span->id].size);
    }
}

const char *describe_candidate(const Planner *planner) {
    Text text = {.context = planner->context};
    describe_sizes(planner, planner->loop, &text);
    EACH_OP(op, planner->body)
        describe_sizes(planner, op, &text);
    const GroupPlan *group = planner->group;
    text_print(&text, "and %s%d threads%s", group->teams > 1 ? "two teams of " : "", group->threads,
               planner->form.swapped ? ", transposed" : "");
    if (cluster_size(group->cluster) > 1)
        text_print(&text, ", in %s", describe_cluster(planner));
    return text_string(&text);
}

void report_plan(const Planner *planner, LoopPlan *loop) {
    loop->cost = planner->cost;
    report_group(planner, loop);
    for (int i = 0; i < planner->group->buffers.count; i++)
        report_buffer(planner, loop, planner->group->buffers.items[i]);
    EACH_OP(op, planner->body)
        report_step(planner, loop, op);
    for (int i = 0; i < planner->barriers.count; i++)
        note_decision(planner->plan, loop, planner->barriers.items[i]);
}
