//! One call of a group, as a value.

use std::sync::Arc;

use hetu_control::{
    ANY_SOURCE, AllToAllvArgs, CollectiveArgs, Direction, OpDescriptor, OpType, P2pOp,
};
use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::{DType, Scratch, Span};
use hetu_core::reduce::{ReduceOp, Reduction, Scaling, load_reduce_kernel};
use smallvec::{SmallVec, smallvec};

use crate::algorithm::coalesced;
use crate::block_list::BlockListArgs;
use crate::communicator::{Communicator, validate_first_stream, validate_stream};

#[derive(Clone)]
pub enum Operation<'a> {
    Collective(CollectiveArgs<'a>),
    /// The `base` and the `blocks` of a validated [`BlockListArgs`].
    BlockList(CollectiveArgs<'a>, Vec<Span<'a>>),
    AllReduceList {
        pairs: Vec<[Span<'a>; 2]>,
        dtype: DType,
        op: ReduceOp,
        stream: Option<Stream>,
    },
    AllToAllv {
        descriptor: OpDescriptor,
        /// The input and the output.
        buffers: [Span<'a>; 2],
        /// The send counts and the receive counts.
        counts: [Vec<usize>; 2],
        stream: Option<Stream>,
    },
    /// A sum or a list of sums, of scaled copies of its inputs.
    ScaledSum(Box<Self>, Scaling),
    Barrier,
    P2p(P2pOp<'a>),
}

#[derive(Clone, Copy)]
pub(super) struct Access<'a> {
    pub span: Span<'a>,
    pub is_write: bool,
}

impl<'a> Operation<'a> {
    /// Validates the call in isolation, and empties the buffers that the rank ignores.
    pub(super) fn validate(self, comm: &Communicator) -> Result<Self> {
        comm.check_usable()?;
        let (rank, size) = (comm.rank(), comm.size());
        let mut peers = 0..size;
        let operation = match self {
            Self::Collective(args) => Self::Collective(args.validate(rank, size)?),
            Self::ScaledSum(sum, scaling) => {
                return Ok(Self::ScaledSum(Box::new(sum.validate(comm)?), scaling));
            }
            operation => operation,
        };
        match &operation {
            Self::Collective(_) | Self::BlockList(..) | Self::ScaledSum(..) => {}
            Self::AllReduceList { pairs, dtype, op, stream } => {
                coalesced::create_descriptor(pairs, *dtype, *op, *stream)?;
            }
            Self::AllToAllv { descriptor, buffers, counts, stream } => comm.validate_all_to_allv(
                &to_all_to_allv_args(*descriptor, buffers, counts, *stream),
            )?,
            Self::Barrier => peers = 0..0,
            Self::P2p(P2pOp { peer: ANY_SOURCE, stream, .. }) => {
                ensure!(
                    stream.is_none(),
                    "a receive on a GPU needs a peer in 0..{size}; only host arrays take any source"
                );
                ensure!(size > 1, "a receive from any source needs 2 or more ranks, not 1");
            }
            Self::P2p(P2pOp { peer, .. }) => {
                ensure!(
                    *peer < size,
                    "peer {peer} is not one of {size} ranks; it must be in 0..{size}"
                );
                peers = *peer..peer + 1;
            }
        }
        match operation.get_stream() {
            None => comm.host_router().check_reachable(peers)?,
            Some(stream) if comm.gpu().is_none() => validate_first_stream(stream)?,
            Some(_) => {}
        }
        Ok(operation)
    }

    /// Runs the call outside any group. A scaled sum must have been validated.
    pub(super) fn run(&self, comm: &Arc<Communicator>) -> Result<()> {
        match self {
            Self::Collective(args) => comm.run_collective(args),
            Self::BlockList(base, blocks) => comm.run_block_list(BlockListArgs { base, blocks }),
            Self::AllReduceList { pairs, dtype, op, stream } => {
                comm.all_reduce_coalesced(pairs, *dtype, *op, *stream)
            }
            Self::AllToAllv { descriptor, buffers, counts, stream } => {
                comm.all_to_allv(&to_all_to_allv_args(*descriptor, buffers, counts, *stream))
            }
            Self::ScaledSum(sum, scaling) => sum.run_scaled(comm, *scaling),
            Self::Barrier => comm.barrier(),
            Self::P2p(op) => super::exchange_p2p(comm, &[*op]),
        }
    }

    fn run_scaled(&self, comm: &Arc<Communicator>, scaling: Scaling) -> Result<()> {
        let stream = self.get_stream();
        let create_scaled_copy = |input: Span| {
            let copy = Scratch::new(stream, input.len())?;
            scaling.apply(input, copy.span(), stream).map(|()| copy)
        };
        // Nothing is queued for a call that the communicator rejects.
        if let Some(stream) = stream {
            validate_stream(stream, comm.gpu().unwrap_or(stream.gpu()))?;
        }
        match *self {
            Self::Collective(args) => {
                let copy = create_scaled_copy(args.input).map_err(|cause| comm.abort(cause))?;
                comm.run_collective(&CollectiveArgs { input: copy.span(), ..args })
            }
            Self::AllReduceList { ref pairs, dtype, op, stream } => {
                let copies = pairs.iter().map(|&[input, _]| create_scaled_copy(input));
                let copies: Vec<_> =
                    copies.collect::<Result<_>>().map_err(|cause| comm.abort(cause))?;
                let pairs = copies.iter().zip(pairs).map(|(copy, pair)| [copy.span(), pair[1]]);
                comm.all_reduce_coalesced(&pairs.collect::<Vec<_>>(), dtype, op, stream)
            }
            _ => unreachable!("only a sum is scaled"),
        }
    }

    /// Loads the GPU kernels that a reduction may need.
    pub(super) fn load_kernel(&self) -> Result<()> {
        let reduction = match self {
            Self::Collective(args) => args.descriptor.reduction(),
            Self::AllReduceList { dtype, op, .. } => Some(Reduction::new(*dtype, *op)?),
            Self::ScaledSum(sum, scaling) => {
                return scaling.load_kernel(sum.get_stream()).and_then(|()| sum.load_kernel());
            }
            _ => None,
        };
        reduction.map_or(Ok(()), |reduction| load_reduce_kernel(reduction, self.get_stream()))
    }

    pub(super) fn get_stream(&self) -> Option<Stream> {
        match self {
            Self::Collective(CollectiveArgs { stream, .. })
            | Self::AllReduceList { stream, .. }
            | Self::AllToAllv { stream, .. }
            | Self::P2p(P2pOp { stream, .. }) => *stream,
            Self::ScaledSum(sum, _) => sum.get_stream(),
            Self::BlockList(..) | Self::Barrier => None,
        }
    }

    /// Moves a call on GPU arrays to `new_stream`.
    pub(super) fn replace_stream(&mut self, new_stream: Stream) {
        match self {
            Self::Collective(CollectiveArgs { stream, .. })
            | Self::AllReduceList { stream, .. }
            | Self::AllToAllv { stream, .. }
            | Self::P2p(P2pOp { stream, .. }) => *stream = stream.and(Some(new_stream)),
            Self::ScaledSum(sum, _) => sum.replace_stream(new_stream),
            Self::BlockList(..) | Self::Barrier => {}
        }
    }

    pub(super) fn as_p2p(&self) -> Option<&P2pOp<'a>> {
        match self {
            Self::P2p(op) => Some(op),
            _ => None,
        }
    }

    /// The non-empty buffers that the call reads or writes.
    pub(super) fn get_accesses(&self) -> SmallVec<[Access<'a>; 2]> {
        let to_accesses = |&[input, output]: &[Span<'a>; 2]| {
            [Access { span: input, is_write: false }, Access { span: output, is_write: true }]
        };
        let mut accesses: SmallVec<[Access<'a>; 2]> = match self {
            Self::Collective(CollectiveArgs { descriptor, input, output, .. })
                if descriptor.op_type() == OpType::Broadcast && input == output =>
            {
                smallvec![Access { span: *input, is_write: false }]
            }
            Self::Collective(args) => to_accesses(&[args.input, args.output]).into(),
            Self::BlockList(base, blocks) => {
                let is_write = base.descriptor.op_type().has_per_rank_output();
                let block_accesses = blocks.iter().map(|&span| Access { span, is_write });
                block_accesses.chain(to_accesses(&[base.input, base.output])).collect()
            }
            Self::AllReduceList { pairs, .. } => pairs.iter().flat_map(to_accesses).collect(),
            Self::AllToAllv { buffers, .. } => to_accesses(buffers).into(),
            Self::ScaledSum(sum, _) => sum.get_accesses(),
            Self::Barrier => SmallVec::new(),
            Self::P2p(P2pOp { direction, buffer, .. }) => {
                smallvec![Access { span: *buffer, is_write: *direction == Direction::Receive }]
            }
        };
        accesses.retain(|access| !access.span.is_empty());
        accesses
    }
}

fn to_all_to_allv_args<'a>(
    descriptor: OpDescriptor,
    &[input, output]: &[Span<'a>; 2],
    [send_counts, recv_counts]: &'a [Vec<usize>; 2],
    stream: Option<Stream>,
) -> AllToAllvArgs<'a> {
    AllToAllvArgs { descriptor, input, output, send_counts, recv_counts, stream }
}
