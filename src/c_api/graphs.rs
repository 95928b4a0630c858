//! CUDA graphs, for programs that do not call CUDA themselves, and for emulated GPUs.
#![allow(non_camel_case_types)]

use std::ffi::c_void;
use std::sync::Arc;

use hetu_core::device::Graph;

use super::arguments::ExecutionContext;
use super::status::catch_status;
use super::types::*;
use crate::boundary::{Handles, try_mut};

/// Captured work that can be replayed.
pub struct hetu_graph(());

static GRAPHS: Handles<Arc<Graph>> = Handles::new("graph");

/// Captures later work on the stream of `place`, as `cudaStreamBeginCapture` does in global mode.
/// Calls can be captured with CUDA's own functions as well.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_graph_begin_capture(place: hetu_place) -> hetu_status {
    catch_status(|| {
        // SAFETY: the stream is null or live on that GPU.
        Graph::begin_capture(unsafe { ExecutionContext::new(place) }?.require_stream()?)
    })
}

/// Ends the capture that began at `place`, and stores its graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_graph_end_capture(
    place: hetu_place,
    out: *mut *mut hetu_graph,
) -> hetu_status {
    catch_status(|| {
        // SAFETY: `out` is null or writable, and the stream is null or live on that GPU.
        let (out, context) = unsafe { (try_mut(out, "out")?, ExecutionContext::new(place)?) };
        let graph = Arc::new(Graph::end_capture(context.require_stream()?)?);
        *out = Arc::as_ptr(&graph) as _;
        GRAPHS.insert(*out as usize, graph);
        Ok(())
    })
}

/// Queues a replay of `graph` at `place`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_graph_launch(
    graph: *mut hetu_graph,
    place: hetu_place,
) -> hetu_status {
    catch_status(|| {
        // SAFETY: the stream is null or live on that GPU.
        let stream = unsafe { ExecutionContext::new(place) }?.require_stream()?;
        GRAPHS.get(graph as usize)?.launch(stream)
    })
}

/// Frees `graph` after its queued replays; null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_graph_destroy(graph: *mut hetu_graph) -> hetu_status {
    catch_status(|| if graph.is_null() { Ok(()) } else { GRAPHS.remove(graph as usize).map(drop) })
}

/// For bindings: stores 1 if the stream of `place` is in a capture, and otherwise 0. After 1,
/// `release` runs once, on any thread, when the graph and all its executables have been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_graph_retain(
    place: hetu_place,
    release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    context: *mut c_void,
    is_retained: *mut i32,
) -> hetu_status {
    catch_status(|| {
        let release = release.ok_or_else(|| error!(Invalid, "`release` is null"))?;
        // SAFETY: `is_retained` is null or writable, and the stream is null or live on that GPU.
        let (is_retained, place) =
            unsafe { (try_mut(is_retained, "is_retained")?, ExecutionContext::new(place)?) };
        let capture = place.require_stream()?.get_capture()?;
        *is_retained = capture.is_some().into();
        capture.inspect(|capture| capture.retain(RetainedContext(release, context as usize)));
        Ok(())
    })
}

/// Calls the function with the context on drop.
/// cbindgen:ignore
struct RetainedContext(unsafe extern "C" fn(*mut c_void), usize);

impl Drop for RetainedContext {
    fn drop(&mut self) {
        // SAFETY: the caller of `hetu_graph_retain` keeps the context valid until this call.
        unsafe { self.0(self.1 as _) }
    }
}
