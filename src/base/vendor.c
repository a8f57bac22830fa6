#include "base/vendor.h"

#include <dlfcn.h>
#include <string.h>

const char *load_vendor_library(const char *file, const char *const *symbols, int count,
                                void *functions) {
    /* Never closed: drivers start threads and register exit handlers. Bound at once, so that no
     * library that comes later can stand in for its symbols. */
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return dlerror();
    for (int i = 0; i < count; i++) {
        void *function = dlsym(library, symbols[i]);
        if (!function)
            return dlerror();
        memcpy((char *)functions + (size_t)i * sizeof function, (const void *)&function,
               sizeof function);
    }
    return NULL;
}
