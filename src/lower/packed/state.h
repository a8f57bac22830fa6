/* What the files that write the packed mapping's kernels share. The code is one thread's. Rounds
 * are numbered in i64; places in a tile or a stage are i32, and all threads reach every barrier. */
#ifndef TILEC_LOWER_PACKED_STATE_H
#define TILEC_LOWER_PACKED_STATE_H

#include "base/integer.h"
#include "lower/core.h"
#include "plan/packed/packed.h"

enum { MOST_GROUPS = 1 << 30 /* of one launch */ };

/* Where one line of a stream starts in the first round. */
typedef struct {
    Node *indexes[MAX_TENSOR_RANK]; /* i64 */
    Node *offset;                   /* i64: bytes from the tensor's first element */
    Node *address;                  /* i32: the low bits */
} Line;

typedef struct {
    Context *context;
    Lowering *lowering;
    Writer *writer;
    const PackedPlan *plan;
    Node *thread, *warp, *lane, *quad; /* `lane` is its place in the quad */
    Node *first_row;                   /* of the warp */
    Node *first_column;                /* of the thread */
    Node *round_warp;
    Node *workspace; /* the entry's */
    Node *row_tile;  /* i64: numbers the programs that differ in more than their columns */

    /* The loop that is being written. */
    const Pipeline *pipeline;
    const PackedLoop *loop;
    Node *count, *trips;   /* the distance between its bounds, and its rounds */
    Node **tables;         /* each thread holds one entry of each */
    Line **copied, **read; /* by stream: the thread's lines, and those of its columns */
    Node *last_plain;      /* the last round from which those need no checks for a stretch */
} Packer;

/* One round, as far as its terms see it. */
typedef struct {
    Packer *packer;
    Node *number, *length;
    /* In shared memory, it is `unrolled` rounds after `in_stage`, a multiple of `multiple`. */
    Node *stage, *stage_first, *in_stage;
    int unrolled, multiple;
    Table *loads; /* what has been loaded, which several rounds may share */
    bool inside;  /* no load needs a check */
    Node *counts; /* unless NULL, whether the thread adds it to its sums */
} Round;

/* Where terms are computed: for one row, or one column, or both. */
typedef struct {
    const Round *round;
    Node *row, *column; /* within the tile's lengths */
    int slot;           /* which of the thread's columns that is */
    Node **nodes;       /* by Term.id */
} Site;

static inline Node *put_int(const Packer *packer, int64_t value) {
    return put_integer(packer->writer, TYPE_I32, value);
}

/* a + b * factor, in a's type */
static inline Node *add_times(Writer *writer, Node *a, Node *b, int64_t factor) {
    return put_binary(
        writer, LOOP_ADD, a,
        put_with(writer, LOOP_MULTIPLY, put_convert(writer, b, a->kind.element), factor));
}

static inline int column_offset(const PackedPlan *plan, int slot) {
    return plan->adjacent ? slot : slot * QUADS;
}

/* Small things (sites.c). */

/* Of a number that is not negative. */
Node *put_quotient(Writer *writer, Node *number, int64_t divisor);
Node *put_remainder(Writer *writer, Node *number, int64_t divisor);
Node *group_number(Writer *writer); /* i64 */
/* An i64 as an i32. */
Node *at_most(Writer *writer, Node *number, int64_t most);
Node *shared_at(Packer *packer, Node *offset, ElementType type);
/* Loads once in a round, from so many bytes after a pointer to u8; zeros where a `mask` is false.
 */
Node *load_once(const Round *round, Node *start, int64_t offset, ElementType type, int lanes,
                Node *mask);
/* The u32 there, by a load of the aligned `lanes` words that hold it. */
Node *load_in_vector(const Round *round, Node *start, int64_t offset, int lanes, Node *mask);
/* A value's bits in a u32, and back. */
Node *as_word(Writer *writer, Node *value);
Node *word_as(Writer *writer, Node *word, ElementType type);
/* Over so many neighbouring threads, each of which gets it. */
Node *sum_over_lanes(Packer *packer, Node *sum, int lanes);
/* Sets the loop, and counts its rounds. */
void enter_loop(Packer *packer, const Pipeline *pipeline);
Node *count_rounds(Lowering *lowering, const PackedLoop *loop, Node **count);
/* With `whole`, the round is known not to be short. */
Round round_at(Packer *packer, Node *number, bool whole);
/* A row or a column past the tile's end repeats its last. Either may be NULL. */
Site site_at(const Round *round, Node *row, Node *column);

/* Terms (terms.c). */

/* Any term but a mixed one. */
Node *value_of(Site *site, const Term *term);
/* An operation, a load or a leaf, given its operands. */
Node *compute_value(Site *site, const Term *term, Node *const *operands);
/* The loaded u32 that has a term as one of its bytes, or NULL. */
Node *word_of_byte(Site *site, const Term *term, int *byte);
/* Whether the round is whole, and all that PackedLoop.loads reads lies inside the tensors. */
Node *loads_are_inside(Site *site);
Node *choose_among(Writer *writer, Node *index, Node *const *values, int count);

/* Tables (tables.c). */

/* Before the loop. */
void load_tables(Packer *packer);
Node *look_up(Site *site, const Term *term);

/* Words (words.c). */

enum { ANY_BIT = -1, WORD_BITS = 32 };

/* The u32 that has these bits. */
Node *assemble_word(Site *site, const Literal *literals);
Node *field_value(Site *site, const Term *field);
/* A TERM_WORD, as a u32. */
Node *word_value(Site *site, const Term *word);
Node *sum_value(Site *site, const Term *sum);

/* Streams (streams.c). */

/* Before the loop. */
void find_lines(Packer *packer);
/* Starts to copy the stretch that begins with that round. */
void copy_streams(Packer *packer, Node *first, Node *stage);
/* The u32 of shared memory that holds a literal, and which of its bits that is. */
Node *source_word(Site *site, Literal literal, int *bit);

/* Activations (rows.c). */

/* Computes one row of a round, into that round's bytes. */
void stage_row(Packer *packer, Node *number, Node *row, Node *bytes);
/* Queues the kernel that does so for all the loops whose groups do not. Returns its workspace, the
 * entry's last allocation, or NULL. */
Node *launch_row_kernel(Lowering *host, const PackedPlan *plan, const Programs *programs);
/* The present loop's bytes for the program, in the workspace. */
Node *staged_rows(Packer *packer);
Node *read_row_word(const Round *round, Node *bytes, const Term *word, int block);
Node *rows_descriptor(const Round *round, Node *bytes, const Term *dot);
Node *read_row_scalar(const Round *round, Node *bytes, const Term *scalar, int block, int second);

/* Loops (loop.c). */

/* Leaves its results in shared memory. */
void run_loop(Packer *packer);
void run_loop_by_lanes(Packer *packer); /* lanes.c */
/* Each carried tile has a share for each warp that takes other rounds. */
Node *result_pointer(Packer *packer, const Pipeline *pipeline, Node *share, Node *row, Node *column,
                     ElementType type);

/* Kernels (kernel.c). */

Packer *begin_packer(Lowering *host, const PackedPlan *plan, int threads);

#endif
