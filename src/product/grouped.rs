//! Several products on one input, in one parallel call.

use core::marker::PhantomData;
use core::{array, slice};

use super::batch::Batch;
use super::epilogue::Epilogue;
use super::request::{Orientation, Request};
use super::{Product, Step};
use crate::context::{Context, context_methods};
use crate::driver::grouped::{self, Member, Routes};
use crate::driver::{Geometry, Unstaged};
use crate::inventory::Form;
use crate::{DataType, Element, Engine, Error, MatMut, MatRef, PackedWeights, Precision, Result, Scratch};

/// The options of one call of several [`linear`](Product::linear) products that share their input.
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
    /// That of the first weights, with the output's rows as tokens.
    geometry: Result<Geometry>,
    output: *mut u8,
    epilogue: Epilogue<'a, f32>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Projection<'a> {
    /// `y = x * weightsᵀ`, for [`Grouped::linear`].
    #[inline]
    pub fn new<Y: Element<Epilogue = f32>>(weights: &'a PackedWeights, y: MatMut<'a, Y>) -> Self {
        Self::experts(slice::from_ref(weights), y)
    }

    /// Weights of one format and size for each expert, for [`Grouped::routed`].
    #[inline]
    pub fn experts<Y: Element<Epilogue = f32>>(weights: &'a [PackedWeights], mut y: MatMut<'a, Y>) -> Self {
        let first = weights.first().ok_or(Error::InvalidArgument("a projection has at least one expert"));
        let geometry =
            first.and_then(|first| Product::<f32>::new().linear_geometry((y.shape().rows, first.depth()), first, &y));
        Self { weights, geometry, output: y.origin(), epilogue: Epilogue::plain(), borrow: PhantomData }
    }

    /// Applies these steps in order. Their operands have the rows and columns of `y`.
    #[inline]
    pub fn epilogue(mut self, steps: &'a [Step<'a, f32>]) -> Self {
        self.epilogue.steps = steps;
        self
    }

    /// Checks it against the input, and completes its geometry.
    fn prepare(&mut self, x: &Unstaged, precision: Precision, f16_sums: bool) -> Result<Geometry> {
        let geometry = self.geometry.as_mut().map_err(|error| error.clone())?;
        Error::check_size("columns of x, the weights' depth", geometry.k, x.depth)?;
        if !x.data.widens_to_f32() || !geometry.output_type.widens_to_f32() {
            return Err(Error::InvalidArgument("a group's input and outputs are f32, f16 or bf16"));
        }
        self.epilogue.check(geometry.output_type, (geometry.n, geometry.m), &Batch::SINGLE)?;
        let read = self.weights[0].as_read(x.data);
        (geometry.layout, geometry.block, geometry.weights) = (read.layout(), read.block(), read.strides());
        (geometry.precision, geometry.f16_sums) = (precision, f16_sums);
        (geometry.activation_type, geometry.activations) = (x.data, x.strides);
        geometry.activation_form =
            Form::of_contiguous(x.data, geometry.k).filter(|_| x.strides.col == x.data.size() as isize);
        Ok(*geometry)
    }

    fn check_routes(&self, geometry: &Geometry, routes: &Routes<'_>, tokens: usize) -> Result<()> {
        if geometry.n != routes.experts.len() {
            Error::check_size("rows of y, one for each token or each route", tokens, geometry.n)?;
            if geometry.output_type != DataType::F32 || geometry.output.col != size_of::<f32>() as isize {
                return Err(Error::InvalidArgument("an output that adds up routes has contiguous rows of f32"));
            }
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

    fn request<'b>(&'b self, engine: &'b Engine, x: &Unstaged) -> Request<'b, f32> {
        let geometry = self.geometry.as_ref().expect("it has been prepared");
        Request {
            engine,
            geometry,
            orientation: Orientation::RowsAreTokens,
            batch: &Batch::SINGLE,
            origins: [x.origin, self.weights[0].as_read(x.data).origin(), self.output],
            epilogue: self.epilogue,
            integers: None,
            accumulates: false,
            bias: Default::default(),
        }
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

    /// As [`Product::allow_f16_sums`], for those of the products whose weights are `f16`.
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
        let (engine, x) = (self.context.engine()?, unstaged(x));
        for projection in &mut projections {
            let geometry = projection.prepare(&x, self.precision, self.f16_sums)?;
            Error::check_size("rows of y, one for each token", x.tokens, geometry.n)?;
            Error::check_size("experts of a projection that is not routed", 1, projection.weights.len())?;
        }
        let requests = projections.each_ref().map(|projection| projection.request(engine, &x));
        let members = members(&projections, &requests);
        // SAFETY: the views are checked and borrowed, and the geometries are theirs.
        Scratch::with(self.context.scratch, |scratch| unsafe {
            grouped::run(engine, &x, &members, &mut [const { None }; N], self.context.executor, scratch)
        })
    }

    /// A mixture of experts: multiplies each [assignment](Routes)'s input by its expert's weights, and by its own
    /// weight if it has one.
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
        let (engine, x, tokens) = (self.context.engine()?, unstaged(x), routes.tokens()?);
        if x.tokens != routes.experts.len() {
            Error::check_size("rows of x, one for each token or each route", tokens, x.tokens)?;
        }
        for projection in &mut projections {
            let geometry = projection.prepare(&x, self.precision, self.f16_sums)?;
            projection.check_routes(&geometry, &routes, tokens)?;
        }
        let requests = projections.each_ref().map(|projection| projection.request(engine, &x));
        let members = members(&projections, &requests);
        // SAFETY: the views and the routes are checked and borrowed, and the geometries are theirs.
        Scratch::with(self.context.scratch, |scratch| unsafe {
            grouped::run_routed(engine, &x, routes, &members, &mut [const { None }; N], self.context.executor, scratch)
        })
    }
}

fn unstaged<X: Element>(x: MatRef<'_, X>) -> Unstaged {
    let (shape, strides) = (x.shape(), x.shape().byte_strides(size_of::<X>()));
    Unstaged { origin: x.origin(), data: X::TYPE, strides, tokens: shape.rows, depth: shape.cols }
}

fn members<'a, const N: usize>(
    projections: &'a [Projection<'_>; N],
    requests: &'a [Request<'_, f32>; N],
) -> [Member<'a>; N] {
    array::from_fn(|index| Member {
        geometry: requests[index].geometry,
        call: &requests[index],
        experts: projections[index].weights,
    })
}
