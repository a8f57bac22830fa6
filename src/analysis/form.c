#include "analysis/form.h"

#include "base/integer.h"

#include <string.h>

enum { MAX_ATOM_SIZE = 120, MAX_FACTORS = 6 };

Wide product_at_least(Wide a, Wide b) {
    if (a == (int64_t)a && b == (int32_t)b)
        return a * b;
    double estimate = (double)a * (double)b;
    if (estimate < -0x1p99)
        return -UNBOUNDED;
    return estimate > 0x1p99 ? (Wide)1 << 98 : a * b;
}

Wide sum_at_least(Wide a, Wide b) {
    return a <= -UNBOUNDED || b <= -UNBOUNDED ? -UNBOUNDED : a + b;
}

Wide quotient_down(Wide a, Wide divisor) {
    if (a <= -UNBOUNDED || a >= UNBOUNDED || divisor == 1)
        return a;
    return a / divisor - (a % divisor < 0);
}

Bounds form_bounds(Form form) {
    if (is_void(form))
        return (Bounds){-UNBOUNDED, UNBOUNDED};
    Wide low = form.constant, negated_high = -(Wide)form.constant;
    for (int i = 0; i < form.count; i++) {
        Bounds atom = form.terms[i].atom->bounds;
        Wide factor = form.terms[i].factor;
        low = sum_at_least(low, product_at_least(factor > 0 ? atom.low : atom.high, factor));
        negated_high = sum_at_least(negated_high,
                                    product_at_least(factor > 0 ? atom.high : atom.low, -factor));
    }
    return (Bounds){low, -negated_high};
}

static size_t used_bytes(const Form *form) {
    return offsetof(Form, terms) + (size_t)form->count * sizeof(Term);
}

bool same_form(Form a, Form b) {
    return !is_void(a) && a.count == b.count && !memcmp(&a, &b, used_bytes(&a));
}

uint32_t form_axes(Form form) {
    uint32_t axes = 0;
    for (int i = 0; i < form.count; i++)
        axes |= form.terms[i].atom->axes;
    return axes;
}

static bool comes_before(const Atom *a, const Atom *b) {
    return a->level != b->level ? a->level < b->level : a->serial < b->serial;
}

/* INT64_MIN is left out so that every factor has a magnitude. */
static bool fits(Wide value) {
    return value > INT64_MIN && value <= INT64_MAX;
}

Form form_combine(int64_t a, Form x, int64_t b, Form y) {
    Wide constant = (Wide)a * x.constant + (Wide)b * y.constant;
    if (is_void(x) || is_void(y) || !fits(constant))
        return VOID_FORM;
    Form sum = form_constant((int64_t)constant);
    for (int i = 0, j = 0; i < x.count || j < y.count;) {
        bool from_x =
            j == y.count || (i < x.count && !comes_before(y.terms[j].atom, x.terms[i].atom));
        const Atom *atom = from_x ? x.terms[i].atom : y.terms[j].atom;
        Wide factor = from_x ? (Wide)a * x.terms[i++].factor : 0;
        if (j < y.count && y.terms[j].atom == atom)
            factor += (Wide)b * y.terms[j++].factor;
        if (!factor)
            continue;
        if (!fits(factor) || sum.count == MAX_TERMS)
            return VOID_FORM;
        sum.terms[sum.count++] = (Term){atom, (int64_t)factor};
    }
    return sum;
}

Form form_add(Form x, Form y) {
    return form_combine(1, x, 1, y);
}

Form form_subtract(Form x, Form y) {
    return form_combine(1, x, -1, y);
}

Form form_offset(Form x, int64_t by) {
    return form_add(x, form_constant(by));
}

Form form_scale(Form x, int64_t by) {
    return form_combine(by, x, 0, form_constant(0));
}

static const Form *intern_form(Algebra *algebra, Form form) {
    if (is_void(form))
        return NULL;
    Form *known = table_get(&algebra->forms, &form, used_bytes(&form));
    if (!known) {
        known = duplicate(algebra->context, &form, 1, sizeof form);
        table_put(algebra->context, &algebra->forms, &form, used_bytes(&form), known);
    }
    return known;
}

static void inherit(Atom *atom, const Form *form) {
    for (int i = 0; form && i < form->count; i++) {
        const Atom *inner = form->terms[i].atom;
        atom->axes |= inner->axes;
        atom->local |= inner->local;
        atom->level = (int)larger(atom->level, inner->level);
        atom->size += inner->size;
    }
}

static bool is_variable(AtomKind kind) {
    return kind == ATOM_VARIABLE || kind == ATOM_CHOICE;
}

static Form intern_atom(Algebra *algebra, AtomKind kind, Variable variable, Bounds bounds,
                        Form left, Form right) {
    Atom atom = {kind,
                 intern_form(algebra, left),
                 intern_form(algebra, right),
                 variable,
                 bounds,
                 .local = variable.local,
                 .size = 1};
    inherit(&atom, atom.left);
    inherit(&atom, atom.right);
    if (atom.size > MAX_ATOM_SIZE)
        return VOID_FORM;
    uint64_t key[6] = {(uint64_t)kind << 40 | (uint64_t)variable.origin << 36 |
                           (uint64_t)variable.twin << 32 | (uint32_t)variable.id,
                       (uintptr_t)atom.left, (uintptr_t)atom.right};
    memcpy(&key[3], variable.axes, sizeof variable.axes);
    Atom *known = table_get(&algebra->atoms, key, sizeof key);
    if (known)
        return form_of_atom(known);
    for (int i = 0; i < MAX_RANK; i++)
        atom.axes |= 1U << variable.axes[i] >> 1;
    atom.serial = (int)algebra->atoms.count;
    if (is_variable(kind))
        atom.level = atom.serial;
    known = duplicate(algebra->context, &atom, 1, sizeof atom);
    table_put(algebra->context, &algebra->atoms, key, sizeof key, known);
    return form_of_atom(known);
}

Form form_variable(Algebra *algebra, AtomKind kind, Variable variable, Bounds bounds, Form left,
                   Form right) {
    Form form = VOID_FORM;
    if (kind == ATOM_VARIABLE || (!is_void(left) && !is_void(right)))
        form = intern_atom(algebra, kind, variable, bounds, left, right);
    return is_void(form) ? intern_atom(algebra, ATOM_VARIABLE, variable, bounds, form, form) : form;
}

static Form derived(Algebra *algebra, AtomKind kind, Bounds bounds, Form left, Form right) {
    return intern_atom(algebra, kind, (Variable){0}, bounds, left, right);
}

Form form_wrapped(Algebra *algebra, Form x) {
    return is_void(x)
               ? x
               : derived(algebra, ATOM_WRAPPED, (Bounds){INT64_MIN, INT64_MAX}, x, VOID_FORM);
}

static Wide least_product(Bounds a, Bounds b) {
    return wide_min(wide_min(product_at_least(a.low, b.low), product_at_least(a.low, b.high)),
                    wide_min(product_at_least(a.high, b.low), product_at_least(a.high, b.high)));
}

/* Factors stand in the order of terms, so that a product has one spelling. */
static Form multiply_atoms(Algebra *algebra, const Atom *a, const Atom *b) {
    if (b->kind == ATOM_PRODUCT) {
        Form part = multiply_atoms(algebra, a, b->left->terms[0].atom);
        return is_void(part) ? part
                             : multiply_atoms(algebra, part.terms[0].atom, b->right->terms[0].atom);
    }
    bool nested = a->kind == ATOM_PRODUCT;
    const Atom *last = nested ? a->right->terms[0].atom : a;
    if (comes_before(b, last)) {
        Form part = nested ? multiply_atoms(algebra, a->left->terms[0].atom, b) : form_of_atom(b);
        return is_void(part) ? part : multiply_atoms(algebra, part.terms[0].atom, last);
    }
    int factors = 2;
    for (const Atom *rest = a; rest->kind == ATOM_PRODUCT; rest = rest->left->terms[0].atom)
        factors++;
    if (factors > MAX_FACTORS)
        return VOID_FORM;
    Bounds negated = {-b->bounds.high, -b->bounds.low};
    Bounds bounds = {least_product(a->bounds, b->bounds), -least_product(a->bounds, negated)};
    return derived(algebra, ATOM_PRODUCT, bounds, form_of_atom(a), form_of_atom(b));
}

Form form_multiply(Algebra *algebra, Form x, Form y) {
    if (is_void(x) || is_void(y) || x.count * y.count > MAX_TERMS)
        return VOID_FORM;
    Form product = form_scale(y, x.constant);
    for (int i = 0; i < x.count; i++) {
        Form row = form_scale(form_of_atom(x.terms[i].atom), y.constant);
        for (int j = 0; j < y.count; j++)
            row = form_combine(1, row, y.terms[j].factor,
                               multiply_atoms(algebra, x.terms[i].atom, y.terms[j].atom));
        product = form_combine(1, product, x.terms[i].factor, row);
    }
    return product;
}

/* By a positive constant. Terms that it divides are taken out first. */
static Form divide_by_constant(Algebra *algebra, AtomKind kind, Form x, int64_t divisor) {
    Form whole = form_constant(0), rest = form_constant(x.constant);
    for (int i = 0; i < x.count; i++) {
        Term term = x.terms[i];
        if (term.factor % divisor)
            rest.terms[rest.count++] = term;
        else
            whole.terms[whole.count++] = (Term){term.atom, term.factor / divisor};
    }
    Bounds range = form_bounds(rest);
    Bounds quotients = {quotient_down(range.low, divisor), quotient_down(range.high, divisor)};
    if (quotients.low == quotients.high && fits(quotients.low)) {
        Form quotient = form_constant((int64_t)quotients.low);
        return kind == ATOM_QUOTIENT ? form_add(whole, quotient)
                                     : form_combine(1, rest, -divisor, quotient);
    }
    if (kind == ATOM_REMAINDER)
        return derived(algebra, kind, (Bounds){0, divisor - 1}, rest, form_constant(divisor));
    return form_add(whole, derived(algebra, kind, quotients, rest, form_constant(divisor)));
}

static Bounds division_bounds(AtomKind kind, Bounds a, Bounds divisor) {
    if (kind == ATOM_REMAINDER)
        return (Bounds){divisor.low >= 0 ? 0 : divisor.low, wide_max(divisor.high, 0)};
    Bounds reach = bounds_hull(a, (Bounds){0, 0});
    return divisor.low >= 0 ? reach : bounds_hull(reach, (Bounds){-a.high, -a.low});
}

static Form extreme(Algebra *algebra, AtomKind kind, Form x, Form y) {
    Bounds gap = form_bounds(form_subtract(x, y)), a = form_bounds(x), b = form_bounds(y);
    if (gap.high <= 0 || gap.low >= 0)
        return (gap.high <= 0) == (kind == ATOM_MINIMUM) ? x : y;
    Wide (*pick)(Wide, Wide) = kind == ATOM_MINIMUM ? wide_min : wide_max;
    return derived(algebra, kind, (Bounds){pick(a.low, b.low), pick(a.high, b.high)}, x, y);
}

Form form_apply(Algebra *algebra, AtomKind kind, Form x, Form y) {
    if (is_void(x) || is_void(y))
        return VOID_FORM;
    if (kind == ATOM_MINIMUM || kind == ATOM_MAXIMUM)
        return extreme(algebra, kind, x, y);
    if (!y.count && y.constant > 0)
        return divide_by_constant(algebra, kind, x, y.constant);
    return derived(algebra, kind, division_bounds(kind, form_bounds(x), form_bounds(y)), x, y);
}

/* Renames variables: their axes by `axes`, or if that is NULL the local ones to their twins. */
static Form rename_form(Algebra *algebra, Form form, const int *axes);

static Form rename_atom(Algebra *algebra, const Atom *atom, const int *axes) {
    if (axes ? !atom->axes : !atom->local)
        return form_of_atom(atom);
    Form left = atom->left ? rename_form(algebra, *atom->left, axes) : VOID_FORM;
    Form right = atom->right ? rename_form(algebra, *atom->right, axes) : VOID_FORM;
    if (atom->kind == ATOM_PRODUCT)
        return form_multiply(algebra, left, right);
    if (atom->kind == ATOM_WRAPPED)
        return form_wrapped(algebra, left);
    if (!is_variable(atom->kind))
        return form_apply(algebra, atom->kind, left, right);
    Variable variable = atom->variable;
    variable.twin |= !axes;
    for (int i = 0; axes && i < MAX_RANK; i++)
        if (variable.axes[i])
            variable.axes[i] = (uint8_t)(axes[variable.axes[i] - 1] + 1);
    return form_variable(algebra, atom->kind, variable, atom->bounds, left, right);
}

static Form rename_form(Algebra *algebra, Form form, const int *axes) {
    Form renamed = is_void(form) ? form : form_constant(form.constant);
    for (int i = 0; i < form.count; i++)
        renamed = form_combine(1, renamed, form.terms[i].factor,
                               rename_atom(algebra, form.terms[i].atom, axes));
    return renamed;
}

Form form_viewed(Algebra *algebra, Form form, const int *axes) {
    return rename_form(algebra, form, axes);
}

Form form_twin(Algebra *algebra, Form form) {
    return rename_form(algebra, form, NULL);
}
