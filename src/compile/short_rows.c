#include "compile/short_rows.h"

#include "ir/clone.h"
#include "prep/prep.h"
#include "schedule/interleaving.h"

enum { MANY_ROWS = 64 };

/* The product of the least sizes in the classes of the dimensions that an extent mentions. */
static double least_size(const Extent *extent, const SizeClass *classes) {
    static const double least[] = {
        [SIZE_LARGE] = 257, [SIZE_UP_TO_256] = 65, [SIZE_UP_TO_64] = 17, [SIZE_UP_TO_16] = 2, 1};
    if (extent->kind == EXTENT_DIMENSION)
        return least[classes[extent->value]];
    return extent->left ? least_size(extent->left, classes) * least_size(extent->right, classes)
                        : 1;
}

/* The dimension that is the length of a tensor's rows, if they are short and many; or -1. */
static int64_t short_row_dimension(const Parameter *parameter, const SizeClass *classes) {
    double rows = 1;
    for (int axis = 0; axis + 1 < parameter->rank; axis++)
        rows *= least_size(parameter->extents[axis], classes);
    const Extent *row = rows > MANY_ROWS ? parameter->extents[parameter->rank - 1] : NULL;
    return row && row->kind == EXTENT_DIMENSION && classes[row->value] == SIZE_UP_TO_16 ? row->value
                                                                                        : -1;
}

const int64_t *pin_short_rows(Context *context, const Function *checked, const SizeClass *classes,
                              const int64_t *sizes) {
    const Signature *signature = checked->signature;
    int64_t *pinned = duplicate(context, checked->instance.pinned,
                                (size_t)signature->dimension_count, sizeof *pinned);
    for (int i = 0; i < signature->parameter_count; i++) {
        const Parameter *parameter = &signature->parameters[i];
        int64_t dimension =
            parameter->kind == PARAMETER_TENSOR ? short_row_dimension(parameter, classes) : -1;
        if (dimension >= 0)
            pinned[dimension] = sizes[dimension];
    }
    return pinned;
}

/* NULL if there is nothing more to pin. */
static Function *pinned_copy(Context *context, const Function *function, const int64_t *pinned,
                             int64_t longest) {
    int count = function->signature->dimension_count;
    int64_t *sizes = duplicate(context, function->instance.pinned, (size_t)count, sizeof *sizes);
    Function *copy = NULL;
    for (int i = 0; i < count; i++) {
        if (sizes[i] == pinned[i] || pinned[i] > longest)
            continue;
        copy = copy ? copy : clone_function(context, function);
        copy->instance.pinned = sizes;
        sizes[i] = pinned[i];
    }
    return copy;
}

const Function *with_channels_pinned(Context *context, const Function *checked,
                                     const int64_t *pinned) {
    const Function *copy = pinned_copy(context, checked, pinned, MOST_CHANNELS);
    return copy ? copy : checked;
}

const Function *with_rows_pinned(Context *context, const Function *prepared,
                                 const int64_t *pinned) {
    Function *copy = pinned_copy(context, prepared, pinned, LONGEST_SHORT_ROW);
    if (!copy)
        return prepared;
    tidy_function(context, copy, "pin");
    if (prepared->apart)
        copy->apart = with_rows_pinned(context, prepared->apart, pinned);
    return copy;
}
