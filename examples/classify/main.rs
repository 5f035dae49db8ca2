//! Trains a small residual CNN in mixed precision. The loop is in `common/trainer.rs`.

#[path = "../common/mod.rs"]
mod common;
mod net;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use common::{Classify, Flags, Hardware};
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

    /// Whose BatchNorm to use. Burn's needs --precision f32 or --mode autocast
    #[arg(long, default_value = "safe")]
    norm: NormKind,

    /// Normalizes with the statistics of all devices' batches together
    #[arg(long)]
    sync_norm: bool,
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    common::run(args, train)
}

fn train(
    Args {
        flags,
        norm,
        sync_norm,
    }: Args,
) -> Result<()> {
    ensure!(
        !sync_norm || matches!(norm, NormKind::Safe),
        "--sync-norm needs --norm safe: Burn's BatchNorm cannot share its statistics"
    );
    let data = flags.images()?;
    let hardware = Hardware::open(&flags)?;

    let net = Net::new(data.train.size, data.classes(), norm, &hardware.first());
    let share = flags.step_size(hardware.count()).min(64) as f64 / 64.0;
    let task = Classify {
        data,
        learning_rate: LEARNING_RATE * share.sqrt(),
        sync_norm,
        pretrained: None,
    };
    common::train(net, &task, &hardware, &flags)
}
