//! An operation's settings as the scalars of a remote custom operation.
//!
//! The length depends only on the number of tensors. Burn caches a graph for each length that it sees,
//! so a text format would make the cache grow with every new learning rate.

use burn::tensor::DType;

use super::method::{Hyper, Method};
use super::*;
use crate::rule::Settings;

pub type Words<'a> = &'a mut dyn Iterator<Item = u64>;

pub trait Wire: Sized {
    fn put(&self, words: &mut Vec<u64>);
    fn take(words: Words) -> Option<Self>;
}

macro_rules! one_word {
    ($($type:ty: $put:expr, $take:expr;)+) => {$(
        impl Wire for $type {
            fn put(&self, words: &mut Vec<u64>) {
                words.push($put(*self));
            }

            fn take(words: Words) -> Option<Self> {
                $take(words.next()?)
            }
        }
    )+};
}

const HALVES: [Option<DType>; 3] = [None, Some(DType::F16), Some(DType::BF16)];

one_word! {
    bool: u64::from, |word| Some(word != 0);
    u32: u64::from, |word| u32::try_from(word).ok();
    usize: |value| value as u64, |word| usize::try_from(word).ok();
    f32: |value: f32| value.to_bits().into(), |word| Some(f32::from_bits(word as u32));
    Option<DType>:
        |half| HALVES.iter().take_while(|it| **it != half).count() as u64,
        |word| HALVES.get(word as usize).copied();
}

/// Stands for a tensor, which travels on its own.
impl Wire for () {
    fn put(&self, _: &mut Vec<u64>) {}

    fn take(_: Words) -> Option<Self> {
        Some(())
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, words: &mut Vec<u64>) {
        self.len().put(words);
        self.iter().for_each(|item| item.put(words));
    }

    fn take(words: Words) -> Option<Self> {
        // An item may take no words, so only this bounds the time.
        let len = usize::take(words).filter(|len| *len <= 1 << 24)?;
        (0..len).map(|_| T::take(words)).collect()
    }
}

macro_rules! fields {
    ($($type:ty { $($field:ident)* })+) => {$(
        #[allow(unused_variables, reason = "a struct may have no fields")]
        impl Wire for $type {
            fn put(&self, words: &mut Vec<u64>) {
                $(self.$field.put(words);)*
            }

            fn take(words: Words) -> Option<Self> {
                Some(Self { $($field: Wire::take(words)?),* })
            }
        }
    )+};
}

fields! {
    Settings {
        min_scale max_scale growth_factor backoff_factor growth_interval hysteresis patience
        max_grad_norm
    }
    Method { moments nesterov decoupled cautious clamp assign }
    Hyper { beta_1 beta_2 gain epsilon clip_value clip_norm }
    Place { counter bank offset }
    Target { place lr weight_decay half }
    Unscale {}
    Check { settings counted grad_limit same_pass }
    Assign { record halves }
    Update { check method hyper targets }
    UnscaleIn<()> { grads sums scale }
    Evidence<()> { grads scale losses shared own }
    AssignIn<()> { proposed weights scale }
    Memory<()> { moments counters }
    UpdateIn<()> { evidence weights memory }
}
