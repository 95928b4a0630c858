//! Applies a formula to the rows of tables that an array of ids selects.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::DType;
use smallvec::SmallVec;

use super::op::{
    Access, ElementwiseArgs, ElementwiseOp, Formula, MAX_OPERANDS, get_vector_len,
    is_vector_aligned,
};
use crate::cuda::divisor::Divisor;
use crate::cuda::stream::CudaStream;
use crate::tensor::operands::{InPlace, ensure_disjoint, with_contiguous};
use crate::tensor::shape::{ensure_shape, get_fixed_shape, split_last_axis};
use crate::tensor::{Contiguous, Temporary, View, fill_f32};

static ONE_HOT_KERNELS: KernelSource = kernel_source!(shared["random.cu"], "kernels.cu");

const SCATTER_ONES_ENTRY: &str = "scatter_ones";

/// An array, and which of its elements a formula receives for column `c` of id number `r`.
#[derive(Clone, Copy)]
pub struct IndexedOperand<'a> {
    view: &'a View<'a>,
    is_table: bool,
    is_scalar: bool,
}

impl<'a> IndexedOperand<'a> {
    /// `view[ids[r], c]`
    pub fn table(view: &'a View) -> Self {
        Self { view, is_table: true, is_scalar: false }
    }

    /// `view[r, c]`
    pub fn rows(view: &'a View) -> Self {
        Self { view, is_table: false, is_scalar: false }
    }

    /// `view[ids[r]]`, for an input only.
    pub fn table_scalars(view: &'a View) -> Self {
        Self { view, is_table: true, is_scalar: true }
    }

    /// `view[r]`, for an input only.
    pub fn row_scalars(view: &'a View) -> Self {
        Self { view, is_table: false, is_scalar: true }
    }

    /// Returns the elements between consecutive rows, or `None` if it needs a contiguous copy.
    fn get_row_stride(self, width: usize) -> Option<isize> {
        if !self.is_scalar {
            return self.view.is_contiguous().then_some(width as isize);
        }
        let mut axes = self.view.get_axes().into_iter().filter(|&(len, _)| len != 1);
        match (axes.next(), axes.next()) {
            (Some((_, stride)), None) => Some(stride),
            _ => self.view.is_contiguous().then_some(1),
        }
    }

    fn validate_shape(self, id_count: usize, [id_limit, width]: [usize; 2]) -> Result<()> {
        let Self { view, is_table, is_scalar } = self;
        let width = if is_scalar { 1 } else { width };
        if is_table {
            return ensure_shape(view, &[id_limit, width]);
        }
        ensure!(
            id_count.checked_mul(width) == Some(view.element_count())
                && (width == 1 || split_last_axis(view).1 == width),
            "shape {:?} is not {id_count} rows of {width} elements, one row for each id",
            view.shape()
        );
        Ok(())
    }
}

#[repr(C)]
struct Ids {
    values: usize,
    /// 0 for int32 values.
    bad_index_flag: usize,
    limit: usize,
}

#[repr(C)]
struct IndexedArgs {
    base: ElementwiseArgs,
    ids: Ids,
    gap: Divisor,
    row_strides: [isize; MAX_OPERANDS],
    table_mask: u32,
    scalar_mask: u32,
}

#[repr(C)]
struct OneHotArgs {
    output: usize,
    row_count: usize,
    ids: Ids,
}

impl<const O: usize, const I: usize, const C: usize> ElementwiseOp<O, I, C> {
    /// At least one operand is a table. If an output is one, no id in range may repeat.
    ///
    /// An int32 id out of range is padding: it zeroes its row of each output that is not a table.
    /// A float32 id out of range writes nothing, and sets the bad-index flag.
    #[inline]
    pub(crate) fn apply_indexed<'a>(
        self,
        outputs: [IndexedOperand<'a>; O],
        inputs: [IndexedOperand<'a>; I],
        ids: &View,
        constants: [f32; C],
        cuda: CudaStream,
    ) -> Result<()> {
        assert!(outputs.iter().all(|output| !output.is_scalar));
        let mut operands = [outputs[0]; MAX_OPERANDS];
        operands[..O].copy_from_slice(&outputs);
        operands[O..O + I].copy_from_slice(&inputs);
        launch_formula(self.formula, &operands[..O + I], O, ids, self.create_args(constants), cuda)
    }
}

impl<const O: usize, const C: usize> ElementwiseOp<O, 1, C> {
    /// The outputs are row `ids[r]` of each table, and the input is `rows[r]`. No id may repeat.
    pub(crate) fn scatter_rows(
        self,
        tables: [&View; O],
        ids: &View,
        rows: &View,
        constants: [f32; C],
        cuda: CudaStream,
    ) -> Result<()> {
        let (outputs, input) = (tables.map(IndexedOperand::table), IndexedOperand::rows(rows));
        self.apply_indexed(outputs, [input], ids, constants, cuda)
    }
}

impl ElementwiseOp<1, 1, 0> {
    /// The output is `rows[r]`, and the input is `table[ids[r]]`.
    pub(crate) fn gather_rows(
        self,
        rows: &View,
        ids: &View,
        table: &View,
        cuda: CudaStream,
    ) -> Result<()> {
        let (output, input) = (IndexedOperand::rows(rows), IndexedOperand::table(table));
        self.apply_indexed([output], [input], ids, [], cuda)
    }
}

/// Returns the number of rows of the tables, and the width of all rows.
fn get_table_shape(operands: &[IndexedOperand]) -> Result<[usize; 2]> {
    let tables = operands.iter().filter(|operand| operand.is_table);
    let table = tables.min_by_key(|table| table.is_scalar).expect("an operand is a table");
    if table.is_scalar {
        return Ok([table.view.element_count(), split_last_axis(operands[0].view).1]);
    }
    get_fixed_shape(table.view)
}

/// `operands` starts with the outputs.
fn launch_formula(
    formula: &Formula,
    operands: &[IndexedOperand],
    output_count: usize,
    ids: &View,
    base: ElementwiseArgs,
    cuda: CudaStream,
) -> Result<()> {
    let views: SmallVec<[_; MAX_OPERANDS]> = operands.iter().map(|operand| operand.view).collect();
    let (outputs, stream) = (&views[..output_count], Some(cuda.stream));
    let table_shape @ [limit, width] = get_table_shape(operands)?;
    operands.iter().try_for_each(|other| other.validate_shape(ids.element_count(), table_shape))?;
    let instance = formula.select_instance(&views)?;
    ensure_disjoint(outputs)?;
    let bad_index_flag = match ids.dtype() {
        DType::I32 => 0,
        DType::F32 => cuda.get_bad_index_flag()?,
        dtype => return Err(error!(Invalid, "the ids have dtype {dtype}; expected i32 or f32")),
    };
    let count = ids.element_count().checked_mul(width);
    let count = count.ok_or_else(|| error!(Invalid, "the rows of width {width} overflow usize"))?;
    if count == 0 {
        return Ok(());
    }
    let overlaps_output = |view: &View| outputs.iter().any(|output| output.overlaps(view));
    let mut row_strides = [0; MAX_OPERANDS];
    for (index, operand) in operands.iter().enumerate() {
        let is_output = index < output_count;
        let row_stride = operand.get_row_stride(width);
        if let Some(stride) = row_stride.filter(|_| is_output || !overlaps_output(operand.view)) {
            row_strides[index] = stride;
            continue;
        }
        let staged = match is_output {
            true => Contiguous::for_update(operand.view, stream),
            false => Contiguous::for_input(operand.view, stream, true),
        }?;
        let (staged_view, mut operands) = (staged.to_view(), operands.to_vec());
        operands[index].view = &staged_view;
        launch_formula(formula, &operands, output_count, ids, base, cuda)?;
        drop(staged_view);
        return if is_output { staged.write_back() } else { Ok(()) };
    }
    let ids = Contiguous::for_input(ids, stream, overlaps_output(ids))?;
    let vector_len = get_vector_len(&views);
    let is_vectorized = width.is_multiple_of(vector_len)
        && operands
            .iter()
            .all(|other| other.is_scalar || is_vector_aligned(other.view, vector_len));
    let access = Access::for_rows(&views, width, is_vectorized);
    let get_mask = |get_bit: fn(&IndexedOperand) -> bool| {
        operands.iter().rev().fold(0, |mask, operand| mask << 1 | u32::from(get_bit(operand)))
    };
    let args = IndexedArgs {
        base: base.with_operands(&views, count),
        ids: Ids { values: ids.address(), bad_index_flag, limit },
        gap: Divisor::new(width / access.item_count),
        row_strides,
        table_mask: get_mask(|operand| operand.is_table),
        scalar_mask: get_mask(|operand| operand.is_scalar),
    };
    let config = access.configure_launch(count);
    let entry = instance.indexed[access.get_entry_index()];
    // SAFETY: each table has `limit` rows and each other operand a row for each id, at
    // `row_strides`. The kernel checks each id.
    unsafe { formula.source.launch(entry, cuda.stream, config, &args) }
}

/// Sets row `r` of `output` to 1 in column `ids[r]`, and to 0 elsewhere.
pub fn encode_one_hot(ids: &View, output: &View, cuda: CudaStream) -> Result<()> {
    let (leading_shape, class_count) = split_last_axis(output);
    ensure_shape(ids, leading_shape)?;
    let ids_copy =
        ids.overlaps(output).then(|| Temporary::from_copy(ids, cuda.stream)).transpose()?;
    let ids = ids_copy.as_ref().map_or(ids, Temporary::view);
    let (row_count, stream) = (ids.element_count(), Some(cuda.stream));
    fill_f32(output, 0.0, stream)?;
    with_contiguous([output], [ids], InPlace::Unsupported, stream, |[output], [values]| {
        let ids = Ids { values, bad_index_flag: cuda.get_bad_index_flag()?, limit: class_count };
        let args = OneHotArgs { output, row_count, ids };
        let config = LaunchConfig::for_items(row_count);
        // SAFETY: the output has a row of `class_count` for each id, and the kernel checks each id.
        unsafe { ONE_HOT_KERNELS.launch(SCATTER_ONES_ENTRY, cuda.stream, config, &args) }
    })
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    ONE_HOT_KERNELS.assert_compiles([SCATTER_ONES_ENTRY]);
}
