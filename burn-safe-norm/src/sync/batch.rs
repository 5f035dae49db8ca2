//! What the replicas tell each other in one layer, and how it is combined: on the host, in f64 and in
//! the order of the ranks, so that all get the same bits.

use burn::module::Param;
use burn::tensor::{DType, Device, Tensor, TensorData};

use super::CURRENT;
use super::barrier::{Message, Messages, Participant, Tag};
use crate::Error;
use crate::ops;

/// The batch of the whole group in one layer.
pub struct Batch {
    participant: Participant,
    tag: Tag,
    weights: usize,
    /// The replicas that have values, and so a backward pass.
    ranks: Vec<usize>,
    /// Per channel, over all replicas.
    pub values: usize,
    /// Exactly one replica has this set.
    pub leads: bool,
}

impl Batch {
    /// The next batch of `layer`, if this thread is in a step of a group.
    pub fn begin(gamma: &Param<Tensor<1>>) -> Option<Self> {
        CURRENT.with_borrow_mut(|current| {
            let ((participant, turns), layer) = (current.as_mut()?, gamma.id);
            let turn = *turns.entry(layer).and_modify(|it| *it += 1).or_default();
            Some(Self {
                participant: participant.clone(),
                tag: Tag {
                    layer,
                    turn,
                    backward: false,
                },
                weights: std::ptr::from_ref::<Tensor<1>>(gamma).addr(),
                ranks: Vec::new(),
                values: 0,
                leads: false,
            })
        })
    }

    pub fn fail(&self, problem: impl Into<String>) {
        self.participant
            .fail(Error::replica(self.participant.rank, problem));
    }

    /// The group's mean and variance, or `None` if the step has failed.
    pub fn moments<const D: usize>(
        &mut self,
        input: Tensor<D>,
        values: usize,
    ) -> Option<[Tensor<1>; 2]> {
        let (channels, device) = (input.dims()[1], input.device().without_autodiff());
        let own = match values {
            0 => vec![0.0; 3 * channels],
            _ => self.read(ops::moments(input.without_autodiff()).into())?,
        };
        let mut messages = self.all_gather(self.tag, None, values, own)?;
        self.leads = messages.keys().next() == Some(&self.participant.rank);
        messages.retain(|_, message| message.values > 0);
        self.ranks = messages.keys().copied().collect();
        self.values = messages.values().map(|message| message.values).sum();

        let merge = |channel: usize| {
            let parts = messages.values().map(
                |Message {
                     values, vectors, ..
                 }| {
                    let [rough, missed, variance] =
                        [0, 1, 2].map(|at| f64::from(vectors[at * channels + channel]));
                    (
                        *values as f64 / self.values as f64,
                        rough + missed,
                        variance,
                    )
                },
            );
            let mean: f64 = parts.clone().map(|(share, own, _)| share * own).sum();
            let spread = parts.map(|(share, own, within)| share * (within + (own - mean).powi(2)));
            (mean as f32, spread.sum::<f64>() as f32)
        };
        let (means, variances) = (0..channels).map(merge).unzip();
        Some([means, variances].map(|values| upload(values, &device)))
    }

    /// The group's sums for the backward pass, and its number of values. NaN if the step has failed.
    pub fn total(&self, sums: [Tensor<1>; 2]) -> ([Tensor<1>; 2], f32) {
        let ([channels], device) = (sums[0].dims(), sums[0].device());
        let tag = Tag {
            backward: true,
            ..self.tag
        };
        let own = self.read(sums.into());
        let messages = own.and_then(|own| self.all_gather(tag, Some(&self.ranks), 0, own));
        let sum = |at: usize| match &messages {
            Some(messages) => messages
                .values()
                .map(|it| f64::from(it.vectors[at]))
                .sum::<f64>() as f32,
            None => f32::NAN,
        };
        let totals = [0, channels].map(|start| (start..start + channels).map(sum).collect());
        (
            totals.map(|values| upload(values, &device)),
            self.values as f32,
        )
    }

    fn all_gather(
        &self,
        tag: Tag,
        ranks: Option<&[usize]>,
        values: usize,
        vectors: Vec<f32>,
    ) -> Option<Messages> {
        let (len, weights) = (vectors.len(), self.weights);
        let messages = self.participant.all_gather(
            tag,
            ranks,
            Message {
                values,
                weights,
                vectors,
            },
        )?;
        for (rank, message) in messages
            .iter()
            .filter(|(rank, _)| **rank != self.participant.rank)
        {
            let problem = if message.vectors.len() != len {
                "has another number of channels in a layer"
            } else if message.weights == weights {
                // They would share Burn's graph, and with it the lock that a backward pass holds.
                "is a clone of another, so their backward passes would block each other. Use `fork`"
            } else {
                continue;
            };
            self.participant.fail(Error::replica(*rank, problem));
            return None;
        }
        Some(messages)
    }

    fn read(&self, vectors: Vec<Tensor<1>>) -> Option<Vec<f32>> {
        let values = Tensor::cat(vectors, 0).try_into_vec_as();
        let lost = |error| self.fail(format!("cannot read from its device: {error}"));
        values.map_err(lost).ok()
    }
}

fn upload(values: Vec<f32>, device: &Device) -> Tensor<1> {
    let shape = [values.len()];
    Tensor::from_data(TensorData::new(values, shape), (device, DType::F32))
}
