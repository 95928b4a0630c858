//! The arguments of `hetu_comm_init_config`. The Python binding compiles this file too.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_void};

/// How the ranks of a new communicator find each other.
pub type hetu_rendezvous = i32;
/// As in `hetu_comm_init`.
pub const HETU_RENDEZVOUS_LAUNCHER: hetu_rendezvous = 0;
/// As in `hetu_comm_init_mpi`, with `mpi_comm`, `rank` and `size`.
pub const HETU_RENDEZVOUS_MPI: hetu_rendezvous = 1;
/// As in `hetu_comm_init_store`, with `host`, `port`, `rank` and `size`.
pub const HETU_RENDEZVOUS_TCP: hetu_rendezvous = 2;
/// Through `store`, with `group_name`, `rank` and `size`. If the ranks span hosts, rank 0 listens on
/// its `host` and `port`; by default on all interfaces, and on `HETU_PORT` or a free port.
pub const HETU_RENDEZVOUS_KEY_VALUE: hetu_rendezvous = 3;

/// A key-value store that all ranks share. Keys and values are C strings.
///
/// The callbacks run on the calling thread, only during `hetu_comm_init_config`. Each returns null
/// on success, or else an error message, which is copied before the next callback. The library
/// cannot cancel a callback, which should fail after `timeout` seconds; that may be `INFINITY`.
#[repr(C)]
pub struct hetu_key_value_store {
    pub context: *mut c_void,
    /// Replaces any earlier value of `key`.
    pub set: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            key: *const c_char,
            value: *const c_char,
            timeout: f64,
        ) -> *const c_char,
    >,
    /// Copies the value of `key` to `value`, which holds `capacity` zero bytes, enough for any
    /// value that a rank sets. This process has always set `key` before, so it need not wait.
    pub get: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            key: *const c_char,
            value: *mut c_char,
            capacity: usize,
            timeout: f64,
        ) -> *const c_char,
    >,
}

/// Moves host arrays between the ranks that share no memory, in place of MPI.
///
/// Each communicator that spans hosts, split ones included, creates its own *link*. The callbacks
/// run concurrently, on any thread, and must not call this library. One that returns a string
/// returns null on success, or else an error message, which its thread copies at once.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct hetu_host_transport {
    pub context: *mut c_void,
    /// Stores a new link in `link`, without waiting. `id` is random, and equal on its `size` ranks.
    /// `host` is an IP address at which they can reach this rank, or empty if none is known.
    pub create_link: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            id: u64,
            rank: i32,
            size: i32,
            host: *const c_char,
            link: *mut *mut c_void,
        ) -> *const c_char,
    >,
    /// Returns when transfers can start. All ranks call it.
    pub connect: Option<unsafe extern "C" fn(link: *mut c_void) -> *const c_char>,
    /// Starts to send or receive `size` bytes, and stores a handle in `transfer`. Transfers with one
    /// `peer` and `tag` (0 or 1) match in order; at most 16 are pending in each direction. A receive
    /// of up to 128 KiB may be longer than its send, and any other has the same size.
    pub start_transfer: Option<
        unsafe extern "C" fn(
            link: *mut c_void,
            is_send: i32,
            peer: i32,
            tag: i32,
            data: *mut c_void,
            size: usize,
            transfer: *mut *mut c_void,
        ) -> *const c_char,
    >,
    /// Waits, with no time limit, until `transfer` has ended, and frees it. One of the library's
    /// threads starts a transfer and calls this once. A peer's exit must not fail the transfers
    /// with other peers.
    pub wait_transfer:
        Option<unsafe extern "C" fn(link: *mut c_void, transfer: *mut c_void) -> *const c_char>,
    /// Returns when `abort` can no longer discard completed sends to live peers. It is called at
    /// most once, when the communicator closes.
    pub flush: Option<unsafe extern "C" fn(link: *mut c_void) -> *const c_char>,
    /// Makes the link's current and later calls fail, and returns when it no longer accesses the
    /// data of any transfer. It is called once, after a failure or when the communicator is freed.
    pub abort: Option<unsafe extern "C" fn(link: *mut c_void)>,
    /// Frees `link` after its last call has returned, which may follow `hetu_comm_destroy`.
    pub destroy_link: Option<unsafe extern "C" fn(link: *mut c_void)>,
    /// If not null, runs once after the last use of `context`, also if initialization fails.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
}

/// Zero-initialize it, and set the fields that `rendezvous` uses.
#[repr(C)]
pub struct hetu_comm_config {
    pub rendezvous: hetu_rendezvous,
    pub rank: i32,
    pub size: i32,
    pub port: u16,
    pub host: *const c_char,
    pub mpi_comm: *const c_void,
    pub store: *const hetu_key_value_store,
    /// Communicators that are created concurrently through one store need different names. A name
    /// may be reused once its communicator exists. Null is the empty name.
    pub group_name: *const c_char,
    /// The seconds after which a wait for another rank fails, during initialization too. Split
    /// communicators inherit it. 0 means `HETU_TIMEOUT`, and `INFINITY` no limit.
    pub timeout: f64,
    /// With `store`: null, or each of the `size` ranks' number in the program's job. Reports give
    /// both numbers, and communicators with different `global_ranks` may share a `group_name`.
    pub global_ranks: *const i32,
    /// Null on all ranks or on none. The structure is copied. Split communicators inherit it.
    pub transport: *const hetu_host_transport,
}

impl hetu_comm_config {
    pub const fn new(rendezvous: hetu_rendezvous, rank: i32, size: i32) -> Self {
        Self {
            rendezvous,
            rank,
            size,
            port: 0,
            host: std::ptr::null(),
            mpi_comm: std::ptr::null(),
            store: std::ptr::null(),
            group_name: std::ptr::null(),
            timeout: 0.0,
            global_ranks: std::ptr::null(),
            transport: std::ptr::null(),
        }
    }
}
