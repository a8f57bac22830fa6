/* What the files that lower one worker's program share: reading and writing the buffers that hold
 * tiles, and writing loop nests over a tile's shape. Each of those files lowers one kind of
 * operation with them, as plan/program.h prescribes. */
#ifndef TILEC_LOWER_WORKER_WORKER_H
#define TILEC_LOWER_WORKER_WORKER_H

#include "lower/core.h"
#include "plan/program.h"

typedef struct {
    Lowering *lowering;
    Writer *writer;
    const ProgramPlan *program;
    Table arrays; /* by Buffer: those in registers */
    Node *
        *unstarted; /* by the owner's Value.id: a variable, true while a buffer awaits its start */
    Node *whole; /* at a row's edge, if not NULL: whether the point's mask lets all lanes through */
    Node *sums;  /* in an epilogue, if not NULL: what the one stored tile that it reads holds */
} Worker;

/* Buffers (buffer.c). */

Address buffer_address(Worker *worker, const Buffer *buffer, const Point *point);
/* Of the type that the buffer holds. */
Node *load_buffer(Worker *worker, const Buffer *buffer, const Point *point);
void store_buffer(Worker *worker, const Buffer *buffer, const Point *point, Node *value);
/* To a tile's buffer; or, if the value is a scalar, defines it. */
void write_value(Worker *worker, const Value *value, const Point *point, Node *node);

/* In elements, from what an access touches to what it does `steps` further along an axis; NULL if
 * that varies. */
Node *memory_distance(Worker *worker, const Op *access, int axis, int64_t steps);
/* Into the second cache. The pointer may point anywhere. */
void put_prefetch(Writer *writer, Node *pointer);
/* Prefetches `bytes` past what an access touches `steps` further along an axis, if that is a
 * constant distance away. */
void prefetch_ahead(Worker *worker, const Op *access, const Point *point, int axis, int64_t steps,
                    int bytes);

/* Fetching a contraction's next tile (fetch.c). */

typedef struct {
    Node *tile; /* a pointer */
    /* In elements: the length of each part of it, what a round fetches of that, and a variable. */
    Node *part, *stride, *done;
} Fetcher;

Fetcher begin_fetch(Worker *worker, const Op *mma);
/* One round. */
void fetch_lines(Worker *worker, const Fetch *fetch, Fetcher fetcher);

/* Interiors (interior.c). */

typedef struct Interior Interior;
typedef struct {
    Node *start, *count;
} Stretch;

/* The checks that a nest may drop inside its rows, or NULL. It computes one tile, reads one and
 * stores, all at its own points; each of the three may be NULL. */
const Interior *find_interior(Worker *worker, Nest nest, const Value *computed, const Value *read,
                              const Op *store);
/* In whole vectors. An empty one may start beyond the row. */
Stretch interior_of_row(Worker *worker, const Interior *interior, const Point *row, Node *length,
                        int lanes);
/* Whether so many elements of a row, at least one, are inside from a point on. */
Node *is_wholly_interior(Worker *worker, const Interior *interior, const Point *row, Node *length);
/* Vouches for the indexes at points of the interior. */
void enter_interior(Worker *worker, const Interior *interior, const Point *points, int count);

/* Nests (nest.c). */

/* A run of `size` indexes. If `limit` is not NULL, those from there on do not exist; the first
 * always does. */
typedef struct {
    Node *start;
    int64_t size;
    Node *limit;
} Run;

/* How far a loop runs. */
typedef struct {
    Node *length;
    int64_t most;
} Reach;

/* For the axes in the bit set, as a nest's window and its joined rows leave them. */
void find_reaches(Worker *worker, const Shape *shape, uint32_t axes, Nest nest, Reach *reaches);

typedef void (*VisitRun)(Worker *worker, Run run, void *data);
void for_runs(Worker *worker, Axis axis, Blocking blocking, VisitRun visit, void *data);
void for_runs_of(Worker *worker, Reach reach, Blocking blocking, VisitRun visit, void *data);
/* As if the axis were padded to whole tails, a power of two, so that a ragged end may lie in a full
 * block. Every run has a limit. */
void for_padded_runs(Worker *worker, Axis axis, Blocking blocking, VisitRun visit, void *data);

/* In the body of a sequential loop over tiles. */
Node *is_last_tile(Worker *worker, const Span *span);
/* Index `offset` of a run, or the last that exists. */
Node *clamped_index(Worker *worker, Run run, int64_t offset);
/* `base` with `lanes` lanes along `axis`, from index `offset` of a run. */
Point vector_point(Worker *worker, const Point *base, int axis, Run run, int64_t offset, int lanes);
Point origin_point(Worker *worker);

/* Visits `base` moved to every point of the axes in the bit set, in row-major order but for the
 * nest's axis, which goes last and gives up to `width` vectors at a time. */
typedef void (*VisitPoints)(Worker *worker, const Point *points, int count, void *data);
void for_points(Worker *worker, const Shape *shape, uint32_t axes, Nest nest, const Point *base,
                VisitPoints visit, void *data);

/* The same, but each row's interior comes before its edges. `interior` may be NULL. */
void for_points_inside_first(Worker *worker, const Shape *shape, uint32_t axes, Nest nest,
                             const Point *base, const Interior *interior, VisitPoints visit,
                             void *data);

static inline uint32_t all_axes(const Shape *shape) {
    return (1U << shape->rank) - 1;
}

static inline uint32_t axis_bit(int axis) {
    return axis == NO_AXIS ? 0 : 1U << axis;
}

/* Copies (copy.c). */

/* Fills a buffer with a tile that is read, or with `computed` computed from its operands. */
void fill_with_tile(Worker *worker, const Buffer *buffer, const Value *value, bool computed,
                    Nest nest);
/* A vector of `lanes` elements of a tile, as `type`, from a run along an axis; 0 past its end. */
Node *read_terms(Worker *worker, const Value *value, bool computed, const Point *base, int axis,
                 Run run, ElementType type, int lanes);
void copy_buffer(Worker *worker, const Buffer *to, const Buffer *from, Nest nest);
/* Stores zeros at one index of an axis, which may lie in its padding. */
void clear_plane(Worker *worker, const Buffer *buffer, int axis, Node *index);
void store_to_tensor(Worker *worker, const Op *store, const Point *point, Node *value);
void lower_tile_write(Worker *worker, const Op *op); /* a store or an atomic */
void lower_cpu_put(Worker *worker, const Op *op);

/* Sorting integers (bitonic.c). */

Node *sort_lanes(Writer *writer, Node *vector);
/* Sorts a row of whole vectors, at least `length` items long, each of which is sorted already. */
void merge_sorted_vectors(Writer *writer, Node *row, Node *length, int lanes);

/* Accumulators (accumulate.c). */

/* `sum` plus the products of a's and b's parts, by the MatrixUnit of that name. */
Node *put_dot(Writer *writer, const char *unit, Node *a, Node *b, Node *sum);
/* The same by a contraction's unit, for its left and right factors. */
Node *add_by_unit(Writer *writer, const Contraction *plan, Node *a, Node *b, Node *sum);
/* For Contraction.halved. `mixed` is a variable, which the second adds to the sum at the end. */
Node *add_halved(Writer *writer, Node *a, Node *b, Node *sum, Node *mixed);
Node *join_halved(Writer *writer, Node *sum, Node *mixed);
/* Adds up the lanes of each of `total` vectors. Returns how many sums each vector then holds. */
int sum_lanes(Worker *worker, Node **vectors, int total);

/* The point of the tile behind an operand's views, with lanes only if it varies along them. `axes`
 * are as behind_views gives them, and `rank` is the operand's (block_terms.c). */
Point source_point(Worker *worker, const Value *source, const int *axes, int rank,
                   const Point *point);
/* If not NULL: whether an mma's outputs are still to take their buffer's start. Notes that they
 * will have (contract.c). */
Node *take_unstarted(Worker *worker, const Op *mma);

/* A file each. */
void lower_cpu_reduction(Worker *worker, const Op *op);
void lower_cpu_scan(Worker *worker, const Op *op);
void lower_cpu_sort(Worker *worker, const Op *op);
void lower_cpu_contraction(Worker *worker, const Op *op);
void lower_amx_contraction(Worker *worker, const Op *op);
void lower_decoding_loop(Worker *worker, const Op *loop);

#endif
