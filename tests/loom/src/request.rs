//! Races between a request's waiter, a worker, and the threads that unblock or cancel it.

#[path = "../../../crates/comm/src/request/state.rs"]
mod state;

use std::sync::Arc;
use std::time::Duration;

use loom::sync::{Mutex, MutexGuard};
use state::{Phase, RequestState};

use crate::doorbell::{Doorbell, Flag};
use crate::{SharedCell, run_model};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

struct Request {
    /// The task is the value to add to `output`, and the outcome is whether it has run.
    state: RequestState<u64, bool>,
    output: Arc<SharedCell>,
}

impl Default for Request {
    fn default() -> Self {
        Self { state: RequestState::new(7), output: Arc::default() }
    }
}

impl Request {
    fn try_run(&self) {
        if let Some(value) = self.state.try_claim(Phase::Ready) {
            self.output.write(self.output.read() + value);
            self.state.complete(true);
        }
    }

    fn wait_for_phase(&self, phase: Phase) {
        while !self.state.has_reached(phase) {
            self.state.sleep_until(phase, Duration::MAX);
        }
    }

    fn wait_for_outcome(&self) -> bool {
        self.wait_for_phase(Phase::Complete);
        self.state.get_outcome().unwrap()
    }
}

#[test]
fn task_runs_once_on_the_waiter_or_the_worker() {
    run_model(2, 4, |request: &Request, thread| {
        if thread == 1 {
            request.state.advance_to(Phase::Ready);
        }
        request.try_run();
        assert!(request.wait_for_outcome());
        assert_eq!(request.output.read(), 7);
    });
}

#[test]
fn blocked_request_is_either_canceled_or_run() {
    run_model(2, 4, |request: &Request, thread| {
        if thread == 1 {
            request.state.advance_to(Phase::Ready);
            request.try_run();
        } else if request.state.try_claim(Phase::Blocked).is_some() {
            request.state.complete(false);
        }
        let expected = if request.wait_for_outcome() { 7 } else { 0 };
        assert_eq!(request.output.read(), expected);
    });
}

#[test]
fn callback_runs_once_after_the_task_and_before_the_wait_returns() {
    run_model(2, 4, |request: &Request, thread| {
        if thread == 1 {
            request.state.advance_to(Phase::Ready);
            return request.try_run();
        }
        let output = request.output.clone();
        request.state.add_callback(Box::new(move |_| output.write(2 * output.read())));
        assert!(request.wait_for_outcome());
        assert_eq!(request.output.read(), 14);
    });
}

/// Another thread can complete posted messages before their request is marked as issued.
#[test]
fn late_issue_does_not_undo_completion() {
    run_model(3, 2, |request: &Request, thread| match thread {
        0 => {
            request.wait_for_phase(Phase::Issued);
            assert!(request.wait_for_outcome());
        }
        1 => request.state.advance_to(Phase::Issued),
        _ => request.state.complete(true),
    });
}
