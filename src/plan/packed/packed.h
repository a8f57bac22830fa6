/* The packed mapping: a GPU's programs that multiply by weights in a packed format.
 *
 * Such a program has one or more decoding loops (plan/decode/decoding.h), and otherwise only stores
 * what it computes from their results element by element. A round of each loop is written out as
 * terms, and no part of this knows a format. A row of weights is here called a column.
 *
 * The weights' bytes are copied as they are into shared memory, a stretch of rounds at a time, and
 * decoded from there into the registers of a warp's matrix instruction. In that instruction four
 * threads, a quad, share a column. So the terms of a contraction are dealt out into four sets that
 * the same code decodes, each from other bits. The activations are put in the order that this
 * gives, once for many columns. With one row each thread may take whole rounds instead. Warps share
 * out a tile's rows, its columns, and a stretch's rounds. A warpgroup's instruction takes the
 * weights in the same registers, so one plan serves both.
 */
#ifndef TILEC_PLAN_PACKED_PACKED_H
#define TILEC_PLAN_PACKED_PACKED_H

#include "plan/decode/decoding.h"
#include "target/gpu.h"

enum {
    QUAD = 4,
    QUADS = 8, /* of a warp; so one instruction has that many rows, and twice as many columns */
    WARP_THREADS = QUAD * QUADS,
    WARPGROUP_WARPS = 4,
    COPY_BYTES = GPU_VECTOR_BYTES,
};

/* The operands of a TERM_DOT: two words of each factor, and a mask for each word of weights. */
enum {
    DOT_SUM,
    DOT_WEIGHTS,
    DOT_ROWS = DOT_WEIGHTS + 2,
    DOT_MASKS = DOT_ROWS + 2,
    DOT_OPERANDS = 7
};

/* The part of a tensor that the rounds read in turn. It is copied in lines, each of which runs
 * along one axis, and has an item for each index there: an element, or a block of them. */
typedef struct {
    const Tensor *tensor;
    Term *indexes[MAX_TENSOR_RANK];   /* NULL for an axis within an item */
    int64_t extents[MAX_TENSOR_RANK]; /* of those axes */
    int round_axis, line_axis;
    bool crossed;    /* a line has an item for each column; otherwise each column has a line */
    int64_t sharers; /* of a crossed stream: how many neighbouring columns have one item */
    int64_t step;    /* of the index on the round axis, from one round to the next */
    /* A round reads from `anchor + low` to `anchor + high` beyond that index. */
    int64_t anchor;
    int low, high;
    int item_bytes, used_bytes; /* the latter from an item's start */
} Stream;

/* What a literal's record number stands for. Its bit counts from the anchor's item, or if the
 * stream is crossed from the column's item in the line `line` after the anchor's. */
typedef struct {
    int stream, line;
    int lane_lines[QUAD], lane_bits[QUAD]; /* how much further on each thread of a quad reads */
    int first, end;                        /* the bytes that are read */
} BitSource;

typedef struct {
    Decoding decoding;
    const Plan *plan;
    int64_t step;                      /* of the counter */
    int64_t usual_rounds, most_rounds; /* by the size classes */
    bool counted;                      /* or exactly, as its bounds are constants */
    bool by_lanes; /* it has no streams and no dots: each thread takes whole rounds */
    /* 1 if a quad shares each round. With one row it may be QUAD: each thread then decodes a round
     * of its own, and has its own column of the instruction, in which the others put zeros. */
    int quad_rounds;
    bool ragged; /* the last round may be short; its length is the one leaf that has no place */
    LIST(Stream) streams;
    LIST(BitSource) sources;
    Table merged;         /* what merge_lanes has given */
    int terms;            /* of a round's contractions */
    bool in_parts;        /* a factor is split into narrow floats */
    bool may_be_infinite; /* a dot's weights */
    int row_parts;        /* the most narrow floats that an activation is split into */

    /* The live terms that change with the output; and those of their operands that no column
     * changes: the activations' words, and others. */
    Terms mixed, row_words, row_scalars;
    Terms loads;  /* those of the activations; or with `by_lanes`, all */
    Terms steady; /* those of a column that no round changes, if they are few */
    Terms tables; /* those that are held in registers */
    int *places;  /* by Term.id, in its list */
    int *readers; /* by Term.id: the live terms and the results that have it as an operand */
    int dots, row_work, direct_loads;
    bool gathers; /* from a table in memory; all of a round's entries then wait in registers */
} PackedLoop;

/* How a group shares out a program. The tile's sizes are padded to whole instructions. */
typedef struct {
    int rows, columns;
    int row_warps, column_warps, round_warps;
} WarpShares;

/* A stream in one stage. */
typedef struct {
    int lines, line_bytes, pitch;
    /* A line lies as far beyond a multiple of 16 bytes as it does in the tensor. This is a multiple
     * of `granule`, and 0 if that is 16. */
    int granule;
    bool straddles; /* a tile may begin among the columns that share an item */
    int64_t offset;
} StreamStage;

typedef enum {
    ROWS_COMPUTED, /* by each group, into shared memory, for many stretches at a time */
    ROWS_COPIED,   /* by a kernel before this one, and from its workspace into each stage */
    ROWS_IN_BULK,  /* likewise, by one bulk copy, which a producer starts */
    ROWS_IN_PLACE, /* by that kernel, and they are read from its workspace */
} RowFeed;

/* How one loop runs. */
typedef struct {
    const PackedLoop *loop;
    StreamStage *streams;
    int warp_rounds, rounds; /* in a stretch: those that a warp takes in turn, and all */
    int stages, slots;       /* the latter have memory: a short loop does not reach the others */
    RowFeed feed;
    int computed_stretches;
    int64_t round_bytes; /* of the rows: each four words for all rows and lanes, then the scalars */
    /* In shared memory. The loop's results take the place of its stages. */
    int64_t offset, stage_bytes, rows_offset, mbarriers_offset;
} Pipeline;

/* Of one thread. During a loop the producers lend some to the others, unless all three are equal.
 */
typedef struct {
    int usual, consumer, producer;
} RegisterShares;

typedef struct PackedPlan {
    const Gpu *gpu;
    const Span *column_span;
    Axis row_axis;
    WarpShares shares;
    bool adjacent; /* a thread's columns are neighbours; otherwise they are QUADS apart */
    LIST(Pipeline) pipelines;
    int threads, resident; /* the former do not count the producers */
    /* If not 0, so many more threads start all the copies. The others then multiply in warpgroups:
     * four warps side by side, each of which has all the rows. */
    int producers;
    RegisterShares registers;
    int64_t shared_bytes;
} PackedPlan;

enum { RESULT_PADDING = 4 /* elements after each row of results, against bank conflicts */ };

static inline int thread_columns(const PackedPlan *plan) {
    return plan->shares.columns / plan->shares.column_warps / QUADS;
}

/* Of one warp's share of the rounds, in one carried tile. */
static inline int64_t result_elements(const PackedPlan *plan) {
    return (int64_t)plan->shares.rows * (plan->shares.columns + RESULT_PADDING);
}

/* A quick test, which any loop that plan_packed takes passes. */
bool may_be_packed(const Target *target, const PlanOptions *options, const Op *program);
/* Returns false, and changes nothing, unless the parallel loop is such a program. If it only looks
 * like one, `obstacle` then says why it is not. */
bool plan_packed(Plan *plan, LoopPlan *loop, const char **obstacle);

/* The terms of its longest sum. */
const Formula *packed_terms(const Plan *plan, const PackedPlan *packed);

/* A number that divides an index in all rounds and programs, or 0 if the index is. With `at_first`
 * only the tile's first column counts. */
int64_t index_multiple(const Plan *plan, const PackedLoop *loop, const Term *index, bool at_first);
/* 0 if only a launch knows it. */
int64_t known_extent(const Plan *plan, const Tensor *tensor, int axis);
/* The matrix unit for factors of that type, which so many warps run together; or NULL. */
const MatrixUnit *dot_unit(const Gpu *gpu, ElementType type, int warps);
/* How many dots, from the mixed term `first` on, each add onto one that nothing else reads. */
int chain_length(const PackedLoop *loop, int first);
/* Whether a float holds that number. */
bool holds_number(ElementType type, double number);
/* Whether every value of an f32 term is one of that type. */
bool fits_float(const Term *term, ElementType type);
int power_of_two_from(int64_t least);

#endif
