/* The C interface of an exported library: checks tensors, fills a frame and calls the artifact.
 *
 * It is the same for every model; tables.h holds what differs. A model may have any name, so no
 * name here ends as a public one does (_create, _run, _error, _context, _inputs and so on). */

#define _GNU_SOURCE
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>

#define HIDDEN __attribute__((visibility("hidden")))

#include "machine.h"
#include "tables.h"

#define TRY(call)                        \
    do {                                 \
        tenjit_status status_ = (call);  \
        if (status_) return status_;     \
    } while (0)

enum { INPUTS = PUBLIC(_inputs), OUTPUTS = PUBLIC(_outputs), TENSORS = INPUTS + OUTPUTS };
/* After the symbols, a frame holds the answers of `plan` or the addresses for `run`. */
enum { FRAME_REST = FRAME_SYMBOLS + SYMBOL_COUNT };
enum { HUGE_PAGE = 2 << 20 };
_Static_assert(ALIGNMENT <= 64, "data.s must align the weights");

struct span {
    char *start;
    size_t size;
};

/* Memory that is kept between runs. */
struct block {
    struct span span;
    int small_runs;
};

typedef struct PUBLIC(_context) {
    int64_t threads; /* 0 if creating the context failed. */
    int64_t signals; /* From tenjit.load, through which Python's signal handlers get to run. */
    tenjit_status status;
    char message[2048];
    struct block arena, results, dependent_results;
    int64_t grown_bytes; /* The arena's size after data-dependent sizes outgrew a plan, or 0. */
    int small_runs;      /* How many runs in a row have needed much less than that. */
    struct span tensors[TENSORS + 1];
    int64_t result_shapes[OUTPUT_AXES + 1];
    int64_t frame[FRAME_REST + 3 * TENSORS + OUTPUT_AXES + WORK_WORDS];
    /* For a GPU. The stream is 0 if the caller has named none. */
    int gpu;
    int64_t stream, queue[QUEUE_SIZE];
    bool on_gpu[TENSORS + 1];
} Context;

/* Messages */

/* Appends to the context's message, and returns `status`. */
__attribute__((format(printf, 3, 4)))
static tenjit_status fail(Context *context, tenjit_status status, const char *format, ...) {
    size_t used = strlen(context->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context->message + used, sizeof context->message - used, format, arguments);
    va_end(arguments);
    return context->status = status;
}

#define REFUSE(...) fail(context, TENJIT_BAD_TENSOR, __VA_ARGS__)

static tenjit_status add_shape(Context *context, const int64_t *shape, int rank) {
    REFUSE("[");
    for (int axis = 0; axis < rank; axis++) REFUSE("%s%" PRId64, axis ? ", " : "", shape[axis]);
    return REFUSE("]");
}

static tenjit_status add_dtype(Context *context, tenjit_dtype dtype) {
    static const char *const kinds[UINT8_MAX + 1] = {
        [TENJIT_INT] = "int",       [TENJIT_UINT] = "uint", [TENJIT_FLOAT] = "float",
        [TENJIT_BFLOAT] = "bfloat", [TENJIT_BOOL] = "bool", [TENJIT_COMPLEX] = "complex",
    };
    if (kinds[dtype.code] && dtype.lanes == 1) return REFUSE("%s%d", kinds[dtype.code], dtype.bits);
    return REFUSE("code %d with %d bits and %d lanes", dtype.code, dtype.bits, dtype.lanes);
}

static tenjit_status no_such_option(Context *context, tenjit_option option) {
    return fail(context, TENJIT_BAD_CALL, "there is no option %" PRId64, option.key);
}

/* Memory */

static bool overlap(struct span a, struct span b) {
    uintptr_t first = (uintptr_t)a.start, second = (uintptr_t)b.start;
    return a.size && b.size && first < second + b.size && second < first + a.size;
}

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

/* Counts the runs in a row that need a fraction of what is held, and says when to free it.
 * This is `Usage` of runtime/memory.py. */
static bool has_shrunk(int *small_runs, size_t held, size_t needed) {
    *small_runs = held >= WORTH_FREEING && needed < held / SLACK ? *small_runs + 1 : 0;
    return *small_runs > PATIENCE;
}

/* Makes `kept` hold `size` bytes; in huge pages if it is large, to spare the TLB. */
static tenjit_status reserve(Context *context, struct block *kept, size_t size) {
    struct span *block = &kept->span;
    bool too_large = has_shrunk(&kept->small_runs, block->size, size);
    if (block->start && size <= block->size && !too_large) return TENJIT_OK;
    free(block->start);
    size_t unit = size >= HUGE_PAGE / 2 ? HUGE_PAGE : ALIGNMENT;
    size_t whole = round_up(size ? size : 1, unit);
    block->start = size <= PTRDIFF_MAX ? aligned_alloc(unit, whole) : NULL;
    block->size = block->start ? whole : 0;
    if (!block->start) return fail(context, TENJIT_NO_MEMORY, "cannot allocate %zu bytes", size);
    if (unit == HUGE_PAGE) madvise(block->start, whole, MADV_HUGEPAGE);
    return TENJIT_OK;
}

#include "device.h" /* on_cpu.h or on_gpu.h */

/* Tensors. Each has a number: the inputs come first, then the outputs. */

static tenjit_status check_type(Context *context, int number, const tenjit_tensor *tensor) {
    const struct port *port = &PORTS[number];
    if (memcmp(&tensor->dtype, &port->dtype, sizeof port->dtype)) {
        REFUSE("%s must be %s, got ", port->label, port->type);
        return add_dtype(context, tensor->dtype);
    }
    if (tensor->ndim != port->rank)
        return REFUSE("%s must be %s, got rank %d", port->label, port->type, tensor->ndim);
    if (port->rank && !tensor->shape) return REFUSE("the shape of %s is null", port->label);
    return TENJIT_OK;
}

/* Records the tensor's size in bytes. As in NumPy, overflow is an error even if it is empty. */
static tenjit_status measure(Context *context, int number, const int64_t *shape) {
    const struct port *port = &PORTS[number];
    int64_t size = port->dtype.bits / 8;
    bool empty = false;
    for (int axis = 0; axis < port->rank; axis++) {
        empty |= !shape[axis];
        if (shape[axis] < 0 || (shape[axis] && __builtin_mul_overflow(size, shape[axis], &size))) {
            REFUSE("%s cannot have the shape ", port->label);
            return add_shape(context, shape, port->rank);
        }
    }
    context->tensors[number].size = empty ? 0 : size;
    return TENJIT_OK;
}

/* Checks a measured tensor's device and layout, and records where its elements start. */
static tenjit_status locate(Context *context, int number, const tenjit_tensor *tensor) {
    const char *label = PORTS[number].label;
    struct span *span = &context->tensors[number];
    TRY(check_device(context, number, tensor->device));
    if (!span->size) {
        span->start = (char *)context->frame; /* Any real address will do. */
        return TENJIT_OK;
    }
    if (!tensor->data) return REFUSE("the data of %s is null", label);
    span->start = (char *)tensor->data + tensor->byte_offset;
    int alignment = tensor->dtype.bits / (tensor->dtype.code == TENJIT_COMPLEX ? 16 : 8);
    if ((uintptr_t)span->start % (uintptr_t)alignment)
        return REFUSE("%s must be aligned to %d bytes", label, alignment);
    int64_t stride = 1;
    for (int axis = tensor->ndim - 1; tensor->strides && axis >= 0; stride *= tensor->shape[axis--])
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride) {
            REFUSE("%s must be row-major without gaps, got strides ", label);
            return add_shape(context, tensor->strides, tensor->ndim);
        }
    return TENJIT_OK;
}

/* Checks an input's shape, and gives the symbols that are still -1 their sizes. */
static tenjit_status bind_sizes(Context *context, int number, const int64_t *shape) {
    const struct port *port = &PORTS[number];
    int64_t *symbols = context->frame + FRAME_SYMBOLS;
    for (int axis = 0; axis < port->rank; axis++) {
        int64_t size = port->shape[axis];
        if (size < 0 && symbols[~size] < 0) symbols[~size] = shape[axis];
        if (shape[axis] == (size < 0 ? symbols[~size] : size)) continue;
        REFUSE("%s must be %s, got shape ", port->label, port->type);
        add_shape(context, shape, port->rank);
        if (size < 0) REFUSE(", while %s is %" PRId64, SYMBOLS[~size], symbols[~size]);
        return TENJIT_BAD_TENSOR;
    }
    return TENJIT_OK;
}

/* The steps of a run */

/* Reports a requirement that has failed, with the sizes that it failed for. */
static tenjit_status unmet(Context *context, int64_t status) {
    const char *message = REQUIREMENTS[status - 1], *joint = ", with ";
    REFUSE("%s", message);
    for (int n = 0; SYMBOLS[n]; n++)
        if (n < GIVEN_SYMBOLS || strstr(message, SYMBOLS[n])) {
            REFUSE("%s%s = %" PRId64, joint, SYMBOLS[n], context->frame[FRAME_SYMBOLS + n]);
            joint = ", ";
        }
    return TENJIT_BAD_TENSOR;
}

static tenjit_status measure_outputs(Context *context, bool data_dependent) {
    const int64_t *shape = context->frame + FRAME_REST;
    for (int n = INPUTS; n < TENSORS; shape += PORTS[n++].rank)
        if (PORTS[n].data_dependent == data_dependent) TRY(measure(context, n, shape));
    return TENJIT_OK;
}

/* Leaves the outputs' shapes and the arena's size in the frame. */
static tenjit_status plan(Context *context, const tenjit_tensor *inputs) {
    int64_t *frame = context->frame, *symbols = frame + FRAME_SYMBOLS;
    memset(frame, 0, FRAME_REST * sizeof *frame);
    memset(context->tensors, 0, sizeof context->tensors);
    for (int n = 0; n < GIVEN_SYMBOLS; n++) symbols[n] = -1;
    frame[FRAME_THREADS] = context->threads;
    frame[FRAME_SIGNALS] = context->signals;
    for (int n = 0; n < INPUTS; n++) {
        TRY(check_type(context, n, &inputs[n]));
        TRY(measure(context, n, inputs[n].shape));
        TRY(bind_sizes(context, n, inputs[n].shape));
    }
    int64_t failed = native_plan(frame);
    return failed ? unmet(context, failed) : measure_outputs(context, false);
}

static tenjit_status report_shapes(Context *context, tenjit_tensor *output) {
    const int64_t *shape = context->frame + FRAME_REST;
    for (int n = INPUTS; n < TENSORS; n++, output++) {
        TRY(check_type(context, n, output));
        for (int axis = 0; axis < output->ndim; axis++, shape++)
            output->shape[axis] = PORTS[n].data_dependent ? -1 : *shape;
    }
    return TENJIT_OK;
}

static tenjit_status check_caller_buffers(Context *context, const tenjit_tensor *output) {
    const int64_t *shape = context->frame + FRAME_REST;
    for (int n = INPUTS; n < TENSORS; shape += PORTS[n++].rank, output++) {
        if (PORTS[n].data_dependent) continue;
        TRY(check_type(context, n, output));
        if (output->ndim && memcmp(output->shape, shape, output->ndim * sizeof *shape)) {
            REFUSE("%s must have the shape ", PORTS[n].label);
            add_shape(context, shape, output->ndim);
            REFUSE(", got ");
            return add_shape(context, output->shape, output->ndim);
        }
        TRY(locate(context, n, output));
        for (int other = 0; other < n; other++) {
            struct span own = context->tensors[n], theirs = context->tensors[other];
            bool in_place = other == PORTS[n].updates && own.start == theirs.start;
            if (overlap(own, theirs) && !in_place)
                return REFUSE("%s overlaps %s", PORTS[n].label, PORTS[other].label);
        }
    }
    return TENJIT_OK;
}

/* Points the outputs that are, or are not, data-dependent at memory of the context. */
static tenjit_status assign_context_buffers(
    Context *context, tenjit_tensor *output, bool data_dependent) {
    struct block *block = data_dependent ? &context->dependent_results : &context->results;
    size_t size = 0;
    for (int n = INPUTS; n < TENSORS; n++)
        if (PORTS[n].data_dependent == data_dependent &&
            __builtin_add_overflow(size, round_up(context->tensors[n].size, ALIGNMENT), &size))
            size = SIZE_MAX;
    TRY(reserve(context, block, size));
    char *start = block->span.start;
    int64_t *shape = context->result_shapes;
    for (int n = INPUTS; n < TENSORS; shape += PORTS[n++].rank, output++) {
        const struct port *port = &PORTS[n];
        if (port->data_dependent != data_dependent) continue;
        const int64_t *planned = context->frame + FRAME_REST + (shape - context->result_shapes);
        memcpy(shape, planned, port->rank * sizeof *shape);
        *output = (tenjit_tensor){start, {TENJIT_CPU, 0}, port->rank, port->dtype, shape, NULL, 0};
        context->tensors[n].start = start;
        context->on_gpu[n] = false;
        start += round_up(context->tensors[n].size, ALIGNMENT);
    }
    return TENJIT_OK;
}

/* Copies the data-dependent outputs from the arena, where the run has left them. */
static tenjit_status collect_dependent_outputs(Context *context, tenjit_tensor *outputs) {
    int64_t sources[TENSORS + 1];
    memcpy(sources, context->frame + FRAME_REST, TENSORS * sizeof *sources);
    native_plan(context->frame);
    TRY(measure_outputs(context, true));
    TRY(assign_context_buffers(context, outputs, true));
    for (int n = INPUTS; n < TENSORS; n++)
        if (PORTS[n].data_dependent) TRY(deliver(context, context->tensors[n], (void *)sources[n]));
    return TENJIT_OK;
}

static tenjit_status launch(Context *context, tenjit_tensor *outputs) {
    int64_t *frame = context->frame, held;
    for (int n = 0; n < TENSORS; n++) frame[FRAME_REST + n] = (intptr_t)context->tensors[n].start;
    do {
        if (frame[FRAME_FAULT]) context->grown_bytes = 2 * frame[FRAME_ARENA_BYTES];
        if (frame[FRAME_ARENA_BYTES] < context->grown_bytes)
            frame[FRAME_ARENA_BYTES] = context->grown_bytes;
        frame[FRAME_FAULT] = frame[FRAME_OVERFLOW] = 0;
        held = frame[FRAME_ARENA_BYTES];
        if (run_on_device(context)) {
            context->grown_bytes = 0; /* That size may be why the run failed. */
            return context->status;
        }
    } while (frame[FRAME_FAULT] == ARENA_TOO_SMALL);
    if (has_shrunk(&context->small_runs, context->grown_bytes, frame[FRAME_ARENA_BYTES]))
        context->grown_bytes = 0;
    int64_t failed = frame[FRAME_FAULT];
    if (!failed) {
        if (frame[FRAME_ARENA_BYTES] > held) context->grown_bytes = frame[FRAME_ARENA_BYTES];
        int64_t *block = (int64_t *)frame[FRAME_OVERFLOW];
        if (DATA_DEPENDENT_OUTPUTS) collect_dependent_outputs(context, outputs);
        for (int64_t *next; block; block = next) next = (int64_t *)*block, free(block);
        return context->status;
    }
    if (failed == INTERRUPTED) return fail(context, STATUS_INTERRUPTED, "the run was interrupted");
    if (failed < 0) return unmet(context, -failed);
    return REFUSE("%s: index %" PRId64 " is out of range for an axis of size %" PRId64,
                  INDEX_CHECKS[failed - 1], frame[FRAME_FAULT_INDEX], frame[FRAME_FAULT_EXTENT]);
}

static tenjit_status launch_into_context_buffers(Context *context, tenjit_tensor *outputs) {
    /* Earlier results that come back as inputs must outlast this run. */
    struct span *results = &context->results.span;
    char *earlier = NULL;
    for (int n = 0; n < INPUTS && !earlier; n++)
        if (overlap(context->tensors[n], *results)) earlier = results->start;
    if (earlier) *results = (struct span){NULL, 0};
    if (assign_context_buffers(context, outputs, false) == TENJIT_OK) launch(context, outputs);
    free(earlier);
    return context->status;
}

/* The steps of creating a context */

static tenjit_status check_cpu(Context *context) {
    for (const struct feature *feature = FEATURES; feature->name; feature++)
        if (!is_present(feature))
            fail(context, TENJIT_UNSUPPORTED, "%s %s",
                 context->status ? "," : "this CPU cannot run the model's target: it lacks",
                 feature->name);
    return context->status;
}

static tenjit_status choose_threads(Context *context, int64_t threads) {
    const char *setting = getenv("TENJIT_NUM_THREADS");
    if (!threads && setting && *setting) {
        threads = setting[strspn(setting, "0123456789")] ? 0 : strtoll(setting, NULL, 10);
        if (!threads)
            return fail(context, TENJIT_BAD_CALL,
                        "TENJIT_NUM_THREADS must be a number of at least 1, got '%s'", setting);
    }
    if (!threads) threads = usable_cores();
    context->threads = threads < MAX_THREADS ? threads : MAX_THREADS;
    return TENJIT_OK;
}

/* The interface */

tenjit_status PUBLIC(_create)(
    Context **result, int32_t abi, const tenjit_option *options, size_t option_count) {
    if (!result) return TENJIT_BAD_CALL;
    Context *context = *result = calloc(1, sizeof *context);
    if (!context) return TENJIT_NO_MEMORY;
    if (abi != PUBLIC(_abi))
        return fail(context, TENJIT_UNSUPPORTED, "the library has ABI %d, and the caller expects %d",
                    PUBLIC(_abi), abi);
    TRY(check_cpu(context));
    if (option_count && !options) return fail(context, TENJIT_BAD_CALL, "the options are null");
    int64_t threads = 0;
    for (size_t n = 0; n < option_count; n++) {
        if (options[n].key == OPTION_SIGNALS)
            context->signals = options[n].value;
        else if (options[n].key != TENJIT_THREADS)
            TRY(set_device_option(context, options[n]));
        else if ((threads = options[n].value) < 1)
            return fail(context, TENJIT_BAD_CALL, "threads must be at least 1, got %" PRId64, threads);
    }
    TRY(start_device(context));
    return choose_threads(context, threads);
}

tenjit_status PUBLIC(_run)(Context *context, const tenjit_tensor *inputs, size_t input_count,
                           tenjit_tensor *outputs, size_t output_count, int32_t mode) {
    if (!context) return TENJIT_BAD_CALL;
    if (!context->threads) return context->status;
    context->status = TENJIT_OK;
    context->message[0] = '\0';
    if (input_count != INPUTS || output_count != OUTPUTS)
        return fail(context, TENJIT_BAD_CALL, "expected %d inputs and %d outputs, got %zu and %zu",
                    INPUTS, OUTPUTS, input_count, output_count);
    if (input_count && !inputs) return fail(context, TENJIT_BAD_CALL, "the inputs are null");
    if (output_count && !outputs) return fail(context, TENJIT_BAD_CALL, "the outputs are null");
    if (mode < TENJIT_CONTEXT_BUFFERS || mode > TENJIT_SHAPES_ONLY)
        return fail(context, TENJIT_BAD_CALL, "there is no mode %d", mode);

    TRY(plan(context, inputs));
    if (mode == TENJIT_SHAPES_ONLY) return report_shapes(context, outputs);
    for (int n = 0; n < INPUTS; n++) TRY(locate(context, n, &inputs[n]));
    if (mode == TENJIT_CONTEXT_BUFFERS) return launch_into_context_buffers(context, outputs);
    TRY(check_caller_buffers(context, outputs));
    return launch(context, outputs);
}

tenjit_status PUBLIC(_error)(const Context *context, const char **message) {
    if (message) *message = context ? context->message : "the context is null";
    return context ? context->status : TENJIT_BAD_CALL;
}

tenjit_status PUBLIC(_destroy)(Context *context) {
    if (context) {
        stop_device(context);
        free(context->results.span.start);
        free(context->dependent_results.span.start);
        free(context);
    }
    return TENJIT_OK;
}
