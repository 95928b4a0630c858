//! Runs a plan's collectives and its phases of sends and receives.

use std::collections::VecDeque;

use hetu_control::{Direction, TagSpace, run_with_background_task};
use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::copy_span;

use super::host_messages::HostMessages;
use super::plan::{CommOps, Plan, get_launch_step};
use super::schedule::{P2pPhase, count_phases_through};
use super::{CopyDirection, Operation};
use crate::transport::gpu::{PendingExchange, start_exchange};

pub(super) fn run_plan(plan: &Plan, on_issued: &dyn Fn()) -> Result<()> {
    let operations = || plan.group.calls.iter().map(|(_, operation)| operation);
    let has_collectives = operations().any(|operation| operation.as_p2p().is_none());
    if plan.comm_ops.iter().any(|comm_ops| !comm_ops.gpu.ops.is_empty()) {
        // Loading a kernel can wait for queued work, such as a phase that waits for that kernel.
        operations().try_for_each(Operation::load_kernel)?;
    }
    let mut execution = Execution {
        plan,
        has_concurrency: has_collectives || plan.phases.len() > 1,
        host_messages: HostMessages::new(plan),
        in_flight: VecDeque::new(),
        finished_phase_count: 0,
    };
    let result = execution.start_calls().and_then(|()| {
        on_issued();
        execution.finish_phases(plan.phases.len())
    });
    let result = result.inspect_err(|cause| execution.host_messages.fail_messages(cause));
    // After an error too, the callers' streams must wait for the work that uses their arrays.
    execution.in_flight.into_iter().for_each(|pending| _ = pending.finish());
    result
}

struct Execution<'a> {
    plan: &'a Plan<'a>,
    /// Whether other calls may be queued while a phase is in flight.
    has_concurrency: bool,
    host_messages: HostMessages<'a>,
    /// The GPU messages of the phases that have started but not finished.
    in_flight: VecDeque<PendingExchange>,
    finished_phase_count: usize,
}

impl Execution<'_> {
    /// Runs the collectives and starts every phase.
    fn start_calls(&mut self) -> Result<()> {
        let plan = self.plan;
        self.host_messages.post_due_messages()?;
        let mut phases = plan.phases.iter().peekable();
        for (index, (_, operation)) in plan.group.calls.iter().enumerate() {
            while let Some(phase) = phases.next_if(|phase| phase.start_index <= index) {
                self.finish_phases(phase.awaited_count)?;
                self.start_phase(phase)?;
            }
            if operation.as_p2p().is_none() {
                self.run_collective(index)?;
            }
            self.host_messages.advance_step()?;
        }
        Ok(())
    }

    fn run_collective(&mut self, index: usize) -> Result<()> {
        let plan = self.plan;
        let (comm, operation) = &plan.group.calls[index];
        self.finish_phases(count_phases_through(&plan.phases, plan.hazards[index].last_receive))?;
        launch_through_step(&mut self.in_flight, get_launch_step(index))?;
        plan.copy_views(index, CopyDirection::ToBuffer)?;
        for (pending, phase) in
            self.in_flight.iter_mut().zip(&plan.phases[self.finished_phase_count..])
        {
            if phase.calls.start < index {
                pending.post_deferred()?;
            }
        }
        if plan.phases.is_empty() {
            operation.run(comm)?;
        } else {
            let mut advance_messages = || {
                launch_through_step(&mut self.in_flight, u32::MAX)?;
                self.host_messages.make_progress()
            };
            run_with_background_task(&mut advance_messages, || operation.run(comm))?;
        }
        plan.copy_views(index, CopyDirection::ToView)
    }

    fn start_phase(&mut self, phase: &P2pPhase) -> Result<()> {
        let plan = self.plan;
        for (index, send) in plan.iter_p2p_ops(phase, Direction::Send) {
            plan.copy_views(index, CopyDirection::ToBuffer)?;
            if let Some(temporary) = &plan.temporaries[index] {
                copy_span(send.buffer, temporary.span(), send.stream)?;
            }
        }
        let mut gpu_batches = Vec::new();
        self.host_messages.advance_step()?;
        for CommOps { comm, gpu, .. } in &plan.comm_ops {
            let ops = gpu.get_ops(phase);
            if let Some(stream) = ops.first().and_then(|op| op.stream) {
                let transport = comm.get_or_init_gpu_transport(stream, None)?;
                ops.iter().try_for_each(|op| comm.log_gpu_p2p(transport, op))?;
                gpu_batches.push((transport, ops));
            }
        }
        self.in_flight.push_back(start_exchange(
            TagSpace::P2p,
            &gpu_batches,
            self.has_concurrency,
        )?);
        Ok(())
    }

    /// Finishes the first `phase_count` phases, in order.
    fn finish_phases(&mut self, phase_count: usize) -> Result<()> {
        let plan = self.plan;
        for phase in plan.phases.iter().take(phase_count).skip(self.finished_phase_count) {
            self.finished_phase_count += 1;
            self.in_flight.pop_front().expect("a phase starts before it is awaited").finish()?;
            self.host_messages.wait_for_phase(self.finished_phase_count - 1)?;
            for (index, receive) in plan.iter_p2p_ops(phase, Direction::Receive) {
                if let Some(send_index) = plan.matching_sends[index] {
                    let send = plan.group.calls[send_index]
                        .1
                        .as_p2p()
                        .expect("`matching_sends` refers to sends");
                    wait_for_stream(receive.stream, send.stream)?;
                    copy_span(plan.get_buffer(send_index, send), receive.buffer, receive.stream)?;
                    wait_for_stream(send.stream, receive.stream)?;
                } else if let Some(temporary) = &plan.temporaries[index] {
                    copy_span(temporary.span(), receive.buffer, receive.stream)?;
                }
                plan.copy_views(index, CopyDirection::ToView)?;
            }
        }
        Ok(())
    }
}

fn launch_through_step(in_flight: &mut VecDeque<PendingExchange>, step: u32) -> Result<()> {
    in_flight.iter_mut().try_for_each(|pending| pending.launch_through_step(step))
}

fn wait_for_stream(stream: Option<Stream>, other: Option<Stream>) -> Result<()> {
    stream.zip(other).map_or(Ok(()), |(stream, other)| stream.wait_stream(other))
}
