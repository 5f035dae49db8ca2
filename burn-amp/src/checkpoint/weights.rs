//! A module's weights on their way into a checkpoint and out of it, one at a time. They have the names and the layouts of Burn's records.

use std::collections::HashMap;
use std::sync::Arc;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Device, Int, Shape, Tensor, TensorData};
use burn_amp_core::extension::plain;
use burn_pack::Tensor as Stored;

use super::file::Problem;
use super::frozen::{Mark, Marks};
use crate::device::queue::verify;
use crate::device::tensor::{cast, device_of, for_half_module, make_room};
use crate::error::{Error, Result};
use crate::notice::abridged;
use crate::params::walk::{self, Path, Tracking};
use crate::params::{Masters, Upload};

/// The tensors of `module`. With `masters` it is a working copy, and they are in f32.
pub fn stored(module: &impl Module, masters: Option<&Masters>) -> Vec<Stored> {
    let mut collect = Collect {
        path: Path::default(),
        masters: masters.cloned().map(Arc::new),
        tensors: Vec::new(),
    };
    // `valid` takes in the updates of running states that are still pending.
    module.valid().visit(&mut collect);
    collect.tensors
}

struct Collect {
    path: Path,
    masters: Option<Arc<Masters>>,
    tensors: Vec<Stored>,
}

impl Collect {
    /// For what is small, or has a size that only its data tell.
    fn now(&mut self, id: ParamId, data: TensorData) {
        let ((bytes, shape, dtype), name) = (data.into_parts(), self.path.as_str().to_owned());
        self.tensors
            .push(Stored::new(name, dtype, shape, Some(id.val()), bytes));
    }
}

impl ModuleVisitor for Collect {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.enter(name);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let saved = param.transform_for_save().val();
        let (shape, mut dtype) = (saved.shape(), saved.dtype());
        if !dtype.is_float() {
            return self.now(param.id, saved.into_data());
        }
        let masters = self.masters.clone();
        if masters.is_some() {
            dtype = DType::F32;
        }
        let ((id, value, layout), len) =
            (param.clone().consume(), shape.num_elements() * dtype.size());
        let bytes = move || {
            let read = |value| layout.on_save(Tensor::from_dispatch(value)).try_into_data();
            let value = value.clone().into_dispatch();
            let data = match &masters {
                Some(masters) => masters.peek(id, value, read),
                None => Ok(read(value)),
            };
            let data = data.and_then(|data| Ok(data?));
            let data = data.map_err(|error| burn_pack::Error::IoError(error.to_string()))?;
            Ok(data.into_parts().0)
        };
        let name = self.path.as_str().to_owned();
        self.tensors.push(Stored::deferred(
            name,
            dtype,
            shape,
            Some(id.val()),
            len,
            bytes,
        ));
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.now(param.id, param.transform_for_save().val().into_data());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.now(param.id, param.transform_for_save().val().into_data());
    }
}

/// Tells from its path which half type a weight of a working copy has, if any.
pub type Halves<'a> = &'a dyn Fn(&str) -> Option<DType>;

/// `module` with the `saved` tensors and their ids. With `halves` it is a working copy, whose masters stay in the file. The `frozen`
/// weights stay as they are, with the masters that they have `now`.
pub fn load<M: Module>(
    module: M,
    (saved, frozen): (Vec<Stored>, Marks),
    now: &Masters,
    halves: Option<Halves>,
) -> Result<(M, Masters), Problem> {
    let ties = check_ties(&module, &saved);
    let mut load = Load {
        path: Path::default(),
        saved: saved.into_iter().map(|it| (it.name.clone(), it)).collect(),
        frozen,
        now,
        changed: Vec::new(),
        halves,
        leaves: HashMap::new(),
        masters: Masters::default(),
        misfits: Vec::new(),
        failure: None,
        unverified: Vec::new(),
        unverified_elements: 0,
    };
    let module = module.map(&mut load);
    let verified = load.verify();
    load.or_fail(verified);
    let mut unused: Vec<_> = load
        .saved
        .keys()
        .chain(load.frozen.keys())
        .map(|path| format!("this model has no `{path}`"))
        .collect();
    unused.sort_unstable();
    load.misfits.extend(unused);
    if !load.misfits.is_empty() {
        return Err(format!("it is from another model: {}", abridged(&load.misfits)).into());
    }
    ties?;
    if !load.changed.is_empty() {
        return Err(format!(
            "it has left out the frozen weights, and this model's are not those that the run had: {}. Load the same pretrained \
             weights in the same type first, into a model with autodiff",
            abridged(&load.changed)
        )
        .into());
    }
    load.failure
        .map_or(Ok((module, load.masters)), |error| Err(error.into()))
}

struct Load<'a> {
    path: Path,
    /// Those that have found no place yet.
    saved: HashMap<String, Stored>,
    frozen: Marks,
    now: &'a Masters,
    /// The frozen weights that do not have their marks.
    changed: Vec<String>,
    halves: Option<Halves<'a>>,
    /// The places of a working copy's tied parameter share one.
    leaves: HashMap<ParamId, DispatchTensor>,
    masters: Masters,
    misfits: Vec<String>,
    failure: Option<Error>,
    /// The latest weights, which the device may not have had the memory for.
    unverified: Vec<DispatchTensor>,
    unverified_elements: usize,
}

/// To verify is to wait for Burn's threads, so small weights share that.
const MOST_UNVERIFIED: usize = 1 << 16;

fn upload<const D: usize, K: Basic>(stored: &Stored, device: &Device) -> Result<Tensor<D, K>> {
    make_room(&stored.shape, device);
    let bytes = stored.to_bytes().map_err(Error::record)?;
    let data = TensorData::from_bytes(bytes, stored.shape.clone(), stored.dtype);
    Ok(Tensor::from_data(data, (device, stored.dtype)))
}

impl Load<'_> {
    /// The tensor for the current place and its id, if it fits and all has gone well so far.
    fn take(&mut self, shape: Shape) -> Option<(Stored, ParamId)> {
        let path = self.path.as_str();
        let Some(stored) = self.saved.remove(path) else {
            self.misfits.push(format!("the file has no `{path}`"));
            return None;
        };
        self.expect_shape(&stored.shape, &shape);
        let id = stored.param_id.map_or_else(ParamId::new, ParamId::from);
        (self.misfits.is_empty() && self.failure.is_none()).then_some((stored, id))
    }

    fn expect_shape(&mut self, there: &[usize], here: &[usize]) {
        if there != here {
            let path = self.path.as_str();
            self.misfits.push(format!(
                "`{path}` has the shape {there:?} in the file and {here:?} in this model"
            ));
        }
    }

    /// Keeps a weight that the file has only this `mark` of.
    fn keep<const D: usize>(&mut self, param: &Param<Tensor<D>>, mark: Mark) -> Result<()> {
        self.expect_shape(&mark.shape, &param.dims());
        if self.misfits.is_empty() && Mark::of(param, self.now)? != mark {
            self.changed.push(format!("`{}`", self.path.as_str()));
        }
        self.masters.adopt(param.id, self.now, plain(&param.base()))
    }

    fn or_fail<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.failure = Some(error)).ok()
    }

    /// The value that the module gets. `fetch` gives it as it was saved.
    fn narrowed(&mut self, id: ParamId, fetch: impl Upload) -> Result<DispatchTensor> {
        let half = self.halves.and_then(|halves| halves(self.path.as_str()));
        let fetch = move || {
            fetch().map(|it| {
                if half.is_some() {
                    for_half_module(it)
                } else {
                    it
                }
            })
        };
        let mut value = fetch()?;
        if !value.dtype().is_float() {
            return Ok(value);
        }
        if self.halves.is_some() {
            value = cast(value, half.unwrap_or(DType::F32));
            if half.is_some() {
                self.masters
                    .set_in_file(id, move || Ok(cast(fetch()?, DType::F32)));
            }
        }
        if value.shape().num_elements() > 0 {
            if self
                .unverified
                .first()
                .is_some_and(|it| it.device() != value.device())
            {
                self.verify()?;
            }
            self.unverified_elements += value.shape().num_elements();
            self.unverified.push(value.clone());
        }
        if self.unverified_elements >= MOST_UNVERIFIED {
            self.verify()?;
        }
        Ok(value)
    }

    fn verify(&mut self) -> Result<()> {
        let (tensors, _) = (
            std::mem::take(&mut self.unverified),
            std::mem::take(&mut self.unverified_elements),
        );
        let device = tensors.first().map(device_of);
        Ok(device.map_or(Ok(()), |device| verify(tensors, &device))?)
    }
}

macro_rules! map_others {
    ($($method:ident: $kind:ty),+) => {$(
        fn $method<const D: usize>(&mut self, param: Param<Tensor<D, $kind>>) -> Param<Tensor<D, $kind>> {
            let Some((stored, id)) = self.take(param.transform_for_save().shape()) else {
                return param;
            };
            match self.or_fail(upload(&stored, &param.lazy_device())) {
                Some(value) => param.transform_for_load(value, id),
                None => param,
            }
        }
    )+};
}

impl ModuleMapper for Load<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.enter(name);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.exit();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if let Some(mark) = self.frozen.remove(self.path.as_str()) {
            let kept = self.keep(&param, mark);
            self.or_fail(kept);
            return param;
        }
        let Some((stored, id)) = self.take(param.transform_for_save().shape()) else {
            return param;
        };
        let (_, old, layout) = param.clone().consume();
        // In a bare module, clones with one id may have come apart, as a target network does.
        if self.halves.is_none() || !self.leaves.contains_key(&id) {
            let (device, layout) = (old.device().without_autodiff(), layout.clone());
            let fetch = move || Ok(layout.on_load(upload(&stored, &device)?).into_dispatch());
            let narrowed = self.narrowed(id, fetch);
            let Some(value) = self.or_fail(narrowed) else {
                return param;
            };
            self.leaves
                .insert(id, Tracking::of(&old).apply::<D>(id, value).into_dispatch());
        }
        Param::from_mapped_value(id, Tensor::from_dispatch(self.leaves[&id].clone()), layout)
    }

    map_others!(map_int: Int, map_bool: Bool);
}

/// Loading gives each parameter its saved id, and an id is what ties two places.
fn check_ties(module: &impl Module, saved: &[Stored]) -> Result<(), String> {
    let saved = saved.iter().map(|it| (it.name.as_str(), it.param_id));
    let saved: HashMap<_, _> = saved.collect();
    let (mut firsts_here, mut firsts_there, mut result) = (HashMap::new(), HashMap::new(), Ok(()));
    walk::visit(module, &mut |id, path: &str, _: DispatchTensor| {
        let Some((&path, saved_id)) = saved.get_key_value(path) else {
            return;
        };
        let here = *firsts_here.entry(id).or_insert(path);
        let there = *firsts_there.entry(saved_id).or_insert(path);
        if here != there && result.is_ok() {
            let (other, tied, untied) = match here == path {
                true => (there, "the file", "this model"),
                false => (here, "this model", "the file"),
            };
            let problem = format!("`{other}` and `{path}` are tied in {tied}, and not in {untied}");
            result = Err(problem);
        }
    });
    result
}
