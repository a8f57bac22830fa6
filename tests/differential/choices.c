#include "choices.h"

uint64_t mix(uint64_t a, uint64_t b) {
    uint64_t x = a + (b + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

uint64_t identity(Choices *choices) {
    return mix(choices->scope.place, choices->scope.count++);
}

static uint64_t edited(const Choices *choices, uint64_t place, uint64_t natural) {
    if (choices->scope.place == 0)
        return 0;
    for (int i = choices->edit_count - 1; i >= 0; i--)
        if (choices->edits[i].place == place)
            return choices->edits[i].value;
    return natural;
}

static uint64_t record(Choices *choices, MarkKind kind, uint64_t place, uint64_t value) {
    Mark mark = {kind, place, value, choices->marks.count + 1};
    PUSH(choices->context, choices->marks, mark);
    return value;
}

int draw(Choices *choices, int count) {
    uint64_t place = identity(choices);
    uint64_t value = edited(choices, place, place >> 8) % (uint64_t)count;
    return (int)record(choices, MARK_DRAW, place, value);
}

bool chance(Choices *choices, int percent) {
    uint64_t place = identity(choices);
    bool natural = (int)((place >> 8) % 100) < percent;
    return record(choices, MARK_DRAW, place, edited(choices, place, natural) != 0);
}

Scope enter_scope(Choices *choices, MarkKind kind) {
    uint64_t place = identity(choices);
    Scope outer = choices->scope;
    int mark = choices->marks.count;
    choices->scope = (Scope){record(choices, kind, place, edited(choices, place, place)), 0, mark};
    return outer;
}

void leave_scope(Choices *choices, Scope outer) {
    choices->marks.items[choices->scope.mark].end = choices->marks.count;
    choices->scope = outer;
}
