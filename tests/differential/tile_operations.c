/* Expressions that move, fold or contract the axes of tiles. A form gives NULL where it does not
 * apply. */
#include "generator.h"

static const char *shaped(Generator *g, Want want, Shape shape) {
    return expression(g, operand_of(want, want.type, shape));
}

static Shape replacing(Shape shape, int at, Axis axis) {
    shape.axes[at] = axis;
    return shape;
}

static const char *transposition(Generator *g, Want want, int axis) {
    int last = want.shape.rank - 1;
    Shape swapped =
        replacing(replacing(want.shape, axis, want.shape.axes[last]), last, want.shape.axes[axis]);
    const char *text = shaped(g, want, swapped), *order[MOST_AXES];
    for (int a = 0; a <= last; a++)
        order[a] = TEXT("%d", a == axis ? last : a == last ? axis : a);
    if (axis == last - 1)
        return TEXT("%s.T", text);
    return TEXT("%s.transpose(%s)", text, join(g, order, last + 1));
}

/* Splits a known axis, or joins it with the next. */
static const char *reshape(Generator *g, Want want, int axis) {
    Shape from = want.shape;
    int length = from.axes[axis].length, factor = NUMBER_OF(2, 3, 4, 8);
    if (axis + 1 < from.rank && !from.axes[axis + 1].span) {
        length *= from.axes[axis + 1].length;
        from = without_axis(from, axis + 1);
    }
    while (length % factor)
        factor--;
    from = replacing(from, axis, known_axis(g, length / factor));
    if (factor > 1)
        from = with_axis(from, axis + DRAW(2), known_axis(g, factor));
    return TEXT("%s.reshape%s", shaped(g, want, from), shape_text(g, &want.shape));
}

static const char *joining(Generator *g, Want want, int axis) {
    int length = want.shape.axes[axis].length, count = 2;
    const char *parts[4];
    bool stacks = length >= 2 && length <= COUNT_OF(parts) && !CHANCE(30);
    if (stacks) {
        for (count = 0; count < length; count++)
            parts[count] = shaped(g, want, without_axis(want.shape, axis));
    } else {
        int first = (length / 2 + DRAW(length + 1)) % (length + 1);
        parts[0] = shaped(g, want, replacing(want.shape, axis, known_axis(g, first)));
        parts[1] = shaped(g, want, replacing(want.shape, axis, known_axis(g, length - first)));
    }
    return TEXT("%s((%s), %s)", stacks ? "stack" : "concatenate", join(g, parts, count),
                axis_text(g, &want.shape, axis));
}

const char *reshaping(Generator *g, Want want) {
    if (want.shape.rank == 0)
        return NULL;
    int axis = DRAW(want.shape.rank), form = DRAW(6);
    if (form >= 2 && !want.shape.axes[axis].span)
        return form < 4 ? reshape(g, want, axis) : joining(g, want, axis);
    if (axis < want.shape.rank - 1)
        return transposition(g, want, axis);
    const char *text = broadcastable(g, operand_of(want, want.type, want.shape));
    return TEXT("broadcast_to(%s, %s)", text, shape_text(g, &want.shape));
}

static const char *indexed_at(Generator *g, const char *tile, int axis, const char *index) {
    const char *items[MOST_AXES + 1];
    for (int a = 0; a < axis; a++)
        items[a] = ":";
    items[axis] = index;
    return TEXT("%s[%s]", tile, join(g, items, axis + 1));
}

const char *tile_indexing(Generator *g, Want want) {
    int axis = DRAW(want.shape.rank + 1), form = DRAW(4);
    if (form == 0 || axis == want.shape.rank) {
        Axis dropped = sized_axis(g, &want.shape);
        const char *tile = shaped(g, want, with_axis(want.shape, axis, dropped));
        return indexed_at(g, tile, axis, small_integer(g));
    }
    Axis given = want.shape.axes[axis];
    Shape others = without_axis(want.shape, axis);
    Axis source = sized_axis(g, &others);
    const char *tile = shaped(g, want, with_axis(others, axis, source));
    if (form == 1 && !source.span && !given.span)
        return indexed_at(g, tile, axis, axis_index(g, given, &(Size){0}, false));
    if (form < 3)
        return indexed_at(g, tile, axis, index_tile(g, &(Shape){1, {given}}));
    const char *indexes = index_tile(g, &want.shape);
    return TEXT("take_along_axis(%s, %s, %s)", tile, indexes, axis_text(g, &want.shape, axis));
}

static ElementType sum_type(ElementType type) {
    if (is_float(type))
        return is_narrow_float(type) ? TYPE_F32 : type;
    return type == TYPE_U64 ? TYPE_U64 : TYPE_I64;
}

/* The wanted type, or now and then a narrower one of its kind. */
static ElementType term_type(Generator *g, ElementType type) {
    if (!CHANCE(30))
        return type;
    if (is_float(type))
        return (ElementType)NUMBER_OF(TYPE_F16, TYPE_BF16, TYPE_F16, TYPE_BF16, TYPE_F8E4M3,
                                      TYPE_F8E5M2);
    return (ElementType)NUMBER_OF(TYPE_I8, TYPE_I8, TYPE_U8, TYPE_I16, TYPE_I32);
}

static const char *fold(Generator *g, Want want, Want operand, const char *name) {
    int at = want.shape.rank - DRAW(want.shape.rank + 1);
    operand.shape = with_axis(want.shape, at, sized_axis(g, &want.shape));
    const char *axes = axis_text(g, &operand.shape, at);
    if (CHANCE(15) && (want.shape.rank == 0 || strncmp(name, "arg", 3) != 0)) {
        int second = at + 1 + DRAW(operand.shape.rank - at);
        operand.shape = with_axis(operand.shape, second, sized_axis(g, &operand.shape));
        axes = want.shape.rank == 0 ? "" : TEXT("(%d, %d)", at, second);
    } else if (CHANCE(15)) {
        return indexed_at(g, TEXT("%s.%s(%s, keepdims=True)", expression(g, operand), name, axes),
                          at, "0");
    }
    return TEXT("%s.%s(%s)", expression(g, operand), name, axes);
}

/* In `default` math a zero may have either sign, so the two must not be told apart. */
static Want ordered(Generator *g, Want want) {
    ElementType type = number_type(g);
    return exact(operand_of(want, g->precise || !is_float(type) ? type : TYPE_I16, want.shape));
}

const char *reduction(Generator *g, Want want) {
    Want operand = operand_of(want, want.type, want.shape);
    if (want.type == TYPE_BOOL)
        return fold(g, want, operand, ONE_OF("any", "all"));
    int form = DRAW(8);
    if (form == 3 || form == 4)
        return fold(g, want, operand, form == 3 ? "max" : "min");
    if (form == 5) {
        operand = ordered(g, want);
        return cast(g, fold(g, want, operand, ONE_OF("argmax", "argmin")), TYPE_I64, want.type);
    }
    const char *name = "sum";
    if (form == 6 && (g->precise || !is_float(want.type)))
        name = "prod";
    if (form == 7 && is_float(want.type) && (g->precise || want.rough))
        name = "mean";
    operand.type = is_integer(want.type) && CHANCE(10) ? TYPE_BOOL : term_type(g, want.type);
    return cast(g, fold(g, want, operand, name), sum_type(operand.type), want.type);
}

static const char *scan(Generator *g, Want want, const char *axis) {
    const char *helper = new_name(g, "combine"), *tile = shaped(g, want, want.shape);
    if (CHANCE(30) && (g->precise || is_integer(want.type))) {
        text_print(&g->helpers, "def %s(a, b):\n    return a[0] * b[0], a[1] * b[0] + b[1]\n\n",
                   helper);
        return TEXT("scan(%s, (%s, %s), %s)[1]", helper, tile, shaped(g, want, want.shape), axis);
    }
    const char *body = is_float(want.type) ? ONE_OF("maximum(a, b)", "b if b == b else a")
                                           : ONE_OF("a + b", "a ^ b", "where(b == 0, a, b)");
    text_print(&g->helpers, "def %s(a, b):\n    return %s\n\n", helper, body);
    return TEXT("scan(%s, %s, %s)", helper, tile, axis);
}

const char *along_axis(Generator *g, Want want) {
    if (want.shape.rank == 0 || want.type == TYPE_BOOL)
        return NULL;
    int at = want.shape.rank - 1 - DRAW(want.shape.rank);
    if (want.shape.axes[at].unsized)
        return NULL;
    const char *axis = axis_text(g, &want.shape, at);
    switch (DRAW(4)) {
    case 0:
        return cast(g, TEXT("%s.cumsum(%s)", shaped(g, want, want.shape), axis),
                    sum_type(want.type), want.type);
    case 1:
        return scan(g, want, axis);
    case 2:
        return TEXT("sort(%s, %s)", shaped(g, want, want.shape), axis);
    default: {
        Want keys = exact(operand_of(want, number_type(g), want.shape));
        return cast(g, TEXT("argsort(%s, %s)", expression(g, keys), axis), TYPE_I64, want.type);
    }
    }
}

static ElementType product_type(ElementType type) {
    if (element_bytes(type) >= 4)
        return type;
    return is_float(type) ? TYPE_F32 : TYPE_I32;
}

/* Mostly a load, maybe transposed: the forms that get packed, forwarded and staged. */
static const char *factor(Generator *g, Want want) {
    if (!CHANCE(35))
        want.depth = 0;
    if (want.shape.rank >= 2 && CHANCE(30))
        return transposition(g, want, want.shape.rank - 2);
    return expression(g, want);
}

static void matrix_factors(Generator *g, Want terms, Axis axis, const char *texts[2]) {
    Want left = terms, right = terms;
    int rank = terms.shape.rank;
    if (rank < 2) {
        bool matrix_first = !CHANCE(50);
        left.shape = matrix_first ? with_axis(terms.shape, rank, axis) : (Shape){1, {axis}};
        right.shape = matrix_first ? (Shape){1, {axis}} : with_axis(terms.shape, 0, axis);
    } else {
        left.shape = replacing(terms.shape, rank - 1, axis);
        right.shape = replacing(terms.shape, rank - 2, axis);
        Shape *unbatched = CHANCE(25) ? &left.shape : &right.shape;
        while (unbatched->rank > 2 && !CHANCE(35))
            *unbatched = without_axis(*unbatched, 0);
    }
    bool rounds = terms.type == TYPE_F32 && CHANCE(25);
    for (int side = 0; side < 2; side++) {
        Want want = side ? right : left;
        texts[side] = rounds ? TEXT("tf32(%s)", factor(g, exact(want))) : factor(g, want);
    }
}

const char *contract_over(Generator *g, Want want, Axis axis, const char *onto) {
    Want terms = operand_of(want, term_type(g, want.type), want.shape);
    const char *texts[2], *text;
    ElementType type = product_type(terms.type);
    if (has_room(&want.shape, axis) && CHANCE(20)) {
        int at = want.shape.rank - DRAW(want.shape.rank + 1);
        terms.shape = with_axis(want.shape, at, axis);
        operand_pair(g, terms, terms, texts);
        text = TEXT("(%s * %s).sum(%d)", texts[0], texts[1], at);
        type = sum_type(terms.type);
    } else {
        matrix_factors(g, terms, axis, texts);
        if (is_byte_float(terms.type) && !strcmp(g->target, "cuda") &&
            g->tolerance < element_table[TYPE_F16].tolerance)
            g->tolerance = element_table[TYPE_F16].tolerance; /* tensor cores keep few bits */
        if (onto && type == want.type && CHANCE(40))
            return TEXT("mma(%s, %s, %s)", texts[0], texts[1], onto);
        text = TEXT("(%s @ %s)", texts[0], texts[1]);
    }
    text = cast(g, text, type, want.type);
    return onto ? TEXT("(%s + %s)", onto, text) : text;
}

const char *contraction(Generator *g, Want want) {
    if (want.type == TYPE_BOOL)
        return NULL;
    Shape rows = want.shape.rank ? without_axis(want.shape, want.shape.rank - 1) : want.shape;
    Axis axis = sized_axis(g, &rows);
    const char *onto = CHANCE(30) ? shaped(g, want, want.shape) : NULL;
    return contract_over(g, want, axis, onto);
}
