//! Orders a kernel's code so that threads meet again as early as they can.
//!
//! The machine always runs those threads of a warp that are furthest behind. That joins them where
//! their paths join, if every jump goes forward except one at the very end of each loop. Code that
//! passes `activemask` to a shuffle depends on it.

use std::collections::HashMap;

use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;

use super::{Effect, Instruction};

/// Code that is entered only at its start. It ends with a jump or an exit, and jumps name blocks.
type Block = Vec<Instruction>;

fn jump(to: usize) -> Instruction {
    Instruction {
        guard: None,
        effect: Effect::Jump(None, vec![to]),
        line: 0,
    }
}

fn targets(code: &mut [Instruction]) -> impl Iterator<Item = &mut usize> {
    code.iter_mut().flat_map(|it| match &mut it.effect {
        Effect::Jump(_, targets) => targets.as_mut_slice(),
        _ => &mut [],
    })
}

pub fn in_order(code: Vec<Instruction>) -> Vec<Instruction> {
    let mut blocks = split(code);
    let (all, mut order) = ((0..blocks.len()).collect::<Vec<_>>(), Vec::new());
    sort(&all, &mut blocks, &mut order);

    let (mut code, mut starts) = (vec![jump(0)], HashMap::new());
    for block in order {
        let falls_through = |last: &mut Instruction| {
            last.guard.is_none() && matches!(&last.effect, Effect::Jump(None, to) if to[0] == block)
        };
        code.pop_if(falls_through);
        starts.insert(block, code.len());
        code.append(&mut blocks[block]);
    }
    targets(&mut code).for_each(|target| *target = starts[target]);
    code
}

fn split(mut code: Vec<Instruction>) -> Vec<Block> {
    let leaves = |it: &Instruction| matches!(it.effect, Effect::Jump(..) | Effect::Exit);
    let after_jumps = (1..code.len()).filter(|at| leaves(&code[at - 1]));
    let mut starts: Vec<_> = after_jumps.chain([0]).collect();
    starts.extend(targets(&mut code).map(|target| *target));
    starts.sort_unstable();
    starts.dedup();
    targets(&mut code).for_each(|target| *target = starts.partition_point(|it| it < target));

    let cut = |(number, start): (usize, &usize)| {
        let mut block = code.split_off(*start);
        if !(block.last()).is_some_and(|it| leaves(it) && it.guard.is_none()) {
            block.push(jump(number + 1));
        }
        block
    };
    let mut blocks: Vec<_> = starts.iter().enumerate().rev().map(cut).collect();
    blocks.reverse();
    blocks
}

/// Appends `members` to `order` topologically, with each loop in one piece.
fn sort(members: &[usize], blocks: &mut Vec<Block>, order: &mut Vec<usize>) {
    let mut graph = DiGraphMap::<usize, ()>::new();
    members.iter().for_each(|it| _ = graph.add_node(*it));
    for member in members {
        for target in targets(&mut blocks[*member]) {
            if graph.contains_node(*target) {
                graph.add_edge(*member, *target, ());
            }
        }
    }
    for cycle in kosaraju_scc(&graph).into_iter().rev() {
        if cycle.len() == 1 && !graph.contains_edge(cycle[0], cycle[0]) {
            order.push(cycle[0]);
            continue;
        }
        let entered_from_outside = |block: &&usize| {
            let mut sources = graph.neighbors_directed(**block, petgraph::Incoming);
            sources.any(|source| !cycle.contains(&source))
        };
        let header = cycle.iter().filter(entered_from_outside).min();
        let header = *header.or(cycle.iter().min()).expect("a cycle has members");
        let latch = blocks.len();
        for member in &cycle {
            let back = targets(&mut blocks[*member]).filter(|target| **target == header);
            back.for_each(|target| *target = latch);
        }
        blocks.push(vec![jump(header)]);
        sort(&cycle, blocks, order);
        order.push(latch);
    }
}
