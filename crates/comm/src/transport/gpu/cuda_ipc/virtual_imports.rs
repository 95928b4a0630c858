//! Maps the ranges of virtual memory that peers offer, until they revoke them or exit.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hetu_core::Result;
use hetu_core::device::cuda::CudaDevice;
use hetu_core::memory::virtual_memory::{BlockHandle, Reservation};
use hetu_core::os::descriptor_inbox::DescriptorInbox;
use hetu_core::os::fork;

use super::command_ring::CommandRing;
use super::export_table::BlockHeader;
use super::import_cache::ImportCache;
use crate::transport::gpu::peer_memory::PeerMapping;

impl PeerMapping for Reservation {
    fn get_base_address(&self) -> usize {
        self.address()
    }
}

pub struct VirtualImports {
    device: CudaDevice,
    ring: Arc<CommandRing>,
    local_rank: usize,
    inbox: DescriptorInbox,
    /// Indexed by local rank.
    owners: Vec<OwnerImports>,
}

#[derive(Default)]
struct OwnerImports {
    /// By export id. No operation uses one before all its blocks are mapped.
    reservations: HashMap<u64, Arc<Reservation>>,
    /// The owner's count at the last [`VirtualImports::retire_revoked_imports`].
    revoked_count: u64,
}

impl VirtualImports {
    pub fn new(device: CudaDevice, ring: Arc<CommandRing>, local_rank: usize) -> Result<Self> {
        let inbox = DescriptorInbox::new()?;
        ring.get_export_table(local_rank).set_inbox(inbox.endpoint);
        let owners = (0..ring.rank_count()).map(|_| OwnerImports::default()).collect();
        Ok(Self { device, ring, local_rank, inbox, owners })
    }

    pub fn get_mapping(&self, owner: usize, export_id: u64) -> Option<Arc<dyn PeerMapping>> {
        Some(self.owners[owner].reservations.get(&export_id)?.clone())
    }

    /// Maps the blocks that have arrived. After a failure, their owner keeps staging.
    /// Returns whether there were any.
    pub fn receive_blocks(&mut self) -> bool {
        let mut has_received = false;
        while self.ring.get_export_table(self.local_rank).unreceived_count.load(SeqCst) > 0 {
            // A forked child's copy of the descriptor would keep the block allocated.
            let fork_guard = fork::block_fork();
            let Some((header, descriptor)) = self.inbox.try_receive() else { break };
            has_received = true;
            let handle = self.import_descriptor(&header, descriptor);
            drop(fork_guard);
            self.ring.get_export_table(self.local_rank).unreceived_count.fetch_sub(1, SeqCst);
            if let Some(Err(cause)) = handle.map(|handle| self.map_block(&header, &handle?)) {
                log::info!("a peer's virtual memory cannot be mapped: {cause}");
            }
        }
        has_received
    }

    /// Returns `None` if the block's export has been revoked.
    fn import_descriptor(
        &self,
        header: &BlockHeader,
        descriptor: Option<OwnedFd>,
    ) -> Option<Result<BlockHandle>> {
        self.ring.get_export_table(header.owner).get_importer_count(header.export_id)?;
        let descriptor = descriptor.ok_or_else(|| error!(System, "too many open files"));
        Some(descriptor.and_then(|it| BlockHandle::import_descriptor(self.device, it)))
    }

    fn map_block(&mut self, header: &BlockHeader, handle: &BlockHandle) -> Result<()> {
        let &BlockHeader { owner, export_id, export_len, offset, len } = header;
        let reservation = match self.owners[owner].reservations.entry(export_id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Reservation::new(self.device, export_len)?.into()),
        };
        let reservation = Arc::get_mut(reservation).expect("an incomplete import is not in use");
        reservation.map_block(handle, offset, len)?;
        if reservation.accessible_len() == export_len {
            log::debug!("mapped {export_len} bytes of a peer's virtual memory");
            self.ring.get_export_table(owner).add_importer(export_id);
        }
        Ok(())
    }

    /// Moves the revoked mappings to `cache`, which decides when to close them.
    pub fn retire_revoked_imports(&mut self, cache: &mut ImportCache<dyn PeerMapping>) {
        for (owner, imports) in self.owners.iter_mut().enumerate() {
            let table = self.ring.get_export_table(owner);
            let count = table.revoked_count.load(SeqCst);
            if std::mem::replace(&mut imports.revoked_count, count) != count {
                imports.retire_if(owner, cache, |id| table.get_importer_count(id).is_none());
            }
        }
    }

    /// As [`Self::retire_revoked_imports`], for all mappings of the owners that `predicate` selects.
    pub fn retire_owners_if(
        &mut self,
        cache: &mut ImportCache<dyn PeerMapping>,
        predicate: impl Fn(usize) -> bool,
    ) {
        for (owner, imports) in self.owners.iter_mut().enumerate() {
            if !imports.reservations.is_empty() && predicate(owner) {
                imports.retire_if(owner, cache, |_| true);
            }
        }
    }
}

impl OwnerImports {
    fn retire_if(
        &mut self,
        owner: usize,
        cache: &mut ImportCache<dyn PeerMapping>,
        predicate: impl Fn(u64) -> bool,
    ) {
        for (id, reservation) in self.reservations.extract_if(|&id, _| predicate(id)) {
            let byte_count = reservation.accessible_len();
            cache.insert_freed((owner, id), reservation, byte_count);
        }
    }
}
