//! Fetches a tensor of which each rank has a piece. Any rank can do so by itself, since the others stand by.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use burn::tensor::{DType, Shape};
use burn_amp_core::lock;

use super::ranks::Ranks;
use super::rendezvous::{Call, Wanted};
use crate::error::{Error, Result};
use crate::ops::portable::Array;

const OLD_SHARD: &str = "it has not kept its shard from that step. Every rank must ask for the masters of an older copy";

/// Gives this rank's pieces of some state.
pub trait Lender: Send + Sync {
    fn revision(&self) -> u64 {
        0
    }

    fn piece(&self, wanted: Wanted) -> Result<Piece>;
}

#[derive(Default)]
pub struct Piece {
    /// The place of its first value in the whole.
    pub first: usize,
    pub values: Vec<f32>,
}

/// By their numbers.
#[derive(Default)]
pub struct Lenders {
    /// The latest shard of each sharded model. It outlives the model, since another rank may still want its masters.
    pub shards: HashMap<u64, Arc<dyn Lender>>,
    /// Optimizers' states, for as long as this rank is saving them.
    loans: HashMap<u64, Weak<dyn Lender>>,
}

impl Ranks {
    /// Lets the other ranks fetch from `lender` while it lives. All ranks call it, and get the same number.
    pub fn lend(&self, lender: &Arc<dyn Lender>) -> u64 {
        let (number, loans) = (self.next_number(), &mut lock(&self.lenders).loans);
        loans.retain(|_, loan| loan.strong_count() > 0);
        loans.insert(number, Arc::downgrade(lender));
        number
    }

    /// All `len` values. This rank's piece comes from its `own` lender.
    pub fn fetch(&self, wanted: Wanted, own: &dyn Lender, len: usize) -> Result<Vec<f32>> {
        self.meet(Call::Fetch(wanted), &())?;
        let mut whole = vec![0.0; len];
        self.pass_around(own.piece(wanted), |first, values| {
            whole[first..][..values.len()].copy_from_slice(values);
        })?;
        Ok(whole)
    }

    /// Takes part in another rank's [`fetch`](Self::fetch).
    pub(super) fn serve(&self, wanted: Wanted) -> Result<()> {
        let lenders = lock(&self.lenders);
        let loan = || lenders.loans.get(&wanted.lender)?.upgrade();
        let lender = lenders.shards.get(&wanted.lender).cloned().or_else(loan);
        drop(lenders);
        let lender = lender.filter(|it| it.revision() == wanted.revision);
        let own = lender.map_or_else(|| Err(Error::job(OLD_SHARD)), |it| it.piece(wanted));
        self.pass_around(own, |_, _| ())
    }

    fn pass_around(&self, own: Result<Piece>, mut take: impl FnMut(usize, &[f32])) -> Result<()> {
        let span = own.as_ref().map(|it| (it.first, it.values.len()));
        let spans = self
            .rendezvous
            .agree(Call::Transfer, span.map_err(Error::clone))?;
        let mut own = own?.values;
        for (rank, (first, len)) in spans.into_iter().enumerate().filter(|(_, span)| span.1 > 0) {
            let mut piece = Array::zeros(Shape::new([len]), DType::F32);
            if rank == self.rank {
                piece
                    .floats_mut()
                    .copy_from_slice(&std::mem::take(&mut own));
            }
            let mut piece = self
                .rendezvous
                .link
                .broadcast(piece, rank)
                .map_err(Error::job)?;
            take(first, piece.floats_mut());
        }
        Ok(())
    }
}
