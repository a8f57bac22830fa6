/* Recognises what a loop carries, where the loop could run in separate parts whose results are
 * combined afterwards. */
#ifndef TILEC_SCHEDULE_RECURRENCE_H
#define TILEC_SCHEDULE_RECURRENCE_H

#include "ir/ir.h"

typedef enum {
    /* x = combiner(x, term), in any number of steps, where no term depends on what is carried. */
    RECURRENCE_FOLD,
    /* An online softmax's sum: x = x * exp(old_top - top) + terms, each a multiple of
     * exp(score - top). Its leader is the running maximum. */
    RECURRENCE_RESCALED,
    /* x = where(term > best, other, x), or with <. Its leader is the running extreme. */
    RECURRENCE_WINNER,
} RecurrenceKind;

typedef struct {
    RecurrenceKind kind;
    Opcode combiner;
    int leader;   /* which carried value */
    Value *decay; /* what a rescaled sum is multiplied by */
    bool leads_sums;
    bool has_head_start; /* one of those sums does not start at 0, as with an attention sink */
} Recurrence;

/* One for each value that a `for` carries, or NULL if some value is none of these. What the loop
 * stores may depend on them in any way. */
const Recurrence *find_recurrences(Context *context, const Op *loop);
/* The maximum that `where(top == -inf, 0, top)` and its like stand for while top is finite; or
 * NULL. */
const Value *guarded_top(const Op *select);

#endif
