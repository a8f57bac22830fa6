#include "runtime/nvrtc.h"

#include "base/files.h"
#include "base/list.h"
#include "base/threads.h"
#include "base/vendor.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NEWEST_MAJOR = 13, OLDEST_MAJOR = 12 };
enum { NVRTC_OUT_OF_MEMORY = 1, NVRTC_INVALID_OPTION = 5, NVRTC_COMPILATION = 6 };

static const struct {
    const char *option;
    int since; /* the first version that takes it */
} usual_options[] = {
    {"--fmad=false", 0},
    {"--disable-warnings", 0},
    {"--minimal", 12040},         /* leaves out declarations that the source never uses */
    {"--split-compile=4", 12040}, /* compiles several kernels at once */
    /* The assembler's own threads would print its notices to the terminal, and not to the log. */
    {"--ptxas-options=--split-compile=1", 12080},
    {"--no-cache", 12090}, /* its cache would repeat tilec's, and starts the driver */
};

/* clang-format off */
#define NVRTC_FUNCTIONS(F)                                                                         \
    F(version,    nvrtcVersion,           int, (int *, int *))                                     \
    F(error_text, nvrtcGetErrorString,    const char *, (int))                                     \
    F(create,     nvrtcCreateProgram,     int, (void **, const char *, const char *, int,          \
                                                const char *const *, const char *const *))         \
    F(destroy,    nvrtcDestroyProgram,    int, (void **))                                          \
    F(compile,    nvrtcCompileProgram,    int, (void *, int, const char *const *))                 \
    F(log_size,   nvrtcGetProgramLogSize, int, (void *, size_t *))                                 \
    F(log,        nvrtcGetProgramLog,     int, (void *, char *))                                   \
    F(cubin_size, nvrtcGetCUBINSize,      int, (void *, size_t *))                                 \
    F(cubin,      nvrtcGetCUBIN,          int, (void *, char *))                                   \
    F(ptx_size,   nvrtcGetPTXSize,        int, (void *, size_t *))                                 \
    F(ptx,        nvrtcGetPTX,            int, (void *, char *))
/* clang-format on */

typedef struct {
    NVRTC_FUNCTIONS(VENDOR_MEMBER)
} Nvrtc;

typedef LIST(const char *) Folders;

/* In order, each with a slash at its end; the empty one stands for the loader's own search. */
static Folders places_of_nvrtc(Context *context) {
    Folders folders = {0};
    PUSH(context, folders, "");
    const char *home = getenv("CUDA_HOME"), *more = getenv("TILEC_NVRTC_PATH");
    if (home)
        PUSH(context, folders, format_string(context, "%s/lib64/", home));
    /* In a wheel, this file is SITE/tilec/lib/libtilec.so. */
    Dl_info own;
    if (dladdr(usual_options, &own) && strstr(own.dli_fname, "/tilec/")) {
        const char *folder = folder_prefix(context, own.dli_fname);
        PUSH(context, folders, format_string(context, "%s../../nvidia/cu13/lib/", folder));
        PUSH(context, folders, format_string(context, "%s../../nvidia/cuda_nvrtc/lib/", folder));
    }
    for (const char *at = more ? more : ""; *at; at += *at == ':') {
        int length = (int)strcspn(at, ":");
        if (length)
            PUSH(context, folders, format_string(context, "%.*s/", length, at));
        at += length;
    }
    if (!home)
        PUSH(context, folders, "/usr/local/cuda/lib64/");
    return folders;
}

/* Returns the version, or 0. */
static int load_nvrtc(Context *context, const char *folder, int major, Nvrtc *nvrtc) {
    static const char *const symbols[] = {NVRTC_FUNCTIONS(VENDOR_SYMBOL)};
    const char *file = format_string(context, "%slibnvrtc.so.%d", folder, major);
    int minor;
    if (load_vendor_library(file, symbols, COUNT_OF(symbols), nvrtc) ||
        nvrtc->version(&major, &minor) != 0)
        return 0;
    /* NVRTC opens this by name, and some releases do not look in their own folder. */
    file = format_string(context, "%slibnvrtc-builtins.so.%d.%d", folder, major, minor);
    if (*folder)
        (void)load_vendor_library(file, NULL, 0, NULL);
    return 1000 * major + 10 * minor;
}

/* Returns the version, or 0. */
static int find_nvrtc(Context *context, int driver_version, Nvrtc *nvrtc) {
    Folders folders = places_of_nvrtc(context);
    int version = 0;
    for (int major = NEWEST_MAJOR; major >= OLDEST_MAJOR; major--) {
        if (driver_version && major > driver_version / 1000)
            continue;
        for (int i = 0; !version && i < folders.count; i++)
            version = load_nvrtc(context, folders.items[i], major, nvrtc);
    }
    return version;
}

int nvrtc_version(Context *context, int driver_version) {
    Nvrtc nvrtc;
    return find_nvrtc(context, driver_version, &nvrtc);
}

/* From malloc, since an interrupted compilation leaves it to the thread that is inside NVRTC. */
typedef struct {
    Nvrtc nvrtc;
    int version, status;
    void *program;
    char arch[32];
} Job;

static void check(Context *context, const Job *job, int status) {
    if (status == 0)
        return;
    size_t length = 0;
    if (job->program && job->nvrtc.log_size(job->program, &length) != 0)
        length = 0;
    char *log = allocate(context, length + 1, 1);
    if (length)
        job->nvrtc.log(job->program, log);
    Fault fault = status == NVRTC_OUT_OF_MEMORY ? FAULT_MEMORY
                  : status == NVRTC_COMPILATION ? FAULT_INTERNAL
                                                : FAULT_TARGET;
    fail(context, fault, NOWHERE,
         status == NVRTC_INVALID_OPTION ? "this architecture may need a newer NVRTC" : NULL,
         "NVRTC %d.%d failed for %s: %s\n%.1500s", job->version / 1000, job->version % 1000 / 10,
         job->arch, job->nvrtc.error_text(status), log);
}

static void compile(void *data) {
    Job *job = data;
    char architecture[64];
    (void)snprintf(architecture, sizeof architecture, "--gpu-architecture=%s", job->arch);
    const char *options[1 + COUNT_OF(usual_options)] = {architecture};
    int option_count = 1;
    for (int i = 0; i < COUNT_OF(usual_options); i++)
        if (job->version >= usual_options[i].since)
            options[option_count++] = usual_options[i].option;
    job->status = job->nvrtc.compile(job->program, option_count, options);
}

static void dispose(void *data) {
    Job *job = data;
    if (job->program)
        job->nvrtc.destroy(&job->program);
    free(job);
}

static void release_job(void *held) {
    if (*(Job **)held)
        dispose(*(Job **)held);
    *(Job **)held = NULL;
}

const char *nvrtc_compile(Context *context, int driver_version, const char *source,
                          const char *arch, NvrtcOutput output, size_t *length) {
    Nvrtc nvrtc;
    int version = find_nvrtc(context, driver_version, &nvrtc);
    if (!version)
        fail(context, FAULT_TARGET, NOWHERE,
             "install tilec's wheel with its extra `[cuda]`, or name a CUDA toolkit in CUDA_HOME; "
             "`emit --stage source` works without it",
             "compiling for CUDA needs NVRTC, and libnvrtc.so.%d%s was not found", OLDEST_MAJOR,
             driver_version && driver_version / 1000 < NEWEST_MAJOR ? "" : " or .13");
    Job **held = (Job **)add_cleanup(context, sizeof *held, release_job);
    Job *job = require_memory(context, malloc(sizeof *job));
    *job = (Job){.nvrtc = nvrtc, .version = version};
    (void)snprintf(job->arch, sizeof job->arch, "%s", arch);
    job->status = nvrtc.create(&job->program, source, "kernels.cu", 0, NULL, NULL);
    if (!job->status)
        call_library(context, (LibraryCall){compile, dispose, job, NULL});
    *held = job; /* no sooner: an interrupted call disposes of it */
    bool ptx = output == NVRTC_PTX;
    check(context, job, job->status);
    check(context, job, (ptx ? nvrtc.ptx_size : nvrtc.cubin_size)(job->program, length));
    char *bytes = allocate(context, *length + 1, 1);
    check(context, job, (ptx ? nvrtc.ptx : nvrtc.cubin)(job->program, bytes));
    *length -= ptx;
    release_job((void *)held);
    return bytes;
}
