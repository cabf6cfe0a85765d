//! Arithmetic, logic and activations.

use anyhow::{Context, Result};
use millstone::Step;

use super::reader::Reader;
use crate::graph::Value;
use crate::operators::Arithmetic::{self, Add, Div, Max, Min, Mul, Sub};
use crate::operators::{Comparison, Function, Op};
use crate::tensor::Type;

/// The activation of this name, if it is one step.
pub fn step(node: &mut Reader<'_>, name: &str) -> Result<Option<Step<'static>>> {
    Ok(Some(match name {
        "Cos" => Step::Cos,
        "Erf" => Step::Erf,
        "Exp" => Step::Exp,
        "Gelu" if node.text("approximate", "none")? == "tanh" => Step::GeluTanh,
        "Gelu" => Step::Gelu,
        "HardSigmoid" => Step::HardSigmoid { alpha: node.float("alpha", 0.2)?, beta: node.float("beta", 0.5)? },
        "HardSwish" => Step::HardSwish,
        "LeakyRelu" => Step::LeakyRelu(node.float("alpha", 0.01)?),
        "Log" => Step::Log,
        "Relu" => Step::Relu,
        "Sigmoid" => Step::Sigmoid,
        "Sin" => Step::Sin,
        "Softplus" => Step::Softplus,
        "Sqrt" => Step::Sqrt,
        "Tanh" => Step::Tanh,
        _ => return Ok(None),
    }))
}

pub fn translate(node: &mut Reader<'_>, name: &str) -> Result<Option<Value>> {
    if let Some(step) = step(node, name)? {
        return node.unary(Op::Step(step)).map(Some);
    }
    Ok(Some(match name {
        "Add" | "Sum" => fold(node, Add)?,
        "Sub" => fold(node, Sub)?,
        "Mul" => fold(node, Mul)?,
        "Div" => fold(node, Div)?,
        "Min" | "And" => fold(node, Min)?,
        "Max" | "Or" => fold(node, Max)?,
        "Equal" => compare(node, Comparison::Equal, [0, 1])?,
        "Less" => compare(node, Comparison::Less, [0, 1])?,
        "Greater" => compare(node, Comparison::Less, [1, 0])?,
        "LessOrEqual" => compare(node, Comparison::LessOrEqual, [0, 1])?,
        "GreaterOrEqual" => compare(node, Comparison::LessOrEqual, [1, 0])?,
        "Abs" => node.unary(Op::Function(Function::Abs))?,
        "Ceil" => node.unary(Op::Function(Function::Ceil))?,
        "Floor" => node.unary(Op::Function(Function::Floor))?,
        "IsNaN" => node.unary(Op::Function(Function::IsNan))?,
        "Not" => {
            let inputs = like(node, 0.0)?;
            node.graph.add(Op::Compare(Comparison::Equal), &inputs)?
        }
        "Neg" => {
            let [x, minus_one] = like(node, -1.0)?;
            node.graph.arithmetic(Mul, x, minus_one)?
        }
        "Where" => {
            let inputs = [node.input(0)?, node.wide(1)?, node.wide(2)?];
            node.graph.add(Op::Where, &inputs)?
        }
        "Pow" | "Reciprocal" => power(node)?,
        "Clip" => clip(node)?,
        "BiasGelu" | "FastGelu" => {
            let x = node.wide(0)?;
            let x = node.with_optional(Add, x, 1)?;
            node.graph.add(Op::Step(if name == "BiasGelu" { Step::Gelu } else { Step::GeluTanh }), &[x])?
        }
        "QuickGelu" | "Swish" => {
            let (x, alpha) = (node.wide(0)?, node.float("alpha", if name == "Swish" { 1.0 } else { 1.702 })?);
            let scaled = node.graph.with_scalar(Mul, x, alpha)?;
            let gate = node.graph.add(Op::Step(Step::Sigmoid), &[scaled])?;
            node.graph.arithmetic(Mul, x, gate)?
        }
        "PRelu" => {
            let (x, slopes) = (node.wide(0)?, node.wide(1)?);
            let (negative, positive) = (node.graph.with_scalar(Min, x, 0.0)?, node.graph.with_scalar(Max, x, 0.0)?);
            let negative = node.graph.arithmetic(Mul, negative, slopes)?;
            node.graph.arithmetic(Add, negative, positive)?
        }
        _ => return Ok(None),
    }))
}

/// The first input, and a number of its type.
fn like(node: &mut Reader<'_>, number: f32) -> Result<[Value; 2]> {
    let (x, number) = (node.wide(0)?, node.graph.scalar(number)?);
    Ok([x, node.graph.cast(number, node.graph.kind(x))?])
}

fn fold(node: &mut Reader<'_>, arithmetic: Arithmetic) -> Result<Value> {
    let first = node.wide(0)?;
    (1..node.input_count()).try_fold(first, |x, slot| node.with_optional(arithmetic, x, slot))
}

fn compare(node: &mut Reader<'_>, comparison: Comparison, [left, right]: [usize; 2]) -> Result<Value> {
    let inputs = [node.wide(left)?, node.wide(right)?];
    node.graph.add(Op::Compare(comparison), &inputs)
}

fn power(node: &mut Reader<'_>) -> Result<Value> {
    let x = node.wide(0)?;
    let exponent = match node.optional(1) {
        Some(exponent) => {
            let exponent = node.constant(exponent, "exponent")?;
            exponent.single().filter(|_| exponent.rank() <= node.graph.rank(x).unwrap_or(0))
        }
        None => Some(-1.0),
    };
    let exponent = exponent.filter(|_| node.graph.kind(x) == Type::F32).context("it takes floats to one power")?;
    node.graph.power(x, exponent)?.with_context(|| format!("the power {exponent} is not supported"))
}

fn clip(node: &mut Reader<'_>) -> Result<Value> {
    let mut x = node.wide(0)?;
    for (arithmetic, name, slot) in [(Max, "min", 1), (Min, "max", 2)] {
        x = match (node.optional_float(name)?, node.optional_wide(slot)?) {
            (Some(bound), _) => node.graph.with_scalar(arithmetic, x, bound)?,
            (_, Some(bound)) => {
                let bound = node.graph.reshape(bound, &[])?;
                node.graph.arithmetic(arithmetic, x, bound)?
            }
            _ => x,
        };
    }
    Ok(x)
}
