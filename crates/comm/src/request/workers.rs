//! The process's worker threads. A job may block on other ranks, so each gets its own thread.
//!
//! Waking a thread costs more than a small collective. So while jobs keep arriving, one worker polls
//! the queue and submission makes no system call; a job that its waiter has run by then is dropped.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};

use hetu_core::os::fork::{self, AfterFork, ForkSide};
use hetu_core::os::{self, lock};

/// How long a job is left to its waiter.
const START_DELAY: Duration = Duration::from_micros(30);
const QUEUE_POLL_INTERVAL: Duration = Duration::from_micros(150);
/// An idle worker exits after this time.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

pub trait Job: Send + Sync {
    /// Whether another thread has taken over the job.
    fn is_obsolete(&self) -> bool {
        false
    }

    fn run_job(self: Arc<Self>);
}

struct Pool {
    /// Each with the time from which a worker may run it.
    jobs: VecDeque<(Instant, Arc<dyn Job>)>,
    has_new_jobs: bool,
    /// The workers that will check the queue without being woken.
    polling_count: usize,
    idle_count: usize,
    /// The wake-ups that no idle worker has consumed yet.
    wakeup_count: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool::EMPTY);
static WAKEUP: Condvar = Condvar::new();

/// Queues a job that the caller may be about to wait for.
pub fn submit_job(job: Arc<dyn Job>) {
    queue_job(job, Instant::now() + START_DELAY);
}

/// Queues a job without a delay, so that a worker runs a chain of requests without a pause.
pub(super) fn submit_due_job(job: Arc<dyn Job>) {
    queue_job(job, Instant::now());
}

fn queue_job(job: Arc<dyn Job>, due_at: Instant) {
    static FORK_HOOK: Once = Once::new();
    FORK_HOOK.call_once(|| fork::register_hook(reset_pool_in_child));
    let mut pool = lock(&POOL);
    pool.remove_obsolete_jobs();
    pool.jobs.push_back((due_at, job));
    pool.has_new_jobs = true;
    pool.ensure_polling_worker();
}

fn reset_pool_in_child() -> AfterFork {
    let mut pool = lock(&POOL);
    Box::new(move |side| {
        if side == ForkSide::Child {
            std::mem::forget(std::mem::replace(&mut *pool, Pool::EMPTY));
        }
    })
}

impl Pool {
    const EMPTY: Self = Self {
        jobs: VecDeque::new(),
        has_new_jobs: false,
        polling_count: 0,
        idle_count: 0,
        wakeup_count: 0,
    };

    fn remove_obsolete_jobs(&mut self) {
        while self.jobs.pop_front_if(|(_, job)| job.is_obsolete()).is_some() {}
    }

    fn ensure_polling_worker(&mut self) {
        if self.polling_count > 0 {
            return;
        }
        if self.idle_count > 0 {
            self.idle_count -= 1;
            self.wakeup_count += 1;
            WAKEUP.notify_one();
        } else if let Err(cause) = os::spawn_thread("hetu-worker", run_worker) {
            // The job stays queued for its waiter, or for a worker that finishes another.
            return os::print_diagnostic(&cause);
        }
        self.polling_count += 1;
    }
}

fn run_worker() {
    let mut pool = lock(&POOL);
    loop {
        pool.remove_obsolete_jobs();
        if let Some((_, job)) = pool.jobs.pop_front_if(|(due_at, _)| *due_at <= Instant::now()) {
            pool.polling_count -= 1;
            pool.remove_obsolete_jobs();
            if !pool.jobs.is_empty() {
                pool.ensure_polling_worker();
            }
            drop(pool);
            job.run_job();
            pool = lock(&POOL);
            pool.polling_count += 1;
        } else if pool.polling_count == 1
            && (std::mem::take(&mut pool.has_new_jobs) || !pool.jobs.is_empty())
        {
            drop(pool);
            std::thread::sleep(QUEUE_POLL_INTERVAL);
            pool = lock(&POOL);
        } else {
            let Some(guard) = wait_for_wakeup(pool) else { return };
            pool = guard;
        }
    }
}

/// Returns `None` if the worker must exit.
fn wait_for_wakeup(mut pool: MutexGuard<'static, Pool>) -> Option<MutexGuard<'static, Pool>> {
    pool.polling_count -= 1;
    pool.idle_count += 1;
    let result = WAKEUP.wait_timeout_while(pool, IDLE_TIMEOUT, |pool| pool.wakeup_count == 0);
    let mut pool = result.unwrap_or_else(PoisonError::into_inner).0;
    if pool.wakeup_count == 0 {
        pool.idle_count -= 1;
        return None;
    }
    pool.wakeup_count -= 1;
    Some(pool)
}
