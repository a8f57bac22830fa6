/* The plan of a parallel loop whose programs are each run by a group of threads (in CUDA's words, a
 * thread block).
 *
 * Every thread repeats the program's scalars and control flow. The elements of a tile are shared
 * out among them: a ThreadLoop is one piece of work in which each thread visits its own elements of
 * a shape, as a ThreadLayout assigns them. A tile is computed where it is read, or is stored: in
 * registers, in a GroupBuffer in shared memory, or in both if a reader needs another layout. */
#ifndef TILEC_PLAN_GROUP_GROUP_H
#define TILEC_PLAN_GROUP_GROUP_H

#include "base/integer.h"
#include "plan/demand.h"
#include "plan/group/layout.h"
#include "plan/private_atomics.h"
#include "target/gpu.h"

enum {
    MBARRIER_BYTES = 8,
    EXCHANGE_BATCH = 4,
    SCAN_CELL_BYTES = 8,
    MAX_BOX_RANK = 5,
    PIECE_ROW_BITS = 6,
    PIECE_ROWS = 1 << PIECE_ROW_BITS
};
enum { SWIZZLE_ROWS = 8 /* after which a swizzle's pattern repeats */ };
enum { BOX_ALIGNMENT = 128 /* in shared memory */ };

/* An array in shared memory or, if that is full, in the group's part of a global workspace. */
typedef struct {
    const char *name, *reason;
    int line;
    ElementType type;
    Format format;
    int stages; /* copies of the format, stage_bytes apart */
    int64_t stage_bytes;
    int first, last; /* the operations, by order_of, between which it is in use */
    bool needs_shared, shared;
    int64_t offset; /* in bytes */
} GroupBuffer;
typedef LIST(GroupBuffer *) GroupBuffers;

static inline int64_t buffer_bytes(const GroupBuffer *buffer) {
    return buffer->stages * buffer->stage_bytes;
}

/* A stored tile. A loop's argument and its result share one. */
typedef struct {
    const Value *value;
    Extents extents;
    ThreadLayout
        layout;       /* of the thread loops that define it, or what a reduction leaves of that */
    bool laid_out;    /* while planning: `layout` is settled */
    bool derived;     /* no reader may choose the layout */
    bool turned;      /* it is loaded along one axis, and stored along another by way of a buffer */
    bool memory_only; /* its operation works in memory */
    bool in_registers;   /* the layout covers it */
    GroupBuffer *buffer; /* or NULL */
    GroupBuffer *spare;  /* for a carried tile that is not in registers: its next value */
} Tile;

/* A stored tile that a thread loop reads. */
typedef struct {
    Tile *tile;
    AxisMap axes;  /* the thread loop's axis for each of the tile's */
    bool anywhere; /* at coordinates that only the running program knows */
} TileRead;

typedef struct {
    const Op *op; /* where it runs */
    Shape shape;
    Extents extents; /* at least the shape's; lanes beyond the shape are masked */
    ThreadLayout layout;
    bool laid_out;
    Tile *defines;     /* the tile that has the same layout, if any */
    int inner;         /* the axis that is contiguous in the tensors it touches, or NO_AXIS */
    int element_bytes; /* of the narrowest of those */
    int accesses;      /* of tensors, for each element */
    /* A stream is an access along `inner` that has an element of its own for each of the loop's.
     * This is the one whose tensor has most axes, or NULL. */
    const Op *stream;
    LIST(TileRead) reads;
    GroupBuffers buffers; /* those that it reads */
    /* Before it starts; and between computing its values and passing them on through memory. */
    bool barrier_before, barrier_within;
    bool absorbs; /* a move whose values a product has computed: see GroupMma.absorber */
} ThreadLoop;
typedef LIST(ThreadLoop *) ThreadLoops;

/* An access that is one box of its tensor. Its axes run from the innermost out. */
typedef struct {
    int rank;
    int tensor_axes[MAX_BOX_RANK], tile_axes[MAX_BOX_RANK]; /* the latter may be NO_AXIS */
    int lengths[MAX_BOX_RANK], steps[MAX_BOX_RANK];         /* the latter between its elements */
    bool rounds;                                            /* to TF32, as it is loaded */
    /* A load through a table is a box in each of so many pages, if not 0, into which the tile's
     * outermost axis is cut. The lengths are then those of a page. */
    int pages, page_axis;
} Box;

typedef enum {
    FEED_REGISTERS, /* computed where the instruction wants it */
    FEED_SHARED,    /* read from the stage of an earlier contraction's factor */
    FEED_THREADS,   /* computed and written to its buffer */
    FEED_COPY,      /* copied by the group, iterations ahead, into a ring of stages */
    FEED_GATHER, /* likewise, but by a warpgroup of producers, which run ahead through all loops */
    FEED_BULK,   /* copied by the copy engine, which a producer drives */
} Feed;

enum { COPIED_WORD_BYTES = 4 };

/* A vector that scales a product in each iteration. Its buffer has one word for each run of equal
 * elements. */
typedef struct {
    const Op *load;
    int axis, run_bits;
    GroupBuffer *buffer;
} StagedScale;

/* One of the two multiplied operands of an mma, with its views taken off. */
typedef struct Factor {
    int id; /* a shared one has its original's */
    const Value *source;
    AxisMap axes; /* for each of the source's: the result's axis, or its rank if contracted */
    int depth;    /* the source's contracted axis */
    /* To TF32: the copy engine or the threads do so on its way in, or else as it is read. */
    bool rounds;
    bool widens; /* its source is bytes, which the threads make 16-bit floats as they read them */
    Feed feed;
    const char *reason; /* why the feed is no faster one, or NULL */
    const Op *place;    /* the buffer is filled before this operation and free after it */
    ThreadLoop *thread_loop;
    GroupBuffer *buffer;

    bool fenced; /* wgmma reads the buffer, which takes a fence after the threads' writes */
    Box box;     /* for FEED_BULK */
    /* For FEED_GATHER through a table: if not 0, a thread takes runs of so many rows of one page,
     * which follow one another along this axis of the tensor. */
    int run_rows, run_axis;
    bool evict_first; /* likewise: no other program or iteration loads the same box */
    int sliced_axis; /* if not 0, a cluster cuts the box there, and each group multicasts a slice */
    int side;        /* of the cluster, along which it is multicast */
    LIST(struct Factor *)
    vectors;                  /* other loads, which fill buffers of their own under its mbarriers */
    LIST(StagedScale) scales; /* likewise, but all the producers copy those */
    uint32_t depths; /* the bit set of the axes that it or a factor that shares it contracts */
    bool kept;       /* a later contraction shares it, and releases the stage */
    bool trims;      /* a short tile has a shorter box, on this axis of the box: */
    int trimmed_axis;
    /* The factors of a chained loop, or of one that adds parts, have one ring of mbarriers, which
     * is the first one's. */
    struct Factor *leader;
    bool followed;           /* by another of that ring */
    int64_t mbarrier_offset; /* if produced: a full mbarrier for each stage, then the empty ones */
} Factor;
typedef LIST(Factor *) Factors;

/* No factor of an mma, but a load beside them that is fed like one (addends.c). It is released when
 * its program or iteration ends. */
static inline bool is_addend(const Factor *factor) {
    return factor->depth == MAX_RANK;
}

/* Whether so many copies are too slow for one thread to start, and divide among four. */
static inline bool has_many_pages(const Factor *factor) {
    return factor->feed == FEED_BULK && factor->box.pages > 0 && factor->box.pages % 4 == 0;
}

static inline bool is_produced(const Factor *factor) {
    return factor->feed >= FEED_GATHER;
}

static inline bool is_copied_by_threads(const Factor *factor) {
    return factor->feed == FEED_COPY || factor->feed == FEED_GATHER;
}

typedef struct {
    const Op *op;
    const MatrixUnit *unit; /* NULL for plain multiply-adds */
    const char *reason;     /* why the unit is no faster one, or NULL */
    Product product;
    Factor factors[2];
    /* The unit multiplies the transposes: its left factor is the mma's right one, and its columns,
     * of which it takes any multiple of 8, are the mma's rows. */
    bool swapped;
    int64_t depth, step; /* the contracted length, padded with zeros to a multiple of the step */
    bool outer_products; /* without a unit: neither factor is contiguous along the depth */
    int unroll;          /* steps in one iteration of the loop over the depth, without a unit */
    int columns;         /* of one instruction, if that reads shared memory */
    /* If not 0, wgmma takes so many columns at a time, from zero (parts.c). Either the threads add
     * each part to the sums, or they compute the absorber from it, which is the result's only use.
     */
    int part_columns;
    bool promotes;
    const Value *absorber;
} GroupMma;

static inline bool reads_shared(const GroupMma *contraction) {
    return contraction && contraction->unit && contraction->unit->reads_shared;
}

/* Terms of padding are zero, which in precise math would still turn -0.0 into 0.0; so with a step
 * of 1, the loop stops at the real length. */
static inline bool is_rolled(const GroupMma *contraction) {
    return !contraction->unit &&
           (contraction->step == 1 || contraction->depth > contraction->step * contraction->unroll);
}

/* A comparison of affine indexes that is likely to hold, or to fail, for whole tiles. */
typedef struct {
    const Value *value;
    bool holds;
    int64_t slopes[MAX_RANK]; /* of its left side less its right */
} Guard;

typedef struct {
    Format format;
    Box box;
} Piece;

/* A wgmma result that is stored PIECE_ROWS by `columns` at a time, through a ring of `slots` for
 * each warpgroup. Rows and columns are the instruction's. */
typedef struct {
    Digit rows[PIECE_ROW_BITS];
    int column_axis;
    int64_t columns;
    Piece full, last; /* the latter if it is narrower */
    bool bulk;        /* the copy engine stores them */
    int slots;
    GroupBuffer *buffer; /* the rings, which all stores share */
    int held; /* the last so many wait in registers, and leave while the next program multiplies */
} Pieces;

/* From a piece's first register to the next one's. */
static inline int piece_spacing(const Pieces *pieces) {
    return 1 << (larger(bits_for(pieces->columns), 3) - 1);
}

/* A loop's last wgmma, which is issued in the next iteration, behind the leader. */
typedef struct {
    const Op *mma, *leader;
    const Tile *accumulator; /* the carried tile that it adds onto */
    const Value *scale; /* if not NULL, it adds onto that tile times this one, which is broadcast */
    bool early; /* its left factor is costly, and is computed while the last one is still in use */
    /* In ping-pong the warpgroups take turns at what takes longer: the products, or the work. */
    bool turns_to_issue;
} Deferred;

/* An online softmax that is first tried with the maximum that it has (speculation.c). */
typedef struct {
    const Op *reduction, *maximum; /* which the try leaves out */
    const Value *top;              /* the carried maximum */
    const Op *sum;                 /* of the weights, which stays in threads */
    /* If not NULL, the loop has only that body. This is then what its masks make of the first
     * product, under a branch (score_masks.c). */
    const Value *scores;
} Speculation;

/* A carried sum of which the threads that differ in this bit set each hold a part. */
typedef struct {
    const Tile *tile;
    uint32_t threads;
} LateSum;

/* What the group does for one operation. */
typedef struct {
    ThreadLoop *thread_loop;
    ThreadLoop **moves; /* for a loop or a yield: by operand, where it is a tile that moves */
    bool barrier_before, barrier_after; /* the latter for a loop or a yield: after its moves */
    GroupMma *contraction;
    const Op *awaited_at; /* if not NULL, the product stays in flight until just before that */
    Factor *fed;          /* a load that the threads take from a stage */
    Factors factors;      /* those whose place it is */
    /* A reduction's exchange between warps, a sort's other array, or a store's tile. */
    GroupBuffer *buffer;
    bool scattered;    /* a store whose threads have few neighbours each */
    ThreadLayout rows; /* how its threads take it from the buffer */
    bool bulk;         /* unless the copy engine does */
    Box box;
    Pieces *pieces; /* in place of those three and the buffer */
    /* In ping-pong, one of two warpgroups multiplies while its peer does the rest. */
    bool waits_for_peer, releases_peer;
    bool early;  /* a load of a small tile, which is made before the chained loop that it follows */
    bool leaves; /* an assert whose failure ends the group; others are only reported */
    bool loaded_ahead; /* a load that the iteration before makes */
    bool staged;       /* the load of a StagedScale */
    bool ordered;      /* an access that another in the program may conflict with */
    int chunk_axis;    /* an access: the axis along which it goes in aligned 16 bytes, or NO_AXIS */
    bool in_order;     /* a reduction that one thread folds from first to last */
    bool for_owners;   /* a reduction whose result the threads that hold copies do not need */
    bool shuffled;     /* a scan or a sort that works in registers */
    int64_t chunk;     /* any other scan: the elements that one thread takes in a row */
    /* If not NULL, threads keep their parts of the reduction from one iteration to the next, at
     * most until this loop ends. Its exchange then has barriers of its own. */
    const Op *deferred_in;
    bool stays_in_threads; /* a reduction for a LateSum */
    /* A for without an early exit. */
    Factors copies; /* those of FEED_COPY that its iterations read */
    bool feeds;     /* it, or an if, holds the place of a produced factor */
    /* It only adds wgmma products onto its sums. An iteration's run on into the next, which then
     * releases their stages. */
    bool chained;
    const Op *nested; /* a chained loop that is all its body, and is run as one with it */
    /* Each result takes in the parts of one product. It waits for each part, but is as good as
     * chained where another warpgroup fills in. */
    bool adds_parts;
    /* If not NULL, the product under whose last part the threads get ready for the next iteration.
     */
    const Op *looks_ahead_at;
    bool full_body;          /* a body of its own for the leading full tiles */
    LIST(Guard) guards;      /* what that body takes for granted */
    Deferred deferred;       /* if its mma is not NULL */
    Speculation speculation; /* in the body for full tiles, if its sum is not NULL */
    LIST(LateSum) late_sums;
} GroupStep;

/* The level 2 cache answers equal requests from a set of about so many multiprocessors as one. A
 * set gets consecutive groups, unless they are in clusters. */
enum { SET_SIDE = 4, SET_SIZE = SET_SIDE * SET_SIDE };

/* Programs run in bands: `band` values of the other counters go by for each value of `counter`. */
typedef struct {
    int counter;
    int64_t band;  /* 1 keeps the written order */
    bool uneven;   /* the work depends on the counter, and the longest programs go first */
    bool falls;    /* those are its first values, not its last */
    bool foretold; /* how much work depends on nothing that is loaded */
    int block;     /* if above 1, a band goes down so many of the counter's values at once */
    /* By counter, or NULL: those that are left out of the bands, and change more slowly. */
    const bool *batches;
} Order;

/* The groups of a cluster run a patch of neighbouring programs, and those in a line of the patch
 * load together the factors that they have in common. Several patches may also split the depth of
 * the same programs. A group's rank counts along the first side, the second, and then the parts. */
typedef struct {
    struct ClusterSide {
        int counter, size;
    } sides[2];
    int parts;
} Cluster;
#define NO_CLUSTER ((Cluster){{{0, 1}, {0, 1}}, 1})

static inline int patch_size(Cluster cluster) {
    return cluster.sides[0].size * cluster.sides[1].size;
}

static inline int cluster_size(Cluster cluster) {
    return patch_size(cluster) * cluster.parts;
}

/* How many of a counter's programs the patch covers. */
static inline int patch_length(Cluster cluster, int counter) {
    int length = 1;
    for (int i = 0; i < 2; i++)
        length *= cluster.sides[i].counter == counter ? cluster.sides[i].size : 1;
    return length;
}

/* Each group runs its share of a chained loop's iterations. A warpgroup's sums are cut into blocks
 * of so many columns, and each group owns at most one block, of one warpgroup or of both: it adds
 * up and stores that.
 */
typedef struct {
    const Op *loop;
    int64_t columns; /* the last block may have fewer */
    int all_columns;
    int owners;          /* of each block: one for each warpgroup, or one for all */
    int64_t bytes;       /* that an owner receives */
    GroupBuffer *buffer; /* for those, and then an mbarrier */
} DepthSplit;

typedef struct GroupPlan {
    const Gpu *gpu;
    int threads; /* that compute; a power of two */
    /* Sets of that many threads, 1 or 2. Two take the programs in turn, so that one multiplies
     * while the other stores. */
    int teams;
    Cluster cluster;
    DepthSplit *split;    /* if the cluster has several parts */
    int programs;         /* of a group: if several, each has one warp, and they share nothing */
    int producer_threads; /* that follow them, and start copies */
    bool gathers;         /* all of them work, not just the first */
    int producer_registers, moved_registers; /* if not 0, what they shrink and the rest grow to */
    int resident;                            /* groups expected on one multiprocessor */
    bool persistent;   /* only that many are launched, and each runs many programs */
    bool admits_next;  /* the next kernel's groups may start as soon as there is room for them */
    bool ping_pong;    /* some step waits for its peer */
    bool shares_pages; /* a warpgroup of producers: the first thread of each warp copies some pages
                        */
    bool defers;       /* some loop has a Deferred */
    /* If not NULL, a chain that starts again as soon as its sums are packed into held pieces. It
     * does not stop to zero them, nor to locate its program. */
    const Op *seamless;
    bool bulk_stores;
    int stages, tensor_maps;
    int64_t shared_bytes, workspace_bytes;
    Order order;
    Tile **tiles;     /* by Value.id; NULL for one that is computed where it is read */
    GroupStep *steps; /* by Op.id */
    /* By Value.id: depends on counters, arguments and unwritten tensors alone, so that any thread
     * can compute it at any time. */
    bool *foreseeable;
    Factors factors; /* by Factor.id */
    GroupBuffers buffers;
    PrivateCopies private_copies;
} GroupPlan;

/* See plan_gpu_loop. */
void plan_group(Plan *plan, LoopPlan *loop);

Extents extents_of(const Plan *plan, const Shape *shape);
/* What a reduce or an arg_reduce folds, or an mma that has no GroupMma. */
typedef struct {
    Opcode combiner;
    ElementType type;
    uint32_t axes;
} Fold;
Fold fold_of(const Op *op);
/* The operand's axis for each of the result's. */
AxisMap kept_axes(const Op *reduction);
/* The bits of a register's index that make no difference to the element that it loads. */
int repeated_registers(const Plan *plan, const Op *load, const ThreadLayout *layout);
/* Whether it takes from each row of a tile what may well be 0, as prep/exponent.c has it. */
bool subtracts_rarely(const Op *op);
/* Whether a for runs all its iterations. */
bool runs_to_end(const Op *loop);

#endif
