/* What the generator's files share. C leaves the order of a call's arguments open, so no two
 * arguments of one call may both make choices: a seed must mean one case under every compiler. */
#ifndef TILEC_DIFFERENTIAL_GENERATOR_H
#define TILEC_DIFFERENTIAL_GENERATOR_H

#include "base/text.h"
#include "choices.h"
#include "types/element.h"

enum { MOST_AXES = 6, MOST_INDEXES = 8, MOST_TILE_ELEMENTS = 1 << 14 };
enum { DIMENSION_COUNT = 4, PINNED_DIMENSION = 3, KNOWN_AXES = 3, USUAL_TYPES = 2 };

/* An integer as the kernel writes it, and its value or, for a loop's bound, about its greatest. */
typedef struct {
    const char *text;
    int value;
} Size;

typedef struct {
    const char *span; /* the loop variable, or NULL if the length is known */
    int length;       /* known, or the greatest */
    Size extent;      /* of a tensor's axis that it runs over; the length, if that is known */
    bool unsized;     /* the compiler picks the size, so nothing may depend on it */
} Axis;

typedef struct {
    int rank;
    Axis axes[MOST_AXES];
} Shape;

/* An expression to make: of exactly this type and shape. */
typedef struct {
    ElementType type;
    Shape shape;
    int depth;
    bool rough; /* it may depend on how `default` math rounds */
} Want;

typedef struct {
    const char *name;
    uint64_t identity;
    Want kind;
    bool read;
} Variable;

/* A loop variable: a span if the axis has one, else an integer below the axis's extent. */
typedef struct {
    const char *name;
    uint64_t identity;
    Axis axis;
    bool key; /* every store must keep its values apart */
} Counter;

typedef enum { FILL_SMALL, FILL_INDEX, FILL_SPECIAL, FILL_REAL, FILL_WILD, FILL_EXTREME } Fill;

typedef struct {
    const char *name;
    uint64_t identity;
    ElementType type;
    Fill fill;
    int rank;
    Size extents[MOST_INDEXES];
    bool rough, output, scratch;
    bool readable;      /* by any program, at any index */
    const char *alias;  /* another parameter over the same memory, or NULL */
    int alias_reverses; /* the axis that runs backward in it, or -1 */
} Tensor;

/* An index list in the making. */
typedef struct {
    int count;
    const char *texts[MOST_INDEXES];
    Size extents[MOST_INDEXES];
} Indexes;

/* One index of a place, with the axes that it gives. If it is open, any index will do. */
typedef struct {
    const char *text;
    Shape shape;
    bool is_tile, open;
} Slot;

/* The part of an output that belongs to one program. */
typedef struct {
    Tensor *tensor;
    Slot slots[MOST_INDEXES];
} Place;

typedef struct {
    Context *context;
    Choices *choices;
    const char *target;
    bool precise;
    bool ordinary; /* a short kernel with few odd indexes and strides, as fast paths want */
    bool large;    /* and with sizes at which plans use big tiles and several threads */
    bool scalar;   /* programs and loops over single elements, for prep to widen */
    double tolerance;
    ElementType types[USUAL_TYPES];
    bool type_variable; /* types[0] is written T */
    Size dimensions[DIMENSION_COUNT];
    Axis known[KNOWN_AXES];

    Text helpers, parameters, body, header;
    int names, indent;
    LIST(Tensor *) tensors;
    LIST(const char *) unsized_spans;

    /* What is in scope. Variables and places before the firsts may not be written. */
    LIST(Variable) variables;
    LIST(Counter) counters;
    LIST(Place) places;
    int first_mutable, first_place;
    bool in_program, may_break;
    int nesting;
    int64_t iterations; /* about how often the present statement runs */
} Generator;

#define TEXT(...) format_string(g->context, __VA_ARGS__)
#define LINE(...) add_line(g, TEXT(__VA_ARGS__))
#define DRAW(count) draw(g->choices, count)
#define CHANCE(percent) chance(g->choices, percent)
#define ODDLY(percent) chance(g->choices, g->ordinary ? (percent) / 6 : (percent))
#define ONE_OF(...) ((const char *[]){__VA_ARGS__}[DRAW(COUNT_OF(((const char *[]){__VA_ARGS__})))])
#define NUMBER_OF(...) ((int[]){__VA_ARGS__}[DRAW(COUNT_OF(((int[]){__VA_ARGS__})))])

/* Of the candidates offered, keeps one that does not change when others are taken away. */
typedef struct {
    uint64_t salt, best;
    int chosen; /* -1 if none was offered */
} Lottery;

/* shapes.c */
Lottery start_lottery(Generator *g);
void offer(Lottery *lottery, int candidate, uint64_t identity);
const char *new_name(Generator *g, const char *prefix);
const char *type_text(const Generator *g, ElementType type);
ElementType any_type(Generator *g);
ElementType number_type(Generator *g);
Size literal_size(Generator *g, int value);
Axis known_axis(Generator *g, int length);
bool same_axis(Axis a, Axis b);
int find_axis(const Shape *shape, Axis axis);
bool has_room(const Shape *shape, Axis axis);
Shape with_axis(Shape shape, int at, Axis axis);
Shape without_axis(Shape shape, int at);
/* One that `shape` has room for, and whose length a result may depend on. */
Axis sized_axis(Generator *g, const Shape *shape);
Shape any_shape(Generator *g);
const char *join(Generator *g, const char *const *items, int count);
const char *shape_text(Generator *g, const Shape *shape);
const char *axis_text(Generator *g, const Shape *shape, int axis);
/* Transposes and adds axes until it broadcasts to `to`; NULL if it has an axis that `to` lacks. */
const char *align(Generator *g, const char *text, const Shape *from, const Shape *to);
const char *align_and_broadcast(Generator *g, const char *text, const Shape *from, const Shape *to);

/* indexes.c */
const char *small_integer(Generator *g);
const char *ramp(Generator *g, Axis axis);
const char *index_tile(Generator *g, const Shape *shape);
void insert_index(Indexes *indexes, int at, const char *text, Size extent);
/* A span or a slice that gives `axis`, and names no element twice. */
const char *axis_index(Generator *g, Axis axis, Size *extent, bool whole_allowed);
Indexes any_indexes(Generator *g, const Shape *shape);
const char *load(Generator *g, Want want);

/* tensors.c */
Tensor *new_tensor(Generator *g, const char *prefix, ElementType type, const Indexes *indexes);
const char *scalar_parameter(Generator *g, ElementType type);
void declare_tensor(Generator *g, const Tensor *tensor, Text *scratches);

/* expressions.c and tile_operations.c */
const char *expression(Generator *g, Want want);
Want operand_of(Want want, ElementType type, Shape shape);
Want exact(Want want);
const char *cast(Generator *g, const char *text, ElementType from, ElementType to);
const char *broadcastable(Generator *g, Want want);
void operand_pair(Generator *g, Want left, Want right, const char *texts[2]);
const char *reshaping(Generator *g, Want want);
const char *tile_indexing(Generator *g, Want want);
const char *reduction(Generator *g, Want want);
const char *along_axis(Generator *g, Want want);
const char *contraction(Generator *g, Want want);
/* A sum of products over `axis`, added to `onto` if that is not NULL. */
const char *contract_over(Generator *g, Want want, Axis axis, const char *onto);

/* stores.c */
void store_variable(Generator *g, Variable variable);
void new_store(Generator *g);
void revisit_place(Generator *g);
void sum_in_memory(Generator *g);
void store_on_both_sides(Generator *g);
void shuffle_in_place(Generator *g);
void shared_atomic(Generator *g);

/* formats.c */
Tensor *named_tensor(Generator *g, const char *name, ElementType type, int rank,
                     const Size *extents);
void format_kernel_body(Generator *g);

/* products.c and whole_products.c */
void product_kernel_body(Generator *g);
void whole_product_kernel_body(Generator *g);

/* statements.c */
void add_line(Generator *g, const char *text);
Want any_want(Generator *g, Shape shape);
const char *define(Generator *g, Want kind, const char *text);
const char *condition(Generator *g);
void kernel_body(Generator *g);

#endif
