/* Loop IR to LLVM IR, node for node. Nothing here fails or allocates from the context, so no
 * error ever unwinds past an LLVM object. */
#ifndef TILEC_EMIT_LLVM_TRANSLATE_H
#define TILEC_EMIT_LLVM_TRANSLATE_H

#include "emit/llvm/api.h"
#include "loop/loop.h"
#include "target/target.h"

typedef struct {
    const Cpu *cpu;
    LLVMContextRef context;
    LLVMModuleRef module;
    LLVMBuilderRef builder;
    LLVMValueRef *values; /* by Node.id, with room for the longest routine */
    LLVMTypeRef *members; /* room for the most slots of a routine */
    void *table;          /* room for the largest table */
    LLVMValueRef function;
    LLVMBasicBlockRef after_loop;
    LLVMTypeRef workspace;
} Translator;

/* Adds the unit's host routines to the module. */
void translate_unit(Translator *translator, const Unit *unit);

/* A new block of the present function. */
LLVMBasicBlockRef add_block(const Translator *translator, const char *name);
LLVMValueRef allocate_on_stack(const Translator *translator, LLVMTypeRef type);

/* Types and operands (values.c). Halves are i16, as they are never computed with. */
LLVMTypeRef translate_kind(const Translator *translator, Kind kind);
LLVMValueRef operand_of(const Translator *translator, const Node *node, int index);
LLVMValueRef i32_constant(const Translator *translator, int64_t value);
LLVMValueRef splat_lanes(const Translator *translator, LLVMValueRef scalar, int lanes);
/* `overloads` are the types that complete the intrinsic's name. */
LLVMValueRef call_intrinsic(const Translator *translator, const char *name, LLVMTypeRef *overloads,
                            int overload_count, LLVMValueRef *arguments, int count);
/* The nodes from LOOP_LANE_INDEX to LOOP_ANY, with LOOP_SCALE. */
LLVMValueRef translate_arithmetic(const Translator *translator, const Node *node);

/* Instructions on parts of a lane (units.c). */
LLVMValueRef translate_dot(const Translator *translator, const Node *node);
LLVMValueRef translate_lookup(const Translator *translator, const Node *node);

/* The LOOP_AMX_ nodes (units.c). */
LLVMValueRef translate_amx(const Translator *translator, const Node *node);

/* Loads, stores, gathers, scatters and atomics (memory.c). */
LLVMValueRef translate_access(const Translator *translator, const Node *node);

/* `count` lanes from `first` on, which may be negative. Those that the vector lacks are 0
 * (masks.c). */
LLVMValueRef lanes_from(const Translator *translator, LLVMValueRef vector, int first, int count);
/* For the optimised module (masks.c). */
void repair_masked_accesses(const Translator *translator);

#endif
