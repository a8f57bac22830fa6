#include "runtime/launch.h"

#include "base/clock.h"
#include "runtime/gpu_asserts.h"
#include "runtime/host.h"
#include "runtime/launch_cache.h"
#include "runtime/mirror.h"
#include "runtime/status.h"
#include "runtime/thread.h"
#include "types/dlpack.h"

#include <stdlib.h>
#include <string.h>

void bind_request(Context *context, const Request *request, Purpose purpose, Arguments *arguments) {
    const tilec_kernel *kernel = request->kernel;
    if (!kernel || request->count < 0 || (request->count && !request->list))
        FAIL(context, FAULT_USAGE, "the kernel or its list of arguments is NULL");
    context->source = kernel->source;
    bind_arguments(context, kernel->signature, kernel->fixed, request->list, request->count,
                   purpose, arguments);
}

DLDevice choose_device(Context *context, const tilec_kernel *kernel, const Arguments *arguments) {
    DLDeviceType tensors = arguments->device.device_type;
    if (!kernel->has_target || kernel->target == tensors)
        return arguments->device;
    if (tensors != kDLCPU)
        fail(context, FAULT_ARGUMENT, NOWHERE, "move the tensors, or leave out the target option",
             "the tensors are on %s, but the kernel runs on %s", device_name(tensors),
             device_name(kernel->target));
    return tilec_device(kernel);
}

/* Whether the line is known to have no `assert`, so that the check is one of the compiler's. */
static bool lacks_assert(const Source *source, int32_t line) {
    const char *at = source ? source->text : NULL;
    for (; at && line > 1; line--)
        at = strchr(at, '\n') ? strchr(at, '\n') + 1 : NULL;
    const char *word = at ? strstr(at, "assert") : NULL;
    return at && (!word || word > at + strcspn(at, "\n"));
}

void check_entry_status(Context *context, int32_t status) {
    if (status > 0 && lacks_assert(context->source, status))
        FAIL_HINT(context, ((Position){status, 0}),
                  "run-time lengths must match, a step cannot be 0, a negative power is no "
                  "integer, `max` and `min` need an element, `take` indexes inside, and "
                  "random_integers a range that is not "
                  "empty and fits its type",
                  "a check on this line failed");
    if (status > 0)
        FAIL_AT(context, ((Position){status, 0}), "this assert failed");
    if (status == ENTRY_NO_MEMORY)
        FAIL(context, FAULT_MEMORY,
             "out of memory for the kernel's scratch tensors, workspace or copies of inputs");
    if (status == ENTRY_BAD_SCRATCH)
        FAIL(context, FAULT_ARGUMENT, "the size of a scratch tensor is negative, or overflows");
    if (status != ENTRY_OK) /* guarded reports an interruption as that */
        FAIL(context, FAULT_TARGET, "the launch failed");
}

typedef struct {
    Services services;
    Context *context;
} ArenaServices;

static void *duplicate_in_arena(const Services *services, const void *from, int64_t bytes) {
    char *memory =
        allocate(((const ArenaServices *)services)->context, (size_t)bytes + SERVICES_ALIGNMENT, 1);
    memcpy(memory + (uintptr_t)from % SERVICES_ALIGNMENT, from, (size_t)bytes);
    return memory;
}

const int64_t *words_to_interpret(Context *context, const Arguments *arguments,
                                  const Hazard *hazards) {
    if (!arguments->overlapping)
        return arguments->words;
    int64_t *words = NEW_ARRAY(context, int64_t, arguments->word_count);
    void *copies[MAX_PARAMETERS];
    ArenaServices arena = {{.duplicate = duplicate_in_arena}, context};
    copy_inputs(arguments, hazards, &arena.services, words, copies);
    return words;
}

static int32_t run_on_gpu(Context *context, const Executable *executable,
                          const Arguments *arguments, void *stream, int64_t repeats,
                          double *microseconds) {
    Place place = executable->place;
    tilec_thread *thread = tilec_this_thread();
    Invocation invocation = {&executable->code, arguments, (int32_t *)&thread->stop};
    report_gpu_asserts(context, place, stream);
    if (microseconds || executable->code.asserts)
        begin_gpu_wait(place);
    int32_t status = place.runtime->run(context, place.device, executable->gpu_code, &invocation,
                                        stream, repeats, microseconds);
    if (microseconds || is_interrupted(thread))
        report_gpu_asserts(context, place, stream);
    return status;
}

/* An executor's thread that waits for one launch may start another, whose asserts are its own. */
static int32_t run_on_host(const EntryCode *code, const Arguments *arguments,
                           const tilec_executor *executor, int64_t threads) {
    tilec_thread *thread = tilec_this_thread();
    bool nested = thread->launching;
    int32_t own_stop = ENTRY_OK;
    Invocation invocation = {code, arguments, nested ? &own_stop : (int32_t *)&thread->stop};
    thread->launching = true;
    int32_t status = invoke_in_library(&invocation, executor, threads, nested);
    thread->launching = nested;
    if (status > 0 && !nested)
        atomic_compare_exchange_strong(&thread->stop, &(int32_t){status}, ENTRY_OK);
    return status;
}

void run_executable(Context *context, const tilec_kernel *kernel, const Executable *executable,
                    const Arguments *arguments, const tilec_executor *executor, int64_t repeats,
                    double *microseconds) {
    int32_t status = ENTRY_OK;
    if (executable->place.runtime) {
        status = run_on_gpu(context, executable, arguments, executor ? executor->stream : NULL,
                            repeats, microseconds);
    } else {
        double start = microseconds ? clock_microseconds() : 0;
        for (int64_t i = 0; i < repeats && status == ENTRY_OK; i++)
            status = executable->code.entry
                         ? run_on_host(&executable->code, arguments, executor, kernel->threads)
                         : executable->interpret(
                               context, executable,
                               words_to_interpret(context, arguments, executable->code.hazards));
        if (microseconds)
            *microseconds = clock_microseconds() - start;
    }
    if (status != ENTRY_OK)
        check_entry_status(context, status);
}

const tilec_signature *tilec_describe(const tilec_kernel *kernel) {
    return &kernel->description;
}

void tilec_free_kernel(tilec_kernel *kernel) {
    if (kernel)
        kernel->destroy(kernel);
}

typedef struct {
    Request request;
    tilec_shape *shapes;
} Resolving;

static void resolve(Context *context, void *data) {
    Resolving *resolving = data;
    Arguments arguments;
    bind_request(context, &resolving->request, BIND_TO_RESOLVE, &arguments);
    for (int i = 0; i < arguments.signature->parameter_count; i++) {
        const Slice *slice = &arguments.slices[i];
        tilec_shape *shape = &resolving->shapes[i];
        int merged =
            arguments.signature->parameters[i].leading_axes ? 1 + slice->facts.extra_axes : 0;
        *shape = (tilec_shape){.type = dlpack_type(slice->type),
                               .rank = slice->leading_rank + slice->rank - merged};
        if (shape->rank > TILEC_MAX_RANK)
            fail(context, FAULT_ARGUMENT, NOWHERE, "reshape the tensors to fewer leading axes",
                 "%s has %d axes, and may have at most %d", arguments.signature->parameters[i].name,
                 shape->rank, TILEC_MAX_RANK);
        for (int axis = 0; axis < shape->rank; axis++)
            shape->extents[axis] =
                axis < slice->leading_rank
                    ? slice->leading_shape[axis]
                    : arguments.words[slice->word + 1 + merged + axis - slice->leading_rank];
    }
}

tilec_status tilec_resolve(const tilec_kernel *kernel, const tilec_argument *arguments, int count,
                           tilec_shape *shapes) {
    Resolving resolving = {{(tilec_kernel *)kernel, arguments, count}, shapes};
    return answer_cached(&resolving.request, QUERY_SHAPES, shapes, sizeof *shapes, resolve,
                         &resolving);
}

/* Large, and set only as far as it is used. */
struct tilec_call {
    Request request; /* its list is not kept beyond `prepare` */
    const Executable *executable;
    bool mirrored; /* the tensors are the host's, and the programs run on copies of them */
    Arguments arguments;
    Mirror mirror;
    Context memory; /* of a prepared call: the tables that its arguments have no room for */
};

static void start_call(tilec_call *call, Request request) {
    call->request = request;
    call->mirror.clusters = NULL;
}

static void note_place(tilec_kernel *kernel, Place place) {
    if (place.runtime && !same_device(place.id, atomic_load(&kernel->last_gpu)))
        atomic_store(&kernel->last_gpu, place.id);
}

static void prepare(Context *context, void *data) {
    tilec_call *call = data;
    tilec_kernel *kernel = call->request.kernel;
    bind_request(context, &call->request, BIND_TO_LAUNCH, &call->arguments);
    Place place = open_place(context, choose_device(context, kernel, &call->arguments));
    note_place(kernel, place);
    call->mirrored = !same_device(place.id, call->arguments.device);
    if (call->mirrored)
        make_mirror(context, &call->mirror, &call->arguments, place, MIRROR_ALL);
    call->executable = kernel->find_code(
        context, kernel, call->mirrored ? &call->mirror.copy : &call->arguments, place);
}

typedef struct {
    tilec_call *call;
    const tilec_executor *executor;
    int64_t repeats;
    double *microseconds;
} Running;

static void run(Context *context, void *data) {
    const Running *running = data;
    const tilec_call *call = running->call;
    context->source = call->request.kernel->source;
    /* Copies are ordered with the default stream only. */
    run_executable(context, call->request.kernel, call->executable,
                   call->mirrored ? &call->mirror.copy : &call->arguments,
                   call->mirrored ? NULL : running->executor, running->repeats,
                   running->microseconds);
    if (call->mirrored) {
        begin_gpu_wait(call->executable->place);
        fetch_outputs(context, &call->mirror);
        report_gpu_asserts(context, call->executable->place, NULL);
    }
}

/* Returns whether the launch cache has it. */
static bool recall(tilec_call *call, LaunchKey *key) {
    make_launch_key(&call->request, key);
    call->arguments.words = call->arguments.room;
    call->executable = find_cached_launch(&call->request, key, call->arguments.words);
    call->mirrored = call->arguments.overlapping = false;
    return call->executable;
}

static void launch(Context *context, void *data) {
    tilec_call *call = ((Running *)data)->call;
    LaunchKey key;
    if (recall(call, &key)) {
        note_place(call->request.kernel, call->executable->place);
    } else {
        prepare(context, call);
        if (!call->mirrored)
            cache_launch(&key, &call->arguments, call->executable);
    }
    run(context, data);
}

tilec_status tilec_launch(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                          const tilec_executor *executor) {
    tilec_call call;
    start_call(&call, (Request){kernel, arguments, count});
    tilec_status status = guarded(launch, &(Running){&call, executor, 1, NULL});
    free_mirror(&call.mirror);
    return status;
}

bool tilec_launch_if_brief(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                           const tilec_executor *executor, tilec_status *status) {
    tilec_call call;
    LaunchKey key;
    start_call(&call, (Request){kernel, arguments, count});
    if (!recall(&call, &key) || !call.executable->brief)
        return false;
    *status = guarded(run, &(Running){&call, executor, 1, NULL});
    return true;
}

tilec_status tilec_prepare(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                           tilec_call **call) {
    *call = malloc(sizeof **call);
    if (!*call)
        return report_no_memory();
    start_call(*call, (Request){kernel, arguments, count});
    (*call)->memory = (Context){0};
    tilec_status status = guarded_in(&(*call)->memory, prepare, *call);
    if (status != TILEC_OK) {
        tilec_free_call(*call);
        *call = NULL;
    }
    return status;
}

tilec_status tilec_run(const tilec_call *call, const tilec_executor *executor, int64_t repeats,
                       double *microseconds) {
    double unwanted;
    return guarded(run, &(Running){(tilec_call *)call, executor, repeats,
                                   microseconds ? microseconds : &unwanted});
}

void tilec_free_call(tilec_call *call) {
    if (!call)
        return;
    free_mirror(&call->mirror);
    context_free(&call->memory);
    free(call);
}
