/* The sparse calls of the C API. */
#include <string.h>

#include <hetu/sparse.h>

#include "check.h"

enum { MAX_RANKS = 8 };

typedef struct {
    hetu_sparse matrices[MAX_RANKS];
    int count;
} Results;

/* For CSR with 32-bit indices and float values. Exact sizes expose overruns to the sanitizer. */
static int32_t allocate_result(void *context, hetu_sparse *result) {
    Results *results = context;
    CHECK(result->dtype == HETU_FLOAT32 && result->index_dtype == HETU_INT32);
    result->major = malloc((result->rows + 1) * sizeof(int32_t));
    result->minor = malloc(result->count * sizeof(int32_t));
    result->values = malloc(result->count * sizeof(float));
    results->matrices[results->count++] = *result;
    return 0;
}

static int32_t fail_allocation(void *context, hetu_sparse *result) {
    (void)context, (void)result;
    return 1;
}

static void free_results(Results *results) {
    while (results->count) {
        const hetu_sparse *matrix = &results->matrices[--results->count];
        free(matrix->major), free(matrix->minor), free(matrix->values);
    }
}

int main(void) {
    hetu_comm *comm;
    int32_t rank, size;
    CHECK_OK(hetu_comm_init(HETU_HOST, &comm));
    CHECK_OK(hetu_comm_info(comm, &rank, &size, NULL));

    int32_t offsets[] = {0, 1, 2}, columns[] = {rank, 0};
    float values[] = {1, 10};
    const hetu_sparse input = {2, MAX_RANKS, 2, HETU_FLOAT32, HETU_INT32, 0, offsets, columns, values};
    Results results = {.count = 0};
    const hetu_sparse *first = &results.matrices[0];
    hetu_sparse_call call = {.kind = HETU_ALL_REDUCE, .format = HETU_CSR, .op = HETU_SUM,
                             .inputs = &input, .input_count = 1, .allocate = allocate_result,
                             .context = &results, .place = {HETU_HOST, NULL}};
    CHECK_OK(hetu_sparse_run(comm, &call));
    CHECK(results.count == 1 && first->canonical && first->count == (size_t)size + 1);
    CHECK(((int32_t *)first->major)[1] == size && ((int32_t *)first->minor)[size - 1] == size - 1);
    CHECK(((float *)first->values)[size] == 10 * size);
    free_results(&results);

    call.kind = HETU_ALL_GATHER;
    CHECK_OK(hetu_sparse_run(comm, &call));
    CHECK(results.count == size && *(int32_t *)results.matrices[size - 1].minor == size - 1);
    free_results(&results);

    call.kind = HETU_SPARSE_SEND_RECV, call.peer = size - 1 - rank;
    CHECK_OK(hetu_sparse_run(comm, &call));
    CHECK(results.count == 1 && *(int32_t *)first->minor == call.peer);
    free_results(&results);

    CHECK_OK(hetu_sparse_run_tagged(comm, &call, 5));
    CHECK(results.count == 1 && hetu_sparse_run_tagged(comm, &call, -1) == HETU_INVALID);
    free_results(&results);

    hetu_request *request;
    call.kind = HETU_ALL_REDUCE;
    CHECK(hetu_sparse_start(comm, &call, 0, NULL) == HETU_INVALID);
    CHECK_OK(hetu_sparse_start(comm, &call, 0, &request));
    call.op = HETU_MAX;
    CHECK(hetu_sparse_start(comm, &call, 0, &request) == HETU_INVALID);
    call.op = HETU_SUM;
    CHECK_OK(hetu_request_wait(request));
    CHECK_OK(hetu_request_destroy(request));
    CHECK(results.count == 1 && ((float *)first->values)[size] == 10 * size);
    free_results(&results);

    /* An invalid argument on rank 0 is an error on all ranks. */
    call.kind = HETU_ALL_REDUCE;
    CHECK(hetu_sparse_run(comm, NULL) == HETU_INVALID && hetu_sparse_run(NULL, &call) == HETU_INVALID);
    hetu_sparse no_values = input;
    no_values.values = NULL;
    hetu_sparse_call invalid[] = {call, call, call, call, call, call};
    invalid[0].format = 4, invalid[1].op = HETU_MAX;
    invalid[2].inputs = NULL, invalid[3].inputs = &no_values;
    invalid[4].kind = 11, invalid[5].refusal = "injected error";
    for (size_t i = 0; i < sizeof invalid / sizeof *invalid; i++)
        CHECK(hetu_sparse_run(comm, rank ? &call : &invalid[i]) == HETU_INVALID && results.count == 0);
    CHECK(strstr(hetu_last_error(), "injected error"));

    call.allocate = rank ? allocate_result : fail_allocation;
    CHECK(hetu_sparse_run(comm, &call) == (rank ? HETU_PEER_FAILED : HETU_OUT_OF_MEMORY));
    free_results(&results);
    CHECK_OK(hetu_comm_destroy(comm));
    return puts("passed") < 0;
}
