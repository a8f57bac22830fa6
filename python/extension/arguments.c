#include "arguments.h"

#include "numpy.h"
#include "pytorch.h"

#include <string.h>

enum { QUICK_BYTES = 1 << 15 }; /* to clear */

const char *argument_name(const Arguments *arguments, int place) {
    const char *name = arguments->list[place].name;
    return name ? name : arguments->program->signature->parameters[place].name;
}

/* Turns the pending exception into a tilec.Error that names the argument. */
static bool blame(const Arguments *arguments, int place, const char *attempt) {
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyObject *type = NULL, *reason = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &reason, &traceback);
    PyErr_NormalizeException(&type, &reason, &traceback);
    /* PyTorch follows its first line with a C++ stack. */
    PyObject *text = PyObject_Str(reason);
    PyObject *lines = text ? PyObject_CallMethod(text, "partition", "s", "\n") : NULL;
    if (lines)
        PyErr_Format(arguments->program->state->error, "%s cannot %s %s: %U",
                     arguments->program->signature->name, attempt, argument_name(arguments, place),
                     PyTuple_GET_ITEM(lines, 0));
    Py_XDECREF(lines);
    Py_XDECREF(text);
    Py_XDECREF(type);
    Py_XDECREF(reason);
    Py_XDECREF(traceback);
    return false;
}

const ExchangeApi *exchange_api(const Slot *slot) {
    static PyObject *last_capsule; /* opening one compares its name */
    static const ExchangeApi *api;
    PyObject *capsule = library_field(slot, LIBRARY_EXCHANGE);
    if (capsule && capsule != last_capsule) {
        Py_XSETREF(last_capsule, Py_NewRef(capsule));
        api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        if (!api)
            PyErr_Clear();
    }
    return capsule && api && api->major == EXCHANGE_MAJOR_VERSION ? api : NULL;
}

/* Most arguments are of the same type as the one before. */
static bool find_library(Arguments *arguments, Slot *slot) {
    PyTypeObject *type = Py_TYPE(slot->object);
    const Slot *before = slot == arguments->slots ? NULL : slot - 1;
    if (before && before->library && Py_TYPE(before->object) == type) {
        Py_XSETREF(slot->library, Py_NewRef(before->library));
        slot->exchange = before->exchange;
        return true;
    }
    PyObject *libraries = arguments->program->state->libraries;
    Py_XSETREF(slot->library, Py_XNewRef(PyDict_GetItemWithError(libraries, (PyObject *)type)));
    if (!slot->library)
        slot->library = PyObject_GetItem(libraries, (PyObject *)type);
    slot->exchange = slot->library ? exchange_api(slot) : NULL;
    return slot->library;
}

static bool set_argument(Arguments *arguments, int place, PyObject *object) {
    Slot *slot = &arguments->slots[place];
    Py_XSETREF(slot->object, Py_NewRef(object));
    return (find_library(arguments, slot) && read_object(slot, &arguments->list[place])) ||
           blame(arguments, place, "take");
}

static int add_place(Arguments *arguments, const char *name) {
    Slot *slot = &arguments->slots[arguments->count];
    slot->object = slot->library = slot->capsule = slot->buffer.obj = NULL;
    const tilec_parameter *parameter =
        name ? NULL : &arguments->program->signature->parameters[arguments->count];
    slot->number = !parameter || parameter->kind != TILEC_TENSOR_PARAMETER;
    slot->output = parameter && parameter->output;
    slot->made = slot->plain = false;
    arguments->list[arguments->count] = (tilec_argument){.name = name, .kind = TILEC_ABSENT};
    return arguments->count++;
}

static bool set_keyword(Arguments *arguments, PyObject *keyword, PyObject *object) {
    const Program *program = arguments->program;
    PyObject *index = PyDict_GetItem(program->places, keyword);
    if (!index) {
        const char *name = PyUnicode_AsUTF8(keyword);
        return name && set_argument(arguments, add_place(arguments, name), object);
    }
    int place = (int)PyLong_AsLong(index);
    if (!arguments->slots[place].object)
        return set_argument(arguments, place, object);
    PyErr_Format(program->state->error, "%s was given %U twice", program->signature->name, keyword);
    return false;
}

static bool reserve(Arguments *arguments, size_t capacity) {
    bool fits = capacity <= INLINE_ARGUMENTS;
    arguments->list = fits ? arguments->inline_list : PyMem_New(tilec_argument, capacity);
    arguments->slots = fits ? arguments->inline_slots : PyMem_New(Slot, capacity);
    if (arguments->list && arguments->slots)
        return true;
    PyErr_NoMemory();
    return false;
}

bool gather_arguments(Arguments *arguments, const Program *program, CallArguments given) {
    const tilec_signature *signature = program->signature;
    Py_ssize_t keyword_count = given.keywords ? PyTuple_GET_SIZE(given.keywords) : 0;
    arguments->program = program;
    arguments->count = 0;
    if (!reserve(arguments, (size_t)(signature->parameter_count + keyword_count)))
        return false;
    for (int place = 0; place < signature->parameter_count; place++)
        add_place(arguments, NULL);
    if (given.positional > signature->parameter_count) {
        PyErr_Format(program->state->error, "%s takes %d arguments, but was given %zd",
                     signature->name, signature->parameter_count, given.positional);
        return false;
    }
    for (int place = 0; place < given.positional; place++)
        if (!set_argument(arguments, place, given.values[place]))
            return false;
    for (Py_ssize_t k = 0; k < keyword_count; k++)
        if (!set_keyword(arguments, PyTuple_GET_ITEM(given.keywords, k),
                         given.values[given.positional + k]))
            return false;
    return true;
}

void release_arguments(Arguments *arguments) {
    for (int place = 0; place < arguments->count; place++) {
        Slot *slot = &arguments->slots[place];
        if (slot->buffer.obj)
            PyBuffer_Release(&slot->buffer);
        Py_XDECREF(slot->capsule);
        Py_XDECREF(slot->library);
        Py_XDECREF(slot->object);
    }
    if (arguments->list != arguments->inline_list) {
        PyMem_Free(arguments->list);
        PyMem_Free(arguments->slots);
    }
}

const Slot *first_tensor(const Arguments *arguments) {
    for (int place = 0; place < arguments->count; place++)
        if (is_tensor(&arguments->list[place]))
            return &arguments->slots[place];
    return NULL;
}

static bool is_missing_output(const Arguments *arguments, int place) {
    return arguments->slots[place].output && arguments->list[place].kind == TILEC_ABSENT &&
           !arguments->program->signature->parameters[place].optional;
}

static PyObject *extent_tuple(const tilec_shape *shape) {
    PyObject *extents = PyTuple_New(shape->rank);
    for (int axis = 0; extents && axis < shape->rank; axis++)
        set_item(&extents, axis, PyLong_FromLongLong(shape->extents[axis]));
    return extents;
}

static double bytes_of(const tilec_shape *shape) {
    double bytes = shape->type.bits / 8.0;
    for (int axis = 0; axis < shape->rank; axis++)
        bytes *= (double)shape->extents[axis];
    return bytes;
}

/* Whether clearing it takes longer than asking if it must be cleared. */
static bool is_slow_to_clear(const Slot *like, const tilec_shape *shape) {
    return bytes_of(shape) > QUICK_BYTES || (like && like->tensor.device.device_type != kDLCPU);
}

/* With no Python code on the way. NULL, with no exception set, leaves it to Library.make. */
static PyObject *make_directly(const Slot *like, const tilec_shape *shape, bool clear) {
    PyObject *capsule = library_field(like, LIBRARY_NUMPY_API);
    if (!capsule)
        return make_plain_output(like, shape, clear);
    void *const *api = PyCapsule_GetPointer(capsule, NULL);
    int number = numpy_number(shape->type);
    NumpyType *type = api && number >= 0 && clear
                          ? ((NumpyTypeOfNumber *)api[NUMPY_TYPE_OF_NUMBER])(number)
                          : NULL;
    if (!type)
        return NULL;
    double bytes = bytes_of(shape);
    if (bytes > QUICK_BYTES) /* fresh pages need no clearing */
        return ((NumpyZeros *)api[NUMPY_ZEROS])(shape->rank, shape->extents, type, 0);
    PyObject *array = ((NumpyNew *)api[NUMPY_NEW])(api[NUMPY_ARRAY_TYPE], type, shape->rank,
                                                   shape->extents, NULL, NULL, 0, NULL);
    if (array)
        memset(((NumpyArray *)array)->data, 0, (size_t)bytes);
    return array;
}

static PyObject *make_output(const Program *program, const Slot *like, const tilec_shape *shape,
                             bool clear) {
    PyObject *zeros = like ? make_directly(like, shape, clear) : NULL;
    if (zeros || PyErr_Occurred())
        return zeros;
    /* With no tensor to go by, the library of None stands in. */
    PyObject *model = like ? like->object : Py_None;
    PyObject *library = PyObject_GetItem(program->state->libraries, (PyObject *)Py_TYPE(model));
    if (!library)
        return NULL;
    zeros = PyObject_CallFunction(PyTuple_GET_ITEM(library, LIBRARY_MAKE), "ONsi", model,
                                  extent_tuple(shape), tilec_type_name(shape->type), clear);
    Py_DECREF(library);
    return zeros;
}

static bool fill_outputs(Arguments *arguments, tilec_shape *shapes) {
    const Program *program = arguments->program;
    if (tilec_resolve(program->kernel, arguments->list, arguments->count, shapes) != TILEC_OK) {
        raise_last_error(program);
        return false;
    }
    const Slot *like = first_tensor(arguments);
    bool overwritten[arguments->count], asks = false;
    for (int place = 0; place < arguments->count; place++)
        asks |= is_missing_output(arguments, place) && is_slow_to_clear(like, &shapes[place]);
    tilec_status status = TILEC_OK;
    if (asks) {
        PyThreadState *thread = PyEval_SaveThread(); /* it may wait for another thread's compile */
        status = tilec_overwrites(program->kernel, arguments->list, arguments->count, overwritten);
        PyEval_RestoreThread(thread);
    }
    bool made = true;
    for (int place = 0; made && place < arguments->count; place++) {
        if (!is_missing_output(arguments, place))
            continue;
        arguments->slots[place].made = true;
        PyObject *zeros = make_output(program, like, &shapes[place],
                                      !asks || status != TILEC_OK || !overwritten[place]);
        made = zeros ? set_argument(arguments, place, zeros) : blame(arguments, place, "make");
        Py_XDECREF(zeros);
    }
    return made;
}

bool make_outputs(Arguments *arguments) {
    bool missing = false;
    for (int place = 0; place < arguments->count; place++)
        missing |= is_missing_output(arguments, place);
    if (!missing)
        return true;
    tilec_shape few[INLINE_ARGUMENTS];
    if (arguments->count <= INLINE_ARGUMENTS)
        return fill_outputs(arguments, few);
    tilec_shape *shapes = PyMem_New(tilec_shape, (size_t)arguments->count);
    if (!shapes)
        PyErr_NoMemory();
    bool made = shapes && fill_outputs(arguments, shapes);
    PyMem_Free(shapes);
    return made;
}
