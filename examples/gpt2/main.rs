//! Fine-tunes a pretrained GPT-2 on a text. The loop is in `common/trainer.rs`.

#[path = "../common/mod.rs"]
mod common;
mod folder;
mod net;
mod reference;
mod task;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use burn::backend::DispatchDevice;
use burn::tensor::Device;
use burn_amp::DeviceSet;

use common::{Flags, Hardware};
use folder::Folder;
use net::Sizes;
use task::NextToken;

/// Fine-tunes a pretrained GPT-2 in mixed precision, on the start of Newton's Opticks or on a text file (--data). It
/// prints a sample, and saves a folder that `transformers` loads.
#[derive(clap::Parser)]
#[command(name = "gpt2")]
#[command(mut_arg("batch_size", |it| it.default_value("4")))]
#[command(mut_arg("epochs", |it| it.default_value("1")))]
#[command(mut_arg("warmup", |it| it.default_value("5")))]
struct Args {
    #[command(flatten)]
    flags: Flags,

    /// A folder with config.json, tokenizer.json and model.safetensors. Without it, distilbert/distilgpt2 is
    /// downloaded from Hugging Face (354 MB)
    #[arg(long, value_name = "DIR", alias = "weights")]
    model: Option<PathBuf>,

    /// Where the fine-tuned model goes. It must hold no other, unless the run resumes
    #[arg(long, value_name = "DIR", default_value = "target/gpt2")]
    output: PathBuf,

    /// Tokens in a sample
    #[arg(long, value_name = "N", default_value = "64")]
    context: NonZeroUsize,

    /// In place of the model's own
    #[arg(long, value_name = "SHARE", value_parser = common::fraction)]
    dropout: Option<f64>,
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
        model,
        output,
        context,
        dropout,
    }: Args,
) -> Result<()> {
    let hardware = Hardware::open(&flags)?;
    let mut folder =
        Folder::open(model.map_or_else(|| hardware.first_rank_first(folder::download), Ok)?)?;
    if let Some(share) = dropout {
        let sizes = &mut folder.sizes;
        [sizes.embd_pdrop, sizes.attn_pdrop, sizes.resid_pdrop] = [share; 3];
    }
    check_room(&folder.sizes, &hardware.world.device())?;
    if hardware.rank() == 0 {
        folder.check_output(&output, folder::receipt(&flags).as_deref())?;
    }
    let task = NextToken::new(folder, output, context.get(), &flags)?;

    if hardware.rank() == 0 {
        reference::check(&task.folder)?;
    }
    let net = task.folder.load(&hardware.first())?;
    common::train(net, &task, &hardware, &flags)
}

/// Burn would panic at the first use of the table.
fn check_room(sizes: &Sizes, device: &Device) -> Result<()> {
    let DispatchDevice::Cube(cube) = device.as_dispatch() else {
        return Ok(());
    };
    let (needed, most) = (
        (sizes.vocab_size * sizes.n_embd * size_of::<f32>()) as u64,
        cube.client().properties().memory.max_page_size,
    );
    ensure!(
        needed <= most,
        "the table of tokens takes {} MiB in f32, and {} cannot bind a tensor of more than {} MiB. Use --backend cpu, or a real GPU",
        needed >> 20,
        DeviceSet::name_of(device),
        most >> 20
    );
    Ok(())
}
