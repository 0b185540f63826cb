/* Allocation, free and resize. */
#include <errno.h>
#include <string.h>

#include "parking.h"

/* From this size, dropping pages is no slower than clearing them, and keeps sparse arrays cheap.
 * It is also where glibc starts to give every request a mapping of its own. */
#define VAST (32 * MIB)
#define MIDDLING (MIB / 4)
#define COPY_STRIDE (4 * MIB)
#define DENSITY_PROBES 8
#define LONE_SAMPLING 16 /* one free in so many */

typedef struct {
    Segment *segment;
    uint64_t address, size; /* the size as requested */
    Tag tag;
    Slab *slab; /* with `slot`; NULL for a large block */
    uint32_t slot;
    Range *range;
} Block;

static inline Block find(Segment *segment, uint64_t address)
{
    Block block = {.segment = segment, .address = address};
    if (segment->space == SPACE_SMALL) {
        block.slab = slab_of(segment, address);
        block.slot = slab_slot(block.slab, address);
        block.tag = block.slab->tags[block.slot];
        block.size = block.tag.bytes;
    } else {
        block.range = segment_record(segment, address);
        block.size = block.range->payload[0];
        memcpy(&block.tag, &block.range->payload[1], sizeof(Tag));
    }
    return block;
}

static void label_range(Range *range, Tag tag, uint64_t size)
{
    range->payload[0] = size;
    memcpy(&range->payload[1], &tag, sizeof tag);
    POISON_BEYOND(range->start, size, range->size);
}

static void relabel(const Block *block, Tag tag, uint64_t size)
{
    if (block->slab) {
        tag.bytes = size;
        block->slab->tags[block->slot] = tag;
        POISON_BEYOND(block->address, size, block->slab->slot_size);
    } else {
        label_range(block->range, tag, size);
    }
}

static inline uint64_t padded(const Arena *arena, uint64_t size)
{
    return round_up(size + (!size | arena->placement.apart), arena->placement.alignment);
}

static uint64_t size_bit(uint64_t size) { return (uint64_t)1 << (63 - __builtin_clzll(size)); }

/* ---- Recent blocks. The one freed last is still in the processor's cache. ---- */

static inline Range *remove_recent(Arena *arena, uint64_t index)
{
    Range *range = arena->recents[index].range;
    for (arena->recent_count--; index < arena->recent_count; index++)
        arena->recents[index] = arena->recents[index + 1];
    return range;
}

static void drop_oldest_recent(Arena *arena)
{
    Range *range = remove_recent(arena, 0);
    space_give(pool_find(range->start), range, false);
}

static inline Range *take_recent(Arena *arena, uint64_t size)
{
    for (uint64_t index = arena->recent_count; index--;)
        if (arena->recents[index].size == size)
            return remove_recent(arena, index);
    return NULL;
}

/* Not where free pages have to be counted exactly, released at once, or kept from a child. */
static inline bool keep_recent(Arena *arena, const Block *block)
{
    if (block->size > MIDDLING || block->segment->space != SPACE_LARGE || block->tag.external ||
        arena->eager || arena->placement.backing != &ram_backing ||
        (process_limits.resident & process_limits.cached) != NO_LIMIT)
        return false;
    if (arena->recent_count == RECENTS)
        drop_oldest_recent(arena);
    arena->recents[arena->recent_count++] = (Recent){block->range, block->size};
    return true;
}

void blocks_settle(Arena *arena)
{
    while (arena->recent_count)
        drop_oldest_recent(arena);
    slabs_settle(arena);
}

/* ---- Placing ---- */

/* Sparse zeros get a mapping of their own, as from malloc. In the large space they would drop
 * warm pages to no purpose. */
static uint64_t place_lone(Arena *arena, Tag tag, uint64_t size, int *error)
{
    Segment *segment = pool_take(arena, SPACE_LONE, &ram_backing, NULL, round_up(size, CHUNK), size, error);
    if (!segment)
        return 0;
    uint64_t base = segment->mapping.base;
    if (size >= arena->habits.huge_zeros_from)
        pages_advise_huge(base + CHUNK, round_down(size - 1, CHUNK) - CHUNK, true);
    segment->table->state = RANGE_TAKEN;
    label_range(segment->table, tag, size);
    space_add(segment);
    return base;
}

/* Clear what may hold old bytes, except for the longest stretch, which is returned. */
static Span clear_most(Segment *segment, Span block)
{
    Span rest = segment_around(segment, block), run, longest = {0, 0};
    while (segment_next_run(segment, PICK_RESIDENT, &rest, &run)) {
        run = (Span){larger(run.from, block.from), smaller(run.to, block.to)};
        if (run.to - run.from > longest.to - longest.from) {
            Span shorter = longest;
            longest = run;
            run = shorter;
        }
        if (run.from < run.to)
            segment->backing->zero(run.from, run.to - run.from);
    }
    return longest;
}

/* The chunks under a span that may be huge: those it covers, and the last if nothing is on it. */
static Span huge_chunks(const Segment *segment, Span span)
{
    Span last = {round_down(span.to, CHUNK), round_up(span.to, CHUNK)};
    bool untouched = last.from >= span.from && !segment_count(segment, PICK_RESIDENT, last);
    return (Span){round_up(span.from, CHUNK), untouched ? last.to : last.from};
}

static bool is_repeated(Arena *arena, uint64_t size)
{
    Demand *demand = &arena->demands[size * 0x9e3779b97f4a7c15 >> (64 - DEMAND_BITS)];
    uint64_t cycle = arena->books.cycles;
    if (demand->cycle != cycle)
        *demand = (Demand){cycle, 0, demand->cycle + 1 == cycle ? demand->bytes : 0};
    return (demand->bytes += size) <= demand->bytes_before;
}

static int cover(Segment *segment, Span span, uint64_t size, uint64_t huge_from)
{
    bool huge = size >= huge_from && segment->backing->huge_pages && round_up(span.from, CHUNK) < span.to;
    Span chunks = huge ? huge_chunks(segment, span) : (Span){0, 0};
    int error = space_use(segment, span, is_repeated(segment->arena, size));
    if (!error && huge)
        segment_advise(segment, chunks);
    return error;
}

/* A fresh shared page is faulted in by two processes, which costs ten times its clearing. */
static bool is_worth_clearing(const Segment *segment, Span span)
{
    if (segment->backing != &shared_backing)
        return false;
    span = segment_inside(segment, span);
    return pages_in_core(span.from, span.to - span.from) > (span.to - span.from) / 2;
}

static uint64_t place_large(Arena *arena, Tag tag, uint64_t size, Span *dirty, int *error)
{
    tag.zeroed = dirty && size >= VAST && arena->placement.backing == &ram_backing;
    if (tag.zeroed && arena->sparse & size_bit(size))
        return place_lone(arena, tag, size, error);
    while (size > MIDDLING && arena->recent_count) /* they may be in the way */
        drop_oldest_recent(arena);
    Range *range = space_take(arena, SPACE_LARGE, padded(arena, size), error);
    if (!range)
        return 0;
    Segment *segment = pool_find(range->start);
    Span span = {range->start, range_end(range)};
    label_range(range, tag, size);
    if (dirty) {
        if (size >= VAST && !is_worth_clearing(segment, span))
            release_span(segment, PICK_IDLE, segment_inside(segment, span));
        *dirty = clear_most(segment, (Span){span.from, span.from + size});
    }
    const Habits *habits = &arena->habits;
    if ((*error = cover(segment, span, size, dirty ? habits->huge_zeros_from : habits->huge_from))) {
        space_give(segment, range, false);
        return 0;
    }
    return range->start;
}

static inline uint64_t place(Arena *arena, Tag tag, uint64_t size, Span *dirty, int *error)
{
    uint64_t slot_size = padded(arena, size);
    if (slot_size >= RANGE_MIN) {
        Range *range = dirty ? NULL : take_recent(arena, size);
        if (!range)
            return place_large(arena, tag, size, dirty, error);
        label_range(range, tag, size);
        return range->start;
    }
    Slab *slab = slabs_refill(arena, (uint32_t)slot_size, error);
    if (!slab)
        return 0;
    uint64_t address = slab_take(slab, tag, size);
    if (dirty)
        *dirty = (Span){address, address + size};
    return address;
}

/* Where idle pages take up address space or disk that the request needs, release them and try
 * again. Drops the lock meanwhile; the request's charge keeps the arena from being reused. */
static __attribute__((cold)) uint64_t place_again(Arena *arena, Tag tag, uint64_t size, Span *dirty,
                                                  int *error)
{
    if (!arena->habits.frugal && !arena->placement.backing->commit)
        return 0;
    arena_unlock(arena);
    arenas_trim();
    arena_lock(arena);
    if (dirty)
        *dirty = (Span){0, 0};
    return place(arena, tag, size, dirty, error);
}

static __attribute__((cold)) void note_failure(Arena *arena, Tag tag, uint64_t size, int error)
{
    if (error == UNSUPPLIED)
        return;
    books_note(&arena->books, tag,
               (Breach){.outcome = size < ALWAYS_SERVED ? OUTCOME_SERVED : OUTCOME_REFUSED,
                        .cause = CAUSE_SYSTEM,
                        .error = error,
                        .request = size,
                        .usage = books_live(&arena->books)});
}

static inline bool admit(Arena *arena, Tag *tag, uint64_t size)
{
    if (size < RANGE_MAX)
        return books_admit(&arena->books, tag, size);
    note_failure(arena, *tag, size, ENOMEM);
    return false;
}

/* Give an admitted request its memory, or take back its charge. */
static inline uint64_t serve(Arena *arena, Tag tag, uint64_t size, Span *dirty)
{
    int error;
    uint64_t address = place(arena, tag, size, dirty, &error);
    if (!address && !(address = place_again(arena, tag, size, dirty, &error))) {
        books_charge(&arena->books, tag, size, -1);
        note_failure(arena, tag, size, error);
    }
    return address;
}

static inline void unlock_and_shed(Arena *arena)
{
    arena_unlock(arena);
    if (process_is_over_limits())
        arenas_shed(arena);
}

static __attribute__((noinline)) uint64_t allocate_slowly(Arena *arena, Tag tag, uint64_t size, Span *dirty)
{
    uint64_t address = admit(arena, &tag, size) ? serve(arena, tag, size, dirty) : 0;
    if (address) {
        books_confirm(&arena->books, tag);
        arena->books.allocations++;
    }
    unlock_and_shed(arena);
    return address;
}

/* Most requests are tiny, and find a slot in a page that is already held. */
uint64_t arena_allocate(Arena *arena, Tag tag, uint64_t size, Span *dirty)
{
    arena_lock(arena);
    uint64_t slot_size = size < RANGE_MIN ? padded(arena, size) : RANGE_MIN;
    Slab *slab = slot_size < RANGE_MIN ? arena->slabs[slot_size / GRAIN] : NULL;
    if (!slab_is_ready(slab) || !books_is_routine(&arena->books, size))
        return allocate_slowly(arena, tag, size, dirty);
    books_charge(&arena->books, tag, size, 1);
    books_confirm(&arena->books, tag);
    arena->books.allocations++;
    uint64_t address = slab_take(slab, tag, size);
    arena_unlock(arena);
    if (dirty)
        *dirty = (Span){address, address + size};
    return address;
}

/* ---- Freeing ---- */

static bool sample_is_sparse(Arena *arena, const Block *block)
{
    uint64_t page = segment_page(block->segment), present = 0;
    for (uint64_t i = 0; i < DENSITY_PROBES; i++) {
        uint64_t address = block->address + block->size / (2 * DENSITY_PROBES) * (2 * i + 1);
        present += !pages_seem_absent(round_down(address, page), page);
    }
    bool sparse = present <= DENSITY_PROBES / 2;
    arena->sparse = sparse ? arena->sparse | size_bit(block->size) : arena->sparse & ~size_bit(block->size);
    return sparse;
}

/* Pages that were never touched must not pass for a cache, nor for a preallocation. */
static void give_sparse(Arena *arena, const Block *block)
{
    Segment *segment = block->segment;
    Span rest = segment_inside(segment, (Span){block->address, range_end(block->range)}), run;
    segment_vacate(segment, rest);
    while (segment_next_run(segment, PICK_SPARE, &rest, &run))
        segment->backing->populate(&segment->mapping, run.from, run.to - run.from);
    space_give(segment, block->range, true);
    arena->ceiling = smaller(arena->ceiling, arena->counts.resident - arena->counts.spare);
}

static void give_large(Arena *arena, const Block *block, bool release)
{
    if (block->segment->space == SPACE_LONE) {
        if (block->tag.zeroed && ++arena->lone_frees % LONE_SAMPLING == 0)
            sample_is_sparse(arena, block);
        space_remove(block->segment);
    } else if (block->tag.zeroed && sample_is_sparse(arena, block)) {
        give_sparse(arena, block);
    } else {
        space_give(block->segment, block->range, release);
    }
}

static inline void give(Arena *arena, const Block *block)
{
    if (!block->slab) {
        POISON(block->address, block->size);
        if (!keep_recent(arena, block))
            give_large(arena, block, arena->eager || block->tag.external);
        return;
    }
    slab_give(block->slab, block->slot);
    if (!slab_is_lazy(arena, block->slab)) /* it has no pages of its own, even as an external spill */
        slab_tidy(block->slab, block->slot, arena->eager);
}

static __attribute__((noinline)) void free_slowly(Arena *arena, Segment *segment, uint64_t address)
{
    if (segment->seal == SEAL_LENT && arena->eager) { /* no tick may come to see the child gone */
        fork_reclaim(arena);
        EACH_PAGED_SEGMENT(each, arena)
            release_span(each, PICK_CACHED, segment_span(each));
    }
    Block block = find(segment, address);
    books_charge(&arena->books, block.tag, block.size, -1);
    give(arena, &block);
    bool finished = arena->state == ARENA_REMNANT && books_are_empty(&arena->books);
    unlock_and_shed(arena);
    if (finished)
        arena_recycle(arena);
}

void arena_free(Segment *segment, uint64_t address)
{
    Arena *arena = segment->arena;
    arena_lock(arena);
    Slab *slab = segment->space == SPACE_SMALL ? slab_of(segment, address) : NULL;
    if (!slab || !slab_is_lazy(arena, slab)) {
        free_slowly(arena, segment, address);
        return;
    }
    uint32_t slot = slab_slot(slab, address);
    books_charge(&arena->books, slab->tags[slot], slab->tags[slot].bytes, -1);
    slab_give(slab, slot);
    arena_unlock(arena);
}

void arena_unpark(Arena *arena)
{
    Lot *lot = &arena->lot;
    lot->stamp = 0;
    if (!lot->occupied)
        return;
    arena_lock(arena);
    parking_count(arena, 0);
    for (; lot->occupied; lot->occupied &= lot->occupied - 1) {
        Bay *bay = &lot->bays[__builtin_ctzll(lot->occupied)];
        for (; bay->parked; bay->parked &= bay->parked - 1) {
            uint64_t address = bay->blocks[__builtin_ctzll(bay->parked)];
            Block block = find(pool_find(address), address);
            books_charge(&arena->books, block.tag, block.size, -1);
            give(arena, &block);
        }
        *bay = (Bay){0};
    }
    unlock_and_shed(arena);
}

/* ---- Resizing ---- */

static bool resize_range(Arena *arena, const Block *block, uint64_t size)
{
    Segment *segment = block->segment;
    Range *range = block->range;
    uint64_t old_end = range_end(range), room = ranges_room(range);
    if (size > room)
        return false;
    uint64_t end = range->start + (room - size < RANGE_MIN ? room : size);
    if (end > old_end && cover(segment, (Span){old_end, end}, size, arena->habits.huge_from))
        return false;
    Range *rest = ranges_resize(arena->spaces[SPACE_LARGE].ranges, range, size);
    if (rest && end < old_end)
        space_settle(segment, rest, (Span){end, old_end}, arena->eager || block->tag.external);
    else if (rest)
        space_list(segment, rest);
    return true;
}

static bool resize_in_place(Arena *arena, const Block *block, uint64_t size)
{
    Segment *segment = block->segment;
    size = padded(arena, size);
    if (block->slab)
        return size == block->slab->slot_size;
    if (size < RANGE_MIN || segment->seal)
        return false;
    if (segment->space == SPACE_LARGE)
        return resize_range(arena, block, size);
    if (size > segment->mapping.size)
        return false;
    uint64_t kept = round_up(size, segment_page(segment));
    pages_advise_huge(block->address + round_down(kept, CHUNK),
                      segment->mapping.size - round_down(kept, CHUNK), false);
    segment->backing->release(&segment->mapping, block->address + kept, segment->mapping.size - kept);
    segment_account(segment, (int64_t)(kept - segment->counts.resident), 0, 0);
    return true;
}

/* A vast block gives up its pages as they are copied, so that it is never in RAM twice. */
static void copy_out(const Block *block, uint64_t to, uint64_t size)
{
    Segment *segment = block->segment;
    for (uint64_t done = 0, step; done < size; done += step) {
        uint64_t from = block->address + done;
        step = smaller(round_down(from, CHUNK) + COPY_STRIDE - from, size - done);
        memcpy((void *)(to + done), (void *)from, step);
        if (size < VAST)
            continue;
        Span pages = segment_inside(segment, (Span){from, from + step});
        if (segment->space == SPACE_LARGE) {
            segment_vacate(segment, pages);
            release_span(segment, PICK_CACHED, pages);
        } else if (pages.from < pages.to) {
            segment->backing->release(&segment->mapping, pages.from, pages.to - pages.from);
        }
    }
}

/* The old block is uncharged. Returns the new address, charged, or 0. */
static uint64_t resize(Arena *arena, const Block *block, uint64_t size)
{
    Tag tag = block->tag;
    tag.zeroed = false;
    if (size > block->size) {
        tag.spilled = tag.external = false;
        if (!admit(arena, &tag, size))
            return 0;
    } else {
        books_charge(&arena->books, tag, size, 1); /* no limit refuses a shrink */
    }
    uint64_t address = block->address;
    if (resize_in_place(arena, block, size)) {
        relabel(block, tag, size);
    } else if ((address = serve(arena, tag, size, NULL))) {
        copy_out(block, address, smaller(size, block->size));
        Block old = *block;
        old.tag.zeroed = false; /* its pages no longer tell how it was used */
        give(arena, &old);
    }
    if (address)
        books_confirm(&arena->books, tag);
    return address;
}

uint64_t arena_reallocate(Segment *segment, uint64_t address, uint64_t size)
{
    Arena *arena = segment->arena;
    arena_lock(arena);
    Block block = find(segment, address);
    parking_forget(arena, address, block.size);
    books_charge(&arena->books, block.tag, block.size, -1);
    uint64_t moved = resize(arena, &block, size);
    if (!moved)
        books_charge(&arena->books, block.tag, block.size, 1);
    unlock_and_shed(arena);
    return moved;
}

/* ---- Escapes ---- */

void arena_exempt(Segment *segment, uint64_t address)
{
    Arena *arena = segment->arena;
    arena_lock(arena);
    Block block = find(segment, address);
    parking_forget(arena, address, block.size);
    books_charge(&arena->books, block.tag, block.size, -1);
    block.tag.exempt = !block.tag.standing;
    books_charge(&arena->books, block.tag, block.size, 1);
    relabel(&block, block.tag, block.size);
    arena_unlock(arena);
}

void arena_disown(Segment *segment, uint64_t address)
{
    Arena *arena = segment->arena;
    arena_lock(arena);
    Block block = find(segment, address);
    books_charge(&arena->books, block.tag, block.size, -1);
    Tag inherited = {.external = block.tag.external};
    books_charge(&arena->books, inherited, 0, 1);
    relabel(&block, inherited, 0);
    arena_unlock(arena);
}

bool arena_is_overdue(Segment *segment, uint64_t address)
{
    Arena *arena = segment->arena;
    arena_lock(arena);
    Tag tag = find(segment, address).tag;
    const Cycle *cycle = books_cycle(&arena->books, tag.stamp);
    bool overdue = cycle && !cycle->scopes && cycle->due <= arena->books.cycles && !tag.exempt;
    arena_unlock(arena);
    return overdue;
}
