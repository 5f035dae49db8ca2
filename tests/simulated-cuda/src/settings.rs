//! The simulated machine, as the environment describes it.

use std::str::FromStr;
use std::sync::LazyLock;

pub struct Settings {
    pub devices: usize,
    /// The number that each has on the machine.
    pub visible: Vec<usize>,
    pub model: Model,
    /// Bytes per device.
    pub memory: usize,
    /// Another process holds this device in exclusive mode.
    pub busy: Option<usize>,
    /// A product of f32 values that are not finite is 0, as a compiler with fast math may decide.
    pub finite_math: bool,
    pub count_traffic: bool,
    /// Launches do nothing and the host reads zeros, which leaves what a step costs the host.
    pub empty_launches: bool,
    pub nccl: Nccl,
}

/// The GPU that it stands in for.
#[derive(Clone, Copy)]
pub struct Model {
    pub name: &'static str,
    /// 75 for compute capability 7.5.
    pub capability: u32,
    /// The most bytes of shared memory that a block can ask for.
    pub shared: usize,
}

const fn model(name: &'static str, capability: u32, shared_kib: usize) -> Model {
    Model {
        name,
        capability,
        shared: shared_kib << 10,
    }
}

/// CubeCL uses the tensor cores of all but a GTX. That one has an A100's shared memory here, since the matrix product that Burn
/// picks without tensor cores and autotune can need more than a real one has.
const MODELS: [Model; 4] = [
    model("GTX", 75, 163),
    model("T4", 75, 64),
    model("A100", 80, 163),
    model("H100", 90, 227),
];

impl FromStr for Model {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        MODELS
            .into_iter()
            .find(|it| it.name.eq_ignore_ascii_case(text))
            .ok_or(())
    }
}

#[derive(PartialEq)]
pub enum Nccl {
    Works,
    /// It cannot connect the GPUs, which it finds out at the end of a group.
    Refuses,
    /// No all-reduce finishes, except a communicator's first call.
    Stalls,
    /// Nothing arrives from another process, which only `ncclCommGetAsyncError` tells.
    Breaks,
}

impl FromStr for Nccl {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        match text {
            "refuses" => Ok(Self::Refuses),
            "stalls" => Ok(Self::Stalls),
            "breaks" => Ok(Self::Breaks),
            _ => Err(()),
        }
    }
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let offered = variable("DEVICES").unwrap_or(4);
    let visible: Vec<_> = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => list
            .split(',')
            .map_while(|it| it.parse().ok().filter(|it| *it < offered))
            .collect(),
        Err(_) => (0..offered).collect(),
    };
    Settings {
        devices: visible.len(),
        visible,
        model: variable("MODEL").unwrap_or(MODELS[0]),
        memory: variable("MIB").unwrap_or(4096usize) << 20,
        busy: variable("BUSY"),
        finite_math: variable("FINITE_MATH").unwrap_or(false),
        count_traffic: variable("TRAFFIC").unwrap_or(false),
        empty_launches: variable("EMPTY_LAUNCHES").unwrap_or(false),
        nccl: variable("NCCL").unwrap_or(Nccl::Works),
    }
});

fn variable<T: FromStr>(name: &str) -> Option<T> {
    let name = format!("SIMULATED_CUDA_{name}");
    let text = std::env::var(&name).ok()?;
    let wrong = |_| crate::driver::fail(&format!("{name} cannot be {text:?}"));
    Some(text.parse().unwrap_or_else(wrong))
}
