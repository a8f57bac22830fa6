/* Runs LLVM on a unit. The code arrives vectorised, blocked and hoisted, so a short pipeline that
 * only cleans up is enough, and keeps compiles quick. */
#include "emit/llvm.h"

#include "base/integer.h"
#include "base/text.h"
#include "emit/llvm/translate.h"

#include <stdio.h>
#include <string.h>

#if LLVM_VERSION_MAJOR >= 18
#define COMBINE "instcombine<no-verify-fixpoint>"
#else
#define COMBINE "instcombine"
#endif
#define PIPELINE "function(sroa,simplifycfg,early-cse," COMBINE ",simplifycfg,adce)"

typedef struct {
    const Unit *unit;
    LlvmOutput output;
    const LlvmProgress *progress;
    Translator translator;
    LLVMTargetMachineRef machine;
    LLVMMemoryBufferRef buffer;
    char *text;
    char error[600];
    Bytes result;
} Job;

Cpu detect_host_cpu(Context *context) {
    require_llvm(context);
    char name[64], features[4096];
    char *text = LLVMGetHostCPUName();
    (void)snprintf(name, sizeof name, "%s", text);
    LLVMDisposeMessage(text);
    text = LLVMGetHostCPUFeatures();
    (void)snprintf(features, sizeof features, "%s", text);
    LLVMDisposeMessage(text);
    return host_cpu(context, name, features);
}

static void report(const Job *job, const char *step) {
    if (job->progress)
        job->progress->step(job->progress->data, step);
}

/* Keeps LLVM's message if `failed`, and frees it. */
static bool succeeded(Job *job, bool failed, char *const *message) {
    if (failed)
        (void)snprintf(job->error, sizeof job->error, "%s",
                       *message ? *message : "no reason given");
    LLVMDisposeMessage(*message);
    return !failed;
}

static bool build_module(Job *job) {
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
    translate_unit(translator, job->unit);
    return succeeded(job, LLVMVerifyModule(translator->module, LLVMReturnStatusAction, &message),
                     &message);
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

static bool optimise(Job *job) {
    LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
    LLVMErrorRef error = LLVMRunPasses(job->translator.module, PIPELINE, job->machine, options);
    LLVMDisposePassBuilderOptions(options);
    if (error) {
        char *message = LLVMGetErrorMessage(error);
        (void)snprintf(job->error, sizeof job->error, "%s", message);
        LLVMDisposeErrorMessage(message);
        return false;
    }
    repair_masked_accesses(&job->translator);
    pin_divisions(&job->translator);
    return true;
}

static bool generate(Job *job) {
    if (job->output == LLVM_TEXT) {
        job->text = LLVMPrintModuleToString(job->translator.module);
        return true;
    }
    char *message = NULL;
    LLVMCodeGenFileType type = job->output == LLVM_OBJECT ? LLVMObjectFile : LLVMAssemblyFile;
    return succeeded(job,
                     LLVMTargetMachineEmitToMemoryBuffer(job->machine, job->translator.module, type,
                                                         &message, &job->buffer),
                     &message);
}

static void keep_result(Context *context, void *data) {
    Job *job = data;
    if (!job->text && !job->buffer)
        fail(context, FAULT_INTERNAL, NOWHERE, NULL, "LLVM refused the generated code: %s",
             job->error);
    size_t length = job->text ? strlen(job->text) : LLVMGetBufferSize(job->buffer);
    const char *bytes = job->text ? job->text : LLVMGetBufferStart(job->buffer);
    job->result = (Bytes){copy_string(context, bytes, length), length};
}

static void dispose(Job *job) {
    if (job->buffer)
        LLVMDisposeMemoryBuffer(job->buffer);
    LLVMDisposeMessage(job->text);
    if (job->machine) {
        LLVMDisposeBuilder(job->translator.builder);
        LLVMContextDispose(job->translator.context);
        LLVMDisposeTargetMachine(job->machine);
    }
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

Bytes emit_llvm(Context *context, const Unit *unit, const Cpu *cpu, LlvmOutput output,
                const LlvmProgress *progress) {
    static const struct {
        const char *name;
        bool (*run)(Job *job);
    } steps[] = {
        {"llvm-build", build_module}, {"llvm-optimise", optimise}, {"llvm-generate", generate}};
    Job job = {.unit = unit,
               .output = output,
               .progress = progress,
               .translator = new_translator(context, unit, cpu)};
    require_llvm(context);
    for (int i = 0; i < COUNT_OF(steps); i++) {
        report(&job, steps[i].name);
        if (!steps[i].run(&job))
            break;
    }
    bool kept = context_try(context, keep_result, &job);
    dispose(&job);
    report(&job, NULL);
    if (!kept)
        fail_again(context);
    return job.result;
}
