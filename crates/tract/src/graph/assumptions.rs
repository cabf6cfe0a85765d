//! What a graph takes for granted about its symbolic lengths.
//!
//! Much in ONNX depends on how lengths compare: whether a slice is clipped, or which side of a sum broadcasts. Each such
//! question is answered once, as the graph is built, and the answer is kept as a condition on the inputs.

use std::collections::HashSet;

use tract_onnx::tract_core::internal::*;

/// That an expression is at least zero, or that it is zero, or the opposite.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Condition {
    expression: TDim,
    is_equation: bool,
    holds: bool,
}

impl Condition {
    fn outcome(&self, lengths: &SymbolValues) -> Option<bool> {
        let value = self.expression.maybe_eval_to_i64(lengths)?;
        Some(if self.is_equation { value == 0 } else { value >= 0 })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Assumptions {
    /// The symbols of the inputs' shapes. Any other depends on the data, as the length of `NonZero` does.
    symbols: HashSet<Symbol>,
    /// The lengths of the inputs that the graph is built for. Without them, each question gets its likely answer.
    example: Option<SymbolValues>,
    conditions: HashSet<Condition>,
    /// The symbols that can have only one length, such as the channels of a convolution's input.
    forced: HashMap<Symbol, i64>,
}

impl Assumptions {
    pub fn new(symbols: HashSet<Symbol>, example: Option<SymbolValues>) -> Self {
        Self { symbols, example, ..Self::default() }
    }

    pub fn hold_for(&self, lengths: &SymbolValues) -> bool {
        self.conditions.iter().all(|condition| condition.outcome(lengths) == Some(condition.holds))
    }

    pub fn forced_lengths(&self) -> impl Iterator<Item = (String, usize)> {
        self.forced.iter().map(|(symbol, &len)| (symbol.to_string(), len as usize))
    }

    /// Whether the inputs' shapes settle its value.
    pub fn is_decidable(&self, len: &TDim) -> bool {
        len.symbols().iter().all(|symbol| self.symbols.contains(symbol))
    }

    /// A question that depends on the data gets its likely answer, and the node that relies on it checks as it runs.
    fn decide(&mut self, expression: TDim, is_equation: bool, likely: bool) -> bool {
        let mut condition = Condition { expression, is_equation, holds: likely };
        if let Some(known) = condition.outcome(&SymbolValues::default()) {
            return known;
        }
        condition.holds = self.example.as_ref().and_then(|example| condition.outcome(example)).unwrap_or(likely);
        let holds = condition.holds;
        if self.is_decidable(&condition.expression) {
            self.conditions.insert(condition);
        }
        holds
    }

    /// Whether `a >= b`, which is taken to be likely.
    pub fn at_least(&mut self, a: &TDim, b: &TDim) -> bool {
        let difference = minus(a, b);
        is_never_negative(&difference) || self.decide(difference, false, true)
    }

    /// Whether it is below zero, which is likely if its negation has the form of a length.
    fn is_negative(&mut self, a: &TDim) -> bool {
        !is_never_negative(a) && !self.decide(a.clone(), false, !is_never_negative(&-a.clone()))
    }

    pub fn equal(&mut self, a: &TDim, b: &TDim, likely: bool) -> bool {
        a == b || self.decide(minus(a, b), true, likely)
    }

    /// `a - b` as tract simplifies it, if that has the right value.
    pub fn difference(&mut self, a: &TDim, b: &TDim) -> Option<TDim> {
        let simplified = a.clone() - b;
        self.equal(&minus(a, b), &simplified, true).then_some(simplified)
    }

    /// For lengths that no valid model lets differ.
    pub fn require_equal(&mut self, what: &str, a: &TDim, b: &TDim) -> TractResult<()> {
        ensure!(self.equal(a, b, true), "{what} are {} and {}", self.describe(a), self.describe(b));
        if let (TDim::Sym(symbol), &TDim::Val(len)) | (&TDim::Val(len), TDim::Sym(symbol)) = (a, b) {
            self.forced.insert(symbol.clone(), len);
        }
        Ok(())
    }

    pub fn describe(&self, len: &TDim) -> String {
        match self.example.as_ref().and_then(|example| len.maybe_eval_to_i64(example)) {
            Some(value) if len.as_i64().is_none() => format!("{len} = {value}"),
            _ => len.to_string(),
        }
    }

    /// The lesser of two, which is likely to be the first.
    fn min(&mut self, likely: TDim, other: &TDim) -> TDim {
        if !self.is_decidable(&(other.clone() - &likely)) {
            return likely.mini(other.clone());
        }
        if self.at_least(other, &likely) { likely } else { other.clone() }
    }

    /// The greater of two, which is likely to be the first.
    fn max(&mut self, likely: TDim, other: &TDim) -> TDim {
        if !self.is_decidable(&(likely.clone() - other)) && !is_never_negative(&(likely.clone() - other)) {
            return likely.maxi(other.clone());
        }
        if self.at_least(&likely, other) { likely } else { other.clone() }
    }

    /// The part of an axis that ONNX's `Slice` steps through, from either end, given its start and its end.
    pub fn slice(&mut self, bounds: &[TDim; 2], step: i64, len: &TDim) -> (TDim, TDim) {
        let (zero, shift) = (TDim::Val(0), i64::from(step < 0));
        let [first, last] = bounds.each_ref().map(|bound| match bound.as_i64() {
            // Exporters write "to the end" as the greatest `i32` or `i64`.
            Some(far) if far.unsigned_abs() >= i32::MAX as u64 => if far > 0 { len } else { &zero }.clone(),
            _ if self.is_negative(bound) => self.max(len.clone() + bound + shift, &zero),
            _ => self.min(bound.clone() + shift, len),
        });
        // Going backwards, a start before the axis is its first element.
        let least = if step < 0 { self.min(TDim::Val(1), len) } else { zero };
        let first = self.max(first, &least);
        let (start, end) = if step < 0 { (last, first) } else { (first, last) };
        let end = self.max(end, &start);
        (start, end)
    }

    /// `a / b`, rounded towards zero, if an expression can say it.
    pub fn quotient(&mut self, a: &TDim, b: &TDim) -> Option<TDim> {
        if let (Some(a), Some(b)) = (a.as_i64(), b.as_i64()) {
            return a.checked_div(b).map(TDim::Val);
        }
        let quotient = match b.as_i64() {
            Some(b @ 1..) => a.clone() / b,
            Some(_) => return None,
            None => a.maybe_div(b).ok().map(|(multiple, divisor)| multiple / divisor)?,
        };
        // tract's simplifications round some negative numerators the other way, so the remainder is checked unsimplified.
        let remainder = TDim::Add(vec![a.clone(), TDim::Mul(vec![TDim::Val(-1), quotient.clone(), b.clone()])]);
        let slack = TDim::Add(vec![b.clone() - 1, TDim::MulInt(-1, Box::new(remainder.clone()))]);
        let is_exact = quotient.clone() * b == *a;
        (is_exact || [a.clone(), remainder, slack].into_iter().all(|term| self.decide(term, false, true)))
            .then_some(quotient)
    }
}

/// tract's own `-` may move terms into a quotient, whose numerator then turns negative and rounds the other way.
fn minus(a: &TDim, b: &TDim) -> TDim {
    TDim::Add(vec![a.clone(), TDim::MulInt(-1, Box::new(b.clone()))]).simplify()
}

/// Whether its form alone shows that, given that symbols are lengths.
pub fn is_never_negative(len: &TDim) -> bool {
    match len {
        TDim::Val(value) => *value >= 0,
        TDim::Sym(_) | TDim::Ge(..) | TDim::Eq(..) => true,
        TDim::Add(terms) | TDim::Mul(terms) | TDim::Min(terms) | TDim::Broadcast(terms) => {
            terms.iter().all(is_never_negative)
        }
        TDim::Max(terms) => terms.iter().any(is_never_negative),
        TDim::MulInt(factor, term) => *factor >= 0 && is_never_negative(term),
        TDim::Div(term, _) => is_never_negative(term),
    }
}

/// Whether it subtracts something symbolic. tract rounds the quotient of such a length the wrong way.
pub fn falls_as_lengths_grow(len: &TDim) -> bool {
    match len {
        TDim::Add(terms) => terms.iter().any(falls_as_lengths_grow),
        TDim::MulInt(factor, term) => *factor < 0 || falls_as_lengths_grow(term),
        _ => false,
    }
}
