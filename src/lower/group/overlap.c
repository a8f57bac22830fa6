/* A loop's deferred product. With S the leader and P the deferred one, an iteration is
 *
 *     issue S;  rescale P's sums;  issue the last iteration's P;  wait for S;  work on S's result;
 *     wait for that P, and release its stage;  compute this iteration's left factor of P
 *
 * The first iteration has no P to issue, and the last one's runs after the loop. */
#include "lower/group/state.h"

/* A try needs a maximum within which one multiply-add gives the exponent (prep/exponent.c), and
 * stands if its weights are within the range of f16. */
static const double moderate_top = 64, largest_weights = 32768;

/* The factor that has a stage in each iteration, or NULL if the loop does not change it. */
static const Factor *staged_factor(const Group *group, const Op *mma) {
    const Factor *factor = &step_for(group, mma)->contraction->factors[1];
    return factor->place == mma ? factor : NULL;
}

void begin_deferral(Group *group, const GroupStep *loop) {
    const Deferred *plan = &loop->deferred;
    Node *const *sums = group->registers[plan->accumulator->value->id];
    Deferral *deferral = group->deferral =
        MAKE(group->context, Deferral, plan, .run = declare_run(group, plan->mma, sums));
    int registers = register_count(&plan->accumulator->layout);
    deferral->scales = NEW_ARRAY(group->context, Node *, registers);
    for (int i = 0; plan->scale && i < registers; i++)
        deferral->scales[i] = declare_variable(group->writer, scalar_kind(plan->scale->type));
    if (loop->speculation.sum)
        deferral->rescales = put_variable(group->writer, put_bool(group->writer, true));
    deferral->fragments = NEW_ARRAY(group->context, Node *, deferral->run.instructions);
    for (int i = 0; i < deferral->run.instructions; i++)
        deferral->fragments[i] = declare_variable(group->writer, deferral->run.fragments[i]->kind);
}

/* The first register that has the same scale as this one. */
static int scale_register(const Group *group, const Deferred *plan, int index) {
    return first_alike(&plan->accumulator->layout,
                       varying_axes(group->lowering->plan->analysis, plan->scale), index);
}

static void rescale(Group *group, const Deferral *deferral) {
    Writer *writer = group->writer;
    const Deferred *plan = deferral->plan;
    Node *const *sums = deferral->run.sums;
    if (!plan->scale)
        return;
    if (deferral->rescales)
        begin_if(writer, put_get(writer, deferral->rescales));
    for (int i = 0; i < register_count(&plan->accumulator->layout); i++)
        if (sums[i])
            put_set(
                writer, sums[i],
                lower_binary(group->lowering, OP_MULTIPLY, put_get(writer, sums[i]),
                             put_get(writer, deferral->scales[scale_register(group, plan, i)])));
    end_blocks(group, deferral->rescales != NULL);
}

/* That of an iteration before the present one, whose tile was therefore full. */
static void await_pending_stage(Group *group, const Deferral *deferral) {
    const Factor *factor = staged_factor(group, deferral->run.mma);
    if (factor)
        await_full_tile(group, factor);
    forget_elements(group->lowering);
}

static void lower_leader(Group *group, const Op *mma) {
    const Deferral *deferral = group->deferral;
    const GroupStep *step = step_for(group, mma);
    await_factors(group, mma);
    put_barrier(group, step->barrier_before);
    Cursor cursor = cursor_of(group, step->thread_loop);
    ProductRun run = declare_run(group, mma, NULL);
    load_run(group, &run, evaluate_block(&cursor, operand(mma, 2), false));
    /* A branch to masks would lengthen every turn at the work. */
    bool turns_to_issue =
        deferral->plan->turns_to_issue || step_for(group, mma->parent->owner)->speculation.scores;
    if (step->waits_for_peer && turns_to_issue)
        wait_for_peer(group);
    issue_run(group, &run);
    begin_if(group->writer, deferral->pending);
    await_pending_stage(group, deferral);
    rescale(group, deferral);
    issue_run(group, &deferral->run);
    for (int later = 1; later >= 0; later--) {
        if (step->waits_for_peer)
            (turns_to_issue ? release_peer : wait_for_peer)(group);
        await_run(group, &run, later);
        (later ? begin_else : end_block)(group->writer);
    }
    define_block(&cursor, result_of(mma), run_results(group, &run));
    for (int i = 0; i < step->factors.count; i++)
        release_factor(group, step->factors.items[i]);
}

/* It waits even if nothing is pending, or the assembler could not tell that the sums are safe. */
static void await_pending(Group *group, const Deferral *deferral) {
    const Factor *factor = staged_factor(group, deferral->run.mma);
    if (group->peer_waits)
        release_peer(group);
    await_run(group, &deferral->run, 0);
    begin_if(group->writer, deferral->pending);
    if (factor)
        release_factor(group, factor);
    end_block(group->writer);
}

/* The assembler would move the wait up as far as the last branch, into the work that should hide
 * it. A second look at the stage is such a branch. */
static void end_work(Group *group, const Deferral *deferral) {
    begin_if(group->writer, deferral->pending);
    await_pending_stage(group, deferral);
    end_block(group->writer);
}

static void set_scales(Group *group, const Deferral *deferral) {
    const Deferred *plan = deferral->plan;
    Cursor cursor = cursor_of(group, step_for(group, plan->mma)->thread_loop);
    Node **scales = evaluate_block(&cursor, plan->scale, false);
    for (int i = 0; i < register_count(cursor.layout); i++)
        if (scales[i] && scale_register(group, plan, i) == i)
            put_set(group->writer, deferral->scales[i], scales[i]);
}

/* They are multiplied by a 1 that the assembler cannot see. It would drop a plain copy, find the
 * product's registers written while it runs, and then wait after every instruction. */
static void take_fragments(Group *group, const Deferral *deferral) {
    Writer *writer = group->writer;
    Node *one =
        put_with(writer, LOOP_ADD, put_with(writer, LOOP_SHIFT_RIGHT, group->warp_start, 16), 1);
    await_pending(group, deferral);
    for (int i = 0; i < deferral->run.instructions; i++)
        put_set(writer, deferral->run.fragments[i],
                put_binary(writer, LOOP_MULTIPLY, put_get(writer, deferral->fragments[i]),
                           put_retype(writer, one, TYPE_U32)));
}

/* Fragments that are computed before the wait go aside. */
static void prepare_deferred(Group *group, const Op *mma) {
    const Deferral *deferral = group->deferral;
    Cursor cursor = cursor_of(group, step_for(group, mma)->thread_loop);
    ProductRun run = deferral->run;
    bool early = deferral->speculates || (deferral->plan->early && !deferral->rescales);
    if (early) {
        run.fragments = deferral->fragments;
    } else {
        end_work(group, deferral);
        await_pending(group, deferral);
    }
    put_barrier(group, step_for(group, mma)->barrier_before);
    if (deferral->plan->scale && !deferral->trying)
        set_scales(group, deferral);
    if (deferral->rescales && !deferral->speculates)
        put_set(group->writer, deferral->rescales, put_bool(group->writer, true));
    run.overwrites |= early || deferral->plan->scale; /* so that the sums are left alone */
    load_run(group, &run, run.overwrites ? NULL : evaluate_block(&cursor, operand(mma, 2), false));
    if (early && !deferral->speculates) {
        end_work(group, deferral);
        take_fragments(group, deferral);
    }
    define_block(&cursor, result_of(mma), run_results(group, &run));
}

/* Any number serves in place of the block's maximum, once the running one ignores it. */
static void skip_reduction(Group *group, const Op *reduction) {
    const Value *result = result_of(reduction);
    int count = register_count(&group->plan->tiles[result->id]->layout);
    Node **values = group->registers[result->id] = NEW_ARRAY(group->context, Node *, count);
    for (int i = 0; i < count; i++)
        values[i] = put_float(group->writer, result->type, 0);
}

bool lower_overlapped(Group *group, const Op *op) {
    const Deferral *deferral = group->deferral;
    if (deferral && op == deferral->plan->leader)
        lower_leader(group, op);
    else if (deferral && op == deferral->plan->mma)
        prepare_deferred(group, op);
    else if (deferral && deferral->trying && op == deferral->trying->reduction)
        skip_reduction(group, op);
    else
        return false;
    return true;
}

static void lower_ops(Group *group, const Op *first, const Op *end) {
    for (const Op *op = first; op != end; op = op->next) {
        forget_elements(group->lowering);
        group->lowering->mapper->lower_op(group->lowering, op);
    }
    forget_elements(group->lowering);
}

/* Whether all that the warp holds of a tile is at most `limit` in magnitude. NaN is not. */
static Node *warp_is_within(Group *group, const Value *value, double limit) {
    Writer *writer = group->writer;
    const Tile *tile = group->plan->tiles[value->id];
    Node *within = put_bool(writer, true);
    for (int i = 0; i < register_count(&tile->layout); i++) {
        Node *const *element = &group->registers[tile->value->id][i];
        if (*element)
            within = put_both(
                writer, within,
                put_binary(writer, LOOP_LESS_EQUAL,
                           put_unary(writer, LOOP_ABS, join_lanes(group, element, 1, value->type)),
                           put_float(writer, value->type, limit)));
    }
    Node *vote = put_convert(writer, within, TYPE_I32);
    return put_with(writer, LOOP_NOT_EQUAL, PUT_COUNTED(group, LOOP_WARP_ALL, vote->kind, 0, vote),
                    0);
}

void lower_speculating_body(Group *group, const Op *loop, void (*carry)(const void *),
                            const void *data) {
    Writer *writer = group->writer;
    Deferral *deferral = group->deferral;
    const Speculation *speculation = &step_for(group, loop)->speculation;
    const Op *rest = deferral->plan->leader->next, *end = loop->regions[0]->last;
    Node *moderate = warp_is_within(group, speculation->top, moderate_top);
    ScoreMasks masks =
        speculation->scores ? find_score_masks(group, loop, deferral->length) : (ScoreMasks){0};
    lower_ops(group, loop->regions[0]->first, rest);
    if (speculation->scores)
        mask_scores(group, loop, masks);
    put_set(writer, deferral->rescales, put_bool(writer, true));
    deferral->speculates = true;

    begin_if(writer, moderate);
    deferral->trying = speculation;
    lower_ops(group, rest, end);
    begin_if(writer, warp_is_within(group, result_of(speculation->sum), largest_weights));
    carry(data);
    put_set(writer, deferral->rescales, put_bool(writer, false));
    deferral->trying = NULL;
    end_blocks(group, 2);

    begin_if(writer, put_get(writer, deferral->rescales));
    lower_ops(group, rest, end);
    carry(data);
    end_block(writer);

    deferral->speculates = false;
    take_fragments(group, deferral);
}

void end_deferral(Group *group) {
    const Deferral *deferral = group->deferral;
    const Factor *factor = staged_factor(group, deferral->run.mma);
    rescale(group, deferral);
    if (factor)
        await_stage(group, factor);
    issue_run(group, &deferral->run);
    locate_next_share(group);
    await_run(group, &deferral->run, 0);
    if (factor)
        release_factor(group, factor);
    group->deferral = NULL;
}
