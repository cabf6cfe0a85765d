//! The routines of convolution and pooling.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

pub(crate) mod add_clamp;
pub(crate) mod fold;
pub(crate) mod planes;
pub(crate) mod roll;
#[cfg(target_arch = "x86_64")]
pub(crate) mod squares;
pub(crate) mod strip;
pub(crate) mod sweep;
pub(crate) mod wide;
pub(crate) mod winograd;

/// The rows of one target. Its routines on planes are `AlongRows`, unless it names another body.
macro_rules! window_rows {
    ($prefix:literal for $target:ident, built if $built:meta: $vector:ty, $words:ty) => {
        window_rows!($prefix for $target, built if $built: $vector, $words, planes::AlongRows)
    };
    ($prefix:literal for $target:ident, built if $built:meta: $vector:ty, $words:ty, $module:ident::$planes:ident $(on $own:ident)?) => { rows_with!("convolution", {
        #[cfg($built)]
        use $crate::generic::window::{add_clamp::AddClamp, fold::*, $module::$planes, strip::*, sweep::AcrossChannels, winograd::Transform};
        use $crate::inventory::{Routine, Rows};

        macro_rules! named {
            ($name:literal, $operation:ident, $job:ident, $body:ty) => {
                routine!(concat!($prefix, "_f32_", $name), for $target, built if $built: $operation of F32, $job => $body)
            };
        }

        const ROUTINES: &[Routine] = &[
            named!("depthwise", Depthwise, Sweep, AcrossChannels<Floats<$vector>, Weighted>),
            routine!(
                concat!($prefix, "_u8_depthwise"), for $target, built if $built:
                Depthwise of U8, Sweep => AcrossChannels<Bytes<$words>, Weighted>
            ),
            named!("max_pool", MaxPool, Sweep, AcrossChannels<Floats<$vector>, Maximum>),
            named!("average_pool", AveragePool, Sweep, AcrossChannels<Floats<$vector>, Average>),
            named!("depthwise_planes", DepthwisePlanes, Planes, $planes<$vector, Weighted $(, $own)?>),
            named!("max_pool_planes", MaxPoolPlanes, Planes, $planes<$vector, Maximum $(, $own)?>),
            named!("average_pool_planes", AveragePoolPlanes, Planes, $planes<$vector, Average $(, $own)?>),
            named!("winograd_input", WinogradInput, Winograd, Transform<$vector, false>),
            named!("winograd_output", WinogradOutput, Winograd, Transform<$vector, true>),
            named!("add_clamp", AddClamp, Pass, AddClamp<$vector>),
        ];
        Rows { routines: ROUTINES, ..Rows::NONE }
    })};
}

/// The portable rows, in a module of their own so that they compile beside the others.
pub(super) mod portable {
    use crate::generic::portable::Lanes;
    use crate::generic::portable_words::PortableWords;
    use crate::inventory::{Proof, Rows};
    use crate::isa::Arch;

    target!(Portable for Arch::Other, built if all(), proof Proof::Hardware);

    pub(in crate::generic) const ROWS: Rows =
        window_rows!("generic" for Portable, built if all(): Lanes<f32, 4>, PortableWords);
}
