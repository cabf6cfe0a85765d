//! Products whose shapes are known beforehand.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::slice;

use millstone::{Float, Plan};

use crate::context::{Place, millstone_context};
use crate::pointers::{check_address, create, destroy, required};
use crate::status::{Result, guard, millstone_status};
use crate::tensor::millstone_tensor;
use crate::types::Tagged;

/// A product of fixed shapes, checked and dispatched once. Threads can share it.
pub struct millstone_plan(Planned);

enum Planned {
    Singles(Typed<f32>),
    Doubles(Typed<f64>),
}

struct Typed<T> {
    plan: Plan<T>,
    /// The elements that each matrix spans.
    lens: [usize; 3],
}

impl<T: Float + Tagged> Typed<T> {
    fn new(place: Place<'_>, [a, b, c]: &[millstone_tensor; 3]) -> Result<Self> {
        let [a, b, c] = [a.input("a", &[])?, b.input("b", &[])?, c.input("c", &[])?];
        let plan = Plan::for_engine(place.engine, a.shape()?, b.shape()?, c.shape()?)?;
        Ok(Self { plan, lens: [a.len::<T>()?, b.len::<T>()?, c.len::<T>()?] })
    }

    /// # Safety
    /// Each address that is not null must be valid for its matrix's span.
    #[inline(always)]
    unsafe fn run(&self, a: *const c_void, b: *const c_void, c: *mut c_void) -> Result<()> {
        let start = |data: *const c_void, len: usize, name| match len {
            0 => Ok(NonNull::<T>::dangling().as_ptr()),
            _ => check_address(data.addr(), size_of::<T>(), name).map(|()| data.cast_mut().cast()),
        };
        let [in_a, in_b, in_c] = self.lens;
        let (a, b, c) = (start(a, in_a, "a")?, start(b, in_b, "b")?, start(c, in_c, "c")?);
        for (input, len, name) in [(a, in_a, "a"), (b, in_b, "b")] {
            if input.max(c) < input.wrapping_add(len).min(c.wrapping_add(in_c)) {
                return refuse!(MILLSTONE_OVERLAP, "`{name}` overlaps the output `c`");
            }
        }
        // SAFETY: the spans are aligned, valid by the caller's promise, and apart from the output's.
        let (a, b, c) = unsafe {
            (slice::from_raw_parts(a, in_a), slice::from_raw_parts(b, in_b), slice::from_raw_parts_mut(c, in_c))
        };
        Ok(self.plan.run(a, b, c)?)
    }
}

/// Plans `c = a * b` for matrices of these types, dimensions and strides: all F32 or all F64. Their `data` and `bytes`
/// are not looked at. The plan keeps the context's instruction set, and may outlive it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_plan_new(
    context: *const millstone_context,
    a: millstone_tensor,
    b: millstone_tensor,
    c: millstone_tensor,
    plan: *mut *mut millstone_plan,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe {
        create(plan, "plan", || {
            let (place, tensors) = (Place::of(context)?, [a, b, c].map(millstone_tensor::with_any_memory));
            Ok(millstone_plan(match tensors[2].input("c", &[])? {
                c if c.tag() == f32::TAG => Planned::Singles(Typed::new(place, &tensors)?),
                c if c.tag() == f64::TAG => Planned::Doubles(Typed::new(place, &tensors)?),
                c => return c.refuse_type(&[f32::TAG, f64::TAG]),
            }))
        })
    }
}

/// Computes a planned product on the calling thread. A small one goes straight to its kernel.
///
/// Each address is what a tensor's `data` would be. Its memory must hold all that the planned matrix spans, which is
/// not checked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_plan_run(
    plan: *const millstone_plan,
    a: *const c_void,
    b: *const c_void,
    c: *mut c_void,
) -> millstone_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        match &required(plan, "plan")?.0 {
            Planned::Singles(typed) => typed.run(a, b, c),
            Planned::Doubles(typed) => typed.run(a, b, c),
        }
    })
}

/// Frees a plan that no call is using.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_plan_free(plan: *mut millstone_plan) {
    // SAFETY: the header's contract.
    unsafe { destroy(plan) }
}
