//! Executable graphs, for programs whose framework has none and for emulated GPUs.

use std::ptr::null_mut;

use super::cuda::sys;
use super::emulated_graph::EmulatedGraph;
use super::{Gpu, Stream};
use crate::Result;

/// The work of a capture. Dropping it does not cancel its launches.
pub struct Graph {
    gpu: Gpu,
    executable: Executable,
}

enum Executable {
    /// A `cudaGraphExec_t`.
    Cuda(usize),
    Emulated(EmulatedGraph),
}

impl Graph {
    /// Captures later work on `stream`, in CUDA's global mode.
    pub fn begin_capture(stream: Stream) -> Result<()> {
        ensure!(stream.raw != 0, "the default stream cannot be captured");
        ensure!(!stream.is_capturing()?, "stream {:#x} is already in a capture", stream.raw);
        let Some(device) = stream.gpu.cuda_device() else {
            return EmulatedGraph::begin_capture(stream);
        };
        let (_guard, mode) =
            (device.enter_context()?, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL);
        // SAFETY: the stream is live.
        unsafe { driver!(cuStreamBeginCapture_v2(stream.raw as _, mode)) }
    }

    pub fn end_capture(stream: Stream) -> Result<Self> {
        let gpu = stream.gpu;
        ensure!(stream.is_capturing()?, "no capture began on stream {:#x}", stream.raw);
        let Some(device) = gpu.cuda_device() else {
            let executable = Executable::Emulated(EmulatedGraph::end_capture(stream)?);
            return Ok(Self { gpu, executable });
        };
        let (_guard, mut graph, mut executable) = (device.enter_context()?, null_mut(), null_mut());
        // Another thread's capture would prohibit the instantiation.
        let _capture_mode = gpu.relax_capture_mode();
        // SAFETY: the stream is live, the pointers are to locals, and an executable does not need
        // its graph.
        unsafe {
            driver!(cuStreamEndCapture(stream.raw as _, &mut graph))?;
            let result = driver!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            result.and(driver!(cuGraphDestroy(graph)))?;
        }
        Ok(Self { gpu, executable: Executable::Cuda(executable as usize) })
    }

    /// Queues a replay on `stream`, after the earlier replays of this graph.
    pub fn launch(&self, stream: Stream) -> Result<()> {
        let (gpu, stream_gpu) = (self.gpu, stream.gpu);
        ensure!(
            gpu.is_same_device(stream_gpu),
            "the graph is on {gpu}, the stream on {stream_gpu}"
        );
        ensure!(!stream.is_capturing()?, "stream {:#x} is in a capture", stream.raw);
        match &self.executable {
            Executable::Emulated(graph) => graph.launch(stream),
            Executable::Cuda(executable) => {
                let _guard = gpu.cuda_device().map(|device| device.enter_context()).transpose()?;
                // SAFETY: the executable lives as long as `self`, and the stream is live.
                unsafe { driver!(cuGraphLaunch(*executable as _, stream.raw as _)) }
            }
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let (Executable::Cuda(executable), true) = (&self.executable, Gpu::is_any_initialized())
        {
            let _capture_mode = self.gpu.relax_capture_mode();
            // SAFETY: `self` owns the executable, and CUDA frees it after its launches.
            unsafe { driver_status!(cuGraphExecDestroy(*executable as _)) };
        }
    }
}
