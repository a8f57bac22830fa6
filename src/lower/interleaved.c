#include "lower/interleaved.h"

#include "analysis/integers.h"
#include "base/integer.h"
#include "lower/patterns.h"

enum { MOST_FIELDS = 4, WORD_BYTES = 4, HALF_AVX_BYTES = 16 };

static bool is_multiple(Form form, int64_t of) {
    for (int i = 0; i < form.count; i++)
        if (form.terms[i].factor % of)
            return false;
    return !is_void(form) && form.constant % of == 0;
}

void find_field(Lowering *lowering, const Op *load, Lanes last, Address *address) {
    int64_t step = address->offset.step, place = 0;
    if (step < 2 || step > MOST_FIELDS || (last.step && last.step != step) ||
        !is_multiple(indexed_extent(lowering->plan->analysis, load, load->tensor->rank - 1), step))
        return;
    /* LLVM turns the blends of bytes into more shuffles than it started with. */
    if (step % 2 && element_bytes(load->tensor->type) == 1)
        return;
    const Node *index = last.node;
    bool shifted = index->code == LOOP_ADD && known_integer(index->operands[1], &place) &&
                   is_aligned(index->operands[0], step);
    if (!shifted && !known_integer(index, &place)) {
        if (!is_aligned(index, step))
            return;
        place = 0;
    }
    address->has_field = true;
    address->field = (int)((place % step + step) % step);
}

/* The records, as `count` vectors. Each group of `block` lanes holds records of its own, so that no
 * shuffle has to cross between the groups. */
typedef struct {
    Node *vectors[MOST_FIELDS];
    int count, lanes, block;
} Records;

static Records load_records(Writer *writer, Node *pointer, Node *mask, Records records) {
    int block = records.block, picks[MAX_LANES];
    for (int lane = 0; lane < records.lanes; lane++)
        picks[lane] = lane;
    for (int i = 0; i < records.count; i++) {
        Node *halves[2] = {0};
        for (int half = 0; half * block < records.lanes; half++) {
            Node *start = put_i64(writer, (int64_t)(half * records.count + i) * block);
            halves[half] = put_load(writer, put_offset(writer, pointer, start), block, mask);
        }
        records.vectors[i] =
            halves[1] ? put_shuffle(writer, halves[0], halves[1], records.lanes, picks) : halves[0];
    }
    return records;
}

/* Each round keeps the even or the odd elements. */
static Node *pick_by_halving(Writer *writer, Records records, int field) {
    int block = records.block, picks[MAX_LANES];
    for (int count = records.count; count > 1; count /= 2, field /= 2) {
        for (int lane = 0; lane < records.lanes; lane++) {
            int place = 2 * (lane % block) + field % 2;
            picks[lane] = place / block * records.lanes + lane - lane % block + place % block;
        }
        for (int i = 0; i < count; i += 2)
            records.vectors[i / 2] = put_shuffle(writer, records.vectors[i], records.vectors[i + 1],
                                                 records.lanes, picks);
    }
    return records.vectors[0];
}

/* With an odd number of fields, each lane holds the wanted one in exactly one of the vectors. */
static Node *pick_by_blending(Writer *writer, Records records, int field) {
    int lanes = records.lanes, picks[MAX_LANES];
    Node *blend = records.vectors[0];
    for (int i = 1; i < records.count; i++) {
        for (int lane = 0; lane < lanes; lane++)
            picks[lane] = (i * lanes + lane) % records.count == field ? lanes + lane : lane;
        blend = put_shuffle(writer, blend, records.vectors[i], lanes, picks);
    }
    for (int lane = 0; lane < lanes; lane++)
        picks[lane] = (lane * records.count + field) % lanes;
    return put_shuffle(writer, blend, blend, lanes, picks);
}

/* Narrow neighbours are taken together, as a word, from which a shift gets the field. */
Node *load_field(Lowering *lowering, const Address *address, int lanes) {
    Writer *writer = lowering->writer;
    ElementType type = address->base->kind.element;
    int step = (int)address->offset.step, bytes = element_bytes(type);
    int joined = step % 2 ? 1 : (int)larger(1, smaller(step, WORD_BYTES / bytes));
    Node *pointer =
        put_offset(writer, pointer_to_lane(writer, address, 0), put_i64(writer, -address->field));
    if (joined > 1)
        pointer = put_retype(writer, pointer, integer_type(joined * bytes, false));
    Records records = {.count = step / joined, .lanes = lanes, .block = lanes};
    if (records.count % 2 == 0 && lanes * joined * bytes == 2 * HALF_AVX_BYTES &&
        lowering->plan->target->cpu.vector_bytes == 2 * HALF_AVX_BYTES)
        records.block /= 2;
    records = load_records(writer, pointer, address->mask, records);
    Node *value =
        (step % 2 ? pick_by_blending : pick_by_halving)(writer, records, address->field / joined);
    if (joined == 1)
        return value;
    value = put_with(writer, LOOP_SHIFT_RIGHT, value, 8L * bytes * (address->field % joined));
    return put_retype(writer, put_convert(writer, value, integer_type(bytes, false)), type);
}
