//! Convolution and pooling, with their sizes spelled out as explicit padding, which tract gets right for any length.

use tract_onnx::pb::attribute_proto::AttributeType;
use tract_onnx::pb::{AttributeProto, NodeProto};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::array::{Pad, PadMode, Slice};

use super::node::{Node, Outputs};
use super::stock;
use crate::graph::Assumptions;

const CHANNELS: &str = "the channels of its input and its filters";

/// A window along one axis of an image.
struct Extent {
    len: TDim,
    /// From the first tap to the last, counting both.
    span: usize,
    stride: usize,
    before: usize,
    after: usize,
}

impl Extent {
    fn fits(&self, assumptions: &mut Assumptions) -> bool {
        assumptions.at_least(&(self.len.clone() + self.before + self.after), &self.span.into())
    }
}

/// An attribute of so many values, which are at least its default.
fn list(node: &Node<'_>, name: &str, default: usize, count: usize) -> TractResult<Vec<usize>> {
    let values = node.proto.get_attr_opt_vec(name)?.filter(|values| !values.is_empty());
    let values = values.unwrap_or_else(|| vec![default; count]);
    ensure!(values.len() == count, "`{name}` has {} values, not {count}", values.len());
    ensure!(values.iter().all(|&value| value >= default), "`{name}` has a value under {default}");
    Ok(values)
}

fn auto_pad<'a>(node: &Node<'a>) -> TractResult<&'a str> {
    Ok(node.proto.get_attr_opt("auto_pad")?.filter(|mode: &&str| !mode.is_empty()).unwrap_or("NOTSET"))
}

fn extents(node: &Node<'_>, taps: &[usize]) -> TractResult<Vec<Extent>> {
    let (shape, rank) = (node.shape(0)?, taps.len());
    ensure!(
        shape.len() == rank + 2 && !taps.contains(&0),
        "a window of {taps:?} does not fit an input of {} axes",
        shape.len()
    );
    let (strides, dilations) = (list(node, "strides", 1, rank)?, list(node, "dilations", 1, rank)?);
    let pads = if auto_pad(node)? == "NOTSET" { list(node, "pads", 0, 2 * rank)? } else { vec![0; 2 * rank] };
    let extent = |axis: usize| Extent {
        len: shape[axis + 2].clone(),
        span: (taps[axis] - 1) * dilations[axis] + 1,
        stride: strides[axis],
        before: pads[axis],
        after: pads[rank + axis],
    };
    Ok((0..rank).map(extent).collect())
}

fn set_list(proto: &mut NodeProto, name: &str, values: impl Iterator<Item = usize>) {
    proto.attribute.retain(|attribute| attribute.name != name);
    let (r#type, ints) = (AttributeType::Ints as i32, values.map(|value| value as i64).collect());
    proto.attribute.push(AttributeProto { name: name.into(), r#type, ints, ..AttributeProto::default() });
}

/// The node with this padding, and without these attributes.
fn padded(node: &Node<'_>, extents: &[Extent], replaced: &[&str]) -> NodeProto {
    let mut proto = node.proto.clone();
    proto.attribute.retain(|attribute| attribute.name != "auto_pad" && !replaced.contains(&&*attribute.name));
    let (before, after) = (extents.iter().map(|extent| extent.before), extents.iter().map(|extent| extent.after));
    set_list(&mut proto, "pads", before.chain(after));
    proto
}

/// The node with `SAME_UPPER` or `SAME_LOWER`, and without the `pads` that tract would take in its place.
fn with_same_padding(node: &Node<'_>) -> NodeProto {
    let mut proto = node.proto.clone();
    proto.attribute.retain(|attribute| attribute.name != "pads");
    proto
}

fn filter_shape(node: &Node<'_>, slot: usize) -> TractResult<TVec<usize>> {
    let shape = node.graph.fact(node.input(slot)?).shape.as_concrete().context("its filters' shape must be known")?;
    ensure!(shape.len() > 2, "its filters have too few axes");
    Ok(shape.into())
}

pub fn convolution(node: &mut Node<'_>) -> Outputs {
    let filters = filter_shape(node, if node.proto.op_type == "QLinearConv" { 3 } else { 1 })?;
    node.require_length(CHANNELS, 0, 1, &TDim::Val(filters[1] as i64 * node.int("group", 1)?))?;
    let extents = extents(node, &filters[2..])?;
    let proto = if auto_pad(node)?.starts_with("SAME") { with_same_padding(node) } else { padded(node, &extents, &[]) };
    stock::translate_as(node, &proto)
}

pub fn transposed_convolution(node: &mut Node<'_>) -> Outputs {
    let filters = filter_shape(node, 1)?;
    node.require_length(CHANNELS, 0, 1, &filters[0].into())?;
    let (mut extents, mode) = (extents(node, &filters[2..])?, auto_pad(node)?);
    let mut extras = list(node, "output_padding", 0, extents.len())?;
    let wanted: Vec<usize> = node.proto.get_attr_opt_vec("output_shape")?.unwrap_or_default();
    // The list may start with the batch and the channels.
    let mut wanted = wanted.iter().skip(wanted.len().saturating_sub(extents.len()));
    for (extent, extra) in extents.iter_mut().zip(&mut extras) {
        let total = match wanted.next() {
            Some(&wanted) => {
                let len = extent.len.as_usize().context("with `output_shape`, its input's size must be known")?;
                let whole = len.saturating_sub(1) * extent.stride + extent.span + *extra;
                *extra += wanted.saturating_sub(whole);
                whole.saturating_sub(wanted)
            }
            None if mode.starts_with("SAME") => (extent.span + *extra).saturating_sub(extent.stride),
            None => continue,
        };
        extent.before = if mode == "SAME_UPPER" { total / 2 } else { total.div_ceil(2) };
        extent.after = total - extent.before;
    }
    let mut proto = padded(node, &extents, &["output_shape"]);
    set_list(&mut proto, "output_padding", extras.into_iter());
    stock::translate_as(node, &proto)
}

pub fn pool(node: &mut Node<'_>) -> Outputs {
    let mut extents = extents(node, &node.proto.get_attr_vec("kernel_shape")?)?;
    if auto_pad(node)?.starts_with("SAME") {
        return stock::translate_as(node, &with_same_padding(node));
    }
    // A last window may overhang by less than a stride, if it starts before the image ends. ONNX Runtime also lets a
    // first one, with no `ceil_mode`.
    let (is_ceil, mut overhangs) = (node.int("ceil_mode", 0)? != 0, Vec::new());
    for extent in &extents {
        let overhangs_end = is_ceil || !extent.fits(&mut node.graph.assumptions);
        overhangs
            .push(usize::from(overhangs_end) * (extent.stride - 1).min((extent.span - 1).saturating_sub(extent.after)));
    }
    // An overhang is more padding, but `ceil_mode` never counts it. So padding that is counted joins the image.
    let mut replaced = vec!["ceil_mode"];
    if is_ceil && node.int("count_include_pad", 0)? != 0 && overhangs.iter().any(|&overhang| overhang > 0) {
        let own = extents.iter_mut().map(|extent| {
            extent.len += extent.before + extent.after;
            (std::mem::take(&mut extent.before), std::mem::take(&mut extent.after))
        });
        let pad = Pad::new([(0, 0); 2].into_iter().chain(own).collect(), PadMode::default());
        node.inputs[0] = Some(node.graph.add(pad, &[node.input(0)?])?);
        replaced.push("count_include_pad");
    }
    extents.iter_mut().zip(overhangs).for_each(|(extent, overhang)| extent.after += overhang);
    let fit: Vec<_> = extents.iter().map(|extent| extent.fits(&mut node.graph.assumptions)).collect();
    let outputs = stock::translate_as(node, &padded(node, &extents, &replaced))?;

    // tract keeps one window where there is room for none.
    let mut none = |output, axis: usize| {
        ensure!(extents[axis].len.as_i64().is_some(), "its window is longer than its padded image");
        node.graph.add(Slice::new(axis + 2, 0, 0), &[output])
    };
    outputs.into_iter().map(|output| (0..fit.len()).filter(|&axis| !fit[axis]).try_fold(output, &mut none)).collect()
}
