//! What burn-amp and burn-safe-norm share. Depend on one of those: any release may change all of this crate.

#![cfg_attr(
    not(all(feature = "flex", feature = "kernels", feature = "serve")),
    allow(unused, irrefutable_let_patterns, clippy::match_single_binding)
)]
#![allow(unreachable_patterns, reason = "the build may lack backends")]

pub mod config;
pub mod extension;
mod keep_f32;
mod library;
pub mod norms;
#[cfg(feature = "serve")]
pub mod served;
mod stopwatch;
pub mod tape;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use keep_f32::KeepF32;
pub use library::Library;
pub use stopwatch::Stopwatch;

/// Implements `Debug` as the bare name, for a type whose fields have none or would fill pages.
#[macro_export]
macro_rules! debug_as_name {
    ($($name:ident),+) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}

/// For a method that fails as Burn's own do. The panic names the user's line.
#[track_caller]
pub fn or_panic<T>(result: Result<T, impl std::fmt::Display>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}

/// Locks `mutex`, also after a panic. Burn reports some failures by panicking, and a run may go on after those.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
