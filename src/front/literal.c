/* The value of a number as Python spells it, whatever the process's locale. */
#include "front/lexer.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

static const char malformed[] = "this is not a number";

static int digit_value(char character) {
    if (character >= '0' && character <= '9')
        return character - '0';
    int letter = character | 0x20;
    return letter >= 'a' && letter <= 'f' ? letter - 'a' + 10 : 16;
}

/* Copies digits, between which single underscores may stand, and counts them. */
static int take_digits(const char **at, int base, Text *digits) {
    int count = 0;
    for (;; count++) {
        const char *next = *at + (count && **at == '_');
        if (digit_value(*next) >= base)
            return count;
        text_append(digits, next, 1);
        *at = next + 1;
    }
}

static bool digits_value(const char *digits, int base, uint64_t *value) {
    *value = 0;
    for (; *digits; digits++)
        if (__builtin_mul_overflow(*value, (uint64_t)base, value) ||
            __builtin_add_overflow(*value, (uint64_t)digit_value(*digits), value))
            return false;
    return true;
}

static const char *read_integer(Context *context, const char *at, int base, Number *number) {
    Text digits = {.context = context};
    if (!take_digits(&at, base, &digits) || *at)
        return malformed;
    if (!digits_value(digits.data, base, &number->bits))
        return "this integer does not fit 64 bits";
    if (base == 10 && digits.data[0] == '0' && number->bits)
        return "a decimal integer cannot start with 0";
    number->type = number->bits > INT64_MAX ? TYPE_U64 : TYPE_I64;
    return NULL;
}

static bool read_exponent(Context *context, const char **at, int64_t *exponent) {
    bool negative = **at == '-';
    *at += negative || **at == '+';
    Text digits = {.context = context};
    if (!take_digits(at, 10, &digits))
        return false;
    uint64_t value;
    bool huge = !digits_value(digits.data, 10, &value) || value > INT32_MAX;
    *exponent = (negative ? -1 : 1) * (huge ? INT32_MAX : (int64_t)value);
    return true;
}

/* strtod gets the digits without their point, which is the part that a locale changes. */
static const char *read_float(Context *context, const char *at, Number *number) {
    Text digits = {.context = context};
    int whole = take_digits(&at, 10, &digits), fraction = 0;
    if (*at == '.') {
        at++;
        fraction = take_digits(&at, 10, &digits);
    }
    int64_t exponent = 0;
    if (*at == 'e' || *at == 'E') {
        at++;
        if (!read_exponent(context, &at, &exponent))
            return malformed;
    }
    if (*at || !(whole + fraction))
        return malformed;
    text_print(&digits, "e%lld", (long long)(exponent - fraction));
    *number = (Number){TYPE_F64, bits_from_double(strtod(digits.data, NULL), TYPE_F64)};
    return NULL;
}

const char *read_literal(Context *context, const char *text, Number *number) {
    if (!strcmp(text, "True") || !strcmp(text, "False")) {
        *number = (Number){TYPE_BOOL, text[0] == 'T'};
        return NULL;
    }
    int prefix = text[0] == '0' ? text[1] | 0x20 : 0;
    int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    if (base != 10)
        return read_integer(context, text + 2 + (text[2] == '_'), base, number);
    return strpbrk(text, ".eE") ? read_float(context, text, number)
                                : read_integer(context, text, base, number);
}
