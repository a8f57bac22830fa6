/* Lets the differential test run the AMX form on an x86-64 processor without AMX. The linker puts
 * the __wrap_ functions in the place of the compiler's own. Plans are then Sapphire Rapids', LLVM
 * cuts their vectors to the host's, and each instruction of AMX is carried out when it traps. */
#include "target/target.h"
#include "types/element.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { CONFIGURATION = 0x49, MOVE = 0x4B, FLOAT_PRODUCT = 0x5C, BYTE_PRODUCT = 0x5E };
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

typedef union {
    uint8_t bytes[AMX_ROWS][64];
    uint16_t halves[AMX_ROWS][32];
    uint32_t words[AMX_ROWS][16];
    float floats[AMX_ROWS][16];
} Matrix;

static _Thread_local struct {
    uint8_t configuration[64];
    Matrix registers[8];
} state;

typedef struct {
    int opcode, prefix;
    Matrix *first, *second, *third;
    uint8_t *base;
    int64_t stride;
    const uint8_t *end;
} Instruction;

/* Three bytes of VEX, the opcode, ModRM, and perhaps SIB and a displacement. */
static Instruction decode(const uint8_t *code, const greg_t *saved) {
    static const int places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                 REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                 REG_R12, REG_R13, REG_R14, REG_R15};
    int mode = code[4] >> 6, base = code[4] & 7;
    Instruction found = {code[3],
                         code[2] & 3,
                         &state.registers[code[4] >> 3 & 7],
                         &state.registers[base],
                         &state.registers[~code[2] >> 3 & 7],
                         .base = state.configuration, /* if it names no memory */
                         .end = code + 5};
    if (mode == 3)
        return found;
    bool scaled = base == 4;
    if (scaled) {
        int byte = *found.end++, index = (byte >> 3 & 7) + (code[1] & 0x40 ? 0 : 8);
        found.stride = index == 4 ? 0 : saved[places[index]] * (1 << (byte >> 6));
        base = byte & 7;
    }
    bool baseless = !mode && base == 5;
    int32_t displacement = 0;
    if (mode == 1) {
        displacement = (*found.end++ ^ 0x80) - 0x80;
    } else if (mode == 2 || baseless) {
        memcpy(&displacement, found.end, sizeof displacement);
        found.end += sizeof displacement;
    }
    greg_t start = !baseless ? saved[places[base + (code[1] & 0x20 ? 0 : 8)]]
                   : scaled  ? 0
                             : (greg_t)found.end;
    found.base = (uint8_t *)(start + displacement);
    return found;
}

static float float_at(const Matrix *matrix, int row, int column) {
    uint32_t bits = (uint32_t)matrix->halves[row][column] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static int byte_at(const Matrix *matrix, int row, int column, bool with_sign) {
    int sign = with_sign ? 0x80 : 0;
    return (matrix->bytes[row][column] ^ sign) - sign;
}

static void multiply(Instruction product) {
    const Matrix *left = product.second, *right = product.third;
    for (int m = 0; m < AMX_ROWS; m++) {
        for (int n = 0; n < 16; n++) {
            for (int k = 0; product.opcode == FLOAT_PRODUCT && k < 32; k++)
                product.first->floats[m][n] +=
                    float_at(left, m, k) * float_at(right, k / 2, 2 * n + k % 2);
            for (int k = 0; product.opcode == BYTE_PRODUCT && k < 64; k++)
                product.first->words[m][n] +=
                    (uint32_t)(byte_at(left, m, k, product.prefix & 2) *
                               byte_at(right, k / 4, 4 * n + k % 4, product.prefix & 1));
        }
    }
}

static void emulate(int number, siginfo_t *information, void *context) {
    (void)number, (void)information;
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)saved[REG_RIP];
    if (code[0] != 0xC4 || (code[1] & 31) != 2)
        abort();
    Instruction next = decode(code, saved);
    if (next.opcode == CONFIGURATION && next.prefix == NO_PREFIX) {
        memcpy(state.configuration, next.base + next.stride, sizeof state.configuration);
        memset(state.registers, 0, sizeof state.registers);
    } else if (next.opcode == CONFIGURATION && next.prefix == PREFIX_66) {
        memcpy(next.base + next.stride, state.configuration, sizeof state.configuration);
    } else if (!state.configuration[0]) {
        abort();
    } else if (next.opcode == CONFIGURATION) {
        *next.first = (Matrix){0};
    } else if (next.opcode == MOVE) {
        for (int row = 0; row < AMX_ROWS; row++) {
            uint8_t *held = next.first->bytes[row], *memory = next.base + row * next.stride;
            bool stores = next.prefix == PREFIX_F3;
            memcpy(stores ? memory : held, stores ? held : memory, AMX_ROW_BYTES);
        }
    } else {
        multiply(next);
    }
    saved[REG_RIP] = (greg_t)next.end;
}

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
Cpu __real_detect_host_cpu(Context *context);
bool __real_request_amx(void);
int __real_pthread_sigmask(int how, const sigset_t *set, sigset_t *before);

Cpu __wrap_detect_host_cpu(Context *context) {
    Cpu host = __real_detect_host_cpu(context), cpu;
    if (host.amx.count)
        return host;
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
    cpu_named("sapphirerapids", &cpu);
    cpu.name = host.arch;
    cpu.features = "+amx-tile,+amx-int8,+amx-bf16";
    /* LLVM cannot cut these up. */
    cpu.scaling = false;
    cpu.units.count = 0;
    return cpu;
}

bool __wrap_request_amx(void) {
    (void)__real_request_amx();
    return true;
}

/* The pool's threads block every signal that they can. */
int __wrap_pthread_sigmask(int how, const sigset_t *set, sigset_t *before) {
    if (!set)
        return __real_pthread_sigmask(how, set, before);
    sigset_t others = *set;
    sigdelset(&others, SIGILL);
    return __real_pthread_sigmask(how, &others, before);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
