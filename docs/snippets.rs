//! Runs the programs in the README and the manual as doctests.

#![cfg(doctest)]

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("autocast.md")]
mod autocast {}

#[doc = include_str!("normalization.md")]
mod normalization {}

#[doc = include_str!("several-devices.md")]
mod several_devices {}

#[doc = include_str!("recipes.md")]
mod recipes {}

#[doc = include_str!("optimizers.md")]
mod optimizers {}

#[doc = include_str!("nan.md")]
mod nan {}

#[doc = include_str!("transformers.md")]
mod transformers {}

#[doc = include_str!("distributed.md")]
mod distributed {}

#[doc = include_str!("learner.md")]
mod learner {}

#[doc = include_str!("capture.md")]
mod capture {}
