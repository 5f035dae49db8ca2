//! A server checks each operation before its kernels, which check nothing, see it.

mod sound;

use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::backend::{DispatchDevice, Remote, TensorMetadata, read_sync};
use burn::remote::CustomOpClient;
use burn::tensor::{DType, Device, Shape, TensorData};
use burn_amp::Server;
use burn_ir::{CustomOpIr, ScalarIr, TensorIr};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::counts::launches;
use super::harness::alone;
use super::support::*;
use sound::*;

type Spec = (Vec<usize>, DType);

#[derive(Clone, Debug)]
pub struct Call {
    name: &'static str,
    settings: Vec<u8>,
    inputs: Vec<Spec>,
    outputs: Vec<Spec>,
}

impl Call {
    /// Sends it with inputs of zeros, and reads its first output.
    fn send(&self, device: &Device) -> Result<(), String> {
        let DispatchDevice::Remote(remote) = device.as_dispatch() else {
            panic!("a hosted device is remote");
        };
        let input = |(shape, dtype): &Spec| {
            let len = shape.iter().product();
            let data = TensorData::new(vec![0.0f32; len], shape.clone()).convert_dtype(*dtype);
            match dtype.is_float() {
                true => Remote::float_from_data(data, remote).into_ir(),
                false => Remote::int_from_data(data, remote).into_ir(),
            }
        };
        let client = CustomOpClient::new(remote);
        let output = |(shape, dtype): &Spec| {
            TensorIr::uninit(
                client.create_empty_handle(),
                Shape::from(shape.clone()),
                *dtype,
            )
        };
        let word = |bytes: &[u8]| {
            bytes
                .iter()
                .rev()
                .fold(0, |word, byte| word << 8 | u64::from(*byte))
        };
        let mut results = client.register(CustomOpIr {
            id: self.name.to_owned(),
            inputs: self.inputs.iter().map(input).collect(),
            outputs: self.outputs.iter().map(output).collect(),
            scalars: self
                .settings
                .chunks(8)
                .map(word)
                .map(ScalarIr::UInt)
                .collect(),
        });
        let first = results.remove(0);
        let read = match first.dtype().is_float() {
            true => read_sync(Remote::float_into_data(first)),
            false => read_sync(Remote::int_into_data(first)),
        };
        read.map(drop).map_err(|error| error.to_string())
    }

    fn mutated(&self, rng: &mut StdRng) -> Self {
        let mut call = self.clone();
        let (at, scalar) = (
            rng.random_range(0..call.inputs.len()),
            rng.random_range(0..call.settings.len().max(1)),
        );
        let (shape, dtype) = &mut call.inputs[at];
        match rng.random_range(0..8) {
            0 => *shape.last_mut().unwrap() /= 2,
            1 => shape[0] += 1 + rng.random_range(0..100),
            2 => shape.insert(0, 2),
            3 => {
                *dtype = if dtype.is_float() {
                    DType::I32
                } else {
                    DType::F32
                }
            }
            4 => drop(call.inputs.remove(at)),
            5 => call.settings.truncate(scalar),
            _ => {
                let numbers = [0, 1, 2, 3, 63, 128, 4096, 1 << 31, u64::MAX];
                let number = encoded(&numbers[rng.random_range(0..9)]);
                call.settings
                    .splice(scalar..call.settings.len().min(scalar + 1), number);
            }
        }
        call
    }
}

fn served(device: Device) -> Device {
    Server::new([device])
        .with_ops(burn_safe_norm::remote::ops())
        .host()
        .unwrap()
        .remove(0)
}

#[test]
fn an_operation_that_does_not_fit_its_tensors_is_an_error_before_any_launch() {
    alone(&[], || {
        for host in devices() {
            let device = served(host.clone());
            let [unscale, check, update, assign, forward, backward] = sound_calls();
            let with_input = |call: &Call, at: usize, shape: &[usize]| {
                let mut call = call.clone();
                call.inputs[at].0 = shape.to_vec();
                call
            };
            let with_settings = |call: &Call, settings| Call {
                settings,
                ..call.clone()
            };
            let misfits = [
                (with_input(&forward, 1, &[2]), "tensor 1"),
                (with_input(&backward, 1, &[1, 3, 4]), "tensor 1"),
                (with_input(&unscale, 2, &[2, 2]), "do not match"),
                (with_input(&check, 2, &[15]), "record is too short"),
                (
                    with_settings(&check, encoded(&checking(2))),
                    "counts other gradients",
                ),
                (with_input(&update, 5, &[4]), "do not match"),
                (with_input(&update, 6, &[4]), "outside its arena"),
                (with_input(&update, 8, &[4]), "outside its arena"),
                (
                    with_settings(&update, updating([0; 3], [1, 0, 0])),
                    "step count",
                ),
                (
                    with_settings(&update, updating([0; 3], [0, 1, 0])),
                    "outside its arena",
                ),
                (
                    with_settings(&update, updating([0; 3], [0, 0, 128])),
                    "outside its arena",
                ),
                (
                    with_settings(&update, updating([0, 0, 128], [0; 3])),
                    "outside its arena",
                ),
                (
                    with_settings(&update, updating([0; 3], [0, 0, 3])),
                    "not aligned",
                ),
                (with_input(&assign, 1, &[2]), "do not match"),
            ];
            for (call, reason) in misfits {
                let mut result = Ok(());
                let launched = launches(&host, || result = call.send(&device));
                assert!(
                    result.as_ref().is_err_and(|it| it.contains(reason)),
                    "{call:?}: {result:?}"
                );
                assert_eq!(launched, [""; 0], "{call:?}");
            }
            sound_calls()
                .iter()
                .for_each(|call| call.send(&device).unwrap());
        }
    });
}

/// On the simulated driver, an access out of bounds ends the device.
fn answers_every_mutation_and_then_works_as_before<const N: usize>(sound_calls: fn() -> [Call; N]) {
    alone(&[], || {
        let mut rng = StdRng::seed_from_u64(0);
        for host in devices() {
            let (device, mut refused) = (served(host.clone()), 0);
            for call in sound_calls().iter().cycle().take(600) {
                let call = call.mutated(&mut rng);
                if let Err(error) = call.send(&device) {
                    // Anything else would come from past the checks.
                    assert!(
                        error.contains("malformed") || error.contains("the client expects"),
                        "{call:?}: {error}"
                    );
                    refused += 1;
                }
            }
            assert!((300..600).contains(&refused), "{refused}");
            sound_calls()
                .iter()
                .for_each(|call| call.send(&device).unwrap());
        }
    });
}

#[test]
fn a_server_answers_every_mutated_operation_and_then_works_as_before() {
    answers_every_mutation_and_then_works_as_before(sound_calls);
}

#[test]
fn a_server_answers_every_mutated_operation_of_a_layer() {
    answers_every_mutation_and_then_works_as_before(sound_layer_calls);
}

#[test]
fn a_server_answers_every_mutated_operation_on_compact_state_and_buckets() {
    answers_every_mutation_and_then_works_as_before(sound_storage_calls);
}

#[test]
fn a_server_answers_every_mutated_operation_of_a_group() {
    answers_every_mutation_and_then_works_as_before(sound_group_calls);
}
