/* Which of a GPU's matrix units can take an mma, as far as its types say; and what the rewrites
 * that suit products to them ask of a factor. */
#ifndef TILEC_SCHEDULE_UNITS_H
#define TILEC_SCHEDULE_UNITS_H

#include "ir/axes.h"
#include "target/gpu.h"

/* The first in the GPU's table; NULL if there is none, or no GPU, or `op` is no mma. */
const MatrixUnit *fastest_unit(const Gpu *gpu, const Op *op);
/* Whether a factor of this unit is read from behind the operation that makes `value`: a rounding to
 * TF32, which is then done on its way; or the conversion that gave two factors one type. */
bool unit_skips(const MatrixUnit *unit, const Value *value);
/* What the unit, which may be NULL, reads for an mma's left (`side` 0) or right factor. `depth`
 * receives its contracted axis, or NO_AXIS. */
const Value *factor_source(const MatrixUnit *unit, const Op *mma, int side, int *depth);
/* What lies behind a value's views. `places` receives the value's axis for each of that one's, or
 * NO_AXIS; or if `beyond` is not NULL, what that gives for the value's axis. */
Value *source_of_views(const Value *value, const int *beyond, int *places);
/* The axis of its tile along which an index counts up from a multiple of this, or NO_AXIS. A span
 * of open size is taken to get such a multiple, if it is that of `own` or that is NULL. */
int aligned_run(const Value *index, int64_t multiple, const Axis *own);

#endif
