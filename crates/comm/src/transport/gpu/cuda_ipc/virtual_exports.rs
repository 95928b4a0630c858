//! Decides which ranges of this rank's virtual memory its peers map.
//!
//! Mapping a block takes longer than copying it, so a range is offered at its second use: the
//! owner sends the descriptors of its blocks to every peer's inbox. Calls on it are staged until
//! all peers have mapped it. So no rank waits for another, and a failure only prolongs the staging.
//! Peers keep a mapping until the owner revokes it.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use hetu_core::Result;
use hetu_core::device::cuda::CudaDevice;
use hetu_core::memory::Span;
use hetu_core::memory::virtual_memory::Block;
use hetu_core::os::descriptor_inbox::send_to_inbox;
use hetu_core::os::fork;

use super::command_ring::CommandRing;
use super::export_table::{BlockHeader, ExportTable};
use super::import_cache::{EXPORT_CHECK_BYTES, IDLE_TIMEOUT};
use crate::transport::gpu::peer_memory::IpcDescriptor;

/// The limit on the blocks in all inboxes together. Linux limits a user's descriptors in transit to
/// `ulimit -n`, often 1024, and other programs need some.
const MAX_UNRECEIVED_BLOCKS: usize = 256;

struct Export {
    blocks: Vec<Block>,
    last_used: Instant,
    state: ExportState,
}

#[derive(Clone, Copy)]
enum ExportState {
    UsedOnce,
    Offered {
        id: u64,
        sent_block_count: usize,
    },
    /// It is not offered again until [`IDLE_TIMEOUT`] has passed.
    Failed,
}

pub struct VirtualExports {
    peers: Peers,
    /// By the address and the length of their blocks.
    exports: HashMap<(usize, usize), Export>,
    /// The bytes offered since the last [`Self::revoke_freed_exports`].
    unchecked_bytes: usize,
}

struct Peers {
    device: CudaDevice,
    ring: Arc<CommandRing>,
    owner: usize,
    /// The local ranks in other processes.
    importers: Vec<usize>,
}

impl VirtualExports {
    /// `owner` is this rank, and `importers` are the local ranks in other processes.
    pub fn new(
        device: CudaDevice,
        ring: Arc<CommandRing>,
        owner: usize,
        importers: Vec<usize>,
    ) -> Self {
        Self {
            peers: Peers { device, ring, owner, importers },
            exports: HashMap::new(),
            unchecked_bytes: 0,
        }
    }

    /// Returns `None` unless every peer has mapped the memory that is now behind the non-empty
    /// `buffer`. The descriptor is valid until [`Self::revoke_idle_exports`] without queued work.
    pub fn export_buffer(&mut self, buffer: Span) -> Result<Option<IpcDescriptor>> {
        let (peers, addresses) = (&self.peers, buffer.address()..buffer.address() + buffer.len());
        let Some(blocks) = Block::find_all(peers.device, addresses)? else { return Ok(None) };
        let key @ (address, len) = (blocks[0].address, blocks.iter().map(|block| block.len).sum());
        let Some(export) = self.exports.get_mut(&key).filter(|export| export.blocks == blocks)
        else {
            let export = Export { blocks, last_used: Instant::now(), state: ExportState::UsedOnce };
            self.exports.insert(key, export).inspect(|remapped| peers.revoke_export(remapped));
            return Ok(None);
        };
        let is_new_offer = matches!(export.state, ExportState::UsedOnce);
        if is_new_offer {
            let id = peers.get_own_table().insert_export();
            export.state = id
                .map_or(ExportState::Failed, |id| ExportState::Offered { id, sent_block_count: 0 });
        }
        let ExportState::Offered { id, .. } = export.state else { return Ok(None) };
        export.last_used = Instant::now();
        if let Err(cause) = peers.send_blocks(export, len) {
            log::info!("{len} bytes of virtual memory are staged: {cause}");
            peers.revoke_export(export);
            export.state = ExportState::Failed;
        }
        let importer_count = peers.get_own_table().get_importer_count(id);
        let is_mapped = importer_count == Some(peers.importers.len());
        if is_new_offer {
            self.unchecked_bytes += len;
            if self.unchecked_bytes >= EXPORT_CHECK_BYTES {
                self.revoke_freed_exports();
            }
        }
        Ok(is_mapped.then(|| IpcDescriptor {
            offset: buffer.address() - address,
            allocation_id: id,
            allocation_len: len,
            ..IpcDescriptor::new_local(buffer)
        }))
    }

    /// Revokes the exports of which a block has been unmapped.
    pub fn revoke_freed_exports(&mut self) {
        let device = self.peers.device;
        self.unchecked_bytes = 0;
        self.revoke_if(|export| {
            export.is_offered() && !export.blocks.iter().all(|block| block.is_mapped(device))
        });
    }

    /// With `has_queued_work`, a peer may still need any offered export.
    pub fn revoke_idle_exports(&mut self, has_queued_work: bool) {
        let now = Instant::now();
        self.revoke_if(|export| {
            now - export.last_used >= IDLE_TIMEOUT && !(has_queued_work && export.is_offered())
        });
    }

    fn revoke_if(&mut self, predicate: impl Fn(&Export) -> bool) {
        let revoked = self.exports.extract_if(|_, export| predicate(export));
        revoked.for_each(|(_, export)| self.peers.revoke_export(&export));
    }
}

impl Drop for VirtualExports {
    fn drop(&mut self) {
        self.revoke_if(|_| true);
    }
}

impl Export {
    fn is_offered(&self) -> bool {
        matches!(self.state, ExportState::Offered { .. })
    }
}

impl Peers {
    fn get_own_table(&self) -> &ExportTable {
        self.ring.get_export_table(self.owner)
    }

    fn revoke_export(&self, export: &Export) {
        if let ExportState::Offered { id, .. } = export.state {
            self.get_own_table().revoke_export(id);
        }
    }

    /// Sends as many of the remaining blocks as all inboxes have capacity for.
    fn send_blocks(&self, export: &mut Export, export_len: usize) -> Result<()> {
        let ExportState::Offered { id, sent_block_count } = &mut export.state else {
            return Ok(());
        };
        let capacity = (MAX_UNRECEIVED_BLOCKS / self.ring.rank_count()) as u64;
        let tables = self.importers.iter().map(|&rank| self.ring.get_export_table(rank));
        for block in &export.blocks[*sent_block_count..] {
            if tables.clone().any(|table| table.unreceived_count.load(SeqCst) >= capacity) {
                break;
            }
            let (offset, len) = (block.address - export.blocks[0].address, block.len);
            let header = BlockHeader { owner: self.owner, export_id: *id, export_len, offset, len };
            // A forked child's copy of the descriptor would keep the block allocated.
            let _fork_guard = fork::block_fork();
            let descriptor = block.export_descriptor(self.device)?;
            for table in tables.clone() {
                table.unreceived_count.fetch_add(1, SeqCst);
                send_to_inbox(table.get_inbox(), &header, descriptor.as_fd())
                    .inspect_err(|_| _ = table.unreceived_count.fetch_sub(1, SeqCst))?;
            }
            *sent_block_count += 1;
        }
        Ok(())
    }
}
