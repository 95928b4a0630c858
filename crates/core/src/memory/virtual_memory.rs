//! Shares the memory of CUDA's virtual memory API, such as PyTorch's expandable segments.
//!
//! Such a buffer lies in consecutive *blocks*: physical allocations, each with a handle of its own.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use crate::Result;
use crate::device::cuda::{CudaDevice, RelaxedCaptureMode, sys};

const HANDLE_TYPE: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A block that this process has mapped, and that can be exported as a file descriptor.
#[derive(Clone, Copy, PartialEq)]
pub struct Block {
    pub address: usize,
    pub len: usize,
    /// These change when other memory is mapped at `address`.
    ids: [u64; 2],
}

impl Block {
    /// The block that contains `address`, if there is one.
    pub fn find(device: CudaDevice, address: usize) -> Result<Option<Self>> {
        use sys::CUpointer_attribute::*;
        let attributes = [
            CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
            CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID,
        ];
        let [handle_types, pool, base_address, len, ids @ ..] =
            query_pointer_attributes(device, address, attributes)?;
        let block = Self { address: base_address as usize, len: len as usize, ids };
        // A pool's allocation must not be freed while a peer maps it, which no caller guarantees.
        let is_exportable = handle_types & u64::from(HANDLE_TYPE.0) != 0 && pool == 0;
        Ok((is_exportable && (block.address..block.end()).contains(&address)).then_some(block))
    }

    /// The blocks that cover `addresses`, or `None` if a part of it is other memory.
    pub fn find_all(device: CudaDevice, addresses: Range<usize>) -> Result<Option<Vec<Self>>> {
        let (mut blocks, mut address) = (Vec::new(), addresses.start);
        while address < addresses.end {
            let Some(block) = Self::find(device, address)? else { return Ok(None) };
            address = block.end();
            blocks.push(block);
        }
        Ok(Some(blocks))
    }

    pub fn end(&self) -> usize {
        self.address + self.len
    }

    pub fn is_mapped(&self, device: CudaDevice) -> bool {
        Self::find(device, self.address).is_ok_and(|block| block == Some(*self))
    }

    /// The block stays allocated while any process has the descriptor.
    pub fn export_descriptor(&self, device: CudaDevice) -> Result<OwnedFd> {
        let (_context, _capture_mode) = (device.enter_context()?, RelaxedCaptureMode::enter());
        let (mut handle, mut descriptor) = (0, -1);
        // SAFETY: `handle` is writable; the driver validates the address.
        unsafe { driver!(cuMemRetainAllocationHandle(&mut handle, self.address as _)) }?;
        let (handle, output) = (BlockHandle { device, handle }, (&raw mut descriptor).cast());
        // SAFETY: `output` points to an `int`, which receives a new descriptor on success.
        unsafe {
            driver!(cuMemExportToShareableHandle(output, handle.handle, HANDLE_TYPE, 0))?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }
}

/// Returns 0 for an attribute that `address` does not have. No value may be wider than 64 bits.
pub fn query_pointer_attributes<const N: usize>(
    device: CudaDevice,
    address: usize,
    mut attributes: [sys::CUpointer_attribute; N],
) -> Result<[u64; N]> {
    assert!(!attributes.contains(&sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_P2P_TOKENS));
    let (_context, mut values) = (device.enter_context()?, [0u64; N]);
    let mut value_pointers = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
    let (attributes, outputs) = (attributes.as_mut_ptr(), value_pointers.as_mut_ptr());
    // SAFETY: both arrays have `N` elements, and each attribute's value fits a `u64`.
    unsafe { driver!(cuPointerGetAttributes(N as u32, attributes, outputs, address as u64)) }?;
    Ok(values)
}

/// A reference to a block's physical memory.
pub struct BlockHandle {
    device: CudaDevice,
    handle: sys::CUmemGenericAllocationHandle,
}

impl BlockHandle {
    /// `descriptor` is from [`Block::export_descriptor`] in any process.
    pub fn import_descriptor(device: CudaDevice, descriptor: OwnedFd) -> Result<Self> {
        let (_context, _capture_mode) = (device.enter_context()?, RelaxedCaptureMode::enter());
        let (mut handle, descriptor) = (0, descriptor.as_raw_fd() as usize);
        // SAFETY: `handle` is writable; the driver validates the descriptor, which is open.
        unsafe {
            driver!(cuMemImportFromShareableHandle(&mut handle, descriptor as _, HANDLE_TYPE))
        }?;
        Ok(Self { device, handle })
    }
}

impl Drop for BlockHandle {
    fn drop(&mut self) {
        if let Ok(_context) = self.device.enter_context() {
            let _capture_mode = RelaxedCaptureMode::enter();
            // SAFETY: this value owns one reference to the handle.
            unsafe { driver_status!(cuMemRelease(self.handle)) };
        }
    }
}

/// Reserved addresses, at which blocks are mapped until drop. Dropping can wait for queued work.
pub struct Reservation {
    device: CudaDevice,
    address: usize,
    len: usize,
    /// The address and the length of each mapped block.
    mappings: Vec<(u64, usize)>,
    accessible_len: usize,
}

impl Reservation {
    pub fn new(device: CudaDevice, len: usize) -> Result<Self> {
        let (_context, _capture_mode) = (device.enter_context()?, RelaxedCaptureMode::enter());
        let mut address = 0;
        // SAFETY: `address` is writable.
        unsafe { driver!(cuMemAddressReserve(&mut address, len, 0, 0, 0)) }?;
        Ok(Self { device, address: address as usize, len, mappings: Vec::new(), accessible_len: 0 })
    }

    pub fn address(&self) -> usize {
        self.address
    }

    /// The bytes of the blocks that kernels can access.
    pub fn accessible_len(&self) -> usize {
        self.accessible_len
    }

    /// Maps the first `len` bytes of `block` at `offset`, for reading and writing.
    pub fn map_block(&mut self, block: &BlockHandle, offset: usize, len: usize) -> Result<()> {
        assert!(offset + len <= self.len);
        let (_context, _capture_mode) = (self.device.enter_context()?, RelaxedCaptureMode::enter());
        let address = (self.address + offset) as u64;
        // SAFETY: the range is part of this reservation; the driver rejects it if it is mapped.
        unsafe { driver!(cuMemMap(address, len, 0, block.handle, 0)) }?;
        self.mappings.push((address, len));
        let access = sys::CUmemAccessDesc {
            location: sys::CUmemLocation {
                type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: self.device.ordinal(),
            },
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the range is mapped, and `access` is one valid element.
        unsafe { driver!(cuMemSetAccess(address, len, &access, 1)) }?;
        self.accessible_len += len;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Ok(_context) = self.device.enter_context() else { return };
        let _capture_mode = RelaxedCaptureMode::enter();
        for &(address, len) in &self.mappings {
            // SAFETY: the range is mapped, and whoever created a span of it has kept this value
            // until the span's work had completed.
            unsafe { driver_status!(cuMemUnmap(address, len)) };
        }
        // SAFETY: nothing is mapped in the reservation any longer.
        unsafe { driver_status!(cuMemAddressFree(self.address as u64, self.len)) };
        log::debug!("unmapped {} bytes of virtual memory", self.accessible_len);
    }
}
