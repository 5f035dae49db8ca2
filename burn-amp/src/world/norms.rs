//! The exchange through which burn-safe-norm's layers share their statistics across processes.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use burn::module::ParamId;
use burn::tensor::Tensor;
use burn_amp_core::lock;
use burn_amp_core::norms::{self, Exchange, Layer, Shared, Size};

use super::ranks::Ranks;
use super::rendezvous::{Call, Pass};
use crate::device::computes_on;
use crate::device::transfer::transfer;
use crate::error::{Error, Result};
use crate::params::Table;

impl Ranks {
    pub(super) fn share_norms(self: &Arc<Self>) {
        norms::across_processes(Arc::<Self>::downgrade(self));
    }

    /// Makes the layers of `table` known to the exchange.
    pub fn learn_paths(&self, table: &Table) {
        for param in &table.params {
            let checksum = crc32fast::hash(param.path().as_bytes());
            lock(&self.paths).insert(param.id, checksum);
        }
    }

    /// The totals of all ranks, and each one's size in `pass`. After a failure there are no more exchanges until the step.
    fn gather_totals(&self, pass: Pass, own: Tensor<1>) -> Option<(Tensor<1>, Vec<Size>)> {
        let gather = || -> Result<_> {
            let arrivals = self.meet(Call::Norm(pass), &())?;
            if arrivals.calls.contains(&Call::Leave) {
                arrivals.expect_one_call()?;
            }
            let size = |call: &Call| match call {
                Call::Norm(theirs) if call.joins(Call::Norm(pass)) => theirs.size,
                _ => Size::default(),
            };
            let own = match computes_on(&own.device(), &self.device) {
                true => Ok(own),
                false => transfer(own, &self.device).map_err(Error::from),
            };
            let sizes = arrivals.calls.iter().map(size).collect();
            Ok((self.exchange_totals(pass, own)?, sizes))
        };
        lock(&self.norm_failure).is_none().then_some(())?;
        let keep = |error| *lock(&self.norm_failure) = Some(error);
        gather().map_err(keep).ok()
    }
}

impl Exchange for Ranks {
    fn forward(self: Arc<Self>, layer: Layer, size: Size, totals: Tensor<1>) -> Option<Shared> {
        let (layer, [len]) = (lock(&self.paths)[&layer.id].into(), totals.dims());
        let forward = Pass {
            layer,
            is_backward: false,
            len,
            ranks: 0,
            size,
        };
        let (totals, sizes) = self.gather_totals(forward, totals)?;
        let backward = Pass {
            layer: self.exchanges.load(Ordering::Relaxed),
            is_backward: true,
            ranks: sizes.iter().filter(|size| size.values > 0).count(),
            size: Size::default(),
            len,
        };
        // Burn may keep a graph, and this with it, until the process ends.
        let ranks = Arc::downgrade(&self);
        Some(Shared {
            totals,
            size: sizes.iter().copied().sum(),
            leads: sizes.iter().position(|size| size.values > 0) == Some(self.rank),
            backward: Arc::new(move |own| Some(ranks.upgrade()?.gather_totals(backward, own)?.0)),
        })
    }

    fn fail(&self, problem: &str) {
        let error = Error::job(format!("a shared norm {problem}"));
        lock(&self.norm_failure).get_or_insert(error);
    }

    fn covers(&self, layer: ParamId) -> bool {
        lock(&self.paths).contains_key(&layer)
    }
}
