/* Kernels that multiply matrices of narrow elements, at sizes that fill a matrix unit's registers:
 * with either layout, batches, taps, shared factors, starts and epilogues. */
#include "generator.h"

#include <string.h>

typedef struct {
    ElementType types[2], sum;
    bool whole;   /* K is one tile */
    bool batched; /* the first factor has an axis before its rows */
    bool tapped;
} Product;

static Tensor *tensor_of(Generator *g, const char *name, ElementType type, int rank,
                         const Size *extents) {
    Tensor *tensor = named_tensor(g, name, type, rank, extents);
    if (tensor->fill == FILL_SPECIAL) /* a sum that overflows has no one right value */
        tensor->fill = FILL_SMALL;
    return tensor;
}

static const char *any_factor(Generator *g, const Product *product, int side) {
    Size extents[4];
    const char *indexes[4];
    int rank = 0;
    if (product->batched && (!side || CHANCE(40))) {
        extents[rank] = literal_size(g, 2);
        indexes[rank++] = ":";
    }
    if (product->tapped && side) {
        extents[rank] = literal_size(g, 3);
        indexes[rank++] = "tap";
    }
    bool turned = CHANCE(side ? 50 : 20);
    for (int place = 0; place < 2; place++) {
        bool own = place == (side != turned);
        extents[rank] = g->dimensions[own ? side : 2];
        indexes[rank++] = !own              ? (product->whole ? ":" : "k")
                          : side            ? "n"
                          : product->tapped ? "m + tap - 1"
                          : !product->batched && CHANCE(20)
                              ? ONE_OF("m.index // 2", "M - m", "2 * m")
                              : "m";
    }
    ElementType type = product->types[side];
    ElementType held = is_float(type) && CHANCE(20)
                           ? (ElementType)NUMBER_OF(TYPE_F32, TYPE_F8E4M3, TYPE_I8)
                           : type;
    Tensor *tensor = tensor_of(g, "X", held, rank, extents);
    tensor->fill = is_float(type) ? FILL_SMALL : tensor->fill;
    const char *text = TEXT("%s[%s]%s", tensor->name, join(g, indexes, rank), turned ? ".T" : "");
    text = held == type ? text : TEXT("%s(%s)", element_name(type), text);
    if (CHANCE(75))
        return text;
    return TEXT("(%s %s)", text, is_float(type) ? ONE_OF("* 2", "+ 1") : ONE_OF("& 15", ">> 1"));
}

static void add_products(Generator *g, const Product *product, bool twice) {
    const char *left = any_factor(g, product, 0);
    LINE("a = %s", left);
    LINE("b = %s", any_factor(g, product, 1));
    LINE("%s",
         ONE_OF("acc += a @ b", "acc += a @ b", "acc += (b.T @ a.T).T", "acc = acc + 2 * (a @ b)"));
    if (twice && CHANCE(50))
        LINE("other += a @ %s", any_factor(g, product, 1));
    else if (twice)
        LINE("other += %s @ b", any_factor(g, product, 0));
}

/* Scales with the factor's own axis, and with k too if they come `before` the product. */
static const char *any_scale(Generator *g, int side, int block, bool before) {
    const char *own =
        TEXT("(%s // %d)", side ? "n" : "m", CHANCE(30) ? NUMBER_OF(8, 2, 24, 128) : 1);
    const char *depth =
        CHANCE(25) ? "0"
        : before
            ? TEXT("%s // %d", CHANCE(85) ? "k" : ONE_OF("(k + 8).index", "(k + 128).index"), block)
            : TEXT("k.start // %d", block);
    const char *indexes[] = {TEXT("%s%s", own, before || !side ? "[:, None]" : ""), depth};
    Size extents[] = {g->dimensions[side], literal_size(g, 12)};
    int turned = CHANCE(30);
    ElementType type = (ElementType)NUMBER_OF(TYPE_F32, TYPE_F32, TYPE_F32, TYPE_BF16, TYPE_F8E4M3,
                                              TYPE_U8, TYPE_U8);
    Tensor *tensor = tensor_of(g, "Scale", type, 2, (Size[]){extents[turned], extents[!turned]});
    const char *loaded = TEXT("%s[%s, %s]", tensor->name, indexes[turned], indexes[!turned]);
    return type != TYPE_U8 ? TEXT("f32(%s)", loaded)
           : CHANCE(50)
               ? TEXT("exp2(f32(%s & 7) - 4)", loaded)
               : TEXT("(u32(%s & 7 | 120) << %d).view(f32)", loaded, NUMBER_OF(23, 23, 23, 22));
}

/* Products of bytes with scales for rows or blocks, before or after the product. */
static void scaled_kernel_body(Generator *g) {
    g->precise = false;
    g->tolerance = element_table[TYPE_F16].tolerance; /* tensor cores keep few bits */
    g->dimensions[2].value = CHANCE(85) ? 16 * (1 + DRAW(24)) : g->dimensions[2].value;
    int block = NUMBER_OF(128, 128, 32, 32, 64, 96, 16);
    bool before = CHANCE(45), integers = CHANCE(30);
    const char *factors[2], *scales = "";
    for (int side = 0; side < 2; side++) {
        ElementType type =
            (ElementType)(integers ? NUMBER_OF(TYPE_I8, TYPE_U8)
                                   : NUMBER_OF(TYPE_F8E4M3, TYPE_F8E4M3, TYPE_F8E5M2));
        Tensor *tensor =
            tensor_of(g, "X", type, 2, (Size[]){g->dimensions[side], g->dimensions[2]});
        tensor->fill = FILL_SMALL;
        factors[side] = TEXT("%s[%s, k]", tensor->name, side ? "n" : "m");
        if (integers && CHANCE(30))
            factors[side] = TEXT("(i32(%s) - %d)", factors[side], NUMBER_OF(3, 128, 300));
        const char *scale = CHANCE(75) ? any_scale(g, side, block, before) : "0.5";
        if (before)
            factors[side] = TEXT("(f32(%s) * %s)", factors[side], scale);
        else
            scales = TEXT("%s * %s", scales, scale);
    }
    Tensor *y = tensor_of(g, "Y", TYPE_F32, 2, g->dimensions);
    y->output = true;
    g->indent = 1;
    PUSH(g->context, g->unsized_spans, "n");
    LINE("for m, n in parallel(tiles(M), tiles(N)):");
    g->indent++;
    LINE("acc = %s", ONE_OF("0", "0", "3"));
    LINE("for k in tiles(K%s):",
         before && CHANCE(60) ? "" : TEXT(", %d", before ? NUMBER_OF(block, 32, 256) : block));
    g->indent++;
    if (integers && !before && CHANCE(30))
        LINE("acc += %s @ %s.T", factors[0], factors[1]);
    else
        LINE("acc += %s(%s @ %s.T)%s", integers ? "f32" : "", factors[0], factors[1], scales);
    g->indent--;
    LINE("%s[m, n] = acc", y->name);
}

void product_kernel_body(Generator *g) {
    g->ordinary = true;
    g->type_variable = false;
    g->tolerance = 1e-4;
    for (int d = 0; d < 3; d++)
        g->dimensions[d].value = CHANCE(30) ? 16 * (1 + DRAW(9)) : 1 + DRAW(CHANCE(90) ? 100 : 300);
    if (strcmp(g->target, "cuda") == 0 && CHANCE(40)) {
        scaled_kernel_body(g);
        return;
    }
    Product product = {.types = {TYPE_BF16, TYPE_BF16}, .sum = TYPE_F32};
    for (int side = CHANCE(50) ? 2 : 0; side < 2; side++) {
        product.types[side] = (ElementType)NUMBER_OF(TYPE_I8, TYPE_U8);
        product.sum = TYPE_I32;
    }
    g->precise &= product.sum == TYPE_I32;
    product.whole = CHANCE(25);
    product.batched = CHANCE(15);
    product.tapped = CHANCE(15);
    bool twice = CHANCE(20);
    Size extents[] = {literal_size(g, 2), g->dimensions[0], g->dimensions[1]};
    Tensor *y = tensor_of(g, "Y", CHANCE(70) ? product.sum : TYPE_F64, 2 + product.batched,
                          extents + !product.batched);
    y->output = true;
    const char *place = TEXT("%s[%sm, n]", y->name, product.batched ? ":, " : "");

    g->indent = 1;
    const char *rows = ONE_OF("", "", "", ", 32", ", 20"), *columns = CHANCE(15) ? ", 48" : "";
    if (!*columns)
        PUSH(g->context, g->unsized_spans, "n");
    LINE("for m, n in parallel(tiles(M%s), tiles(N%s)):", rows, columns);
    g->indent++;
    LINE("acc, other = %s, 0",
         CHANCE(15) ? TEXT("%s(%s)", element_name(product.sum), place) : ONE_OF("0", "0", "3"));
    if (product.tapped) {
        LINE("for tap in %s(3):", ONE_OF("range", "unroll"));
        g->indent++;
    }
    if (!product.whole) {
        LINE("for k in tiles(K%s):", ONE_OF("", "", "", ", 64", ", 27", ", 100"));
        g->indent++;
    }
    add_products(g, &product, twice);
    g->indent = 2;
    const char *result = twice ? "acc - other" : ONE_OF("acc", "acc", "maximum(acc, 0) + 1");
    if (y->type == product.sum && CHANCE(30))
        LINE("atomic_add(%s, %s)", place, result);
    else
        LINE("%s = %s", place, result);
}
