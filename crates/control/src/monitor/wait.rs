//! The wait for another rank. It spins, then yields, then sleeps, and runs a [`StallMonitor`].

use std::time::{Duration, Instant};

use hetu_core::Result;
use hetu_core::os::doorbell::{Doorbell, WaitToken};

use super::background::poll_background_task;
use super::contention::try_yield;
use super::stall::{StallInfo, StallMonitor};
use crate::group::Group;

/// The interval between the stall checks of a wait.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How a wait uses the CPU before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitPolicy {
    /// Spins, then yields. For ranks that each have a dedicated CPU.
    Spin,
    /// Yields, since the awaited rank may need this CPU.
    Yield,
    /// Sleeps almost immediately. For ranks that share a CPU quota, or where latency is irrelevant.
    Sleep,
}

/// Call [`Wait::back_off`] each time the awaited condition is false, or let
/// [`Wait::wait_until_complete`] run the loop.
pub struct Wait<'a> {
    group: &'a Group,
    policy: WaitPolicy,
    /// Rings when the condition may have changed. Without one, the wait polls.
    doorbell: Option<&'a Doorbell>,
    spin_count: u32,
    slow_path: Option<SlowPath>,
}

/// The state of a wait that has stopped spinning.
struct SlowPath {
    monitor: StallMonitor,
    elapsed_at_last_check: Duration,
    token: Option<WaitToken>,
}

impl<'a> Wait<'a> {
    #[inline]
    pub fn new(group: &'a Group, policy: WaitPolicy, doorbell: Option<&'a Doorbell>) -> Self {
        Self { group, policy, doorbell, spin_count: 0, slow_path: None }
    }

    /// Restarts the back-off and the timeouts. Call it when the operation has made progress.
    #[inline]
    pub fn reset(&mut self) {
        (self.spin_count, self.slow_path) = (0, None);
    }

    /// Spins, yields or sleeps once. `describe_stall` is called once in each [`POLL_INTERVAL`].
    #[inline(always)]
    pub fn back_off(&mut self, describe_stall: impl FnOnce() -> StallInfo) -> Result<()> {
        // The first spins omit the pause instruction, whose latency equals a peer's response time.
        const UNPAUSED_SPIN_COUNT: u32 = 200;
        const MAX_SPIN_COUNT: u32 = 600;
        if self.policy == WaitPolicy::Spin && self.spin_count < MAX_SPIN_COUNT {
            self.spin_count += 1;
            if self.spin_count > UNPAUSED_SPIN_COUNT {
                std::hint::spin_loop();
            }
            return Ok(());
        }
        let group = self.group;
        match self.yield_or_sleep()? {
            Some(monitor) => monitor.check_stall(group, &describe_stall()),
            None => Ok(()),
        }
    }

    /// Calls `poll_stall` until it returns `None`. Returns false if `time_limit` passes first, which
    /// is not an error; `Duration::MAX` is no limit. The group's timeouts apply regardless.
    ///
    /// A failed group ends every wait with its error; use `os::poll_with_timeout` after a failure.
    pub fn wait_until_complete(
        mut self,
        time_limit: Duration,
        mut poll_stall: impl FnMut() -> Result<Option<StallInfo>>,
    ) -> Result<bool> {
        let started_at = Instant::now();
        while let Some(stall) = poll_stall()? {
            if started_at.elapsed() >= time_limit {
                return Ok(false);
            }
            self.back_off(|| stall)?;
        }
        Ok(true)
    }

    /// Whether the wait has lasted so long that the awaited rank has probably not entered its call.
    #[inline]
    pub fn is_stalled(&self) -> bool {
        const STALL_THRESHOLD: Duration = Duration::from_micros(100);
        self.slow_path.as_ref().is_some_and(|slow_path| {
            slow_path.token.is_some() || slow_path.monitor.elapsed() >= STALL_THRESHOLD
        })
    }

    /// Returns the monitor if a stall check is due.
    #[cold]
    fn yield_or_sleep(&mut self) -> Result<Option<&mut StallMonitor>> {
        let background_progress = poll_background_task()?;
        let slow_path = self.slow_path.get_or_insert_with(|| SlowPath {
            monitor: StallMonitor::start(),
            elapsed_at_last_check: Duration::ZERO,
            token: None,
        });
        let (elapsed, now) = (slow_path.monitor.elapsed(), Instant::now());
        // A futex wake-up takes tens of microseconds, which is negligible after 2 ms.
        let yield_duration =
            Duration::from_micros(if self.policy == WaitPolicy::Sleep { 30 } else { 2000 });
        // A background task does not ring the doorbell, so it has to be polled.
        match self.doorbell.filter(|_| background_progress.is_none()) {
            _ if background_progress == Some(true) => {}
            None if elapsed < yield_duration => std::thread::yield_now(),
            Some(_) if elapsed < yield_duration && try_yield(now) => {}
            // The caller checks its condition between `arm` and `sleep`.
            Some(doorbell) => match slow_path.token.take() {
                Some(token) => doorbell.sleep(token, POLL_INTERVAL),
                None => slow_path.token = Some(doorbell.arm()),
            },
            None => std::thread::sleep((elapsed / 16).min(POLL_INTERVAL)),
        }
        Ok((elapsed >= slow_path.elapsed_at_last_check + POLL_INTERVAL).then(|| {
            slow_path.elapsed_at_last_check = elapsed;
            &mut slow_path.monitor
        }))
    }
}

#[cfg(test)]
mod tests {
    use hetu_core::ErrorKind;

    use super::*;
    use crate::timeouts::Timeouts;

    fn wait_for_rank_one(group: &Group, time_limit: Duration) -> Result<bool> {
        Wait::new(group, WaitPolicy::Sleep, None)
            .wait_until_complete(time_limit, || Ok(Some(StallInfo::new("barrier", vec![1]))))
    }

    #[test]
    fn subgroup_timeout_is_independent_of_its_parent() {
        let parent = Group::create_unconnected(0, 2, "test", Timeouts::default());
        let timeouts = Timeouts { timeout: Duration::from_millis(1), ..Timeouts::default() };
        let subgroup = parent.create_duplicate(timeouts).unwrap();
        let error = wait_for_rank_one(&subgroup, Duration::MAX).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Timeout);
        assert!(error.message.ends_with("for rank 1 in barrier of a new group (test)"), "{error}");
        assert!(!wait_for_rank_one(&parent, 3 * POLL_INTERVAL).unwrap());
    }
}
