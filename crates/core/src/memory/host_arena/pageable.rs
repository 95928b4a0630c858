//! Arena memory that replaces a framework's own allocations.

use super::{HostHeap, lock_host_memory};
use crate::Result;
use crate::os::limits;

/// A block of the arena that is never pinned, so CUDA's copies treat it like any other host memory.
/// Allocating and freeing it never wait for a GPU.
pub struct PageableBuffer {
    address: usize,
    heap: HostHeap,
}

impl PageableBuffer {
    /// Allocates an array, which a fork copies. All its pages are committed, although the program
    /// may use few, so it must fit in half of the available memory.
    pub fn new(len: usize) -> Result<Self> {
        let (mut memory, heap) = (lock_host_memory(), HostHeap::Pageable);
        let address = match memory.get_allocator(heap).pool.allocate_block(len) {
            Some(address) => address,
            None => match limits::get_available_memory() {
                available if len <= available / 2 => memory.add_region(heap, len)?,
                available => {
                    return Err(error!(
                        OutOfMemory,
                        "size {len} exceeds half of the {available} bytes that are available"
                    ));
                }
            },
        };
        Ok(Self { address, heap })
    }

    /// Allocates a communication buffer, which a fork does not copy. Its last `padding_len` bytes
    /// must not be written during a collective on all the others.
    pub fn new_copy_on_write(len: usize, padding_len: usize) -> Result<Self> {
        ensure!(padding_len <= len, "padding {padding_len} exceeds the buffer's size {len}");
        if len > isize::MAX as usize {
            return Err(error!(OutOfMemory, "size {len} exceeds isize::MAX"));
        }
        let address = lock_host_memory().allocate_copy_on_write(len, len - padding_len)?;
        Ok(Self { address, heap: HostHeap::CopyOnWrite })
    }

    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for PageableBuffer {
    fn drop(&mut self) {
        let mut memory = lock_host_memory();
        if self.heap == HostHeap::CopyOnWrite {
            return memory.free_copy_on_write(self.address);
        }
        memory.get_allocator(self.heap).pool.free_block(self.address);
        memory.remove_idle_retired_regions();
        // Trimming the other heaps could unpin memory, which waits for the GPU.
        if memory.get_allocator(self.heap).pool.free_bytes() > memory.max_cached_bytes {
            let idle = memory.get_allocator(self.heap).pool.remove_idle_segments();
            idle.into_iter().for_each(|address| memory.remove_region(address));
        }
    }
}
