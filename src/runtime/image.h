/* A unit's kernels as one block of bytes, which the cache and built objects keep: an ImageHeader,
 * a KernelRecord for each kernel, then the code, which is a cubin or OpenCL source with its NUL. */
#ifndef TILEC_RUNTIME_IMAGE_H
#define TILEC_RUNTIME_IMAGE_H

#include <stdint.h>

#include <string.h>

enum { IMAGE_VERSION = 5, MAX_KERNEL_PARAMETERS = 256, MAX_KERNEL_MAPS = 12, MAP_RECORD_RANK = 5 };

/* A launch's word of this number, or the constant if the number is negative. */
typedef struct {
    int64_t word, constant;
} WordSource;

/* A TensorMap of the loop IR. */
typedef struct {
    int32_t element_bytes, rank, swizzle_bytes, rounds;
    int32_t mantissa_bits; /* of a float of 16 or 32 bits, which the engine can add; else 0 */
    uint32_t box[MAP_RECORD_RANK], steps[MAP_RECORD_RANK];
    WordSource rows; /* stands for box[1] */
    WordSource address, extents[MAP_RECORD_RANK], strides[MAP_RECORD_RANK];
} MapRecord;

typedef struct {
    char name[48];
    int32_t threads, shared_bytes, parameter_count, map_count;
    int32_t early_launch; /* it waits for the kernel before it by itself */
    uint8_t parameter_bytes[MAX_KERNEL_PARAMETERS]; /* 0 for a pointer */
    MapRecord maps[MAX_KERNEL_MAPS];
} KernelRecord;

typedef struct {
    uint32_t version, kernel_count;
    uint64_t code_bytes;
} ImageHeader;

typedef struct {
    int kernel_count;
    const unsigned char *records; /* at any alignment */
    const char *code;
    size_t code_bytes;
} Image;

/* The bytes must be a whole image of this version. The result points into them. */
static inline Image read_image(const void *bytes, size_t length) {
    ImageHeader header;
    memcpy(&header, bytes, sizeof header);
    return (Image){(int)header.kernel_count, (const unsigned char *)bytes + sizeof header,
                   (const char *)bytes + length - header.code_bytes, header.code_bytes};
}

static inline KernelRecord image_kernel(const Image *image, int kernel) {
    KernelRecord record;
    memcpy(&record, image->records + (size_t)kernel * sizeof record, sizeof record);
    return record;
}

#endif
