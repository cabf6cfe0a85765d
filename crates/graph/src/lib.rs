//! Fuses, lays out and runs graphs of ONNX's operators on [millstone], for any host.
//!
//! A host [partitions](islands) its model, translates each island's nodes into a [`Graph`], and compiles that into a
//! [`Program`]. Shapes are settled only as it runs, so one program serves inputs of all lengths.
//!
//! ```
//! use millstone::Step;
//! use millstone_graph::{Graph, Op, Runtime, Tensor, Type};
//!
//! let mut graph = Graph::new();
//! let x = graph.input(Type::F32);
//! let weights = graph.constant(Tensor::new(&[2, 1], &[1f32, -1.0])?);
//! let product = graph.add(Op::MatMul, &[x, weights])?;
//! let y = graph.add(Op::Step(Step::Relu), &[product])?;
//! let program = graph.compile(&[y], &Runtime::default())?;
//!
//! let outputs = program.evaluate(vec![Tensor::new(&[2, 2], &[5f32, 2.0, 1.0, 4.0])?])?;
//! assert_eq!(outputs[0].numbers::<f32>()?, [3.0, 0.0]);
//! # anyhow::Ok(())
//! ```

// Each of these uses only those before it.
mod tensor;

mod operators;

mod graph;

mod program;

mod compile;

pub mod onnx;

mod partition;

pub use self::graph::{Graph, Value};
pub use self::operators::{
    Arithmetic, Axes, Comparison, Convolution, Function, Host, Op, Pooled, Reduction, Runtime, Trace, View, axis_of,
};
pub use self::partition::islands;
pub use self::program::{Profile, Program};
pub use self::tensor::{Number, Tensor, Type, ask_for_huge_pages, release_free_memory};
