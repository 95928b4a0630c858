//! Capture and replay on emulated GPUs. A replay repeats each captured stream's calls on a stream
//! of the graph.

use std::sync::{Arc, Mutex, Weak};

use super::emulated::Queue;
use super::{Capture, OwnedStream, Stream};
use crate::Result;
use crate::os::lock;

/// Queues one captured call on the stream of its branch.
type Node = Box<dyn Fn(Stream) -> Result<()> + Send>;

/// An open capture.
struct Recording {
    capture: Arc<Capture>,
    /// The captured streams, starting with the one on which the capture began.
    queues: Mutex<Vec<Arc<Queue>>>,
    /// Each with the index of its branch.
    nodes: Mutex<Vec<(usize, Node)>>,
}

/// One stream's part in an open capture.
#[derive(Clone)]
pub struct Branch {
    recording: Arc<Recording>,
    index: usize,
}

/// Identifies a capture without keeping it open.
#[derive(Clone)]
pub struct WeakRecording(Weak<Recording>);

impl Branch {
    pub fn get_capture(&self) -> Arc<Capture> {
        self.recording.capture.clone()
    }

    pub fn get_recording(&self) -> WeakRecording {
        WeakRecording(Arc::downgrade(&self.recording))
    }

    pub fn add_node(&self, node: impl Fn(Stream) -> Result<()> + Send + 'static) {
        lock(&self.recording.nodes).push((self.index, Box::new(node)));
    }
}

impl WeakRecording {
    /// Returns the branch of `stream`, which joins the capture if it is not in it yet.
    pub fn join_stream(&self, stream: Stream) -> Result<Branch> {
        let recording = self.0.upgrade();
        let recording =
            recording.ok_or_else(|| error!(Invalid, "the event's capture has ended"))?;
        ensure!(stream.raw != 0, "the default stream cannot be captured");
        let queue = stream.get_emulated_queue()?;
        let mut branch = lock(&queue.branch);
        let branch = branch.get_or_insert_with(|| {
            let mut queues = lock(&recording.queues);
            queues.push(queue.clone());
            Branch { recording: recording.clone(), index: queues.len() - 1 }
        });
        ensure!(
            Arc::ptr_eq(&branch.recording, &recording),
            "stream {:#x} is in another capture",
            stream.raw
        );
        Ok(branch.clone())
    }
}

impl Stream {
    pub(super) fn get_emulated_branch(self) -> Result<Option<Branch>> {
        Ok(lock(&self.get_emulated_queue()?.branch).clone())
    }
}

pub struct EmulatedGraph {
    capture: Arc<Capture>,
    /// One for each branch.
    streams: Vec<OwnedStream>,
    nodes: Mutex<Vec<(usize, Node)>>,
}

impl EmulatedGraph {
    pub fn begin_capture(stream: Stream) -> Result<()> {
        let (capture, (queues, nodes)) = (Capture::new(stream.gpu)?, Default::default());
        let recording = Arc::new(Recording { capture, queues, nodes });
        WeakRecording(Arc::downgrade(&recording)).join_stream(stream)?;
        recording.capture.attach_probe(stream)
    }

    pub fn end_capture(stream: Stream) -> Result<Self> {
        let branch = stream.get_emulated_branch()?.filter(|branch| branch.index == 0);
        let Branch { recording, .. } = branch
            .ok_or_else(|| error!(Invalid, "no capture began on stream {:#x}", stream.raw))?;
        let queues = std::mem::take(&mut *lock(&recording.queues));
        queues.iter().for_each(|queue| *lock(&queue.branch) = None);
        let streams = queues.iter().map(|_| OwnedStream::create_auxiliary(stream.gpu));
        let nodes = Mutex::new(std::mem::take(&mut *lock(&recording.nodes)));
        let capture = recording.capture.clone();
        Ok(Self { capture, streams: streams.collect::<Result<_>>()?, nodes })
    }

    pub fn launch(&self, stream: Stream) -> Result<()> {
        let (nodes, origin) = (lock(&self.nodes), *self.streams[0]);
        origin.wait_stream(stream)?;
        nodes.iter().try_for_each(|(index, node)| node(*self.streams[*index]))?;
        self.streams.iter().try_for_each(|branch| origin.wait_stream(**branch))?;
        let capture = self.capture.clone();
        // The task keeps the graph's resources until this launch has completed.
        origin.queue_host_task(move || {
            let _capture = &capture;
            Ok(())
        })?;
        stream.wait_stream(origin)
    }
}
