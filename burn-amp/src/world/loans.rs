//! Fetches a tensor of which each rank has a piece. Any rank can do so by itself, since the others stand by.

use std::sync::{Arc, Weak};

use burn::tensor::{DType, Shape};
use burn_amp_core::lock;

use super::lenders::{Lender, Piece};
use super::ranks::Ranks;
use super::rendezvous::{Call, Wanted};
use crate::error::{Error, Result};
use crate::ops::portable::Array;

const OLD_SHARD: &str = "it has not kept its shard from that step. Every rank must keep an older copy while any asks for its masters";

impl Ranks {
    /// Lets the other ranks fetch from `lender` while it lives. All ranks call it, and get the same number.
    pub fn lend(&self, lender: &Arc<dyn Lender>) -> u64 {
        let number = self.next_number();
        self.lend_as(number, lender);
        number
    }

    pub fn lend_as(&self, number: u64, lender: &Arc<dyn Lender>) {
        let loans = &mut lock(&self.lenders).loans;
        loans.retain(|_, loan| loan.strong_count() > 0);
        loans.insert(number, Arc::downgrade(lender));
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
        let lender = lock(&self.lenders)
            .loans
            .get(&wanted.lender)
            .and_then(Weak::upgrade);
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
