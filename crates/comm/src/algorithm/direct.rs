//! Any collective from point-to-point messages between all pairs of ranks, and local reductions.
//!
//! A reduction sends each *chunk* to one rank, which reduces it in rank order and sends the result
//! to the ranks that have an output. It works in *slices*, to bound the scratch memory.

use hetu_control::descriptor::get_chunk;
use hetu_control::{CollectiveArgs, Direction, P2pOp};
use hetu_core::Result;
use hetu_core::memory::{Scratch, Span, copy_span};
use hetu_core::reduce::{Reduction, load_reduce_kernel, reduce_spans};

const MAX_SCRATCH_BYTES: usize = 64 << 20;

/// Runs the collective among `ranks`, of which this rank is `ranks[own_index]`. The root of `args`
/// is an index in `ranks`. `exchange_p2p` runs the operations of one step concurrently.
pub fn run_collective(
    args: &CollectiveArgs,
    ranks: &[usize],
    own_index: usize,
    exchange_p2p: impl Fn(&[P2pOp]) -> Result<()>,
) -> Result<()> {
    let collective = DirectCollective { args, ranks, own_index, exchange_p2p: &exchange_p2p };
    let descriptor = args.descriptor;
    match descriptor.reduction() {
        Some(reduction) => collective.run_reduction(reduction),
        None => collective.exchange_buffers(
            &|peer| Some(args.get_input_block(descriptor.get_route(own_index, peer)?.0)),
            &|peer| Some(args.get_output_block(descriptor.get_route(peer, own_index)?.1)),
        ),
    }
}

/// In its methods, `peer` and `index` are indices in `ranks`.
struct DirectCollective<'a> {
    args: &'a CollectiveArgs<'a>,
    ranks: &'a [usize],
    own_index: usize,
    exchange_p2p: &'a dyn Fn(&[P2pOp]) -> Result<()>,
}

impl<'a> DirectCollective<'a> {
    fn run_reduction(&self, reduction: Reduction) -> Result<()> {
        let &Self { args, own_index, .. } = self;
        let (descriptor, size) = (args.descriptor, self.ranks.len());
        let block_size = descriptor.block_size();
        load_reduce_kernel(reduction, args.stream)?;
        let is_reduce_scatter = descriptor.op_type().has_per_rank_input();
        let max_chunk_len = (MAX_SCRATCH_BYTES / size).next_multiple_of(64);
        let max_slice_len = if is_reduce_scatter { max_chunk_len } else { max_chunk_len * size };
        for offset in (0..block_size).step_by(max_slice_len) {
            let slice_len = max_slice_len.min(block_size - offset);
            // The part of `buffer` in this slice that the rank at `index` reduces.
            let get_chunk_of = |buffer: Span<'a>, index: usize| {
                let (start, len) = match is_reduce_scatter {
                    true => (index * block_size, slice_len),
                    false => get_chunk(slice_len, index, size),
                };
                buffer.slice(offset + start, len)
            };
            let chunk_len = get_chunk_of(args.input, own_index).len();
            let stride = chunk_len.next_multiple_of(64);
            let scratch = Scratch::new(args.stream, size * stride)?;
            let sources: Vec<Span> =
                (0..size).map(|index| scratch.span().slice(index * stride, chunk_len)).collect();
            let get_input_chunk = |peer| Some(get_chunk_of(args.input, peer));
            self.exchange_buffers(&get_input_chunk, &|peer| Some(sources[peer]))?;
            let has_output = descriptor.has_output(own_index);
            let result = match has_output {
                _ if is_reduce_scatter => args.output.slice(offset, slice_len),
                true => get_chunk_of(args.output, own_index),
                false => sources[0],
            };
            reduce_spans(reduction, &sources, &[result], args.stream)?;
            if !is_reduce_scatter {
                self.exchange_buffers(
                    &|peer| descriptor.has_output(peer).then_some(result),
                    &|peer| has_output.then(|| get_chunk_of(args.output, peer)),
                )?;
            }
        }
        Ok(())
    }

    /// Sends `get_send_buffer(peer)` to each peer and receives `get_recv_buffer(peer)` from it.
    /// This rank's own pair of buffers is a local copy.
    fn exchange_buffers<'b>(
        &self,
        get_send_buffer: &dyn Fn(usize) -> Option<Span<'b>>,
        get_recv_buffer: &dyn Fn(usize) -> Option<Span<'b>>,
    ) -> Result<()> {
        let &Self { args, ranks, own_index, exchange_p2p } = self;
        let &CollectiveArgs { descriptor, stream, .. } = args;
        if let Some((source, target)) = get_send_buffer(own_index).zip(get_recv_buffer(own_index)) {
            copy_span(source, target, stream)?;
        }
        let create_op = |direction, peer: usize, buffer: Option<Span<'b>>| {
            let buffer = buffer.filter(|buffer| !buffer.is_empty())?;
            Some(P2pOp::with_descriptor(direction, ranks[peer], descriptor, buffer, stream))
        };
        let peers = (own_index + 1..ranks.len()).chain(0..own_index);
        let create_receive = |peer| create_op(Direction::Receive, peer, get_recv_buffer(peer));
        let create_send = |peer| create_op(Direction::Send, peer, get_send_buffer(peer));
        let receives = peers.clone().filter_map(create_receive);
        exchange_p2p(&receives.chain(peers.filter_map(create_send)).collect::<Vec<_>>())
    }
}
