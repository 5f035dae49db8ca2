//! The way that a bucket's slices take among the ranks, so that each crosses between machines as seldom as possible.
//!
//! A bucket has one slice for each rank, which that rank owns. A sum takes two stages:
//!
//! 1. The ranks of a machine divide the bucket among them, and each sums its part over that machine.
//! 2. Each sends the slices of its part to their owners, which sum them over the machines.
//!
//! The finished slices return the same way. Of M equal machines, each then sends 2 (M − 1) / M of a bucket, which is no more than
//! in a ring. Slices are numbered so that stage 2 connects ranks with the same place on their machines.

use std::ops::Range;

use crate::device::route::{Leg, Route};

/// One exchange, and the sum that follows it.
#[derive(Debug)]
pub struct Stage {
    /// Brings the terms of this rank's sum, one after another.
    pub inward: Route,
    /// Takes a finished sum back to where its terms came from.
    pub outward: Route,
    /// The ranks whose gradients are in each term.
    sources: Vec<Vec<usize>>,
}

impl Stage {
    /// `parts` go to their peers. As many `slices` come from each of the `senders`, and stand for those ranks.
    fn new(parts: Vec<Leg>, slices: usize, senders: Vec<(usize, Vec<usize>)>) -> Self {
        let (senders, sources): (Vec<_>, _) = senders.into_iter().unzip();
        let leg = |peer: &usize, at: usize| Leg {
            peer: *peer,
            slices: at * slices..(at + 1) * slices,
        };
        let term = |(at, peer)| leg(peer, at);
        Self {
            inward: Route {
                sends: parts.clone(),
                receives: senders.iter().enumerate().map(term).collect(),
            },
            outward: Route {
                sends: senders.iter().map(|peer| leg(peer, 0)).collect(),
                receives: parts,
            },
            sources,
        }
    }

    /// The weight of each term, given that of each rank. They add up to 1 or to 0, so a partial sum is a mean, and fits its type.
    pub fn weights(&self, of_ranks: &[f32]) -> Vec<f32> {
        let total = |ranks: &Vec<usize>| ranks.iter().map(|rank| f64::from(of_ranks[*rank])).sum();
        let terms: Vec<f64> = self.sources.iter().map(total).collect();
        let all = terms.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        terms.iter().map(|term| (term / all) as f32).collect()
    }
}

#[derive(Debug)]
pub struct Routes {
    /// The slice that this rank owns.
    pub slice: usize,
    /// There is only one if all ranks share a machine, or none do.
    pub stages: Vec<Stage>,
}

impl Routes {
    /// `machine_of` has the same number for the ranks that share a machine.
    pub fn new(machine_of: &[usize], rank: usize) -> Self {
        let size = machine_of.len();
        let mut ranks: Vec<_> = (0..size).collect();
        ranks.sort_by_key(|rank| machine_of[*rank]);
        let machines = ranks.chunk_by(|a, b| machine_of[*a] == machine_of[*b]);
        let mut machines: Vec<_> = machines.map(<[_]>::to_vec).collect();
        if machines.len() == size {
            machines = vec![(0..size).collect()];
        }
        let at_place = |place: usize| machines.iter().filter_map(move |ranks| ranks.get(place));
        let owners: Vec<_> = (0..size).flat_map(at_place).copied().collect();
        let slice = owners.iter().position(|owner| *owner == rank);
        let slice = slice.expect("every rank owns a slice");

        // The part of the bucket that each rank of a machine sums.
        let parts = |ranks: &[usize]| -> Vec<Leg> {
            let start = |place: usize| place * size / ranks.len();
            let part = |(place, peer): (usize, &usize)| Leg {
                peer: *peer,
                slices: start(place)..start(place + 1),
            };
            ranks.iter().enumerate().map(part).collect()
        };
        let local = machines.iter().find(|ranks| ranks.contains(&rank));
        let local = local.expect("every rank has a machine");
        let own = parts(local).into_iter().find(|part| part.peer == rank);
        let own: Range<usize> = own.expect("every rank has a part").slices;
        let neighbours = local.iter().map(|peer| (*peer, vec![*peer])).collect();
        let mut stages = vec![Stage::new(parts(local), own.len(), neighbours)];

        if machines.len() > 1 {
            let to_owner = |(at, slice): (usize, usize)| Leg {
                peer: owners[slice],
                slices: at..at + 1,
            };
            let summer = |ranks: &Vec<usize>| {
                let mut parts = parts(ranks).into_iter();
                let part = parts.find(|part| part.slices.contains(&slice));
                let peer = part.expect("the parts cover the bucket").peer;
                (peer, ranks.clone())
            };
            let parts = own.enumerate().map(to_owner).collect();
            stages.push(Stage::new(parts, 1, machines.iter().map(summer).collect()));
        }
        Self { slice, stages }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each rank has after all have followed their `routes`, and the slices that each machine has sent to others.
    fn follow(
        routes: &[&Route],
        held: &[Vec<f32>],
        machine_of: &[usize],
        left: &mut [usize],
    ) -> Vec<Vec<f32>> {
        let mut arrive = |(rank, route): (usize, &&Route)| {
            let mut arrived = vec![f32::NAN; route.slices_after()];
            for leg in &route.receives {
                let mut sends = routes[leg.peer].sends.clone();
                sends.retain(|send| send.peer == rank);
                assert_eq!(sends.len(), 1);
                arrived[leg.slices.clone()]
                    .copy_from_slice(&held[leg.peer][sends[0].slices.clone()]);
                left[machine_of[leg.peer]] +=
                    leg.slices.len() * usize::from(machine_of[leg.peer] != machine_of[rank]);
            }
            arrived
        };
        routes.iter().enumerate().map(&mut arrive).collect()
    }

    #[test]
    fn every_placement_gives_the_weighted_mean_and_no_machine_sends_more_than_in_a_ring() {
        let placements: [Vec<usize>; 8] = [
            vec![0],
            vec![0; 3],
            vec![2, 1, 0],
            (0..16).map(|rank| rank / 8).collect(),
            (0..12).map(|rank| rank % 3).collect(),
            (0..512).map(|rank| rank / 8).collect(),
            (0..28).map(|rank| rank / 8).collect(),
            vec![0, 1, 1, 0, 1],
        ];
        for machine_of in placements {
            let size = machine_of.len();
            let of_each = |value: &dyn Fn(usize) -> f32| Vec::from_iter((0..size).map(value));
            let all = Vec::from_iter((0..size).map(|rank| Routes::new(&machine_of, rank)));
            // The first machine has no samples, unless it is the only one.
            let has_samples = |rank: usize| machine_of[rank].max(usize::from(size < 4));
            let samples = of_each(&|rank| ((1 + rank % 3) * has_samples(rank)) as f32);
            let value = |rank: usize, slice: usize| ((rank * 7 + slice * 3) % 11) as f32;
            let sum = |slice| {
                (0..size)
                    .map(|rank| samples[rank] * value(rank, slice))
                    .sum::<f32>()
            };
            let mean = |slice| sum(slice) / samples.iter().sum::<f32>();

            let mut held = Vec::from_iter((0..size).map(|rank| of_each(&|at| value(rank, at))));
            let (mut left, stages) = (vec![0; size], all[0].stages.len());
            for stage in 0..stages {
                let routes: Vec<_> = all.iter().map(|it| &it.stages[stage].inward).collect();
                held = follow(&routes, &held, &machine_of, &mut left);
                for (terms, own) in held.iter_mut().zip(&all) {
                    let weights = own.stages[stage].weights(&samples);
                    let len = terms.len() / weights.len();
                    let pairs = || weights.iter().zip(terms.chunks(len));
                    let sum = |at| pairs().map(|(weight, term)| weight * term[at]).sum();
                    *terms = (0..len).map(sum).collect();
                }
            }
            let mut pairs = held.iter().zip(&all);
            assert!(pairs.all(|(own, routes)| (own[0] - mean(routes.slice)).abs() < 1e-4));
            for stage in (0..stages).rev() {
                let routes: Vec<_> = all.iter().map(|it| &it.stages[stage].outward).collect();
                held = follow(&routes, &held, &machine_of, &mut left);
            }
            assert!(held.iter().all(|own| *own == held[0]));
            assert!((0..size).all(|slice| (held[0][slice] - mean(slice)).abs() < 1e-4));
            assert!(left.iter().max() <= Some(&(2 * (size - 1))), "{left:?}");
        }
    }
}
