/* Times a non-blocking all-reduce of this library and of MPI; benches/overlap.py runs it.
 * Usage: overlap PORT SECONDS. Rank 0 prints one JSON object for each measurement. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <hetu/hetu.h>
#include <mpi.h>

enum { MAX_BYTES = 64 << 20, SAMPLE_COUNT = 9 };
enum library { HETU, MPI };

static hetu_comm *comm;
static float *input, *output;
static int rank, size;

static void check_status(hetu_status status) {
    if (status != HETU_OK) {
        fprintf(stderr, "%s\n", hetu_last_error());
        exit(1);
    }
}

/* A fixed amount of work in registers, so that time lost to another thread shows. */
static void run_computation(long step_count) {
    unsigned long state = 1;
    for (long step = 0; step < step_count; step++) {
        state = state * 6364136223846793005UL + 1;
        __asm__ volatile("" : "+r"(state));
    }
}

/* Starts an all-reduce unless `bytes` is 0, computes, and waits. */
static void run_step(enum library library, size_t bytes, long step_count) {
    const size_t count = bytes / sizeof(float);
    if (!bytes) {
        run_computation(step_count);
    } else if (library == MPI) {
        MPI_Request request;
        MPI_Iallreduce(input, output, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &request);
        run_computation(step_count);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        const hetu_place host = {HETU_HOST, NULL};
        hetu_request *request;
        check_status(hetu_group_start());
        check_status(hetu_all_reduce(comm, input, output, count, HETU_FLOAT32, HETU_SUM, host));
        check_status(hetu_group_end_async(&request));
        run_computation(step_count);
        check_status(hetu_request_wait(request));
        check_status(hetu_request_destroy(request));
    }
}

/* Returns the slowest rank's seconds for each of `repeat_count` steps. */
static double time_steps(enum library library, size_t bytes, long step_count, long repeat_count) {
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    for (long index = 0; index < repeat_count; index++) {
        run_step(library, bytes, step_count);
    }
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds / repeat_count;
}

static int compare_doubles(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

/* Returns the median time of a step, measured for about `duration` seconds, and checks its result. */
static double measure_step(enum library library, size_t bytes, long step_count, double duration) {
    double samples[SAMPLE_COUNT];
    memset(output, 0, bytes);
    time_steps(library, bytes, step_count, 1);
    long repeat_count = 1 + duration / SAMPLE_COUNT / time_steps(library, bytes, step_count, 2);
    for (int index = 0; index < SAMPLE_COUNT; index++) {
        samples[index] = time_steps(library, bytes, step_count, repeat_count);
    }
    for (size_t index = 0; index < bytes / sizeof(float); index++) {
        if (output[index] != size) {
            fprintf(stderr, "output[%zu] is %g, expected %d\n", index, output[index], size);
            exit(1);
        }
    }
    qsort(samples, SAMPLE_COUNT, sizeof(double), compare_doubles);
    return samples[SAMPLE_COUNT / 2];
}

static void measure_overlap(enum library library, double duration) {
    const long calibration_steps = 10000000;
    double communication = measure_step(library, MAX_BYTES, 0, duration);
    long step_count =
        calibration_steps * communication / measure_step(library, 0, calibration_steps, duration);
    double computation = measure_step(library, 0, step_count, duration);
    double total = measure_step(library, MAX_BYTES, step_count, duration);
    if (rank == 0) {
        printf("{\"library\": \"%s\", \"communication\": %g, \"computation\": %g, \"total\": %g}\n",
               library == MPI ? "MPI" : "hetu", communication, computation, total);
    }
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s PORT SECONDS\n", argv[0]);
        return 2;
    }
    /* The library uses its own store, so that MPI keeps its fastest thread level. */
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    const double duration = atof(argv[2]);
    check_status(hetu_comm_init_store("127.0.0.1", atoi(argv[1]), rank, size, HETU_HOST, &comm));
    check_status(hetu_malloc(MAX_BYTES, (void **)&input));
    check_status(hetu_malloc(MAX_BYTES, (void **)&output));
    for (size_t index = 0; index < MAX_BYTES / sizeof(float); index++) {
        input[index] = 1;
    }
    for (size_t bytes = 1 << 10; bytes <= MAX_BYTES; bytes *= 4) {
        double seconds = measure_step(HETU, bytes, 0, duration);
        double mpi_seconds = measure_step(MPI, bytes, 0, duration);
        if (rank == 0) {
            printf("{\"bytes\": %zu, \"hetu\": %g, \"MPI\": %g}\n", bytes, seconds, mpi_seconds);
        }
    }
    measure_overlap(HETU, duration);
    measure_overlap(MPI, duration);
    check_status(hetu_comm_destroy(comm));
    MPI_Finalize();
    return 0;
}
