/* The loop IR: structured control flow over machine operations on scalars and short vectors.
 * Nodes are SSA values, visible in their block and those inside it; what changes lives in
 * variables. It is what the emitters print, one node for one instruction or statement. */
#ifndef TILEC_LOOP_LOOP_H
#define TILEC_LOOP_LOOP_H

#include "base/list.h"
#include "types/element.h"

enum { MAX_LANES = 64 };

typedef enum {
    SPACE_NONE,     /* not a pointer */
    SPACE_GLOBAL,   /* tensors and workspace; all of a host's memory */
    SPACE_SHARED,   /* a GPU group's */
    SPACE_PRIVATE,  /* a thread's own arrays */
    SPACE_CONSTANT, /* tables */
} Space;

/* A scalar, a vector, or a pointer to `element`s. Memory never holds bool: it holds u8. */
typedef struct {
    ElementType element;
    int lanes;
    Space space;
} Kind;

typedef enum {
#define CODE(name, text, pure) LOOP_##name,
#include "loop/codes.def"
#undef CODE
} Code;

typedef struct Node Node;
typedef LIST(Node *) Nodes;

typedef struct Block {
    struct Block *parent;
    Node *owner; /* NULL for a routine's body */
    Nodes nodes;
    int depth;
    bool open; /* still being built */
} Block;

struct Node {
    int id; /* below Routine.node_count */
    Code code;
    Kind kind; /* lanes is 0 if it has no value */
    int operand_count;
    Node **operands;
    Block *block; /* NULL for a constant or a parameter, which are in no list */
    Block *bodies[2];

    /* Attributes; codes.def names those that each code has. */
    Bits bits;
    int64_t count;
    const Bits *data;
    const char *name; /* a hint, from the user's file: emitters must make it inert */
    struct Routine *routine;
};

typedef enum {
    ROUTINE_EXPORTED, /* a host function with a C symbol */
    ROUTINE_INTERNAL, /* a host function that only this unit names */
    ROUTINE_KERNEL,   /* a GPU kernel */
} Linkage;

typedef struct {
    const char *name;
    int64_t bytes;
} Slot;

enum { MAX_MAP_RANK = 5 };

/* A tensor as the bulk copy engine sees it, encoded at each launch. Axis 0 is the innermost, and
 * has stride 1. The nodes are the kernel's parameters or constants; strides count elements. */
typedef struct {
    ElementType element;
    int rank;
    Node *address, *extents[MAX_MAP_RANK], *strides[MAX_MAP_RANK];
    int box[MAX_MAP_RANK];   /* the extents of one copy */
    Node *rows;              /* if not NULL, a parameter that stands for box[1] */
    int swizzle_bytes;       /* 0, 32, 64 or 128 */
    int steps[MAX_MAP_RANK]; /* between the elements that a copy takes; its box spans the gaps too
                              */
    bool rounds;             /* f32 to TF32 */
} TensorMap;

typedef struct Routine {
    const char *name;
    Linkage linkage;
    Kind result;
    Nodes parameters;
    Block *body;
    int node_count;
    /* The layout of a worker's workspace: LOOP_SLOT takes addresses in it. */
    LIST(Slot) slots;
    int loop_number; /* which parallel loop they belong to */
    /* For a kernel: the threads of a group, the bytes behind LOOP_SHARED, and if not 0 how many
     * groups should fit on a multiprocessor. */
    int threads;
    int64_t shared_bytes;
    int resident_groups;
    int cluster_groups;  /* if above 1, so many groups in a row make a cluster */
    bool awaits_earlier; /* it has a LOOP_AWAIT_EARLIER; otherwise it waits at its start */
    /* It keeps the address of shared memory in a register. The assembler would otherwise read a
     * slow special register for it in every iteration. */
    bool pins_shared;
    LIST(TensorMap) tensor_maps;
} Routine;

/* Services.launch numbers the kernels in this order. */
typedef struct {
    LIST(Routine *) hosts, kernels;
    bool uses_amx;
} Unit;

static inline Kind scalar_kind(ElementType element) {
    return (Kind){element, 1, SPACE_NONE};
}

static inline Kind vector_kind(ElementType element, int lanes) {
    return (Kind){element, lanes, SPACE_NONE};
}

static inline Kind pointer_kind(ElementType element, Space space) {
    return (Kind){element, 1, space};
}

#define NO_KIND ((Kind){TYPE_BOOL, 0, SPACE_NONE})

const char *code_text(Code code);
bool code_is_pure(Code code);
/* Drops what nothing uses. */
void remove_dead_nodes(Context *context, Routine *routine);
const char *unit_to_text(Context *context, const Unit *unit);

#endif
