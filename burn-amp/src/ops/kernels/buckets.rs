//! Fills buckets, parts them, and sums their slices.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_amp_core::extension::launch::{self, bind, bind_handle, blank, grid, thread_index, units};
use burn_amp_core::extension::{Buffers, Fallible};
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::batch::{self, Slot, Source, Strides, addressable};
use super::slots::{Span, read};
use super::tuning;
use crate::ops::types::{self, Mean, Pack, Unpack};

/// Elements per cube.
const CHUNK: usize = 16384;

/// With `as_words` both sides are plain bits, of which a software adapter moves more at a time.
#[cube(launch_unchecked)]
pub fn fill<G: Numeric, O: Numeric, N: Size, K: Size>(
    tensors: Sequence<Box<[Vector<G, K>]>>,
    bucket: &mut [Vector<O, N>],
    slots: Sequence<Slot>,
    layouts: Sequence<Strides>,
    #[comptime] as_words: bool,
    #[define(G, O)] _types: [ElemType; 2],
) {
    let width = N::value();
    let strided = comptime!(layouts.len() > 0);
    let share = batch::locate(&slots, &layouts, comptime!((CHUNK / width) as u32));
    #[unroll]
    for t in 0..tensors.len() {
        if share.slot == t as u32 {
            for i in range_stepped(share.start, share.end, CUBE_DIM_X) {
                let to = (share.output + i) as usize;
                if comptime!(as_words) {
                    bucket[to] = Vector::cast_from(tensors[t][i as usize]);
                } else {
                    let span = comptime!(Span::new(t, 1));
                    bucket[to] =
                        Vector::cast_from(read::<G, K, N>(&tensors, &share, i, strided, span));
                }
            }
        }
    }
}

pub fn packed(op: &Pack, tensors: Buffers) -> CubeTensor {
    let bucket = blank(&tensors[0], [op.len], op.dtype);
    fill_with(&bucket, &op.offsets, tensors);
    bucket
}

/// Integers must be packed, and of the bucket's type.
pub fn fill_with(bucket: &CubeTensor, offsets: &[usize], tensors: Buffers) {
    let (client, device) = (&bucket.client, bucket.client.properties());
    let (word, _) = tuning::words(device);
    let plainest = |tensor: CubeTensor| {
        let tensor = addressable(tensor);
        let bytes = tensor.meta.num_elements() * tensor.dtype.size();
        let is_packed = tensor.is_contiguous() && launch::is_aligned(&tensor);
        match tensor.dtype == bucket.dtype && is_packed && bytes.is_multiple_of(16) {
            true => launch::wrap(&tensor, tensor.handle.clone(), [bytes / word.size()], word),
            false => tensor,
        }
    };
    let tensors: Buffers = tensors.into_iter().map(plainest).collect();
    let stored = |dtype: DType| if dtype == word { word } else { bucket.dtype };
    let sources = Source::all(&tensors, |at| stored(tensors[at].dtype), false);
    let room = |_: &Source| batch::slot_count(&device.hardware, 1, 1);
    for batch in batch::batches(device, sources, |_| (), room, usize::MAX) {
        let (stored, (read, read_count)) = (stored(batch.first().dtype), batch.storage(device));
        let offset = |at: usize| (Some(offsets[at] * bucket.dtype.size() / stored.size()), 0);
        // SAFETY: a thread stays below its slot's length, which is that of the tensor and of its part of the bucket.
        unsafe {
            fill::launch_unchecked(
                client,
                batch.grid(CHUNK),
                CubeDim::new_1d(tuning::units(&device.hardware)),
                batch.first().width,
                read_count,
                batch.bind(&tensors),
                bind_handle(&bucket.handle, stored),
                batch.slots(CHUNK, offset),
                batch.layouts(),
                !stored.is_float(),
                [read, dtype_to_storage_type(stored)],
            );
        }
    }
}

pub fn pack(op: &Pack, inputs: Buffers) -> Fallible<Buffers> {
    Ok(vec![packed(op, inputs)])
}

pub fn unpack(op: &Unpack, mut inputs: Buffers) -> Fallible<Buffers> {
    let bucket = launch::packed(inputs.remove(0));
    let view = |types::Span { offset, shape }: &_| {
        let (all, dtype) = (&bucket.handle, bucket.dtype);
        launch::view(&bucket, all, *offset, shape.clone(), dtype)
    };
    Ok(op.parts.iter().map(view).collect())
}

/// A slice has `len` vectors.
#[cube(launch_unchecked)]
pub fn weighted_sum<F: Float, N: Size>(
    slices: &[Vector<F, N>],
    weights: &[f32],
    output: &mut [Vector<F, N>],
    len: u32,
    count: u32,
    #[define(F)] _elem: ElemType,
) {
    let at = thread_index();
    if at < len {
        let mut sum = Vector::<f32, N>::new(0.0);
        for slice in 0..count {
            sum += Vector::<f32, N>::cast_from(slices[(slice * len + at) as usize])
                * Vector::new(weights[slice as usize]);
        }
        output[at as usize] = Vector::cast_from(sum);
    }
}

#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "NCCL uses it"))]
pub fn mean(op: &Mean, mut inputs: Buffers) -> Fallible<Buffers> {
    let slices = launch::packed(inputs.remove(0));
    let client = &slices.client;
    let len = slices.meta.num_elements() / op.weights.len();
    let output = blank(&slices, [len], slices.dtype);
    let width = tuning::width(&client.properties().hardware, slices.dtype);
    let weights = client.create_from_slice(f32::as_bytes(&op.weights));
    // SAFETY: there are as many slices as weights, and each is a whole number of vectors.
    unsafe {
        weighted_sum::launch_unchecked(
            client,
            grid(len / width),
            units(),
            width,
            bind(&slices),
            bind_handle(&weights, DType::F32),
            bind(&output),
            (len / width) as u32,
            op.weights.len() as u32,
            dtype_to_storage_type(slices.dtype),
        );
    }
    Ok(vec![output])
}
