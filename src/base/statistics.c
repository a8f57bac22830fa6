#include "base/statistics.h"

#include "base/text.h"

#include <stdlib.h>

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double median_of(Context *context, const double *values, int64_t count) {
    double *sorted = duplicate(context, values, (size_t)count, sizeof *values);
    qsort(sorted, (size_t)count, sizeof *sorted, compare_doubles);
    return (sorted[(count - 1) / 2] + sorted[count / 2]) / 2;
}

const char *format_duration(Context *context, double microseconds) {
    static const char *const units[] = {"ns", "us", "ms", "s"};
    double value = microseconds * 1e3;
    int unit = 0;
    for (; value >= 1e3 && unit < COUNT_OF(units) - 1; unit++)
        value /= 1e3;
    return format_string(context, "%.*f %s", value < 10 ? 2 : 1, value, units[unit]);
}
