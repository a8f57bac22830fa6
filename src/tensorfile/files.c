#include "tensorfile/files.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

void fail_on_file(Context *context, const char *path, const char *action) {
    fail(context, FAULT_ARGUMENT, NOWHERE, NULL, "%s: cannot %s: %s", path, action,
         strerror(errno));
}

void make_folders(Context *context, const char *path) {
    size_t length = strlen(path);
    for (size_t end = 1; end <= length; end++) {
        if (end < length && path[end] != '/')
            continue;
        const char *folder = copy_string(context, path, end);
        struct stat status;
        if (!mkdir(folder, 0777))
            continue;
        int cause = errno;
        if (!stat(folder, &status) && S_ISDIR(status.st_mode))
            continue;
        errno = cause;
        fail_on_file(context, folder, "make this folder");
    }
}

typedef struct {
    const OutputFile *files;
    int count;
    const char **drafts; /* by file, from when it is made until it is renamed */
    FILE *stream;
} Writing;

static const char *draft_name(Context *context, const char *folder, int attempt) {
    return format_string(context, "%s.tilec-%d-%d", folder, getpid(), attempt);
}

/* Where the system allows, a draft has no name until it is whole, so even a kill leaves no part. */
static void open_draft(Context *context, Writing *writing, int index, const char *folder) {
    int descriptor = access("/proc/self/fd", X_OK)
                         ? -1
                         : open(*folder ? folder : ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    if (descriptor >= 0 && !(writing->stream = fdopen(descriptor, "wb")))
        (void)close(descriptor);
    for (int attempt = index; !writing->stream; attempt++) {
        const char *draft = draft_name(context, folder, attempt);
        writing->stream = fopen(draft, "wbxe");
        if (writing->stream)
            writing->drafts[index] = draft;
        else if (errno != EEXIST)
            fail_on_file(context, writing->files[index].path, "write it");
    }
}

static void close_draft(Context *context, Writing *writing, int index, const char *folder) {
    const char *path = writing->files[index].path;
    FILE *stream = writing->stream;
    if (ferror(stream) || fflush(stream))
        fail_on_file(context, path, "write it");
    const char *open_file = format_string(context, "/proc/self/fd/%d", fileno(stream));
    for (int attempt = index; !writing->drafts[index]; attempt++) {
        const char *draft = draft_name(context, folder, attempt);
        if (!linkat(AT_FDCWD, open_file, AT_FDCWD, draft, AT_SYMLINK_FOLLOW))
            writing->drafts[index] = draft;
        else if (errno != EEXIST)
            fail_on_file(context, path, "write it");
    }
    writing->stream = NULL;
    if (fclose(stream))
        fail_on_file(context, path, "write it");
}

static void write_draft(Context *context, Writing *writing, int index) {
    const OutputFile *file = &writing->files[index];
    struct stat status;
    if (!stat(file->path, &status) && !S_ISREG(status.st_mode))
        fail(context, FAULT_ARGUMENT, NOWHERE, NULL, "%s: cannot replace it: it is not a file",
             file->path);
    const char *slash = strrchr(file->path, '/');
    const char *folder =
        copy_string(context, file->path, slash ? (size_t)(slash + 1 - file->path) : 0);
    make_folders(context, folder);
    open_draft(context, writing, index, folder);
    file->write(context, writing->stream, file->data);
    close_draft(context, writing, index, folder);
}

static void write_drafts(Context *context, void *data) {
    Writing *writing = data;
    for (int i = 0; i < writing->count; i++)
        write_draft(context, writing, i);
    for (int i = 0; i < writing->count; i++) {
        if (rename(writing->drafts[i], writing->files[i].path))
            fail_on_file(context, writing->files[i].path, "write it");
        writing->drafts[i] = NULL;
    }
}

void write_files(Context *context, const OutputFile *files, int count) {
    Writing writing = {files, count, NEW_ARRAY(context, const char *, count), NULL};
    if (context_try(context, write_drafts, &writing))
        return;
    if (writing.stream)
        (void)fclose(writing.stream);
    for (int i = 0; i < count; i++)
        if (writing.drafts[i])
            (void)unlink(writing.drafts[i]);
    fail_again(context);
}

static void write_text(Context *context, FILE *stream, const void *data) {
    (void)context;
    const Text *text = data;
    (void)fwrite(text_string(text), 1, text->length, stream);
}

OutputFile text_file(const char *path, const Text *text) {
    return (OutputFile){path, write_text, text};
}

void write_bytes(Context *context, const char *path, const void *bytes, size_t length) {
    Text text = {.data = (char *)bytes, .length = length};
    OutputFile file = text_file(path, &text);
    write_files(context, &file, 1);
}

typedef struct {
    const char *path;
    int descriptor;
    size_t limit;
    Text text;
} Reading;

static void read_to_end(Context *context, void *data) {
    Reading *reading = data;
    Text *text = &reading->text;
    struct stat status;
    size_t size = fstat(reading->descriptor, &status) ? 0 : (size_t)status.st_size;
    if (size <= reading->limit) {
        text->capacity = size + 2;
        text->data = allocate(context, text->capacity, 1);
    }
    char step[1 << 16];
    for (ssize_t got; (got = read(reading->descriptor, step, sizeof step)) != 0;) {
        if (got < 0 && errno != EINTR)
            fail_on_file(context, reading->path, "read it");
        if (got > 0)
            text_append(text, step, (size_t)got);
        if (size > reading->limit || text->length > reading->limit)
            fail(context, FAULT_ARGUMENT, NOWHERE, NULL, "%s: it is over the limit of %zu bytes",
                 reading->path, reading->limit);
    }
}

Text read_bytes(Context *context, const char *path, size_t limit) {
    Reading reading = {path, open(path, O_RDONLY | O_CLOEXEC), limit, {.context = context}};
    if (reading.descriptor < 0)
        fail_on_file(context, path, "open it");
    bool done = context_try(context, read_to_end, &reading);
    (void)close(reading.descriptor);
    if (!done)
        fail_again(context);
    return reading.text;
}

bool has_suffix(const char *path, const char *suffix) {
    size_t length = strlen(path), wanted = strlen(suffix);
    return length >= wanted && !strcmp(path + length - wanted, suffix);
}

const char *split_path(Context *context, const char *text, const char **part) {
    *part = NULL;
    struct stat status;
    if (!stat(text, &status))
        return text;
    const char *path = text;
    for (const char *colon = strchr(text, ':'); colon; colon = strchr(colon + 1, ':')) {
        path = copy_string(context, text, (size_t)(colon - text));
        *part = colon + 1;
        if (!stat(path, &status) && !S_ISDIR(status.st_mode))
            break;
    }
    return path;
}
