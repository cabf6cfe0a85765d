//! Names the shared library by its interface, which each minor version may change until 1.0, and keeps it loaded.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        let interface = match env!("CARGO_PKG_VERSION_MAJOR") {
            "0" => concat!("0.", env!("CARGO_PKG_VERSION_MINOR")),
            major => major,
        };
        // The threads of a context that is not freed outlive `dlclose`, so its code must too.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libmillstone.so.{interface}");
    }
}
