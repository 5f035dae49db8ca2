//! Everything but the parity vectors, in one binary, since each binary takes long to link.

mod applied_steps;
mod audit;
mod autocast;
#[cfg(feature = "autotune")]
mod cache;
mod capture;
mod checkpoint_parts;
mod checkpoints;
mod classify;
mod compact;
mod counts;
mod decorator;
mod defaults;
mod devices;
mod diagnosis;
// The GPU bundle has no launcher.
#[cfg(not(feature = "bundle"))]
mod distributed;
mod drivers;
// Nor has it the examples that stand alone.
#[cfg(not(feature = "bundle"))]
mod examples;
mod failures;
mod formats;
mod frozen;
mod fused;
mod gpt2;
mod gradients;
mod half;
mod harness;
mod hub;
mod in_place;
mod kernels;
mod language;
mod layers;
mod lean;
mod learner;
mod limits;
mod llama;
mod loading;
mod malformed;
mod norm;
mod norm_drop_in;
mod norm_group;
mod norm_kernels;
mod optimizers;
mod ordinary;
mod parallel;
mod policy;
mod precision;
mod programs;
mod resuming;
mod scaling;
mod serving;
mod shaky;
mod shaky_trainers;
mod signals;
mod silence;
#[cfg(feature = "simulated")]
mod simulated;
mod soak;
#[path = "../support/mod.rs"]
mod support;
