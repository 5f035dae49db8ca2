//! Every kernel and its variants through the CUDA compilers. An average and compact state go only with Adam's update.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use cubecl::prelude::*;
use offline_cuda::*;

use super::batch::{Slot, SlotLaunch, Strides, StridesLaunch};
use super::decide::{Counts, CountsLaunch};
use super::scan::Output;
use super::tuning::UNITS;
use super::{buckets, compact, decide, prepare, scan, tuning, update};
use crate::optim::formula::Formula;
use crate::optim::{Method, WithFormula};
use crate::scale::rule::{Settings, SettingsLaunch};

fn buffers<A: LaunchArg<CompilationArg = BufferCompilationArg>>(
    n: usize,
) -> SequenceCompilationArg<A> {
    std::iter::repeat_n(BUFFER, n).collect()
}

fn types<const N: usize>(dtypes: [DType; N]) -> [cubecl::ir::ElemType; N] {
    dtypes.map(dtype_to_storage_type)
}

fn slots(count: usize) -> SequenceCompilationArg<Slot> {
    let slot = |_| SlotLaunch::new(0, 0, 0, 0, 0, 0);
    described::<Sequence<Slot>>((0..count).map(slot).collect())
}

fn layouts(count: usize, strided: bool) -> SequenceCompilationArg<Strides> {
    let strided = (0..count).filter(|_| strided);
    let layout = |_| StridesLaunch::new(0, 0, 0, 0, 0);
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
                let sums = if output == Output::Sum { count } else { 0 };
                let (written, types) =
                    ((output != Output::None).into(), types([dtype, DType::F32]));
                let kernel = kernel!(UNITS => scan::scan::Scan:
                    buffers(count), buffers(sums), buffers(written), slots(count), layouts(count, strided),
                    BUFFER, BUFFER, (), (), (), width, read, width, UNITS, types);
                let name = format!("scan-{access}-{}-{output:?}", dtype.name());
                emit(&name, kernel, dtype);
            }
        }
    }
}

/// One variant of the update. Without `moments` it assigns.
struct Variant {
    name: &'static str,
    moments: Option<usize>,
    averages: usize,
}

impl WithFormula for Variant {
    type Output = ();

    fn with<F: Formula>(self, formula: F) {
        let (device, moments) = (device(), self.moments.unwrap_or(0));
        for dtype in FLOATS {
            let half = dtype != DType::F32;
            let (assigns, planes) = (self.moments.is_none(), moments + self.averages);
            let (master, grad) = (half && !assigns, if assigns { DType::F32 } else { dtype });
            let count = update::slots(&device.hardware, planes, master, half);
            for (width, read, strided, access) in accesses(tuning::width(&device.hardware, dtype)) {
                let kernel = kernel!(UNITS => update::update::Update<F>:
                    buffers(count), buffers(if master { 0 } else { count }), buffers(moments), buffers(self.averages),
                    BUFFER, buffers(half.into()), slots(count), layouts(count, strided), BUFFER,
                    described::<F>(formula.argument()), (), (), (), width, read, width, assigns, count,
                    types([grad, dtype, DType::F32]));
                let (of, name) = (dtype.name(), self.name);
                let name = format!("update-{access}-{of}-{name}-moments{planes}");
                emit(&name, kernel, dtype);
            }
        }
        let counts = described::<prepare::Counts>(prepare::CountsLaunch::new(0, 0, 0));
        let kernel = kernel!(UNITS => prepare::prepare::Prepare<F>:
            BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, described::<F>(formula.argument()), (), counts, ());
        emit(&format!("prepare-all-{}", self.name), kernel, DType::F32);
    }
}

#[test]
fn the_update_becomes_cuda_for_every_formula_type_and_width() {
    let variant = |name, moments, averages| Variant {
        name,
        moments,
        averages,
    };
    for (name, method) in Method::all() {
        let counts: &[usize] = match name {
            "sgd" => &[0, 1],
            "adam" => &[2, 3],
            "lion" => &[1],
            _ => &[0, 1, 2, 3],
        };
        for count in counts {
            method.apply(variant(name, Some(*count), 0));
        }
        if name == "adam" {
            method.apply(variant("averaged", Some(2), 1));
        }
    }
    Method::Sgd(Default::default()).apply(variant("assign", None, 0));
}

#[test]
fn the_deciding_kernel_becomes_cuda() {
    let settings = SettingsLaunch::new(0.0, 0.0, 0.0, 0.0, 0.0, 0, 0, 0, 0.0, 0, 0.0, 0.0);
    let counts = described::<Counts>(CountsLaunch::new(0, 0, 0, 0, 0, 0, 0, 0));
    let kernel = kernel!(UNITS => decide::decide::Decide:
        BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, described::<Settings>(settings), counts, ());
    emit("decide", kernel, DType::F32);
}

#[test]
fn the_kernels_of_an_average_become_cuda() {
    let kernel = kernel!(UNITS => prepare::prepare_averages::PrepareAverages: BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, (), (), ());
    emit("prepare_averages", kernel, DType::F32);
    let kernel = kernel!(crate::optim::average::blend::kernel::blend_all::BlendAll: BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, (), (), ());
    emit("blend_all", kernel, DType::F32);
}

struct Compact;

impl WithFormula for Compact {
    type Output = ();

    fn with<F: Formula>(self, formula: F) {
        let device = device();
        for dtype in FLOATS {
            let (is_half, is_f16) = (dtype != DType::F32, dtype == DType::F16);
            let count = compact::slots(&device.hardware, 2, is_half);
            for (width, read, strided, access) in accesses(tuning::width(&device.hardware, dtype)) {
                let kernel = kernel!(UNITS => compact::update_compact::UpdateCompact<F>:
                    buffers(count), buffers(count), buffers(1), buffers(is_half.into()), buffers(1), buffers(1), buffers(0),
                    slots(count), layouts(count, strided), BUFFER, described::<F>(formula.argument()), (), (), (),
                    width, read, 4, compact::Form { moments: 2, is_half, is_f16, per_loop: count }, types([dtype, DType::U32]));
                let name = format!("update_compact-{access}-{}", dtype.name());
                emit(&name, kernel, dtype);
            }
        }
    }
}

#[test]
fn the_kernels_of_compact_state_become_cuda_for_every_type_and_width() {
    Method::Adam(Default::default()).apply(Compact);
    for half in [DType::F16, DType::BF16] {
        let widen = kernel!(crate::params::widen::kernel::widen::Widen: BUFFER, BUFFER, BUFFER, (), half == DType::F16, dtype_to_storage_type(half));
        emit(&format!("widen-all-{}", half.name()), widen, half);
    }
}

#[test]
fn the_kernels_of_buckets_become_cuda_for_every_type_and_width() {
    let (device, count) = (device(), super::batch::slot_count(&device().hardware, 1, 1));
    let fill = |(width, read, strided, access): (usize, usize, bool, &str), dtype: DType| {
        let kernel = kernel!(UNITS => buckets::fill::Fill:
            buffers(count), BUFFER, slots(count), layouts(count, strided), width, read, dtype == DType::U32, types([dtype; 2]));
        emit(&format!("fill-{access}-{}", dtype.name()), kernel, dtype);
    };
    fill(accesses(4)[3], DType::U32);
    for dtype in FLOATS {
        let width = tuning::width(&device.hardware, dtype);
        accesses(width)[..3]
            .iter()
            .for_each(|access| fill(*access, dtype));
        let sum = kernel!(buckets::weighted_sum::WeightedSum: BUFFER, BUFFER, BUFFER, (), (), width, dtype_to_storage_type(dtype));
        emit(&format!("weighted_sum-vector-{}", dtype.name()), sum, dtype);
    }
}
