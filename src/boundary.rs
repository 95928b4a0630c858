//! The FFI boundary: catches panics, reports errors, and converts C pointers and integers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use hetu_core::Result;
use hetu_core::os::{self, lock};

#[inline]
pub fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(error!(System, "internal error, please report it: {text}"))
    })
}

/// For the calls whose status Hetu checks: prints the cause and returns -1.
#[inline]
pub fn run_or_print_error(function: &str, body: impl FnOnce() -> Result<()>) -> i32 {
    catch_panic(body).map_or_else(
        |cause| {
            os::print_diagnostic(&format_error(function, &cause));
            -1
        },
        |()| 0,
    )
}

/// For the calls whose result Hetu ignores: prints the cause and exits the process.
#[inline]
pub fn run_or_exit<T>(function: &str, body: impl FnOnce() -> Result<T>) -> T {
    catch_panic(body).unwrap_or_else(|cause| os::exit_with_error(&format_error(function, &cause)))
}

#[cold]
fn format_error(function: &str, cause: &hetu_core::Error) -> String {
    let rank =
        hetu_control::Launcher::detect().map_or(0, |launcher| launcher.get_rank_and_size().0);
    format!("{function} on rank {rank}: {cause}")
}

/// # Safety
/// `pointer` is null or valid for `'a`.
#[inline]
pub unsafe fn try_ref<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: `pointer` is null or valid for reads during `'a`.
    unsafe { pointer.as_ref() }.ok_or_else(|| error!(Invalid, "`{name}` is null"))
}

/// # Safety
/// `pointer` is null or valid for writes during `'a`.
#[inline]
pub unsafe fn try_mut<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: `pointer` is null or valid for exclusive access during `'a`.
    unsafe { pointer.as_mut() }.ok_or_else(|| error!(Invalid, "`{name}` is null"))
}

/// # Safety
/// `pointer` is null or valid for `len` elements during `'a`.
#[inline]
pub unsafe fn try_slice<'a, T>(pointer: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    ensure!(!pointer.is_null(), "`{name}` is null");
    ensure!(len <= isize::MAX as usize / size_of::<T>(), "`{name}` cannot hold {len} elements");
    // SAFETY: `pointer` is not null, and is valid for reads of `len` elements during `'a`.
    Ok(unsafe { std::slice::from_raw_parts(pointer, len) })
}

/// # Safety
/// `pointer` is null or valid for writes of `len` elements during `'a`.
pub unsafe fn try_slice_mut<'a, T>(pointer: *mut T, len: usize, name: &str) -> Result<&'a mut [T]> {
    // SAFETY: `pointer` is null or valid for reads of `len` elements during `'a`.
    match unsafe { try_slice(pointer, len, name) }?.len() {
        0 => Ok(&mut []),
        // SAFETY: `pointer` is not null, and its `len` elements are not aliased during `'a`.
        _ => Ok(unsafe { std::slice::from_raw_parts_mut(pointer, len) }),
    }
}

/// Returns the entry of `table` for the enum `value`. `table[0]` has the value `first_value`.
#[inline(always)]
pub fn decode_enum<T: Copy>(table: &[T], first_value: i32, value: i32, name: &str) -> Result<T> {
    let index = value.checked_sub(first_value).and_then(|index| usize::try_from(index).ok());
    index.and_then(|index| table.get(index)).copied().ok_or_else(|| {
        let last_value = first_value + table.len() as i32 - 1;
        error!(Invalid, "unknown {name} {value}; {first_value} to {last_value} are valid")
    })
}

/// Converts a count or an index from a C `int`.
#[inline]
pub fn to_usize(value: i32, name: &str) -> Result<usize> {
    usize::try_from(value).map_err(|_| error!(Invalid, "`{name}` is negative: {value}"))
}

/// The objects that C holds by handle, so that a wrong or stale handle is an error, not a crash.
pub struct Handles<T> {
    object_name: &'static str,
    objects: Mutex<std::collections::BTreeMap<usize, T>>,
}

impl<T> Handles<T> {
    pub const fn new(object_name: &'static str) -> Self {
        Self { object_name, objects: Mutex::new(std::collections::BTreeMap::new()) }
    }

    pub fn insert(&self, handle: usize, object: T) {
        let _fork_guard = os::fork::block_fork();
        lock(&self.objects).insert(handle, object);
    }

    pub fn remove(&self, handle: usize) -> Result<T> {
        let _fork_guard = os::fork::block_fork();
        lock(&self.objects).remove(&handle).ok_or_else(|| self.create_unknown_handle_error(handle))
    }

    #[inline]
    pub fn get(&self, handle: usize) -> Result<T>
    where
        T: Clone,
    {
        let _fork_guard = os::fork::block_fork();
        lock(&self.objects)
            .get(&handle)
            .cloned()
            .ok_or_else(|| self.create_unknown_handle_error(handle))
    }

    pub fn ensure_live(&self, handle: usize) -> Result<()> {
        let _fork_guard = os::fork::block_fork();
        lock(&self.objects)
            .get(&handle)
            .map(drop)
            .ok_or_else(|| self.create_unknown_handle_error(handle))
    }

    fn create_unknown_handle_error(&self, handle: usize) -> hetu_core::Error {
        match handle {
            0 => error!(Invalid, "the {} is null", self.object_name),
            _ => error!(Invalid, "{handle:#x} is not a live {} of this library", self.object_name),
        }
    }
}
