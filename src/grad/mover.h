/* What owners.c, which decides where each gradient is summed, shares with nests.c, which writes the
 * loops for those that move. */
#ifndef TILEC_GRAD_MOVER_H
#define TILEC_GRAD_MOVER_H

#include "grad/gathers.h"

typedef LIST(Op *) Ops;

/* An atomic add, and the part that each counter round it plays in its new nest. */
typedef struct {
    Op *op;
    Counters hosted;      /* loops round the parallel loop */
    Counters owners;      /* the programs */
    Counters sequenced;   /* loops in a program, each iteration of which adds to the tensor */
    Counters summed;      /* loops inside those, which carry the sum */
    Counters masked;      /* owners whose bounds vary: they run over the whole axis */
    const Gather *gather; /* if not NULL, the programs are the tensor's own indexes */
} Site;

typedef struct {
    Builder builder;
    const Nest *nest;
    const bool *saved;
    Strings *notes;
    Table tapes;   /* by Value.id */
    Table touched; /* the tensors that have been read or written so far */
    Op *after;     /* new nests go before this */
    /* Of the nest being written. */
    Copier copier;
    const Op *site;
    Counters skipping; /* masked counters whose bounds narrow a loop, and so need no branch */
} Mover;

static inline Value *index_of(const Op *site, int axis) {
    return operand(site, 1 + axis);
}

static inline Level level_at(const Nest *nest, Counters bit) {
    return nest->levels.items[__builtin_ctzll(bit)];
}

static inline Counters lowest(Counters counters) {
    return counters & -counters;
}

/* owners.c */
bool has_outer_bounds(const Nest *nest, Level level);
void note_site(Mover *mover, const Op *op, const char *text);
const char *counter_names(const Nest *nest, Counters counters);
bool covers_tensor(const Nest *nest, const Op *site, Counters counters, Counters masked);
void add_to_tensor(Mover *mover, Builder *builder, Tensor *tensor, Value *value,
                   Value *const *indexes, bool covers);
bool can_recompute(const Nest *nest, const Value *value);
bool can_save_by_element(const Nest *nest, const Value *value);
bool can_obtain(const Nest *nest, const Value *value);
int axis_indexed_by(const Nest *nest, const Op *op, Counters counter);

/* nests.c */
void move_sites(Mover *mover, Site *sites, int count);

#endif
