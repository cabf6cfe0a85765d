//! The syntax of `TRACT_CPU_ISA`.

use super::{Arch, Feature, IsaSet};
use crate::types::{Error, Result, find_named};

impl IsaSet {
    /// Applies a list of edits, left to right, to the features of an `arch` CPU that has at most `available`.
    ///
    /// | Item | Effect |
    /// | --- | --- |
    /// | `-x` | removes `x` and all that depends on it |
    /// | `+x` or `x` | adds `x` and all that it depends on; an error unless they are available |
    /// | `=x` | caps the set at the generation of `x`; `=generic` leaves only the portable kernels |
    ///
    /// Commas, semicolons or spaces separate items. Quotes, letter case and the punctuation in a name do not matter.
    /// Removing or capping at another architecture's feature does nothing, so one list can serve a mixed fleet.
    pub fn edited(self, list: &str, arch: Arch, available: IsaSet) -> Result<Self> {
        let is_separator = |c: char| c.is_whitespace() || matches!(c, ',' | ';' | '"' | '\'');
        let mut set = self;
        let mut rest = list.trim_start_matches(is_separator);
        while !rest.is_empty() {
            let (sign, item) = rest.split_at(usize::from(rest.starts_with(['-', '+', '='])));
            let item = item.trim_start();
            let (name, tail) = item.split_at(item.find(is_separator).unwrap_or(item.len()));
            if name.is_empty() {
                return Err(Error::InvalidArgument("a `-`, `+` or `=` in the feature list has no name after it"));
            }
            set = set.apply(sign, parse_level(name)?, arch, available)?;
            rest = tail.trim_start_matches(is_separator);
        }
        Ok(set)
    }

    fn apply(self, sign: &str, feature: Option<Feature>, arch: Arch, available: IsaSet) -> Result<Self> {
        match (sign, feature) {
            ("=", None) => Ok(Self::EMPTY),
            ("-", None) => Err(Error::InvalidArgument("the portable kernels (`generic`) cannot be removed")),
            (_, None) => Ok(self),
            ("-" | "=", Some(foreign)) if !arch.features().contains(foreign) => Ok(self),
            ("-", Some(feature)) => Ok(self.difference(Self::of(&[feature])).consistent(arch)),
            ("=", Some(feature)) => {
                Ok(self.intersection(Self::EMPTY.with_generation_of(feature).union(arch.baseline())))
            }
            (_, Some(feature)) if available.contains(feature) => Ok(self.union(Self::needed_by(feature, arch))),
            (_, Some(feature)) => Err(Error::FeatureUnavailable { feature, arch }),
        }
    }
}

/// A feature, or `None` for the level below them all.
fn parse_level(name: &str) -> Result<Option<Feature>> {
    let features = Feature::SPELLINGS.iter().map(|&(name, feature)| (name, Some(feature)));
    find_named("CPU feature", name, features.chain([("generic", None), ("portable", None)]))
}
