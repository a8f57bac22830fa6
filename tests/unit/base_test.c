#include "support.h"

#include "base/list.h"
#include "base/table.h"
#include "base/text.h"

#include <string.h>

CONTEXT_TEST(lists_and_tables_keep_what_was_put) {
    LIST(int) numbers = {0};
    for (int i = 0; i < 1000; i++)
        PUSH(context, numbers, i * i);
    Table table = {0};
    for (int i = 0; i < 1000; i++)
        table_put(context, &table, &i, sizeof i, &numbers.items[i]);
    for (int i = 0; i < 1000; i++)
        assert_int_equal(*(int *)table_get(&table, &i, sizeof i), i * i);
    assert_null(table_get(&table, "absent", 6));
}

static void fail_there(Context *context, void *position) {
    FAIL_HINT(context, *(Position *)position, "do this", "bad %s", "thing");
}

CONTEXT_TEST(an_error_shows_its_line_with_a_caret) {
    Source source = {"a.tile", "first\n\té = x\n"};
    context->source = &source;
    assert_false(context_try(context, fail_there, &(Position){2, 6}));
    assert_string_equal(context->message,
                        "a.tile:2:6: error: bad thing\n\té = x\n\t    ^\nhint: do this");
    context->source = NULL;
}

CONTEXT_TEST(a_long_line_is_cut_round_the_column) {
    Source source = {"a.tile", format_string(context, "%5000s%5000s", "X", "")};
    context->source = &source;
    assert_false(context_try(context, fail_there, &(Position){1, 5000}));
    const char *line = strchr(context->message, '\n') + 1;
    const char *carets = strchr(line, '\n') + 1;
    assert_int_equal(carets - line, 201);
    assert_int_equal(strchr(line, 'X') - line, strchr(carets, '^') - carets);
    context->source = NULL;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lists_and_tables_keep_what_was_put),
        cmocka_unit_test(an_error_shows_its_line_with_a_caret),
        cmocka_unit_test(a_long_line_is_cut_round_the_column),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
