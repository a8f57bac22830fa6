/* What the files that lower a decoding loop (plan/decode/decoding.h) share. A term that changes
 * with the column is a vector with a 32-bit lane for each column, and any other is a scalar. */
#ifndef TILEC_LOWER_WORKER_DECODER_H
#define TILEC_LOWER_WORKER_DECODER_H

#include "lower/worker/worker.h"
#include "plan/decode/decoding.h"

/* Some bytes of a record, as loaded for every column. */
typedef struct {
    int record, start, bytes;
    Node *loaded[4]; /* the words of 16 bytes, not yet transposed; or just one word */
} Chunk;

typedef struct {
    Lowering *lowering;
    Writer *writer;
    const Decoding *plan;
    int lanes;
    Node *spacing; /* from one lane's column to the next one's */
    bool whole;    /* the strip is known to be full, and to start where shared elements do */

    /* Where the code stands: see enter_round and move_to. */
    Point output;       /* with lanes along the column axis */
    const Scope *scope; /* whose scalars are defined */
    Node **nodes;       /* by Term.id: the terms of one side computed so far */
    Node **halves;      /* and two for each word, from which floats are made */
    LIST(Chunk) chunks;
    Node ***pointers; /* for each record: its lane_pointers, once they are made */
} Decoder;

/* Terms (decode_terms.c). */

/* Loads the entries of the tables that lie in tensors, once for all that follows. */
void load_entries(Decoder *decoder);
/* Defines the scalars of the round with that value of the counter. */
void enter_round(Decoder *decoder, Node *counter);
/* Forgets what was computed for other outputs. */
void move_to(Decoder *decoder, const Point *output);
/* Defines the scalars that a place may need, and gives its point. */
Point point_of(Decoder *decoder, const Place *place, const Point *output);
/* Any term that does not change with both the row and the column. */
Node *lower_term(Decoder *decoder, const Term *term);
/* An operation, a dot or a leaf, given its operands. */
Node *compute_term(Decoder *decoder, const Term *term, Node *const *operands);
/* Whether two terms that no column changes go well into one vector. */
bool are_alike(const Term *a, const Term *b);
/* A power of two of such terms as one vector, converted to `type`; a word's parts take a lane each.
 */
Node *lower_across(Decoder *decoder, Term *const *terms, int count, ElementType type);

/* Records (decode_records.c). */

/* It may lie past the last. */
Node *column_of_lane(Decoder *decoder, const Point *output, int lane);
/* The lanes past the last column repeat that. */
Node *clamped_column(Decoder *decoder, const Point *output, int lane);
/* To the record's first byte, for the first lane. It may point outside the tensor. */
Node *record_pointer(Decoder *decoder, const Record *record, const Point *output);
/* In bytes, from one column's record to the next; NULL if that varies, or it is crossed. */
Node *column_distance(Decoder *decoder, const Record *record);
/* To the first byte of the record with that number, for each lane. All its bytes can be read. */
Node *const *lane_pointers(Decoder *decoder, int number);
/* The element of a crossed record, for every lane. */
Node *load_across(Decoder *decoder, const Record *record);

/* Fields (decode_fields.c). */

/* A word of one, two or four fields and constants; NULL if one is neither. `skipped` low bits of
 * each are left out. */
Node *lower_fields(Decoder *decoder, Term *const *terms, int count, int skipped);
/* A word whose low bits are a field's, and whose others are anything. */
Node *lower_low_bits(Decoder *decoder, const Term *field, int bits);
/* Within each 16 bytes, alternates the elements of a's and b's low or high halves. */
Node *put_unpack(Writer *writer, Node *a, Node *b, int high);
/* A vector of constant words, as another kind. */
Node *put_words(Decoder *decoder, uint32_t word, ElementType type);
Node *put_as(Writer *writer, Node *node, ElementType type); /* the same bytes */

#endif
