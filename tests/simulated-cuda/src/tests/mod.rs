//! Small kernels in PTX, against what NVIDIA's manual says of them.

mod faults;
mod instructions;
mod matrices;
mod threads;

use crate::machine::{Launch, Machine};
use crate::{Result, ptx};

/// A module with a kernel `k`, in which `%out` points to a buffer and `%own` to this thread's 8 bytes
/// of it. The body has registers of 16, 32 and 64 bits and predicates: `%h`, `%r`, `%d` and `%p`.
pub fn module(body: &str) -> String {
    format!(
        ".version 8.7
        .target sm_75
        .address_size 64
        .extern .shared .align 16 .b8 common[];
        .visible .entry k(.param .u64 .ptr .global .align 8 buffer) {{
            .reg .b16 %h<4>; .reg .b32 %r<4>, %id; .reg .b64 %d<4>, %out, %own; .reg .pred %p<4>;
            ld.param.u64 %out, [buffer];
            mov.u32 %id, %tid.x;
            mad.wide.u32 %own, %id, 8, %out;
            {body}
        }}"
    )
}

fn launch(body: &str, threads: u32, buffer: u64) -> Result<Launch> {
    Ok(Launch {
        kernel: &ptx::load(&module(body), 75)?.leak()[0],
        device: 0,
        grid: [1; 3],
        block: [threads, 1, 1],
        shared: 8 * threads as usize,
        params: buffer.to_le_bytes().into(),
    })
}

/// What each thread's 8 bytes hold afterwards.
fn run(body: &str, threads: u32) -> Result<Vec<u64>> {
    let (mut machine, len) = (Machine::default(), 8 * threads as usize);
    let buffer = machine.heap.allocate(0, len);
    launch(body, threads, buffer)?.run(&mut machine)?;
    let words = machine.heap.bytes(0, buffer, len)?.as_chunks().0;
    Ok(words.iter().copied().map(u64::from_le_bytes).collect())
}
