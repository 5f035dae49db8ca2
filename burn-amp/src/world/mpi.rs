//! MPI's library, loaded when a launcher has started the program. So one binary runs with and without it, and the build needs none.
//!
//! There are two binary interfaces: Open MPI's, and MPICH's, which Intel's, Cray's and MVAPICH share. A handle is a pointer in the
//! first and an `int` in the second. A zeroed word holds either on a 64-bit little-endian machine, and is passed in the same place.

use std::ffi::{c_int, c_void};

pub type Handle = usize;
type In = *const c_void;
type Out = *mut c_void;
type Counts = *const c_int;

pub const SUCCESS: c_int = 0;
pub const THREAD_SERIALIZED: c_int = 2;
/// The longest text of an error in either interface.
const ERROR_BYTES: usize = 1024;

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*);)+) => {
        pub struct Mpi {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> c_int,)+
            pub constants: Constants,
        }

        impl Mpi {
            pub fn load() -> Result<Self, String> {
                let address = open()?;
                Ok(Self {
                    constants: Constants::of(&address),
                    $($field: {
                        let name = stringify!($symbol);
                        let found = address(name).ok_or(format!("the library of MPI has no `{name}`"))?;
                        // SAFETY: the standard gives the function this signature, and the library is never unloaded.
                        unsafe { std::mem::transmute::<Out, unsafe extern "C" fn($($argument),*) -> c_int>(found) }
                    },)+
                })
            }
        }
    };
}

functions! {
    init = MPI_Init_thread(Out, Out, c_int, &mut c_int);
    initialized = MPI_Initialized(&mut c_int);
    finalize = MPI_Finalize();
    rank = MPI_Comm_rank(Handle, &mut c_int);
    size = MPI_Comm_size(Handle, &mut c_int);
    duplicate = MPI_Comm_dup(Handle, &mut Handle);
    split = MPI_Comm_split_type(Handle, c_int, c_int, Handle, &mut Handle);
    set_handler = MPI_Comm_set_errhandler(Handle, Handle);
    error_text = MPI_Error_string(c_int, *mut u8, &mut c_int);
    test = MPI_Test(&mut Handle, &mut c_int, Handle);
    blocking_broadcast = MPI_Bcast(Out, c_int, Handle, c_int, Handle);
    broadcast = MPI_Ibcast(Out, c_int, Handle, c_int, Handle, &mut Handle);
    all_reduce = MPI_Iallreduce(In, Out, c_int, Handle, Handle, Handle, &mut Handle);
    all_gather = MPI_Iallgather(In, c_int, Handle, Out, c_int, Handle, Handle, &mut Handle);
    all_to_all = MPI_Ialltoallv(In, Counts, Counts, Handle, Out, Counts, Counts, Handle, Handle, &mut Handle);
}

pub struct Constants {
    pub world: Handle,
    pub word: Handle,
    pub max: Handle,
    pub errors_return: Handle,
    pub no_info: Handle,
    pub no_status: Handle,
    pub same_machine: c_int,
}

impl Constants {
    fn of(address: &impl Fn(&str) -> Option<Out>) -> Self {
        let is_mpich = address("ompi_mpi_comm_world").is_none();
        let either = |open_mpi, mpich| address(open_mpi).map_or(mpich, <*mut _>::expose_provenance);
        Self {
            world: either("ompi_mpi_comm_world", 0x4400_0000),
            word: either("ompi_mpi_uint32_t", 0x4c00_043d),
            max: either("ompi_mpi_op_max", 0x5800_0001),
            errors_return: either("ompi_mpi_errors_return", 0x5400_0001),
            no_info: either("ompi_mpi_info_null", 0x1c00_0000),
            no_status: is_mpich.into(),
            same_machine: is_mpich.into(),
        }
    }
}

impl Mpi {
    /// MPI's own words for a `status` other than success.
    pub fn check(&self, status: c_int) -> Result<(), String> {
        if status == SUCCESS {
            return Ok(());
        }
        let (mut text, mut len) = ([0; ERROR_BYTES], 0);
        // SAFETY: the buffer has the size that MPI asks for.
        unsafe { (self.error_text)(status, text.as_mut_ptr(), &mut len) };
        let text = String::from_utf8_lossy(&text[..len as usize]);
        Err(format!("MPI failed: {text}"))
    }
}

/// Loads the library, and returns the way to its symbols.
#[cfg(all(feature = "mpi", unix))]
fn open() -> Result<impl Fn(&str) -> Option<Out>, String> {
    use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

    if usize::BITS != 64 || cfg!(target_endian = "big") {
        return Err("MPI needs a 64-bit little-endian machine".to_owned());
    }
    let mut names = match cfg!(target_os = "macos") {
        true => ["libmpi.40.dylib", "libmpi.12.dylib", "libmpi.dylib"],
        false => ["libmpi.so.40", "libmpi.so.12", "libmpich.so.12"],
    };
    // MPICH's launcher announces itself so, and Open MPI cannot start under it.
    if std::env::var_os("PMI_SIZE").is_some() {
        names.rotate_left(1);
    }
    let names =
        std::env::var_os("BURN_AMP_MPI").map_or(names.map(Into::into).into(), |name| vec![name]);
    // SAFETY: an MPI's initializers have no preconditions. Open MPI's plugins need its symbols to be global.
    let load = |name| unsafe { Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) }.ok();
    let advice = "Add its folder to LD_LIBRARY_PATH";
    let missing = format!("none of MPI's libraries {names:?} can be loaded. {advice}");
    std::mem::forget(names.iter().find_map(load).ok_or(missing)?);
    // The whole process is searched, so that a profiler which is preloaded gets the calls.
    let process = Library::this();
    // SAFETY: only the address is taken.
    Ok(move |name: &str| Some(unsafe { process.get::<Out>(name) }.ok()?.into_raw()))
}

#[cfg(not(all(feature = "mpi", unix)))]
fn open() -> Result<fn(&str) -> Option<Out>, String> {
    Err("MPI is not in this build. It needs burn-amp's feature `mpi`, and Unix".to_owned())
}
