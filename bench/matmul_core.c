/* The job of examples/matmul_core.tile in plain C, with i-k-j loops. `matmul_core N` prints the
 * last element of the product, then the time of each sample in microseconds. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { SAMPLES = 7, SAMPLE_MICROSECONDS = 15000 };

/* Unsigned, so that the arithmetic wraps as the kernel's does. */
static __attribute__((noinline)) uint64_t job(size_t n) {
    uint64_t *restrict a = calloc(n * n, sizeof *a), *restrict b = calloc(n * n, sizeof *b);
    uint64_t *restrict c = calloc(n * n, sizeof *c);
    if (!a || !b || !c)
        abort();
    for (size_t place = 0; place < n * n; place++) {
        a[place] = place % 97;
        b[place] = 3 * place % 101;
    }
    for (size_t i = 0; i < n; i++)
        for (size_t k = 0; k < n; k++)
            for (size_t j = 0; j < n; j++)
                c[i * n + j] += a[i * n + k] * b[k * n + j];
    uint64_t last = c[n * n - 1];
    free(a);
    free(b);
    free(c);
    return last;
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

int main(int count, char **arguments) {
    long size = count == 2 ? strtol(arguments[1], NULL, 10) : 0;
    if (size < 1 || size > 1 << 14) {
        (void)fputs("usage: matmul_core N, for N from 1 to 16384\n", stderr);
        return 2;
    }
    volatile size_t n = (size_t)size; /* so that every call does the work */
    volatile uint64_t last = job(n);
    printf("%" PRId64 "\n", (int64_t)last);
    for (int sample = 0; sample < SAMPLES; sample++) {
        double start = microseconds(), elapsed = 0;
        int calls = 0;
        while (elapsed < SAMPLE_MICROSECONDS) {
            last = job(n);
            calls++;
            elapsed = microseconds() - start;
        }
        printf("%.3f\n", elapsed / calls);
    }
    return 0;
}
