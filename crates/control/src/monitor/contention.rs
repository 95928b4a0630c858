//! Decides whether a wait should yield before it sleeps.
//!
//! A yield is cheap while the CPU's other threads yield too. One that computes keeps the CPU for a
//! whole time slice, whereas a sleeping thread preempts it when it is woken.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Less than the scheduler's time slice, and far more than a wake-up costs.
const SLOW_YIELD_DURATION: Duration = Duration::from_millis(1);
/// This many slow yields show contention. Fewer also occur when a peer on this CPU briefly computes.
const MIN_SLOW_YIELD_COUNT: u32 = 6;
/// This many consecutive fast yields restart the count. Slow ones are then preemptions that sleeping
/// would not avoid, such as by another cgroup.
const MAX_FAST_YIELD_COUNT: u32 = 16;
/// How long a thread does not yield after it has detected contention.
const BACKOFF_DURATION: Duration = Duration::from_millis(200);

thread_local! {
    static DETECTOR: Cell<ContentionDetector> = Cell::default();
}

#[derive(Clone, Copy, Default)]
struct ContentionDetector {
    slow_yield_count: u32,
    /// Since the last slow yield.
    fast_yield_count: u32,
    contended_until: Option<Instant>,
}

impl ContentionDetector {
    fn is_contended(&self, now: Instant) -> bool {
        self.contended_until.is_some_and(|end| now < end)
    }

    fn record_yield(&mut self, start: Instant, end: Instant) {
        if end - start < SLOW_YIELD_DURATION {
            self.fast_yield_count = self.fast_yield_count.saturating_add(1);
            return;
        }
        let is_frequent = std::mem::take(&mut self.fast_yield_count) < MAX_FAST_YIELD_COUNT;
        self.slow_yield_count =
            if is_frequent { self.slow_yield_count.saturating_add(1) } else { 1 };
        if self.slow_yield_count >= MIN_SLOW_YIELD_COUNT {
            self.contended_until = Some(end + BACKOFF_DURATION);
        }
    }
}

/// Yields and returns true, unless this thread's recent yields have been slow.
pub fn try_yield(now: Instant) -> bool {
    let mut detector = DETECTOR.get();
    if detector.is_contended(now) {
        return false;
    }
    std::thread::yield_now();
    detector.record_yield(now, Instant::now());
    DETECTOR.set(detector);
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_frequent_slow_yields_suspend_yielding() {
        let (mut detector, mut now) = (ContentionDetector::default(), Instant::now());
        let is_contended_after = |fast_yield_count| {
            now += BACKOFF_DURATION;
            assert!(!detector.is_contended(now));
            (0..fast_yield_count).for_each(|_| detector.record_yield(now, now));
            detector.record_yield(now - SLOW_YIELD_DURATION, now);
            detector.is_contended(now)
        };
        let results = [0, 0, 0, 100, 3, 0, 15, 0, 0, 0, 16].map(is_contended_after);
        assert_eq!(results.map(u8::from), [0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0]);
    }
}
