/* How many significant bits a float value can have, from how it is made. An f32 that is an 8-bit
 * float times a power of two has four, so a bf16 holds it, and matrix units can take it. */
#ifndef TILEC_SCHEDULE_PRECISION_H
#define TILEC_SCHEDULE_PRECISION_H

#include "analysis/analysis.h"
#include "schedule/rewrites.h"

enum { ANY_BITS = 64 };

typedef struct {
    const Scheduler *scheduler;
    Analysis *analysis; /* made when an integer's range is first wanted; NULL after any change */
} Precision;

/* At most so many, in every finite element; 1 for a power of two. ANY_BITS if that is not known, or
 * if an element may lie outside the range of `type`, which is f16 or bf16. */
int significant_bits(Precision *precision, const Value *value, ElementType type);

static inline int bits_of_product(int a, int b) {
    return a + b - (a == 1 || b == 1);
}

#endif
