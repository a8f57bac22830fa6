#include "schedule/schedule.h"

#include "base/table.h"
#include "ir/clone.h"
#include "prep/arrange.h"
#include "prep/prep.h"
#include "prep/rewrite.h"
#include "schedule/deferred_folds.h"
#include "schedule/hints.h"
#include "schedule/interleaving.h"
#include "schedule/lagging_maxima.h"
#include "schedule/offsets.h"
#include "schedule/rewrites.h"
#include "target/gpu.h"

#include <math.h>

/* In order: each sees the loops that those before it have made. Compensation comes last, as
 * it hides the sums that others look for. */
/* clang-format off */
static const Rewrite *const rewrites[] = {&fix_group_sizes,
                                          &widen_products,
                                          &take_softmax_online,
                                          &separate_products,
                                          &widen_products,
                                          &cut_packed_rows,
                                          &separate_side_sums,
                                          &join_groups,
                                          &unflatten_indexes,
                                          &hoist_checks,
                                          &loop_over_windows,
                                          &select_puts,
                                          &carry_stored_products,
                                          &roll_taps,
                                          &contract_all_taps,
                                          &exchange_sums,
                                          &merge_sums,
                                          &reduce_thin_products,
                                          &take_whole_rows,
                                          &chain_products,
                                          &fold_scales,
                                          &narrow_factors,
                                          &loop_over_blocks,
                                          &compute_left_factors,
                                          &compute_right_factors,
                                          &join_inner_loops,
                                          &take_softmax_online,
                                          &narrow_guarded_loops,
                                          &skip_masked_steps,
                                          &span_memory_counters,
                                          &flatten_short_branches,
                                          &scan_running_values,
                                          &reduce_thin_products,
                                          &scan_counts,
                                          &fold_own_terms,
                                          &tile_searches,
                                          &tile_small_folds,
                                          &tile_small_folds,
                                          &share_out_sorts,
                                          &join_small_programs,
                                          &fold_own_terms,
                                          &join_neighbours,
                                          &write_out_windows,
                                          &combine_atomics,
                                          &take_rows_in_one_tile,
                                          &merge_row_stores,
                                          &cut_whole_arrays,
                                          &make_tiles_cuttable,
                                          &cut_products,
                                          &take_out_zero_points,
                                          &compute_left_sums,
                                          &compute_right_sums,
                                          &cut_long_axes,
                                          &join_slivers,
                                          &join_inner_loops,
                                          &load_addends_late,
                                          &narrow_factors,
                                          &compute_left_factors,
                                          &compute_right_factors,
                                          &align_flat_rows,
                                          &widen_factors,
                                          &regroup_scales,
                                          &compute_left_scales,
                                          &compute_right_scales,
                                          &share_factors,
                                          &copy_left_factors,
                                          &copy_right_factors,
                                          &copy_right_factors,
                                          &copy_scales_first,
                                          &load_scales_early,
                                          &take_moments,
                                          &turn_long_loops_out,
                                          &split_loops,
                                          &share_stored_axis,
                                          &take_factors_in_parts,
                                          &carry_tiles,
                                          &tile_gathered_rows,
                                          &peel_short_tiles,
                                          &select_from_sorts,
                                          &narrow_integers,
                                          &add_short_sums,
                                          &compensate_products,
                                          &compensate_sums,
                                          &find_places_early,
                                          &mirror_symmetric_products,
                                          NULL};
/* clang-format on */

int pick_alternative(const Choice *choice, const Sizes *sizes) {
    int best = choice->alternatives.count - 1;
    double least = INFINITY;
    for (int i = best; i >= 0; i--) {
        const Alternative *each = &choice->alternatives.items[i];
        double cost = each->cost ? evaluate_formula(each->cost, sizes) : 0;
        if (cost <= least && (!each->guard || evaluate_formula(each->guard, sizes) != 0)) {
            best = i;
            least = cost;
        }
    }
    return best;
}

bool depends_on_sizes(const Choice *choice) {
    for (int i = 0; i < choice->alternatives.count; i++) {
        const Alternative *each = &choice->alternatives.items[i];
        if ((each->guard && each->guard->kind != FORMULA_NUMBER) ||
            (each->cost && each->cost->kind != FORMULA_NUMBER))
            return true;
    }
    return false;
}

/* Puts the loop in the second branch of `if picked`, and returns a copy of it in the first. */
static Op *branch_on_choice(Builder *builder, Op *loop, int choice) {
    Value *picked = build_value(builder, OP_PICKED, TYPE_BOOL, NULL, 0, NULL);
    picked->op->index = choice;
    Op *branch = build_branch(builder, picked);
    remove_op(loop);
    stand_before(builder, branch->regions[1]->last);
    insert_op(builder, loop);
    stand_before(builder, branch->regions[0]->last);
    return copy_op(&(Copier){.builder = builder}, loop);
}

/* Whether a program's product is so large each way that its factors are best decoded just once. */
static const Formula *has_many_rows(const Scheduler *scheduler, const Op *program) {
    enum { MANY_ROWS = 768 };
    Context *context = scheduler->builder.context;
    const Formula *spans = formula_number(context, 0);
    for (int i = 0; i < program->counters.count; i++)
        if (program->counters.items[i].span)
            spans =
                formula_of(context, FORMULA_ADD, spans,
                           formula_of(context, FORMULA_LESS, formula_number(context, MANY_ROWS - 1),
                                      count_formula(&scheduler->typical, program, i)));
    return formula_of(context, FORMULA_LESS, formula_number(context, 1), spans);
}

/* The guard under which a rewrite is offered to a loop that a planner takes whole, or NULL. */
static const Formula *guard_for_whole(const Scheduler *scheduler, const Rewrite *rewrite,
                                      const Op *loop, const Formula *too_long) {
    if (rewrite == &compensate_products || rewrite == &compensate_sums)
        return too_long;
    return rewrite->for_many_rows && scheduler->likely_sizes ? has_many_rows(scheduler, loop)
                                                             : NULL;
}

/* Returns whether the function has changed. `too_long` is what plan_whole gives. */
static bool offer_rewrite(Scheduler *scheduler, const Rewrite *rewrite, Op *loop,
                          const ScheduleRequest *request, Version *version,
                          const Formula *too_long) {
    const Sizes *sizes = request->sizes, *likely = request->likely_sizes;
    Context *context = scheduler->builder.context;
    Alternative *offered = NEW_ARRAY(context, Alternative, 2);
    stand_before(&scheduler->builder, loop);
    scheduler->side = rewrite->side;
    const void *pair[] = {rewrite, loop};
    if (rewrite->only_if_likely && table_get(&scheduler->declined, pair, sizeof pair))
        return false;
    const Formula *guard = too_long ? guard_for_whole(scheduler, rewrite, loop, too_long) : NULL;
    if ((too_long && !guard) || !rewrite->offer(scheduler, loop, offered))
        return false;
    if (guard)
        offered[0].guard = formula_both(context, offered[0].guard, guard);
    Choice *choice = MAKE(context, Choice, loop->position.line, {offered, 2, 2}, EVERY_ALTERNATIVE,
                          rewrite->wants_sizes);
    if (sizes || !depends_on_sizes(choice))
        choice->kept = pick_alternative(choice, sizes);
    else if (rewrite->only_if_likely && likely && pick_alternative(choice, likely) == AS_IT_WAS)
        return false;
    if (choice->kept != REWRITTEN)
        table_put(context, &scheduler->declined, pair, sizeof pair, choice);
    if (choice->kept == EVERY_ALTERNATIVE)
        loop = branch_on_choice(&scheduler->builder, loop, version->choices.count);
    PUSH(context, version->choices, choice);
    if (choice->kept == AS_IT_WAS)
        return false;
    stand_before(&scheduler->builder, loop);
    rewrite->apply(scheduler, loop);
    return true;
}

/* Whether no output overlaps another tensor. */
static bool outputs_are_apart(const Signature *signature, const Facts *facts) {
    int count = signature->parameter_count;
    for (int a = 0; a < count; a++)
        for (int b = 0; b < count; b++)
            if (a != b && signature->parameters[a].output &&
                signature->parameters[b].kind == PARAMETER_TENSOR &&
                facts->overlaps[a * count + b] != OVERLAP_NONE)
                return false;
    return true;
}

/* Between the two forms that prep may give. The facts settle it. */
static const Function *choose_form(Context *context, const Function *prepared, Version *version) {
    if (!prepared->apart)
        return prepared;
    Formula apart = {FORMULA_NUMBER, outputs_are_apart(prepared->signature, version->facts),
                     .name = "no output overlaps another tensor"};
    Alternative forms[] = {{"loops reordered and widened", .guard = formula_leaf(context, apart)},
                           {.description = "loads and stores in the kernel's order"}};
    Choice *choice =
        MAKE(context, Choice, prepared->signature->position.line,
             {duplicate(context, forms, 2, sizeof *forms), 2, 2}, .kept = EVERY_ALTERNATIVE);
    choice->kept = pick_alternative(choice, NULL);
    PUSH(context, version->choices, choice);
    return choice->kept == REWRITTEN ? prepared->apart : prepared;
}

/* Whether a guard holds at the sizes that the version is for. Launches that differ compile anew. */
static bool settle(Context *context, Version *version, const Sizes *sizes, const Formula *guard,
                   const char *holds, const char *fails) {
    Alternative ways[] = {{holds, .guard = guard}, {.description = fails}};
    Choice *choice =
        MAKE(context, Choice, version->function->signature->position.line,
             {duplicate(context, ways, 2, sizeof *ways), 2, 2}, .kept = EVERY_ALTERNATIVE);
    choice->kept = pick_alternative(choice, sizes);
    PUSH(context, version->choices, choice);
    return choice->kept == REWRITTEN;
}

/* The library compiles for the strides that it is given. An object needs a general version. */
static void choose_row_strides(Context *context, const ScheduleRequest *request, Version *version) {
    const Formula *guard;
    const int64_t *strides = find_interleaved(context, version->function, version->facts, &guard);
    if (!strides || (!request->sizes && !request->general_facts))
        return;
    if (!request->sizes) {
        version->row_strides = strides;
        version->has_row_strides = guard;
        return;
    }
    version->row_strides =
        settle(context, version, request->sizes, guard, "with short rows that follow one another",
               "with those rows anywhere")
            ? strides
            : NULL;
}

static void choose_multiples(const Scheduler *scheduler, const Sizes *sizes, Version *version) {
    Context *context = scheduler->builder.context;
    int64_t *multiples = find_wanted_multiples(scheduler, version->function);
    for (int i = 0; i < version->function->signature->dimension_count; i++) {
        if (!multiples[i])
            continue;
        const Formula *size = dimension_formula(&scheduler->typical, i);
        const Formula *down =
            formula_with(context, FORMULA_DIVIDE_DOWN, size, (double)multiples[i]);
        const Formula *divides =
            formula_of(context, FORMULA_LESS, formula_with(context, FORMULA_ADD, size, -1),
                       formula_with(context, FORMULA_MULTIPLY, down, (double)multiples[i]));
        if (!settle(context, version, sizes,
                    formula_both(context, formula_with(context, FORMULA_LESS, size, INT32_MAX),
                                 divides),
                    "with offsets in rows that keep vectors aligned", "with any offsets"))
            multiples[i] = 0;
    }
    version->multiples = multiples;
}

/* Adds what plan_whole gives for each parallel loop. A rewrite may have made one that it takes. */
static void find_whole_loops(Context *context, const Version *version,
                             const ScheduleRequest *request, Table *whole) {
    EACH_OP(op, version->function->body) {
        if (op->code != OP_PARALLEL || !request->plan_whole ||
            table_get(whole, (const void *)&op, sizeof(Op *)))
            continue;
        const Formula *too_long = request->plan_whole(context, version, request->target, op);
        if (too_long)
            table_put(context, whole, (const void *)&op, sizeof(Op *), (void *)too_long);
    }
}

static const Version *make_version(Context *context, const Function *prepared,
                                   const ScheduleRequest *request, bool general) {
    Version *version =
        MAKE(context, Version, NULL, general ? request->general_facts : request->facts,
             general ? request->general_options : request->options, .choices = {0});
    Function *function = clone_function(context, choose_form(context, prepared, version));
    function->scheduled = true;
    Scheduler scheduler = {{.context = context, .function = function},
                           request->target,
                           version->facts,
                           version->options,
                           .typical = {context, function, .most = false},
                           .most = {context, function, .most = true},
                           .likely_sizes = request->likely_sizes};
    PassObserver observer = general ? (PassObserver){0} : request->observer;
    version->function = function;
    Table whole = {0};
    for (const Rewrite *const *rewrite = rewrites; *rewrite; rewrite++) {
        if (*rewrite == &compensate_products && request->target->gpu && !function->precise)
            mark_deferred_folds(context, function);
        LIST(Op *) loops = {0};
        for (Op *op = function->body->first; op; op = walk_next(function->body, op))
            if (op->code == OP_PARALLEL && !(general && (*rewrite)->for_speed))
                PUSH(context, loops, op);
        bool changed = false;
        for (Op **loop = loops.items; loop < loops.items + loops.count; loop++) {
            const Formula *too_long = table_get(&whole, (const void *)loop, sizeof(Op *));
            if (!offer_rewrite(&scheduler, *rewrite, *loop, request, version, too_long))
                continue;
            changed = true;
            if (too_long && (*rewrite)->for_many_rows) /* the planner is asked again */
                table_put(context, &whole, (const void *)loop, sizeof(Op *), NULL);
        }
        if (changed)
            tidy_function(context, function, (*rewrite)->name);
        if (changed || rewrite == rewrites) /* the first is for every loop */
            find_whole_loops(context, version, request, &whole);
        report_pass(observer, (*rewrite)->name, function);
    }
    const Gpu *gpu = request->target->gpu;
    if (gpu && gpu->tensor_copy && !function->precise)
        mark_lagging_maxima(context, function);
    FloatUnit unit = {.fma = gpu ? gpu->fma : request->target->cpu.fma,
                      .exp2 = gpu && gpu->fast_math};
    version->function = arrange_arithmetic(context, function, unit);
    report_pass(observer, "arrange", version->function);
    if (!gpu && !general && !version->facts->guessed_strides)
        choose_row_strides(context, request, version);
    if (gpu && !general && request->sizes)
        choose_multiples(&scheduler, request->sizes, version);
    if (request->likely_sizes && !general)
        hint_at_sizes(context, version, request->likely_sizes, gpu);
    return version;
}

Choice *make_schedule(Context *context, const Function *prepared, const ScheduleRequest *request) {
    Choice *choice = NEW(context, Choice);
    choice->line = prepared->signature->position.line;
    choice->kept = EVERY_ALTERNATIVE;
    Alternative likely = {.description = "for the layouts given",
                          .version = make_version(context, prepared, request, false)};
    PUSH(context, choice->alternatives, likely);
    if (!request->general_facts)
        return choice;
    const Formula *hold = formula_leaf(context, (Formula){FORMULA_FACTS, .name = "the facts hold"});
    choice->alternatives.items[0].guard =
        formula_both(context, likely.version->has_row_strides,
                     formula_of(context, FORMULA_LESS, formula_number(context, 0), hold));
    const Version *general = make_version(context, prepared, request, true);
    /* The general version copes with other strides, but may lack a faster form or a rewrite. */
    if (general->facts->guessed_strides &&
        (prepared->apart || general->choices.count < likely.version->choices.count)) {
        Facts *facts = duplicate(context, request->facts, 1, sizeof *facts);
        facts->guessed_strides = true;
        ScheduleRequest strided = *request;
        strided.facts = facts;
        strided.observer = (PassObserver){0};
        PUSH(context, choice->alternatives,
             ((Alternative){"for other strides", hold,
                            .version = make_version(context, prepared, &strided, false)}));
    }
    PUSH(context, choice->alternatives, ((Alternative){"for any layout", .version = general}));
    return choice;
}
