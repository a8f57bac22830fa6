/* Kernels that multiply by weights in a random packed format, or by plain small integers. */
#include "generator.h"

typedef struct {
    const char *text;
    ElementType type;
} Codes;

typedef struct {
    Tensor *weights;
    int bytes;
    bool flat; /* a row's blocks lie along one axis */
    int shift; /* of all blocks along that axis */
    const char *column;
} Format;

Tensor *named_tensor(Generator *g, const char *name, ElementType type, int rank,
                     const Size *extents) {
    Indexes indexes = {0};
    for (int a = 0; a < rank; a++)
        insert_index(&indexes, a, ":", extents[a]);
    Tensor *tensor = new_tensor(g, name, type, &indexes);
    if (is_integer(type))
        tensor->fill = (Fill)NUMBER_OF(FILL_WILD, FILL_EXTREME, FILL_EXTREME, FILL_REAL);
    return tensor;
}

static const char *some_bytes(Generator *g, const Format *format, int count) {
    int step = count * 2 <= format->bytes && CHANCE(5) ? 2 : 1;
    int at = DRAW(format->bytes - (count - 1) * step), end = at + (count - 1) * step + 1;
    const char *name = format->weights->name;
    if (format->flat)
        return TEXT("%s[%s, %d * b + %d : %d * b + %d : %d]", name, format->column, format->bytes,
                    at + format->shift, format->bytes, end + format->shift, step);
    return TEXT("%s[%s, b, %d:%d:%d]", name, format->column, at, end, step);
}

static Codes any_codes(Generator *g, const Format *format, int count, int depth);

static Codes packed_codes(Generator *g, const Format *format, int count) {
    int bits = NUMBER_OF(4, 8, 2, 1), each = 8 / bits, mask = (1 << bits) - 1;
    if (count % (4 * each))
        return (Codes){some_bytes(g, format, count), TYPE_U8};
    const char *bytes = some_bytes(g, format, count / each);
    switch (DRAW(4)) {
    case 0:
        return (Codes){TEXT("(%s[:, None, :] >> %d * arange(%d)[:, None] & %d).reshape(n, -1)",
                            bytes, bits, each, mask),
                       TYPE_U8};
    case 1:
        return (Codes){TEXT("(%s[:, :, None] >> %d * arange(%d) & %d).reshape(n, -1)", bytes, bits,
                            each, mask),
                       TYPE_U8};
    case 2:
        return (Codes){
            TEXT("(%s.view(i32)[:, :, None] << %d - %d * arange(%d) >> %d).reshape(n, -1)", bytes,
                 32 - bits, bits, 4 * each, 32 - bits),
            TYPE_I32};
    default:
        return (Codes){
            TEXT("where(repeat(%s, %d, -1) & u8(1 << arange(%d) %% 8) != 0, u8(%d), u8(0))", bytes,
                 each, count, NUMBER_OF(16, 4, 3, 255)),
            TYPE_U8};
    }
}

static Codes looked_up(Generator *g, Codes index) {
    int count = NUMBER_OF(16, 4, 16, 32), most = NUMBER_OF(128, 12, 128, 1000);
    ElementType type = most > 128 ? TYPE_I16 : TYPE_I8;
    if (CHANCE(20)) {
        Size length = literal_size(g, count - DRAW(2));
        const char *table = named_tensor(g, "Table", type, 1, &length)->name;
        return (Codes){TEXT("%s[%s & %d]", table, index.text, count - 1), type};
    }
    const char *name = new_name(g, "TABLE");
    text_print(&g->helpers, "%s = array([%d", name, -most);
    for (int i = 1; i < count; i++)
        text_print(&g->helpers, ", %d", most - 1 - DRAW(2 * most));
    text_print(&g->helpers, "], %s)\n", element_name(type));
    return (Codes){TEXT("%s[%s & %d]", name, index.text, count - 1), type};
}

static Codes joined_codes(Generator *g, const Format *format, int count, int depth, Codes whole) {
    int cut = CHANCE(70) ? count / 2 : 1 + DRAW(count - 1);
    const char *type = element_name(whole.type), *part = any_codes(g, format, cut, depth).text;
    if (CHANCE(60))
        return (Codes){TEXT("concatenate((%s(%s), %s[:, %d:]), -1)", type, part, whole.text, cut),
                       whole.type};
    const char *name = new_name(g, "t");
    LINE("%s = %s", name, whole.text);
    LINE("%s[:, %d:] = %s", name, count - cut, part);
    return (Codes){name, whole.type};
}

static Codes any_codes(Generator *g, const Format *format, int count, int depth) {
    if (!depth)
        return packed_codes(g, format, count);
    Codes a = any_codes(g, format, count, depth - 1);
    const char *type = element_name(a.type);
    int kind = DRAW(8);
    if (kind == 0) {
        ElementType to = (ElementType)NUMBER_OF(TYPE_I8, TYPE_I8, TYPE_U8, TYPE_I16, TYPE_I32);
        return (Codes){TEXT("%s(%s)", element_name(to), a.text), to};
    }
    if (kind == 1)
        return (Codes){TEXT("(i8(%s) - %d)", a.text, NUMBER_OF(8, 16, 1, 32, 127, 2)), TYPE_I8};
    if (kind == 2)
        return looked_up(g, a);
    if (kind == 3 && count > 1)
        return joined_codes(g, format, count, DRAW(depth), a);
    if (kind == 4) {
        const char *operation = ONE_OF(">>", "<<", "&", "^", "-", "+", "*", "//", "%", "|");
        int amount = operation[0] == operation[1] ? 1 + DRAW(7) : NUMBER_OF(8, 3, 63, 127, 16, 5);
        return (Codes){TEXT("(%s %s %d)", a.text, operation, amount), a.type};
    }
    const char *b = TEXT("%s(%s)", type, any_codes(g, format, count, DRAW(depth)).text);
    if (kind == 5)
        return (Codes){TEXT("(%s | %s << %d)", a.text, b, NUMBER_OF(4, 2, 1)), a.type};
    if (kind == 6)
        return (Codes){TEXT("(%s %s %s)", a.text, ONE_OF("+", "-", "*", "^"), b), a.type};
    if (CHANCE(50))
        return (Codes){TEXT("%s(%s, %s)", ONE_OF("minimum", "maximum"), a.text, b), a.type};
    return (Codes){TEXT("where(%s > 1, -%s, abs(%s))", b, a.text, a.text), a.type};
}

static const char *float_codes(Generator *g) {
    if (CHANCE(50))
        return TEXT("f32(%s(w) %s)", ONE_OF("bf16", "f16", "f32"), ONE_OF("- 8", "+ 250", "- 0.5"));
    return TEXT("array([-1.5, 0.3, -0.0, 7.1, 1e-3, 2, -3, 0.7], f32)[w & %d]", NUMBER_OF(7, 15));
}

/* One number for each row of weights. Only precise math can tell what a wild float leads to. */
static const char *any_scale(Generator *g, const Format *format, bool whole) {
    if (CHANCE(25)) {
        bool across = CHANCE(50);
        Size extents[] = {g->dimensions[1 + across], g->dimensions[2 - across]};
        ElementType type = whole ? TYPE_I8 : (ElementType)NUMBER_OF(TYPE_F16, TYPE_F32, TYPE_BF16);
        Tensor *scales = named_tensor(g, "Scale", type, 2, extents);
        scales->fill = whole || g->precise ? scales->fill : FILL_SMALL;
        return TEXT("%s[%s]", scales->name, across ? "b, n" : "n, b");
    }
    if (!whole && g->precise && CHANCE(60))
        return TEXT("f32(%s.view(f16)[:, 0])", some_bytes(g, format, 2));
    return TEXT("%s(%s[:, 0])", whole ? "i32" : "f32", any_codes(g, format, 1, DRAW(2)).text);
}

static void decoding_kernel(Generator *g) {
    Size *sizes = g->dimensions;
    int count = NUMBER_OF(32, 32, 16, 8, 64, 7, 36), groups = NUMBER_OF(1, 1, 2, 3);
    Format format = {.bytes = count + NUMBER_OF(2, 0, 1, 16), .column = "n"};
    format.flat = CHANCE(15);
    Size row[] = {sizes[1], sizes[2], literal_size(g, format.bytes)};
    if (format.flat)
        row[1] = (Size){TEXT("%d * K", format.bytes), format.bytes * sizes[2].value};
    format.weights = named_tensor(g, "W", TYPE_U8, 3 - format.flat, row);
    if (format.flat && CHANCE(50)) /* the last block ends outside */
        format.shift = 1 + DRAW(5);
    if (CHANCE(20))
        format.column = ONE_OF("N - 1 - n", "n.index // 2", "n + 1", "2 * n.index - 3");
    ElementType type = (ElementType)NUMBER_OF(TYPE_I8, TYPE_I8, TYPE_F32, TYPE_U8, TYPE_I16);
    Size terms[] = {sizes[0], sizes[2], literal_size(g, groups * count)};
    Tensor *x = named_tensor(g, "X", type, 3, terms);
    bool whole = type != TYPE_F32 && CHANCE(50), by_row = CHANCE(15), twice = CHANCE(20);
    if (type == TYPE_F32 && !g->precise)
        x->fill = FILL_SMALL;
    Tensor *y = named_tensor(g, "Y", whole ? TYPE_I32 : TYPE_F32, 2, sizes);
    y->output = true;

    LINE("for m, n in parallel(%s, tiles(N)):", by_row ? "M" : "tiles(M)");
    g->indent++;
    LINE("acc, other = %s, 0", CHANCE(20) ? TEXT("%s[m, n]", y->name) : "0");
    LINE("for b in %s:", ONE_OF("range(K)", "range(K)", "range(1, K, 2)", "reversed(range(K))"));
    g->indent++;
    for (int i = 0; i <= twice; i++) {
        const char *codes = any_codes(g, &format, count, DRAW(4)).text;
        const char *scale = any_scale(g, &format, whole), *sum = i ? "other" : "acc";
        const char *factor = TEXT("%s[m, b, %d * j : %d * j + %d]", x->name, count, count, count);
        LINE("for j in %s(%d):", ONE_OF("range", "unroll"), groups);
        g->indent++;
        LINE("w = %s", codes);
        if (groups > 1 && CHANCE(40))
            LINE("w = w & 15 if j == 0 else w >> j");
        if (type == TYPE_F32 && CHANCE(30))
            LINE("w = %s", float_codes(g));
        if (type == TYPE_F32 && CHANCE(70))
            LINE("%s += %s @ (f32(w) * %s[:, None]%s).T", sum, factor, scale, ONE_OF("", " - 3"));
        else if (type != TYPE_F32 && whole && CHANCE(25))
            LINE("%s += %s @ (i32(w) - %s[:, None]).T", sum, factor, scale);
        else if (type != TYPE_F32 && !whole && CHANCE(25))
            LINE("%s += f32((i32(%s)[..., None, :] * w).sum(-1)) * %s", sum, factor, scale);
        else
            LINE("%s += %s(%s) * %s", sum, whole ? "i32" : "f32",
                 by_row || CHANCE(70) ? TEXT("%s @ w.T", factor) : TEXT("(w @ %s.T).T", factor),
                 scale);
        if (CHANCE(20))
            LINE("%s -= %s(%s.sum(-1, keepdims=True)) * %s", sum, whole ? "i32" : "f32", factor,
                 scale);
        g->indent--;
    }
    g->indent--;
    LINE("%s[m, n] = acc + other", y->name);
}

/* A size that an index below `size` stays inside once it is divided, or not quite. */
static Size divided_size(Generator *g, Size size, int divisor) {
    if (CHANCE(50))
        return (Size){TEXT("cdiv(%s, %d)", size.text, divisor),
                      (size.value + divisor - 1) / divisor};
    return (Size){TEXT("%s // %d", size.text, divisor), size.value / divisor};
}

/* Codes of `bits` bits, with `each` in an element: along k, along n, or along a flat tensor. */
static const char *divided_codes(Generator *g, ElementType type, int bits, int each) {
    Size *sizes = g->dimensions, all = {"N * K", sizes[1].value * sizes[2].value};
    Size along_k = divided_size(g, sizes[2], each), flat = divided_size(g, all, each);
    int layout = DRAW(4);
    const Size extents[][2] = {{sizes[1], along_k},
                               {along_k, sizes[1]},
                               {sizes[2], divided_size(g, sizes[1], each)},
                               {flat}};
    const char *name = named_tensor(g, "W", type, layout == 3 ? 1 : 2, extents[layout])->name;
    const char *const places[] = {"k", "k", "n[:, None]", "(n[:, None] * K + k)"};
    const char *const loads[] = {"%s[n, k // %d]", "%s[k // %d, n].T", "%s[k, n // %d].T",
                                 "%s[(n[:, None] * K + k) // %d]"};
    return TEXT("(%s >> %s %% %d * %d & %d)", TEXT(loads[layout], name, each), places[layout], each,
                bits, (1 << bits) - 1);
}

/* The loop runs over the terms, and finds their codes and scales by dividing. */
static void dividing_kernel(Generator *g) {
    Size *sizes = g->dimensions;
    sizes[2].value = CHANCE(60) ? NUMBER_OF(128, 160, 256, 64) : DRAW(300);
    ElementType type = (ElementType)NUMBER_OF(TYPE_U8, TYPE_I32, TYPE_U16);
    int bits = NUMBER_OF(4, 4, 2, 3, 1), each = 8 * element_bytes(type) / bits;
    int group = NUMBER_OF(32, 16, 128, 64, 40, 512);
    const char *codes = divided_codes(g, type, bits, each);
    if (CHANCE(15)) {
        Tensor *floats =
            named_tensor(g, "Floats", CHANCE(50) ? TYPE_F8E4M3 : TYPE_F8E5M2, 2, sizes + 1);
        floats->fill = g->precise ? floats->fill : FILL_SMALL;
        codes = TEXT("%s[n, k]", floats->name);
    } else if (CHANCE(20)) {
        codes = TEXT("(%s * 17 // %d %% %d)", codes, NUMBER_OF(3, 9, 5, 81), NUMBER_OF(3, 7));
    }
    Tensor *x = named_tensor(g, "X", TYPE_F32, 2, (Size[]){sizes[0], sizes[2]});
    Tensor *scale = named_tensor(g, "Scale", CHANCE(50) ? TYPE_F16 : TYPE_F32, 2,
                                 (Size[]){sizes[1], divided_size(g, sizes[2], group)});
    Tensor *y = named_tensor(g, "Y", TYPE_F32, 2, sizes);
    y->output = true;
    if (!g->precise)
        x->fill = scale->fill = FILL_SMALL;
    LINE("for m, n in parallel(tiles(M), tiles(%s)):", ONE_OF("N", "N", "N, 20", "range(3, N)"));
    LINE("    acc, other = 0, 0");
    LINE("    for k in tiles(K%s):", g->precise ? ONE_OF(", 32", ", 64") : ONE_OF("", "", ", 64"));
    LINE("        w = (f32(%s)%s) * %s[n, k // %d]", codes, ONE_OF("", " - 8", " - 1"), scale->name,
         group);
    LINE("        acc += %s[m, k] @ (w%s).T", x->name, ONE_OF("", " - 3", " + 0.5"));
    if (CHANCE(20))
        LINE("        other += %s",
             CHANCE(70) ? TEXT("%s[m, k].sum(-1)[:, None]", x->name) : "w.sum(-1)");
    LINE("    %s[m, n] = acc + other", y->name);
}

/* Each a tile of `terms` for the rows n. Not all of these spellings keep a block together. */
static const char *row_of_codes(Generator *g, int terms, int group) {
    Size extents[] = {g->dimensions[1], literal_size(g, terms / 2)};
    const char *name = named_tensor(g, "W", TYPE_U8, 2, extents)->name;
    LINE("p = %s[n, :]%s", name, ONE_OF("", "", "", "[:, ::-1]"));
    switch (DRAW(6)) {
    case 5:
        LINE("q = zeros((n, %d), u8)", terms);
        LINE("q[:, %s], q[:, 1::2] = p & 15, p >> 4", CHANCE(80) ? "::2" : TEXT(":%d", terms / 2));
        return "q";
    case 0:
        return "stack((p >> 4, p & 15), -1).reshape(n, -1)";
    case 1:
        LINE("p = p.reshape(n, %s)", CHANCE(70) ? TEXT("-1, %d", group / 2) : "2, -1");
        return "concatenate((p & 15, p >> 4), -1).reshape(n, -1)";
    case 2:
        return TEXT("(repeat(p, 2, -1) >> arange(%d) %% 2 * 4 & 15)", terms);
    case 3:
        return TEXT("(p.reshape(n, -1, 1, %d) >> 4 * arange(2)[:, None] & 15).reshape(n, -1)",
                    NUMBER_OF(1, 4, group / 2));
    default:
        return TEXT("(%s[n, arange(%d) // 2] >> arange(%d) %% 2 * 4 & 7)", name, terms, terms);
    }
}

/* It decodes whole rows, with no loop. */
static void whole_row_kernel(Generator *g) {
    Size *sizes = g->dimensions;
    int group = NUMBER_OF(32, 16, 128, 24, 64), groups = (256 + DRAW(300)) / group + 1;
    int terms = group * groups;
    sizes[1].value %= 41;
    Tensor *x = named_tensor(g, "X", CHANCE(70) ? TYPE_F32 : TYPE_I8, 2,
                             (Size[]){sizes[0], literal_size(g, terms)});
    Tensor *scale =
        named_tensor(g, "Scale", x->type, 2, (Size[]){sizes[1], literal_size(g, groups)});
    Tensor *y = named_tensor(g, "Y", x->type == TYPE_F32 ? TYPE_F32 : TYPE_I32, 2, sizes);
    y->output = true;
    if (!g->precise && x->type == TYPE_F32)
        x->fill = scale->fill = FILL_SMALL;
    LINE("for m, n in parallel(tiles(M), tiles(N)):");
    g->indent++;
    const char *codes = row_of_codes(g, terms, group);
    LINE("w, s, x = i16(%s) - 8, %s[n, :], %s[m, :]", codes, scale->name, x->name);
    const char *scaled[] = {TEXT("w * repeat(s, %d, -1)", group),
                            TEXT("(w.reshape(n, -1, %d) * s[:, :, None]).reshape(n, -1)", group),
                            TEXT("(w.reshape(n, %d, -1) * s[:, None, :]).reshape(n, -1)", group),
                            TEXT("w * %s[n, arange(%d) // %d]", scale->name, terms, group),
                            TEXT("w * s[:, arange(%d) %% %d]", terms, groups)};
    LINE("w = %s", scaled[DRAW(COUNT_OF(scaled))]);
    if (CHANCE(20))
        LINE("x = x - x.max(-1, keepdims=True)");
    if (CHANCE(10))
        LINE("%s[m, n] = 1", y->name);
    LINE("%s[m, n] += %s", y->name, ONE_OF("x @ w.T", "(w @ x.T).T", "x @ w.T + x @ abs(w).T"));
}

static void integer_kernel(Generator *g) {
    Size *sizes = g->dimensions;
    sizes[2].value = CHANCE(50) ? 32 * (1 + DRAW(12)) : DRAW(400);
    const char *factors[2];
    for (int side = 0; side < 2; side++) {
        bool turned = CHANCE(side ? 50 : 15);
        Size extents[] = {sizes[2], sizes[side]};
        if (side == turned)
            extents[0] = sizes[side], extents[1] = sizes[2];
        ElementType type = (ElementType)NUMBER_OF(TYPE_I8, TYPE_I8, TYPE_U8, TYPE_I16);
        const char *name = named_tensor(g, "X", type, 2, extents)->name, *own = side ? "n" : "m";
        factors[side] =
            TEXT(side == turned ? "%s[%s, k]%s" : "%s[k, %s]%s", name, own, turned ? ".T" : "");
        if (CHANCE(30))
            factors[side] = TEXT("(%s %s)", factors[side], ONE_OF("& 15", ">> 1", "& 63", ">> 4"));
    }
    Tensor *y = named_tensor(g, "Y", TYPE_I32, 2, sizes);
    y->output = true;
    LINE("for m, n in parallel(tiles(M), tiles(N)):");
    LINE("    acc = 0");
    LINE("    for k in tiles(K%s):", ONE_OF("", "", ", 32", ", 6", ", 100"));
    if (CHANCE(40)) /* so it is no decoding loop */
        LINE("        %s[m, n] = acc", y->name);
    LINE("        acc += %s @ %s", factors[0], factors[1]);
    LINE("    %s[m, n] = acc", y->name);
}

void format_kernel_body(Generator *g) {
    g->ordinary = true;
    g->type_variable = false;
    g->tolerance = 1e-4;
    g->indent = 1;
    g->dimensions[0].value = NUMBER_OF(1, 1, 1, 2, 4, 7, 19);
    g->dimensions[1].value =
        CHANCE(70) ? 1 + DRAW(40) : 250 + DRAW(20) * (g->dimensions[0].value < 5);
    g->dimensions[2].value =
        CHANCE(65) || g->dimensions[1].value > 40 ? DRAW(6) : NUMBER_OF(17, 40, 70, 139);
    PUSH(g->context, g->unsized_spans, "n");
    (CHANCE(12)   ? whole_row_kernel
     : CHANCE(25) ? integer_kernel
     : CHANCE(33) ? dividing_kernel
                  : decoding_kernel)(g);
}
