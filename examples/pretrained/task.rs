//! Predicting the next token of a text.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use burn::module::{Module, ParamGroup};
use burn::tensor::activation::softmax;
use burn::tensor::{DType, Device, Int, Tensor, TensorData, s};
use burn_amp::LossScalerConfig;
use rand::SeedableRng;
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::rngs::StdRng;
use tokenizers::{DecodeOptions, EncodeOptions, Override};

use super::common::{
    Batch, Digest, Flags, Loaded, Manner, OPTICKS, Part, Task, digest, harmless, read_text, say,
};
use super::family::Family;
use super::folder::Folder;

/// The end of the text is held out: a tenth of it, up to this many windows.
const MAX_TEST_WINDOWS: usize = 16;
const PROMPT_TOKENS: usize = 8;
const SAMPLE_TOKENS: usize = 32;
const TEMPERATURE: f64 = 0.7;

pub struct NextToken<F> {
    pub folder: Folder<F>,
    output: PathBuf,
    receipt: Option<PathBuf>,
    tokens: Vec<u32>,
    context: usize,
    seed: u64,
    digests: Vec<Digest>,
}

impl<F: Family> NextToken<F> {
    pub fn new(folder: Folder<F>, output: PathBuf, context: usize, flags: &Flags) -> Result<Self> {
        let extent = folder.family.extent();
        ensure!(
            context <= extent.positions,
            "--context is {context}, but this model has only {} positions",
            extent.positions
        );
        let tokenize = |text: &str| {
            let mut options = EncodeOptions::default();
            (options.truncation, options.padding) = (Override::Off, Override::Off);
            let encoded = folder
                .tokenizer
                .encode(text, &options)
                .wait()
                .map_err(|error| anyhow!(error))?;
            let tokens: Vec<_> = encoded.iter().flat_map(|it| it.ids()).copied().collect();
            let (count, least) = (tokens.len(), 2 * context + 1);
            ensure!(
                count >= least,
                "it is too short: it has {count} tokens, and needs {least} with this --context"
            );
            let foreign = tokens.iter().find(|it| **it as usize >= extent.vocabulary);
            ensure!(
                foreign.is_none(),
                "the tokenizer gives tokens beyond the model's {}, so it is another model's",
                extent.vocabulary
            );
            Ok(tokens)
        };
        let tokens = match &flags.data {
            Some(path) => read_text(path)
                .and_then(|text| tokenize(&text))
                .with_context(|| format!("cannot train on {}", path.display()))?,
            None => tokenize(OPTICKS)?,
        };
        let bytes: Vec<_> = tokens.iter().flat_map(|it| it.to_le_bytes()).collect();
        Ok(Self {
            digests: vec![
                ("--model".to_owned(), folder.weights.digest.clone()),
                digest("--data", &[&bytes]),
            ],
            folder,
            output,
            receipt: super::folder::receipt(flags),
            tokens,
            context,
            seed: flags.seed,
        })
    }

    /// `context` tokens and the one after them.
    fn window(&self, part: Part, at: usize) -> &[u32] {
        let first = match part {
            Part::Train => 0,
            Part::Test => self.samples(Part::Train),
        };
        &self.tokens[(first + at) * self.context..][..=self.context]
    }
}

fn upload(tokens: impl Iterator<Item = u32>, length: usize, device: &Device) -> Tensor<2, Int> {
    let tokens: Vec<_> = tokens.map(u32::cast_signed).collect();
    let shape = [tokens.len() / length, length];
    Tensor::from_data(TensorData::new(tokens, shape), device)
}

impl<F: Family> Task<F::Net> for NextToken<F> {
    type Input = Tensor<2, Int>;

    const TEST_BATCH: usize = 2;
    const PRETRAINED: bool = true;

    fn describe(&self) -> String {
        format!(
            "{} tokens in windows of {}",
            self.tokens.len(),
            self.context
        )
    }

    fn digests(&self) -> Vec<Digest> {
        self.digests.clone()
    }

    fn samples(&self, part: Part) -> usize {
        let all = (self.tokens.len() - 1) / self.context;
        let test = (all / 10).clamp(1, MAX_TEST_WINDOWS);
        match part {
            Part::Train => all - test,
            Part::Test => test,
        }
    }

    fn learning_rate(&self) -> f64 {
        if self.folder.family.has_adapters() {
            1e-3
        } else {
            1e-4
        }
    }

    fn load(&self, batch: Batch) -> Loaded<Tensor<2, Int>> {
        let [inputs, targets] = [0, 1].map(|shift| {
            let windows = batch
                .indices
                .iter()
                .flat_map(|at| &self.window(batch.part, *at)[shift..][..self.context]);
            upload(windows.copied(), self.context, batch.device)
        });
        (inputs, targets.flatten(0, 1))
    }

    fn logits(&self, net: &F::Net, tokens: Tensor<2, Int>, manner: Manner) -> Tensor<2> {
        manner.spoil(F::logits(net, F::hidden(net, tokens).flatten(0, 1)))
    }

    fn loss(
        &self,
        net: &F::Net,
        (tokens, targets): Loaded<Self::Input>,
        manner: Manner,
    ) -> Tensor<1> {
        F::loss(
            net,
            manner.spoil(F::hidden(net, tokens).flatten(0, 1)),
            targets,
        )
    }

    fn saves_frozen_weights(&self) -> bool {
        !self.folder.family.has_adapters()
    }

    /// From the usual scale, a short run would spend its first steps on backing off.
    fn scaler(&self, config: LossScalerConfig) -> LossScalerConfig {
        config.with_init_scale(2048.0).with_max_grad_norm(Some(1.0))
    }

    /// That leaves out the biases, and the norms' `gamma` and `beta`.
    fn weight_decay(&self) -> Option<(ParamGroup, f32)> {
        Some((ParamGroup::from_predicate(".weight"), 0.01))
    }

    fn show(&self, net: &F::Net, device: &Device) -> Result<()> {
        let mut rng = StdRng::seed_from_u64(self.seed);
        let mut tokens = self.window(Part::Test, 0)[..PROMPT_TOKENS.min(self.context)].to_vec();
        for _ in 0..SAMPLE_TOKENS {
            let seen = &tokens[tokens.len().saturating_sub(self.context)..];
            let last = F::hidden(net, upload(seen.iter().copied(), seen.len(), device)).slice(s![
                ..,
                -1,
                ..
            ]);
            let logits = F::logits(net, last.flatten(0, 1)).cast(DType::F32) / TEMPERATURE;
            let odds = WeightedIndex::new(softmax(logits, 1).try_into_vec_as::<f32>()?);
            tokens.push(
                odds.context("the model's predictions are not finite")?
                    .sample(&mut rng)
                    .try_into()?,
            );
        }
        let text = self
            .folder
            .tokenizer
            .decode(&tokens, &DecodeOptions::default())
            .map_err(|error| anyhow!(error))?;
        Ok(writeln!(std::io::stdout(), "{}\n", harmless(text.chars()))?)
    }

    fn keep(&self, net: F::Net) -> Result<()> {
        self.folder.save(
            &net.valid().materialize(),
            &self.output,
            self.receipt.as_deref(),
        )?;
        say(format_args!(
            "the model is saved in {}",
            self.output.display()
        ));
        Ok(())
    }
}
