//! The operations that some code gives to Fusion, in a form that is the same whenever the code does the same.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use burn::backend::StreamId;
use burn_amp_core::extension::cube::{self, Buffers};
use burn_amp_core::extension::settings::{Settings, noting};
use burn_amp_core::extension::{Fallible, Spec, Tensors};
use burn_amp_core::lock;
use burn_cubecl::CubeDevice;
use burn_fusion::observer::{BlockOperations, FusionObservation, FusionObserver};
use burn_ir::{IrVisitorMut, OperationIr as Op, TensorId, TensorIr, TensorStatus};

use super::opmath::random_settings;

const OPENING: &str = "burn_amp::trace";

#[derive(Default)]
pub struct Trace {
    /// Each one's name, and the hash of all that describes it.
    operations: Vec<(String, u64)>,
    /// Those of our own operations.
    settings: Vec<Settings>,
    /// The first tensor that was made from the host's data.
    pub upload: Option<Spec>,
    pub random_operations: u32,
}

impl Trace {
    /// Runs `code` on the tensors that `make` gives, which count as the same in every trace. Any older tensor counts as itself.
    pub fn of<T>(
        device: &CubeDevice,
        (specs, make): (
            Vec<Spec>,
            impl Fn() -> Fallible<Buffers> + Send + Sync + 'static,
        ),
        code: impl FnOnce(Tensors) -> T,
    ) -> Fallible<(Self, T)> {
        let tracer = Arc::new(Tracer(StreamId::current(), Mutex::default()));
        let _observation = FusionObservation::new(tracer.clone());
        let tensors = cube::make(OPENING, device, specs, make)?;
        let (settings, output) = noting(|| code(tensors));
        cube::drain(device)?;
        let state = lock(&tracer.1).take();
        let trace = state.map(|it| it.trace).unwrap_or_default();
        Ok((Self { settings, ..trace }, output))
    }

    /// Where `later` first departs from it, in words.
    pub fn difference(&self, later: &Self) -> Option<String> {
        let (ours, theirs) = (&self.operations, &later.operations);
        let Some(at) =
            (0..ours.len().max(theirs.len())).find(|at| ours.get(*at) != theirs.get(*at))
        else {
            let mut pairs = self.settings.iter().zip(&later.settings);
            let ((name, _), _) = pairs.find(|(before, now)| before != now)?;
            return Some(format!("`{name}` has other settings"));
        };
        let [before, now] = [ours, theirs].map(|it| it.get(at).map_or("the end", |it| &it.0));
        let number = at + 1;
        Some(match before == now {
            true => format!("operation {number}, {now}, has another number, shape or operand"),
            false => format!("operation {number} was {before}, and is now {now}"),
        })
    }
}

struct Tracer(StreamId, Mutex<Option<State>>);

struct State {
    /// Fusion has one for each device.
    thread: ThreadId,
    first_id: TensorId,
    /// Numbers the tensors from there on as they appear.
    numbers: HashMap<TensorId, u64>,
    trace: Trace,
}

impl IrVisitorMut for State {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        tensor.status = TensorStatus::ReadOnly;
        if tensor.id >= self.first_id {
            let next = u64::MAX - self.numbers.len() as u64;
            tensor.id = TensorId::new(*self.numbers.entry(tensor.id).or_insert(next));
        }
    }
}

impl FusionObserver for Tracer {
    fn registered(&self, op: &Op) {
        if StreamId::current() != self.0 || matches!(op, Op::Drop(_)) {
            return;
        }
        let (mut state, thread) = (lock(&self.1), std::thread::current().id());
        if let Op::Custom(opening) = op
            && opening.id == OPENING
        {
            let state = state.insert(State {
                thread,
                first_id: opening.outputs[0].id,
                numbers: HashMap::new(),
                trace: Trace::default(),
            });
            return op.clone().visit_mut(state);
        }
        let Some(state) = state.as_mut().filter(|it| it.thread == thread) else {
            return;
        };
        let mut op = op.clone();
        op.visit_mut(state);
        let trace = &mut state.trace;
        if let Op::Init(it) = &op {
            trace
                .upload
                .get_or_insert((it.out.shape.clone(), it.out.dtype));
        }
        trace.random_operations += u32::from(random_settings(&op).is_some());
        // Burn's own hash leaves some numbers out.
        let (text, mut hasher) = (format!("{op:?}"), DefaultHasher::new());
        text.hash(&mut hasher);
        trace.operations.push((name(&op, &text), hasher.finish()));
    }

    fn block_starts(&self, _: BlockOperations<'_>) {}

    fn block_ran(&self) {}
}

/// The innermost variant in a `text` such as `NumericFloat(F32, Add(BinaryOpIr { .. }))`.
fn name(op: &Op, text: &str) -> String {
    if let Op::Custom(it) = op {
        return format!("`{}`", it.id);
    }
    let head = text.split('{').next().unwrap_or(text);
    let variant = head.rsplit(['(', ',']).nth(1).unwrap_or(head);
    format!("`{}`", variant.trim())
}
