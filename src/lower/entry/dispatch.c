#include "lower/entry/dispatch.h"

#include <math.h>

Node *lower_pick(Lowering *host, const Choice *choice) {
    Writer *writer = host->writer;
    Node *zero = put_float(writer, TYPE_F64, 0), *least = put_float(writer, TYPE_F64, INFINITY);
    Node *best = put_i64(writer, choice->alternatives.count - 1);
    for (int i = choice->alternatives.count - 1; i >= 0; i--) {
        const Alternative *each = &choice->alternatives.items[i];
        Node *cost = each->cost ? lower_formula(host, each->cost) : zero;
        Node *wins = put_binary(writer, LOOP_LESS_EQUAL, cost, least);
        if (each->guard)
            wins = put_both(
                writer, wins,
                put_binary(writer, LOOP_NOT_EQUAL, lower_formula(host, each->guard), zero));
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

static Node *picks_kept(Lowering *host, const Choice *choice) {
    return choice && choice->kept != EVERY_ALTERNATIVE
               ? put_with(host->writer, LOOP_EQUAL, lower_pick(host, choice), choice->kept)
               : put_bool(host->writer, true);
}

Node *picks_only_what_is_kept(Lowering *host, const Version *version) {
    Node *all = put_bool(host->writer, true), *services = host->services;
    host->services = NULL; /* as they are when this is asked */
    for (int i = 0; i < version->choices.count; i++)
        all = put_binary(host->writer, LOOP_AND, all, picks_kept(host, version->choices.items[i]));
    for (int i = 0; i < host->plan->loops.count; i++)
        all = put_binary(host->writer, LOOP_AND, all,
                         picks_kept(host, host->plan->loops.items[i]->choice));
    host->services = services;
    for (int i = 0; i < version->hints.count; i++) {
        SizeHint hint = version->hints.items[i];
        Writer *writer = host->writer;
        Node *size = lower_formula(host, hint.size);
        Node *outside = put_binary(
            writer, LOOP_OR,
            put_binary(writer, LOOP_LESS_EQUAL, size, put_float(writer, TYPE_F64, hint.least)),
            put_binary(writer, LOOP_LESS, put_float(writer, TYPE_F64, hint.most), size));
        all = put_binary(writer, LOOP_AND, all, put_not(writer, outside));
    }
    return all;
}
