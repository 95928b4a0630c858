//! Stream captures, and the resources that live as long as the captured graph.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};

use super::cuda::{RelaxedCaptureMode, sys};
use super::driver::{LIBRARY, check_status};
use super::{Gpu, OwnedStream, Stream};
use crate::Result;
use crate::os::{self, lock};

/// One capture sequence. Its graph and executables own it, so it is dropped after they have been
/// destroyed and their launches have completed. Keep only a [`Weak`] reference to it.
pub struct Capture {
    /// An empty stream in the capture. Unlike a caller's stream, it can be queried at any time.
    probe: OwnedStream,
    resources: Mutex<Vec<Box<dyn Send>>>,
}

/// By the id that the driver gives each capture sequence.
static CUDA_CAPTURES: Mutex<BTreeMap<u64, Weak<Capture>>> = Mutex::new(BTreeMap::new());

impl Capture {
    pub(super) fn new(gpu: Gpu) -> Result<Arc<Self>> {
        let probe = OwnedStream::create_auxiliary(gpu)?;
        Ok(Arc::new(Self { probe, resources: Mutex::default() }))
    }

    /// Adds the probe to the capture of `stream`, in which it stays until the capture ends.
    pub(super) fn attach_probe(&self, stream: Stream) -> Result<()> {
        self.probe.wait_stream(stream)?;
        stream.wait_stream(*self.probe)
    }

    /// Keeps `resource` as long as the graph. It is dropped on a thread that may call CUDA.
    pub fn retain(&self, resource: impl Send + 'static) {
        lock(&self.resources).push(Box::new(resource));
    }

    /// Whether `capture` has not ended yet.
    pub fn is_open(capture: &Weak<Self>) -> bool {
        capture.upgrade().is_some_and(|capture| capture.probe.is_capturing().unwrap_or(false))
    }

    /// Gives `graph` a reference to this capture, which its clones and executables inherit.
    fn attach_to_graph(self: &Arc<Self>, graph: sys::CUgraph) -> Result<()> {
        /// CUDA forbids its calls in this destructor.
        unsafe extern "C" fn release_reference(pointer: *mut c_void) {
            let address = pointer as usize;
            // If no thread can be started, the resources leak.
            let _ = os::spawn_thread("hetu-graph-free", move || {
                let _capture_mode = RelaxedCaptureMode::enter();
                // SAFETY: the user object owned this reference, and its destructor runs once.
                drop(unsafe { Arc::from_raw(address as *const Capture) });
            });
        }
        let (mut object, pointer) = (null_mut(), Arc::into_raw(self.clone()) as *mut c_void);
        let create_flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let retain_flags = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        let destructor = Some(release_reference as unsafe extern "C" fn(*mut c_void));
        // SAFETY: `object` is a local, `pointer` is what the destructor expects, and `graph` is live
        // while its capture is open.
        unsafe {
            driver!(cuUserObjectCreate(&mut object, pointer, destructor, 1, create_flags))?;
            driver!(cuGraphRetainUserObject(graph, object, 1, retain_flags))
        }
    }
}

impl Stream {
    /// Whether work on this stream is captured in a graph instead of being run.
    #[inline]
    pub fn is_capturing(self) -> Result<bool> {
        if self.raw == 0 {
            return Ok(false);
        }
        let Some(device) = self.gpu.cuda_device() else {
            return Ok(self.get_emulated_branch()?.is_some());
        };
        let (_guard, mut status) =
            (device.enter_context()?, sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        // SAFETY: the stream is live, and the pointer is to a local.
        unsafe { driver!(cuStreamIsCapturing(self.raw as _, &mut status)) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// The capture that this stream is in, if any.
    #[inline]
    pub fn get_capture(self) -> Result<Option<Arc<Capture>>> {
        if self.is_capturing()? { self.get_or_create_capture() } else { Ok(None) }
    }

    #[cold]
    fn get_or_create_capture(self) -> Result<Option<Arc<Capture>>> {
        let Some(device) = self.gpu.cuda_device() else {
            return Ok(self.get_emulated_branch()?.map(|branch| branch.get_capture()));
        };
        let (_guard, _capture_mode) = (device.enter_context()?, RelaxedCaptureMode::enter());
        let (id, graph) = self.query_capture()?;
        if let Some(capture) = lock(&CUDA_CAPTURES).get(&id).and_then(Weak::upgrade) {
            return Ok(Some(capture));
        }
        let capture = Capture::new(self.gpu)?;
        capture.attach_to_graph(graph)?;
        capture.attach_probe(self)?;
        let mut captures = lock(&CUDA_CAPTURES);
        captures.retain(|_, capture| capture.strong_count() > 0);
        captures.insert(id, Arc::downgrade(&capture));
        Ok(Some(capture))
    }

    /// The id and the graph of this CUDA stream's capture.
    fn query_capture(self) -> Result<(u64, sys::CUgraph)> {
        use sys::CUstreamCaptureStatus::{self as Status, *};
        // cudarc declares only `_v3`, which drivers before CUDA 12.3 lack.
        const NAME: &str = "cuStreamGetCaptureInfo_v2";
        type Function = unsafe extern "C" fn(
            sys::CUstream,
            *mut Status,
            *mut u64,
            *mut sys::CUgraph,
            *mut *const sys::CUgraphNode,
            *mut usize,
        ) -> sys::CUresult;
        let (mut status, mut id, mut graph) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
        // SAFETY: `Function` is its signature, the stream is live, and the pointers are to locals
        // or null where the driver allows it.
        let result = unsafe {
            let function = std::mem::transmute::<usize, Function>(LIBRARY.find_address(NAME)?);
            function(self.raw as _, &mut status, &mut id, &mut graph, null_mut(), null_mut())
        };
        check_status(result, NAME)?;
        ensure!(
            status == CU_STREAM_CAPTURE_STATUS_ACTIVE,
            "an earlier error has invalidated the CUDA graph capture of stream {:#x}",
            self.raw
        );
        Ok((id, graph))
    }
}

impl Gpu {
    /// Lets this thread allocate, query and load during a capture, until the result is dropped.
    pub fn relax_capture_mode(self) -> Option<RelaxedCaptureMode> {
        self.cuda_device.map(|_| RelaxedCaptureMode::enter())
    }
}
