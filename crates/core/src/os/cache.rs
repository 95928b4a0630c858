//! CPU cache sizes, prefetch hints and non-temporal stores. On architectures other than x86-64, the
//! hints do nothing and the stores are ordinary ones.

use once_cell::sync::Lazy;

pub const CACHE_LINE: usize = 64;

/// Whether a copy of `len` bytes needs more than one CPU's share of the L2 and L3 caches.
#[inline]
pub fn exceeds_cache(len: usize) -> bool {
    const MIN_BYTES: usize = 1 << 20;
    const DEFAULT_BYTES: usize = 8 << 20;
    static BYTES_PER_CPU: Lazy<usize> =
        Lazy::new(|| (2..4).map(read_bytes_per_cpu).sum::<Option<_>>().unwrap_or(DEFAULT_BYTES));
    len > MIN_BYTES && len > *BYTES_PER_CPU / 2
}

/// One CPU's share of the L2 cache.
pub fn get_l2_size() -> usize {
    const DEFAULT_BYTES: usize = 512 << 10;
    read_bytes_per_cpu(2).unwrap_or(DEFAULT_BYTES)
}

/// The size of CPU 0's cache `index`, divided by the number of CPUs that share it.
fn read_bytes_per_cpu(index: usize) -> Option<usize> {
    let directory = format!("/sys/devices/system/cpu/cpu0/cache/index{index}");
    let read_attribute = |name: &str| std::fs::read_to_string(format!("{directory}/{name}")).ok();
    let size =
        parse_size::Config::new().with_binary().parse_size(read_attribute("size")?.trim()).ok()?;
    let cpu_count = read_attribute("shared_cpu_map")?
        .chars()
        .filter_map(|c| c.to_digit(16))
        .map(u32::count_ones)
        .sum();
    size.checked_div(u32::into(cpu_count)).map(|bytes| bytes as usize)
}

/// Copies `len` bytes with non-temporal stores. Call [`fence_non_temporal`] afterward.
///
/// # Safety
/// `source` is readable and `target` is writable for `len` bytes, they do not overlap, and nothing
/// reads `target` before the fence.
#[inline]
pub unsafe fn copy_non_temporal(source: *const u8, target: *mut u8, len: usize) {
    let head_len = target.align_offset(CACHE_LINE).min(len);
    let line_count = if cfg!(target_arch = "x86_64") { (len - head_len) / CACHE_LINE } else { 0 };
    let tail_offset = head_len + line_count * CACHE_LINE;
    // SAFETY: every access is below `len`, and `head_len` aligns the non-temporal stores.
    unsafe {
        target.copy_from_nonoverlapping(source, head_len);
        #[cfg(target_arch = "x86_64")]
        for line in (0..line_count).map(|line| head_len + line * CACHE_LINE) {
            use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
            prefetch(source as usize + line + 32 * CACHE_LINE);
            for offset in [line, line + 16, line + 32, line + 48] {
                _mm_stream_si128(
                    target.add(offset).cast(),
                    _mm_loadu_si128(source.add(offset).cast()),
                );
            }
        }
        target
            .add(tail_offset)
            .copy_from_nonoverlapping(source.add(tail_offset), len - tail_offset);
    }
}

/// Orders the earlier non-temporal stores before all later stores.
#[inline]
pub fn fence_non_temporal() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Prefetches the cache line at `_address` for reading.
#[inline(always)]
pub fn prefetch(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch accesses no memory.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address as _);
    }
}

/// Prefetches the elements at `range` of `items`. The range may be out of bounds.
#[inline(always)]
pub fn prefetch_items<T>(items: *const T, range: std::ops::Range<usize>) {
    let address = |index: usize| items as usize + index * size_of::<T>();
    (address(range.start)..address(range.end)).step_by(CACHE_LINE).for_each(prefetch);
}

/// Prefetches the cache line at `_address` in exclusive state.
#[inline(always)]
pub fn prefetch_for_write(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch accesses no memory, and CPUs without `prefetchw` execute a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}
