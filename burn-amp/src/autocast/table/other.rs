use super::*;

impl<B: Backend> IntTensorOps<Self> for Amp<B> {
    delegate! {
        int_empty int_zeros int_ones (a: Shape, b: &D<B>, c: IntDType) -> I<B>;
        int_from_data (a: TensorData, b: &D<B>) -> I<B>;
        int_to_device (a: I<B>, b: &D<B>) -> I<B>;
        int_reshape int_expand (a: I<B>, b: Shape) -> I<B>;
        int_slice (a: I<B>, b: &[Slice]) -> I<B>;
        int_slice_assign (a: I<B>, b: &[Slice], c: I<B>) -> I<B>;
        int_into_float (a: I<B>, b: FloatDType) -> F<B>;
        int_mask_where (a: I<B>, b: M<B>, c: I<B>) -> I<B>;
        int_mask_fill (a: I<B>, b: M<B>, c: Scalar) -> I<B>;
        int_gather (a: usize, b: I<B>, c: I<B>) -> I<B>;
        int_scatter (a: usize, b: I<B>, c: I<B>, d: I<B>, e: IndexingUpdateOp) -> I<B>;
        int_scatter_nd (a: I<B>, b: I<B>, c: I<B>, d: IndexingUpdateOp) -> I<B>;
        int_gather_nd int_add int_powi int_sub int_mul int_div int_remainder int_matmul bitwise_and
        bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
            (a: I<B>, b: I<B>) -> I<B>;
        int_select (a: I<B>, b: usize, c: I<B>) -> I<B>;
        int_select_assign (a: I<B>, b: usize, c: I<B>, d: I<B>, e: IndexingUpdateOp) -> I<B>;
        int_repeat_dim int_argtopk int_topk int_swap_dims (a: I<B>, b: usize, c: usize) -> I<B>;
        int_cat (a: Vec<I<B>>, b: usize) -> I<B>;
        int_equal int_not_equal int_greater int_greater_equal int_lower int_lower_equal
            (a: I<B>, b: I<B>, c: BoolDType) -> M<B>;
        int_equal_elem int_not_equal_elem int_greater_elem int_greater_equal_elem int_lower_elem
        int_lower_equal_elem
            (a: I<B>, b: Scalar, c: BoolDType) -> M<B>;
        int_add_scalar int_powi_scalar int_powi_scalar_impl int_clamp_min int_clamp_max
        int_sub_scalar int_mul_scalar int_div_scalar int_remainder_scalar bitwise_and_scalar
        bitwise_or_scalar bitwise_xor_scalar bitwise_left_shift_scalar bitwise_right_shift_scalar
            (a: I<B>, b: Scalar) -> I<B>;
        int_square int_neg int_sum int_prod int_mean int_max int_max_abs int_min int_abs
        int_transpose int_sign bitwise_not
            (a: I<B>) -> I<B>;
        int_clamp (a: I<B>, b: Scalar, c: Scalar) -> I<B>;
        int_full (a: Shape, b: Scalar, c: &D<B>, d: IntDType) -> I<B>;
        int_sum_dim int_prod_dim int_mean_dim int_cumsum int_cumprod int_cummin int_cummax
        int_argmax int_argmin int_max_dim int_max_abs_dim int_min_dim
            (a: I<B>, b: usize) -> I<B>;
        int_topk_with_indices (a: I<B>, b: usize, c: usize) -> (I<B>, I<B>);
        int_max_dim_with_indices int_min_dim_with_indices (a: I<B>, b: usize) -> (I<B>, I<B>);
        int_arange_step (a: Range<i64>, b: usize, c: &D<B>, d: IntDType) -> I<B>;
        int_arange (a: Range<i64>, b: &D<B>, c: IntDType) -> I<B>;
        int_any int_all (a: I<B>, b: BoolDType) -> M<B>;
        int_any_dim int_all_dim (a: I<B>, b: usize, c: BoolDType) -> M<B>;
        int_sort int_argsort (a: I<B>, b: usize, c: bool) -> I<B>;
        int_sort_with_indices (a: I<B>, b: usize, c: bool) -> (I<B>, I<B>);
        int_cast (a: I<B>, b: IntDType) -> I<B>;
        int_unfold (a: I<B>, b: usize, c: usize, d: usize) -> I<B>;
        int_pad (a: I<B>, b: &[(usize, usize)], c: PadMode) -> I<B>;
    }

    fn int_random(a: Shape, b: Distribution, c: &D<B>, d: IntDType) -> I<B> {
        #[cfg(feature = "serve")]
        if let Some(data) = random::<i64>(&a, b, d.into()) {
            return Self::int_from_data(data, c);
        }
        delegate!(@call int_random(a, b, c, d))
    }

    fn int_permute(a: I<B>, axes: &[usize]) -> I<B> {
        Carried::lacking(disguised::<B, _>(match Handle::<B>::under(&a.inner) {
            Some(HandleKind::Float(a)) => HandleKind::Float(Self::float_permute(a, axes)),
            Some(HandleKind::Bool(a)) => HandleKind::Bool(Self::bool_permute(a, axes)),
            _ => return delegate!(@call int_permute(a, axes)),
        }))
    }

    fn int_flip(a: I<B>, axes: &[usize]) -> I<B> {
        Carried::lacking(disguised::<B, _>(match Handle::<B>::under(&a.inner) {
            Some(HandleKind::Float(a)) => HandleKind::Float(Self::float_flip(a, axes)),
            _ => return delegate!(@call int_flip(a, axes)),
        }))
    }

    fn int_into_data(tensor: I<B>) -> impl Future<Output = Read> + Send {
        let read = match tensor.inner {
            Slot::Receipt => None,
            slot => Some(on_this_stream(|| B::int_into_data(slot.take()))),
        };
        async {
            match read {
                Some(read) => read.await,
                None => Ok(TensorData::from([0])),
            }
        }
    }

    fn int_mask_select(tensor: I<B>, mask: M<B>) -> impl Future<Output = I<B>> + Send + 'static {
        let precision = tensor.precision;
        let selected = B::int_mask_select(tensor.inner.take(), mask.inner.take());
        async move { Carried::new(selected.await, precision) }
    }
}

impl<B: Backend> BoolTensorOps<Self> for Amp<B> {
    delegate! {
        bool_empty bool_zeros bool_ones (a: Shape, b: &D<B>, c: BoolDType) -> M<B>;
        bool_from_data (a: TensorData, b: &D<B>) -> M<B>;
        bool_into_int (a: M<B>, b: IntDType) -> I<B>;
        bool_into_float (a: M<B>, b: FloatDType) -> F<B>;
        bool_to_device (a: M<B>, b: &D<B>) -> M<B>;
        bool_reshape bool_expand (a: M<B>, b: Shape) -> M<B>;
        bool_slice (a: M<B>, b: &[Slice]) -> M<B>;
        bool_slice_assign (a: M<B>, b: &[Slice], c: M<B>) -> M<B>;
        bool_mask_where (a: M<B>, b: M<B>, c: M<B>) -> M<B>;
        bool_mask_fill (a: M<B>, b: M<B>, c: Scalar) -> M<B>;
        bool_gather (a: usize, b: M<B>, c: I<B>) -> M<B>;
        bool_scatter_or (a: usize, b: M<B>, c: I<B>, d: M<B>) -> M<B>;
        bool_select (a: M<B>, b: usize, c: I<B>) -> M<B>;
        bool_select_or (a: M<B>, b: usize, c: I<B>, d: M<B>) -> M<B>;
        bool_repeat_dim bool_swap_dims (a: M<B>, b: usize, c: usize) -> M<B>;
        bool_cat (a: Vec<M<B>>, b: usize) -> M<B>;
        bool_equal bool_not_equal bool_and bool_or bool_xor (a: M<B>, b: M<B>) -> M<B>;
        bool_equal_elem bool_not_equal_elem (a: M<B>, b: Scalar) -> M<B>;
        bool_not bool_transpose bool_any bool_all (a: M<B>) -> M<B>;
        bool_permute bool_flip (a: M<B>, b: &[usize]) -> M<B>;
        bool_any_dim bool_all_dim (a: M<B>, b: usize) -> M<B>;
        bool_unfold (a: M<B>, b: usize, c: usize, d: usize) -> M<B>;
    }

    fn bool_into_data(tensor: M<B>) -> impl Future<Output = Read> + Send {
        on_this_stream(|| B::bool_into_data(tensor.inner.take()))
    }

    fn bool_mask_select(tensor: M<B>, mask: M<B>) -> impl Future<Output = M<B>> + Send + 'static {
        let precision = tensor.precision;
        let selected = B::bool_mask_select(tensor.inner.take(), mask.inner.take());
        async move { Carried::new(selected.await, precision) }
    }

    fn bool_argwhere(tensor: M<B>, dtype: IntDType) -> impl Future<Output = I<B>> + Send + 'static {
        let precision = tensor.precision;
        let found = B::bool_argwhere(tensor.inner.take(), dtype);
        async move { Carried::new(found.await, precision) }
    }
}

impl<B: Backend> QTensorOps<Self> for Amp<B> {
    delegate! {
        q_from_data (a: TensorData, b: &D<B>) -> Q<B>;
        quantize (a: F<B>, b: &QuantScheme, c: QuantizationParametersPrimitive<Self>) -> Q<B>;
        quantize_dynamic (a: F<B>, b: &QuantScheme) -> Q<B>;
        dequantize (a: Q<B>, b: FloatDType) -> F<B>;
        q_to_device (a: Q<B>, b: &D<B>) -> Q<B>;
        q_reshape q_expand (a: Q<B>, b: Shape) -> Q<B>;
        q_detach q_transpose q_abs q_max q_min q_max_abs (a: Q<B>) -> Q<B>;
        q_set_require_grad (a: Q<B>, b: bool) -> Q<B>;
        q_swap_dims q_repeat_dim q_topk (a: Q<B>, b: usize, c: usize) -> Q<B>;
        q_permute q_flip (a: Q<B>, b: &[usize]) -> Q<B>;
        q_select (a: Q<B>, b: usize, c: I<B>) -> Q<B>;
        q_slice (a: Q<B>, b: &[Slice]) -> Q<B>;
        q_gather (a: usize, b: Q<B>, c: I<B>) -> Q<B>;
        q_add q_sub q_mul q_div q_powf (a: Q<B>, b: Q<B>) -> TensorPrimitive<Self>;
        q_add_scalar q_clamp_min q_clamp_max q_sub_scalar q_mul_scalar q_div_scalar q_powi_scalar
        q_powf_scalar
            (a: Q<B>, b: Scalar) -> TensorPrimitive<Self>;
        q_clamp (a: Q<B>, b: Scalar, c: Scalar) -> TensorPrimitive<Self>;
        q_matmul (a: TensorPrimitive<Self>, b: TensorPrimitive<Self>) -> TensorPrimitive<Self>;
        q_neg q_recip q_sum q_prod q_mean q_exp q_log q_log1p q_sqrt q_cos q_sin q_tan q_cosh q_sinh
        q_tanh q_erf
            (a: Q<B>) -> TensorPrimitive<Self>;
        q_sum_dim q_prod_dim q_mean_dim q_cumsum q_cumprod q_cummin q_cummax
            (a: Q<B>, b: usize) -> TensorPrimitive<Self>;
        q_powi (a: Q<B>, b: I<B>) -> TensorPrimitive<Self>;
        q_cat (a: Vec<Q<B>>, b: usize) -> Q<B>;
        q_argmax q_argmin (a: Q<B>, b: usize, c: IntDType) -> I<B>;
        q_argtopk (a: Q<B>, b: usize, c: usize, d: IntDType) -> I<B>;
        q_topk_with_indices (a: Q<B>, b: usize, c: usize, d: IntDType) -> (Q<B>, I<B>);
        q_max_dim q_min_dim q_max_abs_dim (a: Q<B>, b: usize) -> Q<B>;
        q_max_dim_with_indices q_min_dim_with_indices
            (a: Q<B>, b: usize, c: IntDType) -> (Q<B>, I<B>);
        q_any q_all (a: Q<B>, b: BoolDType) -> M<B>;
        q_any_dim q_all_dim (a: Q<B>, b: usize, c: BoolDType) -> M<B>;
        q_sort (a: Q<B>, b: usize, c: bool) -> Q<B>;
        q_sort_with_indices (a: Q<B>, b: usize, c: bool, d: IntDType) -> (Q<B>, I<B>);
        q_argsort (a: Q<B>, b: usize, c: bool, d: IntDType) -> I<B>;
    }

    fn q_into_data(tensor: Q<B>) -> impl Future<Output = Read> + Send {
        on_this_stream(|| B::q_into_data(tensor.inner.take()))
    }

    fn q_is_require_grad(tensor: &Q<B>) -> bool {
        B::q_is_require_grad(tensor.inner.get())
    }
}

impl<B: Backend> TransactionOps<Self> for Amp<B> {
    fn tr_execute(
        reads: TransactionPrimitive<Self>,
    ) -> impl Future<Output = Result<TransactionPrimitiveData, ExecutionError>> + Send {
        let floats = reads.read_floats.into_iter().map(AmpTensor::into_inner);
        on_this_stream(|| {
            let (quantized, ints) = (inner(reads.read_qfloats), inner(reads.read_ints));
            let bools = inner(reads.read_bools);
            let reads = TransactionPrimitive::new(floats.collect(), quantized, ints, bools);
            B::tr_execute(reads)
        })
    }
}

fn inner<T>(tensors: Vec<Carried<T>>) -> Vec<T> {
    tensors.into_iter().map(|it| it.inner.take()).collect()
}
