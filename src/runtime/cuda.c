/* NVIDIA GPUs for the library: runtime/cuda_queue.h with errors in words, the caller's memory and a
 * clock. Work runs in the device's primary context, which is the one that PyTorch uses. */
#include "base/text.h"
#include "runtime/cuda_capture.h"
#include "runtime/device.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MIB = 1 << 20 };

typedef struct Module {
    void *module;
    atomic_bool queued; /* some launch of it was not waited for */
    struct Module *next;
    size_t length;
    char *image; /* a copy, after the kernels */
    CudaKernel kernels[];
} Module;

/* GpuDevice and GpuCode are never defined: each runtime casts them to structs of its own. */
typedef struct {
    CudaCard base;
    void *context;
    GpuProperties properties;
    pthread_mutex_t lock;
    Module *kept; /* under the lock: see unload_module */
} Card;

static void report(Context *context, const Cuda *cuda, const Failure *failure) {
    if (!failure->status)
        return;
    if (failure->wanted &&
        (failure->status == CUDA_OUT_OF_MEMORY || failure->wanted > failure->available))
        FAIL(context, FAULT_MEMORY, "out of GPU memory: %zu bytes are needed, and %zu are free",
             failure->wanted, failure->available);
    const char *name = NULL, *text = NULL;
    cuda->error_name(failure->status, &name);
    cuda->error_text(failure->status, &text);
    FAIL(context, failure->status == CUDA_OUT_OF_MEMORY ? FAULT_MEMORY : FAULT_TARGET,
         "CUDA could not %s: %s (%s, %d)", failure->doing, text ? text : "unknown error",
         name ? name : "unknown", failure->status);
}

static void check(Context *context, const Cuda *cuda, int status, const char *doing) {
    report(context, cuda, &(Failure){.status = status, .doing = doing});
}

/* Makes the card's context this thread's. Returns whether `leave` must undo that. */
static bool enter(const Card *card) {
    void *current = NULL;
    card->base.cuda.current_context(&current);
    return current != card->context && card->base.cuda.push_context(card->context) == 0;
}

static void leave(const Card *card, bool entered) {
    void *popped;
    if (entered)
        card->base.cuda.pop_context(&popped);
}

/* Opening. */

static int attribute(Context *context, const Card *card, int which) {
    int value = 0;
    check(context, &card->base.cuda,
          card->base.cuda.device_attribute(&value, which, card->base.ordinal), "query the device");
    return value;
}

static void find_card(Context *context, int index, Card *card) {
    const Cuda *cuda = &card->base.cuda;
    const char *missing = load_cuda(&card->base.cuda);
    if (missing)
        fail(context, FAULT_TARGET, NOWHERE,
             "running on cuda needs an NVIDIA GPU and a driver for CUDA 12 or later; `emit` and "
             "`explain` work without them",
             "no CUDA driver: %s", missing);
    int count = 0;
    check(context, cuda, cuda->init(0), "start the driver");
    check(context, cuda, cuda->device_count(&count), "count the devices");
    if (index < 0 || index >= count)
        FAIL(context, FAULT_TARGET, "there is no CUDA device %d: the driver has %d", index, count);
    check(context, cuda, cuda->device_at(&card->base.ordinal, index), "open the device");
    card->properties = (GpuProperties){
        .capability = 10 * attribute(context, card, CUDA_DEVICE_MAJOR) +
                      attribute(context, card, CUDA_DEVICE_MINOR),
        .max_threads = attribute(context, card, CUDA_DEVICE_MAX_THREADS),
        .shared_bytes = attribute(context, card, CUDA_DEVICE_MAX_SHARED_BYTES),
        .f64 = true,
        .wide_atomics = true,
        .exact = true,
    };
}

static void close_card(GpuDevice *device) {
    Card *card = (Card *)device;
    if (card->base.pool)
        card->base.cuda.destroy_pool(card->base.pool);
    bool entered = enter(card);
    drop_graph_memory(&card->base);
    leave(card, entered);
    card->base.cuda.release_context(card->base.ordinal);
    free(card);
}

static GpuDevice *open_card(Context *context, int index) {
    Card found = {.lock = PTHREAD_MUTEX_INITIALIZER};
    const Cuda *cuda = &found.base.cuda;
    find_card(context, index, &found);
    check(context, cuda, cuda->retain_context(&found.context, found.base.ordinal),
          "make a context on the device");
    Card *card = malloc(sizeof *card);
    if (!card) {
        cuda->release_context(found.base.ordinal);
        FAIL(context, FAULT_MEMORY, "out of memory");
    }
    *card = found;
    card->base.graph_memory = new_graph_memory();
    Failure failure = {0};
    bool entered = enter(card);
    bool prepared = prepare_card(&card->base, &failure);
    leave(card, entered);
    card->properties.driver_version = card->base.driver_version;
    card->properties.multiprocessors = card->base.multiprocessors;
    if (prepared)
        return (GpuDevice *)card;
    close_card((GpuDevice *)card);
    report(context, cuda, &failure);
    return NULL;
}

static const char *describe_card(Context *context, GpuDevice *device) {
    const Card *card = (Card *)device;
    const GpuProperties *properties = &card->properties;
    char name[256] = "";
    size_t bytes = 0;
    card->base.cuda.device_name(name, sizeof name - 1, card->base.ordinal);
    card->base.cuda.device_memory(&bytes, card->base.ordinal);
    return format_string(context, "%s, sm_%d, %d multiprocessors, %zu MiB, driver for CUDA %d.%d",
                         name, properties->capability, properties->multiprocessors, bytes / MIB,
                         properties->driver_version / 1000, properties->driver_version % 1000 / 10);
}

static const GpuProperties *card_properties(GpuDevice *device) {
    return &((Card *)device)->properties;
}

/* The caller's memory. */

static void *allocate_memory(Context *context, GpuDevice *device, size_t bytes) {
    const Card *card = (Card *)device;
    Failure failure = {0};
    void *memory = NULL;
    bool entered = enter(card);
    cuda_allocates(&failure, &card->base.cuda, card->base.cuda.allocate(&memory, bytes ? bytes : 1),
                   bytes);
    leave(card, entered);
    report(context, &card->base.cuda, &failure);
    return memory;
}

static void release_memory(GpuDevice *device, void *memory) {
    const Card *card = (Card *)device;
    bool entered = enter(card);
    card->base.cuda.release(memory);
    leave(card, entered);
}

static void copy_memory(Context *context, GpuDevice *device, void *to, const void *from,
                        size_t bytes, bool to_device) {
    const Card *card = (Card *)device;
    const Cuda *cuda = &card->base.cuda;
    bool entered = enter(card);
    int status =
        bytes ? (to_device ? cuda->copy_to_device : cuda->copy_to_host)(to, from, bytes) : 0;
    /* A copy from pageable memory may return while the last of it is still on its way. */
    if (!status)
        status = cuda->wait(NULL);
    leave(card, entered);
    check(context, cuda, status, to_device ? "copy to the device" : "copy from the device");
}

static void wait_for_stream(Context *context, GpuDevice *device, void *stream) {
    const Card *card = (Card *)device;
    bool entered = enter(card);
    int status = card->base.cuda.wait(stream);
    leave(card, entered);
    check(context, &card->base.cuda, status, "finish its work");
}

static AssertWord new_assert_word(Context *context, GpuDevice *device) {
    const Card *card = (Card *)device;
    AssertWord word;
    Failure failure = {0};
    bool entered = enter(card);
    map_assert_word(&card->base.cuda, &word, &failure);
    leave(card, entered);
    report(context, &card->base.cuda, &failure);
    return word;
}

static int32_t take_assert(GpuDevice *device, const AssertWord *word, void *stream) {
    const Card *card = (Card *)device;
    bool entered = enter(card);
    int32_t status = take_cuda_assert(&card->base.cuda, word, stream);
    leave(card, entered);
    return status;
}

/* Code. */

/* A launch that was only queued may be waiting yet, or be in a graph that is replayed at any later
 * time. Nothing tells, and waiting would break a capture that is under way. So such a module stays
 * on the device, and serves the next load of the same code. */
static void unload_module(GpuDevice *device, GpuCode *code) {
    Card *card = (Card *)device;
    Module *module = (Module *)code;
    if (atomic_load(&module->queued)) {
        pthread_mutex_lock(&card->lock);
        module->next = card->kept;
        card->kept = module;
        pthread_mutex_unlock(&card->lock);
        return;
    }
    bool entered = enter(card);
    unload_cuda_module(&card->base.cuda, module->module);
    leave(card, entered);
    free(module);
}

static Module *take_kept_module(Card *card, const void *image, size_t length) {
    pthread_mutex_lock(&card->lock);
    Module **link = &card->kept;
    while (*link && ((*link)->length != length || memcmp((*link)->image, image, length) != 0))
        link = &(*link)->next;
    Module *module = *link;
    if (module)
        *link = module->next;
    pthread_mutex_unlock(&card->lock);
    return module;
}

static GpuCode *load_module(Context *context, GpuDevice *device, const void *bytes, size_t length) {
    Card *card = (Card *)device;
    Image image = read_image(bytes, length);
    Module *module = take_kept_module(card, bytes, length);
    if (module)
        return (GpuCode *)module;
    module = require_memory(
        context,
        calloc(1, sizeof *module + (size_t)image.kernel_count * sizeof(CudaKernel) + length));
    module->length = length;
    module->image = memcpy(&module->kernels[image.kernel_count], bytes, length);
    Failure failure = {0};
    bool entered = enter(card);
    bool loaded =
        load_cuda_kernels(&card->base.cuda, &image, &module->module, module->kernels, &failure);
    leave(card, entered);
    if (loaded)
        return (GpuCode *)module;
    unload_module(device, (GpuCode *)module);
    report(context, &card->base.cuda, &failure);
    return NULL;
}

static int32_t run_entry(Context *context, GpuDevice *device, GpuCode *code,
                         const Invocation *invocation, void *stream, int64_t repeats,
                         double *microseconds) {
    const Card *card = (Card *)device;
    const Cuda *cuda = &card->base.cuda;
    Module *module = (Module *)code;
    Failure failure = {0};
    void *start = NULL, *stop = NULL;
    float milliseconds = 0;
    bool entered = enter(card);
    if (microseconds && succeeds(&failure, cuda->create_event(&start, 0), "make a timer") &&
        succeeds(&failure, cuda->create_event(&stop, 0), "make a timer"))
        succeeds(&failure, cuda->record_event(start, stream), "start a timer");
    int32_t status = ENTRY_OK;
    for (int64_t i = 0; i < repeats && status == ENTRY_OK && !failure.status; i++)
        status = queue_on_cuda(&card->base, module->kernels, invocation, stream, &failure);
    if (stop && succeeds(&failure, cuda->record_event(stop, stream), "finish its work") &&
        succeeds(&failure, cuda->wait_for_event(stop), "finish its work"))
        succeeds(&failure, cuda->elapsed(&milliseconds, start, stop), "read a timer");
    else
        atomic_store_explicit(&module->queued, true, memory_order_relaxed);
    if (start)
        cuda->destroy_event(start);
    if (stop)
        cuda->destroy_event(stop);
    leave(card, entered);
    if (microseconds)
        *microseconds = 1e3 * milliseconds;
    report(context, cuda, &failure);
    return status;
}

const GpuRuntime cuda_runtime = {
    .open = open_card,
    .close = close_card,
    .describe = describe_card,
    .properties = card_properties,
    .allocate = allocate_memory,
    .release = release_memory,
    .copy = copy_memory,
    .wait = wait_for_stream,
    .new_assert_word = new_assert_word,
    .take_assert = take_assert,
    .load = load_module,
    .unload = unload_module,
    .run = run_entry,
};
