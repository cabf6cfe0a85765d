//! To 8 bits and back, and arithmetic that goes from 8 bits to 8 bits without leaving the L1 cache.

use std::slice;

use anyhow::Result;
use millstone::inventory::Operation;
use millstone::{Element, MatRef, Operand, Quantization, Routines, Step};
use smallvec::smallvec;

use super::context::{Call, Context, Stage};
use super::epilogue::Epilogue;
use super::{Arithmetic, Op, Outputs};
use crate::tensor::{Layout, Number, Tensor, Type, with_type};

/// What all the bytes of a tensor stand for.
#[derive(Clone, Copy)]
pub struct Affine {
    pub kind: Type,
    pub scale: f32,
    pub zero_point: i32,
}

impl Affine {
    /// From one scale and one zero point, if millstone's routines take them.
    pub fn of(inputs: &[Option<&Tensor>]) -> Option<Self> {
        let (scale, zero_point) = (inputs[0]?.single().filter(|scale| scale.is_normal() && *scale > 0.0)?, inputs[1]?);
        let kind = Some(zero_point.kind()).filter(|kind| kind.is_byte())?;
        Some(Self { kind, scale, zero_point: zero_point.single()? as i32 })
    }

    fn quantization(&self) -> Quantization<'_> {
        Quantization { scales: slice::from_ref(&self.scale), zero_points: slice::from_ref(&self.zero_point) }
    }

    pub fn quantize<Y: Element>(self, routines: Routines<'_>, x: &[f32], y: &mut [Y]) -> Result<()> {
        Ok(routines.quantize(self.quantization(), (x, y))?)
    }

    /// As many of a compact tensor's elements as `y` holds, from this one.
    fn dequantize(self, routines: Routines<'_>, x: &Tensor, start: usize, y: &mut [f32]) -> Result<()> {
        with_type!(x.kind(), X in [u8, i8], Ok(routines.dequantize(self.quantization(), (&x.stored::<X>()[start..][..y.len()], y))?))
    }
}

/// That of a compact tensor, for a new one.
fn same_layout(x: &Tensor) -> Layout {
    let mut layout = x.layout.clone();
    layout.offset = 0;
    layout
}

pub fn quantize(call: Call<'_, '_>) -> Result<Tensor> {
    let (cx, x, zero_points) = (call.cx, call.input(0)?, call.input(2)?);
    let Some(affine) = Affine::of(&call.inputs[1..]) else {
        return round_each(cx, [x, call.input(1)?, zero_points]);
    };
    let x = cx.compact(x)?;
    let mut y = cx.output(call.target(0), affine.kind, same_layout(&x))?;
    cx.note("Quantize", Some(Operation::Quantize));
    with_type!(affine.kind, Y in [u8, i8], affine.quantize::<Y>(cx.routines(), x.stored(), y.stored_mut()?)?);
    Ok(y)
}

/// With any scales and zero points. NaN becomes the zero point.
fn round_each(cx: &Context<'_>, [x, scales, zero_points]: [&Tensor; 3]) -> Result<Tensor> {
    let rounded = cx.zip([x, scales, &cx.cast(zero_points, Type::F32)?], |[x, scale, zero_point]: [f32; 3]| {
        Some((x / scale).round_ties_even()).filter(|steps| !steps.is_nan()).unwrap_or(0.0) + zero_point
    })?;
    Ok(cx.cast(&rounded, zero_points.kind())?.reshaped(x.dims()))
}

/// `DynamicQuantizeLinear`. The operator before it may have found the [range](Routines::range).
pub fn dynamic(cx: &Context<'_>, x: &Tensor, range: Option<[f32; 2]>) -> Result<Outputs> {
    let x = cx.compact(x)?;
    let mut y = cx.allocate(Type::U8, same_layout(&x))?;
    cx.note("Quantize", Some(Operation::Quantize));
    let range = range.map_or_else(|| cx.routines().range(x.stored::<f32>()), Ok)?;
    if let Ok((scale, zero_point)) = cx.routines().quantize_to_range(range, (x.stored::<f32>(), y.stored_mut::<u8>()?))
    {
        return Ok(smallvec![y, Tensor::new(&[], &[scale])?, Tensor::new(&[], &[zero_point as u8])?]);
    }
    // The routine refuses a range that is not finite. Here, NaN is no part of the range.
    let (least, greatest) =
        x.stored::<f32>().iter().fold((0f32, 0f32), |(least, greatest), &x| (least.min(x), greatest.max(x)));
    let scale = (greatest - least) / f32::from(u8::MAX);
    let [scale, zero_point] =
        [Tensor::new(&[], &[scale])?, Tensor::new(&[], &[(-least / scale).round_ties_even() as u8])?];
    Ok(smallvec![round_each(cx, [&x, &scale, &zero_point])?, scale, zero_point])
}

/// One tensor as floats. Its scales and zero points follow it.
pub fn to_floats(cx: &Context<'_>, inputs: &[Option<&Tensor>]) -> Result<Tensor> {
    let call = Call::new(cx, inputs);
    let x = call.input(0)?;
    let Some(affine) = Affine::of(&inputs[1..]) else {
        let zero_points = cx.cast(call.input(2)?, Type::F32)?;
        let stages =
            [(&Op::Arithmetic(Arithmetic::Sub), &zero_points), (&Op::Arithmetic(Arithmetic::Mul), call.input(1)?)];
        let stages = stages.map(|(op, operand)| Stage::with(op, Some(operand)));
        return Ok(cx.apply(cx.cast(x, Type::F32)?, &stages, None)?.reshaped(x.dims()));
    };
    let x = cx.compact(x)?;
    let mut y = cx.allocate(Type::F32, same_layout(&x))?;
    cx.note("Dequantize", Some(Operation::Dequantize));
    affine.dequantize(cx.routines(), &x, 0, y.stored_mut()?)?;
    Ok(y)
}

pub fn lookup(call: Call<'_, '_>) -> Result<Tensor> {
    let (cx, x, table) = (call.cx, call.cx.compact(call.input(0)?)?, call.input(1)?);
    let mut y = cx.output(call.target(0), table.kind(), same_layout(&x))?;
    cx.note("Lookup", Some(Operation::Lookup));
    cx.routines().lookup::<u8>(table.stored().try_into()?, (x.stored::<u8>(), y.stored_mut::<u8>()?))?;
    Ok(y)
}

/// The same elements in a layout that has no gaps.
fn laid_out(cx: &Context<'_>, x: &Tensor, layout: &Layout) -> Result<Tensor> {
    if x.layout.runs() == layout.runs() { Ok(x.clone()) } else { cx.laid_out(x, layout.clone()) }
}

/// One quantised tensor, or arithmetic on two, and then the stages.
pub fn dequantize(call: Call<'_, '_>, arithmetic: Option<Arithmetic>) -> Result<Tensor> {
    let (cx, x, sides) = (call.cx, call.input(0)?, call.inputs.chunks(3));
    let side = |inputs: &[Option<&Tensor>]| {
        Affine::of(&inputs[1..]).zip(inputs[0].filter(|own| own.dims() == x.dims()).cloned())
    };
    if let Some(sides) = sides.clone().map(side).collect::<Option<Vec<_>>>() {
        let layout = x.layout.for_copy(x.dims(), None);
        let has_no_tensor = |stage: &Stage<'_>| stage.inputs.iter().flatten().all(|own| own.len() == 1);
        let epilogue = Epilogue::limited(call.stages, Type::F32, layout.clone(), &[1, x.len()], has_no_tensor);
        if let Some(output) = epilogue.quantization {
            let steps = &epilogue.steps.list;
            let sides = sides.iter().map(|(affine, x)| Ok((*affine, laid_out(cx, x, &layout)?)));
            let sides = sides.collect::<Result<Vec<_>>>()?;
            return epilogue.run(call, |y| {
                with_type!(y.kind(), Y in [u8, i8], {
                    let y = y.stored_mut::<Y>()?;
                    // The routine refuses scales that are too far apart.
                    if let ([a, b], Some(Arithmetic::Add), []) = (&sides[..], arithmetic, &steps[..])
                        && add(cx, [a, b], (output, y)).is_ok()
                    {
                        cx.note("ByteSum", Some(Operation::AddQuantized));
                        return Ok(());
                    }
                    cx.note("ByteMap", Some(Operation::Quantize));
                    in_blocks(cx, &sides, arithmetic, steps, (output, y))
                })
            });
        }
    }
    let floats = sides.map(|inputs| to_floats(cx, inputs)).collect::<Result<Vec<_>>>()?;
    let op = arithmetic.map(Op::Arithmetic);
    let first = op.as_ref().map(|op| Stage::with(op, floats.get(1)));
    let stages = Vec::from_iter(first.into_iter().chain(call.stages.iter().copied()));
    cx.apply(floats[0].clone(), &stages, call.target(0))
}

fn add<Y: Element>(cx: &Context<'_>, [a, b]: [&(Affine, Tensor); 2], (output, y): (Affine, &mut [Y])) -> Result<()> {
    let quantizations = [&a.0, &b.0, &output].map(Affine::quantization);
    with_type!(a.1.kind(), A in [u8, i8], with_type!(b.1.kind(), B in [u8, i8], {
        let addend = MatRef::row_major(b.1.stored::<B>(), 1, y.len())?;
        Ok(cx.routines().add_quantized(quantizations, addend, (a.1.stored::<A>(), y))?)
    }))
}

fn in_blocks<Y: Number + Element>(
    cx: &Context<'_>,
    sides: &[(Affine, Tensor)],
    arithmetic: Option<Arithmetic>,
    steps: &[Step<'_>],
    (output, y): (Affine, &mut [Y]),
) -> Result<()> {
    const BLOCK: usize = 1 << 12;
    const TASK: usize = 8 * BLOCK;
    cx.share(y.len(), y.chunks_mut(TASK).enumerate(), |(task, y)| {
        #[repr(align(64))]
        struct Floats([[f32; BLOCK]; 2]);
        let Floats(floats) = &mut Floats([[0.0; BLOCK]; 2]);
        for (start, y) in (task * TASK..).step_by(BLOCK).zip(y.chunks_mut(BLOCK)) {
            let mut floats = floats.each_mut().map(|own| &mut own[..y.len()]);
            for ((affine, x), floats) in sides.iter().zip(&mut floats) {
                affine.dequantize(Routines::new(), x, start, floats)?;
            }
            let [a, b] = floats;
            let first = arithmetic.map(|arithmetic| arithmetic.with(Operand::PerColumn(b)));
            Routines::new().map(
                &first.into_iter().chain(steps.iter().copied()).collect::<smallvec::SmallVec<[_; 6]>>(),
                &mut *a,
            )?;
            output.quantize(Routines::new(), a, y)?;
        }
        Ok(())
    })
}
