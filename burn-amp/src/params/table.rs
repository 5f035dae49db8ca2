//! What is known about a module's parameters. It is worked out once, and found again by a fingerprint.

use burn_amp_core::lock;
use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, Weak};

use burn::backend::Device as _;
use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Shape, Tensor};

use super::statistics::is_statistic;
use super::walk::{self, EachParam};
use crate::error::{Error, Result};
use crate::notice::Said;

/// A float parameter or running state.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub id: ParamId,
    /// One for each of its places, so several if it is tied.
    pub paths: Vec<String>,
    pub shape: Shape,
    pub dtype: DType,
    /// Without autodiff. For a running statistic it may be out of date, since any fork moves those.
    pub device: Device,
    /// It should have a gradient, if the loss depends on it.
    pub trainable: bool,
    pub is_statistic: bool,
    /// Of a running statistic, the last other parameter of its layer that comes before it.
    pub sibling: Option<ParamId>,
    pub tracked: bool,
}

pub type Params = [Arc<Parameter>];

impl Parameter {
    pub fn path(&self) -> &str {
        &self.paths[0]
    }

    pub fn expect_shape(&self, gradient: &Shape) -> Result<()> {
        self.expect_like("a gradient", gradient)
    }

    pub fn expect_like(&self, what: &str, shape: &Shape) -> Result<()> {
        if *shape == self.shape {
            return Ok(());
        }
        let (expected, found) = (self.shape.as_slice(), shape.as_slice());
        let problem = format!("has shape {expected:?}, but {what} of shape {found:?}");
        Err(Error::parameter(self.path(), problem))
    }

    pub fn elements(&self) -> usize {
        self.shape.num_elements()
    }
}

#[derive(Debug, Default)]
pub struct Table {
    pub params: Vec<Arc<Parameter>>,
    /// For each place in the order of a visit, its parameter's index.
    pub places: Vec<usize>,
    indices: HashMap<ParamId, usize>,
    /// About the first place of a tied parameter that cannot take the same values as the others.
    pub bad_tie: Option<Error>,
    /// The module is, or holds, a `MixedPrecision`.
    pub has_wrapper: bool,
    pub warnings: Said,
}

impl Table {
    /// The same table for as long as somebody keeps it, and the module's weights change only in their values.
    pub fn of(module: &impl Module) -> Arc<Self> {
        static KNOWN: Mutex<BTreeMap<u64, Weak<Table>>> = Mutex::new(BTreeMap::new());

        let mut fingerprint = Fingerprint::default();
        module.visit(&mut fingerprint);
        let fingerprint = fingerprint.hasher.finish();
        if let Some(table) = lock(&KNOWN).get(&fingerprint).and_then(Weak::upgrade) {
            return table;
        }
        let mut table = Self::default();
        walk::visit(module, &mut table);
        let (table, mut known) = (Arc::new(table), lock(&KNOWN));
        known.retain(|_, table| table.strong_count() > 0);
        known.insert(fingerprint, Arc::downgrade(&table));
        table
    }

    pub fn get(&self, id: ParamId) -> Option<&Arc<Parameter>> {
        self.indices.get(&id).map(|at| &self.params[*at])
    }

    pub fn index_of(&self, id: ParamId) -> Option<usize> {
        self.indices.get(&id).copied()
    }

    /// Every place, as a `ParamGroup` sees it.
    pub fn named(&self) -> Vec<(ParamId, &str)> {
        let params = self.params.iter();
        let places = params.map(|it| it.paths.iter().map(|path| (it.id, &**path)));
        places.flatten().collect()
    }
}

impl EachParam for Table {
    fn param<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        let (value, next): (&Tensor<D>, _) = (param, self.params.len());
        let at = *self.indices.entry(param.id).or_insert(next);
        self.places.push(at);
        if let Some(first) = self.params.get_mut(at) {
            Arc::make_mut(first).paths.push(path.to_owned());
            let problem = match first.shape == value.shape() {
                false => walk::OTHER_SHAPE,
                true if first.tracked != value.is_tracked() => walk::HALF_FROZEN,
                true => return,
            };
            self.bad_tie.get_or_insert(Error::parameter(path, problem));
            return;
        }
        let layer_of = |path: &str| path.rsplit_once('.').unwrap_or_default().0.to_owned();
        let mut others = self.params.iter().rev().filter(|it| !it.is_statistic);
        let sibling = is_statistic(path).then(|| others.next()).flatten();
        let sibling = sibling.filter(|it| layer_of(it.path()) == layer_of(path));
        self.params.push(Arc::new(Parameter {
            sibling: sibling.map(|it| it.id),
            id: param.id,
            paths: vec![path.to_owned()],
            shape: value.shape(),
            dtype: value.dtype(),
            device: value.device().without_autodiff(),
            trainable: value.is_require_grad() && value.shape().num_elements() > 0,
            is_statistic: is_statistic(path),
            tracked: value.is_tracked(),
        }));
    }

    fn wrapper(&mut self) {
        self.has_wrapper = true;
    }
}

/// Hashes all that a table holds, and builds nothing.
#[derive(Default)]
struct Fingerprint {
    hasher: DefaultHasher,
    in_statistic: bool,
}

impl ModuleVisitor for Fingerprint {
    fn enter_module(&mut self, name: &str, _: &str) {
        name.hash(&mut self.hasher);
        self.in_statistic = is_statistic(name);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.hasher.write_u8(0);
        self.in_statistic = false;
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let value: &Tensor<D> = param;
        let device = (!self.in_statistic).then(|| value.device().as_dispatch().to_id());
        let flags = [value.is_tracked(), value.is_require_grad()];
        (param.id, value.dims(), value.dtype(), flags, device).hash(&mut self.hasher);
    }
}
