#include "compile/pipeline.h"

#include "analysis/in_place.h"
#include "base/text.h"
#include "bind/gather.h"
#include "compile/gpu.h"
#include "compile/keys.h"
#include "compile/short_rows.h"
#include "compile/targets.h"
#include "compile/tuning.h"
#include "ir/clone.h"
#include "ir/verify.h"
#include "lower/entry/entry.h"
#include "mistakes/mistakes.h"
#include "prep/leading_axes.h"
#include "prep/prep.h"
#include "target/gpu.h"

#include <string.h>

Compilation start_compilation(Context *context, const Kernel *kernel, const Arguments *arguments) {
    context->source = kernel->base.source;
    return (Compilation){.context = context,
                         .kernel = kernel,
                         .arguments = arguments,
                         .watch = {.observer = &kernel->module->observer},
                         .options = kernel->options};
}

static Instance pinned_instance(const Compilation *compilation) {
    Context *context = compilation->context;
    const Signature *signature = compilation->arguments->signature;
    Instance instance = gather_instance(context, compilation->arguments);
    for (int i = 0; i < signature->dimension_count; i++) {
        if (!compilation->kernel->pinned[i])
            continue;
        instance.pinned[i] = compilation->arguments->words[i];
        if (instance.pinned[i] == UNKNOWN_SIZE)
            fail(context, FAULT_USAGE, NOWHERE,
                 format_string(context, "give it as %s=...", signature->dimensions[i]),
                 "%s is pinned, but its size is unknown", signature->dimensions[i]);
    }
    return instance;
}

/* Either way the function is this compilation's own, with canonical ids. */
static Function *written_function(Compilation *compilation, Instance instance) {
    Context *context = compilation->context;
    const Kernel *kernel = compilation->kernel;
    begin_stage(&compilation->watch, "check", NULL);
    if (kernel->module->stored)
        return clone_function(context, kernel->module->stored);
    Function *function = (kernel->options.grads.count || kernel->saving ? check_kernel_with_views
                                                                        : check_kernel)(
        context, kernel->module->syntax, kernel->written, instance, compilation->arguments->words);
    verify_function(context, function, "check");
    renumber_function(function);
    refuse_mistakes(context, function);
    return function;
}

static Function *derived_function(Compilation *compilation, int order, Instance instance) {
    Context *context = compilation->context;
    if (!order) {
        const Saving *saving = compilation->kernel->saving;
        Function *written = written_function(compilation, instance);
        return saving ? save_values(context, saving, written, instance) : written;
    }
    const Derivative *derivative = compilation->kernel->derivatives[order - 1];
    const Function *forward =
        derived_function(compilation, order - 1, forward_instance(context, derivative, instance));
    begin_stage(&compilation->watch, "grad", NULL);
    compilation->gradient_notes.count = 0;
    return differentiate(context, derivative, forward, instance, &compilation->gradient_notes);
}

const Function *checked_function(Compilation *compilation) {
    if (!compilation->checked)
        compilation->checked = derived_function(
            compilation, compilation->kernel->options.grads.count, pinned_instance(compilation));
    return compilation->checked;
}

const Function *function_to_interpret(Compilation *compilation) {
    Facts facts = gather_facts(compilation->context, compilation->arguments, NULL, false);
    return split_leading_axes(compilation->context, checked_function(compilation), &facts);
}

const Hazard *kernel_hazards(Compilation *compilation) {
    if (!compilation->hazards &&
        (compilation->arguments->overlapping || compilation->ahead_of_time))
        compilation->hazards = find_hazards(compilation->context, checked_function(compilation));
    return compilation->hazards;
}

bool programs_can_stop(const Function *function) {
    for (const Op *op = function->body->first; op; op = walk_next(function->body, op))
        if (enclosing_program(op) && (op->code == OP_ASSERT || op->code == OP_WHILE ||
                                      (op->code == OP_FOR && !op->counters.items[0].span)))
            return true;
    return false;
}

static void on_pass(void *data, const char *pass, const Function *result) {
    Compilation *compilation = data;
    if (result)
        report_pass(compilation->observer, pass, result);
    else
        begin_stage(&compilation->watch, "prep", pass);
}

const Function *prepared_function(Compilation *compilation) {
    if (compilation->prepared)
        return compilation->prepared;
    const Options *options = &compilation->kernel->options;
    const Function *function = checked_function(compilation);
    if (!function->prepared) {
        PrepOptions prep = {.precise = options->plan.precise,
                            .numeric_core = options->numeric_core,
                            .observer = {on_pass, compilation}};
        if (compilation->pinned)
            function = with_channels_pinned(compilation->context, function, compilation->pinned);
        function = prepare_function(compilation->context, function, &prep);
    }
    if (options->strict) {
        begin_stage(&compilation->watch, "strict", NULL);
        check_strict(compilation->context, function);
    }
    return compilation->prepared = function;
}

static Sizes given_sizes(const Compilation *compilation) {
    const Arguments *arguments = compilation->arguments;
    const Gpu *gpu = compilation->target.gpu;
    int64_t *words = duplicate(compilation->context, arguments->words,
                               (size_t)arguments->word_count, sizeof *words);
    for (int i = 0; i < arguments->signature->dimension_count; i++)
        words[i] = words[i] == UNKNOWN_SIZE ? TYPICAL_LARGE_SIZE : words[i];
    return (Sizes){words, gpu ? gpu->multiprocessors : 1};
}

void choose_target(Compilation *compilation, DLDevice device, bool to_run) {
    Context *context = compilation->context;
    checked_function(compilation);
    begin_stage(&compilation->watch, "target", NULL);
    compilation->target =
        target_of_device(context, device, compilation->options.arch, to_run, &compilation->device);
    compilation->facts = gather_facts(context, compilation->arguments, kernel_hazards(compilation),
                                      compilation->target.gpu);
    compilation->sizes = given_sizes(compilation);
    compilation->pinned =
        compilation->target.gpu || compilation->ahead_of_time
            ? compilation->checked->instance.pinned
            : pin_short_rows(context, compilation->checked, compilation->facts.size_classes,
                             compilation->arguments->words);
    if (!compilation->kernel->derived)
        apply_tuning(compilation);
}

Choice *scheduled_kernel(Compilation *compilation) {
    Context *context = compilation->context;
    if (compilation->schedule)
        return compilation->schedule;
    const Function *prepared =
        with_rows_pinned(context, prepared_function(compilation), compilation->pinned);
    prepared = split_leading_axes(context, prepared, &compilation->facts);
    begin_stage(&compilation->watch, "schedule", NULL);
    ScheduleRequest request = {&compilation->target,       &compilation->facts,
                               &compilation->options.plan, .sizes = &compilation->sizes,
                               .plan_whole = plan_whole,   .observer = compilation->observer};
    request.likely_sizes = &compilation->sizes;
    for (int i = 0; i < prepared->signature->dimension_count; i++)
        if (compilation->arguments->words[i] == UNKNOWN_SIZE)
            request.likely_sizes = NULL;
    if (compilation->ahead_of_time)
        request.sizes = NULL;
    if (compilation->ahead_of_time && !compilation->kernel->options.given_layout) {
        Facts none = no_facts(context, prepared->signature);
        none.size_classes = compilation->facts.size_classes;
        none.guessed_strides = !compilation->target.gpu;
        if (none.guessed_strides)
            none.tensors = compilation->facts.tensors;
        request.general_facts = duplicate(context, &none, 1, sizeof none);
        request.general_options = &compilation->kernel->options.plan;
    }
    return compilation->schedule = make_schedule(context, prepared, &request);
}

const Plan *planned_kernel(Compilation *compilation) {
    Choice *schedule = scheduled_kernel(compilation);
    if (!schedule->alternatives.items[0].plan) {
        begin_stage(&compilation->watch, "plan", NULL);
        plan_schedule(compilation->context, schedule, &compilation->target);
    }
    return schedule->alternatives.items[0].plan;
}

/* Code that holds several of a loop's rival plans holds the first few, which serve most sizes well;
 * and among them the one that the given sizes get. */
static void keep_first_plans(Compilation *compilation) {
    enum { MOST_HELD = 4 };
    const Plan *plan = planned_kernel(compilation);
    for (int i = 0; i < plan->loops.count; i++) {
        Choice *choice = plan->loops.items[i]->choice;
        if (!choice || choice->kept != EVERY_ALTERNATIVE || choice->alternatives.count <= MOST_HELD)
            continue;
        int picked = pick_alternative(choice, &compilation->sizes);
        if (picked >= MOST_HELD)
            choice->alternatives.items[MOST_HELD - 1] = choice->alternatives.items[picked];
        choice->alternatives.count = MOST_HELD;
    }
}

Unit *lowered_unit(Compilation *compilation) {
    keep_first_plans(compilation);
    begin_stage(&compilation->watch, "lower", NULL);
    Unit *unit = NEW(compilation->context, Unit);
    lower_entry(compilation->context, compilation->schedule, unit, ENTRY_NAME);
    return unit;
}

static void on_llvm_step(void *watch, const char *step) {
    if (step)
        begin_stage(watch, step, NULL);
}

Bytes run_llvm(Compilation *compilation, const Unit *unit, LlvmOutput output) {
    return emit_llvm(compilation->context, unit, compilation->built, &compilation->target.cpu,
                     output, &(LlvmProgress){on_llvm_step, &compilation->watch});
}

Bytes gpu_image(Compilation *compilation, const Unit *unit) {
    if (!compilation->target.gpu)
        return (Bytes){"", 0};
    begin_stage(&compilation->watch, "gpu", NULL);
    return compile_gpu_image(compilation->context, unit, &compilation->target,
                             compilation->options.plan.precise, compilation->device);
}

/* In the cache: the object's length, the object, and the image. */
static Bytes pack(Context *context, Compiled code) {
    uint64_t length = code.object.length;
    Text packed = {.context = context};
    text_append(&packed, (const char *)&length, sizeof length);
    text_append(&packed, code.object.data, code.object.length);
    text_append(&packed, code.image.data, code.image.length);
    return (Bytes){packed.data, packed.length};
}

static Compiled unpack(Context *context, Bytes packed) {
    uint64_t length;
    REQUIRE(context, packed.length >= sizeof length);
    memcpy(&length, packed.data, sizeof length);
    REQUIRE(context, length <= packed.length - sizeof length);
    const char *object = packed.data + sizeof length;
    size_t rest = packed.length - sizeof length - length;
    /* A copy, since a GPU's driver wants its image aligned. */
    return (Compiled){{object, length}, {copy_string(context, object + length, rest), rest}};
}

/* Has no folder if the code is not to be kept. */
static Cache cache_for_code(const Compilation *compilation, Key *key) {
    Cache cache = compilation->kernel->derived ? (Cache){0} : open_cache(compilation->context);
    return cache.folder && code_key(compilation, key) ? cache : (Cache){0};
}

static bool read_code(Compilation *compilation, Cache *cache, Key key, Compiled *code) {
    Bytes packed;
    if (!cache->folder)
        return false;
    begin_stage(&compilation->watch, "cache", "read");
    if (!cache_get(compilation->context, cache, key, &packed))
        return false;
    *code = unpack(compilation->context, packed);
    return true;
}

bool cached_plain_code(Compilation *compilation, Compiled *code) {
    Key key;
    Cache cache = cache_for_code(compilation, &key);
    return read_code(compilation, &cache, key, code);
}

/* A GPU's compiler is slow, so of a loop's rival plans it gets only the one that this launch picks.
 */
static void keep_picked_plans(Compilation *compilation) {
    const Plan *plan = planned_kernel(compilation);
    for (int i = 0; i < plan->loops.count; i++) {
        Choice *choice = plan->loops.items[i]->choice;
        if (choice)
            choice->kept = pick_alternative(choice, &compilation->sizes);
    }
}

Compiled compiled_code(Compilation *compilation) {
    Context *context = compilation->context;
    scheduled_kernel(compilation);
    if (compilation->target.gpu && !compilation->ahead_of_time)
        keep_picked_plans(compilation);
    else if (compilation->target.gpu)
        keep_first_plans(compilation);
    Key key;
    Cache cache = cache_for_code(compilation, &key);
    Compiled code;
    if (read_code(compilation, &cache, key, &code))
        return code;
    const Unit *unit = lowered_unit(compilation);
    code.image = gpu_image(compilation, unit);
    code.object = run_llvm(compilation, unit, LLVM_OBJECT);
    if (cache.folder) {
        begin_stage(&compilation->watch, "cache", "write");
        cache_put(context, &cache, key, pack(context, code));
    }
    return code;
}
