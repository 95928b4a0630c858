//! Streams that this library creates, and fences over the work queued on them.

use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use super::cuda::{CudaDevice, RelaxedCaptureMode, sys};
use super::emulated::{self, StreamKind};
use super::{Event, Gpu, Stream};
use crate::Result;
use crate::os::{self, lock};

/// A stream that is destroyed on drop; its queued work still runs.
pub struct OwnedStream(Stream);

/// The CUDA streams that a [`Fence`] covers.
struct StreamRegistry {
    /// The streams that were created for callers.
    live: Vec<Stream>,
    /// The final events of streams that were destroyed with pending work.
    draining: Vec<(CudaDevice, Arc<Event>)>,
    /// One empty blocking stream for each device. An event on it follows the default stream's work,
    /// whereas an event on the default stream would also serialize all blocking streams.
    probes: Vec<OwnedStream>,
}

static REGISTRY: Mutex<StreamRegistry> =
    Mutex::new(StreamRegistry { live: Vec::new(), draining: Vec::new(), probes: Vec::new() });

impl OwnedStream {
    /// A blocking stream for callers. The allocators reuse no memory that its work may access.
    pub fn new(gpu: Gpu) -> Result<Self> {
        let stream = Self::create(gpu, StreamKind::Blocking)?;
        if gpu.cuda_device().is_some() {
            lock(&REGISTRY).live.push(*stream);
        }
        Ok(stream)
    }

    /// A non-blocking stream of high priority, for work that a caller's stream waits for.
    pub fn create_auxiliary(gpu: Gpu) -> Result<Self> {
        Self::create(gpu, StreamKind::NonBlocking)
    }

    fn create(gpu: Gpu, kind: StreamKind) -> Result<Self> {
        let Some(device) = gpu.cuda_device() else {
            return Ok(Self(Stream { gpu, raw: emulated::create_queue(gpu, kind)? }));
        };
        let _guard = device.enter_context()?;
        let (mut raw, mut highest_priority) = (null_mut(), 0);
        let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointers are to locals, or null where the driver allows it.
        unsafe {
            driver!(cuCtxGetStreamPriorityRange(null_mut(), &mut highest_priority))?;
            let (flags, priority) = if kind == StreamKind::Blocking {
                (0, 0)
            } else {
                (non_blocking, highest_priority)
            };
            driver!(cuStreamCreateWithPriority(&mut raw, flags, priority))?;
        }
        Ok(Self(Stream { gpu, raw: raw as usize }))
    }
}

impl Deref for OwnedStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.0
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        if !Gpu::is_any_initialized() {
            return;
        }
        if let Ok(Some(capture)) = self.get_capture() {
            // A stream stays in a capture until that ends.
            return capture.retain(Self(self.0));
        }
        let Some(device) = self.gpu.cuda_device() else {
            return self.get_emulated_queue().iter().for_each(|queue| queue.close());
        };
        let (mut registry, _capture_mode) = (lock(&REGISTRY), RelaxedCaptureMode::enter());
        if let Some(index) = registry.live.iter().position(|stream| stream == &self.0) {
            registry.live.swap_remove(index);
            registry.draining.retain(|(_, event)| matches!(event.is_complete(), Ok(false)));
            registry
                .draining
                .extend(Event::record_new(self.0).map(|event| (device, Arc::new(event))));
        }
        // SAFETY: `self` owns the stream, and is not used again.
        unsafe { driver_status!(cuStreamDestroy_v2(self.raw as _)) };
    }
}

/// Completes after all work queued so far on default streams and on [`OwnedStream::new`] streams.
/// Creating one adds no ordering between streams.
#[derive(Clone)]
pub struct Fence(Arc<OnceLock<Vec<Arc<Event>>>>);

impl Fence {
    /// Covers every GPU, since a stream of one may copy from the memory of another.
    pub fn new() -> Result<Self> {
        let fence = Self(Arc::default());
        fence.get_or_record_events()?;
        Ok(fence)
    }

    /// Returns `None` while a capture keeps the events from being recorded. Recording them later
    /// covers more work.
    fn get_or_record_events(&self) -> Result<Option<&[Arc<Event>]>> {
        if self.0.get().is_none()
            && let Some(events) = record_all_streams()?
        {
            self.0.get_or_init(|| events);
        }
        Ok(self.0.get().map(Vec::as_slice))
    }

    fn require_events(&self) -> Result<&[Arc<Event>]> {
        self.get_or_record_events()?.ok_or_else(|| {
            error!(Unavailable, "queued GPU work cannot be awaited during a CUDA graph capture")
        })
    }

    pub fn is_complete(&self) -> Result<bool> {
        let Some(events) = self.get_or_record_events()? else { return Ok(false) };
        let _capture_mode = events.iter().any(|it| it.raw() != 0).then(RelaxedCaptureMode::enter);
        events.iter().try_fold(true, |is_complete, event| Ok(is_complete && event.is_complete()?))
    }

    pub fn queue_wait(&self, stream: Stream) -> Result<()> {
        self.require_events()?.iter().try_for_each(|event| event.queue_wait(stream))
    }

    pub fn wait(&self) -> Result<()> {
        self.require_events()?;
        os::poll_until(|| self.is_complete())
    }
}

impl From<Event> for Fence {
    fn from(event: Event) -> Self {
        Self(Arc::new(vec![Arc::new(event)].into()))
    }
}

/// Returns `None` if a blocking stream is in a capture, which a query would invalidate.
fn record_all_streams() -> Result<Option<Vec<Arc<Event>>>> {
    if !Gpu::is_any_initialized() {
        return Ok(Some(Vec::new()));
    }
    let markers =
        emulated::list_pending_markers(|_, kind| kind != StreamKind::NonBlocking).into_iter();
    let emulated_gpu = Gpu { index: 0, cuda_device: None };
    let mut events =
        markers.map(|marker| Arc::new(Event::from_marker(emulated_gpu, marker))).collect();
    let mut registry = lock(&REGISTRY);
    for device in CudaDevice::list_open() {
        if device.has_capturing_blocking_stream()? {
            return Ok(None);
        }
        let _capture_mode = RelaxedCaptureMode::enter();
        registry.record_busy_streams(device, &mut events)?;
    }
    Ok(Some(events))
}

impl StreamRegistry {
    fn record_busy_streams(
        &mut self,
        device: CudaDevice,
        events: &mut Vec<Arc<Event>>,
    ) -> Result<()> {
        let gpu = Gpu { index: 0, cuda_device: Some(device) };
        for &stream in self.live.iter().filter(|stream| stream.gpu.cuda_device == gpu.cuda_device) {
            if !stream.is_idle(device)? {
                events.push(Arc::new(Event::record_new(stream)?));
            }
        }
        if !Stream::get_default(gpu).is_idle(device)? {
            if !self.probes.iter().any(|probe| probe.gpu == gpu) {
                self.probes.push(OwnedStream::create(gpu, StreamKind::Blocking)?);
            }
            for probe in self.probes.iter().filter(|probe| probe.gpu == gpu) {
                events.push(Arc::new(Event::record_new(**probe)?));
            }
        }
        self.draining.retain(|(_, event)| matches!(event.is_complete(), Ok(false)));
        let draining = self.draining.iter().filter(|(owner, _)| *owner == device);
        events.extend(draining.map(|(_, event)| event.clone()));
        Ok(())
    }
}
