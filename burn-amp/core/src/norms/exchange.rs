//! How a layer reaches the other replicas. They exchange *totals*: a few numbers for each channel, which are zeros for a
//! replica without values. All get the same totals in the same order, and so the same statistics.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, Weak};

use burn::module::ParamId;
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use crate::lock;

#[derive(Clone, Copy)]
pub struct Layer {
    /// The id of its γ.
    pub id: ParamId,
    /// The address of its γ, which clones share and forks do not.
    pub address: usize,
}

/// How much of a batch a layer has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    /// Per channel.
    pub values: usize,
    pub samples: usize,
}

impl std::iter::Sum for Size {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), |sum, size| Self {
            values: sum.values + size.values,
            samples: sum.samples + size.samples,
        })
    }
}

/// The batch of all replicas in one layer.
#[derive(Clone)]
pub struct Shared {
    /// The replicas' totals, one after another.
    pub totals: Tensor<1>,
    pub size: Size,
    /// This is the first replica that has values, which counts the batch for all.
    pub leads: bool,
    /// From this replica's totals of the backward pass to those of all. `None` if the step has failed.
    pub backward: Arc<dyn Fn(Tensor<1>) -> Option<Tensor<1>> + Send + Sync>,
}

pub trait Exchange: Send + Sync {
    /// Waits for the other replicas. `None` if the step has failed, which is reported at its end.
    fn forward(self: Arc<Self>, layer: Layer, size: Size, totals: Tensor<1>) -> Option<Shared>;

    /// Fails the step for a `problem` of this replica's.
    fn fail(&self, problem: &str);

    fn covers(&self, _layer: ParamId) -> bool {
        true
    }
}

thread_local! {
    /// This thread's choice, if it has made one: a group of threads, or none at all.
    pub(super) static CHOSEN: RefCell<Option<Option<Arc<dyn Exchange>>>> = const { RefCell::new(None) };
}

static PROCESSES: Mutex<Option<Weak<dyn Exchange>>> = Mutex::new(None);

/// Makes the layers that `exchange` covers share their statistics through it, on any thread that is in no group.
pub fn across_processes(exchange: Weak<dyn Exchange>) {
    *lock(&PROCESSES) = Some(exchange);
}

pub(super) fn of_processes(layer: ParamId) -> Option<Arc<dyn Exchange>> {
    let exchange = lock(&PROCESSES).as_ref()?.upgrade();
    exchange.filter(|exchange| exchange.covers(layer))
}

pub fn exchange_for(layer: ParamId) -> Option<Arc<dyn Exchange>> {
    let chosen = CHOSEN.with_borrow(Clone::clone);
    chosen.unwrap_or_else(|| of_processes(layer))
}

/// Runs `work`, which must not panic, with each layer on its own.
pub fn unshared<T>(work: impl FnOnce() -> T) -> T {
    let before = CHOSEN.replace(Some(None));
    let result = work();
    CHOSEN.set(before);
    result
}
