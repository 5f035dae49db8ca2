use super::*;

impl<B: Backend> FloatTensorOps<Self> for Amp<B> {
    delegate! {
        float_from_data (a: TensorData, b: &D<B>) -> F<B>;
        float_zeros (a: Shape, b: &D<B>, c: FloatDType) -> F<B>;
        float_full (a: Shape, b: Scalar, c: &D<B>, d: FloatDType) -> F<B>;
        float_into_int (a: F<B>, b: IntDType) -> I<B>;
        float_repeat_dim float_swap_dims float_topk (a: F<B>, b: usize, c: usize) -> F<B>;
        float_add float_sub float_mul float_div float_remainder float_powf float_hypot
        float_atan2
            (a: F<B>, b: F<B>) -> F<B>;
        float_add_scalar float_clamp_min float_clamp_max float_sub_scalar float_mul_scalar
        float_div_scalar float_remainder_scalar float_powi_scalar float_powi_scalar_impl
        float_powf_scalar float_powf_scalar_impl
            (a: F<B>, b: Scalar) -> F<B>;
        float_clamp (a: F<B>, b: Scalar, c: Scalar) -> F<B>;
        float_cross (a: F<B>, b: F<B>, c: usize) -> F<B>;
        float_neg float_recip float_transpose float_detach float_sum float_prod float_mean float_exp
        float_log float_log1p float_sqrt float_abs float_cos float_sin float_tan float_cosh
        float_sinh float_tanh float_acos float_acosh float_asin float_asinh float_atan float_atanh
        float_round float_floor float_ceil float_trunc float_erf float_max float_min float_max_abs
        float_sign
            (a: F<B>) -> F<B>;
        float_permute float_flip float_sum_dims (a: F<B>, b: &[usize]) -> F<B>;
        float_reshape float_expand (a: F<B>, b: Shape) -> F<B>;
        float_gather (a: usize, b: F<B>, c: I<B>) -> F<B>;
        float_scatter (a: usize, b: F<B>, c: I<B>, d: F<B>, e: IndexingUpdateOp) -> F<B>;
        float_scatter_nd (a: F<B>, b: I<B>, c: F<B>, d: IndexingUpdateOp) -> F<B>;
        float_gather_nd float_powi (a: F<B>, b: I<B>) -> F<B>;
        float_select (a: F<B>, b: usize, c: I<B>) -> F<B>;
        float_select_assign (a: F<B>, b: usize, c: I<B>, d: F<B>, e: IndexingUpdateOp) -> F<B>;
        float_slice (a: F<B>, b: &[Slice]) -> F<B>;
        float_slice_assign (a: F<B>, b: &[Slice], c: F<B>) -> F<B>;
        float_mask_where (a: F<B>, b: M<B>, c: F<B>) -> F<B>;
        float_mask_fill (a: F<B>, b: M<B>, c: Scalar) -> F<B>;
        float_equal float_not_equal float_greater float_greater_equal float_lower float_lower_equal
            (a: F<B>, b: F<B>, c: BoolDType) -> M<B>;
        float_equal_elem float_not_equal_elem float_greater_elem float_greater_equal_elem
        float_lower_elem float_lower_equal_elem
            (a: F<B>, b: Scalar, c: BoolDType) -> M<B>;
        float_set_require_grad (a: F<B>, b: bool) -> F<B>;
        float_sum_dim float_prod_dim float_mean_dim float_cumsum float_cumprod float_cummin
        float_cummax float_max_dim float_min_dim float_max_abs_dim
            (a: F<B>, b: usize) -> F<B>;
        float_cat (a: Vec<F<B>>, b: usize) -> F<B>;
        float_argmax float_argmin (a: F<B>, b: usize, c: IntDType) -> I<B>;
        float_argtopk (a: F<B>, b: usize, c: usize, d: IntDType) -> I<B>;
        float_topk_with_indices (a: F<B>, b: usize, c: usize, d: IntDType) -> (F<B>, I<B>);
        float_max_dim_with_indices float_min_dim_with_indices
            (a: F<B>, b: usize, c: IntDType) -> (F<B>, I<B>);
        float_any float_all float_is_nan float_is_inf (a: F<B>, b: BoolDType) -> M<B>;
        float_any_dim float_all_dim (a: F<B>, b: usize, c: BoolDType) -> M<B>;
        float_sort (a: F<B>, b: usize, c: bool) -> F<B>;
        float_sort_with_indices (a: F<B>, b: usize, c: bool, d: IntDType) -> (F<B>, I<B>);
        float_argsort (a: F<B>, b: usize, c: bool, d: IntDType) -> I<B>;
        float_grid_sample_2d (a: F<B>, b: F<B>, c: GridSampleOptions) -> F<B>;
        float_unfold (a: F<B>, b: usize, c: usize, d: usize) -> F<B>;
        float_pad (a: F<B>, b: &[(usize, usize)], c: PadMode) -> F<B>;
    }

    fn float_ones(a: Shape, b: &D<B>, c: FloatDType) -> F<B> {
        let may_be_seed = b.precision == Precision::F16 && a.num_elements() == 1;
        let mut ones: F<B> = delegate!(@call float_ones(a, b, c));
        if may_be_seed {
            ones.mark.descent = Descent::One;
        }
        ones
    }

    fn float_random(a: Shape, b: Distribution, c: &D<B>, d: FloatDType) -> F<B> {
        #[cfg(feature = "serve")]
        if let Some(data) = random::<f32>(&a, b, d.into()) {
            return Self::float_from_data(data, c);
        }
        delegate!(@call float_random(a, b, c, d))
    }

    fn float_empty(a: Shape, b: &D<B>, c: FloatDType) -> F<B> {
        // What fresh memory holds would look like a bad input.
        #[cfg(feature = "serve")]
        if super::super::watch::is_on() {
            return Self::float_zeros(a, b, c);
        }
        delegate!(@call float_empty(a, b, c))
    }

    fn float_matmul(a: F<B>, b: F<B>) -> F<B> {
        let has_empty_batch = |it: &F<B>| it.shape().iter().rev().skip(2).any(|len| *len == 0);
        match [&a, &b].map(|it| Handle::<B>::under(&it.stored)) {
            [Some(HandleKind::Int(a)), Some(HandleKind::Int(b))] => {
                AmpTensor::lacking(disguised::<B, _>(HandleKind::Int(Self::int_matmul(a, b))))
            }
            _ => guarded::<B, _>(|| {
                if !has_empty_batch(&a) && !has_empty_batch(&b) {
                    return delegate!(@call float_matmul(a, b));
                }
                // Burn's CPU backend would end the process.
                let (mut shape, right, rows) = (a.shape(), b.shape(), a.rank() - 2);
                (0..rows)
                    .for_each(|at| shape[at] = if shape[at] == 1 { right[at] } else { shape[at] });
                shape[rows + 1] = right[rows + 1];
                Self::float_reshape(if has_empty_batch(&a) { a } else { b }, shape)
            }),
        }
    }

    fn float_into_data(tensor: F<B>) -> impl Future<Output = Read> + Send {
        on_this_stream(|| B::float_into_data(tensor.into_inner()))
    }

    fn float_cast(tensor: F<B>, dtype: FloatDType) -> F<B> {
        delegate!(@watched float_cast(tensor, dtype) {
            let mark = tensor.mark.passed_on(Form::Plain);
            AmpTensor::<B>::new(tensor.stored_as(dtype.into()), mark)
        })
    }

    fn float_to_device(tensor: F<B>, device: &D<B>) -> F<B> {
        guarded::<B, _>(|| {
            let (mut mark, casts_alike) = (tensor.mark, tensor.mark.precision == device.precision);
            let stored = if casts_alike {
                tensor.stored.take()
            } else {
                mark = Mark::new(device.precision, Form::Plain, mark.depth);
                tensor.into_inner()
            };
            AmpTensor::new(B::float_to_device(stored, &device.inner), mark)
        })
    }

    fn float_mask_select(tensor: F<B>, mask: M<B>) -> impl Future<Output = F<B>> + Send + 'static {
        let mark = tensor.mark.passed_on(tensor.mark.form);
        let selected = B::float_mask_select(tensor.stored.take(), mask.inner.take());
        async move { AmpTensor::new(selected.await, mark) }
    }

    fn float_is_require_grad(tensor: &F<B>) -> bool {
        B::float_is_require_grad(tensor.stored.get())
    }
}

impl<B: Backend> ActivationOps<Self> for Amp<B> {
    delegate! {
        leaky_relu (a: F<B>, b: Scalar) -> F<B>;
        relu gelu sigmoid log_sigmoid (a: F<B>) -> F<B>;
        relu_backward prelu gelu_backward sigmoid_backward log_sigmoid_backward
            (a: F<B>, b: F<B>) -> F<B>;
        hard_sigmoid (a: F<B>, b: Scalar, c: Scalar) -> F<B>;
        softmax log_softmax softmin (a: F<B>, b: usize) -> F<B>;
    }
}
