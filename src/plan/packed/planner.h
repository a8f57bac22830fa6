/* What the files of the packed mapping's planner share. */
#ifndef TILEC_PLAN_PACKED_PLANNER_H
#define TILEC_PLAN_PACKED_PLANNER_H

#include "base/integer.h"
#include "plan/access.h"
#include "plan/packed/packed.h"

typedef struct {
    const Op *op;
    LIST(const PackedLoop *) loops;
    const Span *column_span;
    Axis row_axis;
    bool by_lanes;
    int quad_rounds;
    const char *obstacle; /* what keeps it off this mapping, if its form does */
} PackedProgram;

typedef struct {
    const Plan *plan;
    PackedProgram *program;
    /* By Value.id, for what lies outside the loops. */
    bool *follows_results, *follows_columns;
} Survey;

/* Returns false. */
static inline bool note_obstacle(const Survey *survey, const char *obstacle) {
    survey->program->obstacle = obstacle;
    return false;
}

/* Programs (suitability.c, program.c, rounds.c). */

/* Writes out its loops, or returns false. */
bool find_packed_program(const Plan *plan, const Op *op, PackedProgram *program);
/* The same, for a program that has its column span. */
bool try_columns(const Plan *plan, PackedProgram *program);
int64_t most_rows(const Plan *plan, const PackedProgram *program);
/* `decoding` has the loop and its axes. NULL if there is an obstacle. */
const PackedLoop *plan_round(const Survey *survey, Decoding decoding);

/* Plans (pipelines.c, report.c). */

/* A way to tile the programs, and how many of them it wants for each multiprocessor. */
typedef struct {
    int rows, columns, thread_columns, warps;
    double programs;
    bool by_warpgroups;
} Tiling;

enum { FEW_ROWS = 16 };

/* For whose sums a warp has the registers. */
int most_warp_rows(const PackedProgram *program, bool by_warpgroups);
/* The one that brings most bytes, or NULL. */
const Stream *widest_stream(const PackedLoop *loop);
/* Narrow items that lie side by side are read a word at a time, for several columns. */
bool wants_adjacent_columns(const PackedProgram *program);
/* Of one column, in one round. */
int64_t column_bits(const Stream *stream);
/* With the tile sizes that the plan has. NULL if it does not fit. */
const PackedPlan *plan_pipelines(const Plan *plan, const PackedProgram *program, Tiling tiling);
void report_packed(const Plan *plan, LoopPlan *loop, const char *description);

/* Loads (streams.c). */

enum { MOST_STREAMS = 8 };

Term *load_term(Decoding *decoding, const Op *load, Term **indexes);
int source_number(PackedLoop *loop, BitSource source);
/* Once the round is written out. */
void close_streams(PackedLoop *loop);

/* An elementwise operation in a form that decodes faster, or NULL (simplify.c). */
Term *simpler_term(Decoding *decoding, const Op *op, Term **operands);

/* Contractions (dots.c). */

typedef struct {
    Term *row, *weight;
    Term *live; /* whether a short tile has it; NULL if it is always there */
    int64_t position;
} Product;

/* start + the products, or NULL unless matrix instructions can take them. */
Term *add_as_dots(PackedLoop *loop, ElementType type, Term *start, Product *products, int count);
Term *dot_terms(Decoding *decoding, const Op *mma, Term *start, Term **rows, Term **weights,
                int count);

/* Short tiles (short_tiles.c). */

/* Whether the present tile has that coordinate; NULL if it always has. */
Term *live_term(Decoding *decoding, Axis axis, int64_t coordinate);
Term *either_live(Graph *graph, Term *a, Term *b);
Term *if_live(Graph *graph, Term *live, ElementType type, Term *term, Term *otherwise);
Term *within_tile(Decoding *decoding, Axis axis, int64_t coordinate, ElementType type, Term *term,
                  Term *otherwise);
Term *taken_within(Decoding *decoding, const Place *to, const Place *from, Term *term);

/* Contractions that the kernel spells as sums (sums.c). */

/* A sum of products of floats, or NULL. */
Term *sum_as_dot(Decoding *decoding, ElementType type, Term **terms, int count);
/* For the results that have no dots, since the round adds their products a few at a time. */
void gather_products(PackedLoop *loop);

/* Quads (quads.c). */

/* Deals products out to the threads of a quad, so that those of one word come out of memory
 * together. Each gets `*each` of them, one thread's after another's, and a multiple of two words.
 */
Product *deal_products(PackedLoop *loop, const Product *products, int count, int in_word,
                       Term *zero, int *each);
/* One term that each thread of a quad computes to its own of these four. */
Term *merge_lanes(PackedLoop *loop, Term *const *terms);
Term *by_lane_term(Graph *graph, Term *const *terms);

/* Narrow floats (narrow.c). */

enum { MOST_PARTS = 3 };

/* Whether no value of a float term is infinite or NaN. */
bool is_finite(const Term *term);
/* How many bf16 add up to an f32 term, and those, the largest first. */
int count_parts(const Term *term);
Term *float_part(Graph *graph, Term *term, ElementType type, int part, int parts);

/* Tables (tables.c). */

/* A conversion or a bitcast of a lookup, as a lookup in another table. */
Term *changed_lookup(Graph *graph, const Op *op, const Term *lookup);

#endif
