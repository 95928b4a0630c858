//! The definition of a formula: its operands, their dtypes, and the names of its kernels.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::DType;

use crate::cpu::random::Seed;
use crate::cuda::launch::BLOCK_SIZE;
use crate::cuda::sort::create_config;
use crate::tensor::View;

pub(super) const MAX_OPERANDS: usize = 8;
const MAX_CONSTANTS: usize = 8;
const MAX_INTEGERS: usize = 6;

/// Defines an [`ElementwiseOp`] for each listed formula of the named files.
///
/// `NAME = formula<outputs, inputs, floats>;` has float32 operands. A fourth number counts integer
/// constants. `: [I8, F32]` before the semicolon gives each operand's dtype, outputs first. With
/// `NAME<T>`, the formula is a template, instantiated for the dtype of the operands marked `T`.
macro_rules! define_ops {
    (
        $($file:literal),+;
        $($name:ident $(<$generic:ident>)? =
            $formula:ident<$o:literal, $i:literal, $c:literal $(, $n:literal)?>
            $(: [$($dtype:ident),+])?;)+
    ) => {
        static FORMULA_SOURCE: hetu_core::device::kernel::KernelSource =
            kernel_source!(shared ["random.cu", "elementwise/kernels.cu"], $($file),+);

        $(pub static $name: $crate::cuda::elementwise::ElementwiseOp<$o, $i, $c $(, $n)?> =
            $crate::cuda::elementwise::ElementwiseOp::new(
                &$crate::cuda::elementwise::op::Formula {
                    source: &FORMULA_SOURCE,
                    dtypes: &[$($(define_ops!(@dtype $dtype)),+)?],
                    instances: define_ops!(
                        @instances $($generic)? [$formula],
                        concat!(", ", $o, ", ", $i, ", ", $c, ", 0" $(, "+", $n)?),
                        concat!($($(", dtype::", stringify!($dtype)),+)?)
                    ),
                },
            );
        )+

        #[test]
        #[ignore = "needs NVRTC"]
        fn formulas_compile() {
            $crate::cuda::elementwise::op::assert_formulas_compile(&[$($name.formula),+]);
        }
    };
    (@dtype T) => { None };
    (@dtype $dtype:ident) => { Some(hetu_core::memory::DType::$dtype) };
    (@instances [$formula:ident], $counts:expr, $dtypes:expr) => {
        &[define_ops!(@instance F32, stringify!($formula), $counts, $dtypes)]
    };
    (@instances T [$formula:ident], $counts:expr, $dtypes:expr) => {
        define_ops!(@instantiate [F32 I32 U32 I8 U8 I16 U16] $formula, $counts, $dtypes)
    };
    (@instantiate [$($dtype:ident)+] $formula:ident, $counts:expr, $dtypes:expr) => {
        &[$(define_ops!(
            @instance $dtype,
            concat!(stringify!($formula), "<dtype::", stringify!($dtype), ">"),
            $counts,
            $dtypes
        )),+]
    };
    (@instance $dtype:ident, $formula:expr, $counts:expr, $dtypes:expr) => {
        define_ops!(
            @entries $dtype,
            concat!("Op<", $formula, $counts, ", dtype::", stringify!($dtype), $dtypes, ">")
        )
    };
    (@entries $dtype:ident, $op:expr) => {
        $crate::cuda::elementwise::op::Instance {
            dtype: hetu_core::memory::DType::$dtype,
            contiguous: concat!("apply_contiguous<", $op, ">"),
            strided: [
                concat!("apply_strided<", $op, ", false, false>"),
                concat!("apply_strided<", $op, ", false, true>"),
                concat!("apply_strided<", $op, ", true, false>"),
                concat!("apply_strided<", $op, ", true, true>"),
            ],
            indexed: [
                concat!("apply_indexed<", $op, ", false, false>"),
                concat!("apply_indexed<", $op, ", false, true>"),
                concat!("apply_indexed<", $op, ", true, false>"),
                concat!("apply_indexed<", $op, ", true, true>"),
            ],
        }
    };
}
pub(crate) use define_ops;

/// A formula with `O` outputs, `I` inputs, `C` float constants, and `N` integer constants that
/// [`Self::with_integers`] has yet to bind.
#[derive(Clone, Copy)]
pub struct ElementwiseOp<const O: usize, const I: usize, const C: usize, const N: usize = 0> {
    pub(crate) formula: &'static Formula,
    integers: [i64; MAX_INTEGERS],
    seed: Seed,
}

pub(crate) struct Formula {
    pub source: &'static KernelSource,
    /// Of each operand; `None` stands for the template argument. Empty if all are float32.
    pub dtypes: &'static [Option<DType>],
    pub instances: &'static [Instance],
}

/// The kernels for one template argument. Each array is indexed by [`Access::get_entry_index`].
pub(crate) struct Instance {
    pub dtype: DType,
    pub contiguous: &'static str,
    pub strided: [&'static str; 4],
    pub indexed: [&'static str; 4],
}

/// Which elements of a row one thread computes: a vector in each of `item_count` equal parts.
#[derive(Clone, Copy)]
pub(super) struct Access {
    vector_len: usize,
    pub item_count: usize,
}

impl Access {
    #[inline]
    pub fn for_contiguous(operands: &[&View]) -> Self {
        let has_one_size =
            operands.iter().all(|view| view.element_size() == operands[0].element_size());
        Self { vector_len: get_vector_len(operands), item_count: if has_one_size { 2 } else { 4 } }
    }

    #[inline]
    pub fn for_rows(operands: &[&View], width: usize, is_vectorized: bool) -> Self {
        let Self { vector_len, item_count } = Self::for_contiguous(operands);
        let vector_len = if is_vectorized { vector_len } else { 1 };
        // Eight adjacent threads use a whole memory sector.
        let thread_len = item_count * vector_len;
        let is_split = width & (thread_len - 1) == 0 && width >= 8 * thread_len;
        Self { vector_len, item_count: if is_split { item_count } else { 1 } }
    }

    pub fn get_entry_index(self) -> usize {
        2 * usize::from(self.vector_len > 1) + usize::from(self.item_count > 1)
    }

    #[inline]
    pub fn configure_launch(self, element_count: usize) -> LaunchConfig {
        let thread_count = element_count >> (self.vector_len * self.item_count).ilog2();
        create_config(thread_count.div_ceil(BLOCK_SIZE).max(1), BLOCK_SIZE)
    }
}

#[repr(C)]
#[derive(Default)]
pub(super) struct ElementwiseArgs {
    operands: [usize; MAX_OPERANDS],
    constants: [f32; MAX_CONSTANTS],
    integers: [i64; MAX_INTEGERS],
    seed: Seed,
    count: usize,
}

impl<const O: usize, const I: usize, const C: usize, const N: usize> ElementwiseOp<O, I, C, N> {
    pub(crate) const fn new(formula: &'static Formula) -> Self {
        assert!(O > 0 && O + I <= MAX_OPERANDS && C <= MAX_CONSTANTS && N <= MAX_INTEGERS);
        assert!(formula.dtypes.is_empty() || formula.dtypes.len() == O + I);
        Self { formula, integers: [0; MAX_INTEGERS], seed: Seed { key: 0, sequence_number: 0 } }
    }

    #[inline]
    pub fn with_integers(self, values: [i64; N]) -> ElementwiseOp<O, I, C> {
        let Self { formula, mut integers, seed } = self;
        integers[..N].copy_from_slice(&values);
        ElementwiseOp { formula, integers, seed }
    }

    /// For a formula that takes an `RngState`.
    #[inline]
    pub fn with_seed(self, seed: Seed) -> Self {
        Self { seed, ..self }
    }

    /// Returns the kernel arguments, without the operands.
    #[inline]
    pub(super) fn create_args(self, constants: [f32; C]) -> ElementwiseArgs {
        let Self { integers, seed, .. } = self;
        let mut args = ElementwiseArgs { integers, seed, ..ElementwiseArgs::default() };
        args.constants[..C].copy_from_slice(&constants);
        args
    }
}

impl ElementwiseArgs {
    #[inline]
    pub fn with_operands(mut self, views: &[&View], count: usize) -> Self {
        self.operands.iter_mut().zip(views).for_each(|(address, view)| *address = view.address());
        Self { count, ..self }
    }
}

impl Formula {
    /// Checks the dtype of each operand, and returns the kernels for those dtypes.
    #[inline]
    pub(super) fn select_instance(&self, operands: &[&View]) -> Result<&'static Instance> {
        let generic_operand = self.dtypes.iter().position(Option::is_none);
        let argument = generic_operand.map_or(DType::F32, |index| operands[index].dtype());
        for (index, view) in operands.iter().enumerate() {
            view.ensure_dtype(self.dtypes.get(index).copied().flatten().unwrap_or(argument))?;
        }
        self.instances.iter().find(|instance| instance.dtype == argument).ok_or_else(|| {
            error!(
                Invalid,
                "an array has dtype {argument}; expected f32 or an integer of 8 to 32 bits"
            )
        })
    }
}

/// Returns the number of elements in a vector.
#[inline]
pub(super) fn get_vector_len(operands: &[&View]) -> usize {
    16 >> operands.iter().map(|view| view.element_size()).fold(1, usize::max).ilog2()
}

/// Whether `view` starts at a multiple of `vector_len` elements, which is a power of two.
#[inline]
pub(super) fn is_vector_aligned(view: &View, vector_len: usize) -> bool {
    view.address() & (vector_len * view.element_size() - 1) == 0
}

/// A contiguous kernel instantiates both the scalar and the vector form of its formula, so the
/// other kernels are compiled for the first formula only.
#[cfg(test)]
pub(crate) fn assert_formulas_compile(formulas: &[&Formula]) {
    let instances = formulas.iter().flat_map(|formula| formula.instances);
    let Instance { strided, indexed, .. } = formulas[0].instances[0];
    let entries = instances.map(|instance| instance.contiguous).chain(strided).chain(indexed);
    formulas[0].source.assert_compiles(entries);
}
