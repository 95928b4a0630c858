//! Creating communicators with one rank in each process.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use ::hetu_comm::Communicator;
use hetu_core::Result;

use super::arguments::decode_device;
use super::config_types::*;
use super::host_transport::CallbackFactory;
use super::rendezvous::join_group;
use super::status::catch_status;
use super::types::*;
use crate::boundary::{Handles, try_mut, try_ref};

/// A communicator. All its ranks create the same collective calls in the same order.
pub struct hetu_comm(pub(super) Arc<Communicator>);

pub(super) static COMMUNICATORS: Handles<Box<hetu_comm>> = Handles::new("communicator");

/// # Safety
/// `comm` is null or live.
#[inline]
pub(super) unsafe fn get_communicator<'a>(comm: *const hetu_comm) -> Result<&'a Arc<Communicator>> {
    // SAFETY: `comm` is null or live during `'a`.
    Ok(&unsafe { try_ref(comm, "comm") }?.0)
}

/// Stores a new handle to the result of `create` in `out`, or null if there is none.
///
/// # Safety
/// `out` is null or writable.
unsafe fn export_handle(
    out: *mut *mut hetu_comm,
    create: impl FnOnce() -> Result<Option<Arc<Communicator>>>,
) -> hetu_status {
    catch_status(|| {
        // SAFETY: `out` is null or writable.
        let out = unsafe { try_mut(out, "out") }?;
        *out = create()?.map_or(std::ptr::null_mut(), |comm| {
            let mut comm = Box::new(hetu_comm(comm));
            let handle = &raw mut *comm;
            COMMUNICATORS.insert(handle as usize, comm);
            handle
        });
        Ok(())
    })
}

/// Creates a communicator of all ranks that mpirun, `hetu-runtime run`, torchrun or srun started.
/// Without a launcher, the process is rank 0 of 1.
///
/// `device` is this rank's GPU, or `HETU_HOST`. If any rank passes `HETU_HOST`, the first call with
/// GPU buffers initializes the GPUs, and all ranks must take part in that call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_comm_init(device: i32, out: *mut *mut hetu_comm) -> hetu_status {
    let config = hetu_comm_config::new(HETU_RENDEZVOUS_LAUNCHER, 0, 0);
    // SAFETY: `out` is null or writable.
    unsafe { hetu_comm_init_config(&config, device, out) }
}

/// Creates a communicator of the ranks of the `MPI_Comm` at `mpi_comm`. Null means
/// `MPI_COMM_WORLD`, and initializes MPI if necessary. This process becomes `rank` of `size`, or
/// keeps its MPI rank if `rank` is negative.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_comm_init_mpi(
    mpi_comm: *const c_void,
    rank: i32,
    size: i32,
    device: i32,
    out: *mut *mut hetu_comm,
) -> hetu_status {
    let config =
        hetu_comm_config { mpi_comm, ..hetu_comm_config::new(HETU_RENDEZVOUS_MPI, rank, size) };
    // SAFETY: `mpi_comm` is null or points to an `MPI_Comm`, and `out` is null or writable.
    unsafe { hetu_comm_init_config(&config, device, out) }
}

/// Creates a communicator of `size` processes through a TCP store that rank 0 runs on `host` and
/// `port`. A null `host` means loopback, and port 0 means `HETU_PORT` or else 13333. With both
/// defaults, a launcher's own store is preferred.
/// `host` may include the port, as in `node1:29500`, `[fd00::1]:29500` or `tcp://node1:29500`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_comm_init_store(
    host: *const c_char,
    port: u16,
    rank: i32,
    size: i32,
    device: i32,
    out: *mut *mut hetu_comm,
) -> hetu_status {
    let config =
        hetu_comm_config { host, port, ..hetu_comm_config::new(HETU_RENDEZVOUS_TCP, rank, size) };
    // SAFETY: `host` is null or a C string, and `out` is null or writable.
    unsafe { hetu_comm_init_config(&config, device, out) }
}

/// Creates a communicator with the rendezvous and the timeout of `config`. `device` is as in
/// `hetu_comm_init`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_comm_init_config(
    config: *const hetu_comm_config,
    device: i32,
    out: *mut *mut hetu_comm,
) -> hetu_status {
    let create = || {
        // SAFETY: `config` is null or valid, and so are the pointers in it.
        let (link_factory, group) = unsafe {
            let config = try_ref(config, "config")?;
            let link_factory = config.transport.as_ref().map(|it| CallbackFactory::new(it));
            (link_factory.transpose()?, join_group(config)?)
        };
        if let Some(link_factory) = link_factory {
            group.set_link_factory(Arc::new(link_factory));
        }
        // The device is validated after bootstrap, so that the other ranks learn of an error.
        let gpu = decode_device(device).map_err(|error| group.abort(error))?;
        Communicator::new(group, gpu).map(Some)
    };
    // SAFETY: `out` is null or writable.
    unsafe { export_handle(out, create) }
}

/// Creates a communicator of the ranks with this `color`, ordered by `key` and then by rank.
/// All ranks call it; one that passes a negative `color` gets null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_comm_split(
    comm: *const hetu_comm,
    color: i32,
    key: i32,
    out: *mut *mut hetu_comm,
) -> hetu_status {
    // SAFETY: `comm` is null or live, and `out` is null or writable.
    unsafe {
        export_handle(out, || get_communicator(comm)?.split(color.try_into().ok(), key.into()))
    }
}
