#include "prep/prep.h"

#include "ir/clone.h"
#include "ir/verify.h"
#include "prep/passes.h"

static const struct {
    const char *name;
    void (*run)(Prep *prep);
    bool numeric_core;
} passes[] = {
    {"simplify", simplify, false},
    {"hoist", hoist_invariants, false},
    {"outer-scalars", move_outer_scalars, true},
    {"tighten-bounds", tighten_bounds, true},
    {"promote-sums", promote_sums, true},
    {"carry-elements", carry_stored_elements, true},
    {"lift-guards", lift_guards, true},
    {"fold-conditions", fold_conditions, true},
    {"match-widths", match_sum_widths, true},
    {"unroll", unroll_short_loops, false},
    {"tile-sums", tile_sums, true},
    {"widen-programs", widen_programs, true},
    {"contract-products", contract_products, true},
    {"fuse-accumulators", fuse_accumulators, false},
    {"hoist-again", hoist_invariants, false},
};

/* Every pass that builds something is followed by simplify, so each may count on simple IR. */
static void run_passes(Prep *prep, const Function *original, const PrepOptions *options) {
    Function *function = prep->function = clone_function(prep->context, original);
    function->precise = options->precise;
    for (int i = 0; i < COUNT_OF(passes); i++) {
        if (passes[i].numeric_core && !options->numeric_core)
            continue;
        report_pass(options->observer, passes[i].name, NULL);
        int built = function->op_count;
        prep->moved = false;
        passes[i].run(prep);
#ifndef NDEBUG
        verify_function(prep->context, function, passes[i].name);
#endif
        if (passes[i].run != simplify && (prep->moved || function->op_count != built))
            simplify(prep);
        report_pass(options->observer, passes[i].name, function);
    }
    function->prepared = true;
    renumber_function(function);
    verify_function(prep->context, function, "prep");
}

Function *prepare_function(Context *context, const Function *function, const PrepOptions *options) {
    Prep best = {.context = context, .assume_apart = true};
    run_passes(&best, function, options);
    if (!best.relied_on_apart)
        return best.function;
    Prep general = {.context = context};
    report_pass(options->observer, "allow-overlap", NULL);
    run_passes(&general, function,
               &(PrepOptions){.precise = options->precise, .numeric_core = options->numeric_core});
    report_pass(options->observer, "allow-overlap", general.function);
    general.function->apart = best.function;
    return general.function;
}

void tidy_function(Context *context, Function *function, const char *after) {
    Prep prep = {.context = context, .function = function};
    simplify(&prep);
    hoist_invariants(&prep);
    simplify(&prep);
    renumber_function(function);
    verify_function(context, function, after);
}
