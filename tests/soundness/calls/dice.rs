//! Choices that are read from bytes. Once those run out, each choice is the plainest.

/// An endless stream of well-mixed bits.
pub fn noise(seed: u64) -> impl Iterator<Item = u32> {
    let step = |state: u64| state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
    let first = step(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29));
    std::iter::successors(Some(first), move |&state| Some(step(state))).map(|state| (state >> 32) as u32)
}

/// Where sums and products of sizes start to wrap, and just under the library's own bounds.
const HUGE: [usize; 10] = [
    usize::MAX,
    usize::MAX - 15,
    usize::MAX / 2,
    usize::MAX / 2 + 1,
    usize::MAX / 4 + 1,
    usize::MAX / 16,
    usize::MAX / 32,
    1 << (usize::BITS / 2),
    (1 << (usize::BITS / 2)) - 1,
    1 << 24,
];

pub struct Dice<'a>(std::slice::Iter<'a, u8>);

impl<'a> Dice<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes.iter())
    }

    pub fn byte(&mut self) -> u8 {
        self.0.next().copied().unwrap_or(0)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        let high = if bound > 256 { self.byte() } else { 0 };
        usize::from(u16::from_be_bytes([high, self.byte()])) % bound.max(1)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    /// Sometimes a value.
    pub fn maybe<T>(&mut self, one_in: usize, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.one_in(one_in).then(|| make(self))
    }

    pub fn huge(&mut self) -> usize {
        self.pick(&HUGE)
    }

    /// From 1 to `most`, and now and then 0 or huge.
    pub fn up_to(&mut self, most: usize) -> usize {
        match self.byte() {
            ..232 => 1 + self.below(most),
            232..244 => 0,
            _ => self.huge(),
        }
    }

    /// The side of a matrix: mostly small, and often at the edge of a vector, a tile or a segment.
    pub fn size(&mut self) -> usize {
        match self.below(8) {
            ..4 => self.up_to(5),
            4..7 => self.up_to(40),
            _ => self.pick(&[16, 32, 64, 128, 256, 1024]) + self.below(3) - 1,
        }
    }

    /// Seldom another size than the right one.
    pub fn about(&mut self, right: usize) -> usize {
        match self.byte() {
            ..252 => right,
            252 => right.wrapping_sub(1),
            253 => right.wrapping_add(1),
            _ => self.up_to(2),
        }
    }

    pub fn float(&mut self) -> f32 {
        match self.one_in(8) {
            false => self.pick(&[1.0, 0.5, 2.0, 0.01]),
            true => self.pick(&[0.0, -1.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, 1e-42]),
        }
    }

    pub fn zero_point(&mut self) -> i32 {
        match self.one_in(8) {
            false => self.pick(&[0, 3, 127]),
            true => self.pick(&[-128, 255, 256, -129, i32::MIN, i32::MAX]),
        }
    }
}
