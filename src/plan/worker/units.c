/* Which dot-product instruction can take an mma's factors as they are. */
#include "plan/worker/candidate.h"

#include "plan/decode/product.h"

bool unit_takes(const Plan *plan, ElementType type, const Value *factor) {
    if (is_float(type) || is_float(factor->type))
        return type == factor->type && !plan->options->precise;
    return is_integer(factor->type) && fits_type(integer_range(plan, factor), type);
}

static bool may_saturate(const Plan *plan, const MatrixUnit *unit, const Op *mma) {
    return unit->sum == TYPE_I16 && !longest_chain(integer_range(plan, operand(mma, 0)),
                                                   integer_range(plan, operand(mma, 1)));
}

static bool find_among(const Candidate *candidate, const Op *mma, Contraction *plan,
                       const MatrixUnits *units) {
    const Plan *whole = candidate->plan;
    int64_t length = limit_of(candidate, &operand(mma, 0)->shape, result_of(mma)->shape.rank);
    for (int i = 0; i < 2 * units->count; i++) {
        const MatrixUnit *unit = &units->items[i / 2];
        int swapped = i % 2, terms = plan->form == FORM_OUTER
                                         ? unit->terms
                                         : 4 * plan->lanes / element_bytes(unit->left);
        if (is_float(unit->sum) == is_float(result_of(mma)->type) && length >= terms &&
            unit_takes(whole, unit->left, operand(mma, swapped)) &&
            unit_takes(whole, unit->right, operand(mma, !swapped)) &&
            !may_saturate(whole, unit, mma)) {
            plan->unit = unit;
            plan->swapped = swapped;
            plan->terms = terms;
            return true;
        }
    }
    return false;
}

/* Whether two rows share their columns' factor. */
static bool has_squares(const Op *mma, const Contraction *plan) {
    return plan->row_axis != NO_AXIS && plan->column_axis != NO_AXIS &&
           axis_role(mma, plan->row_axis) != ROLE_BATCH &&
           axis_role(mma, plan->column_axis) != ROLE_BATCH &&
           axis_role(mma, plan->row_axis) != axis_role(mma, plan->column_axis);
}

bool find_squares(const Candidate *candidate, const Op *mma, Contraction *plan) {
    return has_squares(mma, plan) &&
           find_among(candidate, mma, plan, &candidate->plan->target->cpu.squares);
}

void find_unit(const Candidate *candidate, const Op *mma, Contraction *plan) {
    const Cpu *cpu = &candidate->plan->target->cpu;
    if (element_bytes(result_of(mma)->type) != 4 || 4 * plan->lanes != cpu->vector_bytes)
        return;
    if (plan->form != FORM_OUTER || !find_squares(candidate, mma, plan))
        find_among(candidate, mma, plan, &cpu->units);
}
