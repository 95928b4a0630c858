//! Orders a group's calls by the memory that they share.
//!
//! Collectives run in program order. Consecutive sends and receives form a *phase*, which starts as
//! early as its data allows and progresses during later collectives. A phase is awaited only when
//! a call needs what it receives, so a group cannot deadlock if its calls in program order do not.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use hetu_control::Direction;

use super::{CallGroup, Operation};
use crate::region::find_conflicts;

/// How a call's buffers relate to those of the other calls. Indices are of calls.
#[derive(Clone, Copy, Default)]
pub(super) struct Hazards {
    /// The last earlier collective that must finish first.
    pub last_collective: Option<usize>,
    /// The last earlier receive into one of the buffers.
    pub last_receive: Option<usize>,
    pub has_earlier_send: bool,
    pub has_earlier_writer: bool,
    pub has_later_writer: bool,
}

pub(super) struct P2pPhase {
    /// The calls from its first message to its last.
    pub calls: Range<usize>,
    /// It starts before the call with this index.
    pub start_index: usize,
    /// How many phases must finish before it starts.
    pub awaited_count: usize,
}

/// The last calls that have accessed a region.
#[derive(Clone, Copy, Default)]
struct AccessHistory {
    collective_read: Option<usize>,
    collective_write: Option<usize>,
    receive: Option<usize>,
    is_sent: bool,
}

pub(super) fn find_hazards(group: &CallGroup) -> Vec<Hazards> {
    let mut hazards = vec![Hazards::default(); group.calls.len()];
    if group.calls.len() == 1 {
        return hazards;
    }
    let (mut region_ids, mut regions, mut last_writers) = (HashMap::new(), Vec::new(), Vec::new());
    let mut accesses = Vec::new();
    for (index, (_, operation)) in group.calls.iter().enumerate() {
        for access in operation.get_accesses() {
            let region = group.get_region(access.span);
            let id = *region_ids.entry(region).or_insert_with_key(|region| {
                regions.push(region.clone());
                last_writers.push(None);
                regions.len() - 1
            });
            last_writers[id] = last_writers[id].max(access.is_write.then_some(index));
            accesses.push((index, id, access.is_write));
        }
    }
    let is_written: Vec<bool> = last_writers.iter().map(Option::is_some).collect();
    let conflicts = find_conflicts(&regions, &is_written);
    let mut histories = vec![AccessHistory::default(); regions.len()];
    for call_accesses in accesses.chunk_by(|left, right| left.0 == right.0) {
        let (index, call_hazards) = (call_accesses[0].0, &mut hazards[call_accesses[0].0]);
        for &(_, id, is_write) in call_accesses {
            for &other in conflicts[id].iter().chain([&id]) {
                let AccessHistory { collective_read, collective_write, receive, is_sent } =
                    histories[other];
                let collective = collective_write.max(collective_read.filter(|_| is_write));
                call_hazards.last_collective = call_hazards.last_collective.max(collective);
                call_hazards.last_receive = call_hazards.last_receive.max(receive);
                call_hazards.has_earlier_send |= is_sent;
                call_hazards.has_earlier_writer |= collective_write.or(receive).is_some();
                call_hazards.has_later_writer |= last_writers[other] > Some(index);
            }
        }
        for &(_, id, is_write) in call_accesses {
            match (&group.calls[index].1, is_write) {
                (Operation::P2p(_), false) => histories[id].is_sent = true,
                (Operation::P2p(_), true) => histories[id].receive = Some(index),
                (_, false) => histories[id].collective_read = Some(index),
                (_, true) => histories[id].collective_write = Some(index),
            }
        }
    }
    hazards
}

/// The number of phases up to the one that holds the message at `index`.
pub(super) fn count_phases_through(phases: &[P2pPhase], index: Option<usize>) -> usize {
    phases.partition_point(|phase| Some(phase.calls.start) <= index)
}

pub(super) fn create_phases(group: &CallGroup, hazards: &[Hazards]) -> Vec<P2pPhase> {
    let mut phases: Vec<P2pPhase> = Vec::new();
    // The phases that a collective has awaited, which no later message can join.
    let mut closed_count = 0;
    // The first GPU collective initializes the GPU transport, so no phase precedes it.
    let (mut last_initialization, mut initialized_comms) = (None, Vec::new());
    for (index, ((comm, operation), hazards)) in group.calls.iter().zip(hazards).enumerate() {
        let needed_count = count_phases_through(&phases, hazards.last_receive);
        let Some(op) = operation.as_p2p() else {
            closed_count = closed_count.max(needed_count);
            let is_uninitialized =
                comm.gpu().is_none() && !initialized_comms.contains(&Arc::as_ptr(comm));
            if is_uninitialized && operation.get_stream().is_some() {
                initialized_comms.push(Arc::as_ptr(comm));
                last_initialization = Some(index);
            }
            continue;
        };
        // A second receive into a buffer goes through a temporary instead of waiting.
        let is_send = op.direction == Direction::Send;
        let awaited_count = if is_send { needed_count } else { 0 };
        let awaited_end = phases[..awaited_count].last().map_or(0, |phase| phase.calls.end);
        let last_collective = hazards.last_collective.max(op.stream.and(last_initialization));
        let start_index = last_collective.map_or(0, |index| index + 1).max(awaited_end);
        let is_open = phases.len() > closed_count;
        match phases.last_mut() {
            Some(phase)
                if is_open
                    && start_index <= phase.calls.start
                    && awaited_count <= phase.awaited_count =>
            {
                phase.calls.end = index + 1;
                phase.start_index = phase.start_index.max(start_index);
            }
            previous => {
                let (previous_start, previous_awaited_count) =
                    previous.map_or((0, 0), |phase| (phase.start_index, phase.awaited_count));
                phases.push(P2pPhase {
                    calls: index..index + 1,
                    start_index: start_index.max(previous_start),
                    awaited_count: awaited_count.max(previous_awaited_count),
                });
            }
        }
    }
    phases
}
