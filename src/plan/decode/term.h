/* One round of a decoding loop (decoding.h), written out as a graph of scalar terms for one output.
 * Equal terms are one term, constants are folded, and integers carry their range. An integer that
 * only rearranges bits of a tensor becomes a field, however the kernel spelt that. */
#ifndef TILEC_PLAN_DECODE_TERM_H
#define TILEC_PLAN_DECODE_TERM_H

#include "base/table.h"
#include "plan/plan.h"

/* A region of the loop, in one iteration if it is the body of a loop that is written out. */
typedef struct Scope {
    const Region *region;
    const struct Scope *parent;   /* NULL for the decoding loop's own body */
    const struct Scope *previous; /* NULL for a first iteration */
    int64_t counter;
    struct Term *base; /* on a GPU: unless NULL, what the loop's counter adds to that */
} Scope;

/* An element of a tile. A coordinate below 0 is the output's own, along its axis ~coordinate. */
typedef struct {
    const Value *value;
    const Scope *scope; /* NULL outside the loop */
    int64_t at[MAX_RANK];
} Place;

/* One bit of a field: a constant, or a bit of memory, which the lowest bit here inverts. */
typedef int32_t Literal;
enum { LITERAL_ZERO, LITERAL_ONE, FIELD_BITS = 64, RECORD_BYTES = 4096 };

static inline Literal memory_literal(int record, int bit) {
    return 2 * ((record + 1) * 8 * RECORD_BYTES + bit);
}

static inline int literal_record(Literal literal) {
    return literal / (2 * 8 * RECORD_BYTES) - 1;
}

static inline int literal_bit(Literal literal) {
    return literal / 2 % (8 * RECORD_BYTES);
}

typedef enum {
    TERM_CONSTANT,  /* `bits` */
    TERM_FIELD,     /* `field`: two's complement, lowest bit first */
    TERM_LEAF,      /* `place`, read as any tile is */
    TERM_ELEMENT,   /* element `bits` of `tensor`, which has one axis; 0 outside */
    TERM_CARRIED,   /* the loop's carried tile number `bits` */
    TERM_OPERATION, /* `code` */
    TERM_TABLE,     /* its operands are the entries */
    TERM_LOOKUP,    /* (index, table); the index is inside */
    TERM_SUM,       /* of i32 or f32 operands that no column changes */
    TERM_WORD,      /* the low parts of two or four integers, side by side in an i32 */
    TERM_FLOAT,     /* (word, constant): its run of bits under the mask `bits`, plus that, as f32 */
    TERM_TOP_BYTE,  /* (word): its byte number `bits`, shifted left by 24 */
    TERM_WIDENED,   /* (word, a constant of an 8-bit float type): its byte number `bits`, as such */
    TERM_ENTRY,     /* (word, table): the 32-bit entry that its byte number `bits` picks among 16 */
    TERM_DOT,       /* (word, word, sum), by `unit`; on a GPU, see plan/packed/packed.h */
    TERM_LOAD,      /* on a GPU: (indexes...) of `tensor`; 0 outside */
    TERM_BY_LANE,   /* on a GPU: one of its four operands for each thread of a quad */
} TermKind;

enum { SHUFFLED_ENTRIES = 16 }; /* a table of no more is held in registers */

/* What a term changes with. */
enum { BY_ROW = 1, BY_COLUMN = 2, BY_BOTH = 3 };

typedef struct Term {
    TermKind kind;
    ElementType type; /* an integer whose range fits is held as i32, whatever its tile's type */
    Opcode code;
    Bits bits;
    const MatrixUnit *unit;
    const Tensor *tensor;
    const Place *place;
    const Literal *field;
    int count;
    struct Term **operands;

    int id; /* above its operands' */
    unsigned varies;
    Interval range;
    struct Term *unwrapped; /* what it was before it wrapped round in a narrow type, or NULL */
} Term;
typedef LIST(Term *) Terms;

typedef struct {
    Context *context;
    Terms terms;
    Table known;
    Table tabulated; /* by Term.id: what `tabulated` has given */
} Graph;

enum { MOST_OPERANDS = 3 }; /* of an elementwise operation */

/* Terms (term.c). */

Interval type_range(ElementType type);
static inline bool fits_type(Interval range, ElementType type) {
    Interval whole = type_range(type);
    return whole.low <= range.low && range.high <= whole.high;
}

Interval range_of_all(Term *const *terms, int count);
/* Of a value of the tile IR; of its type, if no less is proved. */
Interval integer_range(const Plan *plan, const Value *value);

/* Works out `id`, and adds to `varies` what the operands vary by. */
Term *make_term(Graph *graph, Term pattern);
Term *constant_term(Graph *graph, ElementType type, Bits bits);
Term *integer_term(Graph *graph, int64_t value);
/* An elementwise operation of the tile IR: `from` is its last operand's type and `to` its own. */
Term *operation_term(Graph *graph, Opcode code, ElementType from, ElementType to,
                     Term *const *operands);
Term *binary_term(Graph *graph, Opcode code, ElementType type, Term *a, Term *b);
Term *convert_term(Graph *graph, Term *term, ElementType from, ElementType to);
/* For an i32 and a sum that fits. It costs no instruction where a field or a table can absorb it.
 */
Term *offset_term(Graph *graph, Term *term, int64_t amount);
/* Gives the constant that the term adds last, or 0, and leaves what it adds it to. */
int64_t peel_constant(Term **term);
Term *table_term(Graph *graph, Term **entries, int count);
Term *lookup_term(Graph *graph, Term *index, Term *table);

/* Fields (field.c). */

/* The bits of a field or a constant; false for any other term. */
bool literals_of(const Term *term, Literal *literals);
/* The integer of that type which has these low bits. */
Term *field_term(Graph *graph, const Literal *literals, ElementType type);
/* The operation as a field, or NULL. */
Term *field_operation(Graph *graph, Opcode code, ElementType to, Term *const *operands);
/* A field plus half its range is the same field with its top bit inverted. Else NULL. */
Term *recentred_field(Graph *graph, const Term *term, int64_t amount);

#endif
