/* Building ahead of time. The kernel is planned for the likely facts and for any, and its
 * code gets a manifest that describes it. An executable is that linked with the run library; an
 * object carries the launcher itself, and comes with a header. */
#include "aot/header.h"
#include "aot/link.h"
#include "aot/manifest.h"
#include "base/files.h"
#include "base/text.h"
#include "compile/pipeline.h"
#include "compile/targets.h"
#include "runtime/status.h"
#include "target/gpu.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

typedef struct {
    Request request;
    const char *path, *name;
    const bool *weights; /* by parameter; NULL unless it is a model */
} Building;

/* Renaming over a device or a folder would replace it. */
static void check_destination(Context *context, const Kernel *kernel, const char *path) {
    struct stat there, source;
    if (stat(format_string(context, "%s.", folder_prefix(context, path)), &there) != 0)
        fail_on_file(context, path, "write it");
    if (stat(path, &there) != 0)
        return;
    if (!S_ISREG(there.st_mode))
        FAIL(context, FAULT_ARGUMENT, "cannot write %s: it is not a plain file", path);
    if (stat(kernel->module->name, &source) == 0 && source.st_dev == there.st_dev &&
        source.st_ino == there.st_ino)
        FAIL(context, FAULT_USAGE, "cannot write %s: it is the kernel's own file", path);
}

static const char *machine_name(Context *context, const Cpu *cpu) {
    return cpu->isa == ISA_X86_64 && strcmp(cpu->arch, cpu->name) != 0
               ? format_string(context, "%s (%s)", cpu->name, cpu->arch)
               : cpu->arch;
}

/* The user names only the object, so a header beside it may well be their own. */
static void check_header_is_ours(Context *context, const char *path) {
    char opening[sizeof HEADER_OPENING] = "";
    if (lstat(path, &(struct stat){0}) != 0)
        return;
    FILE *file = fopen(path, "re");
    if (file) {
        (void)!fread(opening, 1, sizeof opening - 1, file);
        (void)fclose(file);
    }
    if (strcmp(opening, HEADER_OPENING) != 0)
        fail(context, FAULT_ARGUMENT, NOWHERE, "move it away, or give the object another name",
             "cannot write %s: there is a file of that name, which tilec did not write", path);
}

/* A dimension that stands alone as an extent comes from that tensor's shape. One that only tensors
 * which are None have is not needed. */
static void mark_dimensions(const Extent *extent, bool *marks, bool mark) {
    if (extent->kind == EXTENT_DIMENSION)
        marks[extent->value] = mark;
    if (extent->left) {
        mark_dimensions(extent->left, marks, mark);
        mark_dimensions(extent->right, marks, mark);
    }
}

static const bool *passed_dimensions(Context *context, const Manifest *manifest) {
    const Signature *signature = &manifest->signature;
    bool *passed = NEW_ARRAY(context, bool, signature->dimension_count);
    for (int alone = 0; alone < 2; alone++)
        for (int i = 0; i < signature->parameter_count; i++)
            for (int axis = 0; is_passed(manifest, i) && axis < signature->parameters[i].rank;
                 axis++)
                if ((signature->parameters[i].extents[axis]->kind == EXTENT_DIMENSION) == alone)
                    mark_dimensions(signature->parameters[i].extents[axis], passed, !alone);
    for (int i = 0; i < signature->dimension_count; i++)
        passed[i] &= manifest->instance.pinned[i] == UNKNOWN_SIZE;
    return passed;
}

static Manifest describe_build(Compilation *compilation, const Unit *unit, DLDeviceType device) {
    Context *context = compilation->context;
    const Function *function = compilation->checked;
    const Cpu *cpu = &compilation->target.cpu;
    BuiltType *types = NEW_ARRAY(context, BuiltType, function->signature->parameter_count);
    for (int i = 0; i < function->signature->parameter_count; i++)
        types[i] = (BuiltType){compilation->arguments->slices[i].type,
                               compilation->arguments->slices[i].element_bytes};
    Bytes image = gpu_image(compilation, unit);
    Manifest manifest = {.version = MANIFEST_VERSION,
                         .signature = *function->signature,
                         .instance = function->instance,
                         .types = types,
                         .likely = compilation->facts,
                         .only_likely = compilation->kernel->options.given_layout,
                         .hazards = kernel_hazards(compilation),
                         .machine = machine_name(context, cpu),
                         .cpu_name = cpu->name,
                         .cpu_features = unit->uses_amx ? cpu->features
                                                        : cpu_without_amx(context, *cpu).features,
                         .device = device,
                         .programs_can_stop = programs_can_stop(compilation->prepared),
                         .image = image.data,
                         .image_length = image.length};
    manifest.passed = passed_dimensions(context, &manifest);
    return manifest;
}

static Bytes compile_object(Compilation *compilation, const Unit *unit, const Manifest *manifest,
                            Built *built) {
    built->data_name = BUILT_MANIFEST_NAME;
    built->data = write_manifest(compilation->context, manifest);
    compilation->built = built;
    return run_llvm(compilation, unit, LLVM_OBJECT);
}

/* As the header declares them. */
static void list_parameters(Context *context, const Manifest *manifest, Built *built) {
    Kind pointer = pointer_kind(TYPE_U8, SPACE_GLOBAL);
    if (manifest->weights)
        PUSH(context, built->parameters, pointer);
    for (int i = 0; i < manifest->signature.parameter_count; i++)
        if (is_passed(manifest, i) && !is_weight(manifest, i))
            PUSH(context, built->parameters,
                 manifest->signature.parameters[i].kind == PARAMETER_TENSOR
                     ? pointer
                     : scalar_kind(passed_type(manifest->types[i].type)));
    for (int i = 0; i < manifest->signature.dimension_count; i++)
        if (manifest->passed[i])
            PUSH(context, built->parameters, scalar_kind(TYPE_I64));
    PUSH(context, built->parameters, pointer);
}

static const char *const *weight_types(const Compilation *compilation, const bool *weights) {
    Context *context = compilation->context;
    const Arguments *arguments = compilation->arguments;
    if (compilation->target.gpu)
        fail(context, FAULT_USAGE, NOWHERE, "build an executable, or pass the weights as tensors",
             "an object maps its weights into the host's memory, so it cannot be for a GPU");
    const char **types = NEW_ARRAY(context, const char *, arguments->signature->parameter_count);
    for (int i = 0; i < arguments->signature->parameter_count; i++) {
        const Parameter *parameter = &arguments->signature->parameters[i];
        if (weights[i] && (parameter->kind != PARAMETER_TENSOR || parameter->output ||
                           parameter->leading_axes || is_none(arguments, i)))
            FAIL(context, FAULT_USAGE,
                 "%s cannot be a weight, which is an input tensor with a fixed number of axes",
                 parameter->name);
        types[i] = weights[i] ? element_table[arguments->slices[i].type].safetensors : "";
    }
    return types;
}

static void build_object(Compilation *compilation, DLDeviceType device, const Building *building) {
    Context *context = compilation->context;
    const char *path = building->path, *chosen_name = building->name;
    const char *header_path = format_string(context, "%.*sh", (int)strlen(path) - 1, path);
    check_destination(context, compilation->kernel, header_path);
    check_header_is_ours(context, header_path);
    const Gpu *gpu = compilation->target.gpu;
    if (gpu && gpu->device != DEVICE_CUDA)
        fail(context, FAULT_USAGE, NOWHERE, "build an executable, or emit the source",
             "there are no objects for this target");
    Built built = {.function =
                       typed_function_name(context, compilation->checked->signature, chosen_name),
                   .launcher = gpu ? "tilec_launch_on_cuda" : "tilec_launch_on_host"};
    const char *const *weights =
        building->weights ? weight_types(compilation, building->weights) : NULL;
    if (weights) {
        built.launcher = "tilec_launch_model";
        built.open = model_function_name(context, built.function, "open");
        built.close = model_function_name(context, built.function, "close");
    }
    const Unit *unit = lowered_unit(compilation);
    Manifest manifest = describe_build(compilation, unit, device);
    manifest.weights = weights;
    if (gpu)
        manifest.machine = gpu->arch;
    list_parameters(context, &manifest, &built);
    Bytes object = compile_object(compilation, unit, &manifest, &built);
    begin_stage(&compilation->watch, "write", NULL);
    const char *header = write_header(context, &manifest, built.function);
    const OutputFile files[] = {bytes_file(context, header_path, header, strlen(header)),
                                bytes_file(context, path, object.data, object.length)};
    write_files(context, files, COUNT_OF(files));
}

static void build_executable(Compilation *compilation, DLDeviceType device, const char *path) {
    Context *context = compilation->context;
    const Cpu *cpu = &compilation->target.cpu;
    if (cpu->isa != HOST_ISA)
        fail(context, FAULT_TARGET, NOWHERE,
             "build an object (NAME.o), and link it with that machine's C compiler",
             "cannot link an executable for %s: the run library is this machine's", cpu->arch);
    const Unit *unit = lowered_unit(compilation);
    Manifest manifest = describe_build(compilation, unit, device);
    manifest.file = compilation->kernel->base.source->name;
    Bytes object = compile_object(compilation, unit, &manifest, &(Built){0});
    begin_stage(&compilation->watch, "link", NULL);
    link_executable(context, object, path);
}

static void build_file(Context *context, void *data) {
    const Building *building = data;
    const char *path = building->path;
    Arguments *arguments = NEW(context, Arguments);
    bind_request(context, &building->request, BIND_TO_COMPILE, arguments);
    const Kernel *kernel = as_kernel(building->request.kernel);
    TargetOption target = kernel->options.target;
    if (!path || !*path)
        FAIL(context, FAULT_USAGE, "build needs the path of a file to write");
    if (target == TARGET_INTERP || target == TARGET_METAL)
        FAIL(context, FAULT_USAGE, "there is nothing to build for the target %s",
             tilec_target_name((int)target));
    check_destination(context, kernel, path);
    require_merged_axes(context, arguments);

    DLDevice device = choose_device(context, &kernel->base, arguments);
    Compilation compilation = start_compilation(context, kernel, arguments);
    compilation.ahead_of_time = true;
    choose_target(&compilation, device, false);
    const char *dot = strrchr(path, '.');
    if (dot && !strcmp(dot, ".o"))
        build_object(&compilation, device.device_type, building);
    else if (building->name)
        fail(context, FAULT_USAGE, NOWHERE, "an object's path ends in .o",
             "an executable has no function to name");
    else
        build_executable(&compilation, device.device_type, path);
    end_stage(&compilation.watch);
}

static void build(Context *context, void *data) {
    run_compiler(context, build_file, data);
}

tilec_status tilec_build_model(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                               const char *path, const char *function, const bool *weights) {
    return guarded(build, &(Building){{kernel, arguments, count}, path, function, weights});
}

tilec_status tilec_build_named(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                               const char *path, const char *function) {
    return tilec_build_model(kernel, arguments, count, path, function, NULL);
}

tilec_status tilec_build(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                         const char *path) {
    return tilec_build_named(kernel, arguments, count, path, NULL);
}
