#include "lower/entry/dispatch.h"

#include "types/entry.h"

#include <math.h>

static Node *lower_cost(Lowering *host, const Alternative *alternative) {
    return alternative->cost ? lower_formula(host, alternative->cost)
                             : put_float(host->writer, TYPE_F64, 0);
}

static Node *is_allowed(Lowering *host, const Alternative *alternative) {
    Writer *writer = host->writer;
    return alternative->guard
               ? put_binary(writer, LOOP_NOT_EQUAL, lower_formula(host, alternative->guard),
                            put_float(writer, TYPE_F64, 0))
               : put_bool(writer, true);
}

Node *lower_pick(Lowering *host, const Choice *choice) {
    Writer *writer = host->writer;
    Node *least = put_float(writer, TYPE_F64, INFINITY);
    Node *best = put_i64(writer, choice->alternatives.count - 1);
    for (int i = choice->alternatives.count - 1; i >= 0; i--) {
        const Alternative *each = &choice->alternatives.items[i];
        Node *cost = lower_cost(host, each);
        Node *wins = put_binary(writer, LOOP_LESS_EQUAL, cost, least);
        wins = put_both(writer, wins, is_allowed(host, each));
        best = put_select(writer, wins, put_i64(writer, i), best);
        least = put_select(writer, wins, cost, least);
    }
    return best;
}

void lower_choice(Lowering *host, const Choice *choice,
                  void (*run)(Lowering *host, const Alternative *alternative)) {
    Writer *writer = host->writer;
    const Plan *outer = host->plan;
    bool every = choice->kept == EVERY_ALTERNATIVE;
    int first = every ? 0 : choice->kept, last = every ? choice->alternatives.count - 1 : first;
    Node *picked = first < last ? lower_pick(host, choice) : NULL;
    for (int i = first; i <= last; i++) {
        if (i < last)
            begin_if(writer, put_with(writer, LOOP_EQUAL, picked, i));
        host->plan = choice->alternatives.items[i].plan;
        run(host, &choice->alternatives.items[i]);
        if (i < last)
            begin_else(writer);
    }
    for (int i = first; i < last; i++)
        end_block(writer);
    host->plan = outer;
}

/* It returns at the first alternative that wins. That is quicker than lower_pick, and so is LLVM on
 * many short blocks. */
static void return_unless_kept(Lowering *host, const Choice *choice) {
    if (!choice || choice->kept == EVERY_ALTERNATIVE)
        return;
    Writer *writer = host->writer;
    const Alternative *kept = &choice->alternatives.items[choice->kept];
    Node *allowed = is_allowed(host, kept);
    if (choice->kept + 1 < choice->alternatives.count)
        host_return_if(host, put_not(writer, allowed), ENTRY_NOT_COMPILED);
    Node *least =
        put_select(writer, allowed, lower_cost(host, kept), put_float(writer, TYPE_F64, INFINITY));
    for (int i = 0; i < choice->alternatives.count; i++) {
        const Alternative *each = &choice->alternatives.items[i];
        if (each == kept)
            continue;
        Node *wins = put_binary(writer, each < kept ? LOOP_LESS_EQUAL : LOOP_LESS,
                                lower_cost(host, each), least);
        host_return_if(host, put_both(writer, wins, is_allowed(host, each)), ENTRY_NOT_COMPILED);
    }
}

void return_unless_compiled(Lowering *host, const Version *version) {
    Node *services = host->services;
    host->services = NULL; /* as they are when this is asked */
    for (int i = 0; i < version->choices.count; i++)
        return_unless_kept(host, version->choices.items[i]);
    for (int i = 0; i < host->plan->loops.count; i++)
        return_unless_kept(host, host->plan->loops.items[i]->choice);
    host->services = services;
    for (int i = 0; i < version->hints.count; i++) {
        SizeHint hint = version->hints.items[i];
        Writer *writer = host->writer;
        Node *size = lower_formula(host, hint.size);
        Node *outside = put_binary(
            writer, LOOP_OR,
            put_binary(writer, LOOP_LESS_EQUAL, size, put_float(writer, TYPE_F64, hint.least)),
            put_binary(writer, LOOP_LESS, put_float(writer, TYPE_F64, hint.most), size));
        host_return_if(host, outside, ENTRY_NOT_COMPILED);
    }
}
