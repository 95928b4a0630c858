//! This library as a benchmark backend, called through its exported C functions.

use std::ffi::{CStr, c_void};
use std::hint::black_box;
use std::ptr::null_mut;

use _nccl_runtime::c_api::collectives::*;
use _nccl_runtime::c_api::communicators::*;
use _nccl_runtime::c_api::general::hetu_last_error;
use _nccl_runtime::c_api::lifecycle::*;
use _nccl_runtime::c_api::messages::hetu_send_recv;
use _nccl_runtime::c_api::types::*;
use _nccl_runtime::hetu::mpi::mpi__dlarrayAllReduce;
use _nccl_runtime::hetu::mpi_setup::mpi_setup__MPIGetComm;
use _nccl_runtime::hetu::types::{DLArray, DLContext};
use hetu_control::Launcher;
use hetu_core::Result;
use hetu_core::device::{Gpu, OwnedStream};
use hetu_core::memory::DType;
use hetu_core::reduce::ReduceOp;

use super::buffers::{Buffers, ROOT, RankInfo};
use super::options::{Collective, MemoryKind};

const HOST_PLACE: hetu_place = hetu_place { device: HETU_HOST, stream: null_mut() };
// The arguments of Hetu's `dlarrayAllReduce` for a float32 sum on the host.
const DL_HOST_CONTEXT: DLContext = DLContext { device_id: 0, device_type: 1 };
const DL_FLOAT32: i32 = 5;
const DL_SUM: i32 = 3;

pub struct HetuBackend {
    pub rank_info: RankInfo,
    stream: Option<OwnedStream>,
    comm: *mut hetu_comm,
    /// The world communicator's handle in Hetu's MPI API.
    mpi_api_comm: u64,
}

impl HetuBackend {
    /// Joins the job. With GPU memory, rank r uses GPU r modulo the GPU count.
    pub fn new(memory: MemoryKind) -> Result<Self> {
        let select_gpu = || {
            let (rank, _) = Launcher::detect()?.get_rank_and_size();
            Gpu::get((rank % Gpu::get_count()?.max(1)) as i32)
        };
        let gpu = (memory == MemoryKind::Gpu).then(select_gpu).transpose()?;
        let (mut comm, mut rank, mut size, mut mpi_api_comm) = (null_mut(), 0, 0, 0u64);
        // SAFETY: each output pointer is null or refers to a local of the output's size, and
        // `comm` is initialized by the first call.
        unsafe {
            check_status(hetu_comm_init(gpu.map_or(HETU_HOST, Gpu::index), &mut comm))?;
            check_status(hetu_comm_info(comm, &mut rank, &mut size, null_mut()))?;
            mpi_setup__MPIGetComm((&raw mut mpi_api_comm).cast());
        }
        let rank_info = RankInfo { rank: rank as usize, size: size as usize, gpu };
        Ok(Self { rank_info, stream: gpu.map(OwnedStream::new).transpose()?, comm, mpi_api_comm })
    }

    pub fn run_barrier(&self) -> Result<()> {
        // SAFETY: `comm` is valid until `self` is dropped.
        check_status(unsafe { hetu_barrier(self.comm) })
    }

    pub fn all_reduce_values(&self, values: &mut [f64], op: ReduceOp) -> Result<()> {
        let (data, count) = (values.as_mut_ptr().cast(), values.len());
        // SAFETY: `comm` is valid, and `data` has `count` exclusively borrowed f64 elements.
        check_status(unsafe {
            hetu_all_reduce(self.comm, data, data, count, HETU_FLOAT64, op as i32, HOST_PLACE)
        })
    }

    fn create_call(&self, buffers: &Buffers) -> hetu_call {
        let (input, output, dtype) =
            (buffers.input(), buffers.output(), buffers.descriptor.dtype());
        hetu_call {
            kind: buffers.descriptor.op_type() as i32,
            dtype: dtype as i32,
            op: buffers.op as i32,
            root: ROOT as i32,
            input: input.address() as *const c_void,
            input_count: input.len() / dtype.size(),
            output: output.address() as *mut c_void,
            output_count: output.len() / dtype.size(),
            place: self.stream.as_ref().map_or(HOST_PLACE, |stream| hetu_place {
                device: stream.gpu().index(),
                stream: stream.raw() as _,
            }),
        }
    }

    /// Returns a closure that runs the collective on `buffers` and synchronizes. An all-reduce
    /// that sums float32 on the host uses Hetu's `dlarrayAllReduce`.
    pub fn prepare_call(&self, buffers: &Buffers) -> impl FnMut() -> Result<()> {
        let (comm, call, count) = (self.comm, self.create_call(buffers), buffers.get_block_len());
        let hetu_call { input, output, dtype, place, .. } = call;
        let uses_dlarray = self.stream.is_none()
            && buffers.descriptor.dtype() == DType::F32
            && buffers.op == ReduceOp::Sum;
        let counts = vec![count; self.rank_info.size];
        let [destination, source] = self.rank_info.get_ring_peers().map(|peer| peer as i32);
        let mut shape_and_stride = [count as i64, 1];
        // Opaque function pointers prevent inlining, which a user's calls cannot benefit from.
        let (dlarray_all_reduce, run_collective) = black_box((
            mpi__dlarrayAllReduce as unsafe extern "C" fn(*mut _, _, _, _),
            hetu_collective as unsafe extern "C" fn(*const _, *const _) -> _,
        ));
        move || {
            // SAFETY: the closure borrows `self` and `buffers`, so the communicators are valid
            // and the buffers have the element counts that `descriptor` implies.
            check_status(unsafe {
                match buffers.collective {
                    Collective::AllReduce if uses_dlarray => {
                        let [shape, stride] = shape_and_stride.each_mut().map(std::ptr::from_mut);
                        let mut array =
                            DLArray { data: output, ctx: DL_HOST_CONTEXT, ndim: 1, shape, stride };
                        let comm = (&raw const self.mpi_api_comm).cast();
                        dlarray_all_reduce(&mut array, DL_FLOAT32, DL_SUM, comm);
                        HETU_OK
                    }
                    Collective::AllToAllUneven => {
                        let counts = counts.as_ptr();
                        hetu_all_to_all_uneven(comm, input, counts, output, counts, dtype, place)
                    }
                    Collective::SendRecv => hetu_send_recv(
                        comm,
                        input,
                        count,
                        destination,
                        output,
                        count,
                        source,
                        dtype,
                        place,
                    ),
                    Collective::Barrier => hetu_barrier(comm),
                    _ => run_collective(comm, &call),
                }
            })?;
            self.stream.as_ref().map_or(Ok(()), |stream| stream.synchronize())
        }
    }
}

impl Drop for HetuBackend {
    fn drop(&mut self) {
        hetu_comm_destroy(self.comm);
    }
}

#[inline]
fn check_status(status: hetu_status) -> Result<()> {
    if status == HETU_OK {
        return Ok(());
    }
    // SAFETY: the message is NUL-terminated, and valid until this thread's next failed call.
    let message = unsafe { CStr::from_ptr(hetu_last_error()) };
    Err(error!(System, "{}", message.to_string_lossy()))
}
