//! Streams of emulated GPUs: one thread each, with CUDA's legacy default stream ordering.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};

use super::Gpu;
use super::emulated_graph::Branch;
use crate::os::{self, lock};
use crate::{Error, Result};

type Task = Box<dyn FnOnce() -> Result<()> + Send>;

pub struct Queue {
    gpu: Gpu,
    kind: StreamKind,
    state: Mutex<State>,
    state_changed: Condvar,
    /// Set while the stream is in a capture.
    pub branch: Mutex<Option<Branch>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum StreamKind {
    Default,
    Blocking,
    NonBlocking,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<(Vec<Marker>, Task)>,
    submitted_count: u64,
    completed_count: u64,
    is_closed: bool,
}

/// Every queue that is open or still has work, by its stream handle.
static QUEUES: LazyLock<Mutex<HashMap<usize, Arc<Queue>>>> = LazyLock::new(Mutex::default);
/// The first task error on each GPU that no synchronization has returned yet.
static ASYNC_ERRORS: LazyLock<Mutex<HashMap<Gpu, Error>>> = LazyLock::new(Mutex::default);

/// Starts a queue and returns its handle. Handles are never reused, so a stale one is detected.
pub fn create_queue(gpu: Gpu, kind: StreamKind) -> Result<usize> {
    spawn_queue(&mut lock(&QUEUES), gpu, kind)
}

fn spawn_queue(
    queues: &mut HashMap<usize, Arc<Queue>>,
    gpu: Gpu,
    kind: StreamKind,
) -> Result<usize> {
    static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(0xe0_0001);
    let handle = NEXT_HANDLE.fetch_add(1, Relaxed);
    let (state, state_changed, branch) = Default::default();
    let queue = Arc::new(Queue { gpu, kind, state, state_changed, branch });
    let worker = queue.clone();
    os::spawn_thread("hetu-stream", move || {
        worker.run_tasks();
        lock(&QUEUES).remove(&handle);
    })?;
    queues.insert(handle, queue);
    Ok(handle)
}

/// The queue of `handle`. Handle 0 is the default stream of `gpu`.
pub fn find_queue(gpu: Gpu, handle: usize) -> Result<Arc<Queue>> {
    let mut queues = lock(&QUEUES);
    let handle = match handle {
        0 => match queues
            .iter()
            .find(|(_, queue)| queue.gpu == gpu && queue.kind == StreamKind::Default)
        {
            Some((&handle, _)) => handle,
            None => spawn_queue(&mut queues, gpu, StreamKind::Default)?,
        },
        _ => handle,
    };
    let queue = queues.get(&handle).filter(|queue| !lock(&queue.state).is_closed);
    queue.cloned().ok_or_else(|| error!(Invalid, "{handle:#x} is not a stream of an emulated GPU"))
}

/// The GPU of a stream, if it is an emulated one.
pub fn find_stream_gpu(handle: usize) -> Option<Gpu> {
    lock(&QUEUES).get(&handle).map(|queue| queue.gpu)
}

/// The tail marker of each queue that satisfies `predicate` and has pending tasks.
pub fn list_pending_markers(predicate: impl Fn(Gpu, StreamKind) -> bool) -> Vec<Marker> {
    let queues = lock(&QUEUES);
    let selected = queues.values().filter(|queue| predicate(queue.gpu, queue.kind));
    selected.map(Queue::get_tail_marker).filter(|marker| !marker.is_complete()).collect()
}

pub fn take_async_error(gpu: Gpu) -> Result<()> {
    lock(&ASYNC_ERRORS).remove(&gpu).map_or(Ok(()), Err)
}

impl Queue {
    pub fn push_task(&self, task: impl FnOnce() -> Result<()> + Send + 'static) {
        let dependencies = self.list_implicit_dependencies();
        let mut state = lock(&self.state);
        state.tasks.push_back((dependencies, Box::new(task)));
        state.submitted_count += 1;
        self.state_changed.notify_all();
    }

    /// A marker that completes after everything that a task pushed now would wait for.
    pub fn record_marker(self: &Arc<Self>) -> Marker {
        if !self.list_implicit_dependencies().is_empty() {
            self.push_task(|| Ok(()));
        }
        self.get_tail_marker()
    }

    fn list_implicit_dependencies(&self) -> Vec<Marker> {
        let other_kind = match self.kind {
            StreamKind::Default => StreamKind::Blocking,
            StreamKind::Blocking => StreamKind::Default,
            StreamKind::NonBlocking => return Vec::new(),
        };
        list_pending_markers(|gpu, kind| gpu == self.gpu && kind == other_kind)
    }

    fn get_tail_marker(self: &Arc<Self>) -> Marker {
        Marker { queue: self.clone(), position: lock(&self.state).submitted_count }
    }

    /// Stops the thread once the queued tasks have completed.
    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.state_changed.notify_all();
    }

    fn run_tasks(&self) {
        loop {
            let next = self
                .wait_until(|state| state.is_closed || !state.tasks.is_empty())
                .tasks
                .pop_front();
            let Some((dependencies, task)) = next else { return };
            dependencies.iter().for_each(Marker::wait);
            let result = catch_unwind(AssertUnwindSafe(task))
                .unwrap_or_else(|_| Err(error!(System, "a task on an emulated stream panicked")));
            if let Err(error) = result {
                lock(&ASYNC_ERRORS).entry(self.gpu).or_insert(error);
            }
            lock(&self.state).completed_count += 1;
            self.state_changed.notify_all();
        }
    }

    fn wait_until(&self, predicate: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let guard = self.state_changed.wait_while(lock(&self.state), |state| !predicate(state));
        guard.unwrap_or_else(PoisonError::into_inner)
    }
}

/// A position in a queue: the emulation of a recorded event.
#[derive(Clone)]
pub struct Marker {
    queue: Arc<Queue>,
    position: u64,
}

impl Marker {
    pub fn is_complete(&self) -> bool {
        lock(&self.queue.state).completed_count >= self.position
    }

    pub fn wait(&self) {
        drop(self.queue.wait_until(|state| state.completed_count >= self.position));
    }
}
