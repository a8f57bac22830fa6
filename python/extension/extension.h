/* The module tilec._core, which makes a whole launch without running any Python code.
 *
 * Every function here needs the GIL. One that returns false or NULL has set an exception. */
#ifndef TILEC_EXTENSION_H
#define TILEC_EXTENSION_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "tilec.h"

typedef struct {
    PyObject *error;     /* tilec.Error */
    PyObject *libraries; /* tilec._arrays.LIBRARIES: a Library for each type of argument */
    PyObject *program_type;
} ModuleState;

/* One kernel of one text, with its options. It never changes, so threads may share it. */
typedef struct {
    PyObject ob_base;
    const ModuleState *state;
    tilec_kernel *kernel;
    const tilec_signature *signature;
    PyObject *places; /* each parameter's index, by name */
    PyObject *locate; /* rewrites a message to cite the user's own files */
    bool own_threads; /* the `threads` option was given */
    _Atomic int64_t compile_nanoseconds;
} Program;

/* A vectorcall's arguments. */
typedef struct {
    PyObject *const *values;
    Py_ssize_t positional;
    PyObject *keywords;
} CallArguments;

extern PyType_Spec program_spec, launcher_spec;

/* UTF-8, with a stand-in for each stray byte. */
PyObject *decode_text(const char *text);
/* Raises the library's last error on this thread as tilec.Error, and returns NULL. */
PyObject *raise_last_error(const Program *program);
/* Returns the outputs: None, the only one, or a tuple. */
PyObject *launch(Program *program, CallArguments given);

#endif
