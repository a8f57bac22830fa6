/* While a contraction multiplies by one tile of a tensor, it prefetches the one that the worker
 * will want next, evenly over all the steps of all its blocks. The tiles of one program follow one
 * another in memory, and so do the programs'. A wrong guess costs only time. */
#include "lower/worker/worker.h"

enum { STREAMS = 4 /* parts of the tile that go side by side, since memory serves one slowly */ };

/* The product of the lengths of the axes in the bit set. */
static Node *volume(Worker *worker, const Shape *shape, uint32_t axes) {
    Node *product = put_i64(worker->writer, 1);
    for (int a = 0; a < shape->rank; a++)
        if (axes >> a & 1)
            product = put_binary(worker->writer, LOOP_MULTIPLY, product,
                                 axis_length(worker->lowering, shape->axes[a]));
    return product;
}

static Node *tile_start(Worker *worker, const Op *load) {
    Point origin = origin_point(worker);
    Node *offset = lower_address(worker->lowering, load, &origin).offset.node;
    return put_convert(worker->writer, put_extract(worker->writer, offset, 0), TYPE_I64);
}

static int64_t line_elements(const Fetch *fetch) {
    return CPU_LINE_BYTES / element_bytes(fetch->load->tensor->type);
}

static Node *tensor_end(Worker *worker, const Tensor *tensor) {
    Writer *writer = worker->writer;
    const TensorNodes *nodes = tensor_nodes(worker->lowering, tensor);
    Node *end = put_i64(writer, 1);
    for (int a = 0; a < tensor->rank; a++)
        end = put_binary(writer, LOOP_ADD, end,
                         put_binary(writer, LOOP_MULTIPLY, nodes->strides[a],
                                    put_with(writer, LOOP_SUBTRACT, nodes->extents[a], 1)));
    return end;
}

/* A prefetch from a page that is not mapped walks the page tables every time, which takes hundreds
 * of cycles. So each line is asked for once, and none beyond the tensor. */
Fetcher begin_fetch(Worker *worker, const Op *mma) {
    Writer *writer = worker->writer;
    const Contraction *plan = worker->program->steps[mma->id].contraction;
    const Fetch *fetch = &plan->fetch;
    Node *whole = volume(worker, accessed_shape(fetch->load), ~0U);
    Node *start = put_binary(writer, LOOP_ADD, tile_start(worker, fetch->load), whole);
    Node *left = put_binary(writer, LOOP_SUBTRACT, tensor_end(worker, fetch->load->tensor), start);
    Node *size = put_binary(writer, LOOP_MINIMUM, whole, left);
    Node *part = put_with(writer, LOOP_DIVIDE, put_with(writer, LOOP_MAXIMUM, size, 0), STREAMS);

    int64_t read = fetch->steps * tap_count(mma) * plan->columns.size * plan->rows.size;
    Node *rows =
        put_with(writer, LOOP_MAXIMUM, volume(worker, &result_of(mma)->shape, fetch->row_axes), 1);
    Node *lines =
        put_divide_up(writer, put_i64(writer, read),
                      put_with(writer, LOOP_MULTIPLY, rows, STREAMS * line_elements(fetch)));
    return (Fetcher){
        put_offset(writer, tensor_nodes(worker->lowering, fetch->load->tensor)->base, start), part,
        put_with(writer, LOOP_MULTIPLY, lines, line_elements(fetch)),
        put_variable(writer, put_i64(writer, 0))};
}

void fetch_lines(Worker *worker, const Fetch *fetch, Fetcher fetcher) {
    Writer *writer = worker->writer;
    Node *from = put_get(writer, fetcher.done);
    Node *to = put_binary(writer, LOOP_MINIMUM, put_binary(writer, LOOP_ADD, from, fetcher.stride),
                          fetcher.part);
    put_set(writer, fetcher.done, to);
    Node *pointer = put_offset(writer, fetcher.tile,
                               begin_for(writer, from, to, put_i64(writer, line_elements(fetch))));
    for (int stream = 0; stream < STREAMS; stream++) {
        put_prefetch(writer, pointer);
        pointer = put_offset(writer, pointer, fetcher.part);
    }
    end_block(writer);
}
