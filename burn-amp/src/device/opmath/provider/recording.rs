//! Gives the second run of a block the random tensors of its first.
//!
//! Fusion may run operations in another order than the program's, and skips some. So a random operation is known by its place among those
//! that its run has registered.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use burn::backend::StreamId;
use burn::tensor::Distribution;
use burn_amp_core::extension::cube;
use burn_amp_core::lock;
use burn_amp_core::tape::OTHER_WAY;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_fusion::observer::{BlockOperations, FusionObservation, FusionObserver};
use burn_ir::{OperationIr as Op, TensorId};

use super::random::random_settings;
use crate::device::opmath::kernels::bits::Bits;
use crate::device::random::SEED_WORDS;

static RUNS: Mutex<Vec<Weak<Run>>> = Mutex::new(Vec::new());

enum Drawn {
    Whole(CubeTensor),
    Mask(Bits),
}

struct Run {
    stream: StreamId,
    /// Its tensors have the ids between these.
    start: TensorId,
    end: OnceLock<TensorId>,
    /// The results of its random operations, in the program's order.
    results: Mutex<Vec<TensorId>>,
    /// By their places among those.
    drawn: Mutex<HashMap<usize, Drawn>>,
    /// The first run, if this is the second.
    first: Option<Arc<Run>>,
}

fn next_id(device: &CubeDevice) -> TensorId {
    burn_fusion::get_client::<CubeBackend>(device).create_empty_handle()
}

impl Run {
    fn begin(device: &CubeDevice, first: Option<Arc<Self>>) -> Arc<Self> {
        static OBSERVATION: OnceLock<FusionObservation> = OnceLock::new();
        OBSERVATION.get_or_init(|| FusionObservation::new(Arc::new(Registrar)));
        let run = Arc::new(Self {
            stream: StreamId::current(),
            start: next_id(device),
            end: OnceLock::new(),
            results: Mutex::default(),
            drawn: Mutex::default(),
            first,
        });
        let mut runs = lock(&RUNS);
        runs.retain(|it| it.strong_count() > 0);
        runs.push(Arc::downgrade(&run));
        run
    }

    /// Those that `result` is a tensor of. A second run may hold the first of a block inside it.
    fn around(result: TensorId) -> Vec<Arc<Self>> {
        let mut runs: Vec<_> = lock(&RUNS).iter().filter_map(Weak::upgrade).collect();
        runs.retain(|it| it.start < result && it.end.get().is_none_or(|end| result < *end));
        runs
    }

    fn place_of(&self, result: TensorId) -> Option<usize> {
        lock(&self.results).binary_search(&result).ok()
    }
}

/// The random tensors of a first run on this thread. One of zeros and ones is kept as bits.
pub struct Recording(CubeDevice, Arc<Run>);

impl Recording {
    pub fn begin(device: &CubeDevice) -> Self {
        Self(device.clone(), Run::begin(device, None))
    }

    pub fn end(&self) {
        self.1.end.get_or_init(|| next_id(&self.0));
    }

    pub fn replay<T>(self, block: impl FnOnce() -> T) -> T {
        let second = Self(self.0.clone(), Run::begin(&self.0, Some(self.1.clone())));
        let output = block();
        second.end();
        // This waits until Fusion's thread has registered the operations, and runs none of them.
        let draws = || [&self, &second].map(|it| lock(&it.1.results).len());
        if let Ok([before, now]) = burn_fusion::get_client::<CubeBackend>(&self.0).run(draws) {
            assert!(before == now, "{OTHER_WAY}");
        }
        // This entry holds both runs until Fusion has come past their operations.
        let Self(device, run) = second;
        _ = cube::make("burn_amp::replayed", &device, Vec::new(), move || {
            let _held = &run;
            Ok(Vec::new())
        });
        output
    }
}

struct Registrar;

impl FusionObserver for Registrar {
    fn registered(&self, op: &Op) {
        if random_settings(op).is_some_and(|it| it != SEED_WORDS)
            && let Some(result) = op.outputs().next()
        {
            for run in Run::around(result.id)
                .iter()
                .filter(|it| it.stream == StreamId::current())
            {
                lock(&run.results).push(result.id);
            }
        }
    }

    fn block_starts(&self, _: BlockOperations<'_>) {}

    fn block_ran(&self) {}
}

/// The values for the `result` of a random operation, if that is in a second run.
pub fn repeated(result: TensorId) -> Option<CubeTensor> {
    Run::around(result).iter().find_map(|run| {
        let drawn = lock(&run.first.as_ref()?.drawn).remove(&run.place_of(result)?);
        Some(match drawn? {
            Drawn::Whole(values) => values,
            Drawn::Mask(bits) => bits.unpacked(),
        })
    })
}

/// Keeps the `values` for the `result` of a random operation, if that is in a first run.
pub fn keep(result: TensorId, distribution: Distribution, values: &CubeTensor) {
    for run in Run::around(result).iter().filter(|it| it.first.is_none()) {
        if let Some(place) = run.place_of(result) {
            let is_mask = matches!(distribution, Distribution::Bernoulli(_));
            let bits = is_mask.then(|| Bits::of(values)).flatten();
            lock(&run.drawn).insert(
                place,
                bits.map_or_else(|| Drawn::Whole(values.clone()), Drawn::Mask),
            );
        }
    }
}
