//! The seeds of random operators: Hetu's global random state, and those of versions without it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, Once};

use hetu_core::Result;
use hetu_core::os::fork::{self, ForkSide};
use hetu_core::os::{self, lock};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub use crate::cpu::random::Seed;

static GLOBAL_KEY: AtomicU64 = AtomicU64::new(0);
static GLOBAL_SEQUENCE_NUMBER: AtomicU64 = AtomicU64::new(0);

pub fn get_global_seed() -> Seed {
    Seed { key: GLOBAL_KEY.load(Relaxed), sequence_number: GLOBAL_SEQUENCE_NUMBER.load(Relaxed) }
}

/// Leaves the sequence number unchanged.
pub fn set_global_key(key: u64) {
    GLOBAL_KEY.store(key, Relaxed);
}

/// Adds `step` to the sequence number, modulo 2^64, and returns the new state.
pub fn advance_global_seed(step: u64) -> Seed {
    let previous = GLOBAL_SEQUENCE_NUMBER.fetch_add(step, Relaxed);
    Seed { key: GLOBAL_KEY.load(Relaxed), sequence_number: previous.wrapping_add(step) }
}

/// Returns the seed for one call of a random operator.
pub fn take_global_seed() -> Seed {
    advance_global_seed(1)
}

/// Returns a random number that is constant within a process and regenerated after a fork.
fn get_process_seed() -> Result<u64> {
    const UNSET: u64 = 0;
    static SEED: AtomicU64 = AtomicU64::new(UNSET);
    static FORK_HOOK: Once = Once::new();
    if SEED.load(Relaxed) == UNSET {
        FORK_HOOK.call_once(|| {
            fork::register_hook(|| {
                Box::new(|side| {
                    if side == ForkSide::Child {
                        SEED.store(UNSET, Relaxed);
                    }
                })
            })
        });
        // If threads race, the first stored value is kept.
        let _ = SEED.compare_exchange(UNSET, os::get_random_u64()?.max(1), Relaxed, Relaxed);
    }
    Ok(SEED.load(Relaxed))
}

/// Returns a seed that is unique in this process and, with high probability, across processes.
pub fn generate_seed() -> Result<u64> {
    static CALL_COUNT: AtomicU64 = AtomicU64::new(0);
    Ok(get_process_seed()?.wrapping_add(CALL_COUNT.fetch_add(1, Relaxed)))
}

/// A training step, which ends with its backward pass.
struct TrainingStep {
    index: u64,
    is_in_backward_pass: bool,
    /// Keyed by the hash of the shape. A forked child needs those of its parent's forward pass.
    forward_seeds: BTreeMap<u64, u64>,
}

/// Returns the seed for Hetu's CPU dropout, which passes nothing from a layer to its gradient. So
/// the seed depends only on the process, the training step and `shape`.
pub fn get_step_seed(shape: &[usize], is_gradient: bool) -> Result<u64> {
    static STEP: Mutex<TrainingStep> = Mutex::new(TrainingStep {
        index: 0,
        is_in_backward_pass: false,
        forward_seeds: BTreeMap::new(),
    });
    let (process_seed, shape) = (get_process_seed()?, bytemuck::cast_slice(shape));
    let _fork_guard = fork::block_fork();
    let mut step = lock(&STEP);
    if step.is_in_backward_pass && !is_gradient {
        step.index += 1;
        step.forward_seeds.clear();
    }
    step.is_in_backward_pass = is_gradient;
    let seed = xxh3_64_with_seed(shape, process_seed.wrapping_add(step.index));
    if is_gradient {
        return Ok(step.forward_seeds.get(&xxh3_64(shape)).copied().unwrap_or(seed));
    }
    step.forward_seeds.insert(xxh3_64(shape), seed);
    Ok(seed)
}
