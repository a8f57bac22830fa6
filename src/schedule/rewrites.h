/* The rewrites of the schedule stage. Each looks at one parallel loop, and may offer another way to
 * run it, with a guard or with costs. The loop stays as the other alternative.
 *
 * To add one, write its two functions in a file of this folder, and list them in schedule.c. */
#ifndef TILEC_SCHEDULE_REWRITES_H
#define TILEC_SCHEDULE_REWRITES_H

#include "base/table.h"
#include "ir/build.h"
#include "schedule/counts.h"
#include "schedule/schedule.h"

typedef struct {
    Builder builder; /* stands just before the loop */
    const Target *target;
    const Facts *facts;
    const PlanOptions *options;
    Estimator typical, most;   /* for formulas of the real sizes */
    const Sizes *likely_sizes; /* or NULL */
    int side;                  /* of the rewrite on offer */
    Table declined;            /* by rewrite and loop, where the loop still stands as it was */
} Scheduler;

typedef struct {
    const char *name;
    int side;       /* for one that comes in two: 0 for a product's left factor, 1 for its right */
    bool for_speed; /* so the general version of an object does without it */
    bool wants_sizes; /* the plan of the rewritten loop needs its counts to a factor of two */
    /* An object that is built for sizes that do not pick it does without it. Each rewrite that an
     * object has doubles its loops. */
    bool only_if_likely;
    bool for_many_rows; /* with those it is also offered to a loop that a planner takes whole */
    /* Changes nothing. If the rewrite suits the loop, describes the rewritten loop and then the
     * present one, and returns true. Their formulas may not mention the workers, since a result
     * must not depend on how many threads there are. */
    bool (*offer)(const Scheduler *scheduler, const Op *loop, Alternative offered[2]);
    /* Changes the loop in place, and may build more round it. simplify and hoist run afterwards. */
    void (*apply)(Scheduler *scheduler, Op *loop);
} Rewrite;

extern const Rewrite exchange_sums, merge_sums, share_factors, copy_left_factors,
    copy_right_factors;
extern const Rewrite chain_products, join_groups, narrow_guarded_loops, skip_masked_steps;
extern const Rewrite widen_products, share_stored_axis, take_softmax_online, separate_products,
    cut_products, take_factors_in_parts;
extern const Rewrite compute_left_factors, compute_right_factors, narrow_factors, fold_scales,
    loop_over_blocks, take_out_zero_points, compute_left_sums, compute_right_sums,
    compute_left_scales, compute_right_scales, regroup_scales, copy_scales_first;
extern const Rewrite unflatten_indexes, roll_taps, contract_all_taps;
extern const Rewrite join_neighbours, merge_row_stores, take_whole_rows, narrow_integers,
    add_short_sums, cut_whole_arrays, write_out_windows;
extern const Rewrite load_scales_early, load_addends_late, carry_stored_products;
extern const Rewrite widen_factors, hoist_checks, tile_gathered_rows, peel_short_tiles,
    align_flat_rows, cut_packed_rows, fix_group_sizes, separate_side_sums;
extern const Rewrite carry_tiles, join_small_programs, turn_long_loops_out, share_out_sorts;
extern const Rewrite fold_own_terms, join_inner_loops, scan_running_values, span_memory_counters;
extern const Rewrite tile_searches, tile_small_folds, combine_atomics, select_puts, scan_counts,
    take_rows_in_one_tile, loop_over_windows, take_moments, flatten_short_branches,
    make_tiles_cuttable, join_slivers;
extern const Rewrite cut_long_axes, split_loops, select_from_sorts, reduce_thin_products,
    compensate_sums, compensate_products, find_places_early, mirror_symmetric_products;

/* Of a product's result over a whole launch: its second longest axis (whole_tiles.c). */
int64_t expected_rows(const Scheduler *scheduler, const Shape *shape);

#endif
