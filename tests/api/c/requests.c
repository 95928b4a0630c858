/* Requests, tags and receives from any source, through the C API. */
#include <stdatomic.h>
#include <string.h>

#include <hetu/hetu.h>

#include "check.h"

static const hetu_place host = {HETU_HOST, NULL};

static void store_status(void *context, hetu_status status, const char *message) {
    CHECK((status == HETU_OK) == !message[0]);
    atomic_store((atomic_int *)context, status);
}

static hetu_request *start_sum(hetu_comm *comm, float *values, size_t count) {
    hetu_request *request;
    CHECK_OK(hetu_group_start());
    CHECK_OK(hetu_all_reduce(comm, values, values, count, HETU_FLOAT32, HETU_SUM, host));
    CHECK_OK(hetu_group_end_async(&request));
    return request;
}

static void check_collectives(hetu_comm *comm, int32_t size) {
    float value = 1;
    atomic_int first_status = -1, second_status = -1;
    hetu_request *first = start_sum(comm, &value, 1), *second = start_sum(comm, &value, 1);
    CHECK_OK(hetu_request_add_callback(first, store_status, &first_status));
    CHECK_OK(hetu_request_destroy(first));
    CHECK_OK(hetu_request_wait(second));
    CHECK(first_status == HETU_OK && value == size * size);
    CHECK_OK(hetu_request_add_callback(second, store_status, &second_status));
    CHECK(second_status == HETU_OK);

    int32_t is_complete;
    CHECK(hetu_request_test(second, -1, &is_complete) == HETU_INVALID);
    CHECK_OK(hetu_request_destroy(second));
    CHECK(hetu_request_wait(second) == HETU_INVALID && hetu_request_wait(NULL) == HETU_INVALID);
    CHECK(hetu_group_end_async(&second) == HETU_INVALID);
}

static void check_messages(hetu_comm *comm, int32_t rank, int32_t size) {
    int32_t value = rank, source = -1, is_complete;
    hetu_request *request = NULL;
    if (rank == 0) {
        CHECK_OK(hetu_group_start());
        CHECK_OK(hetu_recv_tagged(comm, &value, 1, HETU_INT32, HETU_ANY_SOURCE, 7, &source, host));
        CHECK_OK(hetu_group_end_async(&request));
        CHECK_OK(hetu_request_test(request, 0.01, &is_complete));
        CHECK(!is_complete);
    }
    CHECK_OK(hetu_barrier(comm));
    if (rank == size - 1) {
        CHECK_OK(hetu_send(comm, &size, 1, HETU_INT32, 0, host));
        CHECK_OK(hetu_send_tagged(comm, &rank, 1, HETU_INT32, 0, 7, host));
    } else if (rank == 0) {
        do {
            CHECK_OK(hetu_request_test(request, 0, &is_complete));
        } while (!is_complete);
        CHECK(value == size - 1 && source == size - 1);
        CHECK_OK(hetu_recv(comm, &value, 1, HETU_INT32, size - 1, host));
        CHECK(value == size);
    }
    CHECK_OK(hetu_request_destroy(request));
}

int main(void) {
    hetu_comm *comm;
    int32_t rank, size;
    CHECK_OK(hetu_comm_init(HETU_HOST, &comm));
    CHECK_OK(hetu_comm_info(comm, &rank, &size, NULL));
    check_collectives(comm, size);
    if (size > 1) {
        check_messages(comm, rank, size);
        /* The next call's failure must not reach a rank that is still in an earlier one. */
        CHECK_OK(hetu_barrier(comm));
        float values[2] = {0};
        atomic_int status = -1;
        hetu_request *request = start_sum(comm, values, rank ? 1 : 2);
        CHECK_OK(hetu_request_add_callback(request, store_status, &status));
        CHECK_OK(hetu_request_destroy(request));
        CHECK(hetu_comm_destroy(comm) == HETU_MISMATCH && status == HETU_MISMATCH);
        CHECK(strstr(hetu_last_error(), "different calls"));
    } else {
        CHECK_OK(hetu_comm_destroy(comm));
    }
    puts("passed");
    return 0;
}
