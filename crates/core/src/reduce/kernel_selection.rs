//! Selects between a specialized reduction kernel and the generic one.
//!
//! Loading a kernel waits for all work on the device. If that work waits for a peer, which needs
//! the call that is loading, both ranks hang. So the generic kernel, which is loaded with the
//! communicator, runs in place of a new kernel while loading is blocked.

use std::collections::BTreeSet;
use std::sync::Mutex;

use super::gpu::KERNELS;
use crate::Result;
use crate::device::cuda::CudaDevice;
use crate::os::lock;

/// A kernel is identified by its device and its entry.
struct LoaderState {
    blocker_count: usize,
    loaded: BTreeSet<(i32, String)>,
    postponed: Vec<(CudaDevice, String)>,
}

static STATE: Mutex<LoaderState> =
    Mutex::new(LoaderState { blocker_count: 0, loaded: BTreeSet::new(), postponed: Vec::new() });

/// Blocks the loading of reduction kernels while it is live.
pub struct LoadBlocker(());

impl LoadBlocker {
    pub fn acquire() -> Self {
        lock(&STATE).blocker_count += 1;
        Self(())
    }
}

impl Drop for LoadBlocker {
    fn drop(&mut self) {
        lock(&STATE).blocker_count -= 1;
    }
}

/// Loads `entry` and the postponed kernels, unless that is blocked.
pub(super) fn load_unless_blocked(entry: String, device: CudaDevice) -> Result<()> {
    let mut state = lock(&STATE);
    let key = (device.ordinal(), entry);
    let is_postponed = |kernel: &(CudaDevice, String)| kernel.0 == device && kernel.1 == key.1;
    if !state.loaded.contains(&key) && !state.postponed.iter().any(is_postponed) {
        state.postponed.push((device, key.1));
    }
    drop(state);
    load_postponed_kernels()
}

/// Loads the kernels for which the generic one has run, unless that is still blocked.
pub fn load_postponed_kernels() -> Result<()> {
    let mut state = lock(&STATE);
    while state.blocker_count == 0
        && let Some((device, entry)) = state.postponed.pop()
    {
        drop(state);
        KERNELS.load(&entry, device)?;
        state = lock(&STATE);
        state.loaded.insert((device.ordinal(), entry));
    }
    Ok(())
}

/// Returns `entry`, or `None` if the generic kernel must run.
pub(super) fn select_entry(entry: String, device: CudaDevice) -> Option<String> {
    let (state, key) = (lock(&STATE), (device.ordinal(), entry));
    (state.blocker_count == 0 || state.loaded.contains(&key)).then_some(key.1)
}
