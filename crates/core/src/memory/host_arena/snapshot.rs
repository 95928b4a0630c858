//! Gives a forked child private copies of the arrays that it would share or not inherit.
//!
//! The parent copies them to a private *snapshot* before the fork, because it could write to them
//! before the child runs. It keeps the snapshot for its next forks and then rewrites only the
//! pages that differ, so children that are forked together share one copy through copy-on-write.

use std::collections::BTreeMap;
use std::io::PipeReader;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{HostHeap, HostMemory, SHARE_BY_DEFAULT, lock_host_memory};
use crate::memory::caching_allocator::CachingAllocator;
use crate::os::fork::{AfterFork, ForkSide};
use crate::os::memory::{Mapping, get_page_size};
use crate::os::readiness::poll_readable;
use crate::{Result, os};

/// A snapshot of fewer bytes is not worth the thread that releases it.
const MIN_RETAINED_LEN: usize = 4 << 20;
/// The parent releases the snapshot this long after its last fork, or when its children are gone.
const RETENTION_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Snapshot {
    /// The copy of each region, by the region's address.
    pub copies: BTreeMap<usize, Mapping>,
    /// A pipe for each recent child, which closes the other end by exiting, and its fork's time.
    children: Vec<(PipeReader, Instant)>,
    has_release_thread: bool,
}

pub fn prepare_fork() -> AfterFork {
    let mut memory = lock_host_memory();
    let (token_mapping, copied_buffers) = memory.freeze_buffers();
    let copied_len = memory.update_snapshot(&copied_buffers);
    let should_retain = copied_len.as_ref().is_ok_and(|&len| len >= MIN_RETAINED_LEN);
    let pipe = should_retain.then(std::io::pipe).and_then(Result::ok);
    Box::new(move |side| match side {
        ForkSide::Parent => {
            // Unmapped under the lock, so that no later child inherits it.
            drop(token_mapping);
            memory.snapshot.retain_for_child(pipe.map(|(reader, _)| reader));
        }
        ForkSide::Child => {
            // The write end and the mapping stay until this process exits or calls `exec`.
            std::mem::forget((pipe.map(|(_, writer)| writer), token_mapping));
            if let Err(cause) = copied_len.and_then(|_| memory.adopt_snapshot()) {
                os::exit_with_error(&cause.add_context("giving a forked process its own arrays"));
            }
        }
    })
}

impl Snapshot {
    fn retain_for_child(&mut self, pipe: Option<PipeReader>) {
        if let Some(pipe) = pipe {
            self.has_release_thread = self.has_release_thread
                || os::spawn_thread("hetu-snapshot", release_when_unused).is_ok();
            if self.has_release_thread {
                return self.children.push((pipe, Instant::now()));
            }
        }
        self.copies.clear();
    }
}

fn release_when_unused() {
    loop {
        std::thread::sleep(POLL_INTERVAL);
        let snapshot = &mut lock_host_memory().snapshot;
        let pipes = snapshot.children.iter().map(|(pipe, _)| pipe.as_fd());
        let mut has_exited = poll_readable(pipes, Some(Duration::ZERO)).into_iter();
        snapshot.children.retain(|(_, fork_time)| {
            has_exited.next() == Some(false) && fork_time.elapsed() < RETENTION_TIMEOUT
        });
        if snapshot.children.is_empty() {
            *snapshot = Snapshot::default();
            return;
        }
    }
}

impl HostMemory {
    /// Makes the snapshot equal to the live arrays, and returns their size in bytes. Of the
    /// copy-on-write buffers it includes only `copied_buffers`, which maps addresses to lengths.
    fn update_snapshot(&mut self, copied_buffers: &BTreeMap<usize, usize>) -> Result<usize> {
        let mut previous_copies = std::mem::take(&mut self.snapshot.copies);
        previous_copies.retain(|start, copy| {
            self.regions.get(start).is_some_and(|region| region.mapping.len() == copy.len())
        });
        let mut copied_len = 0;
        for (&start, region) in &self.regions {
            let blocks: Vec<(usize, usize)> = match (region.heap, copied_buffers.get(&start)) {
                (_, Some(&len)) => vec![(start, len)],
                (HostHeap::CopyOnWrite, None) => continue,
                _ if region.offset.is_none() && region.pinned.is_none() => continue,
                (heap, None) => {
                    self.allocators[heap as usize].pool.list_allocated_blocks(start).collect()
                }
            };
            let (previous_copy, region_len) =
                (previous_copies.remove(&start), region.mapping.len());
            let is_new = previous_copy.is_none();
            let copy = previous_copy.map_or_else(|| Mapping::map_private(region_len), Ok)?;
            for (address, len) in blocks {
                let (source, target) = (address as _, (copy.address() + (address - start)) as _);
                // SAFETY: the block lies in its region, and the copy is as long as the region.
                unsafe {
                    match is_new {
                        true => std::ptr::copy_nonoverlapping(source, target, len),
                        false => copy_changed_pages(source, target, len),
                    }
                }
                copied_len += len;
            }
            self.snapshot.copies.insert(start, copy);
        }
        Ok(copied_len)
    }

    fn adopt_snapshot(&mut self) -> Result<()> {
        for (start, copy) in std::mem::take(&mut self.snapshot).copies {
            let region = self.regions.get_mut(&start).expect("each copy has a region");
            copy.replace(&region.mapping)?;
            (region.pinned, region.offset) = (None, None);
        }
        self.arena = None;
        self.copy_on_write.reset_after_fork();
        self.allocators.iter_mut().for_each(CachingAllocator::reclaim_after_fork);
        self.trim();
        SHARE_BY_DEFAULT.store(false, Relaxed);
        Ok(())
    }
}

/// Copies `len` bytes, but does not write to a page of `target` that is already equal.
///
/// # Safety
/// `source` is readable and `target` is writable for `len` bytes, and they do not overlap.
unsafe fn copy_changed_pages(source: *const u8, target: *mut u8, len: usize) {
    let (page_size, mut offset) = (get_page_size(), 0);
    while offset < len {
        let step_len = (page_size - (target.addr() + offset) % page_size).min(len - offset);
        // SAFETY: `offset + step_len <= len`, and both ranges are valid for `len` bytes.
        unsafe {
            let (source, target) = (source.add(offset), target.add(offset));
            if libc::memcmp(source.cast(), target.cast(), step_len) != 0 {
                std::ptr::copy_nonoverlapping(source, target, step_len);
            }
        }
        offset += step_len;
    }
}
