/* The operations that are written in the tile language: the same text for every target and for
 * the interpreter, which is why `precise` gives the same bits everywhere.
 *
 * A routine's body holds scalar constants, elementwise operations that need no prelude, `scale`,
 * `if` and `while`. Vector code runs an `if`'s first region only when some lane takes it, and its
 * second always, so the rare path goes first. A routine stays within its error bound whether or not
 * each multiply is fused into the add or subtract that uses it. */
#ifndef TILEC_PRELUDE_PRELUDE_H
#define TILEC_PRELUDE_PRELUDE_H

#include "ir/ir.h"

typedef struct Prelude Prelude;

/* Does no work until a routine is asked for. */
Prelude *new_prelude(Context *context);
/* For an operation and type that needs_prelude. Checked once, then remembered. */
const Function *prelude_routine(Prelude *prelude, Opcode code, ElementType type);

#endif
