//! `millstone explain convolution`

use anyhow::{Result, ensure};
use millstone::dispatch::Dispatcher;
use millstone::{DataType, FilterSpec, Product, TensorSpec};

use super::target::Threads;
use super::window::{Images, Sliding, WindowArgs};
use super::{Planned, dims};

const EXAMPLES: &str = "\
Examples:
  millstone explain conv --input 1x3x224x224 --filters 64 --kernel 7 --stride 2 --padding 3
  millstone explain conv --input 1x56x56x64 --layout nhwc --padding same --winograd --threads 8
  millstone explain conv --input 1x28x28x192 --layout nhwc --depthwise --type u8 --cpu cortex-a55
  millstone explain conv --input 1x64x32x32 --filters 32 --kernel 4 --stride 2 --padding 1 --transposed";

/// Each phase of a transposed convolution is a plan to make and to print.
const MAX_PHASES: u64 = 1024;

/// Show the plan of a convolution
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct ConvolutionArgs {
    #[command(flatten)]
    window: WindowArgs,
    /// Output channels [default: as many as the input has]
    #[arg(long, alias = "out-channels", value_name = "N", value_parser = dims::size)]
    filters: Option<usize>,
    /// The groups that the channels are split into
    #[arg(long, value_name = "N", default_value = "1", value_parser = dims::size)]
    groups: usize,
    /// Make a group of each input channel
    #[arg(long, conflicts_with = "groups")]
    depthwise: bool,
    /// The type of the input: f32, or u8 or i8 with 8-bit filters
    #[arg(long = "type", alias = "activations", value_name = "TYPE", default_value = "f32")]
    data: DataType,
    /// The type of the output [default: f32; i32 for 8-bit input]
    #[arg(long, value_name = "TYPE")]
    store: Option<DataType>,
    /// Give 8-bit filters zero points
    #[arg(long)]
    zero_points: bool,
    /// Pack f32 filters for Winograd's F(2x2, 3x3), where it applies
    #[arg(long, conflicts_with = "transposed")]
    winograd: bool,
    /// Ask about a transposed convolution, in f32
    #[arg(long)]
    transposed: bool,
    /// The pixels that a transposed convolution adds after its output [default: 0]
    #[arg(long, value_name = "DIMS", num_args = 1.., requires = "transposed")]
    output_padding: Vec<String>,
}

impl ConvolutionArgs {
    pub fn plan(&self, dispatcher: &Dispatcher, threads: &Threads) -> Result<Planned> {
        let (images, data) = (self.window.images()?, self.data);
        ensure!(data == DataType::F32 || data.is_byte(), "a convolution's --type is f32, u8 or i8, not {data}");
        ensure!(!data.is_byte() || !(self.winograd || self.transposed), "--winograd and --transposed take only f32");
        ensure!(data.is_byte() || !self.zero_points, "--zero-points needs --type u8 or i8");
        let sliding = self.window.sliding(&images, 3)?;
        let (filters, description) = self.filters(&images, &sliding)?;

        let store = self.store.unwrap_or(if data.is_byte() { DataType::I32 } else { data });
        let output = filters.output_dims(&images.dims)?;
        let (x, y) = (TensorSpec::new(data, &images.dims)?, TensorSpec::new(store, &output)?);
        let options = Product::new().executor(threads);
        // An 8-bit output must have a scale, whose value changes no plan.
        let options = if store.is_byte() { options.output_quantization(1.0, 0) } else { options };
        Ok(Planned {
            operator: "convolution",
            query: format!("{data} {} into {store}, {description}, {}", images.description(), sliding.description),
            plans: dispatcher.plan_convolution(&options, x, &filters, y)?,
            output,
        })
    }

    /// The filters, and their description.
    fn filters(
        &self,
        images: &Images,
        Sliding { window, kernel, strides, .. }: &Sliding,
    ) -> Result<(FilterSpec, String)> {
        let (inputs, window) = (images.channels(), *window);
        let (outputs, groups) = (self.filters.unwrap_or(inputs), if self.depthwise { inputs } else { self.groups });
        ensure!(
            inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
            "{groups} groups must divide both the {inputs} input channels and the {outputs} filters"
        );
        let channels = if self.transposed { [inputs, outputs / groups] } else { [outputs, inputs / groups] };
        let dims = [&channels[..], kernel].concat();
        let (filters, kind) = if self.transposed {
            let phases: u64 = strides.iter().map(|&stride| stride as u64).product();
            ensure!(phases <= MAX_PHASES, "these strides are past the limit of {MAX_PHASES} phases");
            let extra = images.per_axis("--output-padding", &self.output_padding, dims::padding, 0)?;
            (FilterSpec::transposed(&dims, groups, window, &extra)?, "transposed filters")
        } else if self.data.is_byte() {
            let kind = if self.zero_points { "8-bit filters with zero points" } else { "8-bit filters" };
            (FilterSpec::integers(&dims, self.zero_points, groups, window)?, kind)
        } else if self.winograd {
            (FilterSpec::winograd(&dims, groups, window)?, "filters that allow Winograd")
        } else {
            (FilterSpec::new(&dims, groups, window)?, "filters")
        };
        let grouping = if groups > 1 { format!(" in {groups} groups") } else { String::new() };
        Ok((filters, format!("{outputs} {kind}{grouping}")))
    }
}
