//! The exchange among threads, which goes through the host. If the layer is shared across processes too, one thread takes
//! the totals of all there.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn::module::ParamId;
use burn::tensor::{Device, Tensor};

use super::barrier::{Barrier, Fault, Gathered, Message, Participant, Tag};
use super::exchange::{CHOSEN, Exchange, Layer, Shared, Size, of_processes};
use super::team::out_of_turn;
use super::weightless::take_shared_values;
use crate::extension::from_floats;
use crate::lock;

/// One replica's step, on this thread. Dropping it releases the others.
#[derive(Debug)]
pub struct Membership {
    pub participant: Participant,
    on_this_thread: PhantomData<*const ()>,
}

impl Membership {
    pub fn enter(barrier: &Arc<Barrier>, rank: usize, limit: Duration) -> Result<Self, Fault> {
        if CHOSEN.with_borrow(Option::is_some) {
            let problem = "entered on a thread that is in a step already";
            return Err(Fault::new(rank, problem));
        }
        let participant = Participant::enter(barrier, rank, limit)?;
        let replica = Replica {
            participant: participant.clone(),
            turns: Mutex::default(),
        };
        CHOSEN.set(Some(Some(Arc::new(replica))));
        Ok(Self {
            participant,
            on_this_thread: PhantomData,
        })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        CHOSEN.take();
        take_shared_values();
        if std::thread::panicking() {
            self.participant.fail(self.participant.rank, "panicked");
        }
        self.participant.exit();
    }
}

struct Replica {
    participant: Participant,
    /// How often each layer has run in this step.
    turns: Mutex<HashMap<ParamId, u32>>,
}

impl Exchange for Replica {
    fn forward(self: Arc<Self>, layer: Layer, size: Size, totals: Tensor<1>) -> Option<Shared> {
        // The read has left nothing in Burn's queues.
        let (device, totals) = (totals.device(), self.read(totals)?);
        out_of_turn(|| (), || self.share(layer, size, totals, device))
    }

    fn fail(&self, problem: &str) {
        self.participant.fail(self.participant.rank, problem);
    }
}

impl Replica {
    fn share(
        self: Arc<Self>,
        layer: Layer,
        size: Size,
        totals: Vec<f32>,
        device: Device,
    ) -> Option<Shared> {
        let mut turns = lock(&self.turns);
        let turn = *turns.entry(layer.id).and_modify(|it| *it += 1).or_default();
        drop(turns);
        let tag = move |backward| Tag {
            layer: layer.id,
            turn,
            backward,
        };
        let message = move |totals| Message {
            size,
            address: layer.address,
            totals,
        };
        let gathered = self.gather(tag(false), None, message(totals))?;
        let with_values = gathered
            .messages
            .iter()
            .filter(|(_, it)| it.size.values > 0);
        let ranks: Vec<_> = with_values.map(|(rank, _)| *rank).collect();
        let size = gathered.messages.values().map(|it| it.size).sum();

        let outer = of_processes(layer.id).map(|processes| {
            let exchange = || processes.forward(layer, size, gathered.padded(&device));
            gathered.across.get_or_init(exchange).clone()
        });
        let outer = outer.map_or(Some(None), |shared| shared.map(Some))?;
        Some(Shared {
            totals: match &outer {
                Some(outer) => from_floats(self.read(outer.totals.clone())?, &device),
                None => gathered.joined(&device),
            },
            size: outer.as_ref().map_or(size, |outer| outer.size),
            leads: ranks.first() == Some(&self.participant.rank)
                && outer.as_ref().is_none_or(|outer| outer.leads),
            backward: Arc::new(move |totals| {
                let device = totals.device();
                let own = message(self.read(totals)?);
                let gathered = out_of_turn(|| (), || self.gather(tag(true), Some(&ranks), own))?;
                let Some(outer) = &outer else {
                    return Some(gathered.joined(&device));
                };
                let exchange = || {
                    let mut all = outer.clone();
                    all.totals = (outer.backward)(gathered.padded(&device))?;
                    Some(all)
                };
                let all = gathered.across.get_or_init(exchange).clone()?;
                Some(from_floats(self.read(all.totals)?, &device))
            }),
        })
    }

    fn read(&self, totals: Tensor<1>) -> Option<Vec<f32>> {
        let lost = |error| self.fail(&format!("cannot read from its device: {error}"));
        totals.try_into_vec_as().map_err(lost).ok()
    }

    /// The messages of the `expected` replicas, or of all.
    fn gather(&self, tag: Tag, expected: Option<&[usize]>, own: Message) -> Option<Gathered> {
        let (len, address) = (own.totals.len(), own.address);
        let gathered = self.participant.all_gather(tag, expected, own)?;
        for (rank, message) in &gathered.messages {
            let problem = if message.totals.len() != len {
                "has another number of channels in a layer"
            } else if message.address == address && *rank != self.participant.rank {
                // They would share Burn's graph, and with it the lock that a backward pass holds.
                "is a clone of another, so their backward passes would block each other. Use `fork`"
            } else {
                continue;
            };
            self.participant.fail(*rank, problem);
            return None;
        }
        Some(gathered)
    }
}

impl Gathered {
    fn totals(&self) -> Vec<f32> {
        let messages = self.messages.values();
        messages.flat_map(|it| it.totals.iter().copied()).collect()
    }

    fn joined(&self, device: &Device) -> Tensor<1> {
        from_floats(self.totals(), device)
    }

    /// With zeros for the replicas that are absent, since every process must send as much as the others.
    fn padded(&self, device: &Device) -> Tensor<1> {
        let mut totals = self.totals();
        totals.resize(totals.len() / self.messages.len() * self.replicas, 0.0);
        from_floats(totals, device)
    }
}
