//! Posts a plan's host messages as their steps are reached, and waits for its phases.

use std::cmp::Reverse;
use std::collections::HashMap;

use hetu_control::{ANY_SOURCE, Direction, P2pOp, run_with_background_task};
use hetu_core::{Error, Result};

use super::plan::{CommOps, Plan};
use super::schedule::count_phases_through;
use crate::transport::mailbox::{Mailbox, MessageBatch, PanicGuard};

/// One communicator's host messages.
struct CommMessages<'a> {
    mailbox: PanicGuard<'a>,
    /// By phase.
    batches: Vec<MessageBatch>,
    /// Each with its start step and its phase. The next to be posted is the last.
    unposted: Vec<(usize, usize, P2pOp<'a>)>,
    has_receives: bool,
}

/// After an error, [`Self::fail_messages`] must be called before it is dropped.
pub(super) struct HostMessages<'a> {
    comms: Vec<CommMessages<'a>>,
    step: usize,
}

impl<'a> HostMessages<'a> {
    pub fn new(plan: &'a Plan<'a>) -> Self {
        let comms = plan.comm_ops.iter().filter(|comm_ops| !comm_ops.host.ops.is_empty());
        Self { comms: comms.map(|comm_ops| CommMessages::new(plan, comm_ops)).collect(), step: 0 }
    }

    pub fn advance_step(&mut self) -> Result<()> {
        self.step += 1;
        self.post_due_messages()
    }

    pub fn post_due_messages(&mut self) -> Result<()> {
        for CommMessages { mailbox, batches, unposted, has_receives } in &mut self.comms {
            while let Some((_, phase, op)) = unposted.pop_if(|entry| entry.0 <= self.step) {
                // SAFETY: the execution waits for every phase, or fails the mailbox, before it
                // drops `self` and the plan.
                unsafe { mailbox.0.post_blocking(&op, &batches[phase], *has_receives) }?;
            }
        }
        Ok(())
    }

    /// Advances the posted messages, and returns whether any has advanced.
    pub fn make_progress(&self) -> Result<bool> {
        let mut mailboxes = self.iter_mailboxes();
        mailboxes.try_fold(false, |has_advanced, it| Ok(it.make_progress()? || has_advanced))
    }

    pub fn wait_for_phase(&self, phase_index: usize) -> Result<()> {
        let wait_for_batches = || {
            let mut comms = self.comms.iter();
            comms.try_for_each(|comm| comm.mailbox.0.wait_for_batch(&comm.batches[phase_index]))
        };
        match self.comms.len() {
            0 | 1 => wait_for_batches(),
            _ => run_with_background_task(&mut || self.make_progress(), wait_for_batches),
        }
    }

    pub fn fail_messages(&self, cause: &Error) {
        self.iter_mailboxes().for_each(|mailbox| mailbox.fail_messages(cause));
    }

    fn iter_mailboxes(&self) -> impl Iterator<Item = &Mailbox> {
        self.comms.iter().map(|comm| comm.mailbox.0)
    }
}

impl<'a> CommMessages<'a> {
    fn new(plan: &Plan, CommOps { comm, host, start_steps, .. }: &'a CommOps<'a>) -> Self {
        let has_any_source = host.ops.iter().any(|op| op.peer == ANY_SOURCE);
        // A message is not posted before an earlier one that it could overtake.
        let mut last_steps = HashMap::new();
        let mut unposted = Vec::with_capacity(host.ops.len());
        for ((op, &start_step), &index) in host.ops.iter().zip(start_steps).zip(&host.call_indices)
        {
            let is_ambiguous = has_any_source && op.direction == Direction::Receive;
            let endpoint = (op.direction as usize, if is_ambiguous { ANY_SOURCE } else { op.peer });
            let step: &mut usize = last_steps.entry(endpoint).or_default();
            *step = start_step.max(*step);
            unposted.push((*step, count_phases_through(&plan.phases, Some(index)) - 1, *op));
        }
        unposted.reverse();
        unposted.sort_by_key(|entry| Reverse(entry.0));
        let batches = plan.phases.iter().map(|phase| MessageBatch::new(host.get_ops(phase).len()));
        Self {
            mailbox: PanicGuard(comm.mailbox()),
            batches: batches.collect(),
            unposted,
            has_receives: host.ops.iter().any(|op| op.direction == Direction::Receive),
        }
    }
}
