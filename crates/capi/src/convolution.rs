//! Convolution and pooling.

use millstone::{Channels, Filters, Pooling, Quantization, Same, Window};

use crate::context::{Place, millstone_context};
use crate::pack::millstone_quantization;
use crate::pointers::{self, check, create, destroy, required, reserves_room};
use crate::product::millstone_product_options;
use crate::status::{Result, guard, millstone_status, unknown};
use crate::steps::{Steps, Target};
use crate::tensor::millstone_tensor;
use crate::types::{MILLSTONE_I8, MILLSTONE_U8};
use crate::view::Input;

/// Where the channels are among an image's dimensions: a `MILLSTONE_CHANNELS_*`. An image of one dimension has no H.
pub type millstone_channels = u32;
/// NCHW: N x C x H x W.
pub const MILLSTONE_CHANNELS_FIRST: millstone_channels = 0;
/// NHWC: N x H x W x C.
pub const MILLSTONE_CHANNELS_LAST: millstone_channels = 1;

/// How an image is padded: a `MILLSTONE_PAD_*`.
pub type millstone_padding = u32;
/// By the window's `before` and `after`.
pub const MILLSTONE_PAD_EXPLICIT: millstone_padding = 0;
/// So that each stride of the input has an output. An odd pixel goes after the image.
pub const MILLSTONE_PAD_SAME_UPPER: millstone_padding = 1;
/// The same, with an odd pixel before the image.
pub const MILLSTONE_PAD_SAME_LOWER: millstone_padding = 2;

/// What filters compute, and how: `MILLSTONE_DIRECT`, `MILLSTONE_WINOGRAD` or `MILLSTONE_TRANSPOSED`.
pub type millstone_filter_kind = u32;
/// A convolution, from F32, I8 or U8 weights of output channels x input channels of a group x H x W.
pub const MILLSTONE_DIRECT: millstone_filter_kind = 0;
/// The same from F32, by Winograd's F(2 x 2, 3 x 3) where that applies. It is faster, and rounds otherwise.
pub const MILLSTONE_WINOGRAD: millstone_filter_kind = 1;
/// A transposed convolution, from F32 weights of input channels x output channels of a group x H x W.
pub const MILLSTONE_TRANSPOSED: millstone_filter_kind = 2;

/// What pooling makes of a window: a `MILLSTONE_POOL_*`.
pub type millstone_pooling_kind = u32;
/// Its greatest value, for F32, I8 or U8.
pub const MILLSTONE_POOL_MAX: millstone_pooling_kind = 0;
/// Its mean, for F32.
pub const MILLSTONE_POOL_AVERAGE: millstone_pooling_kind = 1;

/// How a window moves over images. Each pair is H then W; images of one dimension take its first entry.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct millstone_window {
    /// The layout of the input and the output.
    channels: millstone_channels,
    /// How the input is padded.
    padding: millstone_padding,
    /// The steps from one window to the next; 0 for 1.
    strides: [usize; 2],
    /// The steps from one tap to the next; 0 for 1.
    dilations: [usize; 2],
    /// The pixels added before the image. A transposed convolution takes them off its output.
    before: [usize; 2],
    /// The pixels added after it.
    after: [usize; 2],
}

/// The options of `millstone_pack_filters`.
#[repr(C)]
pub struct millstone_filter_options {
    /// What they compute.
    kind: millstone_filter_kind,
    /// How they move.
    window: millstone_window,
    /// The groups of channels; 0 for 1.
    groups: usize,
    /// For a transposed convolution: the pixels added after its output.
    output_padding: [usize; 2],
    /// What 8-bit weights stand for, in all or for each output channel.
    quantization: millstone_quantization,
    /// For 8-bit weights: an I32 for each output channel that is added to its sums, unless it is absent.
    integer_bias: millstone_tensor,
    /// Zeros.
    reserved: [usize; 8],
}
reserves_room!(millstone_filter_options);

/// The options of `millstone_pool`.
#[repr(C)]
pub struct millstone_pooling_options {
    /// What it computes.
    kind: millstone_pooling_kind,
    /// How it moves.
    window: millstone_window,
    /// The size of a window; zeros for the whole image, when only the window's `channels` counts.
    size: [usize; 2],
    /// Unless 0, keeps a last window that overhangs the padded image.
    ceil_mode: u32,
    /// Unless 0, counts padding as zeros in an average.
    count_padding: u32,
    /// Zeros.
    reserved: [usize; 8],
}
reserves_room!(millstone_pooling_options);

/// The packed filters of a convolution, with their window. They serve images of any size.
pub struct millstone_filters(pub(crate) Filters);

/// The dimensions of an image's own, for images or filters of these.
fn image_rank(dims: &[usize]) -> Result<usize> {
    match dims.len() {
        rank @ (3 | 4) => Ok(rank - 2),
        rank => refuse!(MILLSTONE_INVALID_ARGUMENT, "images and filters have 3 or 4 dimensions, not {rank}"),
    }
}

impl millstone_window {
    fn channels(&self) -> Result<Channels> {
        match self.channels {
            MILLSTONE_CHANNELS_FIRST => Ok(Channels::First),
            MILLSTONE_CHANNELS_LAST => Ok(Channels::Last),
            other => unknown("millstone_channels", other),
        }
    }

    fn translate(&self, rank: usize) -> Result<Window> {
        let steps = |given: [usize; 2]| given.map(|step| step.max(1));
        let window = Window::new(self.channels()?)
            .strides(&steps(self.strides)[..rank])
            .dilations(&steps(self.dilations)[..rank]);
        match self.padding {
            MILLSTONE_PAD_EXPLICIT => Ok(window.padding(&self.before[..rank], &self.after[..rank])),
            MILLSTONE_PAD_SAME_UPPER => Ok(window.same_padding(Same::Upper)),
            MILLSTONE_PAD_SAME_LOWER => Ok(window.same_padding(Same::Lower)),
            other => unknown("millstone_padding", other),
        }
    }
}

impl millstone_filter_options {
    fn pack(&self, weights: Input<'_>) -> Result<Filters> {
        let rank = image_rank(weights.dims())?;
        let (window, groups, terms) =
            (self.window.translate(rank)?, self.groups.max(1), self.quantization.translate(&[])?);
        let is_integer = matches!(weights.tag(), MILLSTONE_I8 | MILLSTONE_U8);
        if terms.is_some() && !is_integer {
            return refuse!(MILLSTONE_INVALID_ARGUMENT, "`quantization` is for 8-bit weights");
        }
        if self.output_padding != [0; 2] && self.kind != MILLSTONE_TRANSPOSED {
            return refuse!(MILLSTONE_INVALID_ARGUMENT, "`output_padding` is for a transposed convolution");
        }
        let filters = match self.kind {
            MILLSTONE_DIRECT if is_integer => with_type!(T: [i8, u8] = weights => {
                Filters::from_integers(weights.tensor::<T>()?, terms.unwrap_or(Quantization::NONE), groups, window)
            })?,
            MILLSTONE_DIRECT => Filters::new(weights.tensor()?, groups, window)?,
            MILLSTONE_WINOGRAD => Filters::winograd(weights.tensor()?, groups, window)?,
            MILLSTONE_TRANSPOSED => {
                Filters::transposed(weights.tensor()?, groups, window, &self.output_padding[..rank])?
            }
            other => return unknown("millstone_filter_kind", other),
        };
        Ok(match self.integer_bias.optional_slice("integer_bias", &[])? {
            Some(bias) => filters.with_integer_bias(bias)?,
            None => filters,
        })
    }
}

impl millstone_pooling_options {
    fn translate<'a>(&self, dims: &[usize]) -> Result<Pooling<'a>> {
        let rank = image_rank(dims)?;
        let (size, window, channels) = (&self.size[..rank], self.window.translate(rank)?, self.window.channels()?);
        let pooling = match (self.kind, self.size) {
            (MILLSTONE_POOL_MAX, [0, 0]) => Pooling::global_max(channels),
            (MILLSTONE_POOL_MAX, _) => Pooling::max(size, window),
            (MILLSTONE_POOL_AVERAGE, [0, 0]) => Pooling::global_average(channels),
            (MILLSTONE_POOL_AVERAGE, _) => Pooling::average(size, window),
            (other, _) => return unknown("millstone_pooling_kind", other),
        };
        Ok(pooling.ceil_mode(self.ceil_mode != 0).count_padding(self.count_padding != 0))
    }
}

/// The body of a function that tells an output's dimensions.
unsafe fn answer_dims(
    rank: usize,
    input: *const usize,
    output: *mut usize,
    find: impl FnOnce(&[usize]) -> Result<Vec<usize>>,
) -> millstone_status {
    guard(|| {
        check(output, "output")?;
        // SAFETY: the header's contract.
        let dims = find(unsafe { pointers::array(input, rank, 4, "input") }?)?;
        // SAFETY: the output has room for as many dimensions as the input has.
        unsafe { output.copy_from(dims[..rank].as_ptr(), rank) };
        Ok(())
    })
}

/// Packs filters. The weights are in ONNX's order whatever the images' layout; strides can bring any other into it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_pack_filters(
    weights: millstone_tensor,
    options: *const millstone_filter_options,
    filters: *mut *mut millstone_filters,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe {
        create(filters, "filters", || {
            pointers::options(options, "options")?.pack(weights.input("weights", &[])?).map(millstone_filters)
        })
    }
}

/// Writes the `rank` dimensions of a convolution's output, for an input of these.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_convolved_dims(
    filters: *const millstone_filters,
    rank: usize,
    input: *const usize,
    output: *mut usize,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe { answer_dims(rank, input, output, |dims| Ok(required(filters, "filters")?.0.output_dims(dims)?)) }
}

/// Convolves each image of `x` into `y`.
///
/// F32 filters take F32, to floats or to I8 or U8. 8-bit filters take I8 or U8, to those or to I32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_convolve(
    context: *const millstone_context,
    x: millstone_tensor,
    filters: *const millstone_filters,
    y: millstone_tensor,
    options: *const millstone_product_options,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (place, millstone_filters(filters), options) =
            unsafe { (Place::of(context)?, required(filters, "filters")?, pointers::options(options, "options")?) };
        let (y, mut room) = (y.output("y", &[])?, Steps::new());
        let spans = [y.span()];
        let target = Target { channels: Some(filters.layout()), ..Target::new(&y, &spans) };
        let (x, product) = (x.input("x", &spans)?, options.product(place, &mut room, target)?);
        with_type!(X: [f32, i8, u8] = x => {
            let x = x.tensor::<X>()?;
            with_type!(Y: outputs = y => product.convolve(x, filters, y.tensor::<Y>()?))
        })
    })
}

/// Frees filters that no call is using.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_filters_free(filters: *mut millstone_filters) {
    // SAFETY: the header's contract.
    unsafe { destroy(filters) }
}

/// Writes the `rank` dimensions of a pooling's output, for an input of these.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_pooled_dims(
    options: *const millstone_pooling_options,
    rank: usize,
    input: *const usize,
    output: *mut usize,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe {
        answer_dims(rank, input, output, |dims| {
            Ok(pointers::options(options, "options")?.translate(dims)?.output_dims(dims)?)
        })
    }
}

/// Pools each channel of each image of `x` into `y`, which has the same type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_pool(
    context: *const millstone_context,
    x: millstone_tensor,
    y: millstone_tensor,
    options: *const millstone_pooling_options,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (place, options) = unsafe { (Place::of(context)?, pointers::options(options, "options")?) };
        let y = y.output("y", &[])?;
        let x = x.input("x", &[y.span()])?;
        let pooling = placed!(options.translate(x.dims())?, place);
        with_type!(T: [f32, i8, u8] = x => pooling.run(x.tensor::<T>()?, y.tensor()?))
    })
}
