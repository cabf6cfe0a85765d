//! Single calls that once broke a promise.

use millstone::*;

#[test]
fn scratch_for_more_threads_than_memory_holds_is_refused() {
    assert!(matches!(Scratch::preallocated(usize::MAX), Err(Error::OutOfMemory { .. })));
}

#[cfg(feature = "q4_0")]
#[test]
fn rounding_countless_tokens_of_no_depth_ends() {
    let weights = PackedWeights::from_bytes(Format::Q4_0, &[], 32, 0).unwrap();
    let x = MatRef::<f16>::row_major(&[], usize::MAX / 4, 0).unwrap();
    assert_eq!(RoundedActivations::new().round(x, &[&weights]), Ok(()));
}

#[test]
fn f64_works_or_names_its_feature() {
    let expected = if cfg!(feature = "f64") { Ok(()) } else { Err(Error::NotInBuild { feature: "f64" }) };
    let (ones, mut y) = ([1.0f64; 16], [0.0; 16]);
    let x = MatRef::row_major(&ones, 4, 4).unwrap();
    assert_eq!(matmul(x, x.t(), MatMut::row_major(&mut y, 4, 4).unwrap()), expected);
    #[cfg(feature = "routines")]
    assert_eq!(Routines::new().transpose(x, &mut y), expected);
}

#[cfg(feature = "routines")]
#[test]
fn a_routine_with_the_code_of_another_job_is_refused() {
    use millstone::inventory::{Inventory, Operation, Pass, Routine, RoutineEntry, RoutineSpec, Row, Rows};

    unsafe extern "C" fn idle(_: &Pass, _: *const u8, _: *const u8, _: *mut u8) {}
    let add = Inventory::builtin().routines().find(|row| row.operation == Operation::Add).unwrap();
    let added = |operation| {
        let spec = RoutineSpec { name: "new", operation, ..**add };
        // SAFETY: it touches nothing, and is never run.
        let routines: &[Routine] = vec![unsafe { Row::new(spec, Some(RoutineEntry::pass(idle))) }].leak();
        Inventory::builtin().with(Rows { routines, ..Rows::NONE }).map(drop).map_err(|error| error.to_string())
    };
    assert_eq!(added(Operation::Add), Ok(()));
    assert!(added(Operation::RmsNorm).unwrap_err().contains("another job"));
}

/// It takes a build with pointer and overflow checks to see this go wrong.
#[cfg(feature = "routines")]
#[test]
fn empty_rotary_tables_may_have_any_strides_and_rows() {
    let table = MatRef::new(&[], Shape::strided(usize::MAX, 0, isize::MAX / 5, 1)).unwrap();
    let rotary = Rotary::new(Pairing::Halves, table, table);
    for positions in [[0, 1, 2], [usize::MAX - 2, usize::MAX - 1, 7]] {
        let mut y = [0.0f32; 3];
        let io = (&[1.0f32, 2.0, 3.0], MatMut::row_major(&mut y, 3, 1).unwrap());
        Routines::new().rotary(rotary.positions(&positions), io).unwrap();
        assert_eq!(y, [1.0, 2.0, 3.0]);
    }
}

#[cfg(all(feature = "q8_0", target_pointer_width = "64"))]
#[test]
fn a_group_on_no_tokens_may_have_any_depth() {
    let weights = millstone::PackedWeights::from_bytes(millstone::Format::Q8_0, &[], 0, 1 << 62).unwrap();
    let (x, y) = (MatRef::<millstone::f16>::row_major(&[], 0, 1 << 62), MatMut::<f32>::row_major(&mut [], 0, 0));
    let projection = millstone::Projection::new(&weights, y.unwrap());
    assert_eq!(millstone::Grouped::new().linear(x.unwrap(), [projection]), Ok(()));
}
