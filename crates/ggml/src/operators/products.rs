//! Matrix products, plain and routed to experts.

use std::ops::Deref;

use arrayvec::ArrayVec;
use millstone::{PackedWeights, Packer, Precision, Projection, Result, Routes, Step};

use super::copies::copy;
use super::elementwise::Elementwise;
use crate::buffer::weights_of;
use crate::context::{Calls, Context};
use crate::graph::Later;
use crate::host::{Tensor, Type};
use crate::view::{Temporary, View, with_float};
use crate::weights::Matrices;

/// The expert of an assignment that is skipped, whose result is zeros.
pub const NO_EXPERT: i64 = -1;

pub fn accepts(node: Tensor<'_>) -> bool {
    let weights = node.source(0).view();
    weights.kind().format().is_some()
        && (weights.kind().is_float() || weights.has_contiguous_rows())
        && node.source(1).kind().is_float()
        && node.kind() == Type::F32
}

pub fn accepts_routed(node: Tensor<'_>) -> bool {
    let (x, y) = (node.source(1).view(), node.view());
    accepts(node) && [1, y.dims()[1]].contains(&x.dims()[1]) && x.row_stride().and(y.row_stride()).is_some()
}

pub fn is_product(node: Tensor<'_>) -> bool {
    node.op_name().starts_with(b"MUL_MAT")
}

/// Whether a node is the same product as `first` but for its weights.
pub fn are_siblings(first: Tensor<'_>, node: Tensor<'_>) -> bool {
    node.op_number() == first.op_number() && node.sources().skip(1).eq(first.sources().skip(1))
}

/// Activations are rounded as ggml's own CPU back end rounds them, unless the node asks to keep more bits.
fn precision(node: Tensor<'_>) -> Precision {
    const BF16: i32 = 15;
    const INT8: i32 = 30;
    let rounded_to = if node.source(0).kind() == Type::BF16 { BF16 } else { INT8 };
    if (1..rounded_to).contains(&node.int(3)) { Precision::Exact } else { Precision::Fast }
}

fn packed(weights: Tensor<'_>) -> Result<Option<Matrices<'_>>> {
    Ok(weights_of(weights).map(|weights| weights.packed()).transpose()?.flatten())
}

/// Packs one matrix for one product, such as a KV cache that attention reads without `FLASH_ATTN_EXT`.
fn pack(matrix: View<'_>, calls: &mut Calls<'_>) -> Result<PackedWeights> {
    let packer = calls.executor().map_or(Packer::new(), |executor| Packer::new().executor(executor));
    let (format, [depth, features, ..]) = (matrix.kind().format().expect("it was accepted"), matrix.dims());
    if matrix.kind().is_float() {
        return with_float!(matrix.kind(), T => packer.pack(matrix.matrix::<T>()?));
    }
    let mut room = Temporary::default();
    let rows = if matrix.is_contiguous() { matrix } else { room.view(matrix.kind(), matrix.dims())? };
    copy(matrix, rows, calls)?;
    packer.from_bytes(format, rows.bytes(), features, depth)
}

/// A product in a group, with the steps of the nodes that follow it in place.
struct Member<'g> {
    weights: Matrices<'g>,
    y: View<'g>,
    epilogue: ArrayVec<Step<'g>, 9>,
}

/// Products of one input that run as one call, such as those of the query, the key and the value.
struct Group<'g> {
    members: ArrayVec<Member<'g>, 4>,
    /// The input, and the operands of the epilogues.
    reads: ArrayVec<View<'g>, 16>,
}

impl<'g> Group<'g> {
    /// Takes the later nodes that can join this one.
    fn gather(first: Tensor<'g>, weights: Matrices<'g>, later: &mut Later<'g>) -> Result<Self> {
        let mut group = Self { members: ArrayVec::new(), reads: first.sources().skip(1).map(Tensor::view).collect() };
        let mut next = Some((weights, first.view()));
        while let Some((weights, y)) = next.take() {
            group.add(weights, y, later)?;
            if !group.members.is_full() {
                next = later.take(
                    |node| are_siblings(first, node),
                    |node| {
                        let (weights, y) = (node.source(0), node.view());
                        let fits =
                            weights.dims()[2..] == first.source(0).dims()[2..] && precision(node) == precision(first);
                        let is_apart = !group.writes(&y) && !group.reads.iter().any(|read| read.overlaps(&y));
                        // An error shows again when the node runs on its own.
                        (fits && is_apart && y.is_contiguous()).then(|| Some((packed(weights).ok()??, y)))?
                    },
                );
            }
        }
        Ok(group)
    }

    fn writes(&self, view: &View<'_>) -> bool {
        self.members.iter().any(|member| member.y.overlaps(view))
    }

    fn add(&mut self, weights: Matrices<'g>, y: View<'g>, later: &mut Later<'g>) -> Result<()> {
        let mut epilogue = ArrayVec::new();
        for _ in 0..3 {
            let fits = |next: &Elementwise<'_>| next.operand().is_none_or(|operand| !self.writes(&operand));
            let Some(next) = Elementwise::take_in_place(later, &y, fits) else { break };
            epilogue.extend(next.steps()?);
            self.reads.extend(next.operand());
        }
        self.members.push(Member { weights, y, epilogue });
        Ok(())
    }

    fn run(&self, node: Tensor<'_>, routes: Option<Routes<'_>>, calls: &mut Calls<'_>) -> Result<()> {
        match self.members.len() {
            1 => self.run_sized::<1>(node, routes, calls),
            2 => self.run_sized::<2>(node, routes, calls),
            3 => self.run_sized::<3>(node, routes, calls),
            _ => self.run_sized::<4>(node, routes, calls),
        }
    }

    fn run_sized<const N: usize>(
        &self,
        node: Tensor<'_>,
        routes: Option<Routes<'_>>,
        calls: &mut Calls<'_>,
    ) -> Result<()> {
        let x = node.source(1).view();
        if let ([Member { weights, y, epilogue }], None) = (&self.members[..], routes) {
            let (product, y) = (calls.product().precision(precision(node)).epilogue(epilogue), y.matrix_mut::<f32>()?);
            return with_float!(x.kind(), T => product.linear(x.matrix::<T>()?, &weights[0], y));
        }
        let mut projections = ArrayVec::<_, N>::new();
        for Member { weights, y, epilogue } in &self.members {
            projections.push(Projection::experts(weights, y.matrix_mut::<f32>()?).epilogue(epilogue));
        }
        let Ok(projections) = projections.into_inner() else { unreachable!("there are N members") };
        let grouped = calls.grouped().precision(precision(node));
        with_float!(x.kind(), T => match routes {
            Some(routes) => grouped.routed(x.matrix::<T>()?, routes, projections),
            None => grouped.linear(x.matrix::<T>()?, projections),
        })
    }
}

pub fn run<'g>(node: Tensor<'g>, later: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let (weights, x, y, calls) = (node.source(0).view(), node.source(1).view(), node.view(), &mut context.calls);
    let (packed, precision, [_, _, inner, outer]) = (packed(node.source(0))?, precision(node), weights.dims());
    let packed = match packed {
        Some(packed) if packed.len() == 1 && x.row_stride().and(y.row_stride()).is_some() => {
            return Group::gather(node, packed, later)?.run(node, None, calls);
        }
        ref other => other.as_ref().map(Deref::deref),
    };

    // Each matrix of weights serves a run of the input's matrices, in both outer dimensions.
    let multiply = |index: usize, calls: &mut Calls<'_>| {
        let (second, third, own) = (index % inner, index / inner, &mut None);
        let matrix = match packed {
            Some(matrices) => &matrices[index],
            None => own.insert(pack(weights.at(2, second).at(3, third), calls)?),
        };
        let [seconds, thirds] = [x.dims()[2] / inner, x.dims()[3] / outer];
        let [x, y] = [x, y].map(|view| {
            view.slice(2, second * seconds..(second + 1) * seconds).slice(3, third * thirds..(third + 1) * thirds)
        });
        let mut linear = |x: View<'_>, y: View<'_>| with_float!(x.kind(), T => calls.product().precision(precision).linear(x.matrix::<T>()?, matrix, y.matrix_mut::<f32>()?));
        if x.row_stride().and(y.row_stride()).is_some() {
            return linear(x, y);
        }
        (0..seconds * thirds).try_for_each(|item| {
            let [x, y] = [x, y].map(|view| view.at(2, item % seconds).at(3, item / seconds));
            linear(x, y)
        })
    };
    let matrices = inner * outer;
    if matrices < 2 * calls.executor().map_or(1, |executor| executor.threads()) {
        return (0..matrices).try_for_each(|index| multiply(index, calls));
    }
    let elements = weights.dims()[0] * weights.dims()[1];
    calls.share(matrices, elements, |mut indices| indices.try_for_each(|index| multiply(index, &mut Calls::default())))
}

pub fn run_routed<'g>(node: Tensor<'g>, later: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let ([weights, x, ids], y) = ([0, 1, 2].map(|index| node.source(index).view()), node.view());
    let ([per_token, tokens, ..], count) = (ids.dims(), weights.dims()[2]);
    let (calls, experts) = (&mut context.calls, &mut *context.indices);
    let assignments = || (0..tokens).flat_map(|token| (0..per_token).map(move |slot| [slot, token, 0, 0]));
    let is_skipped = |assignment: &[usize; 4]| ids.integer(*assignment) == NO_EXPERT;
    experts.clear();
    for assignment in assignments() {
        experts.push(if is_skipped(&assignment) { 0 } else { ids.index(assignment, count)? as u32 });
    }

    let own: Vec<_>;
    let packed = packed(node.source(0))?;
    let matrices = match packed {
        Some(packed) if experts.len() <= Routes::MAX && !assignments().any(|own| is_skipped(&own)) => {
            return Group::gather(node, packed, later)?.run(node, Some(Routes::new(experts, per_token)), calls);
        }
        Some(ref packed) => &packed[..],
        None => {
            own = (0..count).map(|expert| pack(weights.at(2, expert), calls)).collect::<Result<_>>()?;
            &own
        }
    };
    let step = Routes::MAX / per_token;
    for (first, experts) in (0..tokens).step_by(step).zip(experts.chunks(step * per_token)) {
        let [x, y] = [x, y].map(|view| view.slice(2, first..tokens.min(first + step)));
        let (routes, projection) =
            (Routes::new(experts, per_token), Projection::experts(matrices, y.matrix_mut::<f32>()?));
        with_float!(x.kind(), T => calls.grouped().precision(precision(node)).routed(x.matrix::<T>()?, routes, [projection]))?;
    }
    assignments().filter(is_skipped).for_each(|[slot, token, ..]| y.row([slot, token, 0]).bytes_mut().fill(0));
    Ok(())
}
