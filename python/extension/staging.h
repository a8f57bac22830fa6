/* Runs a kernel whose `target` is a GPU on tensors in the host's memory, by way of copies. */
#ifndef TILEC_EXTENSION_STAGING_H
#define TILEC_EXTENSION_STAGING_H

#include "arguments.h"

/* The host's bytes that one tensor spans, or several that overlap and so must share a copy. */
typedef struct {
    char *start, *end;
    void *copy;
} Stage;

bool needs_staging(const Arguments *arguments);
/* Needs no GIL. `stages` has room for one for each argument. */
tilec_status launch_staged(Arguments *arguments, Stage *stages);

#endif
