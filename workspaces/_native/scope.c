/* The scope stack, and the `with` protocol.
 *
 * This is C for two reasons: it is the cost of every block, and no KeyboardInterrupt can land
 * between the steps of a C `__exit__`. Python is asked where a block should allocate, and told
 * when there is something to learn or report, both while the stack is in order.
 *
 * Generators and tasks close scopes out of order, and from other contexts. A closed scope thus
 * stays in the chains that hold it, and passes requests on to its parent.
 *
 * Making an object can start the garbage collector, whose finalizers may enter and leave scopes
 * or drop the GIL. So it is held off while a chain is being changed.
 */
#include "binding.h"

#include <structmember.h>

#define SUSPENDABLE (0x20 | 0x80 | 0x200) /* CO_GENERATOR, CO_COROUTINE, CO_ASYNC_GENERATOR */

/* What a door's `_target` may return in place of an arena. */
enum { ORDINARY, UNCHANGED, WATCHED };

typedef struct Door {
    PyObject_HEAD
    uint64_t suspendable; /* its open scopes that have a frame */
    PyObject *record;     /* a workspace's, which is a ledger; or NULL */
    char plain;           /* `_target` would give a thread the same arena of it again */
} Door;

static PyTypeObject *scope_type, *door_type;
static PyObject *get_top, *set_top, *reset_top; /* the ContextVar's methods */
static PyObject *records; /* by id */
static PyObject *set_up_name, *target_name, *wake_name, *left_name, *flags_name;
static Scope *newest_open;

static PyObject *call(PyObject *function, PyObject *argument)
{
    if (PyCFunction_GetFlags(function) == METH_O) /* the limited API has no vectorcall */
        return PyCFunction_GetFunction(function)(PyCFunction_GetSelf(function), argument);
    return PyObject_CallFunctionObjArgs(function, argument, NULL);
}

static int discard(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static PyObject *or_none(void *object) { return object ? object : Py_None; }

/* Borrowed from the context. Reading a ContextVar that has a default cannot fail. */
static Scope *top(void)
{
    PyObject *value = PyObject_CallNoArgs(get_top);
    Py_XDECREF(value);
    return value == Py_None ? NULL : (Scope *)value;
}

static const void *suspendable_frame(void)
{
    PyFrameObject *frame = PyEval_GetFrame();
    if (!frame)
        return NULL;
    PyObject *code = (PyObject *)PyFrame_GetCode(frame), *flags = PyObject_GetAttr(code, flags_name);
    long bits = flags ? PyLong_AsLong(flags) : (PyErr_Clear(), 0);
    Py_XDECREF(flags);
    Py_DECREF(code);
    return bits & SUSPENDABLE ? frame : NULL;
}

/* ---- The chain ---- */

static void replace(PyObject **field, PyObject *value)
{
    PyObject *old = *field;
    *field = Py_XNewRef(value);
    Py_XDECREF(old);
}

static void skip_closed_parents(Scope *scope)
{
    for (Scope *parent; (parent = scope->parent) && !parent->open;) {
        if (scope->outer_handler == parent->handler)
            replace(&scope->outer_handler, parent->outer_handler);
        replace((PyObject **)&scope->parent, (PyObject *)parent->parent);
    }
}

/* A token can be reset only in the context that made it. */
static bool was_opened_here(Scope *scope, Scope *current)
{
    if (!scope->token)
        return false;
    Py_INCREF((PyObject *)current);
    bool here = !discard(call(reset_top, scope->token));
    if (here) {
        Py_DECREF(scope->token);
        scope->token = call(set_top, (PyObject *)current);
    }
    PyErr_Clear();
    Py_DECREF((PyObject *)current);
    return here;
}

/* The cycle that this thread or task already has open in the arena; else a tag with no stamp. */
static Tag cycle_to_join(ArenaObject *arena, Scope *current)
{
    for (Scope *scope = arena->uses ? current : NULL; scope; scope = scope->parent)
        if (scope->arena == arena && (scope->tag.standing || was_opened_here(scope, current)))
            return scope->tag;
    return (Tag){0};
}

static void set_arena(Scope *scope, ArenaObject *arena, Tag tag)
{
    LANE_LOCKED(scope->lane);
    scope->tag = tag;
    scope->arena = arena;
    if (scope->lane) {
        scope->lane->arena = arena ? arena->arena : NULL;
        scope->lane->tag = tag;
    }
}

static int join_arena(Scope *scope, ArenaObject *arena, Tag tag, bool *untended)
{
    if (!arena_enter(arena->arena, &tag, scope->standing, untended)) {
        no_room_for_records();
        return -1;
    }
    arena->uses++;
    set_arena(scope, (ArenaObject *)Py_NewRef((PyObject *)arena), tag);
    return 0;
}

static void list_open(Scope *scope, Door *door)
{
    Py_INCREF((PyObject *)scope);
    scope->open = true;
    scope->door = (Door *)Py_NewRef((PyObject *)door);
    door->suspendable += scope->frame != NULL;
    scope->older = newest_open;
    if (newest_open)
        newest_open->newer = scope;
    newest_open = scope;
}

/* An open scope that is in no context yet, or NULL. */
static Scope *make(Door *door, PyObject *target, Scope *parent, bool standing, bool *untended)
{
    ArenaObject *arena = PyObject_TypeCheck(target, arena_type) ? (ArenaObject *)target : NULL;
    long kind = arena ? WATCHED : PyLong_AsLong(target);
    Scope *scope = kind < 0 ? NULL : (Scope *)PyType_GenericAlloc(scope_type, 0);
    if (!scope)
        return NULL;
    scope->standing = standing;
    scope->active = kind != UNCHANGED;
    scope->frame = standing ? NULL : suspendable_frame();
    scope->parent = (Scope *)Py_XNewRef((PyObject *)parent);
    if (!(scope->outer_handler = PyDataMem_GetHandler()))
        goto failed;
    /* Even an unchanged block gets a lane, to follow its parents if they close before it. */
    bool forwards = false;
    for (Scope *outer = kind == UNCHANGED ? parent : NULL; outer && !forwards; outer = outer->parent)
        forwards = outer->handler == scope->outer_handler;
    if ((kind == WATCHED || forwards) && !(scope->lane = lane_take(scope)))
        goto failed;
    scope->handler = Py_NewRef(scope->lane        ? scope->lane->capsule
                               : kind == ORDINARY ? PyDataMem_DefaultHandler
                                                  : scope->outer_handler);
    if (arena && join_arena(scope, arena, cycle_to_join(arena, standing ? NULL : parent), untended))
        goto failed;
    list_open(scope, door);
    return scope;
failed:
    Py_DECREF((PyObject *)scope);
    return NULL;
}

/* The handler goes last: a lane must never be current without its scope in the chain. */
static int push(Scope *scope)
{
    skip_closed_parents(scope);
    if (!(scope->token = call(set_top, (PyObject *)scope)))
        return -1;
    return discard(PyDataMem_SetHandler(scope->handler));
}

/* Undo the handlers of the closed scopes at the top, but not one that somebody else has set since.
 * The scopes themselves stay until the next entry, which saves setting the ContextVar. */
static int restore_handler(void)
{
    Scope *scope = top();
    if (!scope || scope->open)
        return 0;
    PyObject *handler = PyDataMem_GetHandler(), *wanted = handler;
    for (; scope && !scope->open; scope = scope->parent)
        if (wanted == scope->handler)
            wanted = scope->outer_handler;
    int failed = !handler || (wanted != handler && discard(PyDataMem_SetHandler(wanted)));
    Py_XDECREF(handler);
    return -failed;
}

/* ---- Leaving ---- */

/* Finish with an arena that no scope refers to any more, and consume the reference to it. */
static int depart(ArenaObject *arena, Tag tag, bool standing, PyObject *error)
{
    Leaving leaving = arena_leave(arena->arena, tag, standing);
    if (leaving.release) {
        PyThreadState *state = leaving.slow ? PyEval_SaveThread() : NULL;
        arena_release(arena->arena);
        if (state)
            PyEval_RestoreThread(state);
    }
    int result = 0;
    if (error && leaving.attend) {
        PyObject *breach = breach_to_python(leaving.breach);
        result = discard(breach ? PyObject_CallMethodObjArgs((PyObject *)arena, left_name,
                                                             leaving.ended ? Py_True : Py_False,
                                                             breach, error, NULL)
                                : NULL);
        Py_XDECREF(breach);
    }
    arena_object_done(arena);
    Py_DECREF((PyObject *)arena);
    return result;
}

/* `error` is the exception that is leaving the block, None, or NULL to keep Python out of it. */
static int close_scope(Scope *scope, PyObject *error)
{
    if (!scope->open)
        return 0;
    int collecting = pause_collector();
    ArenaObject *arena = scope->arena;
    Door *door = scope->door;
    PyObject *token = scope->token;
    scope->open = scope->active = false;
    scope->door = NULL, scope->token = NULL;
    set_arena(scope, NULL, scope->tag);
    door->suspendable -= scope->frame != NULL;
    *(scope->newer ? &scope->newer->older : &newest_open) = scope->older;
    if (scope->older)
        scope->older->newer = scope->newer;
    int failed = restore_handler();
    skip_closed_parents(scope);
    resume_collector(collecting);

    RELEASED();
    if (arena)
        failed |= depart(arena, scope->tag, scope->standing, failed ? NULL : error);
    Py_XDECREF(token);
    Py_DECREF((PyObject *)door);
    Py_DECREF((PyObject *)scope);
    return failed;
}

static void close_after_failure(Scope *scope)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    close_scope(scope, NULL);
    PyErr_Restore(type, value, traceback);
}

static bool matches(const Scope *scope, const Door *door, const void *frame)
{
    return scope->door == door && scope->frame == frame && !scope->standing;
}

static Scope *find_open(const Door *door, const void *frame)
{
    for (Scope *scope = top(); scope; scope = scope->parent)
        if (matches(scope, door, frame))
            return scope;
    for (Scope *scope = newest_open; scope; scope = scope->older)
        if (matches(scope, door, frame))
            return scope;
    return NULL;
}

/* One door may be open many times at once. A generator's or coroutine's entry is known by its
 * frame; the others are left in the reverse of their order. */
static Scope *scope_to_close(const Door *door)
{
    const void *frame = door->suspendable ? suspendable_frame() : NULL;
    Scope *scope = frame ? find_open(door, frame) : NULL;
    if (scope || (scope = find_open(door, NULL)))
        return scope;
    for (scope = top(); scope && (scope->door != door || scope->standing);) /* entered by hand */
        scope = scope->parent;
    return scope;
}

/* ---- Entering ---- */

/* The outermost open scope, if the chain is this context's own to change. */
static Scope *own_bottom(void)
{
    Scope *bottom = top();
    while (bottom && !bottom->open) /* it may be all that keeps another context's lane alive */
        bottom = bottom->parent;
    for (; bottom; bottom = bottom->parent) {
        skip_closed_parents(bottom);
        if (!bottom->parent)
            break;
    }
    return bottom && was_opened_here(bottom, top()) ? bottom : NULL;
}

/* A standing scope goes under the blocks now open, and takes over when they are left. */
static int push_under(Scope *scope, Scope *bottom)
{
    replace(&scope->outer_handler, bottom->outer_handler);
    replace(&bottom->outer_handler, scope->handler);
    bottom->parent = (Scope *)Py_NewRef((PyObject *)scope);
    return 0;
}

static bool is_retired(PyObject *target)
{
    return PyObject_TypeCheck(target, arena_type) && !((ArenaObject *)target)->arena;
}

static int wake(Scope *scope)
{
    PyObject *arena = Py_NewRef((PyObject *)scope->arena);
    RELEASED();
    int failed = discard(PyObject_CallMethodObjArgs(arena, wake_name, NULL));
    Py_DECREF(arena);
    return failed;
}

static PyObject *target_of(Door *door, bool standing)
{
    bool plain = door->plain && door->record && PyObject_TypeCheck(door->record, ledger_type);
    LedgerObject *ledger = plain ? (LedgerObject *)door->record : NULL;
    unsigned long thread = PyThread_get_thread_ident();
    if (ledger && ledger->recent && ledger->thread == thread && !ledger->recent->doomed)
        return Py_NewRef((PyObject *)ledger->recent);
    PyObject *target = NULL;
    do { /* another thread may retire the arena before `_target` has returned it */
        RELEASED();
        Py_XDECREF(target);
        target = PyObject_CallMethodObjArgs((PyObject *)door, target_name, standing ? Py_True : NULL, NULL);
    } while (target && is_retired(target));
    if (target && ledger && door->record == (PyObject *)ledger && PyObject_TypeCheck(target, arena_type)) {
        ledger->thread = thread;
        PyObject *last = (PyObject *)ledger->recent;
        ledger->recent = (ArenaObject *)Py_NewRef(target);
        RELEASED();
        Py_XDECREF(last);
    }
    return target;
}

static Scope *enter(Door *door, bool standing)
{
    EXCLUSIVE();
    PyObject *target = target_of(door, standing);
    if (!target)
        return NULL;

    bool untended = false;
    int collecting = pause_collector();
    Scope *bottom = standing ? own_bottom() : NULL;
    Scope *scope = make(door, target, bottom ? NULL : top(), standing, &untended);
    int failed = !scope || (bottom ? push_under(scope, bottom) : push(scope));
    resume_collector(collecting);
    if (scope && (failed || (untended && wake(scope)))) {
        if (untended && scope->arena)
            arena_untend(scope->arena->arena);
        close_after_failure(scope);
        Py_CLEAR(scope);
    }
    RELEASED();
    Py_DECREF(target);
    return scope;
}

/* ---- _core.Door ---- */

static PyObject *door_enter(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return discard((PyObject *)enter((Door *)self, false)) ? NULL : Py_NewRef(self);
}

static PyObject *door_stand(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return (PyObject *)enter((Door *)self, true);
}

static PyObject *door_exit(PyObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    EXCLUSIVE();
    int collecting = pause_collector();
    Scope *scope = scope_to_close((Door *)self);
    resume_collector(collecting);
    if (scope && close_scope(scope, count > 1 ? arguments[1] : Py_None))
        return NULL;
    Py_RETURN_NONE;
}

/* A known id and nothing else is what a loop passes each time round. */
static int door_init(PyObject *self, PyObject *arguments, PyObject *keywords)
{
    PyObject *id = !keywords && PyTuple_Size(arguments) == 1 ? PyTuple_GetItem(arguments, 0) : NULL;
    PyObject *record = id && PyUnicode_CheckExact(id) ? PyDict_GetItem(records, id) : NULL;
    if (record) {
        replace(&((Door *)self)->record, record);
        ((Door *)self)->plain = true;
        return 0;
    }
    PyObject *set_up = PyObject_GetAttr(self, set_up_name);
    int failed = discard(set_up ? PyObject_Call(set_up, arguments, keywords) : NULL);
    Py_XDECREF(set_up);
    return failed;
}

static PyObject *door_set_up(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(ignored)) { Py_RETURN_NONE; }

static void door_dealloc(PyObject *self)
{
    Py_XDECREF(((Door *)self)->record);
    free_instance(self);
}

static PyMethodDef door_methods[] = {
    {"__enter__", door_enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)(void (*)(void))door_exit, METH_FASTCALL, NULL},
    {"_set_up", door_set_up, METH_NOARGS, NULL},
    {"_stand", door_stand, METH_NOARGS, NULL},
    {0},
};

static PyType_Spec door_spec = {
    .name = "workspaces._native._core.Door",
    .basicsize = sizeof(Door),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = (PyType_Slot[]){
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_dealloc, door_dealloc},
        {Py_tp_methods, door_methods},
        {Py_tp_members, (PyMemberDef[]){{"_record", T_OBJECT_EX, offsetof(Door, record), 0, NULL},
                                        {"_plain", T_BOOL, offsetof(Door, plain), 0, NULL},
                                        {0}}},
        {Py_tp_init, door_init},
        {0}},
};

/* ---- _core.Scope ---- */

/* The outermost call frees all that die with it, since recursion would be as deep as the chain. */
static void scope_dealloc(PyObject *self)
{
    static Scope *dead;
    static bool busy;
    EXCLUSIVE();
    Scope *scope = (Scope *)self;
    if (scope->lane)
        lane_return(scope->lane);
    scope->older = dead;
    dead = scope;
    if (busy)
        return;
    for (busy = true; (scope = dead);) {
        dead = scope->older;
        Py_XDECREF((PyObject *)scope->parent);
        Py_XDECREF(scope->handler);
        Py_XDECREF(scope->outer_handler);
        PyObject_Free(scope);
        Py_DECREF((PyObject *)scope_type);
    }
    busy = false;
}

static PyObject *scope_close(PyObject *self, PyObject *arguments)
{
    EXCLUSIVE();
    PyObject *error = Py_None;
    if (!PyArg_ParseTuple(arguments, "|O", &error))
        return NULL;
    return close_scope((Scope *)self, error) ? NULL : Py_NewRef(Py_None);
}

static PyObject *scope_move(PyObject *self, PyObject *target)
{
    EXCLUSIVE();
    Scope *scope = (Scope *)self;
    if (target != Py_None && !PyObject_TypeCheck(target, arena_type))
        return PyErr_Format(PyExc_TypeError, "expected an arena or None, not %R", target);
    ArenaObject *old = scope->arena;
    Tag tag = scope->tag;
    bool untended = false;
    if (!scope->open || !scope->lane)
        Py_RETURN_NONE;
    if (target == Py_None || is_retired(target))
        set_arena(scope, NULL, scope->tag);
    else if (join_arena(scope, (ArenaObject *)target, (Tag){0}, &untended))
        return NULL;
    int failed = untended && wake(scope);
    RELEASED();
    if (old)
        depart(old, tag, scope->standing, NULL);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *scope_branch(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    EXCLUSIVE();
    Scope *trunk = (Scope *)self;
    if (!trunk->open)
        Py_RETURN_NONE;
    bool untended = false;
    int collecting = pause_collector();
    PyObject *kind = PyLong_FromLong(trunk->lane ? WATCHED : ORDINARY);
    Scope *scope = kind ? make(trunk->door, kind, top(), false, &untended) : NULL;
    Py_XDECREF(kind);
    if (scope) { /* a frame that no `__exit__` can come from */
        scope->door->suspendable += !scope->frame;
        scope->frame = scope;
    }
    int failed = !scope || (trunk->arena && join_arena(scope, trunk->arena, trunk->tag, &untended)) ||
                 push(scope);
    resume_collector(collecting);
    if (scope && failed) {
        close_after_failure(scope);
        Py_CLEAR(scope);
    }
    return (PyObject *)scope;
}

static PyObject *scope_take_breach(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    EXCLUSIVE();
    Scope *scope = (Scope *)self;
    if (!scope->arena)
        Py_RETURN_NONE;
    Arena *arena = scope->arena->arena;
    arena_lock(arena);
    Breach breach = books_take_breach(&arena->books, books_cycle(&arena->books, scope->tag.stamp));
    arena_unlock(arena);
    return breach_to_python(breach);
}

static PyObject *scope_door(PyObject *self, void *Py_UNUSED(closure))
{
    EXCLUSIVE();
    return Py_NewRef(or_none(((Scope *)self)->door));
}

static PyObject *scope_arena(PyObject *self, void *Py_UNUSED(closure))
{
    EXCLUSIVE();
    return Py_NewRef(or_none(((Scope *)self)->arena));
}

static PyObject *scope_enclosing(PyObject *self, void *Py_UNUSED(closure))
{
    EXCLUSIVE();
    return Py_NewRef(or_none(first_active(((Scope *)self)->parent)));
}

static PyMethodDef scope_methods[] = {
    {"branch", scope_branch, METH_NOARGS, NULL},
    {"close", scope_close, METH_VARARGS, NULL},
    {"move", scope_move, METH_O, NULL},
    {"take_breach", scope_take_breach, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef scope_properties[] = {
    {.name = "door", .get = scope_door},
    {.name = "arena", .get = scope_arena},
    {.name = "enclosing", .get = scope_enclosing},
    {0},
};

static PyType_Spec scope_spec = {
    .name = "workspaces._native._core.Scope",
    .basicsize = sizeof(Scope),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, scope_dealloc},
                             {Py_tp_methods, scope_methods},
                             {Py_tp_getset, scope_properties},
                             {0}},
};

/* ---- Functions ---- */

bool is_scope(PyObject *object) { return Py_IS_TYPE(object, scope_type); }

static PyObject *innermost(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    EXCLUSIVE();
    return Py_NewRef(or_none(first_active(top())));
}

static PyObject *open_scopes(PyObject *Py_UNUSED(module), PyObject *arena)
{
    EXCLUSIVE();
    PyObject *found = PyList_New(0);
    for (Scope *scope = newest_open; found && scope; scope = scope->older)
        if ((PyObject *)scope->arena == arena && PyList_Append(found, (PyObject *)scope))
            Py_CLEAR(found);
    return found;
}

static PyObject *call_in(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *scope, *function;
    if (!PyArg_ParseTuple(arguments, "OO", &scope, &function))
        return NULL;
    PyObject *outer = PyDataMem_SetHandler(Py_IS_TYPE(scope, scope_type) ? ((Scope *)scope)->handler : NULL);
    if (!outer)
        return NULL;
    PyObject *result = PyObject_CallNoArgs(function), *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    discard(PyDataMem_SetHandler(outer));
    PyErr_Restore(type, value, traceback);
    Py_DECREF(outer);
    return result;
}

static PyMethodDef functions[] = {
    {"innermost", innermost, METH_NOARGS, NULL},
    {"open_scopes", open_scopes, METH_O, NULL},
    {"call_in", call_in, METH_VARARGS, NULL},
    {0},
};

static int make_variable(void)
{
    PyObject *module = PyImport_ImportModule("contextvars");
    PyObject *type = module ? PyObject_GetAttrString(module, "ContextVar") : NULL;
    PyObject *name = Py_BuildValue("(s)", "workspaces"), *options = Py_BuildValue("{sO}", "default", Py_None);
    PyObject *variable = type && name && options ? PyObject_Call(type, name, options) : NULL;
    bool made = variable && (get_top = PyObject_GetAttrString(variable, "get")) &&
                (set_top = PyObject_GetAttrString(variable, "set")) &&
                (reset_top = PyObject_GetAttrString(variable, "reset"));
    PyObject *temporaries[] = {module, type, name, options, variable};
    for (unsigned i = 0; i < sizeof temporaries / sizeof *temporaries; i++)
        Py_XDECREF(temporaries[i]);
    return made ? 0 : -1;
}

int add_scope_types(PyObject *module)
{
    bool made = !make_variable() && (target_name = PyUnicode_InternFromString("_target")) &&
                (set_up_name = PyUnicode_InternFromString("_set_up")) && (records = PyDict_New()) &&
                (wake_name = PyUnicode_InternFromString("_wake")) &&
                (left_name = PyUnicode_InternFromString("_left")) &&
                (flags_name = PyUnicode_InternFromString("co_flags")) &&
                (scope_type = (PyTypeObject *)PyType_FromSpec(&scope_spec)) &&
                (door_type = (PyTypeObject *)PyType_FromSpec(&door_spec));
    return -(!made || PyModule_AddType(module, scope_type) || PyModule_AddType(module, door_type) ||
             PyModule_AddObjectRef(module, "records", records) ||
             PyModule_AddFunctions(module, functions) || PyModule_AddIntMacro(module, ORDINARY) ||
             PyModule_AddIntMacro(module, UNCHANGED) || PyModule_AddIntMacro(module, WATCHED));
}
