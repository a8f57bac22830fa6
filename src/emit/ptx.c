/* The nodes of loop/matrix_codes.def, as inline PTX in CUDA source. */
#include "emit/source_printer.h"
#include "loop/matrix.h"

#include <inttypes.h>
#include <string.h>

/* The operands of one asm statement. All outputs are added before any input. */
typedef struct {
    Printer *printer;
    Text outputs, inputs;
    int count;
} Statement;

static const char *bind(Statement *statement, const char *constraint, const char *value) {
    bool written = constraint[0] == '=' || constraint[0] == '+';
    Text *list = written ? &statement->outputs : &statement->inputs;
    text_print(list, "%s\"%s\"(%s)", list->length ? ", " : "", constraint, value);
    return format_string(statement->printer->context, "%%%d", statement->count++);
}

static const char *shared_address(Printer *printer, const Node *pointer) {
    return format_string(printer->context, "(unsigned)__cvta_generic_to_shared(%s)",
                         lane_text(printer, pointer, 0));
}

/* `access` is "", "=" or "+". */
static const char *bind_lane(Statement *statement, const char *access, const Node *node, int lane) {
    ElementType type = node->kind.element;
    if (node->kind.space == SPACE_SHARED)
        return bind(statement, "r", shared_address(statement->printer, node));
    const char *letter = node->kind.space || element_bytes(type) == 8 ? "l"
                         : type == TYPE_F32                           ? "f"
                                                                      : "r";
    letter = type == TYPE_F64 && !node->kind.space ? "d" : letter;
    return bind(statement, format_string(statement->printer->context, "%s%s", access, letter),
                lane_text(statement->printer, node, lane));
}

/* Every lane of the nodes, as a list in braces. */
static const char *bind_list(Statement *statement, const char *access, const Node *const *nodes,
                             int count) {
    Text list = {.context = statement->printer->context};
    for (int i = 0; i < count; i++)
        for (int lane = 0; lane < nodes[i]->kind.lanes; lane++)
            text_print(&list, "%s%s", list.length ? ", " : "",
                       bind_lane(statement, access, nodes[i], lane));
    return format_string(list.context, "{%s}", text_string(&list));
}

static const char *bind_operands(Statement *statement, const char *access, const Node *node,
                                 int first, int end) {
    return bind_list(statement, access, (const Node *const *)node->operands + first, end - first);
}

static const char *bind_map(Statement *statement, const Node *node) {
    Printer *printer = statement->printer;
    return bind(statement, "l",
                format_string(printer->context, "&%s", tensor_map_text(printer, (int)node->count)));
}

static const char *ptx_type(ElementType type) {
    return type == TYPE_I8 ? "s8" : type == TYPE_I32 ? "s32" : element_name(type);
}

static const char *factor_type(ElementType type) {
    return type == TYPE_F32 ? "tf32" : ptx_type(type) + (is_byte_float(type) ? strlen("f8") : 0);
}

/* How both kinds of matrix instruction name their shape, and then their types. */
static const char *unit_text(Printer *printer, const Node *node, int columns, const char *between) {
    const MatrixUnit *unit = &printer->gpu->units.items[node->bits];
    return format_string(printer->context, "sync.aligned.m%dn%dk%d%s.%s.%s.%s", unit->rows, columns,
                         unit->depth, between, ptx_type(unit->sum), factor_type(unit->left),
                         factor_type(unit->right));
}

/* Barriers 0 and 1 are the group's and the computing threads', and 4 is for votes. */
static const char *ping_pong(Statement *statement, const Node *node) {
    Printer *printer = statement->printer;
    const char *barrier =
        format_string(printer->context, "2 + %s", lane_text(printer, node->operands[0], 0));
    return format_string(printer->context, "bar.%s %s, 256;",
                         node->code == LOOP_PING_PONG_WAIT ? "sync" : "arrive",
                         bind(statement, "r", barrier));
}

/* Without its semicolon. The coordinates end before operand `end`. */
static const char *box_load(Statement *statement, const Node *node, int end, const char *hint) {
    const char *to = bind_lane(statement, "", node->operands[0], 0);
    const char *mbarrier = bind_lane(statement, "", node->operands[1], 0);
    const char *map = bind_map(statement, node);
    bool own = statement->printer->gpu->copies_to_group && node->code != LOOP_BULK_MULTICAST;
    return format_string(statement->printer->context,
                         "cp.async.bulk.tensor.%dd.shared::%s.global.mbarrier::complete_tx::"
                         "bytes%s [%s], [%s, %s], [%s]",
                         end - 2, own ? "cta" : "cluster", hint, to, map,
                         bind_operands(statement, "", node, 2, end), mbarrier);
}

static const char *bulk_load(Statement *statement, const Node *node) {
    return format_string(statement->printer->context, "%s;",
                         box_load(statement, node, node->operand_count, ""));
}

static const char *bulk_multicast(Statement *statement, const Node *node) {
    int last = node->operand_count - 1;
    const char *load = box_load(statement, node, last, ".multicast::cluster");
    return format_string(statement->printer->context,
                         "{ .reg .b16 ranks; cvt.u16.u32 ranks, %s; %s, ranks; }",
                         bind_lane(statement, "", node->operands[last], 0), load);
}

static const char *bulk_stream(Statement *statement, const Node *node) {
    Printer *printer = statement->printer;
    int last = node->operand_count - 1;
    const char *first = bind(statement, "r",
                             format_string(printer->context, "(unsigned)%s",
                                           lane_text(printer, node->operands[last], 0)));
    const char *hinted = box_load(statement, node, last, ".L2::cache_hint");
    return format_string(printer->context,
                         "{ .reg .pred first; .reg .b64 policy; setp.ne.u32 first, %s, 0; "
                         "createpolicy.fractional.L2::evict_first.b64 policy; "
                         "@first %s, policy; @!first %s; }",
                         first, hinted, box_load(statement, node, last, ""));
}

static const char *bulk_store(Statement *statement, const Node *node) {
    bool adds = node->code == LOOP_BULK_ADD;
    const char *from = bind_lane(statement, "", node->operands[0], 0);
    const char *map = bind_map(statement, node);
    return format_string(
        statement->printer->context,
        "cp%s.async.bulk.tensor.%dd.global.shared::cta%s.bulk_group [%s, %s], [%s]; "
        "cp.async.bulk.commit_group;",
        adds ? ".reduce" : "", node->operand_count - 1, adds ? ".add" : "", map,
        bind_operands(statement, "", node, 1, node->operand_count), from);
}

static const char *send_to_group(Statement *statement, const Node *node) {
    const char *to = bind_lane(statement, "", node->operands[0], 0);
    const char *mbarrier = bind_lane(statement, "", node->operands[1], 0);
    const char *rank = bind_lane(statement, "", node->operands[2], 0);
    return format_string(statement->printer->context,
                         "{ .reg .b32 to, arrivals; mapa.shared::cluster.u32 to, %s, %s; "
                         "mapa.shared::cluster.u32 arrivals, %s, %s; st.async.shared::cluster."
                         "mbarrier::complete_tx::bytes.v4.%s [to], %s, [arrivals]; }",
                         to, rank, mbarrier, rank, ptx_type(node->operands[3]->kind.element),
                         bind_operands(statement, "", node, 3, 4));
}

static const char *load_matrices(Statement *statement, const Node *node) {
    const char *results = bind_list(statement, "=", &node, 1);
    return format_string(statement->printer->context,
                         "ldmatrix.sync.aligned.m8n8.x%d%s.shared.b16 %s, [%s];", node->kind.lanes,
                         node->count ? ".trans" : "", results,
                         bind_lane(statement, "", node->operands[0], 0));
}

/* Four instructions of 8 rows and 4 terms, on the operands of the one that they stand for. */
static const char *short_f64_mmas(Statement *statement, const Node *node) {
    for (int i = 0; i < node->operand_count; i++)
        bind_operands(statement, "", node, i, i + 1);
#define SHORT_MMA "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 "
    return "{ .reg .f64 s<4>; " SHORT_MMA "{s0, s1}, {%4}, {%8}, {%10, %11}; " SHORT_MMA
           "{s2, s3}, {%5}, {%8}, {%12, %13}; " SHORT_MMA
           "{s0, s1}, {%6}, {%9}, {s0, s1}; " SHORT_MMA
           "{%2, %3}, {%7}, {%9}, {s2, s3}; mov.f64 %0, s0; mov.f64 %1, s1; }";
#undef SHORT_MMA
}

static const char *store_matrices(Statement *statement, const Node *node) {
    const char *to = bind_lane(statement, "", node->operands[0], 0);
    return format_string(statement->printer->context,
                         "stmatrix.sync.aligned.m8n8.x%d%s.shared.b16 [%s], %s;",
                         node->operands[1]->kind.lanes, node->count ? ".trans" : "", to,
                         bind_operands(statement, "", node, 1, 2));
}

static const char *warp_mma(Statement *statement, const Node *node) {
    const char *results = bind_list(statement, "=", &node, 1);
    if (node->kind.element == TYPE_F64 && !statement->printer->gpu->tall_f64_unit)
        return short_f64_mmas(statement, node);
    const char *a = bind_operands(statement, "", node, 0, 1);
    const char *b = bind_operands(statement, "", node, 1, 2);
    return format_string(statement->printer->context, "mma.%s.%s %s, %s, %s, %s;",
                         unit_text(statement->printer, node, 2 * node->kind.lanes, ".row.col"),
                         ptx_type(node->kind.element), results, a, b,
                         bind_operands(statement, "", node, 2, 3));
}

static const char *warpgroup_mma(Statement *statement, const Node *node) {
    const MatrixUnit *unit = &statement->printer->gpu->units.items[node->bits];
    bool a_in_registers = node->operands[0]->kind.lanes > 1;
    bool tests = node->count & WARPGROUP_ADDS_IF, reuses = node->count & WARPGROUP_REUSE;
    int end = node->operand_count - tests;
    const char *sums = bind_operands(statement, "+", node, 2, end);
    const char *a = a_in_registers ? bind_operands(statement, "", node, 0, 1)
                                   : bind_lane(statement, "", node->operands[0], 0);
    const char *b = bind_lane(statement, "", node->operands[1], 0);
    Text text = {.context = statement->printer->context};
    if (tests || reuses)
        text_print(&text, "{ .reg .pred adds; setp.ne.u32 adds, %s, 0; ",
                   tests ? bind_lane(statement, "", node->operands[end], 0)
                         : bind(statement, "r", "pinned & 1"));
    text_print(&text, "wgmma.mma_async.%s %s, %s, %s, %s",
               unit_text(statement->printer, node, 2 * (end - 2), ""), sums, a, b,
               tests || reuses                     ? "adds"
               : node->count & WARPGROUP_OVERWRITE ? "0"
                                                   : "1");
    if (is_float(unit->sum))
        text_print(&text, ", 1, 1");
    if (unit->transposes && !a_in_registers)
        text_print(&text, ", %d", (node->count & WARPGROUP_TRANSPOSE_A) != 0);
    if (unit->transposes)
        text_print(&text, ", %d", (node->count & WARPGROUP_TRANSPOSE_B) != 0);
    text_print(&text, tests || reuses ? "; }" : ";");
    return text_string(&text);
}

/* Binding the variables keeps the compiler from moving their other uses into the run. */
static const char *warpgroup_edge(Statement *statement, const Node *node) {
    bind_operands(statement, "+", node, 0, node->operand_count);
    if (node->code == LOOP_WARPGROUP_BEGIN)
        return "wgmma.fence.sync.aligned;";
    return format_string(statement->printer->context, "wgmma.wait_group.sync.aligned %" PRId64 ";",
                         node->count);
}

static const char *pin(Statement *statement, const Node *node) {
    bind_operands(statement, "+", node, 0, 1);
    return "";
}

/* In a text, $0 to $3 are the node's operands, $r its result, $m its tensor map and $c its count.
 */
static const struct {
    Code code;
    const char *text;
    const char *(*write)(Statement *statement, const Node *node);
} instructions[] = {
    {LOOP_COPY, .text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"},
    {LOOP_COPY_WORD, .text = "cp.async.ca.shared.global [$0], [$1], 4, $2;"},
    {LOOP_COPY_COMMIT, .text = "cp.async.commit_group;"},
    {LOOP_COPY_WAIT, .text = "cp.async.wait_group $c;"},
    {LOOP_AWAIT_EARLIER, .text = "griddepcontrol.wait;"},
    {LOOP_LAUNCH_NEXT, .text = "griddepcontrol.launch_dependents;"},
    {LOOP_PARTIAL_BARRIER, .text = "bar.sync 1, $c;"},
    {LOOP_WARPGROUP_BARRIER, .text = "{ .reg .b32 own; add.u32 own, $0, 8; bar.sync own, 128; }"},
    {LOOP_CLUSTER_BARRIER, .text = "fence.mbarrier_init.release.cluster; "
                                   "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"},
    {LOOP_VOTING_BARRIER, .text = "{ .reg .pred vote; setp.ne.u32 vote, $0, 0; "
                                  "bar.red.or.pred vote, 4, $c, vote; selp.u32 $r, 1, 0, vote; }"},
    {LOOP_WARP_ALL, .text =
                        "{ .reg .pred vote; setp.ne.u32 vote, $0, 0; "
                        "vote.sync.all.pred vote, vote, 0xffffffff; selp.u32 $r, 1, 0, vote; }"},
    {LOOP_ELECT, .text = "{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; "
                         "selp.u32 $r, 1, 0, chosen; }"},
    {LOOP_PING_PONG_WAIT, .write = ping_pong},
    {LOOP_PING_PONG_RELEASE, .write = ping_pong},
    {LOOP_TAKE_REGISTERS, .text = "setmaxnreg.inc.sync.aligned.u32 $c;"},
    {LOOP_GIVE_REGISTERS, .text = "setmaxnreg.dec.sync.aligned.u32 $c;"},
    {LOOP_ASYNC_FENCE, .text = "fence.proxy.async.shared::cta;"},
    {LOOP_MBARRIER_INIT, .text = "mbarrier.init.shared::cta.b64 [$0], $c;"},
    {LOOP_MBARRIER_EXPECT, .text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $c;"},
    {LOOP_MBARRIER_EXPECT_SOME, .text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"},
    {LOOP_MBARRIER_ARRIVE, .text = "{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; "
                                   "@chosen mbarrier.arrive.shared::cta.b64 _, [$0]; }"},
    {LOOP_MBARRIER_ARRIVE_ALL,
     .text = "{ .reg .pred chosen; .reg .b32 lane, there; bar.warp.sync 0xffffffff; mov.u32 lane, "
             "%%laneid; "
             "setp.lt.u32 chosen, lane, $c; add.u32 lane, lane, $1; @chosen "
             "mapa.shared::cluster.u32 there, $0, lane; "
             "@chosen mbarrier.arrive.shared::cluster.b64 _, [there]; }"},
    {LOOP_MBARRIER_ARRIVE_EACH, .text = "mbarrier.arrive.shared::cta.b64 _, [$0];"},
    {LOOP_MBARRIER_COPIED, .text = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];"},
    {LOOP_MBARRIER_WAIT, .text = "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta"
                                 ".b64 done, [$0], $1; @!done bra again; }"},
    {LOOP_MBARRIER_TEST, .text = "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 "
                                 "done, [$0], $1; selp.u32 $r, 1, 0, done; }"},
    {LOOP_SEND, .write = send_to_group},
    {LOOP_BULK_COPY, .text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                             "[$0], [$1], $2, [$3];"},
    {LOOP_ADD_BYTES, .text = "dp4a.s32.s32 $r, $0, 0x01010101, $1;"},
    {LOOP_PREFETCH_MAP, .text = "prefetch.tensormap [$m];"},
    {LOOP_BULK_LOAD, .write = bulk_load},
    {LOOP_BULK_STREAM, .write = bulk_stream},
    {LOOP_BULK_MULTICAST, .write = bulk_multicast},
    {LOOP_BULK_STORE, .write = bulk_store},
    {LOOP_BULK_ADD, .write = bulk_store},
    {LOOP_BULK_WAIT, .text = "cp.async.bulk.wait_group.read $c;"},
    {LOOP_LOAD_MATRICES, .write = load_matrices},
    {LOOP_STORE_MATRICES, .write = store_matrices},
    {LOOP_WARP_MMA, .write = warp_mma},
    {LOOP_WARPGROUP_MMA, .write = warpgroup_mma},
    {LOOP_WARPGROUP_BEGIN, .write = warpgroup_edge},
    {LOOP_WARPGROUP_COMMIT, .text = "wgmma.commit_group.sync.aligned;"},
    {LOOP_WARPGROUP_END, .write = warpgroup_edge},
    {LOOP_PIN, .write = pin},
};

static const char *fill_in(Statement *statement, const Node *node, const char *template) {
    Text text = {.context = statement->printer->context};
    const char *result = node->kind.lanes ? bind_lane(statement, "=", node, 0) : "";
    for (const char *mark; (mark = strchr(template, '$')); template = mark + 2)
        text_print(&text, "%.*s%s", (int)(mark - template), template,
                   mark[1] == 'r'   ? result
                   : mark[1] == 'm' ? bind_map(statement, node)
                   : mark[1] == 'c' ? format_string(text.context, "%" PRId64, node->count)
                                    : bind_lane(statement, "", node->operands[mark[1] - '0'], 0));
    return format_string(text.context, "%s%s", text_string(&text), template);
}

static const char *instruction_text(Statement *statement, const Node *node) {
    for (int i = 0; i < COUNT_OF(instructions); i++)
        if (instructions[i].code == node->code)
            return instructions[i].write ? instructions[i].write(statement, node)
                                         : fill_in(statement, node, instructions[i].text);
    UNREACHABLE(statement->printer->context);
}

/* The assembler cannot see through a shuffle, but knows that its result is the same in all lanes.
 */
void print_pinned_shared(Printer *printer) {
    print_line(printer, "extern __shared__ __align__(1024) u8 storage[];");
    print_line(printer, "const unsigned pinned = __shfl_sync(0xffffffffu, "
                        "(unsigned)__cvta_generic_to_shared(storage), 0);");
    print_line(printer, "u8 *const shared = (u8 *)__cvta_shared_to_generic(pinned);");
}

void print_ptx_node(Printer *printer, const Node *node) {
    if (node->kind.lanes > 0)
        declare_lanes(printer, node);
    if (node->code == LOOP_DESCRIPTOR) {
        print_line(printer, "%s = (%s >> 4 & 0x3fff) | 0x%" PRIx64 "ull;",
                   lane_text(printer, node, 0), shared_address(printer, node->operands[0]),
                   node->bits);
        return;
    }
    if (node->code == LOOP_PICK_BYTES) {
        print_line(printer, "%s = __byte_perm(%s, %s, %s);", lane_text(printer, node, 0),
                   lane_text(printer, node->operands[0], 0),
                   lane_text(printer, node->operands[1], 0),
                   node->operand_count > 2
                       ? lane_text(printer, node->operands[2], 0)
                       : format_string(printer->context, "0x%x", (unsigned)node->count));
        return;
    }
    Statement statement = {.printer = printer,
                           .outputs = {.context = printer->context},
                           .inputs = {.context = printer->context}};
    const char *text = instruction_text(&statement, node);
    print_line(printer, "asm volatile(\"%s\" : %s : %s%s);", text, text_string(&statement.outputs),
               text_string(&statement.inputs), node->code == LOOP_WARP_MMA ? "" : " : \"memory\"");
}
