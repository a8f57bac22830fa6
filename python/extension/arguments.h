/* Python objects as a tilec argument list. Arrays are viewed where they lie, never copied. */
#ifndef TILEC_EXTENSION_ARGUMENTS_H
#define TILEC_EXTENSION_ARGUMENTS_H

#include "exchange.h"
#include "extension.h"

/* The fields of tilec._arrays.Library, in order. */
typedef enum {
    LIBRARY_NUMBER,
    LIBRARY_EXCHANGE,
    LIBRARY_NUMPY_API,
    LIBRARY_BUFFER,
    LIBRARY_EXPORT,
    LIBRARY_MUTABLE,
    LIBRARY_HOOKS,
    LIBRARY_STREAM,
    LIBRARY_TEAM,
    LIBRARY_MAKE,
} LibraryField;

/* What stands behind one argument. The shape is a copy, so that another thread cannot change it
 * while the GIL is released. */
typedef struct {
    PyObject *object, *library, *capsule; /* owned, or NULL */
    const ExchangeApi *exchange;          /* or NULL */
    Py_buffer buffer;                     /* held if buffer.obj is set */
    bool number;                          /* its place is not a tensor's */
    bool output;                          /* the kernel may write it */
    bool made;                            /* it is an output that the caller left out */
    bool plain;                           /* it is a PyTorch tensor with nothing pending */
    DLTensor tensor;
    int64_t shape[TILEC_MAX_RANK], strides[TILEC_MAX_RANK];
} Slot;

enum { INLINE_ARGUMENTS = 16 };

/* Each parameter has its own place; dimensions and type variables follow, by name. */
typedef struct {
    const Program *program;
    int count;
    tilec_argument *list;
    Slot *slots;
    tilec_argument inline_list[INLINE_ARGUMENTS];
    Slot inline_slots[INLINE_ARGUMENTS];
} Arguments;

/* The caller must release the arguments even if this fails. */
bool gather_arguments(Arguments *arguments, const Program *program, CallArguments given);
void release_arguments(Arguments *arguments);
/* Makes the outputs that were left out, in the library and on the device of the first tensor. */
bool make_outputs(Arguments *arguments);
const char *argument_name(const Arguments *arguments, int place);
/* NULL if there is none. */
const Slot *first_tensor(const Arguments *arguments);

static inline bool is_tensor(const tilec_argument *argument) {
    return argument->kind == TILEC_TENSOR || argument->kind == TILEC_READ_ONLY_TENSOR;
}

/* Borrowed; NULL where the field is None. */
static inline PyObject *library_field(const Slot *slot, LibraryField field) {
    PyObject *value = PyTuple_GET_ITEM(slot->library, field);
    return value == Py_None ? NULL : value;
}

/* That of slot->library, if it has one of a version that we know. */
const ExchangeApi *exchange_api(const Slot *slot);
/* NumPy's number for the type, or -1 if NumPy itself lacks it. */
int numpy_number(DLDataType type);
/* Fills `argument` from slot->object and slot->library. Its exceptions name no argument. */
bool read_object(Slot *slot, tilec_argument *argument);

#endif
