//! The fast paths that only the torch.distributed backend has. Each does nothing, and returns false
//! or `None`, unless all its tensors are plain CPU tensors and no call group is open.

use std::ffi::c_void;
use std::ptr::null_mut;

use pyo3::prelude::*;

use crate::c_api::*;
use crate::call_group::{is_group_open, submit_call};
use crate::handle::Handle;
use crate::list_collective::submit_all_to_all_uneven;
use crate::op::parse_op;
use crate::operand::Operand;
use crate::request::{Request, start_call};
use crate::tensor::PlainTensor;

/// Starts a send to `peer`, or a receive from it.
#[pyfunction]
pub fn try_start_tensor_message(
    handle: &Bound<Handle>,
    is_send: bool,
    tensor: &Bound<PyAny>,
    peer: i32,
    tag: i32,
) -> PyResult<Option<Request>> {
    let tensor = PlainTensor::on_host(tensor)?.filter(|_| peer >= 0 && !is_group_open());
    let Some(PlainTensor { operand, storage, .. }) = tensor else { return Ok(None) };
    let Operand { address, count, dtype, place, .. } = operand;
    // SAFETY: the request holds the storage, which has `count` elements at `address`.
    let request = unsafe {
        start_call(handle, vec![storage.unbind()], |api, comm| match is_send {
            true => (api.hetu_send_tagged)(comm, address, count, dtype, peer, tag, place),
            false => {
                (api.hetu_recv_tagged)(comm, address, count, dtype, peer, tag, null_mut(), place)
            }
        })
    };
    request.map(Some)
}

#[pyfunction]
pub fn try_tensor_all_to_all_uneven(
    handle: &Bound<Handle>,
    input: &Bound<PyAny>,
    output: &Bound<PyAny>,
    in_counts: &Bound<PyAny>,
    out_counts: &Bound<PyAny>,
) -> PyResult<bool> {
    match (PlainTensor::on_host(input)?, PlainTensor::on_host(output)?) {
        (Some(input), Some(output)) if !is_group_open() => {
            submit_all_to_all_uneven(handle, &input.operand, &output.operand, in_counts, out_counts)
                .map(|()| true)
        }
        _ => Ok(false),
    }
}

/// The arguments of `hetu_collective_blocks`.
struct BlockListCall {
    kind: hetu_kind,
    /// The single tensor, then the block of each rank.
    addresses: Vec<*mut c_void>,
    count: usize,
    dtype: hetu_dtype,
    op: hetu_op,
    root: i32,
}

impl BlockListCall {
    /// Also returns the storages of the tensors. Returns `None` unless `blocks` has a tensor for
    /// each rank, with the dtype and the element count of `tensor`.
    fn new(
        handle: &Handle,
        kind: hetu_kind,
        tensor: &Bound<PyAny>,
        blocks: &[Bound<PyAny>],
        op: &Bound<PyAny>,
        root: i32,
    ) -> PyResult<Option<(Self, Vec<Py<PyAny>>)>> {
        let is_eligible = blocks.len() == handle.size && !is_group_open();
        let Some(first) = PlainTensor::on_host(tensor)?.filter(|_| is_eligible) else {
            return Ok(None);
        };
        let Operand { address, count, dtype, .. } = first.operand;
        let (mut addresses, mut storages) = (vec![address], vec![first.storage.unbind()]);
        for block in blocks {
            let is_like_first =
                |it: &PlainTensor| (it.operand.count, it.operand.dtype) == (count, dtype);
            let Some(block) = PlainTensor::on_host(block)?.filter(is_like_first) else {
                return Ok(None);
            };
            addresses.push(block.operand.address);
            storages.push(block.storage.unbind());
        }
        Ok(Some((Self { kind, addresses, count, dtype, op: parse_op(op)?, root }, storages)))
    }

    /// # Safety
    /// `comm` is live, and the storages stay allocated until the call has completed.
    unsafe fn submit(&self, api: &FunctionTable, comm: *const hetu_comm) -> hetu_status {
        let Self { kind, ref addresses, count, dtype, op, root } = *self;
        let (buffer, blocks) = (addresses[0], addresses[1..].as_ptr());
        // SAFETY: there is a block for each rank, and every address has `count` elements.
        unsafe { (api.hetu_collective_blocks)(comm, kind, buffer, blocks, count, dtype, op, root) }
    }
}

/// Runs a collective between `tensor` and `blocks`, which has a tensor like it for each rank.
#[pyfunction]
#[pyo3(signature = (handle, kind, tensor, blocks, op, root, /))]
pub fn try_run_block_list(
    handle: &Bound<Handle>,
    kind: hetu_kind,
    tensor: &Bound<PyAny>,
    blocks: Vec<Bound<PyAny>>,
    op: &Bound<PyAny>,
    root: i32,
) -> PyResult<bool> {
    let call = BlockListCall::new(handle.get(), kind, tensor, &blocks, op, root)?;
    let Some((call, _storages)) = call else { return Ok(false) };
    // SAFETY: no group is open, so the call completes before the storages drop.
    unsafe { submit_call(handle, |api, comm| call.submit(api, comm)) }.map(|()| true)
}

/// [`try_run_block_list`] as a request.
#[pyfunction]
#[pyo3(signature = (handle, kind, tensor, blocks, op, root, /))]
pub fn try_start_block_list(
    handle: &Bound<Handle>,
    kind: hetu_kind,
    tensor: &Bound<PyAny>,
    blocks: Vec<Bound<PyAny>>,
    op: &Bound<PyAny>,
    root: i32,
) -> PyResult<Option<Request>> {
    let call = BlockListCall::new(handle.get(), kind, tensor, &blocks, op, root)?;
    let Some((call, storages)) = call else { return Ok(None) };
    // SAFETY: the request holds the storages.
    unsafe { start_call(handle, storages, |api, comm| call.submit(api, comm)) }.map(Some)
}

/// Copies the bytes of `tensors` to consecutive ranges of `flat`, or from them if not `to_flat`.
#[pyfunction]
pub fn try_copy_tensor_list(
    flat: &Bound<PyAny>,
    tensors: Vec<Bound<PyAny>>,
    to_flat: bool,
) -> PyResult<bool> {
    let py = flat.py();
    let blocks = tensors.iter().map(PlainTensor::on_host).collect::<PyResult<Option<Vec<_>>>>()?;
    let (Some(flat), Some(blocks)) = (PlainTensor::on_host(flat)?, blocks) else {
        return Ok(false);
    };
    if blocks.iter().map(|block| block.byte_count).sum::<usize>() != flat.byte_count {
        return Ok(false);
    }
    let get_range = |tensor: &PlainTensor| (tensor.operand.address as usize, tensor.byte_count);
    let (mut position, ranges) = (get_range(&flat).0, Vec::from_iter(blocks.iter().map(get_range)));
    py.detach(|| {
        for (address, byte_count) in ranges {
            let (source, target) = if to_flat { (address, position) } else { (position, address) };
            // SAFETY: both ranges lie in storages that `flat` and `blocks` keep allocated.
            unsafe { std::ptr::copy(source as *const u8, target as *mut u8, byte_count) };
            position += byte_count;
        }
    });
    Ok(true)
}
