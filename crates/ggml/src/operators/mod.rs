//! The operators that we claim, a row each. ggml's CPU back end keeps the others.

mod attention;
mod copies;
mod elementwise;
mod masks;
mod products;
mod rope;
mod routing;
mod rowwise;

use std::sync::OnceLock;

use millstone::Result;

pub use self::copies::is_token_lookup;
pub use self::masks::KnownMasks;
pub use self::products::{are_siblings, is_product};
pub use self::rope::AngleTables;
use crate::context::Context;
use crate::graph::Later;
use crate::host::Tensor;

pub struct Operator {
    /// ggml's. Its numbers change between releases, and its names do not.
    name: &'static str,
    /// How many of them we know the meaning of. A later release may add more, and a node that uses those is declined.
    sources: usize,
    params: usize,
    /// Whether its first source may be packed.
    pub reads_packed: bool,
    accepts: fn(Tensor<'_>) -> bool,
    pub run: Run,
}

type Run = for<'g> fn(Tensor<'g>, &mut Later<'g>, &mut Context<'_>) -> Result<()>;

impl Operator {
    const fn new(name: &'static str, sources: usize, params: usize, accepts: fn(Tensor<'_>) -> bool, run: Run) -> Self {
        Self { name, sources, params, reads_packed: false, accepts, run }
    }

    const fn on_packed(self) -> Self {
        Self { reads_packed: true, ..self }
    }

    const fn elementwise(name: &'static str, sources: usize, params: usize) -> Self {
        Self::new(name, sources, params, elementwise::accepts, elementwise::run)
    }
}

#[rustfmt::skip]
static OPERATORS: &[Operator] = &[
    Operator::new("MUL_MAT", 2, 4, products::accepts, products::run).on_packed(),
    Operator::new("MUL_MAT_ID", 3, 4, products::accepts_routed, products::run_routed).on_packed(),
    Operator::new("FLASH_ATTN_EXT", 6, 5, attention::accepts, attention::run),
    Operator::new("ROPE", 3, 16, rope::accepts, rope::run),
    Operator::new("RMS_NORM", 1, 1, rowwise::accepts_norm, rowwise::rms_norm),
    Operator::new("NORM", 1, 1, rowwise::accepts_norm, rowwise::layer_norm),
    Operator::new("SOFT_MAX", 2, 1, rowwise::accepts_softmax, rowwise::softmax),
    Operator::new("SUM_ROWS", 1, 0, rowwise::accepts_sum, rowwise::sum),
    Operator::new("GET_ROWS", 2, 0, copies::accepts_get_rows, copies::get_rows).on_packed(),
    Operator::new("SET_ROWS", 3, 0, copies::accepts_set_rows, copies::set_rows),
    Operator::new("CPY", 2, 0, copies::accepts_copy, copies::run_copy),
    Operator::new("CONT", 1, 0, copies::accepts_copy, copies::run_copy),
    Operator::new("DUP", 1, 0, copies::accepts_copy, copies::run_copy),
    Operator::new("CONCAT", 2, 1, copies::accepts_concat, copies::concat),
    Operator::new("REPEAT", 1, 0, copies::accepts_repeat, copies::repeat),
    Operator::new("ARGSORT", 1, 1, routing::accepts_ranking, routing::argsort),
    Operator::new("TOP_K", 1, 0, routing::accepts_ranking, routing::top_k),
    Operator::new("ADD_ID", 3, 0, routing::accepts_expert_biases, routing::add_expert_biases),
    Operator::elementwise("ADD", 2, 0),
    Operator::elementwise("SUB", 2, 0),
    Operator::elementwise("MUL", 2, 0),
    Operator::elementwise("DIV", 2, 0),
    Operator::elementwise("SQR", 1, 0),
    Operator::elementwise("SQRT", 1, 0),
    Operator::elementwise("LOG", 1, 0),
    Operator::elementwise("SCALE", 1, 2),
    Operator::elementwise("CLAMP", 1, 2),
    Operator::elementwise("LEAKY_RELU", 1, 1),
    Operator::elementwise("UNARY", 1, 1),
    Operator::elementwise("GLU", 2, 4),
];

/// Operators that only describe memory.
const VIEWS: [&[u8]; 5] = [b"NONE", b"VIEW", b"RESHAPE", b"PERMUTE", b"TRANSPOSE"];

#[derive(Clone, Copy)]
enum Meaning {
    View,
    Row(&'static Operator),
    Unclaimed,
}

/// Learns each number's meaning from the first node that has it, since ggml does not say how many there are.
fn meaning(node: Tensor<'_>) -> Meaning {
    static BY_NUMBER: [OnceLock<Meaning>; 256] = [const { OnceLock::new() }; _];
    let learn = || match OPERATORS.iter().find(|row| row.name.as_bytes() == node.op_name()) {
        Some(row) => Meaning::Row(row),
        None if VIEWS.contains(&node.op_name()) => Meaning::View,
        None => Meaning::Unclaimed,
    };
    BY_NUMBER.get(node.op_number()).map_or(Meaning::Unclaimed, |known| *known.get_or_init(learn))
}

pub fn is_view(node: Tensor<'_>) -> bool {
    matches!(meaning(node), Meaning::View)
}

/// The row that runs this node, if we claim it.
pub fn accepting(node: Tensor<'_>) -> Option<&'static Operator> {
    let Meaning::Row(row) = meaning(node) else { return None };
    (node.stays_within(row.sources, row.params) && (row.accepts)(node)).then_some(row)
}
