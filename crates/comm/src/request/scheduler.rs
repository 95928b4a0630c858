//! The process's incomplete requests, in the order of their start, and which of them may run.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Once};

use hetu_core::os::fork::{self, AfterFork, ForkSide};
use hetu_core::os::lock;

use super::Request;
use super::footprint::{Dependency, Footprint};
use super::state::Phase;
use super::workers::submit_due_job;

struct Entry {
    request: Arc<Request>,
    /// The latest earlier request that keeps this one from running.
    blocker: Option<Arc<Request>>,
}

static ENTRIES: Mutex<VecDeque<Entry>> = Mutex::new(VecDeque::new());
/// The length of `ENTRIES`.
static ENTRY_COUNT: AtomicUsize = AtomicUsize::new(0);
static HAS_STARTED_REQUESTS: AtomicBool = AtomicBool::new(false);

/// Whether any request of the process is incomplete. If not, a blocking call need not be ordered.
#[inline(always)]
pub fn has_pending_requests() -> bool {
    ENTRY_COUNT.load(Acquire) != 0
}

/// Whether the process has ever started a request.
pub fn has_started_requests() -> bool {
    HAS_STARTED_REQUESTS.load(Relaxed)
}

/// Appends `request`, and makes it ready unless it is blocked.
pub(super) fn add_request(request: &Arc<Request>) {
    static FORK_HOOK: Once = Once::new();
    FORK_HOOK.call_once(|| {
        fork::register_hook(clear_entries_in_child);
        HAS_STARTED_REQUESTS.store(true, Relaxed);
    });
    let mut entries = lock(&ENTRIES);
    let blocker = find_blocker(entries.iter(), &request.footprint);
    if blocker.is_none() {
        request.state.advance_to(Phase::Ready);
    }
    entries.push_back(Entry { request: request.clone(), blocker });
    ENTRY_COUNT.store(entries.len(), Release);
}

fn clear_entries_in_child() -> AfterFork {
    let mut entries = lock(&ENTRIES);
    Box::new(move |side| {
        if side == ForkSide::Child {
            std::mem::forget(std::mem::take(&mut *entries));
            ENTRY_COUNT.store(0, Release);
        }
    })
}

fn find_blocker<'a>(
    earlier_entries: impl DoubleEndedIterator<Item = &'a Entry>,
    footprint: &Footprint,
) -> Option<Arc<Request>> {
    let is_blocker = |earlier: &&Arc<Request>| {
        let find_dependency = || footprint.find_dependency(&earlier.footprint);
        match earlier.state.has_reached(Phase::Issued) {
            false => find_dependency().is_some(),
            // Streams order the GPU work, and the mailbox orders the posted messages.
            true => {
                !earlier.state.has_reached(Phase::Complete)
                    && earlier.get_gpu_work().is_none()
                    && find_dependency() == Some(Dependency::Data)
            }
        }
    };
    earlier_entries.rev().map(|entry| &entry.request).find(is_blocker).cloned()
}

pub(super) fn has_blocker(footprint: &Footprint) -> bool {
    find_blocker(lock(&ENTRIES).iter(), footprint).is_some()
}

pub(super) fn get_blocker(request: &Arc<Request>) -> Option<Arc<Request>> {
    lock(&ENTRIES).iter().find(|entry| Arc::ptr_eq(&entry.request, request))?.blocker.clone()
}

/// Call it when `request` has been issued or has completed. It unblocks later requests.
pub(super) fn update_request(request: &Arc<Request>) {
    // Read first: an entry may be removed only by a call whose scan has seen it complete.
    let is_complete = request.state.has_reached(Phase::Complete);
    let mut ready_requests = Vec::new();
    let mut entries = lock(&ENTRIES);
    let is_request = |other: &Arc<Request>| Arc::ptr_eq(other, request);
    let Some(index) = entries.iter().position(|entry| is_request(&entry.request)) else { return };
    for later in index + 1..entries.len() {
        if entries[later].blocker.as_ref().is_some_and(is_request) {
            let blocker = find_blocker(entries.range(..later), &entries[later].request.footprint);
            if blocker.is_none() {
                entries[later].request.state.advance_to(Phase::Ready);
                ready_requests.push(entries[later].request.clone());
            }
            entries[later].blocker = blocker;
        }
    }
    let _removed = is_complete.then(|| entries.remove(index));
    ENTRY_COUNT.store(entries.len(), Release);
    drop(entries);
    ready_requests.into_iter().for_each(|request| submit_due_job(request));
}

/// The incomplete requests before `request` that satisfy `predicate`, oldest first.
pub(super) fn list_earlier_requests(
    request: &Arc<Request>,
    predicate: impl Fn(&Request) -> bool,
) -> Vec<Arc<Request>> {
    let entries = lock(&ENTRIES);
    let index = entries.iter().position(|entry| Arc::ptr_eq(&entry.request, request));
    let earlier_requests = entries.range(..index.unwrap_or(0)).map(|entry| &entry.request);
    earlier_requests.filter(|earlier| predicate(earlier)).cloned().collect()
}

/// The incomplete requests that satisfy `predicate`, oldest first.
pub(super) fn list_requests(mut predicate: impl FnMut(&Arc<Request>) -> bool) -> Vec<Arc<Request>> {
    let entries = lock(&ENTRIES);
    entries
        .iter()
        .map(|entry| &entry.request)
        .filter(|request| predicate(request))
        .cloned()
        .collect()
}
