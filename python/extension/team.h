/* Another library's OpenMP team as tilec's thread pool. Its idle threads spin, so a second pool
 * beside it would fight them for the cores. */
#ifndef TILEC_EXTENSION_TEAM_H
#define TILEC_EXTENSION_TEAM_H

#include "extension.h"

/* A capsule for the OpenMP runtime that the loaded library at `path` uses, or None. */
PyObject *find_team(PyObject *module, PyObject *path);
/* For the child of a fork, in which the team's threads are gone and OpenMP would wait for ever. */
PyObject *abandon_team(PyObject *module, PyObject *capsule);
void use_team(PyObject *capsule, tilec_executor *executor);

#endif
