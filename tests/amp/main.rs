//! Everything but the parity vectors, in one binary, since each binary takes long to link.

mod classify;
mod counts;
mod devices;
mod formats;
mod gradients;
mod harness;
mod kernels;
mod layers;
mod norm;
mod norm_drop_in;
mod norm_kernels;
mod optimizers;
mod precision;
mod scaling;
#[path = "../support/mod.rs"]
mod support;
