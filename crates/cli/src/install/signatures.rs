//! The parameters of each function of the four libraries, as far as a ctypes call must match them.

use std::collections::HashMap;
use std::fmt;

use _nccl_runtime::hetu::{OPERATOR_TABLES, RUNTIME_TABLES};

/// How a value is passed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueKind {
    /// An integer of at most 32 bits, or a boolean.
    Int,
    Long,
    Float,
    Double,
    Pointer,
    Struct,
}

/// The parameters of a library's functions, by name.
pub type Signatures = HashMap<&'static str, Vec<ValueKind>>;

/// The Python variable that holds each communicator library, and the library's header.
pub const COMMUNICATOR_HEADERS: [(&str, &str); 3] = [
    ("lib_nccl", include_str!("../../../../include/hetu/nccl_runtime.h")),
    ("lib_mpi", include_str!("../../../../include/hetu/mpi_runtime_api.h")),
    ("lib_mpi_nccl", include_str!("../../../../include/hetu/mpi_nccl_runtime_api.h")),
];

impl ValueKind {
    /// Returns what a type or a function of `ctypes` creates.
    pub fn from_ctypes_name(name: &str) -> Option<Self> {
        Some(match &*name.replacen("c_u", "c_", 1) {
            "c_bool" | "c_byte" | "c_short" | "c_int" | "c_int8" | "c_int16" | "c_int32" => {
                Self::Int
            }
            "c_long" | "c_longlong" | "c_int64" | "c_size_t" | "c_ssize_t" => Self::Long,
            "c_float" => Self::Float,
            "c_double" => Self::Double,
            "byref" | "pointer" | "c_void_p" | "c_char_p" => Self::Pointer,
            _ => return None,
        })
    }

    /// `declaration` is a C type, with or without a parameter name. Returns `None` for `void`.
    fn from_c_declaration(declaration: &str) -> Option<Self> {
        Some(match declaration.split_whitespace().next()? {
            _ if declaration.contains('*') => Self::Pointer,
            "void" => return None,
            "uint8_t" | "int32_t" | "uint32_t" => Self::Int,
            "int64_t" | "uint64_t" | "size_t" => Self::Long,
            "float" => Self::Float,
            "double" => Self::Double,
            _ => Self::Struct,
        })
    }

    /// Hetu keeps some pointers in 64-bit integers, and a callee may ignore an integer's high bits.
    pub fn can_be_passed_as(self, parameter: Self) -> bool {
        self == parameter || (self == Self::Long && matches!(parameter, Self::Pointer | Self::Int))
    }
}

impl fmt::Display for ValueKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Int => "an int",
            Self::Long => "a 64-bit integer",
            Self::Float => "a float",
            Self::Double => "a double",
            Self::Pointer => "a pointer",
            Self::Struct => "a struct",
        })
    }
}

pub fn list_array_signatures(version: u32) -> Signatures {
    let exports = RUNTIME_TABLES.iter().chain(OPERATOR_TABLES).copied().flatten();
    let signatures = exports.filter(|export| export.versions.contains(&version)).map(|export| {
        let types = export.parameters.iter().map(|(c_type, _)| *c_type);
        (export.name, types.filter_map(ValueKind::from_c_declaration).collect())
    });
    signatures.collect()
}

/// Reads the prototypes of a header that cbindgen has generated.
pub fn parse_header(header: &'static str) -> Signatures {
    let code = header.split("/*").filter_map(|text| Some(text.split_once("*/")?.1));
    let signatures = code.flat_map(|text| text.split(';')).filter_map(|prototype| {
        let (head, parameters) = prototype.strip_suffix(')')?.rsplit_once('(')?;
        let kinds = parameters.split(',').filter_map(ValueKind::from_c_declaration);
        Some((head.rsplit([' ', '*']).next()?, kinds.collect()))
    });
    signatures.collect()
}
