//! Events, and the stream synchronization that is built on them.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use super::cuda::{self, sys};
use super::driver::{LIBRARY, check_status};
use super::emulated::{self, Marker};
use super::emulated_graph::WeakRecording;
use super::{Gpu, Stream};
use crate::Result;
use crate::os::lock;

/// An event that was never recorded counts as complete.
pub struct Event {
    gpu: Gpu,
    /// The `cudaEvent_t`; 0 on an emulated GPU.
    raw: usize,
    emulated_state: Mutex<EmulatedState>,
}

#[derive(Clone)]
enum EmulatedState {
    Uncaptured(Option<Marker>),
    /// Recorded in a capture, whose replays record the inner event.
    Captured(WeakRecording, Arc<Event>),
}

/// An event that also stores when it completed, which makes it slower to record.
pub struct TimingEvent {
    event: Event,
    /// When the last recording on an emulated GPU completed.
    emulated_time: Mutex<Arc<OnceLock<Instant>>>,
}

impl Event {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Self::with_flags(gpu, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn with_flags(gpu: Gpu, flags: sys::CUevent_flags) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        if let Some(device) = gpu.cuda_device() {
            let _guard = device.enter_context()?;
            // SAFETY: the pointer is to a local.
            unsafe { driver!(cuEventCreate(&mut raw, flags as u32)) }?;
        }
        Ok(Self { gpu, raw: raw as usize, emulated_state: EmulatedState::Uncaptured(None).into() })
    }

    /// Creates an event and records it on `stream`.
    pub fn record_new(stream: Stream) -> Result<Self> {
        let event = Self::new(stream.gpu())?;
        event.record(stream)?;
        Ok(event)
    }

    pub(super) fn from_marker(gpu: Gpu, marker: Marker) -> Self {
        Self { gpu, raw: 0, emulated_state: EmulatedState::Uncaptured(Some(marker)).into() }
    }

    pub fn raw(&self) -> usize {
        self.raw
    }

    pub fn record(&self, stream: Stream) -> Result<()> {
        let (event_gpu, stream_gpu) = (self.gpu, stream.gpu());
        ensure!(
            event_gpu.is_same_device(stream_gpu),
            "the event is on {event_gpu} but the stream on {stream_gpu}"
        );
        let Some(device) = self.gpu.cuda_device() else {
            *lock(&self.emulated_state) = match stream.get_emulated_branch()? {
                None => {
                    EmulatedState::Uncaptured(Some(stream.get_emulated_queue()?.record_marker()))
                }
                Some(branch) => {
                    let event = Arc::new(Self::new(self.gpu)?);
                    event.record_external(stream)?;
                    EmulatedState::Captured(branch.get_recording(), event)
                }
            };
            return Ok(());
        };
        let _guard = device.enter_context()?;
        // SAFETY: the event lives as long as `self`, and a `Stream` is live.
        unsafe { driver!(cuEventRecord(self.raw as _, stream.raw() as _)) }
    }

    /// Makes later work on `stream` wait for the event's current recording (`cudaStreamWaitEvent`).
    pub fn queue_wait(&self, stream: Stream) -> Result<()> {
        match (self.gpu.cuda_device(), stream.gpu().cuda_device()) {
            (Some(_), Some(device)) => {
                let _guard = device.enter_context()?;
                // SAFETY: the event lives as long as `self`, and a `Stream` is live.
                unsafe { driver!(cuStreamWaitEvent(stream.raw() as _, self.raw as _, 0)) }
            }
            (None, None) => {
                let state = lock(&self.emulated_state).clone();
                let marker = match state {
                    EmulatedState::Uncaptured(marker) => marker,
                    EmulatedState::Captured(recording, event) => {
                        return recording
                            .join_stream(stream)
                            .and_then(|_| event.queue_external_wait(stream));
                    }
                };
                ensure!(!stream.is_capturing()?, "a capture cannot wait for an uncaptured event");
                stream.queue_host_task(move || {
                    marker.iter().for_each(Marker::wait);
                    Ok(())
                })
            }
            _ => self.synchronize(),
        }
    }

    /// As [`Self::record`], but if `stream` is in a capture, each replay records the event.
    pub fn record_external(self: &Arc<Self>, stream: Stream) -> Result<()> {
        let flags = sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
        // SAFETY: the graph retains the event, and a `Stream` is live.
        self.queue_external(stream, Self::record, || unsafe {
            driver!(cuEventRecordWithFlags(self.raw as _, stream.raw() as _, flags))
        })
    }

    /// As [`Self::queue_wait`], but if `stream` is in a capture, each replay waits for the
    /// recording that is current at its launch.
    pub fn queue_external_wait(self: &Arc<Self>, stream: Stream) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32;
        // SAFETY: the graph retains the event, and a `Stream` is live.
        self.queue_external(stream, Self::queue_wait, || unsafe {
            driver!(cuStreamWaitEvent(stream.raw() as _, self.raw as _, flags))
        })
    }

    /// Calls `operation` now, or in each replay of the capture of `stream`.
    fn queue_external(
        self: &Arc<Self>,
        stream: Stream,
        operation: fn(&Self, Stream) -> Result<()>,
        add_cuda_node: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(capture) = stream.get_capture()? else { return operation(self, stream) };
        let event = self.clone();
        let Some(device) = stream.gpu().cuda_device() else {
            let branch = stream.get_emulated_branch()?;
            branch.inspect(|branch| branch.add_node(move |stream| operation(&event, stream)));
            return Ok(());
        };
        capture.retain(event);
        let _guard = device.enter_context()?;
        add_cuda_node()
    }

    fn get_emulated_marker(&self) -> Result<Option<Marker>> {
        match &*lock(&self.emulated_state) {
            EmulatedState::Uncaptured(marker) => Ok(marker.clone()),
            EmulatedState::Captured(..) => {
                Err(error!(Invalid, "the host cannot wait for or query captured work"))
            }
        }
    }

    pub fn is_complete(&self) -> Result<bool> {
        let Some(device) = self.gpu.cuda_device() else {
            return Ok(self.get_emulated_marker()?.as_ref().is_none_or(Marker::is_complete));
        };
        let _guard = device.enter_context()?;
        // SAFETY: the event lives as long as `self`.
        cuda::check_query_status(
            unsafe { driver_status!(cuEventQuery(self.raw as _)) },
            "cuEventQuery",
        )
    }

    /// Blocks until the event completes, and returns any asynchronous error of its GPU.
    pub fn synchronize(&self) -> Result<()> {
        let Some(device) = self.gpu.cuda_device() else {
            self.get_emulated_marker()?.iter().for_each(Marker::wait);
            return emulated::take_async_error(self.gpu);
        };
        let _guard = device.enter_context()?;
        // SAFETY: the event lives as long as `self`.
        unsafe { driver!(cuEventSynchronize(self.raw as _)) }?;
        device.run_sync_hook()
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.raw != 0 && Gpu::is_any_initialized() {
            // SAFETY: `self` owns the event, and CUDA defers its release while queued work needs
            // it.
            unsafe { driver_status!(cuEventDestroy_v2(self.raw as _)) };
        }
    }
}

impl TimingEvent {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let event = Event::with_flags(gpu, sys::CUevent_flags::CU_EVENT_DEFAULT)?;
        Ok(Self { event, emulated_time: Mutex::default() })
    }

    pub fn raw(&self) -> usize {
        self.event.raw
    }

    pub fn record(&self, stream: Stream) -> Result<()> {
        if stream.gpu().cuda_device().is_none() && self.event.gpu.is_same_device(stream.gpu()) {
            let time = Arc::new(OnceLock::new());
            *lock(&self.emulated_time) = time.clone();
            stream.queue_host_task(move || {
                time.get_or_init(Instant::now);
                Ok(())
            })?;
        }
        self.event.record(stream)
    }

    pub fn synchronize(&self) -> Result<()> {
        self.event.synchronize()
    }

    /// Waits for both events, and returns the milliseconds from `start` to this one.
    pub fn measure_milliseconds_since(&self, start: &Self) -> Result<f32> {
        let (start_gpu, gpu) = (start.event.gpu, self.event.gpu);
        ensure!(gpu.is_same_device(start_gpu), "`start` is on {start_gpu} but `end` on {gpu}");
        start.synchronize().and_then(|()| self.synchronize())?;
        let create_unrecorded_error = || error!(Invalid, "`start` or `end` was never recorded");
        let Some(device) = gpu.cuda_device() else {
            let get_time = |event: &Self| lock(&event.emulated_time).get().copied();
            let times = get_time(start).zip(get_time(self));
            let (start, end) = times.ok_or_else(create_unrecorded_error)?;
            // One of the two differences saturates to zero.
            return Ok(1e3 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()));
        };
        let _guard = device.enter_context()?;
        let (mut milliseconds, start, end) = (0.0, start.raw() as _, self.raw() as _);
        // Drivers before CUDA 12.8 lack the `_v2` function, which has the same signature.
        let name = "cuEventElapsedTime";
        // SAFETY: the pointer is to a local, and both events are borrowed.
        let status = unsafe {
            crate::resolve_function!(LIBRARY, name, sys::cuEventElapsedTime_v2, (), (), ())?(
                &mut milliseconds,
                start,
                end,
            )
        };
        match status {
            sys::CUresult::CUDA_ERROR_INVALID_HANDLE => Err(create_unrecorded_error()),
            status => check_status(status, name).map(|()| milliseconds),
        }
    }
}

impl Stream {
    /// Blocks until the queued work completes, and returns any asynchronous error of this GPU.
    pub fn synchronize(self) -> Result<()> {
        let Some(device) = self.gpu().cuda_device() else {
            return Event::record_new(self)?.synchronize();
        };
        let _guard = device.enter_context()?;
        // SAFETY: the stream is live.
        unsafe { driver!(cuStreamSynchronize(self.raw() as _)) }?;
        device.run_sync_hook()
    }

    /// Makes later work on this stream wait for the work now queued on `other`.
    pub fn wait_stream(self, other: Self) -> Result<()> {
        if self == other { Ok(()) } else { Event::record_new(other)?.queue_wait(self) }
    }
}
