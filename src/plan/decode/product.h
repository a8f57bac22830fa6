/* Contractions and sums as terms (term.h). */
#ifndef TILEC_PLAN_DECODE_PRODUCT_H
#define TILEC_PLAN_DECODE_PRODUCT_H

#include "plan/decode/term.h"

typedef struct {
    const Cpu *cpu;
    bool precise;
    bool one_row; /* so the weights are used once, and nothing else hides a sum's latency */
    bool apart;   /* no column changes the rows' factors, and no row the columns' */
    /* NULL unless it may take shortcuts that need ordinary activations (chains.c). It then adds a
     * count of the others to this. */
    Term **unusual;
} ProductRules;

/* start + rows[0] * columns[0] + ... */
Term *product_term(Graph *graph, const ProductRules *rules, ElementType type, Term *start,
                   Term **rows, Term **columns, int count);
/* An equal term, in which the products that an i32 adds up one by one are one such product. */
Term *gathered_products(Graph *graph, const ProductRules *rules, Term *sum);
/* How many pairs of such products a 16-bit sum is sure to hold; 0 if even one may saturate. */
int longest_chain(Interval a, Interval b);
/* Of integers that no column changes, or NULL if it may not fit i32. */
Term *sum_term(Graph *graph, Term **terms, int count);

/* What product.c, chains.c and floats.c share. */

enum { WINDOW = 32 }; /* terms among which the order may change, so that one shuffle follows it */

Term *word_term(Graph *graph, Term **parts, int count);
/* sum + a * b; the sum may be NULL. */
Term *plus_product(Graph *graph, ElementType type, Term *sum, Term *a, Term *b);
/* Where in its record a weight's code starts, or -1; and where in its byte, or 8. */
int first_bit(const Term *term);
int place_in_byte(const Term *term);
/* In both lists. */
void swap_terms(Term **rows, Term **weights, int a, int b);
/* Replaces the terms by others of the same products, whose weights take fewer instructions. Only
 * precise math keeps their order. Returns whether it scaled a row, which is by 2 ** -31 at most. */
bool convert_codes(Graph *graph, const ProductRules *rules, Term **rows, Term **weights, int count);
/* sum + rows[0] * weights[0] + ..., in any order. */
Term *add_in_chains(Graph *graph, const ProductRules *rules, ElementType type, Term *sum,
                    Term *const *rows, Term *const *weights, int count);

#endif
