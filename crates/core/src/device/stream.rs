//! Stream handles, of CUDA and of emulated GPUs.

use std::sync::{Arc, Mutex};

use super::Gpu;
use super::cuda::{self, CudaDevice};
use super::emulated::{self, Queue};
use crate::Result;
use crate::os::lock;

/// A borrowed handle to a live stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    pub(super) gpu: Gpu,
    pub(super) raw: usize,
}

impl Stream {
    /// The legacy default stream, which synchronizes with all blocking streams.
    pub fn get_default(gpu: Gpu) -> Self {
        Self { gpu, raw: 0 }
    }

    /// # Safety
    /// Unless `gpu` is emulated, `raw` is 0 or a `cudaStream_t` on it that outlives the result's
    /// uses.
    pub unsafe fn from_raw(gpu: Gpu, raw: usize) -> Self {
        Self { gpu, raw }
    }

    /// Wraps a caller's stream on any GPU. A default stream is assigned to `default_gpu`.
    ///
    /// # Safety
    /// `raw` is a default or emulated stream, or a `cudaStream_t` that outlives the result's uses.
    pub unsafe fn from_foreign(default_gpu: Gpu, raw: usize) -> Result<Self> {
        const LAST_DEFAULT_HANDLE: usize = 2;
        if let Some(gpu) = emulated::find_stream_gpu(raw) {
            return Ok(Self { gpu, raw });
        }
        if raw <= LAST_DEFAULT_HANDLE || default_gpu.cuda_device().is_none() {
            return Ok(Self { gpu: default_gpu, raw });
        }
        // SAFETY: `raw` is live, and default handles have returned above.
        let device = unsafe { cuda::find_stream_device(raw) }?;
        ensure!(device.is_some(), "stream {raw:#x} is not on a GPU that this library has opened");
        Ok(Self { gpu: Gpu { cuda_device: device, ..default_gpu }, raw })
    }

    #[inline]
    pub fn gpu(self) -> Gpu {
        self.gpu
    }

    #[inline]
    pub fn raw(self) -> usize {
        self.raw
    }

    pub(super) fn get_emulated_queue(self) -> Result<Arc<Queue>> {
        emulated::find_queue(self.gpu, self.raw)
    }

    /// Queues `task` on a stream of an emulated GPU. The next synchronization returns its error.
    /// A captured task runs in each replay.
    pub fn queue_host_task(self, task: impl Fn() -> Result<()> + Send + 'static) -> Result<()> {
        let Some(branch) = self.get_emulated_branch()? else {
            return self.get_emulated_queue().map(|queue| queue.push_task(task));
        };
        let task = Arc::new(Mutex::new(task));
        branch.add_node(move |stream| {
            let task = task.clone();
            stream.get_emulated_queue().map(|queue| queue.push_task(move || lock(&task)()))
        });
        Ok(())
    }

    /// Queues a copy of `len` bytes between two addresses that this GPU can access.
    ///
    /// # Safety
    /// Both ranges stay valid until the copy has run.
    pub unsafe fn queue_copy(self, target: usize, source: usize, len: usize) -> Result<()> {
        let Some(device) = self.gpu.cuda_device() else {
            return self.queue_host_task(move || {
                // SAFETY: both ranges are host memory that stays valid until this task has run.
                unsafe { std::ptr::copy(source as *const u8, target as *mut u8, len) };
                Ok(())
            });
        };
        let _guard = device.enter_context()?;
        // SAFETY: the stream is live, and both ranges stay valid until the copy has run.
        unsafe { driver!(cuMemcpyAsync(target as u64, source as u64, len, self.raw as _)) }
    }

    pub(super) fn is_idle(self, device: CudaDevice) -> Result<bool> {
        let _guard = device.enter_context()?;
        // SAFETY: the stream is live.
        cuda::check_query_status(
            unsafe { driver_status!(cuStreamQuery(self.raw as _)) },
            "cuStreamQuery",
        )
    }
}

impl Gpu {
    /// Waits for every stream of the device, including those of other libraries.
    pub fn synchronize_device(self) -> Result<()> {
        let Some(device) = self.cuda_device else {
            emulated::list_pending_markers(|_, _| true).iter().for_each(emulated::Marker::wait);
            return Ok(());
        };
        let _guard = device.enter_context()?;
        // SAFETY: takes no arguments.
        unsafe { driver!(cuCtxSynchronize()) }
    }
}
