/* The flags that tell a tensor-core node (matrix_codes.def) how its factors lie in memory. */
#ifndef TILEC_LOOP_MATRIX_H
#define TILEC_LOOP_MATRIX_H

typedef enum {
    WARPGROUP_TRANSPOSE_A = 1 << 0, /* in shared memory, its contracted axis is not the inner one */
    WARPGROUP_TRANSPOSE_B = 1 << 1,
    WARPGROUP_OVERWRITE = 1 << 2, /* the accumulators count as zero */
    /* The same, but the assembler cannot tell. So it finishes with their old values first, where it
     * would put that off and spill to have room for both. The routine pins_shared. */
    WARPGROUP_REUSE = 1 << 3,
    WARPGROUP_ADDS_IF = 1 << 4, /* they count as zero if one more operand, an i32, is 0 */
} WarpgroupFlags;

#endif
