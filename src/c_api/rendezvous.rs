//! Joins the group that a `hetu_comm_config` describes.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::Arc;
use std::time::Duration;

use hetu_control::bootstrap::tcp::Address;
use hetu_control::bootstrap::{KeyValueStore, MAX_VALUE_BYTES, join_by_store};
use hetu_control::{Group, GroupNames, Launcher, Timeouts};
use hetu_core::{Result, os};

use super::config_types::*;
use crate::boundary::{to_usize, try_ref};
use crate::hetu::mpi_handles::{self, ResolvedComm};

/// # Safety
/// Each pointer that `config.rendezvous` uses is null or valid.
pub unsafe fn join_group(config: &hetu_comm_config) -> Result<Arc<Group>> {
    let timeouts = decode_timeouts(config.timeout)?;
    let get_rank_and_size = || Ok((to_usize(config.rank, "rank")?, to_usize(config.size, "size")?));
    let parse_address = || {
        // SAFETY: `host` is null or a C string.
        let host = unsafe { decode_string(config.host) }.unwrap_or_default();
        Address::parse("host", &host, (config.port != 0).then_some(config.port))
    };
    match config.rendezvous {
        HETU_RENDEZVOUS_LAUNCHER => hetu_control::join_world(timeouts)?.create_duplicate(timeouts),
        // SAFETY: `mpi_comm` is null or points to an `MPI_Comm`.
        HETU_RENDEZVOUS_MPI => unsafe {
            join_mpi_group(config.mpi_comm, config.rank, config.size, timeouts)
        },
        HETU_RENDEZVOUS_TCP => {
            let (address, (rank, size)) = (parse_address()?, get_rank_and_size()?);
            hetu_control::join_by_address(address, rank, size, timeouts)
        }
        HETU_RENDEZVOUS_KEY_VALUE => {
            // SAFETY: `store` is null or valid, and `group_name` is null or a C string.
            let (store, name) =
                unsafe { (try_ref(config.store, "store")?, decode_string(config.group_name)) };
            ensure!(store.set.is_some() && store.get.is_some(), "store.set or store.get is null");
            let (rank, size) = get_rank_and_size()?;
            // SAFETY: `global_ranks` is null or has `size` elements.
            let global_ranks = unsafe { decode_global_ranks(config.global_ranks, size) }?;
            let names = GroupNames { group_name: name.unwrap_or_default().into(), global_ranks };
            join_by_store(&CallbackStore(store), names, parse_address()?, (rank, size), timeouts)
        }
        other => Err(error!(
            Invalid,
            "rendezvous is {other}, but must be one of the HETU_RENDEZVOUS_* values, 0 to 3"
        )),
    }
}

/// # Safety
/// `text` is null, or a C string during `'a`.
pub unsafe fn decode_string<'a>(text: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: a non-null `text` is a C string during `'a`.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
}

/// # Safety
/// `ranks` is null or has `size` elements.
unsafe fn decode_global_ranks(ranks: *const i32, size: usize) -> Result<Option<Vec<usize>>> {
    if ranks.is_null() {
        return Ok(None);
    }
    // SAFETY: `ranks` has `size` elements.
    let ranks = unsafe { std::slice::from_raw_parts(ranks, size) };
    let valid_ranks: HashSet<_> = ranks.iter().filter(|&&rank| rank >= 0).collect();
    ensure!(
        valid_ranks.len() == size,
        "global_ranks is {ranks:?}, but its elements must be distinct and non-negative"
    );
    Ok(Some(ranks.iter().map(|&rank| rank as usize).collect()))
}

/// Converts the result of a callback.
///
/// # Safety
/// `message` is null or a C string.
pub unsafe fn check_message(message: *const c_char) -> Result<(), String> {
    // SAFETY: `message` is null or a C string.
    unsafe { decode_string(message) }.map_or(Ok(()), |message| Err(message.into()))
}

pub fn decode_timeouts(seconds: f64) -> Result<Timeouts> {
    ensure!(
        seconds >= 0.0,
        "timeout is {seconds}, but must be a positive number of seconds, or 0 for HETU_TIMEOUT"
    );
    let mut timeouts = Timeouts::from_env()?;
    if seconds > 0.0 {
        timeouts.timeout = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    }
    Ok(timeouts)
}

/// # Safety
/// `mpi_comm` is null or points to an `MPI_Comm`.
unsafe fn join_mpi_group(
    mpi_comm: *const c_void,
    rank: i32,
    size: i32,
    timeouts: Timeouts,
) -> Result<Arc<Group>> {
    // SAFETY: a non-null `mpi_comm` points to an `MPI_Comm`.
    let group = match (!mpi_comm.is_null())
        .then(|| unsafe { mpi_handles::resolve_comm(mpi_comm) })
        .transpose()?
    {
        Some(ResolvedComm::Foreign(comm)) => hetu_control::join_mpi_comm(comm, timeouts)?,
        Some(ResolvedComm::World(_)) => hetu_control::join_world(timeouts)?,
        None => hetu_control::join_mpi_world(timeouts)?,
    };
    if mpi_comm.is_null() && rank < 0 && group.size() == 1 {
        let launcher = Launcher::detect()?;
        ensure!(
            launcher.get_rank_and_size().1.is_none_or(|size| size == 1),
            "MPI_COMM_WORLD has 1 rank, but this job has more ({launcher}); \
                 start it with mpirun, or initialize without MPI"
        );
    }
    let duplicate = group.create_duplicate(timeouts)?;
    match usize::try_from(rank) {
        Ok(rank) => duplicate.reorder_ranks(rank, to_usize(size, "size")?, timeouts),
        Err(_) => duplicate.reorder_ranks(group.rank(), group.size(), timeouts),
    }
}

/// A store whose two callbacks are non-null and valid.
struct CallbackStore<'a>(&'a hetu_key_value_store);

impl KeyValueStore for CallbackStore<'_> {
    fn set(&self, key: &str, value: &str, timeout: Duration) -> Result<(), String> {
        let set = self.0.set.expect("join_group has checked the callback");
        let (key, value, timeout) = (encode_string(key), encode_string(value), to_seconds(timeout));
        // SAFETY: the arguments are C strings, and the result is null or one.
        unsafe { check_message(set(self.0.context, key.as_ptr(), value.as_ptr(), timeout)) }
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<String, String> {
        let get = self.0.get.expect("join_group has checked the callback");
        let (key, mut value) = (encode_string(key), [0u8; MAX_VALUE_BYTES]);
        let (output, timeout) = (value.as_mut_ptr().cast(), to_seconds(timeout));
        // SAFETY: `key` is a C string, `value` has this capacity, and the result is null or a C string.
        unsafe { check_message(get(self.0.context, key.as_ptr(), output, value.len(), timeout)) }?;
        Ok(os::decode_c_string(&value))
    }
}

fn to_seconds(timeout: Duration) -> f64 {
    if timeout == Duration::MAX { f64::INFINITY } else { timeout.as_secs_f64() }
}

pub fn encode_string(text: &str) -> CString {
    CString::new(text).expect("keys, JSON and IP addresses have no NUL")
}
