/* What every mapping's lowering shares: scalar code and control flow, the meaning of each
 * elementwise operation, and the value of a tile at one point. A mapping says which tiles have
 * storage and how they are read, and writes the loops that fill them. */
#ifndef TILEC_LOWER_CORE_H
#define TILEC_LOWER_CORE_H

#include "loop/write.h"
#include "plan/private_atomics.h"
#include "prelude/prelude.h"

/* A value across the lanes of a vector. A scalar node stands for node + lane * step, so indexes
 * stay scalar and a contiguous access can be told from a gather. A vector node has step 0. */
typedef struct {
    Node *node;
    int64_t step;
} Lanes;

/* One element of a tile in each lane. Coordinates are i64, or i32 throughout if the lowering is
 * `narrow`. Lanes outside the mask may lie outside the tile: they touch no tensor, and their
 * values mean nothing. */
typedef struct {
    Lanes at[MAX_RANK];
    int lanes;
    Node *mask; /* bool, of `lanes` lanes or one; NULL for all */
    /* The point is a whole step along one axis: that coordinate has step 1 and starts at a multiple
     * of `lanes`, the others are uniform and inside, and the mask only cuts off the axis's end.
     * A take, a concatenate or a reshape clears this for its operand. */
    bool regular;
    Node
        *live; /* where a nest has made the mask: an i64, the lanes from the first that it passes */
} Point;

typedef struct {
    Node *base; /* to u8 for bool */
    Node *extents[MAX_TENSOR_RANK], *strides[MAX_TENSOR_RANK];
    Node *bytes; /* of a scratch tensor, in the entry */
} TensorNodes;

typedef struct Lowering Lowering;

/* A mapping's part. */
typedef struct {
    /* Whether a tile has storage. Those that do not are computed wherever they are read, which
     * suits array, iota, elementwise operations, view, reshape, concatenate, take and load. */
    bool (*is_stored)(Lowering *lowering, const Value *value);
    Lanes (*read)(Lowering *lowering, const Value *value, const Point *point);
    /* Called by lower_region for each operation. Returns false to leave it to the core, which
     * carries out control flow and all that involves scalars alone, and passes over tiles that
     * are computed where they are read. */
    bool (*lower_op)(Lowering *lowering, const Op *op);
    /* Moves tiles along an edge of control flow, as if all at once: into a loop's arguments, or
     * an if's results. Scalars in the arrays are the core's. A loop's results live in the
     * storage of its arguments. `edge` is the loop, or the yield. */
    void (*move)(Lowering *lowering, const Op *edge, int count, Value *const *to,
                 Value *const *from);
    /* Where threads run one program together: an i32 that is not 0 in all if `vote` is in any. */
    Node *(*agree)(Lowering *lowering, Node *vote);
} Mapper;

/* The state of one routine. */
struct Lowering {
    Context *context;
    const Plan *plan;
    Prelude *prelude;
    Unit *unit;
    Writer *writer;
    bool on_gpu;
    bool narrow; /* coordinates are i32 */
    bool ragged; /* inside the body for tiles that are not full */
    const Mapper *mapper;
    void *mapping; /* the mapper's own state */

    Node **scalars;       /* by Value.id */
    Node **marks;         /* by Value.id, for the mapper's own use */
    Node **lengths;       /* by Span.id: the present tile's length, as i64 */
    TensorNodes *tensors; /* by Tensor.id */
    Table elements;       /* what lower_element has computed, in each epoch */
    int epoch;
    Table vouched; /* see vouch_for_index */

    /* In a worker or a kernel: the entry's lowering or its launcher's, and the nodes of it that the
     * launch must pass, in the order that `receive` was asked for them. */
    Lowering *host;
    Lowering *last_inner; /* the routine that this one began last */
    Nodes captures;
    Table received;
    Node *(*receive)(Lowering *lowering, Kind kind, int index);

    /* For lower_program: the worker's own workspace_bytes, aligned to 64, in any space. */
    Node *workspace;
    /* In a CPU's worker: its private copies (lower/atomic.h). */
    const PrivateCopies *private_copies;
    Node *private_copy_room;      /* the most elements for which this launch repays one */
    const PrivateCopy *gathering; /* the one that the present atomic goes to, or NULL */

    /* In the entry. */
    Node *services;
    Node *stop; /* Services.stop */
    Node **dimensions;
    Nodes allocations; /* those live here, oldest first */
};

static inline Lanes uniform(Node *node) {
    return (Lanes){node, 0};
}

static inline ElementType memory_type(ElementType type) {
    return type == TYPE_BOOL ? TYPE_U8 : type;
}

/* Routines (lower/routine.c). */

Lowering *new_lowering(const Plan *plan, Unit *unit, const char *name, Linkage linkage,
                       Kind result);
/* Forgets every value, span and tensor, to start on the function of its plan. */
void start_function(Lowering *lowering);
/* Starts a worker or a kernel. A kernel's captures become its parameters; a worker sets `receive`.
 * Either way they are visible everywhere in the routine; but under a writer's floor, a worker
 * receives them afresh. */
Lowering *begin_program_routine(Lowering *host, Linkage linkage, const Mapper *mapper,
                                void *mapping);
/* Starts a host routine whose captures become its parameters. */
Lowering *begin_inner_routine(Lowering *host, const char *role, Kind result);
/* A node of the entry, for use in this routine. */
Node *capture(Lowering *lowering, Node *host_node);
/* These three capture what belongs to the entry. */
Node *scalar_of(Lowering *lowering, const Value *value);
const TensorNodes *tensor_nodes(Lowering *lowering, const Tensor *tensor);
Node *count_elements(Lowering *lowering, const Tensor *tensor); /* saturates */
/* Whether its elements, times their size, come to more than so many bytes. */
Node *tensor_exceeds(Lowering *lowering, const Tensor *tensor, int64_t bytes);
/* The start of a snapshot in the workspace. */
Node *slot_pointer(Lowering *lowering, int slot, ElementType type);
Node *axis_length(Lowering *lowering, Axis axis);

/* Scalars and pointers pass between routines as i64 words. store_words leaves the words before
 * `first` to its caller. */
Node *load_word(Writer *writer, Node *words, int index, Kind kind);
Node *store_words(Writer *writer, const Nodes *values, int first);

/* Programs (lower/programs.c). */

#define SATURATED ((int64_t)1 << 62)
/* For i64 scalars >= 0; stops at about SATURATED. */
Node *put_saturating_product(Writer *writer, Node *a, Node *b);

/* How many iterations a counter has, and in `step` how far apart they are. */
Node *count_trips(Lowering *lowering, Counter counter, Node *start, Node *stop, Node **step);
/* The counter's value in iteration `trip`; also defines its span's length. */
Node *enter_iteration(Lowering *lowering, Counter counter, Node *start, Node *stop, Node *step,
                      Node *trip);

/* A parallel loop as the entry sees it: for each counter, its i64 nodes. */
typedef struct {
    const Op *loop;
    Node **starts, **stops;
    Node **steps; /* a span's is the launch's tile size */
    Node **trips; /* at least 0 */
    Node *count;  /* their product, which saturates */
} Programs;

/* In the entry. */
Programs count_programs(Lowering *host, const Op *loop);
/* Shrinks the tiles of a counter whose span has a granule, if so the workers get equal shares,
 * unless each has `plenty` of programs. */
void spread_programs(Lowering *host, Programs *programs, int counter, Node *workers, int plenty);
/* In a worker or a kernel: defines the counters and the span lengths of the program that has
 * these i64 coordinates, one below each counter's trips. */
void enter_program(Lowering *lowering, const Programs *programs, Node *const *coordinates);
/* The coordinates of program `index`, with the last counter fastest, divided in index's type. */
Node **program_coordinates(Lowering *lowering, const Programs *programs, Node *index);
/* The same of an i64 in a GPU's kernel, which then divides only past 2^31 programs. */
Node **quick_program_coordinates(Lowering *kernel, const Programs *programs, Node *index);
/* Sets variables to program_coordinates if the condition holds, and replaces them by their values.
 */
void use_written_order_if(Lowering *kernel, Node *condition, const Programs *programs, Node *index,
                          Node **coordinates);
/* In a GPU's kernel: a u32 below 2^31, over an i64 of the entry, or 1 if that is less. */
Node *divide_small(Lowering *kernel, Node *number, Node *radix);
/* Divides *number so, and returns the remainder. */
Node *take_small_digit(Lowering *kernel, Node **number, Node *radix);

/* Services (lower/host.c), in the entry. A failure returns. */

#define SERVICE(member) ((int)(offsetof(Services, member) / sizeof(int64_t)))

Node *host_workers(Lowering *host);
Node *host_facts_hold(Lowering *host);
Node *lower_formula(Lowering *host, const Formula *formula); /* as f64 */
Node *host_allocate(Lowering *host, Node *bytes, bool zeroed);
void host_release_last(Lowering *host);
/* Ends the kernel's routine, and launches it with its captures unless `groups` is 0. */
void host_launch(Lowering *host, Lowering *kernel, Node *groups);
/* Runs a Task for `count` >= 1 workers. */
void host_parallel_for(Lowering *host, Routine *task, Node *data, Node *count);
/* A dimension, an extent or a scalar parameter, in any routine. */
Node *lower_argument(Lowering *lowering, const Op *op);
void host_return_if(Lowering *host, Node *condition, int32_t status);
/* Returns an i32 status unless it is ENTRY_OK. */
void host_return_if_stopped(Lowering *host, Node *status);
/* A parameter whose first word is words[word]. */
void host_load_tensor_at(Lowering *host, const Tensor *tensor, Node *words, int word);
/* On a GPU the tensor has its memory to the end of its region. On a CPU it has it between the next
 * two calls. */
void host_make_scratch(Lowering *host, const Op *op);
void host_begin_lifetime(Lowering *host, const Tensor *tensor);
void host_end_lifetime(Lowering *host, const Tensor *tensor);
Node *host_load_element(Lowering *host, const Op *op);

/* Ending a launch early (lower/stop.c). */

/* Stores the assert's line in the stop word, unless that holds an earlier status. */
void report_failure(Lowering *lowering, const Op *assertion);
/* These two return from a worker or a kernel, so they suit only threads that share no barrier. */
void lower_assert(Lowering *lowering, const Op *assertion);
void leave_if_stopped(Lowering *lowering);
/* Whether a sequential loop goes over tiles, or its counter stays within 32 bits. */
bool is_bounded(const Lowering *lowering, const Op *loop);
/* Ends an iteration on a GPU. A loop that has no known bound is left if the launch has stopped. */
void break_if_stopped(Lowering *kernel, const Op *loop);
/* Whether a sequential loop must look at the stop word: it is not both innermost and short. */
bool may_run_long(const Lowering *lowering, const Op *loop);

/* Control flow (lower/control.c). */

/* All operations of a region but its yield. */
void lower_region(Lowering *lowering, const Region *region);
/* The core's handling of one operation. */
void lower_plain_op(Lowering *lowering, const Op *op);
/* The variables of the scalars among `values`, with NULL for each tile. */
Node **declare_scalars(Lowering *lowering, int count, Value *const *values);
void read_scalars(Lowering *lowering, int count, Value *const *values, Node **variables);
void move_along(Lowering *lowering, const Op *edge, int count, Value *const *to, Value *const *from,
                Node **variables);
/* Calls `body` for a loop whose spans are defined: twice, under a test, if the plan gives full
 * tiles a body of their own. */
void lower_bodies(Lowering *lowering, const Op *loop, void (*body)(Lowering *lowering, void *data),
                  void *data);

/* Scalar code in lanes (lower/inline.c). */

Node *lower_routine(Lowering *lowering, const Function *routine, Node *const *arguments);
/* A scan's region, or any other of scalars, on values that may be vectors. Its loops do not
 * run for the lanes outside `active`, which may be NULL: on their values they might never end. */
void lower_scalar_region(Lowering *lowering, const Region *region, Node *active,
                         Node *const *arguments, Node **results);

/* Arithmetic (lower/arithmetic.c): the language's meaning, on scalars or vectors. */

/* Any elementwise operation; `type` is the result's. */
Node *lower_arithmetic(Lowering *lowering, Opcode code, ElementType type, Node *const *operands);
Node *lower_binary(Lowering *lowering, Opcode code, Node *a, Node *b);
Node *lower_convert(Lowering *lowering, Node *value, ElementType type);
/* On CUDA: two bytes of a u32, which are of type `from`, as a pair of 16-bit floats in a u32. */
Node *lower_byte_pair(Lowering *lowering, Node *word, int low, int high, ElementType from,
                      ElementType to);
Node *lower_tf32(Lowering *lowering, Node *value);
/* a * b + c, fused where the math and the target allow. */
Node *lower_multiply_add(Lowering *lowering, Node *a, Node *b, Node *c);
/* An add or a subtract with one of the operands in the bit set `products` fused into it, or NULL.
 */
Node *lower_fused(Lowering *lowering, Opcode code, Node *const *operands, uint32_t products);
/* Whether a sorts strictly before b, with NaN last. */
Node *lower_sorts_before(Lowering *lowering, Node *a, Node *b);
/* A signed integer that orders as the float does, with -0.0 below 0.0. Given that integer, it
 * returns the float's bits. */
Node *put_ordinal(Writer *writer, Node *value);
/* Whether a later candidate displaces the best so far, in an arg_reduce with this combiner. */
Node *lower_displaces(Lowering *lowering, Opcode combiner, Node *candidate, Node *best);

/* A function of f32 by a GPU's own approximations, or NULL (lower/fast_math.c). */
Node *lower_fast_math(Writer *writer, Opcode code, Node *x);
bool has_fast_math(const Lowering *lowering, ElementType type);
/* 1 plus or minus an erf or a tanh, within 5e-7; NULL for any other elementwise operation. */
Node *lower_gate(Lowering *lowering, const Op *op, const Point *point);

/* Alignment in a GPU's kernel (lower/align.c): what the facts and an address's arithmetic prove. */

/* In bytes, up to the widest access. */
int known_alignment(Lowering *kernel, const Node *pointer);
/* Gives that to each vector load and store of a finished kernel. */
void align_accesses(Lowering *kernel);

/* Lanes (lower/lanes.c). */

/* A node of `lanes` lanes. */
Node *spread(Lowering *lowering, Lanes value, int lanes);
/* The same, but what is equal in all lanes stays a scalar. */
Node *settle(Lowering *lowering, Lanes value, int lanes);
/* Adds, subtracts or multiplies integers. */
Lanes combine_lanes(Lowering *lowering, Code code, Lanes a, Lanes b, int lanes);
Lanes scale_lanes(Lowering *lowering, Lanes a, int64_t factor, int lanes);
Lanes shift_lanes(Lowering *lowering, Lanes a, int64_t amount);
/* Between integer types that both hold every lane that matters. */
Lanes convert_lanes(Lowering *lowering, Lanes a, ElementType type);
/* Whether 0 <= index < limit. */
Node *lanes_below(Lowering *lowering, Lanes index, Node *limit, int lanes);

static inline bool varies_by_lane(Lanes value) {
    return value.step || value.node->kind.lanes > 1;
}

/* Elements (lower/element.c). */

/* Reads a stored tile, and computes any other; a scalar is the same at every point. */
Lanes lower_element(Lowering *lowering, const Value *value, const Point *point);
/* Computes a tile from its operands even if it is stored: this is how storage is filled. */
Lanes compute_element(Lowering *lowering, const Value *value, const Point *point);
/* lower_element remembers what it has read: call this after writing storage that it may read
 * again. lower_region does between operations. */
void forget_elements(Lowering *lowering);
/* Spares the reading of what has just been written. */
void remember_element(Lowering *lowering, const Value *value, const Point *point, Lanes element);
/* The point of its tile that a take or a put names. `inside` becomes the test of the bounds that
 * are not proved, or NULL; the result's mask includes it. */
Point indexed_point(Lowering *lowering, const Op *op, const Point *point, Node **inside);
/* Whether it is an i64 whose every element would fit i32. */
bool fits_i32(Lowering *lowering, const Value *value);

/* Tensor accesses (lower/access.c), at a point of the accessed shape. */

typedef struct {
    Node *base;
    Lanes offset;            /* in elements */
    Node *mask;              /* the point's, and the bounds that are not proved; NULL for all */
    bool likely_consecutive; /* a gather that is worth testing for that */
    bool has_field;          /* the lanes take one field of records (lower/interleaved.h) */
    int field;
    /* With Facts.guessed_strides: whether the guess is right, and a cheaper offset if so. */
    Node *as_guessed;
    Lanes guessed_offset;
} Address;

/* Spares an index its check against this length, until the caller empties Lowering.vouched. */
void vouch_for_index(Lowering *lowering, Lanes index, Node *length, int lanes);
/* Whether the index for one axis is inside; NULL if that is proved. */
Node *index_inside(Lowering *lowering, const Op *access, int axis, Lanes index, Node *length,
                   int lanes);
Address lower_address(Lowering *lowering, const Op *access, const Point *point);
/* These take and give bool as bool. A load is a scalar if all lanes name one element. */
Node *load_at(Lowering *lowering, const Address *address, ElementType type, int lanes);
void store_at(Lowering *lowering, const Address *address, Node *value);
Node *pointer_to_lane(Writer *writer, const Address *address, int lane);
/* A store, or an atomic, whose old values it returns. */
Node *lower_write(Lowering *lowering, const Op *access, const Point *point);

#endif
