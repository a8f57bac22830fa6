/* Indexes of every form, and loads. Any index is safe, so these only aim to be mostly inside. */
#include "generator.h"

/* A name or a literal, so that `i : i + 4` has a known length. */
static const char *simple_integer(Generator *g) {
    Lottery lottery = start_lottery(g);
    for (int i = 0; i < g->counters.count; i++)
        if (!g->counters.items[i].axis.unsized)
            offer(&lottery, i, g->counters.items[i].identity);
    if (!CHANCE(70) || lottery.chosen < 0)
        return TEXT("%d", DRAW(4));
    const Counter *counter = &g->counters.items[lottery.chosen];
    return counter->axis.span ? TEXT("%s.start", counter->name) : counter->name;
}

static const char *stored_indexes(Generator *g, const Shape *shape) {
    ElementType type =
        (ElementType)NUMBER_OF(TYPE_I64, TYPE_I32, TYPE_I32, TYPE_I8, TYPE_U8, TYPE_U32, TYPE_I16);
    if (!g->in_program)
        return TEXT("(%s %% 7)", scalar_parameter(g, type));
    Indexes indexes = any_indexes(g, shape);
    Tensor *tensor = new_tensor(g, "I", type, &indexes);
    tensor->fill = FILL_INDEX;
    return TEXT("%s[%s]", tensor->name, join(g, indexes.texts, indexes.count));
}

static const char *span_property(Generator *g) {
    Axis axis = sized_axis(g, &(Shape){0});
    if (!axis.span)
        return axis.extent.text;
    return CHANCE(50) ? TEXT("len(%s)", axis.span) : TEXT("%s.stop", axis.span);
}

static const char *compound_integer(Generator *g) {
    int form = DRAW(12);
    const char *a = simple_integer(g);
    int amount = 1 + DRAW(3);
    switch (form) {
    case 0:
        return TEXT("(%s + %d)", a, amount);
    case 1:
        return a[0] > '9' ? TEXT("(%s - %d)", a, amount) : a;
    case 2:
        return TEXT("(%d * %s + %s)", amount, a, simple_integer(g));
    case 3:
        return TEXT("(%s // %d)", a, amount + 1);
    case 4:
    case 5:
        return TEXT("(%s %% %d)", a, amount + 1);
    case 6:
        return TEXT("(%s - 1 - %s)", g->dimensions[DRAW(PINNED_DIMENSION)].text, a);
    case 7:
        return TEXT("min(%s, %s)", a, span_property(g));
    case 8:
        return span_property(g);
    case 9:
        return TEXT("(%s %% %s)", a, g->dimensions[DRAW(PINNED_DIMENSION)].text);
    default:
        return TEXT("i64(%s)", stored_indexes(g, &(Shape){0}));
    }
}

const char *small_integer(Generator *g) {
    Scope outer = enter_scope(g->choices, MARK_OTHER);
    const char *text = CHANCE(40) ? compound_integer(g) : simple_integer(g);
    leave_scope(g->choices, outer);
    return text;
}

const char *ramp(Generator *g, Axis axis) {
    return axis.span ? TEXT("%s.index", axis.span) : TEXT("arange(%s)", axis.extent.text);
}

static const char *affine_tile(Generator *g, const Shape *shape) {
    Text sum = {.context = g->context};
    for (int a = 0; a < shape->rank; a++) {
        const char *sign = a == 0 ? "" : CHANCE(20) ? " - " : " + ";
        const char *factor = ONE_OF("", "", "", "", "2 * ", "3 * ");
        text_print(&sum, "%s%s%s", sign, factor, ramp(g, shape->axes[a]));
        for (int later = a + 1; later < shape->rank; later++)
            text_print(&sum, "%s, None%s", later == a + 1 ? "[:" : "",
                       later == shape->rank - 1 ? "]" : "");
    }
    if (CHANCE(40)) {
        const char *sign = ONE_OF("+", "-");
        text_print(&sum, " %s %s", sign, small_integer(g));
    }
    return TEXT("(%s)", text_string(&sum));
}

static const char *index_tile_form(Generator *g, const Shape *shape) {
    int form = DRAW(16);
    if (form == 13 || form == 14)
        return stored_indexes(g, shape);
    if (form == 15)
        return expression(g, (Want){CHANCE(50) ? TYPE_I32 : TYPE_I64, *shape, 0, false});
    const char *affine = affine_tile(g, shape);
    const char *dimension = g->dimensions[DRAW(PINNED_DIMENSION)].text;
    switch (form) {
    case 6:
        return TEXT("(%s // %d)", affine, 2 + DRAW(3));
    case 7:
        return TEXT("(%s %% %d)", affine, 2 + DRAW(7));
    case 8:
        return TEXT("(%s %s %s)", affine, ONE_OF("%", "//"), dimension);
    case 9:
        return TEXT("clip(%s, 0, %s - 1)", affine, dimension);
    case 10:
        return TEXT("(%s - 1 - %s)", dimension, affine);
    case 11:
        return TEXT("(%s %s)", affine,
                    ONE_OF("^ 1", "& 6", ">> 1", "<< 1", "* 4294967296", "+ 4294967296",
                           "* 4611686018427387904", "+ 2147483640"));
    case 12:
        return TEXT("%s(%s * 5)", ONE_OF("i32", "u8", "i8"), affine);
    default:
        return affine;
    }
}

const char *index_tile(Generator *g, const Shape *shape) {
    if (shape->rank == 0)
        return small_integer(g);
    Scope outer = enter_scope(g->choices, MARK_OTHER);
    const char *text = index_tile_form(g, shape);
    leave_scope(g->choices, outer);
    return text;
}

void insert_index(Indexes *indexes, int at, const char *text, Size extent) {
    for (int i = indexes->count++; i > at; i--) {
        indexes->texts[i] = indexes->texts[i - 1];
        indexes->extents[i] = indexes->extents[i - 1];
    }
    indexes->texts[at] = text;
    indexes->extents[at] = extent;
}

static Size near_size(Generator *g, Size size) {
    if (CHANCE(50))
        return g->dimensions[DRAW(DIMENSION_COUNT)];
    int factor = 1 + DRAW(2), added = DRAW(3);
    return (Size){TEXT("%d * %s + %d", factor, size.text, added), factor * size.value + added};
}

static const char *span_index(Generator *g, Axis axis) {
    switch (ODDLY(25) ? DRAW(6) : -1) {
    case 0:
        return TEXT("%s + %d", axis.span, 1 + DRAW(2));
    case 1:
        return TEXT("%s - %d", axis.span, 1 + DRAW(2));
    case 2:
        return TEXT("2 * %s + %d", axis.span, DRAW(2));
    case 3:
        return TEXT("-1 * %s + (%s - 1)", axis.span, axis.extent.text);
    case 4:
        return TEXT("%s + %s", axis.span, g->dimensions[DRAW(DIMENSION_COUNT)].text);
    default:
        return axis.span;
    }
}

const char *axis_index(Generator *g, Axis axis, Size *extent, bool whole_allowed) {
    bool fitted = !ODDLY(25);
    *extent = fitted ? axis.extent : near_size(g, axis.extent);
    if (axis.span)
        return span_index(g, axis);
    if (fitted && whole_allowed)
        return ":";
    const char *start = CHANCE(40) ? simple_integer(g) : "0", *length = axis.extent.text;
    if (CHANCE(20))
        return TEXT("%s:%s + 2 * %s:2", start, start, length);
    return start[0] == '0' ? TEXT("0:%s", length) : TEXT("%s:%s + %s", start, start, length);
}

/* Scalar indexes, mostly the loops' own counters. They play no part in the rules for the others. */
static void add_scalar_indexes(Generator *g, Indexes *indexes) {
    int most = indexes->count > 3 ? indexes->count : indexes->count > 1 ? indexes->count + 1 : 3;
    for (int i = g->counters.count - 1; i >= 0 && indexes->count < most; i--) {
        const Counter *counter = &g->counters.items[i];
        if (!counter->axis.span && CHANCE(i == g->counters.count - 1 ? 85 : 55))
            insert_index(indexes, DRAW(indexes->count + 1), counter->name, counter->axis.extent);
    }
    if (indexes->count == 0 || (indexes->count < most && ODDLY(12))) {
        int at = DRAW(indexes->count + 1);
        Size extent = CHANCE(50) ? g->dimensions[DRAW(DIMENSION_COUNT)] : literal_size(g, 4);
        insert_index(indexes, at, small_integer(g), extent);
    }
}

static bool repeats_a_span(const Shape *shape) {
    for (int a = 0; a < shape->rank; a++)
        if (shape->axes[a].span && find_axis(shape, shape->axes[a]) != a)
            return true;
    return false;
}

static void add_tile_indexes(Generator *g, Indexes *indexes, Shape shape) {
    Size extent = CHANCE(40) ? g->dimensions[DRAW(DIMENSION_COUNT)] : shape.axes[0].extent;
    insert_index(indexes, indexes->count, index_tile(g, &shape), extent);
    if (!CHANCE(30))
        return;
    if (shape.rank > 1 && CHANCE(60))
        shape = without_axis(shape, 0);
    insert_index(indexes, indexes->count, index_tile(g, &shape), shape.axes[0].extent);
}

/* One run of axes may come from integer tiles. */
Indexes any_indexes(Generator *g, const Shape *shape) {
    int first = 0, end = 0;
    if (repeats_a_span(shape)) {
        end = shape->rank;
    } else if (shape->rank > 0 && ODDLY(18)) {
        first = DRAW(shape->rank);
        end = first + 1 + DRAW(shape->rank - first);
    }
    Indexes indexes = {0};
    Shape run = {0};
    for (int a = 0; a < shape->rank; a++) {
        if (a >= first && a < end) {
            run = with_axis(run, run.rank, shape->axes[a]);
            if (a == end - 1)
                add_tile_indexes(g, &indexes, run);
        } else {
            Size extent;
            const char *text = axis_index(g, shape->axes[a], &extent, true);
            insert_index(&indexes, indexes.count, text, extent);
        }
    }
    add_scalar_indexes(g, &indexes);
    return indexes;
}

/* Prefers what an earlier loop wrote, which nothing else may show. */
static Tensor *earlier_tensor(Generator *g, Want want) {
    Lottery lottery = start_lottery(g);
    for (int i = 0; i < g->tensors.count; i++) {
        const Tensor *tensor = g->tensors.items[i];
        if (tensor->readable && tensor->type == want.type && tensor->rank >= want.shape.rank &&
            (want.rough || !tensor->rough))
            offer(&lottery, i, tensor->identity);
    }
    if (lottery.chosen < 0 || repeats_a_span(&want.shape))
        return NULL;
    Tensor *tensor = g->tensors.items[lottery.chosen];
    return CHANCE(tensor->output ? 70 : 25) ? tensor : NULL;
}

static const char *load_again(Generator *g, const Tensor *tensor, const Shape *shape) {
    Indexes indexes = {0};
    Size unused;
    for (int a = 0; a < shape->rank; a++)
        insert_index(&indexes, a, axis_index(g, shape->axes[a], &unused, false), (Size){0});
    while (indexes.count < tensor->rank) {
        int at = DRAW(indexes.count + 1);
        insert_index(&indexes, at, simple_integer(g), (Size){0});
    }
    return TEXT("%s[%s]", tensor->name, join(g, indexes.texts, indexes.count));
}

const char *load(Generator *g, Want want) {
    const Tensor *earlier = earlier_tensor(g, want);
    if (earlier)
        return load_again(g, earlier, &want.shape);
    Indexes indexes = any_indexes(g, &want.shape);
    Tensor *tensor = new_tensor(g, "X", want.type, &indexes);
    tensor->readable = true;
    return TEXT("%s[%s]", tensor->name, join(g, indexes.texts, indexes.count));
}
