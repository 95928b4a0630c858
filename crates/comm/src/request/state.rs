//! The state machine of a request. `tests/loom` checks it under the C11 memory model.

use std::time::Duration;

use super::{Doorbell, Flag, Mutex, lock};

/// A request passes through these in order, and may skip some.
#[derive(Clone, Copy)]
pub enum Phase {
    /// An earlier request must advance first.
    Blocked,
    /// A worker or a waiter may claim its task.
    Ready,
    Running,
    /// Its messages are posted, or its GPU work is queued.
    Issued,
    /// It has an outcome, and its callback has returned.
    Complete,
}

pub type Callback<Outcome> = Box<dyn FnOnce(&Outcome) + Send>;

pub struct RequestState<Task, Outcome> {
    /// Written with `slots` locked.
    phase: Flag,
    /// Rings when the request is issued or complete.
    doorbell: Doorbell,
    slots: Mutex<Slots<Task, Outcome>>,
}

struct Slots<Task, Outcome> {
    task: Option<Task>,
    outcome: Option<Outcome>,
    callbacks: Vec<Callback<Outcome>>,
}

impl<Task, Outcome: Clone> RequestState<Task, Outcome> {
    pub fn new(task: Task) -> Self {
        let slots = Slots { task: Some(task), outcome: None, callbacks: Vec::new() };
        Self { phase: Flag::default(), doorbell: Doorbell::default(), slots: Mutex::new(slots) }
    }

    #[inline]
    pub fn has_reached(&self, phase: Phase) -> bool {
        self.phase.get() >= phase as u64
    }

    /// Does nothing if the request is past `phase`.
    pub fn advance_to(&self, phase: Phase) {
        let slots = lock(&self.slots);
        self.phase.set(self.phase.get().max(phase as u64));
        drop(slots);
        if self.has_reached(Phase::Issued) {
            self.doorbell.ring();
        }
    }

    /// Returns the task if the request is in `phase`, to one caller, who must have it completed.
    pub fn try_claim(&self, phase: Phase) -> Option<Task> {
        let is_in_phase = || self.phase.get() == phase as u64;
        let mut slots = is_in_phase().then(|| lock(&self.slots)).filter(|_| is_in_phase())?;
        self.phase.set(Phase::Running as u64);
        slots.task.take()
    }

    /// Stores the outcome, runs the callbacks, and then releases the waiters.
    pub fn complete(&self, outcome: Outcome) {
        let mut slots = lock(&self.slots);
        slots.outcome = Some(outcome.clone());
        let callbacks = std::mem::take(&mut slots.callbacks);
        drop(slots);
        callbacks.into_iter().for_each(|callback| callback(&outcome));
        self.advance_to(Phase::Complete);
    }

    /// Runs `callback` on completion, or now if the request has an outcome.
    pub fn add_callback(&self, callback: Callback<Outcome>) {
        let mut slots = lock(&self.slots);
        let Some(outcome) = slots.outcome.clone() else { return slots.callbacks.push(callback) };
        drop(slots);
        callback(&outcome);
    }

    pub fn get_outcome(&self) -> Option<Outcome> {
        self.has_reached(Phase::Complete).then(|| lock(&self.slots).outcome.clone()).flatten()
    }

    /// Sleeps unless the request has reached `phase`. It may return earlier than `timeout`.
    pub fn sleep_until(&self, phase: Phase, timeout: Duration) {
        let token = self.doorbell.arm();
        if !self.has_reached(phase) {
            self.doorbell.sleep(token, timeout);
        }
    }
}
