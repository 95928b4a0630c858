//! The captured calls of one communicator, and the monitoring of their replays.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};

use hetu_control::{
    Direction, Group, OpDescriptor, POLL_INTERVAL, RequiredRanks, StallInfo, StallMonitor,
    report_unhandled_failure,
};
use hetu_core::Result;
use hetu_core::device::cuda::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS;
use hetu_core::device::{Capture, Event, Gpu, Stream};
use hetu_core::os::{self, lock};

use super::flags::{CallFlags, DeviceFlags, FlagPage, FlagPool};

/// The ranks that a captured call communicates with.
#[derive(Clone, Copy, PartialEq)]
pub enum ReplayPeers {
    One(usize),
    All,
    /// All ranks, none of which can complete the call before all have started it.
    AllSynchronized,
}

struct CapturedCall {
    descriptor: OpDescriptor,
    peers: ReplayPeers,
    flag_index: usize,
    capture: Weak<Capture>,
    stream: Stream,
    /// `None` if a later call follows this one on its stream. The graph holds another reference.
    end_event: Option<Arc<Event>>,
}

pub struct CapturedCalls {
    group: Arc<Group>,
    /// Never held across a CUDA call, so that a failure can always be detected and handled.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The calls of live graphs, by their number in this rank's order of capture.
    calls: BTreeMap<u64, CapturedCall>,
    captured_count: u64,
    pool: FlagPool,
    /// Whether the gates have been released, after which no replay is monitored.
    is_released: bool,
    /// The number of the call that is being monitored, and its monitor.
    stall_monitor: Option<(u64, StallMonitor)>,
    /// The captures that have a collective, and how many there have been.
    captures_with_collectives: (Vec<Weak<Capture>>, u32),
    /// By peer and direction.
    message_counts: HashMap<(usize, bool), u32>,
}

/// Removes a call when its graph is destroyed.
struct Registration(Arc<CapturedCalls>, u64);

impl Drop for Registration {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        let call = state.calls.remove(&self.1).expect("a call is removed once");
        state.pool.free_flags(call.flag_index);
        // Destroying the call's event calls CUDA.
        drop(state);
    }
}

impl State {
    fn iter_flags(&self) -> impl Iterator<Item = &CallFlags> {
        self.calls.values().map(|call| self.pool.get_flags(call.flag_index))
    }

    fn iter_running_calls(&self) -> impl Iterator<Item = (u64, &CapturedCall, &CallFlags)> {
        let calls = self.calls.iter().filter(|_| !self.is_released);
        calls
            .map(|(&number, call)| (number, call, self.pool.get_flags(call.flag_index)))
            .filter(|(_, _, flags)| flags.is_running.load(SeqCst) != 0)
    }
}

impl CapturedCalls {
    pub fn new(group: Arc<Group>) -> Arc<Self> {
        Arc::new(Self { group, state: Mutex::default() })
    }

    /// Returns the flags of a new call, which `capture` keeps.
    pub(super) fn add_call(
        self: &Arc<Self>,
        (capture, stream): (&Arc<Capture>, Stream),
        descriptor: OpDescriptor,
        peers: ReplayPeers,
        end_event: Arc<Event>,
    ) -> Result<DeviceFlags> {
        let (mut state, flag_index) = loop {
            let mut state = lock(&self.state);
            // Checked under the lock, so that `block_gates` sees every call.
            self.group.check_error()?;
            if let Some(flag_index) = state.pool.allocate_flags() {
                break (state, flag_index);
            }
            drop(state);
            check_device_support(stream.gpu())?;
            let page = FlagPage::new(stream.gpu())?;
            lock(&self.state).pool.add_page(page);
        };
        let weak_capture = Arc::downgrade(capture);
        let is_predecessor =
            |call: &&mut CapturedCall| call.capture.ptr_eq(&weak_capture) && call.stream == stream;
        let previous_call = state.calls.values_mut().next_back().filter(is_predecessor);
        let previous_event = previous_call.and_then(|call| call.end_event.take());
        state.captured_count += 1;
        let (number, end_event) = (state.captured_count, Some(end_event));
        let call = CapturedCall {
            descriptor,
            peers,
            flag_index,
            capture: weak_capture,
            stream,
            end_event,
        };
        state.calls.insert(number, call);
        let flags = state.pool.get_device_flags(flag_index);
        drop((state, previous_event));
        capture.retain(Registration(self.clone(), number));
        Ok(flags)
    }

    /// Returns the number of the token of `capture`, if this is its first collective.
    pub fn count_collective(&self, capture: &Arc<Capture>) -> Option<u32> {
        let (captures, count) = &mut lock(&self.state).captures_with_collectives;
        captures.retain(|capture| capture.strong_count() > 0);
        if captures.iter().any(|known| known.as_ptr() == Arc::as_ptr(capture)) {
            return None;
        }
        captures.push(Arc::downgrade(capture));
        *count += 1;
        Some(*count)
    }

    /// Counts a new message, and returns its position among those with `peer` and `direction`.
    pub fn count_message(&self, peer: usize, direction: Direction) -> u32 {
        let mut state = lock(&self.state);
        let count = state.message_counts.entry((peer, direction == Direction::Send)).or_default();
        *count += 1;
        *count
    }

    /// Checks the running replays for mismatches and stalls, and returns whether there are none.
    /// `find_missing_ranks` gets the peers of all running calls. It never calls CUDA.
    pub fn poll_running_replays(
        &self,
        find_missing_ranks: impl FnOnce(&[ReplayPeers]) -> Result<Vec<usize>>,
    ) -> Result<bool> {
        let (group, mut state) = (&*self.group, lock(&self.state));
        let previous_monitor = state.stall_monitor.take();
        let mut peers = Vec::new();
        for (number, call, flags) in state.iter_running_calls() {
            peers.push(call.peers);
            if let Some(peer) = (flags.mismatched_rank.load(SeqCst) as usize).checked_sub(1) {
                let [rank, peer] = [group.rank(), peer].map(|rank| group.format_ranks(&[rank]));
                return Err(error!(
                    Mismatch,
                    "the ranks made different calls: {rank} is in {}; {peer} replays another \
                     graph or makes another call",
                    format_replay(number, call)
                ));
            }
        }
        let Some((number, call, flags)) = state.iter_running_calls().next() else {
            return Ok(true);
        };
        let (operation, is_new_replay) =
            (format_replay(number, call), flags.has_started.swap(0, SeqCst) != 0);
        drop(state);
        let get_single_peer = |peers: &ReplayPeers| match peers {
            ReplayPeers::One(peer) => Some(*peer),
            _ => None,
        };
        let single_peers = peers.iter().map(get_single_peer).collect::<Option<_>>();
        let stall = StallInfo {
            required_ranks: single_peers.map_or(RequiredRanks::All, RequiredRanks::Only),
            ..StallInfo::new(operation, find_missing_ranks(&peers)?)
        };
        let mut monitor = previous_monitor
            .filter(|(monitored_number, _)| *monitored_number == number && !is_new_replay)
            .map_or_else(StallMonitor::start, |(_, monitor)| monitor);
        monitor.check_stall(group, &stall)?;
        lock(&self.state).stall_monitor = Some((number, monitor));
        Ok(false)
    }

    /// Whether all launched replays have passed their calls. Querying an event can block behind
    /// stalled work, so the watchdog must not call it.
    pub fn have_launched_replays_completed(&self) -> Result<bool> {
        for (capture, stream, event) in self.list_end_events() {
            let _capture_mode = stream.gpu().relax_capture_mode();
            if !Capture::is_open(&capture) && !event.is_complete()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a capture that contains one of the calls has not ended.
    pub fn has_open_capture(&self) -> bool {
        self.list_end_events().iter().any(|(capture, ..)| Capture::is_open(capture))
    }

    fn list_end_events(&self) -> Vec<(Weak<Capture>, Stream, Arc<Event>)> {
        let get_entry = |call: &CapturedCall| {
            Some((call.capture.clone(), call.stream, call.end_event.clone()?))
        };
        lock(&self.state).calls.values().filter_map(get_entry).collect()
    }

    /// Whether a graph is alive whose replay could stop at a gate.
    pub fn has_gated_calls(&self) -> bool {
        let state = lock(&self.state);
        !state.is_released && !state.calls.is_empty()
    }

    /// Stops all replays at their next gate. Returns whether one is inside a call.
    pub fn block_gates(&self) -> bool {
        let state = lock(&self.state);
        state.iter_flags().for_each(|flags| flags.gate.value.store(0, SeqCst));
        state.iter_running_calls().next().is_some()
    }

    /// Lets all current and later replays pass. The transports must have released their waits.
    pub fn release_gates(&self) {
        let mut state = lock(&self.state);
        state.is_released = true;
        state.iter_flags().for_each(|flags| flags.gate.release());
    }

    /// For a communicator that is closing. While its graphs live, a thread waits for a replay,
    /// reports it, and calls `release_transports`.
    pub fn reject_later_replays(
        self: &Arc<Self>,
        release_transports: impl FnOnce() + Send + 'static,
    ) {
        self.block_gates();
        let calls = self.clone();
        let wait_for_replay = move || {
            while calls.has_gated_calls() {
                if calls.block_gates() {
                    let group = &calls.group;
                    report_unhandled_failure(&format_args!(
                        "{} has replayed a CUDA graph after {} was closed; the outputs of its \
                         calls are invalid",
                        group.format_ranks(&[group.rank()]),
                        group.format_label()
                    ));
                    release_transports();
                    return calls.release_gates();
                }
                std::thread::sleep(POLL_INTERVAL);
            }
        };
        if self.has_gated_calls() {
            let spawn_result = os::spawn_thread("hetu-replay", wait_for_replay);
            spawn_result.unwrap_or_else(|cause| report_unhandled_failure(&cause));
        }
    }
}

fn format_replay(number: u64, call: &CapturedCall) -> String {
    format!("the replay of captured call {number}, {}", call.descriptor)
}

fn check_device_support(gpu: Gpu) -> Result<()> {
    let Some(device) = gpu.cuda_device() else { return Ok(()) };
    match device.get_attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS)? {
        0 => Err(error!(
            Unavailable,
            "capturing a call needs 64-bit stream memory operations, which {gpu} lacks"
        )),
        _ => Ok(()),
    }
}
