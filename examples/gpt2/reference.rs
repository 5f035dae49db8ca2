//! Compares the loaded network with PyTorch's. `in_pytorch.py` records PyTorch's side.
//!
//! It runs on the CPU, since a GPU's f32 products may be TF32.

use std::collections::HashMap;
use std::fs::File;

use anyhow::{Result, ensure};
use burn::tensor::{Device, Tensor, TensorData};
use sha2::{Digest, Sha256};

use super::common::say;
use super::folder::Folder;

const LENGTH: usize = 16;
/// Logits that are on record for each position.
const KEPT: usize = 16;
const TOLERANCE: f32 = 2e-3;

pub fn check(folder: &Folder) -> Result<()> {
    // By the SHA-256 of the weights' file.
    let mut known: HashMap<String, Vec<f32>> =
        serde_json::from_str(include_str!("reference.json"))?;
    let mut digest = Sha256::new();
    std::io::copy(&mut File::open(folder.weights())?, &mut digest)?;
    let Some(expected) = known.remove(&format!("{:x}", digest.finalize())) else {
        say("PyTorch's logits are not on record for these weights, so they are not compared");
        return Ok(());
    };

    let device = &Device::flex();
    let net = folder.load(device)?;
    let vocabulary = folder.sizes.vocab_size;
    let tokens = (0..LENGTH)
        .map(|at| (at * 7919 % vocabulary) as i32)
        .collect();
    let hidden = net.hidden(Tensor::from_data(
        TensorData::new(tokens, [1, LENGTH]),
        device,
    ));
    let logits = net.logits(hidden.flatten(0, 1)).try_into_vec_as::<f32>()?;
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
