/* The code of a group's tallies (plan/tally.h). All of the group's threads run it. */
#ifndef TILEC_LOWER_GPU_TALLY_H
#define TILEC_LOWER_GPU_TALLY_H

#include "lower/core.h"
#include "plan/gpu/tally.h"

/* Before the group's first program, and after its last. */
void open_tallies(Lowering *kernel, const Tallies *tallies);
void close_tallies(Lowering *kernel, const Tallies *tallies);

/* Carries out an atomic at a point, if its tensor has a tally; else returns false. */
bool write_to_tally(Lowering *kernel, const Tallies *tallies, const Op *atomic, const Point *point);

#endif
