//! A node that is being translated. It notes what is read, since anything else would silently be ignored.

use anyhow::{Context, Result, bail, ensure};

use super::{Attribute, MICROSOFT, Node};
use crate::graph::{Graph, Value};
use crate::operators::{Arithmetic, Op};
use crate::tensor::{Tensor, Type};

pub struct Reader<'a> {
    pub graph: &'a mut Graph,
    pub node: &'a Node,
    /// Each with whether it has been read.
    inputs: Vec<(Value, bool)>,
    read_attributes: Vec<bool>,
}

macro_rules! attributes {
    ($($method:ident: $variant:ident($own:ident) -> $kind:ty = $value:expr;)*) => {$(
        pub fn $method(&mut self, name: &str) -> Result<Option<$kind>> {
            match self.attribute(name) {
                Some(Attribute::$variant($own)) => Ok(Some($value)),
                Some(other) => bail!("its attribute `{name}` cannot be {other:?}"),
                None => Ok(None),
            }
        }
    )*};
}

impl<'a> Reader<'a> {
    pub fn new(graph: &'a mut Graph, node: &'a Node, inputs: &[Value]) -> Self {
        let inputs = inputs.iter().map(|&input| (input, input == Value::ABSENT)).collect();
        Self { graph, node, inputs, read_attributes: vec![false; node.attributes.len()] }
    }

    pub fn check_all_was_read(&self) -> Result<()> {
        if let Some(index) = self.read_attributes.iter().position(|is_read| !is_read) {
            bail!("its attribute `{}` is not supported", self.node.attributes[index].0);
        }
        self.inputs
            .iter()
            .position(|(_, is_read)| !is_read)
            .map_or(Ok(()), |slot| bail!("its input {slot} is not supported"))
    }

    pub fn is_microsofts(&self) -> bool {
        self.node.domain == MICROSOFT
    }

    fn attribute(&mut self, name: &str) -> Option<&'a Attribute> {
        let index = self.node.attributes.iter().position(|(own, _)| own == name)?;
        self.read_attributes[index] = true;
        Some(&self.node.attributes[index].1)
    }

    attributes! {
        optional_int: Int(own) -> i64 = *own;
        optional_float: Float(own) -> f32 = *own;
        ints: Ints(own) -> &'a [i64] = own;
        floats: Floats(own) -> &'a [f32] = own;
        optional_text: Text(own) -> &'a str = own;
        texts: Texts(own) -> &'a [String] = own;
        tensor: Tensor(own) -> &'a Tensor = own;
    }

    pub fn int(&mut self, name: &str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.int(name, 0)? != 0)
    }

    /// One that it must have, and that is not negative.
    pub fn count(&mut self, name: &str) -> Result<usize> {
        self.optional_int(name)?
            .and_then(|count| count.try_into().ok())
            .with_context(|| format!("it lacks a valid `{name}`"))
    }

    pub fn float(&mut self, name: &str, default: f32) -> Result<f32> {
        Ok(self.optional_float(name)?.unwrap_or(default))
    }

    pub fn text(&mut self, name: &str, default: &'a str) -> Result<&'a str> {
        Ok(self.optional_text(name)?.unwrap_or(default))
    }

    /// A list that has no negative number.
    pub fn sizes(&mut self, name: &str) -> Result<Option<Vec<usize>>> {
        let sizes = self.ints(name)?.map(|list| list.iter().map(|&size| size.try_into()).collect::<Result<_, _>>());
        sizes.transpose().with_context(|| format!("its `{name}` are negative"))
    }

    /// For attributes that change nothing in the forms that are taken.
    pub fn ignore(&mut self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.attribute(name));
    }

    /// For attributes that are supported only at one value.
    pub fn require(&mut self, values: &[(&str, i64)]) -> Result<()> {
        for &(name, value) in values {
            ensure!(self.int(name, value)? == value, "its attribute `{name}` is not supported");
        }
        Ok(())
    }

    /// Refuses any of these optional inputs, which are given by their first slot and their names.
    pub fn refuse_inputs(&mut self, first: usize, names: &[&str]) -> Result<()> {
        match (first..).zip(names).find(|&(slot, _)| self.optional(slot).is_some()) {
            Some((_, name)) => bail!("its input `{name}` is not supported"),
            None => Ok(()),
        }
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// An input that may be absent.
    pub fn any(&mut self, slot: usize) -> Value {
        let Some((input, is_read)) = self.inputs.get_mut(slot) else { return Value::ABSENT };
        *is_read = true;
        *input
    }

    pub fn optional(&mut self, slot: usize) -> Option<Value> {
        self.any(slot).present()
    }

    pub fn input(&mut self, slot: usize) -> Result<Value> {
        self.optional(slot).with_context(|| format!("it lacks input {slot}"))
    }

    /// An input, as `f32` if it has 16-bit floats. If it was just rounded from `f32`, that is read, as ONNX Runtime does.
    pub fn wide(&mut self, slot: usize) -> Result<Value> {
        let input = self.input(slot)?;
        match self.graph.producer(input) {
            _ if !self.graph.kind(input).is_half() => Ok(input),
            (Op::Cast(_), &[wide]) if self.graph.kind(wide) == Type::F32 => Ok(wide),
            _ => self.graph.cast(input, Type::F32),
        }
    }

    pub fn optional_wide(&mut self, slot: usize) -> Result<Option<Value>> {
        self.optional(slot).map(|_| self.wide(slot)).transpose()
    }

    /// A list that early versions of an operator have as an attribute, and later ones as an input. It may be absent.
    pub fn list(&mut self, name: &str, slot: usize) -> Result<Value> {
        if let Some(list) = self.ints(name)? { self.graph.list(list) } else { Ok(self.any(slot)) }
    }

    pub fn constant(&self, value: Value, what: &str) -> Result<&Tensor> {
        self.graph.tensor(value).with_context(|| format!("its {what} must be known before a run"))
    }

    pub fn rank(&self, value: Value) -> Result<usize> {
        self.graph.rank(value).context("the rank of its input must be known before a run")
    }

    /// Adds an operator on the first input alone.
    pub fn unary(&mut self, op: Op) -> Result<Value> {
        let x = self.wide(0)?;
        self.graph.add(op, &[x])
    }

    /// Arithmetic with an input, if the node has that.
    pub fn with_optional(&mut self, arithmetic: Arithmetic, x: Value, slot: usize) -> Result<Value> {
        self.optional_wide(slot)?.map_or(Ok(x), |operand| self.graph.arithmetic(arithmetic, x, operand))
    }
}
