//! Runs one batch again on a device that is served, where the server can watch each operation.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::backend::{DispatchTensor, RemoteDevice, TensorMetadata};
use burn::module::Module;
use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::extension::remote::send;
use burn_amp_core::extension::{Tensors, spec, vector};
use burn_amp_core::norms::{self, Request};

use crate::device::host::{Command, WATCH, as_remote};
use crate::device::tensor::{from_floats, read_words};
use crate::diagnose::audit::Audit;
use crate::diagnose::diagnosis::Diagnosis;
use crate::diagnose::note::{Account, Event, Note, SUMMARY_WORDS, Summary, tolerance};
use crate::dtype::Precision;
use crate::error::{Error, Result, panic_text};
use crate::gradients::{ScaledLoss, WithMasters};
use crate::params::{Values, walk};
use crate::precision::MixedPrecision;

impl<M: Module> MixedPrecision<M> {
    /// Replays one batch, and finds the first operation that made the loss or a gradient not finite. `None` if all are finite.
    ///
    /// `loss_of` gets a copy of this model, which may be on another device. Build the batch on that one, the first of
    /// its `devices()`, and return the loss in f32. The backward pass runs at `min_scale`, so an overflow that the scaler
    /// would mend is no finding. Neither the model nor the device's random numbers change.
    ///
    /// Each result is computed again in f32 and copied to the host, so this is slow and needs about three times the memory.
    ///
    #[doc = crate::example::start!()]
    /// let found = model.diagnose(|model| {
    ///     let x = Tensor::<2>::from_floats([[1.0, f32::NAN]], &model.devices()[0]);
    ///     model.forward(model.cast(x)).cast(DType::F32).mean()
    /// })?;
    /// assert_eq!(found.unwrap().origin(), Origin::BadInput);
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Replay`] if `loss_of` panics or the device cannot be served, and [`Error::Execution`] if that fails.
    pub fn diagnose<const D: usize>(
        &self,
        mut loss_of: impl FnMut(&Self) -> Tensor<D>,
    ) -> Result<Option<Diagnosis>> {
        let seen = self.replay(self.min_scale(), &mut loss_of)?;
        let mut faults = seen.summaries.into_iter().map(|summary| summary.fault);
        let of_loss = faults.next().flatten();
        let first = of_loss.or_else(|| faults.flatten().min_by_key(|note| note.order));
        Ok(first.map(|note| Diagnosis(self.account(note, &seen.parameters))))
    }

    /// Replays one batch in half and in f32, and finds the operations that take the loss or a gradient further from f32's
    /// than rounding does: 2% in f16, and 8% in bf16. Rounding that only builds up over the layers is no finding.
    ///
    /// `loss_of` is as for [`diagnose`](Self::diagnose). If the batch overflows at the current loss scale, it is called
    /// again at one that the scaler would go down to.
    ///
    #[doc = crate::example::start!()]
    /// let audit = model.audit(|model| {
    ///     let x = Tensor::<2>::ones([4, 2], &model.devices()[0]);
    ///     model.forward(model.cast(x)).cast(DType::F32).mean() + 10.0
    /// })?;
    /// assert!(audit.findings().is_empty());
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`diagnose`](Self::diagnose).
    pub fn audit<const D: usize>(
        &self,
        mut loss_of: impl FnMut(&Self) -> Tensor<D>,
    ) -> Result<Audit> {
        let (mut scale, floor) = (self.report()?.scale(), self.min_scale());
        loop {
            let seen = self.replay(scale, &mut loss_of)?;
            let summaries = seen.summaries.iter();
            let mut notes = summaries.flat_map(|it| it.fault.iter().chain(&it.suspect));
            if scale > floor && notes.any(|it| it.event == Event::Overflow && it.is_scaled) {
                let excess = seen.summaries[0].largest_scaled / Precision::F16.largest();
                scale = (scale / excess.max(2.0).log2().ceil().exp2() / 2.0).max(floor);
                continue;
            }
            let account = |note| self.account(note, &seen.parameters);
            let limit = tolerance(self.precision());
            return Ok(Audit::new(seen.summaries, &seen.gradients, limit, account));
        }
    }

    fn min_scale(&self) -> f32 {
        self.scaler().stepper.scaler.settings.min_scale
    }

    fn account(&self, note: Note, parameters: &[String]) -> Account {
        let path = note.parameter.and_then(|at| parameters.get(at as usize));
        Account {
            path: path.cloned(),
            precision: self.precision(),
            autocast: crate::device::autocast(self.scaler().device()).is_some(),
            note,
        }
    }

    fn replay<const D: usize>(
        &self,
        scale: f32,
        loss_of: &mut dyn FnMut(&Self) -> Tensor<D>,
    ) -> Result<Seen> {
        self.check_device()?;
        let home = self.scaler().device();
        let device = match crate::device::is_hosted(home) {
            true => home.clone(),
            false => crate::remote::hosted(home, None).map_err(cannot_replay)?,
        };
        let watch =
            Watch(as_remote(&device).ok_or_else(|| cannot_replay("the device is not served"))?);
        let replay = AssertUnwindSafe(|| self.replay_on(&device, &watch, scale, loss_of));
        let seen = norms::unshared(|| catch_unwind(replay));
        let ended = watch.tell(Command::End, 0);
        let seen = seen.map_err(|panic| {
            cannot_replay(format!(
                "it panicked: {}. The closure's model may be on another device than yours. Build every tensor of the \
                 batch on its `devices()[0]`, and bring any other model there with `other.valid().fork(..)`",
                panic_text(&*panic)
            ))
        });
        seen?.and_then(|seen| ended.map(|()| seen))
    }

    fn replay_on<const D: usize>(
        &self,
        device: &Device,
        watch: &Watch,
        scale: f32,
        loss_of: &mut dyn FnMut(&Self) -> Tensor<D>,
    ) -> Result<Seen> {
        let copy = walk::with_own_states(&self.masters());
        let mut module = norms::request(copy, Request::SeparateCounts);
        if device != self.scaler().device() {
            let context = module.devices().remove(0);
            module = module.fork(&device.clone().with_autodiff_context_from(&context));
        }
        let scaler = self.scaler().stepper.scaler.moved_to(device)?;

        watch.tell(Command::Begin, tolerance(self.precision()).to_bits().into())?;
        let (mut labelled, mut parameters) = (Values::new(), Vec::new());
        walk::visit(&module, &mut |id, path: &str, value: DispatchTensor| {
            let has_values = value.dtype().is_float() && value.shape().num_elements() > 0;
            if has_values && !labelled.contains_key(&id) {
                labelled.insert(id, watch.label(Command::Parameter, parameters.len(), value));
                parameters.push(path.to_owned());
            }
        });
        let model = self.for_replay(walk::replace(module, &labelled), scaler);
        drop(labelled);

        let loss = ScaledLoss::widened(loss_of(&model));
        if loss.device().without_autodiff() != *device {
            return Err(cannot_replay(
                "the loss is on another device than the closure's model. Compute it with that model",
            ));
        }
        let is_tracked = loss.is_tracked();
        let mut tensors = vec![loss.clone().without_autodiff().into_dispatch()];
        let scale = from_floats(vec![scale], device).into_dispatch();
        let scale = watch.label(Command::Scale, 0, scale);
        let loss = ScaledLoss::new(loss, Tensor::from_dispatch(scale))?;
        // Without the loss as an input, Fusion could move this ahead of the forward pass.
        watch.ask(Command::Backward, 0, tensors.clone(), 1)?;
        let grads = loss.collect(
            &*model,
            &mut WithMasters(&mut loss.backward(), &model.leaves),
        );
        grads.check_fault()?;
        let gradients = grads.reached().map(|it| it.path().to_owned()).collect();
        let grads: Tensors = grads.entries.into_iter().filter_map(|it| it.grad).collect();
        if is_tracked && grads.is_empty() {
            return Err(cannot_replay(
                "the loss reaches no parameter of the closure's model. Compute it with that model",
            ));
        }
        tensors.extend(grads);
        Ok(Seen {
            summaries: watch.summarize(tensors)?,
            parameters,
            gradients,
        })
    }
}

struct Seen {
    /// The loss's, and then one for each of `gradients`.
    summaries: Vec<Summary>,
    /// The paths of the parameters that notes refer to.
    parameters: Vec<String>,
    /// The paths of those that have a gradient.
    gradients: Vec<String>,
}

fn cannot_replay(problem: impl ToString) -> Error {
    let problem = problem.to_string();
    Error::Replay { problem }
}

/// The client's end of the watch.
struct Watch(RemoteDevice);

impl Watch {
    fn ask(&self, command: Command, number: u64, about: Tensors, len: usize) -> Result<Vec<u32>> {
        let (scalars, answer) = ([command as u64, number], vec![vector(len, DType::I32)]);
        Ok(read_words(
            send(&self.0, WATCH, &scalars, about, answer).remove(0),
        )?)
    }

    fn tell(&self, command: Command, number: u64) -> Result<()> {
        self.ask(command, number, Vec::new(), 1).map(drop)
    }

    fn label(&self, command: Command, index: usize, tensor: DispatchTensor) -> DispatchTensor {
        let (scalars, same) = ([command as u64, index as u64], vec![spec(&tensor)]);
        send(&self.0, WATCH, &scalars, vec![tensor], same).remove(0)
    }

    fn summarize(&self, tensors: Tensors) -> Result<Vec<Summary>> {
        let words = tensors.len() * SUMMARY_WORDS;
        let words = self.ask(Command::Summarize, 0, tensors, words)?;
        let bytes: Vec<_> = words.into_iter().map(|word| word as u8).collect();
        let decode = |bytes| postcard::from_bytes(bytes).map_err(cannot_replay);
        bytes.chunks(SUMMARY_WORDS).map(decode).collect()
    }
}
