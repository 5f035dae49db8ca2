//! Rotary position embedding.

use burn::backend::Dispatch;
use burn::backend::ops::FloatTensorOps;
use burn::module::Module;
use burn::tensor::{Device, Tensor};
use burn_amp_core::extension::autodiff::{Node, can_attach};
use burn_amp_core::extension::{Tensors, plain, reshaped};
use burn_amp_core::{config, or_panic};

use super::positional::{frequencies, table};
use super::{expect, wide};
use crate::device::tensor::{from_floats, read_floats};
use crate::error::Result;
use crate::settings::checked;

config! {
    /// Settings of a [`RotaryEncoding`]. They are those of Burn's config, and one more.
    RotaryEncodingConfig(max_sequence_length: usize, d_model: usize) {
        /// The number of positions.
        pub max_sequence_length: usize,
        /// The length of a head's vector, which is even.
        pub d_model: usize,
        /// The ratio of the highest frequency to the lowest. Default: 10,000.
        pub theta: f32 = 10_000.0 => with_theta,
        /// Pairs each value in the first half of a vector with the one in the second, as the models of `transformers` do. Burn's layer
        /// pairs neighbours. Default: off.
        pub split_halves: bool = false => with_split_halves,
    }
}

impl RotaryEncodingConfig {
    /// The layer.
    ///
    /// # Panics
    ///
    /// Where [`try_init`](Self::try_init) returns an error, as Burn's does.
    #[track_caller]
    pub fn init(&self, device: &Device) -> RotaryEncoding {
        or_panic(self.try_init(device))
    }

    /// As [`init`](Self::init), for settings that come from a file or a user.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSetting`](crate::Error::InvalidSetting) names the first setting that is out of range.
    pub fn try_init(&self, device: &Device) -> Result<RotaryEncoding> {
        Ok(self.with_rates(self.rates()?, device))
    }

    /// As [`init`](Self::init), with the frequencies that `scaling` makes of the usual ones. It gets `d_model / 2` of them in f32.
    ///
    /// # Panics
    ///
    /// As `init`, or if `scaling` returns another number of them.
    #[track_caller]
    pub fn init_with_frequency_scaling(
        &self,
        scaling: impl Fn(Tensor<1>) -> Tensor<1>,
        device: &Device,
    ) -> RotaryEncoding {
        let usual = or_panic(self.rates()).into_iter().map(|it| it as f32);
        let scaled = or_panic(read_floats(scaling(from_floats(usual.collect(), device))));
        let is_whole = |count| count == self.d_model / 2;
        or_panic(checked(
            "frequencies",
            scaled.len(),
            "`d_model / 2` in number",
            is_whole,
        ));
        self.with_rates(scaled.into_iter().map(f64::from).collect(), device)
    }

    fn rates(&self) -> Result<Vec<f64>> {
        checked(
            "max_sequence_length",
            self.max_sequence_length,
            "at least 1",
            |it| it > 0,
        )?;
        checked("theta", self.theta, "finite and positive", |it: f32| {
            it > 0.0 && it.is_finite()
        })?;
        frequencies(self.d_model, self.theta.into())
    }

    fn with_rates(&self, rates: Vec<f64>, device: &Device) -> RotaryEncoding {
        RotaryEncoding::new(
            rates,
            self.split_halves,
            0..self.max_sequence_length,
            device,
        )
    }
}

/// Burn's `RotaryEncoding`, for input of any float type. It turns the pairs in f32, by angles that are f32 on every device, and the
/// backward pass keeps nothing. Records do not hold its tables.
#[derive(Module, Debug)]
#[doc(alias = "RoPE")]
pub struct RotaryEncoding {
    /// Both have the shape `[positions, d_model]`. The sine is negated for the first of each pair.
    cosines: Tensor<2>,
    sines: Tensor<2>,
    rates: Vec<f64>,
    split_halves: bool,
}

impl RotaryEncoding {
    fn new(
        rates: Vec<f64>,
        split_halves: bool,
        window: std::ops::Range<usize>,
        device: &Device,
    ) -> Self {
        let (pairs, shape) = (rates.len(), [window.len(), 2 * rates.len()]);
        // The angle, which for the first of a pair is negative.
        let angle = |at: usize, column: usize| {
            let (pair, member) = match split_halves {
                true => (column % pairs, column / pairs),
                false => (column / 2, column % 2),
            };
            (window.start + at) as f64 * rates[pair] * [-1.0, 1.0][member]
        };
        Self {
            cosines: table(shape, |at, column| angle(at, column).cos(), device),
            sines: table(shape, |at, column| angle(at, column).sin(), device),
            rates,
            split_halves,
        }
    }

    /// Turns `[..., length, d_model]`, whose first position is 0. The output has the input's type.
    ///
    /// # Panics
    ///
    /// If the sequence is too long or its vectors have another length, as Burn's does.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.apply(input, 0)
    }

    /// As [`forward`](Self::forward), for a sequence whose first position is `start`.
    #[track_caller]
    pub fn apply<const D: usize>(&self, input: Tensor<D>, start: usize) -> Tensor<D> {
        let (shape, [most, d_model]) = (input.dims(), self.cosines.dims());
        let fits = D >= 2 && shape[D - 1] == d_model && start.saturating_add(shape[D - 2]) <= most;
        or_panic(expect("RotaryEncoding", fits, || {
            format!(
                "has {most} positions and takes input of shape [..., length, {d_model}], but got {shape:?} from position {start} on"
            )
        }));
        if shape.contains(&0) {
            return input;
        }
        let turn = Turn {
            tables: [&self.cosines, &self.sines].map(|it| it.clone().without_autodiff()),
            start,
            split_halves: self.split_halves,
        };
        if !can_attach(&plain(&input)) {
            return turn.by(1.0, input);
        }
        let turned = move |sense, tensor| {
            turn.by(sense, Tensor::<D>::from_dispatch(tensor))
                .into_dispatch()
        };
        let (output, again) = (turned(1.0, plain(&input)), turned.clone());
        let node = Node::of([input.into_dispatch()]);
        let node = node.remade_by(move |mut inputs: Tensors| again(1.0, inputs.remove(0)));
        node.attach(output, move |_, upstream| [turned(-1.0, upstream)])
    }

    /// Moves the window of positions, so that position 0 is turned as `start` was at first. Unlike Burn's, it also moves back.
    pub fn shift(&mut self, start: usize) {
        let window = start..start + self.cosines.dims()[0];
        *self = Self::new(
            self.rates.clone(),
            self.split_halves,
            window,
            &self.cosines.device(),
        );
    }

    /// Undoes any [`shift`](Self::shift).
    pub fn reset(&mut self) {
        self.shift(0);
    }
}

#[derive(Clone)]
struct Turn {
    tables: [Tensor<2>; 2],
    start: usize,
    split_halves: bool,
}

impl Turn {
    /// Forward if `sense` is 1, and back if it is -1.
    fn by<const D: usize>(&self, sense: f32, input: Tensor<D>) -> Tensor<D> {
        let (shape, dtype) = (input.dims(), input.dtype());
        let (pairs, axis) = match self.split_halves {
            true => ([2, shape[D - 1] / 2], D - 1),
            false => ([shape[D - 1] / 2, 2], D),
        };
        let paired = reshaped(input.clone(), [&shape[..D - 1], &pairs].concat().into());
        let partners = Dispatch::float_reshape(Dispatch::float_flip(paired, &[axis]), shape.into());
        let [input, partners] = [input, Tensor::from_dispatch(partners)].map(wide);
        let [cosines, sines] = self.tables.clone().map(|it| {
            let rows = it.narrow(0, self.start, shape[D - 2]);
            rows.cast(input.dtype()).unsqueeze::<D>()
        });
        (input * cosines + partners * sines * sense).cast(dtype)
    }
}
