//! Sends and receives a matrix: first a header with its metadata, then its arrays.

use std::sync::Arc;

use hetu_comm::{Communicator, exchange_p2p};
use hetu_control::{Direction, OpDescriptor, P2pOp};
use hetu_core::device::Stream;
use hetu_core::memory::{DType, Span};
use hetu_core::{Error, Result};

use crate::args::SparseArgs;
use crate::context::ExecutionContext;
use crate::local_ops::validate_matrix;
use crate::matrix::{Matrix, MatrixMetadata};
use crate::wire::{SPARSE_OP, decode_metadata, encode_metadata};

const HEADER_SIZE: usize = 1024;
/// An error message of this many characters fits in a header, at up to 4 bytes each.
const MAX_ERROR_CHARS: usize = 250;

/// The metadata of the sender's matrix, or the sender's error.
type Header = Result<MatrixMetadata>;

/// Sends to `peer`, receives from it, or both. A sending rank reports its error to the peer in the
/// header. A rank that only receives cannot, so its error aborts the group.
pub fn run_p2p(
    comm: &Arc<Communicator>,
    directions: &[Direction],
    (peer, tag): (usize, u32),
    stream: Option<Stream>,
    args: Result<SparseArgs>,
) -> Result<()> {
    let is_sender = directions.contains(&Direction::Send);
    let is_receiver = directions.contains(&Direction::Receive);
    let channel = Channel { comm, peer, tag, context: ExecutionContext::new(comm, stream) };
    let abort_group = |error| comm.group().abort(error);
    let input = args.as_ref().map_err(Clone::clone).and_then(|args| {
        validate_input_count(directions, args)?;
        is_sender.then(|| validate_matrix(channel.context, &args.inputs[0])).transpose()
    });
    let send_header = match &input {
        Err(error) if !is_sender => return Err(abort_group(error.clone())),
        _ => input.clone().transpose().map(|input| input.map(|matrix| matrix.metadata)),
    };
    let peer_header = channel.exchange_headers(send_header, is_receiver)?;
    let (input, args, peer_metadata) = (input?, args?, peer_header.transpose()?);
    let allocate_output = |metadata: MatrixMetadata| {
        if metadata.format != args.format {
            return Err(error!(
                Mismatch,
                "{} sent {metadata}, but the output format of {} is {}",
                comm.group().format_ranks(&[peer]),
                comm.group().format_ranks(&[comm.rank()]),
                args.format
            ));
        }
        (args.allocate)(metadata)
    };
    let output = peer_metadata.map(allocate_output).transpose().map_err(abort_group)?;
    channel.exchange_arrays(input, output).map_err(abort_group)
}

pub fn validate_input_count(directions: &[Direction], args: &SparseArgs) -> Result<()> {
    let input_count = args.inputs.len();
    ensure!(
        !directions.contains(&Direction::Send) || input_count == 1,
        "input_count is {input_count}, but a send takes 1 input"
    );
    Ok(())
}

struct Channel<'a> {
    comm: &'a Arc<Communicator>,
    peer: usize,
    tag: u32,
    context: ExecutionContext<'a>,
}

impl Channel<'_> {
    /// Headers use the same transport as arrays, so that one matched with a dense message is
    /// reported as a mismatch.
    fn exchange_headers(
        &self,
        send_header: Option<Header>,
        is_receiver: bool,
    ) -> Result<Option<Header>> {
        let truncate_message =
            |error: Error| Error::new(error.kind, format!("{:.MAX_ERROR_CHARS$}", error.message));
        let upload_header = |header: Header| {
            let mut bytes = encode_metadata(&header.map_err(truncate_message));
            bytes.resize(HEADER_SIZE, 0);
            self.context.upload_slice(&bytes)
        };
        let send_buffer = send_header.map(upload_header).transpose()?;
        let recv_buffer =
            is_receiver.then(|| self.context.allocate_scratch(HEADER_SIZE)).transpose()?;
        let descriptor = OpDescriptor::new_custom(SPARSE_OP, HEADER_SIZE)?.with_tag(self.tag);
        let buffers = [(Direction::Send, &send_buffer), (Direction::Receive, &recv_buffer)];
        let mut ops = Vec::new();
        for (direction, buffer) in buffers {
            if let Some(buffer) = buffer {
                ops.push(P2pOp { descriptor, ..self.create_op(direction, buffer.span())? });
            }
        }
        if is_receiver
            && self.context.stream.is_some()
            && self.comm.can_probe_gpu_messages(self.peer)
        {
            let (sends, receive) = ops.split_at(ops.len() - 1);
            exchange_p2p(self.comm, sends)?;
            self.comm.wait_for_gpu_message(&receive[0])?;
            exchange_p2p(self.comm, receive)?;
        } else {
            exchange_p2p(self.comm, &ops)?;
        }
        let Some(buffer) = &recv_buffer else { return Ok(None) };
        decode_metadata(&self.context.download_vec(buffer.span())?, self.comm, self.peer).map(Some)
    }

    fn exchange_arrays(&self, input: Option<Matrix>, output: Option<Matrix>) -> Result<()> {
        let mut ops = Vec::new();
        for (direction, matrix) in [(Direction::Send, input), (Direction::Receive, output)] {
            let arrays = matrix.into_iter().flat_map(|matrix| matrix.arrays);
            for array in arrays.filter(|array| !array.is_empty()) {
                ops.push(self.create_op(direction, array)?);
            }
        }
        exchange_p2p(self.comm, &ops)?;
        self.context.synchronize()
    }

    fn create_op<'a>(&self, direction: Direction, buffer: Span<'a>) -> Result<P2pOp<'a>> {
        let op = P2pOp::new(direction, self.peer, buffer, DType::U8, self.context.stream)?;
        Ok(P2pOp { descriptor: op.descriptor.with_tag(self.tag), ..op })
    }
}
