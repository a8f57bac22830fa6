/* Each GPU as data: its sizes, its rates and the instructions that it has. Planners and lowerings
 * ask these fields, never the architecture's name, so a new card is one row in gpu.c. */
#ifndef TILEC_TARGET_GPU_H
#define TILEC_TARGET_GPU_H

#include "target/matrix_unit.h"
#include "target/target.h"

/* The widest load or store of one thread. */
enum { GPU_VECTOR_BYTES = 16 };
enum { RESERVED_SHARED_BYTES = 1024 /* the driver's, for each group */ };

/* What one multiprocessor gets through in a cycle. They only rank plans. */
typedef struct {
    double scalar, matrix; /* multiply-adds: of f32, and by a matrix unit of rate 1 */
    double shared, level2; /* bytes; the latter is an estimate */
} Rates;

struct Gpu {
    Device device;
    char arch[16];  /* as the option names it: sm_90a, opencl, metal */
    int capability; /* CUDA's, as 10 * major + minor; otherwise 0 */

    int warp_size;       /* 0 if threads exchange values only through shared memory */
    int max_threads;     /* of a group */
    int multiprocessors; /* for costs alone: Services.workers has the launch's number */
    int thread_registers, multiprocessor_registers; /* of 32 bits */
    int multiprocessor_threads;
    int64_t shared_bytes; /* the most that one group may have */
    int64_t multiprocessor_shared_bytes;
    int64_t private_bytes; /* the most in one thread's arrays; more goes to global workspace */
    int64_t level2_bytes;
    Rates rates;
    MatrixUnits units;

    bool f64;
    bool fma;
    bool exact;        /* keeps f32 subnormals, and rounds division and sqrt correctly */
    bool wide_atomics; /* on 64-bit types */
    bool adds_atomically[ELEMENT_TYPE_COUNT]; /* has LOOP_ATOMIC_ADD on that narrow float */
    bool converts[ELEMENT_TYPE_COUNT];      /* has LOOP_CONVERT between f32 and that narrow float */
    bool widens_to_f16[ELEMENT_TYPE_COUNT]; /* has LOOP_CONVERT from that 8-bit float to f16 */
    bool converts_pairs;                    /* to them, two at a time */
    bool fast_math;                         /* the LOOP_FAST_ nodes */

    /* A kernel may be set up while the one before it ends, and waits for that itself. */
    bool early_launch;
    bool reads_chunks;  /* a load may take in all of the aligned 16 bytes round an element */
    bool interruptible; /* a running kernel sees what the host writes to the stop word */

    bool tall_f64_unit;   /* mma.sync takes 16 rows of f64 at once, and not only 8 */
    bool async_copy;      /* cp.async */
    bool moves_registers; /* setmaxnreg */
    bool tensor_copy;     /* cp.async.bulk.tensor and mbarrier */
    /* A bulk copy names the group's own shared memory, and not a cluster's, for which sm_120 calls
     * into the driver. That takes CUDA 12.8, as these architectures do and sm_90 does not. */
    bool copies_to_group;
};

/* The architectures of one device kind. NULL names its default, for code that is only emitted. */
bool gpu_named(Device device, const char *arch, Gpu *gpu);
/* The names that gpu_named accepts, for a message. */
const char *gpu_arch_names(Device device);
/* The best architecture for a card of this compute capability; false if it is too old. */
bool gpu_with_capability(int capability, Gpu *gpu);

/* The size of a group: the `warps` option's, or else `usual` as far as the GPU allows. */
int group_threads(Context *context, const Gpu *gpu, int64_t warps, int usual);

#endif
