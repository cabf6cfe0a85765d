//! Products that share their input.

use millstone::{Element, Grouped, MatRef, Projection, Routes};

use crate::context::{Place, millstone_context};
use crate::pack::millstone_weights;
use crate::pointers::{self, array, required, reserves_room};
use crate::status::{Result, guard, millstone_status};
use crate::steps::{Steps, Target, millstone_step};
use crate::tensor::millstone_tensor;
use crate::types::{self, millstone_precision};
use crate::view::{Output, Span};

/// The most projections of one call.
pub const MILLSTONE_MAX_PROJECTIONS: usize = 4;

/// One product of a group.
#[repr(C)]
pub struct millstone_projection {
    /// Its weights; for `millstone_routed`, a stack of experts of one format and size.
    weights: *const millstone_weights,
    /// Its output: F32, F16 or BF16.
    y: millstone_tensor,
    /// Its epilogue.
    steps: *const millstone_step,
    /// At most `MILLSTONE_MAX_STEPS`.
    step_count: usize,
}

/// The options of `millstone_grouped` and `millstone_routed`.
#[repr(C)]
pub struct millstone_group_options {
    /// For all projections.
    precision: millstone_precision,
    /// As in `millstone_product_options`.
    f16_sums: u32,
    /// For `millstone_routed`: an F32 factor for each expert assignment, with no gaps; if absent, 1.
    route_weights: millstone_tensor,
    /// For `millstone_routed`: null, or a tensor for each projection. Each is absent, or F32 with a row of biases for
    /// each expert. They are added before an assignment's factor multiplies.
    expert_biases: *const millstone_tensor,
    /// Zeros.
    reserved: [usize; 7],
}
reserves_room!(millstone_group_options);

impl millstone_projection {
    fn translate<'a>(&'a self, y: Output<'a>, room: &'a mut Steps<'a, f32>, spans: &[Span]) -> Result<Projection<'a>> {
        // SAFETY: the header's contract.
        let (millstone_weights(experts), steps) = unsafe {
            (required(self.weights, "weights")?, room.translate(self.steps, self.step_count, Target::new(&y, spans))?)
        };
        with_type!(Y: floats = y => y.matrix::<Y>().map(|y| Projection::experts(experts, y).epilogue(steps)))
    }
}

impl millstone_group_options {
    fn routes<'a>(&'a self, experts: Option<&'a millstone_tensor>, spans: &[Span]) -> Result<Option<Routes<'a>>> {
        let weights = self.route_weights.optional_slice("route_weights", spans)?;
        let experts = match (experts, weights) {
            (Some(experts), _) => experts.input("experts", spans)?,
            (None, None) => return Ok(None),
            (None, Some(_)) => return refuse!(MILLSTONE_INVALID_ARGUMENT, "`route_weights` is for `millstone_routed`"),
        };
        let routes = Routes::new(experts.indices()?, experts.size()[1]);
        Ok(Some(weights.map_or(routes, |weights| routes.weights(weights))))
    }
}

/// The safe API takes an array, whose length must be known when it is compiled.
fn run_as_array<X: Element>(
    group: Grouped<'_>,
    x: MatRef<'_, X>,
    routes: Option<Routes<'_>>,
    projections: [Option<Projection<'_>>; MILLSTONE_MAX_PROJECTIONS],
) -> Result<()> {
    macro_rules! run {
        ($($projection:ident),*) => {
            Ok(match routes {
                Some(routes) => group.routed(x, routes, [$($projection),*]),
                None => group.linear(x, [$($projection),*]),
            }?)
        };
    }
    match projections {
        [None, ..] => refuse!(MILLSTONE_INVALID_ARGUMENT, "a group has at least one projection"),
        [Some(a), None, ..] => run!(a),
        [Some(a), Some(b), None, _] => run!(a, b),
        [Some(a), Some(b), Some(c), None] => run!(a, b, c),
        [Some(a), Some(b), Some(c), Some(d)] => run!(a, b, c, d),
    }
}

unsafe fn run_group(
    context: *const millstone_context,
    x: &millstone_tensor,
    experts: Option<&millstone_tensor>,
    (projections, count): (*const millstone_projection, usize),
    options: *const millstone_group_options,
) -> Result<()> {
    // SAFETY: the header's contract.
    let (place, given, options) = unsafe {
        let given = array(projections, count, MILLSTONE_MAX_PROJECTIONS, "projections")?;
        (Place::of(context)?, given, pointers::options(options, "options")?)
    };
    let biased = if options.expert_biases.is_null() { 0 } else { count };
    // SAFETY: the header's contract.
    let biases = unsafe { array(options.expert_biases, biased, MILLSTONE_MAX_PROJECTIONS, "expert_biases") }?;
    let mut spans = [Span::default(); MILLSTONE_MAX_PROJECTIONS];
    let mut outputs = [const { None }; MILLSTONE_MAX_PROJECTIONS];
    for (index, projection) in given.iter().enumerate() {
        spans[index] = outputs[index].insert(projection.y.output("y", &spans)?).span();
    }
    let (x, routes) = (x.input("x", &spans)?, options.routes(experts, &spans)?);

    let mut rooms: [_; MILLSTONE_MAX_PROJECTIONS] = std::array::from_fn(|_| Steps::new());
    let mut projections = [const { None }; MILLSTONE_MAX_PROJECTIONS];
    for (index, (y, room)) in outputs.into_iter().flatten().zip(&mut rooms).enumerate() {
        let projection = given[index].translate(y, room, &spans)?;
        projections[index] =
            Some(match biases.get(index).map_or(Ok(None), |own| own.optional("expert_biases", &spans))? {
                Some(biases) => projection.expert_biases(biases.matrix()?),
                None => projection,
            });
    }
    let group = placed!(Grouped::new(), place).precision(types::precision(options.precision)?);
    let group = group.allow_f16_sums(options.f16_sums != 0);
    with_type!(X: floats = x => run_as_array(group, x.matrix::<X>()?, routes, projections))
}

/// `millstone_linear` for each projection of `x`, with the same bits. Threads are woken once, and `x` is rounded once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_grouped(
    context: *const millstone_context,
    x: millstone_tensor,
    projections: *const millstone_projection,
    count: usize,
    options: *const millstone_group_options,
) -> millstone_status {
    // SAFETY: the header's contract.
    guard(|| unsafe { run_group(context, &x, None, (projections, count), options) })
}

/// A mixture of experts (MoE). `experts` is I32 with no gaps: a row of indices for each token. Each index makes an
/// expert assignment, or route.
///
/// `x` has a row for each token or for each assignment, and so does each output. A token's row of an output is the sum
/// over its assignments, which takes contiguous rows of F32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_routed(
    context: *const millstone_context,
    x: millstone_tensor,
    experts: millstone_tensor,
    projections: *const millstone_projection,
    count: usize,
    options: *const millstone_group_options,
) -> millstone_status {
    // SAFETY: the header's contract.
    guard(|| unsafe { run_group(context, &x, Some(&experts), (projections, count), options) })
}
