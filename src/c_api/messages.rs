//! Point-to-point calls.

use std::ffi::c_void;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use ::hetu_comm::call_group::current;
use hetu_control::{ANY_SOURCE, Direction, P2pOp};
use hetu_core::Result;

use super::arguments::*;
use super::communicators::{get_communicator, hetu_comm};
use super::status::catch_status;
use super::types::*;
use crate::boundary::to_usize;

/// # Safety
/// The stream is null or live, and `data` is null or holds `count` elements during `'a`.
#[inline(always)]
unsafe fn create_p2p_op<'a>(
    direction: Direction,
    data: *const c_void,
    count: usize,
    dtype: hetu_dtype,
    peer: i32,
    place: hetu_place,
) -> Result<P2pOp<'a>> {
    // SAFETY: the stream is null or live, and `data` is null or holds `count` elements.
    unsafe {
        let (context, dtype) = (ExecutionContext::new(place)?, decode_dtype(dtype)?);
        P2pOp::new(
            direction,
            to_usize(peer, "peer")?,
            context.create_span(data, count, dtype)?,
            dtype,
            context.stream,
        )
    }
}

/// Sends to `peer` with tag 0. A small send completes before its receive is posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_send(
    comm: *const hetu_comm,
    input: *const c_void,
    count: usize,
    dtype: hetu_dtype,
    peer: i32,
    place: hetu_place,
) -> hetu_status {
    // SAFETY: `comm` and the stream are null or live, and `input` holds `count` elements.
    catch_status(|| unsafe {
        current::submit_p2p(
            get_communicator(comm)?,
            &[create_p2p_op(Direction::Send, input, count, dtype, peer, place)?],
        )
    })
}

/// Receives the next message with tag 0 from `peer`, which must have this count and dtype.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_recv(
    comm: *const hetu_comm,
    output: *mut c_void,
    count: usize,
    dtype: hetu_dtype,
    peer: i32,
    place: hetu_place,
) -> hetu_status {
    // SAFETY: `comm` and the stream are null or live, and `output` holds `count` elements.
    catch_status(|| unsafe {
        current::submit_p2p(
            get_communicator(comm)?,
            &[create_p2p_op(Direction::Receive, output, count, dtype, peer, place)?],
        )
    })
}

/// Sends to rank `to` and receives from rank `from` concurrently. The buffers may overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_send_recv(
    comm: *const hetu_comm,
    input: *const c_void,
    input_count: usize,
    to: i32,
    output: *mut c_void,
    output_count: usize,
    from: i32,
    dtype: hetu_dtype,
    place: hetu_place,
) -> hetu_status {
    // SAFETY: `comm` and the stream are null or live, and each buffer holds its count.
    catch_status(|| unsafe {
        let send = create_p2p_op(Direction::Send, input, input_count, dtype, to, place)?;
        current::submit_p2p(
            get_communicator(comm)?,
            &[send, create_p2p_op(Direction::Receive, output, output_count, dtype, from, place)?],
        )
    })
}

#[inline(always)]
fn set_tag(op: P2pOp, tag: i32) -> Result<P2pOp> {
    Ok(P2pOp { descriptor: op.descriptor.with_tag(to_usize(tag, "tag")? as u32), ..op })
}

/// `hetu_send` with a `tag`, which must not be negative.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_send_tagged(
    comm: *const hetu_comm,
    input: *const c_void,
    count: usize,
    dtype: hetu_dtype,
    peer: i32,
    tag: i32,
    place: hetu_place,
) -> hetu_status {
    // SAFETY: `comm` and the stream are null or live, and `input` holds `count` elements.
    catch_status(|| unsafe {
        let send = create_p2p_op(Direction::Send, input, count, dtype, peer, place)?;
        current::submit_p2p(get_communicator(comm)?, &[set_tag(send, tag)?])
    })
}

/// Receives the next message with `tag` from `peer`. On the host it may overtake messages with other
/// tags, and `peer` may be `HETU_ANY_SOURCE`. On a GPU, another tag is a mismatch.
///
/// If `source` is not null, it holds the sender's rank once the call has completed. Like `output`,
/// it must stay valid until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_recv_tagged(
    comm: *const hetu_comm,
    output: *mut c_void,
    count: usize,
    dtype: hetu_dtype,
    peer: i32,
    tag: i32,
    source: *mut i32,
    place: hetu_place,
) -> hetu_status {
    // SAFETY: `comm` and the stream are null or live, `output` holds `count` elements, and `source`
    // is null or writable until the call has completed.
    catch_status(|| unsafe {
        let is_any_source = peer == HETU_ANY_SOURCE;
        let known_peer = if is_any_source { 0 } else { peer };
        let receive = create_p2p_op(Direction::Receive, output, count, dtype, known_peer, place)?;
        let (comm, receive) = (get_communicator(comm)?, set_tag(receive, tag)?);
        let source_output = (!source.is_null()).then(|| AtomicI32::from_ptr(source));
        if is_any_source {
            return current::submit_p2p(
                comm,
                &[P2pOp { peer: ANY_SOURCE, source_output, ..receive }],
            );
        }
        current::submit_p2p(comm, &[receive])?;
        source_output.inspect(|output| output.store(peer, Relaxed));
        Ok(())
    })
}
