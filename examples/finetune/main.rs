//! Loads a pretrained ResNet-18 from a PyTorch checkpoint, and fine-tunes it one image at a time.

#[path = "../common/mod.rs"]
mod common;
mod reference;
mod resnet;
mod weights;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use common::{Classify, Flags, Hardware};
use resnet::ResNet;

const LEARNING_RATE: f64 = 3e-4;

/// Fine-tunes a pretrained ResNet-18 on 32×32 images, where its last stage has one value per channel
/// and sample. The images are the UCI handwritten digits, or a folder of MNIST-format files (--data).
#[derive(clap::Parser)]
#[command(name = "finetune")]
#[command(mut_arg("batch_size", |it| it.default_value("1")))]
#[command(mut_arg("epochs", |it| it.default_value("1")))]
struct Args {
    #[command(flatten)]
    flags: Flags,

    /// A ResNet-18 of timm or torchvision, as safetensors or from torch.save. Without it,
    /// timm/resnet18.a1_in1k is downloaded from Hugging Face (47 MB)
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    common::run(args, train)
}

fn train(Args { flags, weights }: Args) -> Result<()> {
    let data = flags.images()?;
    let hardware = Hardware::open(&flags)?;
    let device = hardware.first();

    let path = weights.map_or_else(|| hardware.first_rank_first(weights::download), Ok)?;
    let net = weights::load(ResNet::new(&device), &path)?;
    if hardware.rank() == 0 {
        reference::check(&path)?;
    }

    let net = net.with_classes(data.classes(), &device);
    let task = Classify {
        data,
        learning_rate: LEARNING_RATE,
        sync_norm: false,
        pretrained: Some(common::digest_of_file("--weights", &path)?),
    };
    common::train(net, &task, &hardware, &flags)
}
