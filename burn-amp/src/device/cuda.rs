//! Asks the NVIDIA driver what it has, and opens nothing. A context takes memory on its GPU, and keeps
//! other processes off one in exclusive mode.

use std::path::Path;

use burn::tensor::Device;
use cubecl::cuda::compiler::CudaBackend;
use cubecl::cuda::install::cuda_path;
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, DriverError};

use super::probe::{Adapters, CONTAINER, Miss, visible_devices};

pub fn probe() -> Result<Adapters, Miss> {
    // SAFETY: this only tries to load the driver's library. Any other call panics without it.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err(format!("no NVIDIA driver (libcuda). Install one. {CONTAINER}").into());
    }
    let visible = visible_devices();
    let (finding, gpu) = match CudaContext::device_count() {
        Ok(count @ 1..) => match toolkit_problem() {
            Some(problem) => (problem, Some("an NVIDIA GPU")),
            None => {
                let (hardware, devices) = (true, (0..count).map(Device::cuda).collect());
                return Ok(Adapters { hardware, devices });
            }
        },
        Ok(_) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
            let hint = format!("{visible}; an empty value or -1 hides every GPU. {CONTAINER}");
            (format!("the driver reports no device. {hint}"), None)
        }
        Err(DriverError(status)) => {
            let hint = "See whether `nvidia-smi` works; after an update of the driver, restart the machine";
            let finding = format!("the driver reports {status:?}. {hint}. {visible}");
            (finding, Some("an NVIDIA driver"))
        }
    };
    Err(Miss { finding, gpu })
}

/// Looks for what CubeCL's compiler needs, where it would. Without that a device opens, and its
/// kernels then fail.
fn toolkit_problem() -> Option<String> {
    let named = std::env::var("CUDA_PATH").ok();
    let (roots, needed): (Vec<_>, &[_]) = match CudaBackend::default() {
        // SAFETY: this only tries to load the library.
        CudaBackend::Cpp if !unsafe { cudarc::nvrtc::sys::is_culib_present() } => {
            return Some(
                "a GPU, but NVRTC is not on the library path. Install a CUDA toolkit, and add its \
                 folder lib64 to LD_LIBRARY_PATH"
                    .to_owned(),
            );
        }
        CudaBackend::Cpp => (
            cuda_path().into_iter().collect(),
            &["include/cuda_runtime.h", "include/cuda_fp16.h"],
        ),
        CudaBackend::Llvm => {
            let usual = ["/usr/local/cuda", "/opt/cuda", "/usr/lib/cuda", "/usr"];
            let roots = named.as_deref().map_or(usual.to_vec(), |root| vec![root]);
            let roots = roots.into_iter().map(|it| Path::new(it).to_owned());
            (roots.collect(), &["nvvm/libdevice/libdevice.10.bc"])
        }
    };
    let is_missing = |file: &&&str| !roots.iter().any(|root| root.join(file).is_file());
    let missing = needed.iter().find(is_missing)?;
    let place = named.map_or("in the usual places".to_owned(), |root| {
        format!("under CUDA_PATH, which is {root:?}")
    });
    Some(format!(
        "a GPU, but no CUDA toolkit to compile kernels with: there is no {missing} {place}. Install \
         one, and set CUDA_PATH to its folder"
    ))
}

/// It stays the same under `CUDA_VISIBLE_DEVICES`, which numbers the GPUs anew.
pub fn uuid(index: usize) -> Option<String> {
    use cudarc::driver::result::device;

    let uuid = device::get(index.try_into().ok()?).and_then(device::get_uuid);
    Some(format!("{:x?}", uuid.ok()?.bytes))
}
