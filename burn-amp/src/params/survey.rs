//! Looks through a module: which parameters stay in f32, and which layers must be refused.

use std::any::Any;
use std::collections::{HashMap, HashSet};

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Module, ModuleVisitor, Param, ParamGroup, ParamId};
use burn::tensor::{DType, Device, Tensor};

use crate::device::queue::verify;
use crate::device::tensor::{flatten, read_floats};
use crate::dtype::Precision;
use crate::error::{Error, Result};
use crate::params::groups;
use crate::params::walk::{HALF_FROZEN, KEEP_F32, OTHER_SHAPE, Path};
use crate::settings::checked;

/// Burn's layers that make or hold tensors of the device's default type, which no mapper reaches. A visitor sees only a struct's bare
/// name and its fields, so these have the fields that tell them from a user's own. One in two directions goes by its `forward`.
const USE_DEFAULT_TYPE: [(&str, &[&str]); 6] = [
    (
        "Lstm",
        &[
            "input_gate",
            "forget_gate",
            "output_gate",
            "cell_gate",
            "gate_activation",
            "cell_activation",
            "hidden_activation",
        ],
    ),
    (
        "Gru",
        &[
            "update_gate",
            "reset_gate",
            "new_gate",
            "gate_activation",
            "hidden_activation",
        ],
    ),
    ("Rnn", &["gate", "hidden_activation"]),
    ("RotaryEncoding", &["freq_complex", "theta"]),
    ("PositionalEncoding", &["sinusoids"]),
    ("GaussianNoise", &["training"]),
];

/// The field by which a visitor tells this crate's `Dropout` from Burn's.
const OWN_SEED: &str = "own_seed";

/// One place of a float parameter or running state.
pub struct Visited {
    pub id: ParamId,
    pub path: String,
    pub value: DispatchTensor,
    pub is_running_state: bool,
    /// Its device, with autodiff, if it gets gradients.
    pub trained_on: Option<Device>,
    /// The innermost struct around it.
    owner: Option<usize>,
    autodiff: bool,
    /// Computed from other tensors, so that it never receives a gradient.
    derived: bool,
    /// Keeps `address` from being reused.
    _param: Box<dyn Any>,
    address: usize,
}

impl Visited {
    /// Waits for the device.
    fn differs_from(&self, other: &Self) -> Result<bool> {
        let readable =
            |it: &Self| it.value.dtype().is_float() && it.value.shape().num_elements() > 0;
        if !readable(self) || !readable(other) {
            return Ok(false);
        }
        let [ours, theirs] = [self, other].map(|it| read_floats(flatten(it.value.clone())));
        let bits = |values: Vec<f32>| values.into_iter().map(f32::to_bits);
        Ok(bits(ours?).ne(bits(theirs?)))
    }
}

struct Layer {
    name: String,
    path: String,
    fields: Vec<String>,
}

#[derive(Default)]
pub struct Survey {
    pub found: Vec<Visited>,
    /// Indices into `found`, in the order of the paths.
    sorted: Vec<usize>,
    layers: Vec<Layer>,
    layer_at: HashMap<String, usize>,
    /// Paths at and below which everything stays in f32.
    pub kept: HashSet<String>,
    path: Path,
    owners: Vec<Option<usize>>,
}

impl ModuleVisitor for Survey {
    fn enter_module(&mut self, name: &str, container: &str) {
        let path = self.path.as_str();
        if name == KEEP_F32 {
            self.kept.insert(path.to_owned());
        }
        let mut owner = self.owners.last().copied().flatten();
        if let Some(layer) = container.strip_prefix("Struct:") {
            let at = *self.layer_at.entry(path.to_owned()).or_insert_with(|| {
                let (name, path, fields) = (layer.to_owned(), path.to_owned(), Vec::new());
                self.layers.push(Layer { name, path, fields });
                self.layers.len() - 1
            });
            self.layers[at].fields.push(name.to_owned());
            owner = Some(at);
        }
        self.owners.push(owner);
        self.path.enter(name);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.owners.pop();
        self.path.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let tensor: &Tensor<D> = param;
        self.found.push(Visited {
            id: param.id,
            path: self.path.as_str().to_owned(),
            value: tensor.clone().inner().into_dispatch(),
            is_running_state: false,
            trained_on: tensor.is_require_grad().then(|| tensor.device()),
            owner: self.owners.last().copied().flatten(),
            autodiff: tensor.is_autodiff(),
            derived: tensor.is_tracked() && !tensor.is_require_grad(),
            _param: Box::new(param.clone()),
            address: std::ptr::from_ref(tensor).addr(),
        });
    }
}

impl Survey {
    /// `kept` holds paths that stay in f32 whatever the groups say now.
    pub fn of(module: &impl Module, groups: &[ParamGroup], kept: &HashSet<String>) -> Self {
        let (mut survey, mut again) = (Self::default(), Self::default());
        module.visit(&mut survey);
        // Burn shows a `RunningState` to visitors as a `Param`, but makes a new one for each visit.
        module.visit(&mut again);
        for (found, again) in survey.found.iter_mut().zip(again.found) {
            found.is_running_state = found.address != again.address;
        }
        survey.sorted = (0..survey.found.len()).collect();
        survey.sorted.sort_by_key(|at| &survey.found[*at].path);

        let in_group = |id, path: &str| groups.iter().any(|group| group.matches(&id, Some(path)));
        let params = survey.found.iter().filter(|it| in_group(it.id, &it.path));
        let mut paths: Vec<_> = params.map(|found| found.path.clone()).collect();

        let bare = survey
            .bare()
            .filter(|it| in_group(ParamId::new(), &it.path));
        paths.extend(bare.map(|layer| layer.path.clone()));
        survey.kept = paths.into_iter().chain(&survey.kept | kept).collect();

        // A tied parameter has one type, so it is kept everywhere if it is kept anywhere.
        let ids = survey.found.iter().filter(|it| survey.is_kept(&it.path));
        let ids: HashSet<_> = ids.map(|found| found.id).collect();
        let tied = survey.found.iter().filter(|found| ids.contains(&found.id));
        survey.kept.extend(tied.map(|found| found.path.clone()));
        survey
    }

    pub fn is_kept(&self, path: &str) -> bool {
        let parents = path.match_indices('.').map(|(at, _)| &path[..at]);
        let mut candidates = ["", path].into_iter().chain(parents);
        candidates.any(|path| self.kept.contains(path))
    }

    /// The layers without parameters, which can only be named by their paths.
    fn bare(&self) -> impl Iterator<Item = &Layer> {
        let is_bare = |layer: &&Layer| self.below(&layer.path).next().is_none();
        self.layers.iter().filter(is_bare)
    }

    /// Whether the layer at `path`, or else each of its parameters, stays in f32.
    fn keeps_layer(&self, path: &str) -> bool {
        let mut params = self.below(path).peekable();
        self.is_kept(path) || params.peek().is_some() && params.all(|it| self.is_kept(&it.path))
    }

    /// The parameters of the layer at `path`, and of those in it.
    fn below(&self, path: &str) -> impl Iterator<Item = &Visited> + use<'_> {
        let prefix = format!("{path}{}", if path.is_empty() { "" } else { "." });
        let is_before = |at: &usize| self.found[*at].path < prefix;
        let start = self.sorted.partition_point(is_before);
        let rest = self.sorted[start..].iter().map(|at| &self.found[*at]);
        rest.take_while(move |found| found.path.starts_with(&prefix))
    }

    /// The one device of all parameters, without autodiff. Running states do not count: clones share
    /// them, so any fork moves them.
    pub fn device(&self) -> Result<Device> {
        let mut params = self.found.iter().filter(|found| !found.is_running_state);
        let Some(first) = params.next().or(self.found.first()) else {
            return Err(Error::NoParameters);
        };
        let device = first.value.device();
        if let Some(other) = params.find(|it| it.value.device() != device) {
            let problem = format!(
                "is on {:?}, but `{}` is on {device:?}. Wrap each device's part on its own",
                other.value.device(),
                first.path
            );
            return Err(Error::parameter(&other.path, problem));
        }
        Ok(Device::new(device))
    }

    /// Burn's and this crate's dropout, and other layers with such a name.
    fn random_layers(&self) -> impl Iterator<Item = &Layer> {
        let words = ["Drop", "Noise", "Stochastic", "RRelu"];
        self.layers
            .iter()
            .filter(move |layer| words.iter().any(|it| layer.name.contains(it)))
    }

    pub fn draws_random_numbers(&self) -> bool {
        self.random_layers().next().is_some()
    }

    /// Whether it has such a layer that is not this crate's, and holds none that is.
    pub fn uses_burns_generator(&self) -> bool {
        let is_ours = |layer: &Layer| layer.fields.iter().any(|it| it == OWN_SEED);
        let holds_ours = |outer: &Layer| {
            let mut inside =
                self.layers
                    .iter()
                    .filter(|it| match it.path.strip_prefix(&outer.path) {
                        Some(rest) => {
                            outer.path.is_empty() || rest.is_empty() || rest.starts_with('.')
                        }
                        None => false,
                    });
            inside.any(is_ours)
        };
        !self.random_layers().all(holds_ours)
    }

    pub fn has_autodiff(&self) -> bool {
        self.found.iter().any(|found| found.autodiff)
    }

    /// A warning if `group` keeps nothing in f32.
    pub fn unmatched(&self, group: &ParamGroup) -> Option<String> {
        let params = self.found.iter().map(|it| (it.id, it.path.as_str()));
        let bare = self.bare().map(|it| (ParamId::new(), it.path.as_str()));
        let places: Vec<_> = params.chain(bare).collect();
        groups::unmatched("with_f32_group", group, &places)
    }

    /// Whether the module can run in `precision` on `device`, with a working copy that is `stored` so.
    pub fn check_on(&self, device: &Device, precision: Precision, stored: Precision) -> Result<()> {
        crate::device::check_precision(device, precision)?;
        let autocast = crate::device::autocast(device);
        let agrees = |ours| autocast.is_none_or(|theirs| theirs == ours);
        let expected = "the one that the device casts to";
        checked("precision", precision, expected, agrees)?;
        let default = device.settings().float_dtype.into();
        // What a GPU would refuse is refused on the CPU too, so that one program serves both.
        if autocast.is_none() {
            self.check_layers(precision, default)?;
        }
        self.check_layers(stored, default)
    }

    pub fn check_parameters(&self) -> Result<()> {
        let mut firsts = HashMap::new();
        for found in self.found.iter().filter(|found| !found.is_running_state) {
            let first: &Visited = firsts.entry(found.id).or_insert(found);
            let problem = if found.derived {
                "was computed from other tensors, so it would never get a gradient. Move a module \
                 with `fork`, not `to_device`; tie weights with `clone`, and transpose in `forward`"
            } else if first.value.shape() != found.value.shape() {
                OTHER_SHAPE
            } else if found.value.dtype() == DType::F64 {
                "is f64, and the f32 masters would lose its precision. Cast it to f32 first"
            } else if first.trained_on.is_some() != found.trained_on.is_some() {
                HALF_FROZEN
            } else if !std::ptr::eq(first, found) && first.differs_from(found)? {
                "shares its id with a parameter of other values, which would replace its own. Tie \
                 the two with `clone`, or untie them with `Param::from_tensor`"
            } else {
                continue;
            };
            return Err(Error::parameter(&found.path, problem));
        }
        Ok(())
    }

    /// The places of tied parameters whose values are not those of the first place. Waits for the device if there are ties.
    pub fn parted_ties(&self) -> Result<Vec<String>> {
        let (mut firsts, mut parted) = (HashMap::new(), Vec::new());
        for found in self.found.iter().filter(|found| !found.is_running_state) {
            let first: &Visited = firsts.entry(found.id).or_insert(found);
            if !std::ptr::eq(first, found) && first.differs_from(found)? {
                parted.push(found.path.clone());
            }
        }
        Ok(parted)
    }

    /// Fails if the device has had no memory for a parameter.
    pub fn verify(&self) -> Result<()> {
        let Ok(device) = self.device() else {
            return Ok(());
        };
        let params = self.found.iter().filter(|it| !it.is_running_state);
        let values = params.map(|found| found.value.clone());
        let floats = values.filter(|it| it.dtype().is_float() && it.shape().num_elements() > 0);
        Ok(verify(floats.collect(), &device)?)
    }

    /// Waits for the device. A skipped step spares the weights, but not what its forward pass changed.
    pub fn check_running_states(&self) -> Result<()> {
        let states = self.found.iter().filter(|found| found.is_running_state);
        for found in states.filter(|found| found.value.shape().num_elements() > 0) {
            let values = read_floats(flatten(found.value.clone()))?;
            if !values.into_iter().all(f32::is_finite) {
                let problem = "is not finite, so evaluation will not be either. A bad batch does \
                    that to a running state that no step repairs. `masters` still has the weights";
                return Err(Error::parameter(&found.path, problem));
            }
        }
        Ok(())
    }

    fn uses_default_type(&self, at: usize) -> bool {
        let is_burns = |layer: &Layer| {
            USE_DEFAULT_TYPE
                .iter()
                .any(|(name, fields)| layer.name == *name && layer.fields == *fields)
        };
        let (layer, first_inside) = (&self.layers[at], self.layers.get(at + 1));
        let is_both_ways =
            |inner: &Layer| layer.name.strip_prefix("Bi") == Some(&inner.name) && is_burns(inner);
        is_burns(layer)
            || layer.fields == ["forward", "reverse"] && first_inside.is_some_and(is_both_ways)
    }

    /// `default` is the device's default float type.
    fn check_layers(&self, precision: Precision, default: DType) -> Result<()> {
        let states = self.found.iter().filter(|found| found.is_running_state);
        let stateful: HashSet<_> = states.filter_map(|found| found.owner).collect();

        for (at, layer) in self.layers.iter().enumerate() {
            let uses_default = self.uses_default_type(at);
            if !uses_default && !stateful.contains(&at) {
                continue;
            }
            let precision = match self.keeps_layer(&layer.path) {
                true => Precision::F32,
                false => precision,
            };
            let mut own = self.below(&layer.path).filter(|it| it.owner == Some(at));

            let advice = if uses_default && precision.dtype() != default {
                let fix = match default {
                    DType::F32 if layer.name.ends_with("Encoding") => {
                        format!(
                            "Use `burn_amp::layers::{}`, which has the same settings",
                            layer.name
                        )
                    }
                    DType::F32 => format!(
                        "Use `device.amp(..)`, or {KEEP_ADVICE}. `device.configure(FloatDType::{:?})` is a \
                         poor way out: the module from `finish` and some losses then fail on that device",
                        precision.dtype()
                    ),
                    _ => "Leave the device's default at f32".to_owned(),
                };
                let default = default.name();
                format!("it uses tensors of the device's default type, which is {default}. {fix}")
            } else if uses_default || precision == Precision::F32 {
                continue;
            } else if layer.name == "BatchNorm" {
                format!(
                    "its running statistics must stay in f32, and Burn's layer cannot mix types. \
                     Use burn-safe-norm's BatchNorm, a GroupNorm or `device.amp(..)`, or \
                     {KEEP_ADVICE}"
                )
            } else if own.any(|it| it.is_running_state && !self.is_kept(&it.path)) {
                format!(
                    "its running state must stay in f32. Give it a `keep_f32: KeepF32` field and \
                     cast in its `forward`, or {KEEP_ADVICE}"
                )
            } else {
                continue;
            };
            return Err(Error::UnsupportedLayer {
                layer: layer.name.clone(),
                path: layer.path.clone(),
                precision,
                advice,
            });
        }
        Ok(())
    }
}

const KEEP_ADVICE: &str =
    "name it in `MixedPrecisionConfig::with_f32_group` and cast its input and output";
