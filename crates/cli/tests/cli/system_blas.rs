//! `explain` with a system BLAS.

use std::io::Write;

use crate::millstone;

#[test]
fn explain_names_the_back_end_from_its_least_size() {
    millstone("explain --system-blas libmillstone-none.so")
        .refuses("cannot load the system BLAS `libmillstone-none.so`");
    millstone("explain --system-blas libblas.so.3 --cpu haswell").refuses("cannot be used with");

    let query = "explain --system-blas libblas.so.3 --least-size 1000 --layout columns -m 10 -k 10";
    if millstone(query).0.output().unwrap().stderr.starts_with(b"error: cannot load") {
        // The harness would hide an `eprintln!`.
        return writeln!(std::io::stderr(), "SKIPPED explain --system-blas: there is no libblas.so.3").unwrap();
    }
    let taken = millstone(&format!("{query} -n 10")).json();
    assert_eq!([&taken["kernel"], &taken["tier"]], ["cblas_sgemm", "system-blas"]);
    assert!(taken["algorithm"] == "system-blas" && taken["modelled_cycles"].is_null());
    assert_ne!(millstone(&format!("{query} -n 9")).json()["tier"], "system-blas");
}
