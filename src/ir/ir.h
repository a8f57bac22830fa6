/* The tile IR: SSA with structured regions, for one Instance of one kernel.
 *
 * A value is visible after its operation, in that region and those inside it. Outside parallel
 * loops all values are scalars and no tensor is read or written. A type mentions a span only
 * inside that span's loop. ops.def defines the operations. */
#ifndef TILEC_IR_IR_H
#define TILEC_IR_IR_H

#include "base/list.h"
#include "types/facts.h"

enum { MAX_RANK = 12, MAX_TILE_ELEMENTS = 1 << 24, PRECISE_TILE_SIZE = 64 };

typedef enum {
#define OP(name, text, operands, traits) OP_##name,
#include "ir/ops.def"
#undef OP
    OPCODE_COUNT
} Opcode;

/* The combiners of the two atomics that replace an element, where the others compute with it. */
#define ATOMIC_EXCHANGE OP_STORE
#define ATOMIC_COMPARE_EXCHANGE OP_EQUAL

enum { VARIADIC = -1 };

typedef enum {
    ELEMENTWISE = 1 << 0,
    COMMUTES = 1 << 1,
    COMPARES = 1 << 2,
    PRELUDE = 1 << 3,
    PRELUDE_FOR_FLOATS = 1 << 4,
    READS_MEMORY = 1 << 5,
    WRITES_MEMORY = 1 << 6,
    HAS_EFFECT = 1 << 7,
    /* The element types that an elementwise operation takes. */
    ON_BOOLS = 1 << 8,
    ON_INTEGERS = 1 << 9,
    ON_FLOATS = 1 << 10, /* f32 and f64 */
    ON_NARROW_FLOATS = 1 << 11,
    ON_NUMBERS = ON_INTEGERS | ON_FLOATS,
    ON_ANY = ON_BOOLS | ON_NUMBERS | ON_NARROW_FLOATS,
} Trait;

/* The members of Op that mean something for one opcode. */
typedef enum {
    ATTRIBUTE_BITS = 1 << 0,
    ATTRIBUTE_DATA = 1 << 1,
    ATTRIBUTE_INDEX = 1 << 2,
    ATTRIBUTE_AXES = 1 << 3,
    ATTRIBUTE_REDUCED = 1 << 4,
    ATTRIBUTE_COMBINER = 1 << 5,
    ATTRIBUTE_TENSOR = 1 << 6,
    ATTRIBUTE_SPAN = 1 << 7,
    ATTRIBUTE_COUNTERS = 1 << 8,
    ATTRIBUTE_BINDING = 1 << 9,
    ATTRIBUTE_TEXT = 1 << 10,
} Attribute;

typedef struct Op Op;
typedef struct Region Region;

/* The axis of one `tiles` loop. Its length is at least 1 and at most its size. */
typedef struct {
    int id;
    const char *name; /* the loop variable */
    int64_t size;     /* 0 if omitted: the plan picks one */
    Op *loop;         /* a parallel or a for */
    int counter;      /* which of that loop's counters, and so of its region's arguments */
} Span;

typedef struct {
    Span *span;     /* NULL if the length is known */
    int64_t length; /* 0 with a span */
} Axis;

/* A span may stand on several axes of one shape, as in m[:, None] < m. */
typedef struct {
    int rank;
    Axis axes[MAX_RANK];
} Shape;

typedef struct {
    int id; /* below Function.value_count, for side tables */
    ElementType type;
    Shape shape;
    Op *op;           /* NULL for a region's argument */
    Region *region;   /* for a region's argument only */
    int index;        /* among the results or the arguments */
    const char *name; /* the first variable it was assigned to, or NULL */
} Value;
typedef LIST(Value *) Values;

/* A scratch tensor is dense and row-major, and overlaps nothing that its parallel loop writes. */
typedef struct Tensor {
    int id; /* indexes Function.tensors */
    const char *name;
    ElementType type;
    int rank;
    int parameter;      /* indexes Signature.parameters; -1 for a scratch tensor */
    Op *scratch;        /* the operation that makes a scratch tensor */
    bool written_first; /* a rewrite made it, and vouches that it needs no zeros */
    /* A reshaped scratch tensor has the memory of this one, which has as many elements and shares
     * no other's. No parallel loop writes one of the two and accesses the other. */
    const struct Tensor *shares;
} Tensor;

static inline const Tensor *memory_owner(const Tensor *tensor) {
    return tensor->shares ? tensor->shares : tensor;
}

/* Counts from start towards stop: by step, or with a span by the tile's size, and the region's
 * argument is then the tile's first index. */
typedef struct {
    int64_t step; /* not 0; 1 with a span */
    Span *span;
    const char *name;
} Counter;

typedef enum { BIND_NONE, BIND_THREAD, BIND_GROUP } Binding;

struct Op {
    int id; /* below Function.op_count */
    Opcode code;
    Position position;
    Values operands, results;
    Region *regions[2];
    Region *parent;
    Op *previous, *next;

    /* Attributes; ops.def names those that each operation has. */
    Bits bits;
    const Bits *data;
    int index;
    int axes[MAX_RANK];
    uint32_t reduced;
    Opcode combiner;
    Tensor *tensor;
    Span *span;
    LIST(Counter) counters;
    Binding binding;
    const char *text;
    /* From the schedule to the planner: a running maximum that need not take in every term, or the
     * reduction that gives it those (schedule/lagging_maxima.c). */
    bool may_lag;
    /* Likewise for a reduction or an mma: its terms may arrive in a later iteration of the loops
     * round it (schedule/deferred_folds.c). */
    bool may_defer;
    /* Likewise for an mma: no axes, or two of its result that are the program's spans. Nothing
     * needs the elements at which the later counter has the greater index. */
    uint32_t triangle;
};

struct Region {
    Op *owner; /* NULL for a function's body */
    Values arguments;
    Op *first, *last; /* the last is a yield */
};

typedef struct Function {
    const Signature *signature; /* NULL for a routine of the prelude */
    Instance instance;
    const Source *source;
    Region *body;
    LIST(Tensor *) tensors; /* the tensor parameters in order, then scratch tensors */
    int value_count, op_count, span_count;
    bool prepared, precise; /* whether prep has run, and for which math */
    bool scheduled;
    /* The variables of the source's `for` loops, also of those that have left no trace. */
    LIST(const char *) loop_names;
    /* Prep may add a faster form, for launches in which no output overlaps another tensor. The
     * schedule takes one of the two. */
    const struct Function *apart;
} Function;

const char *opcode_text(Opcode code);
int opcode_operands(Opcode code);
bool opcode_has(Opcode code, Trait traits); /* any of them */
bool opcode_uses(Opcode code, Attribute attributes);
int opcode_regions(Opcode code);
Opcode extent_opcode(ExtentKind kind); /* of an extent that has two operands */

static inline Value *operand(const Op *op, int index) {
    return op->operands.items[index];
}

static inline Value *result_of(const Op *op) {
    return op->results.items[0];
}

static inline bool is_scalar(const Value *value) {
    return value->shape.rank == 0;
}

static inline bool defined_by(const Value *value, Opcode code) {
    return value->op && value->op->code == code;
}

static inline Region *home_region(const Value *value) {
    return value->op ? value->op->parent : value->region;
}

/* Loops that the schedule adds are named in brackets, and no option sizes them. */
static inline bool is_users_span(const Span *span) {
    return span->name[0] != '(';
}

static inline bool same_axis(Axis a, Axis b) {
    return a.span == b.span && a.length == b.length;
}

/* Where the indexes start among the operands of a load, store, atomic, take or put. The value of
 * a store, atomic or put has the accessed shape: it is a scalar only if all indexes are. */
static inline int first_index(const Op *op) {
    bool compares = op->code == OP_ATOMIC && op->combiner == ATOMIC_COMPARE_EXCHANGE;
    return op->code == OP_LOAD ? 0 : op->code == OP_PUT || compares ? 2 : 1;
}

static inline Value *index_operand(const Op *access, int axis) {
    return operand(access, first_index(access) + axis);
}

/* A load, a store or an atomic. */
static inline bool is_access(const Op *op) {
    return opcode_has(op->code, READS_MEMORY | WRITES_MEMORY);
}

static inline bool is_sequential_loop(const Op *op) {
    return op && (op->code == OP_FOR || op->code == OP_WHILE);
}

static inline bool is_sort(const Op *op) {
    return op->code == OP_SORT || op->code == OP_ARG_SORT;
}

/* Where the carried values start among a loop's operands, and among its region's arguments. */
static inline int first_carried_operand(const Op *loop) {
    return loop->code == OP_FOR ? 2 : 0;
}

static inline int first_carried_argument(const Op *loop) {
    return loop->code == OP_FOR ? 1 : 0;
}

static inline bool is_bitwise(Opcode code) {
    return code == OP_AND || code == OP_OR || code == OP_XOR;
}

static inline bool replaces_element(const Op *atomic) {
    return atomic->combiner == ATOMIC_EXCHANGE || atomic->combiner == ATOMIC_COMPARE_EXCHANGE;
}

bool same_shape(const Shape *a, const Shape *b);
/* The product of the known lengths, which saturates. */
int64_t known_elements(const Shape *shape);
/* The shape that a load, store, atomic, take or put goes over. */
const Shape *accessed_shape(const Op *op);
/* Whether `inner` is `outer` or lies inside it. */
bool region_within(const Region *inner, const Region *outer);
/* The parallel loop around an operation, or NULL. */
Op *enclosing_program(const Op *op);
/* The axes that the span stands on, as a bit set. */
uint32_t span_axes(const Shape *shape, const Span *span);
bool has_tile(const Values *values);
/* Whether any of its first so many operands is set in an array by Value.id. */
bool any_marked(const bool *marks, const Op *op, int operands);
/* Whether two accesses have one tensor, and the very same values as indexes. */
bool same_place(const Op *a, const Op *b);
/* The operation after `op` in a walk of `root` that enters regions, or NULL at the end. */
Op *walk_next(const Region *root, const Op *op);
/* NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is the name of a variable. */
#define EACH_OP(op, root) for (const Op *op = (root)->first; op; op = walk_next(root, op))
/* The one operation that a scan's region applies to its two arguments, or NULL. */
const Op *scan_combiner(const Op *scan);
/* Whether the value is a constant, or a view or reshape of one; if so, gives its bits. */
bool is_constant(const Value *value, Bits *bits);

#endif
