//! Expands each id to a row of hash values.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::DType;

use crate::cuda::CudaStream;
use crate::cuda::divisor::Divisor;
use crate::tensor::shape::ensure_shape;
use crate::tensor::{Contiguous, Dims, View};

static KERNELS: KernelSource = kernel_source!("hash.cu");

/// A function of `hash.cu`.
#[derive(Clone, Copy)]
pub struct Hash {
    entry: &'static str,
    output_dtype: DType,
}

pub const DIGITS: Hash = Hash { entry: "expand_ids<extract_digit>", output_dtype: DType::I32 };
pub const ROBE_INDEX: Hash =
    Hash { entry: "expand_ids<hash_robe_index>", output_dtype: DType::I32 };
pub const ROBE_SIGN: Hash = Hash { entry: "expand_ids<hash_robe_sign>", output_dtype: DType::F32 };
pub const UNIFORM: Hash = Hash { entry: "expand_ids<hash_to_uniform>", output_dtype: DType::F32 };
pub const NORMAL: Hash = Hash { entry: "expand_ids<hash_to_normal>", output_dtype: DType::F32 };

/// `hash.cu` says what each function takes in `tables` and `constants`.
#[derive(Default)]
pub struct HashParams<'a> {
    pub tables: &'a [&'a View<'a>],
    pub constants: [i32; 2],
    pub epsilon: f32,
    /// The number of values for each id.
    pub width: usize,
    /// Whether the hash depends on an id's index along the last axis.
    pub uses_slot: bool,
}

#[repr(C)]
struct HashArgs {
    output: usize,
    /// The ids, then the tables.
    inputs: [usize; 4],
    count: usize,
    width: Divisor,
    slot_count: Divisor,
    constants: [i32; 2],
    epsilon: f32,
}

impl Hash {
    /// # Safety
    /// `params` has the tables that the function reads, each with all elements that it reads.
    pub unsafe fn expand_ids(
        self,
        ids: &View,
        params: HashParams,
        output: &View,
        cuda: CudaStream,
    ) -> Result<()> {
        let HashParams { tables, constants, epsilon, width, uses_slot } = params;
        let shape: Dims<usize> = ids.shape().iter().copied().chain([width]).collect();
        ensure_shape(output, &shape)?;
        output.ensure_dtype(self.output_dtype)?;
        let (count, stream) = (output.element_count(), Some(cuda.stream));
        if count == 0 {
            return Ok(());
        }
        let slot_count = ids.shape().last().copied().filter(|_| uses_slot).unwrap_or(1);
        let mut inputs = [None, None, None, None];
        for (staged, input) in inputs.iter_mut().zip([&ids].into_iter().chain(tables)) {
            input.ensure_dtype(DType::I32)?;
            *staged = Some(Contiguous::for_input(input, stream, input.overlaps(output))?);
        }
        let output = Contiguous::for_output(output, stream)?;
        let args = HashArgs {
            output: output.address(),
            inputs: inputs.each_ref().map(|input| input.as_ref().map_or(0, Contiguous::address)),
            count,
            width: Divisor::new(width),
            slot_count: Divisor::new(slot_count),
            constants,
            epsilon,
        };
        // SAFETY: the arrays are contiguous, and the output has `width` values for each id.
        unsafe { KERNELS.launch(self.entry, cuda.stream, LaunchConfig::for_items(count), &args) }?;
        output.write_back()
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    let hashes = [DIGITS, ROBE_INDEX, ROBE_SIGN, UNIFORM, NORMAL];
    KERNELS.assert_compiles(hashes.map(|hash| hash.entry));
}
