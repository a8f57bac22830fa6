#include "pytorch.h"

#include <dlfcn.h>
#include <string.h>

/* The fields of tilec._autograd.Hooks, in order. */
typedef enum { HOOK_QUIET, HOOK_ADMIT } Hook;

/* PyTorch's C++ functions. Asked through Python, they would double the cost of a small launch.
 * An at::Tensor is one pointer, to a TensorImpl, and is passed by reference. */
static struct {
    bool (*is_grad_enabled)(void);
    bool (*is_autocast_enabled)(int8_t device); /* 0 is the CPU, and 1 is CUDA */
    void *const *(*tracing_state)(void); /* of torch.jit.trace, where PyTorch still has that */
    bool (*requires_grad)(const void *implementation);
    bool (*is_negated)(void *const *tensor);
    bool (*is_inference)(void *const *tensor);
    int32_t (*storage_offset)(void *const *tensor, int64_t *elements); /* 0 on success */
    void (*bump_version)(void *const *tensor); /* an inference tensor has none, and it throws */
    size_t place; /* of the at::Tensor among the words of a Python tensor */
    bool found;
} torch;

/* A larger output is left to torch.zeros, which clears it on many threads, or to torch.empty, which
 * reports a lack of memory more quietly. */
enum { MOST_CLEARED_BYTES = 1 << 17, MOST_UNCLEARED_BYTES = 1 << 24 };
enum { TYPE_CODES = 64, IMPLEMENTATION_WORDS = 26 };
/* The dispatch keys of a dense tensor with nothing pending, as tilec._autograd.plain_keys has them:
 * for the CPU and then for CUDA, each outside and inside inference mode. */
enum { PLAIN_KEY_SETS = 4 };

/* PyTorch's stable C interface, which reads a plain tensor in a fraction of the time of DLPack, and
 * makes one without the dispatcher. A handle points to an at::Tensor. 0 means success. */
static struct {
    int32_t (*data)(const void *handle, void **data);
    int32_t (*rank)(const void *handle, int64_t *rank);
    int32_t (*shape)(const void *handle, int64_t **shape);
    int32_t (*strides)(const void *handle, int64_t **strides);
    int32_t (*type)(const void *handle, int32_t *code);
    int32_t (*device_index)(const void *handle, int32_t *index);
    int32_t (*empty)(int64_t rank, const int64_t *shape, const int64_t *strides, int32_t type,
                     int32_t device_type, int32_t device_index, void **handle);
    int32_t (*destroy)(void *handle);
    int32_t (*cpu)(void), (*cuda)(void);
    PyObject *(*wrap)(void *handle);
    DLDataType types[TYPE_CODES]; /* by PyTorch's code; those that tilec lacks have no lanes */
    unsigned long long plain_keys[PLAIN_KEY_SETS];
    size_t key_place; /* among the words of a TensorImpl; 0 if anything here is missing */
} stable;

/* The first of the words, after the two of a header, that has the value; or 0. */
static size_t place_of(const void *object, size_t words, uintptr_t value) {
    for (size_t place = 2; place < words; place++)
        if (((const uintptr_t *)object)[place] == value)
            return place;
    return 0;
}

static void find_stable_interface(void *library, const void *implementation, PyObject *types) {
    stable.data = dlsym(library, "aoti_torch_get_data_ptr");
    stable.rank = dlsym(library, "aoti_torch_get_dim");
    stable.shape = dlsym(library, "aoti_torch_get_sizes");
    stable.strides = dlsym(library, "aoti_torch_get_strides");
    stable.type = dlsym(library, "aoti_torch_get_dtype");
    stable.device_index = dlsym(library, "aoti_torch_get_device_index");
    stable.empty = dlsym(library, "aoti_torch_empty_strided");
    stable.destroy = dlsym(library, "aoti_torch_delete_tensor_object");
    stable.cpu = dlsym(library, "aoti_torch_device_type_cpu");
    stable.cuda = dlsym(library, "aoti_torch_device_type_cuda");
    stable.wrap = dlsym(library, "_Z16THPVariable_WrapRKN2at10TensorBaseE");
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(types); k++) {
        const char *name = NULL, *symbol = NULL;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(types, k), "ss", &name, &symbol))
            return;
        int32_t (*code)(void) = dlsym(library, symbol);
        if (code && code() < TYPE_CODES)
            (void)tilec_type_named(name, &stable.types[code()]);
    }
    if (stable.data && stable.rank && stable.shape && stable.strides && stable.type &&
        stable.device_index && stable.empty && stable.destroy && stable.cpu && stable.cuda &&
        stable.wrap)
        stable.key_place = place_of(implementation, IMPLEMENTATION_WORDS, stable.plain_keys[0]);
}

PyObject *find_pytorch(PyObject *Py_UNUSED(module), PyObject *values) {
    const char *name = NULL;
    PyObject *tensor = NULL, *types = NULL;
    Py_ssize_t tensor_bytes = 0;
    unsigned long address = 0;
    unsigned long long *keys = stable.plain_keys;
    if (!PyArg_ParseTuple(values, "yOnkO!(KKKK)", &name, &tensor, &tensor_bytes, &address,
                          &PyTuple_Type, &types, &keys[0], &keys[1], &keys[2], &keys[3]))
        return NULL;
    void *library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    if (!library)
        Py_RETURN_NONE;
    torch.is_grad_enabled = dlsym(library, "_ZN3c108GradMode10is_enabledEv");
    torch.is_autocast_enabled =
        dlsym(library, "_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE");
    torch.tracing_state = dlsym(library, "_ZN5torch3jit6tracer15getTracingStateEv");
    torch.requires_grad = dlsym(library, "_ZNK3c1010TensorImpl13requires_gradEv");
    torch.is_negated = dlsym(library, "_ZN2at6native6is_negERKNS_6TensorE");
    torch.is_inference = dlsym(library, "_ZN2at6native12is_inferenceERKNS_6TensorE");
    torch.storage_offset = dlsym(library, "aoti_torch_get_storage_offset");
    torch.bump_version = dlsym(library, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE");
    torch.place = place_of(tensor, (size_t)tensor_bytes / sizeof address, address);
    torch.found = torch.is_grad_enabled && torch.is_autocast_enabled && torch.requires_grad &&
                  torch.is_negated && torch.is_inference && torch.storage_offset &&
                  torch.bump_version && torch.place;
    if (torch.found && keys[0])
        find_stable_interface(library, (const void *)address, types);
    dlclose(library);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

bool view_plain_tensor(Slot *slot) {
    if (!stable.key_place)
        return false;
    const uint64_t *const *handle = (const uint64_t *const *)slot->object + torch.place;
    int keys = 0;
    while (keys < PLAIN_KEY_SETS && stable.plain_keys[keys] != (*handle)[stable.key_place])
        keys++;
    int32_t type = 0;
    if (keys == PLAIN_KEY_SETS || stable.type(handle, &type) || type >= TYPE_CODES ||
        !stable.types[type].lanes)
        return false;
    bool on_cuda = keys >= PLAIN_KEY_SETS / 2;
    DLTensor *tensor = &slot->tensor;
    *tensor = (DLTensor){.device = {on_cuda ? kDLCUDA : kDLCPU, 0}, .dtype = stable.types[type]};
    int64_t rank = 0;
    if (stable.rank(handle, &rank) || stable.shape(handle, &tensor->shape) ||
        stable.strides(handle, &tensor->strides) || stable.data(handle, &tensor->data) ||
        (on_cuda && stable.device_index(handle, &tensor->device.device_id)))
        return false;
    tensor->ndim = (int)rank;
    slot->plain = true;
    return true;
}

static PyObject *hook(const Slot *slot, Hook which) {
    return PyTuple_GET_ITEM(PyTuple_GET_ITEM(slot->library, LIBRARY_HOOKS), which);
}

static bool is_pytorchs(const Slot *slot) {
    return slot->library && library_field(slot, LIBRARY_HOOKS);
}

/* NULL if no argument is PyTorch's. */
static const Slot *first_of_pytorchs(const Arguments *arguments) {
    for (int place = 0; place < arguments->count; place++)
        if (is_pytorchs(&arguments->slots[place]))
            return &arguments->slots[place];
    return NULL;
}

/* A view without storage has its offset for an address. */
static bool has_storage(void *const *tensor, const DLTensor *view) {
    int64_t elements = 0;
    return torch.storage_offset(tensor, &elements) == 0 &&
           (uintptr_t)view->data + view->byte_offset != (uint64_t)elements * (view->dtype.bits / 8);
}

static bool is_quiet(const Slot *slot) {
    return torch.found && guards_hold(hook(slot, HOOK_QUIET)) &&
           !(torch.tracing_state && *torch.tracing_state());
}

PyObject *make_plain_output(const Slot *like, const tilec_shape *shape, bool clear) {
    DLDevice device = like->tensor.device;
    bool on_cpu = device.device_type == kDLCPU;
    if (!stable.key_place || !is_pytorchs(like) || !(on_cpu || (like->plain && !clear)))
        return NULL;
    int type = 0;
    while (type < TYPE_CODES && memcmp(&stable.types[type], &shape->type, sizeof shape->type) != 0)
        type++;
    if (type == TYPE_CODES || !is_quiet(like))
        return NULL;
    int64_t strides[TILEC_MAX_RANK], count = 1, bytes = shape->type.bits / 8;
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        strides[axis] = count;
        if (__builtin_mul_overflow(count, shape->extents[axis], &count) || !count ||
            count > (clear ? MOST_CLEARED_BYTES : MOST_UNCLEARED_BYTES) / bytes)
            return NULL;
    }
    void *handle = NULL, *data = NULL;
    if (stable.empty(shape->rank, shape->extents, strides, type,
                     on_cpu ? stable.cpu() : stable.cuda(), device.device_id, &handle) != 0)
        return NULL;
    PyObject *zeros = NULL;
    if (stable.data(handle, &data) == 0) {
        memset(data, 0, clear ? (size_t)(count * bytes) : 0);
        zeros = stable.wrap(handle);
    }
    stable.destroy(handle);
    return zeros;
}

static bool is_ordinary(const Arguments *arguments, const Slot *first) {
    if (!is_quiet(first))
        return false;
    bool grad_mode = torch.is_grad_enabled();
    for (const Slot *slot = first; slot < arguments->slots + arguments->count; slot++) {
        if (!is_pytorchs(slot))
            continue;
        void *const *tensor = (void *const *)slot->object + torch.place;
        if (grad_mode && torch.requires_grad(*tensor))
            return false;
        if (is_tensor(&arguments->list[slot - arguments->slots]) &&
            (!has_storage(tensor, &slot->tensor) || (!slot->plain && torch.is_negated(tensor))))
            return false;
    }
    return true;
}

bool concerns_pytorch(const Arguments *arguments) {
    const Slot *first = first_of_pytorchs(arguments);
    return first &&
           (!is_ordinary(arguments, first) ||
            torch.is_autocast_enabled((int8_t)(first->tensor.device.device_type == kDLCUDA)));
}

/* PyTorch's tensors among the outputs, or among the others, by name. */
static PyObject *tensors_by_name(const Arguments *arguments, bool outputs) {
    PyObject *tensors = PyDict_New();
    for (int place = 0; tensors && place < arguments->count; place++) {
        const Slot *slot = &arguments->slots[place];
        if (is_pytorchs(slot) && slot->output == outputs &&
            PyDict_SetItemString(tensors, argument_name(arguments, place), slot->object) != 0)
            Py_CLEAR(tensors);
    }
    return tensors;
}

PyObject *admit_launch(const Arguments *arguments) {
    const Slot *first = first_of_pytorchs(arguments);
    if (!first || is_ordinary(arguments, first))
        Py_RETURN_NONE;
    return PyObject_CallFunction(
        hook(first, HOOK_ADMIT), "sNN", arguments->program->signature->name,
        tensors_by_name(arguments, false), tensors_by_name(arguments, true));
}

bool record_launch(const Arguments *arguments, PyObject *admission) {
    if (admission != Py_None) {
        PyObject *result = PyObject_CallNoArgs(admission);
        Py_XDECREF(result);
        return result != NULL;
    }
    for (int place = 0; place < arguments->count; place++) {
        const Slot *slot = &arguments->slots[place];
        if (!slot->output || slot->made || !is_pytorchs(slot)) /* nothing has seen a new one */
            continue;
        void *const *tensor = (void *const *)slot->object + torch.place;
        if (!torch.is_inference(tensor))
            torch.bump_version(tensor);
    }
    return true;
}
