/* Derives a kernel's backward kernel: reverse-mode differentiation from checked IR to checked IR.
 *
 * The result first replays what later loops read of the forward kernel, and then undoes it, last
 * operation first (reverse.c, rules.c). Values are computed again from the inputs; only those that
 * were overwritten go on a tape (tape.c). Each load thus becomes an atomic add into a gradient, and
 * owners.c then rearranges the loops so that each element of a gradient has one program that sums
 * it, which leaves atomics only for scatters. docs/gradients.md is the user's side. */
#ifndef TILEC_GRAD_GRAD_H
#define TILEC_GRAD_GRAD_H

#include "ir/ir.h"

typedef LIST(const char *) Strings;

/* The forward kernel with further outputs, which are shaped like its first float output Y: Y_saved0
 * and so on; or Y_saved, a copy of Y; or that and Y_rows0 and Y_rows1, which lack Y's last axis. */
typedef struct {
    Signature signature;
    int output, count;
    bool has_output; /* the first one is Y_saved */
} Saving;

enum { SAVE_OUTPUT = -1, SAVE_ROWS = -2 }; /* in place of a count */
const Saving *declare_saving(Context *context, const Signature *forward, int count);
/* For a forward kernel whose instance is settled. */
Instance saving_instance(Context *context, const Saving *saving, Instance forward);
/* Stores in them such values as a backward kernel needs, if there are any. */
Function *save_values(Context *context, const Saving *saving, const Function *forward,
                      Instance instance);

/* The backward kernel has the forward one's parameters in their places, with DY in place of each
 * output Y. After them come Y_before for each output that is read, and then the gradients. */
typedef struct {
    const Signature *forward;
    Signature signature;
    /* By forward parameter: the place of Y_before, and of its own gradient; or -1. */
    int *before, *gradient;
    bool *saved; /* by parameter: an output of a Saving, which is now an input */
} Derivative;

/* `names` are the tensors to differentiate with respect to; none means every float input. The
 * last `saved` parameters are those that a Saving has added. */
const Derivative *declare_derivative(Context *context, const Signature *forward,
                                     const char *const *names, int count, int saved);
/* For a forward kernel whose instance is settled, as that of stored IR is. */
Instance backward_instance(Context *context, const Derivative *derivative, Instance forward);
/* The forward kernel's instance, in a launch of the backward one. */
Instance forward_instance(Context *context, const Derivative *derivative, Instance backward);

/* Takes the pinned sizes from `forward`. Adds to `notes` what `explain` says of the derivation. */
Function *differentiate(Context *context, const Derivative *derivative, const Function *forward,
                        Instance instance, Strings *notes);

#endif
