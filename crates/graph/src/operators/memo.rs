//! Results that a run remembers. Each layer of a transformer makes the same mask and the same rotary tables anew, from
//! views of the same tensors.

use std::cell::RefCell;

use anyhow::Result;

use super::masks::Survey;
use crate::tensor::Tensor;

/// Enough for two kinds of layer, which may take turns.
const ENTRIES: usize = 4;

#[derive(Default)]
pub struct Memos {
    pub selections: Memo<Tensor>,
    pub sums: Memo<Tensor>,
    pub surveys: Memo<Survey>,
    pub rotary_tables: Memo<Option<Tensor>>,
}

/// The latest results of one function, the last first. Its inputs are held too, so their memory is not used again.
pub struct Memo<T>(RefCell<Vec<(Vec<Tensor>, T)>>);

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<T: Clone> Memo<T> {
    /// The result for these inputs, which is made unless it is remembered.
    pub fn get(&self, inputs: &[&Tensor], make: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_known = |(own, _): &(Vec<Tensor>, T)| own.iter().zip(inputs).all(|(own, input)| own.is_same(input));
        let mut entries = self.0.borrow_mut();
        match entries.iter().position(is_known) {
            Some(index) => entries[..=index].rotate_right(1),
            None => {
                entries.truncate(ENTRIES - 1);
                entries.insert(0, (inputs.iter().copied().cloned().collect(), make()?));
            }
        }
        Ok(entries[0].1.clone())
    }
}
