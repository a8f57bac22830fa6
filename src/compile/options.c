#include "compile/options.h"

#include "base/text.h"
#include "grad/grad.h"
#include "ir/ir.h"
#include "runtime/pool.h"
#include "target/target.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_WARPS = 32, MAX_STAGES = 16, MAX_PARTS = 4096 };

Options default_options(void) {
    return (Options){
        .target = TARGET_OF_TENSORS,
        .threads = OPTION_AUTO,
        .numeric_core = true,
        .plan = {.mma_cap = OPTION_AUTO,
                 .mma_group = OPTION_AUTO,
                 .register_tile = 64,
                 .unroll_budget = 4096,
                 .workspace_limit = 1 << 30,
                 .warps = OPTION_AUTO,
                 .stages = OPTION_AUTO,
                 .cluster = OPTION_AUTO,
                 .split = OPTION_AUTO},
    };
}

typedef struct {
    Context *context;
    const struct Option *option;
    const char *value;
} Setting;

typedef struct Option {
    tilec_option_info info;
    void (*read)(const Setting *setting, Options *options);
    size_t field;               /* of Options, for a flag or a count */
    int64_t named, least, most; /* `named` is what the first choice, such as `auto`, stands for */
} Option;

static _Noreturn void refuse(const Setting *setting, const char *more) {
    Context *context = setting->context;
    fail(context, FAULT_USAGE, NOWHERE,
         format_string(context, "it takes %s%s", setting->option->info.values, more),
         "the option %s cannot be '%s'", setting->option->info.name, setting->value);
}

/* The value's place among the option's words, or -1. */
static int find_choice(const Setting *setting) {
    const char *choice = setting->option->info.values;
    for (int index = 0; *choice >= 'a' && *choice <= 'z'; index++) {
        size_t length = strcspn(choice, "|");
        if (strlen(setting->value) == length && !strncmp(choice, setting->value, length))
            return index;
        choice += length + (choice[length] == '|');
    }
    return -1;
}

static int read_choice(const Setting *setting) {
    int index = find_choice(setting);
    if (index < 0)
        refuse(setting, "");
    return index;
}

/* -1 unless the text starts with a number that fits. */
static int64_t read_digits(const char *text, const char **rest) {
    char *end;
    errno = 0;
    int64_t number = strtoll(text, &end, 10);
    *rest = end;
    return *text < '0' || *text > '9' || errno ? -1 : number;
}

static int64_t read_count_in(const Setting *setting, const char *text, int64_t least,
                             int64_t most) {
    const char *rest;
    int64_t number = read_digits(text, &rest);
    if (*rest || number < least || number > most)
        refuse(setting, format_string(setting->context, ", with N from %" PRId64 " to %" PRId64,
                                      least, most));
    return number;
}

static void read_count(const Setting *setting, Options *options) {
    const Option *option = setting->option;
    *(int64_t *)((char *)options + option->field) =
        find_choice(setting) == 0
            ? option->named
            : read_count_in(setting, setting->value, option->least, option->most);
}

static int64_t read_bytes(const Setting *setting) {
    static const char *const units[] = {"", "KiB", "MiB", "GiB"};
    const char *unit;
    int64_t number = read_digits(setting->value, &unit);
    unit += *unit == ' ';
    for (int i = 0; i < COUNT_OF(units); i++)
        if (!strcmp(unit, units[i]) && number >= 0 && number <= INT64_MAX >> (10 * i))
            return number << (10 * i);
    refuse(setting, ", a number that may end in KiB, MiB or GiB");
}

/* The next item of a list with commas, without spaces; NULL at its end. */
static char *next_item(const Setting *setting, const char **list) {
    if (!**list)
        return NULL;
    char *item = allocate(setting->context, strcspn(*list, ",") + 1, 1), *end = item;
    for (; **list && **list != ','; ++*list)
        if (**list != ' ')
            *end++ = **list;
    *list += **list == ',';
    if (!*item)
        refuse(setting, "");
    return item;
}

static void read_pins(const Setting *setting, Options *options) {
    memset(&options->pins, 0, sizeof options->pins);
    const char *list = setting->value;
    for (const char *name; (name = next_item(setting, &list));) {
        if (strchr(name, '='))
            refuse(setting, " (names alone: the arguments give the sizes)");
        PUSH(setting->context, options->pins, name);
    }
}

enum { MAX_DERIVATIVES = 4, MAX_SAVED = 4 };

/* A slash starts a further derivative. */
static void read_grads(const Setting *setting, Options *options) {
    memset(&options->grads, 0, sizeof options->grads);
    for (const char *rest = setting->value; find_choice(setting) != 0; rest++) {
        size_t length = strcspn(rest, "/");
        const char *list = copy_string(setting->context, rest, length);
        if (!length || options->grads.count == MAX_DERIVATIVES)
            refuse(setting, ", or up to four of those with / between them");
        GradNames names = {0};
        bool all = !strcmp(list, "on");
        for (const char *name; !all && (name = next_item(setting, &list));)
            PUSH(setting->context, names, name);
        PUSH(setting->context, options->grads, names);
        if (!*(rest += length))
            return;
    }
}

static void read_tiles(const Setting *setting, Options *options) {
    LIST(TileSize) tiles = {0};
    const char *list = setting->value;
    for (char *name; (name = next_item(setting, &list));) {
        char *equals = strchr(name, '=');
        if (!equals || equals == name)
            refuse(setting, "");
        *equals = '\0';
        for (int i = 0; i < tiles.count; i++)
            if (!strcmp(tiles.items[i].name, name))
                refuse(setting, ", with each variable once");
        TileSize tile = {name, read_count_in(setting, equals + 1, 1, MAX_TILE_ELEMENTS)};
        PUSH(setting->context, tiles, tile);
    }
    options->plan.tiles = tiles.items;
    options->plan.tile_count = tiles.count;
}

#define CPU_NAMES "a CPU is znver4, sapphirerapids, neoverse-n1 or neoverse-v2"

static void read_arch(const Setting *setting, Options *options) {
    Cpu cpu = {0};
    int choice = find_choice(setting);
    if (choice < 0 && strncmp(setting->value, "sm_", 3) != 0 && !cpu_named(setting->value, &cpu))
        refuse(setting, "; " CPU_NAMES);
    options->arch = choice == 0 ? NULL : format_string(setting->context, "%s", setting->value);
}

static void read_workspace_limit(const Setting *setting, Options *options) {
    options->plan.workspace_limit = read_bytes(setting);
}

static void read_target(const Setting *setting, Options *options) {
    options->target = (TargetOption)read_choice(setting);
}

static void read_math(const Setting *setting, Options *options) {
    options->plan.precise = read_choice(setting) == 1;
    options->math_given = true;
}

static void read_save(const Setting *setting, Options *options) {
    int choice = find_choice(setting);
    options->saved = choice < 0 ? read_count_in(setting, setting->value, 1, MAX_SAVED)
                                : (int[]){0, SAVE_OUTPUT, SAVE_ROWS}[choice];
}

static void read_full_tile(const Setting *setting, Options *options) {
    options->plan.full_tile = (FullTile)read_choice(setting);
}

static void read_flag(const Setting *setting, Options *options) {
    const Option *option = setting->option;
    *(bool *)((char *)options + option->field) = read_choice(setting) != option->named;
}

#define COUNT(member, ...) read_count, offsetof(Options, member), __VA_ARGS__
#define FLAG(member, first) read_flag, offsetof(Options, member), .named = (first)

/* The default, where it has a name, comes first. */
static const Option table[] = {
    {{"target", "cpu|interp|cuda|opencl|metal", "where the kernel runs", false},
     .read = read_target},
    {{"arch", "native|x86-64-v2|x86-64-v3|x86-64-v4|aarch64|sm_80|sm_90a|SM_N|CPU",
      "the processor to generate code for; " CPU_NAMES, false},
     .read = read_arch},
    {{"math", "default|precise", "precise gives the same bits on every target", false},
     .read = read_math},
    {{"threads", "auto|N", "CPU workers; auto is the cores this process may use", false},
     COUNT(threads, OPTION_AUTO, 1, MAX_THREADS)},
    {{"numeric-core", "on|off", "move sums of products onto the tuned path", false},
     FLAG(numeric_core, true)},
    {{"strict", "off|on", "fail if a contraction is left off the numeric core", true},
     FLAG(strict, false)},
    {{"grad", "off|on|INPUT,...", "the backward kernel, for all float inputs or those named", true},
     .read = read_grads},
    {{"save", "off|output|rows|N",
      "the backward kernel reads the output, its rows' sums too, or N values", false},
     .read = read_save},
    {{"pin", "DIMENSION,...", "dimensions to fix at compile time", false}, .read = read_pins},
    {{"layout", "any|given", "given builds for the likely strides alone, and refuses others",
      false},
     FLAG(given_layout, false)},
    {{"tile", "VARIABLE=N,...", "sizes for tiles(x) loops, by loop variable", false},
     .read = read_tiles},
    {{"mma-cap", "auto|N", "roll a contraction of more than N terms into a loop; 0 is no cap",
      false},
     COUNT(plan.mma_cap, OPTION_AUTO, 0, INT32_MAX)},
    {{"mma-group", "auto|N", "accumulators that share one contraction loop", false},
     COUNT(plan.mma_group, OPTION_AUTO, 1, INT32_MAX)},
    {{"full-tile", "auto|on|off", "a second body for full tiles", false}, .read = read_full_tile},
    {{"register-tile", "N", "the most elements of a tile kept as plain values (64)", false},
     COUNT(plan.register_tile, 0, 0, MAX_TILE_ELEMENTS)},
    {{"unroll-budget", "none|N", "the most operations a region may unroll to (4096)", false},
     COUNT(plan.unroll_budget, INT64_MAX, 0, INT32_MAX)},
    {{"workspace-limit", "BYTES", "snapshots for each worker; may end in KiB, MiB or GiB (1GiB)",
      false},
     .read = read_workspace_limit},
    {{"warps", "auto|N", "GPU: the size of a group", false},
     COUNT(plan.warps, OPTION_AUTO, 1, MAX_WARPS)},
    {{"stages", "auto|N", "GPU: the depth of a group's copy pipeline", false},
     COUNT(plan.stages, OPTION_AUTO, 1, MAX_STAGES)},
    {{"cluster", "auto|N", "GPU: the groups that share a product's loads; 1 keeps them apart",
      false},
     COUNT(plan.cluster, OPTION_AUTO, 1, MOST_CLUSTER_GROUPS)},
    {{"split", "auto|N", "run a program's long loops in N parts; 1 keeps them whole", false},
     COUNT(plan.split, OPTION_AUTO, 1, MAX_PARTS)},
    {{"element-grid", "auto|reference", "GPU: reference gives one program to a thread", false},
     FLAG(plan.reference_grid, false)},
};

const tilec_option_info *tilec_option_at(int index) {
    return index >= 0 && index < COUNT_OF(table) ? &table[index].info : NULL;
}

void set_option(Context *context, Options *options, tilec_option option) {
    if (!option.name || !option.value)
        fail(context, FAULT_USAGE, NOWHERE, NULL, "an option needs a name and a value");
    for (int i = 0; i < COUNT_OF(table); i++) {
        if (!strcmp(option.name, table[i].info.name)) {
            table[i].read(&(Setting){context, &table[i], option.value}, options);
            return;
        }
    }
    Text hint = {.context = context};
    for (int i = 0; i < COUNT_OF(table); i++)
        text_print(&hint, "%s%s", i ? ", " : "the options are ", table[i].info.name);
    fail(context, FAULT_USAGE, NOWHERE, text_string(&hint), "there is no option %s", option.name);
}

const char *options_identity(Context *context, const Options *options) {
    const PlanOptions *plan = &options->plan;
    const int64_t numbers[] = {
        options->numeric_core, plan->precise,       plan->mma_cap,        plan->mma_group,
        plan->full_tile,       plan->register_tile, plan->unroll_budget,  plan->workspace_limit,
        plan->warps,           plan->stages,        plan->reference_grid, plan->split,
        options->saved,        plan->cluster,
    };
    Text text = {.context = context};
    for (int i = 0; i < COUNT_OF(numbers); i++)
        text_print(&text, "%" PRId64 ",", numbers[i]);
    for (int i = 0; i < plan->tile_count; i++)
        text_print(&text, "%s=%" PRId64 ",", plan->tiles[i].name, plan->tiles[i].size);
    for (int i = 0; i < options->grads.count; i++) {
        text_print(&text, "/");
        for (int j = 0; j < options->grads.items[i].count; j++)
            text_print(&text, "%s,", options->grads.items[i].items[j]);
    }
    return text_string(&text);
}

DLDeviceType target_device(TargetOption target) {
    return target == TARGET_CUDA     ? kDLCUDA
           : target == TARGET_OPENCL ? kDLOpenCL
           : target == TARGET_METAL  ? kDLMetal
                                     : kDLCPU;
}
