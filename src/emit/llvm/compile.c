/* Runs LLVM on a unit. The code arrives vectorised, blocked and hoisted, so a short pipeline that
 * only cleans up is enough, and keeps compiles quick. */
#include "emit/llvm.h"

#include "base/integer.h"
#include "base/text.h"
#include "base/threads.h"
#include "emit/llvm/built.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if LLVM_VERSION_MAJOR >= 18
#define COMBINE "instcombine<no-verify-fixpoint>"
#else
#define COMBINE "instcombine"
#endif
#define PIPELINE "function(lower-expect,sroa,simplifycfg,early-cse," COMBINE ",simplifycfg,adce)"

/* From malloc, since an interrupted compilation leaves it to the thread that is inside LLVM. */
typedef struct {
    LlvmOutput output;
    Translator translator; /* its arrays are the context's, and only for the caller's thread */
    LLVMTargetMachineRef machine;
    LLVMMemoryBufferRef buffer;
    char *text;
    char error[600]; /* empty while all is well */
    Bytes result;    /* in the context */
} Job;

Cpu detect_host_cpu(Context *context) {
    char name[64], features[4096];
    char *text = LLVMGetHostCPUName();
    (void)snprintf(name, sizeof name, "%s", text);
    LLVMDisposeMessage(text);
    text = LLVMGetHostCPUFeatures();
    (void)snprintf(features, sizeof features, "%s", text);
    LLVMDisposeMessage(text);
    return host_cpu(context, name, features);
}

static void report(const LlvmProgress *progress, const char *step) {
    if (progress)
        progress->step(progress->data, step);
}

/* Keeps LLVM's message if `failed`, and frees it. */
static bool succeeded(Job *job, bool failed, char *const *message) {
    if (failed)
        (void)snprintf(job->error, sizeof job->error, "%s",
                       *message ? *message : "no reason given");
    LLVMDisposeMessage(*message);
    return !failed;
}

static bool build_module(Job *job, const Unit *unit) {
    Translator *translator = &job->translator;
    const Cpu *cpu = translator->cpu;
    LLVMTargetRef target = NULL;
    char *message = NULL;
    if (!succeeded(job, LLVMGetTargetFromTriple(cpu->triple, &target, &message), &message))
        return false;
    job->machine =
        LLVMCreateTargetMachine(target, cpu->triple, cpu->name, cpu->features,
                                LLVMCodeGenLevelDefault, LLVMRelocPIC, LLVMCodeModelDefault);
    translator->context = LLVMContextCreate();
    translator->module = LLVMModuleCreateWithNameInContext("tilec", translator->context);
    translator->builder = LLVMCreateBuilderInContext(translator->context);
    LLVMSetTarget(translator->module, cpu->triple);
    LLVMTargetDataRef layout = LLVMCreateTargetDataLayout(job->machine);
    LLVMSetModuleDataLayout(translator->module, layout);
    LLVMDisposeTargetData(layout);
    translate_unit(translator, unit);
    return true;
}

/* Strength reduction derives addresses anew from their formulas, and leaves a division that might
 * be by zero inside the innermost loop. It does not look behind a freeze, which costs no
 * instruction. */
static void pin_division(LLVMBuilderRef builder, LLVMValueRef instruction) {
    LLVMOpcode code = LLVMGetInstructionOpcode(instruction);
    bool divides = code == LLVMUDiv || code == LLVMURem || code == LLVMSDiv || code == LLVMSRem;
    if (!divides || LLVMIsConstant(LLVMGetOperand(instruction, 1)))
        return;
    LLVMPositionBuilderBefore(builder, LLVMGetNextInstruction(instruction));
    LLVMValueRef frozen = LLVMBuildFreeze(builder, instruction, "");
    LLVMReplaceAllUsesWith(instruction, frozen);
    LLVMSetOperand(frozen, 0, instruction);
}

static void pin_divisions(const Translator *translator) {
    for (LLVMValueRef function = LLVMGetFirstFunction(translator->module); function;
         function = LLVMGetNextFunction(function))
        for (LLVMBasicBlockRef block = LLVMGetFirstBasicBlock(function); block;
             block = LLVMGetNextBasicBlock(block))
            for (LLVMValueRef instruction = LLVMGetFirstInstruction(block); instruction;
                 instruction = LLVMGetNextInstruction(instruction))
                pin_division(translator->builder, instruction);
}

static void optimise(void *data) {
    Job *job = data;
    char *flaw = NULL;
    if (!succeeded(job, LLVMVerifyModule(job->translator.module, LLVMReturnStatusAction, &flaw),
                   &flaw))
        return;
    LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
    LLVMErrorRef error = LLVMRunPasses(job->translator.module, PIPELINE, job->machine, options);
    LLVMDisposePassBuilderOptions(options);
    if (error) {
        char *message = LLVMGetErrorMessage(error);
        (void)snprintf(job->error, sizeof job->error, "%s", message);
        LLVMDisposeErrorMessage(message);
    }
}

static void generate(void *data) {
    Job *job = data;
    if (job->output == LLVM_TEXT) {
        job->text = LLVMPrintModuleToString(job->translator.module);
        return;
    }
    char *message = NULL;
    LLVMCodeGenFileType type = job->output == LLVM_OBJECT ? LLVMObjectFile : LLVMAssemblyFile;
    succeeded(job,
              LLVMTargetMachineEmitToMemoryBuffer(job->machine, job->translator.module, type,
                                                  &message, &job->buffer),
              &message);
}

static void dispose(void *data) {
    Job *job = data;
    if (job->buffer)
        LLVMDisposeMemoryBuffer(job->buffer);
    LLVMDisposeMessage(job->text);
    if (job->machine) {
        LLVMDisposeBuilder(job->translator.builder);
        LLVMContextDispose(job->translator.context);
        LLVMDisposeTargetMachine(job->machine);
    }
    free(job);
}

static void run_step(Context *context, Job *job, void (*step)(void *job)) {
    call_library(context, (LibraryCall){step, dispose, job, (const void *)LLVMRunPasses});
}

static void keep_result(Context *context, void *data) {
    Job *job = data;
    if (*job->error)
        FAIL(context, FAULT_INTERNAL, "LLVM refused the generated code: %s", job->error);
    size_t length = job->text ? strlen(job->text) : LLVMGetBufferSize(job->buffer);
    const char *bytes = job->text ? job->text : LLVMGetBufferStart(job->buffer);
    job->result = (Bytes){copy_string(context, bytes, length), length};
}

static int64_t largest_table(const Block *block) {
    int64_t largest = 0;
    for (int i = 0; i < block->nodes.count; i++) {
        const Node *node = block->nodes.items[i];
        if (node->code == LOOP_TABLE)
            largest = larger(largest, node->count);
        for (int body = 0; body < 2 && node->bodies[body]; body++)
            largest = larger(largest, largest_table(node->bodies[body]));
    }
    return largest;
}

static Translator new_translator(Context *context, const Unit *unit, const Cpu *cpu) {
    int64_t nodes = 0, slots = 0, table = 0;
    for (int i = 0; i < unit->hosts.count; i++) {
        const Routine *routine = unit->hosts.items[i];
        nodes = larger(nodes, routine->node_count);
        slots = larger(slots, routine->slots.count);
        table = larger(table, largest_table(routine->body));
    }
    return (Translator){.cpu = cpu,
                        .values = NEW_ARRAY(context, LLVMValueRef, nodes),
                        .members = NEW_ARRAY(context, LLVMTypeRef, slots),
                        .table = NEW_ARRAY(context, Bits, table)};
}

Bytes emit_llvm(Context *context, const Unit *unit, const Built *built, const Cpu *cpu,
                LlvmOutput output, const LlvmProgress *progress) {
    register_llvm_targets();
    Translator translator = new_translator(context, unit, cpu);
    Job *job = require_memory(context, malloc(sizeof *job));
    *job = (Job){.output = output, .translator = translator};
    report(progress, "llvm-build");
    if (build_module(job, unit)) {
        report(progress, "llvm-optimise");
        run_step(context, job, optimise);
    }
    if (!*job->error) {
        repair_masked_accesses(&job->translator);
        pin_divisions(&job->translator);
        const char *problem = built ? add_built(&job->translator, built) : NULL;
        (void)snprintf(job->error, sizeof job->error, "%s", problem ? problem : "");
    }
    if (!*job->error) {
        report(progress, "llvm-generate");
        run_step(context, job, generate);
    }
    bool kept = context_try(context, keep_result, job);
    Bytes result = job->result;
    dispose(job);
    report(progress, NULL);
    if (!kept)
        fail_again(context);
    return result;
}
