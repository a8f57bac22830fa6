/* Formulas of a launch's sizes, such as `ceil(M / 128) * ceil(N / 256)`. The compiler does not know
 * the sizes, so it keeps the guards and costs of alternatives in this form: the entry computes them
 * at each launch, and `explain` for the sizes that it is given. They are computed in f64, where
 * nothing overflows, and a comparison gives 1 or 0. */
#ifndef TILEC_SCHEDULE_FORMULA_H
#define TILEC_SCHEDULE_FORMULA_H

#include "types/element.h"

#include "base/text.h"

typedef enum {
    FORMULA_NUMBER,
    FORMULA_WORD,    /* a dimension, an extent or a scalar, among the entry's words */
    FORMULA_WORKERS, /* Services.workers */
    FORMULA_FACTS, /* Services.facts_hold: above 0 if all do, and below if all but the strides do */
    FORMULA_ADD,
    FORMULA_SUBTRACT,
    FORMULA_MULTIPLY,
    FORMULA_DIVIDE,
    FORMULA_LESS,
    FORMULA_MINIMUM,
    FORMULA_MAXIMUM,
    FORMULA_GEOMETRIC_MEAN,
    FORMULA_DIVIDE_UP,
    FORMULA_DIVIDE_DOWN,
} FormulaKind;

typedef struct Formula {
    FormulaKind kind;
    double number;
    int word;
    ElementType type; /* of the word */
    bool scalar;      /* the word is a scalar parameter */
    const char *name; /* what it is printed as, if not NULL */
    const struct Formula *left, *right;
} Formula;

const Formula *formula_leaf(Context *context, Formula leaf);
const Formula *formula_number(Context *context, double number);
/* Folds numbers, so a formula of pinned sizes is a number. */
const Formula *formula_of(Context *context, FormulaKind kind, const Formula *left,
                          const Formula *right);
/* The same, with a number on the right. */
const Formula *formula_with(Context *context, FormulaKind kind, const Formula *left, double right);
/* Whether two guards hold; `a` may be NULL. */
const Formula *formula_both(Context *context, const Formula *a, const Formula *b);
/* Whether a whole number is from `least` to `most`. */
const Formula *formula_within(Context *context, const Formula *count, double least, double most);

/* The same formula, printed as a name. */
const Formula *formula_named(Context *context, const Formula *formula, const char *name);

/* One launch, for which the facts hold. */
typedef struct {
    const int64_t *words;
    int64_t workers;
} Sizes;

double evaluate_formula(const Formula *formula, const Sizes *sizes);
/* For `count` launches. A part that occurs many times is computed once for each. */
void evaluate_at_each(Context *context, const Formula *formula, const Sizes *sizes, int count,
                      double *values);
const char *formula_text(Context *context, const Formula *formula);
/* What its named parts come to, as ", parts = 4"; each that `text` has not got yet is added. */
void append_named_values(Text *text, const Formula *formula, const Sizes *sizes);

#endif
