//! Moves bytes between nodes over a [`Link`] that the program supplies.
//!
//! A link's calls block, and may need a lock of the program such as Python's GIL. They therefore
//! run on library threads that hold no lock, while the caller's wait detects failures as usual.

mod workers;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hetu_control::{Group, Link, StallInfo, Wait, WaitPolicy};
use hetu_core::os::doorbell::Doorbell;
use hetu_core::{Error, Result, os};

use self::workers::{Transfer, TransferStatus, Workers};
use super::Endpoint;
use super::backlog::MAX_BUFFERED_BYTES;
use super::byte_transport::{ByteTransport, TransferBuffer};

/// How long a failed transfer appears pending, so that its cause, such as the peer's exit or
/// abort, can arrive through the control plane and be reported instead.
const ROOT_CAUSE_DELAY: Duration = Duration::from_secs(2);

pub struct LinkTransport {
    group: Arc<Group>,
    workers: Arc<Workers>,
}

pub struct LinkRequest {
    workers: Arc<Workers>,
    transfer: Arc<Transfer>,
    peer: usize,
}

impl ByteTransport for LinkTransport {
    type Request = LinkRequest;

    const NAME: &'static str = "the program's transport";
    const MAX_INLINE_BYTES: usize = MAX_BUFFERED_BYTES;
    const SLICE_BYTES: usize = 32 << 20;
    const IS_ZERO_COPY: bool = true;
    const HAS_EAGER_SENDS: bool = false;
    /// Other threads move the data, and may need the waiter's CPU.
    const WAIT_POLICY: Option<WaitPolicy> = Some(WaitPolicy::Sleep);

    fn create(group: &Arc<Group>) -> Result<Option<Self>> {
        let Some(factory) = group.get_link_factory() else { return Ok(None) };
        let id = group.all_gather("initialization", os::get_random_u64()?)?[0];
        let link = factory.create_link(id, group.rank(), group.size(), group.find_own_ip()?);
        let link = link.map_err(|cause| create_error("create_link", &cause))?;
        let transport = Self { group: group.clone(), workers: Workers::new(link, group.size()) };
        transport.run_call("connect", |link| link.connect(), group.iter_peers().collect())?;
        // No rank may close the link while another is connecting.
        group.all_gather("initialization", ())?;
        Ok(Some(transport))
    }

    fn start_transfer(&self, endpoint: Endpoint, buffer: TransferBuffer) -> Result<LinkRequest> {
        let transfer = self.workers.queue_transfer(endpoint, buffer)?;
        Ok(LinkRequest { workers: self.workers.clone(), transfer, peer: endpoint.peer })
    }

    fn try_complete(&self, request: &mut LinkRequest) -> Result<Option<TransferBuffer>> {
        let (group, peer) = (&self.group, request.peer);
        match request.transfer.get_status() {
            Some(TransferStatus::Complete) => Ok(request.transfer.take_buffer()),
            // A peer that has ended fails only the waits that need it, and they name it.
            Some(TransferStatus::Failed { cause, failed_at })
                if failed_at.elapsed() >= ROOT_CAUSE_DELAY
                    && !group.has_closed(peer)
                    && !group.has_exited(peer) =>
            {
                let call = format!("transfer with {}", group.format_ranks(&[peer]));
                Err(create_error(&call, cause))
            }
            _ => Ok(None),
        }
    }

    fn get_doorbell(&self) -> Option<&Doorbell> {
        Some(&self.workers.doorbell)
    }

    fn flush(&self) -> Result<()> {
        self.run_call("flush", |link| link.flush(), Vec::new())
    }
}

impl LinkTransport {
    /// Runs `call` on another thread and waits for it, which fails if one of `required_ranks` ends.
    fn run_call(
        &self,
        name: &str,
        call: fn(&dyn Link) -> Result<(), String>,
        required_ranks: Vec<usize>,
    ) -> Result<()> {
        let (group, result) = (&self.group, Arc::new(OnceLock::new()));
        let (workers, thread_result) = (self.workers.clone(), result.clone());
        os::spawn_thread("hetu-link", move || {
            thread_result.get_or_init(|| call(&*workers.link));
            workers.doorbell.ring();
        })?;
        let is_awaited = |&peer: &usize| {
            required_ranks.contains(&peer) || !group.has_closed(peer) && !group.has_exited(peer)
        };
        let operation = format!("{name} of {}", Self::NAME);
        let mut wait = Wait::new(group, WaitPolicy::Sleep, self.get_doorbell());
        loop {
            if let Some(result) = result.get() {
                return result.clone().map_err(|cause| create_error(name, &cause));
            }
            let awaited_ranks = group.iter_peers().filter(is_awaited).collect::<Vec<_>>();
            if awaited_ranks.is_empty() {
                return Ok(());
            }
            wait.back_off(|| StallInfo::new(&operation, awaited_ranks))?;
        }
    }
}

impl Drop for LinkTransport {
    /// Does not wait, because this thread may hold a lock that the link needs.
    fn drop(&mut self) {
        self.workers.start_abort();
    }
}

impl Drop for LinkRequest {
    fn drop(&mut self) {
        if self.transfer.may_access_borrowed_memory() {
            let _ = self.workers.start_abort().recv();
        }
    }
}

fn create_error(call: &str, cause: &str) -> Error {
    error!(System, "{call} failed in {}: {cause}", LinkTransport::NAME)
}
