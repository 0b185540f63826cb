/* Watching allocations: the line that made each live array, and a log of arrays made and freed.
 *
 * Off until somebody asks. A site is the innermost frame whose file is not under one of the
 * library prefixes. Finding it runs no Python code, since NumPy is in the middle of something.
 *
 * The table has a lock of its own, which comes before the registry's. If memory for it runs
 * out, arrays go unwatched and are counted as lost.
 */
#include "binding.h"

#define LEAST_SLOTS 1024
#define LIBRARY (-1)

typedef struct {
    uint32_t file, line;
    Count live;
} Site;

typedef struct {
    uint64_t address, size, thread; /* a size of 0 marks a free */
} Event;

uint64_t watch_all;
_Atomic uint64_t watched_count;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Watched *slots; /* open addressing; address 0 marks an empty slot */
static uint64_t slot_count, lost;
static Site *sites;
static uint64_t site_count, site_room;
static Event *events;
static uint64_t event_count, event_room, loggers;

/* These are under the GIL. */
static PyObject *prefixes;     /* a tuple of bytes */
static PyObject *file_numbers; /* name -> index in file_names, or LIBRARY */
static PyObject *file_names;
static PyObject *site_numbers; /* file << 32 | line -> index in sites */
static PyObject *filename_name, *back_name;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }

/* Registered after the arenas' handlers, so that it runs before them. */
int watch_guard(void) { return pthread_atfork(take_lock, drop_lock, drop_lock); }

static bool make_room(void *array, uint64_t count, uint64_t *room, size_t each)
{
    if (count < *room)
        return true;
    void *grown = realloc(*(void **)array, (*room * 2 + 64) * each);
    if (grown) {
        *(void **)array = grown;
        *room = *room * 2 + 64;
    }
    return grown;
}

/* ---- The table of live arrays ---- */

static uint64_t home(uint64_t address) { return address * 0x9e3779b97f4a7c15 >> 24 & (slot_count - 1); }

static uint64_t slot_of(uint64_t address)
{
    uint64_t i = home(address);
    while (slots[i].address && slots[i].address != address)
        i = (i + 1) & (slot_count - 1);
    return i;
}

static bool rehash(uint64_t count)
{
    Watched *old = slots, *new = pages_map_records(count * sizeof *new);
    if (!new)
        return false;
    uint64_t old_count = slot_count;
    slots = new;
    slot_count = count;
    for (uint64_t i = 0; i < old_count; i++)
        if (old[i].address)
            slots[slot_of(old[i].address)] = old[i];
    if (old)
        pages_unmap_records(old, old_count * sizeof *old);
    return true;
}

static void log_event(uint64_t address, uint64_t size)
{
    if (!loggers)
        return;
    if (make_room(&events, event_count, &event_room, sizeof *events))
        events[event_count++] = (Event){address, size, (uint64_t)pthread_self()};
    else
        lost++;
}

static void insert(Watched entry)
{
    if (watched_count * 2 >= slot_count && !rehash(larger(slot_count * 2, LEAST_SLOTS))) {
        lost++;
        return;
    }
    slots[slot_of(entry.address)] = entry;
    watched_count++;
    sites[entry.site].live.arrays++;
    sites[entry.site].live.bytes += entry.size;
    log_event(entry.address, entry.size + !entry.size);
}

void watch_restore(Watched entry)
{
    take_lock();
    insert(entry);
    drop_lock();
}

bool watch_remove(uint64_t address, Watched *entry)
{
    take_lock();
    uint64_t hole = slot_of(address), mask = slot_count - 1;
    *entry = slots[hole];
    if (entry->address) {
        for (uint64_t i = (hole + 1) & mask; slots[i].address; i = (i + 1) & mask)
            if (((i - home(slots[i].address)) & mask) >= ((i - hole) & mask)) {
                slots[hole] = slots[i];
                hole = i;
            }
        slots[hole].address = 0;
        sites[entry->site].live.arrays--;
        sites[entry->site].live.bytes -= entry->size;
        log_event(address, 0);
        if (--watched_count * 16 < slot_count && slot_count > LEAST_SLOTS)
            rehash(slot_count / 2);
    }
    drop_lock();
    return entry->address;
}

/* ---- Sites ---- */

static long remember(PyObject *table, PyObject *key, long number)
{
    PyObject *value = PyLong_FromLong(number);
    int failed = !value || PyDict_SetItem(table, key, value);
    Py_XDECREF(value);
    return failed ? LIBRARY : number;
}

static bool is_library(PyObject *name)
{
    Py_ssize_t length;
    const char *text = PyUnicode_AsUTF8AndSize(name, &length);
    PyErr_Clear();
    for (Py_ssize_t i = 0; text && i < PyTuple_Size(prefixes); i++) {
        PyObject *prefix = PyTuple_GetItem(prefixes, i);
        if (!strncmp(text, PyBytes_AsString(prefix), (size_t)PyBytes_Size(prefix)))
            return true;
    }
    return false;
}

static long file_number(PyObject *frame)
{
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
    PyObject *name = PyObject_GetAttr(code, filename_name);
    long number = LIBRARY;
    if (name && PyUnicode_CheckExact(name)) {
        PyObject *known = PyDict_GetItemWithError(file_numbers, name);
        if (known)
            number = PyLong_AsLong(known);
        else if (is_library(name))
            remember(file_numbers, name, LIBRARY);
        else if (!PyList_Append(file_names, name))
            number = remember(file_numbers, name, PyList_Size(file_names) - 1);
    }
    Py_XDECREF(name);
    Py_DECREF(code);
    return number;
}

static long site_number(uint32_t file, uint32_t line)
{
    PyObject *key = PyLong_FromUnsignedLongLong((uint64_t)file << 32 | line);
    PyObject *known = key ? PyDict_GetItemWithError(site_numbers, key) : NULL;
    long number = known ? PyLong_AsLong(known) : LIBRARY;
    if (key && !known) {
        take_lock();
        if (make_room(&sites, site_count, &site_room, sizeof *sites))
            sites[number = (long)site_count++] = (Site){.file = file, .line = line};
        drop_lock();
        number = remember(site_numbers, key, number);
    }
    Py_XDECREF(key);
    return number;
}

/* File 0, line 0 stands for a stack that is all library code. */
static long current_site(void)
{
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
    long file = LIBRARY;
    while (frame && frame != Py_None && (file = file_number(frame)) == LIBRARY) {
        PyObject *back = PyObject_GetAttr(frame, back_name);
        Py_DECREF(frame);
        frame = back;
    }
    int line = file == LIBRARY ? 0 : PyFrame_GetLineNumber((PyFrameObject *)frame);
    Py_XDECREF(frame);
    return site_number(file == LIBRARY ? 0 : (uint32_t)file, line > 0 ? (uint32_t)line : 0);
}

void watch_made(uint64_t address, uint64_t size)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    int collecting = PyGC_Disable();
    long site = current_site();
    if (collecting)
        PyGC_Enable();
    PyErr_Restore(type, value, traceback);

    take_lock();
    if (site == LIBRARY)
        lost++;
    else
        insert((Watched){address, size, (uint32_t)site});
    drop_lock();
}

/* ---- For Python. No object is made under the lock, since that can free an array. ---- */

static PyObject *set_library_prefixes(PyObject *Py_UNUSED(module), PyObject *tuple)
{
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++)
        if (!PyBytes_AsString(PyTuple_GetItem(tuple, i)))
            return NULL;
    if (PyErr_Occurred())
        return NULL;
    Py_DECREF(prefixes);
    prefixes = Py_NewRef(tuple);
    PyDict_Clear(file_numbers);
    Py_RETURN_NONE;
}

static PyObject *watch(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int change, logging;
    if (!PyArg_ParseTuple(arguments, "ip", &change, &logging))
        return NULL;
    watch_all += (uint64_t)change;
    take_lock();
    if (logging && !(loggers += (uint64_t)change)) {
        free(events);
        events = NULL;
        event_count = event_room = 0;
    }
    uint64_t position = event_count;
    drop_lock();
    return PyLong_FromUnsignedLongLong(position);
}

static PyObject *logged_events(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    take_lock();
    size_t size = event_count * sizeof *events;
    char *copy = malloc(size + 1);
    if (copy && size)
        memcpy(copy, events, size);
    drop_lock();
    PyObject *bytes = copy ? PyBytes_FromStringAndSize(copy, (Py_ssize_t)size) : PyErr_NoMemory();
    free(copy);
    return bytes;
}

/* Count only the arrays that are overdue in this arena. The lock keeps them alive. */
static void recount(Site *copy, Arena *arena)
{
    for (uint64_t i = 0; i < site_count; i++)
        copy[i].live = (Count){0};
    for (Watched *entry = slots; entry < slots + slot_count; entry++) {
        Segment *segment = pool_find(entry->address);
        if (segment && segment->arena == arena && arena_is_overdue(segment, entry->address)) {
            copy[entry->site].live.arrays++;
            copy[entry->site].live.bytes += entry->size;
        }
    }
}

static PyObject *live_sites(PyObject *Py_UNUSED(module), PyObject *arena)
{
    take_lock();
    uint64_t count = site_count;
    Site *copy = malloc(count * sizeof *copy + 1);
    if (copy && count) {
        memcpy(copy, sites, count * sizeof *copy);
        if (PyObject_TypeCheck(arena, arena_type))
            recount(copy, ((ArenaObject *)arena)->arena);
    }
    drop_lock();
    PyObject *list = copy ? PyList_New(0) : PyErr_NoMemory();
    for (Site *site = copy; list && site < copy + count; site++) {
        if (!site->live.arrays)
            continue;
        PyObject *row = Py_BuildValue("(OIKK)", PyList_GetItem(file_names, site->file), site->line,
                                      site->live.arrays, site->live.bytes);
        if (!row || PyList_Append(list, row))
            Py_CLEAR(list);
        Py_XDECREF(row);
    }
    free(copy);
    return list;
}

static PyObject *lost_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    take_lock();
    uint64_t count = lost;
    drop_lock();
    return PyLong_FromUnsignedLongLong(count);
}

static PyMethodDef functions[] = {
    {"set_library_prefixes", set_library_prefixes, METH_O, NULL},
    {"watch", watch, METH_VARARGS, NULL},
    {"logged_events", logged_events, METH_NOARGS, NULL},
    {"live_sites", live_sites, METH_O, NULL},
    {"lost_count", lost_count, METH_NOARGS, NULL},
    {0},
};

int add_watch_functions(PyObject *module)
{
    bool made = (prefixes = PyTuple_New(0)) && (file_numbers = PyDict_New()) &&
                (site_numbers = PyDict_New()) && (file_names = Py_BuildValue("[s]", "")) &&
                (filename_name = PyUnicode_InternFromString("co_filename")) &&
                (back_name = PyUnicode_InternFromString("f_back"));
    return made ? PyModule_AddFunctions(module, functions) : -1;
}
