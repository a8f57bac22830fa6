#include "grad/gathers.h"

enum { MOST_FACTORS = 8 };

typedef struct {
    Value *items[MOST_FACTORS];
    int count;
} Factors;

static void add_factors(Factors *factors, Value *value) {
    if (!value)
        return;
    if (defined_by(value, OP_MULTIPLY) && factors->count < MOST_FACTORS / 2 &&
        !defined_by(operand(value->op, 1), OP_MULTIPLY)) {
        factors->items[factors->count++] = operand(value->op, 1);
        add_factors(factors, operand(value->op, 0));
    } else {
        factors->items[factors->count++] = value;
    }
}

/* The one factor that `whole` has beside those of `part`, or NULL. */
static Value *remaining_factor(Value *whole, Value *part) {
    Factors all = {0}, taken = {0};
    add_factors(&all, whole);
    add_factors(&taken, part);
    for (int i = 0; i < taken.count; i++) {
        int place = 0;
        while (place < all.count && all.items[place] != taken.items[i])
            place++;
        if (place == all.count)
            return NULL;
        all.items[place] = all.items[--all.count];
    }
    return all.count == 1 ? all.items[0] : NULL;
}

static Level level_of_bit(const Nest *nest, Counters bit) {
    return bit ? nest->levels.items[__builtin_ctzll(bit)] : (Level){0};
}

/* `m // weight % count`, where either operation may be missing. */
static bool find_digit(const Nest *nest, Value *digit, Coordinate *coordinate) {
    Value *index = coordinate->digit = digit;
    if (defined_by(index, OP_MODULO)) {
        coordinate->count = operand(index->op, 1);
        index = operand(index->op, 0);
    }
    if (defined_by(index, OP_FLOOR_DIVIDE)) {
        coordinate->weight = operand(index->op, 1);
        index = operand(index->op, 0);
    }
    coordinate->level = level_of_bit(nest, plain_counter(nest, index, false));
    if (!coordinate->level.loop || index == digit || index->shape.rank != 1)
        return false;
    if (!coordinate->count)
        coordinate->count = remaining_factor(level_stop(coordinate->level), coordinate->weight);
    return coordinate->count && !is_inside(coordinate->count, nest->program) &&
           !(coordinate->weight && is_inside(coordinate->weight, nest->program));
}

static bool find_coordinate(const Nest *nest, const Value *index, Counters taps,
                            Coordinate *found) {
    Sum sum = index_as_sum(index);
    int moving = -1;
    for (int i = 0; !sum.failed && i < sum.count; i++) {
        const Value *value = sum.items[i].value;
        if (is_scalar(value) && !(dependence_of(nest, value).counters & ~taps))
            continue;
        if (moving >= 0 || sum.items[i].factor != 1 || value->shape.rank > 1)
            return false;
        moving = i;
    }
    if (moving < 0)
        return false;
    Summand own = sum.items[moving];
    sum.items[moving] = sum.items[--sum.count];
    *found = (Coordinate){sum, .tile_axis = is_scalar(own.value) ? NO_AXIS : own.axes[0]};
    if (defined_by(own.value, OP_IOTA) && !own.value->shape.axes[0].span)
        return !sum.count && !sum.constant;
    const Value *counter = own.beginning ? own.beginning : own.value;
    if (counter->op) {
        bool is_digit = find_digit(nest, (Value *)own.value, found);
        found->tile_axis = found->weight ? NO_AXIS : found->tile_axis;
        return is_digit && is_number(level_start(found->level), 0);
    }
    found->level = (Level){counter->region->owner, counter->index};
    if (found->level.index >= found->level.loop->counters.count)
        return false;
    found->count = level_stop(found->level);
    Counter model = level_counter(found->level);
    return model.step == 1 && !model.span == !own.beginning &&
           is_number(level_start(found->level), 0);
}

static bool same_level(Level a, Level b) {
    return a.loop == b.loop && a.index == b.index;
}

/* Whether the coordinates of one counter are all its digits, once each. */
static bool make_up_counter(const Gather *gather, Level level) {
    const Coordinate *coordinates = gather->coordinates, *last = NULL;
    int rank = gather->site->tensor->rank, left = 0;
    for (int axis = 0; axis < rank; axis++)
        left += same_level(coordinates[axis].level, level);
    for (; left > 0; left--) {
        const Coordinate *next = NULL;
        for (const Coordinate *each = coordinates; each < coordinates + rank; each++)
            if (same_level(each->level, level) &&
                (last ? each->weight && remaining_factor(each->weight, last->weight) == last->count
                      : !each->weight))
                next = each;
        if (!next)
            return false;
        last = next;
    }
    return last &&
           (!last->digit || remaining_factor(level_stop(level), last->weight) == last->count);
}

static bool is_extent(const Function *function, const Tensor *tensor, int axis,
                      const Value *value) {
    if (tensor->scratch)
        return operand(tensor->scratch, axis) == value;
    const Extent *extent = function->signature->parameters[tensor->parameter].extents[axis];
    if (extent->kind != EXTENT_DIMENSION)
        return extent->kind == EXTENT_LITERAL && is_number(value, extent->value);
    return defined_by(value, OP_DIMENSION)
               ? value->op->index == extent->value
               : is_number(value, function->instance.pinned[extent->value]);
}

/* Whether a factor of the term is loaded at the coordinate, from an axis that ends where it does.
 */
static bool is_padded(const Function *function, const Nest *nest, const Value *term,
                      const Coordinate *coordinate) {
    const Op *mma = behind_views(term, NULL)->op;
    for (int side = 0; mma && mma->code == OP_MMA && is_number(operand(mma, 2), 0) && side < 2;
         side++) {
        const Op *load = behind_views(operand(mma, side), NULL)->op;
        for (int axis = 0; load && load->code == OP_LOAD && axis < load->tensor->rank; axis++) {
            const Value *index = operand(load, axis);
            if ((coordinate->digit
                     ? behind_views(index, NULL) == coordinate->digit
                     : plain_counter(nest, index, false) == counter_bit(nest, coordinate->level)) &&
                is_extent(function, load->tensor, axis, coordinate->count))
                return true;
        }
    }
    return false;
}

static bool is_shifted(const Coordinate *coordinate) {
    return coordinate->offset.count || coordinate->offset.constant;
}

const Gather *find_gather(const Function *function, const Nest *nest, const Op *site, Counters taps,
                          Counters owners) {
    Gather *gather = MAKE(nest->context, Gather, site,
                          .covers = nest->program->parent == site->tensor->scratch->parent);
    Counters found = 0;
    uint32_t tile_axes = 0;
    int masked_spans = 0;
    for (int axis = 0; axis < site->tensor->rank; axis++) {
        Coordinate *coordinate = &gather->coordinates[axis];
        const Value *extent = operand(site->tensor->scratch, axis);
        if (!find_coordinate(nest, index_operand(site, axis), taps, coordinate) ||
            (coordinate->tile_axis != NO_AXIS && tile_axes >> coordinate->tile_axis & 1))
            return NULL;
        tile_axes |= coordinate->tile_axis == NO_AXIS ? 0 : 1U << coordinate->tile_axis;
        if (!coordinate->level.loop) {
            gather->covers &=
                coordinate->tile_axis != NO_AXIS &&
                is_number(extent, accessed_shape(site)->axes[coordinate->tile_axis].length);
            continue;
        }
        found |= counter_bit(nest, coordinate->level);
        coordinate->padded = (!is_shifted(coordinate) && coordinate->count == extent) ||
                             is_padded(function, nest, operand(site, 0), coordinate);
        masked_spans += !coordinate->padded && coordinate->tile_axis != NO_AXIS;
    }
    for (Counters rest = found; rest; rest &= rest - 1)
        if (!make_up_counter(gather, level_of_bit(nest, rest)))
            return NULL;
    return found == owners && masked_spans <= 1 &&
                   tile_axes == long_axes(&(Value){.shape = *accessed_shape(site)})
               ? gather
               : NULL;
}

void open_gathering(Gathering *gathering) {
    Builder *builder = gathering->builder;
    const Op *site = gathering->gather->site;
    Value *zero = build_integer(builder, 0);
    Op *loop = open_parallel(builder);
    for (int axis = 0; axis < site->tensor->rank; axis++) {
        const Coordinate *coordinate = &gathering->gather->coordinates[axis];
        if (!coordinate->level.loop)
            continue;
        Counter model = level_counter(coordinate->level);
        if (coordinate->weight)
            model =
                (Counter){1, NULL, coordinate->digit->name ? coordinate->digit->name : model.name};
        gathering->levels[axis] =
            add_parallel_counter(builder, loop, zero, operand(site->tensor->scratch, axis), model);
        if (model.span)
            map_span(gathering->copier, model.span, level_counter(gathering->levels[axis]).span);
    }
    Shape shape = mapped_shape(gathering->copier, accessed_shape(site));
    for (int axis = 0; axis < site->tensor->rank; axis++) {
        int along = gathering->gather->coordinates[axis].tile_axis;
        Value *first = gathering->levels[axis].loop ? level_value(gathering->levels[axis]) : zero;
        gathering->indexes[axis] =
            along == NO_AXIS ? first
                             : build_view(builder,
                                          build_binary(builder, OP_ADD, first,
                                                       build_iota(builder, shape.axes[along])),
                                          &shape, &along);
    }
}

/* The coordinate of the old program that reaches the new one's first element. */
static Value *first_source(const Gathering *gathering, int axis) {
    Builder *builder = gathering->builder;
    const Sum *offset = &gathering->gather->coordinates[axis].offset;
    Value *source = build_binary(builder, OP_SUBTRACT, level_value(gathering->levels[axis]),
                                 build_integer(builder, offset->constant));
    for (int i = 0; i < offset->count; i++) {
        Value *term = gathering->obtain(gathering->data, (Value *)offset->items[i].value);
        term = build_binary(builder, OP_MULTIPLY, term,
                            build_integer(builder, offset->items[i].factor));
        source = build_binary(builder, OP_SUBTRACT, source, term);
    }
    return source;
}

Value *map_sources(Gathering *gathering) {
    Builder *builder = gathering->builder;
    Copier *copier = gathering->copier;
    const Op *site = gathering->gather->site;
    Shape shape = mapped_shape(copier, accessed_shape(site));
    Value *inside = NULL;
    for (int axis = 0; axis < site->tensor->rank; axis++) {
        const Coordinate *coordinate = &gathering->gather->coordinates[axis];
        if (!coordinate->level.loop)
            continue;
        Value *first = first_source(gathering, axis), *source = first;
        if (coordinate->tile_axis != NO_AXIS)
            source = build_binary(builder, OP_ADD, first,
                                  build_iota(builder, shape.axes[coordinate->tile_axis]));
        if (coordinate->digit) {
            Shape flat = mapped_shape(copier, &coordinate->digit->shape);
            map_value(copier, coordinate->digit, build_broadcast(builder, source, &flat));
        }
        if (coordinate->weight)
            first = build_binary(builder, OP_MULTIPLY, first, coordinate->weight);
        Value *counter = level_value(coordinate->level), *earlier = mapped_value(copier, counter);
        map_value(copier, counter,
                  earlier == counter ? first : build_binary(builder, OP_ADD, earlier, first));
        if (coordinate->padded)
            continue;
        Value *within =
            build_binary(builder, OP_AND,
                         build_binary(builder, OP_LESS_EQUAL, build_integer(builder, 0), source),
                         build_binary(builder, OP_LESS, source, coordinate->count));
        inside = inside ? build_binary(builder, OP_AND, inside, within) : within;
    }
    return inside;
}
