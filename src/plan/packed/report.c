/* What `explain` says of the packed mapping. */
#include "plan/packed/planner.h"

static const char *describe_product(Context *context, const PackedPlan *packed,
                                    const PackedLoop *loop) {
    if (loop->by_lanes)
        return "multiply-adds: there is one row, so each thread loads and widens its own weights";
    Text text = {.context = context};
    const MatrixUnit *unit = NULL;
    for (int i = 0; !unit && i < loop->mixed.count; i++)
        unit = loop->mixed.items[i]->unit;
    if (!unit)
        return format_string(context, "decoding form along %s: multiply-adds, as there is one row",
                             packed->column_span->name);
    unit = packed->producers ? dot_unit(packed->gpu, unit->left, WARPGROUP_WARPS) : unit;
    text_print(&text, "decoding form along %s: %s on %s, with the weights decoded in registers",
               packed->column_span->name, unit->name, element_name(unit->left));
    if (loop->quad_rounds > 1)
        text_print(&text, "; each thread takes whole rounds");
    if (loop->row_parts > 1)
        text_print(&text, "; an activation is the sum of %d of those", loop->row_parts);
    if (loop->direct_loads)
        text_print(&text, "; %d values of each round are loaded and not copied",
                   loop->direct_loads);
    return text_string(&text);
}

static void report_pipeline(const Plan *plan, const Pipeline *pipeline, LoopPlan *loop) {
    static const char *const feeds[] = {
        [ROWS_COMPUTED] = "each group puts the activations in order for itself",
        [ROWS_COPIED] = "a kernel before it puts the activations in order, and they are copied too",
        [ROWS_IN_BULK] = "a kernel before it puts the activations in order, for bulk copies",
        [ROWS_IN_PLACE] = "a kernel before it puts the activations in order"};
    Context *context = plan->context;
    const PackedLoop *packed = pipeline->loop;
    int line = packed->decoding.loop->position.line;
    PUSH(context, loop->mmas,
         ((MmaReport){line, true, 1, 1, describe_product(context, loop->packed, packed)}));
    if (packed->by_lanes)
        return;
    for (int i = 0; i < packed->streams.count; i++) {
        const StreamStage *stage = &pipeline->streams[i];
        int64_t bytes = (int64_t)pipeline->slots * stage->lines * stage->pitch;
        loop->workspace_bytes += bytes;
        PUSH(context, loop->snapshots,
             ((Snapshot){packed->streams.items[i].tensor->name, line, bytes,
                         pipeline->slots < pipeline->stages
                             ? "copied into shared memory, all at once"
                             : format_string(context, "copied ahead into shared memory, %d stages",
                                             pipeline->stages)}));
    }
    note_decision(plan, loop,
                  (Decision){line, format_string(context, "%d rounds in a stage", pipeline->rounds),
                             .reason = feeds[pipeline->feed]});
}

void report_packed(const Plan *plan, LoopPlan *loop, const char *description) {
    const PackedPlan *packed = loop->packed;
    const WarpShares *shares = &packed->shares;
    for (int i = 0; i < packed->pipelines.count; i++)
        report_pipeline(plan, &packed->pipelines.items[i], loop);
    note_decision(
        plan, loop,
        (Decision){loop->loop->position.line, description,
                   .reason = format_string(
                       plan->context, "%d x %d x %d warps share the rows, columns and rounds",
                       shares->row_warps, shares->column_warps, shares->round_warps)});
}
