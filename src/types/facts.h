/* All that the compiler may know of a launch. The Instance is what the kernel's meaning depends on,
 * such as element types, and shapes the tile IR. The Facts are what only speed depends on, such as
 * strides of 1, and shape the plan. Code is right for every launch that they hold for. */
#ifndef TILEC_TYPES_FACTS_H
#define TILEC_TYPES_FACTS_H

#include "types/signature.h"

enum { UNKNOWN_SIZE = -1 };

typedef struct {
    ElementType *types; /* by type variable */
    Number *constants;  /* by parameter; only the entries of constants count */
    int64_t *pinned;    /* by dimension: its size, or UNKNOWN_SIZE if it is a run-time value */
} Instance;

/* A hint for the cost model alone: code stays right for a size outside its class. */
typedef enum { SIZE_LARGE, SIZE_UP_TO_256, SIZE_UP_TO_64, SIZE_UP_TO_16, SIZE_ONE } SizeClass;

/* This and Hazard take one byte, as a kernel has one for each pair of parameters. */
typedef enum __attribute__((packed)) {
    OVERLAP_OTHER,     /* anything is possible */
    OVERLAP_IDENTICAL, /* the same address, type, shape and strides */
    OVERLAP_NONE,      /* disjoint, or neither is an output */
} Overlap;

/* What it takes for a kernel to give the right result when an input overlaps an output. */
typedef enum __attribute__((packed)) {
    HAZARD_NONE,
    HAZARD_UNLESS_IDENTICAL, /* a copy of the input, unless the two are OVERLAP_IDENTICAL */
    HAZARD_ALWAYS,           /* a copy */
} Hazard;

#define ALIGNED_STRIDE_LIMIT ((uint64_t)1 << 40)

typedef struct {
    /* Bit a: axis a has stride 1. At most one bit is set; an axis of length 0 or 1 may be taken
     * for it when no longer axis has stride 1, and the last axis is preferred. */
    uint8_t unit_strides;
    /* GPU only: it has elements, the address and every other stride, in bytes, are multiples of 16,
     * and those strides are from 0 to below ALIGNED_STRIDE_LIMIT. */
    bool aligned;
    /* The axes that *B stands for are merged where their strides allow. This many more than one are
     * left, and the tensor has that many more axes than it is declared with. */
    uint8_t extra_axes;
} TensorFacts;

/* With `small`, every dimension and extent is below the limit, and every element offset fits i32
 * with the margin to spare. */
enum { SMALL_LIMIT = 1 << 30, SMALL_MARGIN = 1 << 20 };

/* Zeroed arrays and flags promise nothing: that is the general variant. */
typedef struct {
    SizeClass *size_classes; /* by dimension */
    TensorFacts *tensors;    /* by parameter */
    Overlap *overlaps;       /* by a * parameter_count + b, symmetric */
    bool small;              /* speaks of arguments, not of scratch tensors */
    /* CPU only: the unit strides are a guess. The plan goes by them, but each access tests its own
     * tensor's, so the code is right for any strides. */
    bool guessed_strides;
} Facts;

#endif
