//! Moves bytes between nodes over MPI.
//!
//! MPI cannot cancel a transfer that has begun, so it never gets a caller's memory, and the staging
//! buffer of an aborted transfer is leaked.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use hetu_control::mpi::{Comm, Request};
use hetu_control::{Direction, Group};
use hetu_core::Result;

use super::Endpoint;
use super::byte_transport::{ByteTransport, TransferBuffer};

pub struct MpiTransport {
    comm: Comm,
    rank: usize,
    /// By rank in the group.
    addresses: Vec<MpiAddress>,
}

struct MpiAddress {
    mpi_rank: usize,
    /// The rank receives on this tag plus the index of the tag space.
    base_tag: i32,
}

pub struct MpiRequest {
    request: Request,
    is_send: bool,
    /// `None` once the request has completed.
    buffer: Option<TransferBuffer>,
}

impl ByteTransport for MpiTransport {
    type Request = MpiRequest;

    const NAME: &'static str = "MPI";
    const MAX_INLINE_BYTES: usize = 2 << 10;
    const SLICE_BYTES: usize = 256 << 10;
    const IS_ZERO_COPY: bool = false;
    const HAS_EAGER_SENDS: bool = true;

    fn create(group: &Arc<Group>) -> Result<Option<Self>> {
        static NEXT_BASE_TAG: AtomicI32 = AtomicI32::new(1);
        let Some((comm, mpi_ranks)) = group.get_mpi_comm() else { return Ok(None) };
        let base_tags = group.all_gather("initialization", NEXT_BASE_TAG.fetch_add(2, Relaxed))?;
        let create_address = |(&mpi_rank, base_tag)| MpiAddress { mpi_rank, base_tag };
        let addresses = mpi_ranks.iter().zip(base_tags).map(create_address).collect();
        Ok(Some(Self { comm, rank: group.rank(), addresses }))
    }

    fn start_transfer(&self, endpoint: Endpoint, mut buffer: TransferBuffer) -> Result<MpiRequest> {
        let is_send = endpoint.direction == Direction::Send;
        let receiver = if is_send { endpoint.peer } else { self.rank };
        let tag = self.addresses[receiver].base_tag + endpoint.tag_space as i32;
        let (mpi_rank, span) = (self.addresses[endpoint.peer].mpi_rank, buffer.get_span());
        // SAFETY: the buffer is staged, and `MpiRequest` frees it only after completion.
        let request = unsafe {
            self.comm.start_transfer(is_send, mpi_rank, tag, span.address(), span.len())
        }?;
        Ok(MpiRequest { request, is_send, buffer: Some(buffer) })
    }

    fn try_complete(&self, request: &mut MpiRequest) -> Result<Option<TransferBuffer>> {
        let is_complete = request.request.is_complete()?;
        Ok(request.buffer.take_if(|_| is_complete))
    }
}

impl Drop for MpiRequest {
    fn drop(&mut self) {
        let Some(buffer) = self.buffer.take() else { return };
        // A receive that has matched cannot be canceled.
        let is_canceled = !self.is_send
            && self.request.cancel().and_then(|()| self.request.is_complete()).unwrap_or(false);
        if !is_canceled {
            std::mem::forget(buffer);
        }
    }
}
