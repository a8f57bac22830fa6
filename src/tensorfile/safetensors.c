/* safetensors: the length of a JSON header, that header, then the bytes of every tensor. */
#include "tensorfile/formats.h"

#include "base/integer.h"
#include "base/json_tree.h"

#include <inttypes.h>
#include <string.h>

enum { LENGTH_BYTES = 8, WIDEST_ELEMENT = 8 };

ElementType safetensors_type(const Input *input, const char *dtype) {
    for (int type = 0; type < ELEMENT_TYPE_COUNT; type++)
        if (!strcmp(dtype, element_table[type].safetensors))
            return (ElementType)type;
    if (!strcmp(dtype, "F8_E8M0")) /* the exponents that scale MX formats, which kernels decode */
        return TYPE_U8;
    INPUT_FAIL(input, "its dtype `%.40s` is not one of tilec's element types", dtype);
}

static void read_shape(const Input *input, const json_t *shape, HostTensor *tensor) {
    if (!json_is_array(shape))
        INPUT_FAIL(input, "its shape is not a list");
    if (json_array_size(shape) > TENSOR_RANK_LIMIT)
        INPUT_FAIL(input, "it has more than %d axes", TENSOR_RANK_LIMIT);
    tensor->rank = (int)json_array_size(shape);
    for (int axis = 0; axis < tensor->rank; axis++) {
        const json_t *length = json_array_get(shape, (size_t)axis);
        if (!json_is_integer(length) || json_integer_value(length) < 0)
            INPUT_FAIL(input, "its shape has a length that is not a count");
        tensor->shape[axis] = json_integer_value(length);
    }
}

struct TensorFile {
    Input data;
    json_t *header;
};

bool holds_tensor(const TensorFile *file, const char *key) {
    return strcmp(key, "__metadata__") != 0 && json_object_get(file->header, key);
}

bool holds_nothing(const TensorFile *file) {
    return json_object_size(file->header) ==
           (json_object_get(file->header, "__metadata__") != NULL);
}

HostTensor tensor_of_file(const TensorFile *file, const char *key) {
    Context *context = file->data.context;
    Input named = file->data, *input = &named;
    named.name = format_string(context, "%s:%s", named.name, key);
    const char *dtype;
    json_t *shape;
    json_int_t begin, end;
    json_error_t error;
    if (json_unpack_ex(json_object_get(file->header, key), &error, 0, "{s:s, s:o, s:[II!]}",
                       "dtype", &dtype, "shape", &shape, "data_offsets", &begin, &end))
        INPUT_FAIL(input, "its header entry is damaged: %s", error.text);
    HostTensor *tensor = NEW(context, HostTensor);
    tensor->type = safetensors_type(input, dtype);
    read_shape(input, shape, tensor);
    if (begin < 0 || end < begin || end - begin != tensor_bytes(tensor))
        INPUT_FAIL(input, "its data_offsets [%lld, %lld] do not fit %s", begin, end,
                   tensor_describe(context, tensor));
    input_tensor(input, (uint64_t)begin, tensor);
    return *tensor;
}

/* Metadata may hold NULs, which jansson refuses in a key and C's strings cannot carry. */
static void replace_nuls(char *text) {
    for (char *at = text; (at = strchr(at, '\\')) && at[1]; at += 2)
        if (!strncmp(at, "\\u0000", 6))
            memcpy(at + 2, (char[]){'2', '4', '0', '0'}, 4); /* Unicode's picture of one */
}

static TensorFile read_header(const Input *input) {
    unsigned char field[LENGTH_BYTES];
    input_copy(input, 0, sizeof field, field, "the header");
    uint64_t length = little_endian(field, LENGTH_BYTES);
    if (length > INDEX_LIMIT)
        INPUT_FAIL(input, "its header of %" PRIu64 " bytes is over the limit of %d", length,
                   INDEX_LIMIT);
    char *text = input_load(input, LENGTH_BYTES, length, "the header");
    replace_nuls(text);
    uint64_t start = LENGTH_BYTES + length;
    Input data = input_part(input, start, (uint64_t)input->size - start, "the data");

    json_error_t error;
    json_t **header = json_holder(input->context);
    *header = json_loadb(text, length, JSON_REJECT_DUPLICATES, &error);
    if (!*header)
        INPUT_FAIL(input, "its safetensors header is damaged at byte %d: %s", error.position,
                   error.text);
    return (TensorFile){data, *header};
}

TensorFile *open_safetensors(Context *context, const char *path) {
    const Input *input = open_input(context, path);
    if (format_of(input) != FORMAT_SAFETENSORS)
        INPUT_FAIL(input, "it is not a .safetensors file");
    TensorFile file = read_header(input);
    return duplicate(context, &file, 1, sizeof file);
}

HostTensor read_safetensors(const Input *input, Choice choice) {
    TensorFile file = read_header(input);
    Keys keys = {0};
    const char *key;
    json_t *entry;
    json_object_foreach(file.header, key, entry) {
        if (holds_tensor(&file, key))
            PUSH(input->context, keys, key);
    }
    if (!keys.count)
        INPUT_FAIL(input, "it holds no tensors");
    HostTensor tensor = tensor_of_file(&file, keys.items[choose_key(input, &keys, choice)]);
    json_object_clear(file.header); /* a model's is large, and is read for each of its tensors */
    return tensor;
}

static void write_safetensors(Context *context, FILE *stream, const void *data) {
    const NamedTensors *named = data;
    const HostTensor *tensors = named->tensors.items;
    int count = named->tensors.count;
    /* The format allows no gaps, so the widest elements go first to keep all aligned. */
    int *order = NEW_ARRAY(context, int, count), placed = 0;
    for (int width = WIDEST_ELEMENT; width > 0; width /= 2)
        for (int i = 0; i < count; i++)
            if (element_bytes(tensors[i].type) == width)
                order[placed++] = i;

    json_t *header = make_json(context, "{}");
    json_int_t offset = 0;
    for (int i = 0; i < count; i++) {
        const HostTensor *tensor = &tensors[order[i]];
        set_json(context, header, named->names.items[order[i]], "{s:s, s:O, s:[II]}", "dtype",
                 element_table[tensor->type].safetensors, "shape",
                 json_of_integers(context, tensor->shape, tensor->rank), "data_offsets", offset,
                 offset + tensor_bytes(tensor));
        offset += tensor_bytes(tensor);
    }
    const char *text = json_text(context, header, JSON_COMPACT);
    int64_t length = round_up((int64_t)strlen(text), WIDEST_ELEMENT);
    (void)fwrite(&length, sizeof length, 1, stream);
    (void)fprintf(stream, "%-*s", (int)length, text);
    for (int i = 0; i < count; i++)
        (void)fwrite(tensors[order[i]].data, 1, (size_t)tensor_bytes(&tensors[order[i]]), stream);
}

OutputFile safetensors_file(const char *path, const NamedTensors *named) {
    return (OutputFile){path, write_safetensors, named, false};
}
