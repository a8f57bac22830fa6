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
} PackedProgram;

/* Programs (program.c). */

/* Writes out its loops, or returns false. */
bool find_packed_program(const Plan *plan, const Op *op, PackedProgram *program);

/* Plans (pipelines.c, report.c). */

/* A way to tile the programs, and how many of them it wants for each multiprocessor. */
typedef struct {
    int rows, columns, thread_columns, warps;
    double programs;
} Tiling;

enum { FEW_ROWS = 16 };

int power_of_two_from(int64_t least);
int most_warp_rows(const PackedProgram *program);
/* Narrow items that lie side by side are read a word at a time, for several columns. */
bool wants_adjacent_columns(const PackedProgram *program);
/* With the tile sizes that the plan has. NULL if it does not fit. */
const PackedPlan *plan_pipelines(const Plan *plan, const PackedProgram *program, Tiling tiling);
void report_packed(const Plan *plan, LoopPlan *loop, const char *description);

/* Loads (streams.c). */

Term *load_term(Decoding *decoding, const Op *load, Term **indexes);
/* A quotient or a remainder of an index, without the constant that it does not depend on; or NULL.
 */
Term *divided_index(PackedLoop *loop, Opcode code, Term *index, int64_t divisor);
int source_number(PackedLoop *loop, BitSource source);
/* Once the round is written out. */
void close_streams(PackedLoop *loop);

/* Contractions (dots.c). */

Term *dot_terms(Decoding *decoding, const Op *mma, Term *start, Term **rows, Term **weights,
                int count);
/* A sum of products of floats, or NULL. */
Term *sum_as_dot(Decoding *decoding, ElementType type, Term **terms, int count);
Term *within_tile(Decoding *decoding, Axis axis, int64_t coordinate, ElementType type, Term *term,
                  Term *otherwise);

/* Quads (quads.c). */

/* One term of a contraction. */
typedef struct {
    Term *row, *weight;
    Term *live; /* whether a short tile has it; NULL if it is always there */
    int64_t position;
} Product;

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

/* Whether every value of an f32 term is one of that type. */
bool fits_float(const Term *term, ElementType type);
/* How many bf16 add up to an f32 term, and those, the largest first. */
int count_parts(const Term *term);
Term *float_part(Graph *graph, Term *term, ElementType type, int part, int parts);
/* A conversion or a bitcast of a lookup, as a lookup in another table. */
Term *changed_lookup(Graph *graph, const Op *op, const Term *lookup);

#endif
