//! The images and the sliding window that convolution and pooling have in common.

use anyhow::{Context, Result, bail, ensure};
use millstone::{Channels, Same, Window};

use super::dims;

#[derive(clap::Args)]
pub struct WindowArgs {
    /// The input's dimensions in the layout's order, such as 1x64x56x56; three of them for images of one dimension
    #[arg(long, value_name = "DIMS", num_args = 1.., required = true)]
    input: Vec<String>,
    /// Where the channels are
    #[arg(long, default_value = "nchw", ignore_case = true)]
    layout: ImageLayout,
    /// The window's size: one for all axes, or H and W [default: 3 for convolution, 2 for pooling]
    #[arg(long, alias = "kernel-size", value_name = "DIMS", num_args = 1..)]
    kernel: Vec<String>,
    /// The step from one window to the next [default: 1]
    #[arg(long, alias = "strides", value_name = "DIMS", num_args = 1..)]
    stride: Vec<String>,
    /// The step from one tap to the next [default: 1]
    #[arg(long, alias = "dilations", value_name = "DIMS", num_args = 1..)]
    dilation: Vec<String>,
    /// same, same-lower or valid; or pixels: for all sides, for H and W, or top, left, bottom, right [default: 0]
    #[arg(long, aliases = ["pad", "pads"], value_name = "DIMS", num_args = 1..)]
    padding: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ImageLayout {
    Nchw,
    Nhwc,
}

/// A batch of input images.
pub struct Images {
    pub dims: Vec<usize>,
    pub layout: Channels,
}

/// How a window moves over them.
pub struct Sliding {
    pub window: Window,
    pub kernel: Vec<usize>,
    pub strides: Vec<usize>,
    pub description: String,
}

impl WindowArgs {
    pub fn images(&self) -> Result<Images> {
        let dims = dims::list("--input", &self.input, dims::size)?;
        let (layout, example) = match self.layout {
            ImageLayout::Nchw => (Channels::First, "NxCxHxW, such as 1x64x56x56"),
            ImageLayout::Nhwc => (Channels::Last, "NxHxWxC, such as 1x56x56x64"),
        };
        ensure!((3..=4).contains(&dims.len()), "--input needs 4 sizes, {example}, or 3 with no H, not {}", dims.len());
        Ok(Images { dims, layout })
    }

    pub fn sliding(&self, images: &Images, default_kernel: usize) -> Result<Sliding> {
        let kernel = images.per_axis("--kernel", &self.kernel, dims::size, default_kernel)?;
        let strides = images.per_axis("--stride", &self.stride, dims::size, 1)?;
        let dilations = images.per_axis("--dilation", &self.dilation, dims::size, 1)?;
        let (window, padding) =
            self.padded(Window::new(images.layout).strides(&strides).dilations(&dilations), images)?;
        let [size, stride, dilation] = [&kernel, &strides, &dilations].map(|list| dims::text(list));
        let description = format!("kernel {size}, stride {stride}, dilation {dilation}, padding {padding}");
        Ok(Sliding { window, kernel, strides, description })
    }

    fn padded(&self, window: Window, images: &Images) -> Result<(Window, String)> {
        let rank = images.rank();
        let pixels = match &*self.padding.join(" ").to_lowercase().replace('_', "-") {
            "same" | "same-upper" => return Ok((window.same_padding(Same::Upper), "same".into())),
            "same-lower" => return Ok((window.same_padding(Same::Lower), "same-lower".into())),
            "" | "valid" => return Ok((window, "0".into())),
            _ => dims::list("--padding", &self.padding, dims::padding)
                .context("padding is same, same-lower, valid or numbers of pixels")?,
        };
        let (before, after) = match pixels.len() {
            1 => (vec![pixels[0]; rank], vec![pixels[0]; rank]),
            count if count == rank => (pixels.clone(), pixels),
            count if count == 2 * rank => (pixels[..rank].to_vec(), pixels[rank..].to_vec()),
            count => bail!("--padding has {count} values, but takes one, one for each axis or one for each side"),
        };
        let [first, last] = [&before, &after].map(|list| dims::text(list));
        let description = if before == after { first } else { format!("{first} before and {last} after") };
        Ok((window.padding(&before, &after), description))
    }
}

impl Images {
    /// The axes that a window moves along.
    pub fn rank(&self) -> usize {
        self.dims.len() - 2
    }

    pub fn channels(&self) -> usize {
        self.dims[if self.layout == Channels::First { 1 } else { self.dims.len() - 1 }]
    }

    pub fn description(&self) -> String {
        let layout = if self.layout == Channels::First { "NCHW" } else { "NHWC" };
        format!("{} {}", dims::text(&self.dims), if self.rank() == 1 { layout.replace('H', "") } else { layout.into() })
    }

    /// An option's value for each axis, where a single one stands for all.
    pub fn per_axis(
        &self,
        flag: &str,
        words: &[String],
        value: fn(&str) -> Result<usize>,
        default: usize,
    ) -> Result<Vec<usize>> {
        let values = if words.is_empty() { vec![default] } else { dims::list(flag, words, value)? };
        match values.len() {
            1 => Ok(vec![values[0]; self.rank()]),
            count if count == self.rank() => Ok(values),
            count => {
                bail!("{flag} has {count} values, but takes one, or one for each axis of a {}-D image", self.rank())
            }
        }
    }
}
