/* Device memory, pinned host memory, copies and memsets. */

#include "driver.h"

Region regions[REGIONS];

typedef struct Pinned {
    Region region;
    struct Pinned *next;
} Pinned;
static Pinned *all_pinned;

static char *poisoned(size_t size) {
    void *data;
    return posix_memalign(&data, 256, size) ? NULL : memset(data, POISON, size);
}

EXPORT Result cuMemAlloc_v2(uint64_t *address, size_t size) {
    ENTER(check_context);
    TRY(check_no_capture("cuMemAlloc"));
    if (!size) return refuse(INVALID_VALUE, "cuMemAlloc of no bytes");
    int64_t room = state.memory_limit - state.allocated_bytes;
    if (room < 0 || size > (size_t)room || size >> (OFFSET_BITS - 1)) return OUT_OF_MEMORY;
    if (state.allocations >= REGIONS - 1) return OUT_OF_MEMORY;
    /* Numbers go round, so that an address stays invalid for long after it is freed. */
    static uint64_t number;
    do number = (number + 1) % REGIONS;
    while (number == SHARED_REGION || regions[number].data);
    char *data = poisoned(size);
    if (!data) return OUT_OF_MEMORY;
    regions[number] = (Region){data, size};
    state.allocations++;
    state.allocated_bytes += size;
    *address = (uint64_t)TAG << 48 | number << OFFSET_BITS | FIRST_OFFSET;
    return SUCCESS;
}

EXPORT Result cuMemFree_v2(uint64_t address) {
    ENTER(check_context);
    TRY(check_no_capture("cuMemFree"));
    if (!address) return SUCCESS;
    if (!resolve(address, 1) || offset_of(address))
        return refuse(INVALID_VALUE, "cuMemFree of %#lx, which is no allocation", address);
    TRY(synchronize_all());
    Region *region = region_of(address);
    state.allocations--;
    state.allocated_bytes -= region->size;
    free(region->data);
    *region = (Region){0};
    return SUCCESS;
}

/* With the context's last reference. What is lost stays in the counts, as the leak that it is. */
void lose_memory(void) {
    synchronize_all();
    for (Region *region = regions; region < regions + REGIONS; region++) {
        free(region->data);
        *region = (Region){0};
    }
}

EXPORT Result cuMemGetInfo_v2(size_t *available, size_t *total) {
    ENTER(check_context);
    *total = state.memory_limit;
    *available = state.memory_limit - state.allocated_bytes;
    return SUCCESS;
}

/* Pinned memory has one address, on the host and on the device. */

char *pinned(uint64_t address, uint64_t size) {
    for (Pinned *entry = all_pinned; entry; entry = entry->next) {
        uint64_t offset = address - (uint64_t)entry->region.data;
        if (offset < entry->region.size && size <= entry->region.size - offset)
            return (char *)address;
    }
    return NULL;
}

EXPORT Result cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    ENTER(check_context);
    TRY(check_no_capture("cuMemHostAlloc"));
    if (flags > 7) return INVALID_VALUE;
    if (!(*address = poisoned(size))) return OUT_OF_MEMORY;
    Pinned *entry = malloc(sizeof *entry);
    *entry = (Pinned){{*address, size}, all_pinned};
    all_pinned = entry;
    state.allocations++;
    return SUCCESS;
}

EXPORT Result cuMemAllocHost_v2(void **address, size_t size) {
    return cuMemHostAlloc(address, size, 0);
}

EXPORT Result cuMemHostGetDevicePointer_v2(uint64_t *device, void *host, unsigned flags) {
    ENTER(check_context);
    *device = (uint64_t)host;
    return pinned(*device, 1) && !flags ? SUCCESS : INVALID_VALUE;
}

EXPORT Result cuMemFreeHost(void *address) {
    ENTER(check_context);
    TRY(check_no_capture("cuMemFreeHost"));
    TRY(synchronize_all());
    for (Pinned **link = &all_pinned, *entry; (entry = *link); link = &entry->next)
        if (entry->region.data == address) {
            *link = entry->next;
            free(address);
            free(entry);
            state.allocations--;
            return SUCCESS;
        }
    return refuse(INVALID_VALUE, "cuMemFreeHost of %p, which is no allocation", address);
}

EXPORT Result cuPointerGetAttribute(void *value, int attribute, uint64_t address) {
    ENTER(check_initialized);
    if (!resolve(address, 1) && !pinned(address, 1)) return INVALID_VALUE;
    switch (attribute) {
    case 2: *(unsigned *)value = region_of(address) ? 2 : 1; return SUCCESS; /* MEMORY_TYPE */
    case 9: *(int *)value = 0; return SUCCESS;                               /* DEVICE_ORDINAL */
    default: return refuse(INVALID_VALUE, "pointer attribute %d is not emulated", attribute);
    }
}

/* Copies and memsets */

static Result check_device(uint64_t address, uint64_t size) {
    if (resolve(address, size) || pinned(address, size)) return SUCCESS;
    return refuse(INVALID_VALUE, "%lu bytes at %#lx are not in one allocation", size, address);
}

static Result check_host(const void *address) {
    if (address && !region_of((uint64_t)address)) return SUCCESS;
    return refuse(INVALID_VALUE, "%p is not a host address", address);
}

static char *locate(uint64_t address, uint64_t size) {
    return region_of(address) ? resolve(address, size) : (char *)address;
}

static Result run_copy(const Work *work) {
    char *to = locate(work->copy.to, work->copy.size);
    char *from = work->payload_size ? work->payload : locate(work->copy.from, work->copy.size);
    if (!to || !from) return refuse(ILLEGAL_ADDRESS, "a copy's memory has been freed");
    memmove(to, from, work->copy.size);
    return SUCCESS;
}

static Result run_fill(const Work *work) {
    char *to = locate(work->fill.to, work->fill.count * work->fill.width);
    if (!to) return refuse(ILLEGAL_ADDRESS, "a memset's memory has been freed");
    for (uint64_t i = 0; i < work->fill.count; i++)
        memcpy(to + i * work->fill.width, &work->fill.value, work->fill.width);
    return SUCCESS;
}

static Result upload(uint64_t to, const void *from, size_t size, Stream *stream) {
    if (!size) return SUCCESS;
    TRY(check_device(to, size));
    TRY(check_host(from));
    Work work = {run_copy, .copy = {to, (uint64_t)from, size}};
    /* Pageable memory is staged before the call returns. A graph keeps only its address. */
    if (!pinned((uint64_t)from, size) && !is_capturing(stream))
        work.payload = (void *)from, work.payload_size = size;
    state.uploads++;
    state.uploaded_bytes += size;
    return submit(stream, work);
}

static Result download(void *to, uint64_t from, size_t size, Stream *stream) {
    if (!size) return SUCCESS;
    TRY(check_host(to));
    TRY(check_device(from, size));
    state.downloads++;
    return submit(stream, (Work){run_copy, .copy = {(uint64_t)to, from, size}});
}

static Result fill(uint64_t to, uint32_t value, uint32_t width, size_t count, Stream *stream) {
    if (!count) return SUCCESS;
    if (to % width) return refuse(INVALID_VALUE, "a memset at %#lx is misaligned", to);
    TRY(check_device(to, count * width));
    return submit(stream, (Work){run_fill, .fill = {to, count, value, width}});
}

EXPORT Result cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t size, Stream *stream) {
    ENTER(check_context);
    return upload(to, from, size, stream);
}

/* From pageable memory, this may return before the bytes have reached the device. */
EXPORT Result cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t size) {
    ENTER(check_context);
    TRY(synchronize(NULL));
    TRY(upload(to, from, size, NULL));
    return pinned((uint64_t)from, size) ? synchronize(NULL) : SUCCESS;
}

EXPORT Result cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t size, Stream *stream) {
    ENTER(check_context);
    return download(to, from, size, stream);
}

EXPORT Result cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size) {
    ENTER(check_context);
    TRY(download(to, from, size, NULL));
    return synchronize(NULL);
}

EXPORT Result cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t size, Stream *stream) {
    ENTER(check_context);
    if (!size) return SUCCESS;
    TRY(check_device(to, size));
    TRY(check_device(from, size));
    return submit(stream, (Work){run_copy, .copy = {to, from, size}});
}

EXPORT Result cuMemcpyDtoD_v2(uint64_t to, uint64_t from, size_t size) {
    return cuMemcpyDtoDAsync_v2(to, from, size, NULL);
}

/* Unified addressing tells the direction. */
EXPORT Result cuMemcpyAsync(uint64_t to, uint64_t from, size_t size, Stream *stream) {
    if (!region_of(from)) return cuMemcpyHtoDAsync_v2(to, (void *)from, size, stream);
    if (!region_of(to)) return cuMemcpyDtoHAsync_v2((void *)to, from, size, stream);
    return cuMemcpyDtoDAsync_v2(to, from, size, stream);
}

EXPORT Result cuMemsetD8Async(uint64_t to, uint8_t value, size_t count, Stream *stream) {
    ENTER(check_context);
    return fill(to, value, 1, count, stream);
}

EXPORT Result cuMemsetD32Async(uint64_t to, uint32_t value, size_t count, Stream *stream) {
    ENTER(check_context);
    return fill(to, value, 4, count, stream);
}

EXPORT Result cuMemsetD8_v2(uint64_t to, uint8_t value, size_t count) {
    ENTER(check_context);
    return fill(to, value, 1, count, NULL);
}

EXPORT Result cuMemsetD32_v2(uint64_t to, uint32_t value, size_t count) {
    ENTER(check_context);
    return fill(to, value, 4, count, NULL);
}
