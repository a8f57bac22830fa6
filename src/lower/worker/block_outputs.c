/* What a block's products are added onto, and where its sums go: to a buffer, or through the
 * epilogue to a tensor. */
#include "lower/worker/block.h"

/* The vectors in which a block's outputs are read and written. */
typedef struct {
    int count, width, lanes;
} Outputs;

static Outputs outputs_of(const MmaBlock *block) {
    int rows = (int)block->rows.size;
    return block->plan->form == FORM_OUTER
               ? (Outputs){rows * block->width, block->width, block->plan->lanes}
               : (Outputs){rows, 1, block->width};
}

static Point nth_output(Worker *worker, const MmaBlock *block, int index) {
    Outputs outputs = outputs_of(block);
    return output_point(worker, block, index / outputs.width, index % outputs.width, outputs.lanes);
}

Node **start_outputs(Worker *worker, const MmaBlock *block) {
    Lowering *lowering = worker->lowering;
    Writer *writer = worker->writer;
    const Value *value = operand(block->op, 2);
    Outputs outputs = outputs_of(block);
    Node **variables = NEW_ARRAY(lowering->context, Node *, outputs.count);
    for (int i = 0; i < outputs.count; i++)
        variables[i] = declare_variable(writer, vector_kind(value->type, outputs.lanes));
    if (block->unstarted) {
        begin_if(writer, block->unstarted);
        for (int i = 0; i < outputs.count; i++)
            put_set(writer, variables[i],
                    scalar_of(lowering, worker->program->buffers[value->id]->start));
        begin_else(writer);
    }
    for (int i = 0; i < outputs.count; i++) {
        Point point = nth_output(worker, block, i);
        put_set(writer, variables[i],
                spread(lowering, lower_element(lowering, value, &point), point.lanes));
    }
    if (block->unstarted)
        end_block(writer);
    return variables;
}

void finish_dots(Worker *worker, const MmaBlock *block, Node **sums) {
    Writer *writer = worker->writer;
    int rows = (int)block->rows.size, width = block->width;
    Node **own = duplicate(writer->context, sums, rows * width, sizeof *sums);
    int each = sums_squares(block->plan) ? 0 : sum_lanes(worker, own, rows * width);
    Bits start;
    bool from_zero = is_constant(operand(block->op, 2), &start) && !start;
    Node **starts = from_zero ? NULL : start_outputs(worker, block);
    for (int row = rows - 1; row >= 0; row--) {
        int picks[MAX_LANES];
        for (int column = 0; each && column < width; column++)
            picks[column] = (row * width + column) % each;
        sums[row] = each ? put_shuffle(writer, own[row * width / each], own[row * width / each],
                                       width, picks)
                         : row_of_squares(worker, block, own, row);
        if (starts)
            sums[row] = put_binary(writer, LOOP_ADD, put_get(writer, starts[row]), sums[row]);
    }
}

void prefetch_outputs(Worker *worker, const MmaBlock *block) {
    const Buffer *buffer = worker->program->buffers[result_of(block->op)->id];
    for (int i = 0; buffer->store && i < outputs_of(block).count; i++) {
        Point point = nth_output(worker, block, i);
        prefetch_ahead(worker, buffer->store, &point, block->plan->row_axis, block->rows.size, 0);
    }
}

void warm_epilogue_lines(Worker *worker, const MmaBlock *block) {
    const Contraction *plan = block->plan;
    for (int a = 0; a < COUNT_OF(plan->warmed) && plan->warmed[a]; a++) {
        int bytes = plan->lanes * element_bytes(plan->warmed[a]->tensor->type);
        for (int i = 0; i < outputs_of(block).count; i++) {
            Point point = nth_output(worker, block, i);
            if (i % block->width * bytes % CPU_LINE_BYTES == 0)
                prefetch_ahead(worker, plan->warmed[a], &point, plan->column_axis, 0, 0);
        }
    }
}

static void write_sums(Worker *worker, const MmaBlock *block, Node *const *sums) {
    for (int i = 0; i < outputs_of(block).count; i++) {
        Point point = nth_output(worker, block, i);
        write_value(worker, result_of(block->op), &point, sums[i]);
    }
}

static void write_epilogue(Worker *worker, const MmaBlock *block, Node *const *sums) {
    Lowering *lowering = worker->lowering;
    const Op *store = worker->program->buffers[result_of(block->op)->id]->store;
    for (int i = 0; i < outputs_of(block).count; i++) {
        Point point = nth_output(worker, block, i);
        worker->sums = sums[i];
        Node *value =
            spread(lowering, lower_element(lowering, operand(store, 0), &point), point.lanes);
        worker->sums = NULL;
        store_to_tensor(worker, store, &point, value);
    }
    forget_elements(lowering);
}

void write_outputs(Worker *worker, const MmaBlock *block, Node *const *sums) {
    const Value *finished = worker->program->steps[block->op->id].finishes;
    const Span *rounds =
        finished && finished->op != block->op ? finished->op->counters.items[0].span : NULL;
    const SpanPlan *tiles = rounds ? &worker->lowering->plan->spans[rounds->id] : NULL;
    if (!tiles || (tiles->exact && tiles->count <= tiles->size)) {
        (finished ? write_epilogue : write_sums)(worker, block, sums);
        return;
    }
    begin_if(worker->writer, is_last_tile(worker, rounds));
    write_epilogue(worker, block, sums);
    begin_else(worker->writer);
    write_sums(worker, block, sums);
    end_block(worker->writer);
}
