//! Asks each backend what it has. An error says what was found instead, and what to try.

#[cfg(feature = "wgpu")]
use std::sync::{Mutex, PoisonError};

#[cfg(feature = "wgpu")]
use burn::backend::WgpuDevice;
use burn::tensor::Device;
#[cfg(feature = "wgpu")]
use cubecl::wgpu as runtime;

use super::{BackendChoice, DeviceSet};

type Probe = Result<DeviceSet, String>;

pub fn visible_devices() -> String {
    match std::env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(value) => format!("CUDA_VISIBLE_DEVICES is {value:?}"),
        None => "CUDA_VISIBLE_DEVICES is not set".to_owned(),
    }
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
const CONTAINER: &str =
    "A container must be started with GPU access, as in `docker run --gpus all`";

#[cfg(not(all(feature = "cuda", feature = "wgpu", feature = "flex")))]
fn not_built(backend: BackendChoice) -> Probe {
    let feature = match backend {
        BackendChoice::Cpu => "flex".to_owned(),
        other => other.to_string(),
    };
    Err(format!(
        "not in this build. Turn on burn-amp's `{feature}` feature"
    ))
}

pub fn cpu() -> Probe {
    cfg_select! {
        feature = "flex" => Ok(DeviceSet {
            backend: BackendChoice::Cpu,
            hardware: false,
            devices: vec![Device::flex()],
        }),
        _ => not_built(BackendChoice::Cpu),
    }
}

#[cfg(not(feature = "cuda"))]
pub fn cuda() -> Probe {
    not_built(BackendChoice::Cuda)
}

#[cfg(feature = "cuda")]
pub fn cuda() -> Probe {
    // SAFETY: this only tries to load the driver's library. Any other call panics without it.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err(format!(
            "no NVIDIA driver (libcuda). Install one. {CONTAINER}"
        ));
    }
    let answer = match cudarc::driver::CudaContext::device_count() {
        Ok(count @ 1..) => {
            toolkit()?;
            open(&Device::cuda(0))?;
            return Ok(DeviceSet {
                backend: BackendChoice::Cuda,
                hardware: true,
                devices: (0..count).map(Device::cuda).collect(),
            });
        }
        Ok(_) => "zero devices".to_owned(),
        Err(error) => format!("{:?}", error.0),
    };
    Err(format!(
        "the driver reports {answer}. {}; an empty value or -1 hides every GPU. {CONTAINER}",
        visible_devices()
    ))
}

/// Looks for what CubeCL's compiler needs, where it would. Without that a device opens, and its
/// kernels then fail.
#[cfg(feature = "cuda")]
fn toolkit() -> Result<(), String> {
    use std::path::Path;

    use cubecl::cuda::compiler::CudaBackend;
    use cubecl::cuda::install::cuda_path;

    let missing = match CudaBackend::default() {
        // SAFETY: this only tries to load the library.
        CudaBackend::Cpp if !unsafe { cudarc::nvrtc::sys::is_culib_present() } => {
            Some("NVRTC is not on the library path")
        }
        CudaBackend::Cpp => cuda_path().is_none().then_some("no headers were found"),
        CudaBackend::Llvm => {
            let has_libdevice = |root: &str| {
                let library = Path::new(root).join("nvvm/libdevice/libdevice.10.bc");
                library.is_file()
            };
            let usual = ["/usr/local/cuda", "/opt/cuda", "/usr/lib/cuda", "/usr"];
            let found = match std::env::var("CUDA_PATH") {
                Ok(root) => has_libdevice(&root),
                Err(_) => usual.into_iter().any(has_libdevice),
            };
            (!found).then_some("nvvm/libdevice/libdevice.10.bc was not found")
        }
    };
    missing.map_or(Ok(()), |what| {
        Err(format!(
            "a GPU, but no CUDA toolkit to compile kernels with: {what}. Install one, and set \
             CUDA_PATH to its folder"
        ))
    })
}

#[cfg(not(feature = "wgpu"))]
pub fn wgpu(_allow_software: bool) -> Probe {
    not_built(BackendChoice::Wgpu)
}

#[cfg(feature = "wgpu")]
pub fn wgpu(allow_software: bool) -> Probe {
    use burn::backend::WgpuDeviceKind as Kind;

    const SOFTWARE: u8 = 4;
    let preference = |device: &Device| match as_wgpu(device).map(|device| &device.kind) {
        Some(Kind::DiscreteGpu(_)) => 0,
        Some(Kind::IntegratedGpu(_)) => 1,
        Some(Kind::VirtualGpu(_)) => 2,
        Some(Kind::Cpu) => SOFTWARE,
        _ => 3,
    };
    let mut devices = Device::enumerate(burn::tensor::DeviceType::Wgpu).into_vec();
    let advice = format!("Install your GPU's Vulkan driver. {CONTAINER}");
    let Some(best) = devices.iter().map(preference).min() else {
        return Err(format!(
            "no adapter. {advice}. Without a GPU, Debian's mesa-vulkan-drivers and libvulkan1 give \
             a software adapter"
        ));
    };
    if best == SOFTWARE && !allow_software {
        return Err(format!(
            "only a software adapter, which the backend `wgpu` accepts. {advice}"
        ));
    }
    devices.retain(|device| preference(device) == best);
    // wgpu can list an adapter that it cannot start.
    open(&devices[0]).map_err(|reason| format!("no adapter starts ({reason}). {advice}"))?;
    Ok(DeviceSet {
        backend: BackendChoice::Wgpu,
        hardware: best != SOFTWARE,
        devices,
    })
}

#[cfg(feature = "wgpu")]
fn as_wgpu(device: &Device) -> Option<&WgpuDevice> {
    use burn::backend::{CubeDevice, DispatchDevice};

    match device.as_dispatch() {
        DispatchDevice::Cube(CubeDevice::Wgpu(device)) => Some(device),
        _ => None,
    }
}

/// Starts the device's runtime. It makes no tensor, so the device can still be configured.
pub fn open(device: &Device) -> Result<(), String> {
    #[cfg(feature = "wgpu")]
    if let Some(device) = as_wgpu(device) {
        return open_wgpu(device).map(drop);
    }
    // CUDA's runtime can only report a failure to start by panicking.
    let start = std::panic::AssertUnwindSafe(|| adapter_name(device));
    std::panic::catch_unwind(start).map(drop).map_err(|_| {
        "its runtime failed to start. Check `nvidia-smi`: the GPU may be out of memory, or held by \
         another process in exclusive mode"
            .to_owned()
    })
}

/// Returns the setup, unless the application has opened the device itself.
#[cfg(feature = "wgpu")]
fn open_wgpu(device: &WgpuDevice) -> Result<Option<runtime::WgpuSetup>, String> {
    static OPEN: Mutex<Vec<(WgpuDevice, Option<runtime::WgpuSetup>)>> = Mutex::new(Vec::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, setup)) = open.iter().find(|(known, _)| known == device) {
        return Ok(setup.clone());
    }
    if matches!(device.kind, burn::backend::WgpuDeviceKind::Existing(_)) {
        return Ok(None);
    }
    let started = runtime::RuntimeOptions::try_default()
        .and_then(|options| runtime::try_init_setup::<runtime::AutoGraphicsApi>(device, options));
    let setup = match started {
        Ok(setup) => Some(setup),
        Err(runtime::WgpuInitError::Registration { .. }) => None,
        Err(error) => return Err(error.to_string()),
    };
    open.push((device.clone(), setup.clone()));
    Ok(setup)
}

/// `first`, then logical devices on its adapter.
pub fn share(first: Device, count: usize) -> Result<Vec<Device>, String> {
    #[cfg(feature = "wgpu")]
    if let Some(device) = as_wgpu(&first) {
        let setup = open_wgpu(device)?.ok_or("the application has opened the adapter itself")?;
        let others = (1..count).map(|_| Device::wgpu_options().setup(setup.clone()).init());
        let others = others.map(|device| device.map_err(|error| error.to_string()));
        return std::iter::once(Ok(first.clone())).chain(others).collect();
    }
    Ok(vec![first; count])
}

#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(unused_variables))]
pub fn adapter_name(device: &Device) -> Option<String> {
    cfg_select! {
        any(feature = "cuda", feature = "wgpu") => device.identity().map(|identity| identity.name),
        _ => None,
    }
}
