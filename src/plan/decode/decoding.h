/* A decoding loop is a `for` over the blocks of a packed format: each round loads some bytes of
 * every weight row, decodes them, and adds contractions of known length onto tiles that it carries.
 * Such a loop is planned and lowered as a whole, with each lane of a vector on another weight row,
 * here called a column. The bytes are transposed as they are loaded, and all the rest is the scalar
 * code of one output in every lane: nothing is summed across lanes, and nothing stored between the
 * steps of decoding. No part of this knows a format. */
#ifndef TILEC_PLAN_DECODE_DECODING_H
#define TILEC_PLAN_DECODE_DECODING_H

#include "plan/decode/term.h"
#include "plan/storage.h"

/* Bytes that follow one another in a tensor, for each column and round. */
typedef struct {
    const Place *place; /* an element of a load, */
    int byte;           /* which starts at this one */
    int first, end;     /* those that the kernel reads lie between these, so all of them exist */
    bool used[RECORD_BYTES];
    uint32_t checked; /* the tensor's axes along which it may lie outside, where it is zeros */
    bool looked_up;   /* a code decides where it lies */
    bool crossed;     /* it is one element, and the next column's is its neighbour in memory */
    int sharing; /* or so many columns have one element, if Decoding.start is a multiple of that */
} Record;

/* The terms that change with the row alone, or with the column alone, and that the others need.
 * Each is 32 bits wide. */
typedef struct {
    Terms terms;
    double work; /* instructions, for one row or one vector of columns */
} Side;

struct Decoding;

/* How a GPU's planner makes the terms that differ from a CPU's. Each but the last two may give
 * NULL. */
typedef struct {
    Term *(*load)(struct Decoding *decoding, const Op *load, Term **indexes);
    Term *(*product)(struct Decoding *decoding, const Op *mma, Term *start, Term **rows,
                     Term **weights, int count);
    Term *(*sum)(struct Decoding *decoding, ElementType type, Term **terms, int count);
    Term *(*simplify)(struct Decoding *decoding, const Op *elementwise, Term **operands);
    /* A term of a reduction, which is `otherwise` if a short tile ends before that coordinate. */
    Term *(*within)(struct Decoding *decoding, Axis axis, int64_t coordinate, ElementType type,
                    Term *term, Term *otherwise);
    /* The element `to` of a take, which is `term` unless a short tile ends before `from`. */
    Term *(*taken)(struct Decoding *decoding, const Place *to, const Place *from, Term *term);
} TermRules;

typedef struct Decoding {
    const Op *loop;
    const Shape *shape;        /* of every carried tile; its other axes are plain loops */
    int row_axis, column_axis; /* the former may be NO_AXIS */
    int64_t tile_size;         /* that the loop's own span must have, if it has one */
    int64_t *lengths; /* by Span.id: that one's, and those of the spans inside the loop; else 0 */
    const TermRules *rules; /* NULL on a CPU */
    /* With rules. By Span.id: the present tile's length, if it may be short. */
    Term **short_lengths;
    Terms asserted; /* by each assert that stands directly in the loop */
    Graph graph;
    Term **results; /* the next value of each carried tile */
    LIST(Record *) records;
    int fields, products; /* in a round: its codes, and the terms of its contractions */
    int column_leaves;    /* terms that are read along the columns as any tile is */
    bool crosses;         /* a record is crossed */
    const Value *start;   /* of the columns' span, if they share elements */
    bool *plain;          /* by Value.id: lower_element can compute it from the counters */

    /* A product of floats with one row is faster if its activations are ordinary (chains.c). */
    bool takes_shortcuts;
    Term *unusual;                   /* how many of a round's are not; NULL if it took none */
    const struct Decoding *fallback; /* the same loop without them, for when any are not */

    /* The row side is computed once for a stretch of rounds, into the workspace. With many rows so
     * is the column side, one strip of columns at a time. */
    bool many_rows;
    Side row_side, column_side;
    int row_lanes; /* 1, or a whole vector's: an instruction can then take a row's term from memory
                    */
    int *places;   /* by Term.id: among its side's terms, or among the mixed ones */
    Side mixed;    /* in order */
    int rows, vectors; /* of a block of outputs in registers */
    bool fills_blocks; /* the last row is repeated: alone, it would wait for each multiply-add */
    bool spaced; /* a vector's columns lie far apart, so that each lane follows one long stream */
    bool prefetches; /* the next strip */
    int rounds;      /* the most in a stretch */
} Decoding;

/* An mma; or (i32(x) * w).sum(-1), which is none because its sum is wider than its terms. */
bool sums_products(const Op *op);

/* NULL unless it is such a loop, and gains from this. `tiles` is its program's storage. */
const Decoding *plan_decoding(const Plan *plan, const Op *loop, const TileStorage *tiles);

/* These three are at the plan's present tile sizes. The cycles are those of one run of the loop. */
double decoding_cycles(const Plan *plan, const Decoding *decoding);
int64_t row_side_bytes(const Plan *plan, const Decoding *decoding);
int64_t column_side_bytes(const Plan *plan, const Decoding *decoding);

/* The row side's bytes start with an i64 for each round and record. */
int64_t prefetch_table_bytes(const Decoding *decoding);

/* For `explain`. */
const char *describe_decoding(const Plan *plan, const Decoding *decoding);

/* Fills in the graph, the results and the records, or returns false (expand.c). */
bool expand_round(const Plan *plan, const TileStorage *tiles, Decoding *decoding);

#endif
