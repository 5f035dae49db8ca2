//! The simulated machine, as the environment describes it.

use std::str::FromStr;
use std::sync::LazyLock;

pub struct Settings {
    pub devices: usize,
    /// The number that each has on the machine.
    pub visible: Vec<usize>,
    /// 75 for compute capability 7.5.
    pub capability: u32,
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

#[derive(PartialEq)]
pub enum Nccl {
    Works,
    /// It cannot connect the GPUs, which it finds out at the end of a group.
    Refuses,
    /// No all-reduce finishes, except a communicator's first call.
    Stalls,
}

impl FromStr for Nccl {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        match text {
            "refuses" => Ok(Self::Refuses),
            "stalls" => Ok(Self::Stalls),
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
        capability: variable("CAPABILITY").unwrap_or(75),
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
