//! Fine-tunes a pretrained Llama on a text, whole or with LoRA. The loop is in `common/trainer.rs`.

#[path = "../common/mod.rs"]
mod common;
mod family;
mod net;
#[path = "../pretrained/mod.rs"]
mod pretrained;

use std::ffi::OsString;
use std::num::NonZeroU16;
use std::process::ExitCode;

use pretrained::Shared;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// They hold its chat template, and the token that ends an answer.
const CHAT_FILES: [&str; 2] = ["tokenizer_config.json", "generation_config.json"];

/// Fine-tunes a pretrained Llama in mixed precision, on the start of Newton's Opticks or on a text file (--data). It prints a
/// sample, and saves a folder that `transformers` loads. The default model is HuggingFaceTB/SmolLM2-135M-Instruct (271 MB).
#[derive(clap::Parser)]
#[command(name = "llama")]
#[command(mut_arg("batch_size", |it| it.default_value("4")))]
#[command(mut_arg("epochs", |it| it.default_value("1")))]
#[command(mut_arg("warmup", |it| it.default_value("5")))]
#[command(mut_arg("output", |it| it.default_value("target/llama")))]
struct Args {
    #[command(flatten)]
    shared: Shared,

    /// Trains adapters of this rank on the blocks' linear layers, and nothing else. They are merged into the saved model
    #[arg(long, value_name = "RANK")]
    lora: Option<NonZeroU16>,

    /// Keeps each block's activations for the backward pass. That is faster than to compute them again, and takes more memory
    #[arg(long)]
    keep_activations: bool,
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    common::run(
        args,
        |Args {
             shared,
             lora,
             keep_activations,
         }| {
            let dropout = shared.dropout;
            shared.train((MODEL, &CHAT_FILES), |config| {
                Ok(family::Llama {
                    sizes: net::Sizes::of(config, dropout)?,
                    rank: lora.map(|it| it.get().into()),
                    recomputes: !keep_activations,
                })
            })
        },
    )
}
