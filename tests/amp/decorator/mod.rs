//! `Amp<B>`: every operation, on primitives and through the socket, and composing with `Autodiff`.

use std::collections::BTreeSet;

use burn::backend::ops::*;
use burn::backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn::backend::tensor::{BoolTensor, FloatTensor, IntTensor, QuantizedTensor};
use burn::backend::{
    Autodiff, AutodiffBackend, Backend, BoolDType, Device as _, Distribution, Flex, FlexDevice,
    FloatDType, IntDType, Scalar, Shape, Slice, TensorData, TensorMetadata, TensorPrimitive,
    get_or_init_device_settings, read_sync,
};
use burn::tensor::{DType, IndexingUpdateOp::Add};
use burn_amp::{Amp, AmpDevice, Precision};

use super::harness::{alone, panic_of};
use super::support::assert_close;
use bench::Bench;

/// An operation's results, or the message of its panic.
type Row = (&'static str, Result<Vec<TensorData>, String>);

/// Each row is operations, their arguments, and a function that reads the result.
macro_rules! rows {
    ($($($op:ident)+ ($($args:tt)*) => $read:expr;)+) => {
        [$(rows!(@row [$($op)+] ($($args)*) $read)),+].concat()
    };
    (@row [$($op:ident)+] $args:tt $read:expr) => {
        vec![$((stringify!($op), apply(|| B::$op $args, $read))),+]
    };
}

fn apply<T>(
    op: impl FnOnce() -> T,
    read: impl FnOnce(T) -> Vec<TensorData>,
) -> Result<Vec<TensorData>, String> {
    panic_of(|| read(op()))
}

const I32: IntDType = IntDType::I32;
const F32: FloatDType = FloatDType::F32;

fn shape_of(tensor: impl TensorMetadata) -> Vec<TensorData> {
    vec![TensorData::from([tensor.shape().num_elements() as i32])]
}

fn flag(value: bool) -> Vec<TensorData> {
    vec![TensorData::from([value])]
}

mod bench;
mod rows;
mod socket;

fn table<B: Backend>(device: B::Device) -> Vec<(&'static str, Vec<TensorData>)> {
    let bench = Bench::<B>::on(device);
    [
        rows::tensor_rows(&bench),
        rows::local_rows(&bench),
        rows::module_rows(&bench),
    ]
    .concat()
    .into_iter()
    .map(|(op, results)| (op, results.expect(op)))
    .collect()
}

#[test]
fn every_operation_gives_the_inner_backends_result_in_f32_and_a_close_one_in_half() {
    // The random numbers are the whole process's.
    alone(&[], || {
        let expected = table::<Flex>(FlexDevice);
        let under = |precision| table::<Amp<Flex>>(AmpDevice::new(FlexDevice, precision));
        assert_eq!(under(Precision::F32), expected);

        let floats = |data: &TensorData| data.clone().try_into_vec_as::<f32>().unwrap();
        for (precision, tolerance) in [(Precision::F16, 2e-3), (Precision::Bf16, 2e-2)] {
            for ((op, actual), (_, expected)) in under(precision).iter().zip(&expected) {
                println!("{op} in {precision}");
                for (actual, expected) in actual.iter().zip(expected) {
                    assert_eq!(
                        (actual.dtype(), actual.shape()),
                        (expected.dtype(), expected.shape())
                    );
                    assert_close(&floats(actual), &floats(expected), tolerance);
                }
            }
        }

        // Clippy checks that these files have all of Burn's operations.
        let delegated = [
            include_str!("../../../burn-amp/src/autocast/table/float.rs"),
            include_str!("../../../burn-amp/src/autocast/table/module.rs"),
            include_str!("../../../burn-amp/src/autocast/table/other.rs"),
        ];
        let tested: BTreeSet<_> = expected.iter().map(|(op, _)| *op).collect();
        let names = delegated.into_iter().flat_map(operations);
        let untested: Vec<_> = names.filter(|op| !tested.contains(op)).collect();
        // Flex lacks it. The GPU has it, and `autocast` covers it there.
        assert_eq!(untested, ["ctc_loss_backward"]);
        assert!(tested.len() > 400);
    });
}

/// The names that follow `fn`, and those that start the lines of a `delegate!`.
fn operations(source: &str) -> Vec<&str> {
    let written = source
        .split(" fn ")
        .skip(1)
        .filter_map(|rest| rest.split('(').next());
    let tables = source
        .split("delegate! {")
        .skip(1)
        .filter_map(|rest| rest.split('}').next());
    let lines = tables
        .flat_map(str::lines)
        .filter_map(|line| line.split('(').next());
    let rows = lines.filter(|line| !line.contains([':', '>']));
    rows.flat_map(str::split_whitespace)
        .chain(written)
        .collect()
}

#[test]
fn autodiff_runs_above_it_and_fusion_below() {
    fn check<B: Backend>(device: B::Device) {
        type Top<B> = Autodiff<Amp<B>>;
        let device = AmpDevice::new(device, Precision::F16);
        assert_eq!(AmpDevice::from_id(device.to_id()), device);
        let [x, weight] =
            [2049.0f32, 3.0].map(|it| Top::<B>::float_from_data([[it]].into(), &device));
        let weight = Top::<B>::float_set_require_grad(weight, true);
        let output = Top::<B>::linear(x, weight.clone(), None);
        assert_eq!(
            (output.dtype(), output.primitive().stored_dtype()),
            (DType::F32, DType::F16)
        );

        // The 1 that the backward pass starts from fits half.
        let grad = Top::<B>::grad(&weight, &Top::<B>::backward(output)).unwrap();
        let grad = read_sync(Amp::<B>::float_into_data(grad)).unwrap();
        assert_eq!(grad, TensorData::from([[2048.0f32]]));
    }
    check::<Flex>(FlexDevice);
    match super::support::gpu().inner().as_dispatch() {
        burn::backend::DispatchDevice::Cube(device) => check::<burn::backend::Cube>(device.clone()),
        other => panic!("{other:?} is not a GPU"),
    }
}
