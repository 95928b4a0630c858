//! The table of `libc_runtime_api.so`: each exported name, its ABI versions, and its adapter.
//!
//! The shims and the headers of every version are generated from it.

use std::ops::Range;

use hetu_core::Result;

use crate::boundary::{run_or_exit, run_or_print_error};

/// Builds a `&[Export]` and defines its C functions. The first argument is an [`OnError`] variant.
///
/// An entry is `Name = |parameter: Type, ...| body`, where each type implements `Parameter` and the
/// body is a `Result<()>`. `Name[2..6]` limits it to a half-open range of ABI versions.
///
/// Each entry defines `abi_<size>_<first>to<end>_c_runtime__<Name>` for both sizes of `DLArray`.
/// The `Makefile` selects those of each version for its shim.
macro_rules! exports {
    ($on_error:ident, $(
        $(#[doc = $doc:literal])*
        $name:ident $([$($first:literal)? .. $($end:literal)?])? =
            |$($parameter:ident: $type:ty),+| $(-> Result<$returned:ty>)? $body:expr
    ),+ $(,)?) => {
        &[$({
            use $crate::hetu::exports::{Export, OnError, Returned};
            use $crate::hetu::parameters::{Call, Parameter};
            use $crate::hetu::types::ArrayLayout;

            type Value = exports!(@first_type $($returned,)? (),);
            type RawValue = <Value as Returned>::Raw;

            #[inline(never)]
            #[allow(clippy::too_many_arguments)]
            unsafe fn run_adapter(
                $($parameter: <$type as Parameter>::Raw,)+
                layout: ArrayLayout,
            ) -> RawValue {
                Value::run(stringify!($name), OnError::$on_error, || {
                    let mut call = Call::new(layout);
                    $(
                        let name = stringify!($parameter);
                        // SAFETY: a pointer is null, or valid for what its type's header describes.
                        let $parameter = unsafe { <$type>::decode($parameter, name, &mut call) }?;
                    )+
                    call.ensure_stream_for_gpu()?;
                    $(let $parameter = <$type>::to_argument(&$parameter);)+
                    $body
                })
            }

            exports!(
                @define [Untyped "40", Typed "48"],
                concat!($($($first,)?)? "to", $($($end,)?)? "_c_runtime__", stringify!($name)),
                ($($parameter: <$type as Parameter>::Raw),+),
                ($($parameter),+)
            );

            Export {
                name: stringify!($name),
                versions: [$($($first,)?)? 1][0]..[$($($end,)?)? u32::MAX][0],
                doc: &[$($doc),*],
                parameters: &[$((<$type as Parameter>::C_TYPE, stringify!($parameter))),+],
                return_type: <Value as Returned>::C_TYPE,
            }
        }),+]
    };
    (@first_type $first:ty, $($other:ty,)*) => { $first };
    (@define [$($layout:ident $size:literal),+], $suffix:expr, $parameters:tt, $arguments:tt) => {
        $(const _: () = {
            #[unsafe(export_name = concat!("abi_", $size, "_", $suffix))]
            #[allow(improper_ctypes_definitions)]
            unsafe extern "C" fn call_adapter $parameters -> RawValue {
                // SAFETY: the arguments are valid as the header describes, and the shim of a
                // version exports only the function for that version's layout.
                unsafe { exports!(@call $arguments, ArrayLayout::$layout) }
            }
        };)+
    };
    (@call ($($argument:ident),+), $layout:expr) => { run_adapter($($argument,)+ $layout) };
}

/// The signature of an exported name in a range of ABI versions.
pub struct Export {
    pub name: &'static str,
    pub versions: Range<u32>,
    /// The lines of its comment.
    pub doc: &'static [&'static str],
    /// The C type and the name of each. The type `void` stands for an empty list.
    pub parameters: &'static [(&'static str, &'static str)],
    pub return_type: &'static str,
}

/// What a function does after it has printed the cause of a failure.
#[derive(Clone, Copy)]
pub enum OnError {
    /// For the calls whose status Hetu ignores.
    Exit,
    ReturnStatus,
}

/// What an adapter returns on success.
pub trait Returned: Sized {
    type Raw;
    const C_TYPE: &str;

    fn run(function: &str, on_error: OnError, body: impl FnOnce() -> Result<Self>) -> Self::Raw;
}

impl Returned for () {
    type Raw = i32;
    const C_TYPE: &str = "int32_t";

    #[inline]
    fn run(function: &str, on_error: OnError, body: impl FnOnce() -> Result<()>) -> i32 {
        match on_error {
            OnError::Exit => run_or_exit(function, || body().map(|()| 0)),
            OnError::ReturnStatus => run_or_print_error(function, body),
        }
    }
}

/// A value leaves no room for a status, so a failure always ends the process.
impl Returned for u64 {
    type Raw = u64;
    const C_TYPE: &str = "uint64_t";

    fn run(function: &str, _: OnError, body: impl FnOnce() -> Result<u64>) -> u64 {
        run_or_exit(function, body)
    }
}
