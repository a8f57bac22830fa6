/* Kernels that multiply over whole axes, some of them longer than a GPU's tiles: chains of products
 * with norms, softmaxes and other work on rows between them. */
#include "generator.h"

/* The tile `x` that the chain hands on. */
typedef struct {
    const char *rows;  /* their index, after the batch's */
    int width;         /* the dimension of the columns */
    ElementType input; /* of the tensors */
} Chain;

static const char *input(Generator *g, ElementType type, int rank, const Size *extents) {
    Tensor *tensor = named_tensor(g, "X", type, rank, extents);
    tensor->fill = FILL_SMALL;
    return tensor->name;
}

static void store(Generator *g, const Chain *chain, const char *value, bool has_columns) {
    Size extents[] = {literal_size(g, 3), g->dimensions[0], g->dimensions[chain->width]};
    Tensor *y = named_tensor(g, "Y", TYPE_F32, 2 + has_columns, extents);
    y->output = y->rough = true;
    y->fill = FILL_SMALL;
    LINE("%s[b, %s%s] %s %s", y->name, chain->rows, has_columns ? ", :" : "",
         ONE_OF("=", "=", "=", "+="), value);
}

static void multiply(Generator *g, Chain *chain, const char *first) {
    int from = chain->width, to = 1 + DRAW(DIMENSION_COUNT - 1);
    bool turned = CHANCE(50), batched = CHANCE(30);
    Size extents[] = {literal_size(g, 3), g->dimensions[turned ? to : from],
                      g->dimensions[turned ? from : to]};
    const char *name = input(g, chain->input, 2 + batched, extents + !batched);
    bool loops = first && CHANCE(35);
    const char *depth = loops ? "k" : ":";
    const char *right = TEXT("%s[%s%s, %s]%s", name, batched ? "b, " : "", turned ? ":" : depth,
                             turned ? depth : ":", turned ? ".T" : "");
    const char *left = first ? TEXT("%s[b, %s, %s]", first, chain->rows, depth) : "x";
    if (loops) {
        LINE("x = 0.0");
        LINE("for k in tiles(%s):", g->dimensions[from].text);
        LINE("    x += %s @ %s", left, right);
    } else {
        LINE("x = %s @ %s", left, right);
    }
    LINE("x = x %s", g->dimensions[from].value > 50 ? ONE_OF("/ 100", "* 0.0078125") : "* 0.05");
    chain->width = to;
}

/* As in a backward pass, it contracts the rows. */
static void store_columns(Generator *g, const Chain *chain) {
    Size extents[] = {literal_size(g, 3), g->dimensions[0], g->dimensions[DIMENSION_COUNT - 1]};
    const char *other = input(g, chain->input, 3, extents);
    extents[1] = g->dimensions[chain->width];
    Tensor *y = named_tensor(g, "Y", TYPE_F32, 3, extents);
    y->output = y->rough = true;
    LINE("%s[b] = x.T @ %s[b]", y->name, other);
}

static void work_on_rows(Generator *g, const Chain *chain) {
    Size width = g->dimensions[chain->width];
    int kind = DRAW(8);
    if (kind == 0) {
        LINE("x = x * rsqrt((x * x).mean(-1, keepdims=True) + 1)");
    } else if (kind == 1) {
        LINE("x = %s", ONE_OF("maximum(x, 0)", "x * sigmoid(x)", "x + 1", "x.cumsum(-1) / 16"));
    } else if (kind == 2) {
        LINE("x = x + %s[:]", input(g, chain->input, 1, &width));
    } else if (kind == 3) {
        store(g, chain, ONE_OF("x.max(-1)", "(x * x).sum(-1)", "x[:, 0]"), false);
    } else if (kind == 4 && *chain->rows == ':') {
        store_columns(g, chain);
    } else if (kind == 4) {
        store(g, chain, "x", true);
    } else {
        if (CHANCE(40))
            LINE("x = where(arange(%s) %s, x, -inf)", width.text,
                 ONE_OF("% 3 == 0", "< 200", TEXT(">= %d", width.value - 1)));
        LINE("top = x.max(-1, keepdims=True)");
        LINE("x = %s", ONE_OF("exp(x - top)", "exp(x - top)", "exp2((x - top) * 1.5)"));
        LINE("total = x.sum(-1, keepdims=True)");
        if (CHANCE(30))
            store(g, chain, "(top + log(total))[:, 0]", false);
        LINE("x = %s", ONE_OF("x / total", "x * (4 / total)", "x / (total + top * top)", "2 * x"));
        if (CHANCE(25))
            LINE("x = x * (1 + (x * arange(%s)).sum(-1, keepdims=True) / 512)", width.text);
    }
}

void whole_product_kernel_body(Generator *g) {
    g->ordinary = true;
    g->type_variable = g->precise = false;
    g->tolerance = 5e-4;
    for (int d = 0; d < DIMENSION_COUNT; d++)
        g->dimensions[d].value = CHANCE(d ? 50 : 15) ? NUMBER_OF(257, 264, 300, 520) : 1 + DRAW(70);
    Chain chain = {ONE_OF("m", "m", ":"), 1, CHANCE(50) ? TYPE_F32 : TYPE_BF16};
    g->indent = 1;
    const char *batch = ONE_OF("3", "3", "range(1, 3)");
    if (*chain.rows == ':')
        LINE("for b in parallel(%s):", batch);
    else
        LINE("for b, m in parallel(%s, tiles(%s)):", batch,
             ONE_OF("M", "M", "M, 16", "range(2, M)"));
    g->indent++;
    Size extents[] = {literal_size(g, 3), g->dimensions[0], g->dimensions[1]};
    const char *first = input(g, chain.input, 3, extents);
    if (CHANCE(25)) {
        LINE("x = f32(%s[b, %s, :]) / 4", first, chain.rows);
        work_on_rows(g, &chain);
        first = NULL;
    }
    for (int products = 1 + DRAW(3); products > 0; products--, first = NULL) {
        multiply(g, &chain, first);
        for (int steps = DRAW(3); steps > 0; steps--)
            work_on_rows(g, &chain);
    }
    if (*chain.rows == ':' && CHANCE(50))
        store_columns(g, &chain);
    bool whole = CHANCE(70);
    store(g, &chain, whole ? "x" : "(x * x).sum(-1)", whole);
}
