#include "emit/source_dialect.h"

#include <string.h>

enum {
    BOOLS = 1 << TYPE_BOOL,
    SIGNED = 1 << TYPE_I8 | 1 << TYPE_I16 | 1 << TYPE_I32 | 1 << TYPE_I64,
    UNSIGNED = 1 << TYPE_U8 | 1 << TYPE_U16 | 1 << TYPE_U32 | 1 << TYPE_U64,
    INTEGERS = SIGNED | UNSIGNED,
    NARROW = 1 << TYPE_I8 | 1 << TYPE_I16 | 1 << TYPE_U8 | 1 << TYPE_U16,
    INTEGERS_32 = 1 << TYPE_I32 | 1 << TYPE_U32,
    INTEGERS_64 = 1 << TYPE_I64 | 1 << TYPE_U64,
    F32 = 1 << TYPE_F32,
    F64 = 1 << TYPE_F64,
    FLOATS = F32 | F64,
    ALL = (1 << ELEMENT_TYPE_COUNT) - 1,
};

/* Of two equal floats, only zeros differ in their bits. */
#define FLOAT_EXTREME(less, greater, merge)                                                        \
    "    return a < b ? " less " : b < a ? " greater "\n"                                          \
    "         : a == b ? $T_from_bits($T_bits(a) " merge " $T_bits(b)) : a + b;\n"
#define FLOAT_MINIMUM FLOAT_EXTREME("a", "b", "|")
#define FLOAT_MAXIMUM FLOAT_EXTREME("b", "a", "&")

/* clang-format off */
static const Spelling common_spellings[] = {
    {LOOP_ADD,         INTEGERS, {.text = "($T)(($U)$0 + ($U)$1)"}, false},
    {LOOP_ADD,         FLOATS,   {.text = "$0 + $1"}, false},
    {LOOP_SUBTRACT,    INTEGERS, {.text = "($T)(($U)$0 - ($U)$1)"}, false},
    {LOOP_SUBTRACT,    FLOATS,   {.text = "$0 - $1"}, false},
    {LOOP_MULTIPLY,    INTEGERS, {.text = "($T)(($U)$0 * ($U)$1)"}, false},
    {LOOP_MULTIPLY,    FLOATS,   {.text = "$0 * $1"}, false},
    {LOOP_DIVIDE,      ALL,      {.text = "$0 / $1"}, false},
    {LOOP_REMAINDER,   INTEGERS, {.text = "$0 % $1"}, false},
    {LOOP_FMA,         INTEGERS, {.text = "($T)(($U)$0 * ($U)$1 + ($U)$2)"}, false},
    {LOOP_FMA,         FLOATS,   {.text = "fma($0, $1, $2)"}, false},
    {LOOP_NEGATE,      INTEGERS, {.text = "($T)(0 - ($U)$0)"}, false},
    {LOOP_NEGATE,      FLOATS,   {.text = "-$0"}, false},
    {LOOP_ABS,         SIGNED,   {.text = "$0 < 0 ? ($T)(0 - ($U)$0) : $0"}, false},
    {LOOP_ABS,         UNSIGNED, {.text = "$0"}, false},
    {LOOP_ABS,         FLOATS,   {.text = "fabs($0)"}, false},
    {LOOP_MINIMUM,     INTEGERS | BOOLS, {.text = "$0 < $1 ? $0 : $1"}, false},
    {LOOP_MINIMUM,     FLOATS,   {"minimum_$T($0, $1)",
                                  "$F $T minimum_$T($T a, $T b) {\n" FLOAT_MINIMUM "}\n"}, false},
    {LOOP_MAXIMUM,     INTEGERS | BOOLS, {.text = "$0 < $1 ? $1 : $0"}, false},
    {LOOP_MAXIMUM,     FLOATS,   {"maximum_$T($0, $1)",
                                  "$F $T maximum_$T($T a, $T b) {\n" FLOAT_MAXIMUM "}\n"}, false},
    {LOOP_AND,         ALL,      {.text = "$0 & $1"}, false},
    {LOOP_OR,          ALL,      {.text = "$0 | $1"}, false},
    {LOOP_XOR,         ALL,      {.text = "$0 ^ $1"}, false},
    {LOOP_SHIFT_LEFT,  INTEGERS, {.text = "($T)(($U)$0 << $1)"}, false},
    {LOOP_SHIFT_RIGHT, INTEGERS, {.text = "$0 >> $1"}, false},
    {LOOP_EQUAL,       ALL,      {.text = "$0 == $1"}, false},
    {LOOP_NOT_EQUAL,   ALL,      {.text = "$0 != $1"}, false},
    {LOOP_LESS,        ALL,      {.text = "$0 < $1"}, false},
    {LOOP_LESS_EQUAL,  ALL,      {.text = "$0 <= $1"}, false},
    {LOOP_SELECT,      ALL,      {.text = "$0 ? $1 : $2"}, false},
    {LOOP_FLOOR,       FLOATS,   {.text = "floor($0)"}, false},
    {LOOP_CEIL,        FLOATS,   {.text = "ceil($0)"}, false},
    {LOOP_TRUNC,       FLOATS,   {.text = "trunc($0)"}, false},
    {LOOP_ROUND,       FLOATS,   {.text = "rint($0)"}, false},
    {LOOP_SQRT,        FLOATS,   {.text = "sqrt($0)"}, false},
    {LOOP_OFFSET,      INTEGERS, {.text = "$0 + $1"}, false},
    {0},
};

/* Tensors and shared memory are read under several types, so each type may alias any other. */
#define TYPE(definition) "typedef " definition " __attribute__((may_alias));\n"
#define TYPES(wide)                                                                                \
    TYPE("signed char i8") TYPE("short i16") TYPE("int i32") TYPE(wide " i64")                     \
    TYPE("unsigned char u8") TYPE("unsigned short u16") TYPE("unsigned int u32")                   \
    TYPE("unsigned " wide " u64") TYPE("float f32")

#define CUDA_EXTREME(name, instruction, portable)                                                  \
    {name "_f32($0, $1)",                                                                          \
     "$F f32 " name "_f32(f32 a, f32 b) {\n"                                                       \
     "#if __CUDA_ARCH__ >= 800\n"                                                                  \
     "    asm(\"" instruction " %0, %0, %1;\" : \"+f\"(a) : \"f\"(b));\n"                          \
     "    return a;\n"                                                                             \
     "#else\n" portable "#endif\n"                                                                 \
     "}\n"}

/* One instruction, from a register of one class to a register of another. */
#define CUDA_UNARY(name, instruction, to, to_class, from, from_class)                              \
    {name "($0)",                                                                                  \
     "$F " to " " name "(" from " x) {\n"                                                          \
     "    " to " y;\n"                                                                             \
     "    asm(\"" instruction " %0, %1;\" : \"=" to_class "\"(y) : \"" from_class "\"(x));\n"      \
     "    return y;\n"                                                                             \
     "}\n"}

#define CUDA_ON_WORDS(name, instruction, last)                                                     \
    {name "($0, $1, $2)",                                                                          \
     "$F u32 " name "(u32 a, u32 b, u32 c) {\n"                                                    \
     "    u32 y;\n"                                                                                \
     "    asm(\"" instruction " %0, %1, %2, %3" last ";\" : \"=r\"(y) : \"r\"(a), \"r\"(b), \"r\"(c));\n" \
     "    return y;\n"                                                                             \
     "}\n"}

#define CUDA_NARROWING(type)                                                                       \
    CUDA_UNARY("narrow_" type, "cvt.rn." type ".f32", "u16", "h", "f32", "f"),                     \
    {"narrow_" type "_pair($0, $1)",                                                               \
     "$F u32 narrow_" type "_pair(f32 low, f32 high) {\n"                                          \
     "    u32 y;\n"                                                                                \
     "    asm(\"cvt.rn." type "x2.f32 %0, %1, %2;\" : \"=r\"(y) : \"f\"(high), \"f\"(low));\n"     \
     "    return y;\n"                                                                             \
     "}\n"}

/* The instruction saturates. The pattern after the largest is that of too large a value. */
#define CUDA_BYTE_HELPER(type, too_large)                                                          \
    "$F u32 narrow_" type "_pair(f32 low, f32 high) {\n"                                           \
    "    u16 y;\n"                                                                                 \
    "    asm(\"cvt.rn.satfinite." type "x2.f32 %0, %1, %2;\" : \"=h\"(y) : \"f\"(high), \"f\"(low));\n" \
    "    return __byte_perm(y + (fabs(low) " too_large ") + (fabs(high) " too_large " ? 256 : 0), 0, 0x4140);\n" \
    "}\n"
#define CUDA_BYTE_NARROWING(type, too_large)                                                       \
    .narrow = {"narrow_" type "_pair($0, 0)", CUDA_BYTE_HELPER(type, too_large)},                  \
    .narrow_pair = {"narrow_" type "_pair($0, $1)", CUDA_BYTE_HELPER(type, too_large)}

/* NVIDIA's assembler (12.8 to 13.3) drops a negation when it fuses two integer minima or maxima. So
 * these hide their operands behind a zero that it cannot know, such as the second index of a group. */
#define HIDDEN_NEGATIONS(zero)                                                                     \
    {LOOP_NEGATE,  INTEGERS,    {.text = "($T)(($U)" zero " - ($U)$0)"}, false},                   \
    {LOOP_MINIMUM, INTEGERS_32, {.text = "min($0 ^ ($T)" zero ", $1 ^ ($T)" zero ")"}, false},     \
    {LOOP_MAXIMUM, INTEGERS_32, {.text = "max($0 ^ ($T)" zero ", $1 ^ ($T)" zero ")"}, false}

#define CUDA_NARROW_ATOMIC(type)                                                                   \
    {"atomic_add_" type "($0, $1)",                                                                \
     "$F u16 atomic_add_" type "(u16 *place, u16 x) {\n"                                           \
     "    u16 old;\n"                                                                              \
     "    asm volatile(\"atom.add.noftz." type " %0, [%1], %2;\"\n"                                \
     "                 : \"=h\"(old) : \"l\"(place), \"h\"(x) : \"memory\");\n"                    \
     "    return old;\n"                                                                           \
     "}\n"}

static const Spelling cuda_spellings[] = {
    HIDDEN_NEGATIONS("blockIdx.y"),
    {LOOP_MINIMUM,        F32, CUDA_EXTREME("minimum", "min.NaN.f32", FLOAT_MINIMUM), false},
    {LOOP_MAXIMUM,        F32, CUDA_EXTREME("maximum", "max.NaN.f32", FLOAT_MAXIMUM), false},
    {LOOP_FAST_EXP2,      F32, CUDA_UNARY("fast_exp2", "ex2.approx.ftz.f32", "f32", "f", "f32", "f"), false},
    {LOOP_FAST_RSQRT,     F32, CUDA_UNARY("fast_rsqrt", "rsqrt.approx.ftz.f32", "f32", "f", "f32", "f"), false},
    {LOOP_FAST_INVERSE,   F32, CUDA_UNARY("fast_inverse", "rcp.approx.ftz.f32", "f32", "f", "f32", "f"), false},
    {LOOP_MASK_IN,        ALL, CUDA_ON_WORDS("mask_in", "lop3.b32", ", 0xea"), false},
    {LOOP_FUNNEL_SHIFT,   ALL, CUDA_ON_WORDS("funnel_shift", "shf.r.wrap.b32", ""), false},
    {LOOP_FMA_F16_PAIRS,  ALL, CUDA_ON_WORDS("fma_f16_pairs", "fma.rn.f16x2", ""), false},
    {LOOP_FMA_BF16_PAIRS, ALL, CUDA_ON_WORDS("fma_bf16_pairs", "fma.rn.bf16x2", ""), false},
    /* The instruction for narrow integers runs at a fraction of this one's rate. */
    {LOOP_CONVERT,        NARROW,  CUDA_UNARY("f32_from_i32", "cvt.rn.f32.s32", "f32", "f", "i32", "r"), false},
    {LOOP_THREAD_INDEX,   ALL, {.text = "(i32)threadIdx.x"}, false},
    {LOOP_GROUP_INDEX,    ALL, {.text = "(i32)blockIdx.x"}, false},
    {LOOP_GROUP_COUNT,    ALL, {.text = "(i32)gridDim.x"}, false},
    {LOOP_BARRIER,        ALL, {.text = "__syncthreads()"}, false},
    {LOOP_WARP_READ,      ALL, {.text = "__shfl_sync(0xffffffffu, $0, $1)"}, false},
    {LOOP_ATOMIC_ADD,     INTEGERS, {.text = "($T)atomicAdd(($B *)$0, ($B)$1)"}, false},
    {LOOP_ATOMIC_ADD,     F32,      {.text = "atomicAdd($0, $1)"}, true},
    {LOOP_ATOMIC_ADD,     F64,      {.text = "atomicAdd($0, $1)"}, false},
    {LOOP_ATOMIC_MINIMUM, INTEGERS, {.text = "atomicMin($0, $1)"}, false},
    {LOOP_ATOMIC_MAXIMUM, INTEGERS, {.text = "atomicMax($0, $1)"}, false},
    {LOOP_ATOMIC_AND,     INTEGERS, {.text = "($T)atomicAnd(($B *)$0, ($B)$1)"}, false},
    {LOOP_ATOMIC_OR,      INTEGERS, {.text = "($T)atomicOr(($B *)$0, ($B)$1)"}, false},
    {LOOP_ATOMIC_XOR,     INTEGERS, {.text = "($T)atomicXor(($B *)$0, ($B)$1)"}, false},
    {LOOP_ATOMIC_EXCHANGE, INTEGERS, {.text = "($T)atomicExch(($B *)$0, ($B)$1)"}, false},
    {LOOP_ATOMIC_ADD,     1 << TYPE_F16,  CUDA_NARROW_ATOMIC("f16"), false},
    {LOOP_ATOMIC_ADD,     1 << TYPE_BF16, CUDA_NARROW_ATOMIC("bf16"), false},
    {0},
};

static const Dialect cuda = {
    .preamble = "// CUDA C++ from tilec. Compile it with --fmad=false: what may fuse is written as fma.\n"
                TYPES("long long") TYPE("double f64")
                "#define f32_bits __float_as_uint\n"
                "#define f32_from_bits __uint_as_float\n"
                "#define f64_bits(x) ((u64)__double_as_longlong(x))\n"
                "#define f64_from_bits(x) __longlong_as_double((i64)(x))\n",
    .function = "static __device__ __forceinline__",
    .spaces = {"", "", "", "", ""},
    .table = "static __device__ __align__(16) $B $0[$1]",
    .kernel = "extern \"C\" __global__ void __launch_bounds__($1$2) $0",
    .pointer_parameter = "$T *$0",
    .scalar_parameter = "$T $0",
    .shared = "extern __shared__ __align__(1024) u8 shared[];",
    .spellings = cuda_spellings,
    .compare_exchange = {.text = "atomicCAS(($B *)$0, $1, $2)"},
    .conversions[TYPE_F16] = {CUDA_UNARY("widen_f16", "cvt.f32.f16", "f32", "f", "u16", "h"), CUDA_NARROWING("f16")},
    .conversions[TYPE_BF16] = {{.text = "f32_from_bits((u32)$0 << 16)"}, CUDA_NARROWING("bf16")},
    .conversions[TYPE_F8E5M2] = {CUDA_BYTE_NARROWING("e5m2", ">= 61440.0f")},
    .conversions[TYPE_F8E4M3] = {CUDA_BYTE_NARROWING("e4m3", "> 464.0f"), .widen_pair = {
        "widen_f8e4m3_pair($0, $1)",
        "$F u32 widen_f8e4m3_pair(u8 low, u8 high) {\n"
        "    u32 y;\n"
        "    asm(\"cvt.rn.f16x2.e4m3x2 %0, %1;\" : \"=r\"(y) : \"h\"((u16)(low | high << 8)));\n"
        "    return y;\n"
        "}\n"}},
};

static const Spelling opencl_spellings[] = {
    HIDDEN_NEGATIONS("get_group_id(1)"),
    {LOOP_THREAD_INDEX,   ALL, {.text = "(i32)get_local_id(0)"}, false},
    {LOOP_GROUP_INDEX,    ALL, {.text = "(i32)get_group_id(0)"}, false},
    {LOOP_GROUP_COUNT,    ALL, {.text = "(i32)get_num_groups(0)"}, false},
    {LOOP_BARRIER,        ALL, {.text = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"}, false},
    {LOOP_ATOMIC_ADD,     INTEGERS_32, {.text = "atomic_add($0, $1)"}, false},
    {LOOP_ATOMIC_ADD,     INTEGERS_64, {.text = "atom_add($0, $1)"}, false},
    {LOOP_ATOMIC_MINIMUM, INTEGERS_32, {.text = "atomic_min($0, $1)"}, false},
    {LOOP_ATOMIC_MAXIMUM, INTEGERS_32, {.text = "atomic_max($0, $1)"}, false},
    {LOOP_ATOMIC_AND,     INTEGERS_32, {.text = "atomic_and($0, $1)"}, false},
    {LOOP_ATOMIC_OR,      INTEGERS_32, {.text = "atomic_or($0, $1)"}, false},
    {LOOP_ATOMIC_XOR,     INTEGERS_32, {.text = "atomic_xor($0, $1)"}, false},
    {LOOP_ATOMIC_EXCHANGE, INTEGERS_32, {.text = "atomic_xchg($0, $1)"}, false},
    {LOOP_ATOMIC_EXCHANGE, INTEGERS_64, {.text = "atom_xchg($0, $1)"}, false},
    {0},
};

static const Dialect opencl = {
    .preamble = "// OpenCL C from tilec. Build it with -cl-fp32-correctly-rounded-divide-sqrt.\n"
                "#pragma OPENCL FP_CONTRACT OFF\n"
                TYPES("long")
                "#define f32_bits as_uint\n"
                "#define f32_from_bits as_float\n"
                "#define compare_exchange_u32 atomic_cmpxchg\n"
                "#ifdef cl_khr_fp64\n"
                "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n"
                TYPE("double f64")
                "#define f64_bits as_ulong\n"
                "#define f64_from_bits as_double\n"
                "#endif\n"
                "#ifdef cl_khr_int64_base_atomics\n"
                "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable\n"
                "#define compare_exchange_u64 atom_cmpxchg\n"
                "#endif\n",
    .function = "static inline",
    .spaces = {"", "global ", "local ", "", "constant "},
    .table = "constant $B $0[$1] __attribute__((aligned(16)))",
    .kernel = "kernel __attribute__((reqd_work_group_size($1, 1, 1))) void $0",
    .pointer_parameter = "global u8 *buffer$2, i64 offset$2",
    .pointer_start = "global $T *$0 = (global $T *)(buffer$2 + offset$2);",
    .scalar_parameter = "$T $0",
    .shared = "local u8 shared[$0] __attribute__((aligned(16)));",
    .spellings = opencl_spellings,
    .compare_exchange = {.text = "compare_exchange_$B(($S$B *)$0, $1, $2)"},
    .conversions[TYPE_F16] = {
        {"widen_f16($0)", "$F f32 widen_f16(u16 x) {\n    return vload_half(0, (const half *)&x);\n}\n"},
        {"narrow_f16($0)", "$F u16 narrow_f16(f32 x) {\n"
                           "    u16 y;\n"
                           "    vstore_half_rte(x, 0, (half *)&y);\n"
                           "    return y;\n"
                           "}\n"}},
};

#define METAL_ATOMIC(name)                                                                         \
    {.text = "atomic_" name "_explicit(($Satomic<$T> *)$0, $1, memory_order_relaxed)"}

static const Spelling metal_spellings[] = {
    {LOOP_DIVIDE,         F32, {.text = "precise::divide($0, $1)"}, false},
    {LOOP_SQRT,           F32, {.text = "precise::sqrt($0)"}, false},
    {LOOP_THREAD_INDEX,   ALL, {.text = "(i32)thread_index"}, false},
    {LOOP_GROUP_INDEX,    ALL, {.text = "(i32)group_index"}, false},
    {LOOP_GROUP_COUNT,    ALL, {.text = "(i32)group_count"}, false},
    {LOOP_BARRIER,        ALL, {.text = "threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup)"}, false},
    {LOOP_ATOMIC_ADD,     INTEGERS_32, METAL_ATOMIC("fetch_add"), false},
    {LOOP_ATOMIC_MINIMUM, INTEGERS_32, METAL_ATOMIC("fetch_min"), false},
    {LOOP_ATOMIC_MAXIMUM, INTEGERS_32, METAL_ATOMIC("fetch_max"), false},
    {LOOP_ATOMIC_AND,     INTEGERS_32, METAL_ATOMIC("fetch_and"), false},
    {LOOP_ATOMIC_OR,      INTEGERS_32, METAL_ATOMIC("fetch_or"), false},
    {LOOP_ATOMIC_XOR,     INTEGERS_32, METAL_ATOMIC("fetch_xor"), false},
    {LOOP_ATOMIC_EXCHANGE, INTEGERS_32, METAL_ATOMIC("exchange"), false},
    {0},
};

static const Dialect metal = {
    .preamble = "// Metal Shading Language from tilec. Compile it with -fno-fast-math, which keeps NaN.\n"
                "#include <metal_stdlib>\n"
                "#pragma METAL fp contract(off)\n"
                "#pragma STDC FP_CONTRACT OFF\n"
                "using namespace metal;\n"
                TYPES("long")
                "#define f32_bits as_type<u32>\n"
                "#define f32_from_bits as_type<f32>\n",
    .function = "static inline",
    .spaces = {"", "device ", "threadgroup ", "thread ", "constant "},
    .table = "constant $B $0[$1] __attribute__((aligned(16)))",
    .kernel = "[[max_total_threads_per_threadgroup($1)]] kernel void $0",
    .first_parameter = "constant u64 *words [[buffer(0)]]",
    .last_parameters = "threadgroup u8 *shared [[threadgroup(0)]],\n"
                       "    uint thread_index [[thread_position_in_threadgroup]],\n"
                       "    uint group_index [[threadgroup_position_in_grid]],\n"
                       "    uint group_count [[threadgroups_per_grid]]",
    .pointer_parameter = "device $T *$0 [[buffer($2)]]",
    .scalar_start = "$T $0 = *(constant $T *)(words + $1);",
    .most_pointers = 30,
    .spellings = metal_spellings,
    .compare_exchange = {"compare_exchange(($Satomic<u32> *)$0, $1, $2)",
                         "template <class Place>\n"
                         "$F u32 compare_exchange(Place place, u32 expected, u32 desired) {\n"
                         "    u32 seen = expected;\n"
                         "    while (!atomic_compare_exchange_weak_explicit(place, &seen, desired,\n"
                         "               memory_order_relaxed, memory_order_relaxed) && seen == expected) {\n"
                         "    }\n"
                         "    return seen;\n"
                         "}\n"},
    .conversions[TYPE_F16] = {{.text = "(f32)as_type<half>($0)"}, {.text = "as_type<u16>((half)$0)"}},
};
/* clang-format on */

const Dialect *dialect_of(Device device) {
    return device == DEVICE_CUDA ? &cuda : device == DEVICE_OPENCL ? &opencl : &metal;
}

static const Phrase *find_among(const Spelling *spellings, Code code, ElementType type,
                                bool precise) {
    for (const Spelling *spelling = spellings; spelling->phrase.text; spelling++)
        if (spelling->code == code && spelling->types >> type & 1 &&
            !(precise && spelling->flushes))
            return &spelling->phrase;
    return NULL;
}

const Phrase *find_phrase(const Printer *printer, Code code, ElementType type) {
    const Phrase *own = find_among(printer->dialect->spellings, code, type, printer->precise);
    return own ? own : find_among(common_spellings, code, type, printer->precise);
}

static const char *placeholder(const Printer *printer, char letter, Kind kind,
                               const char *const *arguments) {
    int bytes = element_bytes(kind.element);
    switch (letter) {
    case 'T':
        return element_name(held_as(kind.element));
    case 'B':
        return element_name(integer_type(bytes, false));
    case 'U':
        return bytes == 8 ? "u64" : "u32";
    case 'S':
        return printer->dialect->spaces[kind.space];
    case 'F':
        return printer->dialect->function;
    default:
        return arguments[letter - '0'];
    }
}

const char *expand(Printer *printer, const char *template, Kind kind,
                   const char *const *arguments) {
    Text *text = &printer->scratch;
    text->length = 0;
    for (const char *mark; (mark = strchr(template, '$')); template = mark + 2) {
        const char *filling = placeholder(printer, mark[1], kind, arguments);
        text_append(text, template, (size_t)(mark - template));
        text_append(text, filling, strlen(filling));
    }
    text_append(text, template, strlen(template));
    return copy_string(printer->context, text_string(text), text->length);
}

const char *say(Printer *printer, const Phrase *phrase, Kind kind, const char *const *arguments) {
    REQUIRE(printer->context, phrase && phrase->text);
    if (phrase->helper) {
        const char *helper = expand(printer, phrase->helper, kind, arguments);
        if (!table_get(&printer->helpers, helper, strlen(helper))) {
            table_put(printer->context, &printer->helpers, helper, strlen(helper), printer);
            text_print(&printer->globals, "\n%s", helper);
        }
    }
    return expand(printer, phrase->text, kind, arguments);
}
