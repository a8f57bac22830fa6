/* Writing the kernel for a group's plan (plan/group/group.h): what its files share. The code is one
 * thread's. A Cursor stands for that thread's place in a thread loop, and its registers are
 * unrolled. Coordinates are i32. All computing threads reach every barrier, since they all compute
 * the same scalars. */
#ifndef TILEC_LOWER_GROUP_STATE_H
#define TILEC_LOWER_GROUP_STATE_H

#include "base/integer.h"
#include "lower/core.h"
#include "plan/group/group.h"

/* A factor's stages. */
typedef struct {
    Node *slot, *parity; /* variables, if it is produced */
    Node *stage;         /* a pointer to the one in use */
    Node *arrived;       /* a variable, in a loop that looks ahead: the stage is known to be full */
} Ring;

typedef struct ProductRun ProductRun;
typedef struct Deferral Deferral;
typedef struct HeldPieces HeldPieces;
typedef struct NextShare NextShare;
typedef struct Mirror Mirror;

typedef struct {
    Context *context;
    Lowering *lowering;
    Writer *writer;
    const GroupPlan *plan;
    const Op *loop;
    const Programs *programs; /* in the entry */
    Node *thread, *workspace;
    Node *first_program; /* of the launch, in the entry, unless groups are persistent */
    Node *warp_start;    /* the warp's first thread, in a form that the compiler knows is uniform */
    Node *warpgroup;     /* its number in the group, over all teams */
    /* The group's number in its cluster, its place along each side, and its part; as i32. */
    Node *rank, *places[2], *depth_part;
    Table piece_maps;      /* the numbers of their tensor maps */
    Node *piece_slot;      /* a variable: the next slot of the ring that stores go through */
    HeldPieces *held;      /* or NULL */
    NextShare *next_share; /* or NULL */
    Mirror *mirror;        /* if the programs are dealt back and forth */
    Node ***registers; /* by the id of a Tile's value: nodes, variables, or NULL where not live */
    Table kept_parts;  /* by Op.id: those of a deferred reduction */
    Ring *rings;       /* by Factor.id */
    const Guard **guards;       /* by Value.id, or NULL */
    bool granted;               /* the body being written takes its loop's guards for granted */
    Deferral *deferral;         /* of the loop being written, or NULL */
    LIST(ProductRun) in_flight; /* the oldest first */
    /* The variables of the last part of a product. Parts share them, or else the assembler would
     * start several at once, and run out of registers. */
    Nodes part;
    Node **descriptors; /* in a loop that looks ahead, variables: two for each mma, by Op.id */
    bool peer_waits;
    const struct Scales
        *next_scales; /* that are still to be loaded, for the iteration at this counter */
    Node *next_counter;
} Group;

static inline const GroupStep *step_for(const Group *group, const Op *op) {
    return &group->plan->steps[op->id];
}

static inline Node *put_i32(const Group *group, int64_t value) {
    return put_integer(group->writer, TYPE_I32, value);
}

/* A node with a count. Its operands end at the first NULL. */
Node *put_counted(Group *group, Code code, Kind kind, int64_t count, Node **operands);
#define PUT_COUNTED(group, code, kind, count, ...)                                                 \
    put_counted(group, code, kind, count, (Node *[]){__VA_ARGS__, NULL})
#define INSTRUCT(group, code, count, ...) PUT_COUNTED(group, code, NO_KIND, count, __VA_ARGS__)

/* Thread loops (thread_loop.c). */

/* A thread's place in a thread loop. */
typedef struct {
    Group *group;
    const Shape *shape;
    const Extents *extents;
    const ThreadLayout *layout;
    Node *bases[MAX_RANK]; /* the coordinates of register 0 */
    int lanes, lane_axis;  /* how many registers make one point */
    bool padding;          /* blocks go on to the extents, however short the tile */
    bool from_end;         /* masks compare a constant with the distance to the end */
} Cursor;

/* A register's distance from register 0. */
typedef struct {
    int64_t at[MAX_RANK];
} Offsets;

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is the name of a variable. */
#define EACH_POINT(index, cursor)                                                                  \
    for (int index = 0; (index) < register_count((cursor)->layout); (index) += (cursor)->lanes)    \
        if (register_is_live((cursor)->layout, (cursor)->extents, index))
/* NOLINTEND(bugprone-macro-parentheses) */

/* The coordinate on `axis` that the digits make of an i32 index. */
Node *put_digits(Group *group, const Digits *digits, int axis, Node *index);
/* Takes a coordinate apart into a node and a constant. */
Node *split_coordinate(Group *group, Node *coordinate, int64_t *offset);
Node *length_of(Group *group, Axis axis);

Cursor make_cursor(Group *group, const Shape *shape, const Extents *extents,
                   const ThreadLayout *layout);
Cursor cursor_of(Group *group, const ThreadLoop *thread_loop);
/* Opens a loop for each axis in the bit set that one block does not cover; returns how many. */
int begin_blocks(Cursor *cursor, uint32_t axes);
void end_blocks(Group *group, int count);
Offsets offsets_of(const ThreadLayout *layout, int index);
/* Masked to the shape. */
Point point_at(const Cursor *cursor, Offsets offsets);
/* Whether the point is inside the shape on the axes in the bit set; NULL if it always is. */
Node *inside_shape(const Cursor *cursor, Offsets offsets, uint32_t axes);
Node *inside_extents(const Cursor *cursor, Offsets offsets);
/* Whether the thread is the owner of its elements; NULL if all are. */
Node *is_owner(const Cursor *cursor);

/* The value in each register of the present block, as scalars. With `afresh`, even a stored tile
 * is computed from its operands. */
Node **evaluate_block(const Cursor *cursor, const Value *value, bool afresh);
/* Joins scalars into a node of that many lanes; NULL counts as zero. */
Node *join_lanes(Group *group, Node *const *scalars, int lanes, ElementType type);
void write_block(const Cursor *cursor, const GroupBuffer *buffer, Node *const *values);
/* Gives a result, scalar or tile, the values of the present block. */
void define_block(const Cursor *cursor, const Value *result, Node **values);
/* Evaluates a value into a buffer, over a whole thread loop. */
void fill_buffer(Group *group, const ThreadLoop *thread_loop, const Value *value,
                 GroupBuffer *buffer);
/* A stored tile's element, from the thread's registers if it is there, else from memory. */
Node *read_tile(Group *group, const Tile *tile, const Point *point);

/* Memory (memory.c). */

Node *shared_pointer(Group *group, ElementType type, int64_t offset);
/* Of its first stage. */
Node *buffer_start(Group *group, const GroupBuffer *buffer);
/* With a swizzle, each coordinate must be a node and a constant that have no bit in common. */
Node *element_pointer(Group *group, const Format *format, Node *start, const Point *point);
/* `lanes` neighbours, aligned to their size. */
Node *load_aligned(Group *group, Node *pointer, int lanes, Node *mask);
Node *read_buffer(Group *group, const GroupBuffer *buffer, const Point *point);
void write_buffer(Group *group, const GroupBuffer *buffer, const Point *point, Node *value);
void write_stage(Group *group, const GroupBuffer *buffer, Node *start, const Point *point,
                 Node *value);
Node *load_tensor(Group *group, const Op *load, const Point *point);
void store_tensor(Group *group, const Op *store, const Point *point, Node *value);

/* The value that another lane of the warp has, of any type (reduce.c). */
Node *read_lane(Writer *writer, Node *value, Node *lane);
/* If the plan has one there. */
void put_barrier(Group *group, bool planned);

/* Operations. */

extern const Mapper group_mapper; /* operations.c, as are the next three */
bool multiplies_without_units(const Group *group);
/* What a thread must do before it returns. */
void end_role(Group *group, bool produces);
void lower_group_assert(Group *group, const Op *op, bool produces);
void lower_reduction(Group *group, const Op *op);    /* reduce.c */
void lower_scan(Group *group, const Op *op);         /* in_memory.c */
void scan_in_registers(Group *group, const Op *op);  /* scan.c */
void sort_in_registers(Group *group, const Op *op);  /* sort.c */
void lower_sort(Group *group, const Op *op);         /* in_memory.c */
void lower_put(Group *group, const Op *op);          /* in_memory.c */
void lower_contraction(Group *group, const Op *op);  /* product.c */
void lower_chained_loop(Group *group, const Op *op); /* chain.c */
void lower_control(Group *group, const Op *op);      /* The Mapper's move. */
void move_tiles(Lowering *lowering, const Op *edge, int count, Value *const *to,
                Value *const *from);
/* The variables of the tiles that a loop or a branch gives. */
void declare_results(Group *group, const Op *op);
/* Once, before the group's first program (chain.c). */
void zero_seamless_sums(Group *group);
/* Divides *index, and returns the remainder (bands.c). */
Node *take_digit(Writer *writer, Node **index, Node *radix);
/* An i64 of the entry, as a u32 of the kernel. */
Node *small_number(Group *group, Node *number);
/* The trip that each counter is at, in the program of that number. */
Node **locate_program(Group *group, const Programs *programs, Node *index);
/* For so many groups, and programs whose work depends on that counter (mirror.c). */
Mirror *pair_programs(Lowering *host, const Programs *programs, int counter, Node *groups);
/* From a u32, returns the trip that the counter is at. `line` receives that of the others together.
 */
Node *locate_mirrored(Group *group, Node *index, Node **line);
/* Works out the group's next program, if it has a NextShare (group.c). */
void locate_next_share(Group *group);
/* Computes the region's own scalars that need no tile. */
void foresee_scalars(Group *group, const Region *region);

/* Evaluates an operation that subtracts_rarely. A thread that has only zeros skips it (shift.c). */
Node **subtract_if_needed(const Cursor *cursor, const Op *op);
/* After a loop (reduce.c). */
/* Declares the parts of the reductions that are deferred in a loop. */
void begin_deferred_folds(Group *group, const Op *loop);
void finish_late_sum(Group *group, const LateSum *sum);

/* Guards (guard.c). */

/* Whether some element of the present tile is not as expected. */
Node *guard_fails(Group *group, const Guard *guard);
Lanes read_guard(Group *group, const Guard *guard, const Point *point);

/* The masks of Speculation.scores (score_masks.c), in a body that takes its guards for granted and
 * its tile as full. */
typedef struct {
    Node *length; /* the tile's real one */
    Node *needed; /* an i32: which kinds it needs */
} ScoreMasks;

/* Before the first product starts. */
ScoreMasks find_score_masks(Group *group, const Op *loop, Node *length);
/* Applies them to that product's result, in place. */
void mask_scores(Group *group, const Op *loop, ScoreMasks masks);

/* A product by wgmma (product.c). It goes on while the threads do other work, so from its issue to
 * its wait nothing may touch its variables or release its factors' stages. */
struct ProductRun {
    const Op *mma;
    Node **sums;      /* variables, by register; NULL where there is no column */
    Node **fragments; /* variables, by instruction, if the left factor is in registers */
    Nodes variables;  /* both, and then NULL */
    int strip, steps; /* the registers that an instruction spans, and instructions for each strip */
    int instructions;
    bool overwrites; /* its sums start at zero */
    Node *adds;      /* if not NULL, they do where this i32 is 0 */
};

/* It adds onto the variables in `sums`, or onto new ones if that is NULL. */
ProductRun declare_run(Group *group, const Op *mma, Node *const *sums);
/* Sets the sums to `start`, by register, and computes the fragments. */
void load_run(Group *group, const ProductRun *run, Node *const *start);
/* On the stages that the factors' rings have in use. */
void issue_run(Group *group, const ProductRun *run);
/* Runs end in order. So many `later` ones have been issued since, and may go on. */
void await_run(Group *group, const ProductRun *run, int later);
/* By register. */
Node **run_results(Group *group, const ProductRun *run);

/* A loop's deferred product (overlap.c). */

struct Deferral {
    const Deferred *plan;
    ProductRun run;
    Node **scales; /* variables, by register */
    /* With speculation, variables: whether the scales may not be 1, and the next fragments. */
    Node *rescales, **fragments;
    bool speculates;           /* in the body being written */
    const Speculation *trying; /* the one whose try is being written, or NULL */
    Node *length;              /* of the present tile, even where that is taken as full */
    Node *pending; /* whether an earlier iteration has left its product to the present one */
};

/* Round a loop that has at least one iteration. */
void begin_deferral(Group *group, const GroupStep *loop);
void end_deferral(Group *group);
/* Returns false unless the operation is the deferred product or its leader. */
bool lower_overlapped(Group *group, const Op *op);
/* In place of lower_region and of `carry`, which passes the body's values to the next iteration. */
void lower_speculating_body(Group *group, const Op *loop, void (*carry)(const void *),
                            const void *data);

/* Products that have a GroupStep.awaited_at (in_flight.c): issues one, and waits for those that
 * must end before `op`. */
void start_flight(Group *group, const Op *mma);
void end_flights(Group *group, const Op *op);

/* A loop that looks ahead (look_ahead.c): before it, while an iteration's last part runs, and after
 * it. */
void begin_looking_ahead(Group *group, const Op *loop);
/* Adds the variables that it sets to `awaited`. A wait that names them keeps their work before it.
 */
void look_ahead(Group *group, const Op *loop, Nodes *awaited);
void end_looking_ahead(Group *group);
/* Of a factor's first element for the thread's warpgroup, in that stage (product.c). */
Node *describe_factor(Group *group, const Op *mma, int side, Node *stage);

/* Scales (scales.c). */

/* A load that a loop makes an iteration ahead, into these variables, by register. */
typedef struct {
    const Op *load;
    Node **variables;
    int repeats; /* see repeated_registers */
} Scale;
typedef struct Scales {
    Scale *items;
    int count, capacity;
} Scales;

/* As evaluate_block, with one load for all registers that repeat an element. */
Node **load_repeats(const Cursor *cursor, const Value *value);
Scales declare_scales(Group *group, const Op *loop);
/* Those of the iteration that has been entered. */
void load_scales(Group *group, const Scales *scales);
/* If any are due. Best while a product is in flight, which hides the work on their addresses. */
void load_next_scales(Group *group);
/* Gives their tiles what was loaded last. */
void take_scales(Group *group, const Scales *scales);

/* Staged scales (staged_scales.c). Every producer copies its share of a factor's. */
void copy_scales(Group *group, const Factor *host, Node *slot);
/* Gives the tiles of a product's scales their registers: those that need few, which is best done
 * while it is in flight; or those that need `many`, which are best read just where they are used.
 */
void read_scales(Group *group, const Op *mma, bool many);

/* Private copies (private_atomics.c): before the group's first program, and after its last. */
Node *uses_private_copies(Lowering *host, const PrivateCopies *private_copies);
void open_private_copies(Lowering *kernel, const PrivateCopies *private_copies);
void close_private_copies(Lowering *kernel, const PrivateCopies *private_copies);
/* Carries out an atomic on a tensor that has one, at a point. */
void write_to_private_copy(Lowering *kernel, const PrivateCopy *copy, const Op *atomic,
                           const Point *point);

/* Feeding contractions (feed.c, and bulk.c for the copy engine). */

Node *stage_pointer(Group *group, const GroupBuffer *buffer, Node *slot);
/* Opens a block for one thread of the warp that starts at `first`, an i32; always the same one. The
 * whole warp must come here. The assembler puts a loop round each bulk copy of any other thread. */
void begin_elected(Group *group, Node *first);
/* Before and after the factor's place. */
void await_factors(Group *group, const Op *place);
void fill_factor(Group *group, const Factor *factor);
void await_empty_stage(Group *group, const Factor *factor);
void await_stage(Group *group, const Factor *factor);
/* The same for a tile that has no padding to clear. */
void await_full_tile(Group *group, const Factor *factor);
void release_factor(Group *group, const Factor *factor);
/* At the end of a program's or a loop's body. */
void release_addends(Group *group, const Region *region);
/* In a chained loop the ring moves on first, and the stage before the present one is released. */
void advance_ring(Group *group, const Factor *factor);
/* The slot after the ring's present one. `full` receives an i32: whether that is full already. */
Node *peek_at_ring(Group *group, const Factor *factor, Node **full);
void release_stage(Group *group, const Factor *factor, Node *slot);
void start_copies(Group *group, const Factor *factor, Node *slot);
/* The same for a producer, which also waits until the stage is empty. */
void gather_stage(Group *group, const Factor *factor, Node *slot);
/* Computes the addresses of the copies and drops them, so that what a loop does not change is made
 * before it, and found there when they are made under a condition. */
void hoist_copies(Group *group, const Factor *factor);
/* Writes a store's tile to its buffer, and from there to its tensor. */
void stage_store(Group *group, const Op *store);
void store_rows(Group *group, const Op *store);

void initialise_mbarriers(Group *group);
/* Once in each role. */
void start_rings(Group *group);
/* What is done at each stage of a region, by threads that do not compute it. */
typedef enum {
    STAGES_PRODUCE,
    STAGES_DISCARD, /* for a cluster's sake, where the group has no program */
    STAGES_SKIP,    /* they are the other team's */
} StageAction;
void visit_stages(Group *group, const Region *region, StageAction action);
/* The same for a chained loop that has another nested in it (chain.c). */
void visit_nest(Group *group, const Op *op, StageAction action);
/* The producer's last act: other groups of its cluster may still be releasing stages. */
void await_cluster(Group *group);

/* A box of an access, whose first element is at `origin` in the tile; at the start, if that is
 * NULL.
 */
typedef struct {
    const Op *access;
    const Box *box;
    const Format *format;
    int map;
    Node *const *origin;
} BoxCopy;
int add_tensor_map(Group *group, const Op *access, const Box *box, const Format *format);
/* Whether the engine would store more than the tile, or refuse. */
Node *is_unfit_for_engine(Group *group, const BoxCopy *copy);
/* The i32 coordinate of its first element on axis `i` of the box. */
Node *box_coordinate(Group *group, const BoxCopy *copy, int i);
/* The groups that read what one loads; and as an i32, the bit set of their ranks. */
int count_readers(const Group *group, const Factor *factor);
Node *reader_ranks(Group *group, const Factor *factor);
/* The rank of the first group of this one's patch. */
Node *patch_start(Group *group);
/* If the tile is short, loads only that much (trimming.c); and leaves the `else` of that open. */
void load_if_short(Group *group, const Factor *factor, Node *stage, Node *full);
/* `coordinates` may be NULL. */
void store_box(Group *group, const BoxCopy *copy, Node *start, Node *const *coordinates);
void lower_bulk_store(Group *group, const Op *store);
void wait_for_peer(Group *group);
void release_peer(Group *group);
/* Warpgroup 1 opens by releasing its peer, and warpgroup 0 closes by waiting. */
void bracket_ping_pong(Group *group, int warpgroup);

/* Teams: one waits for its turn at the matrix units, and passes it on. */
void await_turn(Group *group);
void pass_turn(Group *group);

/* Splitting the depth over a cluster (depth_split.c). */

/* The group's first iteration of a loop; also lowers *trips to the end of its share. */
Node *first_trip(Group *group, const Op *loop, Node **trips);
void expect_parts(Group *group);
/* After a loop. Both do nothing unless it is the one that is split. */
void combine_parts(Group *group, const Op *loop);
/* Whether the warpgroup holds the whole sums of that column; NULL if all do. */
Node *owns_column(Group *group, int64_t column);

/* Stores in pieces (pieces.c). */

void start_pieces(Group *group);
void store_in_pieces(Group *group, const Op *store);
/* Of those that the last program has left in registers: the next one, or all. */
void send_held_pieces(Group *group, bool all);
/* Until all but a warpgroup's last few have read their boxes. */
void await_bulk_stores(Group *group, int unfinished);

#endif
