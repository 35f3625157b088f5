/* Preloaded, it counts the bytes that a process holds in blocks of a page or more, and their peak. */

#include <errno.h>
#include <malloc.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);

_Atomic long heap_now, heap_peak;

static void *count(void *block, long sign) {
    long size = malloc_usable_size(block);
    if (size >= 4096) {
        long now = heap_now += sign * size;
        if (now > heap_peak) heap_peak = now;
    }
    return block;
}

void *malloc(size_t size) { return count(__libc_malloc(size), 1); }
void *calloc(size_t number, size_t size) { return count(__libc_calloc(number, size), 1); }
void *realloc(void *block, size_t size) { return count(__libc_realloc(count(block, -1), size), 1); }
void *memalign(size_t alignment, size_t size) { return count(__libc_memalign(alignment, size), 1); }
void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }
void free(void *block) { __libc_free(count(block, -1)); }

int posix_memalign(void **block, size_t alignment, size_t size) {
    return (*block = memalign(alignment, size)) ? 0 : ENOMEM;
}
