//! Gives all ranks one rank's parameters or running states.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Bool, Int, Tensor, TensorData};
use burn_amp_core::extension::Tensors;

use crate::buckets;
use crate::error::Result;
use crate::params::{Parameter, Table, walk};
use crate::world::{Call, Ranks};

/// Gives the `wanted` float parameters of `module` the values that they have on `root`.
pub fn broadcast<M: Module>(
    module: M,
    wanted: impl Fn(&Parameter) -> bool,
    root: usize,
    ranks: &Ranks,
) -> Result<M> {
    let (table, values) = (Table::of(&module), walk::values(&module));
    let is_sent = |it: &&Arc<Parameter>| it.dtype.is_float() && it.elements() > 0 && wanted(it);
    let ids = table.params.iter().filter(is_sent).map(|it| it.id);
    let tensors = ids.clone().map(|id| values[&id].clone()).collect();
    let received = buckets::broadcast(&*ranks.collective, tensors, root)?;
    Ok(walk::replace(module, &ids.zip(received.concat()).collect()))
}

pub fn values_of(module: &impl Module, ids: &[ParamId]) -> Tensors {
    let mut values = if ids.is_empty() {
        HashMap::new()
    } else {
        walk::values(module)
    };
    ids.iter().filter_map(|id| values.remove(id)).collect()
}

/// Gives `module` all the parameters of rank 0.
pub fn like_first_rank<M: Module>(mut module: M, ranks: &Ranks) -> Result<M> {
    // What arrives together shares its memory, which a frozen weight would never give up.
    for trainable in [true, false] {
        module = broadcast(module, |param| param.trainable == trainable, 0, ranks)?;
    }
    // Integers, masks and quantized weights go through the host, and only where the ranks differ.
    let mut others = Others::default();
    module.visit(&mut others);
    let checksums: Vec<_> = others
        .0
        .iter()
        .map(|read| crc32fast::hash(read().as_bytes()))
        .collect();
    let all = ranks.agree(Call::Wrap, Ok(checksums))?;
    let mut values = Vec::new();
    for (at, read) in others.0.iter().enumerate() {
        let mut first = None;
        if all.iter().any(|theirs| theirs.get(at) != all[0].get(at)) {
            first = ranks
                .agree(Call::Wrap, Ok((ranks.rank == 0).then(read)))?
                .swap_remove(0);
        }
        values.push(first);
    }
    Ok(match values.iter().any(Option::is_some) {
        true => module.map(&mut Replace(values.into_iter())),
        false => module,
    })
}

/// Reads each parameter that is not of plain floats.
#[derive(Default)]
struct Others(Vec<Box<dyn Fn() -> TensorData>>);

/// Gives those parameters new values, in the same order.
struct Replace(std::vec::IntoIter<Option<TensorData>>);

macro_rules! of_each_kind {
    ($($visit:ident, $map:ident: $tensor:ty;)+) => {
        impl ModuleVisitor for Others {$(
            fn $visit<const D: usize>(&mut self, param: &Param<$tensor>) {
                let value = param.base();
                if !value.dtype().is_float() {
                    self.0.push(Box::new(move || value.to_data()));
                }
            }
        )+}

        impl ModuleMapper for Replace {$(
            fn $map<const D: usize>(&mut self, param: Param<$tensor>) -> Param<$tensor> {
                match (!param.dtype().is_float()).then(|| self.0.next()).flatten().flatten() {
                    Some(data) => param.map(|old| Tensor::from_data(data, (&old.device(), old.dtype()))),
                    None => param,
                }
            }
        )+}
    };
}

of_each_kind! {
    visit_float, map_float: Tensor<D>;
    visit_int, map_int: Tensor<D, Int>;
    visit_bool, map_bool: Tensor<D, Bool>;
}
