/* Streams, events, capture and graphs. Work runs as late as the driver's rules allow, so that a
   missing synchronisation gives a wrong result. */

#include "driver.h"

#include <pthread.h>
#include <time.h>

typedef struct {
    Work *first, *last;
} Queue;

typedef struct {
    Kind kind;
    Queue queue;
} Graph;

typedef enum { GLOBAL, THREAD_LOCAL, RELAXED } CaptureMode;
typedef enum { NOT_CAPTURING, ACTIVE, INVALIDATED } CaptureStatus;

struct Stream {
    Kind kind;
    bool blocking; /* Whether it takes turns with the legacy stream. */
    Queue queue, captured;
    uint64_t submitted, finished;
    CaptureStatus capture;
    CaptureMode mode;
    pthread_t capturer;
    Stream *next;
};

typedef struct Event {
    Kind kind;
    bool timed;
    Stream *stream;
    uint64_t position;
    double milliseconds;
} Event;

static Stream legacy = {STREAM}; /* The head of the list of streams. */
#define EACH_STREAM(name) for (Stream *name = &legacy; name; name = name->next)

static void append(Queue *queue, Work work) {
    Work *copy = malloc(sizeof work + work.payload_size);
    *copy = work;
    copy->next = NULL;
    if (work.payload_size) copy->payload = memcpy(copy + 1, work.payload, work.payload_size);
    *(queue->first ? &queue->last->next : &queue->first) = copy;
    queue->last = copy;
}

static Work *pop(Queue *queue) {
    Work *work = queue->first;
    queue->first = work->next;
    return work;
}

static void clear(Queue *queue) {
    while (queue->first) free(pop(queue));
}

/* After a fault, work is dropped and every call gives the same error. */
static Result run_until(Stream *stream, uint64_t position) {
    while (stream->finished < position) {
        Work *work = pop(&stream->queue);
        if (!state.error) state.error = work->run(work);
        stream->finished++;
        free(work);
    }
    return state.error;
}

static Result run_wait(const Work *work) {
    return run_until(work->wait.stream, work->wait.position);
}

static void enqueue(Stream *stream, Work work) {
    append(&stream->queue, work);
    stream->submitted++;
}

static Result invalidate(Stream *stream, Result result, const char *call) {
    stream->capture = INVALIDATED;
    return refuse(result, "%s is not allowed while a stream is capturing", call);
}

/* Handles 0 and 1 are the legacy stream, and 2 is the calling thread's own. */
static Stream *named(Stream *handle) {
    static __thread Stream *own;
    if ((uintptr_t)handle != 2) return (uintptr_t)handle < 2 ? &legacy : handle;
    if (!own) {
        own = malloc(sizeof *own);
        *own = (Stream){STREAM, .blocking = true, .next = legacy.next};
        legacy.next = own;
    }
    return own;
}

static Result find(Stream **stream) { return check_handle(*stream = named(*stream), STREAM); }

static Result take_turn(Stream *stream) {
    EACH_STREAM(other) {
        if (!(stream == &legacy ? other->blocking : stream->blocking && other == &legacy)) continue;
        if (other->capture) return invalidate(other, STREAM_CAPTURE_IMPLICIT, "the legacy stream");
        if (other->queue.first)
            enqueue(stream, (Work){run_wait, .wait = {other, other->submitted}});
    }
    return SUCCESS;
}

bool is_capturing(Stream *stream) { return stream && named(stream)->capture; }

Result submit(Stream *stream, Work work) {
    TRY(find(&stream));
    if (stream->capture == INVALIDATED) return STREAM_CAPTURE_INVALIDATED;
    if (stream->capture) {
        append(&stream->captured, work);
    } else {
        TRY(take_turn(stream));
        enqueue(stream, work);
    }
    return SUCCESS;
}

Result synchronize(Stream *stream) {
    TRY(find(&stream));
    if (stream->capture) return invalidate(stream, STREAM_CAPTURE_UNSUPPORTED, "synchronising");
    if (stream == &legacy) TRY(take_turn(stream));
    return run_until(stream, stream->submitted);
}

Result synchronize_all(void) {
    EACH_STREAM(stream) run_until(stream, stream->submitted);
    return state.error;
}

/* For the calls that cuda.h calls potentially unsafe. */
Result check_no_capture(const char *call) {
    EACH_STREAM(stream) {
        if (!stream->capture || stream->mode == RELAXED) continue;
        if (stream->mode == GLOBAL || pthread_equal(stream->capturer, pthread_self()))
            return invalidate(stream, STREAM_CAPTURE_UNSUPPORTED, call);
    }
    return SUCCESS;
}

/* Lets one test's fault not fail the next. A real context never recovers. */
EXPORT void emulator_recover(void) {
    __attribute__((cleanup(unlock))) bool held = lock(__func__);
    if (state.error) synchronize_all();
    state.error = SUCCESS;
}

EXPORT Result cuCtxSynchronize(void) {
    ENTER(check_context);
    EACH_STREAM(stream) {
        if (stream->capture) return invalidate(stream, STREAM_CAPTURE_UNSUPPORTED, __func__);
    }
    return synchronize_all();
}

EXPORT Result cuStreamCreate(Stream **handle, unsigned flags) {
    ENTER(check_context);
    if (flags > 1) return INVALID_VALUE;
    Stream *stream = *handle = new_handle(STREAM, sizeof *stream);
    stream->blocking = !flags;
    stream->next = legacy.next;
    legacy.next = stream;
    return SUCCESS;
}

EXPORT Result cuStreamDestroy_v2(Stream *stream) {
    ENTER(check_context);
    if ((uintptr_t)stream <= 2) return INVALID_HANDLE;
    TRY(destroy_handle(stream, STREAM));
    run_until(stream, stream->submitted);
    EACH_STREAM(other) if (other->next == stream) other->next = stream->next;
    return SUCCESS;
}

EXPORT Result cuStreamSynchronize(Stream *stream) {
    ENTER(check_context);
    TRY(check_no_capture("cuStreamSynchronize"));
    return synchronize(stream);
}

/* Events */

static Result run_record(const Work *work) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    work->event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return SUCCESS;
}

static Result check_event(Event *event, Stream *stream) {
    if (is_capturing(stream)) return refuse(NOT_SUPPORTED, "captured events are not emulated");
    return check_handle(event, EVENT);
}

EXPORT Result cuEventCreate(Event **event, unsigned flags) {
    ENTER(check_context);
    if (flags > 7) return INVALID_VALUE;
    *event = new_handle(EVENT, sizeof **event);
    (*event)->timed = !(flags & 2);
    return SUCCESS;
}

EXPORT Result cuEventDestroy_v2(Event *event) {
    ENTER(check_context);
    return destroy_handle(event, EVENT);
}

EXPORT Result cuEventRecord(Event *event, Stream *stream) {
    ENTER(check_context);
    TRY(check_event(event, stream));
    TRY(submit(stream, (Work){run_record, .event = event}));
    event->stream = named(stream);
    event->position = event->stream->submitted;
    return SUCCESS;
}

EXPORT Result cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    ENTER(check_context);
    TRY(check_event(event, stream));
    if (flags) return INVALID_VALUE;
    if (!event->stream) return SUCCESS;
    return submit(stream, (Work){run_wait, .wait = {event->stream, event->position}});
}

EXPORT Result cuEventSynchronize(Event *event) {
    ENTER(check_context);
    TRY(check_handle(event, EVENT));
    TRY(check_no_capture("cuEventSynchronize"));
    return event->stream ? run_until(event->stream, event->position) : SUCCESS;
}

EXPORT Result cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    ENTER(check_context);
    for (Event *both[] = {start, end}, **event = both; event < both + 2; event++) {
        TRY(check_handle(*event, EVENT));
        if (!(*event)->timed || !(*event)->stream) return INVALID_HANDLE;
        if ((*event)->stream->finished < (*event)->position) return NOT_READY;
    }
    *milliseconds = end->milliseconds - start->milliseconds;
    return SUCCESS;
}

/* Capture and graphs */

EXPORT Result cuStreamBeginCapture_v2(Stream *stream, CaptureMode mode) {
    ENTER(check_context);
    TRY(find(&stream));
    if (mode > RELAXED) return INVALID_VALUE;
    if (stream == &legacy)
        return refuse(STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured");
    if (stream->capture) return refuse(ILLEGAL_STATE, "the stream is capturing already");
    stream->capture = ACTIVE;
    stream->mode = mode;
    stream->capturer = pthread_self();
    state.captures++;
    return SUCCESS;
}

EXPORT Result cuStreamIsCapturing(Stream *stream, CaptureStatus *status) {
    ENTER(check_context);
    TRY(find(&stream));
    *status = stream->capture;
    return SUCCESS;
}

EXPORT Result cuStreamEndCapture(Stream *stream, Graph **graph) {
    ENTER(check_context);
    TRY(find(&stream));
    if (!stream->capture) return refuse(ILLEGAL_STATE, "the stream is not capturing");
    if (stream->mode != RELAXED && !pthread_equal(stream->capturer, pthread_self()))
        return STREAM_CAPTURE_WRONG_THREAD;
    *graph = stream->capture == ACTIVE ? new_handle(GRAPH, sizeof **graph) : NULL;
    if (*graph) (*graph)->queue = stream->captured;
    else clear(&stream->captured);
    stream->captured = (Queue){0};
    stream->capture = NOT_CAPTURING;
    return *graph ? SUCCESS : STREAM_CAPTURE_INVALIDATED;
}

EXPORT Result cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, uint64_t flags) {
    ENTER(check_context);
    TRY(check_handle(graph, GRAPH));
    if (flags) return refuse(INVALID_VALUE, "graph flags %#lx are not emulated", flags);
    *executable = new_handle(EXECUTABLE, sizeof **executable);
    for (Work *work = graph->queue.first; work; work = work->next)
        append(&(*executable)->queue, *work);
    return SUCCESS;
}

EXPORT Result cuGraphLaunch(Graph *executable, Stream *stream) {
    ENTER(check_context);
    TRY(check_handle(executable, EXECUTABLE));
    TRY(find(&stream));
    if (stream->capture) return invalidate(stream, STREAM_CAPTURE_UNSUPPORTED, "cuGraphLaunch");
    for (Work *work = executable->queue.first; work; work = work->next) TRY(submit(stream, *work));
    state.graph_launches++;
    return SUCCESS;
}

static Result destroy_graph(Graph *graph, Kind kind) {
    TRY(destroy_handle(graph, kind));
    clear(&graph->queue);
    return SUCCESS;
}

EXPORT Result cuGraphDestroy(Graph *graph) {
    ENTER(check_context);
    return destroy_graph(graph, GRAPH);
}

EXPORT Result cuGraphExecDestroy(Graph *graph) {
    ENTER(check_context);
    return destroy_graph(graph, EXECUTABLE);
}
