/* Names, types, axes and shapes. */
#include "generator.h"

Lottery start_lottery(Generator *g) {
    return (Lottery){.salt = identity(g->choices), .chosen = -1};
}

void offer(Lottery *lottery, int candidate, uint64_t identity) {
    uint64_t ticket = mix(lottery->salt, identity);
    if (lottery->chosen < 0 || ticket > lottery->best) {
        lottery->best = ticket;
        lottery->chosen = candidate;
    }
}

const char *new_name(Generator *g, const char *prefix) {
    return TEXT("%s%d", prefix, g->names++);
}

const char *type_text(const Generator *g, ElementType type) {
    return g->type_variable && type == g->types[0] ? "T" : element_name(type);
}

ElementType any_type(Generator *g) {
    if (CHANCE(25))
        return (ElementType)DRAW(ELEMENT_TYPE_COUNT);
    return g->types[CHANCE(35)];
}

ElementType number_type(Generator *g) {
    ElementType type = any_type(g);
    return type == TYPE_BOOL ? TYPE_I32 : type;
}

Size literal_size(Generator *g, int value) {
    return (Size){TEXT("%d", value), value};
}

Axis known_axis(Generator *g, int length) {
    return (Axis){.length = length, .extent = literal_size(g, length)};
}

bool same_axis(Axis a, Axis b) {
    return a.span == b.span && a.length == b.length;
}

int find_axis(const Shape *shape, Axis axis) {
    for (int a = 0; a < shape->rank; a++)
        if (same_axis(shape->axes[a], axis))
            return a;
    return -1;
}

bool has_room(const Shape *shape, Axis axis) {
    int64_t elements = axis.length;
    for (int a = 0; a < shape->rank; a++)
        elements *= shape->axes[a].length ? shape->axes[a].length : 1;
    return shape->rank < MOST_AXES && elements <= MOST_TILE_ELEMENTS;
}

Shape with_axis(Shape shape, int at, Axis axis) {
    for (int a = shape.rank++; a > at; a--)
        shape.axes[a] = shape.axes[a - 1];
    shape.axes[at] = axis;
    return shape;
}

Shape without_axis(Shape shape, int at) {
    shape.rank--;
    for (int a = at; a < shape.rank; a++)
        shape.axes[a] = shape.axes[a + 1];
    return shape;
}

Axis sized_axis(Generator *g, const Shape *shape) {
    Axis axis = g->known[DRAW(KNOWN_AXES)];
    bool repeats = CHANCE(10);
    Lottery lottery = start_lottery(g);
    for (int i = 0; i < g->counters.count; i++) {
        const Counter *counter = &g->counters.items[i];
        if (counter->axis.span && !counter->axis.unsized &&
            (repeats || find_axis(shape, counter->axis) < 0))
            offer(&lottery, i, counter->identity);
    }
    if (CHANCE(50) && lottery.chosen >= 0)
        axis = g->counters.items[lottery.chosen].axis;
    return has_room(shape, axis) ? axis : known_axis(g, 1);
}

Shape any_shape(Generator *g) {
    Shape shape = {0};
    if (!g->in_program)
        return shape;
    Scope outer = enter_scope(g->choices, MARK_OTHER);
    int known = g->scalar || g->large ? CHANCE(10) : NUMBER_OF(0, 0, 0, 1, 1, 2);
    for (int i = 0; i < g->counters.count + known; i++) {
        Axis axis = i < g->counters.count ? g->counters.items[i].axis : g->known[DRAW(KNOWN_AXES)];
        if (i < g->counters.count && (!axis.span || ODDLY(20)))
            continue;
        int at = ODDLY(25) ? DRAW(shape.rank + 1) : shape.rank;
        if (shape.rank < 4 && has_room(&shape, axis))
            shape = with_axis(shape, at, axis);
    }
    leave_scope(g->choices, outer);
    return shape;
}

const char *join(Generator *g, const char *const *items, int count) {
    Text text = {.context = g->context};
    for (int i = 0; i < count; i++)
        text_print(&text, "%s%s", i ? ", " : "", items[i]);
    return text_string(&text);
}

const char *shape_text(Generator *g, const Shape *shape) {
    const char *items[MOST_AXES];
    for (int a = 0; a < shape->rank; a++)
        items[a] = shape->axes[a].span ? shape->axes[a].span : shape->axes[a].extent.text;
    return TEXT("(%s%s)", join(g, items, shape->rank), shape->rank == 1 ? "," : "");
}

const char *axis_text(Generator *g, const Shape *shape, int axis) {
    return TEXT("%d", CHANCE(40) ? axis - shape->rank : axis);
}

const char *align(Generator *g, const char *text, const Shape *from, const Shape *to) {
    const char *order[MOST_AXES], *indexes[MOST_AXES];
    bool taken[MOST_AXES] = {0}, moved = false;
    int found = 0, count = 0;
    for (int t = 0; t < to->rank; t++) {
        int f = 0;
        while (f < from->rank && (taken[f] || !same_axis(from->axes[f], to->axes[t])))
            f++;
        if (f < from->rank) {
            taken[f] = true;
            moved |= f != found;
            order[found++] = TEXT("%d", f);
        }
        if (found > 0)
            indexes[count++] = f < from->rank ? ":" : "None";
    }
    if (found < from->rank)
        return NULL;
    if (moved)
        text =
            found == 2 ? TEXT("%s.T", text) : TEXT("%s.transpose(%s)", text, join(g, order, found));
    return count == found ? text : TEXT("%s[%s]", text, join(g, indexes, count));
}

const char *align_and_broadcast(Generator *g, const char *text, const Shape *from,
                                const Shape *to) {
    text = align(g, text, from, to);
    if (!text || from->rank == to->rank)
        return text;
    return TEXT("broadcast_to(%s, %s)", text, shape_text(g, to));
}
