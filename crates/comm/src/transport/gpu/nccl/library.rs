//! The loaded NCCL library: its version, its errors, and the life cycle of a communicator handle.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hetu_core::device::Gpu;
use hetu_core::{Result, os};
use once_cell::sync::OnceCell;

use super::bindings::{
    NCCL_IN_PROGRESS, NCCL_LIBRARY, NCCL_SUCCESS, NcclComm, NcclFunctions, UniqueId, load_functions,
};

const MIN_VERSION: i32 = 21400;

pub struct Nccl {
    pub(super) functions: NcclFunctions,
    /// Such as 22809 for 2.28.9.
    pub version: i32,
    /// Whether any call has returned `ncclInProgress`, as under `NCCL_COMM_BLOCKING=0`.
    is_nonblocking: AtomicBool,
}

/// Calls an NCCL function and converts its status to a `Result`.
macro_rules! call_nccl {
    ($nccl:expr, $function:ident($($argument:expr),*)) => {
        $nccl.check_status(($nccl.functions.$function)($($argument),*), stringify!($function))
    };
}
pub(super) use call_nccl;

/// Fails if `version`, as `ncclGetVersion` reports it, is not supported.
pub fn check_nccl_version(version: i32) -> Result<()> {
    if version >= MIN_VERSION {
        return Ok(());
    }
    let install_hint = NCCL_LIBRARY.format_install_hint();
    Err(error!(Unavailable, "NCCL version {version} is too old; {install_hint}"))
}

/// Makes `gpu` current. NCCL changes the current device; the guard restores the caller's, even if
/// that was none.
#[inline]
pub fn enter_context(gpu: Gpu) -> Result<impl Sized> {
    gpu.cuda_device().map(|device| device.enter_context()).transpose()
}

/// Starts a thread on which `gpu` is current, or NCCL would create a context on device 0.
pub fn spawn_nccl_thread(name: &str, gpu: Gpu, body: impl FnOnce() + Send + 'static) -> Result<()> {
    /// NCCL's recursive topology search is sized for a stack of 8 MiB.
    const STACK_SIZE: usize = 16 << 20;
    os::spawn_thread_with_stack(name, STACK_SIZE, move || {
        // If the GPU has failed, the NCCL calls in `body` report it.
        let _ = gpu.set_current();
        let _capture_mode = gpu.relax_capture_mode();
        body();
    })
}

impl Nccl {
    /// Loads the library on first use.
    pub fn get() -> Result<&'static Self> {
        static INSTANCE: OnceCell<Nccl> = OnceCell::new();
        INSTANCE.get_or_try_init(|| Self::new(load_functions()?))
    }

    pub(super) fn new(functions: NcclFunctions) -> Result<Self> {
        let (nccl, mut version) = (Self { functions, version: 0, is_nonblocking: false.into() }, 0);
        // SAFETY: `version` is a writable local.
        unsafe { call_nccl!(nccl, ncclGetVersion(&mut version)) }?;
        check_nccl_version(version).map(|()| Self { version, ..nccl })
    }

    /// If true, polling a communicator while another thread uses it is a data race.
    #[inline]
    pub fn is_nonblocking(&self) -> bool {
        self.is_nonblocking.load(Relaxed)
    }

    #[inline]
    pub(super) fn check_status(&self, status: i32, function_name: &str) -> Result<()> {
        if status == NCCL_IN_PROGRESS {
            self.is_nonblocking.store(true, Relaxed);
        }
        if matches!(status, NCCL_SUCCESS | NCCL_IN_PROGRESS) {
            return Ok(());
        }
        let functions = &self.functions;
        // SAFETY: both return C strings that NCCL owns; `ncclGetLastError` ignores its argument.
        let [summary, detail] = unsafe {
            [(functions.ncclGetErrorString)(status), (functions.ncclGetLastError)(NcclComm(0))]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(error!(System, "{function_name}: {summary}: {detail}"))
    }

    pub fn create_unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: `id` is a writable local with the layout of `ncclUniqueId`.
        unsafe { call_nccl!(self, ncclGetUniqueId(&mut id)) }.map(|()| id)
    }

    /// Joins a communicator on the current device. Call it in [`spawn_nccl_thread`].
    pub fn init_rank(&self, id: UniqueId, rank: usize, size: usize) -> Result<NcclComm> {
        let mut comm = NcclComm::default();
        // SAFETY: `comm` is a writable local.
        unsafe { call_nccl!(self, ncclCommInitRank(&mut comm, size as i32, id, rank as i32)) }
            .map(|()| comm)
    }

    /// Creates a communicator for each of `ordinals`, which start with the device of `first_gpu`.
    pub fn init_all(&'static self, first_gpu: Gpu, ordinals: Vec<i32>) -> Result<Vec<NcclComm>> {
        let init_comms = move || {
            let mut comms = vec![NcclComm::default(); ordinals.len()];
            let count = ordinals.len() as i32;
            // SAFETY: both arrays have `count` elements, and no other thread has the new handles.
            unsafe {
                call_nccl!(self, ncclCommInitAll(comms.as_mut_ptr(), count, ordinals.as_ptr()))?;
                self.wait_until_ready(&comms, || Ok(())).map(|()| comms)
            }
        };
        let (sender, receiver) = std::sync::mpsc::channel();
        spawn_nccl_thread("hetu-nccl-init", first_gpu, move || _ = sender.send(init_comms()))?;
        receiver.recv().unwrap_or_else(|_| Err(error!(System, "NCCL's initialization panicked")))
    }

    /// Runs `body` between `ncclGroupStart` and `ncclGroupEnd`.
    pub fn run_group(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: it takes no arguments and only changes NCCL's state for this thread.
        unsafe { call_nccl!(self, ncclGroupStart()) }?;
        // SAFETY: it ends the group that this thread started above.
        body().and(unsafe { call_nccl!(self, ncclGroupEnd()) })
    }

    /// Returns whether the last call on `comm` has been launched, or an asynchronous error.
    ///
    /// # Safety
    /// `comm` has not been freed. If it is nonblocking, no other thread is using it.
    pub unsafe fn poll_status(&self, comm: NcclComm) -> Result<bool> {
        let mut status = NCCL_SUCCESS;
        // SAFETY: `comm` is live, and `status` is a writable local.
        unsafe { call_nccl!(self, ncclCommGetAsyncError(comm, &mut status)) }?;
        self.check_status(status, "NCCL").map(|()| status != NCCL_IN_PROGRESS)
    }

    /// Waits until the last call on each of `comms` has been launched, or `check_error` fails.
    /// A nonblocking communicator launches its kernels from another thread, after the call.
    /// That call's status is not enough: `ncclCommInitRank` returns success while in progress.
    ///
    /// # Safety
    /// While `check_error` succeeds, `comms` are not freed and no other thread calls on them.
    #[inline]
    pub unsafe fn wait_until_ready(
        &self,
        comms: &[NcclComm],
        check_error: impl Fn() -> Result<()>,
    ) -> Result<()> {
        comms.iter().try_for_each(|&comm| {
            // SAFETY: `check_error` has just succeeded, so `comm` is live and used only here.
            os::poll_until(|| check_error().and_then(|()| unsafe { self.poll_status(comm) }))
        })
    }

    /// Flushes the operations of `comm`, and leaves the handle valid.
    ///
    /// # Safety
    /// `comm` has not been freed, and no other thread queues operations on it.
    pub unsafe fn finalize_comm(&self, comm: NcclComm) -> Result<()> {
        // SAFETY: `comm` is live, and no operation is being queued on it.
        unsafe { call_nccl!(self, ncclCommFinalize(comm)) }
    }

    /// Frees `comm` after its queued work has completed.
    ///
    /// # Safety
    /// `comm` has not been freed, is not in use, and is not used afterward.
    pub unsafe fn destroy_comm(&self, comm: NcclComm) {
        // SAFETY: this is the last use of the live handle.
        unsafe { (self.functions.ncclCommDestroy)(comm) };
    }

    /// Ends the queued work of `comm` and any call that is blocked in it, and frees it.
    ///
    /// # Safety
    /// `comm` has not been freed, and no call on it starts afterward.
    pub unsafe fn abort_comm(&self, comm: NcclComm) {
        // SAFETY: this is the last call that starts on the live handle.
        unsafe { (self.functions.ncclCommAbort)(comm) };
    }
}
