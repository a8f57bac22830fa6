/* Kernels, control flow and arithmetic of the source printer. */
#include "emit/source.h"

#include "base/integer.h"
#include "emit/source_dialect.h"

#include <inttypes.h>
#include <string.h>

static void print_block(Printer *printer, const Block *block);

static const char *operand_text(Printer *printer, const Node *node, int index, int lane) {
    return lane_text(printer, node->operands[index], lane);
}

static const char *number_text(Printer *printer, int64_t number) {
    return format_string(printer->context, "%" PRId64, number);
}

/* A node that one phrase says, lane by lane. Lanes that come out the same are said once. */
static void print_phrased(Printer *printer, const Node *node) {
    int count = node->operand_count;
    Kind kind = count ? node->operands[count - 1]->kind : node->kind;
    const Phrase *phrase = find_phrase(printer, node->code, kind.element);
    const char *previous = "";
    for (int lane = 0; lane < node->kind.lanes; lane++) {
        const char *arguments[3] = {0};
        for (int i = 0; i < count; i++)
            arguments[i] = operand_text(printer, node, i, lane);
        const char *expression = say(printer, phrase, kind, arguments);
        if (strcmp(expression, previous) == 0)
            alias_lane(printer, node, lane, lane_text(printer, node, lane - 1));
        else
            define_lane(printer, node, lane, expression);
        previous = expression;
    }
}

static const char *converted(Printer *printer, ElementType from, Kind to, const char *value) {
    const Dialect *dialect = printer->dialect;
    if (is_narrow_float(from))
        return SAY(printer, &dialect->conversions[from].widen, to, value);
    if (is_narrow_float(to.element))
        return SAY(printer, &dialect->conversions[to.element].narrow, to, value);
    const Phrase *to_f32 = to.element == TYPE_F32 ? find_phrase(printer, LOOP_CONVERT, from) : NULL;
    return to_f32 ? SAY(printer, to_f32, to, value) : EXPAND(printer, "($T)$0", to, value);
}

static void print_convert(Printer *printer, const Node *node) {
    Kind to = node->kind;
    ElementType from = node->operands[0]->kind.element;
    bool widens = is_byte_float(from); /* which goes only by pairs */
    const Phrase *pair = widens ? &printer->dialect->conversions[from].widen_pair
                                : &printer->dialect->conversions[to.element].narrow_pair;
    int lane = 0;
    for (; pair->text && printer->gpu->converts_pairs && lane + !widens < to.lanes; lane += 2) {
        const char *both = temporary_name(printer);
        bool alone = lane + 1 == to.lanes;
        print_line(printer, "u32 %s = %s;", both,
                   SAY(printer, pair, to, operand_text(printer, node, 0, lane),
                       alone ? "0" : operand_text(printer, node, 0, lane + 1)));
        define_lane(printer, node, lane, EXPAND(printer, "(u16)$0", to, both));
        if (!alone)
            define_lane(printer, node, lane + 1, EXPAND(printer, "(u16)($0 >> 16)", to, both));
    }
    for (; lane < to.lanes; lane++)
        define_lane(printer, node, lane,
                    converted(printer, from, to, operand_text(printer, node, 0, lane)));
}

/* What a lane is, of a node that only names lanes anew. */
static const char *renamed_lane(Printer *printer, const Node *node, int lane) {
    if (node->code == LOOP_LANE_INDEX)
        return literal_text(printer, node->kind.element, (Bits)lane);
    if (node->code == LOOP_SHUFFLE) {
        int pick = (int)node->data[lane], lanes = node->operands[0]->kind.lanes;
        return operand_text(printer, node, pick / lanes, pick % lanes);
    }
    if (node->code == LOOP_EXTRACT)
        return operand_text(printer, node, 0, (int)node->count);
    return operand_text(printer, node, node->code == LOOP_VECTOR ? lane : 0, 0);
}

static void print_any(Printer *printer, const Node *node) {
    Text any = {.context = printer->context};
    for (int lane = 0; lane < node->operands[0]->kind.lanes; lane++)
        text_print(&any, "%s%s", lane ? " | " : "", operand_text(printer, node, 0, lane));
    define_lane(printer, node, 0, text_string(&any));
}

static void print_array(Printer *printer, const Node *node) {
    const char *name = node_name(printer, node, 0);
    alias_lane(printer, node, 0, name);
    print_line(printer, "%s",
               EXPAND(printer, "$T $0[$1] __attribute__((aligned(16)));", node->kind, name,
                      number_text(printer, larger(node->count, 1))));
}

static void print_byte_offset(Printer *printer, const Node *node, const char *base, int64_t bytes) {
    define_lane(printer, node, 0,
                EXPAND(printer, "($S$T *)(($Su8 *)$0 + $1)", node->kind, base,
                       number_text(printer, bytes)));
}

static void print_slot(Printer *printer, const Node *node) {
    int64_t bytes = 0;
    for (int i = 0; i < node->count; i++)
        bytes += printer->routine->slots.items[i].bytes;
    print_byte_offset(printer, node, operand_text(printer, node, 0, 0), bytes);
}

static void print_body(Printer *printer, const char *head, const Block *body) {
    open_brace(printer, head);
    print_block(printer, body);
    close_brace(printer);
}

static void print_for(Printer *printer, const Node *node) {
    const char *counter = node_name(printer, node, 0);
    alias_lane(printer, node, 0, counter);
    if (node->count > 0)
        print_line(printer, "#pragma unroll %" PRId64, node->count);
    print_body(printer,
               EXPAND(printer, "for ($T $0 = $1; $0 < $2; $0 += $3)", node->kind, counter,
                      operand_text(printer, node, 0, 0), operand_text(printer, node, 1, 0),
                      operand_text(printer, node, 2, 0)),
               node->bodies[0]);
}

static void print_if(Printer *printer, const Node *node) {
    print_body(printer,
               format_string(printer->context, "if (%s)", operand_text(printer, node, 0, 0)),
               node->bodies[0]);
    if (node->bodies[1] && node->bodies[1]->nodes.count > 0)
        print_body(printer, "else", node->bodies[1]);
}

static void print_node(Printer *printer, const Node *node) {
    static void (*const printers[])(Printer *, const Node *) = {
        [LOOP_CONVERT] = print_convert,
        [LOOP_BITCAST] = print_bitcast,
        [LOOP_ANY] = print_any,
        [LOOP_TABLE] = print_table,
        [LOOP_ARRAY] = print_array,
        [LOOP_SLOT] = print_slot,
        [LOOP_LOAD] = print_load,
        [LOOP_GATHER] = print_load,
        [LOOP_STORE] = print_store,
        [LOOP_SCATTER] = print_store,
        [LOOP_ATOMIC_ADD] = print_atomic,
        [LOOP_ATOMIC_MINIMUM] = print_atomic,
        [LOOP_ATOMIC_MAXIMUM] = print_atomic,
        [LOOP_ATOMIC_AND] = print_atomic,
        [LOOP_ATOMIC_OR] = print_atomic,
        [LOOP_ATOMIC_XOR] = print_atomic,
        [LOOP_ATOMIC_EXCHANGE] = print_atomic,
        [LOOP_COMPARE_EXCHANGE] = print_compare_exchange,
        [LOOP_FOR] = print_for,
        [LOOP_IF] = print_if,
    };
    int lanes = node->kind.lanes;
    switch (node->code) {
    case LOOP_LANE_INDEX:
    case LOOP_SPLAT:
    case LOOP_VECTOR:
    case LOOP_EXTRACT:
    case LOOP_SHUFFLE:
        for (int lane = 0; lane < lanes; lane++)
            alias_lane(printer, node, lane, renamed_lane(printer, node, lane));
        return;
    case LOOP_SHARED:
        print_byte_offset(printer, node, "shared", node->count);
        return;
    case LOOP_POLL:
        define_lane(printer, node, 0,
                    EXPAND(printer, "*(volatile $S$T *)$0", node->operands[0]->kind,
                           operand_text(printer, node, 0, 0)));
        return;
    case LOOP_VARIABLE:
        if (node->count)
            declare_lanes(printer, node);
        else
            for (int lane = 0; lane < lanes; lane++)
                define_lane(printer, node, lane, "0");
        return;
    case LOOP_GET:
        for (int lane = 0; lane < lanes; lane++)
            define_lane(printer, node, lane, operand_text(printer, node, 0, lane));
        return;
    case LOOP_SET:
        for (int lane = 0; lane < node->operands[0]->kind.lanes; lane++)
            print_line(printer, "%s = %s;", operand_text(printer, node, 0, lane),
                       operand_text(printer, node, 1, lane));
        return;
    case LOOP_FOREVER:
        print_body(printer, "for (;;)", node->bodies[0]);
        return;
    case LOOP_BREAK:
    case LOOP_RETURN:
        print_line(printer, "%s;", code_text(node->code));
        return;
    case LOOP_BARRIER:
        print_line(printer, "%s;", find_phrase(printer, node->code, TYPE_BOOL)->text);
        return;
#define CODE(name, text, pure) case LOOP_##name:
#include "loop/matrix_codes.def"
        print_ptx_node(printer, node);
        return;
#include "loop/host_codes.def"
#undef CODE
    default:
        if ((int)node->code < COUNT_OF(printers) && printers[node->code])
            printers[node->code](printer, node);
        else
            print_phrased(printer, node);
    }
}

static void print_block(Printer *printer, const Block *block) {
    for (int i = 0; i < block->nodes.count; i++)
        print_node(printer, block->nodes.items[i]);
}

static void add_parameter(Text *list, const char *parameter) {
    if (parameter)
        text_print(list, "%s\n    %s", list->length ? "," : "", parameter);
}

/* Names the parameters. Adds each to the list, or to the kernel's first lines, or to both. */
static void declare_parameters(Printer *printer, Text *list, Text *start) {
    const Dialect *dialect = printer->dialect;
    const Routine *routine = printer->routine;
    int pointers = 0;
    add_parameter(list, dialect->first_parameter);
    for (int i = 0; i < routine->parameters.count; i++) {
        const Node *node = routine->parameters.items[i];
        bool pointer = node->kind.space != SPACE_NONE;
        Kind kind = node->kind.element == TYPE_BOOL ? scalar_kind(TYPE_U8) : node->kind;
        pointers += pointer;
        const char *arguments[] = {node_name(printer, node, 0), number_text(printer, i),
                                   number_text(printer, pointers)};
        const char *listed = pointer ? dialect->pointer_parameter : dialect->scalar_parameter;
        const char *started = pointer ? dialect->pointer_start : dialect->scalar_start;
        alias_lane(printer, node, 0, arguments[0]);
        if (listed)
            add_parameter(list, expand(printer, listed, kind, arguments));
        if (started)
            text_print(start, "    %s\n", expand(printer, started, kind, arguments));
    }
    if (dialect->most_pointers && pointers > dialect->most_pointers)
        fail(printer->context, FAULT_TARGET, NOWHERE, "split it into several parallel loops",
             "a parallel loop uses %d buffers, and %s allows %d", pointers, printer->gpu->arch,
             dialect->most_pointers);
    static const Phrase tensor_map = {
        "const __grid_constant__ TensorMap $0",
        "struct __align__(64) TensorMap {\n    u64 opaque[16];\n};\n"};
    for (int i = 0; i < routine->tensor_maps.count; i++)
        add_parameter(list, SAY(printer, &tensor_map, NO_KIND, tensor_map_text(printer, i)));
    add_parameter(list, dialect->last_parameters);
}

static void print_kernel(Printer *printer, const Routine *routine, const char *name) {
    Context *context = printer->context;
    const Dialect *dialect = printer->dialect;
    printer->routine = routine;
    printer->lanes = NEW_ARRAY(context, const char **, routine->node_count);
    printer->temporaries = 0;

    Text list = {.context = context}, start = {.context = context}, bounds = {.context = context};
    declare_parameters(printer, &list, &start);
    if (routine->resident_groups)
        text_print(&bounds, ", %d", routine->resident_groups);
    if (routine->cluster_groups > 1)
        name =
            format_string(context, "__cluster_dims__(%d, 1, 1) %s", routine->cluster_groups, name);
    text_print(&printer->text, "\n%s(%s) {\n%s",
               EXPAND(printer, dialect->kernel, NO_KIND, name,
                      number_text(printer, routine->threads), text_string(&bounds)),
               text_string(&list), text_string(&start));
    printer->depth = 1;
    if (routine->pins_shared)
        print_pinned_shared(printer);
    else if (dialect->shared)
        print_line(printer, "%s",
                   EXPAND(printer, dialect->shared, NO_KIND,
                          number_text(printer, larger(routine->shared_bytes, 1))));
    if (printer->gpu->early_launch && !routine->awaits_earlier)
        print_line(printer, "asm volatile(\"griddepcontrol.wait;\" ::: \"memory\");");
    print_block(printer, routine->body);
    close_brace(printer);
}

const char *source_kernel_name(Context *context, const Unit *unit, int kernel) {
    const char *hint = inert_name(context, unit->kernels.items[kernel]->name);
    return format_string(context, "k%d%s%s", kernel, *hint ? "_" : "", hint);
}

const char *emit_source(Context *context, const Unit *unit, const Gpu *gpu, bool precise) {
    Printer printer = {
        .context = context,
        .gpu = gpu,
        .dialect = dialect_of(gpu->device),
        .precise = precise,
        .text = {.context = context},
        .globals = {.context = context},
        .scratch = {.context = context},
    };
    for (int i = 0; i < unit->kernels.count; i++)
        print_kernel(&printer, unit->kernels.items[i], source_kernel_name(context, unit, i));
    return format_string(context, "%s%s%s", printer.dialect->preamble,
                         text_string(&printer.globals), text_string(&printer.text));
}
