//! Packs and unpacks the lower triangles of square matrices.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};

use super::divisor::Divisor;
use super::stream::CudaStream;
use crate::tensor::View;
use crate::tensor::operands::{InPlace, with_contiguous};

static KERNELS: KernelSource = kernel_source!("triangle.cu");

const PACK_ENTRY: &str = "copy_triangles<false>";
const UNPACK_ENTRY: &str = "copy_triangles<true>";
const STRIP_LEN: usize = 16;

/// The elements of a square matrix up to a diagonal.
pub struct Triangle {
    width: usize,
    first_row: usize,
    first_len: usize,
}

#[repr(C)]
struct TriangleArgs {
    output: usize,
    input: usize,
    thread_count: usize,
    packed_len: usize,
    width: Divisor,
    strip_count: Divisor,
    first_row: i32,
    first_len: i32,
}

impl Triangle {
    /// `diagonal` is 0 for the main one, and positive above it.
    pub fn new(width: usize, diagonal: i32) -> Self {
        let first_row = width.min(diagonal.min(0).unsigned_abs() as usize);
        Self { width, first_row, first_len: width.min(diagonal.max(0) as usize + 1) }
    }

    pub fn get_element_count(&self) -> usize {
        let row_count = self.width - self.first_row;
        let short_row_count = row_count.min(self.width - self.first_len);
        let short_row_total = (2 * self.first_len + short_row_count).saturating_sub(1);
        short_row_count * short_row_total / 2 + (row_count - short_row_count) * self.width
    }

    pub fn pack_matrices(&self, matrices: &View, packed: &View, cuda: CudaStream) -> Result<()> {
        self.copy_elements(PACK_ENTRY, [matrices, packed], [matrices, packed], cuda)
    }

    pub fn unpack_matrices(&self, packed: &View, matrices: &View, cuda: CudaStream) -> Result<()> {
        self.copy_elements(UNPACK_ENTRY, [matrices, packed], [packed, matrices], cuda)
    }

    fn copy_elements(
        &self,
        entry: &str,
        [matrices, packed]: [&View; 2],
        [input, output]: [&View; 2],
        cuda: CudaStream,
    ) -> Result<()> {
        if output.element_count() == 0 {
            return Ok(());
        }
        let Self { width, first_row, first_len } = *self;
        let (count, packed_len) = (matrices.element_count(), self.get_element_count());
        assert_eq!(count.div_ceil(width * width) * packed_len, packed.element_count());
        let strip_count = width.div_ceil(STRIP_LEN);
        let thread_count = count / width * strip_count;
        let (config, stream) = (LaunchConfig::for_items(thread_count), Some(cuda.stream));
        with_contiguous([output], [input], InPlace::Unsupported, stream, |[output], [input]| {
            let args = TriangleArgs {
                output,
                input,
                thread_count,
                packed_len,
                width: Divisor::new(width),
                strip_count: Divisor::new(strip_count),
                first_row: first_row as i32,
                first_len: first_len as i32,
            };
            // SAFETY: the arrays are contiguous and disjoint, and have the asserted sizes.
            unsafe { KERNELS.launch(entry, cuda.stream, config, &args) }
        })
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles([PACK_ENTRY, UNPACK_ENTRY]);
}
