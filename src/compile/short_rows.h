/* Many short rows are pixels, points or small vectors, and their length seldom changes. Code for
 * any length would spend most of its time on loops and masks, so a launch on a CPU pins it. */
#ifndef TILEC_COMPILE_SHORT_ROWS_H
#define TILEC_COMPILE_SHORT_ROWS_H

#include "ir/ir.h"

/* By dimension: the sizes that a checked function has pinned, and those of such rows. The size
 * classes alone decide which, so a launch never finds a variant that differs from the one it would
 * compile. */
const int64_t *pin_short_rows(Context *context, const Function *checked, const SizeClass *classes,
                              const int64_t *sizes);

/* Prep writes loops over a few channels out. It tiles those over longer rows, if it does not know
 * their length. So the first is for a checked function, and the second for a prepared one. Each
 * returns a copy, or the function itself if that has them pinned already. */
const Function *with_channels_pinned(Context *context, const Function *checked,
                                     const int64_t *pinned);
const Function *with_rows_pinned(Context *context, const Function *prepared, const int64_t *pinned);

#endif
