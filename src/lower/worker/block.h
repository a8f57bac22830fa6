/* What the files that lower an mma share. An mma is plain loops (contract.c) round one
 * micro-kernel: a block of accumulators in registers that shares a loop over K. The Contraction
 * says how large the block is, and which way its vectors run. */
#ifndef TILEC_LOWER_WORKER_BLOCK_H
#define TILEC_LOWER_WORKER_BLOCK_H

#include "lower/worker/worker.h"

typedef struct {
    const Op *op;
    const Contraction *plan;
    const Shape *shape;
    Point base;
    Run rows, columns;
    Node *spacing;       /* if not NULL: from each of the block's columns to the next */
    int width;           /* accumulators in each row of the present block */
    Node **accumulators; /* variables, row by row */
    Node **mixed;        /* beside each, if the products are halved */
    Node *unstarted; /* if not NULL: whether the outputs are still to take their buffer's start */
    Fetcher fetcher;
} MmaBlock;

/* One step of K (block_terms.c). */

Point row_point(Worker *worker, const MmaBlock *block, int row);
/* The outputs of one accumulator of the outer form, or of one row of the dot form. */
Point output_point(Worker *worker, const MmaBlock *block, int row, int column, int lanes);
/* The terms of one output of the dot form. */
Point terms_point(Worker *worker, const MmaBlock *block, int row, int column, Run run);
/* Operands are read at the tile behind their views, so that equal reads are made once. */
Node *read_operand(Worker *worker, const MmaBlock *block, int side, const Point *point,
                   Table *read);
/* Which factor is read by whole vectors in the outer form. */
int column_side(const MmaBlock *block);
void add_terms(Worker *worker, Run run, void *data);

/* All steps (block_sums.c). */

int accumulator_count(const MmaBlock *block);
Axis k_axis_of(const MmaBlock *block);
/* Adds all of the block's products to its accumulators. */
void sum_over_k(Worker *worker, MmaBlock *block);

/* Instructions that sum two rows by two columns (block_squares.c). */

/* Of two rows' accumulators, the first takes both rows of two columns, and the second the rest. */
void add_squares(Worker *worker, const MmaBlock *block, Run run);
/* In the dot form, the first accumulator of each two rows by two columns takes all four. A last row
 * or column is its own partner. */
void add_dot_squares(Worker *worker, const MmaBlock *block, Run run);
/* From two rows of four to two squares, or back. An odd last row gets a copy for its partner. */
void regroup_squares(Worker *worker, MmaBlock *block, bool back);
/* A row's outputs, from the squares that hold them. */
Node *row_of_squares(Worker *worker, const MmaBlock *block, Node *const *sums, int row);

/* Before and after the sums (block_outputs.c). */

/* Variables that hold what the products are added onto. */
Node **start_outputs(Worker *worker, const MmaBlock *block);
/* Turns the accumulators' sums into a vector for each row. */
void finish_dots(Worker *worker, const MmaBlock *block, Node **sums);
void prefetch_outputs(Worker *worker, const MmaBlock *block);
void warm_epilogue_lines(Worker *worker, const MmaBlock *block);
void write_outputs(Worker *worker, const MmaBlock *block, Node *const *sums);

#endif
