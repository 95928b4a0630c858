//! Flags in mapped host memory that streams store to and wait on, and that kernels test.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use smallvec::SmallVec;

use super::Stream;
use super::cuda::sys;
use crate::{Result, os};

/// A stream memory operation on the flag at a device address.
#[derive(Clone, Copy)]
pub enum FlagOp {
    /// Stores `value`, visible after everything queued before it.
    Store { address: usize, value: u32 },
    /// Blocks the stream until the flag has reached `value` in cyclic order. No kernel spins.
    Wait { address: usize, value: u32 },
    /// Blocks the stream until the [`ReleasableFlag`] at `address` is set or released.
    WaitUntilSet { address: usize },
}

/// A flag that a graph can wait on and reset in each replay. Streams store 0 or 1 to `value`, and
/// wait until the 64-bit word is positive, so no store can undo a release by the host.
#[repr(C, align(8))]
pub struct ReleasableFlag {
    pub value: AtomicU32,
    is_released: AtomicU32,
}

impl ReleasableFlag {
    /// Also undoes a release. No stream may be using the flag.
    pub fn initialize(&self, is_set: bool) {
        self.value.store(is_set.into(), SeqCst);
        self.is_released.store(0, SeqCst);
    }

    pub fn is_set(&self) -> bool {
        self.value.load(SeqCst) != 0
    }

    pub fn is_released(&self) -> bool {
        self.is_released.load(SeqCst) != 0
    }

    /// Lets all current and later waits pass.
    pub fn release(&self) {
        self.is_released.store(1, SeqCst);
    }
}

impl FlagOp {
    /// # Safety
    /// The address is that of a live, aligned flag in host memory.
    unsafe fn run_on_host(self) -> Result<()> {
        // SAFETY: each address is a live, aligned `u32` in host memory.
        let get_word = |address: usize| unsafe { AtomicU32::from_ptr(address as _) };
        match self {
            Self::Store { address, value } => get_word(address).store(value, SeqCst),
            Self::Wait { address, value } => os::poll_until(|| {
                Ok(get_word(address).load(SeqCst).wrapping_sub(value) as i32 >= 0)
            })?,
            Self::WaitUntilSet { address } => {
                // SAFETY: this address is that of a live `ReleasableFlag` in host memory.
                let flag = unsafe { &*(address as *const ReleasableFlag) };
                os::poll_until(|| Ok(flag.is_set() || flag.is_released()))?
            }
        }
        Ok(())
    }

    fn encode(self) -> sys::CUstreamBatchMemOpParams {
        use sys::CUstreamBatchMemOpType::*;
        // Zero flags select a "greater or equal" wait, and a store after a memory barrier.
        let mut params = sys::CUstreamBatchMemOpParams { pad: [0; 6] };
        match self {
            Self::Store { address, value } => {
                params.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
                params.writeValue.address = address as u64;
                params.writeValue.__bindgen_anon_1.value = value;
            }
            Self::Wait { address, value } => {
                params.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
                params.waitValue.address = address as u64;
                params.waitValue.__bindgen_anon_1.value = value;
            }
            Self::WaitUntilSet { address } => {
                params.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
                params.waitValue.address = address as u64;
                params.waitValue.__bindgen_anon_1.value64 = 1;
            }
        }
        params
    }
}

impl Stream {
    /// Queues 1 to 255 operations, in order, with one driver call.
    ///
    /// # Safety
    /// Each address is this GPU's address of a flag that stays mapped until the operation has run.
    pub unsafe fn queue_flag_ops(self, ops: impl IntoIterator<Item = FlagOp>) -> Result<()> {
        let Some(device) = self.gpu().cuda_device() else {
            let ops: Vec<FlagOp> = ops.into_iter().collect();
            // SAFETY: each flag stays mapped, and an emulated GPU's addresses are host addresses.
            let run_op = |op: &FlagOp| unsafe { op.run_on_host() };
            return self.queue_host_task(move || ops.iter().try_for_each(run_op));
        };
        let mut params: SmallVec<[_; 8]> = ops.into_iter().map(FlagOp::encode).collect();
        let (_guard, op_count) = (device.enter_context()?, params.len() as u32);
        // SAFETY: `params` has `op_count` elements, whose flags stay mapped until they have run.
        unsafe { driver!(cuStreamBatchMemOp_v2(self.raw() as _, op_count, params.as_mut_ptr(), 0)) }
    }
}

/// A flag in host memory with a replica for each multiprocessor. Reads of one address cross the bus
/// one after another, which would cost a kernel 15 us.
#[repr(C)]
pub struct ReplicatedFlag([Replica; REPLICA_COUNT]);

#[repr(C, align(128))]
struct Replica(AtomicU32);

/// As in `reduce.cu`.
const REPLICA_COUNT: usize = 256;

impl ReplicatedFlag {
    pub fn first_replica(&self) -> &AtomicU32 {
        &self.0[0].0
    }

    pub fn store(&self, value: u32) {
        self.0.iter().for_each(|replica| replica.0.store(value, SeqCst));
    }
}

/// Makes queued work a no-op if a flag holds `value` when the work runs.
#[derive(Clone, Copy)]
pub struct SkipCondition {
    address: usize,
    value: u32,
    /// The distance between the flag's replicas, in bytes.
    pub(crate) replica_stride: u32,
}

impl SkipCondition {
    /// # Safety
    /// `address` is the GPU's address of a `u32` that stays mapped until the work has run.
    pub unsafe fn new(address: usize, value: u32) -> Self {
        Self { address, value, replica_stride: 0 }
    }

    /// # Safety
    /// As for [`Self::new`], but `address` is that of a [`ReplicatedFlag`].
    pub unsafe fn new_replicated(address: usize, value: u32) -> Self {
        Self { address, value, replica_stride: size_of::<Replica>() as u32 }
    }

    pub fn address(self) -> usize {
        self.address
    }

    pub fn value(self) -> u32 {
        self.value
    }

    /// Evaluates the condition for work on an emulated GPU.
    pub(crate) fn is_met_on_host(self) -> bool {
        // SAFETY: the flag stays mapped, and an emulated GPU's addresses are host addresses.
        unsafe { AtomicU32::from_ptr(self.address as _) }.load(SeqCst) == self.value
    }
}
