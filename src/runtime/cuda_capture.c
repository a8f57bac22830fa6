#include "runtime/cuda_capture.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* A larger block costs its kernels more time than its nodes would, and graphs can share their
 * memory.
 */
enum { SMALLEST_BLOCK = 4096, LARGEST_BLOCK = 16 << 20 };

typedef struct GraphBlock {
    struct GraphBlock *next;
    void *memory;
    size_t bytes;
    atomic_bool
        owned; /* by the graph of this capture, whose later work on the stream may reuse it */
    uint64_t capture;
    void *stream;
    bool in_use;
} GraphBlock;

typedef struct {
    GraphMemory base;
    pthread_mutex_t lock;
    GraphBlock *blocks;
    atomic_int in_use;
} GraphBlocks;

/* On a thread of the driver's, where no CUDA function may be called. */
static void disown(void *block) {
    atomic_store(&((GraphBlock *)block)->owned, false);
}

static GraphBlock *find_block(const GraphBlocks *all, size_t bytes, uint64_t capture,
                              void *stream) {
    GraphBlock *spare = NULL;
    for (GraphBlock *block = all->blocks; block; block = block->next) {
        if (block->bytes != bytes || block->in_use)
            continue;
        if (!atomic_load(&block->owned))
            spare = block;
        else if (block->capture == capture && block->stream == stream)
            return block;
    }
    return spare;
}

static GraphBlock *add_block(const Cuda *cuda, GraphBlocks *all, size_t bytes) {
    GraphBlock *block = calloc(1, sizeof *block);
    int mode = CUDA_CAPTURE_RELAXED;
    cuda->swap_capture_mode(&mode);
    bool allocated = block && cuda->allocate(&block->memory, bytes) == 0;
    cuda->swap_capture_mode(&mode);
    if (!allocated) {
        free(block);
        return NULL;
    }
    block->bytes = bytes;
    block->next = all->blocks;
    return all->blocks = block;
}

static bool give_to_graph(const Cuda *cuda, GraphBlock *block, void *graph) {
    void *object;
    if (cuda->create_user_object(&object, block, disown, 1, CUDA_USER_OBJECT_UNORDERED) != 0)
        return false;
    atomic_store(&block->owned, true);
    return cuda->give_user_object(graph, object, 1, CUDA_USER_OBJECT_MOVED) == 0;
}

static void *take_block(const CudaCard *card, void *stream, size_t wanted) {
    const Cuda *cuda = &card->cuda;
    GraphBlocks *all = (GraphBlocks *)card->graph_memory;
    int status = 0;
    uint64_t capture = 0;
    void *graph = NULL;
    if (wanted > LARGEST_BLOCK ||
        cuda->describe_capture(stream, &status, &capture, &graph, NULL, NULL) != 0 ||
        status != CUDA_CAPTURING)
        return NULL;
    size_t bytes = SMALLEST_BLOCK;
    while (bytes < wanted)
        bytes *= 2;
    pthread_mutex_lock(&all->lock);
    GraphBlock *block = find_block(all, bytes, capture, stream);
    block = block ? block : add_block(cuda, all, bytes);
    bool taken = block && ((atomic_load(&block->owned) && block->capture == capture) ||
                           give_to_graph(cuda, block, graph));
    if (taken) {
        block->capture = capture;
        block->stream = stream;
        block->in_use = true;
        atomic_fetch_add(&all->in_use, 1);
    }
    pthread_mutex_unlock(&all->lock);
    return taken ? block->memory : NULL;
}

static bool give_block_back(const CudaCard *card, void *memory) {
    GraphBlocks *all = (GraphBlocks *)card->graph_memory;
    if (!atomic_load(&all->in_use))
        return false;
    pthread_mutex_lock(&all->lock);
    GraphBlock *block = all->blocks;
    while (block && block->memory != memory)
        block = block->next;
    if (block) {
        block->in_use = false;
        atomic_fetch_sub(&all->in_use, 1);
    }
    pthread_mutex_unlock(&all->lock);
    return block;
}

GraphMemory *new_graph_memory(void) {
    GraphBlocks *all = malloc(sizeof *all);
    if (all)
        *all = (GraphBlocks){{take_block, give_block_back}, .lock = PTHREAD_MUTEX_INITIALIZER};
    return (GraphMemory *)all;
}

void drop_graph_memory(const CudaCard *card) {
    GraphBlocks *all = (GraphBlocks *)card->graph_memory;
    for (GraphBlock *block = all ? all->blocks : NULL, *next; block; block = next) {
        next = block->next;
        if (atomic_load(&block->owned))
            continue;
        card->cuda.release(block->memory);
        free(block);
    }
    free(all);
}
