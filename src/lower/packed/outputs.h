/* A thread's outputs, and one round's work on them. It has the sums of its columns in two of each
 * eight rows, as the matrix instructions give them. */
#ifndef TILEC_LOWER_PACKED_OUTPUTS_H
#define TILEC_LOWER_PACKED_OUTPUTS_H

#include "lower/packed/state.h"

typedef struct {
    Packer *packer;
    int blocks, pair, columns; /* of eight rows; the thread's rows in each; its columns */
    Node **sums;               /* variables: by carried tile, block, row and column */
    Site *steady;              /* by column, with the terms that are computed before the loop */
    Node *rows;                /* the program's in the workspace, if they are there */
} Sums;

/* The thread's outputs in some blocks of rows, during one round. */
typedef struct {
    const Sums *sums;
    const Round *round;
    Site *columns;
    Node *rows;
    int first_block, count;
    Node **mixed; /* for each mixed term in turn */
} Outputs;

static inline int output_count(const Sums *sums) {
    return sums->blocks * sums->pair * sums->columns;
}

/* The output that is an instruction's sum number `index`, for the columns `slot` and the next. */
static inline int output_at(const Sums *sums, int slot, int index) {
    return (index / 4 * sums->pair + index % 2) * sums->columns + slot + index / 2 % 2;
}

/* outputs.c */
Node *row_of(const Sums *sums, int output);
Node *column_of(Packer *packer, int slot);
Node **mixed_of(const Outputs *outputs, const Term *term);
Node *read_term(const Outputs *outputs, const Term *term, int output);
void run_round(const Sums *sums, const Round *round, Node *rows);

/* dots.c. Both start at the mixed term `first`, and give the number that they have computed. */
int multiply_in_warps(const Outputs *outputs, int first);
int multiply_in_warpgroups(const Outputs *outputs, int first);

#endif
