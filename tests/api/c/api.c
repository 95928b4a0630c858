/* Calls every function of the C API, with one rank in each process. */
#include <string.h>

#include <hetu/hetu.h>

#include "check.h"

enum { MAX_RANKS = 8, COUNT = 3001 };

int main(void) {
    const hetu_place host = {HETU_HOST, NULL};
    hetu_comm *comm, *subgroup;
    int32_t rank, size, device, *in, *out = malloc(MAX_RANKS * COUNT * sizeof *out);
    CHECK(strlen(hetu_version()) >= 5);
    CHECK_OK(hetu_comm_init(HETU_HOST, &comm));
    CHECK_OK(hetu_comm_info(comm, &rank, &size, &device));
    CHECK_OK(hetu_malloc(size * COUNT * sizeof *in, (void **)&in));
    CHECK(device == HETU_HOST);
    for (int i = 0; i < size * COUNT; i++) in[i] = i + rank;
    const int rank_sum = size * (size - 1) / 2, last_rank = size - 1, last_index = size * COUNT - 1;
    const int next = (rank + 1) % size, previous = (rank + last_rank) % size;

    CHECK_OK(hetu_all_reduce(comm, in, out, COUNT, HETU_INT32, HETU_SUM, host));
    CHECK(out[COUNT - 1] == (COUNT - 1) * size + rank_sum);
    CHECK_OK(hetu_reduce(comm, in, rank ? NULL : out, COUNT, HETU_INT32, HETU_MAX, 0, host));
    CHECK(rank || out[5] == 5 + last_rank);
    CHECK_OK(hetu_broadcast(comm, rank == last_rank ? in : NULL, out, COUNT, HETU_INT32, last_rank, host));
    CHECK(out[7] == 7 + last_rank);
    CHECK_OK(hetu_all_gather(comm, in, out, COUNT, HETU_INT32, host));
    CHECK(out[last_index] == COUNT - 1 + last_rank);
    CHECK_OK(hetu_reduce_scatter(comm, in, out, COUNT, HETU_INT32, HETU_MIN, host));
    CHECK(out[1] == rank * COUNT + 1);
    CHECK_OK(hetu_scatter(comm, in, out, COUNT, HETU_INT32, last_rank, host));
    CHECK(out[0] == rank * COUNT + last_rank);
    CHECK_OK(hetu_gather(comm, in + 1, out, COUNT - 1, HETU_INT32, 0, host));
    CHECK(rank || out[last_rank * (COUNT - 1)] == 1 + last_rank);
    CHECK_OK(hetu_all_to_all(comm, in, out, COUNT, HETU_INT32, host));
    CHECK(out[last_index] == rank * COUNT + COUNT - 1 + last_rank);
    CHECK_OK(hetu_send_recv(comm, in, COUNT, next, out, COUNT, previous, HETU_INT32, host));
    CHECK(out[2] == 2 + previous);

    size_t send_counts[MAX_RANKS], recv_counts[MAX_RANKS];
    for (int peer = 0; peer < size; peer++) send_counts[peer] = peer, recv_counts[peer] = rank;
    CHECK_OK(hetu_all_to_all_uneven(comm, in, send_counts, out, recv_counts, HETU_INT32, host));
    CHECK(rank == 0 || out[last_rank * rank] == rank * (rank - 1) / 2 + last_rank);

    const void *inputs[] = {in, in + 10};
    void *outputs[] = {out, out + 10};
    const size_t counts[] = {2, 3};
    CHECK_OK(hetu_group_start());
    CHECK_OK(hetu_recv(comm, out + 20, 1, HETU_INT32, previous, host));
    CHECK_OK(hetu_all_reduce_list(comm, inputs, outputs, counts, 2, HETU_INT32, HETU_MAX, host));
    CHECK_OK(hetu_send(comm, in + 99, 1, HETU_INT32, next, host));
    CHECK_OK(hetu_group_end());
    CHECK(out[1] == 1 + last_rank && out[12] == 12 + last_rank && out[20] == 99 + previous);

    CHECK(hetu_all_reduce(NULL, in, out, 1, HETU_INT32, HETU_SUM, host) == HETU_INVALID);
    CHECK(hetu_all_reduce(comm, NULL, out, 1, HETU_INT32, HETU_SUM, host) == HETU_INVALID);
    CHECK(hetu_all_gather(comm, in, out, SIZE_MAX / 2, HETU_INT32, host) == HETU_INVALID);
    CHECK(hetu_all_reduce(comm, in, out, 1, HETU_BOOL, HETU_AVG, host) == HETU_INVALID);
    CHECK(hetu_all_reduce(comm, in, out, 1, HETU_FLOAT32, HETU_BIT_OR, host) == HETU_INVALID);

    hetu_op scaled_sum;
    double scaled = 3;
    CHECK_OK(hetu_op_create_scaled_sum(0.5, &scaled_sum));
    CHECK_OK(hetu_all_reduce(comm, &scaled, &scaled, 1, HETU_FLOAT64, scaled_sum, host));
    CHECK(scaled == 1.5 * size);
    CHECK_OK(hetu_op_destroy(scaled_sum));
    CHECK(hetu_all_reduce(comm, in, out, 1, HETU_FLOAT32, scaled_sum, host) == HETU_INVALID);
    CHECK(hetu_op_destroy(scaled_sum) == HETU_INVALID);

    CHECK(hetu_free(out) == HETU_INVALID && hetu_group_end() == HETU_INVALID);
    CHECK(hetu_broadcast(comm, in, out, 1, 17, 0, host) == HETU_INVALID);
    CHECK(strstr(hetu_last_error(), "unknown dtype 17"));
    CHECK_OK(hetu_barrier(comm));

    CHECK_OK(hetu_comm_split(comm, rank == 0 ? -1 : 0, -rank, &subgroup));
    CHECK((subgroup == NULL) == (rank == 0));
    if (size > 1) {
        CHECK(hetu_all_reduce(comm, in, out, 1 + rank, HETU_INT32, HETU_SUM, host) == HETU_MISMATCH);
        CHECK(hetu_comm_synchronize(comm) == HETU_MISMATCH);
    }
    CHECK_OK(hetu_comm_destroy(subgroup));
    CHECK_OK(hetu_comm_destroy(comm));
    CHECK(hetu_comm_destroy(comm) == HETU_INVALID);
    CHECK_OK(hetu_free(in));
    free(out);
    return puts("passed") < 0;
}
