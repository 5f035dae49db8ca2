//! Turns the text of a PTX module into kernels that can run.

mod flow;
mod parse;
mod tokens;

use std::collections::HashMap;

pub use parse::load;

use crate::isa::Action;

/// An index into a warp's registers. Constants and special registers have one too.
pub type Register = usize;

/// The registers that need no declaration, in the order of their indices.
pub const SPECIAL: [&str; 14] = [
    "%tid.x",
    "%tid.y",
    "%tid.z",
    "%ntid.x",
    "%ntid.y",
    "%ntid.z",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
    "%laneid",
    "the carry flag",
];
pub const CARRY: Register = 13;

#[derive(Clone, Debug)]
pub enum Operand {
    Register(Register),
    /// `{a, b}`, or `a|b`.
    List(Vec<Register>),
    /// `[base+offset]`.
    Address(Register, u64),
}

pub enum Effect {
    Compute(Action),
    /// To the only target, or to the one that the register picks.
    Jump(Option<Register>, Vec<usize>),
    Barrier,
    /// A test that code repeats until it sets this predicate. Other warps run meanwhile.
    Wait(Action, Register),
    Exit,
}

pub struct Instruction {
    /// The predicate, and the value for which the instruction runs.
    pub guard: Option<(Register, bool)>,
    pub effect: Effect,
    /// In the module's text, from 1.
    pub line: usize,
}

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub code: Vec<Instruction>,
    pub registers: usize,
    /// The register that holds each constant.
    pub constants: HashMap<u64, Register>,
    /// The offset and the size of each parameter.
    pub params: Vec<(usize, usize)>,
    /// Bytes per block that the code declares. Those of the launch follow them.
    pub shared: usize,
    /// Bytes per thread.
    pub local: usize,
    /// The module's initialized variables.
    pub tables: Vec<u8>,
    pub required_block: Option<[u32; 3]>,
    pub most_threads: Option<u32>,
    pub text: std::sync::Arc<str>,
}
