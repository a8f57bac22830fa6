/* Running many iterations of a loop at once. Its counter becomes a span of omitted size, and every
 * value that depends on the counter gains that axis in front. The iterations of one tile then run
 * in lockstep; whether they may is for the caller to know. */
#ifndef TILEC_PREP_WIDEN_H
#define TILEC_PREP_WIDEN_H

#include "base/table.h"
#include "prep/rewrite.h"

/* The values in a loop that may differ between the iterations of one counter, or of a `while`. */
typedef struct {
    Context *context;
    Op *loop;
    int counter;
    Table values;
} Dependents;

Dependents find_dependents(Context *context, Op *loop, int counter);
bool is_dependent(const Dependents *dependents, const Value *value);
bool has_dependent_operand(const Dependents *dependents, const Op *op, int first);

/* False if a loop inside would run differently for each iteration, if an operation has no form
 * with one more axis, or if a tile would grow too large. */
bool can_widen_at_all(const Dependents *dependents);
/* Also false if the iterations reshape, join, scan or sort tiles. Whoever wrote those has chosen
 * the tiles; but programs that so unpack weights for a product gain from joining. */
bool can_widen(const Dependents *dependents);

/* What the loop carries is left as it is, and only its yield may use that. `kept` are values of the
 * loop's region or outside it, which are replaced with their wide forms, broadcast where they do
 * not depend on the counter. */
void widen_loop(Function *function, Dependents *dependents, Values *kept);

#endif
