/* A vendor's library, found at run time so that tilec builds and starts without it.
 *
 * A list of functions is a macro that applies its argument to (name, symbol, result, parameters).
 * With VENDOR_MEMBER it gives a struct of pointers, and with VENDOR_SYMBOL the names that fill it.
 */
#ifndef TILEC_BASE_VENDOR_H
#define TILEC_BASE_VENDOR_H

/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declarator. */
#define VENDOR_MEMBER(name, symbol, result, parameters) result(*name) parameters;
#define VENDOR_SYMBOL(name, symbol, result, parameters) #symbol,

/* Opens a library for the life of the process, and fills `functions` with the `count` symbols.
 * Returns NULL, or why it could not, which is valid until this thread next loads a library. */
const char *load_vendor_library(const char *file, const char *const *symbols, int count,
                                void *functions);

#endif
