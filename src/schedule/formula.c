#include "schedule/formula.h"

#include "base/integer.h"
#include "base/list.h"

#include <math.h>
#include <string.h>

const Formula *formula_leaf(Context *context, Formula leaf) {
    return duplicate(context, &leaf, 1, sizeof leaf);
}

const Formula *formula_number(Context *context, double number) {
    return formula_leaf(context, (Formula){FORMULA_NUMBER, .number = number});
}

const Formula *formula_of(Context *context, FormulaKind kind, const Formula *left,
                          const Formula *right) {
    Formula formula = {kind, .left = left, .right = right};
    if (left->kind == FORMULA_NUMBER && right->kind == FORMULA_NUMBER)
        return formula_number(context, evaluate_formula(&formula, NULL));
    bool sums = kind == FORMULA_ADD || kind == FORMULA_SUBTRACT;
    bool scales = kind == FORMULA_MULTIPLY || kind == FORMULA_DIVIDE;
    if ((sums || scales) && right->kind == FORMULA_NUMBER && right->number == scales)
        return left;
    bool commutes = kind == FORMULA_ADD || kind == FORMULA_MULTIPLY;
    if (commutes && left->kind == FORMULA_NUMBER && left->number == scales)
        return right;
    return formula_leaf(context, formula);
}

const Formula *formula_with(Context *context, FormulaKind kind, const Formula *left, double right) {
    return formula_of(context, kind, left, formula_number(context, right));
}

const Formula *formula_both(Context *context, const Formula *a, const Formula *b) {
    return a ? formula_of(context, FORMULA_MINIMUM, a, b) : b;
}

const Formula *formula_within(Context *context, const Formula *count, double least, double most) {
    return formula_both(
        context, formula_of(context, FORMULA_LESS, formula_number(context, least - 1), count),
        formula_with(context, FORMULA_LESS, count, most + 1));
}

const Formula *formula_named(Context *context, const Formula *formula, const char *name) {
    Formula copy = *formula;
    copy.name = name;
    return formula->left && name ? formula_leaf(context, copy) : formula;
}

/* A narrow integer is the word's low bits, as it is for the entry. */
static double word_value(int64_t word, ElementType type) {
    return bits_to_double(is_integer(type) ? bits_from_integer(word, type) : (Bits)word, type);
}

/* Given the values of its two sides, if it has any. */
static inline double own_value(const Formula *formula, const Sizes *sizes, double a, double b) {
    switch (formula->kind) {
    case FORMULA_NUMBER:
        return formula->number;
    case FORMULA_WORD:
        return sizes ? word_value(sizes->words[formula->word], formula->type) : 0;
    case FORMULA_WORKERS:
        return sizes ? (double)sizes->workers : 1;
    case FORMULA_FACTS:
        return 1;
    case FORMULA_ADD:
        return a + b;
    case FORMULA_SUBTRACT:
        return a - b;
    case FORMULA_MULTIPLY:
        return a * b;
    case FORMULA_DIVIDE:
        return a / b;
    case FORMULA_LESS:
        return a < b;
    case FORMULA_MINIMUM:
        return a < b ? a : b;
    case FORMULA_MAXIMUM:
        return a < b ? b : a;
    case FORMULA_GEOMETRIC_MEAN:
        return sqrt(a * b);
    case FORMULA_DIVIDE_UP:
        return ceil(a / b);
    case FORMULA_DIVIDE_DOWN:
        break;
    }
    return floor(a / b);
}

double evaluate_formula(const Formula *formula, const Sizes *sizes) {
    return formula->left ? own_value(formula, sizes, evaluate_formula(formula->left, sizes),
                                     evaluate_formula(formula->right, sizes))
                         : own_value(formula, sizes, 0, 0);
}

enum { BATCH = 32 }; /* launches, for which a part is computed in a row */

/* A distinct part of a formula, in a list in which its sides come before it. */
typedef struct {
    const Formula *formula;
    int left, right;
} Part;
typedef LIST(Part) Parts;

static int list_parts(Context *context, Parts *parts, const Formula *formula) {
    for (int i = 0; i < parts->count; i++)
        if (parts->items[i].formula == formula)
            return i;
    int left = formula->left ? list_parts(context, parts, formula->left) : 0;
    int right = formula->left ? list_parts(context, parts, formula->right) : 0;
    PUSH(context, *parts, ((Part){formula, left, right}));
    return parts->count - 1;
}

/* The commonest kinds have loops of their own, which the C compiler vectorises. */
static void evaluate_batch(const Formula *formula, const Sizes *sizes, int length, const double *a,
                           const double *b, double *values) {
#define EACH_LAUNCH(KIND)                                                                          \
    case KIND:                                                                                     \
        for (int i = 0; i < BATCH; i++)                                                            \
            values[i] = own_value(&(Formula){.kind = (KIND)}, NULL, a[i], b[i]);                   \
        break
    switch (formula->kind) {
        EACH_LAUNCH(FORMULA_ADD);
        EACH_LAUNCH(FORMULA_MULTIPLY);
        EACH_LAUNCH(FORMULA_DIVIDE);
        EACH_LAUNCH(FORMULA_MINIMUM);
        EACH_LAUNCH(FORMULA_MAXIMUM);
    default:
        for (int i = 0; i < length; i++)
            values[i] = own_value(formula, &sizes[i], a[i], b[i]);
    }
}

void evaluate_at_each(Context *context, const Formula *formula, const Sizes *sizes, int count,
                      double *values) {
    Parts parts = {0};
    int whole = list_parts(context, &parts, formula);
    double(*results)[BATCH] = allocate(context, (size_t)parts.count, sizeof *results);
    for (int first = 0; first < count; first += BATCH) {
        int length = (int)smaller(BATCH, count - first);
        for (int p = 0; p <= whole; p++) {
            Part part = parts.items[p];
            if (!first || part.formula->kind != FORMULA_NUMBER)
                evaluate_batch(part.formula, sizes + first, length, results[part.left],
                               results[part.right], results[p]);
        }
        memcpy(values + first, results[whole], (size_t)length * sizeof *values);
    }
}

static const char *print(Context *context, const Formula *formula, int least_precedence) {
    static const struct {
        const char *before, *between;
        int precedence; /* 0 for a call */
    } operators[] = {
        [FORMULA_LESS] = {"", " < ", 1},         [FORMULA_ADD] = {"", " + ", 2},
        [FORMULA_SUBTRACT] = {"", " - ", 2},     [FORMULA_MULTIPLY] = {"", " * ", 3},
        [FORMULA_DIVIDE] = {"", " / ", 3},       [FORMULA_MINIMUM] = {"min", ", ", 0},
        [FORMULA_MAXIMUM] = {"max", ", ", 0},    [FORMULA_DIVIDE_UP] = {"cdiv", ", ", 0},
        [FORMULA_DIVIDE_DOWN] = {"", " // ", 3}, [FORMULA_GEOMETRIC_MEAN] = {"sqrt", " * ", 0},
    };
    if (formula->name || !formula->left)
        return formula->name ? formula->name : format_string(context, "%.6g", formula->number);
    int precedence = operators[formula->kind].precedence;
    bool brackets = !precedence || precedence < least_precedence;
    return format_string(context, brackets ? "%s(%s%s%s)" : "%s%s%s%s",
                         operators[formula->kind].before, print(context, formula->left, precedence),
                         operators[formula->kind].between,
                         print(context, formula->right, precedence + 1));
}

const char *formula_text(Context *context, const Formula *formula) {
    return print(context, formula, 0);
}

void append_named_values(Text *text, const Formula *formula, const Sizes *sizes) {
    if (!formula || !formula->left)
        return;
    if (!formula->name) {
        append_named_values(text, formula->left, sizes);
        append_named_values(text, formula->right, sizes);
        return;
    }
    const char *start = format_string(text->context, ", %s = ", formula->name);
    if (!strstr(text_string(text), start))
        text_print(text, "%s%.6g", start, evaluate_formula(formula, sizes));
}
