//! Convolution and pooling.
//!
//! | Step | Files |
//! | --- | --- |
//! | describe and pack filters | `spec`, `packing`, `filters`, `bank` |
//! | save them, and borrow them back | `saved` |
//! | check a call, and find where its windows lie | `spec`, `pooling`, `window`, `slide`, `phases` |
//! | plan each of its layers, and run the plan | `layer`, `algorithms`, `call` |
//! | read and write any layout | `image`, `copies`, `sink` |

mod algorithms;
mod bank;
mod call;
mod copies;
mod filters;
mod image;
mod layer;
mod packing;
mod phases;
mod pooling;
#[cfg(feature = "saved")]
mod saved;
mod sink;
mod slide;
mod spec;
mod window;

use alloc::vec::Vec;

use self::algorithms::CONVOLUTION;
use self::call::Call;
pub use self::filters::Filters;
use self::image::{Images, Shape};
use self::layer::Fold;
pub use self::pooling::Pooling;
pub use self::spec::FilterSpec;
pub use self::window::{Channels, Same, Window};
use crate::dispatch::{Dispatcher, ExplainedPlan};
use crate::product::Product;
use crate::types::{Element, Result};
use crate::view::{TensorMut, TensorRef, TensorSpec};

impl Product<'_, f32> {
    /// Convolves each image of `x` into `y`, whose dimensions [`Filters::output_dims`] gives.
    ///
    /// | Filters | `x` | `y` |
    /// | --- | --- | --- |
    /// | `f32` | `f32` | `f32`, `f16`, `bf16`, `i8`, `u8` |
    /// | `i8`, `u8` | `i8`, `u8` | all the above, `i32` |
    ///
    /// The epilogue sees each image of `y` as a matrix. [`Channels::per_channel`] makes a bias for it, and
    /// [`Channels::matrices`] a residual.
    ///
    /// ```
    /// use millstone::{Channels, Filters, Product, Step, TensorMut, TensorRef, Window};
    ///
    /// // One 2 x 2 filter on one channel, with a column of padding on the left.
    /// let window = Window::new(Channels::First).padding(&[0, 1], &[0, 0]);
    /// let filters = Filters::new(TensorRef::new(&[1.0; 4], &[1, 1, 2, 2])?, 1, window)?;
    /// let (x, dims) = ([1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [1, 1, 2, 3]);
    /// let mut y = [0.0f32; 3];
    /// Product::new()
    ///     .epilogue(&[Step::Add(Channels::First.per_channel(&[-10.0])), Step::Relu])
    ///     .convolve(TensorRef::new(&x, &dims)?, &filters, TensorMut::new(&mut y, &filters.output_dims(&dims)?)?)?;
    /// assert_eq!(y, [0.0, 2.0, 6.0]);
    /// # Ok::<(), millstone::Error>(())
    /// ```
    pub fn convolve<X: Element, Y: Element<Epilogue = f32>>(
        self,
        x: TensorRef<'_, X>,
        filters: &Filters,
        mut y: TensorMut<'_, Y>,
    ) -> Result<()> {
        let (x, y) = (filters.layout().input(&x)?, filters.layout().output(&mut y)?);
        self.convolve_images(filters, [&x.0, &y.0], [&x.1, &y.1])
    }

    fn convolve_images(self, filters: &Filters, shapes: [&Shape; 2], images: [&Images<'_>; 2]) -> Result<()> {
        let (options, terms) = ((&self.epilogue, &self.input), &filters.terms(images[0].data, &self.input)?);
        self.context.open(|engine, planner, mut resources| {
            filters.spec().for_each_layer(options, shapes, &mut |layer, post_ops| {
                let mut call = Call::new(engine, layer, images, post_ops);
                if let Fold::Filters { bank, .. } = layer.fold {
                    (call.bank, call.terms) = (Some(&filters.banks[bank]), terms.as_ref());
                }
                algorithms::run(&CONVOLUTION, planner, &call, &mut resources)
            })
        })
    }
}

impl Dispatcher {
    /// The plan of [`Product::convolve`] with these options, whose engine is not looked at. A transposed convolution may
    /// have one for each phase of its stride, and an empty output has none.
    pub fn plan_convolution(
        &self,
        options: &Product<'_, f32>,
        x: TensorSpec,
        filters: &FilterSpec,
        y: TensorSpec,
    ) -> Result<Vec<ExplainedPlan>> {
        let (planner, mut plans) = (self.planner(options.context.executor), Vec::new());
        let [x, y] = [x, y].map(|tensor| filters.window.channels.shape(tensor.axes.own(), tensor.data));
        filters.for_each_layer((&options.epilogue, &options.input), [&x?, &y?], &mut |layer, _| {
            algorithms::explain(&CONVOLUTION, &planner, layer).map(|plan| plans.push(plan))
        })?;
        Ok(plans)
    }
}
