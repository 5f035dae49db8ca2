//! Adapters as a side path, against Burn's layers.

use burn::module::{Lora, ModuleMapper, QLora, Quantizer};
use burn::nn;
use burn::tensor::quantization::{Calibration, QuantValue};
use burn_amp::layers::{Embedding, Linear, LinearConfig};

use super::*;

/// Gives the floats values that every type holds, and this type.
struct Fill(DType, u64);

impl ModuleMapper for Fill {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.1 += 1;
        param.map(|it| match it.dtype().is_float() {
            true => drawn(it.dims(), self.1, self.0, &it.device())
                .set_require_grad(it.is_require_grad()),
            false => it,
        })
    }
}

#[derive(Clone, Copy, Debug)]
enum Base {
    Frozen,
    Trained,
    Quantized,
    QuantizedAlone,
}

fn layer(base: Base, dtype: DType, device: &Device) -> nn::Linear {
    let has_bias = matches!(base, Base::Frozen | Base::Trained);
    let plain = nn::LinearConfig::new(32, 16)
        .with_bias(has_bias)
        .init(device);
    let (plain, lora) = (plain.map(&mut Fill(DType::F32, 0)), Lora::new(4, 2.0));
    let scheme = device
        .settings()
        .quantization
        .scheme
        .with_value(QuantValue::Q8S);
    let mut quantizer = Quantizer::new(Calibration::MinMax, scheme);
    let adapted = match base {
        Base::Frozen => plain.apply_lora(lora),
        Base::Trained => plain.apply_lora(lora).unfreeze(),
        Base::Quantized => plain.no_grad().apply_qlora(QLora::new(lora, quantizer)),
        Base::QuantizedAlone => plain.no_grad().quantize_weights(&mut quantizer),
    };
    adapted.map(&mut Fill(dtype, 10))
}

#[test]
fn a_linear_layer_gives_burns_output_and_gradients_on_any_base() {
    for base in [
        Base::Frozen,
        Base::Trained,
        Base::Quantized,
        Base::QuantizedAlone,
    ] {
        println!("{base:?}");
        let run = |is_ours, dtype, device: &Device| {
            let (burns, x) = (
                layer(base, dtype, device),
                leaf([2, 3, 32], 5, dtype, device),
            );
            let output = match is_ours {
                true => Linear::from(burns.clone()).forward(x.clone()),
                false => x
                    .clone()
                    .matmul(burns.weight.val().dequantize().unsqueeze()),
            };
            let bias = burns.bias.iter().filter(|_| !is_ours);
            let output = bias.fold(output, |sum, it| sum + it.val().unsqueeze());
            let grads = backward(output.clone());
            [
                vec![values(output), values(x.grad(&grads).unwrap())],
                gradients(&burns, &grads),
            ]
            .concat()
        };
        let expected = run(false, DType::F32, &cpu());
        // A server takes no quantized tensor.
        let count = if matches!(base, Base::Frozen | Base::Trained) {
            5
        } else {
            4
        };
        for (device, dtype, tolerance) in settings().take(count) {
            assert_near(
                &run(true, dtype, &device),
                &expected,
                tolerance.max(if count == 4 { 2e-3 } else { 0.0 }),
            );
        }
    }
}

#[test]
fn an_embedding_gives_burns_output_and_gradients() {
    let run = |is_ours, dtype, device: &Device| {
        let burns = nn::EmbeddingConfig::new(9, 8)
            .init(device)
            .apply_lora(Lora::new(2, 4.0));
        let (burns, text) = (burns.map(&mut Fill(dtype, 0)), tokens([2, 7], 9, 0, device));
        let output = match is_ours {
            true => Embedding::from(burns.clone()).forward(text),
            false => burns.forward(text),
        };
        [
            vec![values(output.clone())],
            gradients(&burns, &backward(output)),
        ]
        .concat()
    };
    for (device, dtype, tolerance) in settings() {
        assert_near(
            &run(true, dtype, &device),
            &run(false, DType::F32, &cpu()),
            tolerance,
        );
    }
}

#[test]
fn an_adapter_that_is_too_small_to_change_a_half_weight_still_changes_the_output() {
    let (device, fill) = (gpu(), |value| nn::Initializer::Constant { value });
    let mut layer = LinearConfig::new(2, 1)
        .with_bias(false)
        .with_initializer(fill(1.0))
        .init(&device);
    layer = layer.apply_lora(Lora::new(1, 1.0));
    struct Set(std::vec::IntoIter<Vec<f32>>);
    impl ModuleMapper for Set {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|it| typed(&self.0.next().unwrap(), it.dims(), DType::F16, &it.device()))
        }
    }
    let layer = layer.map(&mut Set(vec![
        vec![1.0, -1.0],
        vec![0.01, 0.01],
        vec![0.01],
    ]
    .into_iter()));
    let x = Tensor::<2>::ones([1, 2], (&device, DType::F16));
    assert_close(&[values(layer.forward(x.clone()))[0] * 1e4], &[2.0], 1e-2);
    let Linear { weight, bias } = layer;
    assert_eq!(values(nn::Linear { weight, bias }.forward(x)), [0.0]);
}
