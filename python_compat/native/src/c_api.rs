//! Loads `lib_nccl_runtime.so` and resolves its C API into a typed function table.
//!
//! The library is opened at run time because a link-time dependency would bind to any loaded
//! library of that name, including Hetu's original.

#[path = "../../../src/c_api/signatures.rs"]
mod signatures;
#[path = "../../../src/c_api/sparse_types.rs"]
mod sparse_types;
#[allow(dead_code, reason = "the binding uses only some of the types")]
#[path = "../../../src/c_api/types.rs"]
mod types;

use std::ffi::{CStr, c_char, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::os::unix::Library;
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

pub use sparse_types::*;
pub use types::*;

const LIBRARY_NAME: &str = "lib_nccl_runtime.so";
pub const HOST_PLACE: hetu_place = hetu_place { device: HETU_HOST, stream: std::ptr::null_mut() };

/// The opaque communicator type.
#[allow(non_camel_case_types)]
#[repr(C)]
pub struct hetu_comm([u8; 0]);

/// The opaque request type.
#[allow(non_camel_case_types)]
#[repr(C)]
pub struct hetu_request([u8; 0]);

macro_rules! define_function_table {
    ($($name:ident: $signature:ty,)*) => {
        pub struct FunctionTable {
            $(pub $name: $signature,)*
        }

        impl FunctionTable {
            fn resolve(library: &Library) -> Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: the library's build checks that this symbol has this type.
                    $($name: *unsafe { library.get::<$signature>(stringify!($name)) }?,)*
                })
            }
        }
    };
}

signatures::with_binding_signatures!(define_function_table);

static FUNCTIONS: OnceLock<FunctionTable> = OnceLock::new();

#[inline(always)]
pub fn get_functions() -> &'static FunctionTable {
    FUNCTIONS.get().expect("importing the module loads the library")
}

/// Uses the copy that Hetu has already loaded, if any, so that the process has one state.
/// Otherwise loads the package's copy, to which Hetu's libraries later bind by soname.
pub fn load_library(py: Python) -> PyResult<()> {
    let package_file: PathBuf = py.import("hetu_runtime")?.getattr("__file__")?.extract()?;
    let package_copy = package_file.with_file_name("lib").join(LIBRARY_NAME);
    let load = || {
        // SAFETY: `RTLD_NOLOAD` runs no initializer, and the symbol is only tested for presence.
        let loaded_copy = unsafe {
            Library::open(Some(LIBRARY_NAME), libc::RTLD_NOW | libc::RTLD_NOLOAD)
                .ok()
                .filter(|library| library.get::<*const c_void>("hetu_version").is_ok())
        };
        let library = match loaded_copy {
            Some(library) => library,
            // SAFETY: the package's own library has no preconditions for loading.
            None => unsafe { Library::open(Some(&package_copy), libc::RTLD_NOW) }?,
        };
        // The library stays loaded for the lifetime of the table.
        FunctionTable::resolve(&std::mem::ManuallyDrop::new(library))
    };
    let table = load().map_err(|error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        PyImportError::new_err(format!("cannot load the C API from {LIBRARY_NAME}: {cause}"))
    })?;
    FUNCTIONS.get_or_init(|| table);
    Ok(())
}

/// Runs `call` on this thread with the GIL released. Unlike [`Python::detach`], it accepts a
/// closure that captures raw pointers.
///
/// # Safety
/// `call` must not access a Python object without attaching first.
#[inline(always)]
pub unsafe fn call_detached(
    py: Python,
    call: impl FnOnce(&FunctionTable) -> hetu_status,
) -> hetu_status {
    struct SameThread<F>(F);
    // SAFETY: `detach` runs its closure on the calling thread. It requires `Send` only to exclude
    // Python objects, which the closure does not access.
    unsafe impl<F> Send for SameThread<F> {}

    let call = SameThread(call);
    py.detach(move || ({ call }.0)(get_functions()))
}

#[pyfunction]
pub fn get_version() -> String {
    // SAFETY: the function returns a static C string.
    unsafe { CStr::from_ptr((get_functions().hetu_version)()) }.to_string_lossy().into_owned()
}
