//! The backward pass of a loss that counts for no samples. Its batch has still gone into the shared statistics, so the other
//! replicas' gradients flow through it.

use std::cell::Cell;

thread_local! {
    static HAS_SHARED_VALUES: Cell<bool> = const { Cell::new(false) };
    static IS_WEIGHTLESS: Cell<bool> = const { Cell::new(false) };
}

pub fn note_shared_values(has_any: bool) {
    HAS_SHARED_VALUES.set(HAS_SHARED_VALUES.get() || has_any);
}

/// Whether this thread has given any shared norm values since it last asked.
pub fn take_shared_values() -> bool {
    HAS_SHARED_VALUES.take()
}

/// Runs such a `backward` pass. A mean over nothing has NaN for its gradient, which shared norms then take as zero.
pub fn weightless<T>(backward: impl FnOnce() -> T) -> T {
    struct Reset;

    impl Drop for Reset {
        fn drop(&mut self) {
            IS_WEIGHTLESS.set(false);
        }
    }

    IS_WEIGHTLESS.set(true);
    let _reset = Reset;
    backward()
}

pub fn is_weightless() -> bool {
    IS_WEIGHTLESS.get()
}
