//! Compares the loaded network with PyTorch's. `in_pytorch.py` records PyTorch's side.
//!
//! It runs on the CPU, since a GPU's f32 products may be TF32.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use burn::tensor::{Device, Tensor, TensorData};

use super::common::say;
use super::family::Family;
use super::folder::Folder;

const LENGTH: usize = 16;
/// Logits that are on record for each position.
const KEPT: usize = 16;
const TOLERANCE: f32 = 2e-3;

pub fn check<F: Family>(folder: &Folder<F>) -> Result<()> {
    // By the digest of the weights.
    let mut known: HashMap<String, Vec<f32>> =
        serde_json::from_str(include_str!("reference.json"))?;
    let Some(expected) = known.remove(&folder.weights.digest) else {
        say("PyTorch's logits are not on record for these weights, so they are not compared");
        return Ok(());
    };

    let device = &Device::flex();
    let net = folder.load(LENGTH, device, |_| false)?;
    let vocabulary = folder.family.extent().vocabulary;
    let tokens = (0..LENGTH)
        .map(|at| (at * 7919 % vocabulary) as i32)
        .collect();
    let hidden = F::hidden(
        &net,
        Tensor::from_data(TensorData::new(tokens, [1, LENGTH]), device),
    );
    let logits = F::logits(&net, hidden.flatten(0, 1)).try_into_vec_as::<f32>()?;
    let kept = logits
        .chunks(vocabulary)
        .flat_map(|row| row.iter().step_by(vocabulary / KEPT).take(KEPT));
    let gap = kept
        .zip(expected)
        .map(|(ours, theirs)| (ours - theirs).abs())
        .max_by(f32::total_cmp)
        .unwrap_or(f32::NAN);
    ensure!(
        gap <= TOLERANCE,
        "the logits differ from PyTorch's by {gap:e}. Is config.json the one that came with the weights?"
    );
    say(format_args!(
        "in f32 on the CPU, the logits are within {gap:.1e} of PyTorch's"
    ));
    Ok(())
}
