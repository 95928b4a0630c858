//! The GPU work of a request, which runs on an auxiliary stream.
//!
//! Captured work is a branch of its graph. Its request is pending until the capture ends, so that
//! later calls of the capture are ordered after it.

use std::sync::{Arc, Mutex, Weak};

use hetu_core::Result;
use hetu_core::device::{Capture, Event, Gpu, OwnedStream, Stream};
use hetu_core::os::lock;
use hetu_core::reduce::LoadBlocker;

pub struct GpuWork {
    /// Recorded after the work.
    event: Arc<Event>,
    pub(super) gpu: Gpu,
    /// Taken by the first request that follows this one, so that a sequence needs one stream.
    stream: Mutex<Option<OwnedStream>>,
    capture: Option<Weak<Capture>>,
    /// Held while the work may wait for a call that a peer has yet to make.
    load_blocker: Mutex<Option<LoadBlocker>>,
}

impl GpuWork {
    /// Marks the end of the work that is now queued on `stream`.
    pub(super) fn record(stream: OwnedStream) -> Result<Self> {
        let capture = stream.get_capture()?.as_ref().map(Arc::downgrade);
        Ok(Self {
            load_blocker: Mutex::new(capture.is_none().then(LoadBlocker::acquire)),
            gpu: stream.gpu(),
            event: Arc::new(Event::record_new(*stream)?),
            capture,
            stream: Mutex::new(Some(stream)),
        })
    }

    pub(super) fn take_stream(&self, caller_stream: Stream) -> Option<OwnedStream> {
        let is_usable = self.capture.is_none() && self.gpu == caller_stream.gpu();
        lock(&self.stream).take_if(|_| is_usable)
    }

    pub(super) fn release_resources(&self) {
        let _load_blocker = lock(&self.load_blocker).take();
        let _stream = lock(&self.stream).take();
    }

    /// Whether both are in the same capture, or in none.
    pub(super) fn has_same_capture(&self, other: &Self) -> bool {
        self.capture.as_ref().map(Weak::as_ptr) == other.capture.as_ref().map(Weak::as_ptr)
    }

    pub(super) fn is_in_open_capture(&self) -> bool {
        self.capture.as_ref().is_some_and(Capture::is_open)
    }

    /// Makes later work on `stream` wait for this work, unless that is in another capture.
    pub(super) fn queue_wait(&self, stream: Stream) -> Result<()> {
        let Some(capture) = &self.capture else { return self.event.queue_external_wait(stream) };
        match stream.get_capture()? {
            Some(other) if Arc::as_ptr(&other) == capture.as_ptr() => self.event.queue_wait(stream),
            _ => Ok(()),
        }
    }

    /// As [`Self::queue_wait`], but `stream` joins the open capture of this work.
    pub(super) fn join_stream(&self, stream: Stream) -> Result<()> {
        if self.is_in_open_capture() {
            self.event.queue_wait(stream)
        } else {
            self.queue_wait(stream)
        }
    }

    pub(super) fn is_complete(&self) -> Result<bool> {
        // The query must not invalidate a capture, on this thread or another.
        let _capture_mode = self.gpu.relax_capture_mode();
        match self.capture {
            Some(_) => Ok(!self.is_in_open_capture()),
            None => self.event.is_complete(),
        }
    }
}
