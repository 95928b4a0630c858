//! CUDA C kernels: compiled on first use, cached on disk, launched on a stream.

mod cache;
mod nvrtc;
mod precompile;

use std::collections::BTreeMap;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use nvrtc::Compiler;
pub use nvrtc::NVRTC;
pub use precompile::{KernelGroup, set_common_kernels};

use super::Stream;
use super::cuda::{CudaDevice, RelaxedCaptureMode, get_compute_capability, sys};
use crate::Result;
use crate::os::lock;

/// A CUDA C++ source file. It must not include headers, since users need no toolkit.
pub struct KernelSource {
    name: &'static str,
    text: &'static str,
    uses_dependent_launch: bool,
    loaded: Mutex<BTreeMap<String, Vec<Function>>>,
}

#[derive(Clone, Copy)]
struct Function {
    device: CudaDevice,
    handle: usize,
    uses_dependent_launch: bool,
}

/// The grid and block dimensions of a launch.
#[derive(Clone, Copy)]
pub struct LaunchConfig {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub shared_bytes: u32,
}

impl LaunchConfig {
    /// One thread for each item, up to a limit: the kernel must use a grid-stride loop.
    pub fn for_items(item_count: usize) -> Self {
        let blocks = item_count.div_ceil(256).clamp(1, 1 << 20) as u32;
        Self { blocks: [blocks, 1, 1], threads: [256, 1, 1], shared_bytes: 0 }
    }
}

impl KernelSource {
    pub const fn new(name: &'static str, text: &'static str) -> Self {
        Self { name, text, uses_dependent_launch: false, loaded: Mutex::new(BTreeMap::new()) }
    }

    /// Enables programmatic dependent launch on Hopper and later, which lowers launch latency. Each
    /// kernel must execute `griddepcontrol.wait` before it accesses memory.
    pub const fn with_dependent_launch(mut self) -> Self {
        self.uses_dependent_launch = true;
        self
    }

    /// Returns `entries` as a group for [`set_common_kernels`].
    pub fn create_group(&self, entries: &[&'static str]) -> KernelGroup {
        KernelGroup { file_name: self.name, source: self.text, entries: entries.to_vec() }
    }

    /// Launches the kernel `entry`, such as `reduce<f32, Sum>`, whose one parameter is `arguments`.
    ///
    /// # Safety
    /// `A` has the layout of that parameter, and its pointers stay valid until the kernel
    /// completes.
    pub unsafe fn launch<A>(
        &self,
        entry: &str,
        stream: Stream,
        grid: LaunchConfig,
        arguments: &A,
    ) -> Result<()> {
        let gpu = stream.gpu();
        let device = gpu.cuda_device().ok_or_else(|| {
            error!(Unavailable, "this operation needs a real GPU, and HETU_GPUS emulates {gpu}")
        })?;
        let _guard = device.enter_context()?;
        let function = self.get_function(device, entry)?;
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks[0],
            gridDimY: grid.blocks[1],
            gridDimZ: grid.blocks[2],
            blockDimX: grid.threads[0],
            blockDimY: grid.threads[1],
            blockDimZ: grid.threads[2],
            sharedMemBytes: grid.shared_bytes,
            hStream: stream.raw() as _,
            attrs: &mut attribute,
            numAttrs: function.uses_dependent_launch.into(),
        };
        let mut parameters = [std::ptr::from_ref(arguments) as *mut c_void];
        let (handle, parameters) = (function.handle as _, parameters.as_mut_ptr());
        // SAFETY: `arguments` matches the kernel's parameter, and the driver copies it before
        // returning.
        unsafe { driver!(cuLaunchKernelEx(&config, handle, parameters, null_mut())) }
    }

    /// Loads a kernel before its first launch. Loading can wait for all work queued on the device.
    pub fn load(&self, entry: &str, device: CudaDevice) -> Result<()> {
        let _guard = device.enter_context()?;
        self.get_function(device, entry).map(drop)
    }

    fn get_function(&self, device: CudaDevice, entry: &str) -> Result<Function> {
        let find_for_device = |functions: &Vec<Function>| {
            functions.iter().copied().find(|function| function.device == device)
        };
        if let Some(function) = lock(&self.loaded).get(entry).and_then(find_for_device) {
            return Ok(function);
        }
        let capability = get_compute_capability(device.ordinal() as u16)?;
        let compiler = Compiler::get(capability)?;
        let target = compiler.select_target(capability);
        let binary = precompile::get_binary(compiler, target, self.name, self.text, entry)?;
        let symbol = CString::new(binary.symbol).expect("a symbol has no NUL");
        let _capture_mode = RelaxedCaptureMode::enter();
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the image is NVRTC's output, checked against its hash if it came from disk.
        unsafe {
            driver!(cuModuleLoadData(&mut module, binary.image.as_ptr().cast()))?;
            driver!(cuModuleGetFunction(&mut function, module, symbol.as_ptr()))?;
        }
        let function = Function {
            device,
            handle: function as usize,
            uses_dependent_launch: self.uses_dependent_launch && target.capability.0 >= 9,
        };
        lock(&self.loaded).entry(entry.into()).or_default().push(function);
        Ok(function)
    }

    /// Compiles `entries` for the oldest and the newest architecture that both this library and the
    /// selected NVRTC support. It needs no GPU.
    #[cfg(any(test, feature = "test-support"))]
    pub fn assert_compiles(&self, entries: impl IntoIterator<Item = impl AsRef<str>>) {
        let entries: Vec<_> = entries.into_iter().collect();
        let entries: Vec<_> = entries.iter().map(AsRef::as_ref).collect();
        nvrtc::assert_compiles(self.name, self.text, &entries);
    }
}
