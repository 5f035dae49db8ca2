//! Groups nodes into launches of Burn's fusers.
//!
//! An elementwise node whose result only other fusable nodes read is *lazy*: it runs in the kernel of the first that needs it.
//! That keeps f32 temporaries in registers. The other nodes run in order, and each kernel takes in those that are related and fit.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::tensor::Shape;
use burn_cubecl::fusion::CubeOptimization;
use burn_ir::{
    BaseOperationIr as Base, FloatOperationIr as Float, NumericOperationIr as Numeric,
    OperationIr as Op, TensorId, TensorIr, TensorStatus,
};

use super::fusers::{Fuser, Fusers, having_taken};
use super::kinds::{Kind, ONE, kind};
use super::rewrite::{EachTensor, Node, Work};
use crate::device::speed::is_tuned;

/// How many later nodes a kernel tries to take in.
const WINDOW: usize = 48;

pub struct Launch {
    /// The last to read a tensor consumes it.
    pub nodes: Vec<Arc<Node>>,
    /// Without it, the nodes run one by one.
    pub kernel: Option<CubeOptimization>,
    /// The tensors that nothing needs afterwards.
    pub frees: Vec<TensorId>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    View,
    Elementwise,
    /// Only an elementwise kernel can have it. Burn's fused reduction panics on indexing, and does not compile with a quantized input.
    Lookup,
    Reduction,
    Matmul,
    Alone,
}

/// The operation, if it is one that tensors of every kind have.
fn base(op: &Op) -> Option<&Base> {
    match op {
        Op::BaseFloat(op) | Op::BaseInt(op) | Op::BaseBool(op) => Some(op),
        _ => None,
    }
}

fn is_lookup(op: &Op) -> bool {
    let is_indexed = |op| matches!(op, &Base::Select(_) | &Base::Cat(_) | &Base::Gather(_));
    base(op).is_some_and(is_indexed) || matches!(op, Op::Float(_, Float::Dequantize(_)))
}

fn role(node: &Node, fusers: &Fusers) -> Role {
    use Numeric::*;
    match &node.op {
        op if kind(op) == Kind::View => Role::View,
        Op::Float(_, Float::Matmul(it)) if fusers.fuses_product(it.lhs.dtype) => Role::Matmul,
        Op::Float(_, Float::Matmul(_)) => Role::Alone,
        Op::NumericFloat(_, SumDim(it) | MeanDim(it) | ProdDim(it) | MaxDim(it) | MinDim(it))
            if it.input.shape[it.axis] != ONE =>
        {
            Role::Reduction
        }
        // Burn's fused gather reads wrong values in a kernel that broadcasts it.
        op if matches!(base(op), Some(Base::Gather(_))) => Role::Alone,
        op if having_taken(&fusers.elementwise, std::slice::from_ref(op)).is_none() => Role::Alone,
        op if is_lookup(op) => Role::Lookup,
        _ => Role::Elementwise,
    }
}

/// The nodes of one kernel, by index.
#[derive(Clone, Default)]
struct Group {
    before: Vec<usize>,
    /// A reduction or a matrix product.
    pivot: Option<usize>,
    after: Vec<usize>,
}

impl Group {
    fn members(&self) -> impl Iterator<Item = usize> {
        let all = self.before.iter().chain(&self.pivot).chain(&self.after);
        all.copied()
    }
}

struct Scheduler<'a> {
    nodes: Vec<Node>,
    fusers: &'a Fusers,
    survivors: &'a HashSet<TensorId>,
    roles: Vec<Role>,
    writers: HashMap<TensorId, usize>,
    readers: HashMap<TensorId, Vec<usize>>,
    is_lazy: Vec<bool>,
    is_done: Vec<bool>,
}

/// `survivors` are the tensors that must exist afterwards.
pub fn schedule(
    nodes: Vec<Node>,
    survivors: &HashSet<TensorId>,
    fusers: &Fusers,
    may_fuse: bool,
) -> Vec<Launch> {
    let role = |node| match may_fuse {
        true => role(node, fusers),
        false => Role::Alone,
    };
    let mut scheduler = Scheduler {
        roles: nodes.iter().map(role).collect(),
        is_done: vec![false; nodes.len()],
        is_lazy: Vec::new(),
        writers: HashMap::new(),
        readers: HashMap::new(),
        nodes,
        fusers,
        survivors,
    };
    for (at, Node { op, .. }) in scheduler.nodes.iter().enumerate() {
        scheduler.writers.extend(op.outputs().map(|it| (it.id, at)));
        for input in op.inputs() {
            scheduler.readers.entry(input.id).or_default().push(at);
        }
    }
    let all = 0..scheduler.nodes.len();
    scheduler.is_lazy = all.map(|at| scheduler.can_wait(at)).collect();

    let mut launches: Vec<Launch> = Vec::new();
    while let Some((group, fuser)) = scheduler.next_group() {
        let launch = scheduler.launch(&group, fuser);
        match launches.last_mut().filter(|_| may_fuse) {
            Some(last) if let Some(kernel) = joint_kernel(last, &launch, fusers) => {
                last.nodes.extend(launch.nodes);
                last.frees.extend(launch.frees);
                last.kernel = Some(kernel);
            }
            _ => launches.push(launch),
        }
    }
    launches
}

/// One kernel for two launches in a row, from the fusers that need more than one pass.
fn joint_kernel(first: &Launch, second: &Launch, fusers: &Fusers) -> Option<CubeOptimization> {
    let nodes = || first.nodes.iter().chain(&second.nodes);
    let fuser = match &second.nodes[0].op {
        Op::Module(_) if matches!(second.nodes[0].work, Work::Burns(_)) => {
            // The layout is for the pooling alone, and only a tensor that this kernel writes can take it.
            let pooled = second.nodes[0].op.inputs().next()?;
            let mut written = first.nodes.iter().flat_map(|it| it.op.outputs());
            written.find(|it| it.id == pooled.id)?;
            &fusers.relayout
        }
        // Without autotune this one always runs its parts unfused.
        _ if is_tuned() && first.kernel.is_some() && second.kernel.is_some() => &fusers.rows,
        _ => return None,
    };
    let is_plain = |op: &Op| !is_lookup(op) && kind(op) != Kind::View;
    let ops: Vec<_> = nodes().map(|it| it.op.clone()).collect();
    let mut fuser = having_taken(fuser, &ops).filter(|_| ops.iter().all(is_plain))?;
    fuser.properties().ready.then(|| fuser.finish())
}

impl<'a> Scheduler<'a> {
    fn output(&self, at: usize) -> Option<&TensorIr> {
        self.nodes[at].op.outputs().next()
    }

    /// The shape that a node's kernel walks over.
    fn domain(&self, at: usize) -> Option<&Shape> {
        let tensor = match self.roles[at] {
            Role::Reduction => self.nodes[at].op.inputs().next(),
            _ => self.output(at),
        };
        tensor.map(|it| &it.shape)
    }

    fn readers_of(&self, id: TensorId) -> impl Iterator<Item = usize> {
        self.readers.get(&id).into_iter().flatten().copied()
    }

    fn can_wait(&self, at: usize) -> bool {
        let is_temporary = |out: &&TensorIr| !self.survivors.contains(&out.id);
        let Some(out) = self.output(at).filter(is_temporary) else {
            return false;
        };
        let readers: HashSet<_> = self.readers_of(out.id).collect();
        // A small result with several large readers is better stored.
        let takes_it = |reader: &usize| {
            matches!(self.roles[*reader], Role::Elementwise | Role::Reduction)
                && (readers.len() == 1 || self.domain(*reader) == Some(&out.shape))
        };
        self.roles[at] == Role::Elementwise && readers.iter().all(takes_it)
    }

    fn pending(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(|at| !self.is_done[*at])
    }

    /// The nodes that must run before `at` and are not in `group`, each after its own inputs.
    fn needs(&self, at: usize, group: &Group, found: &mut Vec<usize>) {
        let inputs = self.nodes[at].op.inputs();
        for &writer in inputs.filter_map(|it| self.writers.get(&it.id)) {
            let is_there = self.is_done[writer] || group.members().any(|it| it == writer);
            if !is_there && !found.contains(&writer) {
                self.needs(writer, group, found);
                found.push(writer);
            }
        }
    }

    /// `group` with the node `at` and all that it needs, if their roles allow one kernel.
    fn extended(&self, group: &Group, at: usize) -> Option<Group> {
        let (mut added, mut group) = (Vec::new(), group.clone());
        self.needs(at, &group, &mut added);
        match (self.roles[at], group.pivot) {
            (Role::Reduction | Role::Matmul, None) => group.pivot = Some(at),
            (Role::Elementwise | Role::Lookup, _) => added.push(at),
            _ => return None,
        }
        match group.pivot.filter(|pivot| *pivot != at) {
            Some(pivot) if self.roles[pivot] == Role::Matmul => group.after.extend(added),
            Some(pivot) if self.domain(at) != self.domain(pivot) => group.after.extend(added),
            Some(pivot) => {
                // What is as large as a reduction's input comes before it, and so cannot read its result.
                let inputs = added.iter().flat_map(|it| self.nodes[*it].op.inputs());
                let mut writers = inputs.filter_map(|it| self.writers.get(&it.id));
                if writers.any(|it| *it == pivot || group.after.contains(it)) {
                    return None;
                }
                group.before.extend(added);
            }
            None => group.before.extend(added),
        }
        let fits = |at: &usize| match self.roles[*at] {
            Role::Lookup => group.pivot.is_none(),
            role => role == Role::Elementwise,
        };
        let fits = group.before.iter().chain(&group.after).all(fits);
        fits.then_some(group)
    }

    /// The operations of `group`, as they are if it runs next.
    fn operations(&self, group: &Group) -> Vec<Op> {
        let mut unread: HashMap<TensorId, usize> = HashMap::new();
        let mut ops = Vec::new();
        for at in group.members() {
            let mut op = self.nodes[at].op.clone();
            op.visit_mut(&mut EachTensor(|tensor: &mut TensorIr| {
                if tensor.status == TensorStatus::NotInit {
                    return;
                }
                let left = unread
                    .entry(tensor.id)
                    .or_insert(self.reads_left(tensor.id));
                *left -= 1;
                tensor.status = match left {
                    0 => TensorStatus::ReadWrite,
                    _ => TensorStatus::ReadOnly,
                };
            }));
            ops.push(op);
        }
        if let Some(pivot) = group.pivot.filter(|it| self.roles[*it] == Role::Reduction) {
            let (before, rest) = ops.split_at_mut(group.before.len());
            self.stretch(before, &group.before, self.domain(pivot));
            let after = &mut rest[1..];
            self.stretch(after, &group.after, self.output(pivot).map(|it| &it.shape));
        }
        ops
    }

    /// Burn's fused reduction takes only results of one shape on each side. A smaller one that never leaves the registers may as
    /// well have that shape.
    fn stretch(&self, ops: &mut [Op], side: &[usize], shape: Option<&Shape>) {
        let outputs = side.iter().filter_map(|at| self.output(*at));
        let stays_inside = |out: &&TensorIr| {
            let mut readers = self.readers_of(out.id);
            !self.survivors.contains(&out.id) && readers.all(|it| side.contains(&it))
        };
        let inner: HashSet<_> = outputs.filter(stays_inside).map(|it| it.id).collect();
        for op in ops {
            op.visit_mut(&mut EachTensor(|tensor: &mut TensorIr| {
                if let Some(shape) = shape.filter(|it| broadcasts(&tensor.shape, it))
                    && inner.contains(&tensor.id)
                {
                    tensor.shape = shape.clone();
                }
            }));
        }
    }

    fn reads_left(&self, id: TensorId) -> usize {
        let pending = self.readers_of(id).filter(|it| !self.is_done[*it]);
        pending.count() + usize::from(self.survivors.contains(&id))
    }

    fn fuser_for(&self, group: &Group) -> Option<Fuser> {
        let fuser = match group.pivot.map(|it| self.roles[it]) {
            None => &self.fusers.elementwise,
            Some(Role::Matmul) => &self.fusers.matmul,
            Some(_) => &self.fusers.reduction,
        };
        having_taken(fuser, &self.operations(group))
    }

    /// Takes in each later node that is related to `group` and fits.
    fn grown(&self, mut group: Group, may_reduce: bool) -> Group {
        let eager = self.pending().filter(|at| !self.is_lazy[*at]);
        for at in eager.take(WINDOW) {
            let is_allowed = match self.roles[at] {
                Role::Reduction => may_reduce,
                role => role != Role::Matmul,
            };
            if !is_allowed || group.members().any(|it| it == at) {
                continue;
            }
            let Some(larger) = self.extended(&group, at) else {
                continue;
            };
            let tensors = |at: usize| self.nodes[at].op.nodes().into_iter().map(|it| it.id);
            let own: HashSet<_> = group.members().flat_map(tensors).collect();
            let is_new = |at: &usize| group.members().all(|member| member != *at);
            let added = larger.members().filter(is_new);
            let is_related = added.flat_map(tensors).any(|id| own.contains(&id));
            if is_related && self.fuser_for(&larger).is_some() {
                group = larger;
            }
        }
        group
    }

    fn next_group(&self) -> Option<(Group, Option<Fuser>)> {
        let only = |before| Group {
            before,
            ..Group::default()
        };
        let needs = |at| {
            let mut found = Vec::new();
            self.needs(at, &Group::default(), &mut found);
            found
        };
        // A view would otherwise stand between two nodes that could share a kernel.
        let mut views = self.pending().filter(|at| self.roles[*at] == Role::View);
        if let Some(view) = views.find(|at| needs(*at).is_empty()) {
            return Some((only(vec![view]), None));
        }

        let first = self.pending().find(|at| !self.is_lazy[*at])?;
        let seed = self.extended(&Group::default(), first);
        let group = match (seed.filter(|it| self.fuser_for(it).is_some()), needs(first)) {
            (Some(seed), _) if seed.pivot.is_some() => self.grown(seed, false),
            (Some(seed), _) => {
                let both = [false, true].map(|may_reduce| self.grown(seed.clone(), may_reduce));
                let largest = both.into_iter().max_by_key(|it| it.members().count());
                largest.unwrap_or(seed)
            }
            (None, lazy) if lazy.is_empty() => return Some((only(vec![first]), None)),
            (None, lazy) => {
                // They are too many for one kernel, or do not fit the reduction.
                let starts = (1..=lazy.len()).rev().map(|len| only(lazy[..len].to_vec()));
                let mut fitting = starts.filter(|it| self.fuser_for(it).is_some());
                fitting.next().unwrap_or_else(|| only(vec![lazy[0]]))
            }
        };
        let needs_fuser = group.members().count() > 1
            || group.members().any(|at| {
                let Node { op, work } = &self.nodes[at];
                // Unfused, a concatenation is a launch for each part.
                matches!(work, Work::Guard | Work::BurnsInHalf(_))
                    || matches!(op, Op::BaseFloat(Base::Cat(_)))
            });
        let fuser = self.fuser_for(&group).filter(|_| needs_fuser);
        Some((group, fuser))
    }

    fn launch(&mut self, group: &Group, fuser: Option<Fuser>) -> Launch {
        let node = |(at, op): (usize, Op)| {
            let work = self.nodes[at].work.clone();
            Arc::new(Node { op, work })
        };
        let members = group.members().zip(self.operations(group));
        let nodes: Vec<_> = members.map(node).collect();
        group.members().for_each(|at| self.is_done[at] = true);
        let tensors = nodes.iter().flat_map(|it| it.op.nodes()).map(|it| it.id);
        let mut frees: Vec<_> = tensors.filter(|id| self.reads_left(*id) == 0).collect();
        frees.sort();
        frees.dedup();
        Launch {
            kernel: fuser.map(|mut it| it.finish()),
            nodes,
            frees,
        }
    }
}

fn broadcasts(small: &Shape, large: &Shape) -> bool {
    let mut axes = small.iter().zip(large.iter());
    small.num_dims() == large.num_dims()
        && axes.all(|(small, large)| small == large || *small == ONE)
}
