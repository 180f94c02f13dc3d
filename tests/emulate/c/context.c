/* Initialisation, the one device, its primary context, handles and errors. */

#include "driver.h"

#include <pthread.h>
#include <stdarg.h>

State state = {.devices = 1, .driver_version = 12040, .capability = 80, .memory_limit = 8ll << 30};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool initialized, forked;
static char primary; /* Its address is the context's handle. */

enum { MAX_DEPTH = 64 };
static __thread int depth; /* Of this thread's context stack, which can hold only the primary. */

static void after_fork(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    forked = initialized;
}

static void read_knob(const char *name, int64_t *knob) {
    if (getenv(name)) *knob = atoll(getenv(name));
}

__attribute__((constructor)) static void start(void) {
    read_knob("EMULATOR_DEVICES", &state.devices);
    read_knob("EMULATOR_DRIVER_VERSION", &state.driver_version);
    read_knob("EMULATOR_CAPABILITY", &state.capability);
    read_knob("EMULATOR_MEMORY_LIMIT", &state.memory_limit);
    pthread_atfork(NULL, NULL, after_fork);
}

static int *call_count(const char *name) {
    static struct { char name[40]; int count; } counts[256];
    int i = 0;
    while (i < 255 && counts[i].name[0] && strcmp(counts[i].name, name)) i++;
    if (!counts[i].name[0]) snprintf(counts[i].name, sizeof counts[i].name, "%s", name);
    return &counts[i].count;
}

bool lock(const char *call) {
    pthread_mutex_lock(&mutex);
    ++*call_count(call);
    return true;
}

EXPORT int emulator_calls(const char *name) {
    __attribute__((cleanup(unlock))) bool held = lock(__func__);
    return *call_count(name);
}

void unlock(bool *held) {
    if (*held) pthread_mutex_unlock(&mutex);
}

Result refuse(Result result, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("emulator: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    return result;
}

static Result check_not_forked(void) { return forked ? NOT_INITIALIZED : SUCCESS; }

Result check_initialized(void) { return initialized ? check_not_forked() : NOT_INITIALIZED; }

Result check_context(void) {
    TRY(check_initialized());
    if (!depth) return refuse(INVALID_CONTEXT, "this thread has no current context");
    if (!state.context_references) return refuse(CONTEXT_IS_DESTROYED, "the context was released");
    return state.error;
}

void *new_handle(Kind kind, size_t size) {
    Kind *handle = calloc(1, size);
    *handle = kind;
    state.handles += kind != FUNCTION;
    return handle;
}

Result check_handle(const void *handle, Kind kind) {
    if (handle && *(const Kind *)handle == kind) return SUCCESS;
    return refuse(INVALID_HANDLE, "the handle %p is destroyed, or of another kind", handle);
}

Result destroy_handle(void *handle, Kind kind) {
    TRY(check_handle(handle, kind));
    *(Kind *)handle = DESTROYED;
    state.handles--;
    return SUCCESS;
}

EXPORT Result cuInit(unsigned flags) {
    ENTER(check_not_forked);
    if (flags) return INVALID_VALUE;
    if (!state.devices) return NO_DEVICE;
    initialized = true;
    return SUCCESS;
}

EXPORT Result cuDriverGetVersion(int *version) {
    *version = state.driver_version;
    return SUCCESS;
}

static Result describe(Result result, const char **answer, bool by_name) {
#define DESCRIPTION(name, code, text)                                                              \
    case code: *answer = by_name ? "CUDA_ERROR_" #name : text; return SUCCESS;
    switch (result) {
        ERRORS(DESCRIPTION)
    case SUCCESS: *answer = by_name ? "CUDA_SUCCESS" : "no error"; return SUCCESS;
    default: *answer = NULL; return INVALID_VALUE;
    }
}

EXPORT Result cuGetErrorName(Result result, const char **name) {
    return describe(result, name, true);
}

EXPORT Result cuGetErrorString(Result result, const char **text) {
    return describe(result, text, false);
}

/* The device */

static Result check_device(int device) {
    return device == 0 && state.devices ? SUCCESS : INVALID_DEVICE;
}

EXPORT Result cuDeviceGetCount(int *count) {
    ENTER(check_initialized);
    *count = state.devices > 0;
    return SUCCESS;
}

EXPORT Result cuDeviceGet(int *device, int ordinal) {
    ENTER(check_initialized);
    TRY(check_device(ordinal));
    *device = ordinal;
    return SUCCESS;
}

EXPORT Result cuDeviceGetName(char *name, int size, int device) {
    ENTER(check_initialized);
    TRY(check_device(device));
    snprintf(name, size, "Emulated sm_%d", (int)state.capability);
    return SUCCESS;
}

EXPORT Result cuDeviceTotalMem_v2(size_t *bytes, int device) {
    ENTER(check_initialized);
    *bytes = state.memory_limit;
    return check_device(device);
}

/* The most that a block can opt in to. */
int shared_memory_limit(void) {
    int sm = state.capability;
    return 1024 * (sm < 80 ? 64 : sm == 80 || sm == 87 ? 163 : sm == 90 || sm == 100 ? 227 : 99);
}

EXPORT Result cuDeviceGetAttribute(int *value, int attribute, int device) {
    ENTER(check_initialized);
    TRY(check_device(device));
    switch (attribute) {
    case 1: *value = 1024; break;                   /* MAX_THREADS_PER_BLOCK */
    case 5: *value = INT32_MAX; break;              /* MAX_GRID_DIM_X */
    case 8: *value = 48 * 1024; break;              /* MAX_SHARED_MEMORY_PER_BLOCK */
    case 10: *value = 32; break;                    /* WARP_SIZE */
    case 16: *value = 108; break;                   /* MULTIPROCESSOR_COUNT */
    case 75: *value = state.capability / 10; break; /* COMPUTE_CAPABILITY_MAJOR */
    case 76: *value = state.capability % 10; break; /* COMPUTE_CAPABILITY_MINOR */
    case 97: *value = shared_memory_limit(); break; /* MAX_SHARED_MEMORY_PER_BLOCK_OPTIN */
    default: return refuse(INVALID_VALUE, "device attribute %d is not emulated", attribute);
    }
    return SUCCESS;
}

/* The context */

EXPORT Result cuDevicePrimaryCtxRetain(void **context, int device) {
    ENTER(check_initialized);
    TRY(check_device(device));
    state.context_references++;
    *context = &primary;
    return SUCCESS;
}

EXPORT Result cuDevicePrimaryCtxRelease_v2(int device) {
    ENTER(check_initialized);
    TRY(check_device(device));
    if (!state.context_references) return refuse(INVALID_CONTEXT, "the context is not retained");
    if (!--state.context_references) lose_memory();
    return SUCCESS;
}

EXPORT Result cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    ENTER(check_initialized);
    *flags = 0;
    *active = state.context_references > 0;
    return check_device(device);
}

EXPORT Result cuCtxPushCurrent_v2(void *context) {
    ENTER(check_initialized);
    if (context != &primary) return refuse(INVALID_CONTEXT, "%p is not a context", context);
    if (depth == MAX_DEPTH) return refuse(INVALID_VALUE, "contexts are pushed and never popped");
    depth++;
    return SUCCESS;
}

EXPORT Result cuCtxPopCurrent_v2(void **context) {
    ENTER(check_initialized);
    if (!depth) return refuse(INVALID_CONTEXT, "there is no context to pop");
    depth--;
    if (context) *context = &primary;
    return SUCCESS;
}

/* Replaces the top of the stack; null pops it. */
EXPORT Result cuCtxSetCurrent(void *context) {
    ENTER(check_initialized);
    if (context && context != &primary) return INVALID_CONTEXT;
    depth = (depth ? depth - 1 : 0) + (context != NULL);
    return SUCCESS;
}

EXPORT Result cuCtxGetCurrent(void **context) {
    ENTER(check_initialized);
    *context = depth ? &primary : NULL;
    return SUCCESS;
}

EXPORT Result cuCtxGetDevice(int *device) {
    ENTER(check_initialized);
    if (!depth) return INVALID_CONTEXT;
    *device = 0;
    return SUCCESS;
}
