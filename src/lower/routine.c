/* Workers and kernels, and how they get at the entry's values. */
#include "lower/core.h"

#include "base/text.h"

#include <string.h>

typedef struct {
    int index;
    Node *node; /* visible everywhere, once it has been asked for outside a floor */
} Capture;

static Node *receive_parameter(Lowering *lowering, Kind kind, int index) {
    (void)index;
    return put_parameter(lowering->writer, kind, NULL);
}

void start_function(Lowering *lowering) {
    const Function *function = lowering->plan->function;
    lowering->scalars = NEW_ARRAY(lowering->context, Node *, function->value_count);
    lowering->marks = NEW_ARRAY(lowering->context, Node *, function->value_count);
    lowering->lengths = NEW_ARRAY(lowering->context, Node *, function->span_count);
    lowering->tensors = NEW_ARRAY(lowering->context, TensorNodes, function->tensors.count);
}

static Lowering *bare_lowering(const Plan *plan, Unit *unit, const char *name, Linkage linkage,
                               Kind result) {
    Context *context = plan->context;
    return MAKE(context, Lowering, .context = context, .plan = plan, .unit = unit,
                .writer = begin_routine(context, unit, name, linkage, result),
                .on_gpu = linkage == ROUTINE_KERNEL);
}

Lowering *new_lowering(const Plan *plan, Unit *unit, const char *name, Linkage linkage,
                       Kind result) {
    Lowering *lowering = bare_lowering(plan, unit, name, linkage, result);
    start_function(lowering);
    return lowering;
}

/* The tables are as long as the whole function, so a finished routine hands them on. */
static void take_tables(Lowering *lowering, const Lowering *finished) {
    const Function *function = lowering->plan->function;
    size_t values = (size_t)function->value_count * sizeof(Node *);
    lowering->scalars = (Node **)memset((void *)finished->scalars, 0, values);
    lowering->marks = (Node **)memset((void *)finished->marks, 0, values);
    lowering->lengths = (Node **)memset((void *)finished->lengths, 0,
                                        (size_t)function->span_count * sizeof(Node *));
    lowering->tensors =
        memset(finished->tensors, 0, (size_t)function->tensors.count * sizeof(TensorNodes));
    lowering->last_inner = finished->last_inner;
}

static Lowering *begin_routine_of(Lowering *host, const char *role, Linkage linkage, Kind result) {
    Unit *unit = host->unit;
    const char *name =
        format_string(host->context, "%s_%s%d", unit->hosts.items[0]->name, role,
                      linkage == ROUTINE_KERNEL ? unit->kernels.count : unit->hosts.count);
    Lowering *lowering = bare_lowering(host->plan, unit, name, linkage, result);
    if (linkage != ROUTINE_KERNEL && host->last_inner &&
        host->last_inner->plan->function == host->plan->function)
        take_tables(lowering, host->last_inner);
    else
        start_function(lowering);
    host->last_inner = lowering;
    lowering->prelude = host->prelude;
    lowering->host = host;
    lowering->receive = receive_parameter;
    return lowering;
}

Lowering *begin_inner_routine(Lowering *host, const char *role, Kind result) {
    return begin_routine_of(host, role, ROUTINE_INTERNAL, result);
}

Lowering *begin_program_routine(Lowering *host, Linkage linkage, const Mapper *mapper,
                                void *mapping) {
    Lowering *lowering =
        begin_routine_of(host, linkage == ROUTINE_KERNEL ? "kernel" : "worker", linkage, NO_KIND);
    lowering->mapper = mapper;
    lowering->mapping = mapping;
    return lowering;
}

Node *capture(Lowering *lowering, Node *host_node) {
    Writer *writer = lowering->writer;
    if (host_node->code == LOOP_CONSTANT)
        return put_constant(writer, host_node->kind, host_node->bits);
    Capture *known = table_get(&lowering->received, &host_node->id, sizeof host_node->id);
    if (!known) {
        known = NEW(lowering->context, Capture);
        known->index = lowering->captures.count;
        PUSH(lowering->context, lowering->captures, host_node);
        table_put(lowering->context, &lowering->received, &host_node->id, sizeof host_node->id,
                  known);
    }
    if (known->node)
        return known->node;
    if (writer->floor)
        return lowering->receive(lowering, host_node->kind, known->index);
    Block *here = writer->block, *steady = writer->steady;
    writer->block = writer->routine->body;
    writer->steady = NULL;
    known->node = lowering->receive(lowering, host_node->kind, known->index);
    writer->block = here;
    writer->steady = steady;
    return known->node;
}

Node *scalar_of(Lowering *lowering, const Value *value) {
    Node *node = lowering->scalars[value->id];
    if (node)
        return node;
    REQUIRE(lowering->context, lowering->host);
    return capture(lowering, scalar_of(lowering->host, value));
}

const TensorNodes *tensor_nodes(Lowering *lowering, const Tensor *tensor) {
    TensorNodes *nodes = &lowering->tensors[tensor->id];
    if (!lowering->host) {
        nodes->base = lowering->tensors[memory_owner(tensor)->id].base;
    } else if (!nodes->base) {
        Block *floor = lowering->writer->floor;
        lowering->writer->floor = NULL;
        const TensorNodes *outside = tensor_nodes(lowering->host, tensor);
        nodes->base = capture(lowering, outside->base);
        for (int a = 0; a < tensor->rank; a++) {
            nodes->extents[a] = capture(lowering, outside->extents[a]);
            nodes->strides[a] = capture(lowering, outside->strides[a]);
        }
        lowering->writer->floor = floor;
    }
    return nodes;
}

Node *count_elements(Lowering *lowering, const Tensor *tensor) {
    Writer *writer = lowering->writer;
    Node *elements = put_i64(writer, 1);
    for (int a = 0; a < tensor->rank; a++)
        elements =
            put_saturating_product(writer, elements, tensor_nodes(lowering, tensor)->extents[a]);
    return elements;
}

Node *tensor_exceeds(Lowering *lowering, const Tensor *tensor, int64_t bytes) {
    Writer *writer = lowering->writer;
    return put_binary(writer, LOOP_LESS, put_i64(writer, bytes / element_bytes(tensor->type)),
                      count_elements(lowering, tensor));
}

Node *slot_pointer(Lowering *lowering, int slot, ElementType type) {
    return put_node(lowering->writer,
                    (Node){.code = LOOP_SLOT,
                           .kind = pointer_kind(memory_type(type), lowering->workspace->kind.space),
                           .operand_count = 1,
                           .operands = &lowering->workspace,
                           .count = slot});
}

Node *axis_length(Lowering *lowering, Axis axis) {
    if (!axis.span)
        return put_i64(lowering->writer, axis.length);
    Node *length = lowering->lengths[axis.span->id];
    return length ? length : capture(lowering, axis_length(lowering->host, axis));
}

static Node *word_of(Writer *writer, Node *value) {
    ElementType type = value->kind.element;
    if (value->kind.space)
        return put_bitcast(writer, value, scalar_kind(TYPE_I64));
    if (is_float(type))
        value = put_retype(writer, value, integer_type(element_bytes(type), false));
    return put_convert(writer, value, TYPE_I64);
}

static Node *from_word(Writer *writer, Node *word, Kind kind) {
    if (kind.space)
        return put_bitcast(writer, word, kind);
    if (kind.element == TYPE_BOOL)
        return put_with(writer, LOOP_NOT_EQUAL, word, 0);
    Node *raw = put_convert(writer, word, integer_type(element_bytes(kind.element), false));
    return is_float(kind.element) ? put_bitcast(writer, raw, kind)
                                  : put_convert(writer, word, kind.element);
}

Node *load_word(Writer *writer, Node *words, int index, Kind kind) {
    Node *word = put_load(writer, put_offset(writer, words, put_i64(writer, index)), 1, NULL);
    return from_word(writer, word, kind);
}

Node *store_words(Writer *writer, const Nodes *values, int first) {
    Node *words = put_array(writer, TYPE_I64, first + values->count + 1, "words");
    for (int i = 0; i < values->count; i++)
        put_store(writer, put_offset(writer, words, put_i64(writer, first + i)),
                  word_of(writer, values->items[i]), NULL);
    return words;
}
