/* Random choices that can be taken back one at a time.
 *
 * Choices lie in a tree of scopes, and each is a hash of its place in that tree, so changing one
 * leaves the rest as they were. 0 is always the simplest choice. A case is a seed and a list of
 * edits, and shrinking it is a search for more edits under which it still fails. */
#ifndef TILEC_DIFFERENTIAL_CHOICES_H
#define TILEC_DIFFERENTIAL_CHOICES_H

#include "base/list.h"

/* A draw's outcome, or the scope whose choices a scope takes instead; for a scope, 0 makes all of
 * its choices 0. Later edits win. */
typedef struct {
    uint64_t place, value;
} Edit;

typedef enum { MARK_DRAW, MARK_EXPRESSION, MARK_STATEMENT, MARK_OTHER } MarkKind;

/* What was drawn or entered, in order; a scope's own marks are those before `end`. */
typedef struct {
    MarkKind kind;
    uint64_t place, value;
    int end;
} Mark;

typedef struct {
    uint64_t place, count;
    int mark;
} Scope;

typedef struct {
    Context *context;
    const Edit *edits;
    int edit_count;
    Scope scope; /* start with the seed's hash as its place, and a mark of -1 */
    LIST(Mark) marks;
} Choices;

uint64_t mix(uint64_t a, uint64_t b);

/* Below `count`. */
int draw(Choices *choices, int count);
/* False is the simpler. */
bool chance(Choices *choices, int percent);
/* Gives the scope left, for leave_scope. */
Scope enter_scope(Choices *choices, MarkKind kind);
void leave_scope(Choices *choices, Scope outer);
/* A number for this place in the tree, which edits elsewhere do not change. */
uint64_t identity(Choices *choices);

#endif
