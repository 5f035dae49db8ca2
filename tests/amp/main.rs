//! Everything but the parity vectors, in one binary, since each binary takes long to link.

mod autocast;
mod checkpoints;
mod classify;
mod counts;
mod decorator;
mod devices;
mod formats;
mod gradients;
mod harness;
mod kernels;
mod language;
mod layers;
mod learner;
mod limits;
mod norm;
mod norm_drop_in;
mod norm_group;
mod norm_kernels;
mod optimizers;
mod parallel;
mod precision;
mod programs;
mod resuming;
mod scaling;
mod serving;
#[cfg(feature = "simulated")]
mod simulated;
#[path = "../support/mod.rs"]
mod support;
