//! The signatures of the functions that the Python binding calls.
//!
//! The binding compiles this file and builds its function table from the list. The library checks
//! each entry against the definition at compile time, so the two cannot diverge.

/// Invokes `$consumer!` with `name: type,` for each function.
macro_rules! with_binding_signatures {
    ($consumer:ident) => {
        $consumer! {
            hetu_version: unsafe extern "C" fn() -> *const c_char,
            hetu_last_error: unsafe extern "C" fn() -> *const c_char,
            hetu_set_interrupt_check: unsafe extern "C" fn(Option<extern "C" fn() -> i32>),
            hetu_device_malloc: unsafe extern "C" fn(i32, usize, *mut *mut c_void) -> hetu_status,
            hetu_malloc_pageable: unsafe extern "C" fn(usize, *mut *mut c_void) -> hetu_status,
            hetu_malloc_copy_on_write: unsafe extern "C" fn(
                usize, usize, *mut *mut c_void,
            ) -> hetu_status,
            hetu_allocation_size: unsafe extern "C" fn(*const c_void) -> usize,
            hetu_free: unsafe extern "C" fn(*mut c_void) -> hetu_status,
            hetu_current_device: unsafe extern "C" fn(*mut i32) -> hetu_status,
            hetu_device_of_cuda: unsafe extern "C" fn(i32, *mut i32) -> hetu_status,
            hetu_device_of_pointer: unsafe extern "C" fn(*const c_void, *mut i32) -> hetu_status,
            hetu_stream_wait: unsafe extern "C" fn(hetu_place, *mut c_void) -> hetu_status,
            hetu_copy_strided: unsafe extern "C" fn(
                *const hetu_strided, *const hetu_strided, *const usize, usize, usize, hetu_place,
            ) -> hetu_status,
            hetu_op_create_scaled_sum: unsafe extern "C" fn(f64, *mut hetu_op) -> hetu_status,
            hetu_op_destroy: unsafe extern "C" fn(hetu_op) -> hetu_status,
            hetu_event_record: unsafe extern "C" fn(hetu_place, *mut *mut c_void) -> hetu_status,
            hetu_event_query: unsafe extern "C" fn(*mut c_void, *mut i32) -> hetu_status,
            hetu_event_destroy: unsafe extern "C" fn(*mut c_void) -> hetu_status,

            hetu_comm_init_config: unsafe extern "C" fn(
                *const super::config_types::hetu_comm_config, i32, *mut *mut hetu_comm,
            ) -> hetu_status,
            hetu_comm_split: unsafe extern "C" fn(
                *const hetu_comm, i32, i32, *mut *mut hetu_comm,
            ) -> hetu_status,
            hetu_comm_info: unsafe extern "C" fn(
                *const hetu_comm, *mut i32, *mut i32, *mut i32,
            ) -> hetu_status,
            hetu_comm_set_failure_callback: unsafe extern "C" fn(
                *const hetu_comm,
                Option<unsafe extern "C" fn(*mut c_void, hetu_status, *const c_char)>,
                *mut c_void,
            ) -> hetu_status,
            hetu_comm_synchronize: unsafe extern "C" fn(*const hetu_comm) -> hetu_status,
            hetu_comm_set_timeout: unsafe extern "C" fn(*const hetu_comm, f64) -> hetu_status,
            hetu_comm_interrupt: unsafe extern "C" fn(
                *const hetu_comm, *const c_char,
            ) -> hetu_status,
            hetu_comm_abort: unsafe extern "C" fn(*const hetu_comm, *const c_char) -> hetu_status,
            hetu_comm_finalize: unsafe extern "C" fn(*const hetu_comm) -> hetu_status,
            hetu_comm_destroy: unsafe extern "C" fn(*mut hetu_comm) -> hetu_status,
            hetu_comm_release: unsafe extern "C" fn(*mut hetu_comm) -> hetu_status,

            hetu_get_buffer_usage: unsafe extern "C" fn(
                hetu_kind, i32, *mut hetu_buffer_usage,
            ) -> hetu_status,
            hetu_collective: unsafe extern "C" fn(
                *const hetu_comm, *const hetu_call,
            ) -> hetu_status,
            hetu_collective_blocks: unsafe extern "C" fn(
                *const hetu_comm, hetu_kind, *mut c_void, *const *mut c_void, usize, hetu_dtype,
                hetu_op, i32,
            ) -> hetu_status,
            hetu_all_reduce_list: unsafe extern "C" fn(
                *const hetu_comm, *const *const c_void, *const *mut c_void, *const usize, usize,
                hetu_dtype, hetu_op, hetu_place,
            ) -> hetu_status,
            hetu_all_to_all_uneven: unsafe extern "C" fn(
                *const hetu_comm, *const c_void, *const usize, *mut c_void, *const usize,
                hetu_dtype, hetu_place,
            ) -> hetu_status,
            hetu_barrier: unsafe extern "C" fn(*const hetu_comm) -> hetu_status,
            hetu_send_tagged: unsafe extern "C" fn(
                *const hetu_comm, *const c_void, usize, hetu_dtype, i32, i32, hetu_place,
            ) -> hetu_status,
            hetu_recv_tagged: unsafe extern "C" fn(
                *const hetu_comm, *mut c_void, usize, hetu_dtype, i32, i32, *mut i32, hetu_place,
            ) -> hetu_status,
            hetu_send_recv: unsafe extern "C" fn(
                *const hetu_comm, *const c_void, usize, i32, *mut c_void, usize, i32,
                hetu_dtype, hetu_place,
            ) -> hetu_status,
            hetu_sparse_run_tagged: unsafe extern "C" fn(
                *const hetu_comm, *const hetu_sparse_call, i32,
            ) -> hetu_status,
            hetu_sparse_start: unsafe extern "C" fn(
                *const hetu_comm, *const hetu_sparse_call, i32, *mut *mut hetu_request,
            ) -> hetu_status,

            hetu_graph_retain: unsafe extern "C" fn(
                hetu_place, Option<unsafe extern "C" fn(*mut c_void)>, *mut c_void, *mut i32,
            ) -> hetu_status,

            hetu_group_start: unsafe extern "C" fn() -> hetu_status,
            hetu_group_end: unsafe extern "C" fn() -> hetu_status,
            hetu_group_cancel: unsafe extern "C" fn() -> hetu_status,
            hetu_group_add_view: unsafe extern "C" fn(*const hetu_view) -> hetu_status,

            hetu_group_end_async: unsafe extern "C" fn(*mut *mut hetu_request) -> hetu_status,
            hetu_request_test: unsafe extern "C" fn(*mut hetu_request, f64, *mut i32) -> hetu_status,
            hetu_request_wait_stream: unsafe extern "C" fn(
                *mut hetu_request, *mut c_void,
            ) -> hetu_status,
            hetu_request_add_callback: unsafe extern "C" fn(
                *mut hetu_request,
                Option<unsafe extern "C" fn(*mut c_void, hetu_status, *const c_char)>,
                *mut c_void,
            ) -> hetu_status,
            hetu_request_destroy: unsafe extern "C" fn(*mut hetu_request) -> hetu_status,
        }
    };
}

pub(crate) use with_binding_signatures;
