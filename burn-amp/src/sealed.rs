//! A sealed trait's methods can be called through a bound on the public trait, unless they take this.

/// Nothing outside this crate can make one.
pub struct Inside;
