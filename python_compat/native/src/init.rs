//! Creates communicators.

use std::ffi::CString;
use std::ops::RangeInclusive;
use std::ptr::{null, null_mut};

use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::prelude::*;

use crate::c_api::*;
use crate::config_types::*;
use crate::error::check_status;
use crate::handle::Handle;
use crate::host_transport::create_host_transport;
use crate::store::PythonStore;

/// The attributes of `distributed._InitOptions`.
#[derive(FromPyObject)]
pub struct InitOptions<'py> {
    host: Option<CString>,
    port: u16,
    use_mpi: bool,
    store: Option<Bound<'py, PyAny>>,
    group_name: CString,
    timeout: f64,
    global_ranks: Option<Vec<Bound<'py, PyAny>>>,
    create_link: Option<Bound<'py, PyAny>>,
}

/// Connects to the other ranks: over MPI, through a store, at a TCP address if `rank` is given, or
/// by the launcher.
#[pyfunction]
pub fn create_communicator(
    py: Python,
    n_devices: Option<&Bound<PyAny>>,
    rank: Option<&Bound<PyAny>>,
    options: InitOptions,
    device: i32,
) -> PyResult<Handle> {
    let rank_and_size = match (rank, n_devices) {
        (None, None) => None,
        (Some(rank), Some(n_devices)) => {
            let size = extract_in_range(n_devices, "n_devices", 1..=i32::MAX)?;
            Some((extract_in_range(rank, "rank", 0..=size - 1)?, size))
        }
        _ => return Err(PyValueError::new_err("pass both n_devices and rank, or neither")),
    };
    let store = options.store.as_ref().map(PythonStore::new);
    let rendezvous = match rank_and_size {
        _ if options.use_mpi => HETU_RENDEZVOUS_MPI,
        None => HETU_RENDEZVOUS_LAUNCHER,
        Some(_) if store.is_some() => HETU_RENDEZVOUS_KEY_VALUE,
        Some(_) => HETU_RENDEZVOUS_TCP,
    };
    let (rank, size) = rank_and_size.unwrap_or((-1, 0));
    let global_ranks = options.global_ranks.map(|ranks| extract_global_ranks(&ranks, size));
    let global_ranks = global_ranks.transpose()?;
    let transport = options.create_link.map(create_host_transport);
    let callbacks = store.as_ref().map(PythonStore::get_callbacks);
    let config = hetu_comm_config {
        host: options.host.as_ref().map_or(null(), |host| host.as_ptr()),
        port: options.port,
        store: callbacks.as_ref().map_or(null(), std::ptr::from_ref),
        group_name: options.group_name.as_ptr(),
        timeout: options.timeout,
        global_ranks: global_ranks.as_ref().map_or(null(), Vec::as_ptr),
        transport: transport.as_ref().map_or(null(), std::ptr::from_ref),
        ..hetu_comm_config::new(rendezvous, rank, size)
    };
    let mut comm = null_mut();
    // SAFETY: the pointers of `config` are null or to locals, and all callbacks attach.
    let status =
        unsafe { call_detached(py, |api| (api.hetu_comm_init_config)(&config, device, &mut comm)) };
    check_status(py, status).map_err(|error| match &store {
        Some(store) => store.chain_exception(py, error),
        None => error,
    })?;
    // SAFETY: `comm` is a new communicator.
    unsafe { Handle::from_raw(py, comm) }
}

/// Returns `None` if `color` is `None`.
#[pyfunction]
pub fn split_communicator(
    py: Python,
    handle: &Handle,
    color: Option<&Bound<PyAny>>,
    key: &Bound<PyAny>,
) -> PyResult<Option<Handle>> {
    let color = color.map_or(Ok(-1), |color| extract_in_range(color, "color", 0..=i32::MAX))?;
    let key = extract_in_range(key, "key", i32::MIN..=i32::MAX)?;
    let mut child = null_mut();
    // SAFETY: `call` passes a live communicator, and on success `child` is null or a new one.
    unsafe {
        handle.call(py, |api, comm| (api.hetu_comm_split)(comm, color, key, &mut child))?;
        (!child.is_null()).then(|| Handle::from_raw(py, child)).transpose()
    }
}

fn extract_global_ranks(ranks: &[Bound<PyAny>], size: i32) -> PyResult<Vec<i32>> {
    if ranks.len() != size as usize {
        return Err(PyValueError::new_err(format!(
            "global_ranks has {} elements, but must have n_devices ({size})",
            ranks.len()
        )));
    }
    ranks.iter().map(|rank| extract_in_range(rank, "a global rank", 0..=i32::MAX)).collect()
}

fn extract_in_range(value: &Bound<PyAny>, name: &str, range: RangeInclusive<i32>) -> PyResult<i32> {
    match value.extract::<i32>() {
        Ok(number) if range.contains(&number) => Ok(number),
        Err(error) if !error.is_instance_of::<PyOverflowError>(value.py()) => Err(error),
        _ => Err(PyValueError::new_err(format!(
            "{name} is {value}, but must be {} to {}",
            range.start(),
            range.end()
        ))),
    }
}
