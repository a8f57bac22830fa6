/* The kernels of the packed mapping (plan/packed/packed.h). */
#ifndef TILEC_LOWER_PACKED_PACKED_H
#define TILEC_LOWER_PACKED_PACKED_H

#include "lower/core.h"

void lower_packed_loop(Lowering *host, const LoopPlan *planned);

#endif
