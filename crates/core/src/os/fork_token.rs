//! Detects when a forked child and all its descendants have released the inherited address space.

use std::fs::File;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::memory::{Mapping, SharedFile, get_page_size};
use crate::{Error, Result};

/// An empty memfd, which the kernel refuses to seal while any process maps it writable. Unlike a
/// pipe, this also tracks a child that closes its inherited descriptors.
pub struct ForkToken(SharedFile);

impl ForkToken {
    /// Call it before the fork. Afterward the parent drops the mapping, and the child leaks it.
    pub fn create() -> Result<(Self, Mapping)> {
        let file = memfd_create("hetu-fork", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(|cause| Error::from_io("creating a fork token", cause.into()))?;
        let file = SharedFile::from_file(File::from(file), 0);
        let mapping = Mapping::map_shared(&file, 0, get_page_size())?;
        Ok((Self(file), mapping))
    }

    /// False once each process that inherited the mapping has exited or called `exec`.
    pub fn is_held(&self) -> bool {
        fcntl_add_seals(self.0.as_file(), SealFlags::WRITE).is_err()
    }
}
