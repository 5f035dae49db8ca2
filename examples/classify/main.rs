//! Trains a small residual CNN in mixed precision. The loop is in `common/classifier.rs`.

#[path = "../common/mod.rs"]
mod common;
mod net;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use burn_amp::Devices;

use common::Flags;
use net::{Net, NormKind};

/// At a batch size of 64. Smaller batches are noisier, and get less.
const LEARNING_RATE: f64 = 5e-3;

/// Trains a small residual CNN in mixed precision, on the UCI handwritten digits or on a folder of
/// MNIST-format files (--data).
#[derive(clap::Parser)]
#[command(name = "classify")]
struct Args {
    #[command(flatten)]
    flags: Flags,

    /// Whose BatchNorm to use. Burn's needs --precision f32
    #[arg(long, default_value = "safe")]
    norm: NormKind,
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    common::run(args, train)
}

fn train(Args { flags, norm }: Args) -> Result<()> {
    let data = flags.images()?;
    let devices = Devices::find(flags.backend)?;
    let device = devices.first()?.autodiff();
    device.seed(flags.seed);

    let net = Net::new(data.train.size, data.classes(), norm, &device);
    let share = flags.batch_size.get().min(64) as f64 / 64.0;
    common::train(net, LEARNING_RATE * share.sqrt(), &data, &devices, &flags)
}
