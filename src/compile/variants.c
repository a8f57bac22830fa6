#include "compile/variants.h"

#include "bind/gather.h"
#include "compile/brief.h"
#include "compile/jit.h"
#include "compile/pipeline.h"
#include "interp/interp.h"
#include "runtime/gpu_asserts.h"
#include "runtime/launch_cache.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

struct Variant {
    Executable executable;
    Variant *next;
    atomic_bool retired;
    size_t digest_length;
    uint8_t *digest; /* after `sizes`, in the same block */
    Jit *jit;
    Hazard *hazards;
    const Kernel *kernel;
    const Function *function; /* for the interpreter, which keeps the memory too */
    Context memory;
    SizeRange sizes[]; /* by dimension: those that it serves */
};

typedef struct {
    Kernel *kernel;
    const Arguments *arguments;
    Place place;
    const Digest *digest;
    Variant *variant;
} Search;

static bool serves(const Variant *variant, const Search *search) {
    if (variant->digest_length != search->digest->length ||
        memcmp(variant->digest, search->digest->bytes, variant->digest_length) != 0)
        return false;
    for (int i = 0; i < search->arguments->signature->dimension_count; i++)
        if (search->arguments->words[i] < variant->sizes[i].least ||
            search->arguments->words[i] > variant->sizes[i].most)
            return false;
    Entry entry = variant->executable.code.entry;
    return same_device(variant->executable.place.id, search->place.id) &&
           (!entry || entry(search->arguments->words, NULL) == ENTRY_OK) &&
           !atomic_load_explicit(&variant->retired, memory_order_relaxed);
}

static Variant *look_up(const Search *search) {
    Variant *variant = atomic_load_explicit(&search->kernel->variants, memory_order_acquire);
    while (variant && !serves(variant, search))
        variant = variant->next;
    return variant;
}

int64_t tile_option(void *kernel, const Span *span, int64_t count) {
    (void)count;
    const PlanOptions *options = &((const Kernel *)kernel)->options.plan;
    for (int i = 0; i < options->tile_count; i++)
        if (!strcmp(options->tiles[i].name, span->name))
            return options->tiles[i].size;
    return 0;
}

static void print_line(void *kernel, const char *line) {
    const tilec_observer *observer = &((const Kernel *)kernel)->module->observer;
    if (observer->print)
        observer->print(observer->data, line);
}

static int32_t interpret_variant(Context *context, const Executable *self, const int64_t *words) {
    const Variant *variant = (const Variant *)self;
    InterpretOptions options = {.tile_size = tile_option,
                                .print = print_line,
                                .data = (void *)variant->kernel,
                                .stop = (int32_t *)&tilec_this_thread()->stop};
    return interpret(context, variant->function, words, &options);
}

/* Returns whether the code has the alternatives that this launch picks. */
static bool load_entry(Compilation *compilation, Compiled code, Variant *variant) {
    begin_stage(&compilation->watch, "load", NULL);
    unload_object(variant->jit);
    variant->jit = NULL;
    Entry entry = variant->executable.code.entry =
        load_object(compilation->context, code.object, ENTRY_NAME, &variant->jit);
    return entry(compilation->sizes.words, NULL) == ENTRY_OK;
}

static void load_code(Compilation *compilation, Variant *variant) {
    Context *context = compilation->context;
    Executable *executable = &variant->executable;
    Place place = executable->place;
    choose_target(compilation, place.id, true);
    Compiled code;
    if (!cached_plain_code(compilation, &code) || !load_entry(compilation, code, variant)) {
        code = compiled_code(compilation);
        REQUIRE(context, load_entry(compilation, code, variant));
    }
    executable->brief =
        !place.runtime && is_brief(context, compilation->checked, compilation->facts.size_classes);
    if (place.runtime)
        executable->gpu_code =
            place.runtime->load(context, place.device, code.image.data, code.image.length);
    if (place.runtime && programs_can_stop(compilation->checked))
        executable->code.asserts = assert_word(context, place, context->source);
}

static void compile_variant(Context *context, void *data) {
    const Search *search = data;
    Variant *variant = search->variant;
    Compilation compilation = start_compilation(context, search->kernel, search->arguments);
    const Function *function = checked_function(&compilation);
    if (kernel_hazards(&compilation)) {
        size_t count = (size_t)function->signature->parameter_count;
        variant->hazards = require_memory(context, malloc(count * count * sizeof(Hazard)));
        variant->executable.code.hazards =
            memcpy(variant->hazards, compilation.hazards, count * count * sizeof(Hazard));
    }
    if (search->kernel->options.target == TARGET_INTERP) {
        variant->function = function_to_interpret(&compilation);
        variant->executable.interpret = interpret_variant;
    } else {
        load_code(&compilation, variant);
    }
    for (int i = 0; i < function->signature->dimension_count; i++) {
        int64_t pinned = (compilation.pinned ? compilation.pinned : function->instance.pinned)[i];
        variant->sizes[i] = pinned != UNKNOWN_SIZE    ? (SizeRange){pinned, pinned}
                            : compilation.tuned_alike ? compilation.tuned_alike[i]
                                                      : ALL_SIZES;
    }
    end_stage(&compilation.watch);
}

static void free_variant(Variant *variant) {
    const Executable *executable = &variant->executable;
    if (executable->gpu_code)
        executable->place.runtime->unload(executable->place.device, executable->gpu_code);
    unload_object(variant->jit);
    context_free(&variant->memory);
    free(variant->hazards);
    free(variant);
}

static Variant *new_variant(Context *context, const Search *search) {
    int dimensions = search->arguments->signature->dimension_count;
    Variant *variant =
        require_memory(context, calloc(1, sizeof *variant + (size_t)dimensions * sizeof(SizeRange) +
                                              search->digest->length));
    variant->executable.place = search->place;
    variant->kernel = search->kernel;
    variant->digest = (uint8_t *)&variant->sizes[dimensions];
    variant->digest_length = search->digest->length;
    memcpy(variant->digest, search->digest->bytes, variant->digest_length);
    return variant;
}

/* With the kernel's lock. On failure the search holds the unfinished variant, if any. */
static void add_variant(Context *context, void *data) {
    Search *search = data;
    search->variant = look_up(search); /* another thread may have been first */
    if (search->variant)
        return;
    Variant *variant = search->variant = new_variant(context, search);
    if (!context_try(&variant->memory, compile_variant, search))
        fail_with_message(context, variant->memory.fault, variant->memory.message);
    if (!variant->function)
        context_free(&variant->memory);
    variant->next = atomic_load(&search->kernel->variants);
    atomic_store_explicit(&search->kernel->variants, variant, memory_order_release);
}

static void add_variant_alone(Context *context, void *data) {
    Search *search = data;
    while (pthread_mutex_trylock(&search->kernel->compiling)) {
        fail_if_stopped(context);
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
    bool added = context_try(context, add_variant, search);
    pthread_mutex_unlock(&search->kernel->compiling);
    if (!added && search->variant)
        free_variant(search->variant);
    if (!added)
        fail_again(context);
}

const Executable *find_variant(Context *context, tilec_kernel *kernel, const Arguments *arguments,
                               Place place) {
    Digest digest;
    digest_arguments(context, arguments, place.runtime, &digest);
    Search search = {as_kernel(kernel), arguments, place, &digest, NULL};
    search.variant = look_up(&search);
    if (!search.variant)
        run_compiler(context, add_variant_alone, &search);
    return &search.variant->executable;
}

void retire_variants(Kernel *kernel) {
    for (Variant *variant = atomic_load(&kernel->variants); variant; variant = variant->next)
        atomic_store(&variant->retired, true);
    clear_launch_cache(&kernel->base);
}

static void free_list(void *first) {
    for (Variant *variant = first, *next; variant; variant = next) {
        next = variant->next;
        free_variant(variant);
    }
}

void free_variants(Kernel *kernel) {
    without_fork(free_list, atomic_exchange(&kernel->variants, NULL));
}
