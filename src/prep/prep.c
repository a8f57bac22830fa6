#include "prep/prep.h"

#include "ir/clone.h"
#include "ir/verify.h"
#include "prep/passes.h"

static const struct {
    const char *name;
    void (*run)(Context *context, Function *function);
} passes[] = {
    {"simplify", simplify},
    {"unroll", unroll_short_loops},
    {"accumulate", fuse_accumulators},
    {"reciprocals", use_reciprocals},
    {"hoist", hoist_invariants},
    {"tidy", simplify},
};

static void report(const PrepOptions *options, const char *pass, bool finished) {
    if (options->progress)
        options->progress(options->progress_data, pass, finished);
}

Function *prepare_function(Context *context, const Function *function, const PrepOptions *options) {
    Function *prepared = clone_function(context, function);
    prepared->precise = options->precise;
    for (int i = 0; i < COUNT_OF(passes); i++) {
        report(options, passes[i].name, false);
        passes[i].run(context, prepared);
#ifndef NDEBUG
        verify_function(context, prepared, passes[i].name);
#endif
        report(options, passes[i].name, true);
    }
    prepared->prepared = true;
    renumber_function(prepared);
    verify_function(context, prepared, "prep");
    return prepared;
}
