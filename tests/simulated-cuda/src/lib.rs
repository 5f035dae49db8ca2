//! A simulated NVIDIA driver, for tests. One library is installed as both `libcuda` and `libnccl`.
//!
//! [`ptx`] reads a module, [`isa`] gives each instruction its meaning, [`machine`] runs a launch, and
//! [`driver`] is the C interface with its streams. `docs/cuda.md` says what it checks.

mod driver;
mod isa;
mod machine;
mod memory;
mod ptx;
mod settings;
#[cfg(test)]
mod tests;

/// What a program did wrong. The driver prints it and aborts.
type Fault = String;
type Result<T, E = Fault> = std::result::Result<T, E>;
