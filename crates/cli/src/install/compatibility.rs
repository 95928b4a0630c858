//! Determines from a Hetu tree's Python source which libraries are compatible with it.
//!
//! Hetu declares no ctypes prototypes, so the source text of a call defines its ABI. A library is
//! compatible if it has each function that the tree calls, with matching parameters. This needs no
//! git history, and tolerates edits to anything else.

use std::collections::BTreeMap;
use std::path::Path;

use _nccl_runtime::hetu::VERSION_COMMITS;
use hetu_core::Result;

use super::python_source::{ForeignCall, Module, read_modules};
use super::signatures::{
    COMMUNICATOR_HEADERS, Signatures, ValueKind, list_array_signatures, parse_header,
};

/// The ABI version whose `DLArray` has `TYPE_FIELDS` after `BASE_FIELDS`.
pub const TYPED_VERSION: u32 = VERSION_COMMITS.len() as u32;
const BASE_FIELDS: [&str; 5] = ["data", "ctx", "ndim", "shape", "stride"];
const TYPE_FIELDS: [&str; 2] = ["nbits", "dtype"];

pub struct Compatibility {
    pub array: ArrayCompatibility,
    /// The incompatibilities with the three communicator libraries.
    pub communicator_mismatches: Vec<String>,
    /// Whether the tree reduces host name hashes modulo 1000003.
    pub has_modular_hash: bool,
}

/// The result for one version of `libc_runtime_api.so`.
pub struct ArrayCompatibility {
    pub version: u32,
    pub mismatches: Vec<String>,
    /// The functions that the library lacks, and that only dead code calls.
    pub unused_functions: Vec<String>,
}

impl Compatibility {
    pub fn from_source_tree(root: &Path) -> Result<Self> {
        let package = root.join("python/hetu");
        let modules = read_modules(&package)?;
        // A symlinked directory is read once, possibly under another name.
        let resolve_path = |name: &str| package.join(name).canonicalize().ok();
        let find_module = |name| {
            let path = resolve_path(name)?;
            modules.iter().find(|module| resolve_path(&module.name).as_ref() == Some(&path))
        };
        let Some(fields) = find_module("ndarray.py").and_then(Module::parse_dlarray_fields) else {
            return Err(error!(
                Invalid,
                "{} is not a Hetu tree: it has no python/hetu/ndarray.py that defines DLArray",
                root.display()
            ));
        };
        let appended_fields = fields.strip_prefix(&BASE_FIELDS);
        let is_typed = appended_fields.is_some_and(|fields| fields.starts_with(&TYPE_FIELDS));
        let mut array = select_version(&modules, is_typed);
        let mut communicator_mismatches = Vec::new();
        for (handle, header) in COMMUNICATOR_HEADERS {
            let calls = find_calls(&modules, handle);
            communicator_mismatches.extend(list_mismatches(&calls, &parse_header(header)));
        }
        let layout_mismatch = format!("DLArray has the fields {}", fields.join(", "));
        match appended_fields {
            None => communicator_mismatches.insert(0, layout_mismatch),
            Some(fields) if fields.is_empty() || fields == TYPE_FIELDS => {}
            // The communicators allocate no `DLArray`, so they tolerate more fields.
            Some(_) => array.mismatches.insert(0, layout_mismatch),
        }
        let has_modular_hash = find_module("communicator/mpi_nccl_comm.py")
            .is_some_and(|module| module.has_number("1000003"));
        Ok(Self { array, communicator_mismatches, has_modular_hash })
    }
}

fn find_calls<'a>(modules: &'a [Module], handle: &str) -> Vec<ForeignCall<'a>> {
    modules.iter().flat_map(|module| module.find_calls(handle)).collect()
}

/// Returns the modules that reach `call`. `cpu_links` only wraps functions for other modules.
fn list_users<'a>(modules: &'a [Module], call: &ForeignCall<'a>) -> Vec<&'a Module> {
    let is_wrapper = |module: &Module| module.name.starts_with("cpu_links/");
    let Some(wrapper) = call.caller.filter(|_| is_wrapper(call.module)) else {
        return vec![call.module];
    };
    modules.iter().filter(|module| !is_wrapper(module) && module.uses_cpu_link(wrapper)).collect()
}

/// Compares the tree with the array library of each version that has its layout. Returns the
/// earliest with the fewest mismatches.
fn select_version(modules: &[Module], is_typed: bool) -> ArrayCompatibility {
    let calls = find_calls(modules, "_LIB");
    let is_optional = |call: &ForeignCall| {
        list_users(modules, call).iter().all(|module| module.is_probing(call.function))
    };
    let (optional, required): (Vec<_>, Vec<_>) = calls.iter().partition(|call| is_optional(call));
    let compare_version = |version| {
        let signatures = list_array_signatures(version);
        let (present, absent): (Vec<_>, Vec<_>) =
            optional.iter().partition(|call| signatures.contains_key(call.function));
        let unused =
            absent.iter().filter(|call: &&&ForeignCall| list_users(modules, call).is_empty());
        ArrayCompatibility {
            version,
            mismatches: list_mismatches(required.iter().copied().chain(present), &signatures),
            unused_functions: unused.map(|call| call.function.to_owned()).collect(),
        }
    };
    let versions = (1..=TYPED_VERSION).filter(|&version| (version == TYPED_VERSION) == is_typed);
    let closest = versions.map(compare_version).min_by_key(|result| result.mismatches.len());
    closest.expect("each layout has a version")
}

/// Describes the first unsupported call of each function.
fn list_mismatches<'a>(
    calls: impl IntoIterator<Item = &'a ForeignCall<'a>>,
    signatures: &Signatures,
) -> Vec<String> {
    let mut mismatches = BTreeMap::new();
    for call in calls {
        let ForeignCall { module, line_number, function, .. } = call;
        let reason = match signatures.get(function) {
            Some(parameters) => compare_arguments(call, parameters),
            None => Some("is not in the library".into()),
        };
        if let Some(reason) = reason {
            let line = format!("python/hetu/{}:{line_number}: {function} {reason}", module.name);
            mismatches.entry(function).or_insert(line);
        }
    }
    mismatches.into_values().collect()
}

fn compare_arguments(call: &ForeignCall, parameters: &[ValueKind]) -> Option<String> {
    let arguments = call.arguments.as_ref()?;
    let (count, expected_count) = (arguments.len(), parameters.len());
    if count != expected_count {
        return Some(format!("has an argument count of {count}; expected {expected_count}"));
    }
    (1..).zip(arguments).zip(parameters).find_map(|((position, argument), &expected)| {
        let kind = argument.filter(|kind| !kind.can_be_passed_as(expected))?;
        Some(format!("gets {kind} as argument {position}; expected {expected}"))
    })
}
