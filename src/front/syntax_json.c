/* The syntax tree as JSON:
 *
 *     {"stage": "ast", "version": 1, "source": {"name": ..., "text": ...}, "tree": NODE}
 *     NODE = {"node": "binary", "at": [line, column], "text": "+", "children": [NODE, ...]}
 *
 * The tree is what is compiled; the source is there for messages to quote. */
#include "front/lexer.h"
#include "front/syntax.h"

#include "base/text.h"

#include <jansson.h>
#include <string.h>

enum { AST_JSON_VERSION = 1, MAX_JSON_BYTES = 24 << 20 };

/* A file's name need not be UTF-8, and JSON must be. */
static void write_string(Text *text, const char *string) {
    text_print(text, "\"");
    for (size_t left = strlen(string); left;) {
        uint32_t character;
        int width = decode_character(string, left, &character);
        if (!width)
            text_print(text, "?");
        else if (character == '\n')
            text_print(text, "\\n");
        else if (character == '"' || character == '\\')
            text_print(text, "\\%c", *string);
        else if (character < ' ')
            text_print(text, "\\u%04x", character);
        else
            text_append(text, string, (size_t)width);
        string += width ? width : 1;
        left -= width ? (size_t)width : 1;
    }
    text_print(text, "\"");
}

static void write_node(Text *text, const Node *node, int depth) {
    enum { MOST_INDENT = 24 };
    text_print(text, "\n%*s{\"node\": \"%s\", \"at\": [%d, %d]",
               depth < MOST_INDENT ? depth : MOST_INDENT, "", node_rule(node->kind)->text,
               node->position.line, node->position.column);
    if (node_rule(node->kind)->label != LABEL_NONE) {
        text_print(text, ", \"text\": ");
        write_string(text, node->text);
    }
    for (int i = 0; i < node->children.count; i++) {
        text_print(text, i ? "," : ", \"children\": [");
        write_node(text, child(node, i), depth + 1);
    }
    text_print(text, node->children.count ? "]}" : "}");
}

const char *module_to_json(Context *context, const Module *module) {
    Text text = {.context = context};
    text_print(&text,
               "{\"stage\": \"ast\", \"version\": %d,\n\"source\": {\"name\": ", AST_JSON_VERSION);
    write_string(&text, module->source.name);
    text_print(&text, ", \"text\": ");
    write_string(&text, module->source.text);
    text_print(&text, "},\n\"tree\":");
    write_node(&text, module->tree, 0);
    text_print(&text, "}\n");
    if (text.length > MAX_JSON_BYTES)
        FAIL_AT(context, NOWHERE, "the syntax tree is too large to store; the limit is %d bytes",
                MAX_JSON_BYTES);
    return text_string(&text);
}

/* A node's place among its parent's children. */
typedef struct Path {
    const struct Path *parent;
    int index;
} Path;

typedef struct {
    Context *context;
    const char *name;
    json_t *root;
    Module *module;
} Reader;

static void print_path(Text *text, const Path *path, int room) {
    if (path->parent && room)
        print_path(text, path->parent, room - 1);
    if (path->parent)
        text_print(text, "%s.children[%d]", room ? "" : "..", path->index);
    else
        text_print(text, "tree");
}

static _Noreturn void refuse(const Reader *reader, const Path *path, const char *problem) {
    Text place = {.context = reader->context};
    if (path)
        print_path(&place, path, 24);
    FAIL_HINT(reader->context, NOWHERE, "write it again with `tilec emit --stage ast --json`",
              "%s: %s%s%s", reader->name, text_string(&place), path ? ": " : "", problem);
}

static bool fills_role(NodeKind kind, char role) {
    char own = node_rule(kind)->role;
    if (role == 't')
        return own == 'd' || kind == NODE_ASSIGN;
    return own == role || (role == 'i' && strchr("eu", own)) || (role == 'a' && strchr("euk", own));
}

static Position read_position(const Reader *reader, const Path *path, const json_t *at) {
    json_int_t line = json_integer_value(json_array_get(at, 0));
    json_int_t column = json_integer_value(json_array_get(at, 1));
    if (json_array_size(at) != 2 || line < 1 || line > MAX_SOURCE_BYTES + 1 || column < 1 ||
        column > MAX_SOURCE_BYTES + 1)
        refuse(reader, path, "\"at\" must be [line, column]");
    return (Position){(int32_t)line, (int32_t)column};
}

static void read_label(const Reader *reader, const Path *path, const json_t *json, Node *node) {
    NodeLabel label = node_rule(node->kind)->label;
    const char *text = json_string_value(json);
    if (label == LABEL_NONE ? json != NULL : !text)
        refuse(reader, path,
               label == LABEL_NONE ? "this node takes no \"text\"" : "this node needs a \"text\"");
    if (!text)
        return;
    node->text = copy_string(reader->context, text, strlen(text));
    if (label == LABEL_NAME && !is_identifier(text))
        refuse(reader, path, "the text is not a name");
    if (label == LABEL_NUMBER && read_literal(reader->context, text, &node->number))
        refuse(reader, path, "the text is not a number");
    if (label == LABEL_OPERATOR && !operator_named(text, &node->operation))
        refuse(reader, path, "the text is not an operator");
}

static Node *read_node(const Reader *reader, const Path *path, const json_t *json, char role,
                       int depth) {
    const char *name = json_string_value(json_object_get(json, "node"));
    NodeKind kind;
    if (!name || !node_kind_named(name, &kind))
        refuse(reader, path, "\"node\" must name a kind of node");
    if (!fills_role(kind, role))
        refuse(reader, path,
               format_string(reader->context, "a \"%s\" node cannot stand here", name));
    if (depth > MAX_TREE_HEIGHT)
        refuse(reader, path, "the tree is too deep");
    Node *node = new_node(reader->context, kind,
                          read_position(reader, path, json_object_get(json, "at")), NULL);
    read_label(reader, path, json_object_get(json, "text"), node);

    const json_t *children = json_object_get(json, "children");
    if (json_object_size(json) != 2U + (node->text != NULL) + json_is_array(children))
        refuse(reader, path,
               "a node has \"node\", \"at\", \"text\" and an array of \"children\", no more");
    const char *roles = node_rule(kind)->children;
    size_t count = json_array_size(children), fixed = strcspn(roles, "*");
    bool repeats = roles[fixed];
    if (repeats ? count + 1 < fixed : count != fixed)
        refuse(
            reader, path,
            format_string(reader->context, "a \"%s\" node cannot have %zu children", name, count));
    for (size_t i = 0; i < count; i++) {
        Node *inner = read_node(reader, &(Path){path, (int)i}, json_array_get(children, i),
                                roles[i < fixed ? i : fixed - 1], depth + 1);
        add_child(reader->context, node, inner);
    }
    return node;
}

static void read_module(Context *context, void *data) {
    Reader *reader = data;
    const char *stage = json_string_value(json_object_get(reader->root, "stage"));
    if (!stage || strcmp(stage, "ast") != 0)
        refuse(reader, NULL, "\"stage\" must be \"ast\"");
    json_int_t version = json_integer_value(json_object_get(reader->root, "version"));
    if (version != AST_JSON_VERSION)
        refuse(reader, NULL,
               format_string(context, "\"version\" is %lld, and this tilec reads version %d",
                             (long long)version, AST_JSON_VERSION));
    const json_t *source = json_object_get(reader->root, "source");
    const char *name = json_string_value(json_object_get(source, "name"));
    const char *text = json_string_value(json_object_get(source, "text"));
    if (!name || !text)
        refuse(reader, NULL, "\"source\" must have the strings \"name\" and \"text\"");
    reader->module = new_module(context, name, text, strlen(text));
    const json_t *tree = json_object_get(reader->root, "tree");
    define_module(context, reader->module, read_node(reader, &(Path){0}, tree, 'm', 1));
}

const Module *module_from_json(Context *context, const char *name, const char *bytes,
                               size_t length) {
    Reader reader = {.context = context, .name = name};
    if (length > MAX_JSON_BYTES)
        FAIL_AT(context, NOWHERE, "%s: the file is too large; the limit is %d bytes", name,
                MAX_JSON_BYTES);
    json_error_t error;
    reader.root = json_loadb(bytes, length, JSON_REJECT_DUPLICATES, &error);
    if (!reader.root)
        FAIL_AT(context, NOWHERE, "%s:%d:%d: error: this is not valid JSON: %s", name, error.line,
                error.column, error.text);
    bool read = context_try(context, read_module, &reader);
    json_decref(reader.root);
    if (!read)
        fail_again(context);
    return reader.module;
}
