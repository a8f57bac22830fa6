/* What the parts of the derivation share. */
#ifndef TILEC_GRAD_STATE_H
#define TILEC_GRAD_STATE_H

#include "grad/writing.h"

/* The gradient of the loss with respect to a value, in the type that the value is computed in. */
typedef struct {
    Value *value; /* NULL for zero */
    bool masked;  /* a `where` may have set some of it to 0, which must stay 0 */
} Adjoint;

/* A forward value that the backward pass cannot compute again. Until it is known to be needed, a
 * load stands in for it, whose operands are the places of read_tape. */
typedef struct {
    Value *original;
    Op *stand_in;
} Recall;

/* A forward value that a parameter holds. */
typedef struct {
    Value *value;
    const Op *store; /* of it, or of its view or rounding; no longer in the function */
} Saved;

typedef struct {
    Span *original, *copy;
} SpanPair;

typedef struct {
    Context *context;
    Function *function;
    Builder builder;
    Copier copier; /* from each forward value to the one computed again */
    Strings *notes;
    Op *forward_end; /* the first operation of the backward pass */
    bool has_select;
    /* By the id of a forward value. */
    bool *varied; /* it may change with the inputs that get gradients */
    bool *frozen; /* an extreme whose value cancels out, as a softmax's does */
    Adjoint *adjoints;
    /* By the id of a forward operation. */
    int *online_top; /* of an online softmax: 1 + which carried value is its frozen maximum */
    bool *clears;    /* a store that hides an earlier value of its elements */
    Value **ends;    /* of a loop with a break: where its counter would have gone next */
    /* By the id of a forward tensor. */
    bool *varied_tensors;
    Tensor **shadows; /* where its adjoint is; NULL for zero */
    LIST(Saved) saved;
    LIST(Recall) recalls;
    LIST(SpanPair) spans;
} Grad;

static inline Value *primal(const Grad *grad, Value *value) {
    return mapped_value(&grad->copier, value);
}

#define REFUSE_GRADIENT(grad, op, hint, ...)                                                       \
    FAIL_HINT((grad)->context, (op)->position, hint, "cannot differentiate " __VA_ARGS__)

/* grad.c */
/* An empty function, to be made from `forward`. */
Function *function_like(Context *context, const Signature *signature, const Function *forward,
                        Instance instance);
/* NULL for an optional one that is absent. */
Tensor *parameter_tensor(const Function *function, int parameter);

/* saving.c: removes from the forward kernel the store that save_values added, which now goes to
 * `stand_in`, and notes that its value is in `saved`. With `is_rounded`, that also stands for the
 * quotient that an online softmax rounds to it. */
void take_saving_store(Grad *grad, const Tensor *stand_in, Tensor *saved, bool is_rounded);
/* Lets loads stand for those results of an operation that were saved. */
void load_saved(Grad *grad, const Op *op);

/* normalize.c: gives the forward kernel the few forms that the rest knows. */
void normalize_forward(Grad *grad);
void count_iterations(Grad *grad);

/* row_axes.c */
void split_row_axes(Grad *grad);

/* activity.c */
void find_varied(Grad *grad);
/* Whether a `for` only adds to a carried value, and uses it for nothing else. */
bool carries_sum(Context *context, const Op *loop, int carried);
/* Whether `later` may run after `op`, other than in another program of the same loop. */
bool may_follow(const Op *op, const Op *later);

/* shifts.c */
void freeze_extremes(Grad *grad);

/* rules.c: passes the adjoint of an operation without regions or effects on to its operands. */
void reverse_operation(Grad *grad, const Op *op);
void accumulate(Grad *grad, const Value *value, Adjoint adjoint);
/* `result`, but 0 where it is NaN only because a masked adjoint met an infinity or a NaN. */
Adjoint keep_masked(Grad *grad, Adjoint adjoint, Value *result);

/* scans.c */
void reverse_scan(Grad *grad, const Op *scan);
void reverse_product(Grad *grad, const Op *reduce);

/* reverse.c: undoes the operations of a region from `last` back to its first. */
void reverse_from(Grad *grad, const Op *last);
void make_shadow(Grad *grad, const Tensor *tensor);

/* recalls.c: replaces the stand-ins that are still needed by reads of tapes. */
void record_recalls(Grad *grad);
/* Removes the writes to scratch tensors that nothing reads, and all that they alone needed. */
void remove_dead_stores(Context *context, Function *function);

#endif
