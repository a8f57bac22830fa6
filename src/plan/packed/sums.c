/* Finds the contraction in f32 arithmetic such as `(x * code * scale).sum()`, or a scalar loop's
 * `acc += scale * (x0 * low + x1 * high)`, by multiplying it out. */
#include "plan/packed/planner.h"

enum { MOST_PRODUCTS = 1024, DEEPEST_SUM = 2 * MOST_PRODUCTS };

typedef struct {
    Graph *graph;
    LIST(Product) products;
    Term *carried; /* if it is one of the addends */
} Addends;

/* `factors` has what multiplies a term, on either side; NULL stands for 1. */
static Product times(Graph *graph, Product factors, Term *term) {
    Term **side = term->varies == BY_COLUMN ? &factors.weight : &factors.row;
    *side = *side ? binary_term(graph, OP_MULTIPLY, TYPE_F32, term, *side) : term;
    return factors;
}

static bool is_zero(const Term *term) {
    return term->kind == TERM_CONSTANT && bits_as_f32(term->bits) == 0;
}

/* Whether the terms of a sum may each be multiplied. A column's factor leaves the sum again, but an
 * infinite one of a row would make NaN of terms that differ in sign. */
static bool distributes(Product factors) {
    return !factors.row || is_finite(factors.row);
}

static bool multiply_out(Addends *addends, Term *term, Product factors, int depth);

static bool multiply_pair(Addends *addends, Term *a, Term *b, Product factors, int depth) {
    Graph *graph = addends->graph;
    if (a->varies == BY_BOTH)
        return b->varies != BY_BOTH && multiply_out(addends, a, times(graph, factors, b), depth);
    if (b->varies == BY_BOTH)
        return multiply_pair(addends, b, a, factors, depth);
    Product product = times(graph, times(graph, factors, a), b);
    if (!product.row || !product.weight || addends->products.count == MOST_PRODUCTS)
        return false;
    product.row =
        if_live(graph, product.live, TYPE_F32, product.row, constant_term(graph, TYPE_F32, 0));
    PUSH(graph->context, addends->products, product);
    return true;
}

static bool multiply_out(Addends *addends, Term *term, Product factors, int depth) {
    Graph *graph = addends->graph;
    Term *const *operands = term->operands;
    if (term->kind == TERM_CARRIED && !addends->carried && !factors.row && !factors.weight &&
        !factors.live) {
        addends->carried = term;
        return true;
    }
    if (term->kind != TERM_OPERATION || !depth--)
        return is_zero(term);
    if (term->code == OP_MULTIPLY || term->code == OP_MULTIPLY_ADD)
        return (term->code == OP_MULTIPLY ||
                (distributes(factors) && multiply_out(addends, operands[2], factors, depth))) &&
               multiply_pair(addends, operands[0], operands[1], factors, depth);
    if (term->code == OP_SELECT && !factors.live && !operands[0]->varies && is_zero(operands[2])) {
        factors.live = operands[0];
        return multiply_out(addends, operands[1], factors, depth);
    }
    if ((term->code != OP_ADD && term->code != OP_SUBTRACT) || !distributes(factors) ||
        !multiply_out(addends, operands[0], factors, depth))
        return false;
    if (term->code == OP_SUBTRACT)
        factors = times(graph, factors, constant_term(graph, TYPE_F32, f32_as_bits(-1)));
    return multiply_out(addends, operands[1], factors, depth);
}

/* Gives in `found` the number of products, also where they are too few for a dot. */
static Term *as_dot(PackedLoop *loop, Term **terms, int count, int *found) {
    Addends addends = {.graph = &loop->decoding.graph};
    *found = 0;
    for (int i = 0; i < count; i++)
        if (terms[i]->type != TYPE_F32 ||
            !multiply_out(&addends, terms[i], (Product){0}, DEEPEST_SUM))
            return NULL;
    *found = addends.products.count;
    Term *start = addends.carried ? addends.carried : constant_term(addends.graph, TYPE_F32, 0);
    return add_as_dots(loop, TYPE_F32, start, addends.products.items, addends.products.count);
}

Term *sum_as_dot(Decoding *decoding, ElementType type, Term **terms, int count) {
    PackedLoop *loop = (PackedLoop *)decoding;
    int found = 0;
    Term *sum = type == TYPE_F32 ? as_dot(loop, terms, count, &found) : NULL;
    loop->terms += sum ? found : 0;
    return sum;
}

void gather_products(PackedLoop *loop) {
    Decoding *decoding = &loop->decoding;
    int terms = 0;
    for (int i = 0, found; i < decoding->loop->results.count; i++) {
        Term *sum = as_dot(loop, &decoding->results[i], 1, &found);
        decoding->results[i] = sum ? sum : decoding->results[i];
        terms += found;
    }
    loop->terms = (int)larger(loop->terms, terms);
}
