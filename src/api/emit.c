/* Shows one stage of a compilation. */
#include "api/metal.h"
#include "base/text.h"
#include "compile/gpu.h"
#include "compile/pipeline.h"
#include "ir/clone.h"
#include "ir/json.h"
#include "ir/text.h"
#include "runtime/status.h"

#include <string.h>

typedef enum {
    STAGE_AST,
    STAGE_IR,
    STAGE_PREPARED,
    STAGE_SCHEDULED,
    STAGE_PLAN,
    STAGE_LOOPS,
    STAGE_LLVM,
    STAGE_ASM,
    STAGE_SOURCE,
    STAGE_OBJECT,
} Stage;

static const char *const stage_names[] = {
    [STAGE_AST] = "ast",           [STAGE_IR] = "ir",
    [STAGE_PREPARED] = "prepared", [STAGE_SCHEDULED] = "scheduled",
    [STAGE_PLAN] = "plan",         [STAGE_LOOPS] = "loops",
    [STAGE_LLVM] = "llvm",         [STAGE_ASM] = "asm",
    [STAGE_SOURCE] = "source",     [STAGE_OBJECT] = "object",
};

static const char after_pass[] = "after:";

typedef struct {
    Request request;
    const char *stage;
    bool json;
    char *bytes;
    size_t length;
} Emitting;

static Stage find_stage(Context *context, const char *name) {
    int stage = find_string(stage_names, COUNT_OF(stage_names), name);
    if (stage < 0)
        fail(context, FAULT_USAGE, NOWHERE,
             format_string(context, "the stages are %s, and %sPASS",
                           join_strings(context, stage_names, COUNT_OF(stage_names)), after_pass),
             "there is no stage '%s'", name);
    return (Stage)stage;
}

static void check_stage_exists(Context *context, const Kernel *kernel, DLDevice device, Stage stage,
                               bool json) {
    const Function *stored = kernel->module->stored;
    Stage loaded = !stored ? STAGE_AST : stored->prepared ? STAGE_PREPARED : STAGE_IR;
    if (stage < loaded)
        fail(context, FAULT_USAGE, NOWHERE, NULL, "%s holds the stage %s, which comes after %s",
             kernel->module->name, stage_names[loaded], stage_names[stage]);
    if (stage >= STAGE_SCHEDULED && kernel->options.target == TARGET_INTERP)
        fail(context, FAULT_USAGE, NOWHERE, "choose another target",
             "the interpreter runs the IR as it is, and has no %s", stage_names[stage]);
    if (stage == STAGE_SOURCE && device.device_type == kDLCPU)
        fail(context, FAULT_USAGE, NOWHERE,
             "choose the target cuda, opencl or metal, or the stage llvm",
             "only GPU targets have the stage source");
    if (json && stage > STAGE_PREPARED && stage != STAGE_PLAN && stage != STAGE_SOURCE)
        fail(context, FAULT_USAGE, NOWHERE, "ast, ir and prepared have one",
             "the stage %s has no JSON form", stage_names[stage]);
}

static Bytes whole(const char *text) {
    return (Bytes){text, strlen(text)};
}

static Bytes show_syntax(Compilation *compilation, bool json) {
    Context *context = compilation->context;
    const Module *syntax = compilation->kernel->module->syntax;
    const char *kernel = compilation->kernel->written->name;
    begin_stage(&compilation->watch, "print", NULL);
    return whole(json ? module_to_json(context, syntax, kernel) : module_to_text(context, syntax));
}

static Bytes show_function(Compilation *compilation, const Function *function, bool json) {
    Context *context = compilation->context;
    begin_stage(&compilation->watch, "print", NULL);
    return whole(json ? function_to_json(context, function) : function_to_text(context, function));
}

static Bytes show_plan(Compilation *compilation, bool json) {
    Context *context = compilation->context;
    const Plan *plan = planned_kernel(compilation);
    const char *note = compilation->tuning_note;
    Sizes *sizes = &compilation->sizes;
    if (!compilation->target.gpu)
        sizes->workers = compilation->kernel->base.threads;
    begin_stage(&compilation->watch, "print", NULL);
    if (json)
        return whole(explain_json(context, plan, sizes, note));
    Text text = {.context = context};
    text_print(&text, "%s", explain_text(context, plan, sizes, note));
    for (int i = 0; i < compilation->gradient_notes.count; i++)
        text_print(&text, "%s  %s\n", i ? "" : "gradients\n", compilation->gradient_notes.items[i]);
    return whole(text_string(&text));
}

static Bytes show_unit(Compilation *compilation, Stage stage, bool json) {
    Context *context = compilation->context;
    const Target *target = &compilation->target;
    bool precise = compilation->options.plan.precise;
    const Unit *unit = lowered_unit(compilation);
    if (stage == STAGE_LLVM || (stage == STAGE_ASM && !target->gpu))
        return run_llvm(compilation, unit, stage == STAGE_LLVM ? LLVM_TEXT : LLVM_ASSEMBLY);
    begin_stage(&compilation->watch, stage == STAGE_ASM ? "gpu" : "print", NULL);
    if (json && target->device == DEVICE_METAL)
        return whole(describe_for_metal(compilation, unit));
    return whole(stage == STAGE_LOOPS ? unit_to_text(context, unit)
                 : stage == STAGE_ASM ? gpu_assembly(context, unit, target, precise)
                                      : gpu_source(context, unit, target, precise, json));
}

static Bytes show_stage(Compilation *compilation, Stage stage, bool json) {
    switch (stage) {
    case STAGE_AST:
        return show_syntax(compilation, json);
    case STAGE_IR:
        return show_function(compilation, checked_function(compilation), json);
    case STAGE_PREPARED:
        return show_function(compilation, prepared_function(compilation), json);
    case STAGE_SCHEDULED:
        return show_function(compilation,
                             scheduled_kernel(compilation)->alternatives.items[0].version->function,
                             json);
    case STAGE_PLAN:
        return show_plan(compilation, json);
    case STAGE_LOOPS:
    case STAGE_LLVM:
    case STAGE_ASM:
    case STAGE_SOURCE:
        return show_unit(compilation, stage, json);
    case STAGE_OBJECT:
        return compiled_code(compilation).object;
    }
    UNREACHABLE(compilation->context);
}

typedef struct {
    const char *wanted;
    Text seen; /* the names of the passes so far */
    const Function *found;
} PassSearch;

static void keep_if_wanted(void *data, const char *pass, const Function *result) {
    PassSearch *search = data;
    text_print(&search->seen, "%s%s", search->seen.length ? ", " : "these run: ", pass);
    if (!strcmp(pass, search->wanted))
        search->found = clone_function(search->seen.context, result);
}

static Bytes show_pass(Compilation *compilation, DLDevice device, const char *pass, bool json) {
    Context *context = compilation->context;
    if (json)
        fail(context, FAULT_USAGE, NOWHERE, "ast, ir and prepared have one",
             "the IR between passes has no JSON form");
    PassSearch search = {pass, {.context = context}, NULL};
    compilation->observer = (PassObserver){keep_if_wanted, &search};
    prepared_function(compilation);
    if (!search.found && compilation->options.target != TARGET_INTERP) {
        choose_target(compilation, device, false);
        compilation->prepared = NULL; /* the target may have pinned more */
        scheduled_kernel(compilation);
    }
    compilation->observer = (PassObserver){0};
    if (!search.found)
        fail(context, FAULT_USAGE, NOWHERE, search.seen.data, "no pass '%s' runs for this kernel",
             pass);
    return show_function(compilation, search.found, false);
}

static void emit_stage(Context *context, void *data) {
    Emitting *emitting = data;
    const char *name = emitting->stage ? emitting->stage : "";
    const char *pass =
        !strncmp(name, after_pass, strlen(after_pass)) ? name + strlen(after_pass) : NULL;
    Stage stage = pass ? STAGE_PREPARED : find_stage(context, name);
    Arguments *arguments = NEW(context, Arguments);
    bind_request(context, &emitting->request, BIND_TO_COMPILE, arguments);
    const Kernel *kernel = as_kernel(emitting->request.kernel);
    DLDevice device = choose_device(context, &kernel->base, arguments);
    check_stage_exists(context, kernel, device, stage, emitting->json);

    Compilation compilation = start_compilation(context, kernel, arguments);
    if (stage >= STAGE_SCHEDULED)
        choose_target(&compilation, device, false);
    Bytes shown = pass ? show_pass(&compilation, device, pass, emitting->json)
                       : show_stage(&compilation, stage, emitting->json);
    end_stage(&compilation.watch);
    emitting->bytes = hand_over(context, shown.data, shown.length);
    emitting->length = shown.length;
}

static void emit(Context *context, void *data) {
    run_compiler(context, emit_stage, data);
}

tilec_status tilec_emit(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                        const char *stage, bool json, char **bytes, size_t *length) {
    Emitting emitting = {{kernel, arguments, count}, stage, json, NULL, 0};
    tilec_status status = guarded(emit, &emitting);
    *bytes = emitting.bytes;
    if (length)
        *length = emitting.length;
    return status;
}
