/* Many short rows are pixels, points or small vectors, and their length seldom changes. Code for
 * any length would spend most of its time on loops and masks, so a launch on a CPU pins it. */
#ifndef TILEC_COMPILE_SHORT_ROWS_H
#define TILEC_COMPILE_SHORT_ROWS_H

#include "ir/ir.h"

/* A copy of a checked function with those dimensions pinned, or the function itself if there are
 * none. The size classes alone decide which, so a launch never finds a variant that differs from
 * the one that it would compile. */
const Function *pin_short_rows(Context *context, const Function *checked, const SizeClass *classes,
                               const int64_t *sizes);

#endif
