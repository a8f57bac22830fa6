/* What a GPU's thread can do alone, without its group. */
#ifndef TILEC_SCHEDULE_THREADS_H
#define TILEC_SCHEDULE_THREADS_H

#include "schedule/rewrites.h"

/* The longest sort that one thread does in its registers. */
enum { LONGEST_SELECTION = 32 };

/* Whether it is such a sort, and is only picked from at constant places, as for a median. */
bool is_short_selection(const Op *sort);
/* Whether a thread for each of so many results keeps the GPU busy while it folds so many terms. */
const Formula *threads_suffice(const Scheduler *scheduler, const Formula *results,
                               const Formula *terms);

#endif
