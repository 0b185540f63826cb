/* Anonymous memory, and the calls that apply to any mapping. */
#include "pages.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define PROBED_SIZE (64 * MIB)

unsigned pages_shift(void) { return (unsigned)__builtin_ctzl((unsigned long)getpagesize()); }

static uint64_t page_size(void) { return (uint64_t)getpagesize(); }

static int advise(uint64_t address, uint64_t size, int advice)
{
    return madvise((void *)address, size, advice) ? errno : 0;
}

static int advise_inside(uint64_t from, uint64_t to, int advice)
{
    from = round_up(from, page_size());
    to = round_down(to, page_size());
    return from < to ? advise(from, to - from, advice) : 0;
}

/* MAP_NORESERVE, because the kernel merges neighbouring mappings and refuses to fork a process
 * with an accounted one larger than RAM. No huge pages until they are asked for, also where the
 * system's default is "always". */
static void *reserve(size_t size)
{
    void *start = mmap(NULL, size, READ_WRITE, ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    advise((uint64_t)start, size, MADV_NOHUGEPAGE);
    return start;
}

void *pages_map_records(size_t size) { return reserve(size); }

void pages_unmap_records(void *records, size_t size) { munmap(records, size); }

void pages_drop_records(void *from, void *to)
{
    advise_inside((uint64_t)from, (uint64_t)to, MADV_DONTNEED);
}

/* The padding that aligns a mapping stays mapped: that saves two calls, and leaves no gap to
 * keep the kernel from merging neighbours, which counts towards vm.max_map_count. */
static Mapping aligned_within(void *outer, uint64_t size)
{
    return (Mapping){.base = round_up((uint64_t)outer, CHUNK),
                     .size = size,
                     .outer_base = (uint64_t)outer,
                     .outer_size = size + CHUNK,
                     .file = -1,
                     .child_file = -1};
}

int pages_map_lone(Mapping *mapping, uint64_t size)
{
    void *outer = mmap(NULL, size + CHUNK, READ_WRITE, ANONYMOUS, -1, 0);
    if (outer == MAP_FAILED)
        return errno;
    *mapping = aligned_within(outer, size);
    return 0;
}

static void ram_unmap(Mapping *mapping)
{
    /* Cutting a hole in a merged mapping fails at vm.max_map_count. The pages can still go. */
    if (munmap((void *)mapping->outer_base, mapping->outer_size))
        advise(mapping->base, mapping->size, MADV_DONTNEED);
}

static int ram_map(Mapping *mapping, uint64_t size, uint64_t needed, const char *directory)
{
    (void)directory;
    /* MAP_NORESERVE would grant what malloc is refused, and turn a MemoryError into a kill. So
     * first ask as malloc does. */
    if (needed >= PROBED_SIZE) {
        int error = pages_map_lone(mapping, round_up(needed, CHUNK));
        if (error)
            return error;
        ram_unmap(mapping);
    }
    void *outer = reserve(size + CHUNK);
    if (!outer)
        return errno;
    *mapping = aligned_within(outer, size);
    return 0;
}

static int ram_populate(Mapping *mapping, uint64_t address, uint64_t size)
{
    (void)mapping;
    int error = advise(address, size, MADV_POPULATE_WRITE);
    if (error != EINVAL)
        return error;
    for (uint64_t at = 0; at < size; at += page_size()) /* Linux before 5.14 */
        *(volatile char *)(address + at) = 0;
    return 0;
}

/* Not MADV_FREE: that leaves RSS high and the contents undefined. */
static int ram_release(Mapping *mapping, uint64_t address, uint64_t size)
{
    (void)mapping;
    return advise(address, size, MADV_DONTNEED);
}

static void ram_zero(uint64_t address, uint64_t size) { memset((void *)address, 0, size); }

const Backing ram_backing = {
    .page_shift = pages_shift,
    .huge_pages = true,
    .map = ram_map,
    .populate = ram_populate,
    .release = ram_release,
    .zero = ram_zero,
    .unmap = ram_unmap,
};

int pages_advise_huge(uint64_t address, uint64_t size, bool huge)
{
    if (pages_shift() != 12) /* with larger pages, a huge page is larger than a chunk */
        return ENOTSUP;
    return advise_inside(address, address + size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

uint64_t pages_in_core(uint64_t address, uint64_t size)
{
    unsigned char flags[4096];
    unsigned shift = pages_shift();
    uint64_t present = 0;
    for (uint64_t left = size >> shift, n; left; left -= n, address += n << shift) {
        n = smaller(left, sizeof flags);
        if (mincore((void *)address, n << shift, flags))
            memset(flags, 1, n);
        for (uint64_t i = 0; i < n; i++)
            present += flags[i] & 1;
    }
    return present << shift;
}

void pages_trim_heap(void)
{
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

void pages_pause(void) { nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL); }
