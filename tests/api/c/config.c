/* hetu_comm_init_config with a key-value store, a timeout, and an abort from another thread. */
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <time.h>

#include <hetu/hetu.h>

#include "check.h"

/* The store has a file for each key, in the directory `context`. */
static void format_path(char path[512], const char *directory, const char *key) {
    snprintf(path, 512, "%s/%s", directory, key);
    for (char *character = path + strlen(directory) + 1; *character; character++)
        if (*character == '/') *character = '_';
}

static const char *set_value(void *context, const char *key, const char *value, double timeout) {
    CHECK(timeout > 0);
    char path[512], temporary_path[600];
    format_path(path, context, key);
    snprintf(temporary_path, sizeof temporary_path, "%s.%s", path, getenv("HETU_RANK"));
    FILE *file = fopen(temporary_path, "w");
    if (!file || fputs(value, file) < 0 || fclose(file) || rename(temporary_path, path))
        return strerror(errno);
    return NULL;
}

static const char *get_value(void *context, const char *key, char *value, size_t capacity,
                             double timeout) {
    CHECK(timeout > 0);
    char path[512];
    format_path(path, context, key);
    FILE *file = fopen(path, "r");
    return file && fgets(value, (int)capacity, file) && !fclose(file) ? NULL : strerror(errno);
}

static void *abort_after_delay(void *comm) {
    nanosleep(&(struct timespec){0, 200000000}, NULL);
    CHECK_OK(hetu_comm_abort(comm, "a test"));
    return NULL;
}

static void count_release(void *count) { ++*(int *)count; }

static void check_error(hetu_comm_config config, hetu_status status, const char *message) {
    hetu_comm *comm;
    CHECK(hetu_comm_init_config(&config, HETU_HOST, &comm) == status);
    CHECK(strstr(hetu_last_error(), message));
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    const int rank = atoi(getenv("HETU_RANK"));
    const hetu_place host = {HETU_HOST, NULL};
    const hetu_key_value_store store = {argv[1], set_value, get_value};
    const hetu_comm_config config = {
        .rendezvous = HETU_RENDEZVOUS_KEY_VALUE, .store = &store, .rank = rank, .size = 2};
    hetu_comm *comm;
    int32_t value = rank + 1;

    CHECK(hetu_comm_init_config(NULL, HETU_HOST, &comm) == HETU_INVALID);
    CHECK(hetu_comm_abort(NULL, NULL) == HETU_INVALID && hetu_comm_finalize(NULL) == HETU_INVALID);
    check_error((hetu_comm_config){.rendezvous = 4}, HETU_INVALID, "rendezvous is 4");
    check_error((hetu_comm_config){.timeout = -1}, HETU_INVALID, "timeout is -1");
    hetu_comm_config faulty = config;
    faulty.group_name = rank ? "only rank 1" : "only rank 0";
    faulty.timeout = 0.1;
    check_error(faulty, HETU_TIMED_OUT, faulty.group_name);
    faulty.store = &(hetu_key_value_store){"/nonexistent", set_value, get_value};
    check_error(faulty, HETU_SYSTEM, "failed: No such file or directory");
    faulty.store = &(hetu_key_value_store){NULL, set_value, NULL};
    check_error(faulty, HETU_INVALID, "store.get is null");
    faulty.store = NULL;
    check_error(faulty, HETU_INVALID, "store");
    faulty = config;
    faulty.global_ranks = (const int32_t[]){3, 3};
    check_error(faulty, HETU_INVALID, "global_ranks is [3, 3]");
    int release_count = 0;
    faulty.transport = &(hetu_host_transport){.context = &release_count, .release = count_release};
    check_error(faulty, HETU_INVALID, "transport.create_link is null");
    CHECK(release_count == 1);

    pthread_t thread;
    CHECK_OK(hetu_comm_init_config(&config, HETU_HOST, &comm));
    CHECK(rank == 0 || pthread_create(&thread, NULL, abort_after_delay, comm) == 0);
    CHECK(hetu_recv(comm, &value, 1, HETU_INT32, 1 - rank, host) == HETU_PEER_FAILED);
    CHECK(strstr(hetu_last_error(), "rank 1 has aborted the communicator: a test"));
    CHECK(rank == 0 || pthread_join(thread, NULL) == 0);
    CHECK_OK(hetu_comm_destroy(comm));

    CHECK_OK(hetu_comm_init_config(&config, HETU_HOST, &comm));
    CHECK_OK(hetu_all_reduce(comm, &value, &value, 1, HETU_INT32, HETU_SUM, host));
    CHECK(value == 3);
    CHECK(hetu_comm_set_timeout(comm, -1) == HETU_INVALID);
    CHECK_OK(hetu_comm_finalize(comm));
    CHECK(hetu_barrier(comm) == HETU_INVALID);
    CHECK_OK(hetu_comm_destroy(comm));
    puts("passed");
    return 0;
}
