/* Scans go along their axis in order, with a row of their own in each lane. */
#include "lower/cpu/worker.h"

static Node *element_at(Worker *worker, const Op *op, int index, const Point *point) {
    return spread(worker->lowering, lower_element(worker->lowering, operand(op, index), point),
                  point->lanes);
}

static void scan_rows(Worker *worker, const Point *points, int width, void *data) {
    Lowering *lowering = worker->lowering;
    Writer *writer = worker->writer;
    const Op *op = data;
    int count = op->operands.count;
    Node **variables = NEW_ARRAY(lowering->context, Node *, 4 * count);
    Node **arguments = variables + count, **results = arguments + 2 * count;
    Point point = points[0];
    (void)width;
    for (int i = 0; i < count; i++) {
        Node *first = element_at(worker, op, i, &point);
        variables[i] = put_variable(writer, first);
        write_value(worker, op->results.items[i], &point, first);
    }
    Node *one = put_i64(writer, 1);
    Node *length = axis_length(lowering, result_of(op)->shape.axes[op->index]);
    point.at[op->index] = uniform(begin_for(writer, one, length, one));
    for (int i = 0; i < count; i++) {
        arguments[i] = put_get(writer, variables[i]);
        arguments[count + i] = element_at(worker, op, i, &point);
    }
    lower_scalar_region(lowering, op->regions[0], arguments, results);
    for (int i = 0; i < count; i++) {
        put_set(writer, variables[i], results[i]);
        write_value(worker, op->results.items[i], &point, results[i]);
    }
    end_block(writer);
}

void lower_cpu_scan(Worker *worker, const Op *op) {
    const Shape *shape = &result_of(op)->shape;
    Point origin = origin_point(worker);
    if (tile_elements(worker->lowering->plan, shape))
        for_points(worker, shape, all_axes(shape) & ~axis_bit(op->index),
                   worker->program->steps[op->id].nest, &origin, scan_rows, (void *)op);
}
