//! Reads the strides of the operands, and chooses how to walk them.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_amp_core::extension::launch::{blank, is_aligned, is_software};
use burn_cubecl::kernel::{into_contiguous, untile};
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::share::{Share, Work};
use super::walk::{ExtentsLaunch, Form, StridesLaunch};

/// The longest run whose positions may become columns.
const SHORT_RUN: usize = 255;

const SAMPLE: usize = 0;
const ROW: usize = 1;
const COLUMN: usize = 2;
const RUN: usize = 3;

/// The walk over `N` operands of one shape and type, and over an output like them.
pub struct Layout<const N: usize> {
    pub operands: [CubeTensor; N],
    pub form: Form,
    /// Elements per access.
    pub width: usize,
    /// Per axis, in elements.
    sizes: [usize; 4],
    strides: [[usize; 4]; N],
    pub columns_per_channel: usize,
}

impl<const N: usize> Layout<N> {
    /// The first operand chooses the packed axis. Nothing is copied unless the spatial axes take
    /// more than two strides to describe, as after some permutations and slices of a volume.
    pub fn of(operands: [CubeTensor; N]) -> Self {
        let mut operands = operands.map(untile);
        let (mut sizes, mut strides) = loop {
            match axes(&operands) {
                Some(axes) => break axes,
                None => operands = operands.map(into_contiguous),
            }
        };
        let first = &operands[0];
        let alike =
            |it: &CubeTensor| it.dtype == first.dtype && it.meta.shape() == first.meta.shape();
        let is_uniform = operands.iter().all(alike);
        assert!(is_uniform, "a gradient is unlike its tensor: {operands:?}");
        let hardware = &first.client.properties().hardware;
        let wide = (16 / first.dtype.size()).min(hardware.max_vector_size);

        let along_channels = sizes[COLUMN] > 1 && strides[0][COLUMN] < strides[0][RUN];
        let mut interleaved = along_channels || sizes[RUN] == 1;
        // A run such as 7×7 is no whole number of vectors, but all channels together may be.
        let mut columns_per_channel = 1;
        let dense = |it: &[usize; 4]| it[RUN] == 1 && it[COLUMN] == sizes[RUN];
        let ragged = sizes[RUN] <= SHORT_RUN && !sizes[RUN].is_multiple_of(wide);
        if ragged && sizes[ROW] == 1 && strides.iter().all(dense) {
            (interleaved, columns_per_channel) = (true, sizes[RUN]);
            (sizes[COLUMN], sizes[RUN]) = (sizes[COLUMN] * sizes[RUN], 1);
            strides.iter_mut().for_each(|it| it[COLUMN] = 1);
        }

        let packed = if interleaved { COLUMN } else { RUN };
        let fits = |width: &usize| {
            let whole = |it: &[usize; 4]| {
                let mut others = (0..4).filter(|axis| *axis != packed && sizes[*axis] > 1);
                it[packed] == 1 && others.all(|axis| it[axis].is_multiple_of(*width))
            };
            *width <= wide && sizes[packed].is_multiple_of(*width) && strides.iter().all(whole)
        };
        let width = [8, 4, 2].into_iter().find(fits);
        Self {
            form: Form {
                interleaved,
                split: sizes[ROW] > 1,
                by_position: columns_per_channel > 1,
            },
            width: width
                .filter(|_| operands.iter().all(is_aligned))
                .unwrap_or(1),
            operands,
            sizes,
            strides,
            columns_per_channel,
        }
    }

    pub fn work(&self) -> Work {
        let extent = |axis| match axis == self.packed_axis() {
            true => self.sizes[axis] / self.width,
            false => self.sizes[axis],
        };
        Work {
            rows: self.sizes[SAMPLE] * self.sizes[ROW],
            columns: extent(COLUMN),
            run: extent(RUN),
            vector_bytes: self.width * self.operands[0].dtype.size(),
            interleaved: self.form.interleaved,
            software: is_software(&self.client().properties().hardware),
        }
    }

    fn packed_axis(&self) -> usize {
        if self.form.interleaved { COLUMN } else { RUN }
    }

    pub fn client(&self) -> &Client {
        &self.operands[0].client
    }

    pub fn elem(&self) -> ElemType {
        dtype_to_storage_type(self.operands[0].dtype)
    }

    pub fn channels(&self) -> usize {
        self.sizes[COLUMN] / self.columns_per_channel
    }

    pub fn values_per_channel(&self) -> usize {
        self.sizes.iter().product::<usize>() / self.channels()
    }

    pub fn extents(&self, share: &Share) -> ExtentsLaunch {
        ExtentsLaunch::new(
            share.work.rows as u32,
            self.sizes[ROW] as u32,
            share.work.columns as u32,
            share.work.run as u32,
            share.slices as u32,
            share.starts as u32,
            self.columns_per_channel as u32,
            share.tile() as u32,
            share.depth() as u32,
            share.partials_per_column() as u32,
        )
    }

    pub fn strides(&self, operand: usize) -> StridesLaunch {
        self.in_vectors(self.strides[operand])
    }

    fn in_vectors(&self, strides: [usize; 4]) -> StridesLaunch {
        let of = |axis| match axis == self.packed_axis() {
            true => strides[axis],
            false => strides[axis] / self.width,
        };
        let [sample, row, column, run] = [SAMPLE, ROW, COLUMN, RUN].map(|axis| of(axis) as u32);
        StridesLaunch::new(sample, row, column, run)
    }

    /// A dense tensor, which is channels-last if the first operand is.
    pub fn output(&self) -> (CubeTensor, StridesLaunch) {
        let like = &self.operands[0];
        let mut order: Vec<_> = (0..like.meta.shape().len()).collect();
        let [_, rows, columns, run] = self.sizes;
        let mut strides = [rows * columns * run, run, rows * run, 1];
        if self.form.interleaved && self.columns_per_channel == 1 {
            order[1..].rotate_left(1);
            strides[ROW..].copy_from_slice(&[run * columns, 1, columns]);
        }

        let shape = like.meta.shape();
        let mut output = blank(like, shape.clone(), like.dtype);
        let mut stride = 1;
        for axis in order.into_iter().rev() {
            output.meta.strides[axis] = stride;
            stride *= shape[axis];
        }
        (output, self.in_vectors(strides))
    }
}

/// The size of each of the four axes, and each operand's strides. `None` if they do not fit that form.
fn axes<const N: usize>(operands: &[CubeTensor; N]) -> Option<([usize; 4], [[usize; 4]; N])> {
    let shape = operands[0].meta.shape();
    let strides_of = |axis: usize| operands.each_ref().map(|it| it.meta.strides()[axis]);
    let reach = |it: &CubeTensor| -> usize {
        let axes = shape.iter().zip(it.meta.strides().iter());
        axes.map(|(size, stride)| (size - 1) * stride).sum()
    };
    if operands.iter().any(|it| u32::try_from(reach(it)).is_err()) {
        return None;
    }

    // The spatial axes, innermost first, with neighbours merged where every operand allows.
    let spatial = (2..shape.len()).rev().filter(|axis| shape[*axis] > 1);
    let spatial = spatial.map(|axis| (shape[axis], strides_of(axis)));
    let mut spatial: Vec<_> = spatial.collect();
    spatial.dedup_by(|outer, inner| {
        let continues = outer.1 == inner.1.map(|stride| stride * inner.0);
        if continues {
            inner.0 *= outer.0;
        }
        continues
    });
    if spatial.len() > 2 {
        return None;
    }
    spatial.resize(2, (1, [0; N]));
    let [sample, column] = [0, 1].map(|axis| (shape[axis], strides_of(axis)));
    let axes = [sample, spatial[1], column, spatial[0]];
    let strides = std::array::from_fn(|operand| axes.map(|(_, strides)| strides[operand]));
    Some((axes.map(|(size, _)| size), strides))
}
