#include "prep/arrange.h"

#include "ir/clone.h"
#include "ir/dead_code.h"
#include "ir/verify.h"
#include "prep/passes.h"

const Function *arrange_arithmetic(Context *context, const Function *prepared, FloatUnit unit) {
    if (prepared->precise)
        return prepared;
    Function *function = clone_function(context, prepared);
    Prep prep = {.context = context, .function = function};
    int built = function->op_count;
    if (unit.exp2) {
        find_sigmoids(&prep);
        invert_score_divisors(&prep);
    }
    if (function->op_count != built)
        simplify(&prep);
    if (unit.fma)
        use_reciprocals(&prep);
    if (unit.fma && unit.exp2)
        fold_exponent_scales(&prep);
    if (function->op_count != built) {
        simplify(&prep);
        hoist_invariants(&prep);
        simplify(&prep);
    }
    if (unit.fma)
        fuse_products(&prep);
    remove_dead_code(context, function, false);
    renumber_function(function);
    verify_function(context, function, "arrange");
    return function;
}
