//! Several products on one input, in one parallel call.

mod experts;
mod routes;

use core::{array, slice};

pub use self::routes::Routes;
use super::linear_geometry;
use super::problem::{Oriented, Problem, Quantized};
use super::request::{Matrices, Request};
use crate::context::{Context, Resources, context_methods};
use crate::driver::{Call, Geometry, GroupPlan, Member};
use crate::epilogue::Epilogue;
use crate::pack::PackedWeights;
use crate::step::Step;
use crate::types::{DataType, Element, Error, Precision, Result};
use crate::view::{MatMut, MatRef, RawMatrix, RawShape};

/// The options of one call of several [`linear`](super::Product::linear) products that share their input.
///
/// Threads are woken once, and activations are rounded once. The bits are those of separate calls.
///
/// ```
/// use millstone::{Grouped, MatMut, MatRef, PackedWeights, Projection, Step, f16};
///
/// let sum = PackedWeights::new(MatRef::row_major(&[1.0f32, 1.0], 1, 2)?)?;
/// let differences = PackedWeights::new(MatRef::row_major(&[1.0f32, -1.0, -1.0, 1.0], 2, 2)?)?;
///
/// let (mut y, mut z) = ([f16::ZERO], [0.0f32; 2]);
/// Grouped::new().linear(
///     MatRef::row_major(&[5.0f32, 3.0], 1, 2)?,
///     [
///         Projection::new(&sum, MatMut::row_major(&mut y, 1, 1)?),
///         Projection::new(&differences, MatMut::row_major(&mut z, 1, 2)?).epilogue(&[Step::Relu]),
///     ],
/// )?;
/// assert_eq!((y[0].to_f32(), z), (8.0, [2.0, 0.0]));
/// # Ok::<(), millstone::Error>(())
/// ```
#[must_use = "a group does nothing until it is given its products"]
pub struct Grouped<'a> {
    precision: Precision,
    f16_sums: bool,
    context: Context<'a>,
}

/// One of a group's products: its weights, its `f32`, `f16` or `bf16` output, and its epilogue.
#[must_use = "a projection does nothing until it is given to a group"]
pub struct Projection<'a> {
    weights: &'a [PackedWeights],
    biases: Option<RawMatrix<'a>>,
    output: RawMatrix<'a>,
    epilogue: Epilogue<'a>,
}

impl<'a> Projection<'a> {
    /// `y = x * weightsᵀ`, for [`Grouped::linear`].
    #[inline]
    pub fn new<Y: Element<Epilogue = f32>>(weights: &'a PackedWeights, y: MatMut<'a, Y>) -> Self {
        Self::experts(slice::from_ref(weights), y)
    }

    /// Weights of one format and size for each expert, for [`Grouped::routed`].
    #[inline]
    pub fn experts<Y: Element<Epilogue = f32>>(weights: &'a [PackedWeights], y: MatMut<'a, Y>) -> Self {
        Self { weights, biases: None, output: y.raw(), epilogue: Epilogue::plain() }
    }

    /// Gives each expert a row of biases, for [`Grouped::routed`]. They are added before the routing weight multiplies.
    #[inline]
    pub fn expert_biases(self, biases: MatRef<'a, f32>) -> Self {
        Self { biases: Some(biases.raw()), ..self }
    }

    /// Applies these steps in order. Their operands have the rows and columns of `y`.
    #[inline]
    pub fn epilogue(mut self, steps: &'a [Step<'a, f32>]) -> Self {
        self.epilogue.steps = steps;
        self
    }

    /// Checks it against the input. Gives the product of its first weights, with the output's rows as tokens.
    fn problem(&mut self, x: &RawShape<2>, precision: Precision, f16_sums: bool) -> Result<Problem> {
        let first = self.weights.first().ok_or(Error::InvalidArgument("a projection has at least one expert"))?;
        let x = RawShape { dims: [self.output.rows(), x.dims[1]], ..*x };
        let geometry =
            Geometry { precision, f16_sums, ..linear_geometry(&first.as_read(x.data).raw(), &x, &self.output)? };
        if !x.data.widens_to_f32() || !geometry.output_type.widens_to_f32() {
            return Err(Error::InvalidArgument("a group's input and outputs are f32, f16 or bf16"));
        }
        Problem::new(Oriented { geometry, is_transposed: false }, &mut self.epilogue, Quantized::default())
    }

    fn check_routes(&self, geometry: &Geometry, routes: &Routes<'_>, tokens: usize) -> Result<()> {
        if geometry.n != routes.experts.len() {
            Error::check_size("rows of y, one for each token or each route", tokens, geometry.n)?;
            if geometry.output_type != DataType::F32 || geometry.output.col != size_of::<f32>() as isize {
                return Err(Error::InvalidArgument("an output that adds up routes has contiguous rows of f32"));
            }
        }
        if let Some(biases) = &self.biases {
            Error::check_size("rows of biases, one for each expert", self.weights.len(), biases.rows())?;
            Error::check_size("columns of biases, one for each feature", geometry.m, biases.cols())?;
        }
        let kind = |weights: &PackedWeights| (weights.layout(), weights.block(), weights.features(), weights.depth());
        for &expert in routes.experts {
            let (index, len) = (expert as usize, self.weights.len());
            if kind(self.weights.get(index).ok_or(Error::IndexOutOfRange { index, len })?) != kind(&self.weights[0]) {
                return Err(Error::InvalidArgument("a projection's experts have one format and one size"));
            }
        }
        Ok(())
    }
}

impl Default for Grouped<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> Grouped<'a> {
    /// Exact products, on the native engine and the calling thread.
    #[inline]
    pub fn new() -> Self {
        Self { precision: Precision::Exact, f16_sums: false, context: Context::default() }
    }

    /// Lets the products round the activations for speed.
    #[inline]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// As [`allow_f16_sums`](super::Product::allow_f16_sums), for those of the products whose weights are `f16`.
    #[inline]
    pub fn allow_f16_sums(self, allowed: bool) -> Self {
        Self { f16_sums: allowed, ..self }
    }

    context_methods!('a);

    /// Computes each projection of `x`, which has a row of `f32`, `f16` or `bf16` for each token.
    pub fn linear<X: Element, const N: usize>(
        self,
        x: MatRef<'_, X>,
        mut projections: [Projection<'_>; N],
    ) -> Result<()> {
        let x = x.raw();
        let problems = try_from_fn::<_, N>(|index| {
            let problem = projections[index].problem(&x, self.precision, self.f16_sums)?;
            Error::check_size("rows of y, one for each token", x.rows(), problem.shape.geometry.n)?;
            Error::check_size("experts of a projection that is not routed", 1, projections[index].weights.len())?;
            match projections[index].biases {
                Some(_) => Err(Error::InvalidArgument("only routed experts have biases; add others by a step")),
                None => Ok(problem),
            }
        })?;
        let matrices =
            projections.each_ref().map(|own| Matrices::Packed(x, own.weights[0].as_read(x.data), own.output));
        self.context.open(|engine, planner, Resources { mut scheduler, schedules, log }| {
            let mut members = try_from_fn::<_, N>(|index| {
                let schedule = schedules.get(planner, &problems[index].shape.geometry)?.schedule;
                Ok(Member::new(schedule, problems[index].needs(&schedule).0))
            })?;
            let plan = GroupPlan::new(planner, x.shape(), &mut members);
            let calls: [_; N] = array::from_fn(|index| {
                let (problem, member, epilogue) = (&problems[index], &members[index], projections[index].epilogue);
                log.record(Some(member.schedule.choice.kernel), || plan.summary("grouped", member));
                let request = Request {
                    shape: &problem.shape,
                    matrices: &matrices[index],
                    epilogue,
                    quantized: Quantized::default(),
                };
                request.on_nest(engine, problem, &member.schedule)
            });
            plan.run(engine, x, (&members, &calls.each_ref().map(|call| call as &dyn Call)), &mut scheduler)
        })
    }

    /// A mixture of experts: multiplies each [assignment](Routes)'s input by its expert's weights, adds that
    /// expert's [biases](Projection::expert_biases) if there are any, and multiplies by its own weight if it has one.
    ///
    /// `x` has a row for each token or for each assignment, and so does each output. A token's row of an output is the
    /// sum over its assignments, added in the order of their experts; that takes contiguous rows of `f32`. Epilogues
    /// come last.
    ///
    /// ```
    /// use millstone::{Grouped, MatMut, MatRef, PackedWeights, Projection, Routes};
    ///
    /// let expert = |weight: f32| PackedWeights::new(MatRef::row_major(&[weight], 1, 1)?);
    /// let experts = [expert(1.0)?, expert(10.0)?, expert(100.0)?];
    ///
    /// // Two tokens, with two experts each.
    /// let routes = Routes::new(&[0, 2, 1, 0], 2).weights(&[0.5, 0.5, 0.75, 0.25]);
    /// let (x, mut y) = (MatRef::row_major(&[2.0f32, 4.0], 2, 1)?, [0.0f32; 2]);
    /// Grouped::new().routed(x, routes, [Projection::experts(&experts, MatMut::row_major(&mut y, 2, 1)?)])?;
    /// assert_eq!(y, [101.0, 31.0]);
    /// # Ok::<(), millstone::Error>(())
    /// ```
    pub fn routed<X: Element, const N: usize>(
        self,
        x: MatRef<'_, X>,
        routes: Routes<'_>,
        mut projections: [Projection<'_>; N],
    ) -> Result<()> {
        let (x, tokens) = (x.raw(), routes.tokens()?);
        if x.rows() != routes.experts.len() {
            Error::check_size("rows of x, one for each token or each route", tokens, x.rows())?;
        }
        let geometries = try_from_fn::<_, N>(|index| {
            let geometry = projections[index].problem(&x, self.precision, self.f16_sums)?.shape.geometry;
            projections[index].check_routes(&geometry, &routes, tokens).map(|()| geometry)
        })?;
        self.context.open(|engine, planner, resources| {
            let mut parts: [_; N] = array::from_fn(|index| experts::Part::new(&projections[index], geometries[index]));
            experts::run(engine, planner, (x, routes), &mut parts, resources)
        })
    }
}

/// An array of results, or the first error.
fn try_from_fn<T, const N: usize>(mut make: impl FnMut(usize) -> Result<T>) -> Result<[T; N]> {
    let mut made = [const { None }; N];
    for (index, place) in made.iter_mut().enumerate() {
        *place = Some(make(index)?);
    }
    Ok(made.map(|item| item.expect("all were made")))
}
