/* Instructions that add many products onto their sums at once: a GPU's tensor cores, and a CPU's
 * dot products. Each target has a table of them, the fastest first. A planner takes the first that
 * suits an mma and lays the tiles out as its row says, so a new instruction is one more row, and
 * its printing in src/emit. */
#ifndef TILEC_TARGET_MATRIX_UNIT_H
#define TILEC_TARGET_MATRIX_UNIT_H

#include "types/element.h"

/* One bit of a coordinate in sums[M, N] += left[M, K] @ right[K, N]. M2 is bit 2 of the row. */
typedef enum { NO_BIT, M0 = 8, M1, M2, M3, N0 = 16, N1, N2, K0 = 24, K1, K2, K3, K4 } MatrixBit;

/* Which elements of a matrix a GPU's thread holds: the coordinate that each bit of its number in
 * the warp stands for, and each bit of an element's number among its own. Both lists start at the
 * lowest bit, and end with NO_BIT. */
typedef struct {
    MatrixBit threads[6], elements[6];
} Fragment;

typedef struct {
    const char *name; /* the vendor's */
    /* A sum of i16 is two to a lane, and saturates; the table's next row adds such halves up. */
    ElementType left, right, sum;
    int terms;   /* neighbours along K that share one 32-bit lane: 1, 2 or 4 */
    double rate; /* products in a cycle, as a multiple of what the target's slowest unit does */

    /* The rest is a GPU's, where factors of f32 are TF32. On a CPU each lane of a vector has one
     * sum, and adds its own terms. */
    int rows, columns, depth; /* of the smallest instruction */
    int threads;              /* that run it together; each warp has the next rows */
    bool reads_shared; /* takes plain matrices from shared memory, and all their columns at once */
    bool transposes;   /* a factor need not be contiguous along K */
    const Fragment *fragments; /* of left, right and sums */
    /* If not 0, its sums keep only about 14 bits. It then adds no more terms than this in a row,
     * and the threads add up what it gives. */
    int most_terms;
} MatrixUnit;

typedef struct {
    const MatrixUnit *items;
    int count;
} MatrixUnits;

#endif
