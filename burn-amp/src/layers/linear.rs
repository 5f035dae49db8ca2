//! A linear layer whose LoRA adapter is a side path.

use burn::backend::ops::QTensorOps;
use burn::backend::{Dispatch, DispatchTensor};
use burn::module::{Module, Param};
use burn::nn::{self, Initializer, LinearLayout};
use burn::tensor::module::linear;
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_amp_core::extension::autodiff::{Node, can_attach};
use burn_amp_core::extension::{Tensors, as_matrix, plain, reshaped};
use burn_amp_core::{config, or_panic};

use super::expect;

config! {
    /// Settings of a [`Linear`], as Burn's config has them.
    LinearConfig(d_input: usize, d_output: usize) {
        /// The length of an input.
        pub d_input: usize,
        /// The length of an output.
        pub d_output: usize,
        /// Whether it adds a bias. Default: on.
        pub bias: bool = true => with_bias,
        /// How the weight and the bias are filled. Default: as in Burn's layer.
        pub initializer: Initializer = nn::LinearConfig::new(0, 0).initializer => with_initializer,
        /// The weight's layout in memory and in records. Default: by rows.
        pub layout: LinearLayout = LinearLayout::Row => with_layout,
    }
}

impl LinearConfig {
    /// The layer, with the values that Burn's would have.
    pub fn init(&self, device: &Device) -> Linear {
        let config = nn::LinearConfig::new(self.d_input, self.d_output).with_bias(self.bias);
        let config = config.with_initializer(self.initializer.clone());
        config.with_layout(self.layout).init(device).into()
    }
}

/// Burn's `Linear`, for LoRA and QLoRA. Burn's builds `base + a·b` in each forward pass, keeps that, and computes a gradient of its size.
/// This one sends the input through the adapter, and adds the two outputs. So it keeps no second copy of the weight, and half precision
/// does not round a small adapter away. A quantized base is unpacked for each pass, and is not kept so.
///
/// `apply_lora`, `apply_qlora`, `materialize` and records work as for Burn's layer. Without an adapter it gives that layer's results, and
/// for a batch of sequences the weight's gradient takes less memory.
// burn-store recognizes the layer by the name of this struct.
#[derive(Module, Debug)]
pub struct Linear {
    /// Of shape `[d_input, d_output]`.
    pub weight: Param<Tensor<2>>,
    /// Of length `d_output`.
    pub bias: Option<Param<Tensor<1>>>,
}

impl From<nn::Linear> for Linear {
    fn from(nn::Linear { weight, bias }: nn::Linear) -> Self {
        Self { weight, bias }
    }
}

impl Linear {
    /// From `[..., d_input]` to `[..., d_output]`.
    ///
    /// # Panics
    ///
    /// If the input's last axis is not `d_input`, as Burn's does.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let ([from, to], mut shape) = (self.weight.dims(), input.shape());
        or_panic(expect("Linear", shape[D - 1] == from, || {
            format!(
                "takes input of shape [..., {from}], but got {:?}",
                input.dims()
            )
        }));
        let (adapter, bias) = (self.weight.adapter(), self.bias.as_ref().map(Param::val));
        let base = adapter.map_or_else(|| self.weight.val(), |_| self.weight.base());
        let is_plain = adapter.is_none() && (base.dtype().is_float() || !input.is_autodiff());
        shape[D - 1] = to;
        if is_plain && (D <= 2 || shape.num_elements() * from == 0) {
            return linear(input, base, bias);
        }
        if is_plain {
            // Burn would make a gradient of the weight for each sample, and their sum would stay in f32.
            let rows = input.reshape(Shape::new([shape.num_elements() / to, from]));
            return linear::<2>(rows, base, bias).reshape(shape);
        }

        let factors = adapter.map(|it| [it.a.val(), it.b.val()]);
        let path = Paths {
            scale: adapter.map_or(0.0, |it| it.scale),
            dtype: input.dtype(),
        };
        if !can_attach(&plain(&input)) || shape.num_elements() * from == 0 {
            return path.forward(input, base, factors, bias).0;
        }
        let (output, low) = path.forward(
            as_matrix(plain(&input)),
            base.clone().without_autodiff(),
            factors.clone().map(|it| it.map(Tensor::without_autodiff)),
            bias.clone().map(Tensor::without_autodiff),
        );

        // One node, since Burn's checkpointing would keep both outputs of a sum.
        let wants = [
            input.is_tracked(),
            base.is_tracked(),
            bias.as_ref().is_some_and(Tensor::is_tracked),
        ];
        let (input_shape, values) = (input.shape(), base.clone().without_autodiff());
        let mut parents = vec![input.into_dispatch()];
        parents.extend(factors.into_iter().flatten().map(Tensor::into_dispatch));
        let kept = if low.is_some() || wants[1] {
            parents.len()
        } else {
            0
        };
        parents.extend(wants[1].then(|| base.into_dispatch()));
        parents.extend(bias.filter(|_| wants[2]).map(Tensor::into_dispatch));
        let backward = move |kept: Tensors, upstream: DispatchTensor| {
            let kept: Vec<_> = kept.into_iter().map(as_matrix).collect();
            let (upstream, mut grads) = (as_matrix(upstream), Vec::new());
            let through = |weight: Tensor<2>| upstream.clone().matmul(weight.transpose());
            let of_weight =
                |input: &Tensor<2>, grad| input.clone().transpose().matmul(grad).into_dispatch();
            let mut of_input = wants[0].then(|| through(dense(values, path.dtype)));
            if let (Some(low), [input, a, b]) = (low, &kept[..]) {
                let of_low = through(b.clone()) * path.scale;
                of_input = of_input.map(|it| it + of_low.clone().matmul(a.clone().transpose()));
                grads.extend([of_weight(input, of_low), of_weight(&low, upstream.clone())]);
            }
            grads.extend(wants[1].then(|| of_weight(&kept[0], upstream.clone())));
            grads.extend(wants[2].then(|| reshaped(upstream.sum_dim(0), [to].into())));
            let of_input = of_input.map(|it| reshaped(it, input_shape));
            std::iter::once(of_input).chain(grads.into_iter().map(Some))
        };
        Node::of(parents)
            .keeping(kept)
            .attach(reshaped(output, shape), backward)
    }
}

#[derive(Clone, Copy)]
struct Paths {
    scale: f64,
    dtype: DType,
}

impl Paths {
    /// The output, and what lies between the adapter's factors.
    fn forward<const D: usize>(
        self,
        input: Tensor<D>,
        base: Tensor<2>,
        factors: Option<[Tensor<2>; 2]>,
        bias: Option<Tensor<1>>,
    ) -> (Tensor<D>, Option<Tensor<D>>) {
        let output = linear(input.clone(), dense(base, self.dtype), bias);
        let Some([a, b]) = factors else {
            return (output, None);
        };
        let low = linear(input, a, None) * self.scale;
        (output + linear(low.clone(), b, None), Some(low))
    }
}

/// A weight as floats of `dtype`.
pub fn dense(weight: Tensor<2>, dtype: DType) -> Tensor<2> {
    match weight.dtype() {
        DType::QFloat(_) => {
            Tensor::from_dispatch(Dispatch::dequantize(plain(&weight), dtype.into()))
        }
        _ => weight.cast(dtype),
    }
}
