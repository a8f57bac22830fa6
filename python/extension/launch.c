/* One launch: arguments in, the caller's stream or threads, outputs back. */
#include "interrupts.h"
#include "pytorch.h"
#include "team.h"

/* CUDA's name for its default stream. To tilec, NULL would mean a stream of its own. */
#define LEGACY_STREAM ((void *)1)

typedef struct {
    Arguments arguments;
    tilec_executor executor;
    bool admitted; /* PyTorch is known to have no say in it */
    char *report;  /* of the checking mode */
} Launch;

static bool find_stream(const Slot *slot, int32_t device, void **stream) {
    PyObject *current = library_field(slot, LIBRARY_STREAM);
    if (slot->exchange) {
        if (slot->exchange->current_stream(kDLCUDA, device, stream) != 0)
            return false;
    } else if (current) {
        PyObject *address = PyObject_CallFunction(current, "i", device);
        *stream = address ? PyLong_AsVoidPtr(address) : NULL;
        Py_XDECREF(address);
    }
    if (!*stream)
        *stream = LEGACY_STREAM;
    return !PyErr_Occurred();
}

/* The library of the first tensor decides. */
static bool choose_executor(Program *program, Launch *launch) {
    const Slot *slot = first_tensor(&launch->arguments);
    if (!slot)
        return true;
    DLDevice device = slot->tensor.device;
    if (device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged) {
        Py_XSETREF(program->gpu_library, Py_NewRef(slot->library));
        program->gpu_index = device.device_id;
        return find_stream(slot, device.device_id, &launch->executor.stream);
    }
    PyObject *team = library_field(slot, LIBRARY_TEAM);
    return !team || program->own_threads || use_team(team, &launch->executor);
}

/* Such a library may read the outputs on any stream, so they must be ready on return. */
static bool hides_its_stream(const Slot *slot) {
    return !slot->exchange && !library_field(slot, LIBRARY_STREAM);
}

static tilec_status call_launch(void *data) {
    const Launch *launch = data;
    const Arguments *arguments = &launch->arguments;
    tilec_kernel *kernel = arguments->program->kernel;
    if (!launch->executor.stream || !hides_its_stream(first_tensor(arguments)))
        return tilec_launch(kernel, arguments->list, arguments->count, &launch->executor);
    tilec_call *call = NULL;
    tilec_status status = tilec_prepare(kernel, arguments->list, arguments->count, &call);
    if (status == TILEC_OK)
        status = tilec_run(call, &launch->executor, 1, NULL);
    tilec_free_call(call);
    return status;
}

static tilec_status call_wait(void *data) {
    const Launch *launch = data;
    return tilec_wait(launch->arguments.program->kernel, &launch->executor);
}

static tilec_status call_verify(void *data) {
    Launch *launch = data;
    const Arguments *arguments = &launch->arguments;
    return tilec_verify(arguments->program->kernel, arguments->list, arguments->count, -1,
                        &launch->report);
}

/* One that failed an assert, or was interrupted, may have written some of its outputs. */
static void record_failed_launch(const Arguments *arguments, PyObject *admission) {
    PyObject *type = NULL, *error = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    (void)record_launch(arguments, admission);
    PyErr_Restore(type, error, traceback);
}

/* A tiny launch would spend as long on the GIL, and on watching for Ctrl-C, as on its kernel. */
static tilec_status start_launch(void *data) {
    const Launch *launch = data;
    const Arguments *arguments = &launch->arguments;
    tilec_status status = TILEC_OK;
    if (!launch->executor.stream &&
        tilec_launch_if_brief(arguments->program->kernel, arguments->list, arguments->count,
                              &launch->executor, &status))
        return status;
    return call_interruptibly(call_launch, data);
}

static tilec_status start_verifying(void *data) {
    return call_interruptibly(call_verify, data);
}

static bool run(Launch *launch, tilec_status (*start)(void *)) {
    const Arguments *arguments = &launch->arguments;
    PyObject *admission = launch->admitted ? Py_NewRef(Py_None) : admit_launch(arguments);
    if (!admission)
        return false;
    tilec_status status = start(launch);
    bool done = status == TILEC_OK && record_launch(arguments, admission);
    if (status != TILEC_OK)
        raise_failure(arguments->program, status);
    if (status == TILEC_KERNEL_ERROR || status == TILEC_INTERRUPTED)
        record_failed_launch(arguments, admission);
    Py_DECREF(admission);
    return done;
}

/* An optional one that was left out is None. */
static PyObject *output_at(const Arguments *arguments, int place) {
    PyObject *object = arguments->slots[place].object;
    return object ? object : Py_None;
}

static PyObject *outputs_of(const Arguments *arguments) {
    const tilec_signature *signature = arguments->program->signature;
    PyObject *last = Py_None;
    int count = 0;
    for (int place = 0; place < signature->parameter_count; place++)
        if (signature->parameters[place].output) {
            last = output_at(arguments, place);
            count++;
        }
    if (count < 2)
        return Py_NewRef(last);
    PyObject *outputs = PyTuple_New(count);
    for (int place = 0, k = 0; outputs && k < count; place++)
        if (signature->parameters[place].output)
            PyTuple_SET_ITEM(outputs, k++, Py_NewRef(output_at(arguments, place)));
    return outputs;
}

/* Tensors that torch.func has wrapped cannot be gathered, so that failure is offered too. If the
 * offer is declined with NotImplemented, the failure stands. */
static PyObject *divert(PyObject *diverter, CallArguments given) {
    PyObject *type = NULL, *error = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *method = PyObject_GetAttrString(diverter, "_divert");
    PyObject *result =
        method ? PyObject_Vectorcall(method, given.values, (size_t)given.positional, given.keywords)
               : NULL;
    Py_XDECREF(method);
    if (result == Py_NotImplemented) {
        PyErr_Restore(type, error, traceback);
    } else {
        Py_XDECREF(type);
        Py_XDECREF(error);
        Py_XDECREF(traceback);
    }
    return result;
}

PyObject *launch(Program *program, CallArguments given, PyObject *diverter) {
    Launch launch;
    launch.executor = (tilec_executor){0};
    bool gathered = gather_arguments(&launch.arguments, program, given);
    launch.admitted = diverter && gathered && !concerns_pytorch(&launch.arguments);
    if (diverter && !launch.admitted) {
        PyObject *result = divert(diverter, given);
        if (result != Py_NotImplemented) {
            release_arguments(&launch.arguments);
            return result;
        }
        Py_DECREF(result);
    }
    bool ran = gathered && make_outputs(&launch.arguments) && choose_executor(program, &launch) &&
               run(&launch, start_launch);
    PyObject *outputs = ran ? outputs_of(&launch.arguments) : NULL;
    release_arguments(&launch.arguments);
    return outputs;
}

PyObject *verify(Program *program, CallArguments given) {
    Launch launch = {0};
    bool ran = gather_arguments(&launch.arguments, program, given) &&
               make_outputs(&launch.arguments) && run(&launch, start_verifying);
    PyObject *report = ran ? decode_text(launch.report) : NULL;
    free(launch.report);
    release_arguments(&launch.arguments);
    return report;
}

PyObject *wait_for_gpu(PyObject *object, PyObject *Py_UNUSED(none)) {
    const Program *program = (const Program *)object;
    if (!program->gpu_library)
        Py_RETURN_NONE;
    Slot slot = {.library = program->gpu_library};
    slot.exchange = exchange_api(&slot);
    Launch launch = {.arguments.program = program};
    if (!find_stream(&slot, program->gpu_index, &launch.executor.stream))
        return NULL;
    tilec_status status = call_interruptibly(call_wait, &launch);
    return status == TILEC_OK ? Py_NewRef(Py_None) : raise_failure(program, status);
}
