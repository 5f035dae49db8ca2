//! Any driver, as the outermost one.

use burn::module::Module;

use crate::distributed::Distributed;
use crate::parallel::DataParallel;
use crate::precision::MixedPrecision;

/// A [`MixedPrecision`], [`Distributed`] or [`DataParallel`] model, as a [`Captured`](crate::Captured) step holds it. It cannot be
/// implemented outside this crate.
pub trait Driver: Layered {}
impl<D: Layered> Driver for D {}

pub trait Layered {
    type Module: Module;
    /// It weighs all passes of a step by their joint count, and not each by its own.
    const POOLS_COUNTS: bool = false;

    fn into_parallel(self) -> DataParallel<Self::Module>;
    fn out_of(outer: DataParallel<Self::Module>) -> Self;
    fn within(outer: &DataParallel<Self::Module>) -> &Self;
    fn within_mut(outer: &mut DataParallel<Self::Module>) -> &mut Self;
}

fn on_one_device<M: Module>(model: impl Into<Distributed<M>>) -> DataParallel<M> {
    let model = model.into();
    let device = model.scaler().device().clone();
    DataParallel::uncopied(model, &[device])
}

/// `$field`s lead from the outermost driver to this one.
macro_rules! layered {
    ($driver:ident, $pools:literal, $wrap:expr $(, $field:ident)*) => {
        impl<M: Module> Layered for $driver<M> {
            type Module = M;
            const POOLS_COUNTS: bool = $pools;

            fn into_parallel(self) -> DataParallel<M> {
                $wrap(self)
            }

            fn out_of(outer: DataParallel<M>) -> Self {
                outer$(.$field)*
            }

            fn within(outer: &DataParallel<M>) -> &Self {
                &(*outer)$(.$field)*
            }

            fn within_mut(outer: &mut DataParallel<M>) -> &mut Self {
                &mut (*outer)$(.$field)*
            }
        }
    };
}

layered!(MixedPrecision, false, on_one_device, model, model);
layered!(Distributed, false, on_one_device, model);
layered!(DataParallel, true, std::convert::identity);
