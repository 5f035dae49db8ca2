//! What a block that runs twice may do only once: draw a dropout's seed, and meet the other replicas.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;

pub const OTHER_WAY: &str = "a block under `recompute` has run other layers in the backward pass than in the forward pass. Make every \
    choice outside the block and pass it in, and so too a plain tensor field that goes through dropout";

/// The results of a first run, in its order.
#[derive(Default)]
pub struct Tape(VecDeque<Box<dyn Any + Send>>);

struct Run {
    tape: Tape,
    is_first: bool,
}

thread_local! {
    /// The innermost is the last.
    static RUNS: RefCell<Vec<Run>> = const { RefCell::new(Vec::new()) };
}

impl Tape {
    pub fn record<T>(block: impl FnOnce() -> T) -> (Self, T) {
        Self::default().run(true, block)
    }

    /// # Panics
    ///
    /// If `block` does not come to all that the first run came to.
    pub fn replay<T>(self, block: impl FnOnce() -> T) -> T {
        let (rest, output) = self.run(false, block);
        assert!(rest.0.is_empty(), "{OTHER_WAY}");
        output
    }

    fn run<T>(self, is_first: bool, block: impl FnOnce() -> T) -> (Self, T) {
        /// Ends the run also after a panic.
        struct End(usize);

        impl Drop for End {
            fn drop(&mut self) {
                RUNS.with_borrow_mut(|runs| runs.truncate(self.0));
            }
        }

        let _end = End(RUNS.with_borrow(Vec::len));
        let tape = self;
        RUNS.with_borrow_mut(|runs| runs.push(Run { tape, is_first }));
        let output = block();
        let run = RUNS.with_borrow_mut(Vec::pop);
        (run.map(|it| it.tape).unwrap_or_default(), output)
    }
}

/// What `work` gives. In a second run it is not called, and this is what it gave in the first.
///
/// # Panics
///
/// If the first run did not come here.
pub fn once<T: Clone + Send + 'static>(work: impl FnOnce() -> T) -> T {
    let earlier = RUNS.with_borrow_mut(|runs| {
        let second = runs.iter_mut().rfind(|it| !it.is_first)?;
        Some(second.tape.0.pop_front())
    });
    let value = earlier.map_or_else(work, |earlier| {
        *earlier.and_then(|it| it.downcast().ok()).expect(OTHER_WAY)
    });
    // A second run may hold the first of a block inside it.
    RUNS.with_borrow_mut(|runs| {
        for run in runs.iter_mut().rev().take_while(|it| it.is_first) {
            run.tape.0.push_back(Box::new(value.clone()));
        }
    });
    value
}
