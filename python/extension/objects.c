/* Reads one Python object as a number, an element type or a tensor. */
#include "arguments.h"
#include "numpy.h"
#include "pytorch.h"

#include <string.h>

static bool refuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return false;
}

static bool read_integer(PyObject *object, tilec_argument *argument) {
    int overflow = 0;
    argument->kind = TILEC_INTEGER;
    argument->as.integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (!overflow)
        return true;
    argument->kind = TILEC_UNSIGNED;
    argument->as.unsigned_integer = PyLong_AsUnsignedLongLong(object);
    return !PyErr_Occurred() || refuse("the integer does not fit 64 bits");
}

static bool read_type(PyObject *name, DLDataType *type) {
    const char *text = PyUnicode_AsUTF8(name);
    if (text && !tilec_type_named(text, type))
        PyErr_Format(PyExc_ValueError, "%R is not an element type of the tile language", name);
    return !PyErr_Occurred();
}

static bool is_plain(PyObject *object) {
    return object == Py_None || PyFloat_CheckExact(object) ||
           PyType_HasFeature(Py_TYPE(object),
                             Py_TPFLAGS_LONG_SUBCLASS | Py_TPFLAGS_UNICODE_SUBCLASS);
}

static bool read_plain(PyObject *object, tilec_argument *argument) {
    if (PyBool_Check(object)) {
        argument->kind = TILEC_BOOL;
        argument->as.boolean = object == Py_True;
    } else if (PyLong_Check(object)) {
        return read_integer(object, argument);
    } else if (PyFloat_CheckExact(object)) {
        argument->kind = TILEC_REAL;
        argument->as.real = PyFloat_AS_DOUBLE(object);
    } else if (PyUnicode_Check(object)) {
        argument->kind = TILEC_TYPE;
        return read_type(object, &argument->as.type);
    }
    return true;
}

static bool check_rank(int rank) {
    if (rank > TILEC_MAX_RANK)
        PyErr_Format(PyExc_ValueError, "it has %d axes; the limit is %d", rank, TILEC_MAX_RANK);
    return rank <= TILEC_MAX_RANK;
}

/* Completes slot->tensor, which may still point to its library's shape and strides. */
static inline bool keep_tensor(Slot *slot, bool read_only, tilec_argument *argument) {
    DLTensor *tensor = &slot->tensor;
    if (!check_rank(tensor->ndim))
        return false;
    const int64_t *shape = tensor->shape, *strides = tensor->strides;
    bool empty = false;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        empty |= (slot->shape[axis] = shape[axis]) == 0;
        slot->strides[axis] = strides ? strides[axis] : 0;
    }
    if (!tensor->data && !empty)
        return refuse("it has no memory of its own");
    tensor->shape = slot->shape;
    tensor->strides = strides ? slot->strides : NULL;
    if (tensor->device.device_type == kDLCUDAHost) /* pinned, and still the host's */
        tensor->device = (DLDevice){kDLCPU, 0};
    argument->kind = read_only ? TILEC_READ_ONLY_TENSOR : TILEC_TENSOR;
    argument->as.tensor = tensor;
    return true;
}

/* By the letters of the struct module, at their native sizes. The others have no lanes. */
static const DLDataType formats[UCHAR_MAX + 1] = {
    ['?'] = {TILEC_DL_BOOL, 8, 1}, ['e'] = {kDLFloat, 16, 1},
    ['f'] = {kDLFloat, 32, 1},     ['d'] = {kDLFloat, 64, 1},
    ['b'] = {kDLInt, 8, 1},        ['h'] = {kDLInt, 16, 1},
    ['i'] = {kDLInt, 32, 1},       ['l'] = {kDLInt, 8 * sizeof(long), 1},
    ['q'] = {kDLInt, 64, 1},       ['n'] = {kDLInt, 8 * sizeof(size_t), 1},
    ['B'] = {kDLUInt, 8, 1},       ['H'] = {kDLUInt, 16, 1},
    ['I'] = {kDLUInt, 32, 1},      ['L'] = {kDLUInt, 8 * sizeof(long), 1},
    ['Q'] = {kDLUInt, 64, 1},      ['N'] = {kDLUInt, 8 * sizeof(size_t), 1},
};

int numpy_number(DLDataType type) {
    static const char letters[NUMPY_LAST_OWN_TYPE + 2] = "?bBhHiIlL..fd..........e";
    for (int number = 0; letters[number]; number++)
        if (memcmp(&formats[(unsigned char)letters[number]], &type, sizeof type) == 0)
            return number;
    return -1;
}

#define FOREIGN_ORDER (PY_LITTLE_ENDIAN ? '>' : '<')

/* Of the buffer, this reads only the address, the axes and `readonly`. */
static inline bool keep_buffer(Slot *slot, const Py_buffer *buffer, DLDataType type,
                               tilec_argument *argument) {
    if (!check_rank(buffer->ndim))
        return false;
    int shift = __builtin_ctz(type.bits / 8U);
    for (int axis = 0; axis < buffer->ndim; axis++) {
        Py_ssize_t bytes = buffer->strides ? buffer->strides[axis] : 0;
        slot->shape[axis] = buffer->shape[axis];
        slot->strides[axis] = bytes >> shift;
        if (bytes & ((1 << shift) - 1) && buffer->shape[axis] > 1)
            return refuse("its strides are not whole numbers of elements");
    }
    slot->tensor = (DLTensor){.data = buffer->buf,
                              .device = {kDLCPU, 0},
                              .ndim = buffer->ndim,
                              .dtype = type,
                              .shape = slot->shape,
                              .strides = buffer->strides ? slot->strides : NULL};
    return keep_tensor(slot, buffer->readonly, argument);
}

static bool read_buffer(Slot *slot, tilec_argument *argument) {
    const Py_buffer *buffer = &slot->buffer;
    const char *format = buffer->format ? buffer->format : "B";
    if (*format == FOREIGN_ORDER)
        return refuse("its bytes are not in this machine's order");
    if (*format == '@' || *format == '=' || *format == '<' || *format == '>')
        format++;
    DLDataType type = formats[format[0] && !format[1] ? (unsigned char)format[0] : 0];
    type.bits = (uint8_t)(8 * buffer->itemsize);
    if (!type.lanes || !type.bits)
        return refuse("the tile language lacks its element type");
    return keep_buffer(slot, buffer, type, argument);
}

/* A type that another package adds may have any letter. */
static bool has_common_type(const NumpyArray *array) {
    const NumpyType *type = array->type;
    return type->number <= NUMPY_LAST_OWN_TYPE && type->number >= 0 &&
           type->byte_order != FOREIGN_ORDER && formats[(unsigned char)type->letter].lanes;
}

static bool read_numpy(Slot *slot, const NumpyArray *array, tilec_argument *argument) {
    Py_buffer buffer = {.buf = array->data,
                        .ndim = array->rank,
                        .shape = array->shape,
                        .strides = array->strides,
                        .readonly = (array->flags & (NUMPY_WRITEABLE | NUMPY_WARNS_ON_WRITE)) !=
                                    NUMPY_WRITEABLE};
    return keep_buffer(slot, &buffer, formats[(unsigned char)array->type->letter], argument);
}

static bool is_mutable(const Slot *slot) {
    return library_field(slot, LIBRARY_MUTABLE) == Py_True;
}

/* The capsule keeps its name, and so frees the tensor itself when the slot lets go of it. */
static bool read_capsule(Slot *slot, PyObject *capsule, tilec_argument *argument) {
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        const DLManagedTensor *managed = PyCapsule_GetPointer(capsule, "dltensor");
        if (slot->output && !slot->made && !is_mutable(slot))
            return refuse("its library does not say that it may be written, as DLPack 1.0 would; "
                          "leave it out, and the launch makes one");
        slot->tensor = managed->dl_tensor;
        return keep_tensor(slot, false, argument);
    }
    const VersionedTensor *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (!managed || managed->major != EXCHANGE_MAJOR_VERSION)
        return refuse("its library gave no DLPack tensor of version 0 or 1");
    /* A write to a copy would be lost. An immutable array may be filled before anyone sees it. */
    bool read_only = managed->flags & (EXCHANGE_COPIED | (slot->made ? 0 : EXCHANGE_READ_ONLY));
    slot->tensor = managed->tensor;
    return keep_tensor(slot, read_only, argument);
}

/* Library.export gives a capsule, or a buffer with the type that it really holds. */
static bool read_export(Slot *slot, tilec_argument *argument) {
    PyObject *exported = PyObject_CallOneArg(library_field(slot, LIBRARY_EXPORT), slot->object);
    slot->capsule = exported;
    if (!exported)
        return false;
    if (!PyTuple_Check(exported))
        return read_capsule(slot, exported, argument);
    PyObject *view = NULL, *type = NULL;
    return PyArg_ParseTuple(exported, "OU", &view, &type) &&
           PyObject_GetBuffer(view, &slot->buffer, PyBUF_RECORDS_RO) == 0 &&
           read_buffer(slot, argument) && read_type(type, &slot->tensor.dtype);
}

static bool read_from_library(Slot *slot, tilec_argument *argument) {
    const ExchangeApi *api = slot->exchange;
    if (api && library_field(slot, LIBRARY_HOOKS) && view_plain_tensor(slot))
        return keep_tensor(slot, false, argument);
    /* Unlike a capsule, a view cannot say that it is read-only. */
    if (api && api->view && (!slot->output || is_mutable(slot)))
        return api->view(slot->object, &slot->tensor) == 0 && keep_tensor(slot, false, argument);
    const NumpyArray *array = (const NumpyArray *)slot->object;
    if (library_field(slot, LIBRARY_NUMPY_API) && has_common_type(array))
        return read_numpy(slot, array, argument);
    if (library_field(slot, LIBRARY_BUFFER) == Py_True) {
        if (PyObject_GetBuffer(slot->object, &slot->buffer, PyBUF_RECORDS_RO) == 0)
            return read_buffer(slot, argument);
        PyErr_Clear();
    }
    return read_export(slot, argument);
}

bool read_object(Slot *slot, tilec_argument *argument) {
    if (is_plain(slot->object))
        return read_plain(slot->object, argument);
    if (slot->number) {
        PyObject *plain = PyObject_CallOneArg(library_field(slot, LIBRARY_NUMBER), slot->object);
        bool read = plain && read_plain(plain, argument), none = plain == Py_None;
        Py_XDECREF(plain);
        if (!none) /* or else the library is left to say why an array does not fit there */
            return read;
    }
    return read_from_library(slot, argument);
}
