//! Keeps a server's connection alive when an operation panics, as for an index that is out of range.
//!
//! Burn would end the connection, and the client's weights with it. Here the operation's results hold the
//! failure in place of values. So does all that is computed from them, and a read returns it as an error.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use crate::error::panic_text;

/// The message of the panic.
pub type Failure = Arc<str>;

thread_local! {
    static CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// Burn gives each connection a thread. On any other, a panic reaches the caller.
#[cfg(feature = "serve")]
pub fn contain_on_this_thread() {
    CONTAINED.set(true);
}

pub fn attempt<T>(work: impl FnOnce() -> T) -> Result<T, Failure> {
    let (mut work, mut output) = (Some(work), None);
    contained(&mut || output = work.take().map(|work| work()))?;
    Ok(output.expect("the work has run"))
}

/// Not generic, since there are hundreds of operations for each backend.
fn contained(work: &mut dyn FnMut()) -> Result<(), Failure> {
    if !CONTAINED.get() {
        work();
        return Ok(());
    }
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| match panic.downcast::<Failure>() {
        Ok(earlier) => *earlier,
        Err(panic) => panic_text(&*panic).into(),
    })
}

/// A tensor of the inner backend, or on a server what stands in its place. Using one that is not there
/// fails the operation.
#[derive(Clone, Debug)]
pub enum Slot<T> {
    Held(T),
    Failed(Failure),
    /// A tensor of another kind: see [`super::handle`].
    Mislabelled(Arc<AssertUnwindSafe<Box<dyn Any + Send + Sync>>>),
    /// An answer that needs nothing from the device. It reads as one zero.
    #[cfg_attr(not(feature = "serve"), allow(dead_code))]
    Receipt,
}

impl<T> Slot<T> {
    pub fn get(&self) -> &T {
        match self {
            Self::Held(tensor) => tensor,
            other => other.fail(),
        }
    }

    pub fn take(self) -> T {
        match self {
            Self::Held(tensor) => tensor,
            other => other.fail(),
        }
    }

    fn fail(&self) -> ! {
        match self {
            // Unlike a panic, this prints nothing.
            Self::Failed(failure) => resume_unwind(Box::new(failure.clone())),
            _ => panic!("an operation was given a tensor of the wrong kind"),
        }
    }
}
