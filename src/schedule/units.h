/* Which of a GPU's matrix units can take an mma, as far as its types say. */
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

#endif
