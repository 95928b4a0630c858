//! CUDA initialization, primary contexts, device memory and pinned host memory.

use std::ptr::null_mut;

use once_cell::sync::OnceCell;

use super::driver::LIBRARY;
pub use super::driver::{DRIVER, check_query_status, check_status, get_driver_version, sys};
use super::initialization::is_initialized;
use super::loader::compatibility::Version;
use crate::os::decode_c_string;
use crate::{Error, Result};

struct Context {
    handle: usize,
    device: sys::CUdevice,
}

static CONTEXTS: OnceCell<Vec<OnceCell<Context>>> = OnceCell::new();

static SYNC_HOOK: OnceCell<fn(CudaDevice) -> Result<()>> = OnceCell::new();

/// Makes stream and event synchronization on CUDA devices return the result of `hook`, so that
/// kernels can report errors asynchronously. Only the first call has an effect.
pub fn set_sync_hook(hook: fn(CudaDevice) -> Result<()>) {
    let _ = SYNC_HOOK.set(hook);
}

fn get_contexts() -> Result<&'static [OnceCell<Context>]> {
    let initialize = || {
        get_driver_version()?;
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { driver!(cuInit(0)).and_then(|()| driver!(cuDeviceGetCount(&mut count))) }?;
        Ok((0..count).map(|_| OnceCell::new()).collect())
    };
    let add_emulation_hint =
        |cause: Error| error!(Unavailable, "no GPU: {cause}. HETU_GPUS=host emulates one");
    Ok(CONTEXTS.get_or_try_init(|| initialize().map_err(add_emulation_hint))?)
}

pub fn get_device_count() -> Result<u16> {
    Ok(get_contexts()?.len() as u16)
}

/// Initializes the driver, but creates no context and so allocates no GPU memory.
fn get_device_handle(ordinal: u16) -> Result<sys::CUdevice> {
    let (count, mut device) = (get_device_count()?, 0);
    ensure!(
        ordinal < count,
        "HETU_GPUS names CUDA device {ordinal}, but the device count is {count}"
    );
    // SAFETY: the pointer is to a local.
    unsafe { driver!(cuDeviceGet(&mut device, ordinal.into())) }.map(|()| device)
}

fn get_attribute(device: sys::CUdevice, attribute: sys::CUdevice_attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value)
}

pub fn get_compute_capability(ordinal: u16) -> Result<Version> {
    use sys::CUdevice_attribute::*;
    let device = get_device_handle(ordinal)?;
    Ok(Version(
        get_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        get_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
    ))
}

pub fn get_device_name(ordinal: u16) -> Result<String> {
    let (device, mut name) = (get_device_handle(ordinal)?, [0u8; 256]);
    // SAFETY: the buffer has the stated length.
    unsafe { driver!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device)) }?;
    Ok(decode_c_string(&name))
}

pub fn get_memory_bytes(ordinal: u16) -> Result<usize> {
    let (device, mut bytes) = (get_device_handle(ordinal)?, 0);
    // SAFETY: the pointer is to a local.
    unsafe { driver!(cuDeviceTotalMem_v2(&mut bytes, device)) }.map(|()| bytes)
}

/// A CUDA device whose primary context is open. PyTorch and CuPy use the same context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CudaDevice(u16);

impl CudaDevice {
    pub fn open(ordinal: u16) -> Result<Self> {
        let context = get_contexts()?.get(usize::from(ordinal));
        if context.is_some_and(|context| context.get().is_some()) {
            return Ok(Self(ordinal));
        }
        let device = get_device_handle(ordinal)?;
        context.expect("get_device_handle checks the ordinal").get_or_try_init(
            || -> Result<_> {
                let mut handle = null_mut();
                // SAFETY: the pointer is to a local.
                unsafe { driver!(cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
                Ok(Context { handle: handle as usize, device })
            },
        )?;
        Ok(Self(ordinal))
    }

    /// Every device that this process has opened.
    pub fn list_open() -> impl Iterator<Item = Self> {
        let contexts = CONTEXTS.get().map_or(&[][..], Vec::as_slice);
        (0..).zip(contexts).filter_map(|(ordinal, context)| context.get().map(|_| Self(ordinal)))
    }

    fn get_context(self) -> &'static Context {
        let context = CONTEXTS.get().and_then(|contexts| contexts[usize::from(self.0)].get());
        context.expect("a CudaDevice exists only once its context is open")
    }

    pub fn ordinal(self) -> i32 {
        self.0.into()
    }

    /// Makes the device's context current until the guard drops.
    #[inline]
    pub fn enter_context(self) -> Result<ContextGuard> {
        ContextGuard::switch_to(self.get_context().handle as _)
    }

    /// Makes the device's context current without restoring it, as `cudaSetDevice` does.
    pub fn set_current(self) -> Result<()> {
        self.enter_context().map(std::mem::forget)
    }

    pub fn get_attribute(self, attribute: sys::CUdevice_attribute) -> Result<i32> {
        get_attribute(self.get_context().device, attribute)
    }

    /// Identifies the device across processes, independently of `CUDA_VISIBLE_DEVICES`.
    pub fn get_uuid(self) -> Result<[u8; 16]> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the pointer is to a local.
        unsafe { driver!(cuDeviceGetUuid_v2(&mut uuid, self.get_context().device)) }?;
        Ok(bytemuck::cast(uuid.bytes))
    }

    /// Follows each successful host wait for work on this device.
    pub(super) fn run_sync_hook(self) -> Result<()> {
        SYNC_HOOK.get().map_or(Ok(()), |hook| hook(self))
    }

    /// Whether a stream that synchronizes with the default stream is in a capture.
    pub(super) fn has_capturing_blocking_stream(self) -> Result<bool> {
        let (_guard, mut status) =
            (self.enter_context()?, sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        // SAFETY: null is the default stream, and the pointer is to a local.
        match unsafe { driver_status!(cuStreamIsCapturing(null_mut(), &mut status)) } {
            sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
            result => check_status(result, "cuStreamIsCapturing").map(|()| false),
        }
    }

    pub fn allocate(self, len: usize) -> Result<usize> {
        let (_guard, mut address) = (self.enter_context()?, 0);
        let _capture_mode = RelaxedCaptureMode::enter();
        // SAFETY: the pointer is to a local.
        unsafe { driver!(cuMemAlloc_v2(&mut address, len)) }?;
        Ok(address as usize)
    }

    /// # Safety
    /// `address` was returned by [`Self::allocate`], and no host or queued work still uses it.
    pub unsafe fn free(self, address: usize) -> Result<()> {
        let _guard = self.enter_context()?;
        // SAFETY: `address` is an unused allocation of this device.
        unsafe { driver!(cuMemFree_v2(address as u64)) }
    }
}

/// Restores the thread's previous context on drop.
pub struct ContextGuard(Option<sys::CUcontext>);

impl ContextGuard {
    #[inline]
    fn switch_to(context: sys::CUcontext) -> Result<Self> {
        let mut previous = null_mut();
        // SAFETY: the pointer is to a local, and primary contexts are never released.
        unsafe {
            driver!(cuCtxGetCurrent(&mut previous))?;
            if previous == context {
                return Ok(Self(None));
            }
            driver!(cuCtxSetCurrent(context))?;
        }
        Ok(Self(Some(previous)))
    }
}

impl Drop for ContextGuard {
    #[inline]
    fn drop(&mut self) {
        if let Some(previous) = self.0 {
            // SAFETY: `previous` is null, or the context that was current when the guard was
            // created.
            unsafe { driver_status!(cuCtxSetCurrent(previous)) };
        }
    }
}

/// The ordinal of this thread's current CUDA context. Does not initialize CUDA.
pub fn get_current_ordinal() -> Option<i32> {
    if !LIBRARY.is_open() {
        DRIVER.find_loaded()?;
    }
    let mut device = 0;
    // SAFETY: the pointer is to a local.
    unsafe { driver!(cuCtxGetDevice(&mut device)) }.ok().map(|()| device)
}

/// The ordinal of the device on which the memory at `address` was allocated or registered.
pub fn get_pointer_ordinal(address: usize) -> Result<i32> {
    get_contexts()?;
    let mut attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
    let mut ordinal = -1;
    let mut value = (&raw mut ordinal).cast();
    // SAFETY: the pointers are to locals, and the attribute's value is an `int`.
    unsafe { driver!(cuPointerGetAttributes(1, &mut attribute, &mut value, address as u64)) }?;
    ensure!(ordinal >= 0, "{address:#x} is not an address of CUDA memory");
    Ok(ordinal)
}

/// Prevents this thread's calls from invalidating a stream capture on another thread.
pub fn set_relaxed_capture_mode() {
    std::mem::forget(RelaxedCaptureMode::enter());
}

/// As [`set_relaxed_capture_mode`], but restores this thread's mode on drop.
pub struct RelaxedCaptureMode(sys::CUstreamCaptureMode);

impl RelaxedCaptureMode {
    pub fn enter() -> Self {
        let mut guard = Self(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        guard.exchange_mode();
        guard
    }

    fn exchange_mode(&mut self) {
        // SAFETY: the pointer is to a valid mode.
        unsafe { driver_status!(cuThreadExchangeStreamCaptureMode(&mut self.0)) };
    }
}

impl Drop for RelaxedCaptureMode {
    fn drop(&mut self) {
        self.exchange_mode();
    }
}

/// The open device whose primary context owns `stream`.
///
/// # Safety
/// `stream` is a live CUDA stream other than the default one.
pub(super) unsafe fn find_stream_device(stream: usize) -> Result<Option<CudaDevice>> {
    let mut context = null_mut();
    // SAFETY: `stream` is live, and the pointer is to a local.
    unsafe { driver!(cuStreamGetCtx(stream as _, &mut context)) }?;
    Ok(CudaDevice::list_open().find(|device| device.get_context().handle == context as usize))
}

/// Host memory that is pinned and mapped for every device until drop.
pub struct PinnedRange {
    device: CudaDevice,
    address: usize,
}

impl PinnedRange {
    /// # Safety
    /// The range stays mapped until the result drops.
    pub unsafe fn new(device: CudaDevice, address: usize, len: usize) -> Result<Self> {
        let (_guard, _capture_mode) = (device.enter_context()?, RelaxedCaptureMode::enter());
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range stays mapped while it is registered.
        unsafe { driver!(cuMemHostRegister_v2(address as _, len, flags)) }?;
        Ok(Self { device, address })
    }

    /// The device pointer to the first byte.
    pub fn get_device_address(&self) -> Result<usize> {
        let (_guard, mut address) = (self.device.enter_context()?, 0);
        // SAFETY: the range is registered.
        unsafe { driver!(cuMemHostGetDevicePointer_v2(&mut address, self.address as _, 0)) }?;
        Ok(address as usize)
    }
}

impl Drop for PinnedRange {
    fn drop(&mut self) {
        if let Some(Ok(_guard)) = is_initialized().then(|| self.device.enter_context()) {
            let _capture_mode = RelaxedCaptureMode::enter();
            // SAFETY: the range is registered.
            unsafe { driver_status!(cuMemHostUnregister(self.address as _)) };
        }
    }
}
