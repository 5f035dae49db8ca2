//! Finds which of many small tensors have changed, in a few launches.

use burn::tensor::DType;
use burn_amp_core::extension::{Tensors, spec};

use super::layout::Bucket;
use crate::error::Result;
use crate::ops::decision::Summary;

/// For each pair of float tensors, whether any value differs. None is empty. Waits for the device.
pub fn changed(before: &Tensors, now: &Tensors) -> Result<Vec<bool>> {
    let mut differences = vec![None; now.len()];
    for bucket in Bucket::all_for(now.iter().map(|it| Some((spec(it).0, DType::F32))), 1) {
        let pack = |all: &Tensors| {
            let parts = bucket.parts.iter().map(|part| all[part.index].clone());
            bucket.pack(parts.collect(), DType::F32)
        };
        bucket.unpack(pack(now)? - pack(before)?, &mut differences)?;
    }
    let summaries = Summary::of_plain(differences.into_iter().flatten().collect())?;
    Ok(summaries.iter().map(|it| it.peak != 0).collect())
}
