//! Runs a graph's nodes in order, and lets an operator fuse later ones into its own.

use std::fmt::Write;
use std::sync::LazyLock;
use std::time::Instant;

use millstone::{Error, Result, Scratch};

use crate::buffer::weights_of;
use crate::context::Context;
use crate::host::Tensor;
use crate::is_switched_on;
use crate::operators::{self, Operator};

static LOGS: LazyLock<bool> = LazyLock::new(|| is_switched_on("MILLSTONE_GGML_LOG"));

pub enum Outcome<'g> {
    Done,
    Aborted,
    Failed(Tensor<'g>, Error),
}

/// Whether these nodes lead from the tokens to a result, so that ggml has none to run.
pub fn is_whole(nodes: &[Tensor<'_>]) -> bool {
    let mut working = nodes.iter().copied().filter(|&node| !operators::is_view(node));
    working.next().is_some_and(operators::is_token_lookup) && working.next_back().is_some_and(Tensor::is_output)
}

pub fn run<'g>(nodes: &'g [Tensor<'g>], context: &mut Context<'_>, is_aborted: &dyn Fn() -> bool) -> Outcome<'g> {
    if let Some(scratch) = context.calls.scratch() {
        scratch.record_plans(*LOGS);
    }
    let mut later = Later { nodes, taken: 0 };
    while let Some(node) = later.advance() {
        if is_aborted() {
            return Outcome::Aborted;
        }
        let before = LOGS.then(|| (later.taken, Instant::now()));
        if let Err(error) = run_node(node, &mut later, context) {
            return Outcome::Failed(node, error);
        }
        if let Some((taken, start)) = before {
            log(node, (later.nodes, later.taken & !taken), start, context);
        }
    }
    Outcome::Done
}

fn run_node<'g>(node: Tensor<'g>, later: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let operator = operators::accepting(node).ok_or(Error::InvalidArgument("this node is not one that we claim"))?;
    plain_tensors(node, operator).try_for_each(|tensor| weights_of(tensor).map_or(Ok(()), |own| own.keep_plain()))?;
    (operator.run)(node, later, context)
}

/// Those of a node's tensors whose bytes its operator uses where they lie.
fn plain_tensors<'g>(node: Tensor<'g>, operator: &Operator) -> impl Iterator<Item = Tensor<'g>> {
    let stays_packed = operator.reads_packed && node.source(0).root() == node.source(0);
    node.sources().skip(stays_packed.into()).chain([node])
}

fn does_work(node: Tensor<'_>) -> bool {
    !operators::is_view(node) && node.is_wanted()
}

/// Moves products of one input next to each other before ggml gives out memory, or their results might share some.
pub fn bring_siblings_together(nodes: &mut [Tensor<'_>]) {
    for index in 0..nodes.len() {
        let (first, later) = (nodes[index], &mut nodes[index + 1..]);
        if !operators::is_product(first) {
            continue;
        }
        let changes_input =
            |node: Tensor<'_>| !operators::is_view(node) && first.sources().any(|own| own.root() == node.root());
        let mut reachable = later.iter().take(Later::REACH).take_while(|&&node| !changes_input(node));
        // A leaf's data are there from the start.
        if let Some(found) =
            reachable.position(|&node| operators::are_siblings(first, node) && node.source(0).is_leaf())
        {
            later[..=found].rotate_right(1);
        }
    }
}

/// The nodes that have not run yet.
pub struct Later<'g> {
    nodes: &'g [Tensor<'g>],
    /// A bit for each of the next, which is set if it has been fused into an earlier one.
    taken: u32,
}

impl<'g> Later<'g> {
    /// Far enough to reach from a query's projection past its norm and rotation to the key's and the value's.
    const REACH: usize = 20;

    fn advance(&mut self) -> Option<Tensor<'g>> {
        loop {
            let (&node, is_taken) = (self.nodes.split_off_first()?, self.taken & 1 == 1);
            self.taken >>= 1;
            if !is_taken && does_work(node) {
                return Some(node);
            }
        }
    }

    fn pending(&self, count: usize) -> impl Iterator<Item = (usize, Tensor<'g>)> {
        let nodes = self.nodes.iter().copied().enumerate().take(count);
        nodes.filter(|&(index, _)| self.taken >> index & 1 == 0)
    }

    /// Finds the first node that is `wanted`. If `fuse` takes it, and it can run before those between, it is the caller's to run.
    ///
    /// ggml has already given out the memory, and reuses it. So what decides is addresses, and not which node names which.
    pub fn take<T>(
        &mut self,
        wanted: impl Fn(Tensor<'g>) -> bool,
        fuse: impl FnOnce(Tensor<'g>) -> Option<T>,
    ) -> Option<T> {
        let (index, node) = self.pending(Self::REACH).find(|&(_, node)| wanted(node) && does_work(node))?;
        let operator = operators::accepting(node)?;
        let writes_into = |writer: Tensor<'_>, other: Tensor<'_>| {
            let output = writer.view();
            other.sources().chain([other]).any(|tensor| tensor.view().overlaps(&output))
        };
        let is_held_back =
            |(_, between)| does_work(between) && (writes_into(between, node) || writes_into(node, between));
        if plain_tensors(node, operator).any(|tensor| weights_of(tensor).is_some())
            || self.pending(index).any(is_held_back)
        {
            return None;
        }
        fuse(node).inspect(|_| self.taken |= 1 << index)
    }
}

/// One line: the node with those that were fused into it, their time, and the plans that ran.
fn log(node: Tensor<'_>, (later, fused): (&[Tensor<'_>], u32), start: Instant, context: &mut Context<'_>) {
    let microseconds = start.elapsed().as_secs_f64() * 1e6;
    let fused = later.iter().take(Later::REACH).enumerate().filter(|(index, _)| fused >> index & 1 == 1);
    let describe =
        |node: Tensor<'_>| format!("{} {:?} {:?}", node.function_name().escape_ascii(), node.name(), node.dims());
    let nodes: Vec<_> = [node].into_iter().chain(fused.map(|(_, &node)| node)).map(describe).collect();
    let mut line = format!("millstone: {}: {microseconds:.1} us", nodes.join(" + "));
    for plan in context.calls.scratch().map_or(Vec::new(), Scratch::take_plans) {
        let extractor = plan.choice.and_then(|choice| Some(choice.extractor?.name));
        let rows = [plan.choice.map(|choice| choice.kernel.name), extractor, plan.routine.map(|routine| routine.name)];
        let rows: Vec<_> = rows.into_iter().flatten().collect();
        write!(line, "; {} on {}, {}", plan.algorithm, rows.join(" after "), plan.blocking)
            .expect("a string takes any text");
    }
    eprintln!("{line}");
}
