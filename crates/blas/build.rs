//! Gives the library its name, and keeps it loaded.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // Its threads outlive `dlclose`, so its code must too.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libmillstone_blas.so");
    }
}
