#include "base/json.h"

/* The length of the well-formed UTF-8 sequence of two bytes or more at `at`, or 0. */
static int sequence_length(const unsigned char *at) {
    if (at[0] < 0xC2 || at[0] > 0xF4)
        return 0;
    int length = at[0] < 0xE0 ? 2 : at[0] < 0xF0 ? 3 : 4;
    int least = at[0] == 0xE0 ? 0xA0 : at[0] == 0xF0 ? 0x90 : 0x80;
    int most = at[0] == 0xED ? 0x9F : at[0] == 0xF4 ? 0x8F : 0xBF;
    if (at[1] < least || at[1] > most)
        return 0;
    for (int i = 2; i < length; i++)
        if ((at[i] & 0xC0) != 0x80)
            return 0;
    return length;
}

void text_quote(Text *text, const char *string) {
    if (!string) {
        text_print(text, "null");
        return;
    }
    text_print(text, "\"");
    for (const unsigned char *at = (const unsigned char *)string; *at;) {
        int length = *at < 0x80 ? 1 : sequence_length(at);
        if (*at == '"' || *at == '\\' || *at == '\n')
            text_print(text, "\\%c", *at == '\n' ? 'n' : *at);
        else if (*at < ' ' || !length)
            text_print(text, "\\u%04x", length ? *at : 0xFFFD);
        else
            text_append(text, (const char *)at, (size_t)length);
        at += length ? length : 1;
    }
    text_print(text, "\"");
}
