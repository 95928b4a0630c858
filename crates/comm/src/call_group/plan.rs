//! Validates a call group as a whole, and prepares its schedule and temporary buffers.

use std::sync::Arc;

use hetu_control::{Direction, P2pOp};
use hetu_core::Result;
use hetu_core::memory::{Scratch, Span};

use super::schedule::{Hazards, P2pPhase, count_phases_through, create_phases, find_hazards};
use super::{CallGroup, CopyDirection};
use crate::communicator::{Communicator, validate_stream};

/// A validated group with its schedule and temporaries. Creating it writes nothing.
pub(super) struct Plan<'a> {
    pub group: &'a CallGroup<'a>,
    pub hazards: Vec<Hazards>,
    pub phases: Vec<P2pPhase>,
    pub comm_ops: Vec<CommOps<'a>>,
    /// By call: the data of a send that a later call overwrites, or of a receive that must not
    /// overtake an earlier one.
    pub temporaries: Vec<Option<Scratch>>,
    /// By call: for a receive from this rank itself, the index of the send.
    pub matching_sends: Vec<Option<usize>>,
}

/// One communicator's sends to and receives from other ranks.
pub(super) struct CommOps<'a> {
    pub comm: &'a Arc<Communicator>,
    pub host: OpList<'a>,
    /// For each host operation, the step of the execution from which it may start.
    pub start_steps: Vec<usize>,
    pub gpu: OpList<'a>,
}

#[derive(Default)]
pub(super) struct OpList<'a> {
    pub ops: Vec<P2pOp<'a>>,
    pub call_indices: Vec<usize>,
}

impl<'a> OpList<'a> {
    fn count_before(&self, call_index: usize) -> usize {
        self.call_indices.partition_point(|&index| index < call_index)
    }

    pub fn get_ops(&self, phase: &P2pPhase) -> &[P2pOp<'a>] {
        &self.ops[self.count_before(phase.calls.start)..self.count_before(phase.calls.end)]
    }
}

pub(super) fn get_launch_step(call_index: usize) -> u32 {
    u32::try_from(call_index + 1).unwrap_or(u32::MAX)
}

impl<'a> Plan<'a> {
    pub fn new(group: &'a CallGroup<'a>) -> Result<Self> {
        let mut comms: Vec<_> = group.calls.iter().map(|(comm, _)| comm).collect();
        comms.sort_unstable_by_key(|comm| Arc::as_ptr(comm));
        comms.dedup_by_key(|comm| Arc::as_ptr(comm));
        let hazards = find_hazards(group);
        let mut plan = Self {
            group,
            phases: create_phases(group, &hazards),
            hazards,
            comm_ops: Vec::new(),
            temporaries: group.calls.iter().map(|_| None).collect(),
            matching_sends: vec![None; group.calls.len()],
        };
        // Any other call can block the host until a peer has received a message of this group.
        let can_defer_launches = (group.calls.iter())
            .all(|(comm, operation)| operation.get_stream().is_some() && comm.is_on_one_device());
        comms.into_iter().try_for_each(|comm| plan.add_communicator(comm, can_defer_launches))?;
        Ok(plan)
    }

    fn add_communicator(
        &mut self,
        comm: &'a Arc<Communicator>,
        can_defer_launches: bool,
    ) -> Result<()> {
        comm.check_usable()?;
        let mut comm_ops = CommOps {
            comm,
            host: OpList::default(),
            start_steps: Vec::new(),
            gpu: OpList::default(),
        };
        let (mut gpu, mut self_ops) = (comm.gpu(), [Vec::new(), Vec::new()]);
        let calls = self.group.calls.iter().enumerate();
        for (index, (_, operation)) in calls.filter(|(_, call)| Arc::ptr_eq(&call.0, comm)) {
            if let Some(stream) = operation.get_stream() {
                validate_stream(stream, *gpu.get_or_insert(stream.gpu()))?;
            }
            let Some(&op) = operation.as_p2p() else { continue };
            let needs_temporary = match op.direction {
                _ if self.group.find_view(op.buffer).is_some() => false,
                Direction::Send => self.hazards[index].has_later_writer,
                Direction::Receive => {
                    self.hazards[index].last_receive.is_some() && op.peer != comm.rank()
                }
            };
            if needs_temporary {
                self.temporaries[index] = Some(Scratch::new(op.stream, op.buffer.len())?);
            }
            let list = match op.stream {
                _ if op.peer == comm.rank() => {
                    self_ops[op.direction as usize].push((index, op.descriptor));
                    continue;
                }
                Some(_) => &mut comm_ops.gpu,
                None => {
                    comm_ops.start_steps.push(self.find_start_step(index, &op));
                    &mut comm_ops.host
                }
            };
            // SAFETY: the plan owns `comm_ops` and `temporaries`, and frees no temporary early.
            let buffer = unsafe { self.get_buffer(index, &op).extend_lifetime() };
            let launch_step = if can_defer_launches { get_launch_step(index) } else { 0 };
            list.ops.push(P2pOp { launch_step, ..op.with_buffer(buffer) });
            list.call_indices.push(index);
        }
        let [sends, receives] = self_ops;
        let get_phase = |index| count_phases_through(&self.phases, Some(index));
        let is_matched = |(send, receive): (&(usize, _), &(usize, _))| {
            send.1 == receive.1 && get_phase(send.0) <= get_phase(receive.0)
        };
        ensure!(
            sends.len() == receives.len() && sends.iter().zip(&receives).all(is_matched),
            "rank {} can send to itself only in a group with the matching receive",
            comm.rank()
        );
        for ((send, _), (receive, _)) in sends.into_iter().zip(receives) {
            self.matching_sends[receive] = Some(send);
        }
        self.comm_ops.push(comm_ops);
        Ok(())
    }

    /// Steps count the calls that have been passed and the phases that have started. A host message
    /// that needs nothing from its phase's start follows only the collectives that it depends on.
    fn find_start_step(&self, index: usize, op: &P2pOp) -> usize {
        let hazards = self.hazards[index];
        let needs_phase = match op.direction {
            Direction::Send => {
                let is_view = self.group.find_view(op.buffer).is_some();
                let has_stale_buffer = is_view && hazards.has_earlier_writer;
                hazards.last_receive.is_some()
                    || has_stale_buffer
                    || self.temporaries[index].is_some()
            }
            Direction::Receive => hazards.has_earlier_send,
        };
        let (call_count, phase_count) = match needs_phase {
            true => {
                let phase_count = count_phases_through(&self.phases, Some(index));
                (self.phases[phase_count - 1].start_index, phase_count)
            }
            false => {
                let call_count = hazards.last_collective.map_or(0, |index| index + 1);
                (call_count, self.phases.partition_point(|phase| phase.start_index < call_count))
            }
        };
        call_count + phase_count
    }

    pub fn iter_communicators(&self) -> impl Iterator<Item = &Arc<Communicator>> {
        self.comm_ops.iter().map(|comm_ops| comm_ops.comm)
    }

    /// The memory that the transport reads or writes for the message at `index`.
    pub fn get_buffer(&self, index: usize, op: &P2pOp<'a>) -> Span<'_> {
        self.temporaries[index].as_ref().map_or(op.buffer, Scratch::span)
    }

    pub fn iter_p2p_ops(
        &self,
        phase: &P2pPhase,
        direction: Direction,
    ) -> impl Iterator<Item = (usize, &P2pOp<'a>)> {
        let ops = phase.calls.clone().map(|index| (index, self.group.calls[index].1.as_p2p()));
        ops.filter_map(move |(index, op)| Some((index, op.filter(|op| op.direction == direction)?)))
    }

    /// Refreshes the buffers of a call's views if an earlier call has written to them, or copies
    /// the call's results from them.
    pub fn copy_views(&self, index: usize, direction: CopyDirection) -> Result<()> {
        let is_current =
            direction == CopyDirection::ToBuffer && !self.hazards[index].has_earlier_writer;
        if self.group.views.is_empty() || is_current {
            return Ok(());
        }
        self.group.copy_call_views(&self.group.calls[index].1, direction)
    }
}
