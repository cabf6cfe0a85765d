//! The part of a list of cases that one run takes, where the whole list would take too long.

use super::hash;

/// One of `count` parts, which together hold every item.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// From 0.
    pub index: usize,
    pub count: usize,
}

impl Share {
    /// A list is cut into fewer parts rather than leave one with less than this.
    pub const FEWEST_ITEMS: usize = 2;

    /// From a form such as `2/3`, which counts from 1.
    pub fn parse(text: &str) -> Option<Self> {
        let (number, count) = text.trim().split_once('/')?;
        let (number, count): (usize, usize) = (number.parse().ok()?, count.parse().ok()?);
        (1..=count).contains(&number).then(|| Self { index: number - 1, count })
    }

    /// The share that stands in for it when there are at most this many.
    pub fn of_at_most(self, count: usize) -> Self {
        let count = self.count.min(count).max(1);
        Self { index: self.index % count, count }
    }

    /// Each run of `count` items gives one to each share. Which one is scattered, or a share of a product of lists
    /// could miss some value of the innermost.
    pub fn take<T>(self, items: Vec<T>) -> impl Iterator<Item = T> {
        let Self { index, count } = self.of_at_most(items.len() / Self::FEWEST_ITEMS);
        let is_own =
            move |place: usize| (place as u64 + (hash(0, place / count, 0) >> 32)) % count as u64 == index as u64;
        items.into_iter().enumerate().filter_map(move |(place, item)| is_own(place).then_some(item))
    }
}
