//! The flags of captured calls, in pinned memory of this process.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use hetu_core::Result;
use hetu_core::device::Gpu;
use hetu_core::device::cuda::PinnedRange;
use hetu_core::device::flags::{FlagOp, ReleasableFlag};
use hetu_core::os::memory::Mapping;

const PAGE_BYTES: usize = 64 << 10;
const CALLS_PER_PAGE: usize = PAGE_BYTES / size_of::<CallFlags>();

#[repr(C)]
pub struct CallFlags {
    /// Set while replays may pass.
    pub gate: ReleasableFlag,
    pub is_running: AtomicU32,
    /// Set by each replay and cleared by the monitor, which so tells a stall from a later replay.
    pub has_started: AtomicU32,
    /// One more than the rank whose token was wrong, or 0.
    pub mismatched_rank: AtomicU32,
}

/// The device address of a [`CallFlags`].
#[derive(Clone, Copy)]
pub struct DeviceFlags(usize);

impl DeviceFlags {
    pub fn get_gate_address(self) -> usize {
        self.0 + std::mem::offset_of!(CallFlags, gate)
    }

    pub fn get_mismatch_address(self) -> usize {
        self.0 + std::mem::offset_of!(CallFlags, mismatched_rank)
    }

    pub fn create_entry_ops(self) -> [FlagOp; 3] {
        let address = self.0 + std::mem::offset_of!(CallFlags, has_started);
        [FlagOp::Store { address, value: 1 }, self.create_running_store(1), self.create_gate_wait()]
    }

    pub fn create_exit_ops(self) -> [FlagOp; 2] {
        [self.create_gate_wait(), self.create_running_store(0)]
    }

    fn create_gate_wait(self) -> FlagOp {
        FlagOp::WaitUntilSet { address: self.get_gate_address() }
    }

    fn create_running_store(self, value: u32) -> FlagOp {
        FlagOp::Store { address: self.0 + std::mem::offset_of!(CallFlags, is_running), value }
    }
}

pub struct FlagPage {
    // Declared first, so that the memory is unpinned before it is unmapped.
    _pinned_range: Option<PinnedRange>,
    mapping: Mapping,
    device_address: usize,
}

impl FlagPage {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let mapping = Mapping::map_private(PAGE_BYTES)?.exclude_from_fork();
        // SAFETY: the range stays mapped while it is pinned, since `mapping` is dropped later.
        let pin_range = |device| unsafe { PinnedRange::new(device, mapping.address(), PAGE_BYTES) };
        let pinned_range = gpu.cuda_device().map(pin_range).transpose()?;
        let device_address =
            pinned_range.as_ref().map_or(Ok(mapping.address()), PinnedRange::get_device_address)?;
        Ok(Self { _pinned_range: pinned_range, mapping, device_address })
    }
}

#[derive(Default)]
pub struct FlagPool {
    pages: Vec<FlagPage>,
    free_indices: Vec<usize>,
}

impl FlagPool {
    pub fn add_page(&mut self, page: FlagPage) {
        let first_index = self.pages.len() * CALLS_PER_PAGE;
        self.free_indices.extend(first_index..first_index + CALLS_PER_PAGE);
        self.pages.push(page);
    }

    /// Returns the index of new flags with an open gate, or `None` if a page must be added.
    pub fn allocate_flags(&mut self) -> Option<usize> {
        let index = self.free_indices.pop()?;
        let CallFlags { gate, is_running, has_started, mismatched_rank } = self.get_flags(index);
        gate.initialize(true);
        [is_running, has_started, mismatched_rank].iter().for_each(|flag| flag.store(0, SeqCst));
        Some(index)
    }

    pub fn free_flags(&mut self, index: usize) {
        self.free_indices.push(index);
    }

    pub fn get_flags(&self, index: usize) -> &CallFlags {
        let (page, offset) = self.locate_flags(index);
        // SAFETY: the offset is aligned and inside the page, and all fields are atomic integers.
        unsafe { &*((page.mapping.address() + offset) as *const CallFlags) }
    }

    pub fn get_device_flags(&self, index: usize) -> DeviceFlags {
        let (page, offset) = self.locate_flags(index);
        DeviceFlags(page.device_address + offset)
    }

    fn locate_flags(&self, index: usize) -> (&FlagPage, usize) {
        (&self.pages[index / CALLS_PER_PAGE], index % CALLS_PER_PAGE * size_of::<CallFlags>())
    }
}
