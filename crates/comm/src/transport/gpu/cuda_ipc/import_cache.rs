//! Decides which mappings of peers' allocations stay open.
//!
//! Device memory that its owner has freed stays allocated while a peer maps it, and reopening a
//! mapping is slow. So a mapping is kept while its allocation is live and in repeated use.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::freed_log::FreedLog;

pub const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// Earlier exports are checked for deallocation each time this many new bytes have been exported.
pub const EXPORT_CHECK_BYTES: usize = 32 << 20;

/// The owner's local rank, and its allocation id.
type Key = (usize, u64);

#[derive(Clone, Copy, PartialEq)]
enum Usage {
    Once,
    Repeated,
    Freed,
}

struct Entry<Mapping: ?Sized> {
    mapping: Arc<Mapping>,
    byte_count: usize,
    last_used: Instant,
    usage: Usage,
}

pub struct ImportCache<Mapping: ?Sized> {
    /// The limit on the bytes of freed allocations, and on those of allocations used only once.
    pub byte_limit: usize,
    entries: HashMap<Key, Entry<Mapping>>,
    /// The total bytes of the entries, indexed by [`Usage`].
    byte_counts: [usize; 3],
    /// Live allocations that were evicted. Opening one again counts as repeated use.
    evicted_keys: HashSet<Key>,
    log_cursors: Vec<u64>,
}

impl<Mapping: ?Sized> Entry<Mapping> {
    fn set_usage(&mut self, usage: Usage, byte_counts: &mut [usize; 3]) {
        byte_counts[self.usage as usize] -= self.byte_count;
        byte_counts[usage as usize] += self.byte_count;
        self.usage = usage;
    }
}

impl<Mapping: ?Sized> ImportCache<Mapping> {
    pub fn new(rank_count: usize, byte_limit: usize) -> Self {
        Self {
            byte_limit,
            entries: HashMap::new(),
            byte_counts: [0; 3],
            evicted_keys: HashSet::new(),
            log_cursors: vec![0; rank_count],
        }
    }

    /// Looks up a mapping for an operation that already uses `op_mappings`.
    pub fn get(&mut self, key: Key, op_mappings: &[Arc<impl ?Sized>]) -> Option<Arc<Mapping>> {
        let entry = self.entries.get_mut(&key)?;
        entry.last_used = Instant::now();
        let address = Arc::as_ptr(&entry.mapping);
        if !op_mappings.iter().any(|mapping| std::ptr::addr_eq(Arc::as_ptr(mapping), address)) {
            entry.set_usage(Usage::Repeated, &mut self.byte_counts);
        }
        Some(entry.mapping.clone())
    }

    pub fn insert(&mut self, key: Key, mapping: Arc<Mapping>, byte_count: usize) {
        let usage = if self.evicted_keys.remove(&key) { Usage::Repeated } else { Usage::Once };
        self.insert_entry(key, mapping, byte_count, usage);
    }

    /// Takes over a mapping that no later operation will use.
    pub fn insert_freed(&mut self, key: Key, mapping: Arc<Mapping>, byte_count: usize) {
        self.insert_entry(key, mapping, byte_count, Usage::Freed);
    }

    fn insert_entry(&mut self, key: Key, mapping: Arc<Mapping>, byte_count: usize, usage: Usage) {
        self.byte_counts[usage as usize] += byte_count;
        self.entries.insert(key, Entry { mapping, byte_count, last_used: Instant::now(), usage });
    }

    /// Marks the allocations that `owner` has added to `freed_log` since the last call.
    pub fn read_freed_log(&mut self, owner: usize, freed_log: &FreedLog) {
        let freed_ids = freed_log.read_from(&mut self.log_cursors[owner]).unwrap_or_else(|| {
            // After an overflow, any allocation of `owner` may have been freed.
            let keys = self.entries.keys().chain(&self.evicted_keys);
            keys.filter(|key| key.0 == owner).map(|key| key.1).collect()
        });
        for id in freed_ids {
            self.evicted_keys.remove(&(owner, id));
            if let Some(entry) = self.entries.get_mut(&(owner, id)) {
                entry.set_usage(Usage::Freed, &mut self.byte_counts);
            }
        }
    }

    pub fn has_freed_entries(&self) -> bool {
        self.byte_counts[Usage::Freed as usize] > 0
    }

    pub fn is_over_limit(&self) -> bool {
        self.exceeds_limit(Usage::Once) || self.exceeds_limit(Usage::Freed)
    }

    fn exceeds_limit(&self, usage: Usage) -> bool {
        self.byte_counts[usage as usize] > self.byte_limit
    }

    /// Removes and returns the mappings to close now. Closing can wait for all queued GPU work, so
    /// with `has_queued_work` only freed allocations over the limit are evicted.
    pub fn evict(&mut self, has_queued_work: bool) -> Vec<Arc<Mapping>> {
        let should_evict_freed = !has_queued_work || self.exceeds_limit(Usage::Freed);
        let (should_evict_used_once, now) = (self.exceeds_limit(Usage::Once), Instant::now());
        self.evict_if(|entry| match entry.usage {
            Usage::Freed => should_evict_freed,
            _ if has_queued_work => false,
            Usage::Once if should_evict_used_once => true,
            _ => now - entry.last_used >= IDLE_TIMEOUT,
        })
    }

    /// Removes and returns every mapping that no operation uses.
    pub fn evict_unused(&mut self) -> Vec<Arc<Mapping>> {
        self.evict_if(|_| true)
    }

    fn evict_if(&mut self, predicate: impl Fn(&Entry<Mapping>) -> bool) -> Vec<Arc<Mapping>> {
        let evicted = self
            .entries
            .extract_if(|_, entry| Arc::strong_count(&entry.mapping) == 1 && predicate(entry));
        evicted
            .map(|(key, entry)| {
                self.byte_counts[entry.usage as usize] -= entry.byte_count;
                if entry.usage != Usage::Freed {
                    self.evicted_keys.insert(key);
                }
                entry.mapping
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_MAPPINGS: &[Arc<u64>] = &[];

    /// Simulates an in-place operation on allocation `id`. Returns whether it had to open a mapping.
    fn simulate_op(cache: &mut ImportCache<u64>, id: u64, byte_count: usize) -> bool {
        let cached = cache.get((0, id), NO_MAPPINGS);
        let mapping = cached.clone().unwrap_or_else(|| Arc::new(id));
        if cached.is_none() {
            cache.insert((0, id), mapping.clone(), byte_count);
        }
        assert!(cache.get((0, id), &[mapping]).is_some());
        cached.is_none()
    }

    #[test]
    fn freed_allocations_stay_within_the_limit_despite_queued_work() {
        let (mut cache, freed_log) = (ImportCache::new(1, 1000), FreedLog::new());
        for id in 0..600 {
            simulate_op(&mut cache, id, 300);
            freed_log.append(id);
            cache.read_freed_log(0, &freed_log);
            cache.evict(true);
            assert_eq!(cache.entries.len() as u64, (id + 1) % 4);
        }
        assert!(cache.evicted_keys.is_empty());
    }

    #[test]
    fn persistent_allocations_over_the_limit_are_reopened_once() {
        let mut cache = ImportCache::new(1, 1000);
        let mut open_count = 0;
        for id in (0..3).cycle().take(30) {
            open_count += usize::from(simulate_op(&mut cache, id, 5000));
            cache.evict(false);
        }
        assert_eq!((open_count, cache.entries.len(), cache.is_over_limit()), (6, 3, false));
    }

    #[test]
    fn log_overflow_evicts_all_mappings_that_are_not_in_use() {
        let (mut cache, freed_log) = (ImportCache::new(1, 1000), FreedLog::new());
        simulate_op(&mut cache, 0, 1);
        simulate_op(&mut cache, 1, 1);
        let _in_use = cache.get((0, 1), NO_MAPPINGS);
        (0..1000).for_each(|id| freed_log.append(id));
        cache.read_freed_log(0, &freed_log);
        assert_eq!(cache.evict(false), [Arc::new(0)]);
    }
}
