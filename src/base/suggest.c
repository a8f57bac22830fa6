#include "base/suggest.h"

#include "base/integer.h"
#include "base/text.h"

#include <ctype.h>
#include <string.h>

/* An edit costs more than a change of case. */
enum { LONGEST_NAME = 128, CASE_COST = 1, EDIT_COST = 4 };

static int64_t change_cost(char from, char to) {
    if (from == to)
        return 0;
    return tolower((unsigned char)from) == tolower((unsigned char)to) ? CASE_COST : EDIT_COST;
}

/* The cost of the insertions, deletions, changes and swaps of neighbours that turn a into b. */
static int64_t edit_distance(const char *a, int a_length, const char *b, int b_length) {
    int64_t rows[3][LONGEST_NAME + 1] = {{0}};
    for (int i = 0; i <= a_length; i++) {
        int64_t *row = rows[i % 3], *above = rows[(i + 2) % 3], *two_above = rows[(i + 1) % 3];
        for (int j = 0; j <= b_length; j++) {
            if (!i || !j) {
                row[j] = (i + j) * EDIT_COST;
                continue;
            }
            row[j] = smaller(smaller(above[j], row[j - 1]) + EDIT_COST,
                             above[j - 1] + change_cost(a[i - 1], b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                row[j] = smaller(row[j], two_above[j - 2] + EDIT_COST);
        }
    }
    return rows[a_length % 3][b_length];
}

const char *suggest_name(Context *context, const char *wrong, const char *const *names, int count) {
    int length = (int)strnlen(wrong, LONGEST_NAME + 1);
    const char *nearest = NULL;
    int64_t least = ((length + 1) / 3 + 1) * EDIT_COST;
    for (int i = 0; i < count && length <= LONGEST_NAME; i++) {
        int other = (int)strnlen(names[i], LONGEST_NAME + 1);
        int64_t distance =
            other > LONGEST_NAME ? INT64_MAX : edit_distance(wrong, length, names[i], other);
        if (distance < least) {
            least = distance;
            nearest = names[i];
        }
    }
    return nearest ? format_string(context, "did you mean `%s`?", nearest) : NULL;
}
