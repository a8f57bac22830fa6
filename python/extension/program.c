/* The type Program: making one from text, and all that can be asked of it but a launch. */
#include "arguments.h"
#include "interrupts.h"

#include <stdatomic.h>
#include <string.h>

PyObject *raise_last_error(const Program *program) {
    PyObject *message = PyObject_CallFunction(program->locate, "N", decode_text(tilec_error()));
    if (message)
        PyErr_SetObject(program->state->error, message);
    Py_XDECREF(message);
    return NULL;
}

PyObject *raise_failure(const Program *program, tilec_status status) {
    if (status != TILEC_INTERRUPTED)
        return raise_last_error(program);
    if (!PyErr_Occurred() && PyErr_CheckSignals() == 0)
        PyErr_Format(PyExc_KeyboardInterrupt, "%s was stopped before it finished",
                     program->signature->name);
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
    Program *self = (Program *)PyType_GenericAlloc(type, 0);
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
    Py_XDECREF(self->gpu_library);
    PyObject_Free(object);
    Py_DECREF(type);
}

typedef struct {
    Arguments arguments;
    const char *stage;
    char *text;
} Emission;

static tilec_status call_emit(void *data) {
    Emission *emission = data;
    const Arguments *arguments = &emission->arguments;
    return tilec_emit(arguments->program->kernel, arguments->list, arguments->count,
                      emission->stage, false, &emission->text, NULL);
}

/* emit(stage, *arguments, **named) */
static PyObject *emit(PyObject *self, PyObject *const *values, Py_ssize_t count, PyObject *names) {
    Emission emission = {0};
    if (!PyArg_Parse(count > 0 ? values[0] : Py_None, "s", &emission.stage))
        return NULL;
    const Program *program = (const Program *)self;
    PyObject *text = NULL;
    if (gather_arguments(&emission.arguments, program,
                         (CallArguments){values + 1, count - 1, names})) {
        tilec_status status = call_interruptibly(call_emit, &emission);
        text = status == TILEC_OK ? decode_text(emission.text) : raise_failure(program, status);
    }
    free(emission.text);
    release_arguments(&emission.arguments);
    return text;
}

/* verify(*arguments, **named) */
static PyObject *verify_method(PyObject *self, PyObject *const *values, Py_ssize_t count,
                               PyObject *names) {
    return verify((Program *)self, (CallArguments){values, count, names});
}

static tilec_status call_prepare(void *data) {
    const Arguments *arguments = data;
    tilec_call *call = NULL;
    tilec_status status =
        tilec_prepare(arguments->program->kernel, arguments->list, arguments->count, &call);
    tilec_free_call(call);
    return status;
}

/* prepare(*arguments, **named) compiles what a launch would, and runs nothing. */
static PyObject *prepare(PyObject *self, PyObject *const *values, Py_ssize_t count,
                         PyObject *names) {
    const Program *program = (const Program *)self;
    Arguments arguments;
    PyObject *result = NULL;
    if (gather_arguments(&arguments, program, (CallArguments){values, count, names})) {
        tilec_status status = call_interruptibly(call_prepare, &arguments);
        result = status == TILEC_OK ? Py_NewRef(Py_None) : raise_failure(program, status);
    }
    release_arguments(&arguments);
    return result;
}

/* As tilec._shapes.Extent. */
static PyObject *extent_object(const tilec_extent *extent) {
    if (extent->operation)
        return Py_BuildValue("sNN", extent->operation, extent_object(extent->left),
                             extent_object(extent->right));
    return extent->name ? decode_text(extent->name) : PyLong_FromLongLong(extent->value);
}

static PyObject *extents_object(const tilec_parameter *parameter) {
    if (parameter->kind != TILEC_TENSOR_PARAMETER)
        Py_RETURN_NONE;
    PyObject *extents = PyTuple_New(parameter->rank);
    for (int axis = 0; extents && axis < parameter->rank; axis++)
        set_item(&extents, axis, extent_object(&parameter->extents[axis]));
    return extents;
}

static PyObject *number_object(const tilec_argument *number) {
    return !number                         ? Py_NewRef(Py_None)
           : number->kind == TILEC_BOOL    ? PyBool_FromLong(number->as.boolean)
           : number->kind == TILEC_INTEGER ? PyLong_FromLongLong(number->as.integer)
           : number->kind == TILEC_UNSIGNED
               ? PyLong_FromUnsignedLongLong(number->as.unsigned_integer)
               : PyFloat_FromDouble(number->as.real);
}

/* The fields of tilec._shapes.Parameter. */
static PyObject *parameter_object(const tilec_parameter *parameter) {
    const char *type =
        parameter->type_variable ? parameter->type_variable : tilec_type_name(parameter->type);
    return Py_BuildValue("szNNNNNN", parameter->name, type, extents_object(parameter),
                         number_object(parameter->default_value),
                         PyBool_FromLong(parameter->output), PyBool_FromLong(parameter->updated),
                         PyBool_FromLong(parameter->optional),
                         PyBool_FromLong(parameter->leading_axes));
}

static PyObject *get_parameters(PyObject *self, void *Py_UNUSED(closure)) {
    const tilec_signature *signature = ((Program *)self)->signature;
    PyObject *parameters = PyTuple_New(signature->parameter_count);
    for (int place = 0; parameters && place < signature->parameter_count; place++)
        set_item(&parameters, place, parameter_object(&signature->parameters[place]));
    return parameters;
}

static PyObject *get_compile_seconds(PyObject *self, void *Py_UNUSED(closure)) {
    return PyFloat_FromDouble((double)atomic_load(&((Program *)self)->compile_nanoseconds) * 1e-9);
}

static PyMethodDef methods[] = {
    {"emit", (PyCFunction)(void (*)(void))emit, METH_FASTCALL | METH_KEYWORDS, NULL},
    {"verify", (PyCFunction)(void (*)(void))verify_method, METH_FASTCALL | METH_KEYWORDS, NULL},
    {"prepare", (PyCFunction)(void (*)(void))prepare, METH_FASTCALL | METH_KEYWORDS, NULL},
    {"wait", wait_for_gpu, METH_NOARGS, NULL},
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
