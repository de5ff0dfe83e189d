//! The few functions of NCCL 2 that the buckets need. cudarc's own loader does not try `libnccl.so.2`, which
//! is all that NCCL's runtime packages install.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    sync::LazyLock,
};

use cudarc::driver::sys::CUstream;
use libloading::Library;

const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];

/// `ncclFloat32` and `ncclSum`.
pub const FLOAT_32: c_int = 7;
pub const SUM: c_int = 0;

/// `ncclComm_t` and `ncclResult_t`.
pub type Handle = *mut c_void;
type Status = c_int;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

pub struct Nccl {
    pub get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    pub comm_init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> Status,
    pub all_reduce:
        unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, Handle, CUstream) -> Status,
    pub reduce: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        c_int,
        c_int,
        c_int,
        Handle,
        CUstream,
    ) -> Status,
    pub broadcast:
        unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, Handle, CUstream) -> Status,
    pub comm_get_async_error: unsafe extern "C" fn(Handle, *mut Status) -> Status,
    get_error_string: unsafe extern "C" fn(Status) -> *const c_char,
    _library: Library,
}

impl Nccl {
    pub fn get() -> Result<&'static Self, String> {
        static LOADED: LazyLock<Result<Nccl, String>> = LazyLock::new(|| {
            // SAFETY: NCCL's initialisers ask nothing of the process that loads it.
            let library = NAMES.iter().find_map(|&name| unsafe { Library::new(name) }.ok());
            let library = library.ok_or_else(|| format!("{} is not on the library path", NAMES[0]))?;
            Nccl::bind(library).map_err(|error| format!("{} lacks a function: {error}", NAMES[0]))
        });
        LOADED.as_ref().map_err(String::clone)
    }

    fn bind(library: Library) -> Result<Self, libloading::Error> {
        // SAFETY: the fields have the types in nccl.h, and the library lives as long as they do.
        unsafe {
            Ok(Self {
                get_unique_id: *library.get("ncclGetUniqueId")?,
                comm_init_rank: *library.get("ncclCommInitRank")?,
                all_reduce: *library.get("ncclAllReduce")?,
                reduce: *library.get("ncclReduce")?,
                broadcast: *library.get("ncclBroadcast")?,
                comm_get_async_error: *library.get("ncclCommGetAsyncError")?,
                get_error_string: *library.get("ncclGetErrorString")?,
                _library: library,
            })
        }
    }

    pub fn check(&self, action: &str, status: Status) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any number.
        let text = unsafe { CStr::from_ptr((self.get_error_string)(status)) }.to_string_lossy();
        Err(format!("NCCL could not {action}: {text}. NCCL_DEBUG=WARN makes it say more"))
    }
}
