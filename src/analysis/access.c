/* Where loads and stores reach: inside their tensors, and apart from each other. */
#include "analysis/state.h"

#include <stdlib.h>

static int index_count(const Op *access) {
    return access->operands.count - first_index(access);
}

bool holds_at(Analysis *analysis, const Op *op, Form form) {
    return prove_at_least(&analysis->algebra, analysis->ops[op->id].givens, form, 0);
}

bool never_runs(Analysis *analysis, const Op *op) {
    for (const Given *given = analysis->ops[op->id].givens; given; given = given->next)
        if (prove_at_most(&analysis->algebra, given->next, given->form, -1))
            return true;
    for (; op->parent->owner; op = op->parent->owner) {
        const Op *owner = op->parent->owner;
        if (owner->code == OP_IF && same_form(form_of(analysis, operand(owner, 0)),
                                              form_constant(op->parent != owner->regions[0])))
            return true;
        for (int i = 0; i < owner->counters.count; i++) {
            Form room = form_subtract(form_of(analysis, operand(owner, 2 * i)),
                                      form_of(analysis, operand(owner, 2 * i + 1)));
            if (holds_at(analysis, owner,
                         form_scale(room, owner->counters.items[i].step > 0 ? 1 : -1)))
                return true;
        }
    }
    return false;
}

Form indexed_extent(Analysis *analysis, const Op *access, int axis) {
    return access->tensor ? extent_form(analysis, access->tensor, axis)
                          : axis_form(analysis, operand(access, 0)->shape.axes[axis]);
}

static bool proved_inside(Analysis *analysis, const Op *access, Form index, Form extent) {
    return holds_at(analysis, access, index) &&
           holds_at(analysis, access, form_offset(form_subtract(extent, index), -1));
}

/* A form that lies inside an extent cannot have wrapped, so it need not be known to be exact. */
static bool prove_in_bounds(Analysis *analysis, const Op *access, int axis) {
    Form extent = indexed_extent(analysis, access, axis);
    const Value *index = index_operand(access, axis);
    Form form = form_of(analysis, index);
    if (proved_inside(analysis, access, form, extent))
        return true;
    Form exact = exact_form(analysis, index);
    return !same_form(exact, form) && proved_inside(analysis, access, exact, extent);
}

bool index_in_bounds(Analysis *analysis, const Op *access, int axis) {
    OpState *state = &analysis->ops[access->id];
    if (!(state->asked >> axis & 1))
        state->inside |= (uint32_t)prove_in_bounds(analysis, access, axis) << axis;
    state->asked |= 1U << axis;
    return state->inside >> axis & 1;
}

Overlap tensor_overlap(Analysis *analysis, const Tensor *a, const Tensor *b) {
    if (a == b)
        return OVERLAP_IDENTICAL;
    if (a->parameter < 0 || b->parameter < 0)
        return OVERLAP_NONE;
    const Signature *signature = analysis->function->signature;
    if (!signature->parameters[a->parameter].output && !signature->parameters[b->parameter].output)
        return OVERLAP_NONE;
    if (!analysis->facts || !analysis->facts->overlaps)
        return OVERLAP_OTHER;
    return analysis->facts->overlaps[a->parameter * signature->parameter_count + b->parameter];
}

bool same_elements(Analysis *analysis, const Op *a, const Op *b) {
    if (!a->tensor || !b->tensor || !same_shape(accessed_shape(a), accessed_shape(b)) ||
        tensor_overlap(analysis, a->tensor, b->tensor) != OVERLAP_IDENTICAL)
        return false;
    for (int axis = 0; axis < index_count(a); axis++)
        if (!same_form(form_of(analysis, index_operand(a, axis)),
                       form_of(analysis, index_operand(b, axis))))
            return false;
    return true;
}

static bool only_flows_into(Analysis *analysis, const Value *value, const Op *store, int *budget) {
    const Uses *uses = uses_of(analysis, value);
    for (const Use *use = uses->items; use < uses->items + uses->count; use++) {
        if (use->op == store && use->index == 0)
            continue;
        bool in_place =
            opcode_has(use->op->code, ELEMENTWISE) || (use->op->code == OP_MMA && use->index == 2);
        if (--*budget < 0 || !in_place || use->op->parent != store->parent ||
            !only_flows_into(analysis, result_of(use->op), store, budget))
            return false;
    }
    return uses->count > 0;
}

bool is_update(Analysis *analysis, const Op *load, const Op *store) {
    enum { MOST_USES = 256 };
    return load->code == OP_LOAD && store->code == OP_STORE && load->parent == store->parent &&
           !is_scalar(result_of(load)) && same_elements(analysis, load, store) &&
           one_to_one(analysis, store) &&
           only_flows_into(analysis, result_of(load), store, &(int){MOST_USES});
}

/* Whether a power of two divides every term but not the constant, as in 2 * i - 2 * j + 1. */
static bool never_zero_by_parity(Form form) {
    uint64_t factors = 0;
    for (int i = 0; i < form.count; i++)
        factors |= (uint64_t)form.terms[i].factor;
    return !is_void(form) && ((uint64_t)form.constant & ((factors & -factors) - 1)) != 0;
}

static bool never_equal(Analysis *analysis, const Value *a, const Value *b) {
    Algebra *algebra = &analysis->algebra;
    Form gap = form_subtract(form_of(analysis, a), form_twin(algebra, form_of(analysis, b)));
    if (never_zero_by_parity(gap))
        return true;
    /* The values may have wrapped, but not onto each other if the gap is less than 2^64. */
    Bounds bounds = form_bounds(gap);
    if (bounds.low <= -((Wide)1 << 64) || bounds.high >= (Wide)1 << 64)
        gap = form_subtract(exact_form(analysis, a), form_twin(algebra, exact_form(analysis, b)));
    return prove_at_least(algebra, NULL, gap, 1) || prove_at_most(algebra, NULL, gap, -1);
}

/* The elements of an output do not overlap each other, so different indexes suffice. */
bool disjoint_accesses(Analysis *analysis, const Op *a, const Op *b) {
    Overlap overlap = tensor_overlap(analysis, a->tensor, b->tensor);
    if (overlap != OVERLAP_IDENTICAL)
        return overlap == OVERLAP_NONE;
    for (int axis = 0; axis < index_count(a); axis++)
        if (never_equal(analysis, index_operand(a, axis), index_operand(b, axis)))
            return true;
    return false;
}

/* one_to_one works back from a place to its element: the indexes are known, and each rule finds
 * more atoms whose values follow from what is known, until all coordinates do. */
typedef struct {
    Analysis *analysis;
    const Op *access;
    LIST(Form) forms;
    LIST(const Atom *) atoms;
    uint32_t axes;
} Known;

static bool is_known(const Known *known, const Atom *atom) {
    for (int i = 0; i < known->atoms.count; i++)
        if (known->atoms.items[i] == atom)
            return true;
    return !(atom->axes & ~known->axes);
}

/* An extent of the tensor counts, since an empty one has no places to confuse. */
static bool is_positive(const Known *known, Form divisor) {
    const Tensor *tensor = known->access->tensor;
    for (int axis = 0; tensor && axis < tensor->rank; axis++)
        if (same_form(divisor, extent_form(known->analysis, tensor, axis)))
            return true;
    return form_bounds(divisor).low > 0;
}

/* A quotient and a remainder give back their dividend. */
static void learn_atom(Known *known, const Atom *atom) {
    Context *context = known->analysis->context;
    if (is_coordinate(atom))
        known->axes |= atom->axes;
    for (int i = 0; i < known->atoms.count; i++) {
        const Atom *other = known->atoms.items[i];
        bool pair = (atom->kind == ATOM_QUOTIENT && other->kind == ATOM_REMAINDER) ||
                    (atom->kind == ATOM_REMAINDER && other->kind == ATOM_QUOTIENT);
        if (pair && atom->left == other->left && atom->right == other->right &&
            !form_axes(*atom->right) && is_positive(known, *atom->right))
            PUSH(context, known->forms, *atom->left);
    }
    PUSH(context, known->atoms, atom);
}

static int compare_factors(const void *a, const void *b) {
    int64_t x = llabs(((const Term *)a)->factor), y = llabs(((const Term *)b)->factor);
    return (x > y) - (x < y);
}

/* Unknown atoms follow from a form if they are its digits: each factor exceeds the reach of the
 * smaller terms, and the whole is too short to wrap onto itself. */
static bool learn_from(Known *known, Form form) {
    Term digits[MAX_TERMS];
    int count = 0;
    for (int i = 0; i < form.count; i++)
        if (!is_known(known, form.terms[i].atom))
            digits[count++] = form.terms[i];
    qsort(digits, (size_t)count, sizeof(Term), compare_factors);
    Wide reach = 0;
    for (int i = 0; i < count; i++) {
        Bounds bounds = digits[i].atom->bounds;
        if (llabs(digits[i].factor) <= reach)
            return false;
        reach -= product_at_least(bounds.low - bounds.high, llabs(digits[i].factor));
    }
    if (reach > UINT64_MAX)
        return false;
    for (int i = 0; i < count; i++)
        learn_atom(known, digits[i].atom);
    return count > 0;
}

static bool prove_one_to_one(Analysis *analysis, const Op *access) {
    Known known = {.analysis = analysis, .access = access};
    for (int axis = 0; axis < index_count(access); axis++)
        PUSH(analysis->context, known.forms, form_of(analysis, index_operand(access, axis)));
    for (bool progress = true; progress;) {
        progress = false;
        for (int i = 0; i < known.forms.count; i++)
            progress |= learn_from(&known, known.forms.items[i]);
    }
    const Shape *shape = accessed_shape(access);
    for (int axis = 0; axis < shape->rank; axis++)
        if (!(known.axes >> axis & 1) &&
            form_bounds(axis_form(analysis, shape->axes[axis])).high > 1)
            return false;
    return true;
}

bool one_to_one(Analysis *analysis, const Op *access) {
    OpState *state = &analysis->ops[access->id];
    if (!state->asked_one_to_one)
        state->one_to_one = prove_one_to_one(analysis, access);
    state->asked_one_to_one = true;
    return state->one_to_one;
}
