/* A whole case: what the kernel is built from, its options, and the text around its body. */
#include "generate.h"

#include "generator.h"

static int any_dimension(Generator *g) {
    if (g->large && CHANCE(70))
        return CHANCE(50) ? 1 + DRAW(900) : 64 * (1 + DRAW(12));
    if (g->ordinary && !g->scalar && CHANCE(40))
        return 8 * (1 + DRAW(24));
    switch (DRAW(8)) {
    case 4:
        return NUMBER_OF(16, 32, 64, 128);
    case 5:
    case 6:
        return 1 + DRAW(150);
    case 7:
        return CHANCE(30) ? 250 + DRAW(50) : 0;
    default:
        return 1 + DRAW(24);
    }
}

static int any_length(Generator *g) {
    return NUMBER_OF(2, 1, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 16, 17, 24, 32, 33, 64, 80, 130, 0);
}

static void choose_materials(Generator *g) {
    static const char *const names[DIMENSION_COUNT] = {"M", "N", "K", "D"};
    g->precise = !CHANCE(50) && strcmp(g->target, "metal") != 0;
    g->ordinary = CHANCE(50);
    g->scalar = CHANCE(25);
    g->large = CHANCE(12) && g->ordinary && !g->scalar;
    g->types[0] =
        (ElementType)NUMBER_OF(TYPE_F32, TYPE_F32, TYPE_F32, TYPE_I32, TYPE_F16, TYPE_BF16,
                               TYPE_F64, TYPE_I64, TYPE_I8, TYPE_F8E4M3, TYPE_F8E5M2);
    g->types[1] = CHANCE(60) ? (ElementType)DRAW(ELEMENT_TYPE_COUNT) : TYPE_I32;
    g->type_variable = CHANCE(20);
    for (int d = 0; d < DIMENSION_COUNT; d++) {
        Scope outer = enter_scope(g->choices, MARK_OTHER);
        g->dimensions[d] =
            (Size){names[d], d == PINNED_DIMENSION ? any_length(g) : any_dimension(g)};
        leave_scope(g->choices, outer);
    }
    for (int i = 0; i < KNOWN_AXES - 1; i++)
        g->known[i] = known_axis(g, any_length(g));
    Size pinned = g->dimensions[PINNED_DIMENSION];
    g->known[KNOWN_AXES - 1] = (Axis){.length = pinned.value, .extent = pinned};
}

static void maybe_option(Generator *g, int percent, const char *name, const char *value) {
    if (CHANCE(g->ordinary ? percent / 2 : percent))
        text_print(&g->header, "#: option %s %s\n", name, value);
}

static bool is_word_character(char c) {
    return c == '_' || (c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z');
}

/* For a name of one letter; `.T` does not count. */
static bool mentions(const char *text, const char *name) {
    for (const char *at = strchr(text, name[0]); at; at = strchr(at + 1, name[0]))
        if (!is_word_character(at[1]) &&
            (at == text || (!is_word_character(at[-1]) && at[-1] != '.')))
            return true;
    return false;
}

static void choose_options(Generator *g) {
    text_print(&g->header, "#: option target %s\n", g->target);
    text_print(&g->header, "#: option math %s\n", g->precise ? "precise" : "default");
    if (!g->precise)
        text_print(&g->header, "#: tolerance %g\n", g->tolerance);
    else if (!strstr(text_string(&g->body), "atomic_add") && CHANCE(10))
        text_print(&g->header, "#: verify\n");
    maybe_option(g, 10, "numeric-core", "off");
    maybe_option(g, 20, "mma-cap", ONE_OF("0", "1", "4", "8"));
    maybe_option(g, 15, "mma-group", ONE_OF("1", "2", "3", "8"));
    maybe_option(g, 30, "full-tile", ONE_OF("on", "off"));
    maybe_option(g, 20, "register-tile", ONE_OF("1", "8", "16", "256"));
    maybe_option(g, 12, "unroll-budget", ONE_OF("16", "256", "20000"));
    maybe_option(g, 4, "workspace-limit", ONE_OF("65536", "4096", "1048576"));
    const char *pinned = g->dimensions[DRAW(PINNED_DIMENSION)].text;
    maybe_option(g, mentions(text_string(&g->parameters), pinned) ? 15 : 0, "pin", pinned);
    if (g->unsized_spans.count > 0) {
        const char *span = g->unsized_spans.items[DRAW(g->unsized_spans.count)];
        maybe_option(g, 30, "tile", TEXT("%s=%d", span, NUMBER_OF(4, 1, 7, 16, 24, 64)));
    }
    if (strcmp(g->target, "cpu") == 0) {
        text_print(&g->header, "#: option threads %d\n", 1 + DRAW(3));
#ifdef __x86_64__
        const char *arch = ONE_OF("x86-64-v3", "x86-64-v2");
        maybe_option(g, 30, "arch", arch);
#endif
    } else {
        maybe_option(g, 25, "warps", ONE_OF("1", "2", "4", "8"));
        maybe_option(g, 25, "stages", ONE_OF("1", "2", "3", "4"));
        maybe_option(g, 10, "element-grid", "reference");
    }
}

/* A dimension or a type variable exists only if a parameter has it. */
static void declare_names(Generator *g, const char *uses) {
    for (int d = 0; d < DIMENSION_COUNT; d++) {
        Size dimension = g->dimensions[d];
        if (mentions(uses, dimension.text) &&
            !mentions(text_string(&g->parameters), dimension.text)) {
            Indexes indexes = {1, {":"}, {dimension}};
            declare_tensor(g, new_tensor(g, "Size", g->types[0], &indexes), NULL);
        }
        if (mentions(text_string(&g->parameters), dimension.text))
            text_print(&g->header, "#: integer %s %d\n", dimension.text, dimension.value);
    }
    if (mentions(uses, "T") && !mentions(text_string(&g->parameters), "T")) {
        Indexes indexes = {1, {":"}, {{"1", 1}}};
        declare_tensor(g, new_tensor(g, "Type", g->types[0], &indexes), NULL);
    }
}

const char *generate_case(Choices *choices, Subject subject) {
    Context *context = choices->context;
    Text empty = {.context = context}, scratches = empty;
    Generator *g = &(Generator){.context = context, .choices = choices, .target = subject.target};
    g->helpers = g->parameters = g->body = g->header = empty;
    choose_materials(g);
    (subject.formats    ? format_kernel_body
     : subject.products ? product_kernel_body
     : subject.whole    ? whole_product_kernel_body
                        : kernel_body)(g);

    Scope outer = enter_scope(choices, MARK_OTHER);
    for (int i = 0; i < g->tensors.count; i++)
        declare_tensor(g, g->tensors.items[i], &scratches);
    const char *body = TEXT("%s%s", text_string(&scratches), text_string(&g->body));
    declare_names(g, body);
    leave_scope(choices, outer);
    outer = enter_scope(choices, MARK_OTHER);
    choose_options(g);
    leave_scope(choices, outer);

    const char *parameters = text_string(&g->parameters), *last = strrchr(parameters, ',');
    return TEXT("%s%s@kernel\ndef random(%.*s):\n%s", text_string(&g->header),
                text_string(&g->helpers), last ? (int)(last - parameters) : 0, parameters, body);
}
