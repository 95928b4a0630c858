//! Shared memory files and memory mappings. Mappings go through libc, not rustix: MPI and UCX
//! intercept `munmap` there to invalidate their registration caches.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use rustix::fs::{FallocateFlags, FlockOperation, MemfdFlags, fallocate, fcntl_lock, memfd_create};
use rustix::io::retry_on_intr;
use rustix::process::{FlockType, fcntl_getlk};

use super::limits;
use crate::config::MEMFD_LABEL;
use crate::{Error, Result};

/// Mappings of at least this size are aligned to it, so that the kernel can use huge pages.
pub const HUGE_PAGE: usize = 2 << 20;

pub fn get_page_size() -> usize {
    rustix::param::page_size()
}

/// A memfd. It has no path and no `/dev/shm` quota, and is freed with its last reference.
pub struct SharedFile {
    file: File,
    /// A random number that identifies the file in all processes and pid namespaces.
    pub id: u64,
}

impl SharedFile {
    pub fn create() -> Result<Self> {
        let file = memfd_create(MEMFD_LABEL, MemfdFlags::CLOEXEC)
            .map(File::from)
            .map_err(|cause| Error::from_io("creating shared memory", cause.into()))?;
        file.set_permissions(PermissionsExt::from_mode(0o600))
            .map_err(|cause| Error::from_io("making shared memory private to this user", cause))?;
        Ok(Self::from_file(file, super::get_random_u64()?))
    }

    pub(super) fn from_file(file: File, id: u64) -> Self {
        Self { file, id }
    }

    pub(super) fn as_file(&self) -> &File {
        &self.file
    }

    pub fn grow_to(&self, len: usize) -> Result<()> {
        check_file_size_limit(len)?;
        self.file
            .set_len(len as u64)
            .map_err(|cause| Error::from_io("growing shared memory", cause))
    }

    /// Allocates the pages of a range, so that a shortage is an error here and not a later SIGBUS.
    pub fn commit(&self, offset: usize, len: usize) -> Result<()> {
        check_file_size_limit(offset + len)?;
        self.run_fallocate(FallocateFlags::empty(), offset, len)
            .map_err(|cause| Error::from_io(format_args!("committing {len} shared bytes"), cause))
    }

    /// Frees the pages of a range.
    pub fn release(&self, offset: usize, len: usize) {
        // On failure the pages stay allocated until the range is reused.
        let _ =
            self.run_fallocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len);
    }

    fn run_fallocate(
        &self,
        flags: FallocateFlags,
        offset: usize,
        len: usize,
    ) -> std::io::Result<()> {
        // A signal rolls back the whole call, so under a profiler's timer only short calls
        // complete.
        for start in (offset..offset + len).step_by(HUGE_PAGE) {
            let step_len = HUGE_PAGE.min(offset + len - start);
            retry_on_intr(|| fallocate(&self.file, flags, start as u64, step_len as u64))?;
        }
        Ok(())
    }

    /// Returns the first `N` bytes, or zeros if they cannot be read.
    pub fn read_header<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.file.read_exact_at(&mut bytes, 0).map_or([0; N], |()| bytes)
    }

    /// Overwrites the first bytes, and ignores errors.
    pub fn write_header(&self, bytes: &[u8]) {
        if check_file_size_limit(bytes.len()).is_ok() {
            let _ = self.file.write_all_at(bytes, 0);
        }
    }

    /// Takes a record lock that the kernel releases at process exit, and that children do not
    /// inherit. Closing any descriptor of the file releases it too, so the holder must not open a
    /// second one.
    pub fn acquire_liveness_lock(&self) -> Result<()> {
        fcntl_lock(&self.file, FlockOperation::NonBlockingLockExclusive)
            .map_err(|cause| Error::from_io("locking shared memory", cause.into()))
    }

    /// Whether another process holds the liveness lock. True if the query fails.
    pub fn is_liveness_lock_held(&self) -> bool {
        !matches!(fcntl_getlk(&self.file, &FlockType::WriteLock.into()), Ok(None))
    }
}

/// Must precede each call that could exceed the limit, for which the kernel raises SIGXFSZ.
fn check_file_size_limit(file_len: usize) -> Result<()> {
    match limits::get_file_size_limit() {
        limit if file_len <= limit => Ok(()),
        limit => Err(error!(
            OutOfMemory,
            "shared memory of {file_len} bytes exceeds the file size limit of {limit} bytes \
             (ulimit -f, RLIMIT_FSIZE)"
        )),
    }
}

/// The error of a failed `mmap` of `len` bytes.
fn get_mapping_error(len: usize) -> Error {
    let cause = std::io::Error::last_os_error();
    let limit_note = match limits::get_address_space_limit() {
        usize::MAX => String::new(),
        limit => format!(" under an address space limit of {limit} bytes (ulimit -v, RLIMIT_AS)"),
    };
    Error::from_io(format_args!("mapping {len} bytes{limit_note}"), cause)
}

/// A range of the address space, readable and writable, unmapped on drop.
pub struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    /// Maps zeroed anonymous memory.
    pub fn map_private(len: usize) -> Result<Self> {
        let mapping = Self::reserve(len)?;
        mapping.map_fixed(0..mapping.len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)?;
        mapping.advise(libc::MADV_HUGEPAGE);
        Ok(mapping)
    }

    pub fn map_shared(file: &SharedFile, offset: usize, len: usize) -> Result<Self> {
        let mapping = Self::reserve(len)?;
        mapping.map_fixed(0..mapping.len, libc::MAP_SHARED, file.file.as_raw_fd(), offset)?;
        Ok(mapping)
    }

    /// Maps a range of `file` privately: a write copies the page, and does not reach the file.
    pub fn map_copy_on_write(file: &SharedFile, offset: usize, len: usize) -> Result<Self> {
        let mapping = Self::reserve(len)?;
        mapping.map_fixed(0..mapping.len, libc::MAP_PRIVATE, file.file.as_raw_fd(), offset)?;
        Ok(mapping)
    }

    fn reserve(len: usize) -> Result<Self> {
        let alignment = if len < HUGE_PAGE { get_page_size() } else { HUGE_PAGE };
        let padded_len =
            len.checked_next_multiple_of(alignment).and_then(|n| n.checked_add(alignment));
        let padded_len = padded_len
            .ok_or_else(|| error!(OutOfMemory, "mapping {len} bytes: the size overflows"))?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: without `MAP_FIXED`, the kernel selects an unused range.
        let start =
            unsafe { libc::mmap(std::ptr::null_mut(), padded_len, libc::PROT_NONE, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(get_mapping_error(len));
        }
        let (start, len) = (start as usize, padded_len - alignment);
        let address = start.next_multiple_of(alignment);
        drop(Self { address: start, len: address - start });
        drop(Self { address: address + len, len: start + alignment - address });
        Ok(Self { address, len })
    }

    /// Maps `range` of this mapping. `offset` is the file offset of the mapping's first byte.
    fn map_fixed(
        &self,
        range: Range<usize>,
        flags: i32,
        descriptor: i32,
        offset: usize,
    ) -> Result<()> {
        assert!(range.end <= self.len);
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_FIXED);
        let (address, offset) = (self.address + range.start, offset + range.start);
        // SAFETY: replaces only a part of the range that `self` reserved.
        let start = unsafe {
            libc::mmap(address as _, range.len(), protection, flags, descriptor, offset as _)
        };
        if start == libc::MAP_FAILED { Err(get_mapping_error(range.len())) } else { Ok(()) }
    }

    /// Replaces the page-aligned `range` of a shared mapping of `file` at `offset` by a private
    /// copy. Other threads may write meanwhile: the kernel copies each page atomically.
    pub fn make_private(
        &self,
        range: Range<usize>,
        file: &SharedFile,
        offset: usize,
    ) -> Result<()> {
        const MADV_POPULATE_WRITE: i32 = 23;
        self.map_fixed(range.clone(), libc::MAP_PRIVATE, file.file.as_raw_fd(), offset)?;
        let address = self.address + range.start;
        // SAFETY: `self` owns the range, and this advice does not change its contents.
        if unsafe { libc::madvise(address as _, range.len(), MADV_POPULATE_WRITE) } != 0 {
            // Before Linux 5.14, only a write triggers the copy.
            for page in (address..address + range.len()).step_by(get_page_size()) {
                // SAFETY: the byte is mapped, and the atomic update does not change it.
                let byte = unsafe { AtomicU8::from_ptr(page as _) };
                byte.fetch_add(std::hint::black_box(0), Relaxed);
            }
        }
        Ok(())
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "a mapping is never empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Requests huge pages with `MADV_COLLAPSE` (Linux 6.1), which also applies to shared memory.
    pub fn collapse_to_huge_pages(&self) {
        const MADV_COLLAPSE: i32 = 25;
        self.advise(MADV_COLLAPSE);
    }

    /// Applies `MADV_DONTFORK`. A forked child must then never drop this value.
    pub fn exclude_from_fork(self) -> Self {
        self.advise(libc::MADV_DONTFORK);
        self
    }

    fn advise(&self, advice: i32) {
        // SAFETY: `self` owns the range, and no advice that this module passes changes its
        // contents.
        unsafe { libc::madvise(self.address as _, self.len, advice) };
    }

    /// Moves this mapping to the address of `target`, which has the same length.
    pub fn replace(self, target: &Self) -> Result<()> {
        assert_eq!(self.len, target.len);
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: `self` and `target` own the ranges, and the target stays readable and writable.
        let result =
            unsafe { libc::mremap(self.address as _, self.len, self.len, flags, target.address) };
        if result == libc::MAP_FAILED {
            return Err(Error::from_errno("moving a mapping"));
        }
        std::mem::forget(self);
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: `self` owns the range, and is not used again.
            unsafe { libc::munmap(self.address as _, self.len) };
        }
    }
}
