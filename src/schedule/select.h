/* What the rewrites of sorts share. select.c says how a selection works. */
#ifndef TILEC_SCHEDULE_SELECT_H
#define TILEC_SCHEDULE_SELECT_H

#include "schedule/rewrites.h"

typedef struct {
    Builder *builder;
    int axis;
    int64_t count;
    bool greatest; /* the end of the sorted row is wanted, not its start */
    int64_t short_sort;
} Selection;

/* Fills in all but the builder, and returns whether the operation is a sort that gains. */
bool find_selection(const Scheduler *scheduler, const Op *op, Selection *selection);
/* How many groups a row of this length is cut into. */
int64_t count_groups(const Selection *selection, int64_t length);
/* The best key of each of the groups that `numbers`, a tile of one axis, names. */
Value *best_of_groups(const Selection *selection, Value *row, Value *numbers);
/* `bests` has the best keys of all groups; if it is NULL, they are computed here. */
void select_instead(const Selection *selection, Op *sort, Value *bests);

/* `places` has the tile's other axes, and one or two in the place of the selection's. */
Value *take_along(const Selection *selection, Value *tile, Value *places);
/* Integers that order as the row's elements at those places sort. If `padded`, places may lie
 * beyond the end that is not wanted, and get keys that lose every tie. */
Value *padded_keys(const Selection *selection, Value *row, Value *places, bool padded);
Value *build_sort(const Selection *selection, Opcode code, Value *row);
/* Gives the sort's result to the operation that makes `value`. */
void replace_sort(Op *sort, const Value *value);

#endif
