//! Convolution and pooling.

use anyhow::{Context, Result, bail, ensure};
use millstone::{Channels, Same, Window};

use super::reader::Reader;
use crate::graph::Value;
use crate::operators::{Arithmetic, Convolution, Op, Pooled};

pub fn translate(node: &mut Reader<'_>, name: &str) -> Result<Option<Value>> {
    Ok(Some(match name {
        "Conv" | "ConvTranspose" => {
            let (x, weights) = (node.wide(0)?, node.wide(1)?);
            let (convolution, rank) = convolution(node, weights, name == "ConvTranspose")?;
            let y = node.graph.add(Op::Conv(convolution), &[x, weights])?;
            let Some(bias) = node.optional_wide(2)? else { return Ok(Some(y)) };
            let bias = node.graph.per_channel(bias, rank)?;
            node.graph.arithmetic(Arithmetic::Add, y, bias)?
        }
        "MaxPool" | "AveragePool" => {
            let pooled = pooled(node, name == "MaxPool")?;
            node.unary(Op::Pool(pooled))?
        }
        _ => return Ok(None),
    }))
}

/// For images of so many dimensions.
fn window(node: &mut Reader<'_>, dimensions: usize, takes_same_padding: bool) -> Result<Window> {
    ensure!((1..=2).contains(&dimensions), "images of {dimensions} dimensions are not supported");
    let mut list = |name, default| anyhow::Ok(node.sizes(name)?.filter(|list| !list.is_empty()).unwrap_or(default));
    let (strides, dilations) = (list("strides", vec![1; dimensions])?, list("dilations", vec![1; dimensions])?);
    let (pads, window) =
        (list("pads", vec![0; 2 * dimensions])?, Window::new(Channels::Last).strides(&strides).dilations(&dilations));
    // Runtimes differ on how far a dilated window is padded.
    let takes_same_padding = takes_same_padding && dilations.iter().all(|&dilation| dilation == 1);
    Ok(match node.text("auto_pad", "NOTSET")? {
        "NOTSET" | "" => window.padding(&pads[..pads.len() / 2], &pads[pads.len() / 2..]),
        "VALID" => window,
        "SAME_UPPER" if takes_same_padding => window.same_padding(Same::Upper),
        "SAME_LOWER" if takes_same_padding => window.same_padding(Same::Lower),
        other => bail!("its padding {other} is not supported"),
    })
}

/// Its options, and the rank of its images.
pub fn convolution(node: &mut Reader<'_>, weights: Value, is_transposed: bool) -> Result<(Convolution, usize)> {
    node.ignore(&["kernel_shape"]);
    let dims = node.graph.dims(weights).context("the shape of its weights must be known before a run")?;
    let dimensions = dims.len().saturating_sub(2);
    let (window, groups) = (window(node, dimensions, !is_transposed)?, node.int("group", 1)?.try_into()?);
    let output_padding = node.sizes("output_padding")?.unwrap_or_else(|| vec![0; dimensions]);
    let convolution = Convolution { window, groups, output_padding: is_transposed.then_some(output_padding) };
    convolution.spec(&dims)?;
    Ok((convolution, dims.len()))
}

pub fn pooled(node: &mut Reader<'_>, is_max: bool) -> Result<Pooled> {
    node.ignore(&["storage_order"]);
    let size = node.sizes("kernel_shape")?.context("it lacks `kernel_shape`")?;
    let (ceil, counts_padding) = (node.flag("ceil_mode")?, node.flag("count_include_pad")?);
    // Runtimes differ on whether an overhang counts as padding.
    ensure!(!(ceil && counts_padding), "`ceil_mode` is not supported with `count_include_pad`");
    let (window, image) = (window(node, size.len(), !ceil)?, vec![Pooled::LONG; size.len() + 2]);
    // ONNX has no window that is larger than the padded image. ONNX Runtime has, and changed its divisor at version 19.
    let counts_overhang = counts_padding && node.node.version < 19;
    let pooled = match is_max {
        true => Pooled::Max { size, window, ceil },
        false => Pooled::Mean { size, window, ceil, counts_padding, counts_overhang },
    };
    pooled.pooling().output_dims(&image)?;
    Ok(pooled)
}
