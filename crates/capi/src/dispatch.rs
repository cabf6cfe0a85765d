//! Which kernel runs and why, on this CPU or another.

use std::borrow::Cow;
use std::ffi::{c_char, c_void};
use std::fmt::Display;

use millstone::dispatch::{Dispatcher, Query};
use millstone::inventory::{Inventory, Layout, Order};
use millstone::isa::Cpu;
use millstone::{Executor, Format};

use crate::context::{Place, millstone_context};
use crate::pack::millstone_weights;
use crate::pointers::{self, answer, optional, optional_text, reserves_room};
use crate::status::{Result, c_string, guard, millstone_status, unknown};
use crate::types::{self, data_type, millstone_precision, millstone_type};

/// The room for a name, with its NUL.
pub const MILLSTONE_NAME_BYTES: usize = 64;
/// The room for a list of features, with its NUL.
pub const MILLSTONE_LIST_BYTES: usize = 1024;

/// How the weights of a query lie: a `MILLSTONE_LAYOUT_*`.
pub type millstone_layout = u32;
/// Packed, as dispatch sees fit.
pub const MILLSTONE_LAYOUT_PACKED: millstone_layout = 0;
/// Unpacked, with each feature's weights contiguous.
pub const MILLSTONE_LAYOUT_ROWS: millstone_layout = 1;
/// Unpacked, with each depth's weights contiguous, as `b` is in a row-major `millstone_matmul`.
pub const MILLSTONE_LAYOUT_COLUMNS: millstone_layout = 2;
/// Unpacked, with any strides.
pub const MILLSTONE_LAYOUT_SCATTERED: millstone_layout = 3;

/// A product to find a kernel for, and the CPU to find it on.
#[repr(C)]
pub struct millstone_query {
    /// Weights that give the format, the layout, m and k; or null.
    packed: *const millstone_weights,
    /// The name of the weights' format; null for "f32".
    format: *const c_char,
    /// How they lie.
    layout: millstone_layout,
    /// The type of the activations; 0 for what the weights decode to.
    activations: millstone_type,
    /// The type of the output; 0 for the same.
    store: millstone_type,
    /// Whether activations may be rounded.
    precision: millstone_precision,
    /// Unless 0, allows sums in F16.
    f16_sums: u32,
    /// Unless 0, forbids panel extractors.
    no_extractor: u32,
    /// Output features; 0 if unknown.
    m: usize,
    /// The depth; 0 if unknown.
    k: usize,
    /// Tokens; 0 if unknown.
    n: usize,
    /// A CPU that `millstone_list_cpus` names; null for the context's.
    cpu: *const c_char,
    /// Edits of that CPU's features, such as "-avx512f" or "+i8mm". They make it a described CPU, with no system BLAS.
    isa: *const c_char,
    /// Zeros.
    reserved: [usize; 8],
}
reserves_room!(millstone_query);

/// The answer to a query.
#[repr(C)]
pub struct millstone_choice {
    /// The kernel.
    kernel: [c_char; MILLSTONE_NAME_BYTES],
    /// How the weights are stored.
    packing: [c_char; MILLSTONE_NAME_BYTES],
    /// What turns them into the kernel's layout, or "".
    extractor: [c_char; MILLSTONE_NAME_BYTES],
    /// The tier that chose it, such as "system-blas"; or "" if the general rules did.
    tier: [c_char; MILLSTONE_NAME_BYTES],
}

/// All that dispatch knows of a CPU.
#[repr(C)]
pub struct millstone_cpu_info {
    /// The core's model, or "unknown".
    core: [c_char; MILLSTONE_NAME_BYTES],
    /// Its architecture.
    arch: [c_char; MILLSTONE_NAME_BYTES],
    /// The features in force.
    features: [c_char; MILLSTONE_LIST_BYTES],
    /// The bytes in its data caches from level 1 on; 0 where unknown.
    caches: [usize; 3],
}

/// Receives one item of a list. The strings last until it returns.
pub type millstone_visit = Option<unsafe extern "C" fn(user: *mut c_void, name: *const c_char, text: *const c_char)>;

/// As much of a text as fits before a NUL.
pub(crate) fn name_of<const BYTES: usize>(text: impl Display) -> [c_char; BYTES] {
    let mut name = [0; BYTES];
    name[..BYTES - 1].iter_mut().zip(text.to_string().bytes()).for_each(|(slot, byte)| *slot = byte as c_char);
    name
}

/// The context's dispatcher, or that of a described CPU.
unsafe fn dispatcher<'a>(
    context: *const millstone_context,
    cpu: *const c_char,
    isa: *const c_char,
) -> Result<Cow<'a, Dispatcher>> {
    // SAFETY: the header's contract.
    let (place, cpu, isa) = unsafe { (Place::of(context)?, optional_text(cpu, "cpu")?, optional_text(isa, "isa")?) };
    let own = place.engine.dispatcher();
    if (cpu, isa) == (None, None) {
        return Ok(Cow::Borrowed(own));
    }
    let cpu = cpu.map_or(Ok(*own.cpu()), Cpu::named)?.edited(isa.unwrap_or_default())?;
    Ok(Cow::Owned(Dispatcher::new(Inventory::builtin(), cpu).with_unproven(own.admits_unproven())))
}

impl millstone_query {
    fn weights(&self) -> Result<Query> {
        // SAFETY: the header's contract.
        let (packed, format) = unsafe { (optional(self.packed, "packed")?, optional_text(self.format, "format")?) };
        if let Some(millstone_weights(experts)) = packed {
            let own = experts[0].layout().format.decoded();
            let activations = if self.activations == 0 { own } else { data_type(self.activations)? };
            return Ok(experts[0].query(self.n, activations, types::precision(self.precision)?));
        }
        let format = format.map_or(Ok(Format::F32), str::parse)?;
        let stored = |order| Query::stored(Layout { format, order });
        let query = match self.layout {
            MILLSTONE_LAYOUT_PACKED => Query::new(format),
            MILLSTONE_LAYOUT_ROWS => stored(Order::Rows),
            MILLSTONE_LAYOUT_COLUMNS => stored(Order::Columns),
            MILLSTONE_LAYOUT_SCATTERED => stored(Order::Scattered),
            other => return unknown("millstone_layout", other),
        };
        Ok(query.m(known(self.m)).k(known(self.k)))
    }

    fn translate(&self) -> Result<Query> {
        let mut query = self.weights()?;
        query.allow_extractor &= self.no_extractor == 0;
        let typed = |tag, default| if tag == 0 { Ok(default) } else { data_type(tag) };
        let query = query.types(typed(self.activations, query.activations)?, typed(self.store, query.store)?);
        Ok(query.precision(types::precision(self.precision)?).allow_f16_sums(self.f16_sums != 0).n(known(self.n)))
    }
}

fn known(size: usize) -> Option<usize> {
    (size > 0).then_some(size)
}

unsafe fn ask<'a>(
    context: *const millstone_context,
    query: *const millstone_query,
) -> Result<(Cow<'a, Dispatcher>, Query)> {
    // SAFETY: the header's contract.
    unsafe {
        let query = pointers::options(query, "query")?;
        Ok((dispatcher(context, query.cpu, query.isa)?, query.translate()?))
    }
}

unsafe fn visit_each(
    visit: millstone_visit,
    user: *mut c_void,
    items: impl IntoIterator<Item = (&'static str, impl Display)>,
) -> Result<()> {
    let Some(visit) = visit else { return refuse!(MILLSTONE_NULL_POINTER, "`visit` is null") };
    for (name, text) in items {
        // SAFETY: the strings outlive the callback.
        unsafe { visit(user, c_string(name).as_ptr(), c_string(text).as_ptr()) };
    }
    Ok(())
}

/// Finds the best way to serve a query. If there is none, the status is `MILLSTONE_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_choose(
    context: *const millstone_context,
    query: *const millstone_query,
    choice: *mut millstone_choice,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe {
        answer(choice, "choice", || {
            let (dispatcher, query) = ask(context, query)?;
            let choice = dispatcher.choose(&query)?;
            Ok(millstone_choice {
                kernel: name_of(choice.kernel.name),
                packing: name_of(choice.packing),
                extractor: name_of(choice.extractor.map_or("", |extractor| extractor.name)),
                tier: name_of(choice.tier.unwrap_or_default()),
            })
        })
    }
}

/// Visits each kernel that is not chosen for a query, with the reason. Those that came closest are first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_explain(
    context: *const millstone_context,
    query: *const millstone_query,
    visit: millstone_visit,
    user: *mut c_void,
) -> millstone_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let (dispatcher, query) = ask(context, query)?;
        visit_each(visit, user, reasons(&dispatcher, &query, Place::of(context)?.executor))
    })
}

/// Why each kernel lost. Callers take every visit for a kernel, so a whole plan is told after the first reason instead
/// of in a visit of its own.
fn reasons(dispatcher: &Dispatcher, query: &Query, executor: Option<&dyn Executor>) -> Vec<(&'static str, String)> {
    let (losers, plan) = match dispatcher.plan(query, executor) {
        Ok(explained) => (explained.kernels, Some(explained.plan)),
        Err(_) => (dispatcher.explain(query).losers, None),
    };
    let mut reasons: Vec<_> = losers.iter().map(|(kernel, why)| (kernel.name, why.to_string())).collect();
    if let (Some((_, first)), Some(plan)) = (reasons.first_mut(), plan) {
        *first += &format!("; the plan's algorithm is {}, and its blocking is {}", plan.algorithm, plan.blocking);
    }
    reasons
}

/// Describes the context's CPU, or a named one, after any edits of its features. Both strings may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_describe_cpu(
    context: *const millstone_context,
    cpu: *const c_char,
    isa: *const c_char,
    info: *mut millstone_cpu_info,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe {
        answer(info, "info", || {
            let Cpu { core, arch, isa, caches, .. } = *dispatcher(context, cpu, isa)?.cpu();
            let caches = [caches.l1, caches.l2, caches.l3];
            Ok(millstone_cpu_info { core: name_of(core), arch: name_of(arch), features: name_of(isa), caches })
        })
    }
}

/// Visits each CPU that has a built-in description, with its features.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_list_cpus(visit: millstone_visit, user: *mut c_void) -> millstone_status {
    // SAFETY: the header's contract.
    guard(|| unsafe { visit_each(visit, user, Cpu::described().map(|cpu| (cpu.core, cpu.isa))) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_reason_tells_the_plan_of_known_sizes() {
        let dispatcher = Dispatcher::new(Inventory::builtin(), Cpu::named("haswell").unwrap());
        let query = Query::new(Format::F32).m(4096).k(4096);
        let tells = |query| reasons(&dispatcher, &query, None)[0].1.contains("; the plan's algorithm is blocked, and");
        assert!(tells(query.n(512)) && !tells(query));
    }
}
