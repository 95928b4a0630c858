//! Decides which done callbacks may run.
//!
//! A callback may start collectives, which all ranks must start in the same order. So the callbacks
//! of one communicator run one at a time, in completion order. A callback may also block on the
//! effect of another, so there are two exceptions: its *children*, the callbacks that it has added,
//! run while it does; and a *stalled* callback, which is blocked on something else, delays no other.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

pub const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// A callback is stalled after this many samples without CPU time and without a child to wait for.
/// A wait for other ranks wakes periodically, and so is no stall.
const STALLED_SAMPLE_COUNT: u32 = 5;

pub struct Callback<T> {
    pub id: u64,
    pub payload: T,
    communicator: usize,
    parent_id: Option<u64>,
}

struct RunningCallback {
    id: u64,
    communicator: usize,
    parent_id: Option<u64>,
    /// The children that have not returned.
    child_count: usize,
    cpu_clock: libc::clockid_t,
    cpu_time: Option<(libc::time_t, libc::c_long)>,
    idle_sample_count: u32,
}

pub struct CallbackQueue<T> {
    /// Those whose requests are pending, by id.
    pending: BTreeMap<u64, Callback<T>>,
    /// In completion order.
    due: VecDeque<Callback<T>>,
    running: Vec<RunningCallback>,
    last_id: u64,
    sampled_at: Instant,
}

impl<T> CallbackQueue<T> {
    pub fn new() -> Self {
        let (pending, due, running) = Default::default();
        Self { pending, due, running, last_id: 0, sampled_at: Instant::now() }
    }

    /// Returns the callback's id. `parent_id` is the callback that this thread is running.
    pub fn add_pending(&mut self, payload: T, communicator: usize, parent_id: Option<u64>) -> u64 {
        self.last_id += 1;
        let id = self.last_id;
        self.update_child_count(parent_id, 1);
        self.pending.insert(id, Callback { id, payload, communicator, parent_id });
        id
    }

    pub fn remove_pending(&mut self, id: u64) -> Option<T> {
        let callback = self.pending.remove(&id)?;
        self.update_child_count(callback.parent_id, -1);
        Some(callback.payload)
    }

    pub fn iter_pending(&self) -> impl Iterator<Item = &T> {
        self.pending.values().map(|callback| &callback.payload)
    }

    pub fn mark_due(&mut self, id: u64) -> Option<&T> {
        self.due.push_back(self.pending.remove(&id)?);
        self.due.back().map(|callback| &callback.payload)
    }

    pub fn has_due_callbacks(&self) -> bool {
        !self.due.is_empty()
    }

    /// Whether no callback is due or running.
    pub fn is_idle(&self) -> bool {
        self.due.is_empty() && self.running.is_empty()
    }

    /// Takes the first callback that may run, for this thread to run and then pass to `finish`.
    pub fn start_next(&mut self) -> Option<Callback<T>> {
        self.sample_cpu_times();
        let get_running_parent =
            |id: Option<u64>| id.filter(|&id| self.running.iter().any(|it| it.id == id));
        let may_run = |callback: &Callback<T>| {
            !self.running.iter().any(|other| {
                other.communicator == callback.communicator
                    && other.idle_sample_count < STALLED_SAMPLE_COUNT
                    && get_running_parent(other.parent_id) == get_running_parent(callback.parent_id)
            })
        };
        let callback = self.due.remove(self.due.iter().position(may_run)?)?;
        self.running.push(RunningCallback {
            id: callback.id,
            communicator: callback.communicator,
            parent_id: callback.parent_id,
            child_count: 0,
            cpu_clock: get_thread_cpu_clock(),
            cpu_time: None,
            idle_sample_count: 0,
        });
        Some(callback)
    }

    pub fn finish(&mut self, id: u64) {
        let index = self.running.iter().position(|it| it.id == id).expect("it has started");
        let parent_id = self.running.swap_remove(index).parent_id;
        self.update_child_count(parent_id, -1);
    }

    fn update_child_count(&mut self, parent_id: Option<u64>, delta: isize) {
        if let Some(parent) = self.running.iter_mut().find(|it| Some(it.id) == parent_id) {
            parent.child_count = parent.child_count.wrapping_add_signed(delta);
        }
    }

    fn sample_cpu_times(&mut self) {
        if self.running.is_empty() || self.sampled_at.elapsed() < SAMPLE_INTERVAL {
            return;
        }
        self.sampled_at = Instant::now();
        for callback in &mut self.running {
            let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: the pointer is to a local.
            unsafe { libc::clock_gettime(callback.cpu_clock, &mut time) };
            let previous_time = callback.cpu_time.replace((time.tv_sec, time.tv_nsec));
            let is_idle = previous_time == callback.cpu_time && callback.child_count == 0;
            callback.idle_sample_count = if is_idle { callback.idle_sample_count + 1 } else { 0 };
        }
    }
}

fn get_thread_cpu_clock() -> libc::clockid_t {
    let mut clock = 0;
    // SAFETY: the thread is the calling one, and the pointer is to a local.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
    clock
}
