/* Whether a kernel is sure to end within microseconds, for tilec_launch_if_brief. */
#ifndef TILEC_COMPILE_BRIEF_H
#define TILEC_COMPILE_BRIEF_H

#include "ir/ir.h"

/* At all sizes of these classes, whatever its tensors and scalars hold. */
bool is_brief(Context *context, const Function *checked, const SizeClass *classes);

#endif
