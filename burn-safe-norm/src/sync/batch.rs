//! The replicas' exchange in one layer. All get the same totals in the order of the ranks, and so the same statistics.

use burn::module::Param;
use burn::tensor::{DType, Device, Tensor, TensorData};

use super::barrier::{Message, Messages, Participant, Tag};
use super::{CURRENT, Exchange};
use crate::Error;

/// The batch of the whole group in one layer.
pub struct Batch {
    participant: Participant,
    /// Without one, the replicas are threads.
    exchange: Option<Exchange>,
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
            let ((participant, exchange, turns), layer) = (current.as_mut()?, gamma.id);
            let turn = *turns.entry(layer).and_modify(|it| *it += 1).or_default();
            Some(Self {
                participant: participant.clone(),
                exchange: exchange.clone(),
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

    /// Every replica's totals of the forward pass, or `None` if the step has failed.
    pub fn forward(&mut self, own: Tensor<1>, values: usize) -> Option<Tensor<1>> {
        let (all, counts) = self.swap(self.tag, None, values, own)?;
        self.ranks = counts
            .iter()
            .filter(|(_, count)| *count > 0)
            .map(|(rank, _)| *rank)
            .collect();
        self.leads = self.ranks.first() == Some(&self.participant.rank);
        self.values = counts.iter().map(|(_, count)| count).sum();
        Some(all)
    }

    /// The same for the backward pass. NaN if the step has failed.
    pub fn backward(&self, own: Tensor<1>) -> Tensor<1> {
        let tag = Tag {
            backward: true,
            ..self.tag
        };
        let all = self.swap(tag, Some(&self.ranks), self.ranks.len(), own.clone());
        all.map_or_else(|| own.full_like(f32::NAN), |(all, _)| all)
    }

    /// The totals of the `expected` replicas or of all, with their ranks and counts.
    fn swap(
        &self,
        tag: Tag,
        expected: Option<&[usize]>,
        count: usize,
        own: Tensor<1>,
    ) -> Option<(Tensor<1>, Vec<(usize, usize)>)> {
        if let Some(Exchange(exchange)) = &self.exchange {
            self.participant.failure().is_none().then_some(())?;
            let swapped = exchange((tag.layer, tag.turn, tag.backward), count, own);
            let (all, counts) = swapped
                .map_err(|problem| self.fail(format!("cannot share its statistics: {problem}")))
                .ok()?;
            return Some((all, counts.into_iter().enumerate().collect()));
        }
        let (device, lost) = (own.device(), |error| {
            self.fail(format!("cannot read from its device: {error}"))
        });
        let messages = self.all_gather(
            tag,
            expected,
            count,
            own.try_into_vec_as().map_err(lost).ok()?,
        )?;
        let counts = messages
            .iter()
            .map(|(rank, it)| (*rank, it.values))
            .collect();
        Some((
            upload(
                messages.into_values().flat_map(|it| it.vectors).collect(),
                &device,
            ),
            counts,
        ))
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
}

fn upload(values: Vec<f32>, device: &Device) -> Tensor<1> {
    let shape = [values.len()];
    Tensor::from_data(TensorData::new(values, shape), (device, DType::F32))
}
