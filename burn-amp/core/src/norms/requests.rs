//! Requests to all the norms in a module. Only a mapper reaches a layer, and it can carry no message, so the thread holds that.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use burn::module::{Module, ModuleMapper};
use burn::tensor::Tensor;

#[derive(Clone)]
pub enum Request {
    /// A forward pass has failed on the device, so counts that it was to write may be lost.
    DropLostCounts,
    /// The module is a copy whose batches its clones should not count.
    SeparateCounts,
    /// A step has ended. The flag is set by the first of the model's layers that warns.
    KeepBatches(Arc<AtomicBool>),
    /// A step has failed. The layer answers with the statistics that it had before that step's batches.
    TakeBackBatches,
    /// The layer leaves its [`Tally`].
    GiveTally,
    /// The layer counts the [`Tally`] that has been left for it as its own.
    AddTally,
}

/// What a layer has counted.
#[derive(Clone, Default)]
pub struct Tally {
    pub fallbacks: u64,
    /// Of the latest batch that fell back.
    pub shape: Vec<usize>,
    /// A batch has moved its statistics.
    pub has_updated: bool,
    /// Rejected updates per channel.
    pub rejected: Option<Tensor<1>>,
}

/// By the layers' paths.
pub type Tallies = BTreeMap<String, Tally>;

/// A request on its way through a module.
pub struct Pending {
    pub request: Request,
    /// Of the field that is being mapped.
    path: Vec<String>,
    answers: HashMap<String, Tensor<1>>,
    pub tallies: Tallies,
}

impl Pending {
    /// The path of the layer whose field is being mapped.
    pub fn layer(&self) -> String {
        self.path[..self.path.len() - 1].join(".")
    }

    /// Gives a value for another `field` of that layer.
    pub fn answer(&mut self, field: &str, value: Tensor<1>) {
        let layer = self.path[..self.path.len() - 1].iter().map(String::as_str);
        let path = Vec::from_iter(layer.chain([field])).join(".");
        self.answers.entry(path).or_insert(value);
    }
}

thread_local! {
    static PENDING: RefCell<Option<Pending>> = const { RefCell::new(None) };
}

struct Carrier;

impl ModuleMapper for Carrier {
    fn enter_module(&mut self, name: &str, _: &str) {
        with_request(|pending| pending.path.push(name.to_owned()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        with_request(|pending| pending.path.pop());
    }
}

impl Drop for Carrier {
    fn drop(&mut self) {
        PENDING.set(None);
    }
}

fn ask<M: Module>(module: M, request: Request, tallies: Tallies) -> (M, Pending) {
    let (path, answers, mut carrier) = (Vec::new(), HashMap::new(), Carrier);
    PENDING.set(Some(Pending {
        request,
        path,
        answers,
        tallies,
    }));
    let module = module.map(&mut carrier);
    (module, PENDING.take().expect("a mapper makes no request"))
}

pub fn request<M: Module>(module: M, request: Request) -> M {
    ask(module, request, Tallies::new()).0
}

/// The answers to [`Request::TakeBackBatches`], by the paths of the statistics.
pub fn take_back_batches(module: &impl Module) -> HashMap<String, Tensor<1>> {
    ask(module.clone(), Request::TakeBackBatches, Tallies::new())
        .1
        .answers
}

/// For a module that has been on one device.
pub fn tallies(module: &impl Module) -> Tallies {
    ask(module.clone(), Request::GiveTally, Tallies::new())
        .1
        .tallies
}

pub fn add_tallies(module: &impl Module, tallies: Tallies) {
    if !tallies.is_empty() {
        ask(module.clone(), Request::AddTally, tallies);
    }
}

/// Shows a layer what it is asked, if anything, while it is being mapped.
pub fn with_request<T>(work: impl FnOnce(&mut Pending) -> T) -> Option<T> {
    PENDING.with_borrow_mut(|pending| pending.as_mut().map(work))
}
