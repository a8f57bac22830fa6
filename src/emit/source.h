/* The kernels of a unit as CUDA C++, OpenCL C or Metal Shading Language.
 *
 * The text includes no header but Metal's own, has no undefined behaviour on any values, and
 * rounds each operation as the loop IR does. No name from the user's file stands alone in it. */
#ifndef TILEC_EMIT_SOURCE_H
#define TILEC_EMIT_SOURCE_H

#include "loop/loop.h"
#include "target/gpu.h"

/* With `precise`, it avoids the instructions that flush subnormals. */
const char *emit_source(Context *context, const Unit *unit, const Gpu *gpu, bool precise);

/* What the text calls the unit's kernel of this number. */
const char *source_kernel_name(Context *context, const Unit *unit, int kernel);

#endif
