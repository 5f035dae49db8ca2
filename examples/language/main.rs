//! Trains a character-level transformer. The loop is in `common/trainer.rs`.

#[path = "../common/mod.rs"]
mod common;
mod encoder;
mod net;
mod text;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};
use burn::tensor::activation::softmax;
use burn::tensor::{DType, Device, Int, Tensor, TensorData, s};
use burn_amp::CrossEntropyLoss;
use rand::SeedableRng;
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::rngs::StdRng;

use common::{Batch, Digest, Flags, Hardware, Loaded, Manner, Part, Task};
use net::{CONTEXT, Net};
use text::Text;

const LEARNING_RATE: f64 = 5e-3;
const SAMPLE_CHARACTERS: usize = 200;
const TEMPERATURE: f64 = 0.7;

/// Trains a small character-level transformer in mixed precision, on the start of Newton's Opticks or
/// on a text file (--data), and prints a sample.
#[derive(clap::Parser)]
#[command(name = "language")]
#[command(mut_arg("batch_size", |it| it.default_value("16")))]
#[command(mut_arg("epochs", |it| it.default_value("2")))]
struct Args {
    #[command(flatten)]
    flags: Flags,
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    common::run(args, train)
}

fn train(Args { flags }: Args) -> Result<()> {
    let text = flags
        .data
        .as_deref()
        .map_or_else(Text::built_in, Text::load)?;
    let hardware = Hardware::open(&flags)?;
    let net = Net::new(text.alphabet.len(), &hardware.first());
    let seed = flags.seed;
    common::train(net, &NextCharacter { text, seed }, &hardware, &flags)
}

struct NextCharacter {
    text: Text,
    seed: u64,
}

fn upload(tokens: impl Iterator<Item = u16>, device: &Device) -> Tensor<2, Int> {
    let tokens: Vec<_> = tokens.map(i32::from).collect();
    let shape = [tokens.len() / CONTEXT, CONTEXT];
    Tensor::from_data(TensorData::new(tokens, shape), device)
}

impl Task<Net> for NextCharacter {
    type Input = Tensor<2, Int>;

    fn describe(&self) -> String {
        let (characters, kinds) = (self.text.characters(), self.text.alphabet.len());
        format!("{characters} characters of {kinds} kinds")
    }

    fn digests(&self) -> Vec<Digest> {
        vec![self.text.digest()]
    }

    fn samples(&self, part: Part) -> usize {
        self.text.windows(part)
    }

    fn learning_rate(&self) -> f64 {
        LEARNING_RATE
    }

    fn load(&self, batch: Batch) -> Loaded<Tensor<2, Int>> {
        let [inputs, targets] = [0, 1].map(|shift| {
            let windows = batch
                .indices
                .iter()
                .map(|at| self.text.window(batch.part, *at));
            upload(
                windows.flat_map(|it| &it[shift..][..CONTEXT]).copied(),
                batch.device,
            )
        });
        (inputs, targets.flatten(0, 1))
    }

    fn logits(&self, net: &Net, tokens: Tensor<2, Int>, manner: Manner) -> Tensor<2> {
        manner.spoil(net.forward(tokens).flatten(0, 1))
    }

    fn loss_of_logits(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        CrossEntropyLoss::new(None, &logits.device()).forward(logits, targets)
    }

    fn show(&self, net: &Net, device: &Device) -> Result<()> {
        let mut rng = StdRng::seed_from_u64(self.seed);
        let mut tokens = self.text.window(Part::Test, 0)[..CONTEXT].to_vec();
        for at in 0..SAMPLE_CHARACTERS {
            let logits = net.forward(upload(tokens[at..].iter().copied(), device));
            let last = logits.slice(s![.., -1, ..]).cast(DType::F32) / TEMPERATURE;
            let odds = WeightedIndex::new(softmax(last, 2).try_into_vec_as::<f32>()?);
            let odds = odds.context("the model's predictions are not finite")?;
            tokens.push(odds.sample(&mut rng).try_into()?);
        }
        Ok(writeln!(
            std::io::stdout(),
            "{}\n",
            self.text.spell(&tokens)
        )?)
    }
}
