/* .npy, .npz and .safetensors files, and tensors written out. */
#include "fuzz.h"

#include "base/text.h"
#include "tensorfile/tensorfile.h"

static void read_tensor(Context *context, void *data) {
    const Input *input = data;
    HostTensor tensor;
    if (input->length && input->bytes[0] == '[')
        tensor =
            tensor_from_literal(context, "X", copy_string(context, input->bytes, input->length),
                                (ElementType)(input->length % ELEMENT_TYPE_COUNT));
    else
        tensor = tensor_parse(context, "input", input->bytes, input->length,
                              input->length % 2 ? "x" : NULL);
    tensor_convert(context, "X", &tensor, TYPE_F64); /* reads every element */
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    try_input(read_tensor, data, size);
    return 0;
}
