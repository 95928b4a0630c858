//! A sparse call as a whole, which runs now or as a request.

use std::sync::Arc;

use hetu_comm::{Communicator, CustomCall, CustomCallKind, Request};
use hetu_control::Direction;
use hetu_core::Result;
use hetu_core::device::Stream;

use crate::args::{SparseArgs, SparseDescriptor};
use crate::collectives::run_collective;
use crate::p2p::{run_p2p, validate_input_count};

pub enum SparseCallKind {
    Collective(Result<SparseDescriptor>),
    Messages { directions: &'static [Direction], peer: usize, tag: u32 },
}

pub struct SparseCall {
    pub kind: SparseCallKind,
    /// The stream of `args`, also if they are an error.
    pub stream: Option<Stream>,
    pub args: Result<SparseArgs<'static>>,
}

impl SparseCall {
    /// Blocks. A rank whose arguments are an error takes part too, to report that to its peers.
    pub fn run(self, comm: &Arc<Communicator>) -> Result<()> {
        self.describe_usage(comm).wait_for_dependencies()?;
        self.run_steps(comm)
    }

    /// If the arguments are invalid, nothing starts.
    pub fn start(mut self, comm: &Arc<Communicator>) -> Result<Arc<Request>> {
        let (args, size) = (self.args.as_mut().map_err(|error| error.clone())?, comm.size());
        match &self.kind {
            SparseCallKind::Collective(descriptor) => {
                descriptor.clone()?.validate(args, comm.rank(), size)?
            }
            SparseCallKind::Messages { directions, peer, .. } => {
                validate_input_count(directions, args)?;
                ensure!(
                    *peer < size,
                    "peer {peer} is not one of {size} ranks; it must be in 0..{size}"
                );
                ensure!(
                    *peer != comm.rank() || directions.len() == 2,
                    "rank {peer} can send a sparse matrix to itself only in a send_recv"
                );
            }
        }
        let task_comm = comm.clone();
        self.describe_usage(comm).start(move |stream| {
            let args = self.args.map(|args| SparseArgs { stream, ..args });
            Self { kind: self.kind, stream, args }.run_steps(&task_comm)
        })
    }

    fn describe_usage<'a>(&self, comm: &'a Arc<Communicator>) -> CustomCall<'a> {
        let kind = match self.kind {
            SparseCallKind::Collective(_) => CustomCallKind::Collective,
            SparseCallKind::Messages { directions, peer, tag } => {
                CustomCallKind::Messages { directions, peer, tag }
            }
        };
        let inputs = self.args.iter().flat_map(|args| &args.inputs);
        let inputs = inputs.flat_map(|input| input.arrays).collect();
        CustomCall { comm, kind, inputs, stream: self.stream }
    }

    fn run_steps(self, comm: &Arc<Communicator>) -> Result<()> {
        match self.kind {
            SparseCallKind::Collective(descriptor) => {
                run_collective(comm, self.args.and_then(|args| Ok((descriptor?, args))))
            }
            SparseCallKind::Messages { directions, peer, tag } => {
                run_p2p(comm, directions, (peer, tag), self.stream, self.args)
            }
        }
    }
}
