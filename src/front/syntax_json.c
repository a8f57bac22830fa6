/* The syntax tree as JSON:
 *
 *     {"stage": "ast", "version": 1, "kernel": ..., "source": {"name": ..., "text": ...},
 *      "tree": NODE}
 *     NODE = {"node": "binary", "at": [line, column], "text": "+", "children": [NODE, ...]}
 *
 * The tree is what is compiled; the source is there for messages to quote. */
#include "front/lexer.h"
#include "front/syntax.h"

#include "base/json.h"
#include "ir/document.h"

#include <string.h>

enum { AST_JSON_VERSION = 1 };

static void write_node(Text *text, const Node *node, int depth) {
    enum { MOST_INDENT = 24 };
    text_print(text, "\n%*s{\"node\": \"%s\", \"at\": [%d, %d]",
               depth < MOST_INDENT ? depth : MOST_INDENT, "", node_rule(node->kind)->text,
               node->position.line, node->position.column);
    if (node_rule(node->kind)->label != LABEL_NONE) {
        text_print(text, ", \"text\": ");
        text_quote(text, node->text);
    }
    for (int i = 0; i < node->children.count; i++) {
        text_print(text, i ? "," : ", \"children\": [");
        write_node(text, child(node, i), depth + 1);
    }
    text_print(text, node->children.count ? "]}" : "}");
}

const char *module_to_json(Context *context, const Module *module, const char *chosen_kernel) {
    Text text = {.context = context};
    text_print(&text, "{\"stage\": \"ast\", \"version\": %d, \"kernel\": ", AST_JSON_VERSION);
    text_quote(&text, chosen_kernel);
    text_print(&text, ",\n\"source\": {\"name\": ");
    text_quote(&text, module->source.name);
    text_print(&text, ", \"text\": ");
    text_quote(&text, module->source.text);
    text_print(&text, "},\n\"tree\":");
    write_node(&text, module->tree, 0);
    text_print(&text, "}\n");
    if (text.length > MAX_DOCUMENT_BYTES)
        FAIL_AT(context, NOWHERE, "the syntax tree is too large to store; the limit is %d bytes",
                MAX_DOCUMENT_BYTES);
    return text_string(&text);
}

static bool fills_role(NodeKind kind, char role) {
    char own = node_rule(kind)->role;
    if (role == 't')
        return own == 'd' || kind == NODE_ASSIGN;
    return own == role || (role == 'i' && strchr("eu", own)) || (role == 'a' && strchr("euk", own));
}

static NodeKind read_kind(const Part *part, char role) {
    const char *name = part_string(part);
    NodeKind kind;
    if (!node_kind_named(name, &kind))
        refuse_part(part, "\"%.40s\" is not a kind of node", name);
    if (!fills_role(kind, role))
        refuse_part(part, "\"%s\" cannot stand here", name);
    return kind;
}

static Position read_position(const Part *part) {
    Position position = part_position(part);
    if (!position.line || !position.column)
        refuse_part(part, "expected [line, column], counted from 1");
    return position;
}

static void read_label(const Part *part, Node *node) {
    NodeLabel label = node_rule(node->kind)->label;
    if (label == LABEL_NONE)
        return;
    node->text = part_string(part);
    if (label == LABEL_NAME && !is_identifier(node->text))
        refuse_part(part, "expected a name");
    if (label == LABEL_NUMBER && read_literal(part->context, node->text, &node->number))
        refuse_part(part, "expected a number");
    if (label == LABEL_OPERATOR && !operator_named(node->text, &node->operation))
        refuse_part(part, "expected an operator");
}

static Node *read_node(const Part *part, char role, int depth) {
    if (depth > MAX_TREE_HEIGHT)
        refuse_part(part, "the tree is too deep; the limit is %d levels", MAX_TREE_HEIGHT);
    Part kind = part_member(part, "node"), at = part_member(part, "at");
    Part text = part_member(part, "text"), children = part_member(part, "children");
    NodeKind node_kind = read_kind(&kind, role);
    Node *node = new_node(part->context, node_kind, read_position(&at), NULL);
    read_label(&text, node);

    const char *roles = node_rule(node->kind)->children;
    int fixed = (int)strcspn(roles, "*"), least = roles[fixed] ? fixed - 1 : fixed;
    int count = part_count(&children, roles[fixed] ? MAX_SOURCE_BYTES : fixed);
    if (count < least)
        refuse_part(&children, "expected at least %d items", least);
    for (int i = 0; i < count; i++) {
        Part item = part_item(&children, i);
        add_child(part->context, node,
                  read_node(&item, roles[i < fixed ? i : fixed - 1], depth + 1));
    }
    return node;
}

static void read_module(const Part *root, void *result) {
    static const char *const stages[] = {"ast"};
    Part stage = part_member(root, "stage"), source = part_member(root, "source");
    part_choice(&stage, stages, COUNT_OF(stages));
    Part name = part_member(&source, "name"), text = part_member(&source, "text");
    const char *file = part_string(&name), *bytes = part_string(&text);
    Module *module = new_module(root->context, file, bytes, strlen(bytes));
    Part tree = part_member(root, "tree");
    define_module(root->context, module, read_node(&tree, 'm', 1));
    Part kernel = part_member(root, "kernel");
    module->chosen_kernel = part_string(&kernel);
    const Node *chosen = find_global(module, module->chosen_kernel);
    if (!chosen || chosen->kind != NODE_KERNEL)
        refuse_part(&kernel, "the tree has no kernel of that name");
    *(Module **)result = module;
}

const Module *module_from_json(Context *context, const char *name, const char *bytes,
                               size_t length) {
    Module *module;
    read_document(context, name, bytes, length, AST_JSON_VERSION, read_module, &module);
    return module;
}
