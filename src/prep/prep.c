#include "prep/prep.h"

#include "ir/clone.h"

Function *prepare_function(Context *context, const Function *function, const PrepOptions *options) {
    Function *prepared = clone_function(context, function);
    prepared->prepared = true;
    prepared->precise = options->precise;
    return prepared;
}
