//! The few functions of NCCL that are needed, loaded at run time.
//!
//! Burn's binding would not do. It misses `libnccl.so.2`, the only name that NVIDIA's runtime package
//! and PyTorch's wheels install.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::LazyLock;

use libloading::Library;

/// Pointers that only NCCL and the driver follow.
pub type Comm = usize;
pub type Stream = usize;
pub type Address = u64;

pub type Status = c_uint;
/// Source, target, count, type, then the operation or the root.
pub type Collective =
    unsafe extern "C" fn(Address, Address, usize, c_uint, c_int, Comm, Stream) -> Status;

/// Buffer, count, type and the other rank.
type PointToPoint = unsafe extern "C" fn(Address, usize, c_uint, c_int, Comm, Stream) -> Status;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

pub const BYTE: c_uint = 1;
pub const FLOAT_32: c_uint = 7;
pub const SUM: c_int = 0;

pub struct Nccl {
    pub comm_init_all: unsafe extern "C" fn(*mut Comm, c_int, *const c_int) -> Status,
    pub get_unique_id: extern "C" fn(&mut UniqueId) -> Status,
    pub comm_init_rank: extern "C" fn(&mut Comm, c_int, UniqueId, c_int) -> Status,
    pub comm_abort: unsafe extern "C" fn(Comm) -> Status,
    pub async_error: unsafe extern "C" fn(Comm, &mut Status) -> Status,
    pub group_start: extern "C" fn() -> Status,
    pub group_end: extern "C" fn() -> Status,
    pub all_reduce: Collective,
    pub broadcast: Collective,
    pub all_gather: unsafe extern "C" fn(Address, Address, usize, c_uint, Comm, Stream) -> Status,
    pub send: PointToPoint,
    pub receive: PointToPoint,
    error_string: extern "C" fn(Status) -> *const c_char,
    /// From release 2.13 on. It takes any communicator, or none.
    last_warning: Option<extern "C" fn(Comm) -> *const c_char>,
    _library: Library,
}

/// An error says what to do.
pub static NCCL: LazyLock<Result<Nccl, String>> = LazyLock::new(|| {
    let loaded = Nccl::load("libnccl.so.2").or_else(|_| Nccl::load("libnccl.so"));
    loaded.map_err(|_| {
        "NCCL was not found. Install it, as with `apt install libnccl2` or `pip install \
         nvidia-nccl-cu12`, and put the folder of libnccl.so.2 on LD_LIBRARY_PATH"
            .to_owned()
    })
});

impl Nccl {
    fn load(name: &str) -> Result<Self, libloading::Error> {
        // SAFETY: the types are those of nccl.h in every release from 2.7 on, and the library lives as long
        // as the pointers to its functions.
        unsafe {
            let library = Library::new(name)?;
            Ok(Self {
                comm_init_all: *library.get("ncclCommInitAll")?,
                get_unique_id: *library.get("ncclGetUniqueId")?,
                comm_init_rank: *library.get("ncclCommInitRank")?,
                comm_abort: *library.get("ncclCommAbort")?,
                async_error: *library.get("ncclCommGetAsyncError")?,
                group_start: *library.get("ncclGroupStart")?,
                group_end: *library.get("ncclGroupEnd")?,
                all_reduce: *library.get("ncclAllReduce")?,
                broadcast: *library.get("ncclBroadcast")?,
                all_gather: *library.get("ncclAllGather")?,
                send: *library.get("ncclSend")?,
                receive: *library.get("ncclRecv")?,
                error_string: *library.get("ncclGetErrorString")?,
                last_warning: library.get("ncclGetLastError").ok().map(|it| *it),
                _library: library,
            })
        }
    }

    pub fn check(&self, status: Status) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both functions return a static C string.
        let read = |text| unsafe { CStr::from_ptr(text) }.to_string_lossy();
        let kind = read((self.error_string)(status));
        let warning = self.last_warning.map(|last| read(last(0)));
        Err(match warning.filter(|it| !it.trim().is_empty()) {
            Some(warning) => format!("NCCL failed ({kind}): {}", warning.trim()),
            None => format!("NCCL failed ({kind}). NCCL_DEBUG=WARN shows why"),
        })
    }
}
