//! A set of features, as a plain value.

use core::fmt;

use super::{Arch, Feature};

/// A set of CPU features. Anyone can make one; only a [`Host`](crate::isa::Host) vouches that a CPU has it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct IsaSet(u64);

impl IsaSet {
    /// No features: what portable code needs.
    pub const EMPTY: Self = Self(0);

    /// The set of exactly these features.
    pub const fn of(mut features: &[Feature]) -> Self {
        let mut set = Self::EMPTY;
        while let [feature, rest @ ..] = features {
            (set, features) = (set.with(*feature), rest);
        }
        set
    }

    /// What code needs that is compiled for `arch` with `#[target_feature(enable = list)]`.
    ///
    /// # Panics
    /// If the list names an unknown feature. In a `const` row, that stops the build.
    pub const fn for_target(arch: Arch, list: &str) -> Self {
        let (mut set, mut list) = (arch.baseline(), list.as_bytes());
        while !list.is_empty() {
            let mut len = 0;
            while len < list.len() && list[len] != b',' {
                len += 1;
            }
            let (name, rest) = list.split_at(len);
            let mut index = 0;
            while !name.eq_ignore_ascii_case(Feature::SPELLINGS[index].0.as_bytes()) {
                index += 1;
                assert!(index < Feature::SPELLINGS.len(), "unknown target feature");
            }
            set = set.with(Feature::SPELLINGS[index].1);
            list = if let [_comma, rest @ ..] = rest { rest } else { rest };
        }
        set
    }

    /// This set and one more feature.
    pub const fn with(self, feature: Feature) -> Self {
        Self(self.0 | 1 << feature as u32)
    }

    /// The features in either set.
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The features in both sets.
    pub(crate) const fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// The features of this set that `other` lacks.
    pub const fn difference(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Whether it has this feature.
    pub const fn contains(self, feature: Feature) -> bool {
        self.0 & 1 << feature as u32 != 0
    }

    /// Whether it has all the features of `other`.
    pub const fn includes(self, other: Self) -> bool {
        other.difference(self).is_empty()
    }

    /// Whether it has no features.
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The features, oldest first.
    pub fn iter(self) -> impl Iterator<Item = Feature> + Clone {
        Feature::ALL.iter().copied().filter(move |&feature| self.contains(feature))
    }

    /// The architecture whose baseline it holds.
    pub fn arch(self) -> Option<Arch> {
        Arch::ALL.iter().copied().find(|arch| !self.intersection(arch.baseline()).is_empty())
    }

    /// The level of its newest feature, by which dispatch prefers kernels.
    pub fn level(self) -> u8 {
        self.iter().map(|feature| feature.relations().level).max().unwrap_or(0)
    }

    /// The set without the features whose prerequisites it lacks.
    pub(crate) fn consistent(self, arch: Arch) -> Self {
        self.iter().filter(|&feature| self.includes(Self::needed_by(feature, arch))).collect()
    }

    /// A feature and all that it cannot work without.
    pub(super) fn needed_by(feature: Feature, arch: Arch) -> Self {
        let needs = feature.relations().needs.iter();
        needs.fold(arch.baseline().with(feature), |set, &need| set.union(Self::needed_by(need, arch)))
    }

    /// This set and all that a cap at `feature` keeps.
    pub(super) fn with_generation_of(self, feature: Feature) -> Self {
        if self.contains(feature) {
            return self;
        }
        let relations = feature.relations();
        relations
            .needs
            .iter()
            .chain(relations.keeps)
            .fold(self.with(feature), |set, &kept| set.with_generation_of(kept))
    }
}

impl FromIterator<Feature> for IsaSet {
    fn from_iter<I: IntoIterator<Item = Feature>>(features: I) -> Self {
        features.into_iter().fold(Self::EMPTY, Self::with)
    }
}

/// The names, separated by spaces.
impl fmt::Display for IsaSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().enumerate().try_for_each(|(index, name)| write!(f, "{}{name}", if index > 0 { " " } else { "" }))
    }
}

impl fmt::Debug for IsaSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}
