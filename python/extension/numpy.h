/* The start of a NumPy array and of its dtype. Every extension that was built for NumPy 1 or 2
 * reads these fields in place, so they cannot move. Reading them here too costs a fraction of the
 * buffer protocol, which spells out a format on every call, and needs no headers of NumPy's. */
#ifndef TILEC_EXTENSION_NUMPY_H
#define TILEC_EXTENSION_NUMPY_H

#include "extension.h"

typedef struct {
    PyObject ob_base;
    PyTypeObject *scalar_type;
    char kind, letter, byte_order, unused; /* the letter is a format of the struct module */
    int number;
} NumpyType;

typedef struct {
    PyObject ob_base;
    char *data;
    int rank;
    Py_ssize_t *shape, *strides;
    PyObject *base;
    const NumpyType *type;
    unsigned flags;
} NumpyArray;

/* Places in the table of functions that is its C API. */
enum { NUMPY_ARRAY_TYPE = 2, NUMPY_TYPE_OF_NUMBER = 45, NUMPY_NEW = 94, NUMPY_ZEROS = 183 };
typedef NumpyType *NumpyTypeOfNumber(int number);
/* These two take over the reference to the type. */
typedef PyObject *NumpyZeros(int rank, const int64_t *shape, NumpyType *type, int by_columns);
typedef PyObject *NumpyNew(PyTypeObject *array_type, NumpyType *type, int rank,
                           const int64_t *shape, const int64_t *strides, void *data, int flags,
                           PyObject *model);

enum { NUMPY_LAST_OWN_TYPE = 23 };
#define NUMPY_WRITEABLE 0x400U
#define NUMPY_WARNS_ON_WRITE 0x80000000U /* as what numpy.broadcast_arrays returns does */

#endif
