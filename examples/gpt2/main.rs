//! Fine-tunes a pretrained GPT-2 on a text. The loop is in `common/trainer.rs`.

#[path = "../common/mod.rs"]
mod common;
mod family;
mod net;
#[path = "../pretrained/mod.rs"]
mod pretrained;

use std::ffi::OsString;
use std::process::ExitCode;

use pretrained::Shared;

/// Fine-tunes a pretrained GPT-2 in mixed precision, on the start of Newton's Opticks or on a text file (--data). It
/// prints a sample, and saves a folder that `transformers` loads. The default model is distilbert/distilgpt2 (354 MB).
#[derive(clap::Parser)]
#[command(name = "gpt2")]
#[command(mut_arg("batch_size", |it| it.default_value("4")))]
#[command(mut_arg("epochs", |it| it.default_value("1")))]
#[command(mut_arg("warmup", |it| it.default_value("5")))]
#[command(mut_arg("output", |it| it.default_value("target/gpt2")))]
struct Args {
    #[command(flatten)]
    shared: Shared,
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    common::run(args, |Args { shared }| {
        let dropout = shared.dropout;
        shared.train(("distilbert/distilgpt2", &[]), |config| {
            net::Sizes::of(config, dropout)
        })
    })
}
