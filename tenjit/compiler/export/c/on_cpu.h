/* The part of library.c that runs a model on the CPU. on_gpu.h has the same functions. */

#include <pthread.h>

static _Alignas(ALIGNMENT) int64_t pool[POOL_BYTES / 8];

static void forget_workers(void) { memset(pool + 1, 0, sizeof pool - sizeof *pool); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

/* They sleep inside the library, so they must end before it is unloaded. */
__attribute__((destructor)) static void dismiss_workers(void) { native_dismiss(pool); }

static tenjit_status check_device(Context *context, int number, tenjit_device device) {
    if (device.device_type == TENJIT_CPU) return TENJIT_OK;
    return REFUSE("%s must be on the CPU, got device type %d", PORTS[number].label,
                  device.device_type);
}

static tenjit_status set_device_option(Context *context, tenjit_option option) {
    return no_such_option(context, option);
}

static tenjit_status start_device(Context *context) {
    (void)context;
    __atomic_store_n(&pool[0], (intptr_t)native_parallel, __ATOMIC_RELAXED);
    return TENJIT_OK;
}

static tenjit_status run_on_device(Context *context) {
    int64_t *frame = context->frame;
    TRY(reserve(context, &context->arena, frame[FRAME_ARENA_BYTES]));
    frame[FRAME_POOL] = (intptr_t)pool;
    frame[FRAME_WEIGHTS] = (intptr_t)WEIGHTS;
    frame[FRAME_ARENA] = (intptr_t)context->arena.span.start;
    native_launch(frame);
    return TENJIT_OK;
}

static tenjit_status deliver(Context *context, struct span destination, void *source) {
    (void)context;
    memcpy(destination.start, source, destination.size);
    return TENJIT_OK;
}

static void stop_device(Context *context) { free(context->arena.span.start); }
