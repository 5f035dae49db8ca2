//! Every kernel, in every variant, through the CUDA compilers.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use cubecl::prelude::*;

use super::batch::{Slot, SlotLaunch, Strides, StridesLaunch};
use super::decide::{Counts, CountsLaunch};
use super::offline::*;
use super::scan::Output;
use super::{decide, prepare, scan, tuning, update};
use crate::ops::method::{Hyper, Method};
use crate::rule::{Settings, SettingsLaunch};

fn buffers<A: LaunchArg<CompilationArg = BufferCompilationArg>>(
    n: usize,
) -> SequenceCompilationArg<A> {
    std::iter::repeat_n(BUFFER, n).collect()
}

fn slots(count: usize) -> SequenceCompilationArg<Slot> {
    let slot = |_| SlotLaunch::new(0, 0, 0, 0, 0);
    described::<Sequence<Slot>>((0..count).map(slot).collect())
}

fn layouts(count: usize, strided: bool) -> SequenceCompilationArg<Strides> {
    let strided = (0..count).filter(|_| strided);
    let layout = |_| StridesLaunch::new(0, 0, 0, 0, 0, 0, 0);
    described::<Sequence<Strides>>(strided.map(layout).collect())
}

/// Elements per access, and per access to the gradient, whether that has strides, and a name. Vectors
/// of four halves differ from those of eight only in a number.
fn accesses(wide: usize) -> [(usize, usize, bool, &'static str); 4] {
    [
        (1, 1, true, "scalar"),
        (wide, 1, true, "gathered"),
        (wide, wide, true, "vector-rows"),
        (wide, wide, false, "vector"),
    ]
}

#[test]
fn the_scan_becomes_cuda_for_every_type_width_and_output() {
    let device = device();
    for dtype in FLOATS {
        for output in [Output::None, Output::Unscaled, Output::Sum] {
            let count = scan::slots(&device.hardware, output);
            for (width, read, strided, access) in accesses(tuning::width(&device.hardware, dtype)) {
                let kernel = scan::scan::Scan::new(
                    settings(),
                    device.clone(),
                    target(),
                    buffers(count),
                    buffers(if output == Output::Sum { count } else { 0 }),
                    buffers(usize::from(output != Output::None)),
                    slots(count),
                    layouts(count, strided),
                    BUFFER,
                    BUFFER,
                    (),
                    (),
                    (),
                    width,
                    read,
                    super::UNITS,
                    dtype_to_storage_type(dtype),
                );
                emit(
                    &format!("scan-{access}-{}-{output:?}", dtype.name()),
                    kernel,
                    dtype,
                );
            }
        }
    }
}

#[test]
fn the_update_becomes_cuda_for_every_type_width_and_branch_of_the_formula() {
    let method = |moments, options: bool| Method {
        moments,
        nesterov: options && moments == 1,
        decoupled: moments >= 2,
        cautious: options && moments == 3,
        clamp: options,
        assign: moments == 0 && !options,
    };
    let methods = [
        (0, true),
        (1, false),
        (1, true),
        (2, false),
        (3, true),
        (0, false),
    ];
    let device = device();
    for dtype in FLOATS {
        for (at, (moments, options)) in methods.into_iter().enumerate() {
            let (method, half) = (method(moments, options), dtype != DType::F32);
            let count = update::slots(&device.hardware, method, half);
            for (width, read, strided, access) in accesses(tuning::width(&device.hardware, dtype)) {
                let kernel = update::update::Update::new(
                    settings(),
                    device.clone(),
                    target(),
                    buffers(count),
                    buffers(count),
                    buffers(moments),
                    BUFFER,
                    buffers(usize::from(half)),
                    slots(count),
                    layouts(count, strided),
                    BUFFER,
                    described::<Hyper>(prepare::hyper_arg(Hyper::default())),
                    (),
                    (),
                    width,
                    read,
                    width,
                    method,
                    count,
                    [dtype, dtype, DType::F32].map(dtype_to_storage_type),
                );
                emit(
                    &format!(
                        "update-{access}-{}-method{at}-moments{moments}",
                        dtype.name()
                    ),
                    kernel,
                    dtype,
                );
            }
        }
    }
}

#[test]
fn the_two_small_kernels_become_cuda() {
    let kernel = decide::decide::Decide::new(
        settings(),
        device(),
        target(),
        BUFFER,
        BUFFER,
        BUFFER,
        BUFFER,
        BUFFER,
        BUFFER,
        described::<Settings>(SettingsLaunch::new(0.0, 0.0, 0.0, 0.0, 0, 0, 0, 0.0)),
        described::<Counts>(CountsLaunch::new(0, 0, 0, 0, 0, 0)),
        (),
    );
    emit("decide", kernel, DType::F32);

    let kernel = prepare::prepare::Prepare::new(
        settings(),
        device(),
        target(),
        BUFFER,
        BUFFER,
        BUFFER,
        BUFFER,
        BUFFER,
        described::<Hyper>(prepare::hyper_arg(Hyper::default())),
        (),
        (),
        (),
        (),
    );
    emit("prepare", kernel, DType::F32);
}
