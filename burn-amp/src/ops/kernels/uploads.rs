//! What the host sends to an update. A graph can hold no upload, so there it is written between replays.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{Bytes, ExecutionError};
use burn_amp_core::extension::Fallible;
use burn_amp_core::lock;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::prepare;
use super::table::Table;
use crate::ops::types::{Decision, LaunchCache, Update};
use crate::scale::MOST_RATES;

pub fn upload(client: &Client, words: &[u32]) -> Handle {
    client.create_from_slice(u32::as_bytes(words))
}

/// What the requests follow from, beside the operation.
#[derive(Clone, PartialEq)]
pub struct Layout {
    /// Where the scan leaves each gradient's partials.
    pub partials: Vec<Range<usize>>,
    pub step_counts: usize,
}

impl Layout {
    /// The requests. After a [`Decision`] also the table, and the partials in place of the scan's.
    fn words(&self, op: &Update) -> Vec<Vec<u32>> {
        let Some(given) = &op.decision else {
            return vec![prepare::requests(op, &self.partials, self.step_counts)];
        };
        let one_each: Vec<_> = (0..given.norms.len()).map(|at| at..at + 1).collect();
        vec![
            prepare::requests(op, &one_each, self.step_counts),
            Table::applying(&given.record(&op.check), op.targets.len()),
            prepare::partials_of(&given.norms),
        ]
    }

    /// Those [`words`](Self::words) on the device.
    pub fn buffers(self, op: &Update, client: &Client) -> Fallible<Vec<Handle>> {
        let uploaded = |op| self.words(op).iter().map(|it| upload(client, it)).collect();
        let Some(resident) = &op.resident else {
            return Ok(uploaded(op));
        };
        let roomy = Update {
            lrs: vec![0.0; MOST_RATES * op.targets.len()],
            resident: None,
            ..op.clone()
        };
        lock(resident).get_or_insert_with(|| {
            Arc::new(Kept {
                buffers: uploaded(&roomy),
                op: roomy.clone(),
                layout: self.clone(),
                client: client.clone(),
            })
        });
        let kept = Kept::of(resident);
        let changed = || ExecutionError::with_context("the gradients have changed their layouts");
        (kept.layout == self)
            .then(|| kept.buffers.clone())
            .ok_or_else(changed)
    }
}

/// The uploads of the update in one graph. Its first rehearsal makes them.
#[derive(Clone, Default)]
pub struct Resident(pub LaunchCache);

struct Kept {
    op: Update,
    layout: Layout,
    buffers: Vec<Handle>,
    client: Client,
}

impl Kept {
    fn of(cache: &LaunchCache) -> Arc<Self> {
        let kept = lock(cache).clone().and_then(|it| it.downcast().ok());
        kept.expect("it has been rehearsed")
    }
}

impl Resident {
    /// Before a replay. The arguments are those of an [`Update`].
    pub fn write(&self, lrs: Vec<f32>, first_position: u32, decision: Option<Decision>) {
        let Kept {
            op,
            layout,
            buffers,
            client,
        } = &*Kept::of(&self.0);
        assert!(
            lrs.len() <= MOST_RATES * op.targets.len(),
            "the rates outgrow their buffer"
        );
        let op = &Update {
            lrs,
            first_position,
            decision,
            ..op.clone()
        };
        for (buffer, words) in buffers.iter().zip(layout.words(op)) {
            client.write(buffer, Bytes::from_elems(words));
        }
    }
}
