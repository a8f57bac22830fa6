#include "analysis/prove.h"

#include <stdlib.h>

enum { PROOF_STEPS = 300, BOUND_STEPS = 40, GIVENS_TRIED = 48 };

typedef struct {
    Algebra *algebra;
    const Given *givens;
    int steps;
} Search;

/* One level of the search: `form` is at least `best`, and nothing above `goal` is wanted. */
typedef struct {
    Search *search;
    Form form;
    Term lead; /* the last term, which is to be replaced */
    Wide goal, best;
} Attempt;

static Wide least(Search *search, Form form, Wide goal);

static bool at_least(Search *search, Form form, Wide goal) {
    return least(search, form, goal) >= goal;
}

/* The bound that follows from `given >= 0`, if that bounds the lead atom from the side needed. */
static Wide least_given(const Attempt *attempt, Form given) {
    if (given.count <= 0 || attempt->best >= attempt->goal)
        return -UNBOUNDED;
    Term own = given.terms[given.count - 1];
    if (own.atom != attempt->lead.atom || (own.factor > 0) != (attempt->lead.factor > 0))
        return -UNBOUNDED;
    int64_t scale = llabs(own.factor), times = llabs(attempt->lead.factor);
    if (times % scale == 0) {
        times /= scale;
        scale = 1;
    }
    Wide goal = attempt->goal;
    if (goal < UNBOUNDED)
        goal = product_at_least(goal - 1, scale) + 1;
    Wide scaled = least(attempt->search, form_combine(scale, attempt->form, -times, given), goal);
    return -quotient_down(-scaled, scale);
}

static void try_given(Attempt *attempt, Form given) {
    attempt->best = wide_max(attempt->best, least_given(attempt, given));
}

/* The bound that follows if the lead atom is no worse than `bound`. */
static Wide least_with(const Attempt *attempt, Form bound) {
    if (attempt->best >= attempt->goal)
        return -UNBOUNDED;
    Form rest = attempt->form;
    rest.count--;
    return least(attempt->search, form_combine(1, rest, attempt->lead.factor, bound),
                 attempt->goal);
}

static void try_bound(Attempt *attempt, Form bound) {
    attempt->best = wide_max(attempt->best, least_with(attempt, bound));
}

/* The lead atom is one of two forms, and it is not known which. */
static void try_both(Attempt *attempt, Form a, Form b) {
    Wide first = least_with(attempt, a);
    if (first > attempt->best)
        attempt->best = wide_max(attempt->best, wide_min(first, least_with(attempt, b)));
}

static void try_product(Attempt *attempt, Form left, const Atom *last, bool from_below) {
    const Form *bound = from_below ? last->left : last->right;
    if (last->kind == ATOM_VARIABLE && bound && at_least(attempt->search, left, 0))
        try_bound(attempt, form_multiply(attempt->search->algebra, left, *bound));
}

static void try_quotient(Attempt *attempt, Form a, Form divisor, bool from_below) {
    Search *search = attempt->search;
    if (!divisor.count && divisor.constant > 0) {
        Form remainder = form_combine(1, a, -divisor.constant, form_of_atom(attempt->lead.atom));
        Form room = form_subtract(form_constant(divisor.constant - 1), remainder);
        try_given(attempt, from_below ? room : remainder);
        return;
    }
    if (!at_least(search, a, 0) || !at_least(search, divisor, 0))
        return;
    if (attempt->lead.factor == -1 && attempt->goal > -INT32_MAX && attempt->goal < INT32_MAX) {
        /* a // d < n follows from a < n * d, which rules out d = 0. */
        Form limit = form_offset(attempt->form, 1 - (int64_t)attempt->goal);
        limit.count--;
        if (at_least(search, form_subtract(form_multiply(search->algebra, limit, divisor), a), 1))
            attempt->best = attempt->goal;
    }
    try_bound(attempt, from_below ? form_constant(0) : a);
}

static void try_remainder(Attempt *attempt, Form a, Form divisor, bool from_below) {
    Search *search = attempt->search;
    if (!at_least(search, divisor, 0))
        return;
    if (from_below) {
        try_bound(attempt, form_constant(0));
        return;
    }
    if (at_least(search, divisor, 1))
        try_bound(attempt, form_offset(divisor, -1));
    if (attempt->best < attempt->goal && at_least(search, a, 0))
        try_bound(attempt, a);
}

/* Wrapping only lowers a value that is too high, and only raises one that is too low. */
static bool wrap_keeps_bound(Search *search, Form form, bool from_below) {
    return from_below ? at_least(search, form_scale(form, -1), -INT64_MAX)
                      : at_least(search, form, INT64_MIN);
}

static void try_definition(Attempt *attempt) {
    const Atom *atom = attempt->lead.atom;
    bool from_below = attempt->lead.factor > 0;
    Form left = atom->left ? *atom->left : VOID_FORM;
    Form right = atom->right ? *atom->right : VOID_FORM;
    switch (atom->kind) {
    case ATOM_VARIABLE:
        try_bound(attempt, from_below ? left : right);
        break;
    case ATOM_CHOICE:
        try_both(attempt, left, right);
        break;
    case ATOM_WRAPPED:
        if (wrap_keeps_bound(attempt->search, left, from_below))
            try_bound(attempt, left);
        break;
    case ATOM_PRODUCT:
        if (right.count == 1)
            try_product(attempt, left, right.terms[0].atom, from_below);
        break;
    case ATOM_QUOTIENT:
        try_quotient(attempt, left, right, from_below);
        break;
    case ATOM_REMAINDER:
        try_remainder(attempt, left, right, from_below);
        break;
    case ATOM_MINIMUM:
    case ATOM_MAXIMUM:
        if (from_below == (atom->kind == ATOM_MINIMUM)) {
            try_both(attempt, left, right);
        } else {
            try_bound(attempt, right);
            try_bound(attempt, left);
        }
        break;
    }
}

static Wide least(Search *search, Form form, Wide goal) {
    Wide plain = form_bounds(form).low;
    if (form.count <= 0 || plain >= goal || search->steps <= 0)
        return plain;
    search->steps--;
    Attempt attempt = {search, form, form.terms[form.count - 1], goal, plain};
    try_definition(&attempt);
    int tried = 0;
    for (const Given *given = search->givens; given && tried++ < GIVENS_TRIED; given = given->next)
        if (given->form.terms[given->form.count - 1].atom == attempt.lead.atom)
            try_given(&attempt, given->form);
    Wide end =
        attempt.lead.factor > 0 ? attempt.lead.atom->bounds.low : attempt.lead.atom->bounds.high;
    if (end > INT64_MIN && end <= INT64_MAX)
        try_bound(&attempt, form_constant((int64_t)end));
    return attempt.best;
}

bool prove_at_least(Algebra *algebra, const Given *givens, Form form, Wide least) {
    return at_least(&(Search){algebra, givens, PROOF_STEPS}, form, least);
}

bool prove_at_most(Algebra *algebra, const Given *givens, Form form, Wide most) {
    return prove_at_least(algebra, givens, form_scale(form, -1), -most);
}

Bounds search_bounds(Algebra *algebra, Form form) {
    return (Bounds){least(&(Search){algebra, NULL, BOUND_STEPS}, form, UNBOUNDED),
                    -least(&(Search){algebra, NULL, BOUND_STEPS}, form_scale(form, -1), UNBOUNDED)};
}

const Given *assume(Algebra *algebra, const Given *givens, Form form) {
    if (form.count <= 0 || form_bounds(form).low >= 0)
        return givens;
    givens = duplicate(algebra->context, &(Given){form, givens}, 1, sizeof(Given));
    if (form.count > 1 || form.terms[0].factor < 0 || form.constant >= 0)
        return givens;
    /* One atom is positive. */
    const Atom *atom = form.terms[0].atom;
    if (atom->kind == ATOM_WRAPPED && prove_at_least(algebra, givens, *atom->left, INT64_MIN))
        return assume(algebra, givens, form_offset(*atom->left, -1));
    if (atom->kind == ATOM_MINIMUM ||
        (atom->kind == ATOM_PRODUCT && form_bounds(*atom->right).low >= 0))
        return assume(algebra, assume(algebra, givens, form_offset(*atom->left, -1)),
                      form_offset(*atom->right, -1));
    return givens;
}
