//! The interface for direct access to the device memory of other ranks.

use std::sync::Arc;

use hetu_core::Result;
use hetu_core::memory::Span;

/// Identifies a device buffer to other processes.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct IpcDescriptor {
    /// The buffer's address in the owner's address space.
    pub(super) owner_address: usize,
    pub(super) len: usize,
    /// The buffer's offset in its allocation; on an emulated GPU, in the owner's arena.
    pub(super) offset: usize,
    /// Unique among all allocations that the owner ever makes.
    pub(super) allocation_id: u64,
    pub(super) allocation_len: usize,
    /// The driver's opaque handle of the allocation. Virtual memory has none.
    pub(super) handle: [u8; 64],
}

impl IpcDescriptor {
    /// A descriptor that is valid only in the owner's process, unless `buffer` is empty.
    pub(super) fn new_local(buffer: Span) -> Self {
        Self { owner_address: buffer.address(), len: buffer.len(), ..bytemuck::Zeroable::zeroed() }
    }
}

/// Keeps a peer's allocation mapped in this process until it is dropped.
pub trait PeerMapping: Send + Sync {
    /// The allocation's address in this process.
    fn get_base_address(&self) -> usize;
}

/// Exports this rank's buffers and imports those of its peers.
pub trait PeerMemory: Sync + 'static {
    /// Returns the descriptor of `buffer`, or `None` if peers cannot map that kind of memory.
    fn export_buffer(&self, buffer: Span) -> Result<Option<IpcDescriptor>>;

    /// Maps a buffer that `rank` has exported, and adds what keeps it mapped to `mappings`.
    ///
    /// # Safety
    /// For `'a`, and until the work queued on the result has completed, `rank` keeps the buffer
    /// allocated and the caller keeps the entries of `mappings`.
    unsafe fn import_buffer<'a>(
        &self,
        rank: usize,
        descriptor: &IpcDescriptor,
        mappings: &mut Vec<Arc<dyn PeerMapping>>,
    ) -> Result<Span<'a>>;
}
