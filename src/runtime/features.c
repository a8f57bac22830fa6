#include "runtime/features.h"

#include "base/context.h"

/* What follows `start` in the text, or NULL. Objects carry this file, and name no strncmp. */
static const char *after(const char *text, const char *start) {
    while (*start && *text == *start)
        text++, start++;
    return *start ? NULL : text;
}

static bool lists(const char *features, const char *name) {
    for (const char *at = features; *at; at++) {
        const char *end = *at == '+' ? after(at + 1, name) : NULL;
        if (end && (*end == ',' || !*end))
            return true;
    }
    return false;
}

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the operating system must save, as bits of XCR0. */
enum { ANY_STATE = 0, YMM_STATE = 0x6, ZMM_STATE = 0xE6, AMX_STATE = 0x60000, APX_STATE = 1 << 19 };
enum { NO_LEVEL = 99, OSXSAVE_BIT = 27 };

/* Those that LLVM may use in our code without being asked to, and those that we ask for. */
static const struct Feature {
    const char *name;
    int level; /* the first x86-64-vN that has it */
    unsigned leaf, subleaf, word, bit, state;
} known_features[] = {
    {"sse3", 2, 1, 0, ECX, 0, ANY_STATE},
    {"ssse3", 2, 1, 0, ECX, 9, ANY_STATE},
    {"sse4.1", 2, 1, 0, ECX, 19, ANY_STATE},
    {"sse4.2", 2, 1, 0, ECX, 20, ANY_STATE},
    {"popcnt", 2, 1, 0, ECX, 23, ANY_STATE},
    {"avx", 3, 1, 0, ECX, 28, YMM_STATE},
    {"avx2", 3, 7, 0, EBX, 5, YMM_STATE},
    {"fma", 3, 1, 0, ECX, 12, YMM_STATE},
    {"f16c", 3, 1, 0, ECX, 29, YMM_STATE},
    {"bmi", 3, 7, 0, EBX, 3, ANY_STATE},
    {"bmi2", 3, 7, 0, EBX, 8, ANY_STATE},
    {"lzcnt", 3, 0x80000001, 0, ECX, 5, ANY_STATE},
    {"movbe", 3, 1, 0, ECX, 22, ANY_STATE},
    {"avx512f", 4, 7, 0, EBX, 16, ZMM_STATE},
    {"avx512dq", 4, 7, 0, EBX, 17, ZMM_STATE},
    {"avx512cd", 4, 7, 0, EBX, 28, ZMM_STATE},
    {"avx512bw", 4, 7, 0, EBX, 30, ZMM_STATE},
    {"avx512vl", 4, 7, 0, EBX, 31, ZMM_STATE},
    {"avx512ifma", NO_LEVEL, 7, 0, EBX, 21, ZMM_STATE},
    {"avx512vbmi", NO_LEVEL, 7, 0, ECX, 1, ZMM_STATE},
    {"avx512vbmi2", NO_LEVEL, 7, 0, ECX, 6, ZMM_STATE},
    {"avx512vnni", NO_LEVEL, 7, 0, ECX, 11, ZMM_STATE},
    {"avx512bitalg", NO_LEVEL, 7, 0, ECX, 12, ZMM_STATE},
    {"avx512vpopcntdq", NO_LEVEL, 7, 0, ECX, 14, ZMM_STATE},
    {"avx512fp16", NO_LEVEL, 7, 0, EDX, 23, ZMM_STATE},
    {"avx512bf16", NO_LEVEL, 7, 1, EAX, 5, ZMM_STATE},
    {"avxvnni", NO_LEVEL, 7, 1, EAX, 4, YMM_STATE},
    {"avxifma", NO_LEVEL, 7, 1, EAX, 23, YMM_STATE},
    {"avxvnniint8", NO_LEVEL, 7, 1, EDX, 4, YMM_STATE},
    {"avxneconvert", NO_LEVEL, 7, 1, EDX, 5, YMM_STATE},
    {"amx-tile", NO_LEVEL, 7, 0, EDX, 24, AMX_STATE},
    {"amx-int8", NO_LEVEL, 7, 0, EDX, 25, AMX_STATE},
    {"amx-bf16", NO_LEVEL, 7, 0, EDX, 22, AMX_STATE},
    {"egpr", NO_LEVEL, 7, 1, EDX, 21, APX_STATE},
    {"gfni", NO_LEVEL, 7, 0, ECX, 8, ANY_STATE},
    {"sse4a", NO_LEVEL, 0x80000001, 0, ECX, 6, ANY_STATE},
    {"xop", NO_LEVEL, 0x80000001, 0, ECX, 11, YMM_STATE},
    {"fma4", NO_LEVEL, 0x80000001, 0, ECX, 16, YMM_STATE},
};

static bool cpuid_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
    unsigned words[4];
    return __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]) &&
           words[word] >> bit & 1;
}

static unsigned saved_state(void) {
    unsigned low = 0, high = 0;
    if (cpuid_bit(1, 0, ECX, OSXSAVE_BIT))
        __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

/* Objects name no `syscall` for this. */
bool request_amx(void) {
    enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    long result = ARCH_PRCTL;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"((long)REQUEST_PERMISSION), "S"((long)TILE_DATA)
                     : "rcx", "r11", "memory");
    return result == 0;
}

const char *missing_feature(const char *name, const char *features) {
    const char *digit = after(name, "x86-64-v");
    int level = digit ? *digit - '0' : 0;
    unsigned state = saved_state();
    for (int i = 0; i < COUNT_OF(known_features); i++) {
        const struct Feature *feature = &known_features[i];
        if ((feature->level <= level || lists(features, feature->name)) &&
            ((state & feature->state) != feature->state ||
             !cpuid_bit(feature->leaf, feature->subleaf, feature->word, feature->bit)))
            return feature->name;
    }
    return lists(features, "amx-tile") && !request_amx() ? "the system's permission to use AMX"
                                                         : NULL;
}

#else
#include <sys/auxv.h>

/* Bits of AT_HWCAP on AArch64, and from 64 on of AT_HWCAP2. */
static const struct {
    const char *name;
    int bit;
} known_features[] = {{"neon", 1}, {"lse", 8},        {"fullfp16", 10}, {"dotprod", 20},
                      {"sve", 22}, {"i8mm", 64 + 13}, {"bf16", 64 + 14}};

bool request_amx(void) {
    return false;
}

const char *missing_feature(const char *name, const char *features) {
    (void)name;
    for (int i = 0; i < COUNT_OF(known_features); i++)
        if (lists(features, known_features[i].name) &&
            !(getauxval(known_features[i].bit < 64 ? AT_HWCAP : AT_HWCAP2) >>
                  known_features[i].bit % 64 &
              1))
            return known_features[i].name;
    return NULL;
}
#endif
