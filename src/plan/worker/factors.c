#include "plan/worker/factors.h"

#include "base/integer.h"
#include "prep/rewrite.h"

#include <math.h>

enum { WIDEST_STEP = 4 /* between the lanes of a vector that is read from a window */ };

bool factor_varies(const Candidate *candidate, const Op *mma, int side, int axis) {
    return limit_of(candidate, &operand(mma, side)->shape, axis) > 1 &&
           factor_has_axis(mma, side, axis);
}

int64_t count_along(const Candidate *candidate, Axis axis) {
    return axis.span ? candidate->plan->spans[axis.span->id].count : axis.length;
}

int large_matrix_axis(const Candidate *candidate, const Op *mma) {
    enum { FEW_ROWS = 16 };
    const Shape *shape = outputs(mma);
    int large = NO_AXIS;
    int64_t rows = 1;
    for (int a = 0; a < shape->rank; a++) {
        int64_t count = count_along(candidate, shape->axes[a]);
        if (count > FEW_ROWS && large == NO_AXIS)
            large = a;
        else
            rows = saturating_product(rows, count);
    }
    return candidate->plan->target->device == DEVICE_CPU && rows <= FEW_ROWS &&
                   count_along(candidate, operand(mma, 0)->shape.axes[k_axis(mma)]) >
                       MOST_CACHED_ROWS
               ? large
               : NO_AXIS;
}

bool passes_matrix(const Candidate *candidate, const Op *mma, const Contraction *plan) {
    return plan->form == FORM_DOT && plan->column_axis != NO_AXIS &&
           large_matrix_axis(candidate, mma) == plan->column_axis;
}

Operand operand_in(const Candidate *candidate, const Op *mma, const Contraction *plan, int side) {
    int axes[MAX_RANK];
    Operand read = {.source = behind_views(operand(mma, side), axes)};
    read.along = plan->form == FORM_DOT ? k_axis(mma) : plan->column_axis;
    if (plan->lanes == 1 || !factor_varies(candidate, mma, side, read.along))
        read.along = NO_AXIS;
    read.inner = read.along == NO_AXIS ? NO_AXIS : axes[read.along];
    read.k = axes[k_axis(mma)];
    return read;
}

bool has_one_reader(const Candidate *candidate, const Value *value) {
    return candidate->program->tiles[value->id].reads.count == 1;
}

bool is_forwarded(const Candidate *candidate, const Operand *read) {
    return candidate->program->tiles[read->source->id].storage == TILE_FORWARDED;
}

bool reads_panels(const Candidate *candidate, const Contraction *plan, const Operand *read) {
    return plan->form == FORM_OUTER && read->along != NO_AXIS && is_forwarded(candidate, read) &&
           lies_in_panels(candidate, read->source, read->inner);
}

Window window_of(const Candidate *candidate, const Op *mma, const Contraction *plan,
                 const Operand *read) {
    if (candidate->plan->target->device != DEVICE_CPU || plan->form != FORM_OUTER || plan->unit ||
        !has_one_reader(candidate, read->source))
        return (Window){0};
    Window window = find_window(candidate, read->source, NO_AXIS);
    const Overlay *strided = overlay_folding(&window, read->inner);
    return !strided ||
                   (!is_matrix_product(mma) && strided->step > 1 && strided->step <= WIDEST_STEP)
               ? window
               : find_window(candidate, read->source, read->inner);
}

double blocks_of(const Candidate *candidate, const Op *mma, int axis, Blocking blocking) {
    return ceil(typical_length(candidate, outputs(mma), axis) / (double)blocking.size);
}

double terms_of(const Candidate *candidate, const Op *mma) {
    return typical_length(candidate, &operand(mma, 0)->shape, k_axis(mma)) * (double)tap_count(mma);
}

static bool is_widened(const Value *factor) {
    const Value *source = behind_views(factor, NULL);
    return is_narrow_float(
        (defined_by(source, OP_CONVERT) ? operand(source->op, 0) : source)->type);
}

bool hides_memory(const Op *mma, const Contraction *plan) {
    return plan->rows.size == BUSY_STREAMS &&
           (is_widened(operand(mma, 0)) || is_widened(operand(mma, 1)));
}
