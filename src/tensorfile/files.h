/* Whole files. Writing is all or nothing: nobody ever finds part of a file under its name. */
#ifndef TILEC_TENSORFILE_FILES_H
#define TILEC_TENSORFILE_FILES_H

#include "base/text.h"

#include <stdio.h>

typedef struct {
    const char *path;
    void (*write)(Context *context, FILE *stream, const void *data);
    const void *data;
} OutputFile;

/* It refers to `text`, which is read when the file is written. */
OutputFile text_file(const char *path, const Text *text);

/* No file takes its name until all are complete. Missing folders are made. */
void write_files(Context *context, const OutputFile *files, int count);
void write_bytes(Context *context, const char *path, const void *bytes, size_t length);
void make_folders(Context *context, const char *path);

/* A NUL follows the bytes. Fails if there are more than `limit`. */
Text read_bytes(Context *context, const char *path, size_t limit);

bool has_suffix(const char *path, const char *suffix);
/* Splits FILE or FILE:PART, either of which may hold colons, by looking for the file. Without a
 * part, `*part` is NULL. */
const char *split_path(Context *context, const char *text, const char **part);

/* Fails with "PATH: cannot ACTION: " and what errno says. */
_Noreturn void fail_on_file(Context *context, const char *path, const char *action);

#endif
