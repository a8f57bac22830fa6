/* The loop IR as text, for people. */
#include "loop/loop.h"

#include "base/text.h"

#include <inttypes.h>

static void print_kind(Text *text, Kind kind) {
    static const char *const spaces[] = {"", "*", "* shared", "* private", "* constant"};
    text_print(text, "%s%s", element_name(kind.element), spaces[kind.space]);
    if (kind.lanes > 1)
        text_print(text, "x%d", kind.lanes);
}

static void print_operand(Text *text, const Node *node) {
    if (node->code != LOOP_CONSTANT)
        text_print(text, "%%%d", node->id);
    else if (is_float(node->kind.element))
        text_print(text, "%.9g", bits_to_double(node->bits, node->kind.element));
    else
        text_print(text, "%" PRId64, (int64_t)node->bits);
}

static void print_block(Text *text, const Block *block);

static void print_node(Text *text, const Node *node) {
    int indent = 2 * node->block->depth + 2;
    text_print(text, "%*s", indent, "");
    if (node->kind.lanes) {
        text_print(text, "%%%d: ", node->id);
        print_kind(text, node->kind);
        text_print(text, " = ");
    }
    text_print(text, "%s", code_text(node->code));
    for (int i = 0; i < node->operand_count; i++) {
        text_print(text, i ? ", " : " ");
        print_operand(text, node->operands[i]);
    }
    for (int lane = 0; node->code == LOOP_SHUFFLE && lane < node->kind.lanes; lane++)
        text_print(text, "%s%d", lane ? " " : " lanes ", (int)node->data[lane]);
    if (node->count || node->code == LOOP_EXTRACT || node->code == LOOP_SLOT)
        text_print(text, " [%" PRId64 "]", node->count);
    if (node->name || node->routine)
        text_print(text, "  # %s", node->routine ? node->routine->name : node->name);
    text_print(text, "\n");
    for (int body = 0; body < 2 && node->bodies[body]; body++) {
        if (body)
            text_print(text, "%*selse\n", indent, "");
        print_block(text, node->bodies[body]);
    }
}

static void print_block(Text *text, const Block *block) {
    for (int i = 0; i < block->nodes.count; i++)
        print_node(text, block->nodes.items[i]);
}

static void print_routine(Text *text, const Routine *routine) {
    bool kernel = routine->linkage == ROUTINE_KERNEL;
    text_print(text, "%s%s %s(", text->length ? "\n" : "", kernel ? "kernel" : "routine",
               routine->name);
    for (int i = 0; i < routine->parameters.count; i++) {
        text_print(text, "%s%%%d: ", i ? ", " : "", routine->parameters.items[i]->id);
        print_kind(text, routine->parameters.items[i]->kind);
    }
    text_print(text, ")\n");
    if (kernel)
        text_print(text, "  # %d threads, %" PRId64 " shared bytes\n", routine->threads,
                   routine->shared_bytes);
    for (int i = 0; i < routine->slots.count; i++)
        text_print(text, "  # slot %d: %s, %" PRId64 " bytes\n", i, routine->slots.items[i].name,
                   routine->slots.items[i].bytes);
    print_block(text, routine->body);
}

const char *unit_to_text(Context *context, const Unit *unit) {
    Text text = {.context = context};
    for (int i = 0; i < unit->hosts.count; i++)
        print_routine(&text, unit->hosts.items[i]);
    for (int i = 0; i < unit->kernels.count; i++)
        print_routine(&text, unit->kernels.items[i]);
    return text_string(&text);
}
