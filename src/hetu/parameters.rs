//! The parameter types of the adapters in `exports!`: how each is validated and converted.

use std::ffi::c_void;

use hetu_core::Result;
use hetu_core::device::{self, MemoryLocation};
use hetu_core::memory::DType;
use hetu_ops::tensor::View;

use super::types::{
    ArrayLayout, DLArray, DLContext, DLEvent, DLStream, ensure_same_device, select_stream_at,
    to_optional_stream,
};

/// What the earlier parameters of a call determine for the later ones.
pub struct Call {
    layout: ArrayLayout,
    /// Of the first operand.
    location: Option<MemoryLocation>,
    has_stream: bool,
}

impl Call {
    #[inline]
    pub fn new(layout: ArrayLayout) -> Self {
        Self { layout, location: None, has_stream: false }
    }

    /// A function without a [`Stream`] parameter is a CPU operator.
    #[inline]
    pub fn ensure_stream_for_gpu(&self) -> Result<()> {
        ensure!(
            self.has_stream || self.location.and_then(MemoryLocation::gpu).is_none(),
            "this is a CPU operator, and its arrays are on a GPU"
        );
        Ok(())
    }

    /// # Safety
    /// As for [`ArrayLayout::to_view`].
    unsafe fn read_operand(&mut self, array: *const DLArray, name: &str) -> Result<View<'static>> {
        // SAFETY: `array` is null, or has this layout and describes valid memory.
        let operand = unsafe { self.layout.to_view(array, name) }?;
        ensure!(
            operand.is_aligned(),
            "`{name}` is not aligned to {} bytes: its data pointer is {:#x}",
            operand.element_size(),
            operand.address()
        );
        ensure_same_device(*self.location.get_or_insert(operand.location()), operand.location())?;
        Ok(operand)
    }

    /// # Safety
    /// As for [`ArrayLayout::to_view`].
    unsafe fn read_int_operand(
        &mut self,
        array: *const DLArray,
        name: &str,
    ) -> Result<View<'static>> {
        // SAFETY: `array` is null, or has this layout and describes valid memory.
        let operand = unsafe { self.read_operand(array, name) }?;
        let dtype = operand.dtype();
        ensure!(dtype.size() == 4, "`{name}` has dtype {dtype}; expected int32 values");
        Ok(operand.reinterpret_as(DType::I32))
    }
}

pub trait Parameter {
    /// What C passes.
    type Raw;
    type Decoded;
    /// What the adapter receives.
    type Argument<'a>;
    const C_TYPE: &str;

    /// # Safety
    /// A pointer is null or valid. An array has the call's layout, and its memory stays valid until
    /// the result has been dropped and the work queued on it has ended.
    unsafe fn decode(raw: Self::Raw, name: &str, call: &mut Call) -> Result<Self::Decoded>;

    fn to_argument(decoded: &Self::Decoded) -> Self::Argument<'_>;
}

macro_rules! define_array_parameters {
    ($($(#[$doc:meta])* $type:ident: $c_type:literal = $read:expr;)+) => {$(
        $(#[$doc])*
        pub struct $type;

        impl Parameter for $type {
            type Raw = *const DLArray;
            type Decoded = View<'static>;
            type Argument<'a> = &'a View<'a>;
            const C_TYPE: &str = $c_type;

            #[inline]
            unsafe fn decode(raw: Self::Raw, name: &str, call: &mut Call) -> Result<View<'static>> {
                let read: unsafe fn(&mut Call, Self::Raw, &str) -> Result<View<'static>> = $read;
                // SAFETY: `raw` is null, or has the call's layout and describes valid memory.
                unsafe { read(call, raw, name) }
            }

            #[inline]
            fn to_argument<'a>(view: &'a View<'static>) -> &'a View<'a> {
                view
            }
        }
    )+};
}

/// # Safety
/// As for [`ArrayLayout::to_view`].
unsafe fn read_array(call: &mut Call, array: *const DLArray, name: &str) -> Result<View<'static>> {
    // SAFETY: `array` is null, or has this layout and describes valid memory.
    unsafe { call.layout.to_view(array, name) }
}

define_array_parameters! {
    /// An aligned array on the device of the other operands. It is float32 unless it has a dtype.
    Input: "const DLOperand *" = Call::read_operand;
    /// An [`Input`] that is written, and possibly read.
    Output: "DLOperand *" = Call::read_operand;
    /// An [`Input`] that holds int32 values, whichever 4-byte dtype it declares.
    IntInput: "const DLOperand *" = Call::read_int_operand;
    /// An [`IntInput`] that is written.
    IntOutput: "DLOperand *" = Call::read_int_operand;
    /// An array on any device, with any alignment.
    Source: "const DLOperand *" = read_array;
    /// A [`Source`] that is written.
    Destination: "DLOperand *" = read_array;
}

/// An array that may be null.
impl<P: Parameter<Raw = *const DLArray>> Parameter for Option<P> {
    type Raw = P::Raw;
    type Decoded = Option<P::Decoded>;
    type Argument<'a> = Option<P::Argument<'a>>;
    const C_TYPE: &str = P::C_TYPE;

    unsafe fn decode(raw: P::Raw, name: &str, call: &mut Call) -> Result<Self::Decoded> {
        // SAFETY: `raw` has the call's layout and describes valid memory.
        (!raw.is_null()).then(|| unsafe { P::decode(raw, name, call) }).transpose()
    }

    fn to_argument(decoded: &Self::Decoded) -> Self::Argument<'_> {
        decoded.as_ref().map(P::to_argument)
    }
}

/// The stream for the operands before it, as [`select_stream_at`] selects it.
pub struct Stream;

impl Parameter for Stream {
    type Raw = *const DLStream;
    type Decoded = Option<device::Stream>;
    type Argument<'a> = Option<device::Stream>;
    const C_TYPE: &str = "const DLStream *";

    #[inline]
    unsafe fn decode(raw: Self::Raw, _: &str, call: &mut Call) -> Result<Self::Decoded> {
        call.has_stream = true;
        // SAFETY: `raw` is null or a live DLStream.
        unsafe { select_stream_at(call.location.unwrap_or(MemoryLocation::Host), raw) }
    }

    #[inline]
    fn to_argument(stream: &Self::Decoded) -> Self::Decoded {
        *stream
    }
}

/// The stream as it is given, or `None` for null.
pub struct GivenStream;

impl Parameter for GivenStream {
    type Raw = *const DLStream;
    type Decoded = Option<device::Stream>;
    type Argument<'a> = Option<device::Stream>;
    const C_TYPE: &str = "const DLStream *";

    unsafe fn decode(raw: Self::Raw, _: &str, _: &mut Call) -> Result<Self::Decoded> {
        // SAFETY: `raw` is null or a live DLStream.
        unsafe { to_optional_stream(raw) }
    }

    fn to_argument(stream: &Self::Decoded) -> Self::Decoded {
        *stream
    }
}

/// An array that is never accessed.
pub type Unused = *const DLArray;

/// The one parameter of a function that has none in C.
pub type Void = ();

macro_rules! define_plain_parameters {
    ($($type:ty: $c_type:literal,)+) => {$(
        impl Parameter for $type {
            type Raw = Self;
            type Decoded = Self;
            type Argument<'a> = Self;
            const C_TYPE: &str = $c_type;

            #[inline]
            unsafe fn decode(raw: Self, _: &str, _: &mut Call) -> Result<Self> {
                Ok(raw)
            }

            #[inline]
            fn to_argument(value: &Self) -> Self {
                *value
            }
        }
    )+};
}

// ctypes passes a bare Python integer or boolean as `i32`, whatever Hetu's C declares, and defines
// only the low byte of a `c_bool`, which is `u8` here.
define_plain_parameters! {
    (): "void",
    u8: "uint8_t",
    i32: "int32_t",
    u32: "uint32_t",
    i64: "int64_t",
    u64: "uint64_t",
    usize: "size_t",
    f32: "float",
    f64: "double",
    *const i32: "const int32_t *",
    *const i64: "const int64_t *",
    *mut i32: "int32_t *",
    *mut u64: "uint64_t *",
    *mut usize: "size_t *",
    *mut f32: "float *",
    *mut *mut c_void: "void **",
    DLContext: "DLContext",
    *const DLArray: "const DLOperand *",
    *mut DLArray: "DLOperand *",
    *mut *mut DLArray: "DLOperand **",
    *mut DLStream: "DLStream *",
    *mut *mut DLStream: "DLStream **",
    *const DLEvent: "const DLEvent *",
    *mut DLEvent: "DLEvent *",
    *mut *mut DLEvent: "DLEvent **",
}
