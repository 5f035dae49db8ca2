//! Which parameters have masters in a wrapper. A working copy has no other mark, since it is of the user's own type.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, Weak};

use burn::module::{Module, ParamId};
use burn_amp_core::lock;

use crate::params::{Masters, Table};

static ALL: Mutex<Vec<Weak<HashSet<ParamId>>>> = Mutex::new(Vec::new());

/// It holds for as long as it or a clone is kept.
#[derive(Clone, Debug)]
pub struct Claim(#[expect(dead_code, reason = "it is only kept")] Arc<HashSet<ParamId>>);

impl Claim {
    pub fn of(working: &impl Module, masters: &Masters) -> Self {
        let table = Table::of(working);
        let ids = table.params.iter().map(|param| param.id);
        let (ids, mut all) = (
            Arc::new(ids.filter(|id| masters.contains(*id)).collect()),
            lock(&ALL),
        );
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&ids));
        Self(ids)
    }

    pub fn covers(id: ParamId) -> bool {
        lock(&ALL)
            .iter()
            .filter_map(Weak::upgrade)
            .any(|ids| ids.contains(&id))
    }
}
