use std::cell::RefCell;

use super::*;

/// What becomes of a float result, given the inputs that were made for it.
pub type Sequel<B> = fn(FloatTensor<B>, Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>>;

/// Makes operands, and reads results.
pub struct Bench<B: Backend> {
    pub device: B::Device,
    /// Whether `x` comes out of a product.
    pub halved: bool,
    /// Whether the operation is alone in its queue, or between others.
    pub alone: bool,
    /// What is done to each input when it is made.
    pub prelude: fn(FloatTensor<B>) -> FloatTensor<B>,
    pub sequel: Sequel<B>,
    inputs: RefCell<Vec<FloatTensor<B>>>,
}

impl<B: Backend> Bench<B> {
    pub fn on(device: B::Device) -> Self {
        Self {
            device,
            halved: true,
            alone: true,
            prelude: |input| input,
            sequel: |result, _| vec![result],
            inputs: RefCell::default(),
        }
    }

    fn settled<T>(&self, tensor: T) -> T {
        if self.alone {
            B::sync(&self.device).unwrap();
        }
        tensor
    }

    /// Distinct values between 0 and 1 that bf16 holds. Out of a product, the decorator stores them in half.
    pub fn x(&self, shape: &[usize], salt: usize) -> FloatTensor<B> {
        if !self.halved {
            return self.w(shape, salt);
        }
        let len = shape.iter().product();
        let one = B::float_ones(Shape::new([1, 1]), &self.device, FloatDType::F32);
        let column = B::float_reshape(self.w(shape, salt), Shape::new([len, 1]));
        let product = B::float_matmul(column, one);
        self.settled(B::float_reshape(product, shape.to_vec().into()))
    }

    /// The same values, stored in f32.
    pub fn w(&self, shape: &[usize], salt: usize) -> FloatTensor<B> {
        let value = |at: usize| ((at * 37 + salt * 11) % 101 + 13) as f32 / 128.0;
        let values = (0..shape.iter().product()).map(value).collect();
        let input = (self.prelude)(B::float_from_data(
            TensorData::new(values, shape.to_vec()),
            &self.device,
        ));
        self.inputs.borrow_mut().push(input.clone());
        self.settled(input)
    }

    pub fn flag(&self, value: bool) -> Vec<TensorData> {
        self.inputs.take();
        flag(value)
    }

    pub fn ints(&self, values: &[i32], shape: &[usize]) -> IntTensor<B> {
        B::int_from_data(
            TensorData::new(values.to_vec(), shape.to_vec()),
            &self.device,
        )
    }

    pub fn f(&self, tensor: FloatTensor<B>) -> Vec<TensorData> {
        let read = |tensor: FloatTensor<B>| {
            let dtype = tensor.dtype();
            let data = read_sync(B::float_into_data(tensor)).unwrap();
            assert_eq!(data.dtype(), dtype);
            data
        };
        (self.sequel)(tensor, self.inputs.take())
            .into_iter()
            .map(read)
            .collect()
    }

    pub fn i(&self, mut tensor: IntTensor<B>) -> Vec<TensorData> {
        self.inputs.take();
        if !self.alone {
            tensor = B::int_add_scalar(tensor, 1.into());
        }
        vec![read_sync(B::int_into_data(tensor)).unwrap()]
    }

    pub fn m(&self, mut tensor: BoolTensor<B>) -> Vec<TensorData> {
        self.inputs.take();
        if !self.alone {
            tensor = B::bool_not(tensor);
        }
        vec![read_sync(B::bool_into_data(tensor)).unwrap()]
    }

    pub fn q(&self, tensor: QuantizedTensor<B>) -> Vec<TensorData> {
        self.f(B::dequantize(tensor, FloatDType::F32))
    }

    pub fn p(&self, tensor: TensorPrimitive<B>) -> Vec<TensorData> {
        self.f(tensor.tensor())
    }

    pub fn fi(&self, (values, indices): (FloatTensor<B>, IntTensor<B>)) -> Vec<TensorData> {
        [self.f(values), self.i(indices)].concat()
    }

    pub fn ii(&self, (values, indices): (IntTensor<B>, IntTensor<B>)) -> Vec<TensorData> {
        [self.i(values), self.i(indices)].concat()
    }

    pub fn qi(&self, (values, indices): (QuantizedTensor<B>, IntTensor<B>)) -> Vec<TensorData> {
        [self.q(values), self.i(indices)].concat()
    }

    pub fn all(&self, tensors: impl IntoIterator<Item = FloatTensor<B>>) -> Vec<TensorData> {
        tensors.into_iter().flat_map(|it| self.f(it)).collect()
    }
}
