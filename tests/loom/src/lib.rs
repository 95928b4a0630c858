//! Checks `Flag` and `Doorbell` under the C11 memory model, as the barriers and channels of the
//! shared-memory transport use them, and the states of a request. Sleeps never time out here, so a
//! lost wake-up is a deadlock.
#![cfg(test)]

#[path = "../../../crates/core/src/os/doorbell.rs"]
mod doorbell;
mod futex;
mod request;

use std::sync::Arc;
use std::time::Duration;

use doorbell::{Doorbell, Flag};
use loom::cell::UnsafeCell;

/// Shared memory: loom reports any access that the flags do not order.
#[derive(Default)]
struct SharedCell(UnsafeCell<u64>);

// SAFETY: loom runs one thread at a time, and panics before any racing access.
unsafe impl Sync for SharedCell {}

impl SharedCell {
    fn write(&self, value: u64) {
        // SAFETY: the pointer is to the cell's value, and loom panics before any racing access.
        self.0.with_mut(|data| unsafe { *data = value });
    }

    fn read(&self) -> u64 {
        // SAFETY: the pointer is to the cell's value, and loom panics before any racing access.
        self.0.with(|data| unsafe { *data })
    }
}

/// The sleep phase of the library's wait loop.
fn wait_until(doorbell: &Doorbell, predicate: impl Fn() -> bool) {
    while !predicate() {
        let token = doorbell.arm();
        if !predicate() {
            doorbell.sleep(token, Duration::MAX);
        }
    }
}

fn run_model<T: Default + 'static>(
    rank_count: usize,
    max_preemptions: usize,
    run_rank: fn(&T, usize),
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(max_preemptions);
    model.check(move || {
        let shared = Arc::new(T::default());
        let spawn_rank = |index| {
            let shared = shared.clone();
            loom::thread::spawn(move || run_rank(&shared, index))
        };
        let others: Vec<_> = (1..rank_count).map(spawn_rank).collect();
        run_rank(&shared, 0);
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[derive(Default)]
struct SharedSegment {
    doorbell: Doorbell,
    slots: [[(Flag, SharedCell); 2]; 3],
    arrays: [SharedCell; 3],
}

impl SharedSegment {
    /// The barrier of the shared-memory transport, with a value staged in the slot.
    fn run_barrier(&self, rank: usize, rank_count: usize, round: u64) {
        let slot = |rank: usize| &self.slots[rank][round as usize % 2];
        slot(rank).1.write(round);
        slot(rank).0.set(round);
        let others = || (0..rank_count).filter(|&other| other != rank);
        wait_until(&self.doorbell, || others().all(|other| slot(other).0.get() >= round));
        self.doorbell.ring();
        others().for_each(|other| assert_eq!(slot(other).1.read(), round));
    }
}

#[test]
fn double_buffered_slots_are_race_free_across_rounds() {
    run_model(2, 3, |segment: &SharedSegment, rank| {
        (1..=3).for_each(|round| segment.run_barrier(rank, 2, round))
    });
}

#[test]
fn barrier_of_three_ranks_loses_no_wakeup() {
    run_model(3, 2, |segment: &SharedSegment, rank| segment.run_barrier(rank, 3, 1));
}

#[test]
fn peer_array_access_between_barriers_is_race_free() {
    run_model(2, 3, |segment: &SharedSegment, rank| {
        segment.arrays[rank].write(1);
        segment.run_barrier(rank, 2, 1);
        segment.arrays[1 - rank].write(segment.arrays[1 - rank].read() + 1);
        segment.run_barrier(rank, 2, 2);
        assert_eq!(segment.arrays[rank].read(), 2);
    });
}

#[derive(Default)]
struct Channel {
    doorbells: [Doorbell; 2],
    entries: [(Flag, SharedCell); 2],
    consumed: Flag,
}

#[test]
fn full_channel_delivers_every_message_in_order() {
    run_model(2, 3, |channel: &Channel, rank| {
        for sequence in 1..=3u64 {
            let (flag, data) = &channel.entries[sequence as usize % 2];
            if rank == 0 {
                wait_until(&channel.doorbells[0], || sequence - channel.consumed.get() <= 2);
                data.write(sequence);
                flag.set(sequence);
            } else {
                wait_until(&channel.doorbells[1], || flag.get() >= sequence);
                assert_eq!(data.read(), sequence);
                channel.consumed.set(sequence);
            }
            channel.doorbells[1 - rank].ring();
        }
    });
}

#[test]
#[should_panic(expected = "Causality violation")]
fn model_detects_premature_slot_reuse() {
    run_model(2, 3, |(flag, data): &(Flag, SharedCell), rank| {
        if rank == 0 {
            data.write(1);
            flag.set(1);
            data.write(2);
        } else if flag.get() == 1 {
            data.read();
        }
    });
}
