//! The interface of a program's own transport between nodes. `hetu_host_transport` in the C API
//! states its full contract.

use std::net::IpAddr;
use std::sync::Arc;

use crate::descriptor::Direction;

/// Creates a [`Link`] for each communicator that spans nodes. An error is the text of its cause.
pub trait LinkFactory: Send + Sync {
    /// Does not wait. `id` is random, and equal on the `size` ranks of the link, which can reach
    /// this one at `own_ip`.
    fn create_link(
        &self,
        id: u64,
        rank: usize,
        size: usize,
        own_ip: Option<IpAddr>,
    ) -> Result<Arc<dyn Link>, String>;
}

/// Identifies a started transfer to its link.
pub struct TransferHandle(pub usize);

/// Moves bytes between the ranks of one communicator. Its methods are called concurrently.
pub trait Link: Send + Sync {
    /// Returns when transfers can start. All ranks call it.
    fn connect(&self) -> Result<(), String>;

    /// Starts to send or receive `len` bytes. Transfers with one `peer` and `tag` match in order.
    ///
    /// # Safety
    /// The link may access the bytes at `address` until [`Self::wait_transfer`] has succeeded or
    /// [`Self::abort`] has returned.
    unsafe fn start_transfer(
        &self,
        direction: Direction,
        peer: usize,
        tag: i32,
        address: usize,
        len: usize,
    ) -> Result<TransferHandle, String>;

    /// # Safety
    /// `transfer` is a result of this link's [`Self::start_transfer`].
    unsafe fn wait_transfer(&self, transfer: TransferHandle) -> Result<(), String>;

    /// Returns when [`Self::abort`] can no longer discard the data of a completed send.
    fn flush(&self) -> Result<(), String>;

    /// Ends all access to the transfers' memory, and fails the current and later calls.
    fn abort(&self);
}
