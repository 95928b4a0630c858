//! Compiles kernels with an NVRTC that is compatible with the driver and the GPU.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::fmt;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use cudarc::nvrtc::sys;

use crate::Result;
use crate::config::library_variables;
use crate::device::libraries::{self, SelectedLibrary, Version};
use crate::os::library::{self, LibrarySpec, function_table};
use crate::os::{decode_c_string, lock};

pub const NVRTC: LibrarySpec = LibrarySpec {
    display_name: "NVRTC",
    sonames: &["libnvrtc.so.13", "libnvrtc.so.12"],
    path_variable: library_variables::NVRTC,
    install_hint: "run `pip install nvidia-cuda-nvrtc` (for CUDA 12: nvidia-cuda-nvrtc-cu12)",
};

const OPTIONS: [&CStr; 2] = [c"--std=c++17", c"--device-int128"];

type Status = sys::nvrtcResult;
type CText = *const c_char;

function_table! {
    /// cudarc would open the first NVRTC on the system's path, not the selected one.
    struct Nvrtc {
        nvrtcCreateProgram(*mut sys::nvrtcProgram, CText, CText, i32, *const CText, *const CText) -> Status;
        nvrtcAddNameExpression(sys::nvrtcProgram, CText) -> Status;
        nvrtcCompileProgram(sys::nvrtcProgram, i32, *const CText) -> Status;
        nvrtcGetProgramLogSize(sys::nvrtcProgram, *mut usize) -> Status;
        nvrtcGetProgramLog(sys::nvrtcProgram, *mut c_char) -> Status;
        nvrtcGetLoweredName(sys::nvrtcProgram, CText, *mut CText) -> Status;
        nvrtcGetCUBINSize(sys::nvrtcProgram, *mut usize) -> Status;
        nvrtcGetCUBIN(sys::nvrtcProgram, *mut c_char) -> Status;
        nvrtcGetPTXSize(sys::nvrtcProgram, *mut usize) -> Status;
        nvrtcGetPTX(sys::nvrtcProgram, *mut c_char) -> Status;
        nvrtcDestroyProgram(*mut sys::nvrtcProgram) -> Status;
    }
}

/// Machine code loads on any driver of NVRTC's major version, so PTX serves only a GPU that is
/// newer than NVRTC.
#[derive(Clone, Copy)]
pub struct Target {
    pub capability: Version,
    pub is_ptx: bool,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Version(major, minor) = self.capability;
        write!(f, "{}_{major}{minor}", if self.is_ptx { "compute" } else { "sm" })
    }
}

pub struct Compiler {
    functions: Nvrtc,
    /// The compute capabilities that it can compile for.
    pub capabilities: Vec<Version>,
    /// Distinguishes this compiler and its options from others in cache keys.
    pub fingerprint: String,
}

impl Compiler {
    /// The compiler for GPUs of one compute capability.
    pub fn get(capability: Version) -> Result<&'static Self> {
        static COMPILERS: Mutex<BTreeMap<Version, &Compiler>> = Mutex::new(BTreeMap::new());
        let mut compilers = lock(&COMPILERS);
        if let Some(compiler) = compilers.get(&capability) {
            return Ok(compiler);
        }
        capability.check_kernel_support().map_err(|reason| error!(Unavailable, "{reason}"))?;
        let compiler = Self::new(libraries::select_library_for(&NVRTC, vec![capability]).result?)?;
        Ok(compilers.entry(capability).or_insert(Box::leak(Box::new(compiler))))
    }

    pub fn new(SelectedLibrary { library, path, build, .. }: SelectedLibrary) -> Result<Self> {
        let functions =
            Nvrtc::load(&NVRTC, library).map_err(|cause| cause.add_context(path.display()))?;
        // NVRTC opens this by name, which fails in a directory that is not on the system's path.
        library::load_sibling_libraries(
            functions.nvrtcCreateProgram as usize,
            "libnvrtc-builtins.so.*",
        );
        // The version has no patch number, so the file's size and time identify the release.
        let file = path.metadata().ok().map(|metadata| (metadata.len(), metadata.modified().ok()));
        let fingerprint = format!("{} {file:?} {OPTIONS:?}", build.version);
        Ok(Self { functions, capabilities: build.targets, fingerprint })
    }

    /// Machine code for `capability` if possible, else PTX for the newest architecture before it.
    pub fn select_target(&self, capability: Version) -> Target {
        let nearest = self.capabilities.iter().copied().filter(|&other| other <= capability).max();
        let nearest = nearest.unwrap_or(capability);
        Target { capability: nearest, is_ptx: nearest != capability }
    }

    /// Returns the image, and the symbol of each of `entries` in it.
    pub fn compile(
        &self,
        file_name: &str,
        source: &str,
        entries: &[&str],
        target: Target,
    ) -> Result<(Vec<u8>, Vec<String>)> {
        let nvrtc = &self.functions;
        let to_c_string = |text: &str| CString::new(text).expect("kernel text holds no NUL");
        let (text, name) = (to_c_string(source), to_c_string(file_name));
        let expressions: Vec<_> = entries.iter().copied().map(to_c_string).collect();
        let architecture = to_c_string(&format!("--gpu-architecture={target}"));
        let options: Vec<_> =
            [&*architecture].into_iter().chain(OPTIONS).map(CStr::as_ptr).collect();
        let mut program = Program { handle: null_mut(), nvrtc };
        // SAFETY: the strings outlive the program, and NVRTC's symbols are C strings that it owns.
        unsafe {
            check_status((nvrtc.nvrtcCreateProgram)(
                &mut program.handle,
                text.as_ptr(),
                name.as_ptr(),
                0,
                null(),
                null(),
            ))?;
            for expression in &expressions {
                check_status((nvrtc.nvrtcAddNameExpression)(program.handle, expression.as_ptr()))?;
            }
            if let Err(failure) = check_status((nvrtc.nvrtcCompileProgram)(
                program.handle,
                options.len() as _,
                options.as_ptr(),
            )) {
                let log =
                    program.read_output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)?;
                let (entries, log) = (entries.join(", "), decode_c_string(&log));
                return Err(error!(System, "compiling {entries} for {target}: {failure}: {log}"));
            }
            let get_symbol = |expression: &CString| {
                let mut symbol = null();
                check_status((nvrtc.nvrtcGetLoweredName)(
                    program.handle,
                    expression.as_ptr(),
                    &mut symbol,
                ))?;
                Ok(CStr::from_ptr(symbol).to_string_lossy().into_owned())
            };
            let image = match target.is_ptx {
                true => program.read_output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
                false => program.read_output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            };
            Ok((image?, expressions.iter().map(get_symbol).collect::<Result<_>>()?))
        }
    }
}

struct Program<'a> {
    handle: sys::nvrtcProgram,
    nvrtc: &'a Nvrtc,
}

impl Program<'_> {
    /// # Safety
    /// `get_size` returns the byte count that `get_bytes` writes.
    unsafe fn read_output(
        &self,
        get_size: unsafe extern "C" fn(sys::nvrtcProgram, *mut usize) -> Status,
        get_bytes: unsafe extern "C" fn(sys::nvrtcProgram, *mut c_char) -> Status,
    ) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is live, and the buffer has the size that NVRTC returned.
        unsafe {
            check_status(get_size(self.handle, &mut size))?;
            let mut bytes = vec![0u8; size];
            check_status(get_bytes(self.handle, bytes.as_mut_ptr().cast())).map(|()| bytes)
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: `self` owns the program, and NVRTC returns an error for a null one.
        unsafe { (self.nvrtc.nvrtcDestroyProgram)(&mut self.handle) };
    }
}

fn check_status(status: sys::nvrtcResult) -> Result<()> {
    status.result().map_err(|_| error!(System, "NVRTC reported {status:?}"))
}

#[cfg(any(test, feature = "test-support"))]
pub fn create_test_compiler() -> Compiler {
    libraries::select_library_for(&NVRTC, Vec::new()).result.and_then(Compiler::new).unwrap()
}

#[cfg(any(test, feature = "test-support"))]
pub fn assert_compiles(file_name: &str, source: &str, entries: &[&str]) {
    use crate::device::loader::compatibility::VOLTA;
    let compiler = create_test_compiler();
    let supported = || compiler.capabilities.iter().copied().filter(|&other| other >= VOLTA);
    for capability in [supported().min().unwrap(), supported().max().unwrap()] {
        let compiled =
            compiler.compile(file_name, source, entries, compiler.select_target(capability));
        let (image, _) = compiled.unwrap_or_else(|cause| panic!("{cause}"));
        assert!(image.starts_with(b"\x7fELF"));
    }
}
