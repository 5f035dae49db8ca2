//! Image classification as a task for the trainer.

use burn::module::Module;
use burn::tensor::Tensor;

use super::images::{Data, Images};
use super::resume::{Digest, digest};
use super::{Batch, Loaded, Manner, Part, Task};

pub trait Classifier: Module {
    /// From `[batch, 1, height, width]` to `[batch, classes]`.
    fn logits(&self, images: Tensor<4>) -> Tensor<2>;
    /// How often its norms have fallen back to their running statistics.
    fn norm_fallbacks(&self) -> u64;
}

pub struct Classify {
    pub data: Data,
    pub learning_rate: f64,
    pub sync_norm: bool,
    pub pretrained: Option<Digest>,
}

impl<N: Classifier> Task<N> for Classify {
    type Input = Tensor<4>;

    fn describe(&self) -> String {
        format!("{} images", self.data.train.len())
    }

    fn digests(&self) -> Vec<Digest> {
        let data = std::iter::once(self.data.digest());
        data.chain(self.pretrained.clone()).collect()
    }

    fn samples(&self, part: Part) -> usize {
        self.data.part(part).len()
    }

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn load(&self, batch: Batch) -> Loaded<Tensor<4>> {
        self.data
            .part(batch.part)
            .batch(batch.indices, batch.device)
    }

    fn logits(&self, net: &N, images: Tensor<4>, manner: Manner) -> Tensor<2> {
        net.logits(manner.spoil(images).cast(manner.dtype))
    }

    fn sync_norm(&self) -> bool {
        self.sync_norm
    }

    fn norm_fallbacks(&self, net: &N) -> u64 {
        net.norm_fallbacks()
    }
}

impl Data {
    pub fn part(&self, part: Part) -> &Images {
        match part {
            Part::Train => &self.train,
            Part::Test => &self.test,
        }
    }

    pub fn digest(&self) -> Digest {
        digest("--data", &[&self.train.pixels, &self.train.labels])
    }
}
