//! The threads that run a link's transfers: one for each endpoint that is in use.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, Once, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};

use hetu_control::{Link, TransferHandle};
use hetu_core::Result;
use hetu_core::os::doorbell::Doorbell;
use hetu_core::os::{self, lock};

use crate::transport::Endpoint;
use crate::transport::byte_transport::TransferBuffer;

const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// The limit for one endpoint, which `hetu_host_transport` documents.
const MAX_STARTED_TRANSFERS: usize = 16;

pub struct Workers {
    pub link: Arc<dyn Link>,
    /// Rings when a call of the link has returned.
    pub doorbell: Doorbell,
    size: usize,
    /// By endpoint index.
    queues: Vec<(Mutex<TransferQueue>, Condvar)>,
    abort: Once,
    /// The staging buffers of failed transfers, which the link may access until it is aborted.
    failed_transfers: Mutex<Vec<Arc<Transfer>>>,
}

#[derive(Default)]
struct TransferQueue {
    unstarted: VecDeque<Arc<Transfer>>,
    has_worker: bool,
}

pub struct Transfer {
    address: usize,
    len: usize,
    is_borrowed: bool,
    buffer: Mutex<Option<TransferBuffer>>,
    status: OnceLock<TransferStatus>,
}

pub enum TransferStatus {
    Complete,
    Failed { cause: String, failed_at: Instant },
}

impl Transfer {
    /// `None` while the transfer is pending.
    pub fn get_status(&self) -> Option<&TransferStatus> {
        self.status.get()
    }

    /// The transfer must be complete.
    pub fn take_buffer(&self) -> Option<TransferBuffer> {
        lock(&self.buffer).take()
    }

    pub fn may_access_borrowed_memory(&self) -> bool {
        self.is_borrowed && !matches!(self.get_status(), Some(TransferStatus::Complete))
    }
}

impl Workers {
    pub fn new(link: Arc<dyn Link>, size: usize) -> Arc<Self> {
        Arc::new(Self {
            link,
            doorbell: Doorbell::default(),
            size,
            queues: (0..Endpoint::count(size)).map(|_| Default::default()).collect(),
            abort: Once::new(),
            failed_transfers: Mutex::default(),
        })
    }

    /// A borrowed `buffer` must stay valid until the transfer is complete or the link is aborted.
    pub fn queue_transfer(
        self: &Arc<Self>,
        endpoint: Endpoint,
        mut buffer: TransferBuffer,
    ) -> Result<Arc<Transfer>> {
        let (address, len) = (buffer.get_span().address(), buffer.get_span().len());
        let transfer = Arc::new(Transfer {
            address,
            len,
            is_borrowed: matches!(buffer, TransferBuffer::Borrowed(_)),
            buffer: Mutex::new(Some(buffer)),
            status: OnceLock::new(),
        });
        let (queue, condition) = &self.queues[endpoint.get_index(self.size)];
        let mut queue = lock(queue);
        if !queue.has_worker {
            let workers = self.clone();
            os::spawn_thread("hetu-link", move || workers.run_worker(endpoint))?;
            queue.has_worker = true;
        }
        queue.unstarted.push_back(transfer.clone());
        drop(queue);
        condition.notify_one();
        Ok(transfer)
    }

    /// Aborts the link on another thread: on a program's thread, a signal handler could interrupt
    /// the call. The result disconnects when the link no longer accesses any buffer.
    pub fn start_abort(self: &Arc<Self>) -> mpsc::Receiver<()> {
        let (workers, (exit_sender, exit_receiver)) = (self.clone(), mpsc::channel());
        let spawn_result = os::spawn_thread("hetu-link", move || {
            workers.abort_link();
            drop(exit_sender);
        });
        if spawn_result.is_err() {
            self.abort_link();
        }
        exit_receiver
    }

    fn abort_link(&self) {
        self.abort.call_once(|| self.link.abort());
        for (queue, condition) in &self.queues {
            let _queue = lock(queue);
            condition.notify_one();
        }
    }

    /// Starts the queued transfers and waits for the oldest, until the endpoint is idle.
    fn run_worker(&self, endpoint: Endpoint) {
        let mut started = VecDeque::new();
        let mut failure: Option<String> = None;
        loop {
            while started.len() < MAX_STARTED_TRANSFERS
                && let Some(transfer) = self.take_transfer(endpoint, started.is_empty())
            {
                // A transfer after a failed one could match the wrong one of the peer.
                let handle =
                    failure.clone().map_or_else(|| self.start_transfer(endpoint, &transfer), Err);
                failure = failure.or(handle.as_ref().err().cloned());
                started.push_back((transfer, handle));
            }
            let Some((transfer, handle)) = started.pop_front() else { return };
            // SAFETY: the handle comes from this link.
            let result = handle.and_then(|handle| unsafe { self.link.wait_transfer(handle) });
            transfer.status.get_or_init(|| match result {
                Ok(()) => TransferStatus::Complete,
                Err(cause) => {
                    lock(&self.failed_transfers).push(transfer.clone());
                    failure.get_or_insert_with(|| cause.clone());
                    TransferStatus::Failed { cause, failed_at: Instant::now() }
                }
            });
            self.doorbell.ring();
        }
    }

    /// If `is_idle`, waits for a transfer, and unregisters the worker if none comes.
    fn take_transfer(&self, endpoint: Endpoint, is_idle: bool) -> Option<Arc<Transfer>> {
        let (queue, condition) = &self.queues[endpoint.get_index(self.size)];
        let must_wait = |queue: &mut TransferQueue| {
            is_idle && queue.unstarted.is_empty() && !self.abort.is_completed()
        };
        let (mut queue, _) = condition
            .wait_timeout_while(lock(queue), IDLE_TIMEOUT, must_wait)
            .unwrap_or_else(PoisonError::into_inner);
        let transfer = queue.unstarted.pop_front();
        queue.has_worker = !is_idle || transfer.is_some();
        transfer
    }

    fn start_transfer(
        &self,
        endpoint: Endpoint,
        transfer: &Transfer,
    ) -> Result<TransferHandle, String> {
        let Endpoint { tag_space, direction, peer } = endpoint;
        let &Transfer { address, len, .. } = transfer;
        // SAFETY: a staged buffer lives until the transfer is complete or `self` drops, which
        // follows the abort. The request of a borrowed one aborts the link if it drops earlier.
        unsafe { self.link.start_transfer(direction, peer, tag_space as i32, address, len) }
    }
}
