/* Which accesses go over the whole of a tensor's axis, and what takes them along it. */
#ifndef TILEC_ANALYSIS_COVER_H
#define TILEC_ANALYSIS_COVER_H

#include "analysis/analysis.h"

/* A counter of the parallel loop, a known axis of the accessed shape, or for an axis of length 1
 * neither. What is absent is -1. */
typedef struct {
    int counter, axis;
} Traversal;

/* Whether the access's index for a tensor's axis counts from 0 to that axis's length, with one
 * counter of its parallel loop or along one axis of its tile. */
bool traverses_axis(Analysis *analysis, const Op *access, int axis, Traversal *traversal);

#endif
