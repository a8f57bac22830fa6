#include "team.h"

#include <dlfcn.h>

/* GCC's entry points, which LLVM's and Intel's runtimes have too. */
typedef struct {
    void (*parallel)(void (*member)(void *), void *data, unsigned threads, unsigned flags);
    int (*size)(void), (*members)(void), (*member)(void);
    PyObject *size_for_new_thread;
    bool abandoned;
} Team;

typedef struct {
    void (*task)(void *data, int64_t w);
    void *data;
    int64_t count;
    const Team *team;
} Tasks;

/* A thread has the same task in every launch, and so the same data. */
static void take_tasks(void *data) {
    const Tasks *tasks = data;
    for (int64_t w = tasks->team->member(); w < tasks->count; w += tasks->team->members())
        tasks->task(tasks->data, w);
}

/* Always the whole team: OpenMP ends the threads that a smaller one leaves out. */
static void run_on_team(void *pool, void (*task)(void *, int64_t), void *data, int64_t count) {
    const Team *team = pool;
    if (count > 1)
        team->parallel(take_tasks, &(Tasks){task, data, count, team}, 0, 0);
    else if (count)
        task(data, 0);
}

static void free_team(PyObject *capsule) {
    Team *team = PyCapsule_GetPointer(capsule, NULL);
    Py_DECREF(team->size_for_new_thread);
    PyMem_Free(team);
}

PyObject *find_team(PyObject *Py_UNUSED(module), PyObject *values) {
    const char *name = NULL;
    PyObject *size = NULL;
    if (!PyArg_ParseTuple(values, "yO", &name, &size))
        return NULL;
    void *library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    if (!library)
        Py_RETURN_NONE;
    Team found = {dlsym(library, "GOMP_parallel"),
                  dlsym(library, "omp_get_max_threads"),
                  dlsym(library, "omp_get_num_threads"),
                  dlsym(library, "omp_get_thread_num"),
                  size,
                  false};
    dlclose(library);
    if (!found.parallel || !found.size || !found.members || !found.member)
        Py_RETURN_NONE;
    Team *team = PyMem_Malloc(sizeof *team);
    if (!team)
        return PyErr_NoMemory();
    *team = found;
    PyObject *capsule = PyCapsule_New(team, NULL, free_team);
    if (capsule)
        Py_INCREF(size);
    else
        PyMem_Free(team);
    return capsule;
}

PyObject *abandon_team(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Team *team = PyCapsule_GetPointer(capsule, NULL);
    if (!team)
        return NULL;
    team->abandoned = true;
    Py_RETURN_NONE;
}

bool use_team(PyObject *capsule, tilec_executor *executor) {
    static _Thread_local bool sized;
    Team *team = PyCapsule_GetPointer(capsule, NULL);
    if (!sized) {
        PyObject *result = PyObject_CallNoArgs(team->size_for_new_thread);
        if (!result)
            return false;
        Py_DECREF(result);
        sized = true;
    }
    int size = team->size();
    if (team->abandoned && size > 1)
        return true;
    executor->parallel_for = run_on_team;
    executor->pool = team;
    executor->workers = size;
    return true;
}
