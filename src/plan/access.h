/* How a load or a store moves through memory along one axis of its tile. Every planner asks this
 * to decide which axis its vectors, or its neighbouring threads, should run along. */
#ifndef TILEC_PLAN_ACCESS_H
#define TILEC_PLAN_ACCESS_H

#include "ir/axes.h"
#include "plan/plan.h"

typedef enum {
    ACCESS_BROADCAST,  /* the same element throughout */
    ACCESS_CONTIGUOUS, /* neighbours, in order */
    ACCESS_REVERSED,
    ACCESS_STRIDED,  /* by another known step, which memory_step gives */
    ACCESS_GATHERED, /* by steps that only the running program knows */
} AccessClass;

AccessClass access_class(const Plan *plan, const Op *access, int axis);
/* The last axis, longer than 1, along which it is contiguous; or NO_AXIS. */
int contiguous_axis(const Plan *plan, const Op *access);
/* Whether a step along the axis goes just past a row of the tile, which has a known length. */
bool continues_rows(const Plan *plan, const Op *access, int axis);
/* Whether it is a store of whole rows of a few channels, which follow one another along the axis.
 */
bool stores_pixels(const Plan *plan, const Op *access, int axis);
/* Whether a scratch tensor's rows are padded to multiples of 16 bytes, as a GPU's long ones are. */
bool pads_rows(const Plan *plan, const Tensor *tensor);
/* Whether the tensor's address and strides are multiples of 16 bytes. */
bool has_aligned_rows(const Plan *plan, const Tensor *tensor);
/* Whether its rows along a contiguous axis start at multiples of `lanes`, a power of 2 up to 16. */
bool starts_vectors(const Plan *plan, const Op *access, int axis, int lanes);
/* A power of two: along an axis, the load gives one element for each aligned run of so many, as
 * `Scale[n // 128]` does. */
int64_t repeated_run(const Plan *plan, const Op *load, int axis);
/* As slope_along, but only within each aligned run of the axis, whose length is a power of 2. So n
 * % 16 has slope 1, and Table[n // 16] has slope 0, in runs of 16 where n starts at a multiple. */
bool slope_in_runs(const Plan *plan, const Value *index, int axis, int64_t run, int64_t *slope);

#endif
