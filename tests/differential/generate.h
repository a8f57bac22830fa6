/* Makes cases in the format of trial.h: a well-typed kernel, its arguments and its options.
 *
 * No kernel races. In `default` math, none depends on a tile size that it omits, and a float that
 * the compiler may round in its own way never reaches a comparison, an integer or a function. */
#ifndef TILEC_DIFFERENTIAL_GENERATE_H
#define TILEC_DIFFERENTIAL_GENERATE_H

#include "choices.h"

typedef struct {
    const char *target;
    bool formats;  /* only products with packed weights and small integers */
    bool products; /* only matrix products of narrow elements */
    bool whole;    /* only chains of products over whole axes */
} Subject;

/* The text lives in the choices' context. */
const char *generate_case(Choices *choices, Subject subject);

#endif
