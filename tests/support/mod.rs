//! Devices, a model made of bare weights, and ways to give it chosen gradients.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::sync::OnceLock;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ModuleMapper, Param};
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer, SgdConfig};
use burn::tensor::wgpu::{WgpuSetup, wgpu};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_amp::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub fn cpu() -> Device {
    Device::flex().autodiff()
}

pub fn backend() -> BackendChoice {
    match std::env::var("BURN_AMP_TEST_BACKEND").as_deref() {
        Ok("cuda") => BackendChoice::Cuda,
        Ok("wgpu") | Err(_) => BackendChoice::Wgpu,
        Ok(other) => panic!("BURN_AMP_TEST_BACKEND is {other:?}, not cuda or wgpu"),
    }
}

/// wgpu, or CUDA if `BURN_AMP_TEST_BACKEND` says so. Without an adapter the test fails.
pub fn gpu() -> Device {
    gpus()[0].clone()
}

/// Four devices, or else four logical ones on one adapter. `BURN_AMP_TEST_BINDINGS` lowers wgpu's limit on bindings.
pub fn gpus() -> &'static [Device] {
    static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();
    DEVICES.get_or_init(|| {
        if let Ok(limit) = std::env::var("BURN_AMP_TEST_BINDINGS") {
            return (0..4)
                .map(|_| with_bindings(limit.parse().unwrap()))
                .collect();
        }
        let found = DeviceSet::find(backend()).and_then(|devices| match devices.count() {
            4.. => devices.take(4),
            _ => devices.share_first(4),
        });
        let found = found.unwrap_or_else(|error| panic!("{error}"));
        found.into_iter().map(Device::autodiff).collect()
    })
}

/// Whether Burn may round the operands of an f32 product to TF32 on this local device.
pub fn has_tf32(device: &Device) -> bool {
    use cubecl::ir::{ElemType, FloatKind};
    match device.clone().inner().as_dispatch() {
        burn::backend::DispatchDevice::Cube(cube) => cube
            .client()
            .properties()
            .supports_type(ElemType::Float(FloatKind::TF32)),
        _ => false,
    }
}

/// Each device under autocast, with the least whole number that its half type lacks and that its f32 products hold.
pub fn autocast_devices_with_a_fine_number() -> impl Iterator<Item = (Device, f32)> {
    devices().map(|device| match has_tf32(&device) {
        true => (device.amp(Precision::Bf16).unwrap(), 257.0),
        false => (device.amp(Precision::F16).unwrap(), 2049.0),
    })
}

/// A wgpu device with a lower limit on bindings. WebGPU's default is 8.
pub fn with_bindings(bindings: u32) -> Device {
    // Burn hands out its own adapter only until another test has used the default device.
    static ADAPTER: OnceLock<(wgpu::Instance, wgpu::Adapter)> = OnceLock::new();
    let (instance, adapter) = ADAPTER.get_or_init(|| {
        let instance = wgpu::Instance::default();
        let adapter = cubecl::future::block_on(instance.request_adapter(&Default::default()));
        (instance, adapter.unwrap())
    });
    install().unwrap();
    let mut limits = adapter.limits();
    limits.max_storage_buffers_per_shader_stage = bindings;
    let request = adapter.request_device(&wgpu::DeviceDescriptor {
        required_features: adapter.features() - wgpu::Features::MAPPABLE_PRIMARY_BUFFERS,
        required_limits: limits,
        // SAFETY: these are the features that Burn's own device has.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        ..Default::default()
    });
    let (device, queue) = cubecl::future::block_on(request).unwrap();
    let setup = WgpuSetup {
        device,
        queue,
        instance: instance.clone(),
        adapter: adapter.clone(),
        backend: adapter.get_info().backend,
    };
    Device::wgpu_options()
        .setup(setup)
        .init()
        .unwrap()
        .autodiff()
}

/// `device` behind a server of its own that casts to f16, with or without the norm's operations.
pub fn hosted(device: Device, with_norm: bool) -> Device {
    let ops = burn_safe_norm::remote::ops().filter(|_| with_norm);
    let server = Server::new([device]).with_autocast(Precision::F16);
    server.with_ops(ops).host().unwrap().remove(0).autodiff()
}

/// The CPU and the GPU, then the GPU under autocast with and without the norm's operations, and the
/// CPU under autocast with them.
pub fn norm_devices() -> impl Iterator<Item = Device> {
    static HOSTED: OnceLock<[Device; 3]> = OnceLock::new();
    let host = || {
        [
            hosted(gpu(), true),
            hosted(gpu(), false),
            hosted(cpu(), true),
        ]
    };
    let hosted = HOSTED.get_or_init(host).iter().enumerate();
    devices().chain(hosted.map(|(at, device)| {
        println!("on hosted device {at}");
        device.clone()
    }))
}

pub fn on_threads<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|at| scope.spawn(move || work(at))).collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

/// Each names itself on standard output, which the test runner shows after a failure.
pub fn devices() -> impl Iterator<Item = Device> {
    let open: [fn() -> Device; 2] = [cpu, gpu];
    let devices = open.into_iter().map(|open| open());
    devices.inspect(|device| println!("on {}", DeviceSet::name_of(device)))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Stock,
    Fused,
}

/// Every device with every kind of optimizer.
pub fn setups() -> impl Iterator<Item = (Device, Kind)> {
    let both = |device: Device| [(device.clone(), Kind::Stock), (device, Kind::Fused)];
    let setups = devices().flat_map(both);
    setups.inspect(|(_, kind)| println!("with a {kind:?} optimizer"))
}

#[derive(Clone)]
#[allow(clippy::large_enum_variant)]
pub enum Optim {
    Stock(ModuleOptimizer),
    Fused(FusedOptimizer),
}

impl Kind {
    pub fn sgd(self) -> Optim {
        match self {
            Self::Stock => Optim::Stock(SgdConfig::new().init()),
            Self::Fused => Optim::Fused(FusedSgdConfig::new().init()),
        }
    }

    /// With PyTorch's epsilon, which f16 cannot hold, and no weight decay.
    pub fn adamw(self) -> Optim {
        match self {
            Self::Stock => {
                let config = AdamWConfig::new().with_epsilon(1e-8);
                Optim::Stock(config.with_weight_decay(0.0).init())
            }
            Self::Fused => {
                let config = FusedAdamWConfig::new().with_epsilon(1e-8);
                Optim::Fused(config.with_weight_decay(0.0).init())
            }
        }
    }
}

impl Optim {
    pub fn step<M: Module>(
        &mut self,
        model: &mut MixedPrecision<M>,
        lr: impl Into<ModuleLearningRate>,
        grads: impl Into<ScaledGradients>,
    ) -> Result<(), Error> {
        match self {
            Self::Stock(optim) => model.step(optim, lr, grads),
            Self::Fused(optim) => model.step(optim, lr, grads),
        }
    }

    pub fn step_plain<M: Module>(
        &mut self,
        scaler: &mut LossScaler,
        model: &mut M,
        lr: impl Into<ModuleLearningRate>,
        grads: impl Into<ScaledGradients>,
    ) -> Result<(), Error> {
        match self {
            Self::Stock(optim) => scaler.step(optim, lr, model, grads),
            Self::Fused(optim) => scaler.step(optim, lr, model, grads),
        }
    }
}

/// Its parameters have the paths `w.0`, `w.1` and so on.
#[derive(Module, Debug)]
pub struct Weights {
    pub w: Vec<Param<Tensor<1>>>,
}

impl Weights {
    pub fn new(values: &[&[f32]], device: &Device) -> Self {
        let param = |values: &&[f32]| Param::from_tensor(vector(values, device));
        Self {
            w: values.iter().map(param).collect(),
        }
    }

    pub fn values(&self) -> Vec<Vec<f32>> {
        self.w.iter().map(|param| values(param.val())).collect()
    }

    /// The sum of all weights in f32, whose gradient is 1 everywhere.
    pub fn sum(&self) -> Tensor<1> {
        let sums = self.w.iter().map(|it| it.val().cast(DType::F32).sum());
        sums.reduce(|a, b| a + b).unwrap()
    }

    /// Gradients as they would be after scaling, for a loss of `loss`.
    pub fn given(
        &self,
        scaler: &LossScaler,
        loss: f32,
        scaled: &[&[f32]],
        dtype: DType,
    ) -> ScaledGradients {
        let device = self.w[0].device().inner();
        scaler.backward_with(vector(&[loss], &device), self, |_| {
            let mut grads = GradientsParams::new();
            for (param, values) in self.w.iter().zip(scaled) {
                grads.register(param.id, typed::<1>(values, [values.len()], dtype, &device));
            }
            grads
        })
    }
}

/// Gives `module` the same weights on every run and device; those that start at 0 or 1 stay.
/// `Device::seed` cannot, because the tests of a process all draw from one generator.
pub fn seeded<M: Module>(module: M) -> M {
    struct Draw(StdRng);
    impl ModuleMapper for Draw {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let old = values(param.val());
            if old.iter().all(|it| [0.0, 1.0].contains(it)) {
                return param;
            }
            let bound = (old.len() as f32).powf(-0.25);
            let draw = |_| self.0.random_range(-bound..bound);
            let new: Vec<_> = old.iter().map(draw).collect();
            param.map(|it| {
                typed(&new, it.dims(), it.dtype(), &it.device())
                    .set_require_grad(it.is_require_grad())
            })
        }
    }
    module.map(&mut Draw(StdRng::seed_from_u64(0)))
}

/// The working copy is half on the CPU too, so that one test serves every device.
pub fn in_half(precision: Precision) -> MixedPrecisionConfig {
    MixedPrecisionConfig::new(precision).with_half_on_cpu(true)
}

pub fn wrap<M: Module>(module: M, scaler: LossScalerConfig) -> MixedPrecision<M> {
    let config = in_half(Precision::F16).with_scaler(scaler);
    config.init(module).unwrap()
}

/// A scale that a gradient of 1 survives in f16.
pub fn modest() -> LossScalerConfig {
    LossScalerConfig::new().with_init_scale(1024.0)
}

/// [`modest`], under a rule that stays down after a backoff.
pub fn classic() -> LossScalerConfig {
    modest().with_scale_rule(ScaleRule::Classic)
}

pub fn vector(values: &[f32], device: &Device) -> Tensor<1> {
    typed(values, [values.len()], DType::F32, device)
}

pub fn typed<const D: usize>(
    values: &[f32],
    shape: [usize; D],
    dtype: DType,
    device: &Device,
) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), (device, dtype))
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

/// The values of a tensor that the program holds. A GPU does not round one that a cast consumes at once.
pub fn held<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    values(tensor.clone())
}

/// Within `tolerance`, relative plus absolute. NaN is close to nothing.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let close = (actual - expected).abs() <= tolerance * (1.0 + expected.abs());
        assert!(close, "value {at} is {actual}, expected {expected}");
    }
}
