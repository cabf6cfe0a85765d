//! The runtime's nodes and tensors, in the graph's terms.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use millstone_graph::onnx::{self, Attribute};
use millstone_graph::{Graph, Tensor, Type, Value};
use smallvec::SmallVec;

use crate::api::{self, ValueInfo, check, get, list};

/// A view of one of the runtime's tensors.
///
/// # Safety
/// Unless it has an owner, neither it nor a clone outlives the callback that was given the value.
pub unsafe fn tensor(value: &api::Value, owner: Option<Share>) -> Result<Tensor> {
    let (mut code, mut dims, mut rank) = (0, std::ptr::null(), 0);
    check(api::type_and_dims(value, &mut code, &mut dims, &mut rank))?;
    let kind = onnx::type_of(code.into()).with_context(|| format!("ONNX's type {code} is not supported"))?;
    // SAFETY: the value has so many dimensions, and data for all its elements. The caller limits the view's life.
    unsafe {
        let dims = SmallVec::<[_; 6]>::from_iter((0..rank).map(|axis| *dims.add(axis) as usize));
        Tensor::of_host(kind, &dims, get(api::data, value)?, owner.map(|share| Arc::new(share) as _))
    }
}

/// Keeps a tensor's memory after the runtime has let go of it. It is a sequence of that one tensor, since a sequence
/// counts references to its elements.
pub struct Share(NonNull<api::Value>);

// SAFETY: it is only ever released, which any thread may do.
unsafe impl Send for Share {}
// SAFETY: as above.
unsafe impl Sync for Share {}

impl Share {
    fn new(value: &api::Value) -> Result<Self> {
        const SEQUENCE: c_int = 2;
        let mut sequence = None;
        // SAFETY: the runtime reads one value.
        check(unsafe { api::create_value(&value, 1, SEQUENCE, &mut sequence) })?;
        Ok(Self(sequence.context("the runtime made no sequence")?.into()))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        // SAFETY: the sequence is ours to release.
        unsafe { api::release_value(self.0.as_ptr()) }
    }
}

/// A value of the model.
pub struct Named<'a> {
    pub name: String,
    info: &'a ValueInfo,
}

impl<'a> Named<'a> {
    fn list(infos: Vec<Option<&'a ValueInfo>>) -> Result<Vec<Option<Self>>> {
        let named = |info| {
            anyhow::Ok(Some(Self { name: api::name(api::value_name, info)?, info }).filter(|own| !own.name.is_empty()))
        };
        infos.into_iter().map(|info| info.map_or(Ok(None), named)).collect()
    }

    fn tensor_info(&self) -> Option<&'a api::TensorInfo> {
        get(api::tensor_info, get(api::type_info, self.info).ok()??).ok()?
    }

    /// ONNX's number for its type.
    fn code(&self) -> Option<i64> {
        Some(get(api::element_type, self.tensor_info()?).ok()?.into())
    }

    pub fn kind(&self) -> Result<Type> {
        self.code().and_then(onnx::type_of).with_context(|| format!("the type of `{}` is not supported", self.name))
    }

    pub fn dims(&self) -> Option<Vec<Option<usize>>> {
        let dims = list((api::rank, api::dims), self.tensor_info().filter(|info| api::has_shape(info))?).ok()?;
        Some(dims.into_iter().map(|len| len.try_into().ok()).collect())
    }

    pub fn is_constant(&self) -> bool {
        get(api::is_constant, self.info).unwrap_or(false)
    }
}

pub struct Node<'a> {
    pub handle: &'a api::Node,
    pub name: String,
    pub operator: String,
    pub inputs: Vec<Option<Named<'a>>>,
    /// What its subgraphs read.
    pub captured: Vec<Option<Named<'a>>>,
    pub outputs: Vec<Option<Named<'a>>>,
}

/// In an order in which they can run.
pub fn nodes(graph: &api::Graph) -> Result<Vec<Node<'_>>> {
    list((api::node_count, api::nodes), graph)?.into_iter().flatten().map(Node::new).collect()
}

impl<'a> Node<'a> {
    pub fn new(handle: &'a api::Node) -> Result<Self> {
        let outputs = Named::list(list((api::output_count, api::outputs), handle)?)?;
        let name = Some(api::name(api::node_name, handle)?).filter(|name| !name.is_empty());
        Ok(Self {
            handle,
            name: name.or_else(|| Some(outputs.iter().flatten().next()?.name.clone())).unwrap_or_default(),
            operator: api::name(api::operator, handle)?,
            inputs: Named::list(list((api::input_count, api::inputs), handle)?)?,
            captured: Named::list(list((api::implicit_input_count, api::implicit_inputs), handle)?)?,
            outputs,
        })
    }

    fn description(&self) -> Result<onnx::Node> {
        let named = |own| anyhow::Ok((api::name(api::attribute_name, own)?, attribute(own)?));
        let attributes = list((api::attribute_count, api::attributes), self.handle)?;
        Ok(onnx::Node {
            operator: self.operator.clone(),
            domain: api::name(api::domain, self.handle)?,
            version: get(api::since_version, self.handle)?.into(),
            attributes: attributes.into_iter().flatten().map(named).collect::<Result<_>>()?,
            outputs: self.outputs.iter().map(Option::is_some).collect(),
        })
    }
}

fn read<T: Default + Clone>(attribute: &api::Attribute, kind: c_int) -> Result<Vec<T>> {
    let mut bytes = 0;
    // SAFETY: it writes no more than the bytes that it is given. With too few, it only says how many it needs.
    unsafe {
        api::ignore(api::read_attribute(attribute, kind, std::ptr::null_mut(), 0, &mut bytes));
        let mut items = vec![T::default(); bytes / size_of::<T>()];
        check(api::read_attribute(attribute, kind, items.as_mut_ptr().cast(), size_of_val(&items[..]), &mut bytes))?;
        Ok(items)
    }
}

fn attribute(own: &api::Attribute) -> Result<Attribute> {
    let kind = get(api::attribute_type, own)?;
    let text = || anyhow::Ok(String::from_utf8(read(own, kind)?)?);
    Ok(match kind {
        1 => Attribute::Int(read(own, kind)?.pop().context("an attribute is empty")?),
        2 => Attribute::Ints(read(own, kind)?),
        3 => Attribute::Float(read(own, kind)?.pop().context("an attribute is empty")?),
        4 => Attribute::Floats(read(own, kind)?),
        5 => Attribute::Text(text()?),
        6 => Attribute::Texts(text()?.split_terminator('\0').map(String::from).collect()),
        8 => {
            let value = get(api::tensor_attribute, own)?.context("an attribute is empty")?;
            // SAFETY: the value is ours to release, and only a copy of it is kept.
            unsafe {
                let copy = tensor(value, None).and_then(|tensor| tensor.to_own());
                api::release_value(value);
                Attribute::Tensor(copy?)
            }
        }
        _ => bail!("it has a subgraph"),
    })
}

/// A graph that is being built from the runtime's nodes. It shares their weights until those are packed.
#[derive(Default)]
pub struct Translation<'a> {
    pub graph: Graph,
    values: HashMap<&'a str, Value>,
}

impl<'a> Translation<'a> {
    pub fn new(graph: Graph) -> Self {
        Self { graph, values: HashMap::new() }
    }

    /// Anything that is neither a constant nor made by an earlier node becomes the graph's next input.
    pub fn value(&mut self, named: &'a Named<'a>) -> Result<Value> {
        if let Some(&value) = self.values.get(&*named.name) {
            return Ok(value);
        }
        let value = match named.is_constant().then(|| get(api::initializer, named.info)).transpose()?.flatten() {
            // SAFETY: it has an owner.
            Some(constant) => self.graph.constant(unsafe { tensor(constant, Some(Share::new(constant)?)) }?),
            None => self.graph.input(named.kind()?),
        };
        self.define(named, value);
        Ok(value)
    }

    pub fn input(&mut self, named: &'a Named<'a>) -> Result<()> {
        let value = self.graph.input(named.kind()?);
        self.define(named, value);
        Ok(())
    }

    fn define(&mut self, named: &'a Named<'a>, value: Value) {
        named.dims().into_iter().for_each(|dims| self.graph.declare(value, dims));
        self.values.insert(&named.name, value);
    }

    pub fn add(&mut self, node: &'a Node<'a>) -> Result<()> {
        let mut description = node.description()?;
        let mut read = &node.inputs[..];
        // A value may be wider here than in the model, so the type to cast to is the model's.
        if let ("CastLike", [_, Some(like)]) = (&*node.operator, read) {
            description.attributes.push(("to".into(), Attribute::Int(like.code().unwrap_or(0))));
            (description.operator, read) = ("Cast".into(), &read[..1]);
        }
        let inputs = read.iter().map(|input| input.as_ref().map_or(Ok(Value::ABSENT), |input| self.value(input)));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        self.graph.describe(&node.name, node.outputs.iter().flatten().any(|own| own.kind().is_ok_and(Type::is_half)));
        for (named, value) in node.outputs.iter().zip(onnx::translate(&mut self.graph, &description, &inputs)?) {
            if let Some(named) = named {
                named.kind()?;
                self.define(named, value);
            }
        }
        Ok(())
    }
}
