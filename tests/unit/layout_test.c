#include "support.h"

#include "plan/group/layout.h"
#include "target/gpu.h"

/* Counts each element's owners, and checks that its register can be found again. */
static void check_owners(Context *context, const ThreadLayout *layout, const Extents *extents) {
    assert_int_equal(extents->rank, 2);
    assert_true(layout_covers(layout, extents));
    int *owners = NEW_ARRAY(context, int, extents->at[0] * extents->at[1]);
    for (int thread = 0; thread < 1 << layout->threads.count; thread++) {
        for (int index = 0; index < register_count(layout); index++) {
            int64_t offsets[2], at[2];
            for (int axis = 0; axis < 2; axis++) {
                offsets[axis] = digits_value(&layout->registers, axis, index);
                at[axis] = offsets[axis] + digits_value(&layout->threads, axis, thread);
            }
            assert_int_equal(register_at(layout, 2, offsets), index);
            if (at[0] >= extents->at[0] || at[1] >= extents->at[1])
                continue;
            assert_true(register_is_live(layout, extents, index));
            owners[at[0] * extents->at[1] + at[1]] += !((uint32_t)thread & copying_threads(layout));
        }
    }
    for (int i = 0; i < extents->at[0] * extents->at[1]; i++)
        assert_int_equal(owners[i], 1);
}

static const MatrixUnit *unit_for(ElementType type) {
    Gpu gpu;
    assert_true(gpu_named(DEVICE_CUDA, "sm_90a", &gpu));
    while (gpu.units.items->left != type)
        gpu.units.items++;
    return gpu.units.items;
}

static Product product_of(int row_bits, int column_bits, int thread_bits, bool by_rows) {
    Product product = {.thread_bits = thread_bits, .by_rows = by_rows};
    for (int bit = 0; bit < row_bits; bit++)
        push_digit(&product.rows, 0, bit);
    for (int bit = 0; bit < column_bits; bit++)
        push_digit(&product.columns, 1, bit);
    return product;
}

CONTEXT_TEST(every_element_has_one_owner) {
    static const int64_t lengths[] = {1, 3, 16, 80};
    for (int i = 0; i < 16 * 4; i++) {
        Extents extents = {2, {lengths[i % 4], lengths[i / 4 % 4]}};
        int thread_bits = 5 + i / 16, rows = bits_for(extents.at[0]),
            columns = bits_for(extents.at[1]);
        for (int choice = 0; choice < 2; choice++) {
            ThreadLayout layout = blocked_layout(&extents, choice, 2, thread_bits, 10);
            check_owners(context, &layout, &extents);
            Product product = product_of(rows, columns, thread_bits, choice);
            layout = scalar_product_layout(&product, 2, 2, 10);
            check_owners(context, &layout, &extents);
            product =
                product_of(rows < 4 ? 4 : rows, columns < 3 ? 3 : columns, thread_bits, choice);
            layout = matrix_product_layout(&product, unit_for(TYPE_F16));
            check_owners(context, &layout, &extents);
        }
    }
}

CONTEXT_TEST(a_large_tile_is_covered_by_blocks) {
    Extents extents = {2, {3, 100000}};
    ThreadLayout layout = blocked_layout(&extents, 1, 2, 8, 4);
    int axis;
    assert_false(layout_covers(&layout, &extents));
    assert_int_equal(block_length(&layout, 1), 4096);
    assert_int_equal(layout_reach(&layout, 1, 100000), 25 * 4096);
    assert_int_equal(layout_vector(&layout, &axis), 4);
    assert_int_equal(axis, 1);
    (void)context;
}

/* The PTX manual's figure of wgmma's accumulators. */
CONTEXT_TEST(sums_lie_where_the_instruction_puts_them) {
    Product product = product_of(7, 8, 8, true);
    ThreadLayout layout = matrix_product_layout(&product, unit_for(TYPE_F16));
    for (int thread = 0; thread < 256; thread++) {
        for (int index = 0; index < 128; index++) {
            assert_int_equal(digits_value(&layout.threads, 0, thread) +
                                 digits_value(&layout.registers, 0, index),
                             thread / 32 * 16 + thread % 32 / 4 + index / 2 % 2 * 8);
            assert_int_equal(digits_value(&layout.threads, 1, thread) +
                                 digits_value(&layout.registers, 1, index),
                             index / 4 * 8 + thread % 4 * 2 + index % 2);
        }
    }
    (void)context;
}

CONTEXT_TEST(sums_are_a_left_factor_of_halves_but_not_of_bytes) {
    Product product = product_of(7, 6, 7, true);
    ThreadLayout sums = matrix_product_layout(&product, unit_for(TYPE_F16));
    ThreadLayout halves = fragment_layout(&product, unit_for(TYPE_F16), 0, 1);
    ThreadLayout bytes = fragment_layout(&product, unit_for(TYPE_I8), 0, 1);
    assert_true(same_threads(&sums, &halves));
    assert_false(same_threads(&sums, &bytes));
    (void)context;
}

CONTEXT_TEST(transposing_and_back_changes_nothing) {
    Extents extents = {2, {16, 80}}, transposed = {2, {80, 16}};
    AxisMap swap = {2, {1, 0}};
    ThreadLayout layout = blocked_layout(&extents, 1, 2, 7, 6);
    ThreadLayout there = project_layout(&layout, &swap), back = embed_layout(&there, &swap);
    check_owners(context, &there, &transposed);
    assert_false(same_threads(&layout, &there));
    assert_memory_equal(&layout, &back, sizeof layout);
}

CONTEXT_TEST(a_format_gives_each_element_its_own_place) {
    static const int64_t lengths[] = {3, 16, 40, 96, 128};
    for (int i = 0; i < 5 * 3 * 2; i++) {
        Extents extents = {3, {3, 5, lengths[i % 5]}};
        int bytes = 1 << i / 5 % 3;
        Format format = (i < 15 ? padded_format : swizzled_format)(&extents, 2, bytes);
        bool *taken = NEW_ARRAY(context, bool, format_bytes(&format));
        for (int n = 0; n < 15 * extents.at[2]; n++) {
            int64_t offset = format_offset(&format, (int64_t[]){n % 3, n / 3 % 5, n / 15});
            assert_in_range(offset, 0, format_bytes(&format) / bytes - 1);
            assert_false(taken[offset]);
            taken[offset] = true;
        }
    }
}

/* The hardware xors the bits of a byte's address from 4 up with those from 7 up. */
CONTEXT_TEST(swizzles_are_the_hardwares_and_spread_a_column_over_the_banks) {
    for (int64_t bytes = 32; bytes <= 128; bytes *= 2) {
        Format format = swizzled_format(&(Extents){2, {16, bytes / 2}}, 1, 2);
        assert_int_equal(format.swizzle_bytes, bytes);
        for (int64_t column = 0; column < bytes / 2; column++) {
            unsigned chunks = 0;
            for (int64_t row = 0; row < 8; row++) {
                int64_t plain = row * bytes + 2 * column;
                int64_t address = 2 * format_offset(&format, (int64_t[]){row, column});
                assert_int_equal(address, plain ^ (plain >> 3 & (bytes - 16)));
                chunks |= 1U << address / 16 % 8;
            }
            assert_int_equal(chunks, 0xff);
        }
    }
    (void)context;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_element_has_one_owner),
        cmocka_unit_test(a_large_tile_is_covered_by_blocks),
        cmocka_unit_test(sums_lie_where_the_instruction_puts_them),
        cmocka_unit_test(sums_are_a_left_factor_of_halves_but_not_of_bytes),
        cmocka_unit_test(transposing_and_back_changes_nothing),
        cmocka_unit_test(a_format_gives_each_element_its_own_place),
        cmocka_unit_test(swizzles_are_the_hardwares_and_spread_a_column_over_the_banks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
