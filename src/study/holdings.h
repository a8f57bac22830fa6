/* What a study holds outside its context's memory, so that a failure anywhere leaks nothing; and
 * JSON documents, which are most of that. */
#ifndef TILEC_STUDY_HOLDINGS_H
#define TILEC_STUDY_HOLDINGS_H

#include "base/text.h"

#include <jansson.h>

enum { JSON_FILE_LIMIT = 1 << 24 };

typedef struct {
    Context *context;
    struct Holding *newest;
} Holdings;

/* Runs `work`, then releases all that it held, newest first, whether or not it failed. */
void with_holdings(Context *context, void (*work)(Holdings *holdings, void *data), void *data);
/* Zeroed room for something that `release` will be given, also if it is still zeroed by then. */
void *hold(Holdings *holdings, size_t size, void (*release)(void *held));

/* These values stay the holdings'. Formats are jansson's; refer to other values with `O`. */
json_t *make_json(Holdings *holdings, const char *format, ...);
json_t *parse_json(Holdings *holdings, const char *name, const char *bytes, size_t length);
void append_json(Holdings *holdings, json_t *array, json_t *item);
void set_json(Holdings *holdings, json_t *object, const char *key, json_t *value);
/* Any bytes, such as a path's: those that are not UTF-8 are replaced. */
json_t *json_of_text(Holdings *holdings, const char *text);
json_t *json_of_texts(Holdings *holdings, const char *const *texts, int count);

/* Fails, citing `name`, if the value does not have the format. */
void unpack_json(Context *context, const char *name, json_t *value, const char *format, ...);
const char *json_text(Context *context, const json_t *value, size_t flags);

#endif
