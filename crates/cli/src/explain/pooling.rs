//! `millstone explain pooling`

use anyhow::Result;
use millstone::dispatch::Dispatcher;
use millstone::{DataType, Pooling, TensorSpec};

use super::Planned;
use super::target::Threads;
use super::window::WindowArgs;

const EXAMPLES: &str = "\
Examples:
  millstone explain pool --input 1x64x112x112 --kernel 3 --stride 2 --padding 1
  millstone explain pool --input 1x55x55x96 --layout nhwc --kernel 3 --stride 2 --ceil-mode --type u8
  millstone explain pool --input 1x2048x7x7 --average --global";

/// Show the plan of a max or average pooling
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct PoolingArgs {
    #[command(flatten)]
    window: WindowArgs,
    /// Take the greatest of each window, as is the default
    #[arg(long, conflicts_with = "average")]
    max: bool,
    /// Take the mean of each window
    #[arg(long, alias = "avg")]
    average: bool,
    /// Pool each whole image into one pixel
    #[arg(long, conflicts_with_all = ["kernel", "stride", "dilation", "padding", "ceil_mode", "count_padding"])]
    global: bool,
    /// Round the number of windows up
    #[arg(long, alias = "ceil")]
    ceil_mode: bool,
    /// Count padding as zeros in an average
    #[arg(long, requires = "average", conflicts_with = "max")]
    count_padding: bool,
    /// The type of the images: f32, or for max pooling also u8 or i8
    #[arg(long = "type", value_name = "TYPE", default_value = "f32")]
    data: DataType,
}

impl PoolingArgs {
    pub fn plan(&self, dispatcher: &Dispatcher, threads: &Threads) -> Result<Planned> {
        let images = self.window.images()?;
        let (options, window) = if self.global {
            let pooling = if self.average { Pooling::global_average } else { Pooling::global_max };
            (pooling(images.layout), "global".into())
        } else {
            let (pooling, sliding) =
                (if self.average { Pooling::average } else { Pooling::max }, self.window.sliding(&images, 2)?);
            (pooling(&sliding.kernel, sliding.window), sliding.description)
        };
        let options = options.ceil_mode(self.ceil_mode).count_padding(self.count_padding).executor(threads);
        let output = options.output_dims(&images.dims)?;
        let (x, y) = (TensorSpec::new(self.data, &images.dims)?, TensorSpec::new(self.data, &output)?);

        let kind = if self.average { "average" } else { "max" };
        let mut query = format!("{kind} of {} {}, {window}", self.data, images.description());
        query += if self.ceil_mode { ", ceil mode" } else { "" };
        query += if self.count_padding { ", padding counted" } else { "" };
        Ok(Planned { operator: "pooling", query, plans: dispatcher.plan_pooling(&options, x, y)?, output })
    }
}
