/* The part of library.c that runs a model on a GPU. on_cpu.h has the same functions. */

#include <pthread.h>

enum { MAX_GPUS = 64 };

/* The contexts on one GPU share its module and weights. */
static int64_t gpus[MAX_GPUS][DEVICE_SIZE];

static void describe_gpus(void) {
    for (int n = 0; n < MAX_GPUS; n++) {
        gpus[n][DEVICE_ORDINAL] = n;
        gpus[n][DEVICE_HOST_WEIGHTS] = (intptr_t)WEIGHTS;
        native_describe(gpus[n]);
    }
}

static tenjit_status report_status(Context *context, int64_t status) {
    if (!status) return TENJIT_OK;
    return fail(context, status, "%s", (const char *)(context->queue + QUEUE_MESSAGE));
}

static tenjit_status check_device(Context *context, int number, tenjit_device device) {
    context->on_gpu[number] = device.device_type == TENJIT_CUDA;
    if (context->on_gpu[number] ? device.device_id == context->gpu : device.device_type == TENJIT_CPU)
        return TENJIT_OK;
    return REFUSE("%s must be on the CPU or on GPU %d, got device %d of type %d",
                  PORTS[number].label, context->gpu, device.device_id, device.device_type);
}

static tenjit_status set_device_option(Context *context, tenjit_option option) {
    if (option.key == TENJIT_STREAM) {
        context->stream = option.value ? option.value : LEGACY_STREAM;
        return TENJIT_OK;
    }
    if (option.key != TENJIT_GPU) return no_such_option(context, option);
    if (option.value < 0 || option.value >= MAX_GPUS)
        return fail(context, TENJIT_BAD_CALL, "there is no GPU %" PRId64, option.value);
    context->gpu = option.value;
    return TENJIT_OK;
}

static tenjit_status start_device(Context *context) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, describe_gpus);
    context->queue[QUEUE_DEVICE] = (intptr_t)gpus[context->gpu];
    return report_status(context, native_attach(context->queue));
}

static tenjit_status run_on_device(Context *context) {
    int64_t *sizes = context->frame + FRAME_REST + TENSORS, *on_gpu = sizes + TENSORS;
    int64_t *queue = context->queue;
    queue[QUEUE_STREAM] = context->stream;
    queue[QUEUE_WAIT] = !context->stream;
    for (int n = 0; n < TENSORS; n++) {
        sizes[n] = context->tensors[n].size;
        on_gpu[n] = context->on_gpu[n];
        /* A caller who names no stream fills its tensors on the default one. */
        if (on_gpu[n] && !context->stream) queue[QUEUE_STREAM] = LEGACY_STREAM;
    }
    return report_status(context, native_call(queue, context->frame));
}

static tenjit_status deliver(Context *context, struct span destination, void *source) {
    return report_status(context, native_deliver(context->queue, destination.start, 0, source, destination.size));
}

static void stop_device(Context *context) {
    if (context->queue[QUEUE_DEVICE]) native_detach(context->queue);
}
