/* Routines, control flow, calls and storage. */
#include "emit/llvm/translate.h"

#include <stdio.h>
#include <string.h>

enum { VECTOR_ALIGNMENT = 64 };

static void translate_block(Translator *translator, const Block *block);

LLVMBasicBlockRef add_block(const Translator *translator, const char *name) {
    return LLVMAppendBasicBlockInContext(translator->context, translator->function, name);
}

/* Goes on in `block`, which takes its place in the text after what has been written. */
static void enter_block(const Translator *translator, LLVMBasicBlockRef block) {
    LLVMMoveBasicBlockAfter(block, LLVMGetInsertBlock(translator->builder));
    LLVMPositionBuilderAtEnd(translator->builder, block);
}

LLVMValueRef allocate_on_stack(const Translator *translator, LLVMTypeRef type) {
    LLVMBuilderRef builder = translator->builder;
    LLVMBasicBlockRef here = LLVMGetInsertBlock(builder);
    LLVMBasicBlockRef entry = LLVMGetEntryBasicBlock(translator->function);
    LLVMPositionBuilderBefore(builder, LLVMGetBasicBlockTerminator(entry));
    LLVMValueRef memory = LLVMBuildAlloca(builder, type, "");
    LLVMPositionBuilderAtEnd(builder, here);
    return memory;
}

static void translate_loop_body(Translator *translator, const Node *node, LLVMBasicBlockRef after) {
    LLVMBasicBlockRef outer = translator->after_loop;
    translator->after_loop = after;
    translate_block(translator, node->bodies[0]);
    translator->after_loop = outer;
}

static void translate_for(Translator *translator, const Node *node) {
    LLVMBuilderRef builder = translator->builder;
    bool with_sign = is_signed(node->kind.element);
    LLVMIntPredicate below = with_sign ? LLVMIntSLT : LLVMIntULT;
    LLVMValueRef counts[2] = {operand_of(translator, node, 0)},
                 stop = operand_of(translator, node, 1);
    LLVMBasicBlockRef ways[2] = {LLVMGetInsertBlock(builder)};
    LLVMBasicBlockRef body = add_block(translator, node->name ? node->name : "loop");
    LLVMBasicBlockRef after = add_block(translator, "");
    LLVMBuildCondBr(builder, LLVMBuildICmp(builder, below, counts[0], stop, ""), body, after);
    enter_block(translator, body);
    LLVMValueRef counter = LLVMBuildPhi(builder, translate_kind(translator, node->kind), "");
    translator->values[node->id] = counter;
    translate_loop_body(translator, node, after);
    counts[1] = (with_sign ? LLVMBuildNSWAdd : LLVMBuildNUWAdd)(
        builder, counter, operand_of(translator, node, 2), "");
    ways[1] = LLVMGetInsertBlock(builder);
    LLVMAddIncoming(counter, counts, ways, 2);
    LLVMBuildCondBr(builder, LLVMBuildICmp(builder, below, counts[1], stop, ""), body, after);
    enter_block(translator, after);
}

static void translate_forever(Translator *translator, const Node *node) {
    LLVMBasicBlockRef body = add_block(translator, "loop"), after = add_block(translator, "");
    LLVMBuildBr(translator->builder, body);
    enter_block(translator, body);
    translate_loop_body(translator, node, after);
    LLVMBuildBr(translator->builder, body);
    enter_block(translator, after);
}

static void translate_if(Translator *translator, const Node *node) {
    LLVMBasicBlockRef sides[] = {add_block(translator, "then"), add_block(translator, "else")};
    LLVMBasicBlockRef after = add_block(translator, "");
    LLVMBuildCondBr(translator->builder, operand_of(translator, node, 0), sides[0], sides[1]);
    for (int side = 0; side < 2; side++) {
        enter_block(translator, sides[side]);
        if (node->bodies[side])
            translate_block(translator, node->bodies[side]);
        LLVMBuildBr(translator->builder, after);
    }
    enter_block(translator, after);
}

static void translate_jump(Translator *translator, const Node *node) {
    if (node->code == LOOP_BREAK)
        LLVMBuildBr(translator->builder, translator->after_loop);
    else if (node->operand_count)
        LLVMBuildRet(translator->builder, operand_of(translator, node, 0));
    else
        LLVMBuildRetVoid(translator->builder);
    enter_block(translator, add_block(translator, "unreached"));
}

static LLVMTypeRef function_type(const Translator *translator, Kind result, Node *const *parameters,
                                 int count) {
    LLVMTypeRef types[count + 1];
    for (int i = 0; i < count; i++)
        types[i] = translate_kind(translator, parameters[i]->kind);
    return LLVMFunctionType(translate_kind(translator, result), types, count, false);
}

static LLVMValueRef translate_call(const Translator *translator, const Node *node) {
    int count = node->operand_count - 1;
    LLVMValueRef arguments[count + 1];
    for (int i = 0; i < count; i++)
        arguments[i] = operand_of(translator, node, 1 + i);
    LLVMTypeRef type = function_type(translator, node->kind, node->operands + 1, count);
    return LLVMBuildCall2(translator->builder, type, operand_of(translator, node, 0), arguments,
                          count, "");
}

static LLVMValueRef translate_table(const Translator *translator, const Node *node) {
    ElementType type = node->kind.element;
    int bytes = element_bytes(type);
    for (int64_t i = 0; i < node->count; i++)
        bits_store((char *)translator->table + i * bytes, type, node->data[i]);
    LLVMValueRef data = LLVMConstStringInContext(translator->context, translator->table,
                                                 (unsigned)(node->count * bytes), true);
    LLVMValueRef table = LLVMAddGlobal(translator->module, LLVMTypeOf(data), "table");
    LLVMSetInitializer(table, data);
    LLVMSetGlobalConstant(table, true);
    LLVMSetLinkage(table, LLVMPrivateLinkage);
    LLVMSetAlignment(table, bytes);
    return table;
}

static LLVMValueRef translate_prefetch(const Translator *translator, const Node *node) {
    enum { READ = 0, DATA = 1 };
    LLVMValueRef arguments[] = {operand_of(translator, node, 0), i32_constant(translator, READ),
                                i32_constant(translator, node->count),
                                i32_constant(translator, DATA)};
    LLVMTypeRef type = LLVMTypeOf(arguments[0]);
    return call_intrinsic(translator, "llvm.prefetch", &type, 1, arguments, COUNT_OF(arguments));
}

/* An empty piece of assembly, whose result is in its operand's register. */
static LLVMValueRef translate_opaque(const Translator *translator, const Node *node) {
    const char *registers = node->kind.space                      ? "=r,0"
                            : translator->cpu->isa == ISA_AARCH64 ? "=w,0"
                                                                  : "=v,0";
    LLVMValueRef value = operand_of(translator, node, 0);
    LLVMTypeRef type = LLVMTypeOf(value), signature = LLVMFunctionType(type, &type, 1, false);
    LLVMValueRef nothing =
        LLVMGetInlineAsm(signature, "", 0, registers, strlen(registers), !node->kind.space, false,
                         LLVMInlineAsmDialectATT, false);
    LLVMValueRef call = LLVMBuildCall2(translator->builder, signature, nothing, &value, 1, "");
    unsigned memory = LLVMGetEnumAttributeKindForName("memory", strlen("memory"));
    LLVMAddCallSiteAttribute(call, LLVMAttributeFunctionIndex,
                             LLVMCreateEnumAttribute(translator->context, memory, 0));
    return call;
}

static LLVMValueRef translate_storage(const Translator *translator, const Node *node) {
    LLVMBuilderRef builder = translator->builder;
    Code code = node->code;
    LLVMValueRef a = operand_of(translator, node, 0), b = operand_of(translator, node, 1);
    LLVMTypeRef element = translate_kind(translator, scalar_kind(node->kind.element));
    if (code == LOOP_OFFSET)
        return LLVMBuildGEP2(builder, element, a, &b, 1, "");
    if (code == LOOP_SLOT)
        return LLVMBuildStructGEP2(builder, translator->workspace, a, (unsigned)node->count,
                                   "snapshot");
    if (code == LOOP_VARIABLE)
        return allocate_on_stack(translator, translate_kind(translator, node->kind));
    if (code == LOOP_GET)
        return LLVMBuildLoad2(builder, translate_kind(translator, node->kind), a, "");
    if (code == LOOP_SET)
        return LLVMBuildStore(builder, b, a);
    LLVMValueRef array =
        allocate_on_stack(translator, LLVMArrayType2(element, (uint64_t)node->count));
    LLVMSetAlignment(array, VECTOR_ALIGNMENT);
    return array;
}

static LLVMValueRef translate_node(Translator *translator, const Node *node) {
    Code code = node->code;
    if (code <= LOOP_ANY || code == LOOP_SCALE)
        return translate_arithmetic(translator, node);
    if (code == LOOP_DOT || code == LOOP_LOOKUP)
        return (code == LOOP_DOT ? translate_dot : translate_lookup)(translator, node);
    if (code >= LOOP_AMX_SAVE && code <= LOOP_AMX_PRODUCT)
        return translate_amx(translator, node);
    if (code >= LOOP_LOAD && code <= LOOP_COMPARE_EXCHANGE)
        return translate_access(translator, node);
    if (code == LOOP_TABLE)
        return translate_table(translator, node);
    if (code <= LOOP_SET)
        return translate_storage(translator, node);
    if (code == LOOP_ROUTINE)
        return LLVMGetNamedFunction(translator->module, node->routine->name);
    if (code == LOOP_CALL)
        return translate_call(translator, node);
    if (code == LOOP_OPAQUE)
        return translate_opaque(translator, node);
    if (code == LOOP_PREFETCH)
        return translate_prefetch(translator, node);
    if (code == LOOP_FOR)
        translate_for(translator, node);
    else if (code == LOOP_FOREVER)
        translate_forever(translator, node);
    else if (code == LOOP_IF)
        translate_if(translator, node);
    else if (code == LOOP_BREAK || code == LOOP_RETURN)
        translate_jump(translator, node);
    return NULL;
}

static void translate_block(Translator *translator, const Block *block) {
    for (int i = 0; i < block->nodes.count; i++) {
        const Node *node = block->nodes.items[i];
        translator->values[node->id] = translate_node(translator, node);
    }
}

static void add_attribute(const Translator *translator, LLVMValueRef function, unsigned place,
                          const char *name, const char *text) {
    LLVMContextRef context = translator->context;
    unsigned length = (unsigned)strlen(name);
    LLVMAddAttributeAtIndex(
        function, place,
        text ? LLVMCreateStringAttribute(context, name, length, text, (unsigned)strlen(text))
             : LLVMCreateEnumAttribute(context, LLVMGetEnumAttributeKindForName(name, length), 0));
}

static void declare_routine(const Translator *translator, const Routine *routine) {
    LLVMValueRef function =
        LLVMAddFunction(translator->module, routine->name,
                        function_type(translator, routine->result, routine->parameters.items,
                                      routine->parameters.count));
    if (routine->linkage == ROUTINE_INTERNAL)
        LLVMSetLinkage(function, LLVMInternalLinkage);
    unsigned whole = (unsigned)LLVMAttributeFunctionIndex;
    add_attribute(translator, function, whole, "nounwind", NULL);
    add_attribute(translator, function, whole, "no-builtins", "");
    if (translator->cpu->vector_bytes == 64)
        add_attribute(translator, function, whole, "prefer-vector-width", "512");
    LLVMSetAlignment(function, VECTOR_ALIGNMENT);
}

/* Snapshots are addressed as members of a named type, so the plan's bytes can be checked against
 * the module. An unused declaration keeps the type there whatever becomes of the addresses. */
static void describe_workspace(Translator *translator, const Routine *routine) {
    char name[40];
    (void)snprintf(name, sizeof name, "workspace.%d", routine->loop_number);
    LLVMTypeRef byte = LLVMInt8TypeInContext(translator->context);
    for (int i = 0; i < routine->slots.count; i++)
        translator->members[i] = LLVMArrayType2(byte, (uint64_t)routine->slots.items[i].bytes);
    translator->workspace = LLVMStructCreateNamed(translator->context, name);
    LLVMStructSetBody(translator->workspace, translator->members, routine->slots.count, true);
    LLVMAddGlobal(translator->module, translator->workspace, name);
}

static void translate_routine(Translator *translator, const Routine *routine) {
    LLVMBuilderRef builder = translator->builder;
    translator->function = LLVMGetNamedFunction(translator->module, routine->name);
    if (routine->slots.count)
        describe_workspace(translator, routine);
    LLVMBasicBlockRef entry = add_block(translator, "entry"),
                      start = add_block(translator, "start");
    LLVMPositionBuilderAtEnd(builder, entry);
    LLVMBuildBr(builder, start);
    LLVMPositionBuilderAtEnd(builder, start);
    translate_block(translator, routine->body);
    if (routine->result.lanes)
        LLVMBuildUnreachable(builder);
    else
        LLVMBuildRetVoid(builder);
}

void translate_unit(Translator *translator, const Unit *unit) {
    for (int i = 0; i < unit->hosts.count; i++)
        declare_routine(translator, unit->hosts.items[i]);
    for (int i = 0; i < unit->hosts.count; i++)
        translate_routine(translator, unit->hosts.items[i]);
}
