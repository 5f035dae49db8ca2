//! Memory that stays where it is, for a graph to read and write. A *shelf* is many tensors in a few buffers, which few launches fill.

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{Bytes, DType};
use burn_amp_core::extension::Buffers;
use burn_amp_core::extension::launch::{self, coincide, share_a_buffer, view, whole};
use burn_cubecl::tensor::CubeTensor;
use cubecl::std::tensor::copy_into;

use super::buckets::fill_with;

/// Every device can bind a tensor that starts at a multiple of this, and the compact update can pad one.
const ALIGN_BYTES: usize = 512;
/// A larger tensor has a buffer of its own.
const BUFFER_BYTES: usize = 64 << 20;

fn bytes(tensor: &CubeTensor) -> usize {
    tensor.meta.num_elements() * tensor.dtype.size()
}

/// Room for tensors of these shapes and types, none of which is empty.
pub fn like(tensors: &[CubeTensor]) -> Buffers {
    let room = |tensor: &CubeTensor| bytes(tensor).next_multiple_of(ALIGN_BYTES);
    let (mut views, mut rest) = (Vec::new(), tensors);
    while let Some(first) = rest.first() {
        let mut starts = vec![0, room(first)];
        for tensor in &rest[1..] {
            match starts[starts.len() - 1] + room(tensor) {
                end if end <= BUFFER_BYTES => starts.push(end),
                _ => break,
            }
        }
        let buffer = first.client.empty(starts.pop().unwrap_or_default());
        let place = |(it, start): (&CubeTensor, &usize)| {
            view(it, &buffer, start / it.dtype.size(), it.shape(), it.dtype)
        };
        views.extend(rest.iter().zip(&starts).map(place));
        rest = &rest[starts.len()..];
    }
    views
}

/// Room for one tensor with its strides, unless those are wasteful. Burn chooses kernels by strides, and so the order of their sums.
pub fn laid_out_like(tensor: &CubeTensor) -> CubeTensor {
    let axes = tensor.meta.shape().iter().zip(tensor.meta.strides().iter());
    let span = axes.map(|(len, stride)| len * stride).max().unwrap_or(1) * tensor.dtype.size();
    if tensor.is_contiguous() || !tensor.is_nonoverlapping() || span > 16 * bytes(tensor) {
        return like(std::slice::from_ref(tensor)).remove(0);
    }
    let handle = tensor.client.empty(span);
    CubeTensor {
        handle,
        ..tensor.clone()
    }
}

/// Copies each of `sources` to its place among `targets`, unless it is there.
pub fn copy(sources: &[CubeTensor], targets: &[CubeTensor]) {
    let mut groups: Vec<(CubeTensor, Vec<usize>, Buffers)> = Vec::new();
    for (source, target) in sources.iter().zip(targets) {
        let is_plain = |it: &CubeTensor| it.is_contiguous() && launch::is_aligned(it);
        if coincide(source, target) && source.meta.strides() == target.meta.strides() {
            continue;
        }
        if !is_plain(source) || !is_plain(target) {
            let [from, to] = [source, target].map(|it| it.clone().binding());
            copy_into(
                &source.client,
                from,
                to,
                dtype_to_storage_type(source.dtype),
            );
            continue;
        }
        // As words, tensors of all types share a launch.
        let dtype = match source.dtype {
            _ if bytes(source).is_multiple_of(4) => DType::U32,
            DType::Bool(_) => DType::U8,
            narrow => narrow,
        };
        let over =
            |handle, bytes: usize| launch::wrap(source, handle, [bytes / dtype.size()], dtype);
        let (buffer, start) = whole(target);
        let known = groups
            .iter()
            .position(|it| it.0.dtype == dtype && share_a_buffer(&it.0, target));
        let at = known.unwrap_or_else(|| {
            let len = buffer.size() as usize;
            groups.push((over(buffer, len), Vec::new(), Vec::new()));
            groups.len() - 1
        });
        groups[at].1.push(start / dtype.size());
        groups[at]
            .2
            .push(over(source.handle.clone(), bytes(source)));
    }
    for (buffer, offsets, tensors) in groups {
        fill_with(&buffer, &offsets, tensors);
    }
}

/// The same values in fresh memory.
pub fn copies(tensors: &[CubeTensor]) -> Buffers {
    let fresh = like(tensors);
    copy(tensors, &fresh);
    fresh
}

/// Overwrites a vector from its word `first` on.
pub fn write(vector: &CubeTensor, first: usize, words: Vec<u32>) {
    let part = view(
        vector,
        &vector.handle,
        first,
        [words.len()].into(),
        DType::U32,
    );
    vector.client.write(&part.handle, Bytes::from_elems(words));
}
