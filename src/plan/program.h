/* The plan by which one worker, a CPU's or a GPU's thread, runs a whole program. Each tile that
 * needs storage gets a Buffer. Each operation that fills a buffer or writes a tensor gets a Nest:
 * loops over its shape, with vectors along one axis. Each mma gets a Contraction, which blocks it
 * for the registers. These choices affect speed alone, since any nest can read and write any
 * layout. */
#ifndef TILEC_PLAN_PROGRAM_H
#define TILEC_PLAN_PROGRAM_H

#include "plan/private_atomics.h"
#include "plan/storage.h"

enum { NO_SLOT = -1, MOST_PARTIALS = 8, LONGEST_SORTING_NETWORK = 16 };

/* Two axes of a tile such as `X[x + s]`, whose elements depend only on `along + step * folded`. */
typedef struct {
    int along, folded;
    int64_t step; /* if it is negative, the folded axis has a known length */
} Overlay;

/* Holds each element of such a tile once. It is filled at one end of each folded axis, and beyond
 * the end of the other. */
typedef struct {
    Overlay overlays[3];
    int count;
} Window;

/* The inner axis is contiguous, and padded so that whole vectors fit. */
typedef struct {
    ElementType type; /* a contraction's operand may be held wider than it is */
    int inner;
    /* If not 0, the inner axis is cut into panels this wide, each holding all the other axes. */
    int64_t panel;
    /* If not 0, so many neighbours along the axis `grouped` share each element, as a dot-product
     * instruction wants them. */
    int group, grouped;
    int multiple; /* if not 0, the inner axis is padded to a multiple of this too */
    uint32_t
        padded; /* the bits of other axes whose elements, or groups, are padded as the inner's */
    uint32_t overrun; /* and of those along which AMX may read a register's rows past the end */
    Window window;
    uint32_t outermost; /* the bit of an axis that comes before all others, or 0 */
    int64_t strides[MAX_RANK], panel_stride, elements;
    int64_t origin; /* the place of the tile's first element */
} Layout;

typedef struct {
    const Value *owner;
    Layout layout;
    int slot;     /* its snapshot's place in LoopPlan.snapshots, or NO_SLOT: in registers, or see
                     `store` */
    bool dynamic; /* some index into it is only known at run time */
    const char *reason;
    /* If `loop` carries it from the scalar `start` and only contractions touch it there, the first
     * of them starts from that scalar, and the buffer is filled only if none ran. */
    const Op *loop;
    const Value *start;
    const Op *store; /* and if not NULL, the buffer is the place that this would store it to */
} Buffer;

static inline bool in_registers(const Buffer *buffer) {
    return buffer->slot == NO_SLOT && !buffer->store;
}

/* A launch may take the axes of a store's nest, or of a transposing fill, from `first` on as one,
 * as far as the rows of each access follow one another in memory. */
typedef struct {
    LIST(const Op *) accesses; /* none if it may not */
    int first;
} Join;

/* Loops over a shape. */
typedef struct {
    int axis;      /* along which vectors run, or NO_AXIS */
    int source;    /* if not `axis`: values are computed along this one, and transposed in blocks */
    int width;     /* vectors in each step */
    bool unrolled; /* no loops, so that every index is a constant */
    bool padded;   /* it touches only buffers, whose padding lets all vectors share one body */
    bool interior; /* the vectors of a row that need no bounds checks have a loop of their own */
    bool scalar_tail; /* what whole vectors leave of a row is taken one element at a time */
    bool scouts; /* of an arg_reduce: a quick pass first finds the step that holds the winner */
    int ahead;   /* if not 0, tensors are prefetched this many steps on along `ahead_axis` */
    int ahead_axis;
    Join join;
    Window window; /* of the buffer that it fills */
} Nest;

/* An axis in blocks of `size` elements, and what is left in blocks of `tail`. */
typedef struct {
    int64_t size, tail;
    int64_t middle; /* if not 0, one whole block of this size may come between the two */
    bool unrolled;
    bool balanced;   /* the last whole block joins the tails, where that repeats fewer elements */
    bool all_ragged; /* every block takes the tail's code, so that there is only one copy */
} Blocking;

typedef enum {
    FORM_OUTER, /* vectors run along the outputs' columns; each output keeps its order of terms */
    FORM_DOT,   /* vectors run along K, and their lanes are added up at the end */
    FORM_AMX,   /* the factors and the sums are matrices in AMX's registers */
} Form;

/* How the AMX form gets its factors. That of the rows is copied into a strip, a block's rows at a
 * time, which stays in the first cache while the panels of the other pass through. */
typedef struct {
    int strip_slot;
    int64_t strip_stride; /* in elements, from one of its rows to the next */
    bool in_place;        /* whole registers of it are read where they lie instead */
    Buffer *panels;       /* unless that factor is packed where it is defined, */
    Nest fill;            /* the mma fills these */
    const Op *ahead;      /* if not NULL: the load whose next strip is prefetched, */
    int lines;            /* so many in each step of K */
} AmxFeed;

/* The blocks that multiply by one tile of a tensor bring the worker's next into the second cache.
 */
typedef struct {
    const Op *load;    /* whose tiles follow one another in memory; or NULL */
    int64_t steps;     /* of K, between two rounds of prefetches */
    uint32_t row_axes; /* the bits of the result's axes along which blocks read the tile again */
} Fetch;

/* The one description of an mma, which both the resource plan and the lowering read. A block of
 * outputs shares one loop over K. */
typedef struct {
    Form form;
    int row_axis, column_axis; /* of the result, or NO_AXIS; its other axes are plain loops */
    Blocking rows, columns;    /* in elements */
    int lanes;
    const MatrixUnit *unit; /* the dot-product instruction, or NULL */
    bool swapped;    /* its left operand, which for AMX has the rows, is the mma's right factor */
    int terms;       /* of K in each step: 1 or the unit's, times the lanes of the other forms */
    int group;       /* accumulators in a block */
    bool padded;     /* a block's last vector may be ragged, as all vectors come from buffers */
    bool spaced;     /* the dot form's columns lie far apart, so that each is a long stream */
    bool halved;     /* 64-bit integers are multiplied by their 32-bit halves */
    bool rolled;     /* K is a loop even where its length is known */
    bool packs[2];   /* the operand is copied into the layout that the block reads best */
    bool prefetches; /* the next block's rows, of what is read or kept in a tensor */
    bool streams[2]; /* the operand's next tile along K is prefetched while this one is read */
    /* The store of its sums and the loads beside it, whose lines each block asks for ahead of K. */
    const Op *warmed[3];
    const Op *in_panels; /* a load that lies as its packed copy would, and is read there; or NULL */
    Fetch fetch;
    /* Unless NULL, it is read in `narrow` columns when it has more than cached_bytes. */
    const Tensor *streamed;
    int64_t cached_bytes;
    Blocking narrow;
    int written_taps; /* the axis of taps that is no loop, as the factors', or NO_AXIS */
    const char *rolling_reason;
    AmxFeed feed;
} Contraction;

/* Whether an accumulator holds two rows by two columns while K runs. */
static inline bool sums_squares(const Contraction *plan) {
    return plan->unit && plan->unit->rows == 2;
}

/* As which the instruction takes a factor. */
static inline ElementType unit_type(const Contraction *plan, int side) {
    return side == plan->swapped ? plan->unit->left : plan->unit->right;
}

typedef struct {
    Nest nest;
    Nest *moves;              /* of a loop or a yield: for each value that it passes on */
    Nest copy;                /* of a put: for the unchanged elements */
    Contraction *contraction; /* of an mma */
    const Value *finishes;    /* and the sums to which its blocks apply the epilogue */
    const Value *fills;       /* of a reduce: a tile that it computes and stores on its way */
    bool deferred;            /* that tile's own step; or a store that has nothing left to do */
    int spare; /* of a long sort: the slot for merging; of a decoding loop: the first of its two */
    const struct Decoding *decoding; /* of a loop that is planned whole (plan/decode/decoding.h) */
    bool absorbed;                   /* it lies in such a loop, and has no step of its own */
} Step;

/* How a launch shares the programs out among a CPU's threads. */
typedef struct {
    double workers_per_index; /* that repay their wake-up, for each index of the iteration space */
    double slots_per_worker;  /* of private copies, that such a share of the work repays */
    int chunks;               /* that each worker is expected to take */
    int programs;             /* for each worker, below which tiles shrink to even the shares */
    const Formula *growth;    /* how many times as long as was planned for a program's loops are */
} Sharing;

typedef struct ProgramPlan {
    int lanes;
    const TileStorage *tiles; /* by Value.id */
    Buffer **buffers;         /* by Value.id: its home's */
    Buffer **asides;          /* by Value.id, for TileStorage.aside */
    Step *steps;              /* by Op.id */
    bool *spreads;            /* by counter: its tiles may shrink to give each worker its share */
    Sharing sharing;          /* on a CPU */
    PrivateCopies private_copies; /* on a CPU; each has a spare slot for idle lanes after its own */
    int op_count;                 /* about that of a kernel of this loop alone */
} ProgramPlan;

/* A short axis gets a short vector. */
static inline int lanes_along(const ProgramPlan *program, int64_t limit) {
    int lanes = 1;
    while (lanes < program->lanes && lanes < limit)
        lanes *= 2;
    return lanes;
}

/* The side of the square blocks in which a nest transposes. */
static inline int transposed_lanes(const ProgramPlan *program, int64_t one, int64_t other) {
    int lanes = lanes_along(program, one < other ? one : other);
    return lanes < 16 ? lanes : 16;
}

static inline bool sorts_by_network(Axis axis) {
    return !axis.span && axis.length <= LONGEST_SORTING_NETWORK;
}

/* The integers that stand for a sort's elements when its vectors run along the sorted axis. An
 * arg_sort's hold a place too, so its elements must not be wider than 32 bits. */
static inline ElementType sort_key_type(const Op *sort) {
    ElementType type = operand(sort, 0)->type;
    if (sort->code == OP_ARG_SORT || type == TYPE_F64)
        return TYPE_I64;
    return type == TYPE_F32 || element_bytes(type) < 4 ? TYPE_I32 : type;
}

/* Whether the last whole block of a balanced axis of this length joins the tails. */
static inline bool gives_up_a_block(Blocking blocking, int64_t length) {
    int64_t size = blocking.size, tail = blocking.tail, rest = length % size;
    return blocking.balanced && length > size && rest > 0 && rest + size <= 2 * tail;
}

/* The overlay in which an axis is the folded one, or NULL. */
static inline const Overlay *overlay_folding(const Window *window, int axis) {
    for (int i = 0; i < window->count; i++)
        if (window->overlays[i].folded == axis)
            return &window->overlays[i];
    return NULL;
}

/* The axis of a window that an axis of its tile goes along. */
static inline int window_axis(const Window *window, int axis) {
    const Overlay *overlay = overlay_folding(window, axis);
    return overlay ? overlay->along : axis;
}

/* How many copies of a block's code an axis of this length takes; `known` if it is exactly that
 * long, and not just at most. */
int block_copies(Blocking blocking, int64_t length, bool known);

#endif
