//! Turns a segment's operations into nodes that compute in f32, with the casts that [`Rounding`] asks for.

use std::collections::{HashMap, HashSet};

use burn::tensor::{BoolStore, DType};
use burn_ir::{
    BaseOperationIr as Base, CastOpIr, CustomOpIr, IntOperationIr, IrVisitorMut, MaskFillOpIr,
    ModuleOperationIr as Layer, NumericOperationIr as Numeric, OperationIr as Op, ScalarIr,
    ScalarOpIr, TensorId, TensorIr, TensorStatus, UnaryOpIr,
};

use super::kinds::{Kind, ONE, has_half, is_dense_conv_gradient, is_half, kind};
use super::rounding::{Circumstances, Rounding};

/// Ids from here on are ours, among the relative ids and among the real ones.
const FIRST_OWN_ID: u64 = 1 << 62;
/// The relative ids and the values of the scalars that guard a divisor. A compiler may drop a test for infinity itself.
pub const NEARLY_INFINITE: (u64, f64) = (FIRST_OWN_ID, 1e38);
pub const NAN: (u64, f64) = (FIRST_OWN_ID + 1, f64::NAN);
/// The relative id and the value of a factor of one. It is given at run time, so that the compiler cannot drop the multiplication.
pub const UNITY: (u64, f64) = (FIRST_OWN_ID + 2, 1.0);

/// How a node runs when no fused kernel has it.
#[derive(Clone, Debug)]
pub enum Work {
    /// As Burn runs the segment's operation with this index, but on the node's tensors.
    Burns(usize),
    /// As [`Self::Burns`], for an operation that would then make a half tensor. A fuser makes it in f32.
    BurnsInHalf(usize),
    /// The product with this index, through a kernel that sums in f32.
    Product(usize),
    /// Its input, in the type of its output.
    Cast,
    /// Its inputs are the terms, or their two factors. Its outputs are the result in f32 and in half.
    Sum { axes: Vec<usize>, is_mean: bool },
    /// It is always fused.
    Guard,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub work: Work,
}

/// A tensor that only a plan knows.
pub struct OwnTensor {
    pub id: TensorId,
    pub dtype: DType,
    /// The tensor of the program whose shape it has.
    pub like: TensorId,
}

/// Calls the closure for each of an operation's tensors.
pub struct EachTensor<F>(pub F);

impl<F: FnMut(&mut TensorIr)> IrVisitorMut for EachTensor<F> {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        self.0(tensor);
    }
}

fn as_input(tensor: &TensorIr) -> TensorIr {
    let mut input = tensor.clone();
    input.status = TensorStatus::ReadOnly;
    input
}

fn as_output(tensor: &TensorIr) -> TensorIr {
    TensorIr::uninit(tensor.id, tensor.shape.clone(), tensor.dtype)
}

/// Collects the nodes of one segment.
#[derive(Default)]
pub struct Rewriter {
    pub own: Vec<OwnTensor>,
    /// The f32 value of each wide tensor.
    wide: HashMap<TensorId, TensorIr>,
    /// The factors of each wide product of two tensors of one shape. Its sum, as in the gradient of a norm's gain, needs no copy of it.
    factors: HashMap<TensorId, Vec<TensorIr>>,
    nodes: Vec<Node>,
    /// Whether the device's compiler may drop a cast to half that a cast back follows.
    pub drops_roundings: bool,
    /// The results of the nodes so far.
    written: HashSet<TensorId>,
}

impl Rewriter {
    fn fresh(&mut self, like: &TensorIr, dtype: DType) -> TensorIr {
        let id = TensorId::new(FIRST_OWN_ID + self.own.len() as u64);
        let tensor = TensorIr::uninit(id, like.shape.clone(), dtype);
        let like = like.id;
        self.own.push(OwnTensor { id, dtype, like });
        tensor
    }

    /// Gives `tensor` an f32 value, which is yet to be written.
    pub fn make_wide(&mut self, tensor: &TensorIr) -> TensorIr {
        let wide = self.fresh(tensor, DType::F32);
        self.wide.insert(tensor.id, wide.clone());
        wide
    }

    pub fn wide_id(&self, id: TensorId) -> Option<TensorId> {
        self.wide.get(&id).map(|it| it.id)
    }

    /// The nodes since the last call, in order, without those that `survivors` do not need.
    pub fn take_nodes(&mut self, survivors: &HashSet<TensorId>) -> Vec<Node> {
        let (mut needed, mut nodes) = (survivors.clone(), Vec::new());
        for node in self.nodes.drain(..).rev() {
            // A random operation moves the generator on.
            let has_effect = matches!(node.work, Work::Burns(_))
                && (matches!(node.op, Op::Custom(_) | Op::Distributed(_))
                    || super::random::random_settings(&node.op).is_some());
            if has_effect || node.op.outputs().any(|it| needed.contains(&it.id)) {
                needed.extend(node.op.inputs().map(|it| it.id));
                nodes.push(node);
            }
        }
        nodes.reverse();
        nodes
    }

    fn push(&mut self, op: Op, work: Work) {
        self.written.extend(op.outputs().map(|it| it.id));
        self.nodes.push(Node { op, work });
    }

    /// `half` times one, in its own type. This makes a kernel round a value that it has just computed, before it casts it back to f32.
    /// Outside a fused kernel the value is in memory and so rounded already, and the node only passes it on.
    fn pinned(&mut self, half: &TensorIr) -> TensorIr {
        let out = self.fresh(half, half.dtype);
        let product = Numeric::MulScalar(ScalarOpIr {
            lhs: as_input(half),
            rhs: ScalarIr::UInt(UNITY.0),
            out: out.clone(),
        });
        self.push(Op::NumericFloat(half.dtype, product), Work::Cast);
        out
    }

    fn cast(&mut self, input: &TensorIr, out: &TensorIr) {
        let comes_back = is_half(input) && !is_half(out) && self.written.contains(&input.id);
        let input = match comes_back && self.drops_roundings {
            true => self.pinned(input),
            false => input.clone(),
        };
        let (input, out) = (as_input(&input), as_output(out));
        let cast = Base::Cast(CastOpIr { input, out });
        self.push(Op::BaseFloat(cast), Work::Cast);
    }

    /// The value of `tensor` in the type that it is at hand in.
    fn value(&self, tensor: &TensorIr) -> TensorIr {
        as_input(self.wide.get(&tensor.id).unwrap_or(tensor))
    }

    /// Each reader gets a cast of its own, so that it stays in registers.
    fn value_in_f32(&mut self, tensor: &TensorIr) -> TensorIr {
        let value = self.value(tensor);
        if !is_half(&value) {
            return value;
        }
        let widened = self.fresh(tensor, DType::F32);
        self.cast(&value, &widened);
        as_input(&widened)
    }

    /// NaN in place of infinity, so that the quotient is not finite either.
    fn guarded(&mut self, tensor: &TensorIr) -> TensorIr {
        let value = self.value_in_f32(tensor);
        let [size, out] = [(); 2].map(|()| self.fresh(tensor, DType::F32));
        let mask = self.fresh(tensor, DType::Bool(BoolStore::U32));
        let abs = Numeric::Abs(UnaryOpIr {
            input: value.clone(),
            out: size.clone(),
        });
        let is_infinite = Numeric::GreaterElem(ScalarOpIr {
            lhs: as_input(&size),
            rhs: ScalarIr::UInt(NEARLY_INFINITE.0),
            out: mask.clone(),
        });
        let fill = Base::MaskFill(MaskFillOpIr {
            tensor: value,
            mask: as_input(&mask),
            value: ScalarIr::UInt(NAN.0),
            out: out.clone(),
        });
        self.push(Op::NumericFloat(DType::F32, abs), Work::Guard);
        self.push(Op::NumericFloat(DType::F32, is_infinite), Work::Guard);
        self.push(Op::BaseFloat(fill), Work::Guard);
        as_input(&out)
    }

    /// Adds the operation with the index `at`.
    pub fn add(&mut self, at: usize, op: &Op, rounding: &Rounding, given: &Circumstances) {
        if !has_half(op) && !is_dense_conv_gradient(op) {
            return self.push(op.clone(), Work::Burns(at));
        }
        if let Op::NumericFloat(_, Numeric::Mul(it)) = op
            && it.lhs.shape == it.rhs.shape
            && rounding.is_wide(it.out.id)
        {
            let factors = [&it.lhs, &it.rhs].map(|it| self.value(it));
            self.factors.insert(it.out.id, factors.into());
        }
        let reads_wide = op.inputs().any(|it| rounding.is_wide(it.id));
        match kind(op) {
            Kind::Product => self.push(op.clone(), Work::Product(at)),
            Kind::Cast => self.add_copy(op, rounding),
            Kind::Sum if changes_nothing(op) => self.add_copy(op, rounding),
            Kind::Sum if let Some(sum) = sum_over_axes(op) => self.add_sum(op, sum),
            Kind::View if reads_wide => {
                // In half it is a view too, which saves a cast.
                self.push(op.clone(), Work::Burns(at));
                self.add_in_f32(at, op, rounding, None);
            }
            kind @ (Kind::Move | Kind::Sum | Kind::Arithmetic)
                if reads_wide || kind != Kind::Move =>
            {
                let exposed = rounding.to_guard(op, given).filter(|_| kind != Kind::Move);
                for (wide, half) in self.add_in_f32(at, op, rounding, exposed) {
                    self.cast(&wide, &half);
                }
            }
            _ => self.push(op.clone(), Work::Burns(at)),
        }
    }

    /// For an operation whose result has the values of its one input.
    fn add_copy(&mut self, op: &Op, rounding: &Rounding) {
        for (input, out) in op.inputs().zip(op.outputs()) {
            let value = self.value(input);
            self.cast(&value, out);
            if rounding.is_wide(out.id) {
                let wide = self.make_wide(out);
                self.cast(&value, &wide);
            }
        }
    }

    fn add_sum(&mut self, op: &Op, (input, work): (&TensorIr, Work)) {
        for out in op.outputs() {
            let outputs = [self.make_wide(out), out.clone()];
            let inputs = self.factors.get(&input.id).cloned();
            let inputs = inputs.unwrap_or_else(|| vec![self.value(input)]);
            let sum = CustomOpIr::new("sum", &inputs, &outputs);
            self.push(Op::Custom(sum), work.clone());
        }
    }

    /// Returns each half result after its f32 value.
    fn add_in_f32(
        &mut self,
        at: usize,
        op: &Op,
        rounding: &Rounding,
        exposed: Option<&TensorIr>,
    ) -> Vec<(TensorIr, TensorIr)> {
        let (mut stand_ins, mut results) = (HashMap::new(), Vec::new());
        stand_ins.extend(exposed.map(|it| (it.id, self.guarded(it))));
        for input in op.inputs().filter(|it| is_half(it)) {
            let entry = stand_ins.entry(input.id);
            entry.or_insert_with(|| self.value_in_f32(input));
        }
        for out in op.outputs().filter(|it| is_half(it)) {
            let wide = match rounding.is_wide(out.id) {
                true => self.make_wide(out),
                false => self.fresh(out, DType::F32),
            };
            stand_ins.insert(out.id, wide.clone());
            results.push((wide, out.clone()));
        }

        let mut op = op.clone();
        op.visit_mut(&mut EachTensor(|tensor: &mut TensorIr| {
            if let Some(stand_in) = stand_ins.get(&tensor.id) {
                tensor.clone_from(stand_in);
            }
        }));
        if let Op::Float(dtype, _) | Op::NumericFloat(dtype, _) = &mut op {
            *dtype = DType::F32;
        }
        let work = match op {
            Op::NumericFloat(_, Numeric::Full(_)) | Op::Int(IntOperationIr::IntoFloat(_)) => {
                Work::BurnsInHalf(at)
            }
            _ => Work::Burns(at),
        };
        self.push(op, work);
        results
    }
}

/// Burn's backward pass of a sum first sums along the axis that has already gone.
fn changes_nothing(op: &Op) -> bool {
    matches!(op, Op::NumericFloat(_, Numeric::SumDim(it)) if it.input.shape[it.axis] == ONE)
}

/// The input and the work of a sum that no fuser takes. Burn's own would need an f32 copy of a half input.
fn sum_over_axes(op: &Op) -> Option<(&TensorIr, Work)> {
    let all = |tensor: &TensorIr| 0..tensor.shape.num_dims();
    let but_channels = |tensor: &TensorIr| all(tensor).filter(|axis| *axis != 1).collect();
    let (input, axes) = match op {
        Op::NumericFloat(_, Numeric::Sum(it) | Numeric::Mean(it)) => {
            (&it.input, all(&it.input).collect())
        }
        Op::NumericFloat(_, Numeric::SumDims(it)) => (&it.input, it.axes.clone()),
        Op::Module(Layer::Conv1dBiasBackward(it)) => (&it.output_grad, but_channels(&it.x)),
        Op::Module(Layer::Conv2dBiasBackward(it)) => (&it.output_grad, but_channels(&it.x)),
        Op::Module(Layer::Conv3dBiasBackward(it)) => (&it.output_grad, but_channels(&it.x)),
        _ => return None,
    };
    let is_mean = matches!(op, Op::NumericFloat(_, Numeric::Mean(_)));
    Some((input, Work::Sum { axes, is_mean }))
}
