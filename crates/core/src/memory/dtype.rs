//! Element types.

use std::fmt;

/// The discriminants are those of the C API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum DType {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    Bf16,
    F32,
    F64,
    C64,
    C128,
    Bool,
    F8E4M3,
    F8E5M2,
}

use DType::*;

impl DType {
    pub const ALL: [Self; 17] = [
        I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64, C64, C128, Bool, F8E4M3, F8E5M2,
    ];

    #[inline]
    pub fn size(self) -> usize {
        match self {
            I8 | U8 | Bool | F8E4M3 | F8E5M2 => 1,
            I16 | U16 | F16 | Bf16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | C64 => 8,
            C128 => 16,
        }
    }

    pub fn is_integer(self) -> bool {
        matches!(self, I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64)
    }

    pub fn is_complex(self) -> bool {
        matches!(self, C64 | C128)
    }

    /// Whether it is a float that accumulates in f32.
    pub fn is_narrow_float(self) -> bool {
        matches!(self, F16 | Bf16 | F8E4M3 | F8E5M2)
    }

    /// The dtype of a complex number's parts, or else itself.
    #[inline]
    pub fn to_real(self) -> Self {
        match self {
            C64 => F32,
            C128 => F64,
            _ => self,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            C64 => f.write_str("complex64"),
            C128 => f.write_str("complex128"),
            _ => f.write_str(&format!("{self:?}").to_lowercase()),
        }
    }
}
