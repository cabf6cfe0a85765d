//! The record of filters. It stores the arguments of their spec, from which the shape of every matrix follows.

use alloc::vec::Vec;

use super::bank::Bank;
use super::packing::{Arrangement, FilterDims};
use super::{Channels, FilterSpec, Filters, Same, Window};
use crate::buffer::copy_of;
use crate::pack::saved::{Description, Kind, Reader, Record, damaged, verify};
use crate::types::{Borrowed, Result};

/// Which constructor made the spec.
#[derive(Clone, Copy)]
enum Method {
    Floats,
    Winograd,
    Integers,
    Transposed,
}

impl Method {
    const ALL: [Self; 4] = [Self::Floats, Self::Winograd, Self::Integers, Self::Transposed];

    fn of(spec: &FilterSpec) -> Self {
        match spec.packing.arrangement {
            _ if spec.is_integer => Self::Integers,
            _ if spec.output_padding.is_some() => Self::Transposed,
            Arrangement::Winograd => Self::Winograd,
            _ => Self::Floats,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Floats => "f32",
            Self::Winograd => "winograd",
            Self::Integers => "i8",
            Self::Transposed => "transposed",
        }
    }
}

impl Filters {
    /// The bytes of their saved record, a multiple of 64.
    pub fn saved_len(&self) -> usize {
        self.record().len()
    }

    /// As [`PackedWeights::save`](crate::PackedWeights::save). The record has their window and any integer bias too.
    pub fn save<E>(&self, write: impl FnMut(&[u8]) -> core::result::Result<(), E>) -> core::result::Result<(), E> {
        self.record().write(write)
    }

    /// As [`PackedWeights::to_saved`](crate::PackedWeights::to_saved).
    pub fn to_saved(&self) -> Result<Vec<u8>> {
        self.record().to_vec()
    }

    /// As [`PackedWeights::from_saved`](crate::PackedWeights::from_saved).
    pub fn from_saved(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::open(Borrowed::new(owner))
    }

    /// Checks the checksums of a record of filters, which reads all of it. It may have any alignment.
    pub fn verify_saved(bytes: &[u8]) -> Result<()> {
        verify(bytes, Kind::Filters)
    }

    /// Whether they lie in a saved record, and not in memory of their own.
    pub fn is_borrowed(&self) -> bool {
        self.banks.iter().flat_map(Bank::matrices).any(|matrix| matrix.is_borrowed())
    }

    /// As [`PackedWeights::to_huge_pages`](crate::PackedWeights::to_huge_pages).
    pub fn to_huge_pages(&self) -> Result<Self> {
        let integers = match &self.integers {
            Some((terms, bias)) => Some((terms.to_own()?, copy_of(bias)?.into())),
            None => None,
        };
        Ok(Self {
            spec: self.spec,
            banks: self.banks.iter().map(Bank::to_huge_pages).collect::<Result<_>>()?,
            integers,
        })
    }

    fn record(&self) -> Record<'_> {
        Record {
            description: describe(&self.spec),
            matrices: self.banks.iter().flat_map(Bank::matrices).collect(),
            terms: self.integers.as_ref().map(|(terms, _)| terms),
            bias: self.integers.as_ref().map_or(&[], |(_, bias)| bias),
        }
    }

    fn open(record: Borrowed<u8>) -> Result<Self> {
        let mut reader = Reader::new(record, Kind::Filters)?;
        let spec = spec_of(reader.description())?;
        // Each bank takes some of the record, so a header cannot ask for more work than its length.
        let banks = spec.banks().map(|(taps, packing)| {
            Bank::of_forms(packing.shapes(&spec.dims, taps.map(|taps| taps.len)), |shape| reader.matrix(shape))
        });
        let mut filters = Self { spec, banks: banks.collect::<Result<_>>()?, integers: None };
        if spec.is_integer {
            let channels = spec.dims.groups * spec.dims.outputs;
            let each_if = |is_present: bool| if is_present { channels } else { 0 };
            let (zero_points, sums) = (each_if(has_zero_points(&spec)), each_if(spec.packing.groups.is_some()));
            filters.integers = Some((reader.terms(channels, &[zero_points], sums)?, reader.bias(channels)?));
        }
        reader.finish(&filters.record()).map(|()| filters)
    }
}

/// Depthwise taps have their zero points taken off already, so only dense filters keep any.
fn has_zero_points(spec: &FilterSpec) -> bool {
    spec.packing.groups.is_some_and(|groups| groups.has_zero_points)
}

fn describe(spec: &FilterSpec) -> Description {
    let FilterDims { taps, groups, inputs, outputs } = spec.dims;
    let Window { channels, strides, dilations, before, after, same, .. } = spec.window;
    let same = match same {
        None => 0,
        Some(Same::Upper) => 1,
        Some(Same::Lower) => 2,
    };
    let fields = [
        [spec.rank, groups],
        if spec.output_padding.is_some() { [groups * inputs, outputs] } else { [groups * outputs, inputs] },
        taps,
        strides,
        dilations,
        before,
        after,
        spec.output_padding.unwrap_or_default(),
        [usize::from(channels == Channels::Last), same],
        [usize::from(has_zero_points(spec)), 0],
    ];
    Description::new(Kind::Filters, Method::of(spec).name(), fields.as_flattened())
}

/// The inverse of [`describe`], through the constructors that check a caller's arguments. It lets some wrong numbers
/// stand for right ones, which the reader finds when it describes the result.
fn spec_of(description: &Description) -> Result<FilterSpec> {
    let (method, fields) = (description.find(&Method::ALL, Method::name)?, description.fields::<20>()?);
    let pairs: [[usize; 2]; 10] = core::array::from_fn(|pair| [fields[2 * pair], fields[2 * pair + 1]]);
    let [
        [rank, groups],
        channels,
        taps,
        strides,
        dilations,
        before,
        after,
        extra,
        [is_last, same],
        [has_zero_points, _],
    ] = pairs;
    let own = usize::from(rank == 1)..;
    let window = Window::new(if is_last == 1 { Channels::Last } else { Channels::First })
        .strides(&strides[own.clone()])
        .dilations(&dilations[own.clone()])
        .padding(&before[own.clone()], &after[own.clone()]);
    let window = match same {
        1 => window.same_padding(Same::Upper),
        2 => window.same_padding(Same::Lower),
        _ => window,
    };
    let dims = [&channels, &taps[own.clone()]].concat();
    let spec = match method {
        Method::Floats => FilterSpec::new(&dims, groups, window),
        Method::Winograd => FilterSpec::winograd(&dims, groups, window),
        Method::Integers => FilterSpec::integers(&dims, has_zero_points == 1, groups, window),
        Method::Transposed => FilterSpec::transposed(&dims, groups, window, &extra[own]),
    };
    spec.map_err(|_| damaged("no filters have its sizes and window"))
}
