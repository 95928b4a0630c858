//! Strided copy and fill within one memory location: by a kernel on a CUDA device, else by the CPU.

use bytemuck::Pod;
use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::device::kernel::{KernelGroup, KernelSource, LaunchConfig};
use hetu_core::memory::DType;

use super::view::{Dims, View};

static KERNELS: KernelSource = KernelSource::new(
    "strided_copy.cu",
    concat!(include_str!("../dependent_launch.cu"), include_str!("strided_copy.cu")),
)
.with_dependent_launch();

/// A kernel's entry names, indexed by whether its index has 32 bits.
macro_rules! entry_names {
    ($type:literal, $items:literal) => {
        [
            concat!("strided_copy<", $type, ", ", $items, ", u64>"),
            concat!("strided_copy<", $type, ", ", $items, ", unsigned>"),
        ]
    };
}

/// Each thread copies four 4-byte elements as one vector.
const VECTORIZED_ENTRIES: [&str; 2] = entry_names!("uint4", 1);
/// Indexed by the base-2 logarithm of the element size, then by whether the rows are long.
const SCALAR_ENTRIES: [[[&str; 2]; 2]; 5] = [
    [entry_names!("unsigned char", 4), entry_names!("unsigned char", 8)],
    [entry_names!("unsigned short", 4), entry_names!("unsigned short", 8)],
    [entry_names!("unsigned", 4), entry_names!("unsigned", 8)],
    [entry_names!("u64", 4), entry_names!("u64", 8)],
    [entry_names!("uint4", 4), entry_names!("uint4", 8)],
];
const TRANSPOSE_ENTRY: &str = "transpose_tiles";

const MAX_AXES: usize = 12;
const TILE: usize = 64;
const WARP_SIZE: usize = 32;
/// From this row length on, few threads are idle although each warp copies 256 elements.
const LONG_ROW_LEN: usize = 1024;
/// Enough threads to saturate a GPU. Beyond that each runs up to four iterations, because starting
/// a thread costs as much as one iteration.
const SATURATING_THREADS: usize = 1 << 19;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Axis {
    len: usize,
    dst_stride: isize,
    src_stride: isize,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct StridedCopyArgs {
    dst: usize,
    /// 0 for a fill.
    src: usize,
    count: usize,
    row_len: usize,
    axis_count: u32,
    /// The fill value, repeated.
    fill_pattern: [u8; 16],
    /// Innermost first.
    axes: [Axis; MAX_AXES],
}

/// Sets every element of a float32 view. Without a stream, `dst` must be accessible to the CPU.
pub fn fill_f32(dst: &View, value: f32, stream: Option<Stream>) -> Result<()> {
    dst.ensure_dtype(DType::F32)?;
    fill_bytes(dst, &value.to_ne_bytes(), stream)
}

/// [`fill_f32`] for an integer view too. It truncates `value` and clamps it to the dtype's range.
pub fn fill_converted(dst: &View, value: f32, stream: Option<Stream>) -> Result<()> {
    match dst.dtype() {
        DType::I32 => fill_bytes(dst, &(value as i32).to_ne_bytes(), stream),
        DType::U32 => fill_bytes(dst, &(value as u32).to_ne_bytes(), stream),
        DType::I16 => fill_bytes(dst, &(value as i16).to_ne_bytes(), stream),
        DType::U16 => fill_bytes(dst, &(value as u16).to_ne_bytes(), stream),
        DType::I8 => fill_bytes(dst, &(value as i8).to_ne_bytes(), stream),
        DType::U8 => fill_bytes(dst, &[value as u8], stream),
        _ => fill_f32(dst, value, stream),
    }
}

/// [`fill_f32`] for any dtype. `value` holds the bytes of one element.
#[inline]
pub fn fill_bytes(dst: &View, value: &[u8], stream: Option<Stream>) -> Result<()> {
    assert_eq!(value.len(), dst.element_size());
    let pattern = std::array::from_fn(|index| value[index % value.len()]);
    StridedCopyArgs::new(dst, None, pattern)?.run(value.len(), stream)
}

/// The kernels for float32 arrays of less than 2^32 elements.
pub(crate) fn get_common_kernels() -> KernelGroup {
    let [short_row_entries, long_row_entries] = SCALAR_ENTRIES[2];
    let entries = [VECTORIZED_ENTRIES, short_row_entries, long_row_entries].map(|[_, entry]| entry);
    KERNELS.create_group(&[&entries[..], &[TRANSPOSE_ENTRY]].concat())
}

/// Copies between disjoint views of one dtype and shape, in one memory location.
pub(super) fn copy_strided(src: &View, dst: &View, stream: Option<Stream>) -> Result<()> {
    assert!(src.shape() == dst.shape() && src.dtype() == dst.dtype());
    StridedCopyArgs::new(dst, Some(src), [0; 16])?.run(dst.element_size(), stream)
}

impl StridedCopyArgs {
    fn new(dst: &View, src: Option<&View>, fill_pattern: [u8; 16]) -> Result<Self> {
        let mut merged: Dims<Axis> = Dims::new();
        for (index, &len) in dst.shape().iter().enumerate().rev().filter(|&(_, &len)| len != 1) {
            let src_stride = src.map_or(0, |src| src.strides()[index]);
            let axis = Axis { len, dst_stride: dst.strides()[index], src_stride };
            match merged.last_mut() {
                Some(inner) if inner.can_merge_with(axis) => inner.len *= len,
                _ => merged.push(axis),
            }
        }
        if merged.is_empty() {
            merged.push(Axis { len: 1, dst_stride: 1, src_stride: 1 });
        }
        let axis_count = merged.len();
        ensure!(
            axis_count <= MAX_AXES,
            "the strided arrays have {axis_count} axes that cannot be merged; \
             the maximum is {MAX_AXES}"
        );
        let mut axes = [Axis::default(); MAX_AXES];
        axes[..axis_count].copy_from_slice(&merged);
        Ok(Self {
            dst: dst.address(),
            src: src.map_or(0, View::address),
            count: dst.element_count(),
            row_len: axes[0].len,
            axis_count: axis_count as u32,
            fill_pattern,
            axes,
        })
    }

    fn run(mut self, element_size: usize, stream: Option<Stream>) -> Result<()> {
        let run_on_cpu = move || {
            let (axis_index, dst, src) = (self.axis_count as usize - 1, self.dst, self.src);
            match element_size {
                1 => self.copy_axis::<u8>(axis_index, dst as _, src as _),
                2 => self.copy_axis::<u16>(axis_index, dst as _, src as _),
                4 => self.copy_axis::<u32>(axis_index, dst as _, src as _),
                8 => self.copy_axis::<u64>(axis_index, dst as _, src as _),
                16 => self.copy_axis::<u128>(axis_index, dst as _, src as _),
                _ => unreachable!("no dtype has {element_size} bytes"),
            }
            Ok(())
        };
        match stream {
            _ if self.count == 0 => Ok(()),
            None => run_on_cpu(),
            Some(stream) if stream.gpu().cuda_device().is_none() => {
                stream.queue_host_task(run_on_cpu)
            }
            Some(stream) => {
                let (entry, config) = self.plan_launch(element_size);
                // SAFETY: `self` has the layout of the kernel's struct, and its axes address only
                // elements of the views, in the units that `entry` copies.
                unsafe { KERNELS.launch(entry, stream, config, &self) }
            }
        }
    }

    /// Copies or fills the axes up to `axis_index` on the CPU. `T` has the size of an element.
    fn copy_axis<T: Pod>(&self, axis_index: usize, dst: *mut T, src: *const T) {
        let Axis { len, dst_stride, src_stride } = self.axes[axis_index];
        let pointers = (0..len as isize)
            .map(|i| (dst.wrapping_offset(i * dst_stride), src.wrapping_offset(i * src_stride)));
        if axis_index > 0 {
            return pointers.for_each(|(dst, src)| self.copy_axis(axis_index - 1, dst, src));
        }
        let value: T = bytemuck::pod_read_unaligned(&self.fill_pattern[..size_of::<T>()]);
        // SAFETY: the axes address exactly the elements of the views, which are disjoint.
        unsafe {
            match (self.src, dst_stride, src_stride) {
                (0, 1, _) => (0..len).for_each(|i| dst.add(i).write_unaligned(value)),
                (0, ..) => pointers.for_each(|(dst, _)| dst.write_unaligned(value)),
                (_, 1, 1) => {
                    dst.cast::<u8>().copy_from_nonoverlapping(src.cast(), len * size_of::<T>())
                }
                _ => pointers.for_each(|(dst, src)| dst.write_unaligned(src.read_unaligned())),
            }
        }
    }

    /// Selects a kernel, and converts the axes and `count` to the units that it expects.
    fn plan_launch(&mut self, element_size: usize) -> (&'static str, LaunchConfig) {
        let axes = &mut self.axes[..self.axis_count as usize];
        let (inner, is_32_bit) = (axes[0], self.count <= u32::MAX as usize);
        // The transposing and the vectorized kernel are only for 4-byte elements.
        let has_contiguous_dst_rows = element_size == 4 && inner.dst_stride == 1;
        let contiguous_src_axis =
            axes.iter().position(|axis| axis.src_stride == 1 && axis.len >= TILE / 4);
        if let Some(index @ 1..) = contiguous_src_axis
            && is_32_bit
            && has_contiguous_dst_rows
            && inner.len >= TILE / 4
        {
            axes.swap(1, index);
            let plane_count: usize = axes[2..].iter().map(|axis| axis.len).product();
            let tile_count = axes[0].len.div_ceil(TILE) * axes[1].len.div_ceil(TILE) * plane_count;
            let blocks = [tile_count as u32, 1, 1];
            return (TRANSPOSE_ENTRY, LaunchConfig { blocks, ..LaunchConfig::for_items(1) });
        }
        let is_vectorized = has_contiguous_dst_rows
            && (inner.src_stride == 1 || self.src == 0)
            && inner.len.is_multiple_of(4)
            && (self.dst | self.src).is_multiple_of(16)
            && axes[1..].iter().all(|axis| (axis.dst_stride | axis.src_stride) % 4 == 0);
        let [short_row_entries, long_row_entries] = SCALAR_ENTRIES[element_size.ilog2() as usize];
        let (entries, threads_per_row) = match inner.len {
            len if is_vectorized => (VECTORIZED_ENTRIES, len / 4),
            len @ ..LONG_ROW_LEN => (short_row_entries, len.div_ceil(4)),
            len => (long_row_entries, len.div_ceil(8).next_multiple_of(WARP_SIZE)),
        };
        axes[0].len = threads_per_row;
        self.count = self.count / inner.len * threads_per_row;
        if is_vectorized {
            for axis in &mut axes[1..] {
                axis.dst_stride /= 4;
                axis.src_stride /= 4;
            }
        }
        let thread_count = self.count.min(SATURATING_THREADS).max(self.count / 4);
        (entries[usize::from(is_32_bit)], LaunchConfig::for_items(thread_count))
    }
}

impl Axis {
    /// Whether one step along `outer` equals `self.len` steps along `self`, in both views.
    fn can_merge_with(self, outer: Self) -> bool {
        let scale_stride = |stride: isize| stride.checked_mul(self.len as isize);
        (scale_stride(self.dst_stride), scale_stride(self.src_stride))
            == (Some(outer.dst_stride), Some(outer.src_stride))
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    let scalar_entries = SCALAR_ENTRIES.concat().concat().into_iter();
    KERNELS.assert_compiles(scalar_entries.chain(VECTORIZED_ENTRIES).chain([TRANSPOSE_ENTRY]));
}
