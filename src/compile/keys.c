#include "compile/keys.h"

#include "base/integer.h"
#include "base/text.h"
#include "bind/gather.h"
#include "compile/gpu.h"

#include <inttypes.h>
#include <link.h>
#include <string.h>

/* With its length, so that no two lists of parts run together into the same bytes. */
static void add_bytes(Text *parts, const void *bytes, size_t length) {
    text_print(parts, "%zu:", length);
    text_append(parts, bytes, length);
}

static void add_string(Text *parts, const char *string) {
    add_bytes(parts, string ? string : "", string ? strlen(string) : 0);
}

static void add_target(Text *parts, const Target *target, GpuDevice *device) {
    const Cpu *cpu = &target->cpu;
    add_string(parts, cpu->triple);
    add_string(parts, cpu->name);
    add_string(parts, cpu->features);
    text_print(parts, "%d,%" PRId64 ",%" PRId64 ",", (int)target->device, cpu->level1_bytes,
               cpu->level2_bytes);
    add_string(parts, target->gpu ? gpu_identity(parts->context, target, device) : NULL);
}

static bool holds_address(const struct dl_phdr_info *module, uintptr_t address) {
    for (int i = 0; i < module->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &module->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD &&
            address - (module->dlpi_addr + segment->p_vaddr) < segment->p_memsz)
            return true;
    }
    return false;
}

static int find_own_build_id(struct dl_phdr_info *module, size_t size, void *found) {
    (void)size;
    if (!holds_address(module, (uintptr_t)find_own_build_id))
        return 0;
    for (int i = 0; i < module->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &module->dlpi_phdr[i];
        const char *notes = (const char *)(module->dlpi_addr + segment->p_vaddr);
        int64_t alignment = larger((int64_t)segment->p_align, 4);
        for (int64_t at = 0; segment->p_type == PT_NOTE && at < (int64_t)segment->p_memsz;) {
            const ElfW(Nhdr) *note = (const void *)(notes + at);
            int64_t contents = round_up(at + (int64_t)sizeof *note + note->n_namesz, alignment);
            if (note->n_type == NT_GNU_BUILD_ID && !strcmp((const char *)(note + 1), "GNU"))
                *(Bytes *)found = (Bytes){notes + contents, note->n_descsz};
            at = round_up(contents + note->n_descsz, alignment);
        }
    }
    return 1;
}

/* Empty if there is none. */
static Bytes own_build_id(void) {
    Bytes id = {"", 0};
    dl_iterate_phdr(find_own_build_id, &id);
    return id;
}

Key tuning_key(const Compilation *compilation) {
    const tilec_kernel *kernel = &compilation->kernel->base;
    Text parts = {.context = compilation->context};
    Bytes build_id = own_build_id();
    add_bytes(&parts, build_id.data, build_id.length);
    add_string(&parts, llvm_version());
    add_string(&parts, kernel->source ? kernel->source->text : NULL);
    add_string(&parts, kernel->signature->name);
    Digest digest;
    digest_arguments(parts.context, compilation->arguments, compilation->target.gpu, &digest);
    add_bytes(&parts, digest.bytes, digest.length);
    for (int i = 0; i < kernel->signature->dimension_count; i++)
        text_print(&parts, "%" PRId64 ",", compilation->pinned[i]);
    add_string(&parts, options_identity(parts.context, &compilation->kernel->options));
    add_target(&parts, &compilation->target, compilation->device);
    return key_of(parts.data, parts.length);
}

/* A rewrite may be made for the very sizes that its guard names. */
static const char *guard_text(Context *context, const Choice *choice) {
    const Formula *guard = choice->alternatives.items[REWRITTEN].guard;
    return guard ? formula_text(context, guard) : "cheaper";
}

bool code_key(const Compilation *compilation, Key *key) {
    if (!own_build_id().length)
        return false;
    Text parts = {.context = compilation->context};

    add_bytes(&parts, tuning_key(compilation).bytes, sizeof(Key));
    add_bytes(&parts, compilation->kernel->module->contents.bytes, sizeof(Key));
    add_string(&parts, options_identity(parts.context, &compilation->options));
    /* A hit skips the check, so only code that has passed it may be found. */
    add_string(&parts, compilation->options.strict ? "strict" : NULL);
    const Choice *schedule = compilation->schedule;
    const Version *version = schedule ? schedule->alternatives.items[0].version : NULL;
    for (int i = 0; version && i < version->choices.count; i++)
        if (version->choices.items[i]->kept == REWRITTEN &&
            depends_on_sizes(version->choices.items[i]))
            text_print(&parts, "%d if %s,", i,
                       guard_text(compilation->context, version->choices.items[i]));
    for (int i = 0; version && i < version->hints.count; i++)
        text_print(&parts, "<%g", version->hints.items[i].most);
    const Plan *plan = schedule ? schedule->alternatives.items[0].plan : NULL;
    for (int i = 0; plan && i < plan->loops.count; i++) {
        const Choice *choice = plan->loops.items[i]->choice;
        if (choice && choice->kept > 0)
            text_print(&parts, "%d:%d,", i, choice->kept);
        /* An object's last plan may be there for the sizes that it was given. */
        if (choice && choice->kept == EVERY_ALTERNATIVE)
            add_string(&parts,
                       choice->alternatives.items[choice->alternatives.count - 1].description);
    }
    *key = key_of(parts.data, parts.length);
    return true;
}
