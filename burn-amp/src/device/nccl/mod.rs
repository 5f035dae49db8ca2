//! Sums and copies among CUDA GPUs, through NCCL.

/// The environment variable that turns NCCL off, at 0.
const SWITCH: &str = "BURN_AMP_NCCL";

pub fn is_switched_off() -> bool {
    std::env::var_os(SWITCH).is_some_and(|value| value == "0")
}

pub use route::{Leg, Route, Transfer};

cfg_select! {
    feature = "cuda" => {
        pub use buffer::Lent;
        pub use communicator::Communicator;
        #[cfg(feature = "serve")]
        pub use buffer::hosted::{LEND, lend};
    }
    _ => {
        use burn::tensor::{Device, ExecutionError, Tensor};

        /// Without CUDA there is none.
        #[derive(Debug)]
        pub enum Communicator {}

        pub struct Lent;

        impl Lent {
            pub fn of(_: &Tensor<1>) -> Result<Self, ExecutionError> {
                Err(ExecutionError::with_context(NO_CUDA))
            }
        }

        const NO_CUDA: &str = "CUDA is not in this build";

        impl Communicator {
            pub fn invitation(_: &Device, _: bool) -> Result<Vec<u8>, String> {
                Err(NO_CUDA.to_owned())
            }

            pub fn join(_: &Device, _: &[u8], _: usize, _: usize) -> Result<Self, String> {
                Err(NO_CUDA.to_owned())
            }

            pub fn transfer(&self, _: Transfer, _: &[Lent; 2], _: usize, _: usize) -> Result<(), String> {
                match *self {}
            }

            pub fn of(_: &[Device]) -> Option<Result<Self, String>> {
                None
            }

            pub fn all_reduce(&self, _: &[Tensor<1>]) -> Result<(), ExecutionError> {
                match *self {}
            }

            pub fn broadcast(&self, _: &[Tensor<1>]) -> Result<(), ExecutionError> {
                match *self {}
            }
        }
    }
}

#[cfg(feature = "cuda")]
mod buffer;
#[cfg(feature = "cuda")]
mod communicator;
#[cfg(feature = "cuda")]
mod library;
#[cfg(feature = "cuda")]
mod processes;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod route;
