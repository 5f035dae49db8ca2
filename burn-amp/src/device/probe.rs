//! Asks each backend what it has. An error says what was found instead, and what to try.

#[cfg(feature = "wgpu")]
use std::sync::Mutex;

#[cfg(feature = "wgpu")]
use burn::backend::WgpuDevice;
use burn::tensor::Device;
#[cfg(feature = "wgpu")]
use cubecl::wgpu as runtime;

use super::error::BackendChoice;

/// What a backend has.
pub struct Adapters {
    /// They are real GPUs.
    pub hardware: bool,
    pub devices: Vec<Device>,
}

pub struct Miss {
    pub finding: String,
    /// What the backend saw and cannot use.
    pub gpu: Option<&'static str>,
}

impl From<String> for Miss {
    fn from(finding: String) -> Self {
        Self { finding, gpu: None }
    }
}

pub fn visible_devices() -> String {
    match std::env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(value) => format!("CUDA_VISIBLE_DEVICES is {value:?}"),
        None => "CUDA_VISIBLE_DEVICES is not set".to_owned(),
    }
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub const CONTAINER: &str =
    "A container must be started with GPU access, as in `docker run --gpus all`";

pub fn not_built(backend: BackendChoice) -> Miss {
    let feature = match backend {
        BackendChoice::Cpu => "flex".to_owned(),
        other => other.to_string(),
    };
    format!("not in this build. Turn on burn-amp's `{feature}` feature").into()
}

#[cfg(feature = "wgpu")]
pub fn wgpu(allow_software: bool) -> Result<Adapters, Miss> {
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
    let advice = format!(
        "Install your GPU's Vulkan driver. {CONTAINER}. There, NVIDIA's driver also needs `graphics` in \
         NVIDIA_DRIVER_CAPABILITIES, the library libEGL.so.1, and often the path of its nvidia_icd.json in VK_DRIVER_FILES"
    );
    let best = devices.iter().map(preference).min().ok_or(format!(
        "no adapter. {advice}. Without a GPU, Debian's mesa-vulkan-drivers and libvulkan1 give a software adapter"
))?;
    let hardware = best != SOFTWARE;
    if !hardware && !allow_software {
        let finding = "only a software adapter, which the backend `wgpu` accepts";
        return Err(format!("{finding}. {advice}").into());
    }
    devices.retain(|device| preference(device) == best);
    // wgpu can list an adapter that it cannot start.
    open(&devices[0]).map_err(|reason| Miss {
        finding: format!("no adapter starts ({reason}). {advice}"),
        gpu: hardware.then_some("a GPU"),
    })?;
    Ok(Adapters { hardware, devices })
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
    let mut open = burn_amp_core::lock(&OPEN);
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
        // A device keeps its threads until the process ends, so each is made once.
        static SHARED: Mutex<Vec<Vec<Device>>> = Mutex::new(Vec::new());
        let setup = open_wgpu(device)?.ok_or("the application has opened the adapter itself")?;
        let mut adapters = burn_amp_core::lock(&SHARED);
        let known = adapters.iter().position(|devices| devices[0] == first);
        let at = known.unwrap_or(adapters.len());
        adapters.extend(known.is_none().then(|| vec![first.clone()]));
        let devices = &mut adapters[at];
        while devices.len() < count {
            let device = Device::wgpu_options().setup(setup.clone()).init();
            devices.push(device.map_err(|error| error.to_string())?);
        }
        return Ok(devices[..count].to_vec());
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
