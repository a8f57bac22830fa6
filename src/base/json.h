/* Writing JSON strings. */
#ifndef TILEC_BASE_JSON_H
#define TILEC_BASE_JSON_H

#include "base/text.h"

/* Appends `string` in quotes, or null. A byte that is not part of valid UTF-8 becomes U+FFFD. */
void text_quote(Text *text, const char *string);

#endif
