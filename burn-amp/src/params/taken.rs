//! Takes weights out of a module for an update, so that their memory can serve again, and puts new ones in.

use std::collections::HashMap;

use burn::backend::DispatchTensor;
use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::Tensor;
use burn_amp_core::extension::Tensors;

use super::walk::Tracking;

/// For each float parameter in the order of a mapper: if it was taken, which weight it is.
#[must_use = "the module is useless until it is refilled"]
pub struct TakenWeights(Vec<Option<(usize, Tracking)>>);

impl TakenWeights {
    /// Takes the weights that `order` numbers, all of which `module` has. `filler` stands in their places.
    pub fn take<M: Module>(
        module: &mut M,
        order: &HashMap<ParamId, usize>,
        filler: &DispatchTensor,
    ) -> (Self, Tensors) {
        let mut take = Take {
            order,
            filler,
            places: Vec::new(),
            weights: vec![None; order.len()],
        };
        *module = module.clone().map(&mut take);
        let weights = take.weights.into_iter().flatten().collect();
        (Self(take.places), weights)
    }

    /// Each place gets its autodiff settings back, and those of a tied weight share one leaf.
    pub fn refill<M: Module>(&self, module: &mut M, weights: impl Iterator<Item = DispatchTensor>) {
        let mut weights: Vec<_> = weights.map(|weight| (Some(weight), 0)).collect();
        for (at, _) in self.0.iter().flatten() {
            weights[*at].1 += 1;
        }
        let places = self.0.iter();
        *module = module.clone().map(&mut Refill { places, weights });
    }
}

struct Take<'a> {
    order: &'a HashMap<ParamId, usize>,
    filler: &'a DispatchTensor,
    places: Vec<Option<(usize, Tracking)>>,
    weights: Vec<Option<DispatchTensor>>,
}

impl ModuleMapper for Take<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(&at) = self.order.get(&param.id) else {
            self.places.push(None);
            return param;
        };
        param.map(|weight| {
            self.places.push(Some((at, Tracking::of(&weight))));
            self.weights[at].get_or_insert_with(|| weight.inner().into_dispatch());
            Tensor::from_dispatch(self.filler.clone())
        })
    }
}

struct Refill<'a> {
    places: std::slice::Iter<'a, Option<(usize, Tracking)>>,
    /// With the number of places that still wait for each. After the first, it is that place's leaf.
    weights: Vec<(Option<DispatchTensor>, usize)>,
}

impl ModuleMapper for Refill<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some((at, tracking)) = self.places.next().copied().flatten() else {
            return param;
        };
        let (id, (weight, waiting)) = (param.id, &mut self.weights[at]);
        param.map(|filler| {
            let leaf = weight.take().map_or(filler, |it| tracking.apply(id, it));
            *waiting -= 1;
            *weight = (*waiting > 0).then(|| leaf.clone().into_dispatch());
            leaf
        })
    }
}
