//! Protects host memory from a peer that may still access it after a call has failed.
//!
//! A *retired* region serves no new allocation and no zero-copy call, and its arena offsets are
//! never reused. A *detached* page of such a region is private, so a peer's writes miss it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::{HostHeap, HostMemory, lock_host_memory};
use crate::Result;
use crate::memory::Span;
use crate::os::memory::get_page_size;

/// Detaching works in steps of this many bytes, which bounds the additional memory it needs.
const STEP_LEN: usize = 32 << 20;

static HAS_DETACHED_PAGES: AtomicBool = AtomicBool::new(false);

/// Retires the arena region that contains `span`, if there is one.
pub fn retire_region(span: Span) {
    let mut memory = lock_host_memory();
    let Some((start, region)) = memory.find_arena_region(span) else { return };
    region.is_retired = true;
    let (pinned, heap) = (region.pinned.take(), region.heap);
    memory.unpinned.retain(|&address| address != start);
    if heap != HostHeap::CopyOnWrite {
        memory.get_allocator(heap).pool.retire_segment(start);
    }
    // Unpinning waits for the GPU, whose work may wait for a thread that needs the lock.
    drop(memory);
    drop(pinned);
}

/// Makes the pages of `span` private to this process, with their contents and addresses unchanged.
pub fn detach_pages(span: Span) {
    retire_region(span);
    let mut offset = 0;
    while offset < span.len() {
        let step_len = (STEP_LEN - (span.address() + offset) % STEP_LEN).min(span.len() - offset);
        if let Err(cause) = lock_host_memory().detach_step(span.slice(offset, step_len)) {
            crate::os::exit_with_error(
                &cause.add_context("protecting an array from a stalled peer"),
            );
        }
        offset += step_len;
    }
}

/// Fails if a page of `output` is detached. Call it after peers have written to `output`.
#[inline]
pub fn ensure_attached(output: Span) -> Result<()> {
    if HAS_DETACHED_PAGES.load(SeqCst) { lock_host_memory().check_attached(output) } else { Ok(()) }
}

/// The indices of the pages that `span` overlaps, in the region that starts at `region_start`.
fn get_page_range(region_start: usize, span: Span) -> Range<usize> {
    let (offset, page_size) = (span.address() - region_start, get_page_size());
    offset / page_size..(offset + span.len()).div_ceil(page_size)
}

impl HostMemory {
    fn detach_step(&mut self, span: Span) -> Result<()> {
        let Some(file) = self.arena.as_ref().map(|arena| arena.file.clone()) else { return Ok(()) };
        let Some((start, region)) = self.find_arena_region(span) else { return Ok(()) };
        let (region_offset, page_size) = (region.offset.expect("in the arena"), get_page_size());
        HAS_DETACHED_PAGES.store(true, SeqCst);
        region.is_page_detached.resize(region.mapping.len() / page_size, false);
        let pages = get_page_range(start, span);
        let mut run_start = pages.start * page_size;
        for run in region.is_page_detached[pages].chunk_by_mut(|a, b| a == b) {
            let run_len = run.len() * page_size;
            // Mapping a detached page again would discard its contents.
            if !run[0] {
                region.mapping.make_private(
                    run_start..run_start + run_len,
                    &file,
                    region_offset,
                )?;
                run.fill(true);
            }
            run_start += run_len;
        }
        // The partial pages at both ends stay in the file: peers may be reading adjacent arrays.
        let span_offset = region_offset + (span.address() - start);
        let inner_start = span_offset.next_multiple_of(page_size);
        let inner_end = (span_offset + span.len()) / page_size * page_size;
        file.release(inner_start, inner_end.saturating_sub(inner_start));
        Ok(())
    }

    #[cold]
    fn check_attached(&mut self, output: Span) -> Result<()> {
        let Some((start, region)) = self.find_arena_region(output) else { return Ok(()) };
        let flags = region.is_page_detached.get(get_page_range(start, output));
        if flags.is_some_and(|flags| flags.contains(&true)) {
            return Err(error!(
                Peer,
                "the output ({:#x}, {} bytes) is incomplete: it shares a memory page with the \
                 output of a concurrent call that failed on another communicator",
                output.address(),
                output.len()
            ));
        }
        Ok(())
    }
}
