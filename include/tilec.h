/* tilec: compiles tile kernels and runs them on CPUs and GPUs.
 *
 * A call that can fail returns a status and leaves a message for tilec_error; the library never
 * prints or exits. It aborts in one case: LLVM, or a GPU's own compiler, runs out of memory while
 * it works. Any number of threads may use one module, kernel or call at once. Text that comes back
 * through a `char **` is the caller's, to release with free(). */
#ifndef TILEC_H
#define TILEC_H

#include <dlpack/dlpack.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
    TILEC_OK,
    TILEC_KERNEL_ERROR,   /* the kernel's text, a stored stage, or a failed assert or check */
    TILEC_ARGUMENT_ERROR, /* a tensor, number or file that does not fit, or is missing */
    TILEC_USAGE_ERROR,    /* an unknown option, kernel, stage or name */
    TILEC_TARGET_ERROR,   /* a missing driver or feature, or a failed launch */
    TILEC_MEMORY_ERROR,
    TILEC_INTERNAL_ERROR,
    TILEC_INTERRUPTED /* by tilec_interrupt */
} tilec_status;

/* The message of this thread's last failure, without a final newline. */
const char *tilec_error(void);
const char *tilec_version(void);

/* Stands for the calling thread, until that ends. */
typedef struct tilec_thread tilec_thread;
tilec_thread *tilec_this_thread(void);
/* Ends the call that the thread is in, which soon returns TILEC_INTERRUPTED unless it finishes
 * first; outputs may then be partly written. If it is waiting for a CUDA device, the `while` loops
 * of the work queued there end too. Later calls are not affected. Any thread may call this, and so
 * may a signal handler. */
void tilec_interrupt(tilec_thread *thread);

/* Element types are DLPack's. Its older headers lack the codes of bool and of the two
 * 8-bit floats, which newer ones call kDLFloat8_e4m3fn and kDLFloat8_e5m2. Each has 8 bits. */
enum { TILEC_DL_BOOL = 6, TILEC_DL_F8E4M3 = 10, TILEC_DL_F8E5M2 = 12, TILEC_MAX_RANK = 8 };
/* "f32", "bf16" and so on; NULL for a type that the language lacks. */
const char *tilec_type_name(DLDataType type);
bool tilec_type_named(const char *name, DLDataType *type);

/* ---- Modules and kernels ---- */

typedef struct tilec_module tilec_module;
typedef struct tilec_kernel tilec_kernel;

/* Either function may be NULL. They are called on the caller's thread, or on one of tilec's if the
 * caller's stack is small. `stage` must not call tilec, fork, or wait for a thread that does. */
typedef struct {
    /* A stage of compilation starts (`microseconds` is negative) or ends. Stages do not nest. */
    void (*stage)(void *data, const char *name, double microseconds);
    /* One line of a kernel's `print`, which only the interpreter carries out. */
    void (*print)(void *data, const char *line);
    void *data;
} tilec_observer;

/* `bytes` is source text, or what tilec_emit wrote as JSON; `name` is the file that errors cite.
 * The observer, which may be NULL, is copied and serves the module's kernels too. */
tilec_status tilec_load(const char *name, const char *bytes, size_t length,
                        const tilec_observer *observer, tilec_module **module);
/* Its kernels stay usable. Like the other tilec_free functions, it accepts NULL. */
void tilec_free_module(tilec_module *module);
/* NULL past the last. */
const char *tilec_kernel_name(const tilec_module *module, int index);

typedef struct {
    const char *name, *value; /* ("mma-cap", "8"); a switch is "on" or "off" */
} tilec_option;

typedef struct {
    const char *name;
    const char *values; /* "default|precise": words as they are written, placeholders in capitals */
    const char *help;
    bool is_switch; /* a command line gives it without a value */
} tilec_option_info;

/* NULL past the last. */
const tilec_option_info *tilec_option_at(int index);

/* With a NULL name, the only kernel or the one named like the file. Of two options with one name
 * the later holds. Without a `target` option, the tensors' device decides at each launch. Code is
 * compiled when arguments first need it. */
tilec_status tilec_select(tilec_module *module, const char *name, const tilec_option *options,
                          int option_count, tilec_kernel **kernel);
void tilec_free_kernel(tilec_kernel *kernel);

typedef enum {
    TILEC_TENSOR_PARAMETER,
    TILEC_SCALAR_PARAMETER,
    TILEC_CONSTANT_PARAMETER
} tilec_parameter_kind;

/* The length of an axis, as it is declared: a literal, a name, or an operation on two others. */
typedef struct tilec_extent {
    const char *operation; /* + - * // % ** << >> cdiv min max; or NULL */
    const struct tilec_extent *left, *right;
    const char *name; /* of a dimension or an integer parameter; or NULL */
    int64_t value;    /* of a literal */
} tilec_extent;

typedef struct {
    const char *name;
    const char *declaration; /* "X: T[M, N]", "eps: f32 = 1e-05", "causal=True" */
    tilec_parameter_kind kind;
    const char *type_variable; /* NULL if `type` holds, as it does for a constant's default */
    DLDataType type;
    int rank;
    bool output; /* the kernel may write it */
    bool has_default;
    bool updated;  /* an output that the kernel loads before it stores there, as in W[n] -= G[n] */
    bool optional; /* a tensor that may be left out, and is then None */
    bool leading_axes; /* as in T[*B, N]: the first extent stands for any number of axes */
    bool loaded;       /* the kernel may load from it */
    bool atomic;       /* the kernel may change it with an atomic function */
    const tilec_extent *extents;                /* one for each of `rank` */
    const struct tilec_argument *default_value; /* a number, if it has a default; else NULL */
} tilec_parameter;

typedef struct {
    const char *name;
    const tilec_parameter *parameters;
    const char *const *dimensions, *const *type_variables;
    int parameter_count, dimension_count, type_variable_count;
} tilec_signature;

/* Lives as long as the kernel. */
const tilec_signature *tilec_describe(const tilec_kernel *kernel);

/* ---- Arguments ---- */

typedef enum {
    TILEC_ABSENT, /* as if it were not in the list */
    TILEC_TENSOR,
    TILEC_READ_ONLY_TENSOR, /* refused as an output */
    TILEC_INTEGER,
    TILEC_UNSIGNED,
    TILEC_REAL,
    TILEC_BOOL,
    TILEC_TYPE
} tilec_argument_kind;

/* It names a parameter, a dimension or a type variable. With a NULL name, it is for the parameter
 * whose place it has in the list. */
typedef struct tilec_argument {
    const char *name;
    tilec_argument_kind kind;
    union {
        const DLTensor *tensor; /* NULL strides mean row-major */
        int64_t integer;
        uint64_t unsigned_integer;
        double real;
        bool boolean;
        DLDataType type;
    } as;
} tilec_argument;

typedef struct {
    DLDataType type;
    int rank;
    int64_t extents[TILEC_MAX_RANK];
} tilec_shape;

/* Gives the type and shape that each parameter must have, so that the caller can make the tensors
 * it left out; `shapes` has room for one each. A type variable takes the type given by name, else
 * that of its first tensor, else f32, or f64 where another is f64. A tensor of another type is no
 * error here, and one whose type has 0 bits gives only its shape. No data is read. */
tilec_status tilec_resolve(const tilec_kernel *kernel, const tilec_argument *arguments, int count,
                           tilec_shape *shapes);

/* Says for each parameter whether a launch that succeeds writes all of it before reading any, so
 * that a new tensor need not be cleared. False where that cannot be proved. Tensors may be left
 * out, and those given must not overlap. */
tilec_status tilec_overwrites(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                              bool *overwritten);

/* ---- Running ---- */

#ifndef TILEC_EXECUTOR_DEFINED /* the header of a built object has it too */
#define TILEC_EXECUTOR_DEFINED
/* The caller's own threads and GPU stream. NULL, or a zeroed member, means tilec's. */
typedef struct {
    /* Calls task(data, w) once for each w below count <= workers, on any threads and in any
     * order, and returns when all have. Tasks never wait for each other. */
    void (*parallel_for)(void *pool, void (*task)(void *data, int64_t w), void *data,
                         int64_t count);
    void *pool;
    int64_t workers;
    void *stream; /* a CUstream */
} tilec_executor;
#endif

/* Every tensor that is not optional must be given. On a GPU the work is only queued, unless the
 * tensors are the host's and the `target` option names the GPU: then they are copied there, and the
 * outputs back. */
tilec_status tilec_launch(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                          const tilec_executor *executor);

/* Does the same and returns true, but only if that is known to take mere microseconds: a small
 * kernel on the CPU, which this thread has lately launched with the same shapes. A caller that
 * would release a lock for a launch need not do so for this. */
bool tilec_launch_if_brief(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                           const tilec_executor *executor, tilec_status *status);

/* Checked arguments with their compiled code. The kernel and the tensors' data must outlive it. */
typedef struct tilec_call tilec_call;

tilec_status tilec_prepare(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                           tilec_call **call);
/* Runs the generated code alone, `repeats` times, and waits for it. `microseconds`, if not NULL,
 * gets the time of them all, by the device's own clock on a GPU. Host tensors go to a GPU in
 * tilec_prepare; the outputs come back after each tilec_run, outside its time. */
tilec_status tilec_run(const tilec_call *call, const tilec_executor *executor, int64_t repeats,
                       double *microseconds);
void tilec_free_call(tilec_call *call);

/* ---- The memory of a kernel's `target`: the host's, unless that is a GPU ---- */

typedef enum { TILEC_TO_DEVICE, TILEC_TO_HOST } tilec_direction;

/* For the tensors that lie in it. */
DLDevice tilec_device(const tilec_kernel *kernel);
/* Aligned to 256 bytes, and not cleared. One may add offsets to the address on every target. */
tilec_status tilec_allocate(tilec_kernel *kernel, size_t bytes, void **memory);
void tilec_release(tilec_kernel *kernel, void *memory);
/* Waits for earlier work on tilec's stream, and for the copy. */
tilec_status tilec_copy(tilec_kernel *kernel, void *to, const void *from, size_t bytes,
                        tilec_direction direction);
/* Waits for the executor's stream on the GPU of the kernel's last launch, and reports a failure
 * of the work queued there. An assert that fails on a GPU is reported once, by the next wait, copy
 * or launch on that device; such a launch queues nothing. */
tilec_status tilec_wait(tilec_kernel *kernel, const tilec_executor *executor);

/* NULL past the last. */
const char *tilec_target_name(int index);
/* Describes the target in one line, or fails with the reason why this machine cannot run it. */
tilec_status tilec_probe(const char *target, char **description);

/* ---- Looking, and building ahead of time ----
 * These need no data. A tensor left out counts as row-major and apart from the others, and only
 * the dimensions that a tile's length depends on are required. An optional tensor that is left out
 * is None; the number True says that it will be given. */

/* The stages are ast, ir, prepared, scheduled, plan (which `explain` prints), loops, llvm, asm,
 * source and object; after:PASS is the tile IR as that pass leaves it. Of these, ast, ir, prepared
 * and plan have a JSON form. A NUL follows the bytes; `length` may be NULL. */
tilec_status tilec_emit(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                        const char *stage, bool json, char **bytes, size_t *length);
/* For a path that ends in .o, writes an object and its header; for any other, an executable. */
tilec_status tilec_build(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                         const char *path);
/* The same, but `function`, unless it is NULL, is the C name of an object's function. */
tilec_status tilec_build_named(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                               const char *path, const char *function);
/* The same, but an object takes the parameters that are true in `weights` from a .safetensors file,
 * which its caller opens once. `weights` is by parameter, or NULL. */
tilec_status tilec_build_model(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                               const char *path, const char *function, const bool *weights);

/* ---- Checking and tuning ----
 * These take tensors in the host's memory, whatever the target. A negative tolerance means the
 * default of each output's type. */

/* Runs the kernel once, on guarded copies, and fails unless its outputs agree with the oracle's,
 * its inputs and the guards are intact, and no programs race. Outputs that disagree are written
 * all the same. On success `report`, if not NULL, gets a line for each output. */
tilec_status tilec_verify(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                          double tolerance, char **report);
/* Launches the interpreter, computing in f64 and rounding at conversions and stores. */
tilec_status tilec_oracle(tilec_kernel *kernel, const tilec_argument *arguments, int count);
/* Fails, naming the worst element, unless integers are equal and every float lies within
 * tolerance * (its expected magnitude + the root mean square of `expected`). `distance`, if not
 * NULL, gets the least tolerance that would pass. */
tilec_status tilec_compare(const char *name, const DLTensor *actual, const DLTensor *expected,
                           double tolerance, double *distance);
/* Measures plans on copies of the arguments for about `seconds`, and stores the best in the
 * cache, where later launches with like arguments find it. */
tilec_status tilec_tune(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                        double seconds, bool json, char **report);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
