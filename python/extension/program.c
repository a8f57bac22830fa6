/* The type Program: making one from text, and all that can be asked of it but a launch. */
#include "arguments.h"

#include <stdatomic.h>
#include <string.h>

PyObject *raise_last_error(const Program *program) {
    PyObject *message = PyObject_CallFunction(program->locate, "N", decode_text(tilec_error()));
    if (message)
        PyErr_SetObject(program->state->error, message);
    Py_XDECREF(message);
    return NULL;
}

/* The library may hold a lock here, so this must not wait for the GIL. */
static void note_stage(void *data, const char *Py_UNUSED(name), double microseconds) {
    Program *self = data;
    if (microseconds >= 0)
        atomic_fetch_add(&self->compile_nanoseconds, (int64_t)(microseconds * 1e3));
}

static void print_line(void *Py_UNUSED(data), const char *line) {
    PyGILState_STATE held = PyGILState_Ensure();
    PySys_FormatStdout("%s\n", line);
    PyGILState_Release(held);
}

static bool read_options(Program *self, PyObject *pairs, tilec_option *options) {
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(pairs); k++) {
        if (!PyArg_Parse(PyTuple_GET_ITEM(pairs, k), "(ss)", &options[k].name, &options[k].value))
            return false;
        self->own_threads |= strcmp(options[k].name, "threads") == 0;
    }
    return true;
}

static bool index_parameters(Program *self) {
    self->places = PyDict_New();
    bool indexed = self->places != NULL;
    for (int place = 0; indexed && place < self->signature->parameter_count; place++) {
        PyObject *index = PyLong_FromLong(place);
        const char *name = self->signature->parameters[place].name;
        indexed = index && PyDict_SetItemString(self->places, name, index) == 0;
        Py_XDECREF(index);
    }
    return indexed;
}

static bool select_kernel(Program *self, tilec_module *module, const char *name, PyObject *pairs) {
    int count = (int)PyTuple_GET_SIZE(pairs);
    tilec_option *options = PyMem_New(tilec_option, (size_t)count);
    if (!options)
        PyErr_NoMemory();
    else if (read_options(self, pairs, options) &&
             tilec_select(module, name, options, count, &self->kernel) != TILEC_OK)
        raise_last_error(self);
    PyMem_Free(options);
    if (PyErr_Occurred())
        return false;
    self->signature = tilec_describe(self->kernel);
    return index_parameters(self);
}

/* Program(file, text, kernel, options, locate) */
static PyObject *create(PyTypeObject *type, PyObject *values, PyObject *Py_UNUSED(keywords)) {
    const char *file = NULL, *text = NULL, *name = NULL;
    Py_ssize_t length = 0;
    PyObject *pairs = NULL, *locate = NULL;
    if (!PyArg_ParseTuple(values, "yy#sO!O", &file, &text, &length, &name, &PyTuple_Type, &pairs,
                          &locate))
        return NULL;
    Program *self = (Program *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->state = PyType_GetModuleState(type);
    self->locate = Py_NewRef(locate);
    tilec_observer observer = {note_stage, print_line, self};
    tilec_module *module = NULL;
    bool loaded = tilec_load(file, text, (size_t)length, &observer, &module) == TILEC_OK;
    if (!loaded)
        raise_last_error(self);
    if (!loaded || !select_kernel(self, module, name, pairs))
        Py_CLEAR(self);
    tilec_free_module(module);
    return (PyObject *)self;
}

static void destroy(PyObject *object) {
    Program *self = (Program *)object;
    PyTypeObject *type = Py_TYPE(object);
    tilec_free_kernel(self->kernel);
    Py_XDECREF(self->places);
    Py_XDECREF(self->locate);
    type->tp_free(object);
    Py_DECREF(type);
}

static PyObject *take_text(const Program *self, tilec_status status, char *text) {
    PyObject *result = status == TILEC_OK ? decode_text(text) : raise_last_error(self);
    free(text);
    return result;
}

static PyObject *emit_text(const Arguments *arguments, const char *stage) {
    const Program *self = arguments->program;
    char *text = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    tilec_status status =
        tilec_emit(self->kernel, arguments->list, arguments->count, stage, false, &text, NULL);
    PyEval_RestoreThread(thread);
    return take_text(self, status, text);
}

/* emit(stage, *arguments, **named) */
static PyObject *emit(PyObject *self, PyObject *const *values, Py_ssize_t count, PyObject *names) {
    const char *stage = NULL;
    if (!PyArg_Parse(count > 0 ? values[0] : Py_None, "s", &stage))
        return NULL;
    Arguments arguments;
    CallArguments given = {values + 1, count - 1, names};
    bool gathered = gather_arguments(&arguments, (Program *)self, given);
    PyObject *text = gathered ? emit_text(&arguments, stage) : NULL;
    release_arguments(&arguments);
    return text;
}

static PyObject *verify_report(const Arguments *arguments) {
    const Program *self = arguments->program;
    char *report = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    tilec_status status =
        tilec_verify(self->kernel, arguments->list, arguments->count, -1, &report);
    PyEval_RestoreThread(thread);
    return take_text(self, status, report);
}

/* verify(*arguments, **named) */
static PyObject *verify(PyObject *self, PyObject *const *values, Py_ssize_t count,
                        PyObject *names) {
    Arguments arguments;
    CallArguments given = {values, count, names};
    bool ready = gather_arguments(&arguments, (Program *)self, given) && make_outputs(&arguments);
    PyObject *report = ready ? verify_report(&arguments) : NULL;
    release_arguments(&arguments);
    return report;
}

/* (declaration, is an output) for each parameter. */
static PyObject *get_parameters(PyObject *self, void *Py_UNUSED(closure)) {
    const tilec_signature *signature = ((Program *)self)->signature;
    PyObject *parameters = PyTuple_New(signature->parameter_count);
    for (int place = 0; parameters && place < signature->parameter_count; place++) {
        const tilec_parameter *parameter = &signature->parameters[place];
        PyObject *pair =
            Py_BuildValue("sN", parameter->declaration, PyBool_FromLong(parameter->output));
        PyTuple_SET_ITEM(parameters, place, pair);
        if (!pair)
            Py_CLEAR(parameters);
    }
    return parameters;
}

static PyObject *get_compile_seconds(PyObject *self, void *Py_UNUSED(closure)) {
    return PyFloat_FromDouble((double)atomic_load(&((Program *)self)->compile_nanoseconds) * 1e-9);
}

static PyMethodDef methods[] = {
    {"emit", (PyCFunction)(void (*)(void))emit, METH_FASTCALL | METH_KEYWORDS, NULL},
    {"verify", (PyCFunction)(void (*)(void))verify, METH_FASTCALL | METH_KEYWORDS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "parameters", .get = get_parameters},
    {.name = "compile_seconds", .get = get_compile_seconds},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create},
    {Py_tp_dealloc, destroy},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0},
};

PyType_Spec program_spec = {
    .name = "tilec._core.Program",
    .basicsize = sizeof(Program),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = slots,
};
