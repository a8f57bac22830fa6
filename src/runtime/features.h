/* Whether this processor has the instructions that some code was compiled for. */
#ifndef TILEC_RUNTIME_FEATURES_H
#define TILEC_RUNTIME_FEATURES_H

#include <stdbool.h>

/* Linux lets a process use AMX only once it has asked. Returns whether it may. */
bool request_amx(void);

/* Takes LLVM's name for a processor and its list of features ("+avx2,-sse4a"), of this machine's
 * instruction set. Returns the first that is lacking here, or NULL. Requests AMX if the list has
 * it. */
const char *missing_feature(const char *name, const char *features);

#endif
