//! A numpy data allocator (NEP 49) that puts large arrays in the arena.
//!
//! Small arrays, and those that do not fit, go to numpy's default allocator. The callbacks never
//! release the GIL, since numpy calls them while an array is inconsistent. numpy's sizes in `free`
//! are unreliable, so the library is asked which allocator owns an address.

use std::ffi::{CStr, c_void};
use std::ptr::{self, null_mut};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::c_api::{HETU_OK, get_functions};

/// Staging a smaller array costs little more than allocating it in the arena.
const MIN_SHARED_BYTES: usize = 16 << 10;
/// The alignment of `hetu_malloc_pageable`, which excludes most other addresses without a lookup.
const ARENA_ALIGNMENT: usize = 256;

const CAPSULE_NAME: &CStr = c"mem_handler";
const HANDLER_NAME: &[u8] = b"hetu_runtime";
/// Indices in numpy's C API table, which are the same from numpy 1.22 on.
const SET_HANDLER_INDEX: usize = 304;
const DEFAULT_HANDLER_INDEX: usize = 306;

/// `PyDataMem_Handler`, version 1.
#[repr(C)]
struct Handler {
    name: [u8; 127],
    version: u8,
    allocator: Allocator,
}

/// `PyDataMemAllocator`. The context of ours is numpy's default allocator.
#[repr(C)]
struct Allocator {
    context: *const Allocator,
    malloc: unsafe extern "C" fn(*const Allocator, usize) -> *mut c_void,
    calloc: unsafe extern "C" fn(*const Allocator, usize, usize) -> *mut c_void,
    realloc: unsafe extern "C" fn(*const Allocator, *mut c_void, usize) -> *mut c_void,
    free: unsafe extern "C" fn(*const Allocator, *mut c_void, usize),
}

type SetHandler = unsafe extern "C" fn(*mut ffi::PyObject) -> *mut ffi::PyObject;

struct NumpyApi {
    set_handler: SetHandler,
    /// The capsule of our handler. Each array that it allocated holds a reference.
    arena_handler: Py<PyAny>,
}

impl NumpyApi {
    fn get(py: Python<'_>) -> PyResult<&Self> {
        static API: PyOnceLock<NumpyApi> = PyOnceLock::new();
        API.get_or_try_init(py, || Self::load(py))
    }

    fn load(py: Python) -> PyResult<Self> {
        let module = py
            .import("numpy._core._multiarray_umath")
            .or_else(|_| py.import("numpy.core._multiarray_umath"))?;
        let table = get_capsule_pointer(&module.getattr("_ARRAY_API")?, None)?;
        // SAFETY: numpy's table is static, and has entries of these types at these indices.
        let (set_handler, default_handler) = unsafe {
            let default_handler =
                *table.cast::<*const *mut ffi::PyObject>().add(DEFAULT_HANDLER_INDEX);
            let set_handler = *table.cast::<SetHandler>().add(SET_HANDLER_INDEX);
            (set_handler, Bound::from_borrowed_ptr(py, *default_handler))
        };
        let default_handler = get_capsule_pointer(&default_handler, Some(CAPSULE_NAME))?;
        // SAFETY: a capsule of that name points to a handler, and numpy's default one is static.
        let context = unsafe { &raw const (*default_handler.cast::<Handler>()).allocator };
        let allocator = Allocator { context, malloc, calloc, realloc, free };
        let handler = Box::leak(Box::new(Handler { name: [0; _], version: 1, allocator }));
        handler.name[..HANDLER_NAME.len()].copy_from_slice(HANDLER_NAME);
        // SAFETY: the handler and the name are never freed. The result is a new reference or null.
        let capsule = unsafe {
            let capsule =
                ffi::PyCapsule_New(ptr::from_mut(handler).cast(), CAPSULE_NAME.as_ptr(), None);
            Bound::from_owned_ptr_or_err(py, capsule)
        }?;
        Ok(Self { set_handler, arena_handler: capsule.unbind() })
    }

    /// Sets the handler of the current `contextvars` context, and returns the previous one.
    fn replace_handler(&self, py: Python, handler: &Py<PyAny>) -> PyResult<Py<PyAny>> {
        // SAFETY: `handler` is a handler's capsule. The result is a new reference or null.
        unsafe { Bound::from_owned_ptr_or_err(py, (self.set_handler)(handler.as_ptr())) }
            .map(Bound::unbind)
    }
}

fn get_capsule_pointer(capsule: &Bound<PyAny>, name: Option<&CStr>) -> PyResult<*mut c_void> {
    // SAFETY: the function checks the object's type and name.
    let pointer = unsafe {
        ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.map_or(ptr::null(), CStr::as_ptr))
    };
    if pointer.is_null() { Err(PyErr::fetch(capsule.py())) } else { Ok(pointer) }
}

/// Makes numpy allocate in the arena, in the current `contextvars` context, until `close`.
#[pyclass(frozen)]
pub struct NumpyAllocatorScope {
    previous_handler: Py<PyAny>,
}

#[pymethods]
impl NumpyAllocatorScope {
    #[new]
    fn new(py: Python) -> PyResult<Self> {
        let api = NumpyApi::get(py)?;
        Ok(Self { previous_handler: api.replace_handler(py, &api.arena_handler)? })
    }

    fn close(&self, py: Python) -> PyResult<()> {
        NumpyApi::get(py)?.replace_handler(py, &self.previous_handler).map(drop)
    }
}

/// Returns `None` if `size` is too small for the arena or does not fit in it.
fn allocate_in_arena(size: usize) -> Option<*mut c_void> {
    let mut address = null_mut();
    let is_allocated = size >= MIN_SHARED_BYTES
        // SAFETY: the output is a local.
        && unsafe { (get_functions().hetu_malloc_pageable)(size, &mut address) } == HETU_OK;
    is_allocated.then_some(address)
}

/// The size of the arena block at `address`, or `None` if the default allocator owns it.
fn get_arena_capacity(address: *mut c_void) -> Option<usize> {
    let is_aligned = address.addr().is_multiple_of(ARENA_ALIGNMENT);
    // SAFETY: the function accepts any address.
    let capacity = is_aligned.then(|| unsafe { (get_functions().hetu_allocation_size)(address) });
    capacity.filter(|&capacity| capacity > 0)
}

unsafe extern "C" fn malloc(default: *const Allocator, size: usize) -> *mut c_void {
    // SAFETY: `default` is numpy's allocator, and gets numpy's own call.
    allocate_in_arena(size)
        .unwrap_or_else(|| unsafe { ((*default).malloc)((*default).context, size) })
}

unsafe extern "C" fn calloc(
    default: *const Allocator,
    element_count: usize,
    element_size: usize,
) -> *mut c_void {
    let Some(size) = element_count.checked_mul(element_size) else { return null_mut() };
    match allocate_in_arena(size) {
        Some(address) => {
            // SAFETY: the new block has `size` bytes.
            unsafe { address.cast::<u8>().write_bytes(0, size) };
            address
        }
        // SAFETY: `default` is numpy's allocator, and gets numpy's own call.
        None => unsafe { ((*default).calloc)((*default).context, element_count, element_size) },
    }
}

/// numpy may call this without the GIL, which of the default callbacks only `realloc` allows.
unsafe extern "C" fn realloc(
    default: *const Allocator,
    address: *mut c_void,
    size: usize,
) -> *mut c_void {
    // SAFETY: `default` is numpy's allocator, and the address is null or one of its blocks.
    let reallocate_default =
        |address| unsafe { ((*default).realloc)((*default).context, address, size) };
    let (source, copied_size, target) = match get_arena_capacity(address) {
        Some(capacity) if (capacity / 2..=capacity).contains(&size) => return address,
        Some(capacity) => {
            // Geometric growth keeps a sequence of small increments linear in time.
            let padded_size =
                if size > capacity { size.max(capacity + capacity / 2) } else { size };
            let target = allocate_in_arena(padded_size);
            (address, capacity.min(size), target.unwrap_or_else(|| reallocate_default(null_mut())))
        }
        None => {
            // The previous size is unknown, so the block is resized before it is copied.
            let source = reallocate_default(address);
            match (!source.is_null()).then(|| allocate_in_arena(size)).flatten() {
                Some(target) => (source, size, target),
                None => return source,
            }
        }
    };
    if !target.is_null() {
        // SAFETY: the blocks are distinct, and each has `copied_size` bytes. A default `source`
        // has at least `MIN_SHARED_BYTES`, so it bypasses numpy's cache, which needs the GIL.
        unsafe {
            ptr::copy_nonoverlapping(source.cast::<u8>(), target.cast(), copied_size);
            free(default, source, copied_size);
        }
    }
    target
}

unsafe extern "C" fn free(default: *const Allocator, address: *mut c_void, size: usize) {
    match get_arena_capacity(address) {
        // SAFETY: the library allocated the block, and numpy no longer uses it.
        Some(_) => _ = unsafe { (get_functions().hetu_free)(address) },
        // SAFETY: `default` is numpy's allocator, which allocated the block.
        None => unsafe { ((*default).free)((*default).context, address, size) },
    }
}
