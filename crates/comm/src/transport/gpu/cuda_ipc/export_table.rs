//! The shared memory through which a rank offers ranges of virtual memory to its peers.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use hetu_core::os::descriptor_inbox::Endpoint;

const CAPACITY: usize = 4096;
/// An export's id is a multiple of this. Its entry adds the number of peers that have mapped it.
const ID_STEP: u64 = 256;
/// Distinguishes an export's id from the driver's allocation ids.
const ID_MARKER: u64 = 1 << 63;

/// Precedes the file descriptor of one block of an export.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct BlockHeader {
    /// A local rank.
    pub owner: usize,
    pub export_id: u64,
    pub export_len: usize,
    /// The block's offset in the export.
    pub offset: usize,
    pub len: usize,
}

/// One rank's table. Zeroed memory is an empty one.
#[repr(C)]
pub struct ExportTable {
    /// The socket id and the token of the rank's inbox.
    inbox: [AtomicU64; 2],
    /// The number of blocks that peers have sent to that inbox, and the rank has not received.
    pub unreceived_count: AtomicU64,
    /// The number of exports that the rank has revoked.
    pub revoked_count: AtomicU64,
    inserted_count: AtomicU64,
    /// An entry is 0 if it is free.
    entries: [AtomicU64; CAPACITY],
}

impl ExportTable {
    pub fn set_inbox(&self, Endpoint { socket_id, token }: Endpoint) {
        self.inbox[1].store(token, SeqCst);
        self.inbox[0].store(socket_id, SeqCst);
    }

    /// Until the rank has set it, no socket has this endpoint.
    pub fn get_inbox(&self) -> Endpoint {
        Endpoint { socket_id: self.inbox[0].load(SeqCst), token: self.inbox[1].load(SeqCst) }
    }

    /// Returns an id that is never used again, or `None` if the table is full. For the owner.
    pub fn insert_export(&self) -> Option<u64> {
        let generate_id = |_| ID_MARKER + self.inserted_count.fetch_add(1, SeqCst) * ID_STEP;
        let id = (0..CAPACITY).map(generate_id).find(|&id| self.get_entry(id).load(SeqCst) == 0)?;
        self.get_entry(id).store(id, SeqCst);
        Some(id)
    }

    /// For the owner.
    pub fn revoke_export(&self, id: u64) {
        self.get_entry(id).store(0, SeqCst);
        self.revoked_count.fetch_add(1, SeqCst);
    }

    /// Records that one more peer has mapped all of the export, unless it has been revoked.
    pub fn add_importer(&self, id: u64) {
        let increment = |entry| decode_importer_count(entry, id).map(|_| entry + 1);
        let _ = self.get_entry(id).fetch_update(SeqCst, SeqCst, increment);
    }

    /// `None` if the export has been revoked.
    pub fn get_importer_count(&self, id: u64) -> Option<usize> {
        decode_importer_count(self.get_entry(id).load(SeqCst), id)
    }

    fn get_entry(&self, id: u64) -> &AtomicU64 {
        &self.entries[(id / ID_STEP) as usize % CAPACITY]
    }
}

pub fn is_export_id(allocation_id: u64) -> bool {
    allocation_id >= ID_MARKER
}

fn decode_importer_count(entry: u64, id: u64) -> Option<usize> {
    (entry / ID_STEP == id / ID_STEP).then_some((entry % ID_STEP) as usize)
}

#[test]
fn late_importer_of_a_revoked_export_does_not_count_for_its_successor() {
    // SAFETY: all fields are atomic integers.
    let table: ExportTable = unsafe { std::mem::zeroed() };
    let ids: Vec<_> = std::iter::from_fn(|| table.insert_export()).collect();
    assert_eq!(ids.len(), CAPACITY);
    table.revoke_export(ids[7]);
    let successor = table.insert_export().unwrap();
    table.add_importer(ids[7]);
    table.add_importer(ids[8]);
    let counts = [ids[7], successor, ids[8]].map(|id| table.get_importer_count(id));
    assert_eq!(counts, [None, Some(0), Some(1)]);
}
