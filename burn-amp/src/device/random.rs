//! The random numbers of a job's processes. They are alike while the models are built, and apart while those train.

use std::sync::atomic::{AtomicI32, Ordering};

use burn::tensor::{DType, Device, Distribution, Int, Tensor};

use super::tensor::read_words;
use crate::error::Result;

static RANK: AtomicI32 = AtomicI32::new(0);

/// Up to 2^30. The quarter changes no draw, and tells a backend that this is no draw of the user's.
pub const SEED_WORDS: Distribution = Distribution::Uniform(0.0, 1_073_741_824.25);

/// Two words from the device's generator, which differ between ranks even if those have just been seeded alike.
pub fn seed_words(device: &Device) -> Tensor<1, Int> {
    let words = Tensor::<1, Int>::random([2], SEED_WORDS, (device, DType::I32));
    match RANK.load(Ordering::Relaxed) {
        0 => words,
        rank => words + rank,
    }
}

/// Waits for the device.
pub fn draw_seed(device: &Device) -> Result<u64> {
    let words = read_words(seed_words(device).into_dispatch())?;
    Ok(u64::from(words[0]) << 32 | u64::from(words[1]))
}

/// Gives any rank but the first a stream of its own, which follows from the one that it has.
pub fn set_apart(rank: usize, device: &Device) {
    RANK.store(rank as i32, Ordering::Relaxed);
    // A device that has failed says so again at the next step.
    if rank > 0
        && let Ok(seed) = draw_seed(device)
    {
        device.seed(seed);
    }
}

/// The multipliers of MurmurHash3's finalizer.
pub const FIRST_FACTOR: u32 = 0x85eb_ca6b;
pub const SECOND_FACTOR: u32 = 0xc2b2_ae35;
