/* A libc_runtime_api.so independent of hetu-runtime, for tests of `install --comm-only`.
 * Its arrays are 48 bytes, as later Hetu's are. GPU memory and streams are the CUDA driver's, or
 * without a driver plain memory and the default stream. Arrays are contiguous. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct { int32_t id, type; } Context;
typedef struct { void *data; Context ctx; int32_t ndim; int64_t *shape, *stride; int32_t nbits, dtype; } Array;
typedef struct { int32_t device; void **handle, *raw; } Stream;

/* Identifies this library in a test. */
const int foreign_arrays = 1;

static void *driver;
#define CUDA(name, ...) ((int (*)())dlsym(driver, #name))(__VA_ARGS__)

/* Makes GPU 0 current. Returns 0 if there is no GPU. */
static int select_gpu(void) {
    void *context;
    if (!driver && !(driver = dlopen("libcuda.so.1", RTLD_LAZY))) return 0;
    return !CUDA(cuInit, 0) && !CUDA(cuDevicePrimaryCtxRetain, &context, 0) &&
           !CUDA(cuCtxSetCurrent, context);
}

static int is_on_gpu(const Array *array) { return array->ctx.type == 2 && select_gpu(); }

static size_t get_byte_count(const Array *array) {
    size_t total = 4;
    for (int axis = 0; axis < array->ndim; axis++) total *= array->shape[axis];
    return total;
}

int DLArrayAlloc(int64_t *shape, int64_t *stride, int32_t ndim, Context ctx, Array **out) {
    const size_t shape_bytes = ndim * sizeof *shape;
    Array *array = *out = calloc(1, sizeof *array + 2 * shape_bytes);
    *array = (Array){.ctx = ctx, .ndim = ndim, .nbits = 32, .shape = memcpy(array + 1, shape, shape_bytes)};
    array->stride = memcpy(array->shape + ndim, stride, shape_bytes);
    if (is_on_gpu(array)) return CUDA(cuMemAlloc_v2, &array->data, get_byte_count(array));
    return !(array->data = malloc(get_byte_count(array)));
}

int DLArrayFree(Array *array) {
    const int status = is_on_gpu(array) ? CUDA(cuMemFree_v2, array->data) : (free(array->data), 0);
    free(array);
    return status;
}

int DLArrayCopyFromTo(Array *from, Array *to) {
    if (is_on_gpu(from) || is_on_gpu(to)) return CUDA(cuMemcpy, to->data, from->data, get_byte_count(from));
    memcpy(to->data, from->data, get_byte_count(from));
    return 0;
}

int DLStreamCreate(int32_t device, Stream **out) {
    Stream *stream = *out = malloc(sizeof *stream);
    *stream = (Stream){device, &stream->raw, NULL};
    return select_gpu() ? CUDA(cuStreamCreate, &stream->raw, 0) : 0;
}

int DLStreamSync(Stream *stream) { return select_gpu() ? CUDA(cuStreamSynchronize, stream->raw) : 0; }

int DLStreamDestroy(Stream *stream) {
    const int status = select_gpu() ? CUDA(cuStreamDestroy_v2, stream->raw) : 0;
    free(stream);
    return status;
}
