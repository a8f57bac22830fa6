/* Tensors whose last axis has a few elements, as the pixels of `X: u8[H, W, 3]`. If the rows of
 * such an axis follow one another, a CPU reads `X[h, w, 0]` with a few loads and a shuffle. */
#ifndef TILEC_SCHEDULE_INTERLEAVING_H
#define TILEC_SCHEDULE_INTERLEAVING_H

#include "schedule/schedule.h"

/* Gives, by parameter, the length of the last axis of each such tensor that tiles cross the rows
 * of, and else 0; or NULL if there is none. `guard` becomes whether all are laid out so. */
const int64_t *find_interleaved(Context *context, const Function *function, const Facts *facts,
                                const Formula **guard);

enum {
    LONGEST_SHORT_ROW = 16,
    MOST_CHANNELS = 4, /* of a row whose places are interleaved by shuffles */
};

/* The length of a parameter's rows, if they are short and it is known; or 0. */
int64_t short_row_length(const Function *function, const Facts *facts, const Tensor *tensor);
/* The same for an access's tensor, if the access takes several rows. */
int64_t interleaved_length(const Function *function, const Facts *facts, const Op *access);

#endif
