//! A step's record, followed by a row of numbers for each parameter.
//!
//! The update reads the rows and writes to the record. WebGPU's default limit leaves it one binding
//! for both.

use burn::tensor::DType;
use burn_amp_core::extension::launch::{bind_handle, wrap};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::optim::average::blend::Shares;
use crate::optim::formula::Rates;

const ROW_WORDS: usize = 11;
const WORD: usize = size_of::<u32>();

/// One parameter's numbers for one step.
#[derive(CubeType)]
pub struct Row {
    pub apply: bool,
    /// The number of this update, from 1.
    pub step: u32,
    /// The gradient is multiplied by these two in turn.
    pub unscale: f32,
    pub clip: f32,
    pub rates: Rates,
}

#[cube]
pub fn read_row(table: &[u32], first_row: u32, index: u32) -> Row {
    let at = first_row as usize + index as usize * ROW_WORDS;
    Row {
        apply: table[at] != 0,
        step: table[at + 7],
        unscale: f32::from_bits(table[at + 1]),
        clip: f32::from_bits(table[at + 2]),
        rates: Rates {
            lr: f32::from_bits(table[at + 3]),
            weight_decay: f32::from_bits(table[at + 4]),
            step_size: f32::from_bits(table[at + 5]),
            correction: f32::from_bits(table[at + 6]),
        },
    }
}

#[cube]
pub fn write_row(table: &mut [u32], first_row: u32, index: u32, row: &Row) {
    let at = first_row as usize + index as usize * ROW_WORDS;
    table[at] = u32::cast_from(row.apply);
    table[at + 1] = row.unscale.to_bits();
    table[at + 2] = row.clip.to_bits();
    table[at + 3] = row.rates.lr.to_bits();
    table[at + 4] = row.rates.weight_decay.to_bits();
    table[at + 5] = row.rates.step_size.to_bits();
    table[at + 6] = row.rates.correction.to_bits();
    table[at + 7] = row.step;
}

/// The end of a row, which is written only if averages are kept.
#[cube]
pub fn read_shares(table: &[u32], first_row: u32, index: u32) -> Shares {
    let at = first_row as usize + index as usize * ROW_WORDS;
    Shares {
        idle: f32::from_bits(table[at + 8]),
        latest: f32::from_bits(table[at + 9]),
        dither: f32::from_bits(table[at + 10]),
    }
}

#[cube]
pub fn write_shares(table: &mut [u32], first_row: u32, index: u32, shares: &Shares) {
    let at = first_row as usize + index as usize * ROW_WORDS;
    table[at + 8] = shares.idle.to_bits();
    table[at + 9] = shares.latest.to_bits();
    table[at + 10] = shares.dither.to_bits();
}

pub struct Table {
    pub buffer: Handle,
    /// Also the length of the record.
    pub first_row: u32,
}

impl Table {
    pub fn empty(client: &Client, record_words: usize, rows: usize) -> Self {
        let buffer = client.empty((record_words + rows * ROW_WORDS) * WORD);
        Self::over(buffer, record_words)
    }

    /// The words of a table whose rows say only that each update is to be applied.
    pub fn applying(record: &[u32], rows: usize) -> Vec<u32> {
        [record, &vec![1; rows * ROW_WORDS]].concat()
    }

    pub fn over(buffer: Handle, record_words: usize) -> Self {
        let first_row = record_words as u32;
        Self { buffer, first_row }
    }

    /// The record alone, on the device of `like`.
    pub fn record(&self, like: &CubeTensor) -> CubeTensor {
        let words = self.first_row as usize;
        let rows = self.buffer.size_in_used() - (words * WORD) as u64;
        let record = self.buffer.clone().offset_end(rows);
        wrap(like, record, [words], DType::I32)
    }

    pub fn bind(&self) -> BufferArg {
        bind_handle(&self.buffer, DType::U32)
    }
}
