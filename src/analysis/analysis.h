/* Answers what later stages ask of a function's integers and accesses: is this index always inside,
 * so that it needs no mask? Is this load contiguous? Can these two accesses meet? Each answer is a
 * proof, for every launch that the facts describe, any omitted tile size and wrapping arithmetic;
 * it ignores lanes past an axis's end. Answers are cached, so the function must not change. */
#ifndef TILEC_ANALYSIS_ANALYSIS_H
#define TILEC_ANALYSIS_ANALYSIS_H

#include "ir/ir.h"

typedef struct Analysis Analysis;

/* NULL facts promise nothing. */
Analysis *analyse(Context *context, const Function *function, const Facts *facts);

typedef struct {
    Op *op;
    int index; /* among its operands */
} Use;
typedef LIST(Use) Uses;

/* In program order. */
const Uses *uses_of(Analysis *analysis, const Value *value);
/* An operation's place in a walk of the function that enters regions. */
int order_of(Analysis *analysis, const Op *op);

/* Bounds on every element of an integer value; all of i64 when nothing is known. */
typedef struct {
    int64_t low, high;
} Interval;
Interval range_of(Analysis *analysis, const Value *value);

/* The bit set of the value's axes along which its elements may differ. */
uint32_t varying_axes(Analysis *analysis, const Value *value);
/* Whether an i64 value grows by a constant `slope` (0 too) with each step along `axis`, whatever
 * its other coordinates. A scalar has slope 0 along every axis. */
bool slope_along(Analysis *analysis, const Value *value, int axis, int64_t *slope);
/* Whether each element of an i64 value is the same constant above that of another of its shape. */
bool constant_distance(Analysis *analysis, const Value *from, const Value *to, int64_t *distance);

/* Whether the index of a load, store, atomic, take or put for `axis` is always inside. The proof
 * may rest on the loops and ifs round the access, so it fails for a copy moved out of them. */
bool index_in_bounds(Analysis *analysis, const Op *access, int axis);

Overlap tensor_overlap(Analysis *analysis, const Tensor *a, const Tensor *b);
/* Whether two accesses have one shape, the same or identical tensors, and equal indexes. */
bool same_elements(Analysis *analysis, const Op *a, const Op *b);
/* Whether two accesses of one program can never touch the same element, in any iterations. */
bool disjoint_accesses(Analysis *analysis, const Op *a, const Op *b);
/* Whether no two elements of one execution of an access name the same place. */
bool one_to_one(Analysis *analysis, const Op *access);
/* Whether a load serves only to give a store, in its region, new values for the same elements, each
 * made from its own old one, as in `C[m, n] += x`. Then it needs no barrier to come first. */
bool is_update(Analysis *analysis, const Op *load, const Op *store);
/* Whether every element of a tensor is stored before any is read, so that no one sees the
 * zeros it starts with. */
bool is_overwritten(Analysis *analysis, const Tensor *tensor);

#endif
