//! The key-value store that a program supplies for a rendezvous.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use hetu_core::{Result, os};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::group::Group;

/// Every value that a rendezvous stores is shorter than this.
pub const MAX_VALUE_BYTES: usize = 4096;

/// A store that all ranks share. An error is the text of its cause. A call should fail once
/// `timeout` has elapsed; `Duration::MAX` is no limit.
pub trait KeyValueStore {
    /// Replaces any earlier value of `key`.
    fn set(&self, key: &str, value: &str, timeout: Duration) -> Result<(), String>;

    /// Only called for a key that this rank has set, so it never has to wait for one.
    fn get(&self, key: &str, timeout: Duration) -> Result<String, String>;
}

/// Stores typed values, and reports a call that does not return.
pub(super) struct MonitoredStore<'a> {
    store: &'a dyn KeyValueStore,
    timeout: Duration,
    /// Carries the description of each call when it starts, and `None` when it returns.
    call_sender: mpsc::Sender<Option<String>>,
}

impl<'a> MonitoredStore<'a> {
    pub fn new(store: &'a dyn KeyValueStore, group: &Group) -> Result<Self> {
        let limit = group.timeouts().warn_after.min(group.timeouts().timeout);
        let (rank, label) = (group.rank(), group.format_label());
        let (call_sender, call_receiver) = mpsc::channel();
        os::spawn_thread("hetu-store-call", move || {
            while let Ok(message) = call_receiver.recv() {
                if let Some(call) = message
                    && call_receiver.recv_timeout(limit) == Err(RecvTimeoutError::Timeout)
                {
                    os::print_diagnostic(&format_args!(
                        "rank {rank} has waited {:.1} s for {call} to return, in initialization \
                         of {label}",
                        limit.as_secs_f32()
                    ));
                }
            }
        })?;
        Ok(Self { store, timeout: group.timeouts().timeout, call_sender })
    }

    pub fn write_value(&self, key: &str, value: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(value).expect("serializing a record is infallible");
        self.run_call("set", key, || self.store.set(key, &text, self.timeout))
    }

    /// Makes [`Self::read_value`] return `None` until another rank writes `key`.
    pub fn clear_value(&self, key: &str) -> Result<()> {
        self.write_value(key, &None::<()>)
    }

    pub fn read_value<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let text = self.run_call("get", key, || self.store.get(key, self.timeout))?;
        serde_json::from_str(&text).map_err(|_| {
            error!(
                System,
                "the store's get({key:?}) returned {text:?}; expected the last value that a rank \
                 of this version has set"
            )
        })
    }

    fn run_call<T>(
        &self,
        method: &str,
        key: &str,
        call: impl FnOnce() -> Result<T, String>,
    ) -> Result<T> {
        let description = format!("the store's {method}({key:?})");
        let _ = self.call_sender.send(Some(description.clone()));
        let started_at = Instant::now();
        let result = call();
        let _ = self.call_sender.send(None);
        result.map_err(|cause| match started_at.elapsed() {
            elapsed if elapsed >= self.timeout => error!(
                Timeout,
                "the timeout expired: {description} has not returned within {:.1} s",
                self.timeout.as_secs_f32()
            ),
            _ => error!(System, "{description} failed: {cause}"),
        })
    }
}
