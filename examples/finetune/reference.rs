//! Compares the loaded network with PyTorch's. `reference.py` records PyTorch's side.
//!
//! It runs on the CPU, since a GPU's f32 products may be TF32.

use std::path::Path;

use anyhow::{Result, ensure};
use burn::tensor::{Device, Tensor, TensorData};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::common::say;
use super::resnet::ResNet;
use super::weights;

const SIDE: usize = 224;
const TOLERANCE: f32 = 1e-3;

#[derive(Deserialize)]
struct Reference {
    /// Of the checkpoint that PyTorch loaded.
    sha256: String,
    logits: Vec<f32>,
}

pub fn check(checkpoint: &Path) -> Result<()> {
    let reference: Reference = serde_json::from_str(include_str!("reference.json"))?;
    if format!("{:x}", Sha256::digest(std::fs::read(checkpoint)?)) != reference.sha256 {
        say("PyTorch's logits are not on record for these weights, so they are not compared");
        return Ok(());
    }

    let device = &Device::flex();
    let net = weights::load(ResNet::new(device), checkpoint)?;
    let pixels = (0..3 * SIDE * SIDE).map(|at| (at * 7 % 251) as f32 / 64.0 - 2.0);
    let image = Tensor::from_data(
        TensorData::new(pixels.collect(), [1, 3, SIDE, SIDE]),
        device,
    );
    let logits = net.forward(image).try_into_vec_as::<f32>()?;
    let gaps = logits
        .iter()
        .zip(reference.logits)
        .map(|(ours, theirs)| (ours - theirs).abs());
    let gap = gaps.max_by(f32::total_cmp).unwrap_or(f32::NAN);
    ensure!(
        gap <= TOLERANCE,
        "the logits differ from PyTorch's by {gap:e}"
    );
    say(format_args!(
        "in f32 on the CPU, the logits are within {gap:.1e} of PyTorch's"
    ));
    Ok(())
}
