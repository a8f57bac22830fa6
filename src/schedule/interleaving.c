#include "schedule/interleaving.h"

#include "prep/rewrite.h"
#include "types/entry.h"

int64_t short_row_length(const Function *function, const Facts *facts, const Tensor *tensor) {
    int last = tensor->rank - 1;
    if (tensor->parameter < 0 || last < 1 ||
        facts->tensors[tensor->parameter].unit_strides != 1U << last)
        return 0;
    const Extent *extent = function->signature->parameters[tensor->parameter].extents[last];
    int64_t length = extent->kind == EXTENT_LITERAL     ? extent->value
                     : extent->kind == EXTENT_DIMENSION ? function->instance.pinned[extent->value]
                                                        : 0;
    return length > 1 && length <= LONGEST_SHORT_ROW ? length : 0;
}

int64_t interleaved_length(const Function *function, const Facts *facts, const Op *access) {
    int64_t length = short_row_length(function, facts, access->tensor);
    return length && long_axes(index_operand(access, access->tensor->rank - 2)) ? length : 0;
}

const int64_t *find_interleaved(Context *context, const Function *function, const Facts *facts,
                                const Formula **guard) {
    const Signature *signature = function->signature;
    int64_t *lengths = NEW_ARRAY(context, int64_t, signature->parameter_count);
    *guard = NULL;
    EACH_OP(op, function->body) {
        int64_t length = is_access(op) ? interleaved_length(function, facts, op) : 0;
        if (!length || lengths[op->tensor->parameter])
            continue;
        const Tensor *tensor = op->tensor;
        lengths[tensor->parameter] = length;
        Formula stride = {FORMULA_WORD, .type = TYPE_I64,
                          .word = first_word(signature, tensor->parameter) + 2 * tensor->rank - 1,
                          .name = format_string(context, "%s.strides[-2]", tensor->name)};
        *guard = formula_both(
            context, *guard,
            formula_within(context, formula_leaf(context, stride), (double)length, (double)length));
    }
    return *guard ? lengths : NULL;
}
