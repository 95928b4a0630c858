//! Exports and imports device memory with CUDA IPC, and caches the handles and the mappings.
//! On emulated GPUs, the host arenas are mapped instead.

use std::collections::HashMap;
use std::sync::Arc;

use hetu_control::{ArenaWindow, PeerProcess};
use hetu_core::device::cuda::{self, CudaDevice, sys};
use hetu_core::device::{Gpu, MemoryLocation};
use hetu_core::memory::virtual_memory::query_pointer_attributes;
use hetu_core::memory::{Span, host_arena};
use hetu_core::{Result, os};

use super::command_ring::CommandRing;
use super::export_table::is_export_id;
use super::import_cache::{EXPORT_CHECK_BYTES, ImportCache};
use super::virtual_exports::VirtualExports;
use super::virtual_imports::VirtualImports;
use crate::transport::gpu::peer_memory::{IpcDescriptor, PeerMapping};

/// The upper limit of [`ImportCache::byte_limit`], which also shrinks with the free device memory.
const MAX_IMPORT_BYTES: usize = 1 << 30;

/// An allocation of another process, mapped in this one.
struct IpcMapping {
    device: CudaDevice,
    base_address: usize,
}

impl PeerMapping for IpcMapping {
    fn get_base_address(&self) -> usize {
        self.base_address
    }
}

impl Drop for IpcMapping {
    fn drop(&mut self) {
        if os::is_library_thread() {
            cuda::set_relaxed_capture_mode();
        }
        if let Ok(_context) = self.device.enter_context() {
            // SAFETY: the mapping is open and no queued work uses it: each user holds a reference
            // until its work has completed.
            unsafe { driver_status!(cuIpcCloseMemHandle(self.base_address as u64)) };
        }
    }
}

/// A device allocation of this process.
struct AllocationInfo {
    /// 0 if the address that was queried is not allocated.
    id: u64,
    base_address: usize,
    len: usize,
    is_ipc_capable: bool,
}

impl AllocationInfo {
    fn query(device: CudaDevice, address: usize) -> Result<Self> {
        use sys::CUpointer_attribute::*;
        let attributes = [
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        ];
        let [id, base_address, len, ipc_capability] =
            query_pointer_attributes(device, address, attributes)?;
        let (base_address, len) = (base_address as usize, len as usize);
        Ok(Self { id, base_address, len, is_ipc_capable: ipc_capability != 0 })
    }
}

struct ExportedAllocation {
    base_address: usize,
    /// `None` if the driver failed to create one.
    handle: Option<[u8; 64]>,
}

/// The process of a local rank.
struct BufferOwner {
    process: Arc<PeerProcess>,
    /// Used only for emulated GPUs.
    arena: ArenaWindow,
}

pub struct IpcCache {
    gpu: Gpu,
    ring: Arc<CommandRing>,
    local_rank: usize,
    /// Indexed by local rank.
    owners: Vec<BufferOwner>,
    /// By allocation id.
    exports: HashMap<u64, ExportedAllocation>,
    /// The bytes of the allocations first exported since the last [`Self::log_freed_exports`].
    unchecked_bytes: usize,
    pub imports: ImportCache<dyn PeerMapping>,
    /// `None` on an emulated GPU, and once the transport is closed.
    virtual_memory: Option<(VirtualExports, VirtualImports)>,
}

impl IpcCache {
    /// `processes` yields the process of each local rank.
    pub fn new(
        gpu: Gpu,
        ring: &Arc<CommandRing>,
        local_rank: usize,
        processes: impl Iterator<Item = Arc<PeerProcess>>,
    ) -> Self {
        let create_owner = |process: Arc<PeerProcess>| BufferOwner {
            arena: ArenaWindow::new(process.clone()),
            process,
        };
        let owners: Vec<_> = processes.map(create_owner).collect();
        let create_virtual_memory = |device| -> Result<_> {
            let importers =
                (0..owners.len()).filter(|&rank| !owners[rank].process.is_current_process());
            let exports =
                VirtualExports::new(device, ring.clone(), local_rank, importers.collect());
            Ok((exports, VirtualImports::new(device, ring.clone(), local_rank)?))
        };
        Self {
            gpu,
            ring: ring.clone(),
            local_rank,
            exports: HashMap::new(),
            unchecked_bytes: 0,
            imports: ImportCache::new(owners.len(), MAX_IMPORT_BYTES),
            virtual_memory: gpu.cuda_device().and_then(|device| {
                let result = create_virtual_memory(device);
                result.inspect_err(|cause| log::info!("virtual memory is staged: {cause}")).ok()
            }),
            owners,
        }
    }

    /// Returns `None` for memory that CUDA IPC cannot share, such as that of `cudaMallocAsync`.
    /// It periodically calls [`Self::log_freed_exports`].
    pub fn export_buffer(&mut self, buffer: Span) -> Result<Option<IpcDescriptor>> {
        let (address, len) = (buffer.address(), buffer.len());
        let local_descriptor = IpcDescriptor::new_local(buffer);
        if buffer.is_empty() {
            return Ok(Some(local_descriptor));
        }
        let Some(device) = self.gpu.cuda_device() else {
            let offset = host_arena::get_arena_offset(buffer);
            return Ok(offset.map(|offset| IpcDescriptor { offset, ..local_descriptor }));
        };
        let _context = device.enter_context()?;
        let allocation = AllocationInfo::query(device, address)?;
        let base_address = allocation.base_address;
        if !allocation.is_ipc_capable || address + len > base_address + allocation.len {
            return Ok(None);
        }
        let export = self.exports.entry(allocation.id).or_insert_with(|| {
            self.unchecked_bytes += allocation.len;
            let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
            // SAFETY: `handle` is writable, and `base_address` starts a live allocation.
            let result = unsafe { driver!(cuIpcGetMemHandle(&mut handle, base_address as u64)) };
            let handle = result.ok().map(|()| bytemuck::cast(handle.reserved));
            ExportedAllocation { base_address, handle }
        });
        let descriptor = export.handle.map(|handle| IpcDescriptor {
            offset: address - base_address,
            allocation_id: allocation.id,
            allocation_len: allocation.len,
            handle,
            ..local_descriptor
        });
        if self.unchecked_bytes >= EXPORT_CHECK_BYTES {
            self.log_freed_exports();
        }
        Ok(descriptor)
    }

    /// As [`VirtualExports::export_buffer`], for a buffer that [`Self::export_buffer`] has rejected.
    pub fn export_blocks(&mut self, buffer: Span) -> Result<Option<IpcDescriptor>> {
        self.virtual_memory.as_mut().map_or(Ok(None), |(exports, _)| exports.export_buffer(buffer))
    }

    /// Removes the exported allocations that have been freed, and publishes that to the peers.
    pub fn log_freed_exports(&mut self) {
        let Some(device) = self.gpu.cuda_device() else { return };
        self.unchecked_bytes = 0;
        let is_freed = |id: &u64, export: &mut ExportedAllocation| {
            !AllocationInfo::query(device, export.base_address)
                .is_ok_and(|allocation| allocation.id == *id)
        };
        let freed_log = self.ring.get_freed_log(self.local_rank);
        self.exports.extract_if(is_freed).for_each(|(id, _)| freed_log.append(id));
        if let Some((exports, _)) = &mut self.virtual_memory {
            exports.revoke_freed_exports();
        }
    }

    /// Marks the mappings of what peers have freed, and maps the virtual memory that they offer.
    pub fn poll_peers(&mut self) {
        for owner in 0..self.owners.len() {
            self.imports.read_freed_log(owner, self.ring.get_freed_log(owner));
        }
        let Some((_, imports)) = &mut self.virtual_memory else { return };
        let has_received = imports.receive_blocks();
        imports.retire_revoked_imports(&mut self.imports);
        if has_received {
            // After an error, the previous limit applies.
            let _ = self.update_byte_limit();
        }
    }

    /// Stops sharing virtual memory that is idle, or whose owner has exited.
    pub fn expire_virtual_memory(&mut self, has_queued_work: bool) {
        if let Some((exports, imports)) = &mut self.virtual_memory {
            exports.revoke_idle_exports(has_queued_work);
            let has_exited = |owner: usize| !self.owners[owner].process.is_alive();
            imports.retire_owners_if(&mut self.imports, has_exited);
        }
    }

    /// Revokes this rank's virtual memory, and marks the mappings of its peers' as freed.
    pub fn close_virtual_memory(&mut self) {
        if let Some((_, mut imports)) = self.virtual_memory.take() {
            imports.retire_owners_if(&mut self.imports, |_| true);
        }
    }

    /// Maps a buffer of the local rank `owner`, and adds what keeps it mapped to `mappings`.
    ///
    /// # Safety
    /// For `'a`, `owner` keeps the buffer allocated and the caller keeps the entries of `mappings`.
    pub unsafe fn import_buffer<'a>(
        &mut self,
        owner: usize,
        descriptor: &IpcDescriptor,
        mappings: &mut Vec<Arc<dyn PeerMapping>>,
    ) -> Result<Span<'a>> {
        let (len, BufferOwner { process, arena }) = (descriptor.len, &mut self.owners[owner]);
        let address = match self.gpu.cuda_device() {
            _ if process.is_current_process() || len == 0 => descriptor.owner_address,
            // SAFETY: `owner` keeps this range allocated for `'a`, and `arena` is never trimmed.
            None => unsafe { arena.map_span(descriptor.offset, len) }?.address(),
            Some(device) => {
                let id = descriptor.allocation_id;
                let mapping = if is_export_id(id) {
                    self.get_virtual_mapping(owner, id)?
                } else {
                    let cached = self.imports.get((owner, id), mappings);
                    cached.map_or_else(|| self.open_mapping(device, owner, descriptor), Ok)?
                };
                let address = mapping.get_base_address() + descriptor.offset;
                mappings.push(mapping);
                address
            }
        };
        // SAFETY: the buffer is at `address` in this process, and stays allocated and mapped for `'a`.
        Ok(unsafe { Span::new(MemoryLocation::Gpu(self.gpu), address, len) })
    }

    fn get_virtual_mapping(&self, owner: usize, id: u64) -> Result<Arc<dyn PeerMapping>> {
        let mapping = self.virtual_memory.as_ref().and_then(|(_, it)| it.get_mapping(owner, id));
        mapping.ok_or_else(|| {
            error!(Peer, "a rank on {} has exited or freed a buffer of a queued call", self.gpu)
        })
    }

    fn open_mapping(
        &mut self,
        device: CudaDevice,
        owner: usize,
        descriptor: &IpcDescriptor,
    ) -> Result<Arc<dyn PeerMapping>> {
        let (_context, mut base_address) = (device.enter_context()?, 0);
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(descriptor.handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: `base_address` is writable; the driver validates `handle`.
        unsafe { driver!(cuIpcOpenMemHandle_v2(&mut base_address, handle, flags)) }?;
        let mapping = Arc::new(IpcMapping { device, base_address: base_address as usize });
        self.update_byte_limit()?;
        let key = (owner, descriptor.allocation_id);
        self.imports.insert(key, mapping.clone(), descriptor.allocation_len);
        Ok(mapping)
    }

    fn update_byte_limit(&mut self) -> Result<()> {
        let Some(device) = self.gpu.cuda_device() else { return Ok(()) };
        let (_context, _capture_mode) = (device.enter_context()?, self.gpu.relax_capture_mode());
        let (mut free_bytes, mut total_bytes) = (0, 0);
        // SAFETY: both pointers are to writable locals.
        unsafe { driver!(cuMemGetInfo_v2(&mut free_bytes, &mut total_bytes)) }?;
        self.imports.byte_limit = MAX_IMPORT_BYTES.min(free_bytes / (2 * self.owners.len()));
        Ok(())
    }
}
