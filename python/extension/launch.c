/* One launch: arguments in, the caller's stream or threads, outputs back. */
#include "arguments.h"
#include "team.h"

/* CUDA's name for its default stream. To tilec, NULL would mean a stream of its own. */
#define LEGACY_STREAM ((void *)1)

static bool find_stream(const Slot *slot, void **stream) {
    DLDevice device = slot->tensor.device;
    const ExchangeApi *api = slot->exchange;
    PyObject *current = library_field(slot, LIBRARY_STREAM);
    if (api) {
        if (api->current_stream(device.device_type, device.device_id, stream) != 0)
            return false;
    } else if (current) {
        PyObject *address = PyObject_CallFunction(current, "i", device.device_id);
        *stream = address ? PyLong_AsVoidPtr(address) : NULL;
        Py_XDECREF(address);
    }
    if (!*stream)
        *stream = LEGACY_STREAM;
    return !PyErr_Occurred();
}

/* The library of the first tensor decides. */
static bool choose_executor(const Arguments *arguments, tilec_executor *executor) {
    const Slot *slot = first_tensor(arguments);
    if (!slot)
        return true;
    if (slot->tensor.device.device_type == kDLCUDA)
        return find_stream(slot, &executor->stream);
    PyObject *team = library_field(slot, LIBRARY_TEAM);
    if (team && !arguments->program->own_threads)
        use_team(team, executor);
    return true;
}

/* Such a library may read the outputs on any stream, so they must be ready on return. */
static bool hides_its_stream(const Slot *slot) {
    return !slot->exchange && !library_field(slot, LIBRARY_STREAM);
}

static tilec_status launch_and_wait(const Arguments *arguments, const tilec_executor *executor) {
    tilec_call *call = NULL;
    tilec_status status =
        tilec_prepare(arguments->program->kernel, arguments->list, arguments->count, &call);
    if (status == TILEC_OK)
        status = tilec_run(call, executor, 1, NULL);
    tilec_free_call(call);
    return status;
}

static bool run(const Arguments *arguments) {
    tilec_executor executor = {0};
    if (!choose_executor(arguments, &executor))
        return false;
    const Program *program = arguments->program;
    bool wait = executor.stream && hides_its_stream(first_tensor(arguments));
    PyThreadState *thread = PyEval_SaveThread();
    tilec_status status =
        wait ? launch_and_wait(arguments, &executor)
             : tilec_launch(program->kernel, arguments->list, arguments->count, &executor);
    PyEval_RestoreThread(thread);
    if (status != TILEC_OK)
        raise_last_error(program);
    return status == TILEC_OK;
}

static PyObject *outputs_of(const Arguments *arguments) {
    const tilec_signature *signature = arguments->program->signature;
    PyObject *last = Py_None;
    int count = 0;
    for (int place = 0; place < signature->parameter_count; place++)
        if (signature->parameters[place].output) {
            last = arguments->slots[place].object;
            count++;
        }
    if (count < 2)
        return Py_NewRef(last);
    PyObject *outputs = PyTuple_New(count);
    for (int place = 0, k = 0; outputs && k < count; place++)
        if (signature->parameters[place].output)
            PyTuple_SET_ITEM(outputs, k++, Py_NewRef(arguments->slots[place].object));
    return outputs;
}

PyObject *launch(Program *program, CallArguments given) {
    Arguments arguments;
    bool ran =
        gather_arguments(&arguments, program, given) && make_outputs(&arguments) && run(&arguments);
    PyObject *outputs = ran ? outputs_of(&arguments) : NULL;
    release_arguments(&arguments);
    return outputs;
}
