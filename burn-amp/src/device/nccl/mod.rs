//! Sums and copies among the CUDA GPUs of this process, through NCCL.

cfg_select! {
    feature = "cuda" => {
        pub use communicator::Communicator;
        #[cfg(feature = "serve")]
        pub use buffer::hosted::{LEND, lend};
    }
    _ => {
        use burn::tensor::{Device, ExecutionError, Tensor};

        /// Without CUDA there is none.
        #[derive(Debug)]
        pub enum Communicator {}

        impl Communicator {
            pub fn of(_: &[Device]) -> Option<Result<Self, String>> {
                None
            }

            pub fn all_reduce(&self, _: &[&[Tensor<1>]]) -> Result<(), ExecutionError> {
                match *self {}
            }

            pub fn broadcast(&self, _: &[&[Tensor<1>]]) -> Result<(), ExecutionError> {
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
