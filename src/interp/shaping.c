/* Operations that make tiles or rearrange them. */
#include "interp/machine.h"

void run_array(Machine *machine, const Op *op) {
    const Value *result = result_of(op);
    Box box = box_of(machine, &result->shape);
    Bits *cells = make_tile(machine, tile_of(machine, result), &box);
    int64_t count = box_elements(&box);
    for (int64_t i = 0; i < count; i++)
        cells[i] = op->data[i];
    convert_cells(cells, count, result->type, held_type(machine, result->type));
}

void run_iota(Machine *machine, const Op *op) {
    Box box = box_of(machine, &result_of(op)->shape);
    Bits *cells = make_tile(machine, tile_of(machine, result_of(op)), &box);
    for (int64_t i = 0; i < box.lengths[0]; i++)
        cells[i] = (Bits)i;
}

void run_view(Machine *machine, const Op *op) {
    const Value *source = operand(op, 0);
    share_value(machine, result_of(op), source);
    Tile *view = tile_of(machine, result_of(op));
    memset(view->strides, 0, sizeof view->strides);
    for (int a = 0; a < source->shape.rank; a++)
        if (op->axes[a] >= 0)
            view->strides[op->axes[a]] += tile_of(machine, source)->strides[a];
}

void run_reshape(Machine *machine, const Op *op) {
    Tile *result = tile_of(machine, result_of(op));
    Box box = box_of(machine, &result_of(op)->shape);
    make_dense(machine, result, operand(op, 0));
    memset(result->strides, 0, sizeof result->strides);
    row_major_strides(&box, result->strides);
}

void run_concatenate(Machine *machine, const Op *op) {
    Tile *result = tile_of(machine, result_of(op));
    Box whole = box_of(machine, &result_of(op)->shape);
    Bits *cells = make_tile(machine, result, &whole);
    if (box_elements(&whole) == 0)
        return;
    for (int k = 0; k < op->operands.count; k++) {
        Box part = box_of(machine, &operand(op, k)->shape);
        copy_cells(&part, cells, result->strides, tile_of(machine, operand(op, k)));
        cells += part.lengths[op->index] * result->strides[op->index];
    }
}
