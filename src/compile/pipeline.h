/* One variant on its way through the stages:
 *
 *     source -> checked IR -> prepared IR -> schedule -> plan -> loop IR -> object and GPU image
 *
 * Asking for a stage runs those before it that have not run. */
#ifndef TILEC_COMPILE_PIPELINE_H
#define TILEC_COMPILE_PIPELINE_H

#include "compile/kernel.h"
#include "compile/stopwatch.h"
#include "emit/llvm.h"
#include "plan/kernel/kernel.h"

#define ENTRY_NAME "tilec_entry"

typedef struct {
    int64_t least, most;
} SizeRange;
#define ALL_SIZES ((SizeRange){INT64_MIN, INT64_MAX})

typedef struct {
    Context *context;
    const Kernel *kernel;
    const Arguments *arguments;
    Stopwatch watch;
    PassObserver observer; /* told the result of each pass */
    const Function *checked, *prepared;
    Strings gradient_notes;
    /* From choose_target. */
    const int64_t *pinned; /* by dimension: as in the instance, and short rows (short_rows.h) */
    Target target;
    GpuDevice *device; /* NULL if the code is not for a GPU at hand */
    Facts facts;
    Options options; /* the kernel's, then those of its tuning */
    const char *tuning_note;
    SizeRange
        *tuned_alike;   /* by dimension: sizes that get the same tuning, or none; NULL for all */
    Sizes sizes;        /* the arguments', with a guess for each that is unknown */
    bool ahead_of_time; /* the code must serve every launch, not only those like this one */
    Choice *schedule;
    const Hazard *hazards;
    const Built *built; /* what `build` adds to the object */
} Compilation;

typedef struct {
    Bytes object, image;
} Compiled;

Compilation start_compilation(Context *context, const Kernel *kernel, const Arguments *arguments);
const Function *checked_function(Compilation *compilation);
const Function *prepared_function(Compilation *compilation);
/* The checked function as it takes the arguments' words. */
const Function *function_to_interpret(Compilation *compilation);
/* As bind/overlap.h has them; NULL where no launch of this code can need a copy. */
const Hazard *kernel_hazards(Compilation *compilation);
/* Whether a GPU's programs look at Services.device_stop. */
bool programs_can_stop(const Function *function);

/* Settles the target, the facts and the tuning, which the stages below need. With `to_run`, the
 * target must be one that this machine can run. */
void choose_target(Compilation *compilation, DLDevice device, bool to_run);
Choice *scheduled_kernel(Compilation *compilation);
/* The plan of the version for the facts. */
const Plan *planned_kernel(Compilation *compilation);
/* A unit whose entry is ENTRY_NAME. */
Unit *lowered_unit(Compilation *compilation);
Bytes run_llvm(Compilation *compilation, const Unit *unit, LlvmOutput output);
/* Empty unless the target is a GPU. */
Bytes gpu_image(Compilation *compilation, const Unit *unit);
/* From the cache, if it is there; else it is left there. */
Compiled compiled_code(Compilation *compilation);
/* What the cache holds for sizes that pick no rewrite, which takes no prep to find. Its entry says
 * whether it serves a launch. */
bool cached_plain_code(Compilation *compilation, Compiled *code);

#endif
